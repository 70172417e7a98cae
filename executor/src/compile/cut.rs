//! Decides which instructions the host evaluates while specialising, and cuts a region where a size depends on data
//! or the work passes between the host and the device.

use oarlock_ir::{Effects, Fact, Instruction, InstructionId, Op, Program, RegionId, ValueId};
use slotmap::SecondaryMap;

use super::Role;
use crate::compile::accelerator::{Side, Target};

/// Consecutive instructions that are specialised together, or one `if` or `loop`.
#[derive(Default)]
pub struct Group {
    pub instructions: Vec<(InstructionId, Role)>,
    pub is_control: bool,
    /// Where its kernels run, if it has any.
    pub side: Option<Side>,
}

/// How a value's elements come to be known.
#[derive(Clone, Copy, PartialEq)]
enum Known {
    /// While specialising: it is shape arithmetic, or a guard covers it.
    Early,
    /// Once the group of this number has run.
    ByGroup(usize),
}

pub struct Cutter<'a> {
    program: &'a Program,
    reads: &'a SecondaryMap<ValueId, usize>,
    target: Target,
    known: SecondaryMap<ValueId, Known>,
    /// Counts the groups of all regions.
    current: usize,
}

impl<'a> Cutter<'a> {
    pub fn new(program: &'a Program, reads: &'a SecondaryMap<ValueId, usize>, target: Target) -> Self {
        Self { program, reads, target, known: SecondaryMap::new(), current: 0 }
    }

    pub fn cut(&mut self, region: RegionId) -> Vec<Group> {
        let (mut groups, mut open) = (Vec::new(), Group::default());
        self.current += 1;
        for &id in self.program.region(region).instructions() {
            let instruction = self.program.instruction(id);
            let most_reads = instruction.results().iter().filter_map(|&value| self.reads.get(value).copied()).max();
            let ordered = instruction.effects().contains(Effects::ORDERED);
            if matches!(instruction.op(), Op::Constant(_)) || (most_reads.is_none() && !ordered) {
                continue;
            }
            let sizes =
                || (0..).zip(instruction.operands()).filter(|(position, _)| instruction.op().reads_as_size(*position));
            let is_control = !instruction.regions().is_empty();
            if is_control || sizes().any(|(_, &size)| self.known.get(size) == Some(&Known::ByGroup(self.current))) {
                groups.push(std::mem::take(&mut open));
                self.current += 1;
            }
            if is_control {
                groups.push(Group { instructions: vec![(id, Role::Kernel)], is_control, side: None });
                continue;
            }
            self.known.extend(sizes().map(|(_, &size)| (size, Known::Early)));
            let role = match most_reads {
                Some(0) if !ordered => Role::ShapeOnly,
                _ if self.is_shape_arithmetic(instruction) => Role::Host,
                _ => Role::Kernel,
            };
            if role == Role::Kernel {
                let side = self.target.side_of(self.program, instruction);
                if open.side.is_some_and(|other| other != side) {
                    groups.push(std::mem::take(&mut open));
                    self.current += 1;
                }
                open.side = Some(side);
            }
            let known = if role == Role::Host { Known::Early } else { Known::ByGroup(self.current) };
            self.known.extend(instruction.results().iter().map(|&value| (value, known)));
            open.instructions.push((id, role));
        }
        groups.push(open);
        groups.retain(|group| !group.instructions.is_empty());
        groups
    }

    /// Whether the operands are known early, and the results are sure to be small: a plan must not hold tensors.
    fn is_shape_arithmetic(&self, instruction: &Instruction) -> bool {
        let (program, op) = (self.program, instruction.op());
        let early = |(position, &value): (usize, &ValueId)| match program.constant(value) {
            Some(constant) => constant.element_count() <= Fact::SMALL || op.reads_as_size(position),
            None => self.known.get(value) == Some(&Known::Early),
        };
        let never_grows = op.is_elementwise()
            || (op.is_view() && *op != Op::Expand)
            || matches!(op, Op::Gather { .. } | Op::Reduce(_));
        let small = |&value: &ValueId| match program.ty(value).element_count() {
            Some(count) => count <= Fact::SMALL,
            None => {
                never_grows && !program.ty(value).dtype().is_float() && matches!(program.ty(value).rank(), Some(0 | 1))
            }
        };
        *op == Op::Shape
            || (instruction.effects().is_empty()
                && !matches!(op, Op::Custom(_))
                && instruction.operands().iter().enumerate().all(early)
                && instruction.results().iter().all(small))
    }
}
