//! Hides a back end's types of stream and event, so that one `Device` type serves them all.

#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;
use std::time::Duration;

use crate::{Backend, Error, Launch, Place, Slice, SliceMut};

/// A stream or an event of some back end.
pub(crate) type Opaque = Box<dyn Any + Send + Sync>;

pub(crate) type AnyBackend = dyn Backend<Stream = Opaque, Event = Opaque>;

pub(crate) struct Erased<B>(pub B);

fn hide(value: impl Any + Send + Sync) -> Opaque {
    Box::new(value)
}

fn reveal<T: Any>(opaque: &Opaque) -> &T {
    opaque.downcast_ref().expect("a device is given only its own streams and events")
}

// SAFETY: every call goes to a back end, which keeps the promises.
unsafe impl<B: Backend> Backend for Erased<B> {
    type Stream = Opaque;
    type Event = Opaque;

    fn place(&self) -> Place {
        self.0.place()
    }

    fn create_stream(&self, id: u64) -> Result<Opaque, Error> {
        self.0.create_stream(id).map(hide)
    }

    fn launch(&self, stream: &Opaque, launch: Launch<'_>) -> Result<(), Error> {
        self.0.launch(reveal(stream), launch)
    }

    fn record(&self, stream: &Opaque) -> Result<Opaque, Error> {
        self.0.record(reveal(stream)).map(hide)
    }

    fn wait(&self, stream: &Opaque, event: &Opaque) -> Result<(), Error> {
        self.0.wait(reveal(stream), reveal(event))
    }

    fn is_complete(&self, event: &Opaque) -> bool {
        self.0.is_complete(reveal(event))
    }

    fn synchronize(&self, event: &Opaque) -> Result<(), Error> {
        self.0.synchronize(reveal(event))
    }

    fn destroy_stream(&self, stream: &Opaque) {
        self.0.destroy_stream(reveal(stream));
    }

    fn destroy_event(&self, event: &Opaque) {
        self.0.destroy_event(reveal(event));
    }

    fn is_idle(&self, stream: &Opaque) -> bool {
        self.0.is_idle(reveal(stream))
    }

    fn raw_stream(&self, stream: &Opaque) -> Option<usize> {
        self.0.raw_stream(reveal(stream))
    }

    unsafe fn borrow_stream(&self, raw: usize, id: u64) -> Option<Opaque> {
        // SAFETY: the caller keeps the stream alive for longer than the result.
        unsafe { self.0.borrow_stream(raw, id) }.map(hide)
    }

    fn make_current(&self) -> Result<(), Error> {
        self.0.make_current()
    }

    fn synchronize_all(&self) -> Result<(), Error> {
        self.0.synchronize_all()
    }

    fn record_timed(&self, stream: &Opaque) -> Result<Option<Opaque>, Error> {
        Ok(self.0.record_timed(reveal(stream))?.map(hide))
    }

    fn elapsed(&self, start: &Opaque, end: &Opaque) -> Result<Duration, Error> {
        self.0.elapsed(reveal(start), reveal(end))
    }

    fn allocate(&self, bytes: usize) -> Result<Option<usize>, Error> {
        self.0.allocate(bytes)
    }

    unsafe fn free(&self, address: usize) {
        // SAFETY: the address came from `allocate`, and so from this back end.
        unsafe { self.0.free(address) }
    }

    unsafe fn upload(&self, stream: &Opaque, bytes: &[u8], target: SliceMut<'_>) -> Result<(), Error> {
        // SAFETY: the caller has checked the target's device and length.
        unsafe { self.0.upload(reveal(stream), bytes, target) }
    }

    unsafe fn download(&self, stream: &Opaque, source: Slice<'_>, bytes: &mut [u8]) -> Result<(), Error> {
        // SAFETY: the caller has checked the source's device and length.
        unsafe { self.0.download(reveal(stream), source, bytes) }
    }

    unsafe fn copy(&self, stream: &Opaque, source: Slice<'_>, target: SliceMut<'_>) -> Result<(), Error> {
        // SAFETY: the caller has checked both slices' device and length, and that they are apart.
        unsafe { self.0.copy(reveal(stream), source, target) }
    }

    unsafe fn fill(&self, stream: &Opaque, target: SliceMut<'_>, value: u8) -> Result<(), Error> {
        // SAFETY: the caller has checked the target's device.
        unsafe { self.0.fill(reveal(stream), target, value) }
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<Option<usize>, Error> {
        self.0.allocate_pinned(bytes)
    }

    unsafe fn free_pinned(&self, address: usize) {
        // SAFETY: the address came from `allocate_pinned`, and so from this back end.
        unsafe { self.0.free_pinned(address) }
    }

    unsafe fn upload_pinned(&self, stream: &Opaque, source: *const u8, target: SliceMut<'_>) -> Result<(), Error> {
        // SAFETY: the caller has checked the target's device, and keeps the source until the copy has ended.
        unsafe { self.0.upload_pinned(reveal(stream), source, target) }
    }

    unsafe fn download_pinned(&self, stream: &Opaque, source: Slice<'_>, target: *mut u8) -> Result<(), Error> {
        // SAFETY: the caller has checked the source's device, and lends the target until the copy has ended.
        unsafe { self.0.download_pinned(reveal(stream), source, target) }
    }

    fn begin_capture(&self, stream: &Opaque) -> Result<(), Error> {
        self.0.begin_capture(reveal(stream))
    }

    fn end_capture(&self, stream: &Opaque) -> Result<usize, Error> {
        self.0.end_capture(reveal(stream))
    }

    unsafe fn launch_graph(&self, stream: &Opaque, graph: usize) -> Result<(), Error> {
        // SAFETY: the caller keeps the graph and its memory alive.
        unsafe { self.0.launch_graph(reveal(stream), graph) }
    }

    unsafe fn destroy_graph(&self, graph: usize) {
        // SAFETY: the number came from `end_capture`, and so from this back end.
        unsafe { self.0.destroy_graph(graph) }
    }

    fn is_done_with(&self, event: &Opaque, addresses: Range<usize>) -> bool {
        self.0.is_done_with(reveal(event), addresses)
    }

    fn mark_dead(&self, stream: &Opaque, addresses: Range<usize>) -> Result<(), Error> {
        self.0.mark_dead(reveal(stream), addresses)
    }
}
