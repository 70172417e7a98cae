//! Products of rows that are rounded to 8 bits with 4-bit or 8-bit weights, in dot products of bytes.
//!
//! All rows are rounded first, a *group* of 32 or 16 elements at a time. A tile then sums each group's products with the bare codes
//! in integers, and only that sum is scaled and added to its total in `f32`. So the weights are never expanded, and one loop serves
//! one row, a few and many. A row's result has the same bits whatever other rows go with it.

#[cfg(target_arch = "aarch64")]
mod arm;
mod rows;
mod tiles;
#[cfg(target_arch = "x86_64")]
mod x86;

use oarlock_ir::CodeBits;

use rows::{Group, round_rows};
use tiles::{Plain, Stage, TILE_ROWS, Work, sum_strip};

use super::codes::{Codes, PackedCodes};
use super::driver::{self, BlockStart, Blocking, Memory, Packer};
use super::floats::finish_tile;
use super::{Grid, MicroKernel, Panels, Strip};
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
use crate::machine::Features;
use crate::reference::coded::group_length;
use crate::tuned::epilogue::Epilogue;
use crate::tuned::matrix::Position;
use crate::tuned::simd::{LINE_FLOATS, portable, prefetch_far, tiered};
use crate::tuned::walk::share;
use crate::{Call, Kernel, Machine, Request, Tier};

/// The most rows in a block. Each panel is read once for this many, and their totals fit a [`Stage`].
const BLOCK_ROWS: usize = 48;
/// With up to this many rows, reading the weights takes longer than the arithmetic. Measured with AVX2.
const MEMORY_BOUND_ROWS: usize = 4;
/// About what one core with AVX2 does in a nanosecond. They only decide how far work is split among threads.
const MULTIPLY_ADDS_A_NANOSECOND: usize = 128;
const ROUNDINGS_A_NANOSECOND: usize = 2;

/// Computes the totals of a strip. It demands what [`sum_strip`] does.
type Summer = unsafe fn(&Work, &mut Stage);

struct Rounded {
    tier: Tier,
    codes: Codes,
    summer: Summer,
    rows: usize,
    /// The elements of a row, which the codes may outlast.
    depth: usize,
    /// The groups of a rounded row.
    groups: usize,
    rounding_chunks: usize,
}

struct RoundedOperands {
    codes: PackedCodes,
    /// The block's first row.
    rows: *const Group,
}

/// The product, unless its epilogue has to run apart. The left-hand side is dense.
pub fn prepare(machine: &Machine, request: &Request<'_>, codes: Codes) -> Option<Box<dyn Kernel>> {
    let epilogue = Epilogue::new(machine.tier, request, 1)?;
    let panels = codes.panels;
    let rows = request.results[0].count() / panels.columns;
    let rounded = Rounded {
        tier: machine.tier,
        codes,
        summer: if codes.bits == CodeBits::Four { summer::<true>(machine) } else { summer::<false>(machine) },
        rows,
        depth: *request.operands[0].layout.shape.last()?,
        groups: panels.depth / group_length(codes.run),
        rounding_chunks: machine.chunks(rows, rows.saturating_mul(panels.depth) / ROUNDINGS_A_NANOSECOND),
    };

    let multiply_adds = rows.max(MEMORY_BOUND_ROWS).saturating_mul(panels.size());
    let wanted = machine.chunks(usize::MAX, multiply_adds / MULTIPLY_ADDS_A_NANOSECOND);
    // With a block for each, threads keep to their own rows, which they rounded and which the next kernel reads.
    let row_parts = if rows >= machine.threads * BLOCK_ROWS { wanted.min(rows / BLOCK_ROWS) } else { 1 };
    let grid = Grid { row_parts, panel_parts: (wanted / row_parts).min(panels.count()) };
    let blocking = Blocking {
        products: 1,
        rows,
        grid,
        panel_unit: 1,
        chunks: grid.count(),
        block_rows: BLOCK_ROWS,
        group_panels: None,
    };
    Some(driver::prepare(machine, rounded, blocking, epilogue))
}

/// The fastest loop for this processor. It has the width of the machine's tier.
fn summer<const IS_NIBBLES: bool>(machine: &Machine) -> Summer {
    match machine.tier {
        #[cfg(target_arch = "x86_64")]
        Tier::Avx512 if machine.features.contains(Features::AVX512_VNNI) => x86::avx512::vnni::<IS_NIBBLES>,
        #[cfg(target_arch = "x86_64")]
        Tier::Avx512 => x86::avx512::pairs::<IS_NIBBLES>,
        #[cfg(target_arch = "x86_64")]
        Tier::Avx2 if machine.features.contains(Features::AVX_VNNI) => x86::avx2::vnni::<IS_NIBBLES>,
        #[cfg(target_arch = "x86_64")]
        Tier::Avx2 => x86::avx2::pairs::<IS_NIBBLES>,
        #[cfg(target_arch = "aarch64")]
        Tier::Portable if machine.features.contains(Features::ARM_DOT) => arm::dot::<IS_NIBBLES>,
        #[cfg(feature = "emulated")]
        Tier::Emulated => emulated::<IS_NIBBLES>,
        _ => plain::<IS_NIBBLES>,
    }
}

/// # Safety
/// As [`sum_strip`] demands, with weights that were packed for the portable tier.
unsafe fn plain<const IS_NIBBLES: bool>(work: &Work, stage: &mut Stage) {
    const VECTORS: usize = if cfg!(target_arch = "aarch64") { 4 } else { 2 };
    // SAFETY: plain loops need no feature, and the caller vouches for the work.
    unsafe { sum_strip::<_, Plain, IS_NIBBLES, VECTORS>(portable(), work, stage) }
}

/// # Safety
/// As [`sum_strip`] demands, with weights that were packed for the emulated tier.
#[cfg(feature = "emulated")]
unsafe fn emulated<const IS_NIBBLES: bool>(work: &Work, stage: &mut Stage) {
    // SAFETY: plain loops need no feature, and the caller vouches for the work.
    unsafe { sum_strip::<_, Plain, IS_NIBBLES, 4>(crate::tuned::emulated::Emulated, work, stage) }
}

impl Packer for Rounded {
    type Kernel = Self;

    fn micro_kernel(&self) -> &Self {
        self
    }

    fn shared_bytes(&self) -> usize {
        self.rows.saturating_mul(self.groups * size_of::<Group>())
    }

    fn pack_shared(&self, call: &Call<'_>) {
        let left = call.input::<f32>(0);
        let scratch = call.scratch;
        call.crew.parallel_for(self.rounding_chunks, |chunk, _| {
            let rows = share(self.rows, chunk, self.rounding_chunks);
            let elements = &left[rows.start * self.depth..rows.end * self.depth];
            // SAFETY: the scratch space has these rows' groups, which no other chunk has, and the tier is a machine's.
            unsafe {
                let groups = scratch.elements_mut(rows.start * self.groups..rows.end * self.groups);
                round_rows(self.tier, elements, self.depth, group_length(self.codes.run), groups);
            }
        });
    }

    fn operands(&self, memory: Memory<'_>, block: BlockStart) -> RoundedOperands {
        // SAFETY: the driver gives the inputs of a call on the layouts that were prepared for.
        let codes = unsafe { PackedCodes::of(self.codes, memory.inputs) };
        RoundedOperands { codes, rows: memory.shared.pointer::<Group>().wrapping_add(block.row * self.groups) }
    }
}

impl MicroKernel for Rounded {
    type Operands<'a> = RoundedOperands;

    const TILE_ROWS: usize = TILE_ROWS;

    fn panels(&self) -> &Panels {
        &self.codes.panels
    }

    unsafe fn multiply(&self, operands: &RoundedOperands, strip: &Strip<'_>) {
        let work = Work {
            codes: operands.codes,
            panel: strip.panels.start,
            left: operands.rows,
            rows: strip.target.rows,
            groups: self.groups,
        };
        // The strip's part of each row is too short for the processor to see it coming.
        for row in 0..strip.target.rows {
            for column in (0..strip.target.columns).step_by(LINE_FLOATS) {
                prefetch_far(strip.target.element(row, column));
                for residual in strip.finish.residuals() {
                    prefetch_far(residual.at(strip.origin.row + row, strip.origin.column + column).start);
                }
            }
        }
        let mut stage = Stage::new();
        // SAFETY: the summer was chosen for the machine that the codes were packed for. A block has at most the stage's rows, and
        // `pack_shared` has rounded them.
        unsafe { (self.summer)(&work, &mut stage) };
        // SAFETY: the stage now has the strip's totals, and the caller vouches for the strip.
        unsafe { finish_strip(self.tier, &stage, strip) };
    }
}

tiered!(
    /// Applies the strip's finish to its totals, and stores them.
    ///
    /// # Safety
    /// The stage must have been filled for this strip, which must be as [`MicroKernel::multiply`] demands.
    unsafe fn finish_strip(s: S, stage: &Stage, strip: &Strip<'_>) {
        for row in (0..strip.target.rows).step_by(TILE_ROWS) {
            let rows = TILE_ROWS.min(strip.target.rows - row);
            for column in (0..strip.target.columns).step_by(S::LANES) {
                let mut tile = [[s.splat(0.0)]; TILE_ROWS];
                for (index, [total]) in tile.iter_mut().enumerate() {
                    // SAFETY: the row is capped to the strip's, each of which has the panel's full width.
                    *total = unsafe { s.load(stage.row::<S>(row + index.min(rows - 1)).add(column)) };
                }
                let lanes = S::LANES.min(strip.target.columns - column);
                // SAFETY: this is one vector's width of some of the strip's rows.
                unsafe { finish_tile(s, strip, tile, Position { row, column }, rows, lanes) };
            }
        }
    }
);
