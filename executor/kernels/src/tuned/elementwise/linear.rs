//! The two commonest formulas on bytes, each in one pass through registers: a dequantisation, and the sum of two tensors.

use oarlock_ir::{BinaryOp, DType};

use super::chain::{Action, Argument, Chain, Link};
use crate::tuned::levels::{Levels, Numbers};
use crate::tuned::simd::{MOST_LANES, tiered};
use crate::tuned::walk::{SHARED_ELEMENTS, share_by};
use crate::{Bytes, Call, Error, Kernel, Layout, Machine, Tier};

/// A dense operand of bytes, and what its numbers are multiplied by.
#[derive(Clone, Copy)]
struct Scaled {
    operand: usize,
    numbers: Numbers,
    factor: f32,
}

#[derive(Clone, Copy)]
enum Function {
    /// The operand alone, whose numbers are less its zero point.
    Floats(Scaled),
    /// The levels of `second + (first + offset)`.
    Sum { first: Scaled, second: Scaled, offset: f32, levels: Levels },
}

struct Linear {
    tier: Tier,
    function: Function,
    count: usize,
    chunks: usize,
}

impl Function {
    /// The function that a chain computes on inputs of these types, if it is one of the two.
    fn of(chain: &Chain, levels: Option<Levels>, dtypes: impl Fn(usize) -> DType) -> Option<Self> {
        use Action::{Binary, Clamp, MulAdd};
        use Argument::{Input, Link as Earlier, Number};
        let scaled = |input: u8, zero: f32, factor: f32| {
            let operand = usize::from(input);
            Some(Scaled { operand, numbers: Numbers::new(dtypes(operand), zero)?, factor })
        };
        let step = |index: usize| chain.0.get(index).map(|&Link { action, arguments, .. }| (action, arguments));
        match (step(0)?, step(1), levels) {
            ((Binary(BinaryOp::Mul), [Input(x), Number(factor), _]), None, None) => {
                Some(Self::Floats(scaled(x, 0.0, factor)?))
            }
            (
                (Binary(BinaryOp::Sub), [Input(x), Number(zero), _]),
                Some((Binary(BinaryOp::Mul), [Earlier(0), Number(factor), _])),
                None,
            ) if chain.0.len() == 2 => Some(Self::Floats(scaled(x, zero, factor)?)),
            (
                (MulAdd, [Input(a), Number(of_a), Number(offset)]),
                Some((MulAdd, [Input(b), Number(of_b), Earlier(0)])),
                Some(levels),
            ) => {
                let levels = match (step(2), step(3)) {
                    (None, _) => levels,
                    (Some((Clamp, [Earlier(1), Number(low), Number(high)])), None) => levels.of_clamped(low, high),
                    _ => return None,
                };
                Some(Self::Sum { first: scaled(a, 0.0, of_a)?, second: scaled(b, 0.0, of_b)?, offset, levels })
            }
            _ => None,
        }
    }
}

/// The kernel of a chain, if it is one of the two and none of its inputs is strided or broadcast.
pub fn prepare(
    machine: &Machine,
    chain: &Chain,
    levels: Option<Levels>,
    inputs: &[&Layout],
    result: &Layout,
) -> Option<Box<dyn Kernel>> {
    const ELEMENTS_A_NANOSECOND: usize = 8;
    let count = result.count();
    if !inputs.iter().all(|input| input.is_dense() && input.count() == count) {
        return None;
    }
    let function = Function::of(chain, levels, |operand| inputs[operand].dtype)?;
    let chunks = machine.chunks(count, count / ELEMENTS_A_NANOSECOND);
    Some(Box::new(Linear { tier: machine.tier, function, count, chunks }))
}

tiered!(
    /// Computes `count` elements from number `start` on.
    ///
    /// # Safety
    /// The operands and the result must have those elements, and the result's must be this thread's.
    unsafe fn compute(s: S, function: Function, operands: &[Bytes], result: Bytes, start: usize, count: usize) {
        let whole = count - count % (2 * S::LANES);
        let bytes = |input: Scaled| operands[input.operand].start.wrapping_add(start).cast_const();
        // The last few bytes are read from a copy, since a load takes whole vectors.
        let tail = |input: Scaled| {
            let mut copy = [0; 2 * MOST_LANES];
            // SAFETY: these are the last of the caller's elements, and fewer than two vectors' worth.
            unsafe { copy.as_mut_ptr().copy_from_nonoverlapping(bytes(input).add(whole), count - whole) };
            copy
        };
        match function {
            Function::Floats(input) => {
                let from = bytes(input);
                let to = result.pointer::<f32>().wrapping_add(start);
                let factor = s.splat(input.factor);
                for first in (0..whole).step_by(S::LANES) {
                    // SAFETY: a whole vector is left on both sides.
                    unsafe { s.store(to.add(first), s.mul(input.numbers.load(s, from.add(first)), factor)) };
                }
                let tail = tail(input);
                for first in (0..count - whole).step_by(S::LANES) {
                    // SAFETY: the copy holds two vectors, and only the lanes that are left are stored.
                    unsafe {
                        let numbers = input.numbers.load(s, tail.as_ptr().add(first));
                        s.store_some(
                            to.add(whole + first),
                            S::LANES.min(count - whole - first),
                            s.mul(numbers, factor),
                        );
                    }
                }
            }
            Function::Sum { first, second, offset, levels } => {
                let to = result.start.wrapping_add(start);
                macro_rules! add {
                    ($a:expr, $b:expr, $position:expr, $count:expr) => {{
                        let mut pair = [s.splat(offset); 2];
                        for (half, sum) in pair.iter_mut().enumerate() {
                            // SAFETY: both pointers have two vectors' worth of bytes.
                            let a = unsafe { first.numbers.load(s, $a.add(half * S::LANES)) };
                            // SAFETY: both pointers have two vectors' worth of bytes.
                            let b = unsafe { second.numbers.load(s, $b.add(half * S::LANES)) };
                            *sum = s.mul_add(b, s.splat(second.factor), s.mul_add(a, s.splat(first.factor), *sum));
                        }
                        // SAFETY: these are the next of the caller's elements.
                        unsafe { levels.store(s, to.add($position), $count, pair) };
                    }};
                }
                let a = bytes(first);
                let b = bytes(second);
                for position in (0..whole).step_by(2 * S::LANES) {
                    add!(a.wrapping_add(position), b.wrapping_add(position), position, 2 * S::LANES);
                }
                let tails = [tail(first), tail(second)];
                add!(tails[0].as_ptr(), tails[1].as_ptr(), whole, count - whole);
            }
        }
    }
);

impl Kernel for Linear {
    fn works_in_place(&self, input: usize) -> bool {
        matches!(self.function, Function::Sum { first, second, .. } if input == first.operand || input == second.operand)
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Call { inputs, outputs, .. } = *call;
        call.crew.parallel_for(self.chunks, |chunk, _| {
            let part = share_by(self.count, SHARED_ELEMENTS, chunk, self.chunks);
            // SAFETY: the operands are dense and as long as the result, of which each chunk has its own part.
            unsafe { compute(self.tier, self.function, inputs, outputs[0], part.start, part.len()) };
        });
        Ok(())
    }
}
