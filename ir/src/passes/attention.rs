//! Finds a softmax between two matrix products, so that the scores need never be stored whole.

use super::matching::Matcher;
use super::rewrite::{Result, Rewriter};
use crate::{Attention, BinaryOp, DType, Instruction, Op, UnaryOp, ValueId};

const PRODUCT: Op = Op::MatMul { epilogue: None };

/// `select(is_nan(x), 0, x)`, which PyTorch writes after a softmax whose rows may be masked wholly.
fn without_nan(matcher: &mut Matcher<'_>, value: ValueId) -> Option<ValueId> {
    let &[test, zero, x] = &matcher.producer(value, |op| *op == Op::Select)?.operands[..] else { return None };
    (matcher.unary(UnaryOp::IsNan, test)? == x && matcher.number(zero)? == 0.0).then_some(x)
}

/// A number times a matrix product.
fn scores(matcher: &mut Matcher<'_>, value: ValueId) -> Option<(f64, [ValueId; 2])> {
    let (scale, product) = matcher.scaled(value);
    Some((scale, matcher.producer(product, |op| *op == PRODUCT)?.operands[..].try_into().ok()?))
}

fn find<'a>(
    rewriter: &Rewriter<'a>,
    matcher: &mut Matcher<'a>,
    weights: ValueId,
    values: ValueId,
) -> Option<(Attention, Vec<ValueId>)> {
    let program = matcher.program;
    let cleaned = matcher.attempt(|matcher| without_nan(matcher, weights));
    let weights = cleaned.unwrap_or(weights);
    let last = |axis: i64| axis == -1 || program.ty(weights).rank() == Some(axis.wrapping_add(1) as usize);
    let softmax = matcher.producer(weights, |op| matches!(*op, Op::Softmax { axis, log: false } if last(axis)))?;
    let ((scale, [queries, keys]), mask) = match matcher.binary(BinaryOp::Add, softmax.operands[0]) {
        Some([a, b]) => [(a, b), (b, a)]
            .into_iter()
            .find_map(|(a, b)| Some((matcher.attempt(|matcher| scores(matcher, a))?, Some(b))))?,
        None => (scores(matcher, softmax.operands[0])?, None),
    };
    // If anything else reads what lies between the products, it has to be stored after all.
    let private = |instruction: &&Instruction| {
        let value = instruction.results[0];
        rewriter.is_local(value) && rewriter.reads(value) == if cleaned == Some(value) { 2 } else { 1 }
    };
    let is_matrix = |&value: &ValueId| program.ty(value).rank() >= Some(2) && program.ty(value).dtype() == DType::F32;
    if !matcher.seen.iter().all(private) || ![queries, keys, values].iter().all(is_matrix) {
        return None;
    }
    // An extreme scale may be what keeps the product from overflowing, so it stays where it is.
    let modest = |matcher: &mut Matcher<'_>, value| {
        Some(matcher.scaled(value)).filter(|(scale, _)| (1e-2..1e2).contains(&scale.abs()))
    };
    let [(query_scale, queries), (key_scale, keys)] =
        [queries, keys].map(|value| matcher.attempt(|matcher| modest(matcher, value)).unwrap_or((1.0, value)));
    let scale = Some((scale * query_scale * key_scale) as f32).filter(|scale| scale.is_normal())?;
    Some((Attention { scale, zero_nan: cleaned.is_some() }, [queries, keys, values].into_iter().chain(mask).collect()))
}

pub fn rewrite(rewriter: &mut Rewriter<'_>, instruction: &Instruction) -> Result<Option<ValueId>> {
    if instruction.op != PRODUCT {
        return Ok(None);
    }
    let mut matcher = Matcher::new(rewriter.old);
    let Some((attention, operands)) = find(rewriter, &mut matcher, instruction.operands[0], instruction.operands[1])
    else {
        return Ok(None);
    };
    rewriter.credit(matcher.seen.into_iter().rev().chain([instruction]));
    let operands = rewriter.map_all(&operands)?;
    rewriter.builder.apply(Op::Attention(attention), &operands).map(Some)
}
