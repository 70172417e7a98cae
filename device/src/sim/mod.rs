//! A device that needs no hardware, and finds the mistakes that a GPU would hide.
//!
//! It has its own memory, at addresses that the host cannot use. Work is really deferred: nothing runs until the host
//! waits, polls or fills the queues, and then the streams are interleaved in an order drawn from the seed.
//!
//! Each piece of [work](crate::Work) declares the bytes that it reads and writes, and vector clocks judge it as it is
//! queued. So a [`Fault`] is found whether or not this seed's order would have made it matter. All host threads share one
//! clock: what one has waited for counts as ended for the others too.
//!
//! ```
//! use oarlock_device::{Work, sim::Simulator};
//!
//! let simulator = Simulator::new(7);
//! let device = simulator.device();
//! let first = device.create_stream()?;
//! let second = device.create_stream()?;
//! let mut buffer = device.allocate(4)?;
//!
//! first.fill(&mut buffer, 1)?;
//! let check = Work::new("check", |inputs, _| assert_eq!(inputs[0], [1, 1])).reads(buffer.slice(2..)?);
//! assert_eq!(
//!     second.launch(check.clone()).unwrap_err().to_string(),
//!     "race at offset 2 of a buffer: check on stream 1 reads bytes that a fill on stream 0 writes, \
//!      and neither is ordered before the other",
//! );
//!
//! second.wait(&first.record()?)?;
//! second.launch(check)?;
//! second.synchronize()?;
//! # Ok::<(), oarlock_device::Error>(())
//! ```
//!
//! # Polls
//!
//! A poll that says "complete" orders all later work after the event, and so could hide a wait that is missing. Here it
//! does not, on any seed.
//!
//! - [`Event::is_complete`](crate::Event::is_complete) says no for as long as it can. It says yes if the host has waited
//!   for that work already, or once it has been asked 100 times. Those must be in a row, with no work queued in between,
//!   until 1,024 later pieces of work have been queued. A yes can be relied on for everything.
//! - [`Event::is_done_with`](crate::Event::is_done_with) is for pools. It says yes as soon as the work has run, and that
//!   can be relied on only for the memory that it was asked about.

mod backend;
mod calls;
mod clock;
mod engine;
mod memory;
mod shadow;

use crate::{Device, Place};
use backend::Simulated;

/// A mistake in the work that was queued, with the names of the work involved.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Fault {
    /// Two pieces of work touch the same bytes, at least one writes them, and nothing orders the two.
    /// The streams are given by their [ids](crate::Stream::id), and `offset` is that of a byte that both touch.
    #[error(
        "race at offset {offset} of a buffer: {later} on stream {later_stream} {} bytes that {earlier} on stream \
         {earlier_stream} {}, and neither is ordered before the other",
        verb(*later_writes),
        verb(*earlier_writes)
    )]
    #[non_exhaustive]
    Race {
        earlier: String,
        earlier_stream: u64,
        earlier_writes: bool,
        later: String,
        later_stream: u64,
        later_writes: bool,
        offset: usize,
    },
    /// A buffer was freed before `user` was known to have ended.
    #[error("use after free: a buffer was freed while {user} may still be using it")]
    #[non_exhaustive]
    FreedInUse { user: String },
    /// `user` was queued on bytes that had been freed. Only the latest frees remember their last user.
    #[error(
        "use after free: {user} uses a buffer that was freed after {}",
        last_user.as_deref().unwrap_or("earlier work")
    )]
    #[non_exhaustive]
    UseAfterFree { user: String, last_user: Option<String> },
    /// `user` reaches outside any one buffer.
    #[error("{user} reaches outside its buffer")]
    #[non_exhaustive]
    OutOfBounds { user: String },
    /// `reader` reads a byte that nothing has written.
    #[error("{reader} reads unwritten memory, at offset {offset} of its buffer")]
    #[non_exhaustive]
    Unwritten { reader: String, offset: usize },
    /// `reader` reads a byte that was [marked dead](crate::Stream::mark_dead) after `writer` wrote it.
    #[error("{reader} reads dead bytes, which {writer} left at offset {offset} of its buffer")]
    #[non_exhaustive]
    Dead { reader: String, writer: String, offset: usize },
    /// A capture ended, and its first stream had not waited for all the work of this other one.
    #[error("stream {stream} took part in a capture, and was not joined before its end")]
    #[non_exhaustive]
    Unjoined { stream: u64 },
    /// A call was made that a [capture](crate::Stream::capture) does not allow. The capture then gives no graph.
    #[error("{call} is not allowed during a capture")]
    #[non_exhaustive]
    ForbiddenInCapture { call: &'static str },
}

fn verb(writes: bool) -> &'static str {
    if writes { "writes" } else { "reads" }
}

/// Something that the simulated device counts, and can be told to [get wrong](Simulator::inject).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Call {
    /// An allocation. An injected one finds no memory.
    Allocate,
    /// A kernel, a copy or a fill, in a graph too. An injected one fails as it is queued.
    Launch,
    /// A stream waits for an event. An injected one is ignored, as if the program had left it out.
    Wait,
    /// An event is recorded. An injected one is complete at once, as if the program had left it out.
    Record,
    /// The host blocks until an event is complete. An injected one does not.
    Synchronize,
    /// A graph is launched. An injected one fails as it is queued.
    LaunchGraph,
}

/// What a simulated device holds at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// The bytes of its buffers.
    pub bytes: usize,
    /// How many of those have been written, and then [marked dead](crate::Stream::mark_dead).
    pub dead_bytes: usize,
    /// Its streams, those that graphs keep included.
    pub streams: usize,
    /// Its events.
    pub events: usize,
    /// Its graphs.
    pub graphs: usize,
    /// The kernels and copies that have yet to run.
    pub queued: usize,
}

/// A simulated device, with the means to watch it and to make it fail. Clones are the same device.
#[derive(Clone, Debug)]
pub struct Simulator(Device);

impl Simulator {
    /// A new device, whose order of work is drawn from `seed`.
    pub fn new(seed: u64) -> Self {
        Self(Device::over(Simulated::new(seed)))
    }

    /// The simulator behind a device, if it is simulated.
    pub fn of(device: &Device) -> Option<Self> {
        (device.place() == Place::Sim).then(|| Self(device.clone()))
    }

    /// The device.
    pub fn device(&self) -> &Device {
        &self.0
    }

    fn backend(&self) -> &Simulated {
        self.0.backend().expect("the device is simulated")
    }

    /// Makes one call of this kind go wrong, after `after` more have gone right. `None` withdraws that.
    pub fn inject(&self, call: Call, after: Option<u64>) {
        self.backend().with(|engine| engine.inject(call, after));
    }

    /// How many calls of this kind there have been.
    pub fn count(&self, call: Call) -> u64 {
        self.backend().with(|engine| engine.calls.count(call))
    }

    /// Takes the faults found so far, up to the first hundred. Each was also an error of the call that made it or, if
    /// that was a drop or a poll, of the next synchronisation or the end of its capture.
    pub fn take_faults(&self) -> Vec<Fault> {
        self.backend().with(engine::Engine::take_faults)
    }

    /// What it holds now.
    pub fn statistics(&self) -> Statistics {
        self.backend().with(|engine| engine.statistics())
    }
}
