//! Arm's dot products of codes and a row's steps.

use std::arch::aarch64::{
    float32x4_t, int8x16_t, vandq_u8, vdupq_n_s32, vdupq_n_u8, veorq_u8, vreinterpretq_f32_s32, vreinterpretq_f32_u8,
    vreinterpretq_s8_f32, vreinterpretq_s8_s32, vreinterpretq_s8_u8, vreinterpretq_s32_f32, vreinterpretq_u8_f32,
    vshrq_n_u8,
};

use super::tiles::{Dot, Stage, Work, sum_strip};
use crate::tuned::levels::SIGN_FLIP;
use crate::tuned::product::integer::arm::signed_dot;
use crate::tuned::simd::{Native, PortableIsa, portable};

type S = Native<PortableIsa>;

/// # Safety
/// The processor must have dot products, and four steps must be readable.
#[inline(always)]
unsafe fn add(sums: float32x4_t, steps: *const i8, codes: int8x16_t) -> float32x4_t {
    // SAFETY: four steps are four bytes, and the caller vouches for the processor.
    unsafe {
        let steps = vreinterpretq_s8_s32(vdupq_n_s32(steps.cast::<i32>().read_unaligned()));
        vreinterpretq_f32_s32(signed_dot(vreinterpretq_s32_f32(sums), steps, codes))
    }
}

struct SignedDot;

impl Dot<S> for SignedDot {
    const BYTE_SHIFT: f32 = SIGN_FLIP as f32;

    #[inline(always)]
    unsafe fn nibbles(_: S, words: float32x4_t, high: bool) -> float32x4_t {
        // SAFETY: NEON is part of every 64-bit Arm processor.
        unsafe {
            let bytes = vreinterpretq_u8_f32(words);
            vreinterpretq_f32_u8(if high { vshrq_n_u8::<4>(bytes) } else { vandq_u8(bytes, vdupq_n_u8(0xf)) })
        }
    }

    #[inline(always)]
    unsafe fn add_nibbles(_: S, partial: float32x4_t, steps: *const i8, nibbles: float32x4_t) -> float32x4_t {
        // SAFETY: the caller vouches for the processor and the steps.
        unsafe { add(partial, steps, vreinterpretq_s8_f32(nibbles)) }
    }

    #[inline(always)]
    unsafe fn add_bytes(_: S, sums: float32x4_t, steps: *const i8, bytes: float32x4_t) -> float32x4_t {
        // SAFETY: the caller vouches for the processor and the steps.
        unsafe { add(sums, steps, vreinterpretq_s8_u8(veorq_u8(vreinterpretq_u8_f32(bytes), vdupq_n_u8(SIGN_FLIP)))) }
    }
}

/// # Safety
/// As [`sum_strip`] demands, on a processor with dot products.
#[target_feature(enable = "dotprod")]
pub unsafe fn dot<const IS_NIBBLES: bool>(work: &Work, stage: &mut Stage) {
    // SAFETY: this function's features are those of the instruction, and the caller vouches for the work.
    unsafe { sum_strip::<S, SignedDot, IS_NIBBLES, 4>(portable(), work, stage) }
}
