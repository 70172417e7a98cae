//! Fourier transforms, as products with matrices of cosines and sines. That suits the short frames of audio models.

use std::f64::consts::TAU;

use oarlock_ir::{DType, Reduction, UnaryOp, ValueId};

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

/// The transform of this `length` along an axis of `x`, whose last axis holds a real part and maybe an imaginary one.
fn transform(node: &Node, x: ValueId, axis: ValueId, length: ValueId, one_sided: bool) -> Result<ValueId> {
    let inverse = node.flag("inverse", false)?;
    // The inverse of a one-sided spectrum is real, and each bin that has a mirror image counts twice.
    let is_real = inverse && one_sided;
    let one_sided = !inverse && one_sided;
    let is_complex = match node.known_last_size(x)? {
        1 => false,
        2 => true,
        parts => return Err(invalid!("the signal's last axis has {parts} elements, where 1 or 2 are needed")),
    };
    let bins = if one_sided { node.add(node.div(length, 2_i64)?, 1_i64)? } else { length };
    let samples = node.iota(node.gather(node.shape(x)?, axis, 0)?)?;
    let turns = node.modulo(node.mul(node.with_unit_axes(samples, 1)?, node.iota(bins)?)?, length)?;
    let period = node.cast(length, DType::F64)?;
    let angles = node.mul(node.cast(turns, DType::F64)?, node.div(if inverse { TAU } else { -TAU }, period)?)?;
    // Samples past the length get no weight, and missing ones are zeros, which add nothing.
    let numbers = node.with_unit_axes(samples, 1)?;
    let float = |flags| node.cast(flags, DType::F64);
    let weights = if is_real {
        let doubled = node.mul(numbers, 2_i64)?;
        let is_mirrored = node.and(node.less(0_i64, doubled)?, node.less(doubled, length)?)?;
        node.add(float(node.less_or_equal(doubled, length)?)?, float(is_mirrored)?)?
    } else {
        float(node.less(numbers, length)?)?
    };
    let weights = if inverse { node.div(weights, period)? } else { weights };
    let basis = |wave| node.cast(node.mul(wave, weights)?, node.dtype(x));
    let cos = basis(node.unary(UnaryOp::Cos, angles)?)?;
    // The sine of a rounded half turn is not quite 0, and would give a real bin an imaginary part of either sign.
    let sin = basis(node.select(is_whole_half_turns(node, turns, length)?, 0.0, node.unary(UnaryOp::Sin, angles)?)?)?;

    let before = node.slice(node.shape(x)?, 0, 0_i64, axis)?;
    let after = node.add(axis, 1_i64)?;
    let between = node.slice(node.shape(x)?, 0, after, -1_i64)?;
    let count = |dims| as_vector(node, node.reduce_all(Reduction::Product, dims)?);
    let product = |part: i64, basis| {
        let lanes = [count(before)?, node.shape(samples)?, count(between)?];
        let lanes = node.transpose(node.reshape_to(node.slice(x, -1, part, part + 1)?, &lanes)?, &[0, 2, 1])?;
        node.reshape_to(
            node.transpose(node.matmul(lanes, basis)?, &[0, 2, 1])?,
            &[before, bins, between, node.list(&[1])],
        )
    };
    let real = if is_complex { node.sub(product(0, cos)?, product(1, sin)?)? } else { product(0, cos)? };
    if is_real {
        return Ok(real);
    }
    let imaginary = if is_complex { node.add(product(0, sin)?, product(1, cos)?)? } else { product(0, sin)? };
    if inverse {
        return node.concat(&[real, imaginary], -1);
    }
    let is_own_mirror = is_whole_half_turns(node, node.iota(bins)?, length)?;
    let unit_axes = node.add(node.mul(between, 0_i64)?, 1_i64)?;
    let is_own_mirror = node.reshape_to(is_own_mirror, &[bins, unit_axes, node.list(&[1])])?;
    node.concat(&[real, above_the_cut(node, real, imaginary, is_own_mirror)?], -1)
}

/// Whether so many `length`-ths of a turn are a whole number of half turns.
fn is_whole_half_turns(node: &Node, turns: ValueId, length: ValueId) -> Result<ValueId> {
    node.equal(node.modulo(node.mul(turns, 2_i64)?, length)?, 0_i64)
}

/// The imaginary parts, with those of negative real bins raised from 0 to just above it.
///
/// The bins that are their own mirror images, the first and the middle one, are real if the signal is. A negative one lies
/// on the cut of the phase, where IEEE's `atan2` and PyTorch give +π. ONNX has no `atan2`, and exporters spell it with a
/// test of `imaginary > 0`, which gives -π there. Models were trained on +π. The step is far below the transform's own
/// rounding error, so nothing else can tell.
fn above_the_cut(node: &Node, real: ValueId, imaginary: ValueId, is_own_mirror: ValueId) -> Result<ValueId> {
    let dtype = node.dtype(real);
    let step = if dtype == DType::F64 { 2.0_f64.powi(-70) } else { 2.0_f64.powi(-40) };
    let steps = node.mul(node.cast(is_own_mirror, dtype)?, -step)?;
    node.add(imaginary, node.mul(node.min(real, 0.0)?, steps)?)
}

fn dft(node: &Node, x: ValueId) -> Result<ValueId> {
    let axis = if node.since(20) {
        node.optional(2).map_or_else(|| Ok(node.list(&[-2])), |axis| as_vector(node, axis))?
    } else {
        node.list(&[node.int_or("axis", 1)?])
    };
    let given = node.gather(node.shape(x)?, axis, 0)?;
    let one_sided = node.flag("onesided", false)?;
    let length = match node.optional(1) {
        Some(length) => as_vector(node, length)?,
        None if one_sided && node.flag("inverse", false)? => node.mul(node.sub(given, 1_i64)?, 2_i64)?,
        None => given,
    };
    transform(node, x, axis, length, one_sided)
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
    let count = node.div(node.add(node.sub(node.dim(signal, 1)?, length)?, step)?, step)?;
    let starts = node.with_unit_axes(node.mul(node.iota(count)?, step)?, 1)?;
    let frames = node.gather(signal, node.add(starts, node.iota(length)?)?, 1)?;
    let frames = window.map_or(Ok(frames), |window| node.mul(frames, node.with_unit_axes(node.widen(window)?, 1)?))?;
    transform(node, frames, node.list(&[2]), length, node.flag("onesided", true)?)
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
