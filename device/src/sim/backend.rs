//! The simulated device as a back end: a lock round its engine, and its copies.

#![allow(unsafe_code)]

use std::ptr::with_exposed_provenance_mut as pointer;
use std::sync::{Mutex, PoisonError};

use super::engine::{Engine, refusal};
use super::{Call, Work};
use crate::backend::{Backend, End, Raw};
use crate::{Error, Place};

pub struct Simulated(Mutex<Engine>);

impl Simulated {
    pub fn new(seed: u64) -> Self {
        Self(Mutex::new(Engine::new(seed)))
    }

    pub fn with<R>(&self, act: impl FnOnce(&mut Engine) -> R) -> R {
        let mut engine = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let result = act(&mut engine);
        let retired = std::mem::take(&mut engine.retired);
        // Work may own buffers, whose drop locks the engine.
        drop(engine);
        drop(retired);
        result
    }
}

impl Backend for Simulated {
    fn allocate(&self, bytes: usize) -> Result<usize, Error> {
        let address =
            self.with(|engine| if engine.calls.admit(Call::Allocate) { engine.heap.allocate(bytes) } else { None });
        address.ok_or(Error::OutOfMemory { place: Place::Sim, bytes })
    }

    fn free(&self, address: usize) {
        self.with(|engine| engine.free(address));
    }

    fn create_stream(&self) -> Result<Raw, Error> {
        Ok(self.with(Engine::create_stream))
    }

    fn destroy_stream(&self, stream: Raw) {
        self.with(|engine| engine.destroy_stream(stream));
    }

    unsafe fn copy(&self, stream: Raw, source: End, target: End, length: usize) -> Result<(), Error> {
        let range = |start: usize| start..start.saturating_add(length);
        let work = match (source, target) {
            (End::Device(source), End::Device(target)) => Work::new("a copy", move |memory| {
                let bytes = memory.read(0).to_vec();
                memory.write(0).copy_from_slice(&bytes);
            })
            .reads(range(source))
            .writes(range(target)),
            (End::Pageable(source), End::Device(target)) => {
                // SAFETY: the caller vouches for the range during this call.
                let staged = unsafe { std::slice::from_raw_parts(pointer::<u8>(source), length) }.to_vec();
                Work::new("an upload", move |memory| memory.write(0).copy_from_slice(&staged)).writes(range(target))
            }
            (End::Pinned(source), End::Device(target)) => Work::new("an upload", move |memory| {
                // SAFETY: the caller vouches for the range until the copy has ended.
                memory.write(0).copy_from_slice(unsafe { std::slice::from_raw_parts(pointer(source), length) });
            })
            .writes(range(target)),
            (End::Device(source), End::Pageable(target) | End::Pinned(target)) => {
                Work::new("a download", move |memory| {
                    // SAFETY: the caller vouches for pinned memory until the copy ends. For any other, we wait below.
                    unsafe { std::slice::from_raw_parts_mut(pointer(target), length) }.copy_from_slice(memory.read(0));
                })
                .reads(range(source))
            }
            _ => unreachable!("one end is on the device"),
        };
        self.with(|engine| {
            if !matches!((source, target), (End::Device(_), End::Device(_))) && engine.capture_of(stream).is_some() {
                return Err(refusal("a copy to or from the host cannot be captured"));
            }
            engine.launch(stream, work)?;
            match (source, target) {
                (_, End::Pageable(_)) => return engine.finish_stream(stream),
                // See `Engine::inject`.
                (End::Pinned(_), _) | (_, End::Pinned(_)) if engine.calls.is_injected() => engine.drain(),
                _ => {}
            }
            Ok(())
        })
    }

    fn record(&self, stream: Raw) -> Result<Raw, Error> {
        self.with(|engine| engine.record(stream))
    }

    fn wait(&self, stream: Raw, event: Raw) -> Result<(), Error> {
        self.with(|engine| engine.wait(stream, event))
    }

    fn is_complete(&self, event: Raw) -> bool {
        self.with(|engine| engine.is_complete(event))
    }

    fn synchronize(&self, event: Raw) -> Result<(), Error> {
        self.with(|engine| engine.synchronize(event))
    }

    fn destroy_event(&self, event: Raw) {
        self.with(|engine| engine.destroy_event(event));
    }

    fn begin_capture(&self, stream: Raw) -> Result<(), Error> {
        self.with(|engine| engine.begin_capture(stream))
    }

    fn end_capture(&self, stream: Raw) -> Result<Raw, Error> {
        self.with(|engine| engine.end_capture(stream))
    }

    fn launch_graph(&self, stream: Raw, graph: Raw) -> Result<(), Error> {
        self.with(|engine| engine.launch_graph(stream, graph))
    }

    fn destroy_graph(&self, graph: Raw) {
        self.with(|engine| engine.destroy_graph(graph));
    }
}
