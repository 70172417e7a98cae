//! Exact products of 8-bit matrices.
//!
//! The instructions multiply unsigned bytes by signed ones, so each side is moved to that sign together with its zero
//! point. The tiles sum the raw products, and the zero points are taken out afterwards, in wrapping arithmetic:
//!
//! ```text
//! Σ (a - za)(b - zb)  =  Σ a b  -  za Σ b  +  zb (depth × za - Σ a)
//! ```
//!
//! So each column needs its sum and its zero point, and each row the two factors of those, its [`RowFactors`].

mod instructions;
mod tiles;
mod weights;
#[cfg(target_arch = "x86_64")]
mod x86;

use oarlock_ir::DType;

use instructions::GROUP_BYTES;
use tiles::{IntegerOperands, RowFactors, TILE_ROWS, Tiles, pack_row};
use weights::SIGN_FLIP;
pub use weights::Weights;

use super::driver::{self, BlockStart, Blocking, Memory, Packer};
use super::{Grid, MicroKernel, Panels, Strip};
use crate::tuned::epilogue::Epilogue;
use crate::tuned::simd::LINE_BYTES;
use crate::tuned::walk::{Axes, share};
use crate::{Bytes, Call, Kernel, Layout, Machine, Request, Tier};

/// About how many times as fast integers are multiplied as floats.
const SPEED_OVER_FLOATS: usize = 3;
/// Packing fewer bytes of the left-hand side is not worth handing to another thread.
const LEAST_SHARED_BYTES: usize = 16 << 10;

/// The micro-kernel for 8-bit integers, and the packing of its operands.
struct Integers {
    tier: Tier,
    weights: Weights,
    /// Whether the right-hand side comes packed, rather than being packed on every run.
    is_packed: bool,
    rows: usize,
    /// The distance between the packed rows of the left-hand side.
    row_bytes: usize,
    /// XORed into the left-hand side and its zero points, this makes them unsigned.
    left_flip: u8,
    /// Which zero point each row has.
    left_zeros: Axes<1>,
    /// Whether the sums are stored as `f32`, for an epilogue.
    as_floats: bool,
    packing_chunks: usize,
}

/// The parts of the shared scratch space.
struct Areas {
    rows: Bytes,
    row_factors: Bytes,
    /// The columns' zero points, as `i32`.
    column_zeros: Bytes,
    /// The right-hand side, unless it comes packed.
    weights: Bytes,
}

/// The product with one right-hand matrix, unless its epilogue has to run apart.
pub fn prepare(machine: &Machine, request: &Request<'_>, packed: Option<Weights>) -> Option<Box<dyn Kernel>> {
    let left = request.operands[0].layout;
    let right = request.operands[1].layout;
    let weights = packed.or_else(|| Weights::new(machine, right.dtype, &right.shape))?;
    let epilogue = Epilogue::new(machine.tier, request, 1)?.without_finish(request);
    let rows = request.results[0].count() / weights.panels.columns;
    let padded = weights.padded();
    let grid = Grid::new(machine, 1, rows, &Panels { depth: padded.depth.div_ceil(SPEED_OVER_FLOATS), ..padded });
    let row_bytes = (padded.depth / weights.instructions.group() * GROUP_BYTES).next_multiple_of(LINE_BYTES);

    // A vector of zero points has one for each row.
    let mut zeros = request.operands[2].layout.clone();
    if zeros.rank() == 1 && left.rank() > 1 {
        zeros = Layout::dense(zeros.dtype, &[zeros.count(), 1]);
    }
    let integers = Integers {
        tier: machine.tier,
        weights,
        is_packed: packed.is_some(),
        rows,
        row_bytes,
        left_flip: if left.dtype == DType::I8 { SIGN_FLIP } else { 0 },
        left_zeros: Axes::over(&left.shape[..left.rank() - 1], &[&zeros.broadcast_strides(left.rank())]),
        as_floats: request.op.epilogue().is_some(),
        packing_chunks: grid.count().min(rows * weights.panels.depth / LEAST_SHARED_BYTES).max(1),
    };
    let blocking = Blocking {
        products: 1,
        rows,
        grid,
        panel_unit: 1,
        chunks: grid.count(),
        block_rows: block_rows(machine, row_bytes),
        group_panels: None,
    };
    Some(driver::prepare(machine, integers, blocking, epilogue))
}

/// Half of the second-level cache holds a block's packed rows, as it does under large weights of `f32`. Bytes are small
/// enough for the whole depth to be one pass.
fn block_rows(machine: &Machine, row_bytes: usize) -> usize {
    const LEAST_TILES: usize = 2;
    const MOST_TILES: usize = 44;
    (machine.caches.second / 2 / row_bytes / TILE_ROWS).clamp(LEAST_TILES, MOST_TILES) * TILE_ROWS
}

impl Integers {
    /// The bytes of each of the [`Areas`], in order.
    fn area_bytes(&self) -> [usize; 4] {
        let bytes = [
            self.rows * self.row_bytes,
            self.rows * size_of::<RowFactors>(),
            self.weights.padded().columns * size_of::<i32>(),
            if self.is_packed { 0 } else { self.weights.bytes() },
        ];
        bytes.map(|bytes| bytes.next_multiple_of(LINE_BYTES))
    }

    fn areas(&self, scratch: Bytes) -> Areas {
        let [rows, row_factors, column_zeros, weights] = scratch.split(self.area_bytes());
        Areas { rows, row_factors, column_zeros, weights }
    }
}

impl Packer for Integers {
    type Kernel = Self;

    fn micro_kernel(&self) -> &Self {
        self
    }

    fn shared_bytes(&self) -> usize {
        self.area_bytes().iter().sum()
    }

    fn pack_shared(&self, call: &Call<'_>) {
        let areas = self.areas(call.scratch);
        if !self.is_packed {
            // SAFETY: the scratch space is the call's own, and nothing else uses this area until the blocks read it.
            let packed = unsafe { areas.weights.part(0, self.weights.bytes()).as_slice_mut() };
            self.weights.pack(0, call.input(1), packed);
        }
        // SAFETY: the scratch space is the call's own, and nothing else uses this area until the blocks read it.
        let column_zeros = unsafe { areas.column_zeros.as_slice_mut::<i32>() };
        for (slot, &zero) in column_zeros.iter_mut().zip(call.input::<u8>(3).iter().cycle()) {
            *slot = (zero ^ self.weights.flip).cast_signed().into();
        }

        let left = call.input::<u8>(0);
        let left_zeros = call.input::<u8>(2);
        let depth = self.weights.panels.depth;
        let group = self.weights.instructions.group();
        call.crew.parallel_for(self.packing_chunks, |chunk, _| {
            for row in share(self.rows, chunk, self.packing_chunks) {
                let [zero_offset] = self.left_zeros.offsets(row);
                let zero = i32::from(left_zeros[zero_offset as usize] ^ self.left_flip);
                // SAFETY: each row is in one chunk, and has its own place in the area.
                let packed = unsafe { areas.rows.part(row * self.row_bytes, self.row_bytes).as_slice_mut() };
                // SAFETY: the tier is a machine's.
                let sum = unsafe { pack_row(self.tier, group, &left[row * depth..][..depth], self.left_flip, packed) };
                let factors = RowFactors {
                    of_column_sum: zero.wrapping_neg(),
                    of_column_zero: zero.wrapping_mul(depth as i32).wrapping_sub(sum),
                };
                // SAFETY: the area has an entry for each row, and each row is in one chunk.
                unsafe { areas.row_factors.pointer::<RowFactors>().add(row).write(factors) };
            }
        });
    }

    fn operands(&self, memory: Memory<'_>, block: BlockStart) -> IntegerOperands {
        let areas = self.areas(memory.shared);
        let right = if self.is_packed { memory.inputs[1] } else { areas.weights }.pointer::<u8>();
        IntegerOperands {
            left: areas.rows.pointer::<u8>().wrapping_add(block.row * self.row_bytes),
            row_factors: areas.row_factors.pointer::<RowFactors>().wrapping_add(block.row),
            right,
            column_sums: right.wrapping_add(self.weights.padded().size()).cast(),
            column_zeros: areas.column_zeros.pointer(),
        }
    }
}

impl MicroKernel for Integers {
    type Operands<'a> = IntegerOperands;

    const TILE_ROWS: usize = TILE_ROWS;

    fn panels(&self) -> &Panels {
        &self.weights.panels
    }

    /// The epilogue was made without a finish, so there is none to apply.
    unsafe fn multiply(&self, operands: &IntegerOperands, strip: &Strip<'_>) {
        let depth = self.weights.panels.depth.next_multiple_of(instructions::MOST_GROUP);
        let column = strip.panels.start * self.weights.panels.width;
        let tiles = Tiles {
            operands: IntegerOperands {
                right: operands.right.wrapping_add(column * depth),
                column_sums: operands.column_sums.wrapping_add(column),
                column_zeros: operands.column_zeros.wrapping_add(column),
                ..*operands
            },
            row_bytes: self.row_bytes,
            groups: depth / self.weights.instructions.group(),
            target: strip.target,
            as_floats: self.as_floats,
        };
        // SAFETY: the caller vouches for the rows and the target, and the panel, its sums and its zero points are all
        // padded to the full width.
        unsafe { self.weights.instructions.multiply(&tiles) }
    }
}
