//! Tiles of rounded rows by codes, written once over the instructions that multiply bytes.

use std::mem::MaybeUninit;

use super::BLOCK_ROWS;
use super::rows::Group;
use crate::reference::coded::{MOST_GROUP, group_length};
use crate::tuned::product::codes::{PackedCodes, Parameters, RUN_UNIT, WORD_BYTES};
use crate::tuned::simd::{LINE_BYTES, MOST_LANES, MOST_TILE_VECTORS, Simd, prefetch_near};

/// With 16 registers, the sums of this many rows fit beside the codes. Their totals wait in memory.
pub const TILE_ROWS: usize = 4;
/// How many bytes ahead the weights are fetched. One row goes through this many in about the time that memory takes to answer.
const AHEAD_BYTES: usize = 3072;

/// Some rounded rows by one panel.
pub struct Work {
    pub codes: PackedCodes,
    pub panel: usize,
    pub left: *const Group,
    pub rows: usize,
    /// The groups of each row.
    pub groups: usize,
}

/// The totals of a strip, row by row, each as wide as a full panel.
#[repr(align(64))]
pub struct Stage(MaybeUninit<[f32; BLOCK_ROWS * MOST_TILE_VECTORS * MOST_LANES]>);

impl Stage {
    pub fn new() -> Self {
        Self(MaybeUninit::uninit())
    }

    #[inline(always)]
    pub fn row<S: Simd>(&self, row: usize) -> *const f32 {
        self.0.as_ptr().cast::<f32>().wrapping_add(row * S::TILE_VECTORS * S::LANES)
    }
}

/// Instructions that add four products of bytes into each lane. The vectors hold their integers' bits. Every method needs the
/// processor to have the instructions, and `steps` to point at four of a row's, which go into every lane.
pub trait Dot<S: Simd> {
    /// What [`add_bytes`](Self::add_bytes) takes from each code before it multiplies.
    const BYTE_SHIFT: f32;

    /// The low nibble of each byte, or the high one.
    unsafe fn nibbles(s: S, words: S::Vector, high: bool) -> S::Vector;

    /// Adds products with nibbles to *partial sums*, which have room for one group.
    unsafe fn add_nibbles(s: S, partial: S::Vector, steps: *const i8, nibbles: S::Vector) -> S::Vector;

    /// Partial sums as `i32`.
    #[inline(always)]
    unsafe fn complete(partial: S::Vector) -> S::Vector {
        partial
    }

    /// Adds products with bytes to sums of `i32`.
    unsafe fn add_bytes(s: S, sums: S::Vector, steps: *const i8, bytes: S::Vector) -> S::Vector;
}

/// Plain loops, for any processor.
pub struct Plain;

impl<S: Simd> Dot<S> for Plain {
    const BYTE_SHIFT: f32 = 0.0;

    #[inline(always)]
    unsafe fn nibbles(s: S, words: S::Vector, high: bool) -> S::Vector {
        s.map(words, |word| f32::from_bits(word.to_bits() >> if high { 4 } else { 0 } & 0x0f0f_0f0f))
    }

    #[inline(always)]
    unsafe fn add_nibbles(s: S, partial: S::Vector, steps: *const i8, nibbles: S::Vector) -> S::Vector {
        // SAFETY: both demand the same.
        unsafe { Self::add_bytes(s, partial, steps, nibbles) }
    }

    // Inlined in every tile, this would take long to compile, and processors without dot products are rare.
    #[inline(never)]
    unsafe fn add_bytes(s: S, sums: S::Vector, steps: *const i8, bytes: S::Vector) -> S::Vector {
        // SAFETY: the caller gives four steps.
        let steps = unsafe { steps.cast::<[i8; WORD_BYTES]>().read() };
        let mut lanes = s.lanes(sums);
        for (lane, word) in lanes[..S::LANES].iter_mut().zip(s.lanes(bytes)) {
            let products =
                word.to_le_bytes().into_iter().zip(steps).map(|(code, step)| i32::from(code) * i32::from(step));
            *lane = f32::from_bits(lane.to_bits().wrapping_add_signed(products.sum()));
        }
        // SAFETY: no vector is longer than the array.
        unsafe { s.load(lanes.as_ptr()) }
    }
}

/// Fills the stage with the totals of all rows.
///
/// # Safety
/// The processor must have `D`. The codes must be nibbles or bytes as `IS_NIBBLES` says, in panels of `VECTORS` vectors. The rows
/// must be readable, be as deep as the codes, and be no more than the stage has.
#[inline(always)]
pub unsafe fn sum_strip<S: Simd, D: Dot<S>, const IS_NIBBLES: bool, const VECTORS: usize>(
    s: S,
    work: &Work,
    stage: &mut Stage,
) {
    let totals = stage.0.as_mut_ptr().cast::<[S::Vector; VECTORS]>();
    let mut row = 0;
    while row < work.rows {
        // SAFETY: each tile starts within the rows. The stage has whole tiles, so one may hang over them.
        unsafe {
            // A full tile that repeats the last row takes as long as about half as many single rows.
            if work.rows - row > TILE_ROWS / 2 {
                sum_tile::<S, D, IS_NIBBLES, TILE_ROWS, VECTORS>(s, work, row, totals.add(row).cast());
                row += TILE_ROWS;
            } else {
                sum_tile::<S, D, IS_NIBBLES, 1, VECTORS>(s, work, row, totals.add(row).cast());
                row += 1;
            }
        }
    }
}

/// # Safety
/// As [`sum_strip`] demands. The tile must start within the rows, and its totals be writable.
#[inline(always)]
unsafe fn sum_tile<S: Simd, D: Dot<S>, const IS_NIBBLES: bool, const ROWS: usize, const VECTORS: usize>(
    s: S,
    work: &Work,
    first_row: usize,
    target: *mut [[S::Vector; VECTORS]; ROWS],
) {
    let layout = &work.codes.layout;
    let length = group_length(layout.run);
    let unit_bytes = RUN_UNIT * VECTORS * S::LANES / if IS_NIBBLES { 2 } else { 1 };
    let word_bytes = layout.word_bytes();
    let parameter_bytes = layout.record_bytes() - word_bytes;
    let mut rows = [work.left; ROWS];
    for (index, row) in rows.iter_mut().enumerate() {
        *row = row.wrapping_add((first_row + index).min(work.rows - 1) * work.groups);
    }

    // SAFETY: the caller lets us write the totals, and they are read only after that.
    let totals = unsafe {
        target.write([[s.splat(0.0); VECTORS]; ROWS]);
        &mut *target
    };
    let mut words = work.codes.panel(work.panel);
    let mut words_end = words.wrapping_add(word_bytes);
    for group in 0..work.groups {
        let mut sums = [[s.splat(0.0); VECTORS]; ROWS];
        for unit in 0..MOST_GROUP / RUN_UNIT {
            if unit * RUN_UNIT < length {
                // SAFETY: the record has words for each unit of its groups, and each row has this group.
                unsafe {
                    let steps = rows.map(|row| (&raw const (*row.add(group)).steps).cast::<i8>().add(unit * RUN_UNIT));
                    add_unit::<S, D, IS_NIBBLES, ROWS, VECTORS>(s, &mut sums, steps, words);
                }
                words = words.wrapping_add(unit_bytes);
            }
        }
        prefetch_near(words.wrapping_add(AHEAD_BYTES));

        let mut scales = [s.splat(0.0); VECTORS];
        let mut zeros = scales;
        for vector in 0..VECTORS {
            // SAFETY: this is where the words of the group's own record end.
            let Parameters { scale, zero } = unsafe { work.codes.parameters(s, words_end, vector) };
            scales[vector] = scale;
            zeros[vector] = if IS_NIBBLES { zero } else { s.sub(zero, s.splat(D::BYTE_SHIFT)) };
        }
        for ((totals, sums), row) in totals.iter_mut().zip(sums).zip(rows) {
            // SAFETY: each row has this group.
            let Group { step_size, negated_sum, .. } = unsafe { &*row.add(group) };
            for (vector, (total, sum)) in totals.iter_mut().zip(sums).enumerate() {
                // SAFETY: the caller vouches for the processor.
                let whole = if IS_NIBBLES { unsafe { D::complete(sum) } } else { sum };
                let offset = s.mul(zeros[vector], s.splat(*negated_sum));
                let centered = s.mul_add(s.convert_integers(whole), s.splat(*step_size), offset);
                *total = s.mul_add(centered, scales[vector], *total);
            }
        }
        if words == words_end {
            words = words.wrapping_add(parameter_bytes);
            words_end = words.wrapping_add(word_bytes);
        }
    }
}

/// Adds the products of [`RUN_UNIT`] steps of depth.
///
/// # Safety
/// The processor must have `D`. So many steps of each row must be readable, and their words.
#[inline(always)]
unsafe fn add_unit<S: Simd, D: Dot<S>, const IS_NIBBLES: bool, const ROWS: usize, const VECTORS: usize>(
    s: S,
    sums: &mut [[S::Vector; VECTORS]; ROWS],
    steps: [*const i8; ROWS],
    words: *const u8,
) {
    let row_bytes = VECTORS * S::LANES * WORD_BYTES;
    for four in 0..RUN_UNIT / WORD_BYTES {
        let is_high = IS_NIBBLES && four % 2 == 1;
        let from = words.wrapping_add(row_bytes * if IS_NIBBLES { four / 2 } else { four });
        if !is_high {
            for line in (0..row_bytes).step_by(LINE_BYTES) {
                prefetch_near(from.wrapping_add(line + AHEAD_BYTES));
            }
        }
        let mut codes = [s.splat(0.0); VECTORS];
        for (vector, codes) in codes.iter_mut().enumerate() {
            // SAFETY: this is one vector of a row of the unit's words, and the caller vouches for the processor.
            unsafe {
                let words = s.load(from.cast::<f32>().add(vector * S::LANES));
                *codes = if IS_NIBBLES { D::nibbles(s, words, is_high) } else { words };
            }
        }
        for (sums, steps) in sums.iter_mut().zip(steps) {
            let steps = steps.wrapping_add(four * WORD_BYTES);
            for (sum, &codes) in sums.iter_mut().zip(&codes) {
                // SAFETY: these are four of the unit's steps, and the caller vouches for the processor.
                *sum = unsafe {
                    if IS_NIBBLES { D::add_nibbles(s, *sum, steps, codes) } else { D::add_bytes(s, *sum, steps, codes) }
                };
            }
        }
    }
}
