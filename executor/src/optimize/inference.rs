//! What is known of an operation's results before a run. Specialising and pipelines both go by this.

use oarlock_ir::{Fact, Op, Type};
use oarlock_kernels::Machine;
use smallvec::SmallVec;

use super::evaluate;

/// The facts of one operation's results.
pub(crate) type Facts = SmallVec<[Fact; 1]>;

/// Whether a value has so few elements that a fact may hold them.
pub(crate) fn is_small(ty: &Type) -> bool {
    ty.element_count().is_some_and(|count| count <= Fact::SMALL)
}

/// Applies shape rules, those of the user's operations too, and evaluates shape arithmetic.
#[derive(Clone, Copy)]
pub(crate) struct Inference<'a> {
    pub machine: &'a Machine,
}

impl Inference<'_> {
    /// What its shape rule says of the results of an operation without regions.
    pub fn apply_rule(&self, op: &Op, operands: &[&Fact]) -> Result<Facts, String> {
        Ok(oarlock_ir::infer(op, operands).map_err(|cause| cause.to_string())?.collect())
    }

    /// Fills in the elements of `results`, unless the rule has done so. The operands' elements must all be known.
    pub fn evaluate(&self, op: &Op, operands: &[&Fact], results: &mut [Fact]) -> Result<(), String> {
        if results.iter().all(Fact::is_known) {
            return Ok(());
        }
        evaluate::on_facts(self.machine, op, operands, results)
    }

    /// All that can be known of an operation's results cheaply: their types and, if they are few and follow from known
    /// operands alone, their elements.
    pub fn predict(&self, op: &Op, operands: &[&Fact]) -> Result<Facts, String> {
        let mut results = self.apply_rule(op, operands)?;
        let is_pure = op.effects().is_empty() && !matches!(op, Op::Custom(_));
        let are_known = !operands.is_empty() && operands.iter().all(|fact| fact.is_known());
        if is_pure && are_known && results.iter().all(|fact| is_small(fact.ty())) {
            // What fails here stays unknown, and is left for the run, which may never compute it.
            let _ = self.evaluate(op, operands, &mut results);
        }
        Ok(results)
    }
}
