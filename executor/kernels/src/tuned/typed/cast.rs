//! Casts between the ordinary types. They do what Rust's `as` does.

use oarlock_ir::DType;

use super::Width;
use super::functions::each;
use super::map::Function;
use super::number::{Number, with_number};

pub fn function(width: Width, from: DType, to: DType) -> Option<Function> {
    match (from, to) {
        _ if from == to => None,
        (_, DType::Bool) => with_number!(from, T => Some(each(width, |x: T| u8::from(x != T::ZERO)))),
        (DType::Bool, _) => with_number!(to, T => Some(each(width, |x: u8| u8::from(x != 0) as T))),
        (DType::F32, DType::I32) => Some(each(width, saturated)),
        // Clamping is the same either way, and this way has vector code.
        (DType::F32, DType::I16) => Some(each(width, |x| saturated(x).clamp(i16::MIN.into(), i16::MAX.into()) as i16)),
        (DType::F32, DType::U16) => Some(each(width, |x| saturated(x).clamp(0, u16::MAX.into()) as u16)),
        _ => with_number!(from, Source => with_number!(to, Target => Some(each(width, |x: Source| x as Target)))),
    }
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
