//! The pool that runs take buffers from, the buffers that leave it as tensors, and those of caches.

mod cache_buffer;
mod fence;
mod rows;
mod slices;
mod tensor_buffer;
mod verdict;

use oarlock_device::{Buffer, Device};
use oarlock_gc::Allocator;

pub(crate) use cache_buffer::{CacheLayout, Prefix};
pub(crate) use fence::{End, Fence, RunEnd};
pub(crate) use rows::Rows;
pub(crate) use slices::{readable, writable};
pub(crate) use tensor_buffer::TensorBuffer;
pub(crate) use verdict::Verdicts;

/// Where a pool gets its buffers.
pub(crate) struct DeviceAllocator(pub Device);

impl Allocator for DeviceAllocator {
    type Block = Buffer;
    type Error = oarlock_device::Error;

    fn allocate(&self, bytes: usize) -> Result<Buffer, Self::Error> {
        self.0.allocate_lasting(bytes)
    }
}

pub(crate) type Pool = oarlock_gc::Pool<DeviceAllocator, Fence>;
pub(crate) type Lease = oarlock_gc::Lease<DeviceAllocator, Fence>;
pub(crate) type Charge = oarlock_gc::Charge<DeviceAllocator, Fence>;
