//! A convolution whose windows lie mostly in the padding, as those of a wide dilation on a small image do.
//!
//! The result is cut into *regions*, in each of which the same taps fall inside the input. A region is then a product over
//! only those taps, whose windows are read where they lie. Its pixels are not neighbours in the result, so a block's sums go
//! to a room, and the epilogue takes them from there.

use std::ops::Range;

use oarlock_ir::geometry::Sweep;

use super::Tensors;
use super::weights::Filters;
use crate::tuned::epilogue::{BoundEpilogue, Epilogue};
use crate::tuned::image::{Image, taps_inside};
use crate::tuned::matrix::{Matrix, MatrixMut};
use crate::tuned::product::floats::{FloatOperands, Floats, RowPart, RowStarts, TILE_ROWS};
use crate::tuned::product::{Block, Grid, MEMORY_BOUND_ROWS, nanoseconds};
use crate::tuned::rooms::Rooms;
use crate::tuned::walk::{even_part, share};
use crate::{Call, Error, Kernel, Machine};

/// The most pixels in a block, whose offsets are listed on the stack.
const MOST_PIXELS: usize = 24 * TILE_ROWS;
/// With more regions, most would be too small to repay their setting up.
const MOST_REGIONS: usize = 32;

/// Neighbouring outputs along one axis, with the taps that all of them have inside the input.
#[derive(Clone)]
struct Zone {
    outputs: Range<usize>,
    taps: Range<usize>,
}

/// The zones of an axis, unless there are too many.
fn zones(sweep: &Sweep) -> Option<Vec<Zone>> {
    let mut zones = Vec::<Zone>::new();
    for output in 0..sweep.output {
        let taps = taps_inside(sweep, output);
        match zones.last_mut() {
            Some(last) if last.taps == taps => last.outputs.end += 1,
            _ => zones.push(Zone { outputs: output..output + 1, taps }),
        }
        if zones.len() > MOST_REGIONS {
            return None;
        }
    }
    Some(zones)
}

/// A zone of the rows by a zone of the columns, in every image of the batch.
#[derive(Clone)]
struct Region {
    rows: Zone,
    columns: Zone,
}

impl Region {
    fn pixels(&self, image: &Image) -> usize {
        image.batch * self.rows.outputs.len() * self.columns.outputs.len()
    }

    /// The taps of all its windows. A few pixels take as long as reading the weights does.
    fn cost(&self, image: &Image) -> usize {
        self.pixels(image).max(MEMORY_BOUND_ROWS).saturating_mul(self.rows.taps.len() * self.columns.taps.len())
    }

    /// The part of a window that each tap reads, counted from the first of them, with the depth of its weights.
    fn parts(&self, image: &Image, group_inputs: usize) -> impl Iterator<Item = (usize, RowPart)> {
        let Image { rows, columns, inputs, .. } = *image;
        self.rows.taps.clone().enumerate().flat_map(move |(down, row_tap)| {
            self.columns.taps.clone().enumerate().map(move |(across, column_tap)| {
                let pixel = down * rows.dilation * columns.input + across * columns.dilation;
                let depth = (row_tap * columns.taps + column_tap) * group_inputs;
                (depth, RowPart { offset: pixel * inputs, length: group_inputs })
            })
        })
    }
}

/// The regions of an image.
pub struct Regions(Vec<Region>);

impl Regions {
    /// The regions, if they leave out at least a third of the work.
    pub fn find(image: &Image) -> Option<Self> {
        let is_padded = [image.rows, image.columns].iter().any(|sweep| sweep.before + sweep.after > 0);
        // Along a longer axis, the padding is too small a part to look for.
        let is_short = |sweep: &Sweep| sweep.output / 4 <= sweep.before + sweep.after;
        if !is_padded || image.slices != Sweep::UNIT || ![image.rows, image.columns].iter().all(is_short) {
            return None;
        }
        let rows = zones(&image.rows)?;
        let columns = zones(&image.columns)?;
        let in_row =
            |rows: Zone| columns.iter().map(move |columns| Region { rows: rows.clone(), columns: columns.clone() });
        let regions = Self(rows.into_iter().flat_map(in_row).collect());
        let whole = image.output_pixels().max(MEMORY_BOUND_ROWS).saturating_mul(image.taps());
        (regions.0.len() <= MOST_REGIONS && regions.cost(image) <= whole / 3 * 2).then_some(regions)
    }

    /// The taps that are multiplied, over all pixels.
    pub fn cost(&self, image: &Image) -> usize {
        self.0.iter().map(|region| region.cost(image)).fold(0, usize::saturating_add)
    }
}

/// Some of a region's pixels, for some of each group's panels.
struct Task {
    region: usize,
    pixels: Range<usize>,
    panels: Range<usize>,
}

struct ByRegions {
    image: Image,
    filters: Filters,
    regions: Vec<(Region, Floats)>,
    tasks: Vec<Task>,
    /// Each thread's sums.
    rooms: Rooms<1>,
    epilogue: Epilogue,
    chunks: usize,
}

/// The epilogue must leave nothing to finish in registers.
pub fn prepare(
    machine: &Machine,
    image: Image,
    filters: &Filters,
    regions: Regions,
    epilogue: Epilogue,
) -> Box<dyn Kernel> {
    let multiply_adds = regions.cost(&image).saturating_mul(filters.compact_size() / image.taps());
    let mut tasks = Vec::new();
    let mut prepared = Vec::new();
    for (number, region) in regions.0.into_iter().enumerate() {
        let pixels = region.pixels(&image);
        let grid = Grid::new(machine, 1, pixels, &filters.panels);
        let step = even_part(pixels, pixels.div_ceil(grid.row_parts).min(MOST_PIXELS)).next_multiple_of(TILE_ROWS);
        for first in (0..pixels).step_by(step) {
            tasks.extend((0..grid.panel_parts).map(|part| Task {
                region: number,
                pixels: first..pixels.min(first + step),
                panels: share(filters.panels.count(), part, grid.panel_parts),
            }));
        }
        let floats = Floats::with_gaps(machine, filters.panels, step, region.parts(&image, filters.inputs));
        prepared.push((region, floats.uncached(true)));
    }
    let chunks = machine.chunks(tasks.len(), nanoseconds(multiply_adds));
    let most_pixels = tasks.iter().map(|task| task.pixels.len()).max().unwrap_or(0);
    let rooms = Rooms::new(machine, chunks, [most_pixels * filters.outputs]);
    Box::new(ByRegions { image, filters: *filters, regions: prepared, tasks, rooms, epilogue, chunks })
}

/// A pixel of the result.
struct Pixel {
    number: usize,
    row: usize,
    column: usize,
}

impl Region {
    /// One of its pixels, which are counted in row-major order.
    fn pixel(&self, index: usize) -> Pixel {
        let line = index / self.columns.outputs.len();
        Pixel {
            number: line / self.rows.outputs.len(),
            row: self.rows.outputs.start + line % self.rows.outputs.len(),
            column: self.columns.outputs.start + index % self.columns.outputs.len(),
        }
    }
}

impl ByRegions {
    /// # Safety
    /// The tensors and the epilogue must be of one call, in which no other thread has this task or these sums.
    unsafe fn run_task(&self, task: &Task, tensors: &Tensors, epilogue: &BoundEpilogue<'_>, sums: *mut f32) {
        let Filters { groups, inputs, outputs, panels, .. } = self.filters;
        let image = &self.image;
        let (region, floats) = &self.regions[task.region];
        let mut offsets = [0; MOST_PIXELS];
        for (offset, index) in offsets.iter_mut().zip(task.pixels.clone()) {
            let Pixel { number, row, column } = region.pixel(index);
            // A region with no taps reads nothing.
            let row = image.rows.source(row, region.rows.taps.start).unwrap_or(0);
            let column = image.columns.source(column, region.columns.taps.start).unwrap_or(0);
            *offset = image.input_offset(number, row, column);
        }
        let span = panels.span(task.panels.clone());
        for group in 0..groups {
            let target = MatrixMut::dense(sums, task.pixels.len(), outputs);
            let operands = FloatOperands {
                left: tensors.input.wrapping_add(group * inputs),
                rows: RowStarts::Listed(&offsets),
                right: tensors.weights.wrapping_add(group * panels.size()),
            };
            // SAFETY: the region's taps lie inside the input, and the room holds a block.
            unsafe { Block { panels: task.panels.clone(), target, epilogue: None }.multiply(floats, &operands) };

            let channel = group * outputs + span.start;
            let mut index = task.pixels.start;
            while index < task.pixels.end {
                let Pixel { number, row, column } = region.pixel(index);
                let count = (region.columns.outputs.end - column).min(task.pixels.end - index);
                let pixel = image.output_pixel(number, row, column);
                let line = MatrixMut::dense(tensors.output.wrapping_add(pixel * image.outputs), count, image.outputs);
                let source = Matrix::new(sums, outputs).at(index - task.pixels.start, span.start);
                // SAFETY: these pixels and channels belong to the task, and their sums have just been written.
                unsafe {
                    epilogue.complete_from(source, line.only_columns(channel..channel + span.len()), pixel, channel)
                };
                index += count;
            }
        }
    }
}

impl Kernel for ByRegions {
    fn scratch(&self) -> usize {
        self.rooms.bytes()
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Call { scratch, halt, .. } = *call;
        let tensors = Tensors::of(call);
        let epilogue = self.epilogue.bind(call.inputs);
        call.crew.parallel_for(self.chunks, |chunk, member| {
            let [sums] = self.rooms.areas(scratch, member);
            for task in halt.cut(&self.tasks[share(self.tasks.len(), chunk, self.chunks)]) {
                // SAFETY: all are of this call. Each task is in one chunk, and each member has its own room.
                unsafe { self.run_task(task, &tensors, &epilogue, sums.pointer()) };
            }
        });
        Ok(())
    }
}
