//! Depthwise convolution: a vector of channels for a *run* of pixels at a time, with each input loaded once per row.

use std::ops::Range;

use super::Tensors;
use super::weights::CHANNEL_BLOCK;
use crate::tuned::epilogue::{BoundEpilogue, Epilogue, Finish, TileExtent};
use crate::tuned::image::{Image, SPAN_UNIT, Span, reach, taps_inside};
use crate::tuned::matrix::{MatrixMut, Position};
use crate::tuned::simd::{Simd, tiered};
use crate::{Call, Error, Kernel, Machine, Tier};

/// The pixels of a run: their sums and a row of up to seven taps fit sixteen registers.
const RUN: usize = SPAN_UNIT;
/// As a window's width and stride, this stands for whatever the image says.
const ANY: usize = 0;

type ConvolveSpan = unsafe fn(Tier, &Image, &Tensors, &BoundEpilogue<'_>, Span);

struct Depthwise {
    tier: Tier,
    image: Image,
    convolve_span: ConvolveSpan,
    epilogue: Epilogue,
    chunks: usize,
}

pub fn prepare(machine: &Machine, image: Image, epilogue: Epilogue) -> Box<dyn Kernel> {
    /// Loading, finishing and storing a result take about as long as this many taps.
    const TAPS_OF_OVERHEAD: usize = 8;
    const TAPS_A_NANOSECOND: usize = 40;
    let convolve_span: ConvolveSpan = match (image.columns.taps, image.columns.stride, image.columns.dilation) {
        (3, 1, 1) => convolve_span::<3, 1>,
        (3, 2, 1) => convolve_span::<3, 2>,
        (5, 1, 1) => convolve_span::<5, 1>,
        (5, 2, 1) => convolve_span::<5, 2>,
        (7, 1, 1) => convolve_span::<7, 1>,
        _ => convolve_span::<ANY, ANY>,
    };
    let taps = image.taps() + TAPS_OF_OVERHEAD;
    let nanoseconds = (image.output_pixels() * image.outputs).saturating_mul(taps) / TAPS_A_NANOSECOND;
    let chunks = machine.chunks(image.output_pixels(), nanoseconds);
    Box::new(Depthwise { tier: machine.tier, image, convolve_span, epilogue, chunks })
}

/// What one run of pixels reads and writes, at channel 0.
struct Run<'a> {
    image: &'a Image,
    /// The first row of taps that is inside the input, at the run's first column, which may be padding.
    input: *const f32,
    /// The weights of that row of taps.
    weights: *const f32,
    /// The rows of taps that are inside the input.
    rows: usize,
    /// The taps along a volume's slices that are inside the input. Each has that many rows.
    slices: usize,
    /// The pixels from one of those to the next.
    slice_step: usize,
    /// The columns that are inside the input, counted from the run's first.
    inside: Range<usize>,
    output: *mut f32,
    pixels: usize,
    finish: Finish,
}

/// Computes `lanes` channels of a run. Without `EDGE`, the run is whole and touches no padding.
///
/// # Safety
/// The run must be as its fields say, with pixels that are this thread's, and the image must have these channels.
#[inline(always)]
unsafe fn convolve_vector<S: Simd, const TAPS: usize, const STRIDE: usize, const EDGE: bool>(
    s: S,
    run: &Run<'_>,
    channel: usize,
    lanes: usize,
) {
    let Image { rows, columns, inputs: channels, .. } = *run.image;
    let tap_stride = channels.next_multiple_of(CHANNEL_BLOCK);
    let is_inside = |column: usize| !EDGE || run.inside.contains(&column);
    let mut sums = [[s.splat(0.0)]; RUN];
    let mut slice = 0;
    let mut row = 0;
    for _ in 0..run.slices * run.rows {
        let pixel = slice * run.slice_step + row * rows.dilation * columns.input;
        let line = run.input.wrapping_add(pixel * channels + channel);
        let weights = run.weights.wrapping_add((slice * rows.taps + row) * columns.taps * tap_stride + channel);
        row += 1;
        if row == run.rows {
            row = 0;
            slice += 1;
        }
        if TAPS == ANY {
            for tap in 0..columns.taps {
                // SAFETY: each tap's weights are padded to whole vectors.
                let weight = unsafe { s.load(weights.add(tap * tap_stride)) };
                for (pixel, [sum]) in sums.iter_mut().enumerate() {
                    let column = pixel * columns.stride + tap * columns.dilation;
                    if is_inside(column) {
                        // SAFETY: the row and the column are inside the input.
                        let value = unsafe { s.load_some(line.wrapping_add(column * channels), lanes) };
                        *sum = s.mul_add(value, weight, *sum);
                    }
                }
            }
            continue;
        }
        let mut taps = [s.splat(0.0); TAPS];
        for (tap, weight) in taps.iter_mut().enumerate() {
            // SAFETY: each tap's weights are padded to whole vectors.
            *weight = unsafe { s.load(weights.add(tap * tap_stride)) };
        }
        let mut from = line;
        // Spelled out, because the sums stay in registers only if every index is a constant.
        macro_rules! columns {
            ($($column:literal)*) => {$(
                if $column < (RUN - 1) * STRIDE + TAPS && is_inside($column) {
                    // SAFETY: the row and the column are inside the input.
                    let value = unsafe { s.load_some(from, lanes) };
                    for (pixel, [sum]) in sums.iter_mut().enumerate() {
                        if let Some(&weight) = taps.get(usize::wrapping_sub($column, pixel * STRIDE)) {
                            *sum = s.mul_add(value, weight, *sum);
                        }
                    }
                }
                from = from.wrapping_add(channels);
            )*};
        }
        columns!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18);
        let _ = from;
    }
    let pixels = if EDGE { run.pixels } else { RUN };
    let extent = TileExtent { rows: pixels, row_step: 1, tail: lanes };
    // SAFETY: the finish starts at the run's first pixel, and has all its pixels and channels.
    unsafe { run.finish.apply(s, &mut sums, Position { row: 0, column: channel }, extent) };
    for (pixel, &[sum]) in sums.iter().enumerate() {
        if pixel < pixels {
            // SAFETY: these are channels of one of the run's own pixels.
            unsafe { s.store_some(run.output.add(pixel * channels + channel), lanes, sum) };
        }
    }
}

tiered!(
    /// # Safety
    /// The tensors and the epilogue must be of one call on this image, in which no other thread has this span.
    unsafe fn convolve_span<const TAPS: usize, const STRIDE: usize>(
        s: S,
        image: &Image,
        tensors: &Tensors,
        epilogue: &BoundEpilogue<'_>,
        span: Span,
    ) {
        let Image { rows, columns, inputs: channels, .. } = *image;
        let whole_channels = channels / S::LANES * S::LANES;
        let down = taps_inside(&rows, span.row);
        let first_row = rows.source(span.row, down.start).unwrap_or(0);
        let deep = taps_inside(&image.slices, span.number % image.slices.output);
        let first_image = image.source_image(span.number, deep.start).unwrap_or(0);
        let line = tensors.input.wrapping_add(image.input_offset(first_image, first_row, 0));
        let first_tap = (deep.start * rows.taps + down.start) * columns.taps;
        let weights = tensors.weights.wrapping_add(first_tap * channels.next_multiple_of(CHANNEL_BLOCK));
        for column in span.columns.clone().step_by(RUN) {
            let first = column * columns.stride;
            let pixel = image.output_pixel(span.number, span.row, column);
            let run = Run {
                image,
                input: line.wrapping_add(first.wrapping_sub(columns.before).wrapping_mul(channels)),
                weights,
                rows: down.len(),
                slices: deep.len(),
                slice_step: image.slice_step(),
                inside: columns.before.saturating_sub(first)..(columns.before + columns.input).saturating_sub(first),
                output: tensors.output.wrapping_add(pixel * channels),
                pixels: RUN.min(span.columns.end - column),
                finish: epilogue.finish.at(pixel, 0),
            };
            let is_plain = run.pixels == RUN && run.inside.start == 0 && run.inside.end >= reach(&columns, RUN);
            for channel in (0..whole_channels).step_by(S::LANES) {
                // SAFETY: the run lies within the span, and the image has a whole vector of channels from here on.
                unsafe {
                    if is_plain {
                        convolve_vector::<S, TAPS, STRIDE, false>(s, &run, channel, S::LANES);
                    } else {
                        convolve_vector::<S, TAPS, STRIDE, true>(s, &run, channel, S::LANES);
                    }
                }
            }
            if whole_channels < channels {
                // SAFETY: the run lies within the span, and these are the image's last channels.
                unsafe { convolve_vector::<S, ANY, ANY, true>(s, &run, whole_channels, channels - whole_channels) };
            }
            // SAFETY: these are the run's pixels, which have just been written.
            unsafe { epilogue.complete(MatrixMut::dense(run.output, run.pixels, channels), pixel, 0) };
        }
    }
);

impl Kernel for Depthwise {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let tensors = Tensors::of(call);
        let epilogue = self.epilogue.bind(call.inputs);
        let halt = call.halt;
        call.crew.parallel_for(self.chunks, |chunk, _| {
            for span in halt.cut(self.image.spans(chunk, self.chunks)) {
                // SAFETY: both are of this call, and no other chunk has these pixels.
                unsafe { (self.convolve_span)(self.tier, &self.image, &tensors, &epilogue, span) }
            }
        });
        Ok(())
    }
}
