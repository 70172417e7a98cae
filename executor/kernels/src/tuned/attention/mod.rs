//! Attention, a block of queries at a time: only that block's scores are ever stored.
//!
//! A head's keys and values are packed once. Each block of its queries is then multiplied by the keys, put through the
//! softmax in place, and multiplied by the values. One or two queries would not repay the packing, and read both in place.
//!
//! Attention within spans is in [`spanned`].

mod bands;
mod in_place;
mod segments;
pub mod spanned;

use std::ops::Range;

use oarlock_ir::Attention;
use smallvec::SmallVec;

use in_place::{NOTHING_NEXT, mix_values, score_keys};

use super::matrix::{Matrix, MatrixMut};
use super::product::floats::matmul::Matrices;
use super::product::floats::{FloatOperands, Floats, TILE_ROWS};
use super::product::{Block, MEMORY_BOUND_ROWS, MicroKernel, Panels, Strides, nanoseconds};
use super::rooms::Rooms;
use super::simd::LINE_FLOATS;
use super::softmax::{Softmax, softmax_rows};
use super::walk::{Axes, even_part, share, share_by};
use crate::halt::Halt;
use crate::{Bytes, Call, Error, Kernel, Machine, Request, Tier};

/// The most queries that read keys and values in place.
const MOST_UNPACKED_QUERIES: usize = 2;
/// Each part of a head packs all its keys and values, which fewer queries would not repay.
const LEAST_PART_QUERIES: usize = 4 * TILE_ROWS;
/// The softmax of one score takes about as long as this many multiply-adds.
const SOFTMAX_COST: usize = 16;

/// Something for each operand.
#[derive(Clone, Copy)]
struct Operands<T> {
    queries: T,
    /// The keys, as columns.
    keys: T,
    values: T,
    mask: T,
}

impl<T> Operands<T> {
    fn from_fn(of_operand: impl FnMut(usize) -> T) -> Self {
        let [queries, keys, values, mask] = std::array::from_fn(of_operand);
        Self { queries, keys, values, mask }
    }
}

struct Fused {
    tier: Tier,
    attention: Attention,
    /// The batch and the heads, with each operand's strides.
    heads: Axes<4>,
    /// The strides within one head. They are 0 along an axis that is broadcast.
    strides: Operands<Strides>,
    queries: usize,
    by_keys: Floats,
    by_values: Floats,
    is_packed: bool,
    block_rows: usize,
    /// The parts into which each head's queries are split.
    parts: usize,
    chunks: usize,
    /// Each thread's packed keys, packed values and scores.
    rooms: Rooms<3>,
}

/// Half of the first-level cache holds a block's scores, within bounds that keep the products' tiles whole and few.
fn block_rows(machine: &Machine, keys: usize) -> usize {
    let fitting = machine.caches.first / 2 / size_of::<f32>() / keys.max(1);
    fitting.clamp(2 * TILE_ROWS, 8 * TILE_ROWS) / TILE_ROWS * TILE_ROWS
}

/// An operand's strides within one head. They are 0 along an axis that is broadcast, and for an operand that is not given.
fn broadcast_strides(operand: Option<&Matrices>) -> Strides {
    match operand {
        Some(Matrices { rows, columns, strides, .. }) => Strides {
            row: if *rows == 1 { 0 } else { strides.row },
            column: if *columns == 1 { 0 } else { strides.column },
        },
        None => Strides { row: 0, column: 0 },
    }
}

pub fn prepare(machine: &Machine, request: &Request<'_>, attention: Attention) -> Box<dyn Kernel> {
    let result = Matrices::new(&request.results[0]);
    let operands: SmallVec<[_; 4]> = request.operands.iter().map(|operand| Matrices::new(operand.layout)).collect();
    let batch_strides: SmallVec<[_; 4]> =
        operands.iter().map(|operand| operand.batch.broadcast_strides(result.batch.rank())).collect();
    let heads = Axes::over(&result.batch.shape, &batch_strides);
    let strides = Operands::from_fn(|index| broadcast_strides(operands.get(index)));
    let queries = result.rows;
    let key_panels = Panels::new(machine.tier, operands[0].columns, operands[2].rows);
    let value_panels = Panels::new(machine.tier, operands[2].rows, operands[2].columns);
    let keys = key_panels.columns;

    let query_cost = keys.saturating_mul(key_panels.depth + value_panels.columns + SOFTMAX_COST);
    let cost = (heads.count() * queries.max(MEMORY_BOUND_ROWS)).saturating_mul(query_cost);
    let wanted = machine.chunks(usize::MAX, nanoseconds(cost));
    let has_enough_heads = heads.count() >= 2 * machine.threads;
    let parts =
        if has_enough_heads { 1 } else { wanted.div_ceil(heads.count()).min(queries.div_ceil(LEAST_PART_QUERIES)) };
    // Parts are few, so gathering them into fewer chunks would make some twice as long as the others.
    let chunks = if parts > 1 { heads.count() * parts } else { wanted.min(heads.count()) };

    let is_packed = queries > MOST_UNPACKED_QUERIES || strides.keys.row != 1 || strides.values.column != 1;
    let packed_size = |panels: Panels| if is_packed { panels.size() } else { 0 };
    let block_rows = block_rows(machine, keys);
    let scores = block_rows.min(queries) * keys.next_multiple_of(LINE_FLOATS);
    Box::new(Fused {
        tier: machine.tier,
        attention,
        heads,
        strides,
        queries,
        by_keys: Floats::contiguous(machine, key_panels, block_rows),
        by_values: Floats::contiguous(machine, value_panels, block_rows),
        is_packed,
        block_rows,
        parts,
        chunks,
        rooms: Rooms::new(machine, chunks, [packed_size(key_panels), packed_size(value_panels), scores]),
    })
}

/// Packs a whole matrix.
///
/// # Safety
/// The matrix must be readable, and `to` must be this thread's and have room for all panels.
unsafe fn pack(panels: &Panels, from: *const f32, strides: Strides, to: Bytes) {
    // SAFETY: these are all rows and panels, for which the caller vouches.
    unsafe { panels.pack(from, strides, 0..panels.depth, 0..panels.count(), to.pointer()) }
}

/// Multiplies by a whole packed matrix.
///
/// # Safety
/// `left` must have a readable row for each of the target's, `right` must be packed, and the target this thread's.
unsafe fn multiply(floats: &Floats, left: Matrix, right: Bytes, target: MatrixMut) {
    let block = Block { panels: 0..floats.panels().count(), target, epilogue: None };
    // SAFETY: the block is all of the target, for which the caller vouches.
    unsafe { block.multiply(floats, &FloatOperands::strided(left.start, left.row_stride, right.pointer())) }
}

impl Fused {
    /// Computes some rows of one head's result, which starts at `output`.
    ///
    /// # Safety
    /// The operands must be that head's, and the room and those rows this thread's.
    unsafe fn attend(
        &self,
        head: Operands<*const f32>,
        rows: Range<usize>,
        room: [Bytes; 3],
        output: *mut f32,
        halt: Halt<'_>,
    ) {
        let [packed_keys, packed_values, scores] = room;
        let strides = self.strides;
        let Panels { depth, columns: keys, .. } = *self.by_keys.panels();
        let width = self.by_values.panels().columns;
        if self.is_packed {
            // SAFETY: the caller vouches for the head, and the room has an area of each one's packed size.
            unsafe {
                pack(self.by_keys.panels(), head.keys, strides.keys, packed_keys);
                pack(self.by_values.panels(), head.values, strides.values, packed_values);
            }
        }
        let step = even_part(rows.len(), self.block_rows).next_multiple_of(TILE_ROWS);
        for row in halt.cut(rows.clone().step_by(step)) {
            let count = step.min(rows.end - row);
            let queries = Matrix::new(head.queries, strides.queries.row).at(row, 0);
            let scores =
                MatrixMut::dense(scores.pointer(), count, keys.next_multiple_of(LINE_FLOATS)).only_columns(0..keys);
            // SAFETY: the head has these queries and all keys, and the room has scores for a whole block.
            unsafe {
                if self.is_packed {
                    multiply(&self.by_keys, queries, packed_keys, scores);
                } else {
                    score_keys(
                        self.tier,
                        queries,
                        Matrix::new(head.keys, strides.keys.column),
                        depth,
                        scores,
                        NOTHING_NEXT,
                    );
                }
            }

            let mask = Matrix { start: head.mask, row_stride: strides.mask.row, repeats: strides.mask.column == 0 };
            let Attention { scale, zero_nan, .. } = self.attention;
            let softmax = Softmax { scale, mask: mask.at(row, 0), log: false, zero_nan };
            // SAFETY: the scores have just been written, and the mask broadcasts to them.
            unsafe { softmax_rows(self.tier, scores.as_input(), &softmax, scores) };

            let result = MatrixMut::dense(output.wrapping_add(row * width), count, width);
            // SAFETY: the head has a value for each score of a row, and these rows of the result are this thread's.
            unsafe {
                if self.is_packed {
                    multiply(&self.by_values, scores.as_input(), packed_values, result);
                } else {
                    mix_values(self.tier, scores, Matrix::new(head.values, strides.values.row), result, NOTHING_NEXT);
                }
            }
        }
    }
}

impl Kernel for Fused {
    fn scratch(&self) -> usize {
        self.rooms.bytes()
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Call { inputs, outputs, scratch, halt, .. } = *call;
        let head_size = self.queries * self.by_values.panels().columns;
        call.crew.parallel_for(self.chunks, |chunk, member| {
            let room = self.rooms.areas(scratch, member);
            for task in halt.cut(share(self.heads.count() * self.parts, chunk, self.chunks)) {
                let head = task / self.parts;
                let offsets = self.heads.offsets(head);
                let operands = Operands::from_fn(|index| match inputs.get(index) {
                    Some(input) => input.pointer::<f32>().wrapping_offset(offsets[index]),
                    None => Matrix::ZEROS.start,
                });
                let rows = share_by(self.queries, TILE_ROWS, task % self.parts, self.parts);
                let output = outputs[0].pointer::<f32>().wrapping_add(head * head_size);
                // SAFETY: the offsets are within the operands, and no other task has this part of this head.
                unsafe { self.attend(operands, rows, room, output, halt) }
            }
        });
        Ok(())
    }
}
