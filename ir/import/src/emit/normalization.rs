//! The parts of normalisations.

use oarlock_ir::{Reduction, UnaryOp, ValueId};

use super::Emitter;
use crate::error::{Result, invalid};

impl Emitter {
    /// The mean and the variance over some axes, which stay.
    pub fn moments(&self, x: ValueId, axes: ValueId) -> Result<[ValueId; 2]> {
        let mean = self.reduce(Reduction::Mean, x, axes, true)?;
        let deviation = self.sub(x, mean)?;
        Ok([mean, self.reduce(Reduction::Mean, self.mul(deviation, deviation)?, axes, true)?])
    }

    /// `1 / sqrt(variance + epsilon)`.
    pub fn inverse_deviation(&self, variance: ValueId, epsilon: f32) -> Result<ValueId> {
        self.unary(UnaryOp::Reciprocal, self.unary(UnaryOp::Sqrt, self.add(variance, epsilon)?)?)
    }

    /// The factor and the offset that a batch normalisation comes to, in the form that folds into a convolution.
    ///
    /// A batch's own mean must be subtracted first, and given here as 0. The variance of a flat channel is 0, so its
    /// factor is large, and would magnify the rounding of an offset that held the mean.
    pub fn batch_affine(
        &self,
        [scale, bias]: [ValueId; 2],
        [mean, variance]: [ValueId; 2],
        epsilon: f32,
    ) -> Result<[ValueId; 2]> {
        let factor = self.div(scale, self.unary(UnaryOp::Sqrt, self.add(variance, epsilon)?)?)?;
        Ok([factor, self.sub(bias, self.mul(mean, factor)?)?])
    }

    /// `x` with its axis 1 split in two, of which the first has this length.
    pub fn group_channels(&self, x: ValueId, groups: i64) -> Result<ValueId> {
        if groups < 1 {
            return Err(invalid!("{groups} is not a number of groups"));
        }
        self.reshape_to(
            x,
            &[self.dim(x, 0)?, self.list(&[groups]), self.div(self.dim(x, 1)?, groups)?, self.dims(x, 2, i64::MAX)?],
        )
    }
}
