//! What a kind of device provides. The public types own what it makes, and check every use before it sees one.

#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::{Error, Launch, Place, Slice, SliceMut, Work};

/// A kind of device. [`Device::new`](crate::Device::new) opens one, and [`conformance::check`](crate::conformance::check)
/// tests it.
///
/// The seven required methods are streams and events. The defaults of the rest suit a device that works in the host's
/// memory: buffers come from the heap, and copies, fills and timing are [launched](Self::launch) like any other work.
/// The crate's README has such a device in full.
///
/// A device whose memory the host cannot reach also implements [`allocate`](Self::allocate), [`free`](Self::free),
/// [`upload`](Self::upload) and [`download`](Self::download), and [stages](Launch::stage) its launches.
///
/// # Safety
/// Others reuse and free memory on a back end's word, so it must keep these promises.
///
/// - A stream does its work in order, and none of it before the events that it has been told to wait for.
/// - An event is complete only once the work before it has ended.
/// - It [runs a job](crate::Job::run) only if its buffers are in the host's memory.
/// - An allocation is as large as was asked for, and overlaps no other. If jobs are run on it, it is initialised.
/// - A method that is lent the host's memory has done with it when it says so.
pub unsafe trait Backend: Any + Send + Sync {
    /// A queue of work.
    type Stream: Send + Sync + 'static;
    /// A point in a stream's work. It may outlive the stream.
    type Event: Send + Sync + 'static;

    /// Where the device is. Outside this crate, that is a [`Place::Custom`].
    fn place(&self) -> Place;

    /// Makes a stream. `id` will be its [id](crate::Stream::id), for use in messages.
    fn create_stream(&self, id: u64) -> Result<Self::Stream, Error>;

    /// Queues work, by one of the ways that [`Launch`] offers.
    fn launch(&self, stream: &Self::Stream, launch: Launch<'_>) -> Result<(), Error>;

    /// An event that is complete when the work queued so far has ended.
    fn record(&self, stream: &Self::Stream) -> Result<Self::Event, Error>;

    /// Holds back the stream's later work until the event is complete. The event may be dropped before then.
    fn wait(&self, stream: &Self::Stream, event: &Self::Event) -> Result<(), Error>;

    /// Whether the work before the event has ended, without blocking. Work that has failed has ended.
    fn is_complete(&self, event: &Self::Event) -> bool;

    /// Blocks until the event is complete.
    fn synchronize(&self, event: &Self::Event) -> Result<(), Error>;

    // Streams and events.

    /// Called just before a stream is dropped. Its queued work must still run.
    fn destroy_stream(&self, _stream: &Self::Stream) {}

    /// Called just before an event is dropped.
    fn destroy_event(&self, _event: &Self::Event) {}

    /// Whether all the stream's work is sure to have ended, so that recording it needs no event.
    fn is_idle(&self, _stream: &Self::Stream) -> bool {
        false
    }

    /// The driver's own name for a stream, if it has one. No two live streams have the same.
    fn raw_stream(&self, _stream: &Self::Stream) -> Option<usize> {
        None
    }

    /// Wraps a stream that someone else owns, if streams have [raw names](Self::raw_stream).
    ///
    /// # Safety
    /// `raw` names a stream of this device, which outlives the result.
    unsafe fn borrow_stream(&self, _raw: usize, _id: u64) -> Option<Self::Stream> {
        None
    }

    /// Makes the device this thread's, for those who call its driver themselves.
    fn make_current(&self) -> Result<(), Error> {
        Ok(())
    }

    /// Waits for all work on the device, whoever has queued it.
    fn synchronize_all(&self) -> Result<(), Error> {
        Err(Error::unsupported(self.place(), "a wait for all its streams"))
    }

    /// [Records](Self::record) an event that keeps the device's time. With `None`, launched work reads the host's clock.
    fn record_timed(&self, _stream: &Self::Stream) -> Result<Option<Self::Event>, Error> {
        Ok(None)
    }

    /// The time between two complete events from [`record_timed`](Self::record_timed), or zero if `end` came first.
    fn elapsed(&self, _start: &Self::Event, _end: &Self::Event) -> Result<Duration, Error> {
        Err(Error::unsupported(self.place(), "clock of its own"))
    }

    // Memory.

    /// The address of new memory, aligned to [`Buffer::ALIGNMENT`](crate::Buffer::ALIGNMENT). `bytes` is not 0. With
    /// `None`, the buffer is zeros on the heap.
    fn allocate(&self, _bytes: usize) -> Result<Option<usize>, Error> {
        Ok(None)
    }

    /// Frees memory once its buffer, and every [`Job`](crate::Job) that uses it, has been dropped. The back end's other
    /// work may still be queued on it.
    ///
    /// # Safety
    /// [`allocate`](Self::allocate) gave the address, and it is not used again.
    unsafe fn free(&self, _address: usize) {}

    /// Queues a copy from the host. `bytes` has been read, or copied aside, when this returns.
    ///
    /// # Safety
    /// The target is in this device's memory, and is as long as `bytes`.
    unsafe fn upload(&self, stream: &Self::Stream, bytes: &[u8], target: SliceMut<'_>) -> Result<(), Error> {
        self.launch(stream, Launch::new(Work::upload(bytes, target), target.device()))
    }

    /// Copies to the host after the work queued so far, and blocks until that is done.
    ///
    /// # Safety
    /// The source is in this device's memory, and is as long as `bytes`.
    unsafe fn download(&self, stream: &Self::Stream, source: Slice<'_>, bytes: &mut [u8]) -> Result<(), Error> {
        // The work owns the memory that it writes, since a failure below may leave it queued.
        let arrived = Arc::new(OnceLock::new());
        let sent = arrived.clone();
        let work = Work::new("a download", move |inputs, _| _ = sent.set(inputs[0].to_vec())).reads(source);
        self.launch(stream, Launch::new(work, source.device()))?;
        finish(self, stream)?;
        let missing = || Error::failed(self.place(), "a download had not run when its event was complete");
        bytes.copy_from_slice(arrived.get().ok_or_else(missing)?);
        Ok(())
    }

    /// Queues a copy within the device.
    ///
    /// # Safety
    /// Both slices are in this device's memory. They have one length, and do not overlap.
    unsafe fn copy(&self, stream: &Self::Stream, source: Slice<'_>, target: SliceMut<'_>) -> Result<(), Error> {
        self.launch(stream, Launch::new(Work::copy(source, target), target.device()))
    }

    /// Queues work that sets each byte of the target to `value`.
    ///
    /// # Safety
    /// The target is in this device's memory.
    unsafe fn fill(&self, stream: &Self::Stream, target: SliceMut<'_>, value: u8) -> Result<(), Error> {
        let work = Work::new("a fill", move |_, outputs| outputs[0].fill(value)).writes(target);
        self.launch(stream, Launch::new(work, target.device()))
    }

    // Pinned memory.

    /// The address of page-locked zeros, or `None` if ordinary memory serves as well. `bytes` is not 0.
    fn allocate_pinned(&self, _bytes: usize) -> Result<Option<usize>, Error> {
        Ok(None)
    }

    /// Frees page-locked memory that no copy is using.
    ///
    /// # Safety
    /// [`allocate_pinned`](Self::allocate_pinned) gave the address, and it is not used again.
    unsafe fn free_pinned(&self, _address: usize) {}

    /// An [upload](Self::upload) that may read the host's memory until its turn on the stream has ended. One that fails
    /// has done with that memory.
    ///
    /// # Safety
    /// The target is in this device's memory. As many bytes at `source` stay as they are until the copy has ended.
    unsafe fn upload_pinned(
        &self,
        stream: &Self::Stream,
        source: *const u8,
        target: SliceMut<'_>,
    ) -> Result<(), Error> {
        // SAFETY: the caller keeps that many bytes as they are, and vouches for the target.
        unsafe { self.upload(stream, std::slice::from_raw_parts(source, target.len()), target) }
    }

    /// A [download](Self::download) that need not block, and may write the host's memory until its turn on the stream
    /// has ended. One that fails has done with that memory.
    ///
    /// # Safety
    /// The source is in this device's memory. Nothing else uses as many bytes at `target` until the copy has ended.
    unsafe fn download_pinned(&self, stream: &Self::Stream, source: Slice<'_>, target: *mut u8) -> Result<(), Error> {
        // SAFETY: the caller lends that many bytes to this copy alone, and vouches for the source.
        unsafe { self.download(stream, source, std::slice::from_raw_parts_mut(target, source.len())) }
    }

    // Graphs.

    /// Starts to [collect](crate::Stream::capture) the stream's work instead of running it.
    fn begin_capture(&self, _stream: &Self::Stream) -> Result<(), Error> {
        Err(Error::unsupported(self.place(), "graphs"))
    }

    /// Ends the capture, even if it fails, and gives a number that names the graph.
    fn end_capture(&self, _stream: &Self::Stream) -> Result<usize, Error> {
        Err(Error::unsupported(self.place(), "graphs"))
    }

    /// Queues a graph's work.
    ///
    /// # Safety
    /// The graph has not been destroyed, and the memory that it was captured with is valid until its work has ended.
    unsafe fn launch_graph(&self, _stream: &Self::Stream, _graph: usize) -> Result<(), Error> {
        Err(Error::unsupported(self.place(), "graphs"))
    }

    /// Destroys a graph. Its queued launches must still run.
    ///
    /// # Safety
    /// [`end_capture`](Self::end_capture) gave the number, and it is not used again.
    unsafe fn destroy_graph(&self, _graph: usize) {}

    // For a device that checks how it is used, as the simulated one does.

    /// [Whether the event is complete](Self::is_complete), asked by someone who will then reuse or free these addresses.
    fn is_done_with(&self, event: &Self::Event, _addresses: Range<usize>) -> bool {
        self.is_complete(event)
    }

    /// Notes that no work that is queued from now on reads these addresses before they are written again.
    fn mark_dead(&self, _stream: &Self::Stream, _addresses: Range<usize>) -> Result<(), Error> {
        Ok(())
    }
}

/// Blocks until the work that has been queued on a stream has ended.
pub(crate) fn finish<B: Backend + ?Sized>(backend: &B, stream: &B::Stream) -> Result<(), Error> {
    let event = backend.record(stream)?;
    let outcome = backend.synchronize(&event);
    backend.destroy_event(&event);
    outcome
}
