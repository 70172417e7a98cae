//! Casts between `f32` and the types that models store it in.

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use oarlock_ir::DType;

use super::simd::tiered;
use super::walk::{SHARED_ELEMENTS, share_by};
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

/// The cast of so many elements, unless only the reference kernel can do it.
pub fn prepare(machine: &Machine, count: usize, from: DType, to: DType) -> Option<Box<dyn Kernel>> {
    const ELEMENTS_A_NANOSECOND: usize = 8;
    let is_narrow = |dtype| matches!(dtype, DType::F16 | DType::BF16 | DType::U8 | DType::I8);
    let suits = (from == DType::F32 && is_narrow(to)) || (to == DType::F32 && is_narrow(from));
    let chunks = machine.chunks(count.div_ceil(SHARED_ELEMENTS), count / ELEMENTS_A_NANOSECOND);
    suits.then(|| Box::new(Convert { tier: machine.tier, from, to, count, chunks }) as _)
}

impl Kernel for Convert {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Self { tier, from, to, .. } = *self;
        let input = call.input::<u8>(0);
        let output = call.outputs[0];
        call.crew.parallel_for(self.chunks, |chunk, _| {
            let part = share_by(self.count, SHARED_ELEMENTS, chunk, self.chunks);
            let source = &input[part.start * from.size()..part.end * from.size()];
            // SAFETY: each chunk has its own part of the result.
            let target: &mut [u8] =
                unsafe { output.part(part.start * to.size(), part.len() * to.size()).as_slice_mut() };
            match (from, to) {
                _ if part.is_empty() => {}
                // SAFETY: the tier is a machine's.
                (DType::U8 | DType::I8, _) => unsafe { from_bytes(tier, source, from, cast_slice_mut(target)) },
                // SAFETY: the tier is a machine's.
                (_, DType::U8 | DType::I8) => unsafe { to_bytes(tier, cast_slice(source), to, target) },
                (_, DType::F32) => widen(cast_slice(source), from, cast_slice_mut(target)),
                _ => narrow(cast_slice(source), to, cast_slice_mut(target)),
            }
        });
        Ok(())
    }
}

/// From `f16` or `bf16`.
pub fn widen(halves: &[u16], dtype: DType, floats: &mut [f32]) {
    match dtype {
        DType::F16 => {
            let done = f16c::widen(halves, floats);
            cast_slice::<_, f16>(&halves[done..]).convert_to_f32_slice(&mut floats[done..]);
        }
        _ => cast_slice::<_, bf16>(halves).convert_to_f32_slice(floats),
    }
}

/// To `f16` or `bf16`.
pub fn narrow(floats: &[f32], dtype: DType, halves: &mut [u16]) {
    match dtype {
        DType::F16 => {
            let done = f16c::narrow(floats, halves);
            cast_slice_mut::<_, f16>(&mut halves[done..]).convert_from_f32_slice(&floats[done..]);
        }
        _ => cast_slice_mut::<_, bf16>(halves).convert_from_f32_slice(floats),
    }
}

/// Whole vectors of `f16`, where the processor converts them. `half` uses the same instructions, but through a call for
/// each vector. Both functions return how many elements they have converted, from the start.
#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::is_x86_feature_detected;
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    use bytemuck::cast;

    const LANES: usize = 8;

    pub fn widen(halves: &[u16], floats: &mut [f32]) -> usize {
        #[target_feature(enable = "avx,f16c")]
        fn convert(halves: &[[u16; LANES]], floats: &mut [[f32; LANES]]) -> usize {
            for (floats, &halves) in floats.iter_mut().zip(halves) {
                *floats = cast(_mm256_cvtph_ps(cast(halves)));
            }
            LANES * halves.len()
        }
        if !(is_x86_feature_detected!("avx") && is_x86_feature_detected!("f16c")) {
            return 0;
        }
        // SAFETY: the processor has both features.
        unsafe { convert(halves.as_chunks().0, floats.as_chunks_mut().0) }
    }

    pub fn narrow(floats: &[f32], halves: &mut [u16]) -> usize {
        #[target_feature(enable = "avx,f16c")]
        fn convert(floats: &[[f32; LANES]], halves: &mut [[u16; LANES]]) -> usize {
            for (halves, &floats) in halves.iter_mut().zip(floats) {
                *halves = cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(floats)));
            }
            LANES * floats.len()
        }
        if !(is_x86_feature_detected!("avx") && is_x86_feature_detected!("f16c")) {
            return 0;
        }
        // SAFETY: the processor has both features.
        unsafe { convert(floats.as_chunks().0, halves.as_chunks_mut().0) }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod f16c {
    pub fn widen(_: &[u16], _: &mut [f32]) -> usize {
        0
    }

    pub fn narrow(_: &[f32], _: &mut [u16]) -> usize {
        0
    }
}

tiered!(
    /// From `u8` or `i8`.
    pub unsafe fn from_bytes(_s: S, bytes: &[u8], dtype: DType, floats: &mut [f32]) {
        let flip = if dtype == DType::I8 { 0x80 } else { 0 };
        let least = -i32::from(flip);
        for (float, &byte) in floats.iter_mut().zip(bytes) {
            *float = (i32::from(byte ^ flip) + least) as f32;
        }
    }
);

tiered!(
    /// To `u8` or `i8`: what `as` does, in a form that the compiler turns into vector code.
    pub unsafe fn to_bytes(_s: S, floats: &[f32], dtype: DType, bytes: &mut [u8]) {
        let low = if dtype == DType::I8 { -128.0 } else { 0.0 };
        let high = low + 255.0;
        for (byte, &x) in bytes.iter_mut().zip(floats) {
            let x = if x.is_nan() { 0.0 } else { x };
            let x = if x < low { low } else { x };
            // SAFETY: it is a number between the bounds.
            *byte = unsafe { (if x > high { high } else { x }).to_int_unchecked::<i32>() } as u8;
        }
    }
);
