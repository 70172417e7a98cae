//! Maximum and average pools of `f32` with channels last.

use oarlock_ir::geometry::Sweep;
use oarlock_ir::{Pool, PoolKind};

use super::image::{Image, channels_first, taps_inside};
use super::math;
use super::simd::{Simd, tiered};
use crate::{Call, Error, Kernel, Layout, Machine, Request, Tier};

struct Pooling {
    tier: Tier,
    kind: PoolKind,
    image: Image,
    chunks: usize,
}

pub fn prepare(machine: &Machine, request: &Request<'_>, pool: &Pool) -> Option<Box<dyn Kernel>> {
    let (input, result) = (request.operands[0].layout, &request.results[0]);
    let prepare = |input: &Layout, result: &Layout| {
        let image = Image::new(input, result, |axis, length| Sweep::of_pool(pool, axis, length).ok())?;
        let chunks = machine.chunks(
            image.output_pixels(),
            result.count().saturating_mul(image.rows.taps * image.columns.taps + 4) / 16,
        );
        Some(Box::new(Pooling { tier: machine.tier, kind: pool.kind, image, chunks }) as Box<dyn Kernel>)
    };
    match pool.kind {
        PoolKind::Max | PoolKind::Average | PoolKind::PaddedAverage if pool.window.channels_last => {
            prepare(input, result)
        }
        PoolKind::Max | PoolKind::Average | PoolKind::PaddedAverage => {
            channels_first(machine, input, result, 1, prepare)
        }
        _ => None,
    }
}

/// The taps of one output pixel: the first, how many down and across, and the distance between them each way.
#[derive(Clone, Copy)]
struct Taps {
    start: *const f32,
    counts: [usize; 2],
    steps: [usize; 2],
}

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
    // SAFETY: the taps are inside the input, and the channels inside a pixel.
    unsafe {
        for row in 0..taps.counts[0] {
            for column in 0..taps.counts[1] {
                let from = taps.start.add(row * taps.steps[0] + column * taps.steps[1] + channel);
                for (vector, total) in totals.iter_mut().enumerate() {
                    let value = s.load_some(from.add(vector * S::LANES), lanes);
                    *total = if divisor.is_some() { s.add(*total, value) } else { math::max(s, value, *total) };
                }
            }
        }
        for (vector, &total) in totals.iter().enumerate() {
            let result = if let Some(divisor) = divisor { s.div(total, s.splat(divisor)) } else { total };
            s.store_some(to.add(channel + vector * S::LANES), lanes, result);
        }
    }
}

tiered!(
    /// # Safety
    /// The operands must be the pool's, and these pixels of this row of the result this thread's.
    unsafe fn pool_row(
        s: S,
        pooling: &Pooling,
        input: *const f32,
        output: *mut f32,
        line: usize,
        span: std::ops::Range<usize>,
    ) {
        let image @ Image { rows, columns, inputs: channels, .. } = pooling.image;
        let padded = |sweep: Sweep, at| {
            taps_inside(&Sweep { input: sweep.before + sweep.input + sweep.after, before: 0, ..sweep }, at).len()
        };
        let (number, row) = (line / rows.output, line % rows.output);
        let (down, wide) = (taps_inside(&rows, row), channels / (4 * S::LANES) * (4 * S::LANES));
        for column in span {
            let across = taps_inside(&columns, column);
            let first = image.input_offset(
                number,
                rows.source(row, down.start).unwrap_or(0),
                columns.source(column, across.start).unwrap_or(0),
            );
            let steps = [(rows.dilation * channels).wrapping_mul(columns.input), columns.dilation * channels];
            let taps = Taps { start: input.wrapping_add(first), counts: [down.len(), across.len()], steps };
            let divisor = match pooling.kind {
                PoolKind::Average => Some((down.len() * across.len()) as f32),
                PoolKind::PaddedAverage => Some((padded(rows, row) * padded(columns, column)) as f32),
                _ => None,
            };
            // SAFETY: passed on to the caller.
            unsafe {
                let to = output.add(image.output_pixel(number, row, column) * channels);
                for channel in (0..wide).step_by(4 * S::LANES) {
                    pool_vectors::<S, 4>(s, taps, divisor, to, channel, S::LANES);
                }
                for channel in (wide..channels).step_by(S::LANES) {
                    pool_vectors::<S, 1>(s, taps, divisor, to, channel, S::LANES.min(channels - channel));
                }
            }
        }
    }
);

impl Kernel for Pooling {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let (input, output, image, halt) = (call.inputs[0], call.outputs[0], &self.image, call.halt);
        call.crew.parallel_for(self.chunks, |chunk, _| {
            for (line, span) in halt.cut(image.pieces(chunk, self.chunks)) {
                // SAFETY: no other chunk has these pixels.
                unsafe { pool_row(self.tier, self, input.pointer(), output.pointer(), line, span) }
            }
        });
        Ok(())
    }
}
