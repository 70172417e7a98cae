//! Messages between ranks. MPI's blocking calls spin, so every transfer is started and then polled, with pauses.

use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use mpi::point_to_point::Status;
use mpi::request::{Request, Scope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Destination, Equivalence, Source};

use crate::base::threads::lock;
use crate::run::Deadline;
use crate::{Cancellation, Error};

/// MPI counts in 32 bits, so bytes travel in pieces. Small ones also let two transfers of one rank take turns.
const MESSAGE_BYTES: usize = 4 << 20;
/// How long a transfer of bytes is polled without sleeping: about what one whole message takes on one machine.
const EAGER_FOR_BYTES: Duration = Duration::from_millis(1);

/// The tag of every message but a pulse. It is the one that MPI's sends have unless they are given another.
const DATA_TAG: mpi::Tag = 0;
pub const PULSE_TAG: mpi::Tag = 1;

pub(super) struct Link {
    pub rank: usize,
    pub ranks: usize,
    /// Whether MPI may still be called. Holding it keeps one thread in MPI at a time.
    is_open: Mutex<bool>,
    timeouts: Mutex<Vec<Arc<Timeout>>>,
}

/// Pauses for a share of the time that has been waited, so that a wait costs little and ends not much late.
struct Backoff {
    since: Instant,
    /// For this long it only yields. Without single-copy transfers, bytes move only while both ranks poll.
    eager: Duration,
}

impl Backoff {
    fn new(eager: Duration) -> Self {
        Self { since: Instant::now(), eager }
    }

    fn pause(&self) {
        /// A wait ends at most one part in this many late.
        const LATENESS_DIVISOR: u32 = 16;
        const SHORTEST_SLEEP: Duration = Duration::from_micros(20);
        const LONGEST_SLEEP: Duration = Duration::from_millis(1);
        let waited = self.since.elapsed();
        if waited < self.eager {
            std::thread::yield_now();
        } else {
            std::thread::sleep((waited / LATENESS_DIVISOR).clamp(SHORTEST_SLEEP, LONGEST_SLEEP));
        }
    }
}

impl Link {
    /// MPI has been initialised.
    pub fn new() -> Self {
        let world = SimpleCommunicator::world();
        Self {
            rank: world.rank() as usize,
            ranks: world.size() as usize,
            is_open: Mutex::new(true),
            timeouts: Mutex::default(),
        }
    }

    pub fn call<T>(&self, call: impl FnOnce(&SimpleCommunicator) -> T) -> T {
        let is_open = lock(&self.is_open);
        if !*is_open {
            drop(is_open);
            self.abort("a pipeline was run after its MPI job had ended");
        }
        call(&SimpleCommunicator::world())
    }

    /// Ends the job if the timeout fails while `transfer` waits for another rank.
    pub fn with_timeout<T>(&self, timeout: Timeout, transfer: impl FnOnce() -> T) -> T {
        let timeout = Arc::new(timeout);
        lock(&self.timeouts).push(timeout.clone());
        let result = transfer();
        lock(&self.timeouts).retain(|other| !Arc::ptr_eq(other, &timeout));
        result
    }

    /// No call reaches MPI after this.
    pub fn close(&self) {
        *lock(&self.is_open) = false;
    }

    /// Ends every rank. Unwinding instead would wait for ever in `MPI_Finalize`.
    pub fn abort(&self, message: impl std::fmt::Display) -> ! {
        // One write, so that ranks that fail together do not mix their lines.
        _ = std::io::stderr().write_all(format!("error: rank {}: {message}\n", self.rank).as_bytes());
        // MPI waits for the launcher to answer, which it never does if that cannot be reached.
        const MOST_WAIT: Duration = Duration::from_secs(5);
        _ = std::thread::Builder::new().spawn(|| {
            std::thread::sleep(MOST_WAIT);
            std::process::exit(1)
        });
        let is_open = lock(&self.is_open);
        if *is_open { SimpleCommunicator::world().abort(1) } else { std::process::exit(1) }
    }

    fn finish<'a, D: ?Sized>(&self, mut request: Request<'a, D, impl Scope<'a>>, eager: Duration) {
        let backoff = Backoff::new(eager);
        while let Err(pending) = self.call(|_| request.test()) {
            request = pending;
            // A transfer that has begun cannot be called off, so giving up ends the job.
            if let Some(error) = lock(&self.timeouts).iter().find_map(|timeout| timeout.check().err()) {
                self.abort(error);
            }
            backoff.pause();
        }
    }

    /// Returns only once the other rank has asked for the message, which is how its credits reach this one.
    pub fn send_words(&self, to: usize, words: &[u64]) {
        mpi::request::scope(|scope| {
            let request = self.call(|world| world.process_at_rank(to as i32).immediate_synchronous_send(scope, words));
            self.finish(request, Duration::ZERO);
        });
    }

    /// Waits for as long as `goes_on` allows.
    pub fn receive_words(&self, from: usize, goes_on: impl Fn() -> Result<(), Error>) -> Result<Vec<u64>, Error> {
        let backoff = Backoff::new(Duration::ZERO);
        loop {
            let count = |status: Status| status.count(u64::equivalent_datatype()) as usize;
            if let Some(count) =
                self.call(|world| world.process_at_rank(from as i32).immediate_probe_with_tag(DATA_TAG).map(count))
            {
                let mut words = vec![0_u64; count];
                mpi::request::scope(|scope| {
                    let request = self.call(|world| {
                        world.process_at_rank(from as i32).immediate_receive_into_with_tag(
                            scope,
                            &mut words[..],
                            DATA_TAG,
                        )
                    });
                    self.finish(request, Duration::ZERO);
                });
                return Ok(words);
            }
            goes_on()?;
            backoff.pause();
        }
    }

    pub fn send_bytes(&self, to: usize, bytes: &[u8]) {
        for piece in bytes.chunks(MESSAGE_BYTES) {
            mpi::request::scope(|scope| {
                let request = self.call(|world| world.process_at_rank(to as i32).immediate_send(scope, piece));
                self.finish(request, EAGER_FOR_BYTES);
            });
        }
    }

    pub fn receive_bytes(&self, from: usize, bytes: &mut [u8]) {
        for piece in bytes.chunks_mut(MESSAGE_BYTES) {
            mpi::request::scope(|scope| {
                let request = self.call(|world| {
                    world.process_at_rank(from as i32).immediate_receive_into_with_tag(scope, piece, DATA_TAG)
                });
                self.finish(request, EAGER_FOR_BYTES);
            });
        }
    }
}

/// When to stop waiting for another rank.
pub struct Timeout {
    pub deadline: Option<Deadline>,
    pub stop: Cancellation,
    /// What to say of that rank if the deadline passes.
    pub silence: String,
}

impl Timeout {
    pub fn check(&self) -> Result<(), Error> {
        /// A stage that is late has this long to say so itself.
        const GRACE: Duration = Duration::from_secs(1);
        if let Some(Deadline { start, limit }) = self.deadline
            && start.elapsed() > limit.saturating_add(GRACE)
        {
            return Err(Error::timed_out(limit).with_line(&self.silence));
        }
        if self.stop.is_cancelled() { Err(Error::cancelled()) } else { Ok(()) }
    }
}
