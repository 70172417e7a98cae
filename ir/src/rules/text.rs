//! Rules of the operations that take each row along the last axis as one thing, such as a string.

use smallvec::smallvec;

use super::{Facts, Result, broadcast, require, require_dtype, single_size, size_error, type_error, typed, unify};
use crate::types::Dims;
use crate::{DType, Dim, Fact, Text, Type};

/// The length of the least `i64`, than which no number is longer.
const NUMBER_WIDTH: usize = 20;

/// The length of a row.
fn width(x: &Fact) -> Result<Dim> {
    let missing = || size_error!("an operand is {}, where at least one axis is needed", x.ty());
    x.dims().map_or(Ok(None), |dims| dims.last().copied().ok_or_else(missing))
}

/// One element for each row of `x`, or a row of another length.
fn for_each_row(x: &Fact, dtype: DType, length: Option<Dim>) -> Type {
    typed(dtype, x.dims().map(|dims| dims[..dims.len() - 1].iter().copied().chain(length).collect()))
}

/// A type of these axes, but that packed strings may have any width.
pub fn any_width(dtype: DType, mut dims: Option<Dims>) -> Type {
    if let (DType::PackedChar, Some(width)) = (dtype, dims.as_mut().and_then(|dims| dims.last_mut())) {
        *width = None;
    }
    typed(dtype, dims)
}

/// The width of an operand that must hold strings.
fn text_width(x: &Fact) -> Result<Dim> {
    require(x, x.dtype().is_text(), "char or packed_char")?;
    width(x)
}

fn require_matrix(table: &Fact) -> Result<()> {
    require(table, table.ty().rank().is_none_or(|rank| rank == 2), "a matrix")
}

pub fn lookup(x: &Fact, table: &Fact) -> Result<Type> {
    require(x, x.dtype().is_text() || x.dtype() == DType::I64, "char, packed_char or i64")?;
    if !(x.dtype().is_text() && table.dtype().is_text()) {
        require_dtype(table, x.dtype())?;
    }
    require_matrix(table)?;
    if unify(width(x)?, width(table)?).is_none() && !x.dtype().is_text() {
        return Err(size_error!("the rows of {} cannot be among those of {}", x.ty(), table.ty()));
    }
    Ok(for_each_row(x, DType::I64, None))
}

pub fn infer(text: &Text, operands: &[&Fact]) -> Result<Facts> {
    let x = operands[0];
    let width = || text_width(x);
    let ty = match text {
        Text::Lower | Text::Upper => for_each_row(x, x.dtype(), Some(width()?.map(|width| width + width / 2))),
        Text::Format => {
            require(x, !x.dtype().is_text(), "a number type")?;
            typed(DType::Char, x.dims().map(|dims| dims.iter().copied().chain([Some(NUMBER_WIDTH)]).collect()))
        }
        Text::Parse(dtype) if dtype.is_text() => return Err(type_error!("{dtype} is not a number type")),
        Text::Parse(dtype) => width().map(|_| for_each_row(x, *dtype, None))?,
        Text::Split { .. } => {
            require_dtype(x, DType::Char)?;
            let spans = for_each_row(x, DType::I64, Some(width()?.map(|width| width + 1)));
            return Ok(smallvec![spans.clone().into(), spans.into(), for_each_row(x, DType::I64, None).into()]);
        }
        Text::Automaton => {
            let transitions = operands[1];
            require_dtype(transitions, DType::U16)?;
            require_matrix(transitions)?;
            require(transitions, self::width(transitions)?.is_none_or(|bytes| bytes == 256), "u16[?, 256]")?;
            width().map(|_| for_each_row(x, DType::U16, None))?
        }
        Text::Spans => return width().map(|_| smallvec![for_each_row(x, DType::I64, None).into(); 2]),
        Text::Parts { .. } => {
            width()?;
            let spans = for_each_row(x, DType::I64, Some(single_size(operands[1])?));
            return Ok(smallvec![spans.clone().into(), spans.into(), for_each_row(x, DType::I64, None).into()]);
        }
        Text::Join(dtype) => join(*dtype, operands)?,
        Text::Equal => {
            let shape = |x| text_width(x).map(|_| for_each_row(x, DType::Bool, None));
            typed(DType::Bool, broadcast(shape(x)?.dims(), shape(operands[1])?.dims())?)
        }
        Text::Rank => width().map(|_| for_each_row(x, DType::I64, None))?,
    };
    Ok(smallvec![ty.into()])
}

fn join(dtype: DType, operands: &[&Fact]) -> Result<Type> {
    let source = operands[0];
    let starts = operands[1];
    let lengths = operands[2];
    if !dtype.is_text() {
        return Err(type_error!("{dtype} cannot hold strings"));
    }
    require(source, source.dtype().is_text() || source.dtype() == DType::U8, "char, packed_char or u8")?;
    require_dtype(starts, DType::I64)?;
    require_dtype(lengths, DType::I64)?;
    let spans = starts.ty().meet(lengths.ty());
    let spans = Fact::from(spans.ok_or_else(|| size_error!("{} and {} differ in shape", starts.ty(), lengths.ty()))?);
    width(&spans)?;
    Ok(for_each_row(&spans, dtype, Some(single_size(operands[3])?)))
}
