//! The points in a stream's work after which a buffer of a device may be used again.
//!
//! Between segments, all of a run's lanes have been joined to its own stream. So whatever it releases can go at once to its own
//! later work, and to any other stream once the run has ended. No value needs an event: one at the run's end serves them all.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use oarlock_device::{Event, Stream};
use oarlock_gc::StreamId;

use crate::base::threads::lock;

/// A point in a stream's work, which may not have been recorded yet.
#[derive(Clone)]
pub(crate) struct End(Arc<Point>);

struct Point {
    stream_id: StreamId,
    /// The stream, until the point has been recorded. One that a caller has lent may be gone after that.
    open: Mutex<Option<Stream>>,
    event: OnceLock<Event>,
}

impl End {
    /// An event that has been recorded on this stream.
    pub fn at(event: Event, stream: &Stream) -> Self {
        Self(Arc::new(Point { stream_id: stream.id(), open: Mutex::new(None), event: event.into() }))
    }

    pub fn stream_id(&self) -> StreamId {
        self.0.stream_id
    }

    /// Whether the work before it has ended, asked in order to reuse these addresses.
    pub fn is_done_with(&self, addresses: Range<usize>) -> bool {
        self.0.event.get().is_some_and(|event| event.is_done_with(addresses))
    }

    /// Blocks until the work before it has ended or, if the run is still under way, all that it has queued so far.
    pub fn wait(&self) {
        // Recording fails only on a broken device, where nothing runs any more.
        let event = match &*lock(&self.0.open) {
            Some(stream) => stream.record().ok(),
            None => self.0.event.get().cloned(),
        };
        // Work that has failed has ended too.
        let _ = event.as_ref().map(Event::synchronize);
    }
}

/// The [`End`] of a run, which is recorded when this is dropped. A run with no device has none.
pub(crate) struct RunEnd(Option<End>);

impl RunEnd {
    pub fn of(stream: &Stream) -> Self {
        let open = || Point { stream_id: stream.id(), open: Mutex::new(Some(stream.clone())), event: OnceLock::new() };
        Self((!stream.device().is_host()).then(|| End(Arc::new(open()))))
    }

    /// # Panics
    /// If the run has no device.
    pub fn share(&self) -> End {
        self.0.clone().expect("the run has a device")
    }

    /// Keeps other threads from recording on the run's stream, as a capture must.
    pub fn reserve_stream(&self) -> Option<MutexGuard<'_, Option<Stream>>> {
        self.0.as_ref().map(|end| lock(&end.0.open))
    }
}

impl Drop for RunEnd {
    fn drop(&mut self) {
        let Some(End(point)) = &self.0 else { return };
        let mut open = lock(&point.open);
        if Arc::strong_count(point) > 1
            && let Some(Ok(event)) = open.take().map(|stream| stream.record())
        {
            point.event.get_or_init(|| event);
        }
    }
}

/// The end of a stream's work on one buffer, as a pool waits for it.
pub(crate) struct Fence {
    pub end: End,
    pub addresses: Range<usize>,
}

impl oarlock_gc::Fence for Fence {
    fn is_reached(&self) -> bool {
        self.end.is_done_with(self.addresses.clone())
    }

    fn wait(&self) {
        self.end.wait();
    }
}
