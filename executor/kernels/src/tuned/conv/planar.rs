//! Convolutions whose groups have too few outputs to fill a vector, as a blur has. Here, vectors run along the image.
//!
//! A *tile* of the input is first copied into *planes*, one for each channel, with zeros for the padding. All rows of a
//! plane have one pitch, so a tap is one long multiply-add of the plane, shifted, into sums of the same pitch. The sums
//! that fall beyond a row's end are never used.
//!
//! A stride becomes *phases*. Going forward, each phase of the input has a plane of its own, in which neighbours are a
//! stride apart in the image. Transposed, each phase of the result is a sum of its own, over the taps that reach it.

use std::ops::Range;

use oarlock_ir::geometry::Sweep;

use super::Tensors;
use super::weights::Filters;
use crate::tuned::copy::copy_matrix;
use crate::tuned::epilogue::{BoundEpilogue, Epilogue};
use crate::tuned::image::{Image, Planar};
use crate::tuned::matrix::MatrixMut;
use crate::tuned::rooms::Rooms;
use crate::tuned::simd::{LINE_FLOATS, MOST_LANES, tiered};
use crate::tuned::walk::{Axis, even_part, share};
use crate::{Call, Error, Kernel, Machine, Tier};

/// So many vectors of sums are in registers at once, which hides the latency of a multiply-add.
const VECTORS: usize = 8;
/// A task's planes should have no more than this many elements in all, so that they stay in the second-level cache.
const ROOM_FLOATS: usize = 32 << 10;
/// The least and the most elements that a plane aims for.
const PLANE_FLOATS: Range<usize> = 256..4096;

/// One axis of a convolution, seen from the *positions* of its sums.
///
/// Position `p` of a plane with phase `i` is the input `p * input_phases + i - input_before`. Position `p` of the sums with
/// phase `o` is the result `p * output_phases + o - output_before`.
#[derive(Clone, Copy)]
struct Lattice {
    sweep: Sweep,
    is_transposed: bool,
    input_phases: usize,
    input_before: usize,
    output_phases: usize,
    output_before: usize,
    /// How many positions beyond its own a sum reads.
    halo: usize,
}

/// Where a tap reads and which sums it adds to, along one axis.
struct Tap {
    shift: usize,
    input_phase: usize,
    output_phase: usize,
}

impl Lattice {
    fn new(sweep: Sweep, is_transposed: bool) -> Self {
        let Sweep { taps, stride, dilation, before, .. } = sweep;
        let halo = (taps - 1) * dilation / stride;
        if is_transposed {
            Self {
                sweep,
                is_transposed,
                input_phases: 1,
                input_before: halo,
                output_phases: stride,
                output_before: before,
                halo,
            }
        } else {
            Self {
                sweep,
                is_transposed,
                input_phases: stride,
                input_before: before,
                output_phases: 1,
                output_before: 0,
                halo,
            }
        }
    }

    fn tap(&self, tap: usize) -> Tap {
        let shift = tap * self.sweep.dilation / self.sweep.stride;
        let phase = tap * self.sweep.dilation % self.sweep.stride;
        if self.is_transposed {
            Tap { shift: self.halo - shift, input_phase: 0, output_phase: phase }
        } else {
            Tap { shift, input_phase: phase, output_phase: 0 }
        }
    }

    /// The positions that have a result in some phase.
    fn positions(&self) -> Range<usize> {
        self.output_before / self.output_phases..(self.output_before + self.sweep.output).div_ceil(self.output_phases)
    }

    /// The input that a tap of one result reads, unless there is none.
    fn source(&self, output: usize, tap: usize) -> Option<usize> {
        let Tap { shift, input_phase, output_phase } = self.tap(tap);
        let padded = output + self.output_before;
        let input =
            ((padded / self.output_phases + shift) * self.input_phases + input_phase).checked_sub(self.input_before)?;
        (padded % self.output_phases == output_phase && input < self.sweep.input).then_some(input)
    }

    /// Those of a plane's positions that are inside the input.
    fn inputs(&self, positions: Range<usize>, phase: usize) -> Inside {
        Inside::new(positions, self.input_phases, phase, self.input_before..self.input_before + self.sweep.input)
    }

    /// Those of some sums' positions that are inside the result.
    fn outputs(&self, positions: Range<usize>, phase: usize) -> Inside {
        Inside::new(positions, self.output_phases, phase, self.output_before..self.output_before + self.sweep.output)
    }
}

/// The positions of one phase that lie inside an image.
struct Inside {
    /// They are counted from the tile's first position.
    positions: Range<usize>,
    /// Where the first lies in the image.
    first: usize,
}

impl Inside {
    fn new(positions: Range<usize>, phases: usize, phase: usize, image: Range<usize>) -> Self {
        let reaching =
            |place: usize| place.saturating_sub(phase).div_ceil(phases).clamp(positions.start, positions.end);
        let start = reaching(image.start);
        let first = (start * phases + phase).saturating_sub(image.start);
        Self { positions: start - positions.start..reaching(image.end) - positions.start, first }
    }
}

/// A tap within one slice: its number, and where it reads among one channel's planes.
struct Term {
    tap: usize,
    offset: usize,
}

struct InPlanes {
    tier: Tier,
    image: Image,
    filters: Filters,
    slices: Lattice,
    down: Lattice,
    across: Lattice,
    /// A tile's positions, and the tiles of an image.
    tile: Planar,
    tiles: Planar,
    /// The distance between a plane's rows, and between planes. Sums have the same.
    pitch: usize,
    plane_floats: usize,
    /// A task has this many groups, so that it reads and writes whole cache lines.
    task_groups: usize,
    /// The terms of each phase of the result, in row-major order.
    terms: Vec<Vec<Term>>,
    /// Each thread's planes, as `[slice tap, channel, phase down, phase across]`, and its sums.
    rooms: Rooms<2>,
    epilogue: Epilogue,
    tasks: usize,
    chunks: usize,
}

/// One tile of one image of the result, for some groups.
struct Task {
    number: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    groups: Range<usize>,
}

pub fn prepare(
    machine: &Machine,
    image: Image,
    filters: &Filters,
    is_transposed: bool,
    epilogue: Epilogue,
) -> Box<dyn Kernel> {
    /// Copying a result in and out takes about as long as this many terms.
    const TERMS_OF_OVERHEAD: usize = 16;
    const TERMS_A_NANOSECOND: usize = 30;
    /// A tile is this many times as high as its halo if it can be, so that few rows are copied twice.
    const HALOS: usize = 4;
    let [slices, down, across] =
        [image.slices, image.rows, image.columns].map(|sweep| Lattice::new(sweep, is_transposed));
    let task_groups = even_part(filters.groups, LINE_FLOATS / filters.inputs.max(filters.outputs));
    let phases = down.input_phases * across.input_phases;
    let planes = image.slices.taps * task_groups * filters.inputs * phases;

    let area = (ROOM_FLOATS / planes).clamp(PLANE_FLOATS.start, PLANE_FLOATS.end);
    let rows = down.positions().len();
    let columns = across.positions().len();
    let least_height = (HALOS * down.halo).clamp(1, rows);
    let width = even_part(columns, (area / least_height).max(HALOS * across.halo).max(LINE_FLOATS));
    let pitch = width + across.halo;
    let tile = Planar { down: even_part(rows, (area / pitch).max(least_height)), across: width };
    let tiles = Planar { down: rows.div_ceil(tile.down), across: columns.div_ceil(tile.across) };
    // The last vectors of sums read beyond the last row. An odd number of lines keeps the planes in different cache sets.
    let plane_lines = ((tile.down + down.halo) * pitch + across.halo + VECTORS * MOST_LANES).div_ceil(LINE_FLOATS);
    let plane_floats = (plane_lines | 1) * LINE_FLOATS;

    let mut terms: Vec<Vec<Term>> = (0..down.output_phases * across.output_phases).map(|_| Vec::new()).collect();
    for tap in 0..image.rows.taps * image.columns.taps {
        let row = down.tap(tap / image.columns.taps);
        let column = across.tap(tap % image.columns.taps);
        let plane = row.input_phase * across.input_phases + column.input_phase;
        let offset = plane * plane_floats + row.shift * pitch + column.shift;
        terms[row.output_phase * across.output_phases + column.output_phase].push(Term { tap, offset });
    }

    let tasks = image.batch * tiles.area() * filters.groups.div_ceil(task_groups);
    let each_result = image.taps() * filters.inputs / terms.len() + TERMS_OF_OVERHEAD;
    let nanoseconds = (image.output_pixels() * image.outputs).saturating_mul(each_result) / TERMS_A_NANOSECOND;
    let chunks = machine.chunks(tasks, nanoseconds);
    let rooms = Rooms::new(machine, chunks, [planes * plane_floats, task_groups * filters.outputs * plane_floats]);
    Box::new(InPlanes {
        tier: machine.tier,
        image,
        filters: *filters,
        slices,
        down,
        across,
        tile,
        tiles,
        pitch,
        plane_floats,
        task_groups,
        terms,
        rooms,
        epilogue,
        tasks,
        chunks,
    })
}

/// The planes and the weights of one output channel, within one slice.
struct Filter<'a> {
    planes: &'a [f32],
    /// The elements from one input channel's planes to the next one's.
    channel_floats: usize,
    inputs: usize,
    weights: &'a [f32],
    /// The weights from one input channel to the next.
    input_weights: usize,
    terms: &'a [Term],
}

tiered!(
    /// Adds a filter's terms to sums, of which there are whole sets of [`VECTORS`] vectors. With `is_first`, they start at 0.
    unsafe fn add_terms(s: S, filter: &Filter<'_>, is_first: bool, sums: &mut [f32]) {
        for (set, sums) in sums.chunks_exact_mut(VECTORS * S::LANES).enumerate() {
            let mut totals = [s.splat(0.0); VECTORS];
            if !is_first {
                for (vector, total) in totals.iter_mut().enumerate() {
                    // SAFETY: the chunk is that many whole vectors.
                    *total = unsafe { s.load(sums.as_ptr().add(vector * S::LANES)) };
                }
            }
            for input in 0..filter.inputs {
                let planes = &filter.planes[input * filter.channel_floats + set * sums.len()..];
                let weights = &filter.weights[input * filter.input_weights..];
                for term in filter.terms {
                    let weight = s.splat(weights[term.tap]);
                    let values = &planes[term.offset..][..VECTORS * S::LANES];
                    for (vector, total) in totals.iter_mut().enumerate() {
                        // SAFETY: the values are that many whole vectors.
                        *total = s.mul_add(unsafe { s.load(values.as_ptr().add(vector * S::LANES)) }, weight, *total);
                    }
                }
            }
            for (vector, &total) in totals.iter().enumerate() {
                // SAFETY: the chunk is that many whole vectors.
                unsafe { s.store(sums.as_mut_ptr().add(vector * S::LANES), total) };
            }
        }
    }
);

fn axis(length: usize, source_stride: usize, target_stride: usize) -> Axis<2> {
    Axis { length, strides: [source_stride as isize, target_stride as isize] }
}

impl InPlanes {
    fn task(&self, task: usize) -> Task {
        let sets = self.filters.groups.div_ceil(self.task_groups);
        let group = task % sets * self.task_groups;
        let tile = task / sets;
        let [rows, columns] = [self.down.positions(), self.across.positions()];
        let top = rows.start + tile / self.tiles.across % self.tiles.down * self.tile.down;
        let left = columns.start + tile % self.tiles.across * self.tile.across;
        Task {
            number: tile / self.tiles.area(),
            rows: top..rows.end.min(top + self.tile.down),
            columns: left..columns.end.min(left + self.tile.across),
            groups: group..self.filters.groups.min(group + self.task_groups),
        }
    }

    /// The elements of one channel's planes.
    fn channel_floats(&self) -> usize {
        self.down.input_phases * self.across.input_phases * self.plane_floats
    }

    /// The elements of all a task's planes for one tap along the slices.
    fn slice_floats(&self) -> usize {
        self.task_groups * self.filters.inputs * self.channel_floats()
    }

    /// The taps along the slices that read the input, each with the image that it reads.
    fn slice_taps(&self, task: &Task) -> impl Iterator<Item = (usize, usize)> {
        let slices = self.slices;
        let first_image = task.number / slices.sweep.output * slices.sweep.input;
        let slice = task.number % slices.sweep.output;
        (0..slices.sweep.taps).filter_map(move |tap| Some((tap, first_image + slices.source(slice, tap)?)))
    }

    /// Copies what a task reads of one image of the input into planes.
    fn fill_planes(&self, task: &Task, input: &[f32], number: usize, planes: &mut [f32]) {
        let channels = task.groups.start * self.filters.inputs..task.groups.end * self.filters.inputs;
        let height = task.rows.len() + self.down.halo;
        for phase in 0..self.down.input_phases * self.across.input_phases {
            let rows = self.down.inputs(task.rows.start..task.rows.start + height, phase / self.across.input_phases);
            let columns = task.columns.start..task.columns.start + self.pitch;
            let columns = self.across.inputs(columns, phase % self.across.input_phases);
            let planes = &mut planes[phase * self.plane_floats..];
            if rows.positions.len() < height || columns.positions.len() < self.pitch {
                for channel in 0..channels.len() {
                    planes[channel * self.channel_floats()..][..height * self.pitch].fill(0.0);
                }
            }
            if columns.positions.is_empty() {
                continue;
            }
            let down = axis(channels.len(), 1, self.channel_floats());
            let across = axis(columns.positions.len(), self.across.input_phases * self.image.inputs, 1);
            for (position, row) in rows.positions.zip((rows.first..).step_by(self.down.input_phases)) {
                let from = &input[self.image.input_offset(number, row, columns.first) + channels.start..];
                let to = &mut planes[position * self.pitch + columns.positions.start..];
                // SAFETY: these pixels are inside the input, and each of their channels has a plane with this row.
                unsafe { copy_matrix(from.as_ptr(), to.as_mut_ptr(), down, across) };
            }
        }
    }

    /// Writes the sums of one phase, with a plane for each of the task's output channels.
    fn sum(&self, task: &Task, planes: &[f32], weights: &[f32], terms: &[Term], sums: &mut [f32]) {
        let Filters { inputs, outputs, .. } = self.filters;
        let taps = self.image.taps();
        let length = (task.rows.len() * self.pitch).next_multiple_of(VECTORS * self.tier.lanes());
        for (channel, sums) in sums.chunks_mut(self.plane_floats).take(task.groups.len() * outputs).enumerate() {
            let group = channel / outputs;
            let output_weights = if self.slices.is_transposed { taps } else { inputs * taps };
            let first = (task.groups.start + group) * inputs * outputs * taps + channel % outputs * output_weights;
            let mut is_first = true;
            for (tap, _) in self.slice_taps(task) {
                let filter = Filter {
                    planes: &planes[tap * self.slice_floats() + group * inputs * self.channel_floats()..],
                    channel_floats: self.channel_floats(),
                    inputs,
                    weights: &weights[first + tap * self.image.rows.taps * self.image.columns.taps..],
                    input_weights: if self.slices.is_transposed { outputs * taps } else { taps },
                    terms,
                };
                // SAFETY: the tier is a machine's.
                unsafe { add_terms(self.tier, &filter, is_first, &mut sums[..length]) };
                is_first = false;
            }
            if is_first {
                sums[..length].fill(0.0);
            }
        }
    }

    /// Copies the sums of one phase to their pixels.
    ///
    /// # Safety
    /// The tensors must be of one call, in which no other thread has this task.
    unsafe fn spread(&self, task: &Task, phase: usize, sums: &[f32], tensors: &Tensors) {
        let rows = self.down.outputs(task.rows.clone(), phase / self.across.output_phases);
        let columns = self.across.outputs(task.columns.clone(), phase % self.across.output_phases);
        let pixels = axis(columns.positions.len(), 1, self.across.output_phases * self.image.outputs);
        let channels = axis(task.groups.len() * self.filters.outputs, self.plane_floats, 1);
        let [down, across] = if channels.length == 1 { [channels, pixels] } else { [pixels, channels] };
        for (position, row) in rows.positions.zip((rows.first..).step_by(self.down.output_phases)) {
            let from = sums[position * self.pitch + columns.positions.start..].as_ptr();
            let pixel = self.image.output_pixel(task.number, row, columns.first);
            let to = tensors.output.wrapping_add(pixel * self.image.outputs + task.groups.start * self.filters.outputs);
            // SAFETY: these positions are inside the sums and inside the result, where they are the task's own.
            unsafe { copy_matrix(from, to, down, across) };
        }
    }

    /// Applies the epilogue to all that a task has written.
    ///
    /// # Safety
    /// The tensors and the epilogue must be of one call, in which no other thread has this task.
    unsafe fn finish(&self, task: &Task, tensors: &Tensors, epilogue: &BoundEpilogue<'_>) {
        let results = |lattice: &Lattice, positions: &Range<usize>| {
            let place = |position: usize| {
                (position * lattice.output_phases).saturating_sub(lattice.output_before).min(lattice.sweep.output)
            };
            place(positions.start)..place(positions.end)
        };
        let columns = results(&self.across, &task.columns);
        let channels = task.groups.start * self.filters.outputs..task.groups.end * self.filters.outputs;
        for row in results(&self.down, &task.rows) {
            let pixel = self.image.output_pixel(task.number, row, columns.start);
            let start = tensors.output.wrapping_add(pixel * self.image.outputs);
            let block = MatrixMut::dense(start, columns.len(), self.image.outputs).only_columns(channels.clone());
            // SAFETY: these are the task's own pixels and channels, which have been written.
            unsafe { epilogue.complete(block, pixel, channels.start) };
        }
    }
}

impl Kernel for InPlanes {
    fn scratch(&self) -> usize {
        self.rooms.bytes()
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Call { scratch, halt, .. } = *call;
        let [input, weights] = [0, 1].map(|operand| call.input::<f32>(operand));
        let tensors = Tensors::of(call);
        let epilogue = self.epilogue.bind(call.inputs);
        call.crew.parallel_for(self.chunks, |chunk, member| {
            // SAFETY: each member has its own room, whose areas do not overlap.
            let [planes, sums] = self.rooms.areas(scratch, member).map(|area| unsafe { area.as_slice_mut() });
            for task in halt.cut(share(self.tasks, chunk, self.chunks)).map(|task| self.task(task)) {
                for (tap, number) in self.slice_taps(&task) {
                    self.fill_planes(&task, input, number, &mut planes[tap * self.slice_floats()..]);
                }
                for (phase, terms) in self.terms.iter().enumerate() {
                    self.sum(&task, planes, weights, terms, sums);
                    // SAFETY: the tensors are this call's, and each task is in one chunk.
                    unsafe { self.spread(&task, phase, sums, &tensors) };
                }
                // SAFETY: both are of this call, and each task is in one chunk.
                unsafe { self.finish(&task, &tensors, &epilogue) };
            }
        });
        Ok(())
    }
}
