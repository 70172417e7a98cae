//! Rules of the operations that take each row along the last axis as one thing, such as a string.

use smallvec::smallvec;

use super::{Facts, Result, require, require_dtype, size_error, type_error, typed, unify};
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

fn require_matrix(table: &Fact) -> Result<()> {
    require(table, table.ty().rank().is_none_or(|rank| rank == 2), "a matrix")
}

pub fn lookup(x: &Fact, table: &Fact) -> Result<Type> {
    require(x, matches!(x.dtype(), DType::Char | DType::I64), "char or i64")?;
    require_dtype(table, x.dtype())?;
    require_matrix(table)?;
    if unify(width(x)?, width(table)?).is_none() && x.dtype() != DType::Char {
        return Err(size_error!("the rows of {} cannot be among those of {}", x.ty(), table.ty()));
    }
    Ok(for_each_row(x, DType::I64, None))
}

pub fn infer(text: &Text, operands: &[&Fact]) -> Result<Facts> {
    let x = operands[0];
    let width = || require_dtype(x, DType::Char).and_then(|()| width(x));
    let ty = match text {
        Text::Lower | Text::Upper => for_each_row(x, DType::Char, Some(width()?.map(|width| width + width / 2))),
        Text::Format => {
            require(x, x.dtype() != DType::Char, "a number type")?;
            typed(DType::Char, x.dims().map(|dims| dims.iter().copied().chain([Some(NUMBER_WIDTH)]).collect()))
        }
        Text::Parse(DType::Char) => return Err(type_error!("char is not a number type")),
        Text::Parse(dtype) => width().map(|_| for_each_row(x, *dtype, None))?,
        Text::Split { .. } => {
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
    };
    Ok(smallvec![ty.into()])
}
