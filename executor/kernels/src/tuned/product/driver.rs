//! Runs a whole matmul, in any element types: packs what must be packed, deals tasks to threads, and cuts each into
//! blocks.

use std::ops::Range;

use super::{Block, Grid, MicroKernel, Placed};
use crate::halt::Halt;
use crate::tuned::epilogue::{BoundEpilogue, Epilogue};
use crate::tuned::matrix::{MatrixMut, Position};
use crate::tuned::walk::{even_part, share, share_by};
use crate::{Bytes, Call, Error, Kernel, Machine};

/// Brings a matmul's operands into the forms that its micro-kernel reads.
pub trait Packer: Send + Sync + 'static {
    type Kernel: MicroKernel;

    fn micro_kernel(&self) -> &Self::Kernel;

    /// The bytes of scratch space that all threads read, which are a multiple of 64 if there is a room too.
    fn shared_bytes(&self) -> usize;

    /// Fills the shared scratch space, before any block is computed. It starts the call's scratch space.
    fn pack_shared(&self, call: &Call<'_>);

    /// The bytes of the room: scratch space in which each thread keeps one group of panels. A multiple of 64.
    fn room_bytes(&self) -> usize {
        0
    }

    /// Fills the room with a group of panels, before the blocks that use them.
    ///
    /// # Safety
    /// `memory` must be of a call on the layouts that were prepared for, with a room that no other thread uses.
    unsafe fn pack_group(&self, _memory: Memory<'_>, _panels: Range<usize>) {}

    /// Where the micro-kernel finds a block's operands.
    fn operands(&self, memory: Memory<'_>, block: BlockStart) -> <Self::Kernel as MicroKernel>::Operands<'static>;
}

/// What one thread of a run reads from.
#[derive(Clone, Copy)]
pub struct Memory<'a> {
    pub inputs: &'a [Bytes],
    pub shared: Bytes,
    pub room: Bytes,
}

/// Where a block starts.
#[derive(Clone, Copy)]
pub struct BlockStart {
    /// Which product of the batch.
    pub product: usize,
    pub row: usize,
    /// The first panel of the block's group.
    pub panel: usize,
}

/// How a batch of products is cut up.
pub struct Blocking {
    /// The products of the batch, whose results lie one after another.
    pub products: usize,
    /// The rows of each.
    pub rows: usize,
    pub grid: Grid,
    /// Tasks are cut at multiples of this many panels.
    pub panel_unit: usize,
    /// The chunks into which the tasks are gathered for the threads.
    pub chunks: usize,
    /// The most rows in a block.
    pub block_rows: usize,
    /// The most panels in a block, which is as many as the room holds. `None` if there is no room.
    pub group_panels: Option<usize>,
}

/// One thread's share of a product.
pub struct Task {
    /// Which product of the batch.
    pub product: usize,
    pub panels: Range<usize>,
    rows: Range<usize>,
    block_rows: usize,
}

impl Blocking {
    /// The task of this number, for tiles of so many rows and a product of so many panels.
    pub fn task(&self, number: usize, tile_rows: usize, panels: usize) -> Task {
        let grid = self.grid;
        let part = number % grid.count();
        let rows = share_by(self.rows, tile_rows, part / grid.panel_parts, grid.row_parts);
        Task {
            product: number / grid.count(),
            panels: share_by(panels, self.panel_unit, part % grid.panel_parts, grid.panel_parts),
            block_rows: even_part(rows.len(), self.block_rows).next_multiple_of(tile_rows),
            rows,
        }
    }
}

impl Task {
    /// The rows of each of its blocks.
    pub fn blocks(&self) -> impl Iterator<Item = Range<usize>> {
        self.rows.clone().step_by(self.block_rows).map(|row| row..self.rows.end.min(row + self.block_rows))
    }
}

struct Driver<P> {
    packer: P,
    blocking: Blocking,
    epilogue: Epilogue,
    /// One for each thread that may take part.
    rooms: usize,
}

/// The kernel of a matmul whose result is dense, with elements of four bytes.
pub fn prepare(machine: &Machine, packer: impl Packer, blocking: Blocking, epilogue: Epilogue) -> Box<dyn Kernel> {
    let rooms = machine.members(blocking.chunks);
    Box::new(Driver { packer, blocking, epilogue, rooms })
}

impl<P: Packer> Driver<P> {
    /// # Safety
    /// `memory`, `output` and the epilogue must be of one call on the layouts that were prepared for. No other thread
    /// may have this task or this room.
    unsafe fn run_task(
        &self,
        task: usize,
        memory: Memory<'_>,
        output: Bytes,
        epilogue: &BoundEpilogue<'_>,
        halt: Halt<'_>,
    ) {
        let kernel = self.packer.micro_kernel();
        let columns = kernel.panels().columns;
        let task = self.blocking.task(task, P::Kernel::TILE_ROWS, kernel.panels().count());
        let Task { product, ref panels, .. } = task;
        let panel_step = self.blocking.group_panels.unwrap_or(panels.len()).max(1);

        for panel in halt.cut(panels.clone().step_by(panel_step)) {
            let group = panel..panels.end.min(panel + panel_step);
            // SAFETY: the caller vouches for the memory, and that the room is this thread's.
            unsafe { self.packer.pack_group(memory, group.clone()) };
            for rows in halt.cut(task.blocks()) {
                let row = rows.start;
                let origin = Position { row: product * self.blocking.rows + row, column: 0 };
                let start = output.pointer::<f32>().wrapping_add(origin.row * columns);
                let block = Block {
                    panels: group.clone(),
                    target: MatrixMut::dense(start, rows.len(), columns),
                    epilogue: Some(Placed { epilogue, origin }),
                };
                let operands = self.packer.operands(memory, BlockStart { product, row, panel });
                // SAFETY: the block lies within the task, whose rows and panels no other task has, and its operands
                // have just been packed.
                unsafe { block.multiply(kernel, &operands) };
            }
        }
    }
}

impl<P: Packer> Kernel for Driver<P> {
    fn scratch(&self) -> usize {
        self.packer.shared_bytes().saturating_add(self.packer.room_bytes().saturating_mul(self.rooms))
    }

    fn works_in_place(&self, input: usize) -> bool {
        // With more passes, partial sums would overwrite the input before the epilogue reads it.
        self.packer.micro_kernel().passes() == 1 && self.epilogue.reads_once(input)
    }

    fn chunks(&self) -> usize {
        self.blocking.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        self.packer.pack_shared(call);

        let Call { inputs, outputs, scratch, halt, .. } = *call;
        let Blocking { products, grid, chunks, .. } = self.blocking;
        let epilogue = self.epilogue.bind(inputs);
        let shared = scratch.part(0, self.packer.shared_bytes());
        let room_bytes = self.packer.room_bytes();
        call.crew.parallel_for(chunks, |chunk, member| {
            let room = scratch.part(shared.length + member.min(self.rooms - 1) * room_bytes, room_bytes);
            for task in share(products * grid.count(), chunk, chunks) {
                // SAFETY: these are the call's ranges. Each task is in one chunk, and each member has its own room.
                unsafe { self.run_task(task, Memory { inputs, shared, room }, outputs[0], &epilogue, halt) }
            }
        });
        Ok(())
    }
}
