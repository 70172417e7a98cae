//! Dynamic quantisation: one pass for the range, and one for the levels.

use super::math::ROUNDER;
use super::rows::fold_row;
use super::simd::tiered;
use super::walk::{SHARED_ELEMENTS, share_by};
use crate::reference::Quantization;
use crate::{Call, Error, Kernel, Machine, Request, Tier};

struct Quantize {
    tier: Tier,
    chunks: usize,
}

pub fn prepare(machine: &Machine, request: &Request<'_>) -> Box<dyn Kernel> {
    const ELEMENTS_A_NANOSECOND: usize = 6;
    let count = request.operands[0].layout.count();
    // With one chunk each, a thread is likely to find its part in its own cache in the second pass.
    let chunks = machine.chunks(count, count / ELEMENTS_A_NANOSECOND).min(machine.threads);
    Box::new(Quantize { tier: machine.tier, chunks })
}

tiered!(
    /// The least and the greatest of the numbers and 0.
    unsafe fn range(s: S, x: &[f32]) -> [f32; 2] {
        let mut extremes = [0.0; 2];
        for (extreme, sign) in extremes.iter_mut().zip([-1.0, 1.0]) {
            let lanes = fold_row(
                s,
                x.len(),
                0.0,
                // SAFETY: `fold_row` stays within the slice.
                #[inline(always)]
                |column, count| unsafe { s.mul(s.load_some(x.as_ptr().add(column), count), s.splat(sign)) },
                #[inline(always)]
                |a, b| s.if_less(a, b, b, a),
            );
            *extreme = sign * s.fold(lanes, f32::max);
        }
        extremes
    }
);

tiered!(
    /// A plain loop, which the compiler turns into the tier's vectors.
    unsafe fn levels(_s: S, x: &[f32], by: Quantization, to: &mut [u8]) {
        let low = -f32::from(by.zero);
        let high = low + 255.0;
        for (level, &value) in to.iter_mut().zip(x) {
            let ratio = value / by.scale;
            // In this order, NaN becomes level 0.
            let floored = if ratio > low { ratio } else { low };
            let bounded = if floored < high { floored } else { high };
            *level = ((bounded + ROUNDER).to_bits() as u8).wrapping_add(by.zero);
        }
    }
);

impl Kernel for Quantize {
    fn scratch(&self) -> usize {
        size_of::<[f32; 2]>() * self.chunks
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Call { outputs, scratch, .. } = *call;
        let x = call.input::<f32>(0);
        let part = |chunk: usize| share_by(x.len(), SHARED_ELEMENTS, chunk, self.chunks);
        // SAFETY: each chunk has its own entry of the scratch space, and the tier is a machine's.
        call.crew.parallel_for(self.chunks, |chunk, _| unsafe {
            *scratch.pointer::<[f32; 2]>().add(chunk) = range(self.tier, &x[part(chunk)]);
        });
        let by = Quantization::covering(call.scratch::<f32>());
        call.crew.parallel_for(self.chunks, |chunk, _| {
            let part = part(chunk);
            // SAFETY: each chunk has its own part of the result, and the tier is a machine's.
            unsafe { levels(self.tier, &x[part.clone()], by, outputs[0].part(part.start, part.len()).as_slice_mut()) };
        });
        call.output(1)[0] = by.scale;
        call.output(2)[0] = by.zero;
        Ok(())
    }
}
