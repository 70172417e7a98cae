//! Finds activations of the form `x * gate(x)`, however their factors and coefficients are arranged.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use super::matching::{Matcher, close};
use super::rewrite::{Result, Rewriter};
use crate::{BinaryOp, DType, Instruction, Op, UnaryOp, ValueId};

/// How many operations deep a polynomial is followed. No exporter spells that of a GELU with more.
const POLYNOMIAL_DEPTH: usize = 6;

/// What `x * gate(x)` comes to: `scale * function(x)`.
struct Activation {
    function: UnaryOp,
    scale: f64,
}

/// Whether `value` is the polynomial in `x` with these coefficients, of which the lowest comes first.
fn is_polynomial(matcher: &mut Matcher<'_>, value: ValueId, x: ValueId, wanted: [f64; 4]) -> bool {
    let Some(found) = matcher.polynomial(value, x, POLYNOMIAL_DEPTH) else { return false };
    found.into_iter().zip(wanted).all(|(found, wanted)| close(found, wanted))
}

/// The gate `sigmoid(x)`.
fn silu(matcher: &mut Matcher<'_>, x: ValueId, gate: ValueId) -> Option<Activation> {
    (matcher.unary(UnaryOp::Sigmoid, gate)? == x).then_some(Activation { function: UnaryOp::Silu, scale: 1.0 })
}

/// The gate `k + k * erf(x / sqrt(2))`, or the same with the usual approximation by `tanh`.
fn gelu(matcher: &mut Matcher<'_>, x: ValueId, gate: ValueId) -> Option<Activation> {
    let (curve, offset) = matcher.with_number(BinaryOp::Add, gate)?;
    let (factor, curve) = matcher.scaled(curve);
    if factor != offset {
        return None;
    }
    let scale = 2.0 * factor;
    if let Some(argument) = matcher.unary(UnaryOp::Erf, curve) {
        let fits = is_polynomial(matcher, argument, x, [0.0, FRAC_1_SQRT_2, 0.0, 0.0]);
        return fits.then_some(Activation { function: UnaryOp::Gelu, scale });
    }
    let argument = matcher.unary(UnaryOp::Tanh, curve)?;
    let fits = is_polynomial(matcher, argument, x, [0.0, 1.0, 0.0, 0.044715].map(|term| term * FRAC_2_PI.sqrt()));
    fits.then_some(Activation { function: UnaryOp::GeluTanh, scale })
}

/// The gate `clamp(k / 2 + x * k / 6, 0, k)`.
fn hard_swish(matcher: &mut Matcher<'_>, x: ValueId, gate: ValueId) -> Option<Activation> {
    let (floored, top) = matcher.with_number(BinaryOp::Min, gate)?;
    let (line, bottom) = matcher.with_number(BinaryOp::Max, floored)?;
    let fits = bottom == 0.0 && top > 0.0 && is_polynomial(matcher, line, x, [top / 2.0, top / 6.0, 0.0, 0.0]);
    fits.then_some(Activation { function: UnaryOp::HardSwish, scale: top })
}

/// The activation that `x * gate` is, where the gate may be multiplied by a number.
fn gated(matcher: &mut Matcher<'_>, x: ValueId, gate: ValueId) -> Option<Activation> {
    let (factor, gate) = matcher.scaled(gate);
    let found =
        [silu, gelu, hard_swish].into_iter().find_map(|kind| matcher.attempt(|matcher| kind(matcher, x, gate)))?;
    Some(Activation { scale: factor * found.scale, ..found })
}

/// The activation that `a * b` is, and its argument.
fn find(matcher: &mut Matcher<'_>, a: ValueId, b: ValueId) -> Option<(ValueId, Activation)> {
    let orders = [[a, b], [b, a]];
    for [x, gate] in orders {
        if let Some(found) = matcher.attempt(|matcher| gated(matcher, x, gate)) {
            return Some((x, found));
        }
    }
    // The factor beside the gate may be the argument times a number, as in `(x / 2) * (1 + erf(..))`.
    orders.into_iter().find_map(|[scaled, gate]| {
        matcher.attempt(|matcher| {
            let (x, factor) = matcher.with_number(BinaryOp::Mul, scaled)?;
            let found = gated(matcher, x, gate)?;
            Some((x, Activation { scale: factor * found.scale, ..found }))
        })
    })
}

pub fn rewrite(rewriter: &mut Rewriter<'_>, instruction: &Instruction) -> Result<Option<ValueId>> {
    if !matches!(instruction.op, Op::Binary(BinaryOp::Mul | BinaryOp::Div))
        || rewriter.old.ty(instruction.results[0]).dtype() != DType::F32
    {
        return Ok(None);
    }
    let mut matcher = Matcher::new(rewriter.old);
    let (outer, product) = matcher.scaled(instruction.results[0]);
    let Some([a, b]) = matcher.binary(BinaryOp::Mul, product) else { return Ok(None) };
    let Some((x, activation)) = find(&mut matcher, a, b) else { return Ok(None) };
    let scale = outer * activation.scale;
    if !(scale as f32).is_normal() {
        return Ok(None);
    }
    rewriter.credit(matcher.seen);
    let activated = rewriter.builder.unary(activation.function, rewriter.map(x)?)?;
    if close(scale, 1.0) {
        return Ok(Some(activated));
    }
    let scale = rewriter.number(scale as f32);
    rewriter.builder.binary(BinaryOp::Mul, activated, scale).map(Some)
}
