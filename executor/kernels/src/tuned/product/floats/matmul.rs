//! Batched `f32` matmuls, with packed weights or any strided right-hand side.

use oarlock_ir::DType;

use super::{FloatOperands, Floats};
use crate::tuned::epilogue::Epilogue;
use crate::tuned::product::driver::{self, BlockStart, Blocking, Memory, Packer};
use crate::tuned::product::grid::SINGLE_ROW_PANELS;
use crate::tuned::product::{Grid, MicroKernel, Panels, Strides};
use crate::tuned::walk::{Axes, Axis, share};
use crate::{Call, Kernel, Layout, Machine, Request};

/// A tensor as a batch of matrices.
pub struct Matrices {
    pub batch: Layout,
    pub rows: usize,
    pub columns: usize,
    pub strides: Strides,
}

impl Matrices {
    /// Splits the last two axes off. A vector is one row, as on the left of NumPy's product.
    pub fn new(layout: &Layout) -> Self {
        let mut batch = layout.clone();
        let columns = batch.shape.pop().unwrap_or(1);
        let rows = batch.shape.pop().unwrap_or(1);
        let column = batch.strides.pop().unwrap_or(0);
        let row = batch.strides.pop().unwrap_or(0);
        Self { batch, rows, columns, strides: Strides { row, column } }
    }

    /// Splits the last two axes off. A vector is one column, as on the right of NumPy's product.
    fn on_the_right(layout: &Layout) -> Self {
        let matrices = Self::new(layout);
        if layout.rank() > 1 {
            return matrices;
        }
        Self {
            rows: matrices.columns,
            columns: 1,
            strides: Strides { row: matrices.strides.column, column: 0 },
            ..matrices
        }
    }
}

/// A right-hand side that has to be packed on every run.
struct Unpacked {
    /// Its distinct matrices.
    matrices: Axes<1>,
    strides: Strides,
    chunks: usize,
}

struct MatMul {
    floats: Floats,
    /// The batch, with the strides of the left-hand side and of the packed right-hand side.
    batch: Axes<2>,
    /// The distance between the rows of the left-hand side.
    row_stride: usize,
    unpacked: Option<Unpacked>,
}

/// The product of two operands, unless its epilogue has to run apart.
pub fn prepare(machine: &Machine, request: &Request<'_>, packed: Option<Panels>) -> Option<Box<dyn Kernel>> {
    /// Packing is a strided copy, at about two elements a nanosecond.
    const PACKED_A_NANOSECOND: usize = 2;
    let has_columns = request.operands[1].layout.rank() > 1;
    let epilogue = Epilogue::new(machine.tier, request, usize::from(has_columns))?;
    let left = Matrices::new(request.operands[0].layout);
    let mut right = Matrices::on_the_right(request.operands[1].layout);
    let panels = packed.unwrap_or_else(|| Panels::new(machine.tier, left.columns, right.columns));

    // A matrix that is only repeated is packed once.
    for (length, &stride) in right.batch.shape.iter_mut().zip(&right.batch.strides) {
        if stride == 0 {
            *length = 1;
        }
    }
    let mut batch = batch_and_rows(&request.results[0], &left, &right.batch.shape, &panels);
    // Products that share their right-hand side have merged with the rows into one taller product.
    let rows = if batch.inner_strides()[1] == 0 { batch.pop() } else { Axis::UNIT };

    let unpacked = packed.is_none().then(|| {
        let matrices = Axes::over(&right.batch.shape, &[&right.batch.strides]);
        let nanoseconds = matrices.count().saturating_mul(panels.size()) / PACKED_A_NANOSECOND;
        let chunks = machine.chunks(matrices.count() * panels.count(), nanoseconds);
        Unpacked { matrices, strides: right.strides, chunks }
    });
    let products = batch.count();
    let grid = Grid::new(machine, products, rows.length, &panels);
    let mut floats = Floats::contiguous(machine, panels, rows.length.div_ceil(grid.row_parts));
    if packed.is_some() {
        floats = floats.for_weights(rows.length);
    }
    let blocking = Blocking {
        products,
        rows: rows.length,
        grid,
        panel_unit: if rows.length == 1 { SINGLE_ROW_PANELS } else { 1 },
        chunks: machine.chunks(products * grid.count(), Grid::nanoseconds(products, rows.length, &panels)),
        block_rows: floats.block_rows(),
        group_panels: None,
    };
    let matmul = MatMul { floats, batch, row_stride: rows.strides[0] as usize, unpacked };
    Some(driver::prepare(machine, matmul, blocking, epilogue))
}

/// The axes of the batch and then the rows, with the strides of the left-hand side and of the packed right-hand side.
fn batch_and_rows(result: &Layout, left: &Matrices, right_batch: &[usize], panels: &Panels) -> Axes<2> {
    let rank = left.batch.rank().max(right_batch.len());
    let left_strides = left.batch.broadcast_strides(rank);
    let right_strides = Layout::dense(DType::F32, right_batch).broadcast_strides(rank);
    let batch = (0..rank).map(|axis| Axis {
        length: result.shape[axis],
        strides: [left_strides[axis] as isize, right_strides[axis].wrapping_mul(panels.size()) as isize],
    });
    Axes::new(batch.chain([Axis { length: left.rows, strides: [left.strides.row as isize, 0] }]))
}

impl Packer for MatMul {
    type Kernel = Floats;

    fn micro_kernel(&self) -> &Floats {
        &self.floats
    }

    fn shared_bytes(&self) -> usize {
        let matrices = self.unpacked.as_ref().map_or(0, |unpacked| unpacked.matrices.count());
        self.floats.panels().size().saturating_mul(size_of::<f32>() * matrices)
    }

    fn pack_shared(&self, call: &Call<'_>) {
        let Some(Unpacked { matrices, strides, chunks }) = &self.unpacked else { return };
        let Call { inputs, scratch, .. } = *call;
        let panels = self.floats.panels();
        call.crew.parallel_for(*chunks, |chunk, _| {
            for task in share(matrices.count() * panels.count(), chunk, *chunks) {
                let matrix = task / panels.count();
                let panel = task % panels.count();
                let [offset] = matrices.offsets(matrix);
                let from = inputs[1].pointer::<f32>().wrapping_offset(offset);
                let from = from.wrapping_add(panel * panels.width * strides.column);
                let to = scratch.pointer::<f32>().wrapping_add(matrix * panels.size());
                // SAFETY: the panel lies within the operand, and has its own place in the scratch space.
                unsafe { panels.pack(from, *strides, 0..panels.depth, panel..panel + 1, to) };
            }
        });
    }

    #[inline]
    fn operands(&self, memory: Memory<'_>, block: BlockStart) -> FloatOperands<'static> {
        let [left_offset, right_offset] = self.batch.offsets(block.product);
        let left = memory.inputs[0].pointer::<f32>().wrapping_offset(left_offset);
        let right = if self.unpacked.is_some() { memory.shared } else { memory.inputs[1] };
        FloatOperands::strided(
            left.wrapping_add(block.row * self.row_stride),
            self.row_stride,
            right.pointer::<f32>().wrapping_offset(right_offset),
        )
    }
}
