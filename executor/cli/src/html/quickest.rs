//! Each instruction's least time over several runs. On a busy machine, even the fastest whole run has a few kernels that
//! were held up, and those would top a list of the costliest.

use std::time::Duration;

use indexmap::IndexMap;
use oarlock_executor::Span;
use oarlock_executor::ir::{InstructionId, Source};

/// What the spans of one instruction have in common, in every run.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Owner {
    stage: usize,
    instruction: Option<InstructionId>,
    operation: &'static str,
    /// A copy between places has no instruction, and is known by the node whose result it moves.
    copied: Option<Source>,
}

impl Owner {
    pub fn of(Span { step, stage, .. }: &Span) -> Self {
        let copied = if step.instruction.is_none() { step.sources.first().cloned() } else { None };
        Self { stage: *stage, instruction: step.instruction, operation: step.operation, copied }
    }
}

/// The least time that each instruction's kernels have taken together in one run.
#[derive(Default)]
pub struct Quickest(IndexMap<Owner, Duration>);

impl Quickest {
    pub fn add_run(&mut self, spans: &[Span]) {
        self.add_times(spans.iter().map(|span| (Owner::of(span), span.duration)));
    }

    fn add_times(&mut self, kernels: impl Iterator<Item = (Owner, Duration)>) {
        let mut totals = IndexMap::<Owner, Duration>::new();
        for (owner, time) in kernels {
            *totals.entry(owner).or_default() += time;
        }
        for (owner, total) in totals {
            let least = self.0.entry(owner).or_insert(total);
            *least = total.min(*least);
        }
    }

    /// The time of an instruction that was in one of the runs.
    pub fn time(&self, owner: &Owner) -> Duration {
        self.0[owner]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_instruction_counts_with_its_own_best_run() {
        let owner = |operation| Owner { stage: 0, instruction: None, operation, copied: None };
        let mut quickest = Quickest::default();
        for run in [[("add", 1), ("add", 90), ("matmul", 10)], [("add", 2), ("add", 2), ("matmul", 99)]] {
            quickest.add_times(run.into_iter().map(|(operation, time)| (owner(operation), Duration::from_secs(time))));
        }
        assert_eq!(["add", "matmul"].map(|operation| quickest.time(&owner(operation)).as_secs()), [4, 10]);
    }
}
