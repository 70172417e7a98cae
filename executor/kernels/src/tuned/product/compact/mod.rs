//! Products with weights that stay in 16 or 4 bits.
//!
//! One row is bound by memory, and decodes each weight in a register as it uses it. More rows would decode each weight
//! many times that way, so they decode a group of panels into the thread's room, and give that to the `f32` tiles. One
//! row does so too for a last panel that is not full.
//!
//! A *run* here is the steps of depth that share one scale, which ONNX calls a block.

mod decode;
mod weights;

use std::ops::Range;

use decode::Coded;
pub use weights::{Coding, Weights};

use super::driver::{self, BlockStart, Blocking, Memory, Packer};
use super::floats::{FloatOperands, Floats};
use super::{Grid, MEMORY_BOUND_ROWS, MicroKernel, Panels, Strip, nanoseconds};
use crate::tuned::epilogue::Epilogue;
use crate::tuned::simd::LINE_BYTES;
use crate::{Call, Kernel, Machine, Request, Tier};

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
    /// Whether there is a zero point for each scale, rather than one for all.
    many_zeros: bool,
}

struct CompactOperands {
    coded: Coded,
    /// For 4-bit weights that are decoded in registers, the row's sum over each run of depths that shares a scale. `None` if
    /// the row is not [even](is_even).
    row_sums: Option<*const f32>,
    /// The rows, and the decoded panels.
    decoded: FloatOperands<'static>,
}

/// The product, unless its epilogue has to run apart. The left-hand side is dense.
pub fn prepare(machine: &Machine, request: &Request<'_>, weights: Weights) -> Option<Box<dyn Kernel>> {
    let epilogue = Epilogue::new(machine.tier, request, 1)?;
    // The depth of 4-bit weights may be padded beyond the rows'.
    let depth = *request.operands[0].layout.shape.last()?;
    let panels = Panels { depth, ..weights.panels };
    let rows = request.results[0].count() / panels.columns;
    let has_full_width = panels.width == machine.tier.lanes() * machine.tier.tile_vectors();
    let decodes_in_registers = rows == 1 && has_full_width && depth == weights.panels.depth;
    let compact = Compact {
        tier: machine.tier,
        weights,
        // What has just been decoded is in the cache.
        floats: Floats::contiguous(machine, panels, rows).uncached(false),
        direct_panels: if decodes_in_registers { panels.columns / panels.width } else { 0 },
        group_panels: group_panels(machine, &panels),
        many_zeros: matches!(weights.coding, Coding::Nibbles { .. }) && request.operands[3].layout.rank() > 0,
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

/// Whether a row's elements are finite and of much the same size, so that it may be multiplied by bare nibbles.
///
/// The zero point is then taken out of a whole sum. An element whose weight is 0 still leaves its rounding error there, which
/// must be small beside the other elements. Sizes are compared by their exponents, whose mean a few outliers hardly move.
fn is_even(row: &[f32]) -> bool {
    /// An element that is 2^14 times the usual size leaves an error of about a hundredth of one usual term.
    const MOST_EXPONENT_ABOVE_MEAN: u64 = 14;
    /// That of 2^96. Larger elements could overflow while their nibbles are raised.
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
        match self.weights.coding {
            Coding::Nibbles { run } if self.direct_panels > 0 => {
                [(size_of::<f32>() * self.weights.panels.depth / run).next_multiple_of(LINE_BYTES), LINE_BYTES]
            }
            _ => [0, 0],
        }
    }

    fn coded(&self, memory: Memory<'_>) -> Coded {
        let parameter =
            |position| memory.inputs.get(position).map_or(std::ptr::null_mut(), |bytes: &crate::Bytes| bytes.pointer());
        Coded {
            weights: self.weights,
            start: memory.inputs[1].pointer(),
            scales: parameter(2),
            zeros: parameter(3),
            many_zeros: self.many_zeros,
        }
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
        if let Coding::Nibbles { run } = self.weights.coding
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
        if self.direct_panels == panels.count() {
            return 0;
        }
        (size_of::<f32>() * panels.start(self.group_panels)).next_multiple_of(LINE_BYTES)
    }

    unsafe fn pack_group(&self, memory: Memory<'_>, group: Range<usize>) {
        let panels = self.floats.panels();
        let coded = self.coded(memory);
        let decoded = self.decoded_start(memory, group.start);
        for panel in group.start.max(self.direct_panels)..group.end {
            // SAFETY: the coded weights are the call's, and the room is this thread's and holds a whole group.
            unsafe {
                decode::expand(self.tier, &coded, panel, panels.depth, decoded.wrapping_add(panels.start(panel)))
            };
        }
    }

    fn operands(&self, memory: Memory<'_>, block: BlockStart) -> CompactOperands {
        let depth = self.floats.panels().depth;
        let left = memory.inputs[0].pointer::<f32>().wrapping_add(block.row * depth);
        let [sums, evenness] = memory.shared.split(self.area_bytes());
        // SAFETY: where there is such an area, `pack_shared` has written it.
        let is_even = evenness.length > 0 && unsafe { *evenness.pointer::<bool>() };
        CompactOperands {
            coded: self.coded(memory),
            row_sums: is_even.then_some(sums.pointer::<f32>().cast_const()),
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
        if strip.panels.start < self.direct_panels {
            // SAFETY: the product has one row, and this is a full panel of the tier's width. The caller vouches for the
            // row and the target, and `pack_shared` has written the row's sums.
            unsafe { decode::multiply_row(self.tier, &operands.coded, operands.decoded.left, operands.row_sums, strip) }
        } else {
            // SAFETY: `pack_group` has decoded these panels, and the caller vouches for the rows and the target.
            unsafe { self.floats.multiply(&operands.decoded, strip) }
        }
    }
}
