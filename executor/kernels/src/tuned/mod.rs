//! Chooses each operation's fastest kernel, and says which strides it takes.

mod append;
mod attention;
mod byte_table;
mod ceilings;
mod conv;
mod convert;
mod copy;
mod elementwise;
#[cfg(feature = "emulated")]
mod emulated;
mod epilogue;
mod experts;
mod fold;
mod fourier;
mod gather;
mod grid_sample;
mod image;
mod levels;
mod math;
mod matrix;
mod nearest;
mod normalize;
mod packing;
mod pad;
mod pool;
mod product;
mod quantize;
mod recurrent;
mod reduce;
mod resize;
mod roi_align;
mod rooms;
mod rotate;
mod rows;
mod simd;
mod softmax;
mod strided;
mod suppress;
mod top_k;
mod trees;
mod typed;
mod walk;
mod widened;

use oarlock_ir::{DType, Formula, Interpolation, Op, geometry};

pub use append::append_in_place;
pub use ceilings::{Ceilings, measure_ceilings};
pub use copy::{Part, Window, copy};
use gather::{CodedGather, PackedGather};
use packing::Form;
pub use packing::Packing;
use product::floats::matmul;
use product::{compact, integer, rounded};
pub use typed::{Recipe, Source};

use crate::sequence::{Port, Sequence};
use crate::{Bare, Error, Kernel, Layout, Machine, Operand, Request, reference};

/// How irregular an operand's strides may be, from the strictest to the most lenient.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Accepts {
    /// Row-major order with no gaps. Kernels are given the strides of [`Layout::dense`], even on axes of one element.
    Dense,
    /// Anything whose innermost axis of more than one element is contiguous.
    Rows,
    /// Anything whose innermost axis of more than one element is contiguous, or is one repeated element.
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

/// Whether an operation takes and gives only `f32`, element by element.
fn maps_floats(op: &Op, mut dtypes: impl Iterator<Item = DType>) -> bool {
    let gives_floats = match op {
        Op::Unary(op) => *op != oarlock_ir::UnaryOp::IsNan,
        Op::Binary(op) => !op.is_comparison(),
        other => matches!(other, Op::Formula(formula) if formula.dtype() == DType::F32),
    };
    gives_floats && dtypes.all(|dtype| dtype == DType::F32)
}

/// Whether an operation is element-wise arithmetic on `f32` that may read or give bytes.
fn is_formula(op: &Op) -> bool {
    matches!(op, Op::Formula(_) | Op::Quantize | Op::Dequantize)
}

/// The strides that [`prepare`] takes for one of an operation's operands, which have these element types.
/// Concatenations are made with [`copy`].
pub fn accepts(op: &Op, operand: usize, dtypes: &[DType]) -> Accepts {
    match (op, operand) {
        _ if operand + op.epilogue_operands() >= dtypes.len() || maps_floats(op, dtypes.iter().copied()) => {
            Accepts::Repeats
        }
        _ if is_formula(op) => Accepts::Repeats,
        (Op::Append { .. }, 0 | 1) => Accepts::Any,
        (Op::Concat { .. }, _) | (Op::Attention(_) | Op::SpanAttention(_), 1 | 2) => Accepts::Any,
        (Op::Attention(_), 3) | (Op::SpanAttention(_), 4) => Accepts::Repeats,
        (Op::SpanAttention(_), 0) => Accepts::Rows,
        (Op::Attention(_) | Op::MatMul { .. }, 0) if dtypes[1] == DType::F32 => Accepts::Rows,
        (Op::Rotate { .. }, 0) => Accepts::Rows,
        (Op::MatMul { .. } | Op::MatMulExperts { .. }, 1) if dtypes[1] == DType::F32 => Accepts::Any,
        _ => typed::accepts(op, operand, dtypes),
    }
}

/// Prepares the fastest kernel of any operation but `constant`, `if`, `loop` and `custom`.
///
/// With a `packing`, each operand that it was chosen for comes as that layout.
pub fn prepare(machine: &Machine, request: &Request<'_>, packing: Option<Packing>) -> Result<Box<dyn Kernel>, Error> {
    if let Op::MatMulExperts { .. } = request.op {
        return experts::prepare(machine, request, packing);
    }
    let Some(formula) = request.op.epilogue() else {
        let tuned = prepare_direct(machine, request, packing).or_else(|| widened::prepare(machine, request));
        return tuned.map_or_else(|| reference::prepare(request), Ok);
    };
    let bare = request.without_epilogue()?;
    if bare.layout.shape == request.results[0].shape
        && let Some(fused) = prepare_tuned(machine, request, packing)
    {
        return Ok(fused);
    }
    prepare_apart(machine, request, packing, &bare, formula)
}

/// The kernel of an operation with no epilogue, if there is one for its own element types.
fn prepare_direct(machine: &Machine, request: &Request<'_>, packing: Option<Packing>) -> Option<Box<dyn Kernel>> {
    prepare_tuned(machine, request, packing).or_else(|| typed::prepare(machine, request))
}

/// An operation followed by its epilogue, as two kernels. This is for an epilogue that enlarges the result, or reads an
/// operand in a way that the kernel's blocks cannot follow.
fn prepare_apart(
    machine: &Machine,
    request: &Request<'_>,
    packing: Option<Packing>,
    bare: &Bare,
    formula: &Formula,
) -> Result<Box<dyn Kernel>, Error> {
    let own = request.own_operands();
    let mut sequence = Sequence::default();
    let mut port = sequence.temporary(&bare.layout);
    let first = Request { op: &bare.op, operands: own, results: std::slice::from_ref(&bare.layout) };
    sequence.push(prepare(machine, &first, packing)?, (0..own.len()).map(Port::Input), port);

    let floats = Layout { dtype: DType::F32, ..bare.layout.clone() };
    if bare.layout != floats {
        let operands = [Operand { layout: &bare.layout, fact: &bare.fact }];
        let cast = Request { op: &Op::Cast(DType::F32), operands: &operands, results: std::slice::from_ref(&floats) };
        let cast_port = sequence.temporary(&floats);
        sequence.push(prepare(machine, &cast, None)?, [port], cast_port);
        port = cast_port;
    }

    let operands = [&[Operand { layout: &floats, fact: &bare.fact }], request.epilogue_operands()].concat();
    let last = Request { op: &Op::Formula(formula.clone()), operands: &operands, ..*request };
    let ports = [port].into_iter().chain((own.len()..request.operands.len()).map(Port::Input));
    sequence.push(prepare(machine, &last, None)?, ports, Port::Output);
    Ok(Box::new(sequence))
}

/// `None` leaves an epilogue to run apart, and anything else to a [`typed`] kernel or the reference one.
fn prepare_tuned(machine: &Machine, request: &Request<'_>, packing: Option<Packing>) -> Option<Box<dyn Kernel>> {
    let first = request.operands.first()?.layout;
    match (request.op, packing.map(|packing| packing.form)) {
        (Op::MatMul { .. }, Some(Form::Matrix(panels))) => matmul::prepare(machine, request, Some(panels)),
        (Op::Gather { .. }, Some(Form::Matrix(panels) | Form::Halves(compact::Halves { panels, .. }))) => {
            Some(Box::new(PackedGather::new(request, panels)))
        }
        (_, Some(Form::Halves(halves))) => compact::prepare(machine, request, compact::Weights::Halves(halves)),
        (Op::GatherCoded(_), Some(Form::Codes(codes))) => Some(Box::new(CodedGather::new(request, codes))),
        (Op::MatMulRounded { .. }, Some(Form::Codes(codes))) => rounded::prepare(machine, request, codes),
        (_, Some(Form::Codes(codes))) => compact::prepare(machine, request, compact::Weights::Codes(codes)),
        (_, Some(Form::Integers(weights))) => integer::prepare(machine, request, Some(weights)),
        (Op::Conv(conv), Some(Form::Filters(filters))) => conv::prepare(machine, request, conv, Some(filters)),
        (Op::Conv(conv), Some(Form::HalfFilters(filters))) => conv::prepare_halves(machine, request, conv, filters),
        (&Op::Recurrent(layer), Some(Form::Recurrent(_))) => Some(recurrent::prepare(machine, request, layer, true)),
        (op, Some(_)) => unreachable!("the packing was not chosen for {}", op.name()),
        (&Op::Trees { reduction, .. }, None) => Some(trees::prepare(machine, request, reduction)),
        (op, None) if op.sums_integers() => integer::prepare(machine, request, None),
        (Op::Gather { .. }, None) => byte_table::prepare(machine, request),
        (&Op::Cast(to), None) => convert::prepare(machine, first.count(), first.dtype, to),
        (&Op::GridSample(sampling), None) => grid_sample::prepare(machine, request, sampling),
        (Op::RoiAlign(align), None) => Some(roi_align::prepare(machine, request, align)),
        (Op::Fold(window), None) => fold::prepare(machine, request, window),
        (Op::Fourier { .. } | Op::ShortTimeFourier { .. }, None) => fourier::prepare(machine, request),
        (Op::Suppress(rules), None) => suppress::prepare(machine, request, rules),
        (&Op::TopK { axis, largest }, None) => top_k::prepare(machine, request, axis, largest),
        (Op::Reduce(reduce), None) => reduce::prepare(machine, request, reduce),
        (&Op::Pad(mode), None) => pad::pad(machine, request, mode),
        (&Op::Append { axis, ends }, None) => append::prepare(machine, request, axis, ends),
        (Op::Tile, None) => Some(pad::tile(machine, request)),
        (Op::BitCast(_), None) => Some(copy::densify(machine, first)),
        (Op::Resize(resize), None) if resize.interpolation == Interpolation::Nearest => {
            nearest::prepare(machine, request, resize)
        }
        (op, None) if maps_floats(op, request.operands.iter().map(|operand| operand.layout.dtype)) => {
            Some(elementwise::prepare(machine, request))
        }
        (op, None) if is_formula(op) => Some(elementwise::bytes::prepare(machine, request)),
        (Op::Pool(pool), None) if first.dtype.is_byte() && pool.kind == oarlock_ir::PoolKind::Max => {
            pool::bytes::prepare(machine, request, pool)
        }
        _ if first.dtype != DType::F32 => None,
        (Op::MatMul { .. }, None) if typed::product::suits_floats(request) => None,
        (Op::MatMul { .. }, None) if request.operands[1].layout.dtype == DType::F32 => {
            matmul::prepare(machine, request, None)
        }
        (Op::Conv(conv), None) if request.operands[1].layout.dtype == DType::F32 => {
            conv::prepare(machine, request, conv, None)
        }
        (Op::Attention(attention), None) => Some(attention::prepare(machine, request, *attention)),
        (&Op::SpanAttention(attention), None) => Some(attention::spanned::prepare(machine, request, attention)),
        (&Op::Rotate { interleaved }, None) => Some(rotate::prepare(machine, request, interleaved)),
        (&Op::Recurrent(layer), None) => Some(recurrent::prepare(machine, request, layer, false)),
        (Op::Normalize(normalize), None) => normalize::prepare(machine, request, normalize),
        (&Op::Softmax { axis, log }, None) => {
            softmax::prepare(machine, first, geometry::axis(axis, first.rank()).ok()?, log)
        }
        (Op::Pool(pool), None) => pool::prepare(machine, request, pool),
        (Op::Resize(resize), None) => resize::prepare(machine, request, resize),
        (Op::DynamicQuantize | Op::QuantizationRange, None) => Some(quantize::prepare(machine, request)),
        _ => None,
    }
}
