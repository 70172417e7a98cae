//! Runs the threads' hand-off under `loom`, which tries the orders and the stale reads that the memory model allows.

#![allow(unsafe_code)]

#[path = "../src/team/hand_off.rs"]
#[allow(dead_code)]
mod hand_off;

mod threads {
    pub use loom::cell::UnsafeCell;
    pub use loom::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

    pub struct ThreadPool(pub usize);

    impl ThreadPool {
        pub fn current_num_threads(&self) -> usize {
            self.0
        }

        pub fn spawn(&self, work: impl FnOnce() + 'static) {
            loom::thread::spawn(work);
        }
    }

    /// A worker leaves after its second pause, so that leaving is raced against every other step.
    #[derive(Default)]
    pub struct Idle(usize);

    impl Idle {
        pub fn is_long(&self) -> bool {
            self.0 > 1
        }

        pub fn pause(&mut self) {
            self.0 += 1;
            loom::thread::yield_now();
        }
    }
}

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use hand_off::{Crew, Team};
use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicBool, AtomicUsize};

/// Memory like an arena's, with no ordering of its own. Two accesses that race fail the test.
struct Plain(UnsafeCell<usize>);

// SAFETY: `loom` runs one thread at a time, and reports any race.
unsafe impl Sync for Plain {}

impl Plain {
    /// Adds one, and gives the count before.
    fn count(&self) -> usize {
        // SAFETY: `loom` runs one thread at a time, so nothing else uses the cell during this call.
        self.0.with_mut(|count| unsafe { count.replace(*count + 1) })
    }
}

fn model(workers: usize, preemptions: usize, scenario: fn(&mut Team, &[Plain; 2])) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(preemptions));
    builder.check(move || {
        let mut team = Team::new(Some(Arc::new(threads::ThreadPool(workers))));
        scenario(&mut team, &[0, 0].map(|zero| Plain(UnsafeCell::new(zero))));
    });
}

/// Each chunk takes the cell that the other had on the turn before.
fn turn(crew: Crew<'_>, cells: &[Plain; 2], number: usize) {
    crew.parallel_for(2, |chunk, _| assert_eq!(cells[(chunk + number) % 2].count(), number));
}

#[test]
fn a_loop_sees_all_that_the_one_before_wrote() {
    model(1, 2, |team, cells| {
        team.lead(|crew| (0..2).for_each(|number| turn(crew, cells, number)));
        assert_eq!(cells.each_ref().map(Plain::count), [2, 2]);
    });
}

#[test]
fn a_worker_that_outlives_its_run_does_no_harm_to_the_next() {
    model(1, 2, |team, cells| {
        (0..2).for_each(|number| team.lead(|crew| turn(crew, cells, number)));
        assert_eq!(cells.each_ref().map(Plain::count), [2, 2]);
    });
}

#[test]
fn two_workers_never_take_one_chunk() {
    model(2, 2, |team, cells| {
        team.lead(|crew| crew.parallel_for(3, |chunk, _| _ = cells.get(chunk).map(Plain::count)));
        assert_eq!(cells.each_ref().map(Plain::count), [1, 1]);
    });
}

/// Whichever thread comes first does a piece of work, while the other has nothing to do.
#[test]
fn the_leader_sees_all_that_those_who_cooperated_wrote() {
    model(1, 1, |team, cells| {
        let is_taken = AtomicBool::new(false);
        let ended = AtomicUsize::new(0);
        let step = |_: Crew<'_>| {
            if !is_taken.swap(true, Relaxed) {
                cells[0].count();
                ended.store(1, Release);
                // Only the end of the call orders this before the leader's look.
                cells[1].count();
            }
            if ended.load(Acquire) == 1 { None } else { Some(false) }
        };
        team.lead(|crew| crew.cooperate(2, step));
        assert_eq!(cells.each_ref().map(Plain::count), [1, 1]);
    });
}
