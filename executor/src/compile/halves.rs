//! Chooses the values of a segment that a device stores in 16 bits, though their type is `f32`.
//!
//! The passes widen all arithmetic on 16-bit floats, so that they need know only `f32`. A GPU's kernels can widen as they read
//! and round as they write, and its libraries multiply halves. So there, a value is stored in 16 bits again if the model had it
//! so, or if it is only ever rounded to them. The casts around such a value then move nothing.
//!
//! Views and concatenations only move bytes, so the values that they join form a *group*, which has one type. A group stays
//! wide if it enters or leaves the segment, or meets a kernel that cannot convert.

use index_vec::{IndexVec, index_vec};
use oarlock_ir::{DType, Instruction, Op, Program, ValueId};

use super::Role;
use super::segment::{Leaving, LocalId, Node};
use crate::hardware::KernelSet;

/// The 16-bit type that some instructions all allow.
#[derive(Clone, Copy, Default, PartialEq)]
enum Agreement {
    /// There is no such instruction yet.
    #[default]
    Open,
    On(DType),
    Failed,
}

impl Agreement {
    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Open, only) | (only, Self::Open) => only,
            _ if self == other => self,
            _ => Self::Failed,
        }
    }
}

impl From<Option<DType>> for Agreement {
    fn from(half_type: Option<DType>) -> Self {
        half_type.map_or(Self::Failed, Self::On)
    }
}

/// What is known of a group.
#[derive(Clone, Copy, Default)]
struct Group {
    /// The type that the model gave the results of the instructions that make it.
    made: Agreement,
    /// The type that its readers cast it to.
    rounded: Agreement,
    is_wide: bool,
    /// Whether element-wise arithmetic makes it, also in a matrix product's epilogue. cuDNN gives no `f32` from halves.
    is_computed: bool,
    is_reduced: bool,
    /// Whether it is a reduction's result, or follows from such results alone.
    is_total: bool,
    /// Whether a product reads it. That needs it in the weights' type, and the model had it so.
    is_multiplied: bool,
}

impl Group {
    fn and(self, other: Self) -> Self {
        Self {
            made: self.made.and(other.made),
            rounded: self.rounded.and(other.rounded),
            is_wide: self.is_wide || other.is_wide,
            is_computed: self.is_computed || other.is_computed,
            is_reduced: self.is_reduced || other.is_reduced,
            is_total: self.is_total || other.is_total,
            is_multiplied: self.is_multiplied || other.is_multiplied,
        }
    }

    /// A sum of squares often overflows 16 bits, and so do its terms.
    fn may_overflow(self) -> bool {
        self.is_total || (self.is_computed && self.is_reduced)
    }

    fn half_type(self) -> Option<DType> {
        match (self.made, self.rounded) {
            _ if self.is_wide => None,
            (Agreement::On(dtype), _) if self.is_multiplied || !self.may_overflow() => Some(dtype),
            (_, Agreement::On(dtype)) => Some(dtype),
            _ => None,
        }
    }
}

/// Disjoint sets of a segment's values. Each value leads, through its parents, to the one that has its group.
struct Groups {
    parents: IndexVec<LocalId, LocalId>,
    groups: IndexVec<LocalId, Group>,
}

impl Groups {
    fn root(&mut self, mut value: LocalId) -> LocalId {
        while self.parents[value] != value {
            self.parents[value] = self.parents[self.parents[value]];
            value = self.parents[value];
        }
        value
    }

    fn of(&mut self, value: LocalId) -> &mut Group {
        let root = self.root(value);
        &mut self.groups[root]
    }

    fn join(&mut self, earlier: LocalId, later: LocalId) {
        let root = self.root(earlier);
        let other = self.root(later);
        self.groups[root] = self.groups[root].and(self.groups[other]);
        self.parents[other] = root;
    }
}

/// For each of a segment's values, the 16-bit type that it is stored in, if that is not its own. The list is empty if there is
/// none. The nodes' results are numbered from `first_result` on.
pub(super) fn choose(
    program: &Program,
    kernels: &dyn KernelSet,
    nodes: &[Node],
    first_result: LocalId,
    leaving: &[Leaving],
) -> IndexVec<LocalId, Option<DType>> {
    if !kernels.converts_halves(&Op::Cast(DType::F32)) {
        return IndexVec::new();
    }
    let count = first_result.index() + nodes.iter().map(|node| results(program, node).len()).sum::<usize>();
    let mut groups =
        Groups { parents: (0..count).map(LocalId::new).collect(), groups: index_vec![Group::default(); count] };
    for outside in (0..first_result.index()).map(LocalId::new).chain(leaving.iter().map(|value| value.local)) {
        groups.of(outside).is_wide = true;
    }
    let mut next = first_result;
    for node in nodes {
        let instruction = program.instruction(node.instruction);
        for &value in instruction.results() {
            groups.of(next).is_wide |= node.role != Role::Kernel || program.ty(value).dtype() != DType::F32;
            if node.role == Role::Kernel {
                groups.of(next).is_total = gives_totals(program, node, &mut groups);
                add_result(&mut groups, program, kernels, node, value, next);
            }
            next += 1;
        }
    }
    let halves: IndexVec<_, _> = (0..count).map(|value| groups.of(LocalId::new(value)).half_type()).collect();
    if halves.iter().any(Option::is_some) { halves } else { IndexVec::new() }
}

fn results<'a>(program: &'a Program, node: &Node) -> &'a [ValueId] {
    program.instruction(node.instruction).results()
}

/// Whether a node is a reduction, or works element by element on nothing but constants and such totals.
fn gives_totals(program: &Program, node: &Node, groups: &mut Groups) -> bool {
    let instruction = program.instruction(node.instruction);
    let is_total_or_constant = |(&value, &local)| groups.of(local).is_total || program.constant(value).is_some();
    matches!(instruction.op(), Op::Reduce(_))
        || (is_arithmetic(instruction) && instruction.operands().iter().zip(&node.operands).all(is_total_or_constant))
}

fn is_arithmetic(instruction: &Instruction) -> bool {
    matches!(instruction.op(), Op::Unary(_) | Op::Binary(_) | Op::Formula(_))
}

/// Notes what a kernel asks of one of its results, which is `value` in the program, and of its operands.
fn add_result(
    groups: &mut Groups,
    program: &Program,
    kernels: &dyn KernelSet,
    node: &Node,
    value: ValueId,
    result: LocalId,
) {
    let instruction = program.instruction(node.instruction);
    let op = instruction.op();
    let operands = node.operands.iter().enumerate().filter(|&(position, _)| !op.reads_as_size(position));
    if op.is_view() || matches!(op, Op::Concat { .. }) {
        operands.for_each(|(_, &operand)| groups.join(operand, result));
        return;
    }
    if !kernels.converts_halves(op) {
        groups.of(result).is_wide = true;
        operands.for_each(|(_, &operand)| groups.of(operand).is_wide = true);
        return;
    }
    let (widened_from, rounded_to) = match *op {
        Op::Cast(to) => (Some(program.ty(instruction.operands()[0]).dtype()), Some(to)),
        _ => (None, None),
    };
    let half_type = widened_from.filter(|dtype| dtype.is_half()).or(program.half_type(value));
    let group = groups.of(result);
    group.made = half_type.into();
    group.is_computed = is_arithmetic(instruction) || (op.epilogue().is_some() && !matches!(op, Op::Conv(_)));
    let is_product = matches!(op, Op::MatMul { .. } | Op::Conv(_));
    // With a result in 16 bits, a product that the model does in `f32` would have its bias or its bare sums rounded too.
    group.is_wide |= is_product && half_type.is_none() && !program.ty(instruction.operands()[1]).dtype().is_half();
    for (position, &operand) in operands {
        let group = groups.of(operand);
        group.rounded = group.rounded.and(rounded_to.filter(|dtype| dtype.is_half()).into());
        group.is_multiplied |= position == 0 && is_product;
        group.is_reduced |= matches!(op, Op::Reduce(_));
    }
}
