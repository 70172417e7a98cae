//! Runs the threads' hand-off under `loom`, which tries the orders and the stale reads that the memory model allows.

#![allow(unsafe_code)]

#[path = "../src/team/hand_off.rs"]
#[allow(dead_code)]
mod hand_off;
#[path = "../src/team/job.rs"]
mod job;
#[path = "../src/team/workers.rs"]
mod workers;

mod threads {
    use std::time::Duration;

    pub use loom::cell::UnsafeCell;
    pub use loom::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
    pub use loom::sync::{Condvar, Mutex};
    pub use loom::thread::{Builder, JoinHandle};

    /// A worker leaves after its first pause, so that leaving is raced against every other step.
    #[derive(Default)]
    pub struct Idle(bool);

    impl Idle {
        pub fn has_lasted(&self, _: Duration) -> bool {
            self.0
        }

        pub fn pause(&mut self) {
            self.0 = true;
            loom::thread::yield_now();
        }
    }
}

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use hand_off::{Crew, Team};
use job::{Helpers, Job};
use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicBool, AtomicUsize};
use workers::Workers;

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

/// Tries every order in which threads are preempted at most so often. `LOOM_MAX_PREEMPTIONS` overrides that.
fn explore(preemptions: usize, scenario: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(preemptions));
    builder.check(scenario);
}

fn fresh_cells() -> [Plain; 2] {
    [0, 0].map(|zero| Plain(UnsafeCell::new(zero)))
}

fn model(workers: usize, preemptions: usize, scenario: fn(&mut Team, &[Plain; 2])) {
    explore(preemptions, move || {
        scenario(&mut Team::new(Some(Arc::new(Workers::start(workers).unwrap()))), &fresh_cells());
    });
}

/// Each chunk takes the cell that the other had on the turn before.
fn turn(crew: Crew<'_>, cells: &[Plain; 2], number: usize) {
    crew.parallel_for(2, |chunk, _| assert_eq!(cells[(chunk + number) % 2].count(), number));
}

#[test]
fn a_loop_sees_all_that_the_one_before_wrote() {
    model(1, 1, |team, cells| {
        team.lead(|crew| (0..2).for_each(|number| turn(crew, cells, number)));
        assert_eq!(cells.each_ref().map(Plain::count), [2, 2]);
    });
}

#[test]
fn a_worker_that_outlives_its_run_does_no_harm_to_the_next() {
    model(1, 1, |team, cells| {
        (0..2).for_each(|number| team.lead(|crew| turn(crew, cells, number)));
        assert_eq!(cells.each_ref().map(Plain::count), [2, 2]);
    });
}

/// With no coming and going to explore, this can afford more preemptions than a whole team can.
#[test]
fn a_helper_that_saw_an_earlier_loop_may_claim_from_a_later_one() {
    explore(2, || {
        let job = Arc::new(Job::new(2));
        let helper = loom::thread::spawn({
            let job = job.clone();
            move || _ = job.help(Crew::ALONE)
        });
        let cells = fresh_cells();
        for number in 0..2 {
            let body = |chunk: usize, _: Crew<'_>| assert_eq!(cells[(chunk + number) % 2].count(), number);
            // SAFETY: only this thread runs loops on the job.
            unsafe { job.run(2, &body, Helpers::Anyone, Crew::ALONE, || ()) };
        }
        assert_eq!(cells.each_ref().map(Plain::count), [2, 2]);
        helper.join().unwrap();
    });
}

#[test]
fn two_workers_never_take_one_chunk() {
    model(2, 1, |team, cells| {
        // The leader keeps the first chunk for itself.
        team.lead(|crew| crew.parallel_for(3, |chunk, _| _ = cells.get(2 - chunk).map(Plain::count)));
        assert_eq!(cells.each_ref().map(Plain::count), [1, 1]);
    });
}

#[test]
fn a_member_and_a_thief_never_take_one_chunk() {
    model(1, 2, |team, cells| {
        // The last two chunks are the worker's range.
        team.lead(|crew| crew.parallel_for(4, |chunk, _| _ = cells.get(3 - chunk).map(Plain::count)));
        assert_eq!(cells.each_ref().map(Plain::count), [1, 1]);
    });
}

/// A loop that only ends if a worker takes part.
fn meet(crew: Crew<'_>) {
    let has_come = AtomicBool::new(false);
    crew.parallel_for(2, |chunk, _| {
        if chunk == 1 {
            has_come.store(true, Relaxed);
        }
        while !has_come.load(Relaxed) {
            loom::thread::yield_now();
        }
    });
}

#[test]
fn a_worker_that_is_leaving_misses_no_loop() {
    model(1, 2, |team, _| {
        team.lead(|crew| {
            meet(crew);
            loom::thread::yield_now();
            meet(crew);
        });
    });
}

#[test]
fn a_worker_moves_between_teams() {
    explore(1, || {
        let workers = Arc::new(Workers::start(1).unwrap());
        let cells = &fresh_cells();
        let mut teams = [Team::new(Some(workers.clone())), Team::new(Some(workers))];
        teams[0].lead(|crew| turn(crew, cells, 0));
        teams[1].lead(|crew| turn(crew, cells, 1));
        assert_eq!(cells.each_ref().map(Plain::count), [2, 2]);
    });
}

/// Whichever thread comes first opens a loop, with which the other may help.
#[test]
fn any_who_cooperate_may_own_a_loop() {
    model(1, 1, |team, cells| {
        let is_taken = AtomicBool::new(false);
        let has_ended = AtomicBool::new(false);
        let step = |crew: Crew<'_>| {
            if !is_taken.load(Relaxed) && !is_taken.swap(true, Relaxed) {
                turn(crew, cells, 0);
                has_ended.store(true, Release);
            }
            if has_ended.load(Acquire) { None } else { Some(false) }
        };
        team.lead(|crew| crew.cooperate(2, step));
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
