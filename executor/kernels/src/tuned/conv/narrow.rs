//! A convolution with few outputs and three taps across, at stride 1.
//!
//! With one vector of outputs, a product's tile would use each element that it broadcasts only once, and wait for its loads.
//! Here the tile is a *run* of neighbouring pixels, so each element serves the three windows that hold it. A column in the
//! padding reads a pixel of zeros, and a line in the padding is skipped, so nothing is copied.

use super::Tensors;
use super::weights::Filters;
use crate::tuned::epilogue::{BoundEpilogue, Epilogue, TileExtent};
use crate::tuned::image::{Image, SPAN_UNIT, Span, taps_inside};
use crate::tuned::matrix::{MatrixMut, Position};
use crate::tuned::product::nanoseconds;
use crate::tuned::simd::{Simd, tiered};
use crate::{Call, Error, Kernel, Machine, Tier};

/// The pixels of a run: enough sums for two multiply-adds a cycle, with a general register for each column that they read.
const RUN: usize = SPAN_UNIT;
const TAPS: usize = 3;

struct Narrow {
    tier: Tier,
    image: Image,
    epilogue: Epilogue,
    chunks: usize,
}

/// Whether this kernel can do a convolution, and is the faster for it.
pub fn suits(image: &Image, filters: &Filters) -> bool {
    let columns = image.columns;
    (columns.taps, columns.stride, columns.dilation) == (TAPS, 1, 1)
        && filters.groups == 1
        && filters.outputs <= filters.panels.lanes
        && columns.output >= RUN
}

pub fn prepare(machine: &Machine, image: Image, filters: &Filters, epilogue: Epilogue) -> Box<dyn Kernel> {
    let multiply_adds = image.output_pixels().saturating_mul(filters.compact_size());
    let chunks = machine.chunks(image.output_pixels(), nanoseconds(multiply_adds));
    Box::new(Narrow { tier: machine.tier, image, epilogue, chunks })
}

/// Adds one line of taps to a run's sums.
///
/// # Safety
/// Each pixel must have `inputs` elements, and `weights` a vector for each of them in each of the three taps.
#[inline(always)]
unsafe fn add_line<S: Simd>(
    s: S,
    sums: &mut [[S::Vector; 1]; RUN],
    pixels: &[*const f32; RUN + TAPS - 1],
    weights: *const f32,
    inputs: usize,
) {
    for input in 0..inputs {
        let mut taps = [s.splat(0.0); TAPS];
        for (tap, weight) in taps.iter_mut().enumerate() {
            // SAFETY: this is the vector of one input in one tap.
            *weight = unsafe { s.load(weights.add((tap * inputs + input) * S::LANES)) };
        }
        // Spelled out, because the sums stay in registers only if every index is a constant.
        macro_rules! columns {
            ($($column:literal)*) => {$(
                // SAFETY: every pixel has this element.
                let value = s.splat(unsafe { *pixels[$column].add(input) });
                for (tap, &weight) in taps.iter().enumerate() {
                    if let Some([sum]) = sums.get_mut(usize::wrapping_sub($column, tap)) {
                        *sum = s.mul_add(value, weight, *sum);
                    }
                }
            )*};
        }
        columns!(0 1 2 3 4 5 6 7 8 9);
    }
}

tiered!(
    /// # Safety
    /// The tensors and the epilogue must be of one call on this image, in which no other thread has this span. `zeros` must
    /// be a pixel of them.
    unsafe fn convolve_span(
        s: S,
        image: &Image,
        tensors: &Tensors,
        zeros: *const f32,
        epilogue: &BoundEpilogue<'_>,
        span: Span,
    ) {
        let Image { slices, rows, columns, inputs, outputs, .. } = *image;
        let deep = taps_inside(&slices, span.number % slices.output);
        let down = taps_inside(&rows, span.row);
        let source = image.source_image(span.number, deep.start).unwrap_or(0);
        let first_line = image.input_offset(source, rows.source(span.row, down.start).unwrap_or(0), 0);
        let slice_step = image.slice_step().wrapping_mul(inputs);
        let row_step = (rows.dilation * columns.input).wrapping_mul(inputs);
        for column in span.columns.clone().step_by(RUN) {
            let first = column.wrapping_sub(columns.before);
            let mut sums = [[s.splat(0.0)]; RUN];
            for (slice, slice_tap) in deep.clone().enumerate() {
                for (row, row_tap) in down.clone().enumerate() {
                    let line = tensors.input.wrapping_add(first_line + slice * slice_step + row * row_step);
                    let mut pixels = [zeros; RUN + TAPS - 1];
                    for (index, pixel) in pixels.iter_mut().enumerate() {
                        let source = first.wrapping_add(index);
                        *pixel = if source < columns.input { line.wrapping_add(source * inputs) } else { zeros };
                    }
                    let weights = (slice_tap * rows.taps + row_tap) * TAPS * inputs * S::LANES;
                    // SAFETY: each pixel is inside the input or is the zeros, and the one panel is a vector wide.
                    unsafe { add_line(s, &mut sums, &pixels, tensors.weights.add(weights), inputs) };
                }
            }

            let pixel = image.output_pixel(span.number, span.row, column);
            let count = RUN.min(span.columns.end - column);
            let extent = TileExtent { rows: count, row_step: 1, tail: outputs };
            // SAFETY: the finish's inputs have all the run's pixels and channels.
            unsafe { epilogue.finish.apply(s, &mut sums, Position { row: pixel, column: 0 }, extent) };
            for (index, &[sum]) in sums.iter().enumerate() {
                if index < count {
                    // SAFETY: this is one of the span's own pixels.
                    unsafe { s.store_some(tensors.output.add((pixel + index) * outputs), outputs, sum) };
                }
            }
        }
        let pixel = image.output_pixel(span.number, span.row, span.columns.start);
        let written = MatrixMut::dense(tensors.output.wrapping_add(pixel * outputs), span.columns.len(), outputs);
        // SAFETY: these are the span's pixels, which have just been written.
        unsafe { epilogue.complete(written, pixel, 0) };
    }
);

impl Kernel for Narrow {
    fn scratch(&self) -> usize {
        self.image.inputs * size_of::<f32>()
    }

    fn works_in_place(&self, input: usize) -> bool {
        self.epilogue.reads_once(input)
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let zeros = call.scratch::<f32>();
        zeros.fill(0.0);
        let tensors = Tensors::of(call);
        let epilogue = self.epilogue.bind(call.inputs);
        let halt = call.halt;
        call.crew.parallel_for(self.chunks, |chunk, _| {
            for span in halt.cut(self.image.spans(chunk, self.chunks)) {
                // SAFETY: all are of this call, and no other chunk has these pixels.
                unsafe { convolve_span(self.tier, &self.image, &tensors, zeros.as_ptr(), &epilogue, span) }
            }
        });
        Ok(())
    }
}
