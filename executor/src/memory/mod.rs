//! The pool that runs take buffers from, and the buffers that leave it as tensors.

mod tensor_buffer;

use oarlock_device::{Buffer, Device, Event};
use oarlock_gc::Allocator;

pub(crate) use tensor_buffer::TensorBuffer;

/// Where a pool gets its buffers.
pub(crate) struct DeviceAllocator(pub Device);

impl Allocator for DeviceAllocator {
    type Block = Buffer;
    type Error = oarlock_device::Error;

    fn allocate(&self, bytes: usize) -> Result<Buffer, Self::Error> {
        self.0.allocate_lasting(bytes)
    }
}

/// An event, as a pool waits for it.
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

pub(crate) type Pool = oarlock_gc::Pool<DeviceAllocator, Fence>;
pub(crate) type Lease = oarlock_gc::Lease<DeviceAllocator, Fence>;
