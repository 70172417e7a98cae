//! Activation functions, and the softmax family.

use oarlock_ir::{DType, Distribution, Op, UnaryOp, ValueId};

use super::elementwise::unary;
use crate::error::Result;
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, many, one};

const DROPOUT: &str = "is_test@..7 ratio@..12 (only in training) seed@12.. (only in training)";

pub const OPERATORS: &[Operator] = &[
    one("Celu", 12, "alpha", |node| node.celu(node.input(0)?, node.float_or("alpha", 1.0)?)),
    many("Dropout", 1, DROPOUT, dropout),
    one("Elu", 1, "alpha", |node| node.elu(node.input(0)?, node.float_or("alpha", 1.0)?)),
    one("GeGLU", 29, "approximate=none|tanh", |node| gated(node, gelu)),
    one("Gelu", 20, "approximate=none|tanh", |node| gelu(node, node.input(0)?)),
    one("HardSigmoid", 1, "alpha beta", |node| {
        node.hard_sigmoid(node.input(0)?, node.float_or("alpha", 0.2)?, node.float_or("beta", 0.5)?)
    }),
    one("HardSwish", 14, "", |node| unary(node, UnaryOp::HardSwish)),
    one("Hardmax", 1, "axis", |node| along_axis(node, |x, axis| hardmax(node, x, axis))),
    one("LeakyRelu", 1, "alpha", |node| node.prelu(node.input(0)?, node.float_or("alpha", 0.01)?)),
    one("LogSoftmax", 1, "axis", |node| along_axis(node, |x, axis| node.apply(Op::Softmax { axis, log: true }, &[x]))),
    one("Mish", 18, "", mish),
    one("PRelu", 1, "", prelu),
    one("Relu", 1, "", |node| node.max(node.input(0)?, 0.0)),
    one("Selu", 1, "alpha gamma", selu),
    one("Shrink", 9, "bias lambd", shrink),
    one("Sigmoid", 1, "", |node| unary(node, UnaryOp::Sigmoid)),
    one("Softmax", 1, "axis", |node| along_axis(node, |x, axis| node.apply(Op::Softmax { axis, log: false }, &[x]))),
    one("Softplus", 1, "", |node| unary(node, UnaryOp::Softplus)),
    one("Softsign", 1, "", |node| node.softsign(node.input(0)?)),
    one("SwiGLU", 28, "alpha", |node| gated(node, swish)),
    one("Swish", 24, "alpha", |node| swish(node, node.input(0)?)),
    one("Tanh", 1, "", |node| unary(node, UnaryOp::Tanh)),
    one("ThresholdedRelu", 1, "alpha", thresholded_relu),
];

/// Before opset 7, a vector has a slope for each channel.
fn prelu(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let slope = node.input(1)?;
    let is_per_channel = !node.since(7) && node.known_rank(slope)? == 1 && node.ty(x).rank() != Some(1);
    node.prelu(x, if is_per_channel { node.along(slope, x, 1)? } else { slope })
}

fn selu(node: &Node) -> Result<ValueId> {
    let (alpha, gamma) = if node.since(6) { (1.673_263_2, 1.050_701) } else { (1.6732, 1.0507) };
    node.mul(node.elu(node.input(0)?, node.float_or("alpha", alpha)?)?, node.float_or("gamma", gamma)?)
}

fn gated(node: &Node, function: fn(&Node, ValueId) -> Result<ValueId>) -> Result<ValueId> {
    node.widened(node.input(0)?, |gate| node.mul(function(node, gate)?, node.widen(node.input(1)?)?))
}

fn gelu(node: &Node, x: ValueId) -> Result<ValueId> {
    node.unary(if node.text("approximate")? == Some("tanh") { UnaryOp::GeluTanh } else { UnaryOp::Gelu }, x)
}

fn mish(node: &Node) -> Result<ValueId> {
    node.widened(node.input(0)?, |x| node.mul(x, node.unary(UnaryOp::Tanh, node.unary(UnaryOp::Softplus, x)?)?))
}

fn shrink(node: &Node) -> Result<ValueId> {
    let input = node.input(0)?;
    let bias = node.float_or("bias", 0.0)?;
    let limit = node.float_or("lambd", 0.5)?;
    // The attributes are floats even where the input is not.
    let x = if node.dtype(input).is_float() { input } else { node.cast(input, DType::F64)? };
    let above = node.select(node.less(limit, x)?, node.sub(x, bias)?, 0.0)?;
    node.cast(node.select(node.less(x, -limit)?, node.add(x, bias)?, above)?, node.dtype(input))
}

fn swish(node: &Node, x: ValueId) -> Result<ValueId> {
    node.swish(x, node.float_or("alpha", 1.0)?)
}

fn thresholded_relu(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    node.select(node.less(node.float_or("alpha", 1.0)?, x)?, x, 0.0)
}

/// Before opset 13, the softmax family works on all the axes from `axis` on, as one.
fn along_axis(node: &Node, function: impl FnOnce(ValueId, i64) -> Result<ValueId>) -> Result<ValueId> {
    let x = node.input(0)?;
    let axis = node.int_or("axis", if node.since(13) { -1 } else { 1 })?;
    if node.since(13) || axis == -1 || node.ty(x).rank().is_some_and(|rank| axis == rank as i64 - 1) {
        return function(x, axis);
    }
    node.reshape_like(function(node.apply(Op::Flatten { axis }, &[x])?, 1)?, x)
}

fn hardmax(node: &Node, x: ValueId, axis: i64) -> Result<ValueId> {
    // An empty axis has no largest element, so it gets one, which the result then does not have.
    let missing = node.max(node.sub(1_i64, node.dim(x, axis)?)?, 0_i64)?;
    let searched = if node.known_integer(missing) == Some(0) { x } else { node.pad_end(x, axis, missing, 0.0)? };
    let first = node.apply(Op::ArgReduce { axis, largest: true, keep_axis: true, last: false }, &[searched])?;
    node.cast(node.equal(node.positions(x, axis)?, first)?, node.dtype(x))
}

/// From opset 7 to 11 a model cannot ask for training, so nothing is dropped.
fn dropout(node: &Node) -> Result<Vec<ValueId>> {
    let x = node.input(0)?;
    let ratio = if node.since(12) { node.optional(1) } else { None };
    let training = if node.since(12) {
        node.optional(2)
    } else {
        Some(node.scalar(DType::Bool, i64::from(!node.flag("is_test", node.since(7))?))?)
    };
    let mask_type = if node.since(10) { DType::Bool } else { node.dtype(x) };
    let Some(training) = training.filter(|&training| node.fact(training).ints() != Some(vec![0])) else {
        let mask = node.wants(1).then(|| node.expand(node.scalar(mask_type, 1_i64)?, node.shape(x)?));
        return [Ok(x)].into_iter().chain(mask).collect();
    };
    let ratio = match ratio {
        Some(ratio) => node.cast(node.single(ratio)?, DType::F32)?,
        None => node.scalar(DType::F32, node.float_or("ratio", 0.5)?)?,
    };
    let ratio = node.select(node.single(training)?, ratio, 0.0)?;
    let drawn = node.random(Distribution::Uniform, node.shape(x)?, node.int_or("seed", 0)? as u32)?;
    let is_kept = node.less_or_equal(ratio, drawn)?;
    let scaled = node.widened(x, |x| node.div(x, node.cast(node.sub(1.0, ratio)?, node.dtype(x))?))?;
    Ok(vec![node.select(is_kept, scaled, 0.0)?, node.cast(is_kept, mask_type)?])
}
