//! Spells an append as a pad and a scatter.

use super::rewrite::{Result, Rewriter};
use crate::{BinaryOp, Builder, Constant, DType, Instruction, Op, PadMode, ValueId, geometry};

pub fn rewrite(rewriter: &mut Rewriter<'_>, instruction: &Instruction) -> Result<Option<ValueId>> {
    let Op::Append { axis, ends } = instruction.op else { return Ok(None) };
    let ty = rewriter.old.ty(instruction.operands[0]);
    let Some(rank) = ty.rank() else { return Ok(None) };
    let Some(axis) = geometry::index(axis, rank) else { return Ok(None) };
    let &[cache, rows, positions, length] = &rewriter.operands(instruction)?[..] else { return Ok(None) };
    let builder = &mut rewriter.builder;
    let zero = builder.constant(Constant::scalar(0_i64));
    let one = builder.constant(Constant::scalar(1_i64));
    let held = size(builder, cache, axis)?;
    let count = size(builder, rows, axis)?;

    let length = builder.apply(Op::Cast(DType::I64), &[length])?;
    let length = as_column(builder, length, 1)?;
    let missing = builder.binary(BinaryOp::Sub, length, held)?;
    let missing = builder.binary(BinaryOp::Max, missing, zero)?;
    let none_before = builder.constant(Constant::vector(&[0_i64]));
    let pads = builder.apply(Op::Concat { axis: 0 }, &[none_before, missing])?;
    let filling = builder.constant(Constant::from_bytes(ty.dtype(), &[], &vec![0; ty.dtype().size()])?);
    let axes = builder.constant(Constant::vector(&[axis as i64]));
    let mut padded = builder.apply(Op::Pad(PadMode::Constant), &[cache, pads, filling, axes])?;

    let mut starts = positions;
    if ends {
        starts = builder.binary(BinaryOp::Sub, starts, count)?;
        starts = builder.binary(BinaryOp::Max, starts, zero)?;
    }
    // Looking each start up among those that are allowed refuses any other. A negative one would count from the end.
    let allowed_count = builder.binary(BinaryOp::Add, held, one)?;
    let allowed = builder.apply(Op::Range, &[zero, allowed_count, one])?;
    let is_negative = builder.binary(BinaryOp::Less, starts, zero)?;
    starts = builder.apply(Op::Select, &[is_negative, allowed_count, starts])?;
    starts = builder.apply(Op::Gather { axis: 0 }, &[allowed, starts])?;

    let starts = as_column(builder, starts, rank)?;
    if ends {
        let padded_length = size(builder, padded, axis)?;
        let places = builder.apply(Op::Range, &[zero, padded_length, one])?;
        let places = as_column(builder, places, rank - axis)?;
        let is_kept = builder.binary(BinaryOp::Less, places, starts)?;
        padded = builder.apply(Op::Select, &[is_kept, padded, filling])?;
    }
    let steps = builder.apply(Op::Range, &[zero, count, one])?;
    let steps = as_column(builder, steps, rank - axis)?;
    let targets = builder.binary(BinaryOp::Add, starts, steps)?;
    let shape = builder.apply(Op::Shape, &[rows])?;
    let targets = builder.apply(Op::Expand, &[targets, shape])?;
    builder.apply(Op::ScatterElements { axis: axis as i64, reduction: None }, &[padded, targets, rows]).map(Some)
}

/// The length of an axis, with no axes of its own.
fn size(builder: &mut Builder, x: ValueId, axis: usize) -> Result<ValueId> {
    let shape = builder.apply(Op::Shape, &[x])?;
    let axis = builder.constant(Constant::scalar(axis as i64));
    builder.apply(Op::Gather { axis: 0 }, &[shape, axis])
}

/// All the elements of `x`, along the first of `rank` axes.
fn as_column(builder: &mut Builder, x: ValueId, rank: usize) -> Result<ValueId> {
    let mut shape = vec![1_i64; rank];
    shape[0] = -1;
    let shape = builder.constant(Constant::vector(&shape));
    builder.apply(Op::Reshape { allow_zero: true }, &[x, shape])
}
