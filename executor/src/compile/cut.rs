//! Cuts a region into groups of instructions that can be planned together.
//!
//! A plan needs every shape before its first kernel runs, and runs on one side. So a group ends before an instruction
//! that takes a size from one of the group's own kernels, and before a kernel of the other side. Each `if`, `loop` and
//! operation on sequences is a group by itself, and so is each measure of an input.
//!
//! A run makes room in a cache before the plan that appends to it. So where an append's rows go must be known before its
//! group starts. What computes that comes first where it can, as a *prologue*, so that no layer of a model is cut in two.

use indexmap::IndexSet;
use oarlock_ir::{InstructionId, Op, Program, RegionId, ValueId};
use slotmap::SecondaryMap;

use super::appends::{APPEND_POSITIONS, Appends};
use super::roles::{Role, Roles};
use crate::hardware::{Hardware, Side};

pub(super) enum Group {
    /// It becomes a segment.
    Straight(Straight),
    /// An `if`, a `loop`, an operation on sequences or a measure.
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
    appends: &'a Appends,
    hardware: &'a Hardware,
    /// For each instruction of a segment, the number of its group.
    group_numbers: SecondaryMap<InstructionId, usize>,
    /// The group that is being filled, and its number among those of all regions.
    open: Straight,
    open_number: usize,
    groups: Vec<Group>,
}

impl<'a> Cutter<'a> {
    pub fn new(program: &'a Program, roles: &'a Roles, appends: &'a Appends, hardware: &'a Hardware) -> Self {
        let group_numbers = SecondaryMap::new();
        let open = Straight::default();
        Self { program, roles, appends, hardware, group_numbers, open, open_number: 0, groups: Vec::new() }
    }

    /// The groups of one region, without those of the regions inside it.
    pub fn cut(&mut self, region: RegionId) -> Vec<Group> {
        let all = self.program.region(region).instructions().iter().copied();
        let (measures, rest): (Vec<_>, Vec<_>) =
            all.filter(|&id| self.roles.contains_key(id)).partition(|id| self.appends.measures.contains(id));
        self.groups.extend(measures.into_iter().map(Group::Control));
        let prologue = self.prologue(&rest).unwrap_or_default();
        for is_prologue in [true, false] {
            for &id in rest.iter().filter(|id| prologue.contains(*id) == is_prologue) {
                self.add(id, self.roles[id]);
            }
            self.close_group();
        }
        std::mem::take(&mut self.groups)
    }

    /// The operands that a run reads before it appends in place, if an instruction does that.
    fn placing_operands(&self, id: InstructionId) -> &'a [ValueId] {
        let instruction = self.program.instruction(id);
        match instruction.op() {
            Op::Append { .. } if self.appends.instructions.contains_key(id) => {
                &instruction.operands()[APPEND_POSITIONS..]
            }
            _ => &[],
        }
    }

    /// Those of a region's instructions that say where its appends go, unless one of them cannot move to the front.
    fn prologue(&self, instructions: &[InstructionId]) -> Option<IndexSet<InstructionId>> {
        let mut needed: IndexSet<ValueId> =
            instructions.iter().flat_map(|&id| self.placing_operands(id)).copied().collect();
        if needed.is_empty() {
            return None;
        }
        let mut prologue = IndexSet::new();
        for &id in instructions.iter().rev() {
            let instruction = self.program.instruction(id);
            if instruction.results().iter().any(|result| needed.contains(result)) {
                if instruction.op().is_dynamic() || !instruction.effects().is_empty() {
                    return None;
                }
                needed.extend(instruction.operands());
                prologue.insert(id);
            }
        }
        Some(prologue)
    }

    /// The role of a value's producer, if that is in the group that is being filled.
    fn role_in_open_group(&self, value: ValueId) -> Option<Role> {
        let id = self.program.producer_id(value)?;
        (self.group_numbers.get(id) == Some(&self.open_number)).then(|| self.roles[id])
    }

    fn add(&mut self, id: InstructionId, role: Role) {
        let instruction = self.program.instruction(id);
        if instruction.op().is_dynamic() {
            self.close_group();
            self.groups.push(Group::Control(id));
            return;
        }
        let is_too_late = |(position, &operand): (usize, &ValueId)| {
            role.reads_early(instruction.op(), position)
                && self.role_in_open_group(operand).is_some_and(|producer| producer != Role::ShapeArithmetic)
        };
        if instruction.operands().iter().enumerate().any(is_too_late)
            || self.placing_operands(id).iter().any(|&operand| self.role_in_open_group(operand).is_some())
        {
            self.close_group();
        }
        if role == Role::Kernel {
            let side = self.hardware.side_of(self.program, instruction);
            if self.open.side.is_some_and(|other| other != side) {
                self.close_group();
            }
            self.open.side = Some(side);
        }
        self.group_numbers.insert(id, self.open_number);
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
