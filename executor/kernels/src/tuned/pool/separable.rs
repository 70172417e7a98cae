//! Pools one spatial axis at a time, for tensors whose channels would not fill a vector.
//!
//! The maximum of a box is the maximum of its rows' maxima, and its average is the average of their averages. So a window
//! of `n × n` costs `2n` taps. At stride 1, a tap is one loop over a run of the result and a shifted run of the input.

use std::ops::Range;

use oarlock_ir::geometry::Sweep;
use oarlock_ir::{Pool, PoolKind};

use super::padded_taps;
use crate::sequence::{Port, Sequence};
use crate::tuned::image::taps_inside;
use crate::tuned::simd::tiered;
use crate::tuned::walk::share;
use crate::{Call, Error, Kernel, Layout, Machine, Tier};

/// A run of the result has about this many elements, so that it stays in the first-level cache from tap to tap.
const RUN: usize = 2048;

/// Pools the middle axis of `[outer, length, inner]`.
struct Stage {
    tier: Tier,
    kind: PoolKind,
    sweep: Sweep,
    outer: usize,
    inner: usize,
    chunks: usize,
}

/// Whether this way is quicker than the one whose vectors hold channels. Both numbers are estimates.
pub fn suits(pool: &Pool, input: &Layout) -> bool {
    /// From here on, channels fill a vector of AVX2.
    const ENOUGH_CHANNELS: usize = 8;
    /// Shorter rows are mostly edges, and transposing them to channels last is quicker.
    const LEAST_ROW: usize = 16;
    let last = input.shape[input.rank() - 1];
    let has_short_windows =
        pool.taps.iter().zip(&input.shape[first_spatial_axis(pool)..]).all(|(taps, size)| taps <= size);
    has_short_windows
        && input.count() > 0
        && if pool.window.channels_last { last < ENOUGH_CHANNELS } else { last >= LEAST_ROW }
}

fn first_spatial_axis(pool: &Pool) -> usize {
    if pool.window.channels_last { 1 } else { 2 }
}

/// The axes go in order, so the last, which has no vectors at larger strides, meets the smallest tensor.
pub fn prepare(machine: &Machine, pool: &Pool, input: &Layout) -> Option<Box<dyn Kernel>> {
    const TAPS_A_NANOSECOND: usize = 4;
    let mut shape = input.shape.clone();
    let mut sequence = Sequence::default();
    let mut source = Port::Input(0);
    for spatial in 0..pool.taps.len() {
        let axis = first_spatial_axis(pool) + spatial;
        let sweep = Sweep::of_pool(pool, spatial, shape[axis]).ok()?;
        shape[axis] = sweep.output;
        let outer: usize = shape[..axis].iter().product();
        let inner: usize = shape[axis + 1..].iter().product();
        let taps = (outer * sweep.output).checked_mul(inner)?.checked_mul(sweep.taps)?;
        let chunks = machine.chunks(outer * sweep.output, taps / TAPS_A_NANOSECOND);
        let is_last = spatial + 1 == pool.taps.len();
        let target = if is_last { Port::Output } else { sequence.temporary(&Layout::dense(input.dtype, &shape)) };
        let stage = Stage { tier: machine.tier, kind: pool.kind, sweep, outer, inner, chunks };
        sequence.push(Box::new(stage), [source], target);
        source = target;
    }
    Some(Box::new(sequence))
}

impl Stage {
    /// Combines each tap of some positions of one `[length, inner]` into their totals.
    #[inline(always)]
    fn add_taps(
        &self,
        source: &[f32],
        positions: &Range<usize>,
        totals: &mut [f32],
        combine: impl Fn(f32, f32) -> f32,
    ) {
        let Self { sweep, inner, .. } = *self;
        for tap in 0..sweep.taps {
            // The first position at which this tap reads at or beyond a place in the padded input.
            let reaching = |place: usize| place.saturating_sub(tap * sweep.dilation).div_ceil(sweep.stride);
            let start = reaching(sweep.before).max(positions.start);
            let end = reaching(sweep.before + sweep.input).min(positions.end);
            if start >= end {
                continue;
            }
            let values = &source[(start * sweep.stride + tap * sweep.dilation - sweep.before) * inner..];
            let totals = &mut totals[(start - positions.start) * inner..(end - positions.start) * inner];
            if sweep.stride == 1 {
                for (total, &value) in totals.iter_mut().zip(values) {
                    *total = combine(*total, value);
                }
            } else if inner == 1 {
                for (index, total) in totals.iter_mut().enumerate() {
                    *total = combine(*total, values[index * sweep.stride]);
                }
            } else {
                for (index, totals) in totals.chunks_exact_mut(inner).enumerate() {
                    for (total, &value) in totals.iter_mut().zip(&values[index * sweep.stride * inner..]) {
                        *total = combine(*total, value);
                    }
                }
            }
        }
    }
}

tiered!(
    /// Writes some positions of one `[length, inner]`.
    unsafe fn pool_run(_s: S, stage: &Stage, source: &[f32], positions: Range<usize>, results: &mut [f32]) {
        if stage.kind == PoolKind::Max {
            results.fill(f32::NEG_INFINITY);
            let larger =
                |most: f32, value: f32| std::hint::select_unpredictable((value > most) | value.is_nan(), value, most);
            return stage.add_taps(source, &positions, results, larger);
        }
        results.fill(0.0);
        stage.add_taps(source, &positions, results, |sum, value| sum + value);
        for (position, sums) in positions.zip(results.chunks_exact_mut(stage.inner)) {
            let count = match stage.kind {
                PoolKind::Average => taps_inside(&stage.sweep, position).len(),
                _ => padded_taps(stage.sweep, position),
            };
            sums.iter_mut().for_each(|sum| *sum /= count as f32);
        }
    }
);

impl Kernel for Stage {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Self { sweep, inner, .. } = *self;
        let Call { outputs, halt, .. } = *call;
        let x = call.input::<f32>(0);
        call.crew.parallel_for(self.chunks, |chunk, _| {
            // A row is one position of one `[length, inner]`.
            let mut rows = share(self.outer * sweep.output, chunk, self.chunks);
            let runs = std::iter::from_fn(|| {
                let start = rows.start;
                rows.start = rows.end.min((start + 1).next_multiple_of(sweep.output)).min(start + RUN.div_ceil(inner));
                (start < rows.end).then_some(start..rows.start)
            });
            for run in halt.cut(runs) {
                let source = &x[run.start / sweep.output * sweep.input * inner..][..sweep.input * inner];
                let first = run.start % sweep.output;
                // SAFETY: each chunk has its own rows of the result.
                let results = unsafe { outputs[0].elements_mut(run.start * inner..run.end * inner) };
                // SAFETY: the tier is a machine's.
                unsafe { pool_run(self.tier, self, source, first..first + run.len(), results) };
            }
        });
        Ok(())
    }
}
