//! The buffer of a tensor that has left the executor, or never was in it.

use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use oarlock_device::{Buffer, Event, Stream};
use oarlock_gc::StreamId;

use super::{Fence, Lease, Pool, Prefix};
use crate::base::threads::lock;

/// A result's buffer is no part of the budget, but is offered back to its pool when it is dropped: fresh pages from the
/// system cost more than many a small model's run.
pub(crate) struct TensorBuffer {
    buffer: OnceLock<Buffer>,
    /// The part of a cache that the elements are, until they are first read and so copied to a buffer.
    source: Mutex<Option<Prefix>>,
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

    /// A part of a cache on the host, which is copied only if it is ever read.
    pub fn deferred(prefix: Prefix) -> Self {
        Self::of(OnceLock::new(), Some(prefix))
    }

    fn of(buffer: OnceLock<Buffer>, source: Option<Prefix>) -> Self {
        let source = Mutex::new(source);
        Self { buffer, source, home: Weak::new(), ready: Event::default(), uses: Mutex::default(), is_foreign: false }
    }

    /// Makes it ready when the work that is on `stream` now has ended.
    pub fn written_on(mut self, stream: &Stream) -> Result<Self, oarlock_device::Error> {
        self.ready = stream.record()?;
        self.uses = Mutex::new(vec![Use { stream: stream.id(), end: self.ready.clone() }]);
        Ok(self)
    }

    /// # Panics
    /// If it was [deferred](Self::deferred), and the system has no memory for the copy.
    pub fn buffer(&self) -> &Buffer {
        self.buffer.get_or_init(|| {
            let mut source = lock(&self.source);
            let gathered = source.as_ref().expect("there is a buffer or a source").gather();
            let buffer = gathered.unwrap_or_else(|cause| panic!("cannot copy a cache: {cause}"));
            *source = None;
            buffer
        })
    }

    pub fn buffer_mut(&mut self) -> &mut Buffer {
        self.buffer();
        self.buffer.get_mut().expect("the buffer has just been made")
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
        Self::of(buffer.into(), None)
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
