//! Aligned memory that a device owns.

use std::fmt;

use crate::host::{HostMemory, Lifetime};
use crate::{Device, Error, Place};

enum Storage {
    Host(HostMemory),
    Device { device: Device, address: usize, length: usize },
}

/// Memory at a place. Its bytes do not move when the buffer does.
///
/// Dropping it frees it. Do so only once the work that uses it is known to have ended: CUDA would block until the GPU
/// is idle, and the simulated device reports a use after free.
pub struct Buffer(Storage);

/// The end of `length` bytes at `offset`, if they lie within `size`.
pub(crate) fn check_range(offset: usize, length: usize, size: usize) -> Result<usize, Error> {
    offset.checked_add(length).filter(|&end| end <= size).ok_or(Error::OutOfRange { offset, length, size })
}

impl Buffer {
    /// Every buffer's first byte is aligned to this, at least.
    pub const ALIGNMENT: usize = 64;

    pub(crate) fn new(device: &Device, length: usize, lifetime: Lifetime) -> Result<Self, Error> {
        let Some(backend) = device.backend() else {
            let memory =
                HostMemory::new(length, lifetime).ok_or(Error::OutOfMemory { place: Place::Cpu, bytes: length })?;
            return Ok(Self(Storage::Host(memory)));
        };
        let address = if length == 0 { Self::ALIGNMENT } else { backend.allocate(length)? };
        Ok(Self(Storage::Device { device: device.clone(), address, length }))
    }

    /// Where it is.
    pub fn place(&self) -> Place {
        self.device().map_or(Place::Cpu, Device::place)
    }

    /// Its device, unless it is in the host's memory.
    pub fn device(&self) -> Option<&Device> {
        if let Storage::Device { device, .. } = &self.0 { Some(device) } else { None }
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        match &self.0 {
            Storage::Host(memory) => memory.len(),
            Storage::Device { length, .. } => *length,
        }
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where its first byte is, as its device's kernels see it.
    pub fn address(&self) -> usize {
        match &self.0 {
            Storage::Host(memory) => memory.address(),
            Storage::Device { address, .. } => *address,
        }
    }

    /// Its bytes, if the host can reach them.
    pub fn host_bytes(&self) -> Option<&[u8]> {
        if let Storage::Host(memory) = &self.0 { Some(memory) } else { None }
    }

    /// Its bytes, if the host can reach them.
    pub fn host_bytes_mut(&mut self) -> Option<&mut [u8]> {
        if let Storage::Host(memory) = &mut self.0 { Some(memory) } else { None }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(backend) = self.device().and_then(Device::backend)
            && !self.is_empty()
        {
            backend.free(self.address());
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes on {})", self.len(), self.place())
    }
}
