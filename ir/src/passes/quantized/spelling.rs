//! Spells the operations on quantised tensors in arithmetic on floats.

use crate::passes::rewrite::{Result, Rewriter};
use crate::{BinaryOp, Builder, CodeBits, Constant, Conv, DType, Instruction, Op, UnaryOp, ValueId};

pub fn rewrite(rewriter: &mut Rewriter<'_>, instruction: &Instruction) -> Result<Option<ValueId>> {
    let operands = rewriter.operands(instruction)?;
    let builder = &mut rewriter.builder;
    let spelled = match (&instruction.op, &operands[..]) {
        (Op::Quantize, &[x, scale, zero]) => quantize(builder, x, scale, zero)?,
        (Op::Dequantize, &[x, scale, zero]) => {
            let steps = centered(builder, x, zero, DType::F32)?;
            builder.binary(BinaryOp::Mul, steps, scale)?
        }
        (Op::ConvInteger(conv), &[x, weights, x_zero, weights_zero]) if conv.epilogue.is_none() => {
            convolve(builder, conv, [x, x_zero], [weights, weights_zero])?
        }
        (&Op::GatherCoded(bits), &[indices, codes, scales, zeros]) => {
            let columns = builder.apply(Op::Gather { axis: 0 }, &[codes, indices])?;
            decode(builder, columns, bits, [scales, zeros], indices)?
        }
        _ => return Ok(None),
    };
    Ok(Some(spelled))
}

fn centered(builder: &mut Builder, x: ValueId, zero: ValueId, dtype: DType) -> Result<ValueId> {
    let x = builder.apply(Op::Cast(dtype), &[x])?;
    let zero = builder.apply(Op::Cast(dtype), &[zero])?;
    builder.binary(BinaryOp::Sub, x, zero)
}

/// The weights that some columns' codes stand for, with each column along the last axis. The columns are those at the `indices`.
fn decode(
    builder: &mut Builder,
    mut codes: ValueId,
    bits: CodeBits,
    parameters: [ValueId; 2],
    indices: ValueId,
) -> Result<ValueId> {
    let last = builder.constant(Constant::vector(&[-1_i64]));
    if bits == CodeBits::Four {
        let shifts = builder.constant(Constant::vector(&[0_u8, 4]));
        let mask = builder.constant(Constant::scalar(0xf_u8));
        let bytes = builder.apply(Op::Unsqueeze, &[codes, last])?;
        let shifted = builder.binary(BinaryOp::ShiftRight, bytes, shifts)?;
        let nibbles = builder.binary(BinaryOp::And, shifted, mask)?;
        codes = merge_last_axes(builder, nibbles)?;
    }
    let [scales, zeros] = parameters.map(|parameter| {
        if builder.program().ty(parameter).rank() == Some(0) {
            return Ok(parameter);
        }
        let by_column = builder.apply(Op::Transpose { permutation: None }, &[parameter])?;
        let chosen = builder.apply(Op::Gather { axis: 0 }, &[by_column, indices])?;
        builder.apply(Op::Unsqueeze, &[chosen, last])
    });
    let steps = centered(builder, codes, zeros?, DType::F32)?;
    let weights = builder.binary(BinaryOp::Mul, steps, scales?)?;
    merge_last_axes(builder, weights)
}

/// The sizes of some of a value's axes.
fn sizes(builder: &mut Builder, x: ValueId, start: i64, end: i64) -> Result<ValueId> {
    let shape = builder.apply(Op::Shape, &[x])?;
    let bounds = [start, end].map(|bound| builder.constant(Constant::vector(&[bound])));
    builder.apply(Op::Slice, &[shape, bounds[0], bounds[1]])
}

fn merge_last_axes(builder: &mut Builder, x: ValueId) -> Result<ValueId> {
    let outer = sizes(builder, x, 0, -2)?;
    let pair = [sizes(builder, x, -2, -1)?, sizes(builder, x, -1, i64::MAX)?];
    let merged = builder.binary(BinaryOp::Mul, pair[0], pair[1])?;
    let shape = builder.apply(Op::Concat { axis: 0 }, &[outer, merged])?;
    builder.apply(Op::Reshape { allow_zero: true }, &[x, shape])
}

/// The cast saturates. It makes NaN 0, which is the lowest level only of `u8`.
fn quantize(builder: &mut Builder, x: ValueId, scale: ValueId, zero: ValueId) -> Result<ValueId> {
    let dtype = builder.program().ty(zero).dtype();
    let steps = builder.binary(BinaryOp::Div, x, scale)?;
    let rounded = builder.unary(UnaryOp::Round, steps)?;
    let zero = builder.apply(Op::Cast(DType::F32), &[zero])?;
    let mut level = builder.binary(BinaryOp::Add, rounded, zero)?;
    if dtype == DType::I8 {
        let is_nan = builder.unary(UnaryOp::IsNan, level)?;
        let lowest = builder.constant(Constant::scalar(f32::from(i8::MIN)));
        level = builder.apply(Op::Select, &[is_nan, lowest, level])?;
    }
    builder.apply(Op::Cast(dtype), &[level])
}

/// `f64` holds every sum exactly. Each tensor comes with its zero point.
fn convolve(builder: &mut Builder, conv: &Conv, x: [ValueId; 2], weights: [ValueId; 2]) -> Result<ValueId> {
    let mut per_output = vec![1_i64; conv.window.strides.len() + 2];
    per_output[0] = -1;
    let mut center = |[tensor, zero]: [ValueId; 2]| {
        let shape = builder.constant(Constant::vector(&per_output));
        let zero = builder.apply(Op::Reshape { allow_zero: true }, &[zero, shape])?;
        centered(builder, tensor, zero, DType::F64)
    };
    let operands = [center(x)?, center(weights)?];
    let sums = builder.apply(Op::Conv(Box::new(conv.clone())), &operands)?;
    // Only a cast between integers wraps.
    let whole = builder.apply(Op::Cast(DType::I64), &[sums])?;
    builder.apply(Op::Cast(DType::I32), &[whole])
}
