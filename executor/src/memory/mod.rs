//! The pool that runs take buffers from, and the buffers that leave it as tensors.

mod block;

use oarlock_device::{Buffer, Device, Event};
use oarlock_gc::Allocator;

pub(crate) use block::Block;

pub(crate) struct OnDevice(pub Device);

impl Allocator for OnDevice {
    type Block = Buffer;
    type Error = oarlock_device::Error;

    fn allocate(&self, bytes: usize) -> Result<Buffer, Self::Error> {
        self.0.allocate_lasting(bytes)
    }
}

pub(crate) struct Fence(pub Event);

impl oarlock_gc::Fence for Fence {
    fn is_reached(&self) -> bool {
        self.0.is_complete()
    }

    fn wait(&self) {
        // Work that has failed has ended too.
        let _ = self.0.synchronize();
    }
}

pub(crate) type Pool = oarlock_gc::Pool<OnDevice, Fence>;
pub(crate) type Lease = oarlock_gc::Lease<OnDevice, Fence>;
