//! A segment's steps and buffers, before they have an order and offsets.
//!
//! Here a step is still a *task*, numbered in program order as the scheduler and the collector number it. A buffer has the
//! same id for both of them too.

use std::collections::BTreeSet;
use std::sync::Arc;

use indexmap::IndexMap;
use oarlock_gc::{BufferId, Buffers};
use oarlock_ir::Custom;
use oarlock_kernels::{Bytes, Kernel};
use oarlock_scheduler::{ResourceId, TaskId, Tasks};
use smallvec::SmallVec;

use super::plan::{BaseId, Detail, Output, PlannedAppend, Step};
use super::stretches::CHECK_INTERVAL;
use crate::hardware::Side;

/// What kernels are promised of their scratch space, and what buffers get where they can: a cache line.
pub(super) const CACHE_LINE: usize = 64;
/// Each literal starts at a multiple of this many bytes, which suits every element type.
const LITERAL_ALIGNMENT: usize = 16;

/// What holds some bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Holder {
    /// Memory that the plan does not place.
    Base(BaseId),
    /// A buffer that has yet to be placed.
    Buffer(BufferId),
}

/// Where a value lies, before buffers have offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Site {
    pub holder: Holder,
    pub offset: usize,
    pub length: usize,
}

impl Site {
    /// No bytes, at an address that is not null and is aligned for anything.
    pub const NOWHERE: Self = Self { holder: Holder::Base(BaseId::ABSOLUTE), offset: CACHE_LINE, length: 0 };

    pub fn absolute(bytes: Bytes) -> Self {
        Self { holder: Holder::Base(BaseId::ABSOLUTE), offset: bytes.start.expose_provenance(), length: bytes.length }
    }

    pub fn buffer(&self) -> Option<BufferId> {
        if let Holder::Buffer(buffer) = self.holder { Some(buffer) } else { None }
    }
}

/// The estimated time of a step, in nanoseconds.
#[derive(Clone, Copy, Default)]
pub(super) struct Cost {
    /// On one thread.
    pub alone: u64,
    /// With all threads on it.
    pub shared: u64,
}

impl Cost {
    pub fn total(costs: &[Self]) -> Self {
        let mut total = Self::default();
        for cost in costs {
            total.alone = total.alone.saturating_add(cost.alone);
            total.shared = total.shared.saturating_add(cost.shared);
        }
        total
    }
}

pub(super) struct BufferInfo {
    pub byte_count: usize,
    /// If it leaves the segment, and so lies outside the arena: its base.
    pub external: Option<BaseId>,
    /// How many steps write its parts, and so how many a reader of all of it waits for. It is 0 if one step writes it whole.
    pub part_writers: usize,
}

impl BufferInfo {
    fn new(byte_count: usize) -> Self {
        Self { byte_count, external: None, part_writers: 0 }
    }
}

/// A kernel on its way into the plan.
pub(super) struct NewStep<'a> {
    pub kernel: Arc<dyn Kernel>,
    pub inputs: &'a [Site],
    pub outputs: &'a [Site],
    pub detail: Detail,
    /// Whether it must stay in program order with all other such steps.
    pub is_ordered: bool,
    /// The call, if it is of a user's operation. Nothing is known of how long that takes, and it may use named resources.
    pub call: Option<&'a Custom>,
}

pub(super) struct Lowered {
    pub side: Side,
    pub is_observed: bool,
    /// By task, as are `details` and `costs`.
    pub steps: Vec<Step>,
    pub details: Vec<Detail>,
    pub costs: Vec<Cost>,
    /// They become the plan's addresses.
    pub sites: Vec<Site>,
    /// What the scheduler needs to know.
    pub tasks: Tasks,
    /// What the collector needs to know.
    pub buffers: Buffers,
    pub buffer_infos: Vec<BufferInfo>,
    /// On a device, the bytes that kernels read of each entering value.
    pub entering_bytes: Vec<usize>,
    pub outputs: Vec<Output>,
    pub appends: Vec<PlannedAppend>,
    pub literals: Vec<u64>,
    /// The resources that users' operations name.
    named_resources: IndexMap<String, ResourceId>,
    threads: usize,
}

impl Lowered {
    /// No steps yet, with room for this many.
    pub fn new(side: Side, is_observed: bool, threads: usize, steps: usize) -> Self {
        /// An input, a result and scratch space.
        const USUAL_SITES_PER_STEP: usize = 3;
        Self {
            side,
            is_observed,
            steps: Vec::with_capacity(steps),
            details: Vec::with_capacity(steps),
            costs: Vec::with_capacity(steps),
            sites: Vec::with_capacity(USUAL_SITES_PER_STEP * steps),
            tasks: Tasks::with_capacity(steps, steps),
            buffers: Buffers::with_capacity(steps),
            buffer_infos: Vec::with_capacity(steps),
            entering_bytes: Vec::new(),
            outputs: Vec::new(),
            appends: Vec::new(),
            literals: Vec::new(),
            named_resources: IndexMap::new(),
            threads,
        }
    }

    pub fn add_buffer(&mut self, byte_count: usize, alignment: usize) -> Site {
        let buffer = self.buffers.add(byte_count, alignment);
        self.tasks.add_resource(byte_count);
        self.buffer_infos.push(BufferInfo::new(byte_count));
        Site { holder: Holder::Buffer(buffer), offset: 0, length: byte_count }
    }

    /// The scheduler's resources of these names. Each is also an empty buffer, which keeps the two kinds of id alike.
    fn resources_named(&mut self, names: &BTreeSet<String>) -> Vec<ResourceId> {
        for name in names {
            if !self.named_resources.contains_key(name) {
                let resource = self.add_buffer(0, 1).buffer().expect("a new buffer has an id");
                self.named_resources.insert(name.clone(), resource);
            }
        }
        names.iter().map(|name| self.named_resources[name]).collect()
    }

    /// Asks for a buffer to lie at an offset in `whole`, and says whether it will.
    #[must_use]
    pub fn offer_inside(&mut self, part: BufferId, whole: BufferId, offset: usize) -> bool {
        if !self.buffers.offer_inside(part, whole, offset) {
            return false;
        }
        self.tasks.place_inside(part, whole, offset, self.buffer_infos[part].byte_count);
        self.buffer_infos[whole].part_writers += self.buffer_infos[part].part_writers.max(1);
        true
    }

    /// What a step that reads a site names, if that is in a buffer. Some bytes of a buffer with parts get a view, so that the
    /// step waits only for the writers of those.
    fn name_for_reading(&mut self, site: &Site) -> Option<BufferId> {
        let buffer = site.buffer()?;
        let info = &self.buffer_infos[buffer];
        if info.part_writers == 0 || site.length == info.byte_count {
            return Some(buffer);
        }
        self.tasks.add_view(buffer, site.offset, site.length);
        self.buffer_infos.push(BufferInfo::new(site.length));
        Some(self.buffers.add_view(buffer, site.offset, site.length))
    }

    /// Takes a buffer out of the arena, to lie at `base`. It fails if the buffer has another place already.
    #[must_use]
    pub fn make_external(&mut self, buffer: BufferId, base: BaseId) -> bool {
        if self.buffer_infos[buffer].external.is_some() || self.buffers.mark_external(buffer).is_err() {
            return false;
        }
        self.buffer_infos[buffer].external = Some(base);
        self.tasks.set_bytes(buffer, 0);
        true
    }

    /// Keeps a result of shape arithmetic in the plan, for kernels to read.
    pub fn add_literal(&mut self, bytes: &[u8]) -> Site {
        let offset = size_of_val(&self.literals[..]);
        let end = offset + bytes.len().next_multiple_of(LITERAL_ALIGNMENT);
        self.literals.resize(end / size_of::<u64>(), 0);
        bytemuck::cast_slice_mut(&mut self.literals)[offset..][..bytes.len()].copy_from_slice(bytes);
        Site { holder: Holder::Base(BaseId::LITERALS), offset, length: bytes.len() }
    }

    /// Adds a step with its scratch space, and tells the scheduler and the collector what it reads and writes.
    pub fn add_step(&mut self, step: NewStep<'_>) -> TaskId {
        let NewStep { kernel, inputs, outputs, detail, is_ordered, call } = step;
        let scratch = match kernel.scratch() {
            0 => Site::NOWHERE,
            bytes => self.add_buffer(bytes, CACHE_LINE),
        };
        let reads: SmallVec<[BufferId; 4]> = inputs.iter().filter_map(|site| self.name_for_reading(site)).collect();
        let writes = outputs.iter().chain([&scratch]).filter_map(Site::buffer);
        let alone = detail.work.nanoseconds();
        let shared = alone / kernel.chunks().clamp(1, self.threads) as u64;

        let named_reads = call.map(|call| self.resources_named(&call.reads)).unwrap_or_default();
        let named_writes = call.map(|call| self.resources_named(&call.writes)).unwrap_or_default();
        let task = self.tasks.add_task().reads(reads.iter().copied().chain(named_reads));
        let task = task.writes(writes.clone().chain(named_writes)).cost(shared).ordered(is_ordered).id();
        self.buffers.add_uses(task, reads, writes);
        self.steps.push(Step {
            kernel,
            first_address: self.sites.len(),
            input_count: inputs.len(),
            output_count: outputs.len(),
            is_long: detail.work.is_long,
        });
        self.sites.extend(inputs.iter().chain(outputs).chain([&scratch]));
        self.details.push(detail);
        // An observer may take any time too. Such a step counts as long enough to check the deadline after it.
        self.costs.push(if call.is_some() || self.is_observed {
            Cost { alone: CHECK_INTERVAL, shared: CHECK_INTERVAL }
        } else {
            Cost { alone, shared }
        });
        task
    }
}
