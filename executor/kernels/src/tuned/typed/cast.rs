//! Casts between the ordinary types. They do what Rust's `as` does.

use bytemuck::{cast_slice, cast_slice_mut};
use oarlock_ir::DType;

use super::Width;
use super::functions::{INSTRUCTION, each};
use super::map::{Function, Operands};
use super::number::{Number, signed, with_integer, with_number};
use crate::Tier;
use crate::tuned::convert::{narrow, widen};

/// The cast between two types. A 16-bit float has one only from and to `f32`, and to `bool`.
pub fn function(tier: Tier, from: DType, to: DType) -> Option<Function> {
    let width = Width::new(tier.lanes());
    match (from, to) {
        _ if from == to => None,
        (DType::F16 | DType::BF16, DType::F32) => {
            Some(on_slabs(move |halves, floats| widen(cast_slice(halves), from, cast_slice_mut(floats))))
        }
        (DType::F32, DType::F16 | DType::BF16) => {
            Some(on_slabs(move |floats, halves| narrow(cast_slice(floats), to, cast_slice_mut(halves))))
        }
        // Only the sign may be set in a zero.
        (DType::F16 | DType::BF16, DType::Bool) => Some(each(width, |bits: u16| u8::from(bits << 1 != 0))),
        (_, DType::Bool) => with_number!(signed(from), T => {
            Some(each(width, |x: T| u8::from(x != T::ZERO)))
        }, F32 f32, F64 f64, I8 i8, I16 i16, I32 i32, I64 i64),
        (DType::Bool, _) => with_number!(signed(to), T => {
            Some(each(width, |x: u8| u8::from(x != 0) as T))
        }, F32 f32, F64 f64, I8 i8, I16 i16, I32 i32, I64 i64),
        (DType::F32, DType::I32) => Some(each(width, saturated)),
        // Clamping is the same either way, and this way has vector code.
        (DType::F32, DType::I8) => Some(each(width, |x| saturated(x).clamp(i8::MIN.into(), i8::MAX.into()) as i8)),
        (DType::F32, DType::U8) => Some(each(width, |x| saturated(x).clamp(0, u8::MAX.into()) as u8)),
        (DType::F32, DType::I16) => Some(each(width, |x| saturated(x).clamp(i16::MIN.into(), i16::MAX.into()) as i16)),
        (DType::F32, DType::U16) => Some(each(width, |x| saturated(x).clamp(0, u16::MAX.into()) as u16)),
        (DType::F32, _) => {
            with_number!(to, T => Some(each(width, |x: f32| x as T)), F64 f64, I64 i64, U32 u32, U64 u64)
        }
        (DType::F64, _) => with_number!(to, T => Some(each(width, |x: f64| x as T))),
        // Integers wrap, so the sign of the target makes no difference.
        _ => with_integer!(from, Source => with_number!(signed(to), Target => {
            Some(each(width, |x: Source| x as Target))
        }, F32 f32, F64 f64, I8 i8, I16 i16, I32 i32, I64 i64)),
    }
}

/// From `f64` to the neighbour in `f32` whose last bit is set, unless it is exact. Narrowing that further rounds only once.
pub fn rounding_to_odd(tier: Tier) -> Function {
    each(Width::new(tier.lanes()), |x: f64| {
        let nearest = x as f32;
        let odd = nearest.to_bits().wrapping_sub((f64::from(nearest).abs() > x.abs()).into()) | 1;
        if (f64::from(nearest) != x) & nearest.is_finite() { f32::from_bits(odd) } else { nearest }
    })
}

fn on_slabs(convert: impl Fn(&[u8], &mut [u8]) + Send + Sync + 'static) -> Function {
    let run = move |[x, ..]: &Operands<'_>, results: &mut [u8]| {
        convert(x, results);
        Ok(())
    };
    Function { run: Box::new(run), picoseconds: INSTRUCTION }
}

/// `x as i32`, in a form that the compiler turns into vector code.
#[inline(always)]
fn saturated(x: f32) -> i32 {
    const LIMIT: f32 = -(i32::MIN as f32);
    let small = if x.abs() < LIMIT { x } else { 0.0 };
    // SAFETY: it is a number, and its magnitude is below 2³¹.
    let whole = unsafe { small.to_int_unchecked() };
    let unless_high = if x <= -LIMIT { i32::MIN } else { whole };
    if x >= LIMIT { i32::MAX } else { unless_high }
}
