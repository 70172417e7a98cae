//! Host memory that copies can use after the call that queued them has returned.

#![allow(unsafe_code)]

use std::fmt;

use crate::backend::End;
use crate::host::{HostMemory, Lifetime};
use crate::{Buffer, Device, Error, Event, Place, Stream};

/// Page-locked host memory. It remembers its last copy, and waits for that before it shows its bytes or is freed.
pub struct PinnedBuffer {
    device: Device,
    address: usize,
    length: usize,
    /// What `address` points into, unless the driver owns it.
    ordinary: Option<HostMemory>,
    copied: Option<Event>,
}

impl PinnedBuffer {
    pub(crate) fn new(device: &Device, length: usize) -> Result<Self, Error> {
        if length > 0
            && let Some(backend) = device.backend()
            && let Some(address) = backend.allocate_pinned(length)?
        {
            return Ok(Self { device: device.clone(), address, length, ordinary: None, copied: None });
        }
        let memory =
            HostMemory::new(length, Lifetime::Short).ok_or(Error::OutOfMemory { place: Place::Cpu, bytes: length })?;
        Ok(Self { device: device.clone(), address: memory.address(), length, ordinary: Some(memory), copied: None })
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Its bytes. This blocks until its last copy has ended.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8], Error> {
        self.copied.iter().try_for_each(Event::synchronize)?;
        // SAFETY: the memory is ours and initialised, and no copy is using it.
        Ok(unsafe { std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(self.address), self.length) })
    }

    /// Queues a copy of all of it into `target`.
    pub fn upload(&mut self, stream: &Stream, target: &mut Buffer, offset: usize) -> Result<(), Error> {
        let target = stream.locate_mut(target, offset, self.length)?;
        self.copy(stream, End::Pinned(self.address), End::Device(target))
    }

    /// Queues a copy from `source` into all of it.
    pub fn download(&mut self, stream: &Stream, source: &Buffer, offset: usize) -> Result<(), Error> {
        let source = stream.locate(source, offset, self.length)?;
        self.copy(stream, End::Device(source), End::Pinned(self.address))
    }

    fn copy(&mut self, stream: &Stream, source: End, target: End) -> Result<(), Error> {
        stream.device().check_owns("pinned buffer", &self.device)?;
        self.copied.iter().try_for_each(|earlier| stream.wait(earlier))?;
        // SAFETY: the buffer's range was checked, and our memory is neither shown nor freed before the event below.
        unsafe { stream.copy_between(source, target, self.length) }?;
        match stream.record() {
            Ok(event) => self.copied = Some(event),
            Err(error) => {
                // Nothing will say when the copy has ended, so its memory is given up for good.
                let abandoned = std::mem::replace(self, Self::new(&self.device, 0)?);
                std::mem::forget(abandoned);
                return Err(error);
            }
        }
        Ok(())
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        // A failure means that the work has been abandoned, and so has ended.
        let _ = self.copied.iter().try_for_each(Event::synchronize);
        if let (None, Some(backend)) = (&self.ordinary, self.device.backend()) {
            backend.free_pinned(self.address);
        }
    }
}

impl fmt::Debug for PinnedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PinnedBuffer({} bytes for {})", self.length, self.device.place())
    }
}
