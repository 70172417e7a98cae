//! Rounds rows to 8 bits.

use crate::reference::coded::{LEAST_LARGEST, MOST_GROUP, MOST_STEPS};
use crate::tuned::math::ROUNDER;
use crate::tuned::simd::tiered;

/// Some elements of a row, each as a whole number of steps. A short group leaves the second half of them zero.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Group {
    pub steps: [i8; MOST_GROUP],
    pub step_size: f32,
    /// Minus the sum of the rounded elements, which a zero point multiplies.
    pub negated_sum: f32,
}

// SAFETY: every field may be zero.
unsafe impl bytemuck::Zeroable for Group {}
// SAFETY: any bits are valid for each field, and their sizes leave no padding.
unsafe impl bytemuck::Pod for Group {}

impl Group {
    /// These are plain loops, which the compiler vectorises. The order of magnitudes is that of their bits, with NaN last.
    #[inline(always)]
    fn of(elements: &[f32; MOST_GROUP]) -> Self {
        let largest = f32::from_bits(elements.iter().fold(0, |largest, x| largest.max(x.abs().to_bits())));
        let inverse = if largest < LEAST_LARGEST { 0.0 } else { MOST_STEPS / largest };
        let mut steps = [0; MOST_GROUP];
        let mut sum = 0_i32;
        for (step, x) in steps.iter_mut().zip(elements) {
            let whole = (x * inverse + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()).cast_signed();
            sum = sum.wrapping_add(whole);
            *step = whole as i8;
        }
        let step_size = if largest.is_finite() { largest / MOST_STEPS } else { f32::NAN };
        Self { steps, step_size, negated_sum: -(sum as f32) * step_size }
    }
}

tiered!(
    /// Rounds rows of `depth` elements, `length` at a time. Each has an equal share of the groups, and zeros fill those up.
    ///
    /// # Safety
    /// The tier must be a machine's.
    pub unsafe fn round_rows(_s: S, elements: &[f32], depth: usize, length: usize, groups: &mut [Group]) {
        let row_groups = groups.len() / (elements.len() / depth);
        for (mut row, groups) in elements.chunks_exact(depth).zip(groups.chunks_exact_mut(row_groups)) {
            for group in groups {
                let (own, rest) = row.split_at(length.min(row.len()));
                let mut padded;
                let whole = match own.try_into() {
                    Ok(whole) => whole,
                    Err(_) => {
                        padded = [0.0; MOST_GROUP];
                        padded[..own.len()].copy_from_slice(own);
                        &padded
                    }
                };
                *group = Group::of(whole);
                row = rest;
            }
        }
    }
);
