//! Keeps a cache's length out of the plans, so that a step of generation makes none.
//!
//! An append is *elastic* if nothing can tell its result from the whole buffer that holds it. The plan is then made for the
//! buffer's capacity, and the length is only a number that kernels read. That holds where the result's only reader is
//! attention whose spans are clamped to where the new rows end, since an append fails unless that is within its result.
//!
//! The length usually comes from a mask that grows with it. So an input that is only *measured*, for its shape or the sums
//! of its rows, enters no segment. Those instructions run by themselves, with no plan.

use indexmap::IndexSet;
use oarlock_ir::{BinaryOp, DType, Instruction, InstructionId, Op, Program, Reduction, ValueId, geometry};
use slotmap::SecondaryMap;

use super::appends::{APPEND_POSITIONS, Appends};
use super::uses::Uses;

/// The operands of `span_attention`.
const KEYS: usize = 1;
const VALUES: usize = 2;
const SPANS: usize = 3;
const MASK: usize = 4;

pub(super) fn mark_appends(program: &Program, uses: &Uses, appends: &mut Appends) {
    for id in uses.homes.keys() {
        let Some(mut group) = elastic_group(program, uses, appends, program.instruction(id)) else { continue };
        for &member in &group {
            if let Some(append) = appends.instructions.get_mut(member) {
                append.is_elastic = true;
            }
        }
        group.push(id);
        appends.elastic_groups.push(group);
    }
}

/// If an instruction is attention that may see its caches at their capacity: their appends, and the views between.
fn elastic_group(
    program: &Program,
    uses: &Uses,
    appends: &Appends,
    attention: &Instruction,
) -> Option<Vec<InstructionId>> {
    let Op::SpanAttention(_) = attention.op() else { return None };
    let operands = attention.operands();
    if let Some(&mask) = operands.get(MASK)
        && program.ty(mask).dims()?.last().is_some_and(|&keys| keys != Some(1))
    {
        return None;
    }
    let mut group = Vec::new();
    let mut ends_of = |operand: usize, axis_from_back: usize| {
        let axis = program.ty(operands[operand]).rank()?.checked_sub(axis_from_back)?;
        ends_behind(program, uses, appends, operands[operand], axis, &mut group)
    };
    let ends = ends_of(KEYS, 1)?;
    if ends_of(VALUES, 2)? != ends {
        return None;
    }
    let spans = program.producer(unreshaped(program, operands[SPANS]))?;
    let is_ends = |&bound: &ValueId| unreshaped(program, bound) == unreshaped(program, ends);
    (*spans.op() == Op::Binary(BinaryOp::Min) && spans.operands().iter().any(is_ends)).then_some(group)
}

/// If a value is only a view of an append, and has that one's axis at `axis`: where the append's rows end. Each instruction
/// on the way is added to `group`.
fn ends_behind(
    program: &Program,
    uses: &Uses,
    appends: &Appends,
    mut value: ValueId,
    mut axis: usize,
    group: &mut Vec<InstructionId>,
) -> Option<ValueId> {
    while uses.users(value).len() == 1 {
        let id = program.producer_id(value)?;
        let instruction = program.instruction(id);
        group.push(id);
        axis = match instruction.op() {
            Op::Append { ends: true, .. } if appends.caches[appends.instructions.get(id)?.cache].axis == axis => {
                return Some(instruction.operands()[APPEND_POSITIONS]);
            }
            _ if uses.is_yielded(value) => return None,
            Op::Transpose { permutation: Some(order) } => order[axis],
            Op::Unsqueeze => {
                let added = program.fact(instruction.operands()[1]).ints()?;
                let added = geometry::axes(Some(&added), 0, program.ty(value).rank()?).ok()?;
                if added.contains(&axis) {
                    return None;
                }
                axis - added.iter().filter(|&&other| other < axis).count()
            }
            _ => return None,
        };
        value = instruction.operands()[0];
    }
    None
}

/// The value whose elements this one has under another shape.
fn unreshaped(program: &Program, mut value: ValueId) -> ValueId {
    while let Some(reshape) = program.producer(value).filter(|producer| producer.op().keeps_order()) {
        value = reshape.operands()[0];
    }
    value
}

/// The users of each input that varies in size, and that nothing uses but to measure it.
pub(super) fn measures(program: &Program, uses: &Uses, appends: &Appends) -> IndexSet<InstructionId> {
    let sets_sizes = behind_sizes(program, uses, appends);
    let is_measure = |&id: &InstructionId| {
        let instruction = program.instruction(id);
        let measures = *instruction.op() == Op::Shape || sums_rows(program, instruction);
        measures && uses.homes[id] == program.root() && !sets_sizes.contains_key(id)
    };
    let mut measures = IndexSet::new();
    for input in program.inputs() {
        let users = uses.users(input.value);
        if program.ty(input.value).shape().is_none() && users.iter().all(is_measure) {
            measures.extend(users);
        }
    }
    measures
}

/// Whether an instruction sums `i32` or `i64` along the last axis alone.
fn sums_rows(program: &Program, instruction: &Instruction) -> bool {
    let (Op::Reduce(reduce), &[x, axes]) = (instruction.op(), instruction.operands()) else { return false };
    let Some(rank) = program.ty(x).rank() else { return false };
    let Some(axes) = program.constant(axes).and_then(|_| program.fact(axes).ints()) else { return false };
    reduce.reduction == Reduction::Sum
        && matches!(program.ty(x).dtype(), DType::I32 | DType::I64)
        && matches!(axes[..], [axis] if geometry::index(axis, rank).is_some_and(|axis| axis + 1 == rank))
}

/// The instructions on whose elements a size in some plan depends.
fn behind_sizes(program: &Program, uses: &Uses, appends: &Appends) -> SecondaryMap<InstructionId, ()> {
    let mut pending = Vec::new();
    for id in uses.homes.keys() {
        let instruction = program.instruction(id);
        for (position, &operand) in instruction.operands().iter().enumerate() {
            if instruction.op().reads_as_size(position) && !appends.is_elastic_length(id, position) {
                pending.push(operand);
            }
        }
    }
    let mut behind = SecondaryMap::new();
    while let Some(value) = pending.pop() {
        if let Some(id) = program.producer_id(value)
            && behind.insert(id, ()).is_none()
            && *program.instruction(id).op() != Op::Shape
        {
            pending.extend(program.instruction(id).operands());
        }
    }
    behind
}
