//! Measures the most that one core can compute and read, to set kernels' figures beside.

use std::hint::black_box;
use std::time::Instant;

use super::simd::{prefetch, tiered};
use crate::Machine;

tiered!(
    /// Runs enough independent multiply-adds to keep every unit busy, and returns how many operations that was.
    unsafe fn multiply_adds(s: S, rounds: usize) -> usize {
        let (factor, mut sums) = (s.splat(black_box(0.5)), [s.splat(0.0); 12]);
        for sum in &mut sums {
            *sum = s.splat(black_box(1.0));
        }
        for _ in 0..rounds {
            for sum in &mut sums {
                *sum = s.mul_add(*sum, factor, factor);
            }
        }
        for sum in sums {
            black_box(s.sum(sum));
        }
        rounds * 12 * 2 * S::LANES
    }
);

tiered!(
    /// Reads four streams at once, as the one-row product does.
    unsafe fn read_all(s: S, values: &[f32]) -> f32 {
        let (quarter, mut sums) = (values.len() / 4 / S::LANES * S::LANES, [s.splat(0.0); 4]);
        for position in (0..quarter).step_by(S::LANES) {
            for (stream, sum) in sums.iter_mut().enumerate() {
                let from = values.as_ptr().wrapping_add(stream * quarter + position);
                prefetch::<true>(from.wrapping_add(256).cast());
                // SAFETY: each quarter is a whole number of vectors within the slice.
                *sum = s.add(*sum, unsafe { s.load(from) });
            }
        }
        s.sum(s.add(s.add(sums[0], sums[1]), s.add(sums[2], sums[3])))
    }
);

fn best_rate(mut work: impl FnMut() -> usize) -> f64 {
    let rate = |_| {
        let start = Instant::now();
        work() as f64 / start.elapsed().as_secs_f64() / 1e9
    };
    (0..5).map(rate).fold(0.0, f64::max)
}

/// GFLOP/s in `f32`, and GB/s read from `memory`, which should be much larger than the caches.
pub fn measure_ceilings(machine: &Machine, memory: &mut [f32]) -> (f64, f64) {
    memory.fill(1.0);
    // SAFETY: the tier is a machine's, and the functions ask for nothing else.
    unsafe {
        let read = || {
            black_box(read_all(machine.tier, memory));
            size_of_val(memory)
        };
        (best_rate(|| multiply_adds(machine.tier, 2_000_000)), best_rate(read))
    }
}
