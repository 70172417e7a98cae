//! Cuts a region into groups of instructions that can be planned together.
//!
//! A plan needs every shape before its first kernel runs, and runs on one side. So a group ends before an instruction
//! that takes a size from one of the group's own kernels, and before a kernel of the other side. Each `if`, `loop` and
//! operation on sequences is a group by itself.

use oarlock_ir::{InstructionId, Program, RegionId, ValueId};
use slotmap::SecondaryMap;

use super::roles::{Role, Roles, size_operands};
use crate::hardware::{Hardware, Side};

pub(super) enum Group {
    /// It becomes a segment.
    Straight(Straight),
    /// An `if`, a `loop` or an operation on sequences.
    Control(InstructionId),
}

/// Consecutive instructions with no control flow.
#[derive(Default)]
pub(super) struct Straight {
    pub instructions: Vec<InstructionId>,
    /// Where its kernels run, if it has any.
    pub side: Option<Side>,
}

impl Group {
    pub fn instructions(&self) -> &[InstructionId] {
        match self {
            Self::Straight(straight) => &straight.instructions,
            Self::Control(id) => std::slice::from_ref(id),
        }
    }
}

pub(super) struct Cutter<'a> {
    program: &'a Program,
    roles: &'a Roles,
    hardware: &'a Hardware,
    /// For each value that only a run can compute, the number of the group that does so.
    computed_by: SecondaryMap<ValueId, usize>,
    /// The group that is being filled, and its number among those of all regions.
    open: Straight,
    open_number: usize,
    groups: Vec<Group>,
}

impl<'a> Cutter<'a> {
    pub fn new(program: &'a Program, roles: &'a Roles, hardware: &'a Hardware) -> Self {
        let computed_by = SecondaryMap::new();
        Self { program, roles, hardware, computed_by, open: Straight::default(), open_number: 0, groups: Vec::new() }
    }

    /// The groups of one region, without those of the regions inside it.
    pub fn cut(&mut self, region: RegionId) -> Vec<Group> {
        for &id in self.program.region(region).instructions() {
            if let Some(&role) = self.roles.get(id) {
                self.add(id, role);
            }
        }
        self.close_group();
        std::mem::take(&mut self.groups)
    }

    fn add(&mut self, id: InstructionId, role: Role) {
        let instruction = self.program.instruction(id);
        if instruction.op().is_dynamic() {
            self.close_group();
            self.groups.push(Group::Control(id));
            return;
        }
        if size_operands(instruction).any(|size| self.computed_by.get(size) == Some(&self.open_number)) {
            self.close_group();
        }
        if role == Role::Kernel {
            let side = self.hardware.side_of(self.program, instruction);
            if self.open.side.is_some_and(|other| other != side) {
                self.close_group();
            }
            self.open.side = Some(side);
        }
        if role != Role::ShapeArithmetic {
            self.computed_by.extend(instruction.results().iter().map(|&result| (result, self.open_number)));
        }
        self.open.instructions.push(id);
    }

    fn close_group(&mut self) {
        let closed = std::mem::take(&mut self.open);
        if !closed.instructions.is_empty() {
            self.groups.push(Group::Straight(closed));
        }
        self.open_number += 1;
    }
}
