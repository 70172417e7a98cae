//! The position of the largest element in each window of a pool. Ties go to the first, and NaN is the largest.

use std::hint::select_unpredictable;
use std::marker::PhantomData;
use std::ops::Range;

use oarlock_ir::geometry::Sweep;
use oarlock_ir::{Pool, PoolKind};

use super::number::{Number, with_number};
use super::pool::{Line, Planes};
use crate::tuned::image::taps_inside;
use crate::tuned::walk::share;
use crate::{Call, Error, Kernel, Layout, Machine};

/// So many windows of a row are searched side by side, a tap at a time.
const PIECE: usize = 256;

struct Positions<T> {
    planes: Planes,
    is_column_major: bool,
    chunks: usize,
    element: PhantomData<T>,
}

/// The pool of a tensor that is not empty. A window that holds only padding is an error, which the reference kernel gives.
pub fn prepare(machine: &Machine, pool: &Pool, input: &Layout) -> Option<Box<dyn Kernel>> {
    let planes = Planes::new(pool, input)?;
    let sweeps = [planes.slices, planes.rows, planes.columns];
    let has_empty_window = |sweep: &Sweep| {
        sweep.output > sweep.input + sweep.taps.min(sweep.input)
            || (0..sweep.output).any(|output| taps_inside(sweep, output).is_empty())
    };
    if pool.window.channels_last || sweeps.iter().any(has_empty_window) {
        return None;
    }
    // A tap takes about a nanosecond.
    let taps = sweeps.iter().fold(planes.line_count() * planes.columns.output, |all, one| all.saturating_mul(one.taps));
    let chunks = machine.chunks(planes.line_count(), taps);
    let is_column_major = pool.kind == PoolKind::ArgMaxColumnMajor;
    with_number!(input.dtype, T => {
        Some(Box::new(Positions::<T> { planes, is_column_major, chunks, element: PhantomData }) as Box<dyn Kernel>)
    }, F32 f32, F64 f64, I8 i8, U8 u8)
}

/// The inputs that the taps of an output read.
#[inline(always)]
fn sources(sweep: &Sweep, output: usize) -> impl Iterator<Item = usize> {
    taps_inside(sweep, output).map(move |tap| output * sweep.stride + tap * sweep.dilation - sweep.before)
}

impl<T: Number> Positions<T> {
    /// Lets the taps in one row of the input compete for some windows. A window that has no place yet has a negative one.
    fn compete(&self, x: &[T], row_start: usize, windows: &Range<usize>, places: &mut [i64]) {
        let Sweep { input, stride, dilation, before, .. } = self.planes.columns;
        let inside = |window: usize| taps_inside(&self.planes.columns, window);
        for tap in inside(windows.end - 1).start..inside(windows.start).end {
            // The first window in which this tap reads at or beyond a place in the padded row.
            let reaching =
                |place: usize| place.saturating_sub(tap * dilation).div_ceil(stride).clamp(windows.start, windows.end);
            let start = reaching(before);
            let own = start - windows.start..reaching(before + input) - windows.start;
            let mut position = (row_start + start * stride + tap * dilation).wrapping_sub(before);
            for place in &mut places[own] {
                // Choosing between two floats would take a branch, so the best is read again from its place.
                let best = x[select_unpredictable(*place < 0, position, *place as usize)];
                let value = x[position];
                let beats = (*place < 0) | (value > best) | (value.is_nan() & !best.is_nan());
                *place = select_unpredictable(beats, position as i64, *place);
                position += stride;
            }
        }
    }

    /// The position of the same element if the spatial axes were in the opposite order.
    fn column_major(&self, position: usize) -> usize {
        let [depth, height, width] = [self.planes.slices, self.planes.rows, self.planes.columns].map(|one| one.input);
        let pixel = position % (depth * height * width);
        position - pixel + (pixel % width * height + pixel / width % height) * depth + pixel / (width * height)
    }
}

impl<T: Number> Kernel for Positions<T> {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Planes { slices, rows, columns, .. } = &self.planes;
        let Call { outputs, halt, .. } = *call;
        let x = call.input::<T>(0);
        call.crew.parallel_for(self.chunks, |chunk, _| {
            let numbers = share(self.planes.line_count(), chunk, self.chunks);
            // SAFETY: each chunk has its own rows of the result.
            let results =
                unsafe { outputs[0].elements_mut(numbers.start * columns.output..numbers.end * columns.output) };
            for (Line { image, slice, row }, places) in
                self.planes.lines(numbers).zip(results.chunks_mut(columns.output))
            {
                for (piece, places) in halt.cut(places.chunks_mut(PIECE).enumerate()) {
                    let windows = PIECE * piece..PIECE * piece + places.len();
                    places.fill(-1);
                    for slice in sources(slices, slice) {
                        for row in sources(rows, row) {
                            let row_start = self.planes.input_row(image, slice, row) * columns.input;
                            self.compete(x, row_start, &windows, places);
                        }
                    }
                    if self.is_column_major {
                        places.iter_mut().for_each(|place| *place = self.column_major(*place as usize) as i64);
                    }
                }
            }
        });
        Ok(())
    }
}
