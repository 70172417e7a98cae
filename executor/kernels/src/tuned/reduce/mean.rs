//! Means, summed in `f64`.
//!
//! Models spell normalisation out as `x - mean(x)` over a deviation. In a flat row, any error of the mean would be blown up
//! to ±1, so the mean of equal elements has to be exactly that element. In `f64` their sum is exact.

use super::Groups;
use crate::tuned::simd::tiered;
use crate::{Call, Error, Kernel, Machine, Tier};

struct Mean {
    tier: Tier,
    groups: Groups,
}

pub fn prepare(machine: &Machine, groups: Groups) -> Box<dyn Kernel> {
    Box::new(Mean { tier: machine.tier, groups })
}

/// What becomes of a group's sums.
enum Sums<'a> {
    /// There are other groups, so they are kept as they are.
    Partial(&'a mut [f64]),
    /// They are the whole axis, of so many elements.
    Means { means: &'a mut [f32], count: f64 },
}

impl Sums<'_> {
    #[inline(always)]
    fn store<const WIDTH: usize>(&mut self, column: usize, sums: [f64; WIDTH]) {
        match self {
            Self::Partial(partial) => partial[column..][..WIDTH].copy_from_slice(&sums),
            Self::Means { means, count } => {
                for (mean, sum) in means[column..][..WIDTH].iter_mut().zip(sums) {
                    *mean = (sum / *count) as f32;
                }
            }
        }
    }
}

/// Sums a contiguous group. These are plain loops over arrays, which the compiler turns into the tier's vectors.
#[inline(always)]
fn sum_row(row: &[f32]) -> f64 {
    const WIDTH: usize = 16;
    let (body, tail) = row.as_chunks::<WIDTH>();
    let mut sums = [0.0; WIDTH];
    for values in body {
        for (sum, &value) in sums.iter_mut().zip(values) {
            *sum += f64::from(value);
        }
    }
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            sums[lane] += sums[lane + half];
        }
    }
    sums[0] + tail.iter().map(|&value| f64::from(value)).sum::<f64>()
}

/// Sums as many sets of `WIDTH` columns as there are from `column` on, and returns the first column that is left.
#[inline(always)]
fn sum_columns<const WIDTH: usize>(group: &[f32], inner: usize, mut column: usize, target: &mut Sums<'_>) -> usize {
    while column + WIDTH <= inner {
        let mut sums = [0.0; WIDTH];
        for at in (column..group.len()).step_by(inner) {
            for (sum, &value) in sums.iter_mut().zip(&group[at..at + WIDTH]) {
                *sum += f64::from(value);
            }
        }
        target.store(column, sums);
        column += WIDTH;
    }
    column
}

tiered!(
    /// Sums each column of a group whose rows have `inner` elements.
    unsafe fn sum_group(_s: S, group: &[f32], inner: usize, target: &mut Sums<'_>) {
        if inner == 1 {
            return target.store(0, [sum_row(group)]);
        }
        let mut column = sum_columns::<32>(group, inner, 0, target);
        column = sum_columns::<16>(group, inner, column, target);
        column = sum_columns::<8>(group, inner, column, target);
        sum_columns::<1>(group, inner, column, target);
    }
);

impl Kernel for Mean {
    fn scratch(&self) -> usize {
        match self.groups.count() {
            1 => 0,
            count => size_of::<f64>() * self.groups.outer * count * self.groups.inner,
        }
    }

    fn chunks(&self) -> usize {
        self.groups.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Call { outputs, scratch, .. } = *call;
        let input = call.input::<f32>(0);
        let inner = self.groups.inner;
        let groups = self.groups.count();
        let count = self.groups.length as f64;
        self.groups.for_each(call.crew, |group, row| {
            let mut target = if groups == 1 {
                let row_bytes = size_of::<f32>() * inner;
                // SAFETY: each group has its own row of the result.
                Sums::Means { means: unsafe { outputs[0].part(row * row_bytes, row_bytes).as_slice_mut() }, count }
            } else {
                let row_bytes = size_of::<f64>() * inner;
                // SAFETY: each group has its own row of the scratch space.
                Sums::Partial(unsafe { scratch.part(row * row_bytes, row_bytes).as_slice_mut() })
            };
            // SAFETY: the tier is a machine's.
            unsafe { sum_group(self.tier, &input[group], inner, &mut target) };
        });
        if groups > 1 {
            let partial = call.scratch::<f64>().chunks_exact(groups * inner);
            for (means, partial) in call.output::<f32>(0).chunks_exact_mut(inner).zip(partial) {
                for (column, mean) in means.iter_mut().enumerate() {
                    *mean = (partial[column..].iter().step_by(inner).sum::<f64>() / count) as f32;
                }
            }
        }
        Ok(())
    }
}
