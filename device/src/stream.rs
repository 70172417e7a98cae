//! Queues of work, the events that order one after another, and graphs that replay them.
//!
//! The CPU does each piece of work as it is queued, so its events are complete as soon as they are recorded.

#![allow(unsafe_code)]

use std::sync::Arc;

use crate::backend::{Backend, End, Raw};
use crate::buffer::check_range;
use crate::{Buffer, Device, Error, Place};

/// A back end's handle, which is destroyed with this.
#[derive(Debug)]
struct Owned {
    device: Device,
    raw: Raw,
    destroy: fn(&dyn Backend, Raw),
}

impl Drop for Owned {
    fn drop(&mut self) {
        if let Some(backend) = self.device.backend() {
            (self.destroy)(backend, self.raw);
        }
    }
}

/// A queue whose work runs in order. Clones are the same stream.
#[derive(Clone, Debug)]
pub struct Stream {
    id: u64,
    handle: Arc<Owned>,
}

/// A point in a stream's work. It stays valid after the stream is gone. The default is complete.
#[derive(Clone, Debug, Default)]
pub struct Event(Option<Arc<Owned>>);

/// [Captured](Stream::capture) work, which can be launched many times at the price of one call.
#[derive(Debug)]
pub struct Graph(Owned);

/// One end of a [raw copy](Stream::copy_raw).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Address {
    /// In the host's memory, with exposed provenance.
    Host(usize),
    /// In the memory of the stream's device.
    Device(usize),
}

impl Stream {
    pub(crate) fn new(device: Device, raw: Raw, destroy: fn(&dyn Backend, Raw)) -> Self {
        Self { id: device.next_stream_id(), handle: Arc::new(Owned { device, raw, destroy }) }
    }

    /// Names the stream among all that its device, as opened once, has ever made or borrowed.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.handle.device
    }

    /// The device's own name for it, such as a `CUstream`. A later stream may get the same.
    pub fn as_raw(&self) -> usize {
        self.handle.raw
    }

    /// The address of a range of a buffer, if the buffer is of this stream's device and holds the range.
    pub(crate) fn locate(&self, buffer: &Buffer, offset: usize, length: usize) -> Result<usize, Error> {
        match buffer.device() {
            Some(owner) => self.device().check_owns("buffer", owner)?,
            None if self.device().place() == Place::Cpu => {}
            None => return Err(Error::WrongDevice { what: "buffer", place: self.device().place() }),
        }
        check_range(offset, length, buffer.len()).map(|_| buffer.address() + offset)
    }

    /// [Locates](Self::locate) a range with an address that may be written through.
    pub(crate) fn locate_mut(&self, buffer: &mut Buffer, offset: usize, length: usize) -> Result<usize, Error> {
        let address = self.locate(buffer, offset, length)?;
        Ok(buffer.host_bytes_mut().map_or(address, |bytes| bytes[offset..].as_mut_ptr().expose_provenance()))
    }

    /// Queues a copy from the host into a buffer. `bytes` may change as soon as this returns.
    pub fn upload(&self, bytes: &[u8], target: &mut Buffer, offset: usize) -> Result<(), Error> {
        let target = Address::Device(self.locate_mut(target, offset, bytes.len())?);
        // SAFETY: both ranges are borrowed, and the target's was checked.
        unsafe { self.copy_raw(Address::Host(bytes.as_ptr().expose_provenance()), target, bytes.len()) }
    }

    /// Copies from a buffer to the host. This blocks until the copy, and so the work before it, has ended.
    pub fn download(&self, source: &Buffer, offset: usize, bytes: &mut [u8]) -> Result<(), Error> {
        let source = Address::Device(self.locate(source, offset, bytes.len())?);
        // SAFETY: both ranges are borrowed, and the source's was checked.
        unsafe { self.copy_raw(source, Address::Host(bytes.as_mut_ptr().expose_provenance()), bytes.len()) }
    }

    /// Queues a copy between two buffers of the device, each given with an offset.
    pub fn copy(&self, source: (&Buffer, usize), target: (&mut Buffer, usize), length: usize) -> Result<(), Error> {
        let source = Address::Device(self.locate(source.0, source.1, length)?);
        let target = Address::Device(self.locate_mut(target.0, target.1, length)?);
        // SAFETY: both ranges are borrowed and were checked.
        unsafe { self.copy_raw(source, target, length) }
    }

    /// An [upload](Self::upload), a [download](Self::download) or a [copy](Self::copy), by address.
    /// The host's end has been read or written when this returns.
    ///
    /// # Safety
    /// The ranges must not overlap. The source must be valid to read, and the target to write, until the copy ends.
    pub unsafe fn copy_raw(&self, source: Address, target: Address, length: usize) -> Result<(), Error> {
        let end = |address| match address {
            Address::Host(address) => End::Pageable(address),
            Address::Device(address) => End::Device(address),
        };
        // SAFETY: the contracts are the same, and an end that is marked as pageable is not used after the call.
        unsafe { self.copy_between(end(source), end(target), length) }
    }

    /// A copy whose ends may be pinned.
    ///
    /// # Safety
    /// The ranges must not overlap. The source must be valid to read, and the target to write, until the copy ends.
    pub(crate) unsafe fn copy_between(&self, source: End, target: End, length: usize) -> Result<(), Error> {
        match self.device().backend() {
            _ if length == 0 => Ok(()),
            Some(backend) if matches!(source, End::Device(_)) || matches!(target, End::Device(_)) => {
                // SAFETY: this method's contract makes both ends valid. The length is not 0, and one end is on the device.
                unsafe { backend.copy(self.as_raw(), source, target, length) }
            }
            _ => {
                let pointer = |(End::Pageable(address) | End::Pinned(address) | End::Device(address))| {
                    std::ptr::with_exposed_provenance_mut::<u8>(address)
                };
                // SAFETY: both ends are in the host's memory, and the caller vouches for them.
                unsafe { std::ptr::copy_nonoverlapping(pointer(source), pointer(target), length) };
                Ok(())
            }
        }
    }

    /// An event that is complete when the work queued so far has ended.
    pub fn record(&self) -> Result<Event, Error> {
        let Some(backend) = self.device().backend() else { return Ok(Event(None)) };
        let device = self.device().clone();
        let raw = backend.record(self.as_raw())?;
        Ok(Event(Some(Arc::new(Owned { device, raw, destroy: |backend, raw| backend.destroy_event(raw) }))))
    }

    /// Holds back the work queued from now on until `event` is complete. The host blocks only if the event is another
    /// device's.
    pub fn wait(&self, event: &Event) -> Result<(), Error> {
        match (&event.0, self.device().backend()) {
            (Some(event), Some(backend)) if event.device == *self.device() => backend.wait(self.as_raw(), event.raw),
            _ => event.synchronize(),
        }
    }

    /// Blocks until the work queued so far has ended.
    pub fn synchronize(&self) -> Result<(), Error> {
        self.record()?.synchronize()
    }

    /// Collects the work that `queue` gives this stream, instead of running it. Another stream takes part once it waits
    /// for an event that was recorded meanwhile, and this one must wait for it again before the end. `queue` must not
    /// block, allocate on the device or copy to or from the host, nor wait for an earlier event. The CPU has no graphs.
    pub fn capture<E: From<Error>>(&self, queue: impl FnOnce() -> Result<(), E>) -> Result<Graph, E> {
        /// Ends the capture if `queue` fails or panics.
        struct Abandon<'a>(&'a dyn Backend, Raw);
        impl Drop for Abandon<'_> {
            fn drop(&mut self) {
                let _ = self.0.end_capture(self.1).map(|graph| self.0.destroy_graph(graph));
            }
        }
        let backend = self.device().backend().ok_or_else(|| Error::failed(Place::Cpu, "it has no graphs"))?;
        backend.begin_capture(self.as_raw())?;
        let abandon = Abandon(backend, self.as_raw());
        queue()?;
        std::mem::forget(abandon);
        let device = self.device().clone();
        let raw = backend.end_capture(self.as_raw())?;
        Ok(Graph(Owned { device, raw, destroy: |backend, raw| backend.destroy_graph(raw) }))
    }

    /// Queues a graph's work.
    ///
    /// # Safety
    /// All the memory that it was captured with must be valid until that work has ended.
    pub unsafe fn launch_graph(&self, graph: &Graph) -> Result<(), Error> {
        self.device().check_owns("graph", &graph.0.device)?;
        self.device().backend().map_or(Ok(()), |backend| backend.launch_graph(self.as_raw(), graph.0.raw))
    }
}

impl Event {
    fn parts(&self) -> Option<(&dyn Backend, Raw)> {
        self.0.as_ref().and_then(|event| Some((event.device.backend()?, event.raw)))
    }

    /// Whether the work before it has ended. This does not block.
    pub fn is_complete(&self) -> bool {
        self.parts().is_none_or(|(backend, raw)| backend.is_complete(raw))
    }

    /// Blocks until the work before it has ended.
    pub fn synchronize(&self) -> Result<(), Error> {
        self.parts().map_or(Ok(()), |(backend, raw)| backend.synchronize(raw))
    }
}
