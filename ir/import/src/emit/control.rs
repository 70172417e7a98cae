//! Loops.

use oarlock_ir::{DType, Op, Type, ValueId};

use super::Emitter;
use crate::error::Result;

impl Emitter {
    /// The parameters of a loop's region: the trip, the condition, and the carried values.
    pub fn loop_parameters(carried: impl IntoIterator<Item = Type>) -> Vec<Type> {
        [Type::fixed(DType::I64, &[]), Type::fixed(DType::Bool, &[])].into_iter().chain(carried).collect()
    }

    /// Adds a loop of so many trips. `step` is given the trip and the states, and returns the next states and the values
    /// to stack. The states keep their element types, but are not assumed to keep their shapes.
    pub fn counted_loop(
        &self,
        trips: ValueId,
        initial: &[ValueId],
        step: impl FnOnce(ValueId, &[ValueId]) -> Result<Vec<ValueId>>,
    ) -> Result<Vec<ValueId>> {
        let always = self.scalar(DType::Bool, 1_i64)?;
        let packed = |values: &[ValueId]| values.iter().map(|&value| self.packed(value)).collect::<Result<Vec<_>>>();
        let initial = packed(initial)?;
        let carried = initial.iter().map(|&value| self.ty(value).without_shape());
        let region = self.region(Self::loop_parameters(carried), |parameters| {
            Ok([vec![self.scalar(DType::Bool, 1_i64)?], packed(&step(parameters[0], &parameters[2..])?)?].concat())
        })?;
        self.push(Op::Loop, &[&[self.single(trips)?, always], &initial[..]].concat(), &[region])
    }
}
