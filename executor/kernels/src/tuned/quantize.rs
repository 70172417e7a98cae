//! Quantisation with one scale that comes with the run: one pass finds a tensor's range, and another makes its levels.

use oarlock_ir::{DType, Op, ZeroPoint};

use super::levels::Levels;
use super::simd::tiered;
use super::walk::{SHARED_ELEMENTS, share_by};
use crate::reference::Quantization;
use crate::{Call, Error, Kernel, Machine, Request, Tier};

/// A scale, and the levels that its steps become.
#[derive(Clone, Copy)]
pub struct Quantizer {
    scale: f32,
    levels: Levels,
}

impl Quantizer {
    /// `zero` is the byte of a zero point of this type.
    pub fn new(scale: f32, dtype: DType, zero: u8) -> Self {
        let zero = if dtype == DType::I8 { ZeroPoint::I8(zero.cast_signed()) } else { ZeroPoint::U8(zero) };
        Self { scale, levels: Levels::new(zero) }
    }

    /// Writes the level of each number.
    pub fn quantize(self, tier: Tier, x: &[f32], to: &mut [u8]) {
        // SAFETY: the tier is a machine's, and the slices are equally long.
        unsafe { write_levels(tier, self, x, &mut to[..x.len()]) }
    }
}

tiered!(
    /// # Safety
    /// The slices must be equally long.
    unsafe fn write_levels(s: S, by: Quantizer, x: &[f32], to: &mut [u8]) {
        macro_rules! convert {
            ($first:expr, $count:expr) => {
                // SAFETY: these elements are within both slices, and are at most two vectors' worth.
                unsafe {
                    by.levels.convert(
                        s,
                        x.as_ptr().add($first),
                        to.as_mut_ptr().add($first),
                        $count,
                        #[inline(always)]
                        |x| s.div(x, s.splat(by.scale)),
                    )
                }
            };
        }
        let whole = x.len() - x.len() % (2 * S::LANES);
        for first in (0..whole).step_by(2 * S::LANES) {
            convert!(first, 2 * S::LANES);
        }
        if whole < x.len() {
            convert!(whole, x.len() - whole);
        }
    }
);

tiered!(
    /// The least and the greatest of the numbers and 0. NaN is left out.
    unsafe fn range(s: S, x: &[f32]) -> [f32; 2] {
        /// So many vectors are compared side by side, so that their latencies overlap.
        const CHAINS: usize = 4;
        let mut lows = [s.splat(0.0); CHAINS];
        let mut highs = lows;
        let pieces = x.chunks_exact(CHAINS * S::LANES);
        let rest = pieces.remainder();
        for piece in pieces {
            for chain in 0..CHAINS {
                // SAFETY: a piece has a vector for each chain.
                let x = unsafe { s.load(piece.as_ptr().add(chain * S::LANES)) };
                lows[chain] = s.if_less(x, lows[chain], x, lows[chain]);
                highs[chain] = s.if_less(highs[chain], x, x, highs[chain]);
            }
        }
        for piece in rest.chunks(S::LANES) {
            // SAFETY: this reads only the piece. The lanes after it are 0, which is in every range.
            let x = unsafe { s.load_some(piece.as_ptr(), piece.len()) };
            lows[0] = s.if_less(x, lows[0], x, lows[0]);
            highs[0] = s.if_less(highs[0], x, x, highs[0]);
        }
        for chain in 1..CHAINS {
            lows[0] = s.at_most(lows[0], lows[chain]);
            highs[0] = s.at_least(highs[0], highs[chain]);
        }
        [s.fold(lows[0], f32::min), s.fold(highs[0], f32::max)]
    }
);

/// Which of the two passes a kernel makes.
#[derive(Clone, Copy, PartialEq)]
enum Passes {
    Range,
    /// The scale and a zero point of this type are operands 1 and 2.
    Levels(DType),
    Both,
}

struct Quantize {
    tier: Tier,
    passes: Passes,
    chunks: usize,
}

fn new(machine: &Machine, count: usize, passes: Passes) -> Box<dyn Kernel> {
    const ELEMENTS_A_NANOSECOND: usize = 6;
    // With one chunk each, a thread is likely to find its part in its own cache in the second pass.
    let chunks = machine.chunks(count, count / ELEMENTS_A_NANOSECOND).min(machine.threads);
    Box::new(Quantize { tier: machine.tier, passes, chunks })
}

/// The kernel that quantises so many dense elements to this type, given one scale and one zero point.
pub fn with_given_scale(machine: &Machine, count: usize, dtype: DType) -> Box<dyn Kernel> {
    new(machine, count, Passes::Levels(dtype))
}

/// The kernel of a `dynamic_quantize` or a `quantization_range`.
pub fn prepare(machine: &Machine, request: &Request<'_>) -> Box<dyn Kernel> {
    let passes = if *request.op == Op::DynamicQuantize { Passes::Both } else { Passes::Range };
    new(machine, request.operands[0].layout.count(), passes)
}

impl Quantize {
    fn find_range(&self, call: &Call<'_>) -> Quantization {
        let scratch = call.scratch;
        let x = call.input::<f32>(0);
        call.crew.parallel_for(self.chunks, |chunk, _| {
            let part = &x[share_by(x.len(), SHARED_ELEMENTS, chunk, self.chunks)];
            // SAFETY: each chunk has its own entry of the scratch space, and the tier is a machine's.
            unsafe { *scratch.pointer::<[f32; 2]>().add(chunk) = range(self.tier, part) };
        });
        Quantization::covering(call.scratch::<f32>())
    }

    fn write_levels(&self, call: &Call<'_>, quantizer: Quantizer) {
        let result = call.outputs[0];
        let x = call.input::<f32>(0);
        call.crew.parallel_for(self.chunks, |chunk, _| {
            let part = share_by(x.len(), SHARED_ELEMENTS, chunk, self.chunks);
            // SAFETY: each chunk has its own part of the result.
            quantizer.quantize(self.tier, &x[part.clone()], unsafe { result.elements_mut(part) });
        });
    }
}

impl Kernel for Quantize {
    fn scratch(&self) -> usize {
        size_of::<[f32; 2]>() * self.chunks
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        if let Passes::Levels(dtype) = self.passes {
            self.write_levels(call, Quantizer::new(call.input(1)[0], dtype, call.input(2)[0]));
            return Ok(());
        }
        let Quantization { scale, zero } = self.find_range(call);
        if self.passes == Passes::Both {
            self.write_levels(call, Quantizer::new(scale, DType::U8, zero));
        }
        call.output(call.outputs.len() - 2)[0] = scale;
        call.output(call.outputs.len() - 1)[0] = zero;
        Ok(())
    }
}
