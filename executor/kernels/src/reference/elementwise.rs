//! Functions of the elements at one position of operands that broadcast together.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use oarlock_ir::{BinaryOp, DType, Formula, Term, UnaryOp};

use super::number::{BLOCK, Source, Target, Wide, blocks, widest};
use super::walk::Walk;
use super::{Prepared, copy, kernel};
use crate::{Call, Error, Request};

/// A function of one float. A truth is 0 or 1.
#[deny(clippy::wildcard_enum_match_arm)]
pub(crate) fn unary(op: UnaryOp, x: f64) -> f64 {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    match op {
        UnaryOp::Neg => -x,
        UnaryOp::Abs => x.abs(),
        UnaryOp::Sign if x == 0.0 => 0.0,
        UnaryOp::Sign => x.signum(),
        UnaryOp::Not => f64::from(x == 0.0),
        UnaryOp::IsNan => f64::from(x.is_nan()),
        UnaryOp::Floor => x.floor(),
        UnaryOp::Ceil => x.ceil(),
        UnaryOp::Round => x.round_ties_even(),
        UnaryOp::Reciprocal => x.recip(),
        UnaryOp::Sqrt => x.sqrt(),
        UnaryOp::Exp => x.exp(),
        UnaryOp::Log => x.ln(),
        UnaryOp::Sin => x.sin(),
        UnaryOp::Cos => x.cos(),
        UnaryOp::Tan => x.tan(),
        UnaryOp::Asin => x.asin(),
        UnaryOp::Acos => x.acos(),
        UnaryOp::Atan => x.atan(),
        UnaryOp::Sinh => x.sinh(),
        UnaryOp::Cosh => x.cosh(),
        UnaryOp::Tanh => x.tanh(),
        UnaryOp::Asinh => libm::asinh(x),
        // The library gives a number for some large negative arguments.
        UnaryOp::Acosh if x < 1.0 => f64::NAN,
        UnaryOp::Acosh => libm::acosh(x),
        UnaryOp::Atanh => libm::atanh(x),
        UnaryOp::Erf => libm::erf(x),
        UnaryOp::Sigmoid => sigmoid(x),
        UnaryOp::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
        UnaryOp::Silu => x * sigmoid(x),
        UnaryOp::HardSwish => x * (x / 6.0 + 0.5).clamp(0.0, 1.0),
        UnaryOp::Gelu => x / 2.0 * libm::erfc(-x * FRAC_1_SQRT_2),
        UnaryOp::GeluTanh => x * sigmoid(2.0 * FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)),
        _ => unreachable!("every function is listed"),
    }
}

/// A function of two floats. A truth is 0 or 1.
#[deny(clippy::wildcard_enum_match_arm)]
#[inline]
pub(crate) fn binary(op: BinaryOp, a: f64, b: f64) -> f64 {
    match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => a * b,
        BinaryOp::Div => a / b,
        BinaryOp::Rem => a % b,
        BinaryOp::Mod => match a % b {
            0.0 => 0.0_f64.copysign(b),
            rest if (rest < 0.0) != (b < 0.0) => rest + b,
            rest => rest,
        },
        BinaryOp::Pow => a.powf(b),
        BinaryOp::Min => a.least(b),
        BinaryOp::Max => a.greatest(b),
        BinaryOp::PRelu if a < 0.0 => a * b,
        BinaryOp::PRelu => a,
        BinaryOp::Equal => f64::from(a == b),
        BinaryOp::Less => f64::from(a < b),
        BinaryOp::LessOrEqual => f64::from(a <= b),
        BinaryOp::And | BinaryOp::Or | BinaryOp::Xor | BinaryOp::ShiftLeft | BinaryOp::ShiftRight => {
            unreachable!("the shape rule allows no floats")
        }
        _ => unreachable!("every function is listed"),
    }
}

/// A kernel that widens its operand a block at a time, and lets `change` turn that into the result.
fn map<W: Wide>(request: &Request<'_>, change: impl Fn(&mut [W]) + Send + Sync + 'static) -> Prepared {
    let from = request.operands[0].layout.dtype;
    let to = request.results[0].dtype;
    kernel(0, move |call| {
        let source = Source::new(call, 0, from);
        let mut target = Target::new(call, 0, to);
        let mut block = [W::ZERO; BLOCK];
        for (start, length) in blocks(source.count()) {
            source.load(start, 1, &mut block[..length]);
            change(&mut block[..length]);
            target.store(start, 1, &block[..length]);
        }
        Ok(())
    })
}

pub fn cast(request: &Request<'_>) -> Prepared {
    let from = request.operands[0].layout.dtype;
    if from == request.results[0].dtype && from != DType::Bool {
        return copy::whole();
    }
    widest!(from, W => map::<W>(request, |_| {}))
}

pub fn assert(message: String) -> Prepared {
    kernel(0, move |call| if call.input::<u8>(0).contains(&0) { Err(Error(message.clone())) } else { Ok(()) })
}

pub fn prepare_unary(request: &Request<'_>, op: UnaryOp) -> Prepared {
    let dtype = request.operands[0].layout.dtype;
    if dtype.is_float() {
        return map(request, move |block| block.iter_mut().for_each(|x| *x = unary(op, *x)));
    }
    let function = move |x: i64| match (op, dtype) {
        (UnaryOp::Neg, _) => x.wrapping_neg(),
        (UnaryOp::Abs, DType::U64) => x,
        (UnaryOp::Abs, _) => x.wrapping_abs(),
        (UnaryOp::Sign, DType::U64) => i64::from(x != 0),
        (UnaryOp::Sign, _) => x.signum(),
        (UnaryOp::Not, DType::Bool) => x ^ 1,
        (UnaryOp::Not, _) => !x,
        _ => unreachable!("the shape rule allows only floats"),
    };
    map(request, move |block| block.iter_mut().for_each(|x| *x = function(*x)))
}

/// A kernel that widens both operands a block at a time, and lets `combine` turn the first into the result.
fn zip<W: Wide>(
    request: &Request<'_>,
    combine: impl Fn(&mut [W], &[W]) -> Result<(), Error> + Send + Sync + 'static,
) -> Prepared {
    let layouts = [0, 1].map(|operand| request.operands[operand].layout);
    let result = &request.results[0];
    let walk = Walk::broadcast(&result.shape, layouts);
    let dtypes = layouts.map(|x| x.dtype);
    let to = result.dtype;
    kernel(0, move |call| {
        let [left, right] = [0, 1].map(|operand| Source::new(call, operand, dtypes[operand]));
        let mut target = Target::new(call, 0, to);
        let mut written = 0;
        let mut a = [W::ZERO; BLOCK];
        let mut b = [W::ZERO; BLOCK];
        for row in walk.rows() {
            for (start, length) in blocks(walk.length) {
                let a = &mut a[..length];
                let b = &mut b[..length];
                let offsets = walk.along(row, start);
                left.load(offsets[0], walk.steps[0], a);
                right.load(offsets[1], walk.steps[1], b);
                combine(a, b)?;
                target.store(written, 1, a);
                written += length;
            }
        }
        Ok(())
    })
}

#[inline]
fn each<W: Copy>(a: &mut [W], b: &[W], function: impl Fn(W, W) -> W) {
    a.iter_mut().zip(b).for_each(|(a, &b)| *a = function(*a, b));
}

pub fn prepare_binary(request: &Request<'_>, op: BinaryOp) -> Prepared {
    let dtypes = [0, 1].map(|operand| request.operands[operand].layout.dtype);
    if !dtypes.iter().any(|dtype| dtype.is_float()) {
        return zip(request, move |a, b| integers(op, dtypes.map(|dtype| dtype == DType::U64), a, b));
    }
    zip(request, move |a, b| {
        // Naming the common ones lets their loops be vectorised.
        match op {
            BinaryOp::Equal => each(a, b, |a, b| binary(BinaryOp::Equal, a, b)),
            BinaryOp::Less => each(a, b, |a, b| binary(BinaryOp::Less, a, b)),
            BinaryOp::LessOrEqual => each(a, b, |a, b| binary(BinaryOp::LessOrEqual, a, b)),
            _ => each(a, b, |a, b| binary(op, a, b)),
        }
        Ok(())
    })
}

/// Integer arithmetic. `unsigned` says of each operand whether it holds the bits of a `u64`.
#[deny(clippy::wildcard_enum_match_arm)]
fn integers(op: BinaryOp, unsigned: [bool; 2], a: &mut [i64], b: &[i64]) -> Result<(), Error> {
    let divides_by_zero = (matches!(op, BinaryOp::Div | BinaryOp::Rem | BinaryOp::Mod) && b.contains(&0))
        || (op == BinaryOp::Pow && !unsigned[1] && a.iter().zip(b).any(|(&base, &power)| base == 0 && power < 0));
    if divides_by_zero {
        return Err(divided_by_zero());
    }
    // Flipping the top bit makes a signed comparison order unsigned numbers.
    let flip = if unsigned[0] { i64::MIN } else { 0 };
    let count = |count: i64| u32::try_from(count).unwrap_or(u32::MAX);
    match op {
        BinaryOp::Add => each(a, b, i64::wrapping_add),
        BinaryOp::Sub => each(a, b, i64::wrapping_sub),
        BinaryOp::Mul => each(a, b, i64::wrapping_mul),
        BinaryOp::Div if unsigned[0] => each(a, b, |a, b| (a as u64 / b as u64) as i64),
        BinaryOp::Div => each(a, b, i64::wrapping_div),
        BinaryOp::Rem | BinaryOp::Mod if unsigned[0] => each(a, b, |a, b| (a as u64 % b as u64) as i64),
        BinaryOp::Rem => each(a, b, i64::wrapping_rem),
        BinaryOp::Mod => each(a, b, |a, b| match a.wrapping_rem(b) {
            rest if rest != 0 && (rest < 0) != (b < 0) => rest + b,
            rest => rest,
        }),
        BinaryOp::Pow => each(a, b, |base, exponent| {
            let has_inverse = base == 1 || (base == -1 && !unsigned[0]);
            if exponent < 0 && !unsigned[1] && !has_inverse { 0 } else { power(base, exponent as u64) }
        }),
        BinaryOp::Min => each(a, b, |a, b| (a ^ flip).min(b ^ flip) ^ flip),
        BinaryOp::Max => each(a, b, |a, b| (a ^ flip).max(b ^ flip) ^ flip),
        BinaryOp::PRelu => each(a, b, |a, b| if a < 0 && !unsigned[0] { a.wrapping_mul(b) } else { a }),
        BinaryOp::Equal => each(a, b, |a, b| i64::from(a == b)),
        BinaryOp::Less => each(a, b, |a, b| i64::from(a ^ flip < b ^ flip)),
        BinaryOp::LessOrEqual => each(a, b, |a, b| i64::from(a ^ flip <= b ^ flip)),
        BinaryOp::And => each(a, b, |a, b| a & b),
        BinaryOp::Or => each(a, b, |a, b| a | b),
        BinaryOp::Xor => each(a, b, |a, b| a ^ b),
        BinaryOp::ShiftLeft => each(a, b, |a, b| a.unbounded_shl(count(b))),
        BinaryOp::ShiftRight if unsigned[0] => each(a, b, |a, b| (a as u64).unbounded_shr(count(b)) as i64),
        BinaryOp::ShiftRight => each(a, b, |a, b| a.unbounded_shr(count(b))),
        _ => unreachable!("every function is listed"),
    }
    Ok(())
}

/// The error for an integer division by zero.
pub(crate) fn divided_by_zero() -> Error {
    Error("an integer is divided by zero".into())
}

/// `wrapping_pow`, for exponents of any size.
fn power(base: i64, exponent: u64) -> i64 {
    let high = (exponent >> 32) as u32;
    let upper = if high == 0 { 1 } else { base.wrapping_pow(1 << 16).wrapping_pow(1 << 16).wrapping_pow(high) };
    upper.wrapping_mul(base.wrapping_pow(exponent as u32))
}

pub fn select(request: &Request<'_>) -> Prepared {
    fn run<const N: usize>(call: &Call<'_>, walk: &Walk<3>) {
        let conditions = call.input::<u8>(0);
        let [a, b] = [1, 2].map(|operand| call.input::<u8>(operand).as_chunks::<N>().0);
        let target = call.output::<u8>(0).as_chunks_mut::<N>().0;
        for (part, row) in target.chunks_exact_mut(walk.length.max(1)).zip(walk.rows()) {
            for (index, element) in part.iter_mut().enumerate() {
                let [condition, first, second] = walk.along(row, index);
                *element = std::hint::select_unpredictable(conditions[condition] != 0, a[first], b[second]);
            }
        }
    }
    let result = &request.results[0];
    let walk = Walk::broadcast(&result.shape, [0, 1, 2].map(|operand| request.operands[operand].layout));
    let run = match result.dtype.size() {
        1 => run::<1>,
        2 => run::<2>,
        4 => run::<4>,
        _ => run::<8>,
    };
    kernel(0, move |call| {
        run(call, &walk);
        Ok(())
    })
}

/// Computes each element of the result from those of up to [`Formula::MAX_INPUTS`] operands, which are read as `f32`. A
/// result in bytes saturates, and has its lowest level for NaN.
fn map_numbers(
    request: &Request<'_>,
    function: impl Fn(&[f32]) -> Result<f32, Error> + Send + Sync + 'static,
) -> Prepared {
    let dtypes: Vec<DType> = request.operands.iter().map(|operand| operand.layout.dtype).collect();
    let layouts = std::array::from_fn(|input| request.operands[input % dtypes.len()].layout);
    let walk = Walk::<{ Formula::MAX_INPUTS }>::broadcast(&request.results[0].shape, layouts);
    let to = request.results[0].dtype;
    kernel(0, move |call| {
        let mut target = Target::new(call, 0, to);
        let mut inputs = [0.0; Formula::MAX_INPUTS];
        for (index, offsets) in walk.elements().enumerate() {
            for (input, &dtype) in dtypes.iter().enumerate() {
                inputs[input] = Source::new(call, input, dtype).get::<f64>(offsets[input]) as f32;
            }
            let result = function(&inputs)?;
            target.set(index, if to.is_byte() && result.is_nan() { f64::NEG_INFINITY } else { result.into() });
        }
        Ok(())
    })
}

pub fn quantize(request: &Request<'_>) -> Prepared {
    map_numbers(request, |inputs| Ok((inputs[0] / inputs[1]).round_ties_even() + inputs[2]))
}

pub fn dequantize(request: &Request<'_>) -> Prepared {
    map_numbers(request, |inputs| Ok((inputs[0] - inputs[2]) * inputs[1]))
}

/// Every term is rounded to `f32`, as it would be if it were an instruction of its own.
pub fn formula(request: &Request<'_>, formula: &Formula) -> Prepared {
    let formula = formula.clone();
    map_numbers(request, move |inputs| {
        let mut values = [0.0_f32; Formula::MAX_TERMS];
        for (position, term) in formula.terms().iter().enumerate() {
            values[position] = match *term {
                Term::Input(input) => inputs[input],
                Term::Number(number) => number,
                Term::Unary(op, x) => unary(op, values[x].into()) as f32,
                Term::Binary(op, a, b) => binary(op, values[a].into(), values[b].into()) as f32,
                _ => return Err(super::unknown("a formula's term")),
            };
        }
        let result = values[formula.terms().len() - 1];
        Ok(formula.zero_point().map_or(result, |zero| result.round_ties_even() + f32::from(zero.level())))
    })
}
