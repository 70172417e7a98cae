//! Exact products and convolutions of 8-bit tensors.
//!
//! The instructions multiply unsigned bytes by signed ones, so each side is moved to that sign together with its zero
//! point. The tiles sum the raw products, and the zero points are taken out apart from them, in wrapping arithmetic:
//!
//! ```text
//! Σ (a - za)(b - zb)  =  Σ a b  -  za Σ b  +  zb (depth × za - Σ a)
//! ```
//!
//! Usually `za` is one number and every `zb` is 0. Then the tiles start from `-za Σ b`, and nothing is left to do.
//!
//! A block's sums do not go to the result, whose elements may be bytes. They go a *band* of columns at a time to the thread's
//! [`Stage`](stage::Stage), and the epilogue takes them from there while they are in the first-level cache.

#[cfg(target_arch = "aarch64")]
pub mod arm;
mod blocks;
mod conv;
mod depthwise;
mod epilogue;
mod instructions;
mod matmul;
mod rows;
mod stage;
mod tiles;
mod weights;
#[cfg(target_arch = "x86_64")]
mod x86;

use oarlock_ir::{Constant, DType, Op};

use weights::Weights;

use crate::sequence::{Port, Sequence};
use crate::tuned::packing::Reader;
use crate::{Call, Error, Kernel, Machine, Request};

/// How the second operand of an 8-bit product or convolution is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Packed {
    Matrices(Weights),
    Depthwise(depthwise::Filters),
}

impl Packed {
    /// The layout for an operand that is not empty, unless only the reference kernel can use it.
    pub fn new(machine: &Machine, op: &Op, dtype: DType, shape: &[usize]) -> Option<Self> {
        match op {
            _ if shape.contains(&0) => None,
            Op::ConvInteger(conv) => conv::layout(machine, conv, dtype, shape),
            _ => matmul::layout(machine, dtype, shape).map(Self::Matrices),
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Matrices(weights) => weights.bytes(),
            Self::Depthwise(filters) => filters.bytes(),
        }
    }

    /// The layout of the same size that is fastest for weights like the first of these.
    pub fn narrowed(self, constant: &Constant) -> Self {
        const SAMPLED_BYTES: usize = 16 << 10;
        let Self::Matrices(weights) = self else { return self };
        let stored = constant.as_transposed().map_or(constant, |(stored, _)| stored);
        // A failure to read is reported when the weights are packed.
        let Ok(mut reader) = Reader::new(stored) else { return self };
        let sample = reader.read(0..stored.element_count().min(SAMPLED_BYTES));
        sample.map_or(self, |sample| Self::Matrices(weights.suited_to(sample)))
    }

    pub fn pack(&self, constant: &Constant, target: &mut [u8]) -> Result<(), oarlock_ir::Error> {
        match self {
            Self::Matrices(weights) => weights.pack_constant(constant, target)?,
            Self::Depthwise(filters) => filters.pack(Reader::new(constant)?.read(0..filters.bytes())?, target),
        }
        Ok(())
    }
}

/// Packs an operand that is not constant.
struct Pack {
    layout: Packed,
    chunks: usize,
}

impl Kernel for Pack {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        match &self.layout {
            Packed::Matrices(weights) => weights.pack_operand(call, self.chunks),
            Packed::Depthwise(filters) => filters.pack(call.input(0), call.output(0)),
        }
        Ok(())
    }
}

/// The kernel of an operation that [sums integers](Op::sums_integers), unless its epilogue has to run apart or only the
/// reference kernel can do it.
pub fn prepare(machine: &Machine, request: &Request<'_>, packed: Option<Packed>) -> Option<Box<dyn Kernel>> {
    const PACKED_A_NANOSECOND: usize = 4;
    let on_packed = |layout| match (request.op, layout) {
        (Op::ConvInteger(conv), _) => conv::prepare(machine, request, conv, layout),
        (_, Packed::Matrices(weights)) => matmul::prepare(machine, request, weights),
        (_, Packed::Depthwise(_)) => unreachable!("only a convolution is depthwise"),
    };
    if let Some(layout) = packed {
        return on_packed(layout);
    }
    let right = request.operands[1].layout;
    let layout = Packed::new(machine, request.op, right.dtype, &right.shape)?;
    let parts = if let Packed::Matrices(weights) = layout { weights.all_bands() } else { 1 };
    let pack = Pack { layout, chunks: machine.chunks(parts, right.count() / PACKED_A_NANOSECOND) };

    let mut sequence = Sequence::default();
    let packed = sequence.temporary_bytes(layout.bytes());
    sequence.push(Box::new(pack), [Port::Input(1)], packed);
    let ports = (0..request.operands.len()).map(|index| if index == 1 { packed } else { Port::Input(index) });
    sequence.push(on_packed(layout)?, ports, Port::Output);
    Some(Box::new(sequence))
}
