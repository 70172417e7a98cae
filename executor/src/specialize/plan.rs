//! A plan, as a run replays it.
//!
//! A plan holds no pointer into a run's memory. Each of its [`Address`]es is an offset from a *base*: the arena, the
//! plan's own literals, or a value that enters or leaves the segment. A run [resolves](Resolved) them all with one
//! addition each, so any number of runs can share a plan, and a value can lie in anyone's memory.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use index_vec::{IndexVec, define_index_type};
use indexmap::IndexSet;
use oarlock_device::Place;
use oarlock_ir::{InstructionId, Program, Type};
use oarlock_kernels::{Bytes, Kernel, Work};

use super::{Queueing, Stretch};
use crate::base::error::MemoryUse;
use crate::front::tensor::Shaped;
use crate::optimize::evaluate::HostBytes;

define_index_type! {
    /// A step of one plan. The steps of each lane are numbered consecutively.
    pub(crate) struct StepId = usize;
}

define_index_type! {
    /// A sequence of steps that run in order: on one thread at a time, or on one stream.
    pub(crate) struct LaneId = usize;
}

impl LaneId {
    /// The only lane of a plan in trace order. On a device, it is the run's own stream.
    pub const MAIN: Self = Self::from_raw_unchecked(0);
}

define_index_type! {
    /// What an [`Address`] counts from.
    pub(super) struct BaseId = usize;
}

impl BaseId {
    pub const ARENA: Self = Self::from_raw_unchecked(0);
    /// Address zero, for weights, which never move.
    pub const ABSOLUTE: Self = Self::from_raw_unchecked(1);
    /// The plan's [literals](Plan::literals).
    pub const LITERALS: Self = Self::from_raw_unchecked(2);
    /// The first of the values that enter, which are followed by those that leave.
    pub const FIRST_VALUE: Self = Self::from_raw_unchecked(3);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Address {
    pub base: BaseId,
    pub offset: usize,
    pub length: usize,
}

impl Address {
    fn in_arena(&self) -> Option<Range<usize>> {
        if self.base == BaseId::ARENA && self.length > 0 { Some(self.offset..self.offset + self.length) } else { None }
    }
}

/// One kernel of a plan. It is small, as a run goes through every one.
pub(crate) struct Step {
    pub kernel: Arc<dyn Kernel>,
    /// Where its addresses start among the plan's: the inputs', the outputs', and last that of the scratch space.
    pub(super) first_address: usize,
    pub(super) input_count: usize,
    pub(super) output_count: usize,
    /// Whether a deadline or a cancellation should reach into it.
    pub is_long: bool,
}

/// What one step reads and writes.
pub(crate) struct StepMemory<'a, T> {
    pub inputs: &'a [T],
    pub outputs: &'a [T],
    pub scratch: &'a T,
}

impl Step {
    /// The step's share of a table that has an entry for each of the plan's addresses.
    #[inline(always)]
    pub fn memory<'a, T>(&self, table: &'a [T]) -> StepMemory<'a, T> {
        let (inputs, rest) = table[self.first_address..].split_at(self.input_count);
        StepMemory { inputs, outputs: &rest[..self.output_count], scratch: &rest[self.output_count] }
    }
}

/// What only errors, observers, reports and the simulator ask about a step.
pub(crate) struct Detail {
    pub instruction: InstructionId,
    /// The earlier instructions that its kernel computes too.
    pub blended: Box<[InstructionId]>,
    pub work: Work,
    /// The type of its first result.
    pub result: Option<Type>,
    pub lane: LaneId,
    /// If the step only stands for showing its inputs to an observer: their types.
    pub shown: Option<Box<[Shaped]>>,
}

/// A value that leaves the segment.
pub(crate) struct Output {
    pub shaped: Shaped,
    /// The room that kernels need for it: none if only its shape is wanted, or its elements are `known`.
    pub byte_count: usize,
    /// On a device, the elements of a result of shape arithmetic. They stay on the host.
    pub known: Option<HostBytes>,
}

/// What a plan has made of one of its segment's appends.
#[derive(Clone, Copy)]
pub(crate) struct PlannedAppend {
    /// The rows that its result's memory must have room for.
    pub capacity: usize,
    /// How many rows it writes.
    pub rows: usize,
}

/// How a segment runs for one set of entering shapes.
pub(crate) struct Plan {
    pub place: Place,
    pub steps: IndexVec<StepId, Step>,
    pub details: IndexVec<StepId, Detail>,
    pub(super) addresses: Vec<Address>,
    pub lanes: IndexVec<LaneId, Vec<Stretch>>,
    /// An order in which one thread could run all the steps.
    pub trace_order: Vec<StepId>,
    /// One for each of the segment's leaving values.
    pub outputs: Vec<Output>,
    pub appends: Vec<PlannedAppend>,
    pub arena_bytes: usize,
    /// The most arena bytes that are live at once in trace order.
    pub lower_bound_bytes: usize,
    /// Whether there is enough work to be worth waking other threads.
    pub wants_help: bool,
    /// The results of shape arithmetic that kernels read, in words for the sake of alignment.
    pub literals: Vec<u64>,
    /// What more it needs if it runs on a device.
    pub queueing: Option<Queueing>,
    /// If it has lanes, and a run has had no room for them: the plan in trace order that such runs take.
    pub(super) leanest: OnceLock<Arc<Plan>>,
}

impl Plan {
    /// A step as reports and profiles show it.
    pub fn describe_step(&self, program: &Program, id: StepId) -> crate::Step {
        let step = &self.steps[id];
        let detail = &self.details[id];
        let instruction = program.instruction(detail.instruction);
        let stretches = &self.lanes[detail.lane];
        // Only the first step of a stretch waits.
        let waits = match stretches.binary_search_by_key(&id, |stretch| stretch.steps.start) {
            Ok(begun) => &stretches[begun].waits[..],
            Err(_) => &[],
        };
        let awaited_steps = waits.iter().map(|wait| self.lanes[wait.lane][wait.ended - 1].steps.end - 1);
        let memory = step.memory(&self.addresses);
        let computed = detail.blended.iter().chain([&detail.instruction]);
        let sources: IndexSet<_> = computed.flat_map(|&id| program.instruction(id).sources()).collect();
        crate::Step {
            operation: instruction.op().name(),
            instruction: Some(detail.instruction),
            sources: sources.into_iter().cloned().collect(),
            result: detail.result.clone(),
            is_reference: step.kernel.is_reference(),
            chunks: step.kernel.chunks(),
            place: self.place,
            lane: detail.lane.index(),
            waits: waits.iter().map(|wait| wait.lane.index()).collect(),
            awaited: awaited_steps.map(|awaited: StepId| self.details[awaited].instruction).collect(),
            reads: memory.inputs.iter().filter_map(Address::in_arena).collect(),
            writes: memory.outputs.iter().filter_map(Address::in_arena).collect(),
            scratch: memory.scratch.in_arena(),
            operations: detail.work.operations,
            bytes: detail.work.bytes,
        }
    }

    /// Each step's results and scratch space, for a message about memory.
    pub fn memory_uses(&self, program: &Program) -> Vec<MemoryUse> {
        let mut uses = Vec::new();
        for (step, detail) in self.steps.iter().zip(&self.details) {
            let Some(result) = &detail.result else { continue };
            let memory = step.memory(&self.addresses);
            let bytes =
                memory.outputs.iter().map(|output| output.length).fold(memory.scratch.length, usize::saturating_add);
            let node = program.instruction(detail.instruction).describe();
            uses.push(MemoryUse { bytes, what: format!("{result}, the result of {node}") });
        }
        uses
    }
}

/// A plan's addresses as one run's memory. It is kept from run to run, so that a run allocates nothing.
#[derive(Default)]
pub(crate) struct Resolved {
    bases: IndexVec<BaseId, usize>,
    ranges: Vec<Bytes>,
}

impl Resolved {
    /// The memory at each of a plan's addresses, given where the arena starts, where the plan's literals are, and where
    /// each value lies that enters and then each that leaves.
    #[inline]
    pub fn resolve(
        &mut self,
        plan: &Plan,
        arena: usize,
        literals: usize,
        values: impl Iterator<Item = usize>,
    ) -> &[Bytes] {
        self.bases.clear();
        self.bases.resize(BaseId::FIRST_VALUE.index(), 0);
        self.bases[BaseId::ARENA] = arena;
        self.bases[BaseId::LITERALS] = literals;
        self.bases.extend(values);
        self.ranges.clear();
        self.ranges.extend(plan.addresses.iter().map(|address| Bytes {
            start: std::ptr::with_exposed_provenance_mut(self.bases[address.base] + address.offset),
            length: address.length,
        }));
        &self.ranges
    }
}
