//! Where each value is used. A program does not keep this, so one that is only built and run does not pay for it.

use std::collections::BTreeSet;

use crate::{Error, InstructionId, Program, RegionId, ValueId};

/// One place where a value is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs)]
pub enum Use {
    /// As one of the program's outputs.
    Output { position: usize },
    /// As an operand. The instruction may stand in a region inside that of the value.
    Operand { instruction: InstructionId, position: usize },
    /// As a result of a branch or of a loop's body.
    Yield { region: RegionId, position: usize },
}

impl Use {
    /// The instruction whose operand it is, if it is one.
    pub fn instruction(self) -> Option<InstructionId> {
        match self {
            Self::Operand { instruction, .. } => Some(instruction),
            Self::Output { .. } | Self::Yield { .. } => None,
        }
    }
}

/// The uses of all the values of a program that is not being changed. An [`Editor`](crate::Editor) keeps its own up to date.
#[derive(Debug)]
pub struct Uses<'a> {
    program: &'a Program,
    lists: UseLists,
}

impl<'a> Uses<'a> {
    /// Finds every use, in one walk of the program.
    pub fn new(program: &'a Program) -> Self {
        Self { program, lists: UseLists::new(program) }
    }

    /// The uses of a value: outputs first, then operands, and then what regions yield.
    pub fn of(&self, value: ValueId) -> Result<impl Iterator<Item = Use>, Error> {
        self.program.check(value, "the value")?;
        Ok(self.lists.of(value))
    }
}

/// All uses in one ordered set, where those of a value lie together. Adding or removing one takes logarithmic time, however
/// many the value has.
#[derive(Debug)]
pub(super) struct UseLists(BTreeSet<(ValueId, Use)>);

impl UseLists {
    pub fn new(program: &Program) -> Self {
        let outputs = program.outputs().iter().enumerate();
        let outputs = outputs.map(|(position, output)| (output.value, Use::Output { position }));
        let others = program.walk().into_iter().flat_map(|id| made_by(program, id));
        Self(outputs.chain(others).collect())
    }

    pub fn of(&self, value: ValueId) -> impl Iterator<Item = Use> {
        let from_the_first = self.0.range((value, Use::Output { position: 0 })..);
        from_the_first.take_while(move |(used, _)| *used == value).map(|&(_, place)| place)
    }

    pub fn add(&mut self, value: ValueId, place: Use) {
        self.0.insert((value, place));
    }

    pub fn remove(&mut self, value: ValueId, place: Use) {
        self.0.remove(&(value, place));
    }

    /// Adds an instruction's operands, and what its own regions yield.
    pub fn add_instruction(&mut self, program: &Program, id: InstructionId) {
        self.0.extend(made_by(program, id));
    }

    pub fn remove_instruction(&mut self, program: &Program, id: InstructionId) {
        made_by(program, id).for_each(|(value, place)| self.remove(value, place));
    }
}

/// An instruction's operands, and what its own regions yield.
fn made_by(program: &Program, instruction: InstructionId) -> impl Iterator<Item = (ValueId, Use)> {
    let operands = program.instruction(instruction).operands().iter().enumerate();
    let operands = operands.map(move |(position, &value)| (value, Use::Operand { instruction, position }));
    let yields = program.instruction(instruction).regions().iter().flat_map(|&region| {
        let results = program.region(region).results().iter().enumerate();
        results.map(move |(position, &value)| (value, Use::Yield { region, position }))
    });
    operands.chain(yields)
}
