//! The pool that runs take buffers from, the buffers that leave it as tensors, and those of caches.

mod cache_buffer;
mod rows;
mod slices;
mod tensor_buffer;

use std::ops::Range;

use oarlock_device::{Buffer, Device, Event};
use oarlock_gc::Allocator;

pub(crate) use cache_buffer::{CacheLayout, Prefix};
pub(crate) use rows::Rows;
pub(crate) use slices::{readable, writable};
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

/// The event at which a stream is done with one buffer, as a pool waits for it.
pub(crate) struct Fence {
    event: Event,
    addresses: Range<usize>,
}

impl Fence {
    pub fn new(event: Event, buffer: &Buffer) -> Self {
        Self { event, addresses: buffer.addresses() }
    }
}

impl oarlock_gc::Fence for Fence {
    fn is_reached(&self) -> bool {
        self.event.is_done_with(self.addresses.clone())
    }

    fn wait(&self) {
        // Work that has failed has ended too.
        let _ = self.event.synchronize();
    }
}

pub(crate) type Pool = oarlock_gc::Pool<DeviceAllocator, Fence>;
pub(crate) type Lease = oarlock_gc::Lease<DeviceAllocator, Fence>;
pub(crate) type Charge = oarlock_gc::Charge<DeviceAllocator, Fence>;
