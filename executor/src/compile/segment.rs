//! A segment: instructions whose shapes all follow from the values that enter it.
//!
//! Specialising walks a segment for every new set of shapes, so its values are numbered densely here, once.

use index_vec::{IndexVec, define_index_type, index_vec};
use indexmap::{IndexMap, IndexSet};
use oarlock_ir::{DType, Instruction, InstructionId, Op, Program, ValueId};
use oarlock_kernels::Accepts;
use smallvec::SmallVec;

use super::appends::{APPEND_CACHE, APPEND_LENGTH, APPEND_POSITIONS, Appends, CacheId};
use super::cut::Straight;
use super::region::{Origin, SlotId, Slots, Wanted};
use super::twins::Twins;
use super::{Role, Roles, halves};
use crate::hardware::{Hardware, Side, operand_types};

define_index_type! {
    /// A segment, among those of all a program's regions.
    pub(crate) struct SegmentId = usize;
}

define_index_type! {
    /// A value of one segment. Those that enter come first, then the constants, and then each node's results.
    pub(crate) struct LocalId = usize;
}

define_index_type! {
    /// A node of one segment.
    pub(crate) struct NodeId = usize;
}

/// An instruction in a segment.
pub(crate) struct Node {
    pub instruction: InstructionId,
    pub role: Role,
    pub operands: SmallVec<[LocalId; 3]>,
    /// An earlier node that does the same to operands of the same types, as the layers of a network do. If their layouts
    /// and sizes turn out the same too, its results' types and its kernel serve both.
    pub twin: Option<NodeId>,
    /// Whether only one node reads its result, and the two might share a kernel that the passes could not make.
    pub may_blend: bool,
    /// Whether it is the next of the segment's [appends](Segment::appends).
    pub is_append: bool,
}

/// A node that appends to a cache. A run puts the old rows in its result's place, and the plan writes the new ones.
pub(crate) struct SegmentAppend {
    pub instruction: InstructionId,
    pub cache: CacheId,
    pub axis: usize,
    /// Where the frame has the old rows.
    pub past: SlotId,
    /// The position of its result among the values that leave.
    pub leaving: usize,
    /// A `concat` has none, and puts its rows after the old ones.
    pub placing: Option<Placing>,
}

/// Where an `append` puts its rows.
pub(crate) struct Placing {
    pub positions: Origin,
    pub length: Origin,
    pub ends: bool,
    /// Whether its plan is for the cache's capacity, and serves every length within that.
    pub is_elastic: bool,
}

/// A value that a segment takes from its frame.
pub(crate) struct Entering {
    pub value: ValueId,
    pub slot: SlotId,
    /// Whether the plan depends on its elements as well as its shape. They are then brought to the host.
    pub is_guarded: bool,
    /// Whether kernels read its elements. They are then brought to the segment's side.
    pub is_read: bool,
    /// If it is the cache of an elastic append: the axis whose length the plan does not depend on.
    pub elastic_axis: Option<usize>,
}

/// A constant that a segment uses.
pub(crate) struct UsedConstant {
    pub value: ValueId,
    /// Whether its elements are needed while specialising.
    pub is_read_early: bool,
}

/// A result that a segment leaves in its frame.
pub(crate) struct Leaving {
    pub local: LocalId,
    pub slot: SlotId,
    /// Whether its elements are wanted as well as its shape.
    pub with_elements: bool,
    /// Its position among the program's outputs, if it is one.
    pub output: Option<usize>,
}

pub(crate) struct Segment {
    pub id: SegmentId,
    pub side: Side,
    /// Whether one of its kernels can fail once it has been queued.
    pub can_fail: bool,
    /// Whether one of its kernels is `span_attention`, whose spans each layer works out again.
    pub has_span_attention: bool,
    pub entering: Vec<Entering>,
    pub constants: Vec<UsedConstant>,
    pub nodes: IndexVec<NodeId, Node>,
    pub leaving: Vec<Leaving>,
    /// In the order of their nodes.
    pub appends: Vec<SegmentAppend>,
    /// For each value, the strides that all its readers can take.
    pub accepts: IndexVec<LocalId, Accepts>,
    /// For each value of `f32`, the 16-bit type in which it is stored, if any. The list is empty if there is none.
    pub halves: IndexVec<LocalId, Option<DType>>,
}

impl Segment {
    /// The 16-bit type in which a value of `f32` is stored, if any.
    pub fn half_type(&self, value: LocalId) -> Option<DType> {
        self.halves.get(value).copied().flatten()
    }

    /// The nodes that are computed in every run.
    pub fn kernels(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| node.role == Role::Kernel)
    }
}

/// Who needs the elements of a value that the segment does not make.
#[derive(Default)]
struct Readers {
    specializing: bool,
    kernels: bool,
    elastic_axis: Option<usize>,
}

/// A group's values, in the three runs of [`LocalId`]s.
pub(super) struct SegmentBuilder<'a> {
    program: &'a Program,
    roles: &'a Roles,
    appends: &'a Appends,
    hardware: &'a Hardware,
    instructions: &'a [InstructionId],
    side: Side,
    entering: IndexMap<ValueId, Readers>,
    constants: IndexMap<ValueId, Readers>,
    results: IndexSet<ValueId>,
}

impl<'a> SegmentBuilder<'a> {
    pub fn new(
        program: &'a Program,
        roles: &'a Roles,
        appends: &'a Appends,
        hardware: &'a Hardware,
        group: &'a Straight,
    ) -> Self {
        let instructions = &group.instructions[..];
        let results: IndexSet<_> =
            instructions.iter().flat_map(|&id| program.instruction(id).results()).copied().collect();
        let mut entering = IndexMap::<ValueId, Readers>::new();
        let mut constants = IndexMap::<ValueId, Readers>::new();
        for &id in instructions {
            let instruction = program.instruction(id);
            for (position, &operand) in instruction.operands().iter().enumerate() {
                if results.contains(&operand) {
                    continue;
                }
                let outside = if program.constant(operand).is_some() { &mut constants } else { &mut entering };
                let readers = outside.entry(operand).or_default();
                if let Some(append) = appends.instructions.get(id).filter(|_| position == APPEND_CACHE) {
                    readers.elastic_axis = append.is_elastic.then_some(appends.caches[append.cache].axis);
                    continue;
                }
                readers.specializing |=
                    roles[id].reads_early(instruction.op(), position) && !appends.is_elastic_length(id, position);
                readers.kernels |= roles[id] == Role::Kernel && !instruction.op().reads_as_size(position);
            }
        }
        let side = group.side.unwrap_or(Side::Host);
        Self { program, roles, appends, hardware, instructions, side, entering, constants, results }
    }

    /// Gives a slot to each value that enters, and to each result that is `crossing`.
    pub fn build(self, id: SegmentId, crossing: &IndexMap<ValueId, Wanted>, slots: &mut Slots) -> Segment {
        let mut leaving = Vec::new();
        for &result in &self.results {
            if let Some(&wanted) = crossing.get(&result) {
                let with_elements = wanted == Wanted::Elements;
                leaving.push(Leaving {
                    local: self.local(result),
                    slot: slots.slot(result),
                    with_elements,
                    output: None,
                });
            }
        }
        let mut entering = Vec::with_capacity(self.entering.len());
        for (&value, readers) in &self.entering {
            let slot = slots.slot(value);
            let Readers { specializing, kernels, elastic_axis } = *readers;
            entering.push(Entering { value, slot, is_guarded: specializing, is_read: kernels, elastic_axis });
        }
        let constants = self.constants.iter();
        let constants = constants.map(|(&value, readers)| UsedConstant { value, is_read_early: readers.specializing });
        let mut nodes = self.nodes();
        self.mark_single_readers(&mut nodes, &leaving);
        let may_fail = |node: &Node| {
            node.role == Role::Kernel && can_fail(self.program, self.program.instruction(node.instruction))
        };
        let first_result = LocalId::new(self.entering.len() + self.constants.len());
        Segment {
            id,
            side: self.side,
            can_fail: nodes.iter().any(may_fail),
            has_span_attention: self
                .instructions
                .iter()
                .any(|&id| matches!(self.program.instruction(id).op(), Op::SpanAttention(_))),
            entering,
            constants: constants.collect(),
            accepts: self.accepted_strides(&nodes),
            halves: halves::choose(self.program, self.hardware.kernels(self.side), &nodes.raw, first_result, &leaving),
            nodes,
            appends: self.segment_appends(&leaving, slots),
            leaving,
        }
    }

    fn segment_appends(&self, leaving: &[Leaving], slots: &mut Slots) -> Vec<SegmentAppend> {
        let mut appends = Vec::new();
        for &id in self.instructions {
            let Some(append) = self.appends.instructions.get(id) else { continue };
            let instruction = self.program.instruction(id);
            let operands = instruction.operands();
            let mut placing = None;
            if let Op::Append { ends, .. } = *instruction.op() {
                let positions = slots.origin(self.program, operands[APPEND_POSITIONS]);
                let length = slots.origin(self.program, operands[APPEND_LENGTH]);
                placing = Some(Placing { positions, length, ends, is_elastic: append.is_elastic });
            }
            let result = self.local(instruction.results()[0]);
            appends.push(SegmentAppend {
                instruction: id,
                cache: append.cache,
                axis: self.appends.caches[append.cache].axis,
                past: slots.slot(operands[APPEND_CACHE]),
                leaving: leaving.binary_search_by_key(&result, |value| value.local).expect("a cache is an output"),
                placing,
            });
        }
        appends
    }

    fn local(&self, value: ValueId) -> LocalId {
        let first_constant = LocalId::new(self.entering.len());
        if let Some(position) = self.results.get_index_of(&value) {
            first_constant + self.constants.len() + position
        } else if let Some(position) = self.constants.get_index_of(&value) {
            first_constant + position
        } else {
            LocalId::new(self.entering.get_index_of(&value).expect("every operand is a result, a constant or enters"))
        }
    }

    fn nodes(&self) -> IndexVec<NodeId, Node> {
        let mut nodes = IndexVec::with_capacity(self.instructions.len());
        let mut twins = Twins::default();
        for &id in self.instructions {
            let instruction = self.program.instruction(id);
            let role = self.roles[id];
            let operands = instruction.operands().iter().map(|&operand| self.local(operand)).collect();
            let is_append = self.appends.instructions.contains_key(id);
            let twin =
                if is_append { None } else { twins.find_or_add(self.program, instruction, role, nodes.next_idx()) };
            nodes.push(Node { instruction: id, role, operands, twin, may_blend: false, is_append });
        }
        nodes
    }

    /// Sets each node's [`may_blend`](Node::may_blend).
    fn mark_single_readers(&self, nodes: &mut IndexVec<NodeId, Node>, leaving: &[Leaving]) {
        #[derive(Clone, Copy, PartialEq)]
        enum ReadBy {
            Nothing,
            One(InstructionId),
            Others,
        }
        let mut read_by: IndexVec<LocalId, _> =
            index_vec![ReadBy::Nothing; self.entering.len() + self.constants.len() + self.results.len()];
        for value in leaving.iter().filter(|value| value.with_elements) {
            read_by[value.local] = ReadBy::Others;
        }
        for node in nodes.iter_mut().rev().filter(|node| node.role == Role::Kernel) {
            let id = node.instruction;
            let instruction = self.program.instruction(id);
            if let &[result] = instruction.results()
                && let ReadBy::One(reader) = read_by[self.local(result)]
            {
                node.may_blend = may_blend(self.program, instruction, self.program.instruction(reader));
            }
            for &operand in &node.operands {
                let is_only = [ReadBy::Nothing, ReadBy::One(id)].contains(&read_by[operand]);
                read_by[operand] = if is_only { ReadBy::One(id) } else { ReadBy::Others };
            }
        }
    }

    /// A view can stay as strides over its operand only if the strictest of its readers takes them.
    fn accepted_strides(&self, nodes: &IndexVec<NodeId, Node>) -> IndexVec<LocalId, Accepts> {
        let kernels = self.hardware.kernels(self.side);
        let mut accepts = index_vec![Accepts::Any; self.entering.len() + self.constants.len() + self.results.len()];
        for node in nodes {
            let instruction = self.program.instruction(node.instruction);
            if node.role != Role::Kernel || instruction.op().is_view() {
                continue;
            }
            let dtypes = operand_types(self.program, instruction);
            for (position, &operand) in node.operands.iter().enumerate() {
                accepts[operand] = kernels.accepts(instruction.op(), position, &dtypes).min(accepts[operand]);
            }
        }
        accepts
    }
}

/// Whether an instruction and the only one that reads its result are of kinds that gain by sharing a kernel.
fn may_blend(program: &Program, first: &Instruction, reader: &Instruction) -> bool {
    let has_type = |instruction: &Instruction, wanted: fn(DType) -> bool| {
        instruction.operands().iter().chain(instruction.results()).any(|&value| wanted(program.ty(value).dtype()))
    };
    let is_not_f32 = |dtype| dtype != DType::F32;
    let is_elementwise = |instruction: &Instruction| match instruction.op() {
        Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast(_) => true,
        // One that reads or gives bytes has a kernel of its own.
        Op::Formula(_) => !has_type(instruction, is_not_f32),
        _ => false,
    };
    match (first.op(), reader.op()) {
        (Op::Cast(_), Op::Softmax { .. } | Op::Normalize(_)) => has_type(first, DType::is_half),
        (Op::Softmax { .. } | Op::Normalize(_), Op::Cast(_)) => has_type(reader, DType::is_half),
        _ => {
            is_elementwise(first)
                && is_elementwise(reader)
                && (has_type(first, is_not_f32) || has_type(reader, is_not_f32))
        }
    }
}

/// Whether a kernel that has been prepared can still fail, for the values that it meets.
pub(crate) fn can_fail(program: &Program, instruction: &Instruction) -> bool {
    let first_operand = instruction.operands().first().map(|&value| program.ty(value).dtype());
    instruction.op().can_fail(first_operand)
}
