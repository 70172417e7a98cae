//! The loops that turn 4-bit and 8-bit codes into `f32`.
//!
//! A code is masked out of its half of a word and converted where it stands, with no shift, and so comes out too large by a power of
//! two. That is undone later, exactly. `STEPS` is the steps of depth in a word: eight or four.

use oarlock_ir::CodeBits;

use super::AHEAD_BYTES;
use crate::tuned::product::codes::{PackedCodes, Parameters, WORD_BYTES};
use crate::tuned::simd::{LINE_FLOATS, Simd, prefetch_near, tiered};

/// The most codes in half a word. A float holds any of these exactly where it stands.
const HALF_CODES: usize = 4;

/// Where one step's code lies in a word.
struct Place {
    is_in_high_half: bool,
    /// Its lowest bit within that half.
    shift: usize,
}

#[inline(always)]
const fn place(step: usize) -> Place {
    let byte = step % WORD_BYTES;
    Place { is_in_high_half: byte >= 2, shift: 8 * (byte % 2) + 4 * (step / WORD_BYTES) }
}

/// One step's code of each lane's word, too large by 2 to the power of its place's shift.
#[inline(always)]
fn raised_code<S: Simd, const STEPS: usize>(s: S, words: S::Vector, step: usize) -> S::Vector {
    let Place { is_in_high_half, shift } = place(step);
    let half = if is_in_high_half { s.high_halves(words) } else { words };
    let mask: u32 = (1 << (32 / STEPS)) - 1;
    s.convert_integers(s.and(half, s.splat(f32::from_bits(mask << shift))))
}

/// What brings a code down from this shift to its value.
#[inline(always)]
fn shrink<S: Simd>(s: S, shift: usize) -> S::Vector {
    s.splat(1.0 / (1 << shift) as f32)
}

#[inline(always)]
fn weight<S: Simd, const STEPS: usize>(s: S, words: S::Vector, step: usize, by: &Parameters<S::Vector>) -> S::Vector {
    let code = s.mul(raised_code::<S, STEPS>(s, words, step), shrink(s, place(step).shift));
    s.mul(s.sub(code, by.zero), by.scale)
}

/// # Safety
/// As [`expand`] demands, and a word must have `STEPS` steps.
#[inline(always)]
unsafe fn expand_by<S: Simd, const STEPS: usize>(s: S, codes: &PackedCodes, panel: usize, depth: usize, to: *mut f32) {
    let layout = codes.layout;
    let stride = layout.panels.stride(panel);
    let mut record = codes.panel(panel);
    for first in (0..depth).step_by(layout.run) {
        for vector in 0..stride / S::LANES {
            // SAFETY: the run starts within the depth, and a record has every vector of the full width.
            let by = unsafe { codes.parameters(s, record.add(layout.word_bytes()), vector) };
            let mut from = record.cast::<f32>().wrapping_add(vector * S::LANES);
            for row in (first..depth.min(first + layout.run)).step_by(STEPS) {
                prefetch_near(from.wrapping_byte_add(AHEAD_BYTES));
                // SAFETY: the record has a row of words for every `STEPS` steps of its run.
                let words = unsafe { s.load(from) };
                for step in 0..STEPS {
                    if row + step < depth {
                        let weights = weight::<S, STEPS>(s, words, step, &by);
                        // SAFETY: this is a whole vector of one of the first `depth` rows.
                        unsafe { s.store(to.add((row + step) * stride + vector * S::LANES), weights) };
                    }
                }
                from = from.wrapping_add(layout.panels.width);
            }
        }
        record = record.wrapping_add(layout.record_bytes());
    }
}

tiered!(
    /// Writes the first `depth` rows of a panel as `f32`.
    ///
    /// # Safety
    /// The codes must be readable, and `to` must have room for that many of the panel's rows.
    pub unsafe fn expand(s: S, codes: &PackedCodes, panel: usize, depth: usize, to: *mut f32) {
        // SAFETY: each arm has the steps of the layout's own words.
        unsafe {
            if codes.layout.bits == CodeBits::Four {
                expand_by::<S, 8>(s, codes, panel, depth, to)
            } else {
                expand_by::<S, 4>(s, codes, panel, depth, to)
            }
        }
    }
);

/// One row's products with a panel. Each run is summed over the bare codes, and only that sum is dequantised:
/// `(Σ x code - zero Σ x) * scale`. `row_sums` has the `Σ x` of each run. That is accurate only for a row that
/// [is even](super::is_even).
///
/// # Safety
/// A word must have `STEPS` steps, and a panel `VECTORS` vectors. `left` must be as long as the depth, and `row_sums` as the runs.
#[inline(always)]
pub unsafe fn multiply_row<S: Simd, const STEPS: usize, const VECTORS: usize>(
    s: S,
    codes: &PackedCodes,
    panel: usize,
    mut left: *const f32,
    row_sums: *const f32,
) -> [S::Vector; VECTORS] {
    let layout = codes.layout;
    let mut record = codes.panel(panel);
    let mut totals = [s.splat(0.0); VECTORS];
    for run in 0..layout.runs() {
        let mut from = record.cast::<f32>();
        // A sum for each shift, since each is too large by its own factor.
        let mut sums = [[s.splat(0.0); HALF_CODES]; VECTORS];
        for _ in 0..layout.run / STEPS {
            for (vector, sums) in sums.iter_mut().enumerate() {
                if (vector * S::LANES).is_multiple_of(LINE_FLOATS) {
                    prefetch_near(from.wrapping_add(vector * S::LANES).wrapping_byte_add(AHEAD_BYTES));
                }
                // SAFETY: `from` has moved by one of the record's rows of words for every `STEPS` steps of its run.
                let words = unsafe { s.load(from.add(vector * S::LANES)) };
                for step in 0..STEPS {
                    // SAFETY: `left` has moved with `from`, so these are the word's steps of the row.
                    let value = s.splat(unsafe { *left.add(step) });
                    let sum = &mut sums[place(step).shift / 4];
                    *sum = s.mul_add(value, raised_code::<S, STEPS>(s, words, step), *sum);
                }
            }
            left = left.wrapping_add(STEPS);
            from = from.wrapping_add(VECTORS * S::LANES);
        }
        for (vector, (total, sums)) in totals.iter_mut().zip(sums).enumerate() {
            // SAFETY: `from` has passed all the record's words.
            let Parameters { scale, zero } = unsafe { codes.parameters(s, from.cast(), vector) };
            // SAFETY: there is a sum for each run.
            let row_sum = s.splat(unsafe { *row_sums.add(run) });
            let mut sum = sums[0];
            for (index, &raised) in sums.iter().enumerate().skip(1) {
                sum = s.mul_add(raised, shrink(s, 4 * index), sum);
            }
            *total = s.mul_add(s.sub(sum, s.mul(zero, row_sum)), scale, *total);
        }
        record = record.wrapping_add(layout.record_bytes());
    }
    totals
}
