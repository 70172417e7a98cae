//! Products with quantised weights.

use oarlock_ir::{Constant, DType, Op, ValueId};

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
    one("com.microsoft.MatMulNBits", 1, "K N accuracy_level bits=2|4|8 block_size weight_prepacked=0", block_product),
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
