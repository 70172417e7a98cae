//! Runs a batch of 8-bit products, block by block: makes the rows ready, stages each band's sums, and hands those to the epilogue.

use std::ops::Range;

use oarlock_ir::DType;

use super::epilogue::IntegerEpilogue;
use super::rows::{Left, RowAreas, RowSource, Rows};
use super::stage::{BAND, STAGE_FLOATS, STAGED_ROWS, Stage, stage_in};
use super::tiles::{ROW_UNIT, Strip};
use super::weights::Weights;
use crate::tuned::levels::unsigned_flip;
use crate::tuned::product::driver::Blocking;
use crate::tuned::product::{Grid, Panels};
use crate::tuned::quantize::Quantizer;
use crate::tuned::rooms::Rooms;
use crate::tuned::simd::tiered;
use crate::tuned::walk::{Axes, Rectangle, share};
use crate::{Bytes, Call, Error, Kernel, Machine, Request, Tier};

/// Where one product of a batch starts in each tensor or, as strides, how far it is from its neighbour.
#[derive(Clone, Copy, Default)]
pub struct Offsets {
    /// In bytes.
    pub left: usize,
    /// In matrices.
    pub right: usize,
    pub left_zero: usize,
    pub right_zero: usize,
    pub result_row: usize,
    pub result_column: usize,
}

impl Offsets {
    pub const COUNT: usize = 6;

    /// The fields as the tensors of a walk.
    pub fn to_array(self) -> [isize; Self::COUNT] {
        [self.left, self.right, self.left_zero, self.right_zero, self.result_row, self.result_column]
            .map(usize::cast_signed)
    }

    pub fn from_array(offsets: [isize; Self::COUNT]) -> Self {
        let [left, right, left_zero, right_zero, result_row, result_column] = offsets.map(isize::cast_unsigned);
        Self { left, right, left_zero, right_zero, result_row, result_column }
    }
}

/// Some products of one size. Operands 2 and 3 are their zero points, and operand 4 is the scale of rows that are floats.
pub struct Batch {
    pub products: Axes<{ Offsets::COUNT }>,
    pub source: RowSource,
    /// The rows of each product.
    pub rows: usize,
    /// The distance from one row's zero point to the next.
    pub left_zero_stride: usize,
    /// The distance from one column's zero point to the next.
    pub right_zero_stride: usize,
}

struct Products {
    tier: Tier,
    batch: Batch,
    left: Rows,
    /// The type of the rows' levels.
    left_type: DType,
    weights: Weights,
    epilogue: IntegerEpilogue,
    /// Its panels are bands.
    blocking: Blocking,
    /// The [`RowAreas`] and the stage.
    rooms: Rooms<3>,
}

/// What a row multiplies each column's sum and zero point by, to take the zero points out of its raw products.
#[derive(Clone, Copy, Default)]
struct RowFactors {
    of_column_sum: i32,
    of_column_zero: i32,
}

/// The sums of a band's weights, and their zero points.
struct ColumnTerms {
    sums: [i32; BAND],
    zeros: [i32; BAND],
}

/// What one run reads and writes.
struct Tensors<'a> {
    inputs: &'a [Bytes],
    left: &'a [u8],
    left_zeros: &'a [u8],
    quantizer: Option<Quantizer>,
    right_zeros: &'a [u8],
    result: Bytes,
    /// Whether the zero points differ by row or, for the weights, are not 0.
    needs_row_factors: bool,
}

/// Panels of `f32` that would take as long as these weights. Each is a band.
fn as_floats(weights: &Weights) -> Panels {
    /// About how many times as fast integers are multiplied as floats.
    const SPEED_OVER_FLOATS: usize = 3;
    /// The epilogue takes about as long for a sum as this many multiply-adds of floats.
    const EPILOGUE_DEPTH: usize = 8;
    Panels {
        depth: weights.depth / SPEED_OVER_FLOATS + EPILOGUE_DEPTH,
        columns: weights.columns,
        width: BAND,
        lanes: weights.instructions.geometry().lanes,
    }
}

impl Batch {
    /// How each product is split among threads.
    pub fn grid(&self, machine: &Machine, weights: &Weights) -> Grid {
        Grid::new(machine, self.products.count(), self.rows, &as_floats(weights))
    }
}

/// The kernel of a batch whose right-hand sides come packed.
pub fn prepare(
    machine: &Machine,
    request: &Request<'_>,
    batch: Batch,
    weights: Weights,
    epilogue: IntegerEpilogue,
) -> Box<dyn Kernel> {
    let left_type = request.operands[2].layout.dtype;
    let left = Rows::new(machine.tier, batch.source, &weights, unsigned_flip(left_type));
    let products = batch.products.count();
    let grid = batch.grid(machine, &weights);
    // The rows are read again for every panel, so they get half of the second-level cache.
    let row_units = (machine.caches.second / 2 / left.row_bytes()).min(STAGED_ROWS) / ROW_UNIT;
    let blocking = Blocking {
        products,
        rows: batch.rows,
        grid,
        panel_unit: 1,
        chunks: machine.chunks(products * grid.count(), Grid::nanoseconds(products, batch.rows, &as_floats(&weights))),
        block_rows: row_units.max(1) * ROW_UNIT,
        group_panels: None,
    };
    let areas = left.area_bytes(blocking.block_rows.min(batch.rows));
    let [gathered, converted] = areas.map(|bytes| bytes.div_ceil(size_of::<f32>()));
    let rooms = Rooms::new(machine, blocking.chunks, [gathered, converted, STAGE_FLOATS]);
    Box::new(Products { tier: machine.tier, batch, left, left_type, weights, epilogue, blocking, rooms })
}

tiered!(
    /// Takes the zero points out of staged sums.
    unsafe fn correct(_s: S, stage: &mut Stage, rows: &[RowFactors], columns: &ColumnTerms) {
        for (line, factors) in stage.iter_mut().zip(rows) {
            if factors.of_column_sum != 0 {
                for (value, sum) in line.iter_mut().zip(&columns.sums) {
                    *value = value.wrapping_add(sum.wrapping_mul(factors.of_column_sum));
                }
            }
            for (value, zero) in line.iter_mut().zip(&columns.zeros) {
                *value = value.wrapping_add(zero.wrapping_mul(factors.of_column_zero));
            }
        }
    }
);

impl Products {
    /// Computes some rows of one product by some of its bands.
    ///
    /// # Safety
    /// The tensors must be of a call on the layouts that were prepared for. No other thread may have this block or this room.
    unsafe fn run_block(
        &self,
        tensors: &Tensors<'_>,
        at: Offsets,
        rows: Range<usize>,
        bands: Range<usize>,
        room: [Bytes; 3],
    ) {
        let [gathered, converted, stage] = room;
        // SAFETY: the room is this thread's.
        let areas = unsafe { RowAreas { gathered: gathered.as_slice_mut(), converted: converted.as_slice_mut() } };
        // SAFETY: the room is this thread's.
        let stage = unsafe { stage_in(stage) };
        let given_zero = |row: usize| tensors.left_zeros[at.left_zero + row * self.batch.left_zero_stride];
        let zero = |row: usize| i32::from(given_zero(row) ^ self.left.flip);
        // Windows that are all padding may have an empty input.
        let bytes = tensors.left.get(at.left..).unwrap_or_default();
        let left = Left { bytes, zero: given_zero(rows.start), quantizer: tensors.quantizer };
        let ready = self.left.prepare(left, rows.clone(), areas);

        // The tiles take out the first row's zero point, so the factors hold only how the others differ from that.
        let first_zero = zero(rows.start);
        let mut factors = [RowFactors::default(); STAGED_ROWS];
        if tensors.needs_row_factors {
            for (index, row) in rows.clone().enumerate() {
                factors[index] = RowFactors {
                    of_column_sum: first_zero - zero(row),
                    of_column_zero: zero(row)
                        .wrapping_mul(self.weights.depth as i32)
                        .wrapping_sub(self.left.sum(ready, index)),
                };
            }
        }

        let mut terms = ColumnTerms { sums: [0; BAND], zeros: [0; BAND] };
        for band in bands {
            let columns = self.weights.band_columns(band);
            let mut done = 0;
            for panel in self.weights.panels(tensors.inputs[1].start, at.right, band) {
                let strip = Strip {
                    left: ready.as_ptr(),
                    row_bytes: self.left.row_bytes(),
                    rows: rows.len(),
                    panel,
                    column_factor: -first_zero,
                    sums: stage.as_flattened_mut()[done..].as_mut_ptr(),
                };
                // SAFETY: the rows and the panel are packed for these instructions, and a band's panels fit the stage.
                unsafe { self.weights.instructions.multiply(&strip) };
                if tensors.needs_row_factors {
                    // SAFETY: a panel has a sum for each of its columns.
                    let sums = unsafe { std::slice::from_raw_parts(panel.column_sums, panel.columns) };
                    terms.sums[done..][..panel.columns].copy_from_slice(sums);
                }
                done += panel.columns;
            }
            if tensors.needs_row_factors {
                for (slot, column) in terms.zeros.iter_mut().zip(columns.clone()) {
                    let given = tensors.right_zeros[at.right_zero + column * self.batch.right_zero_stride];
                    *slot = (given ^ self.weights.flip).cast_signed().into();
                }
                // SAFETY: the tier is a machine's.
                unsafe { correct(self.tier, stage, &factors[..rows.len()], &terms) };
            }
            let part = Rectangle {
                rows: at.result_row + rows.start..at.result_row + rows.end,
                columns: at.result_column + columns.start..at.result_column + columns.end,
            };
            // SAFETY: the stage holds this part's sums, and the part belongs to the block.
            unsafe { self.epilogue.finish(tensors.inputs, stage, tensors.result, &part) };
        }
    }
}

impl Kernel for Products {
    fn scratch(&self) -> usize {
        self.rooms.bytes()
    }

    fn works_in_place(&self, input: usize) -> bool {
        self.epilogue.works_in_place(input)
    }

    fn chunks(&self) -> usize {
        self.blocking.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Call { inputs, outputs, scratch, halt, .. } = *call;
        let right_zeros = call.input::<u8>(3);
        let tensors = Tensors {
            inputs,
            left: call.input(0),
            left_zeros: call.input(2),
            quantizer: matches!(self.batch.source, RowSource::Floats)
                .then(|| Quantizer::new(call.input(4)[0], self.left_type, call.input(2)[0])),
            right_zeros,
            result: outputs[0],
            needs_row_factors: self.batch.left_zero_stride > 0
                || right_zeros.iter().fold(0, |bits, zero| bits | (zero ^ self.weights.flip)) != 0,
        };
        let Blocking { products, grid, chunks, .. } = self.blocking;
        call.crew.parallel_for(chunks, |chunk, member| {
            let room = self.rooms.areas(scratch, member);
            for number in share(products * grid.count(), chunk, chunks) {
                let task = self.blocking.task(number, ROW_UNIT, self.weights.bands());
                let at = Offsets::from_array(self.batch.products.offsets(task.product));
                for rows in halt.cut(task.blocks()) {
                    // SAFETY: these are the call's tensors. Each task is in one chunk, and each member has its own room.
                    unsafe { self.run_block(&tensors, at, rows, task.panels.clone(), room) };
                }
            }
        });
        Ok(())
    }
}
