//! Products with quantised weights, and rows of quantised tables.

use oarlock_ir::{BinaryOp, Constant, DType, Op, ValueId};

use super::fused::plus;
use crate::error::{Result, invalid, unsupported};
use crate::onnx::node::Node;
use crate::onnx::operators::quantization;
use crate::onnx::table::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("com.microsoft.DequantizeLinear", 1, "axis", quantization::dequantize),
    one("com.microsoft.DynamicQuantizeMatMul", 1, "", |node| {
        let a = node.push(Op::DynamicQuantize, &[node.input(0)?], &[])?;
        plus(node, integer_product(node, [a[0], a[1]], Some(a[2]), [2, 3])?, 4)
    }),
    one("com.microsoft.GatherBlockQuantized", 1, "bits=2|4|8 block_size gather_axis quantize_axis", gather_blocks),
    one("com.microsoft.MatMulIntegerToFloat", 1, "", |node| {
        let product = integer_product(node, [node.input(0)?, node.input(2)?], node.optional(4), [3, 5])?;
        plus(node, node.cast(product, node.dtype(node.input(2)?))?, 6)
    }),
    // `accuracy_level` only allows less precision.
    one("com.microsoft.MatMulNBits", 1, "K N accuracy_level bits=2|4|8 block_size weight_prepacked=0", block_product),
    one("com.microsoft.QuantizeLinear", 1, "axis", quantization::quantize),
];

/// `x` as `f32`, given the positions of its one scale and its zero point.
pub fn dequantized(node: &Node, x: ValueId, [scale, zero]: [usize; 2]) -> Result<ValueId> {
    let (steps, float) = (node.cast(x, DType::F32)?, |parameter| node.cast(node.single(parameter)?, DType::F32));
    let steps = node.optional(zero).map_or(Ok(steps), |zero| node.sub(steps, float(zero)?))?;
    node.mul(steps, float(node.input(scale)?)?)
}

/// Only the rows that are picked are dequantised. Bytes may hold several codes, from their low end up.
fn gather_blocks(node: &Node) -> Result<ValueId> {
    let (table, indices, block) = (node.input(0)?, node.input(1)?, node.int_or("block_size", 128)?);
    let (dtype, axis) = (node.dtype(table), node.known_axis(table, node.int_or("gather_axis", 0)?)?);
    let blocked = node.known_axis(table, node.int_or("quantize_axis", 1)?)?;
    if dtype.has_fractions() || axis == blocked || blocked + 1 != node.known_rank(table)? {
        return Err(unsupported!("a table that is not of integers, in blocks along a last axis that is not gathered"));
    }
    if block < 1 {
        return Err(invalid!("its block_size is {block}"));
    }
    let bits = if dtype == DType::U8 { node.int_or("bits", 4)? } else { 8 };
    let codes = |all| {
        let picked = node.gather(all, indices, axis as i64)?;
        if bits == 8 {
            return node.cast(picked, DType::F32);
        }
        let shifts = node.constant(Constant::vector(&Vec::from_iter((0..8_u8).step_by(bits as usize))));
        let shifted = node.apply(Op::Binary(BinaryOp::ShiftRight), &[node.unsqueeze(picked, &[-1])?, shifts])?;
        let shape = [node.dims(picked, 0, -1)?, node.mul(node.dim(picked, -1)?, 8 / bits)?];
        node.cast(node.reshape_to(node.and(shifted, (1_i64 << bits) - 1)?, &shape)?, DType::F32)
    };
    let (steps, scales) = (codes(table)?, node.gather(node.input(2)?, indices, axis as i64)?);
    let blocks = node.div(node.iota(node.dim(steps, -1)?)?, block)?;
    let steps = match node.optional(3) {
        Some(zeros) => node.sub(steps, node.gather(codes(zeros)?, blocks, -1)?)?,
        None if dtype == DType::U8 => node.sub(steps, 1_i64 << (bits - 1))?,
        None => steps,
    };
    node.widened(scales, |scales| node.mul(steps, node.gather(scales, blocks, -1)?))
}

/// The product with the node's input 1, given the positions of that one's scale and zero point.
pub fn integer_product(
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

/// An input that must be a constant of this many elements.
fn constant(node: &Node, position: usize, count: Option<usize>) -> Result<Constant> {
    let value = node.input(position)?;
    let constant = node.builder.borrow().program().constant(value).cloned();
    let constant = constant.ok_or_else(|| unsupported!("an input at position {position} that is not a constant"))?;
    if Some(constant.element_count()) != count {
        return Err(invalid!("its input at position {position} is {}, which does not fit K and N", constant.ty()));
    }
    Ok(constant)
}

/// One of the codes of `bits` bits that fill each byte from its low end up.
fn code(bytes: &[u8], bits: usize, at: usize) -> f32 {
    f32::from(bytes[at * bits / 8] >> (at * bits % 8) & (u8::MAX >> (8 - bits)))
}

/// A number for each block of each column, as `[blocks, columns]`. Bytes hold codes, and each column starts a new one.
fn per_block(node: &Node, position: usize, [blocks, columns, bits]: [usize; 3]) -> Result<Vec<f32>> {
    let dtype = node.dtype(node.input(position)?);
    let each = if dtype == DType::U8 { (blocks * bits).div_ceil(8) } else { blocks };
    let given = constant(node, position, columns.checked_mul(each))?.load()?;
    node.importer.model.storage.allow(blocks * columns * size_of::<f32>())?;
    let number = |index: usize| {
        let (block, own) =
            (index / columns, &given.bytes().unwrap_or_default()[index % columns * each * dtype.size()..]);
        match dtype {
            DType::U8 => code(own, bits, block),
            _ => dtype.read(&own[block * dtype.size()..][..dtype.size()]).to_f64() as f32,
        }
    };
    Ok((0..blocks * columns).map(number).collect())
}

/// Each column of the weights is cut into blocks, with a scale and a zero point each. Those of 4 bits stay as they are,
/// and others become `f32`.
fn block_product(node: &Node) -> Result<ValueId> {
    let (columns, depth) = (node.required("N", Node::size)?, node.required("K", Node::size)?);
    let (bits, block) = (node.size("bits")?.unwrap_or(4), node.required("block_size", Node::size)?);
    if node.optional(4).is_some() {
        return Err(unsupported!("the input g_idx"));
    }
    if block < 16 || !block.is_power_of_two() || depth == 0 || node.dtype(node.input(1)?) != DType::U8 {
        return Err(invalid!(
            "it needs weights of u8, a K above 0, and a block_size that is a power of two from 16 up"
        ));
    }
    let (blocks, bytes) = (depth.div_ceil(block), block / 8 * bits);
    let codes = constant(node, 1, blocks.checked_mul(bytes).and_then(|each| columns.checked_mul(each)))?;
    let scales = per_block(node, 2, [blocks, columns, bits])?;
    let zeros = node.optional(3).map(|_| per_block(node, 3, [blocks, columns, bits])).transpose()?;
    let middle = f32::from(1_u8 << (bits - 1));
    if bits != 4 {
        node.importer.model.storage.allow(depth * columns * size_of::<f32>())?;
        let codes = codes.load()?;
        let weights = Constant::filled_by(DType::F32, &[depth, columns], |weights| {
            for (index, weight) in weights.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                let (step, column) = (index / columns, index % columns);
                let (at, code) = (
                    step / block * columns + column,
                    code(codes.bytes().unwrap_or_default(), bits, column * blocks * block + step),
                );
                *weight = ((code - zeros.as_ref().map_or(middle, |zeros| zeros[at])) * scales[at]).to_ne_bytes();
            }
            Ok(())
        })?;
        return node.widened(node.input(0)?, |x| plus(node, node.matmul(x, node.constant(weights))?, 5));
    }
    let (given, shape) = (node.input(1)?, [columns, blocks, bytes]);
    let weights =
        if codes.shape() == shape { given } else { node.reshape(given, node.list(&shape.map(|size| size as i64)))? };
    let zeros = zeros.map_or(Ok(Constant::scalar(middle)), |zeros| Constant::new(&[blocks, columns], &zeros))?;
    let (scales, zeros) = (node.constant(Constant::new(&[blocks, columns], &scales)?), node.constant(zeros));
    node.widened(node.input(0)?, |x| {
        if node.ty(x).dims().and_then(|dims| *dims.last()?).is_some_and(|own| own != depth) {
            return Err(invalid!("its K is {depth}, but its input is {}", node.ty(x)));
        }
        plus(node, node.apply(Op::MatMul4Bit { epilogue: None }, &[x, weights, scales, zeros])?, 5)
    })
}
