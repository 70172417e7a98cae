//! Host memory that copies can use after the call that queued them has returned.

#![allow(unsafe_code)]

use std::fmt;

use crate::host::{HostMemory, Lifetime};
use crate::{Buffer, Device, Error, Event, Place, Slice, SliceMut, Stream};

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
            && let Some(address) = device.any_backend().allocate_pinned(length)?
        {
            return Ok(Self { device: device.clone(), address, length, ordinary: None, copied: None });
        }
        let memory = HostMemory::new(length, Lifetime::Short).ok_or(Error::out_of_memory(Place::Cpu, length))?;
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
        Ok(unsafe { std::slice::from_raw_parts_mut(self.start(), self.length) })
    }

    /// Queues a copy of all of it into `target`.
    pub fn upload(&mut self, stream: &Stream, target: &mut Buffer, offset: usize) -> Result<(), Error> {
        let target = SliceMut::from(target).at(offset, self.length)?;
        self.begin_copy(stream, &target)?;
        // SAFETY: the target is this device's, and our memory is neither shown nor freed before the copy's event.
        unsafe { self.device.any_backend().upload_pinned(stream.opaque(), self.start(), target) }?;
        self.end_copy(stream)
    }

    /// Queues a copy from `source` into all of it. A device that has no pinned memory may block until that has ended.
    pub fn download(&mut self, stream: &Stream, source: &Buffer, offset: usize) -> Result<(), Error> {
        let source = Slice::from(source).at(offset, self.length)?;
        self.begin_copy(stream, &source)?;
        // SAFETY: the source is this device's, and our memory is neither shown nor freed before the copy's event.
        unsafe { self.device.any_backend().download_pinned(stream.opaque(), source, self.start()) }?;
        self.end_copy(stream)
    }

    fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    /// Checks a copy, and orders it after the last one.
    fn begin_copy(&self, stream: &Stream, other_end: &Slice<'_>) -> Result<(), Error> {
        stream.device().check_owns("pinned buffer", &self.device)?;
        stream.device().check_owns("buffer", other_end.device())?;
        self.copied.iter().try_for_each(|earlier| stream.wait(earlier))
    }

    /// Remembers when the copy that was just queued will have ended.
    fn end_copy(&mut self, stream: &Stream) -> Result<(), Error> {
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
        self.copied.iter().for_each(Event::wait_quietly);
        if self.ordinary.is_none() {
            // SAFETY: this back end allocated the address, and its last copy has ended.
            unsafe { self.device.any_backend().free_pinned(self.address) };
        }
    }
}

impl fmt::Debug for PinnedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PinnedBuffer({} bytes for {})", self.length, self.device.place())
    }
}
