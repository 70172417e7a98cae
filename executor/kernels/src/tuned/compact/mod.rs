//! Products with weights that stay in 16 or 4 bits.
//!
//! One row is bound by memory, and decodes each weight as it uses it. More rows decode a few panels at a time into
//! scratch space, and give those to the `f32` product.

mod decode;
mod weights;

use std::ops::Range;

pub use weights::{Coding, Weights};

use super::chain::Target;
use super::epilogue::{Bound, Epilogue};
use super::gemm::{Block, Gemm, even_part};
use super::panels::Panels;
use super::tiles::{Rows, Strip};
use super::walk::share;
use crate::halt::Halt;
use crate::{Call, Error, Kernel, Machine, Request, Tier};
use decode::Coded;

struct Product {
    tier: Tier,
    weights: Weights,
    gemm: Gemm,
    rows: usize,
    /// The distance between the rows of the left-hand side.
    row_stride: usize,
    /// Whether there is a zero point for each scale, rather than one for all.
    many_zeros: bool,
    /// How many panels are decoded at once, and the bytes of scratch space that takes.
    group: usize,
    group_bytes: usize,
    chunks: usize,
    threads: usize,
    epilogue: Epilogue,
}

/// The product, unless its epilogue has to run apart. The left-hand side is dense.
pub fn prepare(machine: &Machine, request: &Request<'_>, weights: Weights) -> Option<Box<dyn Kernel>> {
    let depth = *request.operands[0].layout.shape.last()?;
    let panels = Panels { depth, ..weights.panels };
    let rows = request.results[0].count() / panels.columns;
    let group = (machine.caches[1] / 16 / (depth * panels.width).max(1)).clamp(2, 16).min(panels.count());
    let chunks = machine.chunks(panels.count(), rows.max(4).saturating_mul(panels.size()) / 50);
    Some(Box::new(Product {
        tier: machine.tier,
        weights,
        gemm: Gemm::plain(machine, panels, rows).streaming(false),
        rows,
        row_stride: depth,
        many_zeros: matches!(weights.coding, Coding::Nibbles { .. }) && request.operands[3].layout.rank() > 0,
        group,
        group_bytes: (4 * group * depth * panels.width).next_multiple_of(64),
        chunks,
        threads: if chunks > 1 { machine.threads } else { 1 },
        epilogue: Epilogue::new(machine.tier, request, 1)?,
    }))
}

impl Product {
    fn sums_bytes(&self) -> usize {
        match self.weights.coding {
            Coding::Nibbles { block } => (4 * self.weights.panels.depth / block).next_multiple_of(64),
            _ => 0,
        }
    }

    /// How many panels, from the first, one row can decode as it goes.
    fn direct_panels(&self) -> usize {
        let (panels, (lanes, vectors)) = (&self.weights.panels, self.tier.tile());
        let is_regular = self.rows == 1 && panels.width == lanes * vectors && panels.depth == self.gemm.panels.depth;
        if is_regular { panels.columns / panels.width } else { 0 }
    }

    /// # Safety
    /// The operands are those that it was prepared for, and no other thread has these panels of the target.
    unsafe fn one_row(
        &self,
        coded: &Coded,
        (left, sums): (*const f32, *const f32),
        target: Target,
        panels: Range<usize>,
        bound: &Bound<'_>,
    ) {
        let span = self.gemm.panels.span(panels.clone());
        for (panel, columns) in panels.map(|panel| (panel, self.gemm.panels.span(panel..panel + 1))) {
            let strip = Strip {
                tier: self.tier,
                left,
                rows: Rows::Strided(0),
                pieces: &[],
                right: std::ptr::null(),
                panel_stride: 0,
                target: Target { start: target.start.wrapping_add(columns.start), columns: columns.len(), ..target },
                accumulates: false,
                finish: &bound.finish,
                origin: (0, columns.start),
                ahead: std::ptr::null(),
                ahead_step: 0,
            };
            // SAFETY: passed on to the caller. The panel is a full one.
            unsafe { decode::multiply_row(self.tier, coded, panel, sums, &strip) }
        }
        // SAFETY: as above.
        unsafe {
            bound.complete(Target { start: target.start.add(span.start), columns: span.len(), ..target }, 0, span.start)
        }
    }

    /// # Safety
    /// As for `one_row`, and `room` is this thread's own scratch space for a group.
    unsafe fn many_rows(
        &self,
        coded: &Coded,
        (left, room): (*const f32, *mut f32),
        target: Target,
        panels: Range<usize>,
        bound: &Bound<'_>,
        halt: Halt<'_>,
    ) {
        let (layout, step) = (&self.gemm.panels, even_part(self.rows, self.gemm.block_rows).next_multiple_of(6));
        for first in halt.cut(panels.clone().step_by(self.group)) {
            let group = first..panels.end.min(first + self.group);
            // Where the whole matrix would start, if the group lay in it.
            let right = room.wrapping_sub(layout.locate(first).0);
            for panel in group.clone() {
                // SAFETY: the group's panels fit the room.
                unsafe {
                    decode::expand(self.tier, coded, panel, layout.depth, right.wrapping_add(layout.locate(panel).0))
                }
            }
            for row in (0..self.rows).step_by(step) {
                let block = Block {
                    left: left.wrapping_add(row * self.row_stride),
                    rows: Rows::Strided(self.row_stride),
                    right,
                    panels: group.clone(),
                    target: Target {
                        start: target.start.wrapping_add(row * layout.columns),
                        rows: step.min(self.rows - row),
                        ..target
                    },
                    epilogue: Some((bound, row, 0)),
                };
                // SAFETY: passed on to the caller.
                unsafe { self.gemm.multiply(&block) }
            }
        }
    }
}

impl Kernel for Product {
    fn scratch(&self) -> usize {
        let decodes = self.direct_panels() < self.weights.panels.count();
        self.sums_bytes() + if decodes { self.threads * self.group_bytes } else { 0 }
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let (inputs, output, scratch, halt) = (call.inputs, call.outputs[0], call.scratch, call.halt);
        let (direct, columns, bound) = (self.direct_panels(), self.weights.panels.columns, self.epilogue.bind(inputs));
        if let (Coding::Nibbles { block }, 1..) = (self.weights.coding, direct) {
            let blocks = call.scratch::<f32>().iter_mut().zip(call.input::<f32>(0).chunks_exact(block));
            blocks.for_each(|(sum, values)| *sum = values.iter().sum());
        }
        call.crew.parallel_for(self.chunks, |chunk, member| {
            let parameter =
                |position: usize| inputs.get(position).map_or(std::ptr::null_mut(), |bytes| bytes.pointer());
            let (weights, many_zeros, left) = (self.weights, self.many_zeros, inputs[0].pointer::<f32>());
            let coded =
                Coded { weights, start: inputs[1].pointer(), scales: parameter(2), zeros: parameter(3), many_zeros };
            let target = Target { start: output.pointer(), row_stride: columns, rows: self.rows, columns };
            let panels = share(self.weights.panels.count(), chunk, self.chunks);
            let (split, member) = (direct.clamp(panels.start, panels.end), member.min(self.threads - 1));
            let room = scratch.pointer::<u8>().wrapping_add(self.sums_bytes() + member * self.group_bytes);
            // SAFETY: the operands have the layouts that were prepared for, and each chunk has its own panels.
            unsafe {
                if panels.start < split {
                    self.one_row(&coded, (left, scratch.pointer()), target, panels.start..split, &bound);
                }
                self.many_rows(&coded, (left, room.cast()), target, split..panels.end, &bound, halt);
            }
        });
        Ok(())
    }
}
