//! The loop of each element-wise operation, for each type. A `bool` is a byte, and any but 0 is true.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};
use oarlock_ir::{BinaryOp, DType, Term, UnaryOp};

use super::map::{DividedByZero, Function, Operands};
use super::number::{Integer, Number, signed, with_bits, with_integer, with_number};
use super::{Width, series};
use crate::tuned::elementwise::chain::Chain;
use crate::tuned::epilogue::Finish;
use crate::tuned::matrix::{Matrix, MatrixMut};
use crate::tuned::normalize::normalize_rows;
use crate::tuned::softmax::{Softmax, softmax_rows};
use crate::{Tier, reference};

/// About how many picoseconds an element takes, beyond its way from and to memory.
pub const INSTRUCTION: usize = 30;
const DIVISION: usize = 1500;
const LIBRARY_CALL: usize = 10_000;

/// The function of one operand that gives `function` of each element.
pub fn each<A: Pod, R: Pod>(width: Width, function: impl Fn(A) -> R + Send + Sync + 'static) -> Function {
    let run = move |[x, ..]: &Operands<'_>, results: &mut [u8]| {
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

#[inline(always)]
fn write_pairs<A: Pod, R: Pod>([a, b, ..]: &Operands<'_>, results: &mut [u8], function: impl Fn(A, A) -> R) {
    let pairs = cast_slice::<u8, A>(a).iter().zip(cast_slice::<u8, A>(b));
    for (result, (&a, &b)) in cast_slice_mut::<u8, R>(results).iter_mut().zip(pairs) {
        *result = function(a, b);
    }
}

fn each_pair<A: Pod, R: Pod>(width: Width, function: impl Fn(A, A) -> R + Send + Sync + 'static) -> Function {
    let run = move |operands: &Operands<'_>, results: &mut [u8]| {
        width.run(
            #[inline(always)]
            || write_pairs(operands, results, &function),
        );
        Ok(())
    };
    Function { run: Box::new(run), picoseconds: INSTRUCTION }
}

/// A function of two elements that no vector has an instruction for. It fails if any pair `is_undefined`.
fn each_slow_pair<T: Number>(
    picoseconds: usize,
    is_undefined: impl Fn(T, T) -> bool + Send + Sync + 'static,
    function: impl Fn(T, T) -> T + Send + Sync + 'static,
) -> Function {
    let run = move |operands: &Operands<'_>, results: &mut [u8]| {
        let [a, b] = [0, 1].map(|operand| cast_slice::<u8, T>(operands[operand]));
        if a.iter().zip(b).fold(false, |found, (&a, &b)| found | is_undefined(a, b)) {
            return Err(DividedByZero);
        }
        write_pairs(operands, results, &function);
        Ok(())
    };
    Function { run: Box::new(run), picoseconds }
}

/// A formula of `f32`, with the same bits as its own kernel gives.
pub fn formula(tier: Tier, terms: &[Term]) -> Function {
    let chain = Chain::new(terms);
    let picoseconds = chain.picoseconds();
    let run = move |operands: &Operands<'_>, results: &mut [u8]| {
        let results: &mut [f32] = cast_slice_mut(results);
        let inputs = operands.map(|operand| Matrix::new(operand.as_ptr().cast(), 0));
        // SAFETY: the formula's inputs are slabs of `f32` that are as long as the results, and apart from them.
        unsafe { chain.run(tier, &inputs, MatrixMut::dense(results.as_mut_ptr(), 1, results.len())) };
        Ok(())
    };
    Function { run: Box::new(run), picoseconds }
}

/// A function of a row of `f32`.
#[derive(Clone, Copy)]
pub enum OnRows {
    Softmax { log: bool },
    Normalize { center: bool, epsilon: f32 },
}

/// The function for slabs that are whole rows of so many columns, with the same bits as its own kernel gives.
pub fn on_rows(tier: Tier, function: OnRows, columns: usize) -> Function {
    const PICOSECONDS: usize = 400;
    let run = move |[x, ..]: &Operands<'_>, results: &mut [u8]| {
        let results: &mut [f32] = cast_slice_mut(results);
        let x = Matrix::new(x.as_ptr().cast(), columns);
        let target = MatrixMut::dense(results.as_mut_ptr(), results.len() / columns, columns);
        match function {
            OnRows::Softmax { log } => {
                let softmax = Softmax { scale: 1.0, mask: Matrix::ZEROS, log, zero_nan: false };
                // SAFETY: the operand is a slab of `f32` that is as long as the results.
                unsafe { softmax_rows(tier, x, &softmax, target) }
            }
            // SAFETY: the operand is a slab of `f32` that is as long as the results, and the finish reads nothing.
            OnRows::Normalize { center, epsilon } => unsafe {
                normalize_rows(tier, x, center, epsilon, Finish::NONE, target);
            },
        }
        Ok(())
    };
    Function { run: Box::new(run), picoseconds: PICOSECONDS }
}

/// A function of one element. Of those of 16-bit floats, only the ones that need no arithmetic are here.
pub fn unary(tier: Tier, op: UnaryOp, dtype: DType) -> Option<Function> {
    let width = Width::new(tier.lanes());
    match (op, dtype) {
        (UnaryOp::Not, DType::Bool) => Some(each(width, |x: u8| u8::from(x == 0))),
        // Each byte is inverted by itself, so one loop serves every integer that fills its bytes.
        (UnaryOp::Not, _) => with_integer!(dtype, _T => Some(())).map(|()| each(width, |x: u8| !x)),
        (_, DType::F16) => unary_on_halves(width, op, f16::ONE.to_bits(), f16::INFINITY.to_bits()),
        (_, DType::BF16) => unary_on_halves(width, op, bf16::ONE.to_bits(), bf16::INFINITY.to_bits()),
        (UnaryOp::IsNan, DType::F32) => Some(each(width, |x: f32| u8::from(x.is_nan()))),
        (_, DType::F32) => Some(formula(tier, &[Term::Input(0), Term::Unary(op, 0)])),
        (UnaryOp::Neg, _) => {
            with_number!(signed(dtype), T => Some(each(width, T::negated)), F64 f64, I8 i8, I16 i16, I32 i32, I64 i64)
        }
        (UnaryOp::Abs, _) => with_number!(dtype, T => Some(each(width, T::magnitude))),
        (UnaryOp::Sign, _) => with_number!(dtype, T => Some(each(width, T::sign))),
        (_, DType::F64) => Some(unary_on_doubles(width, op)),
        _ => None,
    }
}

fn unary_on_doubles(width: Width, op: UnaryOp) -> Function {
    match op {
        UnaryOp::IsNan => each(width, |x: f64| u8::from(x.is_nan())),
        UnaryOp::Floor => each(width, f64::floor),
        UnaryOp::Ceil => each(width, f64::ceil),
        UnaryOp::Round => each(width, f64::round_ties_even),
        UnaryOp::Sqrt => each(width, f64::sqrt),
        UnaryOp::Reciprocal => each(width, f64::recip),
        _ => {
            let Some(in_place) = series::on_doubles(op) else {
                return Function { picoseconds: LIBRARY_CALL, ..each(width, move |x| reference::unary(op, x)) };
            };
            let run = move |[x, ..]: &Operands<'_>, results: &mut [u8]| {
                results.copy_from_slice(x);
                in_place(width, cast_slice_mut(results));
                Ok(())
            };
            Function { run: Box::new(run), picoseconds: series::PICOSECONDS }
        }
    }
}

/// What needs only the sign and the size works on the bits, given those of 1 and of infinity.
fn unary_on_halves(width: Width, op: UnaryOp, one: u16, infinity: u16) -> Option<Function> {
    const SIGN: u16 = 1 << 15;
    Some(match op {
        UnaryOp::Neg => each(width, |x: u16| x ^ SIGN),
        UnaryOp::Abs => each(width, |x: u16| x & !SIGN),
        UnaryOp::IsNan => each(width, move |x: u16| u8::from(x & !SIGN > infinity)),
        UnaryOp::Sign => each(width, move |x: u16| {
            let unless_zero = if x & !SIGN > infinity { x } else { x & SIGN | one };
            if x & !SIGN == 0 { 0 } else { unless_zero }
        }),
        _ => return None,
    })
}

/// A function of two elements of one type, which is not a 16-bit float.
pub fn binary(tier: Tier, op: BinaryOp, dtype: DType) -> Option<Function> {
    use BinaryOp::{Add, And, Equal, Less, LessOrEqual, Max, Min, Mul, Or, PRelu, Sub, Xor};
    let width = Width::new(tier.lanes());
    match (op, dtype) {
        (And, DType::Bool) => Some(each_pair(width, |a: u8, b| u8::from((a != 0) & (b != 0)))),
        (Or, DType::Bool) => Some(each_pair(width, |a: u8, b| u8::from(a | b != 0))),
        (Xor, DType::Bool) => Some(each_pair(width, |a: u8, b| u8::from((a != 0) != (b != 0)))),
        (Equal, DType::Bool) => Some(each_pair(width, |a: u8, b| u8::from((a != 0) == (b != 0)))),
        // Each byte is combined by itself, so one loop serves every integer that fills its bytes.
        (And | Or | Xor, _) => with_integer!(dtype, _T => Some(())).map(|()| match op {
            And => each_pair(width, |a: u8, b| a & b),
            Or => each_pair(width, |a: u8, b| a | b),
            _ => each_pair(width, |a: u8, b| a ^ b),
        }),
        (Equal, _) => with_number!(signed(dtype), T => {
            Some(each_pair(width, |a: T, b| u8::from(a == b)))
        }, F32 f32, F64 f64, I8 i8, I16 i16, I32 i32, I64 i64),
        (Less, _) => with_number!(dtype, T => Some(each_pair(width, |a: T, b| u8::from(a < b)))),
        (LessOrEqual, _) => with_number!(dtype, T => Some(each_pair(width, |a: T, b| u8::from(a <= b)))),
        (_, DType::F32) => Some(formula(tier, &[Term::Input(0), Term::Input(1), Term::Binary(op, 0, 1)])),
        (Add | Sub | Mul, _) => with_number!(signed(dtype), T => Some(match op {
            Add => each_pair(width, T::plus),
            Sub => each_pair(width, T::minus),
            _ => each_pair(width, T::times),
        }), F64 f64, I8 i8, I16 i16, I32 i32, I64 i64),
        (Min, _) => with_number!(dtype, T => Some(each_pair(width, T::least))),
        (Max, _) => with_number!(dtype, T => Some(each_pair(width, T::greatest))),
        (PRelu, _) => with_number!(dtype, T => {
            Some(each_pair(width, |x: T, slope| if x < T::ZERO { x.times(slope) } else { x }))
        }, F64 f64, I32 i32, I64 i64),
        (BinaryOp::Div, DType::F64) => Some(Function { picoseconds: DIVISION, ..each_pair(width, f64::over) }),
        (_, DType::F64) => Some(each_slow_pair(LIBRARY_CALL, |_, _| false, move |a, b| reference::binary(op, a, b))),
        _ => with_integer!(dtype, T => on_integers::<T>(width, op)),
    }
}

fn on_integers<T: Integer>(width: Width, op: BinaryOp) -> Option<Function> {
    let by_zero = |_, divisor| divisor == T::ZERO;
    Some(match op {
        BinaryOp::Div => each_slow_pair(DIVISION, by_zero, T::over),
        BinaryOp::Rem => each_slow_pair(DIVISION, by_zero, T::remainder),
        BinaryOp::Mod => each_slow_pair(DIVISION, by_zero, T::modulo),
        BinaryOp::Pow => each_slow_pair(DIVISION, |base, power| (base == T::ZERO) & (power < T::ZERO), T::power),
        BinaryOp::ShiftLeft => each_pair(width, T::shifted_left),
        BinaryOp::ShiftRight => each_pair(width, T::shifted_right),
        _ => return None,
    })
}

/// The larger of the first two operands, or the third if that is smaller still.
pub fn clamp(tier: Tier, dtype: DType) -> Option<Function> {
    fn between<T: Number>(width: Width) -> Function {
        let run = move |[x, low, high, ..]: &Operands<'_>, results: &mut [u8]| {
            let [x, low, high] = [*x, *low, *high].map(cast_slice::<u8, T>);
            let results: &mut [T] = cast_slice_mut(results);
            width.run(
                #[inline(always)]
                || {
                    for ((result, &x), (&low, &high)) in results.iter_mut().zip(x).zip(low.iter().zip(high)) {
                        *result = x.greatest(low).least(high);
                    }
                },
            );
            Ok(())
        };
        Function { run: Box::new(run), picoseconds: INSTRUCTION }
    }
    with_number!(dtype, T => Some(between::<T>(Width::new(tier.lanes()))), F64 f64, I8 i8, I32 i32, I64 i64, U8 u8)
}

pub fn select(tier: Tier, dtype: DType) -> Function {
    with_bits!(dtype.size(), T => select_among::<T>(Width::new(tier.lanes())))
}

fn select_among<T: Pod>(width: Width) -> Function {
    let run = move |[conditions, a, b, ..]: &Operands<'_>, results: &mut [u8]| {
        let [a, b] = [*a, *b].map(cast_slice::<u8, T>);
        let results: &mut [T] = cast_slice_mut(results);
        width.run(
            #[inline(always)]
            || {
                for ((result, &condition), (&a, &b)) in results.iter_mut().zip(*conditions).zip(a.iter().zip(b)) {
                    *result = std::hint::select_unpredictable(condition != 0, a, b);
                }
            },
        );
        Ok(())
    };
    Function { run: Box::new(run), picoseconds: INSTRUCTION }
}
