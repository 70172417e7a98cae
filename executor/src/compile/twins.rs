//! Finds the nodes that repeat an earlier one on other values, so that specialising works out only one of them.
//!
//! Operations hold floats, so they cannot be hashed. Nodes are therefore filed under their operation's name and their
//! operands' types, and the few operations under one key are compared in turn.

use indexmap::IndexMap;
use oarlock_ir::{Instruction, Op, Program, Type, ValueId};
use smallvec::SmallVec;

use super::{NodeId, Role};

/// More operations than this under one key are not remembered, so that the search stays linear.
const MOST_KINDS: usize = 8;

#[derive(PartialEq, Eq, Hash)]
struct Key<'a> {
    name: &'static str,
    role: Role,
    operands: SmallVec<[OperandKey<'a>; 3]>,
}

#[derive(PartialEq, Eq, Hash)]
struct OperandKey<'a> {
    ty: &'a Type,
    /// Which constant it is, if it is one that is read while specialising.
    constant: Option<ValueId>,
}

/// One operation under a key, and the latest node that has it.
struct Kind<'a> {
    op: &'a Op,
    latest: NodeId,
}

#[derive(Default)]
pub(super) struct Twins<'a>(IndexMap<Key<'a>, SmallVec<[Kind<'a>; 1]>>);

impl<'a> Twins<'a> {
    /// The latest node before `node` that is of its kind.
    pub fn find_or_add(
        &mut self,
        program: &'a Program,
        instruction: &'a Instruction,
        role: Role,
        node: NodeId,
    ) -> Option<NodeId> {
        let op = instruction.op();
        let kinds = self.0.entry(key(program, instruction, role)?).or_default();
        if let Some(kind) = kinds.iter_mut().find(|kind| is_identical(kind.op, op)) {
            return Some(std::mem::replace(&mut kind.latest, node));
        }
        if kinds.len() < MOST_KINDS {
            kinds.push(Kind { op, latest: node });
        }
        None
    }
}

/// The key of an instruction, or `None` if it may have no twin.
fn key<'a>(program: &'a Program, instruction: &Instruction, role: Role) -> Option<Key<'a>> {
    let op = instruction.op();
    if matches!(op, Op::Custom(_)) {
        return None;
    }
    let mut operands = SmallVec::new();
    for (position, &value) in instruction.operands().iter().enumerate() {
        let ty = program.ty(value);
        let is_read_early = role.reads_early(op, position);
        // Specialising compares what it reads, and floats that compare equal can differ in the sign of a zero.
        if is_read_early && ty.dtype().has_fractions() {
            return None;
        }
        let constant = if is_read_early && program.constant(value).is_some() { Some(value) } else { None };
        operands.push(OperandKey { ty, constant });
    }
    Some(Key { name: op.name(), role, operands })
}

/// Whether two operations are equal down to the signs of their zeros, which only their printed forms show.
fn is_identical(first: &Op, second: &Op) -> bool {
    let has_floats = matches!(
        first,
        Op::Formula(_)
            | Op::Attention(_)
            | Op::SpanAttention(_)
            | Op::Normalize(_)
            | Op::Resize(_)
            | Op::RoiAlign(_)
            | Op::Suppress(_)
    ) || first.epilogue().is_some();
    first == second && (!has_floats || format!("{first:?}") == format!("{second:?}"))
}
