//! Memory of a device.

#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use crate::host::{HostMemory, Lifetime};
use crate::{Device, Error, Place, Slice, SliceMut};

/// Frees a buffer's bytes when the buffer, and the last job that uses them, has been dropped.
pub(crate) enum Allocation {
    Heap {
        _memory: HostMemory,
    },
    Backend {
        device: Device,
        address: usize,
    },
    /// There are no bytes, or someone else frees them.
    Unowned,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Self::Backend { device, address } = self {
            // SAFETY: this back end allocated the address, and nothing that is left refers to it.
            unsafe { device.any_backend().free(*address) };
        }
    }
}

/// Memory at a place. Its bytes do not move when the buffer does.
///
/// Dropping it frees it. Do so only once the work that uses it is known to have ended: CUDA would block until the GPU
/// is idle, and the simulated device reports a use after free.
pub struct Buffer {
    device: Device,
    address: usize,
    length: usize,
    allocation: Arc<Allocation>,
}

impl Buffer {
    /// The first byte of every buffer that is allocated is aligned to this, at least.
    pub const ALIGNMENT: usize = 64;

    pub(crate) fn new(device: &Device, length: usize, lifetime: Lifetime) -> Result<Self, Error> {
        if length == 0 {
            return Ok(Self::over(device, Self::ALIGNMENT, 0, Allocation::Unowned));
        }
        if let Some(address) = device.any_backend().allocate(length)? {
            return Ok(Self::over(device, address, length, Allocation::Backend { device: device.clone(), address }));
        }
        let memory = HostMemory::new(length, lifetime).ok_or(Error::out_of_memory(device.place(), length))?;
        Ok(Self::over(device, memory.address(), length, Allocation::Heap { _memory: memory }))
    }

    pub(crate) fn over(device: &Device, address: usize, length: usize, allocation: Allocation) -> Self {
        Self { device: device.clone(), address, length, allocation: Arc::new(allocation) }
    }

    pub(crate) fn allocation(&self) -> &Arc<Allocation> {
        &self.allocation
    }

    /// Where it is.
    pub fn place(&self) -> Place {
        self.device.place()
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Where its first byte is, as its device's kernels see it.
    pub fn address(&self) -> usize {
        self.address
    }

    /// Where all its bytes are, as its device's kernels see them.
    pub fn addresses(&self) -> Range<usize> {
        self.address..self.address + self.length
    }

    /// A range of it, by offsets, for work to read.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Slice<'_>, Error> {
        Slice::from(self).slice(range)
    }

    /// A range of it, by offsets, for work to read and write. For several at once, take all of it and
    /// [cut that up](SliceMut::slice).
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<SliceMut<'_>, Error> {
        SliceMut::from(self).slice(range)
    }

    /// Its bytes, if it is the CPU's.
    #[inline]
    pub fn host_bytes(&self) -> Option<&[u8]> {
        let start = std::ptr::with_exposed_provenance(self.address);
        // SAFETY: the CPU's memory is initialised. Work writes it only during a call, which borrows the buffer mutably.
        self.device.is_host().then(|| unsafe { std::slice::from_raw_parts(start, self.length) })
    }

    /// Its bytes, if it is the CPU's.
    #[inline]
    pub fn host_bytes_mut(&mut self) -> Option<&mut [u8]> {
        let start = std::ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: the CPU's memory is initialised. Work uses it only during a call, which borrows the buffer.
        self.device.is_host().then(|| unsafe { std::slice::from_raw_parts_mut(start, self.length) })
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes on {})", self.len(), self.place())
    }
}
