//! The buffer of a tensor that has left the executor, or never was in it.

use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use oarlock_device::{Buffer, Event, Stream};

use super::{End, Fence, Lease, Pool, Prefix, Verdicts};
use crate::base::threads::lock;

/// A result's buffer is no part of the budget, but is offered back to its pool when it is dropped: fresh pages from the
/// system cost more than many a small model's run.
pub(crate) struct TensorBuffer {
    buffer: OnceLock<Buffer>,
    /// The part of a cache that the elements are, until they are first read and so copied to a buffer.
    source: Mutex<Option<Prefix>>,
    home: Weak<Pool>,
    ready: Event,
    /// Those of the queued runs that the elements come from, if any may yet fail.
    verdicts: OnceLock<Verdicts>,
    /// When each stream that may still be using it is done.
    uses: Mutex<Vec<End>>,
    /// Whether another library owns the memory, and so decides when it is used again.
    is_foreign: bool,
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
        Self {
            buffer,
            source,
            home: Weak::new(),
            ready: Event::default(),
            verdicts: OnceLock::new(),
            uses: Mutex::default(),
            is_foreign: false,
        }
    }

    /// Makes it ready when the work that is on `stream` now has ended.
    pub fn written_on(mut self, stream: &Stream) -> Result<Self, oarlock_device::Error> {
        self.ready = stream.record()?;
        self.uses = Mutex::new(vec![End::at(self.ready.clone(), stream)]);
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

    pub fn is_on_device(&self) -> bool {
        self.buffer.get().is_some_and(|buffer| !buffer.device().is_host())
    }

    pub fn ready(&self) -> &Event {
        &self.ready
    }

    pub fn verdicts(&self) -> Option<&Verdicts> {
        self.verdicts.get()
    }

    /// Makes a new result depend on these.
    pub fn set_verdicts(&self, verdicts: &Verdicts) {
        self.verdicts.get_or_init(|| verdicts.clone());
    }

    /// Keeps the buffer from being reused until the work that is on `stream` now has ended.
    pub fn note_use(&self, stream: &Stream) -> Result<(), oarlock_device::Error> {
        if !self.is_foreign {
            // Recorded under the lock, so that a stream's later event is never replaced by an earlier one.
            let mut uses = lock(&self.uses);
            self.add_use(&mut uses, End::at(stream.record()?, stream));
        }
        Ok(())
    }

    /// Keeps the buffer from being reused until the end of a run, which has queued all its work on it and has not ended yet.
    pub fn note_use_until(&self, end: End) {
        if !self.is_foreign {
            self.add_use(&mut lock(&self.uses), end);
        }
    }

    fn add_use(&self, uses: &mut Vec<End>, end: End) {
        let addresses = self.buffer().addresses();
        uses.retain(|earlier| earlier.stream_id() != end.stream_id() && !earlier.is_done_with(addresses.clone()));
        uses.push(end);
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
            let fences = uses.map(|end| (end.stream_id(), Fence { end, addresses: addresses.clone() }));
            return pool.adopt_behind(buffer.len(), buffer, fences);
        }
        // The buffer is freed after this, so the work that uses it must have ended.
        uses.for_each(|end| end.wait());
    }
}
