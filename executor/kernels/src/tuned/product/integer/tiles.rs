//! Tiles of 8-bit products, written once over an instruction that adds a group of products into each 32-bit lane.

use std::marker::PhantomData;

use super::instructions::{GROUP_BYTES, STEP};
use super::stage::{BAND, SPARE_ROWS};
use super::weights::{Order, Panel};
use crate::tuned::simd::{LINE_BYTES, prefetch_far};

/// Every tile's height divides this, so blocks are cut at multiples of it.
pub const ROW_UNIT: usize = 12;

/// Some rows by one panel.
pub struct Strip {
    /// The rows, with whole steps of depth, as [`Dot::add`] reads them.
    pub left: *const u8,
    pub row_bytes: usize,
    pub rows: usize,
    pub panel: Panel,
    /// Each sum starts as its column's sum of weights times this.
    pub column_factor: i32,
    /// The first row of a stage, at the panel's first column.
    pub sums: *mut i32,
}

/// An instruction that multiplies groups of bytes. Every method needs the processor to have it, and each group of a row
/// to be readable.
pub trait Dot {
    /// A vector of `i32`.
    type Sums: Copy;
    /// One group of weights for each lane.
    type Weights: Copy;
    /// The products in a group.
    const GROUP: usize;
    /// What the instruction takes from each element of a row before it multiplies.
    const LEFT_SHIFT: i32 = 0;
    /// Whether the panel's steps are taken in the order of their [`Safety`](super::weights::Safety).
    const IS_SORTED: bool = false;

    /// A group must be readable for each lane.
    unsafe fn load(weights: *const u8) -> Self::Weights;

    /// Adds the products of one group of a row with each lane's group of weights.
    unsafe fn add(sums: Self::Sums, left: *const u8, weights: Self::Weights) -> Self::Sums;

    /// Does an [`add`](Self::add) whose products fit 16 bits in pairs.
    #[inline(always)]
    unsafe fn add_pairs(sums: Self::Sums, left: *const u8, weights: Self::Weights) -> Self::Sums {
        // SAFETY: both demand the same.
        unsafe { Self::add(sums, left, weights) }
    }

    /// Adds two groups, whose products fit 16 bits in fours.
    #[inline(always)]
    unsafe fn add_fours(sums: Self::Sums, left: *const u8, weights: [Self::Weights; 2]) -> Self::Sums {
        // SAFETY: the caller vouches for both groups.
        unsafe { Self::add(Self::add(sums, left, weights[0]), left.add(GROUP_BYTES), weights[1]) }
    }
}

/// Plain loops, for the compiler to vectorise.
pub struct Plain<const LANES: usize, const GROUP: usize>;

impl<const LANES: usize, const GROUP: usize> Dot for Plain<LANES, GROUP> {
    type Sums = [i32; LANES];
    type Weights = [[i8; GROUP]; LANES];
    const GROUP: usize = GROUP;

    #[inline(always)]
    unsafe fn load(weights: *const u8) -> Self::Weights {
        // SAFETY: the caller gives a group for each lane, and bytes need no alignment.
        unsafe { weights.cast::<Self::Weights>().read() }
    }

    // The emulated tier only has to be right, and compiles much sooner this way.
    #[cfg_attr(not(feature = "emulated"), inline(always))]
    #[cfg_attr(feature = "emulated", inline(never))]
    unsafe fn add(sums: Self::Sums, left: *const u8, weights: Self::Weights) -> Self::Sums {
        // SAFETY: the index stays below `GROUP`, and a group is four bytes or two aligned 16-bit numbers.
        let value = |index| unsafe {
            if GROUP == GROUP_BYTES { i32::from(*left.add(index)) } else { i32::from(*left.cast::<i16>().add(index)) }
        };
        std::array::from_fn(|lane| {
            (0..GROUP).fold(sums[lane], |sum, index| sum.wrapping_add(value(index) * i32::from(weights[lane][index])))
        })
    }
}

/// Computes all rows of a strip, in tiles of `ROWS` rows. A full panel has `VECTORS` vectors.
///
/// # Safety
/// The processor must have `D`, for which the rows and the panel must have been packed. The stage must be this thread's,
/// and have the strip's rows and the panel's columns.
#[inline(always)]
pub unsafe fn multiply_strip<D: Dot, const ROWS: usize, const VECTORS: usize>(strip: &Strip) {
    const { assert!(ROW_UNIT.is_multiple_of(ROWS) && ROWS <= SPARE_ROWS) };
    // SAFETY: each arm has the panel's own number of vectors.
    unsafe {
        match strip.panel.columns / lanes::<D>() {
            1 => cover_rows::<D, ROWS, 1>(strip),
            2 if const { VECTORS > 2 } => cover_rows::<D, ROWS, 2>(strip),
            3 if const { VECTORS > 3 } => cover_rows::<D, ROWS, 3>(strip),
            _ => cover_rows::<D, ROWS, VECTORS>(strip),
        }
    }
}

const fn lanes<D: Dot>() -> usize {
    size_of::<D::Sums>() / size_of::<i32>()
}

/// # Safety
/// As [`multiply_strip`] demands, and the panel must have `VECTORS` vectors.
#[inline(always)]
unsafe fn cover_rows<D: Dot, const ROWS: usize, const VECTORS: usize>(strip: &Strip) {
    let Strip { rows, panel, .. } = *strip;
    let factor = strip.column_factor.wrapping_add(D::LEFT_SHIFT);
    // SAFETY: the panel has a sum for each lane of its vectors.
    let mut initial = unsafe { panel.column_sums.cast::<[D::Sums; VECTORS]>().read_unaligned() };
    // SAFETY: a vector of sums is that many `i32`.
    for sum in unsafe { std::slice::from_raw_parts_mut(initial.as_mut_ptr().cast::<i32>(), VECTORS * lanes::<D>()) } {
        *sum = sum.wrapping_mul(factor);
    }

    // Each tile fetches its share of the next panel. Dividing is quicker in 32 bits.
    let share = (panel.bytes as u32 / rows.div_ceil(ROWS) as u32) as usize;
    let mut ahead = Prefetch {
        next: panel.column_sums.cast::<u8>().wrapping_add(panel.bytes),
        step: (share as u32).div_ceil(panel.steps as u32).min(LINE_BYTES as u32) as usize,
    };
    let mut row = 0;
    while row < rows {
        // A full tile that repeats the last row takes as long as about half as many single rows.
        if rows - row > ROWS / 2 {
            // SAFETY: the tile starts within the strip.
            unsafe { Tile::<D, ROWS, VECTORS>::new(strip, row, initial).compute(strip, row, ahead) };
            row += ROWS;
        } else {
            // SAFETY: the tile starts within the strip.
            unsafe { Tile::<D, 1, VECTORS>::new(strip, row, initial).compute(strip, row, ahead) };
            row += 1;
        }
        ahead.next = ahead.next.wrapping_add(share);
    }
}

/// Asks for a few more bytes with each step.
#[derive(Clone, Copy)]
struct Prefetch {
    next: *const u8,
    step: usize,
}

impl Prefetch {
    #[inline(always)]
    fn advance(&mut self) {
        prefetch_far(self.next);
        self.next = self.next.wrapping_add(self.step);
    }
}

struct Tile<D: Dot, const ROWS: usize, const VECTORS: usize> {
    sums: [[D::Sums; VECTORS]; ROWS],
    starts: [*const u8; ROWS],
    weights: *const u8,
    instruction: PhantomData<D>,
}

/// The methods that take a step demand what [`multiply_strip`] does, and that the panel has that step.
impl<D: Dot, const ROWS: usize, const VECTORS: usize> Tile<D, ROWS, VECTORS> {
    const GROUPS: usize = STEP / D::GROUP;

    #[inline(always)]
    fn new(strip: &Strip, row: usize, initial: [D::Sums; VECTORS]) -> Self {
        let mut starts = [strip.left; ROWS];
        for (index, start) in starts.iter_mut().enumerate() {
            // Opaque, or the compiler works each row's address out again on every step.
            *start = std::hint::black_box(start.wrapping_add((row + index).min(strip.rows - 1) * strip.row_bytes));
        }
        Self { sums: [initial; ROWS], starts, weights: strip.panel.weights, instruction: PhantomData }
    }

    #[inline(always)]
    unsafe fn load(&self, group: usize, vector: usize) -> D::Weights {
        // SAFETY: the panel holds `VECTORS` vectors of weights for each group.
        unsafe { D::load(self.weights.add((group * VECTORS + vector) * lanes::<D>() * D::GROUP)) }
    }

    #[inline(always)]
    unsafe fn add_group<const FITS_IN_PAIRS: bool>(&mut self, group: usize) {
        // SAFETY: the panel and each row have this group.
        unsafe {
            let mut weights = [self.load(group, 0); VECTORS];
            for (vector, weight) in weights.iter_mut().enumerate() {
                *weight = self.load(group, vector);
            }
            for (vectors, start) in self.sums.iter_mut().zip(self.starts) {
                let left = start.add(GROUP_BYTES * group);
                for (sum, &weight) in vectors.iter_mut().zip(&weights) {
                    *sum = if FITS_IN_PAIRS { D::add_pairs(*sum, left, weight) } else { D::add(*sum, left, weight) };
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn add_step_in_fours(&mut self, step: usize) {
        let group = step * Self::GROUPS;
        // SAFETY: the panel and each row have both groups of this step.
        unsafe {
            let mut weights = [[self.load(group, 0); 2]; VECTORS];
            for (vector, weight) in weights.iter_mut().enumerate() {
                *weight = [self.load(group, vector), self.load(group + 1, vector)];
            }
            for (vectors, start) in self.sums.iter_mut().zip(self.starts) {
                for (sum, &weight) in vectors.iter_mut().zip(&weights) {
                    *sum = D::add_fours(*sum, start.add(GROUP_BYTES * group), weight);
                }
            }
        }
    }

    /// Adds every step, and stores the tile from this row of the stage on.
    #[inline(always)]
    unsafe fn compute(mut self, strip: &Strip, row: usize, mut ahead: Prefetch) {
        if D::IS_SORTED {
            // SAFETY: the panel was packed for sorted instructions.
            let Order { in_fours, in_pairs, singly } = unsafe { strip.panel.order() };
            for &step in in_fours {
                ahead.advance();
                // SAFETY: the order lists only the panel's steps.
                unsafe { self.add_step_in_fours(step as usize) };
            }
            for &step in in_pairs {
                for group in 0..Self::GROUPS {
                    // SAFETY: the order lists only the panel's steps.
                    unsafe { self.add_group::<true>(step as usize * Self::GROUPS + group) };
                }
                ahead.advance();
            }
            for &step in singly {
                for group in 0..Self::GROUPS {
                    // SAFETY: the order lists only the panel's steps.
                    unsafe { self.add_group::<false>(step as usize * Self::GROUPS + group) };
                }
            }
        } else {
            ahead.step = ahead.step.div_ceil(Self::GROUPS);
            for group in 0..strip.panel.steps * Self::GROUPS {
                ahead.advance();
                // SAFETY: this is a group of one of the panel's steps.
                unsafe { self.add_group::<false>(group) };
            }
        }
        for (index, line) in self.sums.into_iter().enumerate() {
            // SAFETY: the stage has the panel's columns, and spare rows for what hangs over the strip.
            unsafe { strip.sums.add((row + index) * BAND).cast::<[D::Sums; VECTORS]>().write_unaligned(line) };
        }
    }
}
