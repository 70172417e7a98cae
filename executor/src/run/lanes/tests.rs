//! Runs lanes under `loom`, which tries the orders and the stale reads that the memory model allows.

#![allow(unsafe_code)]

#[path = "progress.rs"]
#[allow(clippy::duplicate_mod, dead_code)]
mod progress;

use std::rc::Rc;

use index_vec::IndexVec;
use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicBool, AtomicUsize};

use crate::specialize::{LaneId, StepId, Stretch, Wait};
use progress::{Cursors, Progress};

/// Memory like an arena's, with no ordering of its own. Two accesses that race fail the test.
#[derive(Default)]
struct Plain(UnsafeCell<usize>);

impl Plain {
    /// Adds one, and gives the count before.
    fn count(&self) -> usize {
        // SAFETY: `loom` runs one thread at a time, so nothing else uses the cell during this call.
        self.0.with_mut(|count| unsafe { count.replace(*count + 1) })
    }
}

/// Two lanes of two steps. Each lane first takes a cell of its own, then waits for the other lane and takes that one's.
fn crossed_lanes() -> IndexVec<LaneId, Vec<Stretch>> {
    let stretch = |step: usize, waits| Stretch { steps: StepId::new(step)..StepId::new(step + 1), waits };
    let lane = |own: usize| {
        let wait = Wait { lane: LaneId::new(1 - own), ended: 1 };
        vec![stretch(own, vec![]), stretch(2 + own, vec![wait])]
    };
    (0..2).map(lane).collect()
}

fn serve(progress: &Progress<'_, usize>, thread: usize, cells: &[Plain; 2], failing: Option<usize>) {
    let run = |stretch: &Stretch| {
        let step = stretch.steps.start.index();
        assert_eq!(cells[(step + step / 2) % 2].count(), step / 2);
        if failing == Some(step) { Err(step) } else { Ok(()) }
    };
    while !progress.is_over() {
        if !progress.take_turn(thread, run) {
            loom::thread::yield_now();
        }
    }
}

/// Runs the crossed lanes on two threads in every way, and shows each outcome and the cells' counts to `check`.
fn model(failing: Option<usize>, check: fn(Result<(), usize>, [usize; 2])) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(1));
    // The threads of `loom` cannot borrow.
    let lanes: &'static IndexVec<_, _> = Box::leak(Box::new(crossed_lanes()));
    builder.check(move || {
        let progress = Rc::new(Box::leak(Box::<Cursors>::default()).start(lanes));
        let cells = Rc::new(<[Plain; 2]>::default());
        let worker = loom::thread::spawn({
            let progress = progress.clone();
            let cells = cells.clone();
            move || serve(&progress, 1, &cells, failing)
        });
        serve(&progress, 0, &cells, failing);
        worker.join().unwrap();
        check(Rc::into_inner(progress).unwrap().finish(), cells.each_ref().map(Plain::count));
    });
}

#[test]
fn a_lane_sees_all_that_it_waited_for() {
    model(None, |outcome, counts| assert_eq!((outcome, counts), (Ok(()), [2, 2])));
}

#[test]
fn nothing_runs_that_waits_for_a_failed_step() {
    model(Some(1), |outcome, counts| assert_eq!((outcome, counts[1]), (Err(1), 1)));
}
