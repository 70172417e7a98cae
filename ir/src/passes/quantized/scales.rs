//! Folds the scale of a `quantize` into the constants before it, so that no element is divided.
//!
//! The arithmetic is put in the order of ONNX Runtime's `QLinearConv` and `QLinearAdd`. Another order would be as exact, but
//! would send a few results to the neighbouring level, and such differences grow from layer to layer.

use super::{Dequantized, Uniform};
use crate::passes::matching::{Matcher, close};
use crate::passes::rewrite::{Result, Rewriter};
use crate::{BinaryOp, Constant, DType, Instruction, Op, ValueId};

/// The elements and the shape of an `f32` constant.
struct Numbers {
    shape: Vec<usize>,
    values: Vec<f32>,
}

/// `(sums + addends) * factors`, where the sums are those of an integer product, as `f32`.
struct Scaled {
    sums: ValueId,
    addends: Option<Numbers>,
    factors: Numbers,
}

/// A `min` or a `max` with a number.
struct Bound {
    op: BinaryOp,
    number: f32,
}

/// `x op constant`, either way round.
fn with_constant(matcher: &mut Matcher<'_>, op: BinaryOp, value: ValueId) -> Option<(ValueId, Numbers)> {
    matcher.attempt(|matcher| {
        let [a, b] = matcher.binary(op, value)?;
        [[a, b], [b, a]].into_iter().find_map(|[x, other]| {
            let constant = matcher.program().constant(other)?;
            Some((x, Numbers { shape: constant.shape().to_vec(), values: constant.to_vec().ok()? }))
        })
    })
}

/// A bias in units of the factors. A quantiser makes that a whole number, which dividing gives back only nearly.
fn in_steps(bias: Numbers, factors: &Numbers) -> Option<Numbers> {
    let without_leading_ones = |shape: &[usize]| Vec::from_iter(shape.iter().copied().skip_while(|&size| size == 1));
    if factors.values.len() != 1 && without_leading_ones(&bias.shape) != without_leading_ones(&factors.shape) {
        return None;
    }
    let divide = |(&bias, &factor): (&f32, &f32)| {
        let steps = f64::from(bias) / f64::from(factor);
        (if close(steps, steps.round()) { steps.round() } else { steps }) as f32
    };
    let values: Vec<f32> = bias.values.iter().zip(factors.values.iter().cycle()).map(divide).collect();
    values.iter().all(|value| value.is_finite()).then_some(Numbers { values, ..bias })
}

impl Scaled {
    fn find(matcher: &mut Matcher<'_>, value: ValueId) -> Option<Self> {
        let (product, bias) = with_constant(matcher, BinaryOp::Add, value).unzip();
        let (sums, factors) = with_constant(matcher, BinaryOp::Mul, product.unwrap_or(value))?;
        let (sums, addends) = match bias {
            Some(bias) => (sums, Some(in_steps(bias, &factors)?)),
            None => with_constant(matcher, BinaryOp::Add, sums).map_or((sums, None), |(x, addends)| (x, Some(addends))),
        };
        let program = matcher.program();
        let cast = program.producer(sums).filter(|cast| cast.op == Op::Cast(DType::F32))?;
        program.producer(cast.operands[0])?.op.sums_integers().then_some(Self { sums, addends, factors })
    }

    /// Builds it divided by a scale, unless a factor would overflow.
    fn build(mut self, rewriter: &mut Rewriter<'_>, scale: f32) -> Result<Option<ValueId>> {
        self.factors.values.iter_mut().for_each(|factor| *factor /= scale);
        if !self.factors.values.iter().all(|factor| factor.is_finite()) {
            return Ok(None);
        }
        let mut result = rewriter.map(self.sums)?;
        for (op, numbers) in [(BinaryOp::Add, self.addends), (BinaryOp::Mul, Some(self.factors))] {
            if let Some(Numbers { shape, values }) = numbers {
                let constant = rewriter.builder.constant(Constant::new(&shape, &values)?);
                result = rewriter.builder.binary(op, result, constant)?;
            }
        }
        Ok(Some(result))
    }
}

/// The sum of two dequantised tensors as levels of `target`, with its zero point added but not yet rounded.
fn add_levels(rewriter: &mut Rewriter<'_>, addends: [ValueId; 2], target: Uniform) -> Result<Option<ValueId>> {
    /// With ratios up to this, the offset is rounded by far less than a level.
    const MOST_RATIO: f32 = 256.0;
    let program = rewriter.old;
    let [Some(a), Some(b)] = addends.map(|value| Dequantized::of(program, value)) else { return Ok(None) };
    let Some((of_a, of_b)) = a.uniform(program).zip(b.uniform(program)) else { return Ok(None) };
    let a_ratio = of_a.scale / target.scale;
    let b_ratio = of_b.scale / target.scale;
    if a_ratio.max(b_ratio) > MOST_RATIO {
        return Ok(None);
    }
    let mut sum = rewriter.number(target.zero - (a_ratio * of_a.zero + b_ratio * of_b.zero));
    for (bytes, ratio) in [(b.bytes, b_ratio), (a.bytes, a_ratio)] {
        let levels = rewriter.builder.apply(Op::Cast(DType::F32), &[rewriter.map(bytes)?])?;
        let ratio = rewriter.number(ratio);
        let scaled = rewriter.builder.binary(BinaryOp::Mul, levels, ratio)?;
        sum = rewriter.builder.binary(BinaryOp::Add, scaled, sum)?;
    }
    Ok(Some(sum))
}

pub fn rewrite(rewriter: &mut Rewriter<'_>, instruction: &Instruction) -> Result<Option<ValueId>> {
    let program = rewriter.old;
    let (Op::Quantize, &[mut x, scale, zero]) = (&instruction.op, &instruction.operands[..]) else { return Ok(None) };
    let Some(target) = Uniform::of(program, scale, zero).filter(|target| target.scale != 1.0) else { return Ok(None) };

    let mut matcher = Matcher::new(program);
    let mut bounds = Vec::new();
    for op in [BinaryOp::Min, BinaryOp::Max] {
        if let Some((inner, number)) = matcher.with_number(op, x) {
            bounds.push(Bound { op, number: number as f32 / target.scale });
            x = inner;
        }
    }
    let scaled = matcher.attempt(|matcher| Scaled::find(matcher, x));
    let addends = if scaled.is_none() { matcher.binary(BinaryOp::Add, x) } else { None };
    if !matcher.seen().iter().all(|seen| rewriter.absorbable(seen.results[0]).is_some()) {
        return Ok(None);
    }
    rewriter.credit(matcher.seen().iter().rev().copied().chain([instruction]));
    let steps = match (scaled, addends) {
        (Some(scaled), _) => scaled.build(rewriter, target.scale)?,
        (None, Some(addends)) => add_levels(rewriter, addends, target)?,
        (None, None) => None,
    };
    let Some(mut steps) = steps else { return Ok(None) };

    let has_zero_point = addends.is_some();
    for Bound { op, number } in bounds.into_iter().rev() {
        let bound = rewriter.number(if has_zero_point { number + target.zero } else { number });
        steps = rewriter.builder.binary(op, steps, bound)?;
    }
    let zero = if has_zero_point {
        rewriter.builder.constant(Constant::from_bytes(program.ty(zero).dtype(), &[], &[0])?)
    } else {
        rewriter.map(zero)?
    };
    let one = rewriter.number(1.0);
    rewriter.builder.apply(Op::Quantize, &[steps, one, zero]).map(Some)
}
