//! The transposed convolution, as a forward one.
//!
//! With a stride of `s`, the `s` results from one input's position to the next are its *phases*. Each phase is an
//! ordinary convolution of the input with every `s`-th tap. All phases across are the columns of one product, so that a
//! row of its result is a run of the real result's pixels. Each phase down, and along a volume's slices, is a product of
//! its own.
//!
//! Where phases have unequal numbers of taps, the shorter ones are filled up with zero weights. Zero times NaN or infinity
//! is NaN, which would reach results that the input has no real tap for. Such rows are computed again, without the fillers.

use oarlock_ir::geometry::Sweep;

use super::Tensors;
use super::weights::{Filters, Phases};
use super::windows::{Task, WindowRows, Windows};
use crate::tuned::epilogue::{BoundEpilogue, Epilogue};
use crate::tuned::image::{Image, Planar};
use crate::tuned::matrix::{Matrix, MatrixMut};
use crate::tuned::product::floats::TILE_ROWS;
use crate::tuned::product::{Block, Grid};
use crate::tuned::rooms::Rooms;
use crate::{Call, Error, Kernel, Machine};

struct Transposed {
    /// The real geometry. That of `windows` is the forward convolution's.
    image: Image,
    windows: Windows,
    filters: Filters,
    phases: Phases,
    /// Each thread's patch, and the sums of one product.
    rooms: Rooms<2>,
    epilogue: Epilogue,
}

/// One of a task's products.
struct Product<'a> {
    task: &'a Task,
    group: usize,
    phase_slice: usize,
    phase_down: usize,
    /// Its panels.
    weights: &'a [f32],
}

/// A tap of the forward convolution.
#[derive(Clone, Copy)]
struct Tap {
    slice: usize,
    within: Planar,
}

pub fn prepare(
    machine: &Machine,
    image: Image,
    filters: &Filters,
    phases: Phases,
    epilogue: Epilogue,
) -> Box<dyn Kernel> {
    let forward = |sweep: Sweep, taps: usize| {
        let output = (sweep.output + sweep.before).div_ceil(sweep.stride);
        Sweep { input: sweep.input, output, taps, before: taps - 1, ..Sweep::UNIT }
    };
    let slices = forward(image.slices, phases.slices.forward_taps());
    let batch = image.batch / image.slices.output * slices.output;
    let rows = forward(image.rows, phases.down.forward_taps());
    let columns = forward(image.columns, phases.across.forward_taps());

    // A row of sums is spread over the result whole, so only the pixels are split among threads.
    let pixels = rows.output * columns.output;
    let even = Grid::new(machine, batch * filters.groups, pixels, &filters.panels);
    let row_parts = even.count().min(pixels.div_ceil(2 * TILE_ROWS)).min(machine.threads.max(even.row_parts));
    let windows = Windows::new(
        machine,
        Image { batch, slices, rows, columns, ..image },
        filters,
        Grid { row_parts, panel_parts: 1 },
    );
    let sums = windows.rectangle.area() * filters.panels.columns;
    let rooms = Rooms::new(machine, windows.chunks, [windows.patch_floats, sums]);
    Box::new(Transposed { image, windows, filters: *filters, phases, rooms, epilogue })
}

impl Transposed {
    /// Writes a row of `sums` for each of the task's pixels.
    fn multiply(&self, product: &Product<'_>, input: &[f32], rows: &WindowRows<'_>, sums: &mut [f32]) {
        let task = product.task;
        let columns = self.filters.panels.columns;
        let sums = &mut sums[..task.pixels() * columns];
        let target = MatrixMut::dense(sums.as_mut_ptr(), task.pixels(), columns);
        let block = Block { panels: task.panels.clone(), target, epilogue: None };
        // SAFETY: the windows are within the input or the patch, the weights are whole panels, and the sums are ours.
        unsafe {
            block.multiply(rows.floats, &rows.operands(product.group * self.filters.inputs, product.weights.as_ptr()))
        };

        if self.phases.has_fillers() {
            for (index, row) in sums.chunks_exact_mut(columns).enumerate() {
                // One input that is not finite makes every sum of its row so, whatever the weights.
                if !row[0].is_finite() {
                    let down = task.rows.start + index / task.columns.len();
                    let across = task.columns.start + index % task.columns.len();
                    self.sum_real_taps(product, input, Planar { down, across }, row);
                }
            }
        }
    }

    /// Computes one pixel's row of sums again, without the fillers.
    #[cold]
    fn sum_real_taps(&self, product: &Product<'_>, input: &[f32], pixel: Planar, row: &mut [f32]) {
        let Filters { inputs, outputs, panels, .. } = self.filters;
        let forward_width = self.phases.across.forward_taps();
        let forward_height = self.phases.down.forward_taps();
        let image = &self.windows.image;
        let values = |Tap { slice, within }| {
            let offset = image.tap_offset(image.source_image(product.task.number, slice)?, pixel, within)?;
            Some(&input[offset + product.group * inputs..][..inputs])
        };
        for phase_across in 0..self.phases.across.stride {
            let phase = Planar { down: product.phase_down, across: phase_across };
            let slice_taps = |slice| self.phases.real_taps(phase).map(move |within| Tap { slice, within });
            let taps = || self.phases.slices.real_taps(product.phase_slice).flat_map(slice_taps);
            // These sums are rightly NaN, as most are in a large area of no data.
            if taps().filter_map(values).flatten().any(|value| value.is_nan()) {
                continue;
            }
            let end = (phase_across + 1) * outputs;
            let mut column = phase_across * outputs;
            while column < end {
                let panel = column / panels.width;
                let sums = &mut row[column..end.min((panel + 1) * panels.width)];
                sums.fill(0.0);
                for tap in taps() {
                    let line = tap.slice * forward_height + tap.within.down;
                    let first = panels.offset((line * forward_width + tap.within.across) * inputs, column);
                    let weight_rows = product.weights[first..].chunks(panels.stride(panel));
                    for (value, weights) in values(tap).into_iter().flatten().zip(weight_rows) {
                        for (sum, weight) in sums.iter_mut().zip(weights) {
                            *sum += value * weight;
                        }
                    }
                }
                column += sums.len();
            }
        }
    }

    /// Applies the epilogue to a product's sums, and writes those that the padding does not crop.
    ///
    /// # Safety
    /// The tensors and the epilogue must be of one call, in which no other thread has this product.
    unsafe fn spread(&self, product: &Product<'_>, sums: &[f32], tensors: &Tensors, epilogue: &BoundEpilogue<'_>) {
        let Image { slices, rows, columns, outputs, .. } = self.image;
        let task = product.task;
        let forward_slices = self.windows.image.slices.output;
        let padded_slice = task.number % forward_slices * slices.stride + product.phase_slice;
        if !(slices.before..slices.before + slices.output).contains(&padded_slice) {
            return;
        }
        let number = task.number / forward_slices * slices.output + padded_slice - slices.before;
        let channel = product.group * self.filters.outputs;
        // The real pixels that one line of the task covers, counted from the start of the padding.
        let covered = task.columns.start * columns.stride..task.columns.end * columns.stride;
        let kept = covered.start.max(columns.before)..covered.end.min(columns.before + columns.output);
        if kept.is_empty() {
            return;
        }
        for (line, forward_row) in task.rows.clone().enumerate() {
            let padded_row = forward_row * rows.stride + product.phase_down;
            if !(rows.before..rows.before + rows.output).contains(&padded_row) {
                continue;
            }
            let pixel = self.image.output_pixel(number, padded_row - rows.before, kept.start - columns.before);
            let source = Matrix::new(sums.as_ptr(), self.filters.outputs);
            let source = source.at(line * covered.len() + kept.start - covered.start, 0);
            let target = MatrixMut::dense(tensors.output.wrapping_add(pixel * outputs), kept.len(), outputs);
            let target = target.only_columns(channel..channel + self.filters.outputs);
            // SAFETY: the kept pixels lie within the sums and within the result, where no other product has them.
            unsafe { epilogue.complete_from(source, target, pixel, channel) }
        }
    }
}

impl Kernel for Transposed {
    fn scratch(&self) -> usize {
        self.rooms.bytes()
    }

    fn chunks(&self) -> usize {
        self.windows.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Call { scratch, halt, .. } = *call;
        let input = call.input::<f32>(0);
        let weights = call.input::<f32>(1);
        let tensors = Tensors::of(call);
        let epilogue = self.epilogue.bind(call.inputs);
        let matrix_size = self.filters.panels.size();
        let phases_down = self.phases.down.stride;
        let matrices = self.phases.matrices();
        call.crew.parallel_for(self.windows.chunks, |chunk, member| {
            // SAFETY: each member has its own room, whose areas do not overlap.
            let [patch, sums] = self.rooms.areas(scratch, member).map(|area| unsafe { area.as_slice_mut() });
            for task in halt.cut(self.windows.tasks(chunk)) {
                self.windows.with_rows(input, &task, patch, |rows| {
                    for matrix in task.groups.start * matrices..task.groups.end * matrices {
                        let product = Product {
                            task: &task,
                            group: matrix / matrices,
                            phase_slice: matrix % matrices / phases_down,
                            phase_down: matrix % phases_down,
                            weights: &weights[matrix * matrix_size..][..matrix_size],
                        };
                        self.multiply(&product, input, &rows, sums);
                        // SAFETY: both are of this call, and each task is in one chunk.
                        unsafe { self.spread(&product, sums, &tensors, &epilogue) };
                    }
                });
            }
        });
        Ok(())
    }
}
