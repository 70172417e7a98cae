//! A convolution as a matrix product whose rows are read where they lie in the image, so there is no im2col buffer.
//!
//! The result is cut into rectangles. Only one that reaches into the padding has its patch of the input copied.

use std::ops::Range;

use oarlock_ir::geometry::Sweep;

use super::weights::{Filters, phase_taps};
use crate::tuned::chain::{Source, Target};
use crate::tuned::epilogue::{Bound, Epilogue};
use crate::tuned::gemm::{Block, Gemm, Grid, even_part};
use crate::tuned::image::{Image, reach};
use crate::tuned::tiles::{Piece, Rows};
use crate::tuned::walk::share;
use crate::{Call, Error, Kernel, Machine};

/// The most pixels in a rectangle.
const MOST_PIXELS: usize = 288;

struct Direct {
    image: Image,
    filters: Filters,
    /// The real geometry of a transposed convolution. `image` is then that of the forward one which stands for it.
    transposed: Option<Image>,
    /// The product on the image itself, and on a patch.
    in_place: Gemm,
    on_patch: Gemm,
    /// A rectangle's height and width. One that is more than a row high is as wide as the result.
    rectangle: [usize; 2],
    /// A patch's width. Taps that lie so far apart that most of a patch would be skipped are gathered instead, into a
    /// row for each pixel.
    patch_width: Option<usize>,
    /// The elements of each thread's patch, and of its untransposed results.
    areas: [usize; 2],
    panel_parts: usize,
    chunks: usize,
    threads: usize,
    epilogue: Epilogue,
}

pub fn prepare(machine: &Machine, mut image: Image, filters: &Filters, epilogue: Epilogue) -> Box<dyn Kernel> {
    let is_pointwise = |sweep: &Sweep| (sweep.taps, sweep.stride, sweep.before, sweep.output) == (1, 1, 0, sweep.input);
    if is_pointwise(&image.rows) && is_pointwise(&image.columns) {
        let pixels = image.output_pixels();
        image = Image {
            batch: 1,
            rows: Sweep::UNIT,
            columns: Sweep { input: pixels, output: pixels, ..Sweep::UNIT },
            ..image
        };
    }
    Box::new(Direct::new(machine, image, filters, None, epilogue))
}

pub fn prepare_transposed(machine: &Machine, image: Image, filters: &Filters, epilogue: Epilogue) -> Box<dyn Kernel> {
    let forward = |sweep: Sweep| {
        let (taps, output) = (
            phase_taps(sweep.taps, sweep.stride, sweep.dilation),
            (sweep.output + sweep.before).div_ceil(sweep.stride),
        );
        Sweep { input: sweep.input, output, taps, before: taps - 1, ..Sweep::UNIT }
    };
    let forward = Image { rows: forward(image.rows), columns: forward(image.columns), ..image };
    Box::new(Direct::new(machine, forward, filters, Some(image), epilogue))
}

/// The inputs that some outputs read, if none is padding.
fn inside(sweep: &Sweep, outputs: &Range<usize>) -> Option<usize> {
    sweep.source(outputs.end - 1, sweep.taps - 1).and(sweep.source(outputs.start, 0))
}

impl Direct {
    fn new(machine: &Machine, image: Image, filters: &Filters, transposed: Option<Image>, epilogue: Epilogue) -> Self {
        let Image { batch, rows, columns, inputs, .. } = image;
        let (pixels, matrices) = (rows.output * columns.output, filters.compact_size() / filters.panels.size());
        let mut grid = Grid::new(machine, batch * matrices.min(filters.groups), pixels, &filters.panels);
        if transposed.is_some() {
            grid = Grid {
                row_parts: grid.count().min(pixels.div_ceil(12)).min(machine.threads.max(grid.row_parts)),
                panel_parts: 1,
            };
        }
        let gemm = |pitch: Option<usize>| {
            let offset = |down: usize, across: usize| match pitch {
                Some(pitch) => (down * rows.dilation)
                    .wrapping_mul(pitch)
                    .wrapping_add(across * columns.dilation)
                    .wrapping_mul(inputs),
                None => (down * columns.taps + across) * inputs,
            };
            let taps = (0..rows.taps).flat_map(|down| (0..columns.taps).map(move |across| (down, across)));
            let pieces = taps.map(|(down, across)| Piece {
                offset: offset(down, across) & (usize::MAX >> 4),
                length: filters.inputs,
            });
            Gemm::new(machine, filters.panels, pixels.div_ceil(grid.row_parts), pieces)
        };
        let in_place = gemm(Some(columns.input));
        let most = in_place.block_rows.min(pixels.div_ceil(grid.row_parts)).min(MOST_PIXELS);
        let rectangle = match most / columns.output {
            0 => [1, even_part(columns.output, most).next_multiple_of(6).min(MOST_PIXELS)],
            height => [even_part(rows.output, height), columns.output],
        };
        let (width, gathered) = (reach(&columns, rectangle[1]), rectangle[0] * rectangle[1] * rows.taps * columns.taps);
        let patch = width.saturating_mul(reach(&rows, rectangle[0]));
        let patch_width = (patch <= gathered).then_some(width);
        let is_padded = inside(&rows, &(0..rows.output)).and(inside(&columns, &(0..columns.output))).is_none();
        let areas = [
            if is_padded { patch.min(gathered).saturating_mul(inputs) } else { 0 },
            if transposed.is_some() { rectangle[0] * rectangle[1] * filters.panels.columns } else { 0 },
        ];
        // Weights that are used for one rectangle alone were last touched a whole run ago.
        let cold = |gemm: Gemm| if pixels <= gemm.block_rows { gemm.streaming(true) } else { gemm };
        let mut direct = Self {
            image,
            filters: *filters,
            transposed,
            in_place: cold(in_place),
            on_patch: cold(gemm(patch_width)),
            rectangle,
            patch_width,
            areas: areas.map(|area| area.min(usize::MAX >> 8).next_multiple_of(16)),
            panel_parts: grid.panel_parts,
            chunks: 1,
            threads: machine.threads,
            epilogue,
        };
        direct.chunks =
            machine.chunks(direct.tasks(), (batch * pixels.max(8)).saturating_mul(filters.compact_size()) / 50);
        direct
    }

    /// The rectangles down and across one image.
    fn rectangles(&self) -> [usize; 2] {
        [self.image.rows.output.div_ceil(self.rectangle[0]), self.image.columns.output.div_ceil(self.rectangle[1])]
    }

    /// Groups are split among threads only where there are too few rectangles.
    fn group_parts(&self) -> usize {
        let others = self.image.batch * self.rectangles().iter().product::<usize>() * self.panel_parts;
        (4 * self.threads).div_ceil(others).min(self.filters.groups)
    }

    fn tasks(&self) -> usize {
        self.image.batch * self.rectangles().iter().product::<usize>() * self.panel_parts * self.group_parts()
    }

    /// Copies what a rectangle reads, with zeros for the padding.
    ///
    /// # Safety
    /// `input` must be the input, and `patch` this thread's.
    unsafe fn fill_patch(
        &self,
        input: *const f32,
        number: usize,
        down: &Range<usize>,
        across: &Range<usize>,
        patch: *mut f32,
    ) {
        let image @ Image { rows, columns, inputs, .. } = self.image;
        let Some(pitch) = self.patch_width else {
            let pixels = down.clone().flat_map(|row| across.clone().map(move |column| (row, column)));
            let taps = |(row, column)| {
                (0..rows.taps).flat_map(move |down| {
                    (0..columns.taps).map(move |across| rows.source(row, down).zip(columns.source(column, across)))
                })
            };
            for (index, source) in pixels.flat_map(taps).enumerate() {
                // SAFETY: the patch has room for every tap of every pixel, and a source is within the input.
                unsafe {
                    match source {
                        Some((row, column)) => patch
                            .add(index * inputs)
                            .copy_from_nonoverlapping(input.add(image.input_offset(number, row, column)), inputs),
                        None => patch.add(index * inputs).write_bytes(0, inputs),
                    }
                }
            }
            return;
        };
        let (first, width) = (across.start * columns.stride, reach(&columns, across.len()));
        let lead = columns.before.saturating_sub(first).min(width);
        let start = (first + lead).saturating_sub(columns.before);
        let copied = columns.input.saturating_sub(start).min(width - lead);
        for line in 0..reach(&rows, down.len()) {
            // SAFETY: the line is within this thread's patch, and what is copied is within the input.
            unsafe {
                let to = patch.add(line * pitch * inputs);
                match (down.start * rows.stride + line)
                    .checked_sub(rows.before)
                    .filter(|&row| row < rows.input && copied > 0)
                {
                    Some(row) => {
                        to.write_bytes(0, lead * inputs);
                        to.add(lead * inputs).copy_from_nonoverlapping(
                            input.add(image.input_offset(number, row, start)),
                            copied * inputs,
                        );
                        to.add((lead + copied) * inputs).write_bytes(0, (width - lead - copied) * inputs);
                    }
                    None => to.write_bytes(0, width * inputs),
                }
            }
        }
    }

    /// # Safety
    /// The pointers must be the input, the packed weights, the result and this thread's scratch space.
    unsafe fn run_task(&self, task: usize, [input, weights, output, scratch]: [*mut f32; 4], epilogue: &Bound<'_>) {
        let image @ Image { rows, columns, inputs, outputs, .. } = self.image;
        let ([tall, wide], group_parts, panels) = (self.rectangles(), self.group_parts(), &self.filters.panels);
        let (part, rectangle) = (task % (self.panel_parts * group_parts), task / (self.panel_parts * group_parts));
        let (number, top, left) = (
            rectangle / (tall * wide),
            rectangle / wide % tall * self.rectangle[0],
            rectangle % wide * self.rectangle[1],
        );
        let (down, across) =
            (top..rows.output.min(top + self.rectangle[0]), left..columns.output.min(left + self.rectangle[1]));

        let (gemm, origin, pitch) = match inside(&rows, &down).zip(inside(&columns, &across)) {
            Some((row, column)) => {
                (&self.in_place, input.wrapping_add(image.input_offset(number, row, column)), Some(columns.input))
            }
            None => {
                // SAFETY: passed on to the caller.
                unsafe { self.fill_patch(input, number, &down, &across, scratch) };
                (&self.on_patch, scratch, self.patch_width)
            }
        };
        let mut offsets;
        let starts = match pitch {
            None => Rows::Strided(rows.taps * columns.taps * inputs),
            Some(_) if down.len() == 1 => Rows::Strided(columns.stride * inputs),
            Some(pitch) => {
                offsets = [0; MOST_PIXELS];
                for (row, line) in offsets.chunks_mut(across.len()).take(down.len()).enumerate() {
                    (line.iter_mut().enumerate()).for_each(|(column, offset)| {
                        *offset = (row * rows.stride * pitch + column * columns.stride) * inputs
                    });
                }
                Rows::Listed(&offsets)
            }
        };

        let (pixel, count, phases) = (
            image.output_pixel(number, top, left),
            down.len() * across.len(),
            self.transposed.map_or(1, |real| real.rows.stride),
        );
        for (group, phase) in share(self.filters.groups, part / self.panel_parts, group_parts)
            .flat_map(|group| (0..phases).map(move |phase| (group, phase)))
        {
            let channel = group * self.filters.outputs;
            let (start, row_stride) = match self.transposed {
                Some(_) => (scratch.wrapping_add(self.areas[0]), panels.columns),
                None => (output.wrapping_add(pixel * outputs + channel), outputs),
            };
            let block = Block {
                left: origin.wrapping_add(group * self.filters.inputs),
                rows: starts,
                right: weights.wrapping_add((group * phases + phase) * panels.size()),
                panels: share(panels.count(), part % self.panel_parts, self.panel_parts),
                target: Target { start, row_stride, rows: count, columns: panels.columns },
                epilogue: self.transposed.is_none().then_some((epilogue, pixel, channel)),
            };
            // SAFETY: the rows are within the input or the patch, and no other task has this part of the result.
            unsafe { gemm.multiply(&block) };
            let Some(real) = &self.transposed else { continue };

            // Each line of the block is now a run of the real result's pixels, which the padding may crop.
            let (first, length) = (across.start * real.columns.stride, across.len() * real.columns.stride);
            let kept = first.max(real.columns.before)..(first + length).min(real.columns.before + real.columns.output);
            for (line, row) in down.clone().enumerate().filter(|_| !kept.is_empty()) {
                let Some(row) =
                    (row * phases + phase).checked_sub(real.rows.before).filter(|&row| row < real.rows.output)
                else {
                    continue;
                };
                let (pixel, columns) =
                    (real.output_pixel(number, row, kept.start - real.columns.before), self.filters.outputs);
                let source =
                    Source { start, row_stride: columns, repeats: false }.from(line * length + kept.start - first, 0);
                let target = Target {
                    start: output.wrapping_add(pixel * outputs + channel),
                    row_stride: outputs,
                    rows: kept.len(),
                    columns,
                };
                // SAFETY: as above.
                unsafe { epilogue.complete_from(source, target, pixel, channel) }
            }
        }
    }
}

impl Kernel for Direct {
    fn scratch(&self) -> usize {
        (self.areas[0] + self.areas[1]).saturating_mul(4 * if self.chunks > 1 { self.threads } else { 1 })
    }

    fn works_in_place(&self, input: usize) -> bool {
        self.transposed.is_none() && self.in_place.writes_once() && self.epilogue.reads_once(input)
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let ranges = [call.inputs[0], call.inputs[1], call.outputs[0], call.scratch];
        let (epilogue, halt) = (self.epilogue.bind(call.inputs), call.halt);
        call.crew.parallel_for(self.chunks, |chunk, member| {
            let mut pointers = ranges.map(|range| range.pointer::<f32>());
            pointers[3] =
                pointers[3].wrapping_add(if self.chunks > 1 { member * (self.areas[0] + self.areas[1]) } else { 0 });
            for task in halt.cut(share(self.tasks(), chunk, self.chunks)) {
                // SAFETY: these are the call's ranges, and each member has its own scratch space.
                unsafe { self.run_task(task, pointers, &epilogue) }
            }
        });
        Ok(())
    }
}
