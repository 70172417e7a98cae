//! Shape rules: what an operation's results are, given what is known of its operands.
//!
//! The same rules serve compilation, where sizes may be unknown, and specialisation, where all are known.

mod arithmetic;
mod classical;
mod contraction;
mod control;
mod custom;
mod detection;
mod elementwise;
mod experts;
mod fourier;
mod indexing;
mod recurrent;
mod reduction;
mod sampling;
mod sequence;
mod text;
mod view;

use smallvec::{SmallVec, smallvec};

pub(crate) use control::infer_control;

use crate::types::{Dims, dims_text, unify};
use crate::{CodeBits, DType, Dim, Fact, Op, RuleError, Type};

pub(crate) type Facts = SmallVec<[Fact; 1]>;
type Result<T> = std::result::Result<T, RuleError>;

/// Leaves room to count bytes, and to add a few sizes, without overflow.
pub(crate) const MAX_ELEMENTS: usize = isize::MAX as usize >> 6;

macro_rules! size_error {
    ($($message:tt)*) => { $crate::RuleError::Size(format!($($message)*)) };
}
macro_rules! type_error {
    ($($message:tt)*) => { $crate::RuleError::Type(format!($($message)*)) };
}
pub(crate) use {size_error, type_error};

/// What an operation other than `if` and `loop` gives for these operands. Integer shape arithmetic is evaluated.
///
/// If every operand's shape is known, and the elements of those that it [reads as sizes](Op::reads_as_size), then
/// so is every result's shape (those of a [dynamic](Op::is_dynamic) one, and of a custom call with no definition, aside).
pub fn infer(op: &Op, operands: &[&Fact]) -> Result<impl ExactSizeIterator<Item = Fact> + use<>> {
    infer_inline(op, operands).map(IntoIterator::into_iter)
}

pub(crate) fn infer_inline(op: &Op, operands: &[&Fact]) -> Result<Facts> {
    let (own, extra) = operands.split_at(operands.len().saturating_sub(op.epilogue_operands()));
    if !op.properties().operands.contains(&own.len()) {
        return Err(type_error!("{} cannot take {} operands", op.name(), operands.len()));
    }
    check_kinds(op, operands)?;
    let mut results = infer_own(op, own)?;
    check_kinds(op, &results)?;
    if let Some(formula) = op.epilogue() {
        if op.sums_integers() {
            results[0] = results[0].ty().with_dtype(DType::F32).into();
        } else if formula.zero_point().is_some() {
            return Err(type_error!("the epilogue of {} cannot give bytes", op.name()));
        } else {
            std::iter::once(&results[0]).chain(extra.iter().copied()).try_for_each(|x| require_dtype(x, DType::F32))?;
        }
        let inputs: SmallVec<[&Fact; 4]> = std::iter::once(&results[0]).chain(extra.iter().copied()).collect();
        let ty = elementwise::formula(formula, &inputs)?;
        drop(inputs);
        results[0] = ty.into();
    }
    results.iter().try_for_each(|fact| check_limits(fact.ty()))?;
    Ok(results)
}

/// Keeps sequences and packed strings, as operands or as results, from an operation that would take them for plain elements.
fn check_kinds(op: &Op, facts: &[impl std::borrow::Borrow<Fact>]) -> Result<()> {
    for ty in facts.iter().map(|fact| fact.borrow().ty()) {
        let is_understood = match op {
            Op::Sequence(_) => true,
            _ if ty.is_sequence() => false,
            _ if ty.dtype() != DType::PackedChar => true,
            Op::Constant(_) | Op::Shape | Op::BitCast(_) | Op::Text(_) | Op::Lookup => true,
            Op::Load { .. } | Op::Store { .. } | Op::Custom(_) => true,
            _ => op.keeps_order(),
        };
        if !is_understood {
            return Err(type_error!("{} cannot take or give {ty}", op.name()));
        }
    }
    Ok(())
}

fn infer_own(op: &Op, x: &[&Fact]) -> Result<Facts> {
    if !op.takes_fractional_sizes() {
        for (_, size) in x.iter().enumerate().filter(|(position, _)| op.reads_as_size(*position)) {
            require_integer(size)?;
        }
    }
    let has_no_arithmetic = |dtype: &DType| op.does_arithmetic() && (dtype.is_compact() || *dtype == DType::Char);
    if let Some(dtype) = x.iter().map(|operand| operand.dtype()).find(has_no_arithmetic) {
        return Err(type_error!("{dtype} has no arithmetic; cast it to a wider type first"));
    }
    let ty = match op {
        Op::Constant(constant) => return Ok(smallvec![constant.fact()]),
        Op::Unary(op) => elementwise::unary(*op, x[0])?,
        Op::Binary(op) => elementwise::binary(*op, x[0], x[1])?,
        Op::Select => elementwise::select(x)?,
        Op::Cast(dtype) => x[0].ty().with_dtype(*dtype),
        Op::BitCast(dtype) => elementwise::bit_cast(x[0], *dtype)?,
        Op::Formula(formula) => elementwise::formula(formula, x)?,
        Op::Quantize => elementwise::quantize(x)?,
        Op::Dequantize => elementwise::dequantize(x)?,
        Op::Shape => Type::new(DType::I64, [x[0].ty().rank()]),
        Op::Reshape { allow_zero } => view::reshape(x[0], x[1], *allow_zero)?,
        Op::Flatten { axis } => view::flatten(x[0], *axis)?,
        Op::Squeeze => view::squeeze(x[0], x.get(1).copied())?,
        Op::Unsqueeze => view::unsqueeze(x[0], x[1])?,
        Op::Transpose { permutation } => view::transpose(x[0], permutation.as_deref())?,
        Op::Slice => view::slice(x)?,
        Op::Expand => view::expand(x[0], x[1])?,
        Op::Split { axis, parts } => return view::split(x[0], x.get(1).copied(), *axis, *parts),
        Op::Concat { axis } => indexing::concat(x, *axis)?,
        Op::Tile => indexing::tile(x[0], x[1])?,
        Op::Pad(mode) => indexing::pad(x, *mode)?,
        Op::Gather { axis } => indexing::gather(x[0], x[1], *axis)?,
        Op::GatherElements { axis } => indexing::gather_elements(x[0], x[1], *axis)?,
        Op::GatherNd { batch_axes } => indexing::gather_nd(x[0], x[1], *batch_axes)?,
        Op::ScatterElements { axis, reduction } => {
            indexing::scatter(x, &indexing::gather_elements(x[0], x[1], *axis)?, *reduction)?
        }
        Op::ScatterNd { reduction } => indexing::scatter(x, &indexing::gather_nd(x[0], x[1], 0)?, *reduction)?,
        Op::Append { axis, .. } => indexing::append(x, *axis)?,
        Op::Lookup => text::lookup(x[0], x[1])?,
        Op::Range => indexing::range(x)?,
        Op::NonZero => Type::new(DType::I64, [x[0].ty().rank(), single_size(x[1])?]),
        Op::Random { .. } => typed(DType::F32, sizes(x[0])?),
        Op::Reduce(reduce) => reduction::reduce(reduce, x)?,
        Op::ArgReduce { axis, keep_axis, .. } => reduction::arg_reduce(x[0], *axis, *keep_axis)?,
        Op::CumSum { .. } => reduction::cum_sum(x[0], x[1])?,
        Op::TopK { axis, .. } => return reduction::top_k(x[0], x[1], *axis),
        Op::Softmax { axis, .. } => reduction::along_axis(x[0], *axis)?,
        Op::Normalize(normalize) => reduction::along_axis(x[0], normalize.axis)?,
        Op::DynamicQuantize => return reduction::dynamic_quantize(x[0]),
        Op::QuantizationRange => return Ok(reduction::dynamic_quantize(x[0])?.into_iter().skip(1).collect()),
        Op::MatMul { .. } => contraction::matmul(x[0], x[1])?,
        Op::MatMulInteger { .. } => contraction::matmul_integer(x)?,
        Op::MatMulQuantizing { .. } => contraction::matmul_quantizing(x)?,
        Op::MatMul4Bit { .. } => contraction::matmul_coded(x, CodeBits::Four)?,
        Op::MatMul8Bit { .. } => contraction::matmul_coded(x, CodeBits::Eight)?,
        Op::MatMulRounded { bits, .. } => contraction::matmul_coded(x, *bits)?,
        Op::Rotate { .. } => contraction::rotate(x)?,
        Op::Determinant => contraction::determinant(x[0])?,
        Op::Inverse => contraction::determinant(x[0]).map(|_| x[0].ty().clone())?,
        Op::MatMulExperts { bits, rounded } => experts::matmul(x, *bits, *rounded)?,
        Op::GatherCoded(bits) => contraction::gather_coded(x, *bits)?,
        Op::Attention(_) => contraction::attention(x)?,
        Op::SpanAttention(_) => contraction::span_attention(x)?,
        Op::Recurrent(layer) => return recurrent::layer(*layer, x),
        Op::Conv(conv) => contraction::conv(conv, x[0], x[1])?,
        Op::ConvInteger(conv) => contraction::conv_integer(conv, x)?,
        Op::Pool(pool) => contraction::pool(pool, x[0])?,
        Op::Resize(resize) => indexing::resize(resize, x)?,
        Op::GridSample(_) => sampling::grid_sample(x[0], x[1])?,
        Op::RoiAlign(align) => sampling::roi_align(align, x)?,
        Op::Fold(window) => sampling::fold(window, x)?,
        Op::Fourier { inverse, one_sided } => fourier::transform(x, *inverse, *one_sided)?,
        Op::ShortTimeFourier { one_sided } => fourier::short_time(x, *one_sided)?,
        Op::Suppress(suppress) => return detection::suppress(suppress, x),
        Op::Text(text) => return text::infer(text, x),
        Op::Sequence(sequence) => return sequence::infer(*sequence, x),
        Op::Trees { reduction, targets } => classical::trees(x, *reduction, *targets)?,
        Op::Couple { classes } => classical::couple(x[0], *classes)?,
        Op::If | Op::Loop => return Err(type_error!("{} is typed by its regions", op.name())),
        Op::Load { ty, .. } => return Ok(smallvec![ty.clone().into()]),
        Op::Store { .. } => return Ok(Facts::new()),
        Op::Assert { .. } => return require_dtype(x[0], DType::Bool).map(|()| Facts::new()),
        Op::Custom(call) => return custom::infer(call, x),
    };
    Ok(smallvec![arithmetic::evaluate(op, x, ty)])
}

pub(crate) fn check_limits(ty: &Type) -> Result<()> {
    let dims = ty.dims().unwrap_or_default();
    if dims.len() > Type::MAX_RANK {
        return Err(size_error!("a rank of {} is over the limit of {}", dims.len(), Type::MAX_RANK));
    }
    match dims.iter().flatten().try_fold(1_usize, |count, &size| count.checked_mul(size.max(1))) {
        Some(count) if count <= MAX_ELEMENTS => Ok(()),
        _ => Err(size_error!("{ty} needs more memory than can be addressed")),
    }
}

fn typed(dtype: DType, dims: Option<Dims>) -> Type {
    dims.map_or_else(|| Type::unranked(dtype), |dims| Type::new(dtype, dims))
}

fn require(fact: &Fact, holds: bool, wanted: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(type_error!("an operand is {}, where {wanted} is needed", fact.ty())) }
}

fn require_integer(fact: &Fact) -> Result<()> {
    require(fact, fact.dtype().is_integer(), "an integer type")
}

fn require_float(fact: &Fact) -> Result<()> {
    require(fact, fact.dtype().is_float(), "a floating-point type")
}

fn require_wide_float(fact: &Fact) -> Result<()> {
    require(fact, matches!(fact.dtype(), DType::F32 | DType::F64), "f32 or f64")
}

fn require_bytes(fact: &Fact) -> Result<()> {
    require(fact, fact.dtype().is_byte(), "u8 or i8")
}

fn require_number(fact: &Fact) -> Result<()> {
    require(fact, fact.dtype() != DType::Bool, "a number type")
}

fn require_dtype(fact: &Fact, dtype: DType) -> Result<()> {
    require(fact, fact.dtype() == dtype, dtype.name())
}

fn require_tensor(fact: &Fact) -> Result<()> {
    require(fact, !fact.ty().is_sequence(), "a tensor")
}

fn require_single(fact: &Fact) -> Result<()> {
    require_tensor(fact)?;
    if fact.dims().unwrap_or_default().iter().flatten().all(|&size| size == 1) {
        Ok(())
    } else {
        Err(size_error!("an operand is {}, where one element is needed", fact.ty()))
    }
}

/// The sizes of an operand that must have `RANK` axes, which `axes` names for the error.
fn dims_of_rank<const RANK: usize>(fact: &Fact, axes: &str) -> Result<[Dim; RANK]> {
    let Some(dims) = fact.dims() else { return Ok([None; RANK]) };
    dims.try_into().map_err(|_| size_error!("an operand is {}, where {axes} is needed", fact.ty()))
}

fn product(dims: &[Dim]) -> Dim {
    if dims.contains(&Some(0)) {
        return Some(0);
    }
    dims.iter().try_fold(1_usize, |count, dim| Some(count.saturating_mul((*dim)?)))
}

/// The elements of a list of integers, such as a shape, if its length is known.
fn entries(list: &Fact) -> Result<Option<SmallVec<[Option<i64>; 4]>>> {
    let Some(count) = list.ty().element_count() else { return Ok(None) };
    if count > Type::MAX_RANK {
        return Err(size_error!("a rank of {count} is over the limit of {}", Type::MAX_RANK));
    }
    Ok(Some((0..count).map(|position| Some(list.elements()?[position]?.to_i64())).collect()))
}

fn to_size(number: Option<i64>) -> Result<Dim> {
    number.map(|number| usize::try_from(number).map_err(|_| size_error!("{number} is not a valid size"))).transpose()
}

fn sizes(list: &Fact) -> Result<Option<Dims>> {
    entries(list)?.map(|entries| entries.into_iter().map(to_size).collect()).transpose()
}

fn single_size(fact: &Fact) -> Result<Dim> {
    require_single(fact)?;
    to_size(fact.scalar().map(crate::Scalar::to_i64))
}

/// NumPy's broadcast. An unknown size against a known one above 1 must be that size or 1, so the result is known.
fn broadcast(a: Option<&[Dim]>, b: Option<&[Dim]>) -> Result<Option<Dims>> {
    let Some(a) = a else { return Ok(None) };
    let Some(b) = b else { return Ok(None) };
    let rank = a.len().max(b.len());
    let at = |dims: &[Dim], axis: usize| (axis + dims.len()).checked_sub(rank).map_or(Some(1), |axis| dims[axis]);
    let merge = |axis| match (at(a, axis), at(b, axis)) {
        (Some(1), other) | (other, Some(1)) => Ok(other),
        (ours, theirs) => unify(ours, theirs)
            .ok_or_else(|| size_error!("shapes {} and {} do not broadcast on axis {axis}", dims_text(a), dims_text(b))),
    };
    (0..rank).map(merge).collect::<Result<_>>().map(Some)
}
