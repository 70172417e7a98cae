//! Queues of work, and graphs that replay them.

#![allow(unsafe_code)]

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;

use crate::erased::{AnyBackend, Opaque};
use crate::range_lock::overlap;
use crate::{Buffer, Device, Error, Event, Launch, Slice, SliceMut, TimedEvent, Work, cpu};

/// A back end's stream, which is destroyed with this.
struct Created {
    device: Device,
    opaque: Opaque,
}

impl Drop for Created {
    fn drop(&mut self) {
        self.device.any_backend().destroy_stream(&self.opaque);
    }
}

/// A queue whose work runs in order. Clones are the same stream.
///
/// The CPU does each piece of work on the thread that queues it, so its events are complete as soon as they are recorded.
#[derive(Clone)]
pub struct Stream {
    id: u64,
    created: Arc<Created>,
}

/// [Captured](Stream::capture) work, which can be launched many times at the price of one call.
#[derive(Debug)]
pub struct Graph {
    device: Device,
    number: usize,
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: this back end's capture gave the number, and only this graph has it.
        unsafe { self.device.any_backend().destroy_graph(self.number) };
    }
}

impl Stream {
    pub(crate) fn new(device: Device, id: u64, opaque: Opaque) -> Self {
        Self { id, created: Arc::new(Created { device, opaque }) }
    }

    pub(crate) fn opaque(&self) -> &Opaque {
        &self.created.opaque
    }

    fn backend(&self) -> &AnyBackend {
        self.device().any_backend()
    }

    /// Names the stream among all that its device, as opened once, has ever made or borrowed.
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Its device.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.created.device
    }

    /// The driver's own name for it, such as a `CUstream`, or 0 where there is no driver. A later stream may get the same.
    pub fn as_raw(&self) -> usize {
        self.raw().unwrap_or(0)
    }

    fn raw(&self) -> Option<usize> {
        self.backend().raw_stream(self.opaque())
    }

    /// Whether the two are one queue: clones, or [borrowed](Device::borrow_stream) from the same raw stream.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        self.device() == other.device()
            && (self.id == other.id || self.raw().is_some_and(|raw| other.raw() == Some(raw)))
    }

    /// Queues your own work. Work that is refused changes nothing.
    ///
    /// On a GPU, work with no native body is [staged](Launch::stage): the host waits for the stream, and runs the body
    /// itself. That is slow, and cannot be captured.
    pub fn launch(&self, work: Work<'_>) -> Result<(), Error> {
        work.check(self.device())?;
        self.backend().launch(self.opaque(), Launch::new(work, self.device()))
    }

    /// Queues work that sets each byte of the target to `value`.
    pub fn fill<'a>(&self, target: impl Into<SliceMut<'a>>, value: u8) -> Result<(), Error> {
        let target = target.into();
        self.device().check_owns("buffer", target.device())?;
        if target.is_empty() {
            return Ok(());
        }
        // SAFETY: the target is this device's.
        unsafe { self.backend().fill(self.opaque(), target, value) }
    }

    /// Queues a copy from the host into a buffer. `bytes` may change as soon as this returns.
    pub fn upload(&self, bytes: &[u8], target: &mut Buffer, offset: usize) -> Result<(), Error> {
        self.device().check_owns("buffer", target.device())?;
        self.transfer(bytes, SliceMut::from(target).at(offset, bytes.len())?)
    }

    /// Copies from a buffer to the host. This blocks until the copy, and so the work before it, has ended.
    pub fn download(&self, source: &Buffer, offset: usize, bytes: &mut [u8]) -> Result<(), Error> {
        self.device().check_owns("buffer", source.device())?;
        // SAFETY: the bytes are borrowed alone for the whole copy, so they need no claim against other threads.
        let target = unsafe { SliceMut::from_raw(Device::host(), bytes.as_mut_ptr().expose_provenance(), bytes.len()) };
        self.transfer(Slice::from(source).at(offset, bytes.len())?, target)
    }

    /// Queues a copy between two buffers of the device, each given with an offset.
    pub fn copy(&self, source: (&Buffer, usize), target: (&mut Buffer, usize), length: usize) -> Result<(), Error> {
        self.device().check_owns("buffer", source.0.device())?;
        self.device().check_owns("buffer", target.0.device())?;
        self.transfer(Slice::from(source.0).at(source.1, length)?, SliceMut::from(target.0).at(target.1, length)?)
    }

    /// Queues a copy of a range of a buffer to another offset in it. The two may overlap, as in `slice::copy_within`.
    pub fn copy_within(
        &self,
        buffer: &mut Buffer,
        source: impl RangeBounds<usize>,
        target: usize,
    ) -> Result<(), Error> {
        self.device().check_owns("buffer", buffer.device())?;
        let whole = SliceMut::from(buffer);
        let source = whole.slice(source)?;
        self.transfer(source, whole.at(target, source.len())?)
    }

    /// Queues a copy between two slices of one length, each in the memory of the device or of the host.
    ///
    /// An end on the host has been read or written when this returns, so a copy from the device to the host blocks. Ends
    /// that overlap are copied by a [launch](Self::launch), which is slow on a GPU.
    pub fn transfer<'a>(&self, source: impl Into<Slice<'a>>, target: impl Into<SliceMut<'a>>) -> Result<(), Error> {
        self.transfer_slices(source.into(), target.into())
    }

    fn transfer_slices(&self, source: Slice<'_>, target: SliceMut<'_>) -> Result<(), Error> {
        // On the CPU's own streams, neither end is outside the device.
        let is_outside = |end: &Device| match end {
            _ if end == self.device() => Ok(false),
            _ if end.is_host() => Ok(true),
            _ => Err(Error::WrongDevice { what: "buffer", place: self.device().place() }),
        };
        let is_from_host = is_outside(source.device())?;
        let is_to_host = is_outside(target.device())?;
        if source.len() != target.len() {
            return Err(Error::UnequalLengths { source_bytes: source.len(), target_bytes: target.len() });
        }
        if source.is_empty() {
            return Ok(());
        }
        match (is_from_host, is_to_host) {
            (true, true) => {
                cpu::copy(source, target);
                Ok(())
            }
            (true, false) => {
                let _claim = source.device().shared().ranges.lock(source.claim());
                // SAFETY: the source is borrowed memory of the host, and the claim keeps writers off it.
                let bytes = unsafe { std::slice::from_raw_parts(source.host_pointer(), source.len()) };
                // SAFETY: the target is this device's, and is as long.
                unsafe { self.backend().upload(self.opaque(), bytes, target) }
            }
            (false, true) => {
                let _claim = target.device().shared().ranges.lock(target.claim());
                // SAFETY: the target is borrowed memory of the host, and the claim keeps all others off it.
                let bytes = unsafe { std::slice::from_raw_parts_mut(target.host_pointer(), target.len()) };
                // SAFETY: the source is this device's, and is as long.
                unsafe { self.backend().download(self.opaque(), source, bytes) }?;
                self.device().shared().report_failure()
            }
            _ if overlap(&source.addresses(), &target.addresses()) => self.launch(Work::copy(source, target)),
            // SAFETY: both slices are this device's, have one length, and are apart.
            _ => unsafe { self.backend().copy(self.opaque(), source, target) },
        }
    }

    /// Says that these bytes hold nothing any more, as when a value in an arena has had its last use. On the
    /// [simulated device](crate::sim), work that is queued afterwards, on any stream, must write them before it reads
    /// them. It orders nothing, and does nothing on the CPU or a GPU.
    pub fn mark_dead<'a>(&self, bytes: impl Into<SliceMut<'a>>) -> Result<(), Error> {
        let bytes = bytes.into();
        self.device().check_owns("buffer", bytes.device())?;
        if bytes.is_empty() {
            return Ok(());
        }
        self.backend().mark_dead(self.opaque(), bytes.addresses())
    }

    /// An event that is complete when the work queued so far has ended.
    pub fn record(&self) -> Result<Event, Error> {
        if self.backend().is_idle(self.opaque()) {
            return Ok(Event::default());
        }
        Ok(Event::new(self.device(), self.backend().record(self.opaque())?))
    }

    /// [Records](Self::record) an event that can say how long [since](TimedEvent::since) another it was reached. A GPU
    /// uses its own clock, and other devices the host's.
    pub fn record_timed(&self) -> Result<TimedEvent, Error> {
        TimedEvent::record(self)
    }

    /// Holds back the work queued from now on until `event` is complete. The host blocks only if the event is another
    /// device's.
    pub fn wait(&self, event: &Event) -> Result<(), Error> {
        match event.opaque_of(self.device()) {
            Some(opaque) => self.backend().wait(self.opaque(), opaque),
            None => event.synchronize(),
        }
    }

    /// Blocks until the work queued so far has ended. It fails if [work](Work::fallible) on the device has failed, and no
    /// call has said so yet.
    pub fn synchronize(&self) -> Result<(), Error> {
        self.record()?.synchronize()?;
        // An idle stream's event belongs to no device, and so has reported nothing.
        self.device().shared().report_failure()
    }

    /// Collects the work that `queue` gives this stream, instead of running it. Another stream takes part once it waits
    /// for an event that was recorded meanwhile, and this one must wait for it again before the end: a
    /// [fork](Self::fork) does both. `queue` must not block, poll, allocate or free on the device, or copy to or from
    /// the host, nor wait for an earlier event. The CPU has no graphs.
    pub fn capture<E: From<Error>>(&self, queue: impl FnOnce() -> Result<(), E>) -> Result<Graph, E> {
        /// Ends the capture if `queue` fails or panics.
        struct Abandon<'a>(&'a Stream);
        impl Drop for Abandon<'_> {
            fn drop(&mut self) {
                let _ = self.0.end_capture();
            }
        }
        self.backend().begin_capture(self.opaque())?;
        let abandon = Abandon(self);
        queue()?;
        std::mem::forget(abandon);
        Ok(self.end_capture()?)
    }

    fn end_capture(&self) -> Result<Graph, Error> {
        let number = self.backend().end_capture(self.opaque())?;
        Ok(Graph { device: self.device().clone(), number })
    }

    /// Queues a graph's work.
    ///
    /// # Safety
    /// All the memory that it was captured with must be valid until that work has ended.
    pub unsafe fn launch_graph(&self, graph: &Graph) -> Result<(), Error> {
        self.device().check_owns("graph", &graph.device)?;
        // SAFETY: the graph is this device's and is borrowed, and the caller vouches for its memory.
        unsafe { self.backend().launch_graph(self.opaque(), graph.number) }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({} on {})", self.id, self.device().place())
    }
}
