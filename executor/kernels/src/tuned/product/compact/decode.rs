//! The loops that read 16-bit and 4-bit panels.
//!
//! A lane of a 4-bit panel is a word of eight steps of depth. A nibble is masked out and converted where it stands, with
//! no shift, and so comes out too large by a power of 16. That is undone later, exactly, by [`SHRINK`].

use super::weights::{Coding, WORD_NIBBLES, Weights};
use crate::tuned::matrix::Position;
use crate::tuned::product::Strip;
use crate::tuned::product::floats::finish_tile;
use crate::tuned::simd::{LINE_BYTES, LINE_FLOATS, MOST_LANES, MOST_TILE_VECTORS, Simd};
use crate::tuned::simd::{prefetch_far, prefetch_near, tiered};

/// How many bytes ahead the weights are fetched.
const AHEAD_BYTES: usize = 1024;
/// The nibbles in half a word. A float holds any of these exactly where it stands.
const HALF_NIBBLES: usize = WORD_NIBBLES / 2;
/// What brings each nibble of a half word down to its value.
const SHRINK: [f32; HALF_NIBBLES] = [1.0, 1.0 / 16.0, 1.0 / 256.0, 1.0 / 4096.0];

/// Packed weights. Nibbles also have scales and zero points: a row of them for each run of depths.
pub struct Coded {
    pub weights: Weights,
    pub start: *const u8,
    pub scales: *const f32,
    pub zeros: *const f32,
    /// Whether there is a zero point for each scale, rather than one for all.
    pub many_zeros: bool,
}

/// A nibble stands for `(nibble - zero) * scale`.
struct Dequantization<V> {
    scale: V,
    zero: V,
}

impl<V: Copy> Dequantization<V> {
    /// The eight weights of each lane's word.
    #[inline(always)]
    fn weights<S: Simd<Vector = V>>(&self, s: S, words: V) -> [V; WORD_NIBBLES] {
        let halves = [words, s.high_halves(words)];
        let mut weights = [words; WORD_NIBBLES];
        for (step, weight) in weights.iter_mut().enumerate() {
            let raised = nibble(s, halves[step / HALF_NIBBLES], step % HALF_NIBBLES);
            *weight = s.mul(s.sub(s.mul(raised, s.splat(SHRINK[step % HALF_NIBBLES])), self.zero), self.scale);
        }
        weights
    }
}

impl Coded {
    #[inline(always)]
    fn panel_start(&self, panel: usize) -> *const u8 {
        self.start.wrapping_add(self.weights.bytes_of(self.weights.panels.start(panel)))
    }

    /// The scales and zero points of `count` columns, for run number `run` of the depths.
    ///
    /// # Safety
    /// The weights must be nibbles, and have that run and those columns.
    #[inline(always)]
    unsafe fn dequantization<S: Simd>(
        &self,
        s: S,
        run: usize,
        column: usize,
        count: usize,
    ) -> Dequantization<S::Vector> {
        let at = run * self.weights.panels.columns + column;
        // The next panel's are the next in memory, but a whole panel away in time.
        prefetch_far(self.scales.wrapping_add(at + MOST_TILE_VECTORS * MOST_LANES));
        // SAFETY: there is a scale for each run and column, and a zero point for each of those or one for all.
        unsafe {
            Dequantization {
                zero: if self.many_zeros { s.load_some(self.zeros.add(at), count) } else { s.splat(*self.zeros) },
                scale: s.load_some(self.scales.add(at), count),
            }
        }
    }
}

/// # Safety
/// `LANES` elements must be readable.
#[inline(always)]
unsafe fn load_halves<S: Simd>(s: S, coding: Coding, from: *const u16) -> S::Vector {
    // SAFETY: both read the `LANES` elements that the caller vouches for.
    unsafe { if coding == Coding::F16 { s.load_f16(from) } else { s.load_bf16(from) } }
}

/// One of the four lowest nibbles of each lane, left in its place: so 16 to the power of `position` times too large.
#[inline(always)]
fn nibble<S: Simd>(s: S, words: S::Vector, position: usize) -> S::Vector {
    s.convert_integers(s.and(words, s.splat(f32::from_bits(0xf << (4 * position)))))
}

tiered!(
    /// Writes the first `depth` rows of a panel as `f32`.
    ///
    /// # Safety
    /// `coded` must be readable, and `to` must have room for that many of the panel's rows.
    pub unsafe fn expand(s: S, coded: &Coded, panel: usize, depth: usize, to: *mut f32) {
        let from = coded.panel_start(panel);
        let stride = coded.weights.panels.stride(panel);
        let columns = coded.weights.panels.span(panel..panel + 1);
        let Coding::Nibbles { run } = coded.weights.coding else {
            for at in (0..depth * stride).step_by(S::LANES) {
                let halves = from.cast::<u16>().wrapping_add(at);
                prefetch_near(halves.wrapping_byte_add(AHEAD_BYTES));
                // SAFETY: the panel and its copy both have `depth` rows of `stride` elements, in whole vectors.
                unsafe { s.store(to.add(at), load_halves(s, coded.weights.coding, halves)) };
            }
            return;
        };
        for (index, first) in (0..depth).step_by(run).enumerate() {
            for lane in (0..stride).step_by(S::LANES) {
                let count = S::LANES.min(columns.len() - lane);
                // SAFETY: the run starts within the depth, and the columns are the panel's.
                let by = unsafe { coded.dequantization(s, index, columns.start + lane, count) };
                for row in (first..depth.min(first + run)).step_by(WORD_NIBBLES) {
                    let words = from.cast::<f32>().wrapping_add(row / WORD_NIBBLES * stride + lane);
                    prefetch_near(words.wrapping_byte_add(AHEAD_BYTES));
                    // SAFETY: the panel is padded to whole vectors and whole runs, and a run is whole words.
                    let words = unsafe { s.load(words) };
                    for (step, weight) in by.weights(s, words).into_iter().enumerate() {
                        if row + step < depth {
                            // SAFETY: this is a whole vector of one of the first `depth` rows.
                            unsafe { s.store(to.add((row + step) * stride + lane), weight) };
                        }
                    }
                }
            }
        }
    }
);

/// One row's products with a panel of 16-bit weights. Each vector has four sums, over every fourth step of depth, so
/// that none waits for the one before it.
///
/// # Safety
/// `left` must have `depth` elements, and `from` as many rows of `VECTORS` vectors.
#[inline(always)]
unsafe fn row_of_halves<S: Simd, const VECTORS: usize>(
    s: S,
    coding: Coding,
    left: *const f32,
    from: *const u16,
    depth: usize,
) -> [S::Vector; VECTORS] {
    const CHAINS: usize = 4;
    let width = VECTORS * S::LANES;
    let mut chains = [[s.splat(0.0); VECTORS]; CHAINS];
    for first in (0..depth).step_by(CHAINS) {
        for line in (0..CHAINS * width).step_by(LINE_BYTES / size_of::<u16>()) {
            // Twice the usual distance, since this loop does so little with each line.
            prefetch_near(from.wrapping_add(first * width + line).wrapping_byte_add(2 * AHEAD_BYTES));
        }
        for (step, sums) in chains.iter_mut().enumerate() {
            if first + step < depth {
                for (vector, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: the step lies within the depth of the row and of the panel.
                    unsafe {
                        let weights = load_halves(s, coding, from.add((first + step) * width + vector * S::LANES));
                        *sum = s.mul_add(s.splat(*left.add(first + step)), weights, *sum);
                    }
                }
            }
        }
    }
    let mut totals = chains[0];
    for (vector, total) in totals.iter_mut().enumerate() {
        *total = s.add(s.add(*total, chains[1][vector]), s.add(chains[2][vector], chains[3][vector]));
    }
    totals
}

/// One row's products with a panel of 4-bit weights. Each run of depths is summed over the bare nibbles, and only that
/// sum is dequantised: `(Σ x nibble - zero Σ x) * scale`. `row_sums` has the `Σ x` of each run.
/// That is accurate only for a row that [is even](super::is_even).
///
/// # Safety
/// The panel must be a full one of `VECTORS` vectors, `left` as long as its depth, and `row_sums` as its runs.
#[inline(always)]
unsafe fn row_of_nibbles<S: Simd, const VECTORS: usize>(
    s: S,
    coded: &Coded,
    panel: usize,
    run: usize,
    mut left: *const f32,
    row_sums: *const f32,
) -> [S::Vector; VECTORS] {
    let width = VECTORS * S::LANES;
    let mut from = coded.panel_start(panel).cast::<f32>();
    let mut totals = [s.splat(0.0); VECTORS];
    for index in 0..coded.weights.panels.depth / run {
        // A sum for each position in a half word, since each is too large by its own factor.
        let mut sums = [[s.splat(0.0); HALF_NIBBLES]; VECTORS];
        for _ in 0..run / WORD_NIBBLES {
            for (vector, sums) in sums.iter_mut().enumerate() {
                if (vector * S::LANES).is_multiple_of(LINE_FLOATS) {
                    prefetch_near(from.wrapping_add(vector * S::LANES).wrapping_byte_add(AHEAD_BYTES));
                }
                // SAFETY: `from` has moved by one of the panel's rows of words for every eight steps of its depth.
                let mut words = unsafe { s.load(from.add(vector * S::LANES)) };
                for half in 0..2 {
                    for (position, sum) in sums.iter_mut().enumerate() {
                        // SAFETY: `left` has moved with `from`, so these are the word's eight steps of the row.
                        let value = s.splat(unsafe { *left.add(HALF_NIBBLES * half + position) });
                        *sum = s.mul_add(value, nibble(s, words, position), *sum);
                    }
                    words = s.high_halves(words);
                }
            }
            left = left.wrapping_add(WORD_NIBBLES);
            from = from.wrapping_add(width);
        }
        for (vector, (total, sums)) in totals.iter_mut().zip(sums).enumerate() {
            let column = panel * width + vector * S::LANES;
            // SAFETY: the run lies within the depth, and a full panel has all these columns.
            let Dequantization { scale, zero } = unsafe { coded.dequantization(s, index, column, S::LANES) };
            // SAFETY: there is a sum for each run.
            let row_sum = s.splat(unsafe { *row_sums.add(index) });
            let mut sum = sums[0];
            for position in 1..HALF_NIBBLES {
                sum = s.mul_add(sums[position], s.splat(SHRINK[position]), sum);
            }
            *total = s.mul_add(s.sub(sum, s.mul(zero, row_sum)), scale, *total);
        }
    }
    totals
}

/// One row's products with a panel of 4-bit weights, each of which is dequantised before it is multiplied. This takes
/// longer than [`row_of_nibbles`], and suits any row.
///
/// # Safety
/// The panel must be a full one of `VECTORS` vectors, and `left` as long as its depth.
#[inline(always)]
unsafe fn row_of_dequantized_nibbles<S: Simd, const VECTORS: usize>(
    s: S,
    coded: &Coded,
    panel: usize,
    run: usize,
    left: *const f32,
) -> [S::Vector; VECTORS] {
    let width = VECTORS * S::LANES;
    let from = coded.panel_start(panel).cast::<f32>();
    let mut totals = [s.splat(0.0); VECTORS];
    for first in (0..coded.weights.panels.depth).step_by(WORD_NIBBLES) {
        for (vector, total) in totals.iter_mut().enumerate() {
            let lane = vector * S::LANES;
            // SAFETY: the step lies within the depth, and a full panel has all these columns.
            let by = unsafe { coded.dequantization(s, first / run, panel * width + lane, S::LANES) };
            // SAFETY: the panel has a row of words for every eight steps of its depth.
            let words = unsafe { s.load(from.add(first / WORD_NIBBLES * width + lane)) };
            for (step, weight) in by.weights(s, words).into_iter().enumerate() {
                // SAFETY: these are the word's eight steps of the row.
                *total = s.mul_add(s.splat(unsafe { *left.add(first + step) }), weight, *total);
            }
        }
    }
    totals
}

/// # Safety
/// As [`multiply_row`] demands, and `VECTORS` must be the tier's full width.
#[inline(always)]
unsafe fn multiply_row_by<S: Simd, const VECTORS: usize>(
    s: S,
    coded: &Coded,
    left: *const f32,
    row_sums: Option<*const f32>,
    strip: &Strip<'_>,
) {
    let panel = strip.panels.start;
    let from = coded.panel_start(panel).cast();
    let depth = coded.weights.panels.depth;
    // SAFETY: the panel is a full one in this coding, and the row and its sums are as deep as it is.
    let totals: [S::Vector; VECTORS] = unsafe {
        match coded.weights.coding {
            // Each arm has its coding as a constant, so that its loop has no branch.
            Coding::F16 => row_of_halves(s, Coding::F16, left, from, depth),
            Coding::BF16 => row_of_halves(s, Coding::BF16, left, from, depth),
            Coding::Nibbles { run } => match row_sums {
                Some(row_sums) => row_of_nibbles(s, coded, panel, run, left, row_sums),
                None => row_of_dequantized_nibbles(s, coded, panel, run, left),
            },
        }
    };
    // SAFETY: the totals are the whole strip.
    unsafe { finish_tile(s, strip, [totals], Position::default(), 1, S::LANES) };
}

tiered!(
    /// Computes a strip of one row and one panel, decoding the weights in registers.
    ///
    /// # Safety
    /// The panel must be a full one of the tier's full width. `coded`, the row at `left` and, if they are given, its sums over
    /// each run must be readable. The strip must be as
    /// [`MicroKernel::multiply`](crate::tuned::product::MicroKernel::multiply) demands.
    pub unsafe fn multiply_row(s: S, coded: &Coded, left: *const f32, row_sums: Option<*const f32>, strip: &Strip<'_>) {
        // SAFETY: each arm has the tier's full width, which is two vectors or four.
        unsafe {
            if const { S::TILE_VECTORS == 2 } {
                multiply_row_by::<S, 2>(s, coded, left, row_sums, strip)
            } else {
                multiply_row_by::<S, 4>(s, coded, left, row_sums, strip)
            }
        }
    }
);
