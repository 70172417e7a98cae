//! Arm's dot products of bytes.

use std::arch::aarch64::{
    int8x16_t, int32x4_t, vdupq_n_u8, vdupq_n_u32, veorq_u8, vld1q_s8, vreinterpretq_s8_u8, vreinterpretq_u8_u32,
};
use std::arch::asm;

use super::tiles::{Dot, Strip, multiply_strip};
use crate::tuned::levels::SIGN_FLIP;

/// `sdot`, which takes both sides as signed. The standard library has no stable function for it.
#[inline]
#[target_feature(enable = "dotprod")]
pub fn signed_dot(mut sums: int32x4_t, left: int8x16_t, weights: int8x16_t) -> int32x4_t {
    // SAFETY: the instruction is among this function's features, and touches only its three registers.
    unsafe {
        asm!(
            "sdot {sums:v}.4s, {left:v}.16b, {weights:v}.16b",
            sums = inout(vreg) sums,
            left = in(vreg) left,
            weights = in(vreg) weights,
            options(pure, nomem, nostack),
        );
    }
    sums
}

struct SignedDot;

impl Dot for SignedDot {
    type Sums = int32x4_t;
    type Weights = int8x16_t;
    const GROUP: usize = 4;
    const LEFT_SHIFT: i32 = SIGN_FLIP as i32;

    #[inline(always)]
    unsafe fn load(weights: *const u8) -> int8x16_t {
        // SAFETY: four groups are the 16 bytes that this reads.
        unsafe { vld1q_s8(weights.cast()) }
    }

    #[inline(always)]
    unsafe fn add(sums: int32x4_t, left: *const u8, weights: int8x16_t) -> int32x4_t {
        // SAFETY: the caller's processor has the instruction, and a group is four bytes.
        unsafe {
            let group = vreinterpretq_u8_u32(vdupq_n_u32(left.cast::<u32>().read_unaligned()));
            signed_dot(sums, vreinterpretq_s8_u8(veorq_u8(group, vdupq_n_u8(SIGN_FLIP))), weights)
        }
    }
}

/// # Safety
/// As [`multiply_strip`] demands, on a processor with dot products.
#[target_feature(enable = "dotprod")]
pub unsafe fn dot(strip: &Strip) {
    // SAFETY: this function's features are those of the instruction, and the caller vouches for the strip.
    unsafe { multiply_strip::<SignedDot, 6, 4>(strip) }
}
