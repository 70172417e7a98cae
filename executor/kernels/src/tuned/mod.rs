//! Chooses each operation's fastest kernel, and says which strides it takes.

mod attention;
mod ceilings;
mod chain;
mod compact;
mod conv;
mod convert;
mod copy;
mod elementwise;
mod epilogue;
mod gather;
mod gemm;
mod image;
mod integer;
mod loops;
mod math;
mod matmul;
mod packing;
mod panels;
mod pool;
mod reduce;
mod rows;
mod simd;
#[cfg(test)]
pub(crate) mod tests;
mod tiles;
mod walk;

use oarlock_ir::{DType, Formula, Op, geometry};

pub use ceilings::measure_ceilings;
pub use copy::{Part, Window, copy};
use gather::PackedGather;
use packing::Form;
pub use packing::Packing;

use crate::sequence::{Port, Sequence};
use crate::{Error, Kernel, Layout, Machine, Operand, Request, reference};

/// How irregular an operand's strides may be, from the strictest to the most lenient.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Accepts {
    /// Row-major order with no gaps. Kernels are given the strides of [`Layout::dense`], even on axes of one element.
    Dense,
    /// Anything whose innermost axis of more than one element is contiguous.
    Rows,
    /// The same, or with one element repeated along that axis.
    Repeats,
    /// Anything.
    Any,
}

impl Accepts {
    /// Whether a layout is regular enough.
    pub fn allows(self, layout: &Layout) -> bool {
        let innermost = || layout.axes().rfind(|&(length, _)| length != 1).map_or(1, |(_, stride)| stride);
        match self {
            Self::Dense => layout.is_dense(),
            Self::Rows => innermost() == 1,
            Self::Repeats => innermost() <= 1,
            Self::Any => true,
        }
    }
}

fn maps_floats(op: &Op, mut dtypes: impl Iterator<Item = DType>) -> bool {
    let gives_floats = match op {
        Op::Unary(op) => *op != oarlock_ir::UnaryOp::IsNan,
        Op::Binary(op) => !op.is_comparison(),
        other => matches!(other, Op::Formula(_)),
    };
    gives_floats && dtypes.all(|dtype| dtype == DType::F32)
}

/// The strides that [`prepare`] takes for one of an operation's operands, which have these element types.
/// Concatenations are made with [`copy`].
pub fn accepts(op: &Op, operand: usize, dtypes: &[DType]) -> Accepts {
    match (op, operand) {
        _ if operand + op.epilogue_operands() >= dtypes.len() || maps_floats(op, dtypes.iter().copied()) => {
            Accepts::Repeats
        }
        (Op::Concat { .. }, _) | (Op::Attention(_), 1 | 2) => Accepts::Any,
        (Op::Attention(_), 3) => Accepts::Repeats,
        (Op::Attention(_) | Op::MatMul { .. }, 0) if dtypes[1] == DType::F32 => Accepts::Rows,
        (Op::MatMul { .. }, 1) if dtypes[1] == DType::F32 => Accepts::Any,
        _ => Accepts::Dense,
    }
}

/// Prepares the fastest kernel of any operation but `constant`, `if`, `loop` and `custom`.
///
/// With a `packing`, the operand that it was chosen for comes in that layout.
pub fn prepare(machine: &Machine, request: &Request<'_>, packing: Option<Packing>) -> Result<Box<dyn Kernel>, Error> {
    let Some(formula) = request.op.epilogue() else {
        return prepare_tuned(machine, request, packing).map_or_else(|| reference::prepare(request), Ok);
    };
    let ((own, extra), (bare, fact, layout)) = (request.split_operands(), request.without_epilogue()?);
    if let Some(fused) =
        (layout.shape == request.results[0].shape).then(|| prepare_tuned(machine, request, packing)).flatten()
    {
        return Ok(fused);
    }

    // The epilogue enlarges the result, or reads an operand in a way that the kernel's blocks cannot follow.
    let mut sequence = Sequence::default();
    let mut port = sequence.temporary(&layout);
    let kernel =
        prepare(machine, &Request { op: &bare, operands: own, results: std::slice::from_ref(&layout) }, packing)?;
    sequence.push(kernel, (0..own.len()).map(Port::Input), port);
    let floats = Layout { dtype: DType::F32, ..layout.clone() };
    if layout != floats {
        let (operands, cast) = ([Operand { layout: &layout, fact: &fact }], sequence.temporary(&floats));
        let request =
            Request { op: &Op::Cast(DType::F32), operands: &operands, results: std::slice::from_ref(&floats) };
        sequence.push(reference::prepare(&request)?, [std::mem::replace(&mut port, cast)], cast);
    }
    let (op, operands) =
        (Op::Formula(Formula::clone(formula)), [&[Operand { layout: &floats, fact: &fact }], extra].concat());
    let ports = [port].into_iter().chain((own.len()..request.operands.len()).map(Port::Input));
    sequence.push(
        elementwise::prepare(machine, &Request { op: &op, operands: &operands, ..*request }),
        ports,
        Port::Output,
    );
    Ok(Box::new(sequence))
}

/// `None` leaves an epilogue to run apart, and anything else to the reference kernel.
fn prepare_tuned(machine: &Machine, request: &Request<'_>, packing: Option<Packing>) -> Option<Box<dyn Kernel>> {
    let first = request.operands.first()?.layout;
    match (request.op, packing.map(|packing| packing.0)) {
        (Op::MatMul { .. }, Some(Form::Matrix(panels))) => matmul::prepare(machine, request, Some(panels)),
        (Op::MatMul { .. } | Op::MatMul4Bit { .. }, Some(Form::Compact(weights))) => {
            compact::prepare(machine, request, weights)
        }
        (Op::Gather { .. }, Some(Form::Matrix(panels) | Form::Compact(compact::Weights { panels, .. }))) => {
            Some(Box::new(PackedGather::new(request, panels)))
        }
        (Op::MatMulInteger { .. }, Some(Form::Integers(weights))) => integer::prepare(machine, request, Some(weights)),
        (Op::Conv(conv), Some(Form::Filters(filters))) => conv::prepare(machine, request, conv, Some(filters)),
        (Op::Conv(conv), Some(Form::HalfFilters(filters))) => conv::prepare_halves(machine, request, conv, filters),
        (op, Some(_)) => unreachable!("the packing was not chosen for {}", op.name()),
        (Op::MatMulInteger { .. }, None) => integer::prepare(machine, request, None),
        (&Op::Cast(to), None) => convert::prepare(machine, first.count(), first.dtype, to),
        _ if first.dtype != DType::F32 => None,
        (op, None) if maps_floats(op, request.operands.iter().map(|operand| operand.layout.dtype)) => {
            Some(elementwise::prepare(machine, request))
        }
        (Op::MatMul { .. }, None) if request.operands[1].layout.dtype == DType::F32 => {
            matmul::prepare(machine, request, None)
        }
        (Op::Conv(conv), None) if request.operands[1].layout.dtype == DType::F32 => {
            conv::prepare(machine, request, conv, None)
        }
        (Op::Attention(attention), None) => Some(attention::prepare(machine, request, *attention)),
        (Op::Normalize(normalize), None) => rows::prepare_normalize(machine, request, normalize),
        (&Op::Softmax { axis, log }, None) => {
            Some(rows::prepare_softmax(machine, first, geometry::axis(axis, first.rank()).ok()?, log))
        }
        (Op::Reduce(reduce), None) => reduce::prepare(machine, request, reduce),
        (Op::Pool(pool), None) => pool::prepare(machine, request, pool),
        (Op::DynamicQuantize, None) => Some(integer::prepare_quantize(machine, request)),
        _ => None,
    }
}
