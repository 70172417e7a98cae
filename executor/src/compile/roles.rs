//! Decides when each instruction is computed: while specialising, in every run, or never.
//!
//! Exporters spell sizes out as small tensors: `shape`, then a `gather`, a `concat` and a `reshape`. Such *shape
//! arithmetic* depends only on the inputs' shapes, so it is evaluated once for each plan and costs a run nothing. A value
//! is known *early* if it is a small constant, a result of shape arithmetic, or has been read as a size before: a plan
//! has a guard on that one's elements anyway. An instruction is shape arithmetic if all its operands are known early and
//! its results are sure to be small.

use oarlock_ir::{Fact, Instruction, InstructionId, Op, Program, RegionId, ValueId};
use slotmap::SecondaryMap;

use super::{Appends, Liveness};

/// When an instruction is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    /// While specialising, on the host.
    ShapeArithmetic,
    /// Never: only its results' shapes are used.
    ShapeOnly,
    /// In every run, unless it turns out to be a view.
    Kernel,
}

impl Role {
    /// Whether an operand's elements are needed at all.
    pub fn reads(self, op: &Op, operand: usize) -> bool {
        op.reads_as_size(operand) || (self != Self::ShapeOnly && *op != Op::Shape)
    }

    /// Whether an operand's elements are needed while specialising.
    pub fn reads_early(self, op: &Op, operand: usize) -> bool {
        op.reads_as_size(operand) || (self == Self::ShapeArithmetic && *op != Op::Shape)
    }
}

/// The role of each instruction, in all regions. Constants and dead code have none. A [dynamic](Op::is_dynamic) one
/// counts as a [kernel](Role::Kernel).
pub(crate) type Roles = SecondaryMap<InstructionId, Role>;

pub(crate) fn assign_roles(program: &Program, liveness: &Liveness<'_>, appends: &Appends) -> Roles {
    let mut assigner = Assigner { program, liveness, appends, early: SecondaryMap::new(), roles: Roles::new() };
    assigner.assign_region(program.root());
    assigner.roles
}

struct Assigner<'a> {
    program: &'a Program,
    liveness: &'a Liveness<'a>,
    appends: &'a Appends,
    /// The values that are known early, constants aside.
    early: SecondaryMap<ValueId, ()>,
    roles: Roles,
}

impl Assigner<'_> {
    fn assign_region(&mut self, region: RegionId) {
        let mut inner_regions = Vec::new();
        for &id in self.program.region(region).instructions() {
            let instruction = self.program.instruction(id);
            if matches!(instruction.op(), Op::Constant(_)) || !self.liveness.is_live(instruction) {
                continue;
            }
            inner_regions.extend_from_slice(instruction.regions());
            let role = if instruction.op().is_dynamic() { Role::Kernel } else { self.assign(id, instruction) };
            self.roles.insert(id, role);
        }
        for inner in inner_regions {
            self.assign_region(inner);
        }
    }

    fn assign(&mut self, id: InstructionId, instruction: &Instruction) -> Role {
        for (position, &operand) in instruction.operands().iter().enumerate() {
            if instruction.op().reads_as_size(position) && !self.appends.is_elastic_length(id, position) {
                self.early.insert(operand, ());
            }
        }
        if self.appends.measures.contains(&id) {
            return Role::Kernel;
        }
        if !self.liveness.must_compute(instruction) {
            return Role::ShapeOnly;
        }
        if self.appends.instructions.contains_key(id) || !self.is_shape_arithmetic(instruction) {
            return Role::Kernel;
        }
        self.early.extend(instruction.results().iter().map(|&result| (result, ())));
        Role::ShapeArithmetic
    }

    fn is_shape_arithmetic(&self, instruction: &Instruction) -> bool {
        let op = instruction.op();
        if *op == Op::Shape {
            return true;
        }
        if !instruction.effects().is_empty() || matches!(op, Op::Custom(_)) {
            return false;
        }
        let mut operands = instruction.operands().iter().enumerate();
        operands.all(|(position, &value)| self.is_known_early(op, position, value))
            && instruction.results().iter().all(|&result| self.stays_small(op, result))
    }

    fn is_known_early(&self, op: &Op, position: usize, operand: ValueId) -> bool {
        match self.program.constant(operand) {
            Some(constant) => constant.element_count() <= Fact::SMALL || op.reads_as_size(position),
            None => self.early.contains_key(operand),
        }
    }

    /// Whether a result of small operands is small too. A plan keeps such results, and must not keep tensors.
    fn stays_small(&self, op: &Op, result: ValueId) -> bool {
        let ty = self.program.ty(result);
        if let Some(count) = ty.element_count() {
            return count <= Fact::SMALL;
        }
        let is_narrowing_view = op.is_view() && *op != Op::Expand;
        let never_grows = op.is_elementwise() || is_narrowing_view || matches!(op, Op::Gather { .. } | Op::Reduce(_));
        never_grows && !ty.dtype().is_float() && matches!(ty.rank(), Some(0 | 1))
    }
}
