//! Pools whose vectors run along the rows of an image: those with channels first, with few channels, or not of `f32`.
//!
//! The maximum of a box is the maximum of its columns' maxima, and likewise its sum. So a window of `n × n` costs `2n` taps.
//! First, the rows of the input that a row of the result reads are combined into one *line*, which has the padding at its
//! ends. A few lines lie one after another, so the taps across are then one long loop over all of them, at a stride of 1.
//! Last, the positions that the real stride meets are picked out. Where those lie far apart, only they are computed.

use std::ops::Range;

use oarlock_ir::geometry::Sweep;
use oarlock_ir::{DType, Pool, PoolKind};

use super::Width;
use super::number::Number;
use crate::tuned::copy::copy_matrix;
use crate::tuned::image::{padded_taps, reach, taps_inside};
use crate::tuned::rooms::Rooms;
use crate::tuned::walk::{Axis, even_part, share};
use crate::{Call, Error, Kernel, Layout, Machine};

/// The lines that are worked on together have about this many elements, so that they stay in the first-level cache.
const BAND_ELEMENTS: usize = 2048;

/// A pool's input as `[images, slices, rows, columns, inner]`. With channels first, each channel is an image.
#[derive(Clone, Copy)]
pub struct Planes {
    pub images: usize,
    pub slices: Sweep,
    pub rows: Sweep,
    pub columns: Sweep,
    pub inner: usize,
}

/// Which row of which image of the result a line is for.
#[derive(Clone, Copy)]
pub struct Line {
    pub image: usize,
    pub slice: usize,
    pub row: usize,
}

impl Planes {
    /// `None` for more than three spatial axes.
    pub fn new(pool: &Pool, input: &Layout) -> Option<Self> {
        let axes = pool.taps.len();
        let first = if pool.window.channels_last { 1 } else { 2 };
        let mut sweeps = [Sweep::UNIT; 3];
        for (axis, sweep) in sweeps[3_usize.checked_sub(axes)?..].iter_mut().enumerate() {
            *sweep = Sweep::of_pool(pool, axis, input.shape[first + axis]).ok()?;
        }
        let [slices, rows, columns] = sweeps;
        let images = input.shape[..first].iter().product();
        Some(Self { images, slices, rows, columns, inner: input.shape[first + axes..].iter().product() })
    }

    /// The rows of the whole result.
    pub fn line_count(&self) -> usize {
        self.images * self.slices.output * self.rows.output
    }

    /// Consecutive rows of the result. Short rows could not afford a division each.
    pub fn lines(&self, numbers: Range<usize>) -> impl Iterator<Item = Line> {
        let plane = numbers.start / self.rows.output;
        let row = numbers.start % self.rows.output;
        let mut next = Line { image: plane / self.slices.output, slice: plane % self.slices.output, row };
        numbers.map(move |_| {
            let line = next;
            next.row += 1;
            if next.row == self.rows.output {
                next.row = 0;
                next.slice += 1;
            }
            if next.slice == self.slices.output {
                next.slice = 0;
                next.image += 1;
            }
            line
        })
    }

    /// The number of a row of the input.
    #[inline(always)]
    pub fn input_row(&self, image: usize, slice: usize, row: usize) -> usize {
        (image * self.slices.input + slice) * self.rows.input + row
    }
}

/// Taps that lie evenly apart.
#[derive(Clone, Copy)]
struct Comb {
    count: usize,
    step: usize,
}

/// What is combined into one result: a comb that starts at each tap of another.
#[derive(Clone, Copy)]
struct Taps {
    outer: Comb,
    inner: Comb,
}

/// Writes results whose first taps are consecutive elements of the source.
type CombineRun<T> = fn(Width, &[T], Taps, &mut [T]);

/// Writes all results in blocks of `N`, of which the last may overlap the one before it.
#[inline(always)]
fn combine_blocks<T: Number, const N: usize>(
    source: &[T],
    taps: Taps,
    results: &mut [T],
    identity: T,
    combine: impl Fn(T, T) -> T,
) {
    let last = results.len() - N;
    for block in 0..results.len().div_ceil(N) {
        let start = last.min(block * N);
        let mut totals = [identity; N];
        for outer in 0..taps.outer.count {
            for inner in 0..taps.inner.count {
                let values = &source[start + outer * taps.outer.step + inner * taps.inner.step..][..N];
                for (total, &value) in totals.iter_mut().zip(values) {
                    *total = combine(*total, value);
                }
            }
        }
        results[start..][..N].copy_from_slice(&totals);
    }
}

#[inline(always)]
fn combine_run<T: Number, const IS_MAX: bool>(source: &[T], taps: Taps, results: &mut [T]) {
    let identity = if IS_MAX { T::LEAST } else { T::ZERO };
    let combine = |total: T, value: T| if IS_MAX { total.greatest(value) } else { total.plus(value) };
    match results.len() {
        32.. => combine_blocks::<T, 32>(source, taps, results, identity, combine),
        8.. => combine_blocks::<T, 8>(source, taps, results, identity, combine),
        1.. => combine_blocks::<T, 1>(source, taps, results, identity, combine),
        0 => {}
    }
}

fn combine_widely<T: Number, const IS_MAX: bool>(width: Width, source: &[T], taps: Taps, results: &mut [T]) {
    width.run(
        #[inline(always)]
        || combine_run::<T, IS_MAX>(source, taps, results),
    );
}

struct Pooling<T> {
    width: Width,
    kind: PoolKind,
    planes: Planes,
    combine: CombineRun<T>,
    /// The columns of the result that a line covers at most, and the lines of a band. There is one if a row takes several.
    span: usize,
    band: usize,
    /// Each thread's lines, what the taps across make of them, and how many taps each column of an average counts.
    rooms: Rooms<3>,
    chunks: usize,
}

/// Whether a line with its padding is in proportion to a row of the input.
fn has_short_lines(planes: &Planes) -> bool {
    reach(&planes.columns, 1) <= 2 * planes.columns.input + BAND_ELEMENTS
}

/// Whether this way is quicker for `f32` than the one whose vectors hold channels. Both numbers are estimates.
pub fn suits_floats(pool: &Pool, input: &Layout) -> bool {
    /// From here on, channels fill a vector of AVX2.
    const ENOUGH_CHANNELS: usize = 8;
    /// Shorter rows are mostly edges, and transposing them to channels last is quicker.
    const LEAST_ROW: usize = 24;
    let last = input.shape[input.rank() - 1];
    let channels = if pool.window.channels_last { last } else { input.shape[1] };
    let has_long_rows = !pool.window.channels_last && last >= LEAST_ROW;
    let fits = input.count() > 0 && Planes::new(pool, input).is_some_and(|planes| has_short_lines(&planes));
    fits && (channels < ENOUGH_CHANNELS || has_long_rows)
}

/// The pool of a tensor that is not empty, unless only another kernel can do it.
pub fn prepare(machine: &Machine, pool: &Pool, input: &Layout) -> Option<Box<dyn Kernel>> {
    let planes = Planes::new(pool, input).filter(has_short_lines)?;
    let kind = pool.kind;
    let is_average = matches!(kind, PoolKind::Average | PoolKind::PaddedAverage);
    Some(match (kind, input.dtype) {
        (PoolKind::Max, DType::F32) => Pooling::boxed(machine, kind, planes, combine_widely::<f32, true>),
        (PoolKind::Max, DType::F64) => Pooling::boxed(machine, kind, planes, combine_widely::<f64, true>),
        (PoolKind::Max, DType::U8) => Pooling::boxed(machine, kind, planes, combine_widely::<u8, true>),
        (PoolKind::Max, DType::I8) => Pooling::boxed(machine, kind, planes, combine_widely::<i8, true>),
        (_, DType::F32) if is_average => Pooling::boxed(machine, kind, planes, combine_widely::<f32, false>),
        (_, DType::F64) if is_average => Pooling::boxed(machine, kind, planes, combine_widely::<f64, false>),
        _ => return None,
    })
}

impl<T: Number> Pooling<T> {
    fn boxed(machine: &Machine, kind: PoolKind, planes: Planes, combine: CombineRun<T>) -> Box<dyn Kernel> {
        /// Filling a line and picking from it take about as long as this many taps.
        const TAPS_OF_OVERHEAD: usize = 4;
        const TAPS_A_NANOSECOND: usize = 12;
        /// About a millisecond of work, after which a run may halt. A span still fills a block of results.
        const MOST_TERMS: usize = 1 << 23;
        const LEAST_SPAN: usize = 32;
        let Planes { slices, rows, columns, inner, .. } = planes;
        // A span is as long as a window, so that neighbouring lines overlap by half at most, unless that would take too long.
        let longest = (MOST_TERMS / columns.taps / inner).max(LEAST_SPAN);
        let span =
            even_part(columns.output, (BAND_ELEMENTS / inner).max(reach(&columns, 1)).min(longest) / columns.stride);
        let spans = columns.output.div_ceil(span);
        let pitch = reach(&columns, span) * inner;
        let band = if spans == 1 { (BAND_ELEMENTS / pitch).clamp(1, planes.line_count()) } else { 1 };

        let taps = slices.taps.saturating_mul(rows.taps).saturating_add(columns.taps + TAPS_OF_OVERHEAD);
        let nanoseconds = (planes.line_count() * spans).saturating_mul(pitch).saturating_mul(taps) / TAPS_A_NANOSECOND;
        let chunks = machine.chunks(planes.line_count().div_ceil(band) * spans, nanoseconds);
        let floats = |elements: usize| (elements * size_of::<T>()).div_ceil(size_of::<f32>());
        let rooms = Rooms::new(machine, chunks, [band * pitch, band * pitch, span * inner].map(floats));
        Box::new(Self { width: Width::new(machine.tier.lanes()), kind, planes, combine, span, band, rooms, chunks })
    }

    /// Writes the lines for some rows and columns of the result.
    fn combine_down(&self, x: &[T], numbers: Range<usize>, span: &Range<usize>, lines: &mut [T]) {
        let Planes { slices, rows, columns, inner, .. } = self.planes;
        let first = span.start * columns.stride;
        let length = reach(&columns, span.len());
        let leading = columns.before.saturating_sub(first).min(length);
        let first_inside = (first + leading).saturating_sub(columns.before).min(columns.input);
        let inside = (columns.input - first_inside).min(length - leading);
        if inside < length {
            lines.fill(if self.kind == PoolKind::Max { T::LEAST } else { T::ZERO });
        }
        let row_elements = columns.input * inner;
        for (Line { image, slice, row }, line) in self.planes.lines(numbers).zip(lines.chunks_exact_mut(length * inner))
        {
            let deep = taps_inside(&slices, slice);
            let down = taps_inside(&rows, row);
            let first_slice = slices.source(slice, deep.start).unwrap_or(0);
            let first_row = self.planes.input_row(image, first_slice, rows.source(row, down.start).unwrap_or(0));
            let taps = Taps {
                outer: Comb { count: deep.len(), step: slices.dilation.wrapping_mul(rows.input * row_elements) },
                inner: Comb { count: down.len(), step: rows.dilation.wrapping_mul(row_elements) },
            };
            let source = &x[first_row * row_elements + first_inside * inner..];
            (self.combine)(self.width, source, taps, &mut line[leading * inner..][..inside * inner]);
        }
    }

    /// Turns lines into `count` columns of results each. `swept` is as long as the lines.
    fn combine_across(&self, lines: &[T], count: usize, swept: &mut [T], results: &mut [T]) {
        /// Windows that start so many elements apart are computed one by one.
        const FAR_APART: usize = 16;
        let Planes { columns, inner, .. } = self.planes;
        let pitch = reach(&columns, count) * inner;
        let step = if count == 1 { inner } else { columns.stride * inner };
        let across = Comb { count: columns.taps, step: columns.dilation.wrapping_mul(inner) };
        let taps = Taps { outer: Comb { count: 1, step: 0 }, inner: across };
        if count == 1 || (columns.stride > 1 && step >= FAR_APART) {
            for (line, row) in lines.chunks_exact(pitch).zip(results.chunks_exact_mut(count * inner)) {
                for (column, pixel) in row.chunks_exact_mut(inner).enumerate() {
                    (self.combine)(self.width, &line[column * step..], taps, pixel);
                }
            }
            return;
        }
        (self.combine)(self.width, lines, taps, &mut swept[..lines.len() - (columns.taps - 1) * across.step]);

        let axis = |length: usize, from: usize, to: usize| Axis { length, strides: [from as isize, to as isize] };
        if columns.stride == 1 || inner == 1 {
            let down = axis(lines.len() / pitch, pitch, count * inner);
            let across = axis(count * inner, columns.stride, 1);
            // SAFETY: each line has `count` windows, and each has a row of that many in the results.
            return unsafe { copy_matrix(swept.as_ptr(), results.as_mut_ptr(), down, across) };
        }
        for (line, row) in swept.chunks_exact(pitch).zip(results.chunks_exact_mut(count * inner)) {
            // SAFETY: the line has `count` windows, and the row has as many pixels.
            unsafe { copy_matrix(line.as_ptr(), row.as_mut_ptr(), axis(count, step, inner), axis(inner, 1, 1)) };
        }
    }

    /// How many taps of one axis an average divides by.
    fn counted_taps(&self, sweep: Sweep, output: usize) -> T {
        T::of_count(match self.kind {
            PoolKind::Average => taps_inside(&sweep, output).len(),
            _ => padded_taps(sweep, output),
        })
    }

    fn divide(&self, numbers: Range<usize>, column_counts: &[T], sums: &mut [T]) {
        for (line, row) in self.planes.lines(numbers).zip(sums.chunks_exact_mut(column_counts.len())) {
            let rows = self.counted_taps(self.planes.rows, line.row);
            let count = self.counted_taps(self.planes.slices, line.slice).times(rows);
            for (sum, &column_count) in row.iter_mut().zip(column_counts) {
                *sum = sum.over(count.times(column_count));
            }
        }
    }
}

impl<T: Number> Kernel for Pooling<T> {
    fn scratch(&self) -> usize {
        self.rooms.bytes()
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Planes { columns, inner, .. } = self.planes;
        let Call { outputs, scratch, halt, .. } = *call;
        let x = call.input::<T>(0);
        let spans = columns.output.div_ceil(self.span);
        let tasks = self.planes.line_count().div_ceil(self.band) * spans;
        call.crew.parallel_for(self.chunks, |chunk, member| {
            // SAFETY: each member has its own room, whose areas do not overlap.
            let [lines, swept, counts] = self.rooms.areas(scratch, member).map(|area| unsafe { area.as_slice_mut() });
            let mut counted = 0..0;
            for task in halt.cut(share(tasks, chunk, self.chunks)) {
                let top = task / spans * self.band;
                let numbers = top..self.planes.line_count().min(top + self.band);
                let left = task % spans * self.span;
                let span = left..columns.output.min(left + self.span);
                let first = (top * columns.output + left) * inner;
                // SAFETY: a task is whole rows of the result or a part of one, and no other task has those.
                let results = unsafe { outputs[0].elements_mut(first..first + numbers.len() * span.len() * inner) };

                let length = numbers.len() * reach(&columns, span.len()) * inner;
                self.combine_down(x, numbers.clone(), &span, &mut lines[..length]);
                self.combine_across(&lines[..length], span.len(), &mut swept[..length], results);
                if const { T::IS_INTEGER } || self.kind == PoolKind::Max {
                    continue;
                }
                if counted != span {
                    for (column, counts) in span.clone().zip(counts.chunks_exact_mut(inner)) {
                        counts.fill(self.counted_taps(columns, column));
                    }
                    counted = span.clone();
                }
                self.divide(numbers, &counts[..span.len() * inner], results);
            }
        });
        Ok(())
    }
}
