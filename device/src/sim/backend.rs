//! The simulated device as a back end: a lock round its engine, and its copies to and from the host.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut as pointer;
use std::sync::{Mutex, PoisonError};

use super::engine::{Engine, EventId, StreamName};
use crate::{Backend, Error, Job, Launch, Place, Slice, SliceMut, Work};

pub struct Simulated(Mutex<Engine>);

pub struct SimStream {
    name: StreamName,
    is_borrowed: bool,
}

impl Simulated {
    pub fn new(seed: u64) -> Self {
        Self(Mutex::new(Engine::new(seed)))
    }

    pub fn with<R>(&self, act: impl FnOnce(&mut Engine) -> R) -> R {
        let mut engine = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let result = act(&mut engine);
        let retired = std::mem::take(&mut engine.retired);
        // A job's body may own buffers, whose drop locks the engine.
        drop(engine);
        drop(retired);
        result
    }
}

fn job_of(launch: Launch<'_>) -> Result<Job, Error> {
    Ok(launch.into_job()?.forget_buffers())
}

/// A download that writes the host's memory when its turn comes.
///
/// # Safety
/// Until the job has run, nothing else may use as many bytes at `target` as the source has.
unsafe fn download_job(source: Slice<'_>, target: *mut u8) -> Result<Job, Error> {
    let target = target.expose_provenance();
    let work = Work::new("a download", move |inputs, _| {
        // SAFETY: the caller lends that many bytes to this job alone.
        unsafe { std::slice::from_raw_parts_mut(pointer(target), inputs[0].len()) }.copy_from_slice(inputs[0]);
    });
    job_of(Launch::new(work.reads(source), source.device()))
}

// SAFETY: the engine runs each stream's work in order, and after what it waits for. It runs jobs only on its own heap,
// one at a time. Where it is told to lose a wait, no copy that uses the host's memory stays queued: see `Engine::inject`.
unsafe impl Backend for Simulated {
    type Stream = SimStream;
    type Event = EventId;

    fn place(&self) -> Place {
        Place::Sim
    }

    fn create_stream(&self, id: u64) -> Result<SimStream, Error> {
        Ok(SimStream { name: StreamName { raw: self.with(Engine::create_stream), id }, is_borrowed: false })
    }

    fn launch(&self, stream: &SimStream, launch: Launch<'_>) -> Result<(), Error> {
        let job = job_of(launch)?;
        self.with(|engine| engine.launch(stream.name, job))
    }

    fn record(&self, stream: &SimStream) -> Result<EventId, Error> {
        self.with(|engine| engine.record(stream.name))
    }

    fn wait(&self, stream: &SimStream, event: &EventId) -> Result<(), Error> {
        self.with(|engine| engine.wait(stream.name, *event))
    }

    fn is_complete(&self, event: &EventId) -> bool {
        self.with(|engine| engine.is_complete(*event))
    }

    fn synchronize(&self, event: &EventId) -> Result<(), Error> {
        self.with(|engine| engine.synchronize(*event))
    }

    fn destroy_stream(&self, stream: &SimStream) {
        if !stream.is_borrowed {
            self.with(|engine| engine.destroy_stream(stream.name.raw));
        }
    }

    fn destroy_event(&self, event: &EventId) {
        self.with(|engine| engine.destroy_event(*event));
    }

    fn raw_stream(&self, stream: &SimStream) -> Option<usize> {
        Some(stream.name.raw)
    }

    unsafe fn borrow_stream(&self, raw: usize, id: u64) -> Option<SimStream> {
        Some(SimStream { name: StreamName { raw, id }, is_borrowed: true })
    }

    fn allocate(&self, bytes: usize) -> Result<Option<usize>, Error> {
        self.with(|engine| engine.allocate(bytes)).map(Some)
    }

    unsafe fn free(&self, address: usize) {
        self.with(|engine| engine.free(address));
    }

    unsafe fn upload(&self, stream: &SimStream, bytes: &[u8], target: SliceMut<'_>) -> Result<(), Error> {
        let job = job_of(Launch::new(Work::upload(bytes, target), target.device()))?;
        self.with(|engine| engine.launch_transfer(stream.name, job))
    }

    unsafe fn download(&self, stream: &SimStream, source: Slice<'_>, bytes: &mut [u8]) -> Result<(), Error> {
        // SAFETY: the bytes stay borrowed until the engine has run the job or refused it.
        let job = unsafe { download_job(source, bytes.as_mut_ptr()) }?;
        self.with(|engine| engine.launch_and_finish(stream.name, job))
    }

    fn allocate_pinned(&self, _: usize) -> Result<Option<usize>, Error> {
        self.with(|engine| engine.forbid_in_capture("an allocation")).map(|()| None)
    }

    unsafe fn upload_pinned(&self, stream: &SimStream, source: *const u8, target: SliceMut<'_>) -> Result<(), Error> {
        let source = source.expose_provenance();
        let work = Work::new("an upload", move |_, outputs| {
            let length = outputs[0].len();
            // SAFETY: the caller keeps that many bytes as they are until the copy has ended.
            outputs[0].copy_from_slice(unsafe { std::slice::from_raw_parts(pointer(source), length) });
        });
        let job = job_of(Launch::new(work.writes(target), target.device()))?;
        self.with(|engine| engine.launch_pinned(stream.name, job))
    }

    unsafe fn download_pinned(&self, stream: &SimStream, source: Slice<'_>, target: *mut u8) -> Result<(), Error> {
        // SAFETY: the caller lends the target to this copy until it has ended.
        let job = unsafe { download_job(source, target) }?;
        self.with(|engine| engine.launch_pinned(stream.name, job))
    }

    fn begin_capture(&self, stream: &SimStream) -> Result<(), Error> {
        self.with(|engine| engine.begin_capture(stream.name))
    }

    fn end_capture(&self, stream: &SimStream) -> Result<usize, Error> {
        self.with(|engine| engine.end_capture(stream.name))
    }

    unsafe fn launch_graph(&self, stream: &SimStream, graph: usize) -> Result<(), Error> {
        self.with(|engine| engine.launch_graph(stream.name, graph))
    }

    unsafe fn destroy_graph(&self, graph: usize) {
        self.with(|engine| engine.destroy_graph(graph));
    }

    fn is_done_with(&self, event: &EventId, addresses: Range<usize>) -> bool {
        self.with(|engine| engine.is_done_with(*event, &addresses))
    }

    fn mark_dead(&self, stream: &SimStream, addresses: Range<usize>) -> Result<(), Error> {
        self.with(|engine| engine.mark_dead(stream.name, addresses))
    }
}
