//! Reductions and running totals that take several instructions.

use oarlock_ir::{DType, Op, PadMode, Reduction, UnaryOp, ValueId};

use super::Emitter;
use crate::error::Result;

impl Emitter {
    /// `log(sum(exp(x)))`, given the largest elements with their axes kept, and the way to sum. Those are taken out first,
    /// so that no power overflows, unless they are infinite themselves.
    pub fn log_sum_exp(
        &self,
        x: ValueId,
        largest: ValueId,
        sum: impl FnOnce(ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let shift = self.select(self.less(self.unary(UnaryOp::Abs, largest)?, f64::INFINITY)?, largest, 0.0)?;
        let sum = sum(self.unary(UnaryOp::Exp, self.sub(x, shift)?)?)?;
        self.add(self.unary(UnaryOp::Log, sum)?, self.reshape_like(shift, sum)?)
    }

    /// Combines each element with all those before it along an axis, which has one element. Each trip of a loop combines
    /// with the results that lie twice as far back as in the last, so the trips are logarithmic in the length.
    pub fn accumulate(
        &self,
        x: ValueId,
        axis: ValueId,
        identity: f64,
        combine: impl FnOnce(ValueId, ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let distances = self.list(&Vec::from_iter((0..62).map(|power| 1 << power)));
        let shorter = self.less(distances, self.gather(self.shape(x)?, axis, 0)?)?;
        let trips = self.reduce_all(Reduction::Sum, self.cast(shorter, DType::I64)?)?;
        let results = self.counted_loop(trips, &[x], |trip, states| {
            let distance = self.unsqueeze(self.gather(distances, trip, 0)?, &[0])?;
            Ok(vec![combine(states[0], self.shift(states[0], axis, distance, identity)?)?])
        })?;
        self.reshape_like(results[0], x)
    }

    /// Moves the elements along an axis towards its end, and fills the gap.
    pub fn shift(&self, x: ValueId, axis: ValueId, distance: ValueId, fill: f64) -> Result<ValueId> {
        let pads = self.concat(&[distance, self.sub(0_i64, distance)?], 0)?;
        self.apply(Op::Pad(PadMode::Constant), &[x, pads, self.scalar(self.dtype(x), fill)?, axis])
    }

    /// Running products along an axis, which is a vector of one element.
    pub fn cumulative_product(&self, x: ValueId, axis: ValueId, exclusive: bool, reverse: bool) -> Result<ValueId> {
        let backwards =
            |x| self.apply(Op::Slice, &[x, self.list(&[-1]), self.list(&[i64::MIN]), axis, self.list(&[-1])]);
        let in_order = |x| if reverse { backwards(x) } else { Ok(x) };
        self.widened(x, |x| {
            let x = in_order(x)?;
            let x = if exclusive { self.shift(x, axis, self.list(&[1]), 1.0)? } else { x };
            in_order(self.accumulate(x, axis, 1.0, |a, b| self.mul(a, b))?)
        })
    }
}
