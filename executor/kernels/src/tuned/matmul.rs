//! Batched `f32` matrix products, with packed weights or any strided right-hand side.

use oarlock_ir::DType;

use super::chain::Target;
use super::epilogue::Epilogue;
use super::gemm::{Block, Gemm, Grid, even_part};
use super::panels::Panels;
use super::tiles::Rows;
use super::walk::{Axes, Axis, share, share_by};
use crate::{Call, Error, Kernel, Layout, Machine, Request};

/// A right-hand side that has to be packed on every run.
struct Unpacked {
    /// Its distinct matrices.
    matrices: Axes<1>,
    strides: [usize; 2],
    chunks: usize,
}

struct MatMul {
    gemm: Gemm,
    /// The strides of the left-hand side, and of the packed right-hand side.
    batch: Axes<2>,
    rows: Axis<2>,
    grid: Grid,
    chunks: usize,
    unpacked: Option<Unpacked>,
    epilogue: Epilogue,
}

/// Splits the last two axes off, as NumPy does: a vector is a row on the left, and a column on the right.
pub fn split_matrix(layout: &Layout, is_left: bool) -> (Layout, [(usize, usize); 2]) {
    let (mut batch, mut axes) = (layout.clone(), layout.axes().rev());
    let (last, before) = (axes.next().unwrap_or((1, 0)), axes.next());
    batch.shape.truncate(layout.rank().saturating_sub(2));
    batch.strides.truncate(batch.shape.len());
    (batch, if is_left || before.is_some() { [before.unwrap_or((1, 0)), last] } else { [last, (1, 0)] })
}

/// The product of two operands, unless its epilogue has to run apart.
pub fn prepare(machine: &Machine, request: &Request<'_>, packed: Option<Panels>) -> Option<Box<dyn Kernel>> {
    let (left, right) = (request.operands[0].layout, request.operands[1].layout);
    let ((left_batch, [(rows, row_stride), (depth, _)]), (mut right_batch, [down, across])) =
        (split_matrix(left, true), split_matrix(right, false));
    let epilogue = Epilogue::new(machine.tier, request, usize::from(right.rank() > 1))?;
    let panels = packed.unwrap_or_else(|| Panels::new(machine.tier, depth, across.0));

    // A matrix that is only repeated is packed once.
    right_batch
        .shape
        .iter_mut()
        .zip(&right_batch.strides)
        .for_each(|(length, &stride)| *length = if stride == 0 { 1 } else { *length });
    let rank = left_batch.rank().max(right_batch.rank());
    let packed_strides = Layout::dense(DType::F32, &right_batch.shape).broadcast_strides(rank);
    let axes = request.results[0].shape[..rank].iter().zip(left_batch.broadcast_strides(rank)).zip(packed_strides);
    let batch = axes.map(|((&length, left), right)| Axis {
        length,
        strides: [left, right.wrapping_mul(panels.size())].map(|stride| stride as isize),
    });
    let mut batch = Axes::new(batch.chain([Axis { length: rows, strides: [row_stride as isize, 0] }]));
    let rows = if batch.inner_strides()[1] == 0 { batch.pop() } else { Axis::UNIT };

    let unpacked = packed.is_none().then(|| {
        let matrices = Axes::over(&right_batch.shape, &[&right_batch.strides]);
        let chunks =
            machine.chunks(matrices.count() * panels.count(), matrices.count().saturating_mul(panels.size()) / 2);
        Unpacked { matrices, strides: [down.1, across.1], chunks }
    });
    let grid = Grid::new(machine, batch.count(), rows.length, &panels);
    let chunks = machine
        .chunks(batch.count() * grid.count(), (batch.count() * rows.length.max(8)).saturating_mul(panels.size()) / 50);
    let gemm = Gemm::plain(machine, panels, rows.length.div_ceil(grid.row_parts));
    // Weights were last used a whole run ago.
    let gemm = if packed.is_some() && rows.length <= gemm.block_rows { gemm.streaming(true) } else { gemm };
    Some(Box::new(MatMul { gemm, batch, rows, grid, chunks, unpacked, epilogue }))
}

impl Kernel for MatMul {
    fn scratch(&self) -> usize {
        self.unpacked
            .as_ref()
            .map_or(0, |unpacked| self.gemm.panels.size().saturating_mul(4 * unpacked.matrices.count()))
    }

    fn works_in_place(&self, input: usize) -> bool {
        self.gemm.writes_once() && self.epilogue.reads_once(input)
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let (left, mut right, output, panels) = (call.inputs[0], call.inputs[1], call.outputs[0], &self.gemm.panels);
        if let Some(Unpacked { matrices, strides, chunks }) = &self.unpacked {
            let source = std::mem::replace(&mut right, call.scratch);
            call.crew.parallel_for(*chunks, |chunk, _| {
                for task in share(matrices.count() * panels.count(), chunk, *chunks) {
                    let (matrix, panel) = (task / panels.count(), task % panels.count());
                    let from = source
                        .pointer::<f32>()
                        .wrapping_offset(matrices.locate(matrix).0[0])
                        .wrapping_add(panel * panels.width * strides[1]);
                    // SAFETY: the panel is within the operand, and has its own place in the scratch space.
                    unsafe {
                        panels.pack(
                            from,
                            *strides,
                            0..panels.depth,
                            panel..panel + 1,
                            right.pointer::<f32>().add(matrix * panels.size()),
                        )
                    }
                }
            });
        }
        let (epilogue, Grid { row_parts, panel_parts }, halt) = (self.epilogue.bind(call.inputs), self.grid, call.halt);
        let (row_stride, group) = (self.rows.strides[0] as usize, if self.rows.length == 1 { 4 } else { 1 });
        call.crew.parallel_for(self.chunks, |chunk, _| {
            for task in share(self.batch.count() * self.grid.count(), chunk, self.chunks) {
                let (matrix, part) = (task / self.grid.count(), task % self.grid.count());
                let (offsets, rows) =
                    (self.batch.locate(matrix).0, share_by(self.rows.length, 6, part / panel_parts, row_parts));
                let step = even_part(rows.len(), self.gemm.block_rows).next_multiple_of(6);
                for row in halt.cut(rows.clone().step_by(step)) {
                    let (first, columns) = (matrix * self.rows.length + row, panels.columns);
                    let start = output.pointer::<f32>().wrapping_add(first * columns);
                    let block = Block {
                        left: left.pointer::<f32>().wrapping_offset(offsets[0]).wrapping_add(row * row_stride),
                        rows: Rows::Strided(row_stride),
                        right: right.pointer::<f32>().wrapping_offset(offsets[1]),
                        panels: share_by(panels.count(), group, part % panel_parts, panel_parts),
                        target: Target { start, row_stride: columns, rows: step.min(rows.end - row), columns },
                        epilogue: Some((&epilogue, first, 0)),
                    };
                    // SAFETY: the block is within the operands, and no other task has these rows and panels.
                    unsafe { self.gemm.multiply(&block) }
                }
            }
        });
        Ok(())
    }
}
