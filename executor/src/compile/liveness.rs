//! Which of a program's instructions and values matter. Executors and pipelines both go by this.

use oarlock_ir::{Instruction, Program, RegionId, ValueId};
use slotmap::SecondaryMap;

/// A value is *live* if an output or an instruction that must run depends on it, and *read* if they depend on its
/// elements and not only on its shape.
pub(crate) struct Liveness<'a> {
    program: &'a Program,
    /// How often each live value's elements are read.
    reads: SecondaryMap<ValueId, usize>,
}

impl<'a> Liveness<'a> {
    pub fn new(program: &'a Program) -> Self {
        Self { program, reads: program.count_reads() }
    }

    /// The liveness of a program that had only these outputs.
    pub fn for_outputs(program: &'a Program, outputs: &[ValueId]) -> Self {
        Self { program, reads: program.count_reads_for(outputs) }
    }

    pub fn is_read(&self, value: ValueId) -> bool {
        self.reads.get(value).is_some_and(|&reads| reads > 0)
    }

    /// Whether an instruction has a live result, or must run for its effects.
    pub fn is_live(&self, instruction: &Instruction) -> bool {
        instruction.effects().must_run() || instruction.results().iter().any(|&value| self.reads.contains_key(value))
    }

    /// Whether more than the shapes of an instruction's results is wanted of it.
    pub fn must_compute(&self, instruction: &Instruction) -> bool {
        instruction.effects().must_run() || instruction.results().iter().any(|&value| self.is_read(value))
    }

    /// The live values that a region takes from the regions around it.
    pub fn captures(&self, region: RegionId) -> Vec<ValueId> {
        let mut captures = self.program.captures(region);
        captures.retain(|&value| self.reads.contains_key(value));
        captures
    }

    /// A live instruction's operands, followed by what its regions capture.
    pub fn uses(&self, instruction: &Instruction) -> impl Iterator<Item = ValueId> {
        let captures = instruction.regions().iter().flat_map(|&region| self.captures(region));
        instruction.operands().iter().copied().chain(captures)
    }
}
