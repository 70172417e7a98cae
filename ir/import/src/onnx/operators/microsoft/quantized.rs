//! Products of 8-bit and 16-bit integers, and the conversions around them.

use oarlock_ir::{DType, Op, ValueId};

use super::fused::plus;
use crate::error::Result;
use crate::onnx::node::Node;
use crate::onnx::operators::quantization;
use crate::onnx::table::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("com.microsoft.DequantizeLinear", 1, "axis", quantization::dequantize),
    one("com.microsoft.DynamicQuantizeMatMul", 1, "", |node| {
        let a = node.push(Op::DynamicQuantize, &[node.input(0)?], &[])?;
        plus(node, integer_product(node, [a[0], a[1]], Some(a[2]), [2, 3])?, 4)
    }),
    one("com.microsoft.MatMulInteger16", 1, "", |node| {
        let a = node.input(0)?;
        let b = node.input(1)?;
        let sums = if node.dtype(a) == DType::U16 && node.dtype(b) == DType::U16 { DType::U32 } else { DType::I32 };
        node.matmul(node.cast(a, sums)?, node.cast(b, sums)?)
    }),
    one("com.microsoft.MatMulIntegerToFloat", 1, "", |node| {
        let product = integer_product(node, [node.input(0)?, node.input(2)?], node.optional(4), [3, 5])?;
        plus(node, node.cast(product, node.dtype(node.input(2)?))?, 6)
    }),
    one("com.microsoft.QuantizeLinear", 1, "axis", quantization::quantize),
];

/// `x` as `f32`, given the positions of its one scale and its zero point.
pub fn dequantized(node: &Node, x: ValueId, [scale, zero]: [usize; 2]) -> Result<ValueId> {
    let scale = node.cast(node.single(node.input(scale)?)?, DType::F32)?;
    quantization::from_levels(node, x, scale, node.optional(zero).map(|zero| node.single(zero)).transpose()?)
}

/// The product with the node's input 1, given the positions of that one's scale and zero point.
pub fn integer_product(
    node: &Node,
    [a, a_scale]: [ValueId; 2],
    a_zero: Option<ValueId>,
    [b_scale, b_zero]: [usize; 2],
) -> Result<ValueId> {
    let b = node.input(1)?;
    let zero = |given: Option<_>, x| given.map_or_else(|| node.scalar(node.dtype(x), 0_i64), Ok);
    let operands = [a, b, zero(a_zero, a)?, zero(node.optional(b_zero), b)?];
    let product = node.cast(node.apply(Op::MatMulInteger { epilogue: None }, &operands)?, DType::F32)?;
    node.mul(product, node.mul(node.widen(a_scale)?, node.widen(node.input(b_scale)?)?)?)
}
