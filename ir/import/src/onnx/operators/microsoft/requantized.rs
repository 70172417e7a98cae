//! Operators from bytes to bytes, which ONNX Runtime's quantiser writes. Most dequantise, compute and quantise again.

use oarlock_ir::{DType, Op, Reduction, UnaryOp, ValueId};

use super::quantized::dequantized;
use crate::error::Result;
use crate::onnx::node::Node;
use crate::onnx::operators::{quantization, window};
use crate::onnx::table::{Operator, one};

const POOL: &str =
    "auto_pad=NOTSET|SAME_UPPER|SAME_LOWER|VALID| ceil_mode channels_last count_include_pad kernel_shape pads strides";
const CONV: &str =
    "auto_pad=NOTSET|SAME_UPPER|SAME_LOWER|VALID| channels_last dilations group kernel_shape pads strides";
const MAX_POOL: &str = "auto_pad=NOTSET|SAME_UPPER|SAME_LOWER|VALID| ceil_mode dilations kernel_shape pads strides";

pub const OPERATORS: &[Operator] = &[
    one("com.microsoft.NhwcMaxPool", 1, MAX_POOL, |node| window::max_pool_of_pixels(node, node.input(0)?)),
    one("com.microsoft.QGemm", 1, "alpha transA transB", gemm),
    one("com.microsoft.QLinearAdd", 1, "", add),
    one("com.microsoft.QLinearAveragePool", 1, POOL, |node| on_images(node, |x| window::average_pool(node, x))),
    one("com.microsoft.QLinearConcat", 1, "axis", |node| {
        let parts = (2..node.inputs.len()).step_by(3).map(|position| real(node, position));
        quantized(node, node.concat(&parts.collect::<Result<Vec<_>>>()?, node.required("axis", Node::int)?)?, 0, 2)
    }),
    one("com.microsoft.QLinearConv", 1, CONV, |node| {
        in_either_layout(node, node.input(0)?, |x| quantization::quantized_conv(node, x))
    }),
    one("com.microsoft.QLinearGlobalAveragePool", 1, "channels_last", |node| {
        on_images(node, |x| node.reduce(Reduction::Mean, x, node.axes_from(x, 2)?, true))
    }),
    one("com.microsoft.QLinearLeakyRelu", 1, "alpha", |node| {
        quantized(node, node.prelu(real(node, 0)?, node.float_or("alpha", 0.01)?)?, 3, 0)
    }),
    one("com.microsoft.QLinearMul", 1, "", multiply),
    one("com.microsoft.QLinearSigmoid", 1, "", |node| {
        quantized(node, node.unary(UnaryOp::Sigmoid, real(node, 0)?)?, 3, 0)
    }),
    one("com.microsoft.QLinearSoftmax", 1, "axis opset", softmax),
    one("com.microsoft.QLinearWhere", 1, "", |node| {
        quantized(node, node.select(node.input(0)?, real(node, 1)?, real(node, 4)?)?, 7, 1)
    }),
];

/// The input at this position, whose scale and zero point follow it.
fn real(node: &Node, position: usize) -> Result<ValueId> {
    dequantized(node, node.input(position)?, [position + 1, position + 2])
}

/// Given the position of the scale, which the zero point follows, and that of an input with the result's type.
fn quantized(node: &Node, x: ValueId, scale: usize, like: usize) -> Result<ValueId> {
    let zero = node.optional(scale + 1).map(|zero| node.single(zero)).transpose()?;
    let dtype = node.dtype(zero.unwrap_or(node.input(like)?));
    quantization::to_levels(node, x, node.single(node.input(scale)?)?, zero, dtype)
}

/// The scale or zero point at this position, as one `f32`. One that is left out is 0.
fn parameter(node: &Node, position: usize) -> Result<ValueId> {
    match node.optional(position) {
        Some(given) => node.cast(node.single(given)?, DType::F32),
        None => node.scalar(DType::F32, 0.0),
    }
}

/// Adds in the order of ONNX Runtime, which rounds after it has added the zero point.
///
/// The quantiser often picks scales that make sums land on exact halves. The order decides which way those round.
fn add(node: &Node) -> Result<ValueId> {
    let a_ratio = node.div(parameter(node, 1)?, parameter(node, 6)?)?;
    let b_ratio = node.div(parameter(node, 4)?, parameter(node, 6)?)?;
    let zeros = node.add(node.mul(a_ratio, parameter(node, 2)?)?, node.mul(b_ratio, parameter(node, 5)?)?)?;
    let offset = node.sub(parameter(node, 7)?, zeros)?;
    let a = node.mul(node.cast(node.input(0)?, DType::F32)?, a_ratio)?;
    let b = node.mul(node.cast(node.input(3)?, DType::F32)?, b_ratio)?;
    quantization::round_to(node, node.add(a, node.add(b, offset)?)?, None, node.dtype(node.input(0)?))
}

/// Multiplies in the order of ONNX Runtime, which joins the three scales first.
///
/// An attention mask is quantised with a scale so large that dequantising it may overflow.
fn multiply(node: &Node) -> Result<ValueId> {
    let ratio = node.div(node.mul(parameter(node, 1)?, parameter(node, 4)?)?, parameter(node, 6)?)?;
    let a = node.sub(node.cast(node.input(0)?, DType::F32)?, parameter(node, 2)?)?;
    let b = node.sub(node.cast(node.input(3)?, DType::F32)?, parameter(node, 5)?)?;
    let steps = node.add(node.mul(node.mul(a, b)?, ratio)?, parameter(node, 7)?)?;
    quantization::round_to(node, steps, None, node.dtype(node.input(0)?))
}

/// Applies a function that takes and gives channels first, wherever the attribute `channels_last` puts those of `x`.
fn in_either_layout(node: &Node, x: ValueId, function: impl FnOnce(ValueId) -> Result<ValueId>) -> Result<ValueId> {
    if node.flag("channels_last", false)? { node.via_channels_first(x, function) } else { function(x) }
}

/// Applies a function of floats with channels first to the node's quantised images.
fn on_images(node: &Node, function: impl FnOnce(ValueId) -> Result<ValueId>) -> Result<ValueId> {
    quantized(node, in_either_layout(node, real(node, 0)?, function)?, 3, 0)
}

/// Before opset 13, the axes from `axis` on count as one.
fn softmax(node: &Node) -> Result<ValueId> {
    let x = real(node, 0)?;
    let is_flattened = node.required("opset", Node::int)? < 13;
    let axis = node.int_or("axis", if is_flattened { 1 } else { -1 })?;
    let along = |x, axis| node.apply(Op::Softmax { axis, log: false }, &[x]);
    let shares = if is_flattened {
        node.reshape_like(along(node.apply(Op::Flatten { axis }, &[x])?, 1)?, x)?
    } else {
        along(x, axis)?
    };
    quantized(node, shares, 3, 0)
}

/// The bias has the scale of the product. Without a scale of its own, the result stays a float.
fn gemm(node: &Node) -> Result<ValueId> {
    let oriented = |position, flag| {
        if node.flag(flag, false)? { node.transpose(node.input(position)?, &[1, 0]) } else { node.input(position) }
    };
    let operands = [oriented(0, "transA")?, oriented(3, "transB")?, node.input(2)?, node.input(5)?];
    let sums = node.cast(node.apply(Op::MatMulInteger { epilogue: None }, &operands)?, DType::F32)?;
    let sums = node.optional(6).map_or(Ok(sums), |bias| node.add(sums, node.cast(bias, DType::F32)?))?;
    let scale = node.mul(node.mul(node.single(node.input(1)?)?, node.input(4)?)?, node.float_or("alpha", 1.0)?)?;
    let y = node.mul(sums, scale)?;
    if node.optional(7).is_some() { quantized(node, y, 7, 0) } else { Ok(y) }
}
