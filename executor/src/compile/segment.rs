//! A segment: instructions whose shapes all follow from what enters, over densely numbered local values.

use indexmap::{IndexMap, IndexSet};
use oarlock_ir::{InstructionId, Op, Program, ValueId};
use oarlock_kernels::Accepts;
use smallvec::SmallVec;

use super::twins::Twins;
use crate::compile::accelerator::{Side, Target, can_fail, operand_types};
use crate::specialize::Cache;

/// When an instruction is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    /// While specialising.
    Host,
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

    /// Whether they are needed while specialising.
    pub fn reads_early(self, op: &Op, operand: usize) -> bool {
        op.reads_as_size(operand) || (self == Self::Host && *op != Op::Shape)
    }
}

pub(crate) struct Node {
    pub instruction: InstructionId,
    pub role: Role,
    pub operands: SmallVec<[usize; 3]>,
    /// An earlier node that does the same to operands of the same types, as the layers of a network do. If their layouts and
    /// sizes turn out the same too, its results' types and its kernel serve both.
    pub twin: Option<usize>,
}

pub(crate) struct Entering {
    pub value: ValueId,
    pub slot: usize,
    /// Whether the plan depends on its elements as well as its shape. They are then brought to the host.
    pub guarded: bool,
    /// Whether kernels read its elements. They are then brought to the segment's side.
    pub read: bool,
}

pub(crate) struct Leaving {
    pub local: usize,
    pub slot: usize,
    /// Whether its elements are wanted as well as its shape.
    pub with_elements: bool,
}

/// Local values are numbered in this order: those that enter, the constants, then each node's results.
pub(crate) struct Segment {
    pub side: Side,
    /// Whether one of its kernels can fail once it has been queued.
    pub can_fail: bool,
    pub entering: Vec<Entering>,
    /// Each constant, and whether its elements are needed while specialising.
    pub constants: Vec<(ValueId, bool)>,
    pub nodes: Vec<Node>,
    pub leaving: Vec<Leaving>,
    /// For each local value, the strides that all its readers can take.
    pub accepts: Vec<Accepts>,
    pub cache: Cache,
}

impl Segment {
    pub(super) fn new(
        program: &Program,
        instructions: &[(InstructionId, Role)],
        (target, side): (Target, Side),
        crossing: &IndexMap<ValueId, bool>,
        slots: &mut IndexSet<ValueId>,
    ) -> Self {
        let each = || instructions.iter().map(|&(id, role)| (id, role, program.instruction(id)));
        let results: IndexSet<ValueId> = each().flat_map(|(.., instruction)| instruction.results()).copied().collect();
        // For each, whether it is read while specialising, and whether by a kernel.
        let [mut entering, mut constants] = [(); 2].map(|()| IndexMap::<ValueId, (bool, bool)>::new());
        for (_, role, instruction) in each() {
            for (position, &value) in
                instruction.operands().iter().enumerate().filter(|(_, value)| !results.contains(*value))
            {
                let outer = if program.constant(value).is_some() { &mut constants } else { &mut entering };
                let (early, read) = outer.entry(value).or_default();
                *early |= role.reads_early(instruction.op(), position);
                *read |= role == Role::Kernel && !instruction.op().reads_as_size(position);
            }
        }
        let first_result = entering.len() + constants.len();
        let local = |value: &ValueId| {
            (results.get_index_of(value).map(|index| first_result + index))
                .or_else(|| constants.get_index_of(value).map(|index| entering.len() + index))
                .or_else(|| entering.get_index_of(value))
                .expect("every operand is a result, a constant or enters")
        };

        let mut accepts = vec![Accepts::Any; first_result + results.len()];
        let (mut nodes, mut twins) = (Vec::with_capacity(instructions.len()), Twins::default());
        for (id, role, instruction) in each() {
            let (op, operands) = (instruction.op(), instruction.operands().iter().map(local).collect::<SmallVec<_>>());
            if role == Role::Kernel && !op.is_view() {
                let dtypes = operand_types(program, instruction);
                for (position, &operand) in operands.iter().enumerate() {
                    accepts[operand] = target.accepts(side, op, position, &dtypes).min(accepts[operand]);
                }
            }
            let twin = twins.find_or_add(program, instruction, role, nodes.len());
            nodes.push(Node { instruction: id, role, operands, twin });
        }
        let leaving = (results.iter().zip(first_result..))
            .filter_map(|(value, local)| {
                let with_elements = *crossing.get(value)?;
                Some(Leaving { local, slot: slots.insert_full(*value).0, with_elements })
            })
            .collect();
        let entering = (entering.iter()).map(|(&value, &(guarded, read))| Entering {
            value,
            slot: slots.insert_full(value).0,
            guarded,
            read,
        });
        Self {
            side,
            can_fail: each().any(|(_, role, instruction)| role == Role::Kernel && can_fail(program, instruction)),
            entering: entering.collect(),
            constants: constants.into_iter().map(|(value, (early, _))| (value, early)).collect(),
            nodes,
            leaving,
            accepts,
            cache: Cache::default(),
        }
    }
}
