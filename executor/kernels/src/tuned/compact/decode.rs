//! The loops that read 16-bit and 4-bit panels.

use super::{Coding, Weights};
use crate::tuned::simd::{Simd, prefetch, tiered};
use crate::tuned::tiles::Strip;

/// How many bytes ahead the weights are fetched.
const DISTANCE: usize = 1024;

/// Packed weights, and for nibbles their scales and zero points, in rows of blocks.
pub struct Coded {
    pub weights: Weights,
    pub start: *const u8,
    pub scales: *const f32,
    pub zeros: *const f32,
    pub many_zeros: bool,
}

impl Coded {
    #[inline(always)]
    fn panel(&self, panel: usize) -> (*const u8, usize) {
        let (offset, stride) = self.weights.panels.locate(panel);
        (self.start.wrapping_add(self.weights.bytes_of(offset)), stride)
    }

    /// The scales and zero points of `count` columns in one block.
    #[inline(always)]
    unsafe fn parameters<S: Simd>(&self, s: S, block: usize, column: usize, count: usize) -> [S::Vector; 2] {
        let at = block * self.weights.panels.columns + column;
        // The next panel's are the next in memory, but a whole panel away in time.
        prefetch::<false>(self.scales.wrapping_add(at + 64).cast());
        // SAFETY: the caller keeps within the blocks and the columns.
        unsafe {
            let zeros = if self.many_zeros { s.load_some(self.zeros.add(at), count) } else { s.splat(*self.zeros) };
            [s.load_some(self.scales.add(at), count), zeros]
        }
    }
}

/// # Safety
/// `LANES` elements must be readable.
#[inline(always)]
unsafe fn load_halves<S: Simd>(s: S, coding: Coding, from: *const u16) -> S::Vector {
    // SAFETY: passed on to the caller.
    unsafe { if coding == Coding::F16 { s.load_f16(from) } else { s.load_bf16(from) } }
}

/// One of the four lowest nibbles of each lane, left in its place: so 16 to the power of `position` times too large.
#[inline(always)]
fn nibble<S: Simd>(s: S, words: S::Vector, position: usize) -> S::Vector {
    s.convert_integers(s.and(words, s.splat(f32::from_bits(0xf << (4 * position)))))
}

const SHRINK: [f32; 4] = [1.0, 1.0 / 16.0, 1.0 / 256.0, 1.0 / 4096.0];

tiered!(
    /// Writes the first `depth` rows of a panel as `f32`.
    ///
    /// # Safety
    /// `coded` must be readable, and `to` must have room for that many of the panel's rows.
    pub unsafe fn expand(s: S, coded: &Coded, panel: usize, depth: usize, to: *mut f32) {
        let ((from, stride), span) = (coded.panel(panel), coded.weights.panels.span(panel..panel + 1));
        // SAFETY: a panel has whole vectors and whole blocks, and `to` has room for `depth` of its rows.
        unsafe {
            let Coding::Nibbles { block } = coded.weights.coding else {
                for at in (0..depth * stride).step_by(S::LANES) {
                    prefetch::<true>(from.wrapping_add(2 * at + DISTANCE));
                    s.store(to.add(at), load_halves(s, coded.weights.coding, from.cast::<u16>().add(at)));
                }
                return;
            };
            for (index, first) in (0..depth).step_by(block).enumerate() {
                for lane in (0..stride).step_by(S::LANES) {
                    let [scale, zero] = coded.parameters(s, index, span.start + lane, S::LANES.min(span.len() - lane));
                    for row in (first..depth.min(first + block)).step_by(8) {
                        let from = from.cast::<f32>().add(row / 8 * stride + lane);
                        prefetch::<true>(from.cast::<u8>().wrapping_add(DISTANCE));
                        let halves = [s.load(from), s.high_halves(s.load(from))];
                        for step in 0..8 {
                            if row + step < depth {
                                let raised = nibble(s, halves[step / 4], step % 4);
                                let centered = s.sub(s.mul(raised, s.splat(SHRINK[step % 4])), zero);
                                s.store(to.add((row + step) * stride + lane), s.mul(centered, scale));
                            }
                        }
                    }
                }
            }
        }
    }
);

/// Four sums for each vector, over every fourth step of depth, so that none waits for the one before it.
#[inline(always)]
unsafe fn row_of_halves<S: Simd, const VECTORS: usize>(
    s: S,
    coding: Coding,
    left: *const f32,
    from: *const u16,
    depth: usize,
) -> [S::Vector; VECTORS] {
    let (mut sums, width) = ([[s.splat(0.0); VECTORS]; 4], VECTORS * S::LANES);
    for first in (0..depth).step_by(4) {
        for line in (0..4 * width).step_by(32) {
            prefetch::<true>(from.wrapping_add(first * width + line + DISTANCE).cast());
        }
        for (step, sums) in sums.iter_mut().enumerate() {
            if first + step < depth {
                for (vector, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: the step is within the row and the panel.
                    unsafe {
                        let weights = load_halves(s, coding, from.add((first + step) * width + vector * S::LANES));
                        *sum = s.mul_add(s.splat(*left.add(first + step)), weights, *sum);
                    }
                }
            }
        }
    }
    let mut totals = sums[0];
    for (vector, total) in totals.iter_mut().enumerate() {
        *total = s.add(s.add(*total, sums[1][vector]), s.add(sums[2][vector], sums[3][vector]));
    }
    totals
}

/// Sums each block over the bare nibbles. `block_sums` are those of the row, by which the zero points count.
#[inline(always)]
unsafe fn row_of_nibbles<S: Simd, const VECTORS: usize>(
    s: S,
    coded: &Coded,
    panel: usize,
    block: usize,
    (mut left, block_sums): (*const f32, *const f32),
) -> [S::Vector; VECTORS] {
    let (mut from, width) = (coded.panel(panel).0.cast::<f32>(), VECTORS * S::LANES);
    let mut totals = [s.splat(0.0); VECTORS];
    // SAFETY: the panel is full, and the row is as long as its blocks.
    unsafe {
        for index in 0..coded.weights.panels.depth / block {
            let mut sums = [[s.splat(0.0); 4]; VECTORS];
            for _ in 0..block / 8 {
                for (vector, sums) in sums.iter_mut().enumerate() {
                    if (vector * S::LANES).is_multiple_of(16) {
                        prefetch::<true>(from.wrapping_add(vector * S::LANES).cast::<u8>().wrapping_add(DISTANCE));
                    }
                    let mut words = s.load(from.add(vector * S::LANES));
                    for half in 0..2 {
                        for (position, sum) in sums.iter_mut().enumerate() {
                            *sum = s.mul_add(s.splat(*left.add(4 * half + position)), nibble(s, words, position), *sum);
                        }
                        words = s.high_halves(words);
                    }
                }
                (left, from) = (left.add(8), from.add(width));
            }
            for (vector, (total, sums)) in totals.iter_mut().zip(sums).enumerate() {
                let [scale, zero] = coded.parameters(s, index, panel * width + vector * S::LANES, S::LANES);
                let mut sum = sums[0];
                for position in 1..4 {
                    sum = s.mul_add(sums[position], s.splat(SHRINK[position]), sum);
                }
                *total = s.mul_add(s.sub(sum, s.mul(zero, s.splat(*block_sums.add(index)))), scale, *total);
            }
        }
    }
    totals
}

/// # Safety
/// As for [`multiply_row`].
#[inline(always)]
unsafe fn row<S: Simd, const VECTORS: usize>(s: S, coded: &Coded, panel: usize, sums: *const f32, strip: &Strip<'_>) {
    let (from, depth) = (coded.panel(panel).0.cast(), coded.weights.panels.depth);
    // SAFETY: passed on to the caller.
    unsafe {
        let totals: [S::Vector; VECTORS] = match coded.weights.coding {
            Coding::F16 => row_of_halves(s, Coding::F16, strip.left, from, depth),
            Coding::BF16 => row_of_halves(s, Coding::BF16, strip.left, from, depth),
            Coding::Nibbles { block } => row_of_nibbles(s, coded, panel, block, (strip.left, sums)),
        };
        strip.end(s, [totals], 0, (0, S::LANES), 1);
    }
}

tiered!(
    /// Computes the strip's one row against a panel of the tier's full width.
    ///
    /// # Safety
    /// `coded`, the strip's row and that row's block `sums` must be readable, and the strip's target this thread's.
    pub unsafe fn multiply_row(s: S, coded: &Coded, panel: usize, sums: *const f32, strip: &Strip<'_>) {
        // SAFETY: passed on to the caller.
        unsafe {
            if const { S::TILE_VECTORS == 2 } {
                row::<S, 2>(s, coded, panel, sums, strip)
            } else {
                row::<S, 4>(s, coded, panel, sums, strip)
            }
        }
    }
);
