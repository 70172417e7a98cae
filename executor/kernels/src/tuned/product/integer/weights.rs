//! How the right-hand sides of 8-bit products are stored: signed, in panels that each hold all that a strip needs.
//!
//! | Part of a panel | What it holds |
//! |---|---|
//! | Sums | The `i32` sum of each column. The columns are padded with zeros to whole vectors |
//! | Weights | For each group of depths, each column's weights side by side. The depth is padded with zeros to whole steps |
//! | Order | Only where instructions may be sorted, as `u32`: how many steps are safe in fours, how many in pairs, and all steps by their [`Safety`] |

use std::ops::Range;

use oarlock_ir::{Constant, DType};

use super::instructions::{Instructions, STEP};
use super::stage::BAND;
use crate::tuned::levels::{SIGN_FLIP, unsigned_flip};
use crate::tuned::packing::{Reader, pieces};
use crate::tuned::simd::LINE_BYTES;
use crate::tuned::walk::share;
use crate::{Call, Machine};

/// The entries of an order before its steps.
const COUNTS: usize = 2;
/// While an order is being made, each step has its safety in the bits from this one up.
const SAFETY_SHIFT: u32 = 30;
/// A deeper product is left to the reference kernel. This keeps the size of a panel within 32 bits.
const MOST_DEPTH: usize = 1 << 24;

/// One step of a band's weights, as `[depth][column]`.
type Square = [[i8; BAND]; STEP];

/// How many products of a step may be summed in 16 bits, whatever the row.
///
/// An element of a row is at most 255. So a sum is safe if its positive weights add up to at most 128, and its negative
/// ones to at least -128. Most weights are far smaller than the largest, so most steps of a panel are safe, even where no
/// bound holds for all. Sums of integers are the same in any order, so a tile takes the steps of each kind in a loop of their own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Safety {
    /// Two neighbours of one group, with the same two of the next.
    InFours,
    InPairs,
    Singly,
}

impl Safety {
    /// The safety of each column.
    fn of(square: &Square) -> [Self; BAND] {
        const MOST: i16 = 128;
        let mut fours = [0; BAND];
        let mut pairs = [0; BAND];
        for first in [0, 2] {
            for column in 0..BAND {
                let pair = |first: usize, part: fn(i16) -> i16| {
                    part(square[first][column].into()) + part(square[first + 1][column].into())
                };
                let [up, later_up] = [first, first + 4].map(|first| pair(first, |weight| weight.max(0)));
                let [down, later_down] = [first, first + 4].map(|first| pair(first, |weight| -weight.min(0)));
                fours[column] = (up + later_up).max(down + later_down).max(fours[column]);
                pairs[column] = up.max(later_up).max(down).max(later_down).max(pairs[column]);
            }
        }
        std::array::from_fn(|column| match (fours[column], pairs[column]) {
            (..=MOST, _) => Self::InFours,
            (_, ..=MOST) => Self::InPairs,
            _ => Self::Singly,
        })
    }

    /// The safety of a panel whose columns have these.
    fn of_all(columns: &[Self]) -> Self {
        columns.iter().copied().max().unwrap_or(Self::InFours)
    }

    /// The multiplying instructions of a step, for each vector of sums.
    fn instructions(self) -> usize {
        match self {
            Self::InFours => 3,
            Self::InPairs => 4,
            Self::Singly => 8,
        }
    }
}

/// A panel's steps, by their safety.
pub struct Order<'a> {
    pub in_fours: &'a [u32],
    pub in_pairs: &'a [u32],
    pub singly: &'a [u32],
}

/// Where a packed panel lies.
#[derive(Clone, Copy)]
pub struct Panel {
    /// The start of the panel.
    pub column_sums: *const i32,
    pub weights: *const u8,
    /// With its padding.
    pub columns: usize,
    pub steps: usize,
    /// The distance to the next panel.
    pub bytes: usize,
}

impl Panel {
    /// # Safety
    /// The panel must have been packed for sorted instructions, and stay during `'a`.
    #[inline(always)]
    pub unsafe fn order<'a>(&self) -> Order<'a> {
        // SAFETY: the order follows the weights, whose size is a multiple of four.
        unsafe {
            let counts = self.weights.add(self.steps * STEP * self.columns).cast::<u32>();
            let steps = std::slice::from_raw_parts(counts.add(COUNTS), self.steps);
            let (in_fours, rest) = steps.split_at_unchecked(*counts as usize);
            let (in_pairs, singly) = rest.split_at_unchecked(*counts.add(1) as usize);
            Order { in_fours, in_pairs, singly }
        }
    }
}

/// The order of the elements of a matrix that is not packed yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    /// `[depth, columns]`.
    Rows,
    /// `[columns, inputs, taps]`, where the depth is `[taps, inputs]`.
    Filters { taps: usize },
}

/// The layout of some matrices of one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Weights {
    pub(super) instructions: Instructions,
    source: Source,
    matrices: usize,
    pub(super) depth: usize,
    pub(super) columns: usize,
    /// XORed into the given weights and zero points, this makes them signed.
    pub(super) flip: u8,
}

impl Weights {
    /// The layout for `[matrices, depth, columns]`, none of which is 0.
    pub(super) fn new(machine: &Machine, dtype: DType, source: Source, sizes: [usize; 3]) -> Option<Self> {
        let [matrices, depth, columns] = sizes;
        let flip = unsigned_flip(dtype) ^ SIGN_FLIP;
        let weights = Self { instructions: Instructions::best(machine), source, matrices, depth, columns, flip };
        (depth <= MOST_DEPTH).then_some(weights)
    }

    /// This layout for sorted instructions, if those are faster on weights like these. Either way is exact.
    pub(super) fn suited_to(self, sample: &[u8]) -> Self {
        /// A widened step has four multiplying instructions, and additions that compete with them. On Zen 3 it takes as long as five.
        const WIDENED_INSTRUCTIONS: usize = 5;
        let Some(sorted) = self.instructions.sorted() else { return self };
        let mut instructions = 0;
        let mut steps = 0;
        for weights in sample.chunks(size_of::<Square>()) {
            let mut square = [[0; BAND]; STEP];
            for (slot, &weight) in square.as_flattened_mut().iter_mut().zip(weights) {
                *slot = (weight ^ self.flip).cast_signed();
            }
            for panel in Safety::of(&square).chunks(sorted.geometry().width()) {
                instructions += Safety::of_all(panel).instructions();
                steps += 1;
            }
        }
        if instructions <= WIDENED_INSTRUCTIONS * steps { Self { instructions: sorted, ..self } } else { self }
    }

    pub(super) fn steps(&self) -> usize {
        self.depth.div_ceil(STEP)
    }

    /// The bands of one matrix.
    pub(super) fn bands(&self) -> usize {
        self.columns.div_ceil(BAND)
    }

    pub(super) fn all_bands(&self) -> usize {
        self.matrices * self.bands()
    }

    pub(super) fn band_columns(&self, band: usize) -> Range<usize> {
        band * BAND..self.columns.min((band + 1) * BAND)
    }

    /// The size of a panel of so many columns.
    fn panel_bytes(&self, columns: usize) -> usize {
        let padded = columns.next_multiple_of(self.instructions.geometry().lanes);
        let order = if self.instructions.sorted().is_some() && columns > 0 { COUNTS + self.steps() } else { 0 };
        (padded * (size_of::<i32>() + self.steps() * STEP) + order * size_of::<u32>()).next_multiple_of(LINE_BYTES)
    }

    /// The size of the panels of a matrix's first columns.
    fn bytes_of(&self, columns: usize) -> usize {
        let width = self.instructions.geometry().width();
        self.panel_bytes(width).saturating_mul(columns / width).saturating_add(self.panel_bytes(columns % width))
    }

    pub fn bytes(&self) -> usize {
        self.bytes_of(self.columns).saturating_mul(self.matrices)
    }

    /// Where a band lies.
    fn band_bytes(&self, matrix: usize, band: usize) -> Range<usize> {
        let columns = self.band_columns(band);
        let start = matrix * self.bytes_of(self.columns);
        start + self.bytes_of(columns.start)..start + self.bytes_of(columns.end)
    }

    /// The panels of a band of the weights that start at `packed`.
    #[inline]
    pub(super) fn panels(&self, packed: *const u8, matrix: usize, band: usize) -> impl Iterator<Item = Panel> {
        let geometry = self.instructions.geometry();
        let bytes = self.panel_bytes(geometry.width());
        let mut start = packed.wrapping_add(self.band_bytes(matrix, band).start);
        let padded = self.band_columns(band).len().next_multiple_of(geometry.lanes);
        (0..padded).step_by(geometry.width()).map(move |column| {
            let columns = geometry.width().min(padded - column);
            let weights = start.wrapping_add(columns * size_of::<i32>());
            let panel = Panel { column_sums: start.cast(), weights, columns, steps: self.steps(), bytes };
            start = start.wrapping_add(bytes);
            panel
        })
    }

    /// Packs the call's operand into its result.
    pub(super) fn pack_operand(&self, call: &Call<'_>, chunks: usize) {
        let elements = call.input::<u8>(0);
        let target = call.outputs[0];
        call.crew.parallel_for(chunks, |chunk, _| {
            for part in share(self.all_bands(), chunk, chunks) {
                let matrix = part / self.bands();
                let band = part % self.bands();
                let column_stride = if self.source == Source::Rows { 1 } else { self.depth };
                let source = &elements[matrix * self.depth * self.columns + band * BAND * column_stride..];
                // SAFETY: each band is in one chunk, and has its own bytes.
                let target = unsafe { target.elements_mut(self.band_bytes(matrix, band)) };
                self.pack_steps(band, 0..self.steps(), source, target);
            }
        });
    }

    /// Packs a constant, reading a piece at a time.
    pub(super) fn pack_constant(&self, constant: &Constant, target: &mut [u8]) -> Result<(), oarlock_ir::Error> {
        if let (Source::Rows, Some((stored, [1, 0]))) = (self.source, constant.as_transposed()) {
            return Self { source: Source::Filters { taps: 1 }, ..*self }.pack_constant(stored, target);
        }
        let mut reader = Reader::new(constant)?;
        for matrix in 0..self.matrices {
            let start = matrix * self.depth * self.columns;
            if self.source == Source::Rows {
                for steps in pieces(self.steps(), STEP * self.columns, 1) {
                    let rows = steps.start * STEP..self.depth.min(steps.end * STEP);
                    let read = reader.read(start + rows.start * self.columns..start + rows.end * self.columns)?;
                    for band in 0..self.bands() {
                        let target = &mut target[self.band_bytes(matrix, band)];
                        self.pack_steps(band, steps.clone(), &read[band * BAND..], target);
                    }
                }
            } else {
                for band in 0..self.bands() {
                    let columns = self.band_columns(band);
                    let read = reader.read(start + columns.start * self.depth..start + columns.end * self.depth)?;
                    self.pack_steps(band, 0..self.steps(), read, &mut target[self.band_bytes(matrix, band)]);
                }
            }
        }
        Ok(())
    }

    /// One step of some columns, with zeros as padding. `source` starts at their first, and in [rows](Source::Rows), at
    /// the depth `first`.
    #[inline]
    fn read_square(&self, source: &[u8], first: usize, step: usize, columns: usize) -> Square {
        let mut square = [[self.flip; BAND]; STEP];
        for (depth, line) in (step * STEP..self.depth).zip(&mut square) {
            match self.source {
                Source::Rows => line[..columns].copy_from_slice(&source[(depth - first) * self.columns..][..columns]),
                Source::Filters { taps } => {
                    let inputs = self.depth / taps;
                    let filters = source[depth % inputs * taps + depth / inputs..].iter().step_by(self.depth);
                    line[..columns].iter_mut().zip(filters).for_each(|(slot, &weight)| *slot = weight);
                }
            }
        }
        square.as_flattened_mut().iter_mut().for_each(|weight| *weight ^= self.flip);
        bytemuck::cast(square)
    }

    /// Packs some steps of a band into its bytes. The steps of one band must come in order.
    fn pack_steps(&self, band: usize, steps: Range<usize>, source: &[u8], target: &mut [u8]) {
        let geometry = self.instructions.geometry();
        let is_sorted = self.instructions.sorted() == Some(self.instructions);
        let columns = self.band_columns(band).len();
        let padded = columns.next_multiple_of(geometry.lanes);
        let panel_bytes = self.panel_bytes(geometry.width());
        if steps.start == 0 {
            target.fill(0);
        }
        for step in steps.clone() {
            let square = self.read_square(source, steps.start * STEP, step, columns);
            let grouped = if geometry.group == 2 { grouped::<2>(&square) } else { grouped::<4>(&square) };
            let safety = is_sorted.then(|| Safety::of(&square));
            let mut step_sums = [0; BAND];
            for line in &square {
                step_sums.iter_mut().zip(line).for_each(|(sum, &weight)| *sum += i16::from(weight));
            }

            for (first, panel) in (0..padded).step_by(geometry.width()).zip(target.chunks_mut(panel_bytes)) {
                let own = first..padded.min(first + geometry.width());
                let (sums, rest) = panel.split_at_mut(own.len() * size_of::<i32>());
                let (weights, order) = rest.split_at_mut(self.steps() * STEP * own.len());
                for (sum, &more) in bytemuck::cast_slice_mut::<u8, i32>(sums).iter_mut().zip(&step_sums[first..]) {
                    *sum = sum.wrapping_add(more.into());
                }
                let slots = weights[step * STEP * own.len()..].chunks_exact_mut(geometry.group * own.len());
                for (slot, group) in slots.zip(grouped.chunks_exact(geometry.group * BAND)) {
                    slot.copy_from_slice(&group[own.start * geometry.group..own.end * geometry.group]);
                }
                if let Some(safety) = &safety {
                    let order = &mut bytemuck::cast_slice_mut(order)[..COUNTS + self.steps()];
                    add_to_order(order, step, Safety::of_all(&safety[own]));
                }
            }
        }
    }
}

/// A step's weights as `[group][column][depth in the group]`.
fn grouped<const GROUP: usize>(square: &Square) -> [u8; STEP * BAND] {
    let mut grouped = [0; STEP * BAND];
    for (lines, slots) in square.as_chunks::<GROUP>().0.iter().zip(grouped.chunks_exact_mut(GROUP * BAND)) {
        for (column, slot) in slots.as_chunks_mut::<GROUP>().0.iter_mut().enumerate() {
            // Shifts become vector code, which single bytes do not.
            let word = (0..GROUP).fold(0, |word, depth| word | u32::from(lines[depth][column] as u8) << (8 * depth));
            slot.copy_from_slice(&word.to_le_bytes()[..GROUP]);
        }
    }
    grouped
}

/// Notes a step in an order that started as zeros. The last step completes it.
fn add_to_order(order: &mut [u32], step: usize, safety: Safety) {
    let (counts, steps) = order.split_at_mut(COUNTS);
    if let Some(count) = counts.get_mut(safety as usize) {
        *count += 1;
    }
    steps[step] = (safety as u32) << SAFETY_SHIFT | step as u32;
    if step + 1 == steps.len() {
        steps.sort_unstable();
        steps.iter_mut().for_each(|entry| *entry &= (1 << SAFETY_SHIFT) - 1);
    }
}
