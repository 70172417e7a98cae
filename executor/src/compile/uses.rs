//! Who uses each value, among the instructions that are live.

use oarlock_ir::{InstructionId, Program, RegionId, ValueId};
use slotmap::SecondaryMap;
use smallvec::SmallVec;

use super::Liveness;

#[derive(Default)]
pub(super) struct Uses {
    /// The live instructions, each with its region.
    pub homes: SecondaryMap<InstructionId, RegionId>,
    /// An instruction is listed once for each of its operands that the value is.
    users: SecondaryMap<ValueId, SmallVec<[InstructionId; 2]>>,
    yielded: SecondaryMap<ValueId, ()>,
}

impl Uses {
    pub fn new(program: &Program, liveness: &Liveness<'_>) -> Self {
        let mut uses = Self::default();
        let mut pending = vec![program.root()];
        while let Some(region) = pending.pop() {
            uses.yielded.extend(program.region(region).results().iter().map(|&value| (value, ())));
            for &id in program.region(region).instructions() {
                let instruction = program.instruction(id);
                if !liveness.is_live(instruction) {
                    continue;
                }
                uses.homes.insert(id, region);
                pending.extend(instruction.regions());
                for &operand in instruction.operands() {
                    uses.users.entry(operand).expect("the value is the program's").or_default().push(id);
                }
            }
        }
        uses
    }

    pub fn users(&self, value: ValueId) -> &[InstructionId] {
        self.users.get(value).map_or(&[], |users| users)
    }

    /// Whether a value is a result of the program, a branch or a loop's body.
    pub fn is_yielded(&self, value: ValueId) -> bool {
        self.yielded.contains_key(value)
    }
}
