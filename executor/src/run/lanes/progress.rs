//! How far each lane has come, and which thread runs it.
//!
//! No lane belongs to a thread. A thread looks for a lane whose next stretch has nothing left to wait for, claims it, runs
//! its stretches until one must wait, and lets it go. So no thread ever blocks, and the caller can finish every lane
//! alone if no worker comes.
//!
//! Two pairs of atomic operations order the arena's bytes. A stretch's end is a release of its lane's count, which those
//! that wait for it acquire. And letting a lane go is a release, which the next thread to claim it acquires. The atomics
//! come from the parent module, so that the tests can put a model checker's in their place.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, PoisonError};

use index_vec::{IndexSlice, IndexVec};

use super::{AtomicBool, AtomicUsize};
use crate::base::threads::lock;
use crate::specialize::{LaneId, Stretch};

/// It has two cache lines to itself, as processors fetch lines in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Cursor {
    /// Whether a thread is running the lane.
    is_claimed: AtomicBool,
    /// How many of its stretches have ended.
    ended: AtomicUsize,
}

/// A cursor for each lane. It is kept from run to run, so that a run allocates nothing.
#[derive(Default)]
pub(crate) struct Cursors(IndexVec<LaneId, Cursor>);

/// One run of some lanes, which the run's threads share.
pub(crate) struct Progress<'a, E> {
    lanes: &'a IndexSlice<LaneId, [Vec<Stretch>]>,
    cursors: &'a IndexSlice<LaneId, [Cursor]>,
    is_stopped: AtomicBool,
    first_failure: Mutex<Option<E>>,
}

impl Cursors {
    pub fn start<'a, E>(&'a mut self, lanes: &'a IndexSlice<LaneId, [Vec<Stretch>]>) -> Progress<'a, E> {
        self.0.clear();
        self.0.raw.resize_with(lanes.len(), Cursor::default);
        Progress { lanes, cursors: &self.0, is_stopped: AtomicBool::new(false), first_failure: Mutex::new(None) }
    }
}

/// Stops the other threads, which would otherwise wait for ever for the lane of one that has panicked.
struct StopOnPanic<'a>(&'a AtomicBool);

impl Drop for StopOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.store(true, Relaxed);
        }
    }
}

impl<E> Progress<'_, E> {
    /// Runs what is ready on each lane, and says whether anything was. Threads start at different lanes, by their number.
    pub fn take_turn(&self, thread: usize, run: impl Fn(&Stretch) -> Result<(), E>) -> bool {
        let _stop = StopOnPanic(&self.is_stopped);
        let mut has_progressed = false;
        for turn in 0..self.lanes.len() {
            let lane = LaneId::new((thread + turn) % self.lanes.len());
            if self.claim(lane) {
                has_progressed |= self.run_lane(lane, &run);
                self.cursors[lane].is_claimed.store(false, Release);
            }
        }
        has_progressed
    }

    /// Stops all lanes if `check` fails or panics.
    pub fn stop_unless(&self, check: impl FnOnce() -> Result<(), E>) {
        let _stop = StopOnPanic(&self.is_stopped);
        if let Err(failure) = check() {
            self.fail(failure);
        }
    }

    /// Whether every lane has ended, or the run has been stopped.
    pub fn is_over(&self) -> bool {
        let has_ended = |lane: LaneId| self.cursors[lane].ended.load(Acquire) == self.lanes[lane].len();
        self.lanes.indices().all(has_ended) || self.is_stopped.load(Relaxed)
    }

    /// The first failure, if there was one.
    pub fn finish(self) -> Result<(), E> {
        match self.first_failure.into_inner().unwrap_or_else(PoisonError::into_inner) {
            Some(failure) => Err(failure),
            None => Ok(()),
        }
    }

    fn fail(&self, failure: E) {
        lock(&self.first_failure).get_or_insert(failure);
        self.is_stopped.store(true, Relaxed);
    }

    /// A lane's next stretch, if it has one with nothing left to wait for.
    fn ready_stretch(&self, lane: LaneId) -> Option<&Stretch> {
        let stretch = self.lanes[lane].get(self.cursors[lane].ended.load(Acquire))?;
        let is_ready = stretch.waits.iter().all(|wait| self.cursors[wait.lane].ended.load(Acquire) >= wait.ended);
        if is_ready { Some(stretch) } else { None }
    }

    /// It only reads until it is likely to succeed, so that idle threads do not take the cursor's line from a busy one.
    fn claim(&self, lane: LaneId) -> bool {
        let is_claimed = &self.cursors[lane].is_claimed;
        !is_claimed.load(Relaxed)
            && self.ready_stretch(lane).is_some()
            && is_claimed.compare_exchange(false, true, Acquire, Relaxed).is_ok()
    }

    /// Runs a claimed lane for as long as it is ready, and says whether any stretch has ended.
    fn run_lane(&self, lane: LaneId, run: &impl Fn(&Stretch) -> Result<(), E>) -> bool {
        let mut has_progressed = false;
        while let Some(stretch) = self.ready_stretch(lane)
            && !self.is_stopped.load(Relaxed)
        {
            if let Err(failure) = run(stretch) {
                self.fail(failure);
                break;
            }
            self.cursors[lane].ended.fetch_add(1, Release);
            has_progressed = true;
        }
        has_progressed
    }
}
