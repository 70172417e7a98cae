//! The loop of each element-wise operation, for each type. A `bool` is a byte, and any but 0 is true.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};
use oarlock_ir::{BinaryOp, DType, UnaryOp};

use super::Width;
use super::map::{DividedByZero, Function, Operands, SLAB};
use super::number::{Number, with_bits, with_number};
use super::series::{self, Real};
use crate::tuned::convert::{narrow, widen};

/// About how many picoseconds an element takes, beyond its way from and to memory.
const INSTRUCTION: usize = 30;
const DIVISION: usize = 1500;

/// The function of one operand that gives `function` of each element.
pub fn each<A: Pod, R: Pod>(width: Width, function: impl Fn(A) -> R + Send + Sync + 'static) -> Function {
    let run = move |[x, ..]: Operands<'_>, results: &mut [u8]| {
        let x: &[A] = cast_slice(x);
        let results: &mut [R] = cast_slice_mut(results);
        width.run(
            #[inline(always)]
            || {
                for (result, &x) in results.iter_mut().zip(x) {
                    *result = function(x);
                }
            },
        );
        Ok(())
    };
    Function { run: Box::new(run), picoseconds: INSTRUCTION }
}

fn each_pair<A: Pod, R: Pod>(width: Width, function: impl Fn(A, A) -> R + Send + Sync + 'static) -> Function {
    let run = move |[a, b, _]: Operands<'_>, results: &mut [u8]| {
        let [a, b] = [a, b].map(cast_slice::<u8, A>);
        let results: &mut [R] = cast_slice_mut(results);
        width.run(
            #[inline(always)]
            || {
                for (result, (&a, &b)) in results.iter_mut().zip(a.iter().zip(b)) {
                    *result = function(a, b);
                }
            },
        );
        Ok(())
    };
    Function { run: Box::new(run), picoseconds: INSTRUCTION }
}

pub fn unary(width: Width, op: UnaryOp, dtype: DType) -> Option<Function> {
    match (op, dtype) {
        (UnaryOp::Not, DType::Bool) => Some(each(width, |x: u8| u8::from(x == 0))),
        (UnaryOp::Not, _) => with_number!(dtype, T => Some(each(width, |x: T| !x)), I8 u8, U8 u8, I32 i32, I64 i64),
        (_, DType::F16) => unary_on_halves(width, op, dtype, f16::ONE.to_bits(), f16::INFINITY.to_bits()),
        (_, DType::BF16) => unary_on_halves(width, op, dtype, bf16::ONE.to_bits(), bf16::INFINITY.to_bits()),
        (UnaryOp::Neg, _) => with_number!(dtype, T => Some(each(width, T::negated))),
        (UnaryOp::Abs, _) => with_number!(dtype, T => Some(each(width, T::magnitude))),
        (UnaryOp::Sign, _) => with_number!(dtype, T => Some(each(width, T::sign))),
        (_, DType::F32) => unary_on_reals::<f32>(width, op),
        (_, DType::F64) => unary_on_reals::<f64>(width, op),
        _ => None,
    }
}

fn unary_on_reals<T: Real>(width: Width, op: UnaryOp) -> Option<Function> {
    Some(match op {
        UnaryOp::IsNan => each(width, |x: T| u8::from(x.is_nan())),
        UnaryOp::Floor => each(width, T::floor),
        UnaryOp::Ceil => each(width, T::ceil),
        UnaryOp::Round => each(width, T::round_ties_even),
        UnaryOp::Sqrt => each(width, T::sqrt),
        UnaryOp::Reciprocal => each(width, |x: T| T::of(1.0) / x),
        _ => {
            let in_place = series::in_place::<T>(op)?;
            let run = move |[x, ..]: Operands<'_>, results: &mut [u8]| {
                results.copy_from_slice(x);
                in_place(width, cast_slice_mut(results));
                Ok(())
            };
            Function { run: Box::new(run), picoseconds: series::PICOSECONDS_A_BYTE * size_of::<T>() }
        }
    })
}

/// What needs only the sign and the size works on the bits, given those of 1 and of infinity.
fn unary_on_halves(width: Width, op: UnaryOp, dtype: DType, one: u16, infinity: u16) -> Option<Function> {
    const SIGN: u16 = 1 << 15;
    Some(match op {
        UnaryOp::Neg => each(width, |x: u16| x ^ SIGN),
        UnaryOp::Abs => each(width, |x: u16| x & !SIGN),
        UnaryOp::IsNan => each(width, move |x: u16| u8::from(x & !SIGN > infinity)),
        UnaryOp::Sign => each(width, move |x: u16| {
            let unless_zero = if x & !SIGN > infinity { x } else { x & SIGN | one };
            if x & !SIGN == 0 { 0 } else { unless_zero }
        }),
        _ => widened(unary_on_reals::<f32>(width, op)?, dtype, true),
    })
}

/// A function of one or two `f32`, for operands that are 16-bit floats. So is its result, if it `gives_floats`.
fn widened(function: Function, dtype: DType, gives_floats: bool) -> Function {
    let run = move |[a, b, _]: Operands<'_>, results: &mut [u8]| {
        let count = a.len() / size_of::<u16>();
        let mut floats = [[0.0_f32; SLAB]; 3];
        let [wide_a, wide_b, wide_results] = floats.each_mut().map(|floats| &mut floats[..count]);
        widen(cast_slice(a), dtype, wide_a);
        if !b.is_empty() {
            widen(cast_slice(b), dtype, wide_b);
        }
        let operands = [cast_slice(wide_a), cast_slice(wide_b), &[]];
        if !gives_floats {
            return (function.run)(operands, results);
        }
        (function.run)(operands, cast_slice_mut(wide_results))?;
        narrow(wide_results, dtype, cast_slice_mut(results));
        Ok(())
    };
    Function { run: Box::new(run), picoseconds: function.picoseconds + 3 * INSTRUCTION }
}

pub fn binary(width: Width, op: BinaryOp, dtype: DType) -> Option<Function> {
    match (op, dtype) {
        (BinaryOp::And, DType::Bool) => Some(each_pair(width, |a: u8, b| u8::from((a != 0) & (b != 0)))),
        (BinaryOp::Or, DType::Bool) => Some(each_pair(width, |a: u8, b| u8::from(a | b != 0))),
        (BinaryOp::Xor, DType::Bool) => Some(each_pair(width, |a: u8, b| u8::from((a != 0) != (b != 0)))),
        (BinaryOp::Equal, DType::Bool) => Some(each_pair(width, |a: u8, b| u8::from((a != 0) == (b != 0)))),
        (BinaryOp::And | BinaryOp::Or | BinaryOp::Xor, _) => {
            // Each byte is combined by itself, so one loop serves every integer that fills its bytes.
            with_number!(dtype, _T => Some(()))?;
            Some(match op {
                BinaryOp::And => each_pair(width, |a: u8, b| a & b),
                BinaryOp::Or => each_pair(width, |a: u8, b| a | b),
                _ => each_pair(width, |a: u8, b| a ^ b),
            })
        }
        (_, DType::F16 | DType::BF16) => Some(widened(arithmetic::<f32>(width, op)?, dtype, !op.is_comparison())),
        _ => with_number!(dtype, T => arithmetic::<T>(width, op)),
    }
}

fn arithmetic<T: Number>(width: Width, op: BinaryOp) -> Option<Function> {
    Some(match op {
        BinaryOp::Add => each_pair(width, T::plus),
        BinaryOp::Sub => each_pair(width, T::minus),
        BinaryOp::Mul => each_pair(width, T::times),
        BinaryOp::Div => division::<T>(width),
        BinaryOp::Min => each_pair(width, T::least),
        BinaryOp::Max => each_pair(width, T::greatest),
        BinaryOp::Equal => each_pair(width, |a: T, b| u8::from(a == b)),
        BinaryOp::Less => each_pair(width, |a: T, b| u8::from(a < b)),
        BinaryOp::LessOrEqual => each_pair(width, |a: T, b| u8::from(a <= b)),
        _ => return None,
    })
}

fn division<T: Number>(width: Width) -> Function {
    let quotients = each_pair(width, T::over).run;
    let run = move |operands: Operands<'_>, results: &mut [u8]| {
        if T::IS_INTEGER && cast_slice::<u8, T>(operands[1]).contains(&T::ZERO) {
            return Err(DividedByZero);
        }
        quotients(operands, results)
    };
    Function { run: Box::new(run), picoseconds: DIVISION }
}

pub fn select(width: Width, dtype: DType) -> Function {
    with_bits!(dtype.size(), T => select_among::<T>(width))
}

fn select_among<T: Pod>(width: Width) -> Function {
    let run = move |[conditions, a, b]: Operands<'_>, results: &mut [u8]| {
        let [a, b] = [a, b].map(cast_slice::<u8, T>);
        let results: &mut [T] = cast_slice_mut(results);
        width.run(
            #[inline(always)]
            || {
                for ((result, &condition), (&a, &b)) in results.iter_mut().zip(conditions).zip(a.iter().zip(b)) {
                    *result = std::hint::select_unpredictable(condition != 0, a, b);
                }
            },
        );
        Ok(())
    };
    Function { run: Box::new(run), picoseconds: INSTRUCTION }
}
