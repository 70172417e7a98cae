//! Picking elements by position.

use oarlock_ir::{DType, Op, Reduction, ValueId};

use super::Emitter;
use crate::error::Result;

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
        let diagonals = self.sub(self.positions(x, -1)?, self.positions(x, -2)?)?;
        let (low, high) = if upper { (edge, diagonals) } else { (diagonals, edge) };
        self.select(self.less_or_equal(low, high)?, x, 0_i64)
    }
}
