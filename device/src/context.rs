//! A pool of contexts: each a stream and whatever its user keeps with it, leased to one binding at a time.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Binding, Context, Device, Error, Event, Stream};

const HELD: &str = "a lease holds its context until it is dropped";

struct Entry<State> {
    state: State,
    own_stream: Stream,
    /// The id of the caller's stream that it was last leased for, if it is kept for such streams.
    kept_for: Option<u64>,
    /// The id of the stream that its latest work went to.
    served: u64,
    /// The end of its work when it was last returned or switched.
    work_end: Event,
}

impl<State> Drop for Entry<State> {
    fn drop(&mut self) {
        // The state may own buffers that queued work uses.
        self.work_end.wait_quietly();
    }
}

type Create<State> = dyn Fn(&Device) -> Result<State, Error> + Send + Sync;

/// Contexts that hold a `State` each, such as library handles and a workspace.
///
/// It grows to the most that were ever leased at once, plus [a few](Self::external_limit) for callers' streams.
/// Dropping it waits for their work.
pub struct ContextPool<State> {
    create: Box<Create<State>>,
    external_limit: usize,
    generations: AtomicU64,
    /// The most recently returned comes last.
    #[allow(clippy::vec_box)]
    idle: Mutex<Vec<Box<Entry<State>>>>,
}

/// The exclusive use of a context. Dropping it returns the context behind an event on its stream.
pub(crate) struct Lease<'a, State> {
    pool: &'a ContextPool<State>,
    entry: Option<Box<Entry<State>>>,
    /// The caller's stream that its work goes to, unless that goes to its own.
    guest: Option<Stream>,
}

impl<State> ContextPool<State> {
    /// A pool with no contexts yet. `create` makes the state of each new one.
    pub fn new(create: impl Fn(&Device) -> Result<State, Error> + Send + Sync + 'static) -> Self {
        Self { create: Box::new(create), external_limit: 4, generations: AtomicU64::new(0), idle: Mutex::default() }
    }

    /// How many contexts of a device may lie waiting for callers' streams to catch up: 4 by default, and at least 1.
    /// Past that, a new stream takes over the one that was returned first, and its work waits behind that one's.
    #[must_use]
    pub fn external_limit(self, contexts: usize) -> Self {
        Self { external_limit: contexts.max(1), ..self }
    }

    /// A binding that has leased nothing yet.
    pub fn bind(&self) -> Binding<'_, State> {
        Binding::new(self)
    }

    /// The number of contexts that are not leased.
    pub fn idle_count(&self) -> usize {
        self.idle().len()
    }

    /// Visits the state of each context that is not leased, with the event at which its work ends, as to free its
    /// memory. `visit` must not use the pool.
    pub fn for_each_idle(&self, mut visit: impl FnMut(&mut State, &Event)) {
        self.idle().iter_mut().for_each(|entry| visit(&mut entry.state, &entry.work_end));
    }

    #[allow(clippy::vec_box)]
    fn idle(&self) -> MutexGuard<'_, Vec<Box<Entry<State>>>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn next_generation(&self) -> u64 {
        self.generations.fetch_add(1, Ordering::Relaxed)
    }

    /// An idle context for a caller's stream of this id, or for its own stream.
    ///
    /// The best is the one that is kept for the same stream, since the stream itself orders the new work after the old.
    /// A caller's stream may also take over another caller's context: one whose work has ended, or, once the limit is
    /// reached, the oldest.
    fn take_idle(&self, device: &Device, guest: Option<u64>) -> Option<Box<Entry<State>>> {
        let mut idle = self.idle();
        let of_device = (0..idle.len()).filter(|&position| idle[position].own_stream.device() == device);
        let mut found = of_device.clone().rfind(|&position| idle[position].kept_for == guest);
        if found.is_none() && guest.is_some() {
            let mut external = of_device.filter(|&position| idle[position].kept_for.is_some());
            found = external.clone().rfind(|&position| idle[position].work_end.is_complete());
            if found.is_none() && external.clone().count() >= self.external_limit {
                found = external.next();
            }
        }
        Some(idle.remove(found?))
    }

    /// Leases a context whose work goes to `guest`, or else to its own stream.
    pub(crate) fn lease(&self, device: &Device, guest: Option<&Stream>) -> Result<Lease<'_, State>, Error> {
        let id = guest.map(Stream::id);
        let mut entry = match self.take_idle(device, id) {
            Some(entry) => entry,
            None => {
                let own_stream = device.create_stream()?;
                let state = (self.create)(device)?;
                Box::new(Entry { state, served: own_stream.id(), own_stream, kept_for: id, work_end: Event::default() })
            }
        };
        entry.kept_for = id;
        entry.serve(guest)?;
        Ok(Lease { pool: self, entry: Some(entry), guest: guest.cloned() })
    }
}

impl<State> Entry<State> {
    /// Makes `guest`, or else its own stream, the one that its work goes to, after its work on any other.
    ///
    /// Every change of a context's stream comes here: within one lease, and from one lease to the next.
    fn serve(&mut self, guest: Option<&Stream>) -> Result<(), Error> {
        let stream = guest.unwrap_or(&self.own_stream);
        if stream.id() != self.served {
            stream.wait(&self.work_end)?;
            self.served = stream.id();
        }
        Ok(())
    }
}

impl<State> Lease<'_, State> {
    /// The stream that work goes to now.
    pub fn stream(&self) -> &Stream {
        self.guest.as_ref().unwrap_or(&self.entry.as_ref().expect(HELD).own_stream)
    }

    /// Sends its work to `stream` from now on, after the work so far. A failure leaves it on the stream that it was on.
    pub fn switch(&mut self, stream: &Stream) -> Result<(), Error> {
        if self.stream().is_same(stream) {
            return Ok(());
        }
        let work_end = self.stream().record()?;
        let entry = self.entry.as_mut().expect(HELD);
        let guest = if stream.id() == entry.own_stream.id() { None } else { Some(stream) };
        entry.work_end = work_end;
        entry.serve(guest)?;
        self.guest = guest.cloned();
        Ok(())
    }

    pub fn context(&mut self) -> Context<'_, State> {
        let Entry { state, own_stream, .. } = &mut **self.entry.as_mut().expect(HELD);
        Context { stream: self.guest.as_ref().unwrap_or(own_stream), own_stream, state }
    }
}

impl<State> Drop for Lease<'_, State> {
    fn drop(&mut self) {
        // A context whose stream has failed, or that a panic interrupted, is not used again.
        let Ok(event) = self.stream().record() else { return };
        let mut entry = self.entry.take().expect(HELD);
        entry.work_end = event;
        if !std::thread::panicking() {
            self.pool.idle().push(entry);
        }
    }
}

impl<State> fmt::Debug for ContextPool<State> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ContextPool").field("idle", &self.idle_count()).finish_non_exhaustive()
    }
}
