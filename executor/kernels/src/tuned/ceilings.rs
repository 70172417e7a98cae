//! Measures the most that one core can compute and read, to set kernels' figures beside.

use std::hint::black_box;
use std::time::Instant;

use super::simd::{prefetch_near, tiered};
use crate::Machine;

tiered!(
    /// Runs enough independent multiply-adds to keep every unit busy, and returns how many operations that was.
    unsafe fn multiply_adds(s: S, rounds: usize) -> usize {
        let factor = s.splat(black_box(0.5));
        let mut sums = [s.splat(0.0); 12];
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
        rounds * sums.len() * 2 * S::LANES
    }
);

tiered!(
    /// Reads four streams at once, as the one-row product does.
    unsafe fn read_all(s: S, values: &[f32]) -> f32 {
        const FLOATS_AHEAD: usize = 256;
        let quarter = values.len() / 4 / S::LANES * S::LANES;
        let mut sums = [s.splat(0.0); 4];
        for position in (0..quarter).step_by(S::LANES) {
            for (stream, sum) in sums.iter_mut().enumerate() {
                let from = values.as_ptr().wrapping_add(stream * quarter + position);
                prefetch_near(from.wrapping_add(FLOATS_AHEAD));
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

/// The most that one core can do.
#[derive(Clone, Copy, Debug)]
pub struct Ceilings {
    /// GFLOP/s in `f32`.
    pub gigaflops: f64,
    /// GB/s read from memory.
    pub gigabytes: f64,
}

/// Measures this core. `memory` should be much larger than the caches.
pub fn measure_ceilings(machine: &Machine, memory: &mut [f32]) -> Ceilings {
    memory.fill(1.0);
    // SAFETY: the tier is a machine's, and the function asks for nothing else.
    let gigaflops = best_rate(|| unsafe { multiply_adds(machine.tier, 2_000_000) });
    let gigabytes = best_rate(|| {
        // SAFETY: the tier is a machine's, and the function asks for nothing else.
        black_box(unsafe { read_all(machine.tier, memory) });
        size_of_val(memory)
    });
    Ceilings { gigaflops, gigabytes }
}
