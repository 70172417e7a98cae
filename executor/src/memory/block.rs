//! The buffer of a tensor that has left the executor, or never was in it.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use oarlock_device::{Buffer, Event, Stream};

use super::{Fence, Lease, Pool};
use crate::base::threads::lock;

/// A result's buffer is no part of the budget, but is offered back to its pool when it is dropped: fresh pages from the
/// system cost more than many a small model's run.
pub(crate) struct Block {
    buffer: Option<Buffer>,
    home: Weak<Pool>,
    ready: Event,
    /// The streams that may still be using it, by id, and when each is done.
    uses: Mutex<Vec<(u64, Event)>>,
}

impl Block {
    /// Takes a buffer out of a pool.
    pub fn lent(lease: Lease, home: &Arc<Pool>) -> Self {
        let (ready, uses) = Default::default();
        Self { buffer: Some(lease.detach()), home: Arc::downgrade(home), ready, uses }
    }

    /// Makes it ready when the work that is on `stream` now has ended.
    pub fn written_on(mut self, stream: &Stream) -> Result<Self, oarlock_device::Error> {
        self.ready = stream.record()?;
        self.uses = Mutex::new(vec![(stream.id(), self.ready.clone())]);
        Ok(self)
    }

    pub fn buffer(&self) -> &Buffer {
        self.buffer.as_ref().expect("a block holds its buffer until it is dropped")
    }

    pub fn buffer_mut(&mut self) -> &mut Buffer {
        self.buffer.as_mut().expect("a block holds its buffer until it is dropped")
    }

    pub fn ready(&self) -> &Event {
        &self.ready
    }

    pub fn note_use(&self, stream: &Stream) -> Result<(), oarlock_device::Error> {
        // Recorded under the lock, so that a stream's later event is never replaced by an earlier one.
        let mut uses = lock(&self.uses);
        let event = stream.record()?;
        uses.retain(|(user, earlier)| *user != stream.id() && !earlier.is_complete());
        uses.push((stream.id(), event));
        Ok(())
    }
}

impl From<Buffer> for Block {
    fn from(buffer: Buffer) -> Self {
        Self { buffer: Some(buffer), home: Weak::new(), ready: Event::default(), uses: Mutex::default() }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let uses = self.uses.get_mut().unwrap_or_else(PoisonError::into_inner).drain(..);
        let fences = uses.map(|(stream, event)| (stream, Fence(event)));
        match (self.home.upgrade(), self.buffer.take()) {
            (Some(pool), Some(buffer)) => pool.adopt_behind(buffer.len(), buffer, fences),
            (_, _buffer) => fences.for_each(|(_, fence)| oarlock_gc::Fence::wait(&fence)),
        }
    }
}
