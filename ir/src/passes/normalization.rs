//! Finds layer and RMS normalisation that are spelled out as means, a square and a root.

use super::matching::{Matcher, close};
use super::rewrite::{Result, Rewriter};
use crate::{BinaryOp, DType, Instruction, Normalize, Op, Reduction, UnaryOp, ValueId};

/// A mean over the last axes, which keeps them: its operand, and how many they are. It may be spelled as a sum over the
/// number of its terms.
fn trailing_mean(matcher: &mut Matcher<'_>, value: ValueId) -> Option<(ValueId, i64)> {
    if let Some(mean) = matcher.attempt(|matcher| trailing_reduction(matcher, value, Reduction::Mean)) {
        return Some(mean);
    }
    let (scale, sum) = matcher.scaled(value);
    let (x, axes) = trailing_reduction(matcher, sum, Reduction::Sum)?;
    let sizes = matcher.program.ty(x).dims()?.iter().rev().take(axes as usize);
    let terms = sizes.map(|size| size.map(|size| size as f64)).product::<Option<f64>>()?;
    close(scale * terms, 1.0).then_some((x, axes))
}

fn trailing_reduction(matcher: &mut Matcher<'_>, value: ValueId, reduction: Reduction) -> Option<(ValueId, i64)> {
    let is_wanted = |op: &Op| matches!(op, Op::Reduce(reduce) if reduce.reduction == reduction && reduce.keep_axes);
    let reduce = matcher.producer(value, is_wanted)?;
    let x = reduce.operands[0];
    let axes = matcher.program.fact(*reduce.operands.get(1)?).ints()?;
    let from_back = |&axis: &i64| if axis < 0 { Some(axis) } else { Some(axis - matcher.program.ty(x).rank()? as i64) };
    let mut axes: Vec<i64> = axes.iter().map(from_back).collect::<Option<_>>()?;
    axes.sort_unstable();
    let count = axes.len() as i64;
    (count > 0 && axes.into_iter().eq(-count..0)).then_some((x, count))
}

/// The `v` of `x / sqrt(v)`, or of `x` times the inverse root.
fn under_root(matcher: &mut Matcher<'_>, op: &Op, factor: ValueId) -> Option<ValueId> {
    let root = |matcher: &mut Matcher<'_>, value, exponent: f64| {
        let power = |matcher: &mut Matcher<'_>| {
            Some(matcher.with_number(BinaryOp::Pow, value).filter(|&(_, found)| found == exponent)?.0)
        };
        match matcher.attempt(power) {
            None if exponent > 0.0 => matcher.unary(UnaryOp::Sqrt, value),
            found => found,
        }
    };
    if *op == Op::Binary(BinaryOp::Div) {
        return root(matcher, factor, 0.5);
    }
    let one_over = |matcher: &mut Matcher<'_>| {
        Some(matcher.binary(BinaryOp::Div, factor).filter(|&[one, _]| matcher.number(one) == Some(1.0))?[1])
    };
    match matcher.unary(UnaryOp::Reciprocal, factor).or_else(|| matcher.attempt(one_over)) {
        Some(inverted) => root(matcher, inverted, 0.5),
        None => root(matcher, factor, -0.5),
    }
}

fn normalized(matcher: &mut Matcher<'_>, op: &Op, deviation: ValueId, factor: ValueId) -> Option<(ValueId, Normalize)> {
    let shifted = under_root(matcher, op, factor)?;
    let (variance, epsilon) = matcher.with_number(BinaryOp::Add, shifted)?;
    let (square, axes) = trailing_mean(matcher, variance)?;
    matcher.binary(BinaryOp::Mul, square).filter(|&factors| factors == [deviation; 2])?;
    let centered = matcher.attempt(|matcher| {
        let [x, mean] = matcher.binary(BinaryOp::Sub, deviation)?;
        (trailing_mean(matcher, mean)? == (x, axes)).then_some(x)
    });
    Some((
        centered.unwrap_or(deviation),
        Normalize { center: centered.is_some(), ..Normalize::new(-axes, epsilon as f32) },
    ))
}

pub fn rewrite(rewriter: &mut Rewriter<'_>, instruction: &Instruction) -> Result<Option<ValueId>> {
    let orders = match (&instruction.op, &instruction.operands[..]) {
        (Op::Binary(BinaryOp::Div), &[a, b]) => [Some((a, b)), None],
        (Op::Binary(BinaryOp::Mul), &[a, b]) => [Some((a, b)), Some((b, a))],
        _ => return Ok(None),
    };
    let mut matcher = Matcher::new(rewriter.old);
    let found = orders
        .into_iter()
        .flatten()
        .find_map(|(x, factor)| matcher.attempt(|matcher| normalized(matcher, &instruction.op, x, factor)));
    let Some((x, normalize)) = found.filter(|(x, _)| rewriter.old.ty(*x).dtype() == DType::F32) else {
        return Ok(None);
    };
    rewriter.credit(matcher.seen.into_iter().rev().chain([instruction]));
    rewriter.builder.apply(Op::Normalize(normalize), &[rewriter.map(x)?]).map(Some)
}
