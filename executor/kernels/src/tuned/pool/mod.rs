//! Maximum and average pools of `f32` over up to three spatial axes. Vectors hold channels, where there are enough.

pub mod bytes;

use oarlock_ir::geometry::Sweep;
use oarlock_ir::{Pool, PoolKind};

use super::image::{Image, Planar, Span, channels_first, padded_taps, taps_inside};
use super::simd::{Simd, tiered};
use super::{math, typed};
use crate::{Call, Error, Kernel, Layout, Machine, Request, Tier};

struct Pooling {
    tier: Tier,
    kind: PoolKind,
    image: Image,
    chunks: usize,
}

/// The pool, unless only the reference kernel can do it or a [`typed`] one is quicker.
pub fn prepare(machine: &Machine, request: &Request<'_>, pool: &Pool) -> Option<Box<dyn Kernel>> {
    /// Finding and storing a result take about as long as this many taps.
    const TAPS_OF_OVERHEAD: usize = 4;
    const TAPS_A_NANOSECOND: usize = 16;
    if !matches!(pool.kind, PoolKind::Max | PoolKind::Average | PoolKind::PaddedAverage) {
        return None;
    }
    let channels_last = |input: &Layout, result: &Layout| {
        let image = Image::new(input, result, |axis, length| Sweep::of_pool(pool, axis, length).ok())?;
        let taps = image.taps().saturating_add(TAPS_OF_OVERHEAD);
        let chunks = machine.chunks(image.output_pixels(), result.count().saturating_mul(taps) / TAPS_A_NANOSECOND);
        Some(Box::new(Pooling { tier: machine.tier, kind: pool.kind, image, chunks }) as Box<dyn Kernel>)
    };
    let input = request.operands[0].layout;
    let result = &request.results[0];
    if typed::pool::suits_floats(pool, input) {
        None
    } else if pool.window.channels_last {
        channels_last(input, result)
    } else {
        channels_first(machine, input, result, 1, channels_last)
    }
}

/// The taps of one output pixel that lie inside the input.
#[derive(Clone, Copy)]
struct Taps {
    first: *const f32,
    counts: Planar,
    /// The elements from one tap to the next.
    steps: Planar,
    /// The same two figures along a volume's slices.
    slices: usize,
    slice_step: usize,
}

/// Pools `VECTORS` vectors of so many lanes: to their average if there is a divisor, and else to their maximum.
///
/// # Safety
/// The taps and the pixel at `to` must have those channels from `channel` on.
#[inline(always)]
unsafe fn pool_vectors<S: Simd, const VECTORS: usize>(
    s: S,
    taps: Taps,
    divisor: Option<f32>,
    to: *mut f32,
    channel: usize,
    lanes: usize,
) {
    let mut totals = [s.splat(if divisor.is_some() { 0.0 } else { f32::NEG_INFINITY }); VECTORS];
    for slice in 0..taps.slices {
        let first = taps.first.wrapping_add(slice * taps.slice_step);
        for down in 0..taps.counts.down {
            for across in 0..taps.counts.across {
                let from = first.wrapping_add(down * taps.steps.down + across * taps.steps.across + channel);
                for (vector, total) in totals.iter_mut().enumerate() {
                    // SAFETY: the caller vouches for these channels of each tap.
                    let value = unsafe { s.load_some(from.add(vector * S::LANES), lanes) };
                    *total = if divisor.is_some() { s.add(*total, value) } else { math::max(s, value, *total) };
                }
            }
        }
    }
    for (vector, &total) in totals.iter().enumerate() {
        let result = if let Some(divisor) = divisor { s.div(total, s.splat(divisor)) } else { total };
        // SAFETY: the caller vouches for these channels of the pixel.
        unsafe { s.store_some(to.add(channel + vector * S::LANES), lanes, result) };
    }
}

tiered!(
    /// # Safety
    /// The tensors must be of one call of this pool, in which no other thread has this span.
    unsafe fn pool_span(s: S, pooling: &Pooling, input: *const f32, output: *mut f32, span: Span) {
        let image @ Image { slices, rows, columns, inputs: channels, .. } = pooling.image;
        let Span { number, row, .. } = span;
        let slice = number % slices.output;
        let deep = taps_inside(&slices, slice);
        let first_image = image.source_image(number, deep.start).unwrap_or(0);
        let slice_step = image.slice_step().wrapping_mul(channels);
        let down = taps_inside(&rows, row);
        let first_row = rows.source(row, down.start).unwrap_or(0);
        let steps = Planar {
            down: (rows.dilation * channels).wrapping_mul(columns.input),
            across: columns.dilation * channels,
        };
        let wide = channels / (4 * S::LANES) * (4 * S::LANES);
        for column in span.columns {
            let across = taps_inside(&columns, column);
            let first = image.input_offset(first_image, first_row, columns.source(column, across.start).unwrap_or(0));
            let counts = Planar { down: down.len(), across: across.len() };
            let taps = Taps { first: input.wrapping_add(first), counts, steps, slices: deep.len(), slice_step };
            let divisor = match pooling.kind {
                PoolKind::Average => Some((deep.len() * counts.area()) as f32),
                PoolKind::PaddedAverage => {
                    let planar = padded_taps(rows, row) * padded_taps(columns, column);
                    Some((padded_taps(slices, slice) * planar) as f32)
                }
                _ => None,
            };
            let to = output.wrapping_add(image.output_pixel(number, row, column) * channels);
            for channel in (0..wide).step_by(4 * S::LANES) {
                // SAFETY: the taps are inside the input, the pixel is the span's, and four whole vectors are left.
                unsafe { pool_vectors::<S, 4>(s, taps, divisor, to, channel, S::LANES) };
            }
            for channel in (wide..channels).step_by(S::LANES) {
                // SAFETY: the taps are inside the input, the pixel is the span's, and so many lanes are left.
                unsafe { pool_vectors::<S, 1>(s, taps, divisor, to, channel, S::LANES.min(channels - channel)) };
            }
        }
    }
);

impl Kernel for Pooling {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Call { inputs, outputs, halt, .. } = *call;
        call.crew.parallel_for(self.chunks, |chunk, _| {
            for span in halt.cut(self.image.spans(chunk, self.chunks)) {
                // SAFETY: both are of this call, and no other chunk has these pixels.
                unsafe { pool_span(self.tier, self, inputs[0].pointer(), outputs[0].pointer(), span) }
            }
        });
        Ok(())
    }
}
