//! A team on real threads. `hand_off.rs` checks the same code against the memory model.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Barrier, Mutex};

use oarlock_kernels::{Team, Workers};

fn workers(count: usize) -> Option<Arc<Workers>> {
    Some(Arc::new(Workers::start(count).unwrap()))
}

fn assert_each_chunk_runs_once(team: &mut Team) {
    team.lead(|crew| {
        for chunks in (0..200).map(|turn| turn % 19) {
            let counts: Vec<_> = (0..chunks).map(|_| AtomicUsize::new(0)).collect();
            crew.parallel_for(chunks, |chunk, _| _ = counts[chunk].fetch_add(1, Relaxed));
            assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
        }
    });
}

#[test]
fn the_caller_finishes_alone_while_another_team_has_the_worker() {
    let workers = workers(1);
    let both_are_in = Barrier::new(2);
    Team::new(workers.clone()).lead(|crew| {
        crew.parallel_for(2, |_, member| {
            both_are_in.wait();
            if member == 0 {
                assert_each_chunk_runs_once(&mut Team::new(workers.clone()));
            }
            both_are_in.wait();
        });
    });
}

/// The barrier keeps all members in step, so none has anything to steal. They are more than one thread wakes.
#[test]
fn each_member_takes_its_own_range_in_order() {
    const MEMBERS: usize = 6;
    let mut team = Team::new(workers(MEMBERS - 1));
    let in_step = Barrier::new(MEMBERS);
    for each in [3, 1, 2] {
        let taken = Mutex::new(vec![Vec::new(); MEMBERS]);
        team.lead(|crew| {
            crew.parallel_for(each * MEMBERS, |chunk, member| {
                taken.lock().unwrap()[member].push(chunk);
                in_step.wait();
            });
        });
        assert_eq!(taken.into_inner().unwrap().concat(), Vec::from_iter(0..each * MEMBERS));
    }
}

#[test]
fn many_runs_at_once_share_the_same_workers() {
    let workers = workers(3);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let mut team = Team::new(workers.clone());
                (0..5).for_each(|_| assert_each_chunk_runs_once(&mut team));
            });
        }
    });
}

#[test]
fn a_worker_joins_in_and_its_panic_reaches_the_caller() {
    let joined = AtomicBool::new(false);
    let mut team = Team::new(workers(1));
    let body = |_, member| {
        if member == 1 {
            joined.store(true, Release);
            resume_unwind(Box::new("planted"));
        }
        while !joined.load(Acquire) {
            std::thread::yield_now();
        }
    };
    let panic = catch_unwind(AssertUnwindSafe(|| team.lead(|crew| crew.parallel_for(2, body)))).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"planted"));
    assert_each_chunk_runs_once(&mut team);
}
