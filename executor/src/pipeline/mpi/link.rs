//! Messages between ranks. MPI's blocking calls spin, so every transfer is started and then polled, with pauses.

use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use mpi::point_to_point::Status;
use mpi::request::{Request, Scope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Destination, Equivalence, Source};

use crate::base::threads::lock;
use crate::{Cancellation, Error};

/// MPI counts in 32 bits, so bytes travel in pieces. Small ones also let two transfers of one rank take turns.
const PIECE: usize = 4 << 20;

pub(super) struct Link {
    pub rank: usize,
    pub ranks: usize,
    /// Whether MPI may still be called. Holding it keeps one thread in MPI at a time.
    is_open: Mutex<bool>,
    watches: Mutex<Vec<Arc<Watch>>>,
}

/// Pauses for a share of the time that has been waited, so that a wait costs little and ends not much late.
struct Patience {
    since: Instant,
    /// For this long it only yields. Without single-copy transfers, bytes move only while both ranks poll.
    eager: Duration,
}

impl Patience {
    fn new(eager: Duration) -> Self {
        Self { since: Instant::now(), eager }
    }

    fn pause(&self) {
        match self.since.elapsed() {
            waited if waited < self.eager => std::thread::yield_now(),
            waited => std::thread::sleep((waited / 16).clamp(Duration::from_micros(20), Duration::from_millis(1))),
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
            watches: Mutex::default(),
        }
    }

    fn call<T>(&self, call: impl FnOnce(&SimpleCommunicator) -> T) -> T {
        let is_open = lock(&self.is_open);
        if !*is_open {
            drop(is_open);
            self.abort("a pipeline was run after its MPI job had ended");
        }
        call(&SimpleCommunicator::world())
    }

    /// Ends the job if the watch fails while `transfer` waits for another rank.
    pub fn watching<T>(&self, watch: Watch, transfer: impl FnOnce() -> T) -> T {
        let watch = Arc::new(watch);
        lock(&self.watches).push(watch.clone());
        let result = transfer();
        lock(&self.watches).retain(|other| !Arc::ptr_eq(other, &watch));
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
        let is_open = lock(&self.is_open);
        if *is_open { SimpleCommunicator::world().abort(1) } else { std::process::exit(1) }
    }

    fn finish<'a, D: ?Sized>(&self, mut request: Request<'a, D, impl Scope<'a>>, eager: Duration) {
        let patience = Patience::new(eager);
        while let Err(pending) = self.call(|_| request.test()) {
            request = pending;
            // A transfer that has begun cannot be called off, so giving up ends the job.
            if let Some(error) = lock(&self.watches).iter().find_map(|watch| watch.check().err()) {
                self.abort(error);
            }
            patience.pause();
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
        let patience = Patience::new(Duration::ZERO);
        loop {
            let count = |status: Status| status.count(u64::equivalent_datatype()) as usize;
            if let Some(count) = self.call(|world| world.process_at_rank(from as i32).immediate_probe().map(count)) {
                let mut words = vec![0_u64; count];
                mpi::request::scope(|scope| {
                    let request = self
                        .call(|world| world.process_at_rank(from as i32).immediate_receive_into(scope, &mut words[..]));
                    self.finish(request, Duration::ZERO);
                });
                return Ok(words);
            }
            goes_on()?;
            patience.pause();
        }
    }

    pub fn send_bytes(&self, to: usize, bytes: &[u8]) {
        for piece in bytes.chunks(PIECE) {
            mpi::request::scope(|scope| {
                let request = self.call(|world| world.process_at_rank(to as i32).immediate_send(scope, piece));
                self.finish(request, Duration::from_millis(1));
            });
        }
    }

    pub fn receive_bytes(&self, from: usize, bytes: &mut [u8]) {
        for piece in bytes.chunks_mut(PIECE) {
            mpi::request::scope(|scope| {
                let request =
                    self.call(|world| world.process_at_rank(from as i32).immediate_receive_into(scope, piece));
                self.finish(request, Duration::from_millis(1));
            });
        }
    }
}

/// When to stop waiting for another rank.
pub struct Watch {
    pub deadline: Option<(Instant, Duration)>,
    pub stop: Cancellation,
    /// What to say of that rank if the deadline passes.
    pub silence: String,
}

impl Watch {
    pub fn check(&self) -> Result<(), Error> {
        /// A stage that is late has this long to say so itself.
        const GRACE: Duration = Duration::from_secs(1);
        match self.deadline {
            Some((end, limit)) if Instant::now() - end > GRACE => Err(Error::timed_out(limit).with_line(&self.silence)),
            _ if self.stop.is_cancelled() => Err(Error::cancelled()),
            _ => Ok(()),
        }
    }
}
