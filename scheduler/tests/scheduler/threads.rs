//! The ready queue on real threads: whatever happens to a task, no thread is left waiting.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};

use oarlock_scheduler::{Graph, Strategy, Tasks};

const THREADS: usize = 4;

/// Task 0, then a task for each thread, and then one that waits for them all.
fn fork_and_join() -> Graph {
    let mut tasks = Tasks::new();
    (0..THREADS + 2).for_each(|_| _ = tasks.add_task());
    for middle in 1..=THREADS {
        tasks.add_edge(0, middle);
        tasks.add_edge(middle, THREADS + 1);
    }
    Graph::new(tasks).unwrap()
}

#[test]
fn every_thread_is_woken_when_there_is_a_task_for_each() {
    let graph = fork_and_join();
    for _ in 0..50 {
        let queue = graph.ready_queue(&graph.order(Strategy::Program)).unwrap();
        let all_at_once = Barrier::new(THREADS);
        let outcome = queue.run(THREADS, |task| {
            if (1..=THREADS).contains(&task) {
                all_at_once.wait();
            }
            Ok::<(), ()>(())
        });
        assert_eq!((outcome, queue.is_finished()), (Ok(()), true));
    }
}

#[test]
fn a_task_that_fails_or_panics_ends_the_run_and_starts_nothing_after_it() {
    let graph = fork_and_join();
    for (culprit, panics) in (0..THREADS + 2).flat_map(|culprit| [(culprit, false), (culprit, true)]) {
        let queue = graph.ready_queue(&graph.order(Strategy::Program)).unwrap();
        let started_after = AtomicUsize::new(0);
        let work = |task| {
            started_after.fetch_add(graph.happens_before(culprit, task).into(), Ordering::Relaxed);
            match task == culprit {
                true if panics => std::panic::resume_unwind(Box::new(task)),
                true => Err(task),
                false => Ok(()),
            }
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| queue.run(THREADS, work)));
        let outcome = outcome.map_err(|panic| *panic.downcast::<usize>().unwrap());
        assert_eq!(outcome, if panics { Err(culprit) } else { Ok(Err(culprit)) });
        assert!(started_after.into_inner() == 0 && !queue.is_finished() && queue.take().is_none());
    }
}

#[test]
fn stopping_wakes_the_threads_that_wait() {
    let graph = fork_and_join();
    let queue = graph.ready_queue(&graph.order(Strategy::Program)).unwrap();
    let first = queue.take().unwrap();
    std::thread::scope(|scope| {
        let waiters = [(); THREADS].map(|()| scope.spawn(|| queue.take().is_none()));
        queue.stop();
        assert!(waiters.into_iter().all(|waiter| waiter.join().unwrap()));
    });
    first.finish();
    assert!(queue.take().is_none());
}
