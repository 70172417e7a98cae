//! Runs lanes that wait for each other, on whichever threads turn up. `tests/hand_off.rs` checks this file against the
//! memory model.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, PoisonError};

use super::hand_off::Crew;
use super::threads::{AtomicBool, AtomicUsize};

/// Steps of a lane that run without a pause.
pub struct Stretch {
    /// Their positions in the plan.
    pub steps: Range<usize>,
    /// Other lanes, and how many of their stretches must have ended first.
    pub waits: Vec<(usize, usize)>,
}

#[derive(Default)]
#[repr(align(128))]
struct Cursor {
    /// Whether a thread is running the lane.
    claimed: AtomicBool,
    /// How many of its stretches have ended.
    ended: AtomicUsize,
}

/// How far each lane has come. It is kept from run to run, so that a run allocates nothing.
#[derive(Default)]
pub struct Cursors(Vec<Cursor>);

struct StopOnPanic<'a>(&'a AtomicBool);

impl Drop for StopOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.store(true, Relaxed);
        }
    }
}

impl Cursors {
    /// Calls `run` on each stretch's steps, until one fails. Any thread may run any lane, so one thread alone can finish
    /// them all. Whenever the caller has nothing to run, it asks `goes_on`.
    pub fn run<E: Send>(
        &mut self,
        lanes: &[Vec<Stretch>],
        crew: Crew<'_>,
        run: impl Fn(Range<usize>, Crew<'_>) -> Result<(), E> + Sync,
        goes_on: impl Fn() -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        self.0.clear();
        self.0.resize_with(lanes.len(), Cursor::default);
        let (cursors, stopped, failure) = (&self.0[..], AtomicBool::new(false), Mutex::new(None));
        let ready = |lane: usize| {
            let stretch = lanes[lane].get(cursors[lane].ended.load(Acquire))?;
            stretch.waits.iter().all(|&(other, count)| cursors[other].ended.load(Acquire) >= count).then_some(stretch)
        };
        let fail = |error| {
            failure.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
            stopped.store(true, Relaxed);
        };
        crew.cooperate(lanes.len(), |crew| {
            let (_stop, mut progressed) = (StopOnPanic(&stopped), false);
            for lane in (0..lanes.len()).map(|turn| (turn + crew.member()) % lanes.len()) {
                let cursor = &cursors[lane];
                let claim = || cursor.claimed.compare_exchange(false, true, Acquire, Relaxed).is_ok();
                if cursor.claimed.load(Relaxed) || ready(lane).is_none() || !claim() {
                    continue;
                }
                while let Some(stretch) = ready(lane).filter(|_| !stopped.load(Relaxed)) {
                    run(stretch.steps.clone(), crew).map_err(fail).ok()?;
                    cursor.ended.fetch_add(1, Release);
                    progressed = true;
                }
                cursor.claimed.store(false, Release);
            }
            if !progressed && crew.member() == 0 {
                goes_on().map_err(fail).ok()?;
            }
            let finished = cursors.iter().zip(lanes).all(|(cursor, lane)| cursor.ended.load(Acquire) == lane.len());
            (!finished && !stopped.load(Relaxed)).then_some(progressed)
        });
        failure.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(()), Err)
    }
}
