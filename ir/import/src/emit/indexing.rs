//! Picking elements by position.

use oarlock_ir::{DType, Op, Reduction, ValueId};

use super::Emitter;
use crate::error::Result;

impl Emitter {
    pub fn non_zero(&self, x: ValueId) -> Result<ValueId> {
        let count = self.reduce_all(Reduction::Sum, self.cast(self.cast(x, DType::Bool)?, DType::I64)?)?;
        self.apply(Op::NonZero, &[x, count])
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
