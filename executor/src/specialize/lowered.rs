//! A segment's steps and buffers, before they have an order and offsets.

use std::sync::Arc;

use oarlock_gc::{BufferId, Buffers};
use oarlock_kernels::{Bytes, Kernel};
use oarlock_scheduler::Tasks;

use super::{Detail, Shaped, Step, base};
use crate::optimize::evaluate::HostBytes;

/// What holds some bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// One of a run's [bases](base).
    Base(usize),
    /// A buffer that has yet to be placed. Its id is the same for the scheduler and the collector.
    Buffer(BufferId),
}

/// Where a value lies, before buffers have offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    pub holder: Holder,
    pub offset: usize,
    pub length: usize,
}

impl Site {
    pub const NOWHERE: Self = Self { holder: Holder::Base(base::ABSOLUTE), offset: 64, length: 0 };

    pub fn absolute(bytes: Bytes) -> Self {
        Self { holder: Holder::Base(base::ABSOLUTE), offset: bytes.start.expose_provenance(), length: bytes.length }
    }

    pub fn buffer(&self) -> Option<BufferId> {
        if let Holder::Buffer(buffer) = self.holder { Some(buffer) } else { None }
    }
}

/// A segment's steps in program order, with what the scheduler and the collector need to know of them.
pub struct Lowered {
    pub steps: Vec<Step>,
    pub details: Vec<Detail>,
    pub sites: Vec<Site>,
    pub tasks: Tasks,
    pub buffers: Buffers,
    /// The time of each step on one thread, and with all threads on it.
    pub costs: Vec<[u64; 2]>,
    /// For each buffer, its size and, if it leaves the segment, its base.
    pub extents: Vec<(usize, Option<usize>)>,
    pub leaving: Vec<(Shaped, usize)>,
    pub held: Vec<u64>,
    pub early: Vec<(usize, HostBytes)>,
    /// The bytes of each entering value that kernels read.
    pub entering: Vec<usize>,
}

impl Lowered {
    pub fn with_capacity(steps: usize) -> Self {
        Self {
            steps: Vec::with_capacity(steps),
            details: Vec::with_capacity(steps),
            sites: Vec::with_capacity(3 * steps),
            tasks: Tasks::with_capacity(steps, steps),
            buffers: Buffers::with_capacity(steps),
            costs: Vec::with_capacity(steps),
            extents: Vec::with_capacity(steps),
            leaving: Vec::new(),
            held: Vec::new(),
            early: Vec::new(),
            entering: Vec::new(),
        }
    }

    pub fn add_buffer(&mut self, length: usize, alignment: usize) -> Site {
        let buffer = self.buffers.add(length, alignment);
        self.tasks.add_resource(length);
        self.extents.push((length, None));
        Site { holder: Holder::Buffer(buffer), offset: 0, length }
    }

    /// Keeps a result of shape arithmetic in the plan, for kernels to read.
    pub fn hold(&mut self, bytes: &[u8]) -> Site {
        let offset = size_of_val(&self.held[..]);
        self.held.resize(self.held.len() + bytes.len().div_ceil(16) * 2, 0);
        bytemuck::cast_slice_mut(&mut self.held)[offset..][..bytes.len()].copy_from_slice(bytes);
        Site { holder: Holder::Base(base::HELD), offset, length: bytes.len() }
    }

    /// Adds a step with its scratch space, and tells the scheduler and the collector what it reads and writes.
    pub fn add_step(
        &mut self,
        kernel: Arc<dyn Kernel>,
        inputs: &[Site],
        outputs: &[Site],
        detail: Detail,
        ordered: bool,
        threads: usize,
    ) -> &mut Detail {
        let scratch = match kernel.scratch() {
            0 => Site::NOWHERE,
            bytes => self.add_buffer(bytes, 64),
        };
        let reads = || inputs.iter().filter_map(Site::buffer);
        let writes = || outputs.iter().chain([&scratch]).filter_map(Site::buffer);
        let alone = detail.work.nanoseconds();
        let shared = alone / kernel.chunks().clamp(1, threads) as u64;
        let task = self.tasks.add_task().reads(reads()).writes(writes()).cost(shared).ordered(ordered).id();
        reads().for_each(|buffer| self.buffers.read(task, buffer));
        writes().for_each(|buffer| self.buffers.write(task, buffer));
        self.steps.push(Step {
            kernel,
            first: self.sites.len(),
            inputs: inputs.len(),
            outputs: outputs.len(),
            is_long: detail.work.is_long,
        });
        self.sites.extend(inputs.iter().chain(outputs).chain([&scratch]));
        self.costs.push([alone, shared]);
        self.details.push(detail);
        &mut self.details[task]
    }
}
