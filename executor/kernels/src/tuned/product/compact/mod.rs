//! Products with weights that stay in 16, 8 or 4 bits, in the arithmetic of `f32`.
//!
//! One row is bound by memory, and decodes each weight in a register as it uses it. More rows would decode each weight
//! many times that way, so they decode a group of panels into the thread's room, and give that to the `f32` tiles. One
//! row does so too for a last panel that is not full, or if it is not [even](is_even).

mod dequantize;
mod halves;

use std::ops::Range;

pub use halves::Halves;
use oarlock_ir::CodeBits;

use super::codes::{Codes, PackedCodes};
use super::driver::{self, BlockStart, Blocking, Memory, Packer};
use super::floats::{FloatOperands, Floats, finish_tile};
use super::{Grid, MEMORY_BOUND_ROWS, MicroKernel, Panels, Strip, nanoseconds};
use crate::tuned::epilogue::Epilogue;
use crate::tuned::matrix::Position;
use crate::tuned::simd::{Half, LINE_BYTES, Simd, tiered};
use crate::{Call, Kernel, Machine, Request, Tier};

/// How many bytes ahead the weights are fetched.
const AHEAD_BYTES: usize = 1024;

/// The layout of one matrix.
#[derive(Clone, Copy)]
pub enum Weights {
    Halves(Halves),
    Codes(Codes),
}

/// A matrix in one run.
enum Packed {
    Halves(Halves, *const u16),
    Codes(PackedCodes),
}

/// The micro-kernel for rows of `f32` by compact weights, and the decoding of its panels.
struct Compact {
    tier: Tier,
    weights: Weights,
    /// The micro-kernel for decoded panels.
    floats: Floats,
    /// How many panels, from the first, are decoded in registers.
    direct_panels: usize,
    /// How many of the others are decoded at once.
    group_panels: usize,
}

struct CompactOperands {
    packed: Packed,
    /// How many panels, from the first, are decoded in registers in this run.
    direct_panels: usize,
    /// For codes that are decoded in registers, the row's sum over each run.
    row_sums: *const f32,
    /// The rows, and the decoded panels.
    decoded: FloatOperands<'static>,
}

/// The product, unless its epilogue has to run apart. The left-hand side is dense.
pub fn prepare(machine: &Machine, request: &Request<'_>, weights: Weights) -> Option<Box<dyn Kernel>> {
    let epilogue = Epilogue::new(machine.tier, request, 1)?;
    let (Weights::Halves(Halves { panels: stored, .. }) | Weights::Codes(Codes { panels: stored, .. })) = weights;
    // The depth of codes may be padded beyond the rows'.
    let depth = *request.operands[0].layout.shape.last()?;
    let panels = Panels { depth, ..stored };
    let rows = request.results[0].count() / panels.columns;
    let has_full_width = panels.width == machine.tier.lanes() * machine.tier.tile_vectors();
    let decodes_in_registers = rows == 1 && has_full_width && depth == stored.depth;
    let compact = Compact {
        tier: machine.tier,
        weights,
        // What has just been decoded is in the cache.
        floats: Floats::contiguous(machine, panels, rows).uncached(false),
        direct_panels: if decodes_in_registers { panels.columns / panels.width } else { 0 },
        group_panels: group_panels(machine, &panels),
    };

    // These weights take at most half as long to read as those of `f32`.
    let multiply_adds = rows.max(MEMORY_BOUND_ROWS / 2).saturating_mul(panels.size());
    let chunks = machine.chunks(panels.count(), nanoseconds(multiply_adds));
    let blocking = Blocking {
        products: 1,
        rows,
        // Only the panels are split, so that no two threads decode the same one.
        grid: Grid { row_parts: 1, panel_parts: chunks },
        panel_unit: 1,
        chunks,
        block_rows: compact.floats.block_rows(),
        group_panels: (compact.room_bytes() > 0).then_some(compact.group_panels),
    };
    Some(driver::prepare(machine, compact, blocking, epilogue))
}

/// A quarter of the second-level cache holds a group of decoded panels, beside the rows that go by them.
fn group_panels(machine: &Machine, panels: &Panels) -> usize {
    /// The rows are read once for each group, so even very deep panels go in pairs.
    const LEAST: usize = 2;
    const MOST: usize = 16;
    let panel_bytes = (size_of::<f32>() * panels.depth * panels.width).max(1);
    (machine.caches.second / 4 / panel_bytes).clamp(LEAST, MOST).min(panels.count())
}

/// Whether a row's elements are finite and of much the same size, so that it may be multiplied by bare codes.
///
/// The zero point is then taken out of a whole sum. An element whose weight is 0 still leaves its rounding error there, which
/// must be small beside the other elements. Sizes are compared by their exponents, whose mean a few outliers hardly move.
fn is_even(row: &[f32]) -> bool {
    /// An element that is 2^14 times the usual size leaves an error of about a hundredth of one usual term.
    const MOST_EXPONENT_ABOVE_MEAN: u64 = 14;
    /// That of 2^96. Larger elements could overflow while their codes are raised.
    const MOST_EXPONENT: u32 = 127 + 96;
    let exponents = row.iter().map(|value| value.abs().to_bits() >> (f32::MANTISSA_DIGITS - 1));
    let largest = exponents.clone().max().unwrap_or(0);
    let sum: u64 = exponents.clone().map(u64::from).sum();
    // Zeros have no size, and no error.
    let count = exponents.filter(|&exponent| exponent > 0).count() as u64;
    largest <= MOST_EXPONENT && u64::from(largest) * count <= sum + MOST_EXPONENT_ABOVE_MEAN * count
}

impl Compact {
    /// The bytes of the shared scratch space's two areas: for the row's sums, and for whether it is even.
    fn area_bytes(&self) -> [usize; 2] {
        match self.weights {
            Weights::Codes(codes) if self.direct_panels > 0 => {
                [(size_of::<f32>() * codes.runs()).next_multiple_of(LINE_BYTES), LINE_BYTES]
            }
            _ => [0, 0],
        }
    }

    fn packed(&self, memory: Memory<'_>) -> Packed {
        match self.weights {
            Weights::Halves(halves) => Packed::Halves(halves, memory.inputs[1].pointer()),
            // SAFETY: the driver gives the inputs of a call on the layouts that were prepared for.
            Weights::Codes(codes) => Packed::Codes(unsafe { PackedCodes::of(codes, memory.inputs) }),
        }
    }

    /// How many panels are decoded in registers in this run.
    fn direct_panels_in(&self, memory: Memory<'_>) -> usize {
        let [_, evenness] = memory.shared.split(self.area_bytes());
        // SAFETY: where there is such an area, `pack_shared` has written it.
        let is_uneven = evenness.length > 0 && !unsafe { *evenness.pointer::<bool>() };
        if is_uneven { 0 } else { self.direct_panels }
    }

    /// Where the whole decoded matrix would start, if the group that starts at this panel lay in it.
    fn decoded_start(&self, memory: Memory<'_>, first_panel: usize) -> *mut f32 {
        memory.room.pointer::<f32>().wrapping_sub(self.floats.panels().start(first_panel))
    }
}

impl Packer for Compact {
    type Kernel = Self;

    fn micro_kernel(&self) -> &Self {
        self
    }

    fn shared_bytes(&self) -> usize {
        self.area_bytes().iter().sum()
    }

    fn pack_shared(&self, call: &Call<'_>) {
        if let Weights::Codes(Codes { run, .. }) = self.weights
            && self.direct_panels > 0
        {
            let row = call.input::<f32>(0);
            let [sums, evenness] = call.scratch.split(self.area_bytes());
            // SAFETY: the scratch space is the call's own, and nothing else uses this area until the blocks read it.
            for (sum, values) in unsafe { sums.as_slice_mut::<f32>() }.iter_mut().zip(row.chunks_exact(run)) {
                *sum = values.iter().sum();
            }
            // SAFETY: this area is the call's own too, and is not empty.
            unsafe { evenness.pointer::<bool>().write(is_even(row)) };
        }
    }

    fn room_bytes(&self) -> usize {
        let panels = self.floats.panels();
        if self.direct_panels == panels.count() && matches!(self.weights, Weights::Halves(_)) {
            return 0;
        }
        (size_of::<f32>() * panels.start(self.group_panels)).next_multiple_of(LINE_BYTES)
    }

    unsafe fn pack_group(&self, memory: Memory<'_>, group: Range<usize>) {
        let panels = self.floats.panels();
        let packed = self.packed(memory);
        let decoded = self.decoded_start(memory, group.start);
        for panel in group.start.max(self.direct_panels_in(memory))..group.end {
            let to = decoded.wrapping_add(panels.start(panel));
            // SAFETY: the weights are the call's, and the room is this thread's and holds a whole group.
            unsafe {
                match packed {
                    Packed::Halves(Halves { half, .. }, start) => {
                        let count = panels.depth * panels.stride(panel);
                        halves::expand(self.tier, half, start.add(panels.start(panel)), count, to);
                    }
                    Packed::Codes(codes) => dequantize::expand(self.tier, &codes, panel, panels.depth, to),
                }
            }
        }
    }

    fn operands(&self, memory: Memory<'_>, block: BlockStart) -> CompactOperands {
        let depth = self.floats.panels().depth;
        let left = memory.inputs[0].pointer::<f32>().wrapping_add(block.row * depth);
        CompactOperands {
            packed: self.packed(memory),
            direct_panels: self.direct_panels_in(memory),
            row_sums: memory.shared.pointer(),
            decoded: FloatOperands::strided(left, depth, self.decoded_start(memory, block.panel)),
        }
    }
}

impl MicroKernel for Compact {
    type Operands<'a> = CompactOperands;

    const TILE_ROWS: usize = Floats::TILE_ROWS;

    fn panels(&self) -> &Panels {
        self.floats.panels()
    }

    /// A product with one row has one pass, which decoding in registers relies on.
    fn passes(&self) -> usize {
        self.floats.passes()
    }

    fn strip_panels(&self, rows: usize, remaining: Range<usize>) -> usize {
        if remaining.start < self.direct_panels { 1 } else { self.floats.strip_panels(rows, remaining) }
    }

    unsafe fn multiply(&self, operands: &CompactOperands, strip: &Strip<'_>) {
        if strip.panels.start < operands.direct_panels {
            // SAFETY: the product has one row, and this is a full panel of the tier's width. The caller vouches for the
            // row and the target, and `pack_shared` has written the row's sums.
            unsafe { multiply_row(self.tier, operands, strip) }
        } else {
            // SAFETY: `pack_group` has decoded these panels, and the caller vouches for the rows and the target.
            unsafe { self.floats.multiply(&operands.decoded, strip) }
        }
    }
}

/// # Safety
/// As [`multiply_row`] demands, and `VECTORS` must be the tier's full width.
#[inline(always)]
unsafe fn multiply_row_by<S: Simd, const VECTORS: usize>(s: S, operands: &CompactOperands, strip: &Strip<'_>) {
    let panel = strip.panels.start;
    let left = operands.decoded.left;
    // SAFETY: the panel is a full one, each arm is for its own coding, and the row and its sums are as deep as the panel.
    let totals: [S::Vector; VECTORS] = unsafe {
        match &operands.packed {
            // Each arm has its coding as a constant, so that its loop has no branch.
            Packed::Halves(Halves { half: Half::F16, panels }, start) => {
                halves::multiply_row(s, Half::F16, left, start.add(panels.start(panel)), panels.depth)
            }
            Packed::Halves(Halves { half: Half::BF16, panels }, start) => {
                halves::multiply_row(s, Half::BF16, left, start.add(panels.start(panel)), panels.depth)
            }
            Packed::Codes(codes) if codes.layout.bits == CodeBits::Four => {
                dequantize::multiply_row::<S, 8, VECTORS>(s, codes, panel, left, operands.row_sums)
            }
            Packed::Codes(codes) => dequantize::multiply_row::<S, 4, VECTORS>(s, codes, panel, left, operands.row_sums),
        }
    };
    // SAFETY: the totals are the whole strip.
    unsafe { finish_tile(s, strip, [totals], Position::default(), 1, S::LANES) };
}

tiered!(
    /// Computes a strip of one row and one panel, decoding the weights in registers.
    ///
    /// # Safety
    /// The panel must be a full one of the tier's full width, and the operands readable. The strip must be as
    /// [`MicroKernel::multiply`] demands.
    unsafe fn multiply_row(s: S, operands: &CompactOperands, strip: &Strip<'_>) {
        // SAFETY: each arm has the tier's full width, which is two vectors or four.
        unsafe {
            if const { S::TILE_VECTORS == 2 } {
                multiply_row_by::<S, 2>(s, operands, strip)
            } else {
                multiply_row_by::<S, 4>(s, operands, strip)
            }
        }
    }
);
