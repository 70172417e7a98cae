//! A team on real threads. `hand_off.rs` checks the same code against the memory model.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::channel;

use oarlock_kernels::Team;

fn pool(threads: usize) -> Arc<rayon::ThreadPool> {
    Arc::new(rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap())
}

fn assert_each_chunk_runs_once(team: &mut Team) {
    team.lead(|crew| {
        for chunks in (0..200).map(|turn| turn % 9) {
            let counts: Vec<_> = (0..chunks).map(|_| AtomicUsize::new(0)).collect();
            crew.parallel_for(chunks, |chunk, _| _ = counts[chunk].fetch_add(1, Relaxed));
            assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
        }
    });
}

#[test]
fn the_caller_finishes_alone_when_no_worker_can_start() {
    let pool = pool(1);
    let (release, held) = channel::<()>();
    pool.spawn(move || _ = held.recv());
    assert_each_chunk_runs_once(&mut Team::new(Some(pool)));
    drop(release);
}

#[test]
fn a_worker_joins_in_and_its_panic_reaches_the_caller_and_then_it_leaves() {
    let pool = pool(1);
    let joined = AtomicBool::new(false);
    let mut team = Team::new(Some(pool.clone()));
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
    // The pool's only thread gets to this only once the worker has left.
    pool.install(|| ());
    assert_each_chunk_runs_once(&mut team);
}
