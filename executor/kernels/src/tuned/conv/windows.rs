//! A convolution's windows as the rows of a matrix product.
//!
//! With channels last, a window is a few contiguous parts of the image, at the same distances from its start for every
//! pixel. The `f32` micro-kernel reads such rows where they lie, so there is no im2col buffer. The result is cut into
//! rectangles, each of which is one block of the product. Only a rectangle that reaches into the padding has its *patch*
//! of the input copied, with zeros around it.

use std::ops::Range;

use oarlock_ir::geometry::Sweep;

use super::weights::Filters;
use crate::Machine;
use crate::tuned::image::{Image, Planar, reach};
use crate::tuned::product::floats::{FloatOperands, Floats, RowPart, RowStarts, TILE_ROWS};
use crate::tuned::product::{Grid, MEMORY_BOUND_ROWS, nanoseconds};
use crate::tuned::walk::{even_part, share};

/// The most pixels in a rectangle, whose offsets are listed on the stack. It is a little above the tallest block.
const MOST_PIXELS: usize = 48 * TILE_ROWS;
/// An offset that is larger belongs to a window that fits no image, and is never read. Masking it keeps sums in range.
const OFFSET_MASK: usize = usize::MAX >> 4;

/// How the windows of a rectangle lie in memory.
#[derive(Clone, Copy)]
enum Arrangement {
    /// As in images that are so many pixels wide. In a volume, each tap along the slices reads `slice_step` pixels on.
    Image { width: usize, slice_step: usize },
    /// One after another. This suits taps that lie so far apart that most of a patch would be skipped.
    Gathered,
}

impl Arrangement {
    fn of_input(image: &Image) -> Self {
        Self::Image { width: image.columns.input, slice_step: image.slice_step() }
    }
}

/// A convolution, cut into tasks that are each one block of a product for every group.
pub struct Windows {
    pub image: Image,
    /// The micro-kernel for the image itself.
    pub in_place: Floats,
    /// The micro-kernel for a patch.
    on_patch: Floats,
    patch: Arrangement,
    /// The elements of the largest patch.
    pub patch_floats: usize,
    /// A rectangle's size. One that is more than a row high is as wide as the result.
    pub rectangle: Planar,
    /// The rectangles of one image.
    rectangles: Planar,
    groups: usize,
    group_parts: usize,
    panels: usize,
    panel_parts: usize,
    pub chunks: usize,
}

/// One rectangle of the result, for some of the groups and some of each group's panels.
pub struct Task {
    /// Which image of the batch.
    pub number: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub groups: Range<usize>,
    pub panels: Range<usize>,
}

impl Task {
    pub fn pixels(&self) -> usize {
        self.rows.len() * self.columns.len()
    }
}

/// The windows of one rectangle, with the micro-kernel that steps through them.
pub struct WindowRows<'a> {
    pub floats: &'a Floats,
    start: *const f32,
    starts: RowStarts<'a>,
}

impl<'a> WindowRows<'a> {
    /// The operands for the group whose inputs start at this channel, and whose panels start at `weights`.
    pub fn operands(&self, channel: usize, weights: *const f32) -> FloatOperands<'a> {
        FloatOperands { left: self.start.wrapping_add(channel), rows: self.starts, right: weights }
    }
}

/// The first input that some outputs read, if none of what they read is padding.
fn inside(sweep: &Sweep, outputs: &Range<usize>) -> Option<usize> {
    sweep.source(outputs.end - 1, sweep.taps - 1).and(sweep.source(outputs.start, 0))
}

/// The part of a window that each tap reads, for one group.
fn row_parts(image: Image, group_inputs: usize, arrangement: Arrangement) -> impl Iterator<Item = RowPart> {
    let Image { rows, columns, inputs, .. } = image;
    (0..image.taps()).map(move |tap| {
        let pixel = match arrangement {
            Arrangement::Image { width, slice_step } => {
                let line = tap / columns.taps;
                let slice = (line / rows.taps).wrapping_mul(slice_step);
                let row = (line % rows.taps * rows.dilation).wrapping_mul(width);
                slice.wrapping_add(row).wrapping_add(tap % columns.taps * columns.dilation)
            }
            Arrangement::Gathered => tap,
        };
        RowPart { offset: pixel.wrapping_mul(inputs) & OFFSET_MASK, length: group_inputs }
    })
}

/// The size of even rectangles that have at most about so many pixels.
fn rectangle_size(image: &Image, most_pixels: usize) -> Planar {
    let width = image.columns.output;
    if width > most_pixels {
        Planar { down: 1, across: even_part(width, most_pixels).next_multiple_of(TILE_ROWS).min(MOST_PIXELS) }
    } else {
        Planar { down: even_part(image.rows.output, most_pixels / width), across: width }
    }
}

impl Windows {
    /// Cuts a convolution up. The grid says how each image's pixels and each group's panels are split among threads.
    pub fn new(machine: &Machine, image: Image, filters: &Filters, grid: Grid) -> Self {
        /// Groups are split only until there are this many tasks for each thread.
        const TASKS_A_THREAD: usize = 4;
        let Image { batch, slices, rows, columns, inputs, .. } = image;
        let pixels = rows.output * columns.output;
        let task_pixels = pixels.div_ceil(grid.row_parts);
        let micro_kernel = |arrangement| {
            let parts = row_parts(image, filters.inputs, arrangement);
            Floats::new(machine, filters.panels, task_pixels, parts).for_weights(pixels)
        };
        let in_place = micro_kernel(Arrangement::of_input(&image));
        let rectangle = rectangle_size(&image, in_place.block_rows().min(task_pixels).min(MOST_PIXELS));
        let rectangles =
            Planar { down: rows.output.div_ceil(rectangle.down), across: columns.output.div_ceil(rectangle.across) };

        let width = reach(&columns, rectangle.across);
        let slice_step = width.saturating_mul(reach(&rows, rectangle.down));
        let patch_pixels = slice_step.saturating_mul(slices.taps);
        let gathered_pixels = rectangle.area() * image.taps();
        let patch = if patch_pixels <= gathered_pixels {
            Arrangement::Image { width, slice_step }
        } else {
            Arrangement::Gathered
        };
        let is_padded = [slices, rows, columns].iter().any(|sweep| inside(sweep, &(0..sweep.output)).is_none());

        let ungrouped_tasks = batch * rectangles.area() * grid.panel_parts;
        let group_parts = (TASKS_A_THREAD * machine.threads).div_ceil(ungrouped_tasks).min(filters.groups);
        let multiply_adds = (batch * pixels.max(MEMORY_BOUND_ROWS)).saturating_mul(filters.compact_size());
        Self {
            image,
            in_place,
            on_patch: micro_kernel(patch),
            patch,
            patch_floats: if is_padded { patch_pixels.min(gathered_pixels).saturating_mul(inputs) } else { 0 },
            rectangle,
            rectangles,
            groups: filters.groups,
            group_parts,
            panels: filters.panels.count(),
            panel_parts: grid.panel_parts,
            chunks: machine.chunks(ungrouped_tasks * group_parts, nanoseconds(multiply_adds)),
        }
    }

    /// The tasks of one chunk.
    pub fn tasks(&self, chunk: usize) -> impl Iterator<Item = Task> {
        let parts = self.panel_parts * self.group_parts;
        share(self.image.batch * self.rectangles.area() * parts, chunk, self.chunks).map(move |task| {
            let part = task % parts;
            let rectangle = task / parts;
            let top = rectangle / self.rectangles.across % self.rectangles.down * self.rectangle.down;
            let left = rectangle % self.rectangles.across * self.rectangle.across;
            Task {
                number: rectangle / self.rectangles.area(),
                rows: top..self.image.rows.output.min(top + self.rectangle.down),
                columns: left..self.image.columns.output.min(left + self.rectangle.across),
                groups: share(self.groups, part / self.panel_parts, self.group_parts),
                panels: share(self.panels, part % self.panel_parts, self.panel_parts),
            }
        })
    }

    /// Gives `multiply` a task's windows: in the input if they can be read there, and else in the patch.
    #[inline]
    pub fn with_rows(&self, input: &[f32], task: &Task, patch: &mut [f32], multiply: impl FnOnce(WindowRows<'_>)) {
        let Image { slices, rows, columns, inputs, .. } = self.image;
        let source = |tap| self.image.source_image(task.number, tap);
        let mut floats = &self.on_patch;
        let mut arrangement = self.patch;
        let start = if let Some(row) = inside(&rows, &task.rows)
            && let Some(column) = inside(&columns, &task.columns)
            && let Some(number) = source(slices.taps - 1).and(source(0))
        {
            floats = &self.in_place;
            arrangement = Arrangement::of_input(&self.image);
            input[self.image.input_offset(number, row, column)..].as_ptr()
        } else {
            match self.patch {
                Arrangement::Image { width, slice_step } => {
                    for tap in 0..slices.taps {
                        self.copy_patch(input, task, source(tap), width, &mut patch[tap * slice_step * inputs..]);
                    }
                }
                Arrangement::Gathered => self.gather_patch(input, task, patch),
            }
            patch.as_ptr()
        };

        let mut offsets;
        let starts = match arrangement {
            Arrangement::Gathered => RowStarts::Strided(self.image.taps() * inputs),
            Arrangement::Image { .. } if task.rows.len() == 1 => RowStarts::Strided(columns.stride * inputs),
            Arrangement::Image { width, .. } => {
                offsets = [0; MOST_PIXELS];
                for (row, line) in offsets[..task.pixels()].chunks_mut(task.columns.len()).enumerate() {
                    for (column, offset) in line.iter_mut().enumerate() {
                        *offset = (row * rows.stride * width + column * columns.stride) * inputs;
                    }
                }
                RowStarts::Listed(&offsets)
            }
        };
        multiply(WindowRows { floats, start, starts });
    }

    /// Copies the part of the padded image that a task reads, into rows of `patch_width` pixels. With no `number`, the
    /// whole image is padding.
    fn copy_patch(&self, input: &[f32], task: &Task, number: Option<usize>, patch_width: usize, patch: &mut [f32]) {
        let Image { rows, columns, inputs, .. } = self.image;
        let first = task.columns.start * columns.stride;
        let width = reach(&columns, task.columns.len());
        let leading = columns.before.saturating_sub(first).min(width);
        let first_inside = (first + leading).saturating_sub(columns.before);
        let copied = columns.input.saturating_sub(first_inside).min(width - leading);
        for line in 0..reach(&rows, task.rows.len()) {
            let to = &mut patch[line * patch_width * inputs..][..width * inputs];
            match number.zip((task.rows.start * rows.stride + line).checked_sub(rows.before)) {
                Some((number, row)) if row < rows.input && copied > 0 => {
                    let from = &input[self.image.input_offset(number, row, first_inside)..][..copied * inputs];
                    to[..leading * inputs].fill(0.0);
                    to[leading * inputs..][..from.len()].copy_from_slice(from);
                    to[(leading + copied) * inputs..].fill(0.0);
                }
                _ => to.fill(0.0),
            }
        }
    }

    /// Copies each of a task's windows whole, one after another.
    fn gather_patch(&self, input: &[f32], task: &Task, patch: &mut [f32]) {
        let Image { slices, rows, columns, inputs, .. } = self.image;
        let mut slots = patch.chunks_exact_mut(inputs);
        for down in task.rows.clone() {
            for across in task.columns.clone() {
                for number in (0..slices.taps).map(|tap| self.image.source_image(task.number, tap)) {
                    for (tap, to) in (0..rows.taps * columns.taps).zip(&mut slots) {
                        let tap = Planar { down: tap / columns.taps, across: tap % columns.taps };
                        match number.and_then(|number| self.image.tap_offset(number, Planar { down, across }, tap)) {
                            Some(offset) => to.copy_from_slice(&input[offset..][..inputs]),
                            None => to.fill(0.0),
                        }
                    }
                }
            }
        }
    }
}
