//! The ordinary convolution: one product for each group, of the [`Windows`] by its filters.

use oarlock_ir::geometry::Sweep;

use super::Tensors;
use super::weights::Filters;
use super::windows::{Task, WindowRows, Windows};
use crate::tuned::epilogue::{BoundEpilogue, Epilogue};
use crate::tuned::image::Image;
use crate::tuned::matrix::{MatrixMut, Position};
use crate::tuned::product::{Block, Grid, MicroKernel, Placed};
use crate::tuned::rooms::Rooms;
use crate::{Call, Error, Kernel, Machine};

struct Direct {
    windows: Windows,
    filters: Filters,
    /// Each thread's patch.
    rooms: Rooms<1>,
    epilogue: Epilogue,
}

fn is_pointwise(sweep: &Sweep) -> bool {
    sweep.taps == 1 && sweep.stride == 1 && sweep.before == 0 && sweep.output == sweep.input
}

/// Whether one window covers the whole input, as in an embedding of patches that are given as a batch.
fn is_one_window(sweep: &Sweep) -> bool {
    sweep.taps == sweep.input && sweep.dilation == 1 && sweep.before == 0 && sweep.output == 1
}

pub fn prepare(machine: &Machine, mut image: Image, filters: &Filters, epilogue: Epilogue) -> Box<dyn Kernel> {
    let sweeps = [image.slices, image.rows, image.columns];
    if sweeps.iter().all(is_pointwise) || sweeps.iter().all(is_one_window) {
        // The windows follow one another in memory, so the whole batch is one row, which can be cut anywhere.
        let output = image.output_pixels();
        let taps = image.taps();
        let columns = Sweep { input: output * taps, output, taps, stride: taps, ..Sweep::UNIT };
        image = Image { batch: 1, slices: Sweep::UNIT, rows: Sweep::UNIT, columns, ..image };
    }
    let pixels = image.rows.output * image.columns.output;
    let grid = Grid::new(machine, image.batch * filters.groups, pixels, &filters.panels);
    let windows = Windows::new(machine, image, filters, grid);
    let rooms = Rooms::new(machine, windows.chunks, [windows.patch_floats]);
    Box::new(Direct { windows, filters: *filters, rooms, epilogue })
}

impl Direct {
    /// # Safety
    /// The tensors, the rows and the epilogue must be of one call, in which no other thread has this task.
    unsafe fn multiply(&self, tensors: &Tensors, task: &Task, rows: &WindowRows<'_>, epilogue: &BoundEpilogue<'_>) {
        let Filters { inputs, outputs, panels, .. } = self.filters;
        let image = &self.windows.image;
        let pixel = image.output_pixel(task.number, task.rows.start, task.columns.start);
        let result = MatrixMut::dense(tensors.output.wrapping_add(pixel * image.outputs), task.pixels(), image.outputs);
        for group in task.groups.clone() {
            let channel = group * outputs;
            let block = Block {
                panels: task.panels.clone(),
                target: result.only_columns(channel..channel + outputs),
                epilogue: Some(Placed { epilogue, origin: Position { row: pixel, column: channel } }),
            };
            let operands = rows.operands(group * inputs, tensors.weights.wrapping_add(group * panels.size()));
            // SAFETY: the windows are within the input or the patch, and no other task has this part of the result.
            unsafe { block.multiply(rows.floats, &operands) };
        }
    }
}

impl Kernel for Direct {
    fn scratch(&self) -> usize {
        self.rooms.bytes()
    }

    fn works_in_place(&self, input: usize) -> bool {
        self.windows.in_place.passes() == 1 && self.epilogue.reads_once(input)
    }

    fn chunks(&self) -> usize {
        self.windows.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Call { scratch, halt, .. } = *call;
        let input = call.input::<f32>(0);
        let tensors = Tensors::of(call);
        let epilogue = self.epilogue.bind(call.inputs);
        call.crew.parallel_for(self.windows.chunks, |chunk, member| {
            let [patch] = self.rooms.areas(scratch, member);
            // SAFETY: each member has its own room.
            let patch = unsafe { patch.as_slice_mut() };
            for task in halt.cut(self.windows.tasks(chunk)) {
                // SAFETY: all are of this call, and each task is in one chunk.
                self.windows
                    .with_rows(input, &task, patch, |rows| unsafe { self.multiply(&tensors, &task, &rows, &epilogue) });
            }
        });
        Ok(())
    }
}
