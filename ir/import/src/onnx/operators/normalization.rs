//! Normalisations.

use oarlock_ir::{DType, Normalize, Op, PadMode, Reduction, UnaryOp, ValueId};

use crate::error::{Result, invalid, unsupported};
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, many, one};

const BATCH: &str = "epsilon is_test@..7 momentum (only in training) spatial@..9 training_mode@14..";
const MEAN_VARIANCE: &str = "across_channels@..9 normalize_variance@..9 axes@9.. epsilon@29..";

pub const OPERATORS: &[Operator] = &[
    many("BatchNormalization", 1, BATCH, batch),
    one("GroupNormalization", 18, "epsilon num_groups stash_type@21..=TYPE", group),
    one("InstanceNormalization", 1, "epsilon", instance),
    one("LRN", 1, "alpha beta bias size", local_response),
    // ONNX Runtime's optimiser writes this one, and the simplified one, into ONNX's own domain in any opset.
    many("LayerNormalization", 1, "axis epsilon stash_type=TYPE", layer),
    one("LpNormalization", 1, "axis p=1|2", unit_length),
    one("MeanVarianceNormalization", 1, MEAN_VARIANCE, mean_variance),
    one("RMSNormalization", 23, "axis epsilon stash_type=TYPE", root_mean_square),
    many("SimplifiedLayerNormalization", 1, "axis epsilon stash_type=TYPE", simplified_layer),
];

fn epsilon(node: &Node) -> Result<f32> {
    node.float_or("epsilon", 1e-5)
}

/// `x` in the precision that `stash_type` asks for, or in a higher one.
fn stashed(node: &Node, x: ValueId) -> Result<ValueId> {
    if node.element_type("stash_type")? == Some(DType::F64) { node.cast(x, DType::F64) } else { node.widen(x) }
}

fn normalize(node: &Node, x: ValueId, axis: i64, center: bool) -> Result<ValueId> {
    let mut normalize = Normalize::new(axis, epsilon(node)?);
    normalize.center = center;
    node.cast(node.apply(Op::Normalize(normalize), &[stashed(node, x)?])?, node.dtype(x))
}

fn layer(node: &Node) -> Result<Vec<ValueId>> {
    let x = node.input(0)?;
    let axis = node.int_or("axis", -1)?;
    let scaled = node.mul(normalize(node, x, axis, true)?, node.input(1)?)?;
    let y = node.optional(2).map_or(Ok(scaled), |bias| node.add(scaled, bias))?;
    if !node.wants(1) && !node.wants(2) {
        return Ok(vec![y]);
    }
    let [mean, variance] = node.moments(stashed(node, x)?, node.axes_from(x, axis)?)?;
    let inverse = node.inverse_deviation(variance, epsilon(node)?)?;
    let dtype = node.element_type("stash_type")?.unwrap_or(DType::F32);
    Ok(vec![y, node.cast(mean, dtype)?, node.cast(inverse, dtype)?])
}

fn root_mean_square(node: &Node) -> Result<ValueId> {
    let normal = normalize(node, node.input(0)?, node.int_or("axis", -1)?, false)?;
    let scale = node.input(1)?;
    node.mul(node.cast(normal, node.dtype(scale))?, scale)
}

/// ONNX Runtime's name for RMS normalisation. Its second output is the factor that each row was scaled by.
fn simplified_layer(node: &Node) -> Result<Vec<ValueId>> {
    let y = root_mean_square(node)?;
    if !node.wants(1) {
        return Ok(vec![y]);
    }
    let x = stashed(node, node.input(0)?)?;
    let mean_square =
        node.reduce(Reduction::Mean, node.mul(x, x)?, node.axes_from(x, node.int_or("axis", -1)?)?, true)?;
    let inverse = node.inverse_deviation(mean_square, epsilon(node)?)?;
    Ok(vec![y, node.cast(inverse, node.element_type("stash_type")?.unwrap_or(DType::F32))?])
}

/// Applies the scale and the bias, which are the node's inputs 1 and 2, along axis 1.
fn scale_channels(node: &Node, x: ValueId) -> Result<ValueId> {
    node.add(node.mul(x, node.along(node.input(1)?, x, 1)?)?, node.along(node.input(2)?, x, 1)?)
}

fn instance(node: &Node) -> Result<ValueId> {
    scale_channels(node, normalize(node, node.input(0)?, 2, true)?)
}

fn group(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let groups = node.required("num_groups", Node::int)?;
    let normal = normalize(node, node.group_channels(x, groups)?, 2, true)?;
    // Before opset 21 there is a scale and a bias for each group, not for each channel.
    if node.since(21) {
        scale_channels(node, node.reshape_like(normal, x)?)
    } else {
        node.reshape_like(scale_channels(node, normal)?, x)
    }
}

fn batch(node: &Node) -> Result<Vec<ValueId>> {
    if !node.flag("is_test", node.since(7))? {
        return Err(unsupported!("training before opset 7, which is_test = 0 asks for"));
    }
    let input = node.input(0)?;
    let mut x = node.widen(input)?;
    let dtype = node.dtype(x);
    let parameter = |position| node.cast(node.input(position)?, dtype);
    let mut statistics = [parameter(3)?, parameter(4)?];
    let mut running = Vec::new();
    if node.flag("training_mode", false)? {
        let axes = node.concat(&[node.list(&[0]), node.axes_from(x, 2)?], 0)?;
        let momentum = node.float_or("momentum", 0.9)?;
        let [mean, variance] = node.moments(x, axes)?;
        for (position, (stored, current)) in statistics.into_iter().zip([mean, variance]).enumerate() {
            let blend = node.add(node.mul(stored, momentum)?, node.mul(node.flat(current)?, 1.0 - momentum)?)?;
            running.push(node.cast(blend, node.dtype(node.input(3 + position)?))?);
        }
        x = node.sub(x, mean)?;
        statistics = [node.scalar(dtype, 0.0)?, node.flat(variance)?];
    }
    let [factor, offset] = node.batch_affine([parameter(1)?, parameter(2)?], statistics, epsilon(node)?)?;
    // Parameters that are not `spatial` have the shape of one batch entry, and a vector has a single channel.
    let per_channel =
        (node.flag("spatial", true)? || node.ty(factor).rank() == Some(1)) && node.ty(x).rank() != Some(1);
    let aligned = |vector| if per_channel { node.along(vector, x, 1) } else { Ok(vector) };
    let y = node.add(node.mul(x, aligned(factor)?)?, aligned(offset)?)?;
    Ok([vec![node.cast(y, node.dtype(input))?], running].concat())
}

fn mean_variance(node: &Node) -> Result<ValueId> {
    node.widened(node.input(0)?, |x| {
        let axes = match node.ints("axes")?.unwrap_or(&[0, 2, 3]) {
            _ if node.flag("across_channels", false)? => node.axes_from(x, 0)?,
            [] => node.axes_from(x, 0)?,
            axes => node.list(axes),
        };
        let [mean, variance] = node.moments(x, axes)?;
        let centered = node.sub(x, mean)?;
        if !node.flag("normalize_variance", true)? {
            return Ok(centered);
        }
        node.div(centered, node.add(node.unary(UnaryOp::Sqrt, variance)?, node.float_or("epsilon", 1e-9)?)?)
    })
}

fn unit_length(node: &Node) -> Result<ValueId> {
    node.widened(node.input(0)?, |x| {
        let sum = |terms| node.reduce(Reduction::Sum, terms, node.list(&[node.int_or("axis", -1)?]), true);
        let length = match node.int_or("p", 2)? {
            1 => sum(node.unary(UnaryOp::Abs, x)?)?,
            _ => node.unary(UnaryOp::Sqrt, sum(node.mul(x, x)?)?)?,
        };
        node.select(node.equal(length, 0.0)?, 0.0, node.div(x, length)?)
    })
}

fn local_response(node: &Node) -> Result<ValueId> {
    const WIDEST: i64 = 1024;
    let size = node.required("size", Node::int)?;
    if !(1..=WIDEST).contains(&size) {
        return Err(invalid!("its size is {size}, and must be from 1 to {WIDEST}"));
    }
    node.widened(node.input(0)?, |x| {
        let pads = node.list(&[(size - 1) / 2, size / 2]);
        let zero = node.scalar(node.dtype(x), 0.0)?;
        let squares = node.apply(Op::Pad(PadMode::Constant), &[node.mul(x, x)?, pads, zero, node.list(&[1])])?;
        let shifted = |by: i64| node.slice(squares, 1, by, if by + 1 == size { i64::MAX } else { by + 1 - size });
        let sum = (1..size).try_fold(shifted(0)?, |sum, by| node.add(sum, shifted(by)?))?;
        let base =
            node.add(node.mul(sum, node.float_or("alpha", 1e-4)? / size as f32)?, node.float_or("bias", 1.0)?)?;
        node.div(x, node.pow(base, node.float_or("beta", 0.75)?)?)
    })
}
