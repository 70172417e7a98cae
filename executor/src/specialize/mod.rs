//! Turns a segment and the shapes that enter it into a flat list of prepared kernels at fixed offsets.

mod cache;
mod lower;
mod lowered;
mod place;
mod streams;
mod stretches;
mod views;

use std::ops::Range;
use std::sync::Arc;

use oarlock_ir::{InstructionId, Program, Type};
use oarlock_kernels::{Bytes, Kernel, Stretch, Work};

pub(crate) use cache::Cache;
pub(crate) use streams::{Command, Queueing};

use crate::Error;
use crate::compile::Segment;
pub(crate) use crate::front::tensor::Shaped;
use crate::optimize::evaluate::HostBytes;
use crate::run::Held;
use crate::run::compiled::Compiled;

/// What an [`Address`] counts from. A run puts its bases in a table, in this order.
pub(crate) mod base {
    pub const ARENA: usize = 0;
    /// Address zero, for weights.
    pub const ABSOLUTE: usize = 1;
    /// The values that the plan holds.
    pub const HELD: usize = 2;
    /// The values that enter, followed by those that leave.
    pub const FIRST_VALUE: usize = 3;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub base: usize,
    pub offset: usize,
    pub length: usize,
}

impl Address {
    fn in_arena(&self) -> Option<Range<usize>> {
        (self.base == base::ARENA && self.length > 0).then(|| self.offset..self.offset + self.length)
    }
}

/// A kernel and its stretch of the plan's addresses: the inputs, the outputs, and last the scratch space.
pub(crate) struct Step {
    pub kernel: Arc<dyn Kernel>,
    pub first: usize,
    pub inputs: usize,
    pub outputs: usize,
    /// See [`Work::is_long`].
    pub is_long: bool,
}

/// What only errors, observers and reports ask about a step.
pub(crate) struct Detail {
    pub instruction: InstructionId,
    pub work: Work,
    pub result: Option<Type>,
    pub lane: usize,
    /// If the step only stands for showing its inputs to an observer: their types.
    pub shown: Option<Box<[Shaped]>>,
    /// On a device, if producers write the rest of its result: the bytes that it writes itself.
    pub written: Option<Box<[Range<usize>]>>,
}

/// A segment's plan for one set of entering shapes. It holds offsets, and no memory but a few sizes.
pub(crate) struct Specialization {
    pub place: oarlock_device::Place,
    /// Lane after lane. Work on the simulated device shares them.
    pub steps: Arc<Vec<Step>>,
    pub details: Vec<Detail>,
    pub addresses: Vec<Address>,
    /// Each lane's stretches. A deadline is checked before each, so they are also cut by cost.
    pub lanes: Vec<Vec<Stretch>>,
    /// The steps in trace order.
    pub order: Vec<usize>,
    /// Each leaving value, and the bytes to allocate for it: none if only its shape is wanted.
    pub leaving: Vec<(Shaped, usize)>,
    pub arena_bytes: usize,
    pub lower_bound_bytes: usize,
    /// Whether there is enough work to be worth waking other threads.
    pub wants_help: bool,
    /// Results of shape arithmetic that kernels read.
    pub held: Vec<u64>,
    /// On a device: those that leave, by their positions in `leaving`. They stay on the host.
    pub early: Vec<(usize, HostBytes)>,
    pub queueing: Option<Queueing>,
}

impl Specialization {
    pub fn new(compiled: &Compiled, segment: &Segment, entering: &[&Held], observed: bool) -> Result<Self, Error> {
        place::place(compiled, segment, lower::lower(compiled, segment, entering, observed)?, observed)
    }

    /// Turns the plan's addresses into memory, from a table of [bases](base).
    #[inline]
    pub fn resolve(&self, bases: &[usize], ranges: &mut Vec<Bytes>) {
        ranges.clear();
        ranges.extend(self.addresses.iter().map(|address| Bytes {
            start: std::ptr::with_exposed_provenance_mut(bases[address.base] + address.offset),
            length: address.length,
        }));
    }

    pub fn describe_step(&self, program: &Program, step: usize) -> crate::Step {
        let Detail { instruction: id, work, result, lane, .. } = &self.details[step];
        let instruction = program.instruction(*id);
        let stretches = &self.lanes[*lane];
        let begun = stretches.binary_search_by_key(&step, |stretch| stretch.steps.start);
        let waits = begun.map_or(&[][..], |stretch| &stretches[stretch].waits);
        let awaited =
            |&(lane, ended): &(usize, usize)| self.details[self.lanes[lane][ended - 1].steps.end - 1].instruction;
        let Step { first, inputs, outputs, .. } = self.steps[step];
        let (reads, writes) = self.addresses[first..].split_at(inputs);
        crate::Step {
            operation: instruction.op().name(),
            instruction: Some(*id),
            sources: instruction.sources().to_vec(),
            result: result.clone(),
            place: self.place,
            lane: *lane,
            waits: waits.iter().map(|&(lane, _)| lane).collect(),
            awaited: waits.iter().map(awaited).collect(),
            reads: reads.iter().filter_map(Address::in_arena).collect(),
            writes: writes[..outputs].iter().filter_map(Address::in_arena).collect(),
            scratch: writes[outputs].in_arena(),
            operations: work.operations,
            bytes: work.bytes,
        }
    }

    /// Each step's results and scratch space, with their bytes, for a message about memory.
    pub fn values(&self, program: &Program) -> Vec<(usize, String)> {
        let value = |(step, detail): (&Step, &Detail)| {
            let bytes =
                self.addresses[step.first + step.inputs..][..=step.outputs].iter().map(|address| address.length);
            let node = program.instruction(detail.instruction).describe();
            Some((bytes.fold(0, usize::saturating_add), format!("{}, the result of {node}", detail.result.as_ref()?)))
        };
        self.steps.iter().zip(&self.details).filter_map(value).collect()
    }
}
