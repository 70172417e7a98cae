//! Products with quantised weights.

use oarlock_ir::{Constant, DType, Op, Scalar, ValueId};

use super::fused::plus;
use crate::error::{Result, invalid, unsupported};
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("com.microsoft.DynamicQuantizeMatMul", 1, "", |node| {
        let a = node.push(Op::DynamicQuantize, &[node.input(0)?], &[])?;
        plus(node, integer_product(node, [a[0], a[1]], Some(a[2]), [2, 3])?, 4)
    }),
    one("com.microsoft.MatMulIntegerToFloat", 1, "", |node| {
        let product = integer_product(node, [node.input(0)?, node.input(2)?], node.optional(4), [3, 5])?;
        plus(node, node.cast(product, node.dtype(node.input(2)?))?, 6)
    }),
    // `accuracy_level` only allows less precision.
    one("com.microsoft.MatMulNBits", 1, "K N accuracy_level bits=2|4|8 block_size weight_prepacked=0", |node| {
        let weights = node.transpose(node.constant(dequantize(node)?), &[1, 0])?;
        node.widened(node.input(0)?, |x| plus(node, node.matmul(x, weights)?, 5))
    }),
];

/// The product with the node's input 1, given the positions of that one's scale and zero point.
fn integer_product(
    node: &Node,
    [a, a_scale]: [ValueId; 2],
    a_zero: Option<ValueId>,
    [b_scale, b_zero]: [usize; 2],
) -> Result<ValueId> {
    let (b, zero) = (node.input(1)?, |given: Option<_>, x| given.map_or_else(|| node.scalar(node.dtype(x), 0_i64), Ok));
    let operands = [a, b, zero(a_zero, a)?, zero(node.optional(b_zero), b)?];
    let product = node.cast(node.apply(Op::MatMulInteger { epilogue: None }, &operands)?, DType::F32)?;
    node.mul(product, node.mul(node.widen(a_scale)?, node.widen(node.input(b_scale)?)?)?)
}

/// The elements of an input that must be a constant of this many.
fn loaded(node: &Node, position: usize, count: Option<usize>) -> Result<Constant> {
    let value = node.input(position)?;
    let constant = node.builder.borrow().program().constant(value).cloned();
    let constant = constant.ok_or_else(|| unsupported!("an input at position {position} that is not a constant"))?;
    if Some(constant.element_count()) != count {
        return Err(invalid!("its input at position {position} is {}, which does not fit K and N", constant.ty()));
    }
    Ok(constant.load()?)
}

/// The weights as `f32[N, K]`. Each row is cut into blocks with a scale and a zero point each, and codes fill a byte
/// from its low bits up.
fn dequantize(node: &Node) -> Result<Constant> {
    let (rows, depth) = (node.required("N", Node::size)?, node.required("K", Node::size)?);
    let (bits, block) = (node.size("bits")?.unwrap_or(4), node.required("block_size", Node::size)?);
    if node.optional(4).is_some() {
        return Err(unsupported!("the input g_idx"));
    }
    if block < 16 || !block.is_power_of_two() || depth == 0 || node.dtype(node.input(1)?) != DType::U8 {
        return Err(invalid!(
            "it needs weights of u8, a K above 0, and a block_size that is a power of two from 16 up"
        ));
    }
    let (blocks, per_byte) = (depth.div_ceil(block), 8 / bits);
    let (row_bytes, zero_bytes) = (blocks * (block / per_byte), blocks.div_ceil(per_byte));
    let (codes, scales) = (loaded(node, 1, rows.checked_mul(row_bytes))?, loaded(node, 2, rows.checked_mul(blocks))?);
    let is_packed = |zeros| node.dtype(zeros) == DType::U8;
    let zeros = node
        .optional(3)
        .map(|zeros| loaded(node, 3, rows.checked_mul(if is_packed(zeros) { zero_bytes } else { blocks })));
    let zeros = zeros.transpose()?;
    fn bytes(constant: &Constant) -> &[u8] {
        constant.bytes().unwrap_or_default()
    }
    let code =
        |row: &[u8], at: usize| f32::from(row[at / per_byte] >> (at % per_byte * bits) & (u8::MAX >> (8 - bits)));
    let number = |constant: &Constant, at: usize| {
        let size = constant.dtype().size();
        Scalar::to_f64(constant.dtype().read(&bytes(constant)[at * size..][..size])) as f32
    };
    Ok(Constant::filled_by(DType::F32, &[rows, depth], |weights| {
        let rows = weights.as_chunks_mut::<4>().0.chunks_exact_mut(depth).zip(bytes(&codes).chunks_exact(row_bytes));
        for (row, (weights, codes)) in rows.enumerate() {
            for (at, (weights, codes)) in weights.chunks_mut(block).zip(codes.chunks(block / per_byte)).enumerate() {
                let zero = match &zeros {
                    None => f32::from(1_u8 << (bits - 1)),
                    Some(zeros) if zeros.dtype() == DType::U8 => code(&bytes(zeros)[row * zero_bytes..], at),
                    Some(zeros) => number(zeros, row * blocks + at),
                };
                let scale = number(&scales, row * blocks + at);
                for (column, weight) in weights.iter_mut().enumerate() {
                    *weight = ((code(codes, column) - zero) * scale).to_ne_bytes();
                }
            }
        }
        Ok(())
    })?)
}
