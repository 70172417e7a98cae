//! What an executor's runs and specialisations share.

use std::sync::Mutex;

use oarlock_device::{ContextPool, Device};
use oarlock_ir::Program;
use oarlock_kernels::{Machine, cuda};

use crate::Options;
use crate::base::threads::lock;
use crate::compile::accelerator::{Accelerator, Side, Target};
use crate::run::{Memory, Workspace};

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

    pub fn note_miss(&self, reason: Option<String>) {
        let (count, last) = &mut *lock(&self.misses);
        (*count, *last) = (*count + 1, reason.or(last.take()));
    }
}
