//! Types again whatever an edit has reached.
//!
//! Each result must have exactly the type that its rule gives, and a rule sees the elements of small operands too. So when an
//! instruction's operands change, its rule is applied again, and if a result then differs, so are the rules of that result's
//! users. Instructions are taken in program order, which types each of them once, after all its operands. The work stops
//! where nothing changes, which for most edits is at once.

use std::collections::BTreeSet;

use super::{Editor, Use};
use crate::builder::type_results;
use crate::{Error, Fact, InstructionId, RuleError, ValueId};

impl Editor<'_> {
    /// The instruction whose types depend on a use. An output has none.
    pub(super) fn dependent(&self, place: Use) -> Option<InstructionId> {
        match place {
            Use::Operand { instruction, .. } => Some(instruction),
            Use::Yield { region, .. } => self.layout.owner(region),
            Use::Output { .. } => None,
        }
    }

    /// Types these instructions again, and all that they change. If a rule fails, every fact is as it was.
    pub(super) fn retype(&mut self, changed: Vec<InstructionId>) -> Result<(), Error> {
        let mut replaced = Vec::new();
        let outcome = self.propagate(changed, &mut replaced);
        if outcome.is_err() {
            for (value, fact) in replaced.into_iter().rev() {
                self.program.values[value].fact = fact;
            }
        }
        outcome
    }

    /// Adds each fact that it overwrites to `replaced`.
    fn propagate(&mut self, changed: Vec<InstructionId>, replaced: &mut Vec<(ValueId, Fact)>) -> Result<(), Error> {
        let mut waiting: BTreeSet<_> = changed.into_iter().map(|id| (self.layout.rank(id), id)).collect();
        while let Some((_, id)) = waiting.pop_first() {
            let instruction = self.program.instruction(id);
            let failure = |cause| Error::Rule { node: instruction.describe(), cause };
            let is_in_root = self.layout.after(id).region == self.program.root();
            let facts =
                type_results(self.program, &instruction.op, &instruction.operands, &instruction.regions, is_in_root);
            let facts = facts.map_err(failure)?;
            let count = instruction.results.len();
            if facts.len() != count {
                return Err(failure(RuleError::Type(format!("it would have {} results, not {count}", facts.len()))));
            }
            for (value, fact) in instruction.results.clone().into_iter().zip(facts) {
                if !fact.is_identical(self.program.fact(value)) {
                    replaced.push((value, std::mem::replace(&mut self.program.values[value].fact, fact)));
                    let dependents = self.uses.of(value).filter_map(|place| self.dependent(place));
                    waiting.extend(dependents.map(|id| (self.layout.rank(id), id)));
                }
            }
        }
        Ok(())
    }
}
