//! Casts between `f32` and the types that models store it in.

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use oarlock_ir::DType;

use crate::{Call, Error, Kernel};

struct Convert<From, To>(fn(&[From], &mut [To]));

impl<From: Pod, To: Pod> Kernel for Convert<From, To> {
    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        self.0(call.input(0), call.output(0));
        Ok(())
    }
}

fn kernel<From: Pod, To: Pod>(convert: fn(&[From], &mut [To])) -> Option<Box<dyn Kernel>> {
    Some(Box::new(Convert(convert)))
}

#[inline(always)]
fn each<From: Copy, To>(from: &[From], to: &mut [To], convert: impl Fn(From) -> To) {
    to.iter_mut().zip(from).for_each(|(to, &from)| *to = convert(from));
}

/// What `as` does within these bounds, in a form that the compiler turns into vector code.
#[inline(always)]
fn saturate(x: f32, low: f32, high: f32) -> i32 {
    let x = if x.is_nan() { 0.0 } else { x };
    let x = if x < low { low } else { x };
    // SAFETY: it is a number between the bounds.
    unsafe { (if x > high { high } else { x }).to_int_unchecked() }
}

pub fn prepare(from: DType, to: DType) -> Option<Box<dyn Kernel>> {
    match (from, to) {
        (DType::F16, DType::F32) => kernel::<f16, f32>(|from, to| from.convert_to_f32_slice(to)),
        (DType::BF16, DType::F32) => kernel::<bf16, f32>(|from, to| from.convert_to_f32_slice(to)),
        (DType::U8, DType::F32) => kernel::<u8, f32>(|from, to| each(from, to, f32::from)),
        (DType::I8, DType::F32) => kernel::<i8, f32>(|from, to| each(from, to, f32::from)),
        (DType::F32, DType::F16) => kernel::<f32, f16>(|from, to| to.convert_from_f32_slice(from)),
        (DType::F32, DType::BF16) => kernel::<f32, bf16>(|from, to| to.convert_from_f32_slice(from)),
        (DType::F32, DType::U8) => kernel::<f32, u8>(|from, to| each(from, to, |x| saturate(x, 0.0, 255.0) as u8)),
        (DType::F32, DType::I8) => kernel::<f32, i8>(|from, to| each(from, to, |x| saturate(x, -128.0, 127.0) as i8)),
        _ => None,
    }
}
