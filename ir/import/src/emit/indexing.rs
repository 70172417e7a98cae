//! Picking elements by position.

use oarlock_ir::{DType, Op, Reduction, ValueId};

use super::{Emitter, Question};
use crate::error::Result;

/// Numbers of columns, which broadcast to a matrix.
pub struct Diagonal {
    /// For each row, the column in which it meets a diagonal, or the nearest just outside the matrix.
    pub on_diagonal: ValueId,
    pub columns: ValueId,
}

impl Emitter {
    pub fn non_zero(&self, x: ValueId) -> Result<ValueId> {
        let count = self.reduce_all(Reduction::Sum, self.cast(self.cast(x, DType::Bool)?, DType::I64)?)?;
        self.apply(Op::NonZero, &[x, count])
    }

    /// `x`, by way of an index that is out of range unless the condition holds.
    pub fn provided(&self, x: ValueId, condition: ValueId) -> Result<ValueId> {
        if self.known_integer(condition) == Some(1) {
            return Ok(x);
        }
        if self.dtype(x) == DType::PackedChar {
            return self.reshape(x, self.provided(self.shape(x)?, condition)?);
        }
        let index = self.sub(1_i64, self.cast(self.single(condition)?, DType::I64)?)?;
        let checked = |x| self.gather(self.unsqueeze(x, &[0])?, index, 0);
        if self.ty(x).element_count().is_some_and(|count| count > 0) {
            return checked(x);
        }
        // No index is read for a result with no elements, but its shape is always needed.
        let sizes = checked(self.concat(&[self.shape(x)?, self.list(&[1])], 0)?)?;
        self.reshape(checked(x)?, self.slice(sizes, 0, 0_i64, -1_i64)?)
    }

    /// Whether every element holds.
    pub fn all(&self, conditions: ValueId) -> Result<ValueId> {
        self.equal(self.reduce_all(Reduction::Sum, self.sub(1_i64, self.cast(conditions, DType::I64)?)?)?, 0_i64)
    }

    /// Reverses the first `lengths[b]` steps of each batch entry `b`, and leaves the rest.
    pub fn reverse_prefixes(&self, x: ValueId, lengths: ValueId, batch_axis: i64, time_axis: i64) -> Result<ValueId> {
        let lengths = self.along(self.cast(lengths, DType::I64)?, x, batch_axis)?;
        let times = self.positions(x, time_axis)?;
        let sources = self.select(self.less(times, lengths)?, self.sub(self.sub(lengths, 1_i64)?, times)?, times)?;
        self.apply(Op::GatherElements { axis: time_axis }, &[x, self.expand(sources, self.shape(x)?)?])
    }

    /// Matrices with zeros on one side of the diagonal whose number is `edge`.
    pub fn triangle(&self, x: ValueId, edge: ValueId, upper: bool) -> Result<ValueId> {
        let Diagonal { on_diagonal, columns } = self.diagonal(x, edge)?;
        let (low, high) = if upper { (on_diagonal, columns) } else { (columns, on_diagonal) };
        self.select(self.less_or_equal(low, high)?, x, 0_i64)
    }

    /// Where the diagonal whose number is `edge` lies in the matrices of `x`.
    pub fn diagonal(&self, x: ValueId, edge: ValueId) -> Result<Diagonal> {
        // Beyond the matrix, one diagonal is like the next.
        let count = self.single(self.dim(x, -1)?)?;
        let edge = self.clamp(self.cast(edge, DType::I64)?, -i64::MAX / 2, count)?;
        let on_diagonal = self.clamp(self.add(self.positions(x, -2)?, edge)?, -1_i64, count)?;
        // The two are compared for every element of a matrix, so they are narrow if that is known to do.
        let is_narrow = Question::LastSize.answer(&self.ty(x)).is_some_and(|count| i32::try_from(count).is_ok());
        let dtype = if is_narrow { DType::I32 } else { DType::I64 };
        Ok(Diagonal { on_diagonal: self.cast(on_diagonal, dtype)?, columns: self.cast(self.positions(x, -1)?, dtype)? })
    }
}
