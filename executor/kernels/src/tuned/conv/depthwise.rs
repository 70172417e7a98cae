//! Depthwise convolution: a vector of channels for a run of pixels at a time, with each input loaded once per row.

use std::ops::Range;

use super::weights::CHANNEL_BLOCK;
use crate::tuned::chain::Target;
use crate::tuned::epilogue::{Bound, Epilogue, Finish};
use crate::tuned::image::{Image, reach, taps_inside};
use crate::tuned::simd::{Simd, tiered};
use crate::{Call, Error, Kernel, Machine, Tier};

/// The pixels of a run.
const RUN: usize = 8;

type RowKernel = unsafe fn(Tier, &Image, [*mut f32; 3], &Bound<'_>, usize, Range<usize>);

struct Depthwise {
    tier: Tier,
    image: Image,
    row_kernel: RowKernel,
    epilogue: Epilogue,
    chunks: usize,
}

pub fn prepare(machine: &Machine, image: Image, epilogue: Epilogue) -> Box<dyn Kernel> {
    let row_kernel: RowKernel = match (image.columns.taps, image.columns.stride, image.columns.dilation) {
        (3, 1, 1) => convolve_row::<3, 1>,
        (3, 2, 1) => convolve_row::<3, 2>,
        (5, 1, 1) => convolve_row::<5, 1>,
        (5, 2, 1) => convolve_row::<5, 2>,
        (7, 1, 1) => convolve_row::<7, 1>,
        _ => convolve_row::<0, 0>,
    };
    let nanoseconds =
        (image.output_pixels() * image.outputs).saturating_mul(image.rows.taps * image.columns.taps + 8) / 40;
    Box::new(Depthwise {
        tier: machine.tier,
        image,
        row_kernel,
        epilogue,
        chunks: machine.chunks(image.output_pixels(), nanoseconds),
    })
}

/// What one run of pixels reads and writes, at channel 0.
struct Run<'a> {
    image: &'a Image,
    /// The first row of taps that is inside the input, at the run's first column, which may be padding.
    input: *const f32,
    weights: *const f32,
    rows: usize,
    /// The columns that are inside the input, counted from the run's first.
    inside: Range<usize>,
    output: *mut f32,
    pixels: usize,
    finish: Finish,
}

/// With `TAPS` of 0, the window's width, stride and dilation are whatever the image says. Without `EDGE`, the run is
/// whole, touches no padding, and has a full vector of channels.
#[inline(always)]
unsafe fn convolve_vector<S: Simd, const TAPS: usize, const STRIDE: usize, const EDGE: bool>(
    s: S,
    run: &Run<'_>,
    channel: usize,
    lanes: usize,
) {
    let Image { rows, columns, inputs: channels, .. } = *run.image;
    let (padded, mut sums) = (channels.next_multiple_of(CHANNEL_BLOCK), [[s.splat(0.0)]; RUN]);
    let is_inside = |column: usize| !EDGE || run.inside.contains(&column);
    // SAFETY: only columns inside the input are read, and only the run's own pixels written.
    unsafe {
        for row in 0..run.rows {
            let line = run.input.wrapping_add(row * rows.dilation * columns.input * channels + channel);
            let weights = run.weights.add(row * columns.taps * padded + channel);
            if TAPS == 0 {
                for tap in 0..columns.taps {
                    let weight = s.load(weights.add(tap * padded));
                    for (pixel, [sum]) in sums.iter_mut().enumerate() {
                        let column = pixel * columns.stride + tap * columns.dilation;
                        if is_inside(column) {
                            *sum = s.mul_add(s.load_some(line.wrapping_add(column * channels), lanes), weight, *sum);
                        }
                    }
                }
                continue;
            }
            let mut taps = [s.splat(0.0); TAPS];
            for (tap, weight) in taps.iter_mut().enumerate() {
                *weight = s.load(weights.add(tap * padded));
            }
            let mut from = line;
            // Spelled out, because the sums stay in registers only if every index is a constant.
            macro_rules! columns {
                ($($column:literal)*) => {$(
                    if $column < (RUN - 1) * STRIDE + TAPS && is_inside($column) {
                        let value = s.load_some(from, lanes);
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
        run.finish.apply(s, &mut sums, (0, channel), (pixels, 1), lanes);
        for (pixel, &[sum]) in sums.iter().enumerate() {
            if pixel < pixels {
                s.store_some(run.output.add(pixel * channels + channel), lanes, sum);
            }
        }
    }
}

tiered!(
    /// # Safety
    /// The pointers must be the input, the packed weights and the result, and these pixels of the line this thread's.
    unsafe fn convolve_row<const TAPS: usize, const STRIDE: usize>(
        s: S,
        image: &Image,
        pointers: [*mut f32; 3],
        epilogue: &Bound<'_>,
        line: usize,
        span: Range<usize>,
    ) {
        let (Image { rows, columns, inputs: channels, .. }, [input, weights, output]) = (*image, pointers);
        let (number, row, full) = (line / rows.output, line % rows.output, channels / S::LANES * S::LANES);
        let down = taps_inside(&rows, row);
        let start = input.wrapping_add(image.input_offset(number, rows.source(row, down.start).unwrap_or(0), 0));
        for column in span.clone().step_by(RUN) {
            let (first, pixel) = (column * columns.stride, image.output_pixel(number, row, column));
            let run = Run {
                image,
                input: start.wrapping_add(first.wrapping_sub(columns.before).wrapping_mul(channels)),
                weights: weights.wrapping_add(down.start * columns.taps * channels.next_multiple_of(CHANNEL_BLOCK)),
                rows: down.len(),
                inside: columns.before.saturating_sub(first)..(columns.before + columns.input).saturating_sub(first),
                output: output.wrapping_add(pixel * channels),
                pixels: RUN.min(span.end - column),
                finish: epilogue.finish.from(pixel, 0),
            };
            let is_plain = run.pixels == RUN && run.inside.start == 0 && run.inside.end >= reach(&columns, RUN);
            // SAFETY: passed on to the caller.
            unsafe {
                for channel in (0..full).step_by(S::LANES) {
                    match is_plain {
                        true => convolve_vector::<S, TAPS, STRIDE, false>(s, &run, channel, S::LANES),
                        false => convolve_vector::<S, TAPS, STRIDE, true>(s, &run, channel, S::LANES),
                    }
                }
                if full < channels {
                    convolve_vector::<S, 0, 0, true>(s, &run, full, channels - full);
                }
                epilogue.complete(
                    Target { start: run.output, row_stride: channels, rows: run.pixels, columns: channels },
                    pixel,
                    0,
                );
            }
        }
    }
);

impl Kernel for Depthwise {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let ranges = [call.inputs[0], call.inputs[1], call.outputs[0]];
        let (epilogue, image, halt) = (self.epilogue.bind(call.inputs), &self.image, call.halt);
        call.crew.parallel_for(self.chunks, |chunk, _| {
            for (line, span) in halt.cut(image.pieces(chunk, self.chunks)) {
                // SAFETY: no other chunk has these pixels.
                unsafe {
                    (self.row_kernel)(self.tier, image, ranges.map(|range| range.pointer()), &epilogue, line, span)
                }
            }
        });
        Ok(())
    }
}
