//! Fourier transforms, and the filters that turn a spectrum into mel bands.

use oarlock_ir::{DType, Op, UnaryOp, ValueId};

use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("DFT", 17, "axis@..20 inverse onesided", |node| node.widened(node.input(0)?, |x| dft(node, x))),
    one("MelWeightMatrix", 17, "output_datatype=TYPE", mel_weights),
    one("STFT", 17, "onesided", |node| node.widened(node.input(0)?, |x| short_time(node, x))),
];

fn as_vector(node: &Node, number: ValueId) -> Result<ValueId> {
    node.reshape(node.cast(number, DType::I64)?, node.list(&[1]))
}

fn dft(node: &Node, x: ValueId) -> Result<ValueId> {
    let axis = if node.since(20) {
        node.optional(2).map_or_else(|| Ok(node.list(&[-2])), |axis| as_vector(node, axis))?
    } else {
        node.list(&[node.int_or("axis", 1)?])
    };
    let given = node.gather(node.shape(x)?, axis, 0)?;
    let one_sided = node.flag("onesided", false)?;
    let inverse = node.flag("inverse", false)?;
    let length = match node.optional(1) {
        Some(length) => as_vector(node, length)?,
        None if one_sided && inverse => node.mul(node.sub(given, 1_i64)?, 2_i64)?,
        None => given,
    };
    node.apply(Op::Fourier { inverse, one_sided }, &[x, axis, length])
}

fn short_time(node: &Node, signal: ValueId) -> Result<ValueId> {
    let step = as_vector(node, node.input(1)?)?;
    let window = node.optional(2);
    let length = match (node.optional(3), window) {
        (Some(length), _) => as_vector(node, length)?,
        (None, Some(window)) => node.dim(window, 0)?,
        (None, None) => return Err(invalid!("it has neither a window nor a frame_length")),
    };
    // PyTorch exports a real signal without the axis for its parts, and ONNX Runtime takes that.
    let signal = if node.known_rank(signal)? == 2 { node.unsqueeze(signal, &[2])? } else { signal };
    let mut operands = vec![signal, step, length];
    operands.extend(window.map(|window| node.widen(window)).transpose()?);
    node.apply(Op::ShortTimeFourier { one_sided: node.flag("onesided", true)? }, &operands)
}

/// Triangles over the bins of a spectrum, whose corners are evenly apart in `log(1 + hertz / 700)`.
fn mel_weights(node: &Node) -> Result<ValueId> {
    let bands = as_vector(node, node.input(0)?)?;
    let length = as_vector(node, node.input(1)?)?;
    let float = |x| node.cast(x, DType::F64);
    let mel = |position| node.log_of_one_plus(node.div(float(node.input(position)?)?, 700.0)?);
    let count = node.add(bands, 2_i64)?;
    let low = mel(3)?;
    let mels =
        node.add(node.mul(float(node.iota(count)?)?, node.div(node.sub(mel(4)?, low)?, float(count)?)?)?, low)?;
    let hertz = node.mul(node.exp_minus_one(mels)?, 700.0)?;
    let corners = node.div(node.mul(hertz, float(node.add(length, 1_i64)?)?)?, float(node.input(2)?)?)?;
    let corner = |first: i64| node.slice(node.unary(UnaryOp::Floor, corners)?, 0, first, node.add(bands, first)?);
    let left = corner(0)?;
    let peak = corner(1)?;
    let right = corner(2)?;
    let bins = node.with_unit_axes(float(node.iota(node.add(node.div(length, 2_i64)?, 1_i64)?)?)?, 1)?;
    let slope = |foot| node.div(node.sub(bins, foot)?, node.sub(peak, foot)?);
    let sides = node.select(node.less(bins, peak)?, slope(left)?, slope(right)?)?;
    let inside = node.and(node.less(left, bins)?, node.less(bins, right)?)?;
    let weights = node.select(node.equal(bins, peak)?, 1.0, node.select(inside, sides, 0.0)?)?;
    node.cast(weights, node.element_type("output_datatype")?.unwrap_or(DType::F32))
}
