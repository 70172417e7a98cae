//! What an executor's runs and specialisations share.

use std::sync::Mutex;

use oarlock_device::{ContextPool, Device, Stream};
use oarlock_ir::Program;
use oarlock_kernels::{Machine, cuda};

use crate::Options;
use crate::base::threads::lock;
use crate::compile::accelerator::{Accelerator, Side, Target};
use crate::memory::Lease;
use crate::run::{Memory, RunCounter, Tables, Workspace, arena};

pub(crate) struct Compiled {
    /// First, because dropping it waits for the work that uses the rest.
    pub contexts: ContextPool<Workspace>,
    /// Its large constants are only shapes: their elements are in the weights.
    pub program: Program,
    pub machine: Machine,
    pub options: Options,
    pub target: Target,
    /// The host's, and then the device's if there is one.
    pub memories: Vec<Memory>,
    pub accelerator: Option<Accelerator>,
    pub device: Device,
    pub runs: RunCounter,
    /// How often a segment was specialised, and the last guard that failed.
    pub misses: Mutex<(u64, Option<String>)>,
}

impl Compiled {
    pub fn memory(&self, side: Side) -> &Memory {
        &self.memories[side as usize]
    }

    pub fn weight_bytes(&self) -> usize {
        self.memories.iter().map(|memory| memory.weights.byte_count()).sum()
    }

    /// The GPU whose kernels one side runs, if they are not the CPU's.
    pub fn gpu(&self, side: Side) -> Option<&cuda::Gpu> {
        self.accelerator.as_ref().filter(|_| side == Side::Device)?.gpu()
    }

    /// Counts a run that used `tables` and `stream`, and frees the memory that [recent runs](arena) have not needed.
    pub fn end_run(&self, tables: &mut Tables, stream: &Stream) {
        let now = self.runs.count_run();
        // They are dropped last, so that no lock is held while the system takes their pages back.
        let mut unneeded = Vec::new();
        for arena in &mut tables.arenas {
            arena.end_run(now);
            if arena.is_stale(now) {
                // Work that has failed has ended too.
                let _ = stream.synchronize();
                unneeded.push(arena.take().map(Lease::detach));
            }
        }
        if now.is_time_to_sweep() {
            self.contexts.for_each_idle(|workspace, work_ended| {
                for arena in &mut workspace.tables.arenas {
                    if arena.is_stale(now) && work_ended.is_complete() {
                        unneeded.push(arena.take().map(Lease::detach));
                    }
                }
            });
            for memory in &self.memories {
                arena::sweep_pool(&memory.pool);
            }
        }
    }

    pub fn note_miss(&self, reason: Option<String>) {
        let (count, last) = &mut *lock(&self.misses);
        (*count, *last) = (*count + 1, reason.or(last.take()));
    }
}
