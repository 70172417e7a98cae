//! Finds the nodes that repeat an earlier one on other values, so that specialising works out only one of them.

use indexmap::IndexMap;
use oarlock_ir::{Instruction, Op, Program, Type, ValueId};
use smallvec::SmallVec;

use super::Role;

/// More operations than this under one key are not remembered, so that the search stays linear.
const MOST_KINDS: usize = 8;

#[derive(PartialEq, Eq, Hash)]
struct Key<'a> {
    name: &'static str,
    role: Role,
    /// Each operand's type, and which constant it is if that is read while specialising.
    operands: SmallVec<[(&'a Type, Option<ValueId>); 3]>,
}

/// The latest node of each kind.
#[derive(Default)]
pub struct Twins<'a>(IndexMap<Key<'a>, SmallVec<[(&'a Op, usize); 1]>>);

impl<'a> Twins<'a> {
    /// The node before `node` that is of its kind.
    pub fn find_or_add(
        &mut self,
        program: &'a Program,
        instruction: &'a Instruction,
        role: Role,
        node: usize,
    ) -> Option<usize> {
        let op = instruction.op();
        let operand = |(position, &value): (usize, &ValueId)| {
            let (ty, early) = (program.ty(value), role.reads_early(op, position));
            // Specialising compares what it reads, and floats that compare equal can differ in the sign of a zero.
            (!early || !ty.dtype().has_fractions())
                .then(|| (ty, (early && program.constant(value).is_some()).then_some(value)))
        };
        let operands = instruction.operands().iter().enumerate().map(operand).collect::<Option<_>>()?;
        let key = (!matches!(op, Op::Custom(_))).then_some(Key { name: op.name(), role, operands })?;
        let has_numbers = matches!(op, Op::Formula(_) | Op::Attention(_) | Op::Normalize(_) | Op::Resize(_))
            || op.epilogue().is_some();
        let is_same = |other: &Op| other == op && (!has_numbers || format!("{other:?}") == format!("{op:?}"));
        let kinds = self.0.entry(key).or_default();
        if let Some((_, latest)) = kinds.iter_mut().find(|(other, _)| is_same(other)) {
            return Some(std::mem::replace(latest, node));
        }
        kinds.extend((kinds.len() < MOST_KINDS).then_some((op, node)));
        None
    }
}
