//! Dynamic quantisation: one pass for the range, and one for the levels.

use crate::tuned::rows::fold_row;
use crate::tuned::simd::tiered;
use crate::tuned::walk::share_by;
use crate::{Call, Error, Kernel, Machine, Request, Tier};

struct Quantize {
    tier: Tier,
    chunks: usize,
}

pub fn prepare_quantize(machine: &Machine, request: &Request<'_>) -> Box<dyn Kernel> {
    let count = request.operands[0].layout.count();
    Box::new(Quantize { tier: machine.tier, chunks: machine.chunks(count, count / 6).min(machine.threads) })
}

tiered!(
    /// The least and the greatest of the numbers and 0.
    unsafe fn range(s: S, x: &[f32]) -> [f32; 2] {
        let mut extremes = [0.0; 2];
        for (extreme, sign) in extremes.iter_mut().zip([-1.0, 1.0]) {
            // SAFETY: `fold_row` stays within the slice.
            let lanes = fold_row(
                s,
                x.len(),
                0.0,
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
    unsafe fn levels(_s: S, x: &[f32], scale: f32, zero: f32, to: &mut [u8]) {
        /// Adding this rounds to the nearest even integer, and leaves it in the low bits.
        const ROUNDER: f32 = 12_582_912.0;
        let (low, high) = (-zero, 255.0 - zero);
        for (level, &value) in to.iter_mut().zip(x) {
            let ratio = value / scale;
            // In this order, NaN becomes level 0.
            let floored = if ratio > low { ratio } else { low };
            let bounded = if floored < high { floored } else { high };
            *level = ((bounded + ROUNDER).to_bits() as u8).wrapping_add(zero as u8);
        }
    }
);

impl Kernel for Quantize {
    fn scratch(&self) -> usize {
        8 * self.chunks
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let (x, output, ranges) = (call.input::<f32>(0), call.outputs[0], call.scratch);
        let part = |chunk: usize| share_by(x.len(), 64, chunk, self.chunks);
        // SAFETY: each chunk has its own entry of the scratch space.
        call.crew.parallel_for(self.chunks, |chunk, _| unsafe {
            *ranges.pointer::<[f32; 2]>().add(chunk) = range(self.tier, &x[part(chunk)])
        });
        let [low, high] =
            call.scratch::<[f32; 2]>().iter().fold([0.0_f32; 2], |all, one| [all[0].min(one[0]), all[1].max(one[1])]);
        let (scale, zero) = crate::reference::quantization(low, high);
        // SAFETY: each chunk has its own part of the result.
        call.crew.parallel_for(self.chunks, |chunk, _| unsafe {
            let part = part(chunk);
            let to = std::slice::from_raw_parts_mut(output.pointer::<u8>().add(part.start), part.len());
            levels(self.tier, &x[part], scale, zero.into(), to);
        });
        (call.output(1)[0], call.output(2)[0]) = (scale, zero);
        Ok(())
    }
}
