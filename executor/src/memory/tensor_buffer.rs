//! The buffer of a tensor that has left the executor, or never was in it.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use oarlock_device::{Buffer, Event, Stream};
use oarlock_gc::StreamId;

use super::{Fence, Lease, Pool};
use crate::base::threads::lock;

/// A result's buffer is no part of the budget, but is offered back to its pool when it is dropped: fresh pages from the
/// system cost more than many a small model's run.
pub(crate) struct TensorBuffer {
    buffer: Option<Buffer>,
    home: Weak<Pool>,
    ready: Event,
    uses: Mutex<Vec<Use>>,
    /// Whether another library owns the memory, and so decides when it is used again.
    is_foreign: bool,
}

/// A stream that may still be using a buffer, and when it is done.
struct Use {
    stream: StreamId,
    end: Event,
}

impl TensorBuffer {
    /// Takes a buffer out of a pool.
    pub fn lent(lease: Lease, home: &Arc<Pool>) -> Self {
        let mut lent = Self::from(lease.detach());
        lent.home = Arc::downgrade(home);
        lent
    }

    /// Holds a buffer that [borrows](oarlock_device::Device::borrow_memory) another library's memory.
    pub fn foreign(buffer: Buffer) -> Self {
        let mut foreign = Self::from(buffer);
        foreign.is_foreign = true;
        foreign
    }

    /// Makes it ready when the work that is on `stream` now has ended.
    pub fn written_on(mut self, stream: &Stream) -> Result<Self, oarlock_device::Error> {
        self.ready = stream.record()?;
        self.uses = Mutex::new(vec![Use { stream: stream.id(), end: self.ready.clone() }]);
        Ok(self)
    }

    pub fn buffer(&self) -> &Buffer {
        self.buffer.as_ref().expect("the buffer is held until this is dropped")
    }

    pub fn buffer_mut(&mut self) -> &mut Buffer {
        self.buffer.as_mut().expect("the buffer is held until this is dropped")
    }

    pub fn ready(&self) -> &Event {
        &self.ready
    }

    /// Keeps the buffer from being reused until the work that is on `stream` now has ended.
    pub fn note_use(&self, stream: &Stream) -> Result<(), oarlock_device::Error> {
        if self.is_foreign {
            return Ok(());
        }
        // Recorded under the lock, so that a stream's later event is never replaced by an earlier one.
        let mut uses = lock(&self.uses);
        let event = stream.record()?;
        uses.retain(|earlier| earlier.stream != stream.id() && !earlier.end.is_done_with(self.buffer().addresses()));
        uses.push(Use { stream: stream.id(), end: event });
        Ok(())
    }
}

impl From<Buffer> for TensorBuffer {
    fn from(buffer: Buffer) -> Self {
        Self {
            buffer: Some(buffer),
            home: Weak::new(),
            ready: Event::default(),
            uses: Mutex::default(),
            is_foreign: false,
        }
    }
}

impl Drop for TensorBuffer {
    fn drop(&mut self) {
        let uses = self.uses.get_mut().unwrap_or_else(PoisonError::into_inner).drain(..);
        if let Some(pool) = self.home.upgrade()
            && let Some(buffer) = self.buffer.take()
        {
            let addresses = buffer.addresses();
            let fences = uses.map(|used| (used.stream, Fence { event: used.end, addresses: addresses.clone() }));
            return pool.adopt_behind(buffer.len(), buffer, fences);
        }
        // The buffer is freed after this, so the work that uses it must have ended. Work that has failed has ended too.
        for used in uses {
            let _ = used.end.synchronize();
        }
    }
}
