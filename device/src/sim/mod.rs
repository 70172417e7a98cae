//! A device that needs no hardware, and finds the mistakes that a GPU would hide.
//!
//! It has its own memory, at addresses that the host cannot use. Work is really deferred: nothing runs until the host
//! waits, polls or fills the queues, and then the streams are interleaved in an order drawn from the seed.
//!
//! Each piece of [`Work`] declares the bytes that it reads and writes, and vector clocks judge it as it is queued. So a
//! [`Fault`] is found whether or not this seed's order would have made it matter. All host threads share one clock:
//! what one has waited for counts as ended for the others too.
//!
//! ```
//! use oarlock_device::sim::{Simulator, Work};
//!
//! let simulator = Simulator::new(7);
//! let device = simulator.device();
//! let first = device.create_stream()?;
//! let second = device.create_stream()?;
//! let buffer = device.allocate(4)?;
//! let bytes = buffer.address()..buffer.address() + 4;
//!
//! simulator.launch(&first, Work::new("fill", |memory| memory.write(0).fill(1)).writes(bytes.clone()))?;
//! let check = Work::new("check", |memory| assert_eq!(memory.read(0), [1; 4])).reads(bytes);
//! let race = simulator.launch(&second, check.clone()).unwrap_err();
//! assert_eq!(race.to_string(), "race: check reads bytes that fill writes, and neither is ordered before the other");
//!
//! second.wait(&first.record()?)?;
//! simulator.launch(&second, check)?;
//! second.synchronize()?;
//! # Ok::<(), oarlock_device::Error>(())
//! ```

mod backend;
mod clock;
mod engine;
mod memory;
mod shadow;
mod work;

use std::any::Any;

pub use work::{Memory, Work};

use crate::{Device, Error, Place, Stream};
use backend::Simulated;

/// A mistake in the work that was queued, with the names of the work involved.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Fault {
    /// Two pieces of work touch the same bytes, at least one writes them, and nothing orders the two.
    #[error(
        "race: {later} {} bytes that {earlier} {}, and neither is ordered before the other",
        verb(*later_writes),
        verb(*earlier_writes)
    )]
    #[non_exhaustive]
    Race { earlier: String, earlier_writes: bool, later: String, later_writes: bool },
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
    /// The body of `work` panicked. The next synchronisation says so.
    #[error("{work} panicked")]
    #[non_exhaustive]
    Panicked { work: String },
    /// `user` reaches outside any one buffer.
    #[error("{user} reaches outside its buffer")]
    #[non_exhaustive]
    OutOfBounds { user: String },
    /// `reader` reads a byte that nothing has written.
    #[error("{reader} reads unwritten memory, at offset {offset} of its buffer")]
    #[non_exhaustive]
    Unwritten { reader: String, offset: usize },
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
    /// A kernel or a copy, in a graph too. An injected one fails as it is queued.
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
    /// Its streams, those that graphs keep included.
    pub streams: usize,
    /// Its events.
    pub events: usize,
    /// Its graphs.
    pub graphs: usize,
    /// The kernels and copies that have yet to run.
    pub queued: usize,
}

/// A simulated device, with the means to launch work on it and to watch it. Clones are the same device.
#[derive(Clone, Debug)]
pub struct Simulator(Device);

impl Simulator {
    /// A new device, whose order of work is drawn from `seed`.
    pub fn new(seed: u64) -> Self {
        Self(Device::over(Place::Sim, Some(Box::new(Simulated::new(seed)))))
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
        self.0.backend().and_then(|backend| (backend as &dyn Any).downcast_ref()).expect("the device is simulated")
    }

    /// Queues a kernel. One with a fault is refused, and changes nothing.
    pub fn launch(&self, stream: &Stream, work: Work) -> Result<(), Error> {
        self.0.check_owns("stream", stream.device())?;
        self.backend().with(|engine| engine.launch(stream.as_raw(), work))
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
    /// that was a drop or a panic, of the next synchronisation.
    pub fn take_faults(&self) -> Vec<Fault> {
        self.backend().with(engine::Engine::take_faults)
    }

    /// What it holds now.
    pub fn statistics(&self) -> Statistics {
        self.backend().with(|engine| engine.statistics())
    }
}
