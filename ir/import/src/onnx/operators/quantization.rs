//! Linear quantisation, and products of quantised tensors.

use oarlock_ir::{DType, Op, UnaryOp, ValueId};

use super::window::{CONV, describe_conv};
use crate::error::{Result, unsupported};
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, many, one};
use crate::onnx::tensor;

const QUANTIZE: &str =
    "axis@13.. saturate@19.. (only to floats of 8 bits or fewer) block_size@21.. output_dtype@21.. precision@23..";

pub const OPERATORS: &[Operator] = &[
    one("ConvInteger", 10, CONV, |node| integer_conv(node, node.input(0)?, 2, [1, 3])),
    one("DequantizeLinear", 10, "axis@13.. block_size@21.. output_dtype@23..", dequantize),
    many("DynamicQuantizeLinear", 11, "", |node| node.push(Op::DynamicQuantize, &[node.input(0)?], &[])),
    one("MatMulInteger", 10, "", |node| integer_product(node, [0, 2], [1, 3])),
    one("QLinearConv", 10, CONV, |node| quantized_conv(node, node.input(0)?)),
    one("QLinearMatMul", 10, "", quantized_matmul),
    one("QuantizeLinear", 10, QUANTIZE, quantize),
];

/// An attribute that holds an element type, or 0 for the default.
fn chosen_type(node: &Node, name: &str) -> Result<Option<DType>> {
    node.int(name)?.filter(|&code| code != 0).map(tensor::dtype).transpose()
}

/// Scales or zero points, for the whole of `x`, each slice along an axis or each block, shaped to broadcast.
fn spread(node: &Node, parameter: ValueId, x: ValueId) -> Result<ValueId> {
    let ty = node.ty(parameter);
    let axis = node.int_or("axis", 1)?;
    match node.size("block_size")? {
        _ if ty.element_count() == Some(1) => node.single(parameter),
        Some(block @ 1..) => node.gather(parameter, node.div(node.iota(node.dim(x, axis)?)?, block as i64)?, axis),
        _ => node.along(parameter, x, axis),
    }
}

pub fn dequantize(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let scale = node.input(1)?;
    let zero = node.optional(2).map(|zero| spread(node, zero, x)).transpose()?;
    let real = from_levels(node, x, spread(node, node.cast(scale, DType::F32)?, x)?, zero)?;
    let usual_type = if node.dtype(scale).is_float() { node.dtype(scale) } else { DType::F32 };
    node.cast(real, chosen_type(node, "output_dtype")?.unwrap_or(usual_type))
}

/// `(x - zero) * scale`, where the scale and the result are `f32`.
pub fn from_levels(node: &Node, x: ValueId, scale: ValueId, zero: Option<ValueId>) -> Result<ValueId> {
    let dtype = node.dtype(x);
    if dtype.is_byte() && zero.is_none_or(|zero| node.dtype(zero) == dtype) {
        return node.apply(Op::Dequantize, &[x, scale, or_zero(node, zero, dtype)?]);
    }
    let steps = node.cast(x, DType::F32)?;
    node.mul(zero.map_or(Ok(steps), |zero| node.sub(steps, node.cast(zero, DType::F32)?))?, scale)
}

fn or_zero(node: &Node, zero: Option<ValueId>, dtype: DType) -> Result<ValueId> {
    zero.map_or_else(|| node.scalar(dtype, 0_i64), Ok)
}

pub fn quantize(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let scale = node.input(1)?;
    let zero = node.optional(2);
    let dtype = zero.map(|zero| node.dtype(zero)).or(chosen_type(node, "output_dtype")?).unwrap_or(DType::U8);
    let precision = chosen_type(node, "precision")?.or(Some(node.dtype(scale)).filter(|dtype| dtype.is_float()));
    let precision = precision.unwrap_or(DType::F64);
    let scale = spread(node, node.cast(scale, precision)?, x)?;
    to_levels(node, node.cast(x, precision)?, scale, zero.map(|zero| spread(node, zero, x)).transpose()?, dtype)
}

/// Quantises `x` by a scale of its own type.
pub fn to_levels(node: &Node, x: ValueId, scale: ValueId, zero: Option<ValueId>, dtype: DType) -> Result<ValueId> {
    if dtype.is_byte() && node.dtype(x) == DType::F32 {
        return node.apply(Op::Quantize, &[x, scale, or_zero(node, zero, dtype)?]);
    }
    round_to(node, node.widen(node.div(x, scale)?)?, zero, dtype)
}

/// Rounds, adds the zero point, and saturates.
pub fn round_to(node: &Node, steps: ValueId, zero: Option<ValueId>, dtype: DType) -> Result<ValueId> {
    if dtype.is_byte() && node.dtype(steps) == DType::F32 {
        return to_levels(node, steps, node.scalar(DType::F32, 1.0)?, zero, dtype);
    }
    if dtype.is_compact() && dtype.has_fractions() {
        let moved = zero.map_or(Ok(steps), |zero| node.add(steps, node.cast(zero, node.dtype(steps))?))?;
        return super::elementwise::cast(node, moved, dtype);
    }
    if !dtype.is_integer() && !dtype.is_compact() {
        return Err(unsupported!("quantising to {dtype}"));
    }
    let rounded = node.unary(UnaryOp::Round, steps)?;
    node.cast(zero.map_or(Ok(rounded), |zero| node.add(rounded, node.cast(zero, node.dtype(rounded))?))?, dtype)
}

/// The zero point of a tensor, which is at this position among the inputs or is left out.
fn zero_point(node: &Node, position: usize, tensor: ValueId) -> Result<ValueId> {
    match node.optional(position) {
        Some(zero) if node.ty(zero).element_count() == Some(1) => node.single(zero),
        zero => or_zero(node, zero, node.dtype(tensor)),
    }
}

/// The `i32` product of two matrices, each given by its position among the inputs and that of its zero point.
fn integer_product(node: &Node, a: [usize; 2], b: [usize; 2]) -> Result<ValueId> {
    let zero = |[matrix, zero]: [usize; 2]| zero_point(node, zero, node.input(matrix)?);
    node.apply(Op::MatMulInteger { epilogue: None }, &[node.input(a[0])?, node.input(b[0])?, zero(a)?, zero(b)?])
}

fn quantized_matmul(node: &Node) -> Result<ValueId> {
    let product = node.cast(integer_product(node, [0, 2], [3, 5])?, DType::F32)?;
    // A vector has an entry for each row of `a` and of the result, but for each column of `b`.
    let parameter = |position, per_row: bool| {
        let value = node.input(position)?;
        match node.ty(value) {
            ty if ty.element_count() == Some(1) => node.single(value),
            ty if ty.rank() == Some(1) && per_row => node.with_unit_axes(value, 1),
            _ => Ok(value),
        }
    };
    let scale = |position, per_row| node.cast(parameter(position, per_row)?, DType::F32);
    let factor = node.div(node.mul(scale(1, true)?, scale(4, false)?)?, scale(6, true)?)?;
    round_to(node, node.mul(product, factor)?, Some(parameter(7, true)?), node.dtype(node.input(7)?))
}

/// A convolution of integers less their zero points, given the position of the zero point of `x`, and those of the weights
/// and theirs.
fn integer_conv(node: &Node, x: ValueId, x_zero: usize, [weights, weights_zero]: [usize; 2]) -> Result<ValueId> {
    let weights = node.input(weights)?;
    let operands = [x, weights, zero_point(node, x_zero, x)?, zero_point(node, weights_zero, weights)?];
    node.apply(Op::ConvInteger(Box::new(describe_conv(node, x, weights)?)), &operands)
}

/// The node's convolution of `x`, which has its channels first.
pub fn quantized_conv(node: &Node, x: ValueId) -> Result<ValueId> {
    let mut sums = node.cast(integer_conv(node, x, 2, [3, 5])?, DType::F32)?;
    if let Some(bias) = node.optional(8) {
        sums = node.add(sums, node.along(node.cast(bias, DType::F32)?, sums, 1)?)?;
    }
    let factor = node.div(node.mul(node.input(1)?, node.input(4)?)?, node.input(6)?)?;
    let steps = node.mul(sums, node.along(factor, sums, 1)?)?;
    round_to(node, steps, Some(node.single(node.input(7)?)?), node.dtype(node.input(7)?))
}
