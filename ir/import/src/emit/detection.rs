//! What every format's non-maximum suppression needs.

use oarlock_ir::{Op, Reduction, Suppress, ValueId};

use super::Emitter;
use crate::error::Result;

/// The boxes that a suppression keeps.
pub struct Kept {
    /// The position of each in the flattened scores.
    pub positions: ValueId,
    /// How many each image has.
    pub counts: ValueId,
    /// The lowered score of each, if there is a decay.
    pub lowered_scores: Option<ValueId>,
}

impl Emitter {
    /// Suppresses boxes, and cuts the lists of results to those that are kept.
    pub fn suppress(&self, rules: Suppress, operands: &[ValueId]) -> Result<Kept> {
        let results = self.push(Op::Suppress(Box::new(rules)), operands, &[])?;
        let counts = results[1];
        let total = self.reduce(Reduction::Sum, counts, self.list(&[0]), true)?;
        let cut = |list| self.slice(list, 0, 0_i64, total);
        let lowered_scores = results.get(2).copied().map(cut).transpose()?;
        Ok(Kept { positions: cut(results[0])?, counts, lowered_scores })
    }

    /// Positions in the flattened `scores` as rows of an image, a class and a box.
    pub fn unravel(&self, positions: ValueId, scores: ValueId) -> Result<ValueId> {
        // Empty scores have no positions, but must not make a divisor 0.
        let size = |axis| self.max(self.dim(scores, axis)?, 1_i64);
        let strides = self.concat(&[self.mul(size(1)?, size(2)?)?, size(2)?, self.list(&[1])], 0)?;
        let sizes = self.concat(&[size(0)?, size(1)?, size(2)?], 0)?;
        self.modulo(self.div(self.unsqueeze(positions, &[1])?, strides)?, sizes)
    }
}
