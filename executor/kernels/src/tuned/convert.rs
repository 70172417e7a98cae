//! Casts between `f32` and the types that models store it in.

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use oarlock_ir::DType;

use super::simd::tiered;
use super::walk::share_by;
use crate::{Call, Error, Kernel, Machine, Tier};

/// One of the two types is `f32`.
#[derive(Clone, Copy)]
struct Convert {
    tier: Tier,
    from: DType,
    to: DType,
    count: usize,
    chunks: usize,
}

pub fn prepare(machine: &Machine, count: usize, from: DType, to: DType) -> Option<Box<dyn Kernel>> {
    let is_narrow = |dtype| matches!(dtype, DType::F16 | DType::BF16 | DType::U8 | DType::I8);
    let suits = (from == DType::F32 && is_narrow(to)) || (to == DType::F32 && is_narrow(from));
    let chunks = machine.chunks(count.div_ceil(64), count / 8);
    suits.then(|| Box::new(Convert { tier: machine.tier, from, to, count, chunks }) as _)
}

impl Kernel for Convert {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let (Self { tier, from, to, .. }, input, output) = (*self, call.input::<u8>(0), call.outputs[0]);
        call.crew.parallel_for(self.chunks, |chunk, _| {
            let part = share_by(self.count, 64, chunk, self.chunks);
            let source = &input[part.start * from.size()..part.end * from.size()];
            let target = output.part(part.start * to.size(), part.len() * to.size());
            // SAFETY: each chunk has its own part of the result, and the machine has its tier.
            unsafe {
                let target = std::slice::from_raw_parts_mut(target.start, target.length);
                match (from, to) {
                    (DType::U8 | DType::I8, _) => from_bytes(tier, source, from, cast_slice_mut(target)),
                    (_, DType::U8 | DType::I8) => to_bytes(tier, cast_slice(source), to, target),
                    (_, DType::F32) => widen(cast_slice(source), from, cast_slice_mut(target)),
                    _ => narrow(cast_slice(source), to, cast_slice_mut(target)),
                }
            }
        });
        Ok(())
    }
}

/// From `f16` or `bf16`.
pub fn widen(halves: &[u16], dtype: DType, floats: &mut [f32]) {
    match dtype {
        DType::F16 => cast_slice::<_, f16>(halves).convert_to_f32_slice(floats),
        _ => cast_slice::<_, bf16>(halves).convert_to_f32_slice(floats),
    }
}

/// To `f16` or `bf16`.
pub fn narrow(floats: &[f32], dtype: DType, halves: &mut [u16]) {
    match dtype {
        DType::F16 => cast_slice_mut::<_, f16>(halves).convert_from_f32_slice(floats),
        _ => cast_slice_mut::<_, bf16>(halves).convert_from_f32_slice(floats),
    }
}

tiered!(
    /// From `u8` or `i8`.
    pub unsafe fn from_bytes(_s: S, bytes: &[u8], dtype: DType, floats: &mut [f32]) {
        let (flip, least) = if dtype == DType::I8 { (0x80, -128) } else { (0, 0) };
        for (float, &byte) in floats.iter_mut().zip(bytes) {
            *float = (i32::from(byte ^ flip) + least) as f32;
        }
    }
);

tiered!(
    /// To `u8` or `i8`: what `as` does, in a form that the compiler turns into vector code.
    pub unsafe fn to_bytes(_s: S, floats: &[f32], dtype: DType, bytes: &mut [u8]) {
        let (low, high) = if dtype == DType::I8 { (-128.0, 127.0) } else { (0.0, 255.0) };
        for (byte, &x) in bytes.iter_mut().zip(floats) {
            let x = if x.is_nan() { 0.0 } else { x };
            let x = if x < low { low } else { x };
            // SAFETY: it is a number between the bounds.
            *byte = unsafe { (if x > high { high } else { x }).to_int_unchecked::<i32>() } as u8;
        }
    }
);
