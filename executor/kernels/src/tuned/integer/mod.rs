//! Exact products of 8-bit matrices.
//!
//! The left-hand side is made unsigned and the right-hand side signed, by moving their zero points with them. The zero
//! points are then taken out of the raw products through each row's and each column's sum.

mod dot;
mod quantize;

use std::ops::Range;

use oarlock_ir::DType;

use dot::{Instructions, Strip};
pub use quantize::prepare_quantize;

use super::chain::Target;
use super::epilogue::Epilogue;
use super::gemm::{COMPLETED_COLUMNS, Grid, even_part};
use super::panels::Panels;
use super::walk::{Axes, share, share_by};
use crate::{Call, Error, Kernel, Layout, Machine, Request, Tier};

/// A right-hand side: panels in which each column has a few consecutive depths side by side, then the columns' sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Weights {
    instructions: Instructions,
    /// Its depth is padded to whole groups.
    panels: Panels,
    pub depth: usize,
    pub columns: usize,
    unsigned: bool,
}

impl Weights {
    pub fn new(tier: Tier, dtype: DType, shape: &[usize]) -> Option<Self> {
        let (&[depth @ (1..), columns @ (1..)], instructions) = (shape, Instructions::best(tier)) else { return None };
        let (lanes, vectors) = instructions.tile();
        // Every panel is full, so that there is one kind of tile.
        let panels = Panels {
            depth: depth.next_multiple_of(4),
            columns: columns.next_multiple_of(lanes * vectors),
            width: lanes * vectors,
            lanes,
        };
        Some(Self { instructions, panels, depth, columns, unsigned: dtype == DType::U8 })
    }

    /// The layout for faster instructions, if `all` finds that every weight passes the test that they need.
    pub fn narrowed(self, all: impl FnOnce(&dyn Fn(&[u8]) -> bool) -> bool) -> Self {
        let Some((instructions, most)) = self.instructions.for_small_weights() else { return self };
        let size = |&weight: &u8| moved(weight, self.unsigned).cast_signed().unsigned_abs();
        if all(&|weights| weights.iter().map(size).max() <= Some(most)) { Self { instructions, ..self } } else { self }
    }

    pub fn bytes(&self) -> usize {
        self.panels.size() + 4 * self.panels.columns
    }

    /// Packs whole rows, from number `first` on, which must come in order.
    pub fn pack(&self, first: usize, rows: &[u8], target: &mut [u8]) {
        if first == 0 {
            target.fill(0);
        }
        let (Panels { depth, width, .. }, group, flip) =
            (self.panels, self.instructions.group(), if self.unsigned { 0x80 } else { 0 });
        let (panels, sums) = target.split_at_mut(self.panels.size());
        let sums: &mut [i32] = bytemuck::cast_slice_mut(sums);
        for (row, values) in (first..).zip(rows.chunks_exact(self.columns)) {
            sums.iter_mut()
                .zip(values)
                .for_each(|(sum, &value)| *sum = sum.wrapping_add((value ^ flip).cast_signed().into()));
            for (panel, values) in panels.chunks_exact_mut(depth * width).zip(values.chunks(width)) {
                let slots = panel[row / group * group * width..].chunks_exact_mut(group);
                slots.zip(values).for_each(|(slot, &value)| slot[row % group] = value ^ flip);
            }
        }
    }
}

struct Product {
    tier: Tier,
    weights: Weights,
    is_packed: bool,
    rows: usize,
    signed: bool,
    /// Which zero point each row has.
    left_zeros: Axes<1>,
    /// Absent if the result is the integers themselves.
    epilogue: Option<Epilogue>,
    block_rows: usize,
    grid: Grid,
}

/// The product with one right-hand matrix, unless its epilogue has to run apart.
pub fn prepare(machine: &Machine, request: &Request<'_>, packed: Option<Weights>) -> Option<Box<dyn Kernel>> {
    let [left, right] = [0, 1].map(|operand| request.operands[operand].layout);
    let weights = packed.or_else(|| Weights::new(machine.tier, right.dtype, &right.shape))?;
    let epilogue = Epilogue::new(machine.tier, request, 1)?;
    let rows = request.results[0].count() / weights.columns;
    // Integers go about three times as fast as floats.
    let grid = Grid::new(machine, 1, rows, &Panels { depth: weights.panels.depth.div_ceil(3), ..weights.panels });
    let mut zeros = request.operands[2].layout.clone();
    if zeros.rank() == 1 && left.rank() > 1 {
        zeros = Layout::dense(zeros.dtype, &[zeros.count(), 1]);
    }
    let mut product = Product {
        tier: machine.tier,
        weights,
        is_packed: packed.is_some(),
        rows,
        signed: left.dtype == DType::I8,
        left_zeros: Axes::over(&left.shape[..left.rank() - 1], &[&zeros.broadcast_strides(left.rank())]),
        epilogue: request.op.epilogue().map(|_| epilogue.without_finish(request)),
        block_rows: 0,
        grid,
    };
    product.block_rows = (machine.caches[1] / 2 / product.row_bytes()).clamp(12, 264) / 6 * 6;
    Some(Box::new(product))
}

impl Product {
    /// One prepared row of the left-hand side.
    fn row_bytes(&self) -> usize {
        (self.weights.panels.depth * 4 / self.weights.instructions.group()).next_multiple_of(64)
    }

    /// The bytes of the prepared rows, of their terms, of the columns' zero points, and of weights packed here.
    fn areas(&self) -> [usize; 4] {
        let weights = if self.is_packed { 0 } else { self.weights.bytes() };
        [self.rows * self.row_bytes(), 8 * self.rows, 4 * self.weights.panels.columns, weights]
            .map(|bytes| bytes.next_multiple_of(64))
    }
}

/// A zero point as it is once its matrix has the sign that the instructions want.
fn moved(zero: u8, flip: bool) -> u8 {
    zero ^ if flip { 0x80 } else { 0 }
}

impl Kernel for Product {
    fn scratch(&self) -> usize {
        self.areas().iter().sum()
    }

    fn chunks(&self) -> usize {
        self.grid.count()
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let (Weights { instructions, panels, depth, columns, unsigned }, areas, row_bytes) =
            (self.weights, self.areas(), self.row_bytes());
        let (scratch, output, mut right, halt) = (call.scratch, call.outputs[0], call.input::<u8>(1), call.halt);
        let (left, left_zeros, right_zeros) = (call.input::<u8>(0), call.input::<u8>(2), call.input::<u8>(3));
        let (prepared, row_terms) = (scratch.part(0, areas[0]), scratch.part(areas[0], areas[1]));
        let rest = scratch.part(areas[0] + areas[1], areas[2] + areas[3]);
        // SAFETY: this part of the scratch space is used through these slices alone.
        let (zeros, own) = unsafe { std::slice::from_raw_parts_mut(rest.start, rest.length) }.split_at_mut(areas[2]);
        if !self.is_packed {
            self.weights.pack(0, right, &mut own[..self.weights.bytes()]);
            right = &own[..self.weights.bytes()];
        }
        let zeros: &mut [i32] = &mut bytemuck::cast_slice_mut(zeros)[..panels.columns];
        let given = right_zeros.iter().cycle().map(|&zero| i32::from(moved(zero, unsigned).cast_signed()));
        zeros.iter_mut().zip(given).for_each(|(slot, zero)| *slot = zero);
        let (zeros, sums): (&[i32], &[i32]) = (zeros, bytemuck::cast_slice(&right[panels.size()..]));

        let chunks = self.grid.count().min(self.rows * depth / 16384).max(1);
        call.crew.parallel_for(chunks, |chunk, _| {
            for row in share(self.rows, chunk, chunks) {
                let zero = i32::from(moved(left_zeros[self.left_zeros.locate(row).0[0] as usize], self.signed));
                // SAFETY: each row has its own place in both areas.
                unsafe {
                    let to = std::slice::from_raw_parts_mut(prepared.pointer::<u8>().add(row * row_bytes), row_bytes);
                    let sum = dot::prepare_row(
                        self.tier,
                        instructions.group(),
                        &left[row * depth..][..depth],
                        moved(0, self.signed),
                        to,
                    );
                    *row_terms.pointer::<[i32; 2]>().add(row) =
                        [zero.wrapping_neg(), zero.wrapping_mul(depth as i32).wrapping_sub(sum)];
                }
            }
        });

        let (epilogue, Grid { row_parts, panel_parts }) =
            (self.epilogue.as_ref().map(|epilogue| epilogue.bind(call.inputs)), self.grid);
        call.crew.parallel_for(self.grid.count(), |part, _| {
            let rows = share_by(self.rows, 6, part / panel_parts, row_parts);
            let step = even_part(rows.len(), self.block_rows).next_multiple_of(6);
            for row in halt.cut(rows.clone().step_by(step)) {
                let (span, count) =
                    (panels.span(share(panels.count(), part % panel_parts, panel_parts)), step.min(rows.end - row));
                let block = |span: Range<usize>| {
                    let start = output.pointer::<f32>().wrapping_add(row * columns + span.start);
                    Target { start, row_stride: columns, rows: count, columns: span.end.min(columns) - span.start }
                };
                for first in span.clone().step_by(COMPLETED_COLUMNS) {
                    let group = first..span.end.min(first + COMPLETED_COLUMNS);
                    for column in group.clone().step_by(panels.width) {
                        let strip = Strip {
                            left: prepared.pointer::<u8>().wrapping_add(row * row_bytes),
                            row_bytes,
                            row_terms: row_terms.pointer::<[i32; 2]>().wrapping_add(row),
                            right: right[column * panels.depth..].as_ptr(),
                            groups: panels.depth / instructions.group(),
                            column_terms: [sums[column..].as_ptr(), zeros[column..].as_ptr()],
                            target: block(column..column + panels.width),
                            as_floats: epilogue.is_some(),
                        };
                        // SAFETY: the strip is within the operands, and no other part has these rows and this panel.
                        unsafe { instructions.multiply(&strip) }
                    }
                    if let Some(epilogue) = &epilogue {
                        // SAFETY: as above.
                        unsafe { epilogue.complete(block(group), row, first) }
                    }
                }
            }
        });
        Ok(())
    }
}
