//! Finds a softmax or its logarithm that is spelled out as a maximum, powers and their sum. Whole, it takes fewer
//! passes over the data, and keeps the digits of a logarithm near 0, which the sum would round away.

use super::matching::Matcher;
use super::rewrite::{Result, Rewriter};
use crate::{BinaryOp, Instruction, Op, Reduction, UnaryOp, ValueId};

/// A reduction over one axis, which it keeps: its operand, and that axis.
fn along_axis(matcher: &mut Matcher<'_>, reduction: Reduction, value: ValueId) -> Option<(ValueId, i64)> {
    let wanted = |op: &Op| matches!(op, Op::Reduce(reduce) if reduce.reduction == reduction && reduce.keep_axes);
    let &[x, axes] = &matcher.producer(value, wanted)?.operands[..] else { return None };
    let axis = matcher.program.fact(axes).scalar()?.to_i64();
    // Counted from the back where possible, so that two spellings of one axis compare equal.
    match matcher.program.ty(x).rank() {
        Some(rank) if axis >= 0 => Some((x, axis - rank as i64)),
        _ => Some((x, axis)),
    }
}

/// The operand and the axis, if `first / second` is a softmax or, with `log`, if `first - second` is its logarithm.
fn find(matcher: &mut Matcher<'_>, log: bool, [first, second]: [ValueId; 2]) -> Option<(ValueId, i64)> {
    let sum = if log { matcher.unary(UnaryOp::Log, second)? } else { second };
    let (powers, axis) = along_axis(matcher, Reduction::Sum, sum)?;
    let shifted = matcher.unary(UnaryOp::Exp, powers)?;
    if first != if log { shifted } else { powers } {
        return None;
    }
    let [x, largest] = matcher.binary(BinaryOp::Sub, shifted)?;
    along_axis(matcher, Reduction::Max, largest).filter(|&found| found == (x, axis))
}

pub fn rewrite(rewriter: &mut Rewriter<'_>, instruction: &Instruction) -> Result<Option<ValueId>> {
    let (Op::Binary(op @ (BinaryOp::Sub | BinaryOp::Div)), &[first, second]) =
        (&instruction.op, &instruction.operands[..])
    else {
        return Ok(None);
    };
    let mut matcher = Matcher::new(rewriter.old);
    let log = *op == BinaryOp::Sub;
    let Some((x, axis)) = find(&mut matcher, log, [first, second]) else { return Ok(None) };
    rewriter.credit(matcher.seen.into_iter().rev().chain([instruction]));
    rewriter.builder.apply(Op::Softmax { axis, log }, &[rewriter.map(x)?]).map(Some)
}
