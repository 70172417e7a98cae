//! Runs the threads' hand-off under `loom`, which tries the orders and the stale reads that the memory model allows.

#![allow(unsafe_code)]

#[path = "../src/team/hand_off.rs"]
#[allow(dead_code)]
mod hand_off;
#[path = "../src/team/lanes.rs"]
mod lanes;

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

use hand_off::{Crew, Team};
use lanes::{Cursors, Stretch};
use loom::cell::UnsafeCell;

/// Memory like an arena's, with no ordering of its own. Two accesses that race fail the test.
struct Plain(UnsafeCell<usize>);

// SAFETY: `loom` runs one thread at a time, and reports any race.
unsafe impl Sync for Plain {}

impl Plain {
    /// Adds one, and gives the count before.
    fn count(&self) -> usize {
        // SAFETY: as above.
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

/// Steps 0 and 1 start one lane each, on a cell each. Steps 2 and 3 then wait, and take the other lane's cell.
fn crossed(team: &mut Team, cells: &[Plain; 2], failing: Option<usize>) -> Result<(), usize> {
    let stretch = |step: usize, waits| Stretch { steps: step..step + 1, waits };
    let lanes = [0, 1].map(|lane| vec![stretch(lane, vec![]), stretch(2 + lane, vec![(1 - lane, 1)])]);
    let run = |step: usize| {
        assert_eq!(cells[(step + step / 2) % 2].count(), step / 2);
        if failing == Some(step) { Err(step) } else { Ok(()) }
    };
    team.lead(|crew| Cursors::default().run(&lanes, crew, |steps, _| run(steps.start), || Ok(())))
}

#[test]
fn a_lane_sees_all_that_it_waited_for() {
    model(1, 1, |team, cells| {
        assert_eq!(crossed(team, cells, None), Ok(()));
        assert_eq!(cells.each_ref().map(Plain::count), [2, 2]);
    });
}

#[test]
fn nothing_runs_that_waits_for_a_failed_step() {
    model(1, 1, |team, cells| {
        assert_eq!(crossed(team, cells, Some(1)), Err(1));
        assert_eq!(cells[1].count(), 1);
    });
}
