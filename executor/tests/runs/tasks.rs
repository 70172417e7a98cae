//! Task graphs: their order, their credits, and what stops them.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use oarlock_executor::ErrorKind;
use oarlock_executor::pipeline::{Task, TaskGraph, TaskId};

/// A source, two tasks that compute, and a sink.
fn chain(credits: usize) -> (TaskGraph, [TaskId; 4]) {
    let mut graph = TaskGraph::new();
    let tasks = [Task::source("read"), Task::compute("first"), Task::compute("second"), Task::sink("save")];
    let tasks = tasks.map(|task| graph.add(task));
    tasks.windows(2).for_each(|pair| graph.connect(pair[0], pair[1], credits));
    (graph, tasks)
}

#[test]
fn credits_give_one_forward_one_backward() {
    const STEPS: usize = 6;
    let mut graph = TaskGraph::new();
    let stages = [0, 1, 2].map(|stage| {
        let tasks = [
            Task::source("rate").every(STEPS),
            Task::compute("forward"),
            Task::compute("backward"),
            Task::sink("update").every(STEPS),
        ];
        let [rate, forward, backward, update] = tasks.map(|task| graph.add(task.thread(stage)));
        graph.connect(rate, forward, STEPS);
        graph.connect(forward, backward, 3 - stage);
        graph.connect(backward, update, STEPS);
        [rate, forward, backward, update]
    });
    for pair in stages.windows(2) {
        graph.connect(pair[0][1], pair[1][1], 2);
        graph.connect(pair[1][2], pair[0][2], 2);
    }
    let runner = graph.start().unwrap();
    for _ in 0..20 {
        let orders = Mutex::new(vec![Vec::new(); 3]);
        let note = |turn: &oarlock_executor::pipeline::Turn<'_>| {
            let position = stages.as_flattened().iter().position(|&task| task == turn.task).unwrap();
            orders.lock().unwrap()[position / 4].push(format!(
                "{}{}",
                ["R", "F", "B", "U"][position % 4],
                turn.steps.start
            ));
            Ok(())
        };
        runner.run(STEPS, note).unwrap();
        assert_eq!(
            orders.into_inner().unwrap().iter().map(|order| order.join(" ")).collect::<Vec<_>>(),
            [
                "R0 F0 F1 F2 B0 F3 B1 F4 B2 F5 B3 B4 B5 U0",
                "R0 F0 F1 B0 F2 B1 F3 B2 F4 B3 F5 B4 B5 U0",
                "R0 F0 B0 F1 B1 F2 B2 F3 B3 F4 B4 F5 B5 U0",
            ]
        );
    }
}

#[test]
fn a_slow_task_lets_the_others_use_their_credits_and_no_more() {
    for credits in 1..4 {
        let (graph, tasks) = chain(credits);
        let begun = [(); 4].map(|()| AtomicUsize::new(0));
        let run = graph.start().unwrap().run(30, |turn| {
            let task = tasks.iter().position(|&task| task == turn.task).unwrap();
            let step = turn.steps.start;
            assert_eq!(begun[task].fetch_add(1, SeqCst), step);
            if task == 3 {
                let allowed = (step + 3 * credits).min(30);
                while begun[0].load(SeqCst) < allowed {
                    std::thread::yield_now();
                }
                std::thread::yield_now();
                assert_eq!(begun[0].load(SeqCst), allowed);
            }
            Ok(())
        });
        assert_eq!((run, begun.map(AtomicUsize::into_inner)), (Ok(()), [30; 4]));
    }
}

#[test]
fn a_graph_that_would_deadlock_is_refused_before_it_runs() {
    let (mut cycle, [_, first, second, _]) = chain(2);
    cycle.connect(second, first, 2);
    let message = cycle.start().unwrap_err().to_string();
    assert!(message.contains("would deadlock") && message.contains(r#""first" waits for "second""#), "{message}");
    assert!(chain(0).0.start().unwrap_err().to_string().contains("needs more than its 0 credits"));

    // The short way round fills up before the long way has a whole group.
    let diamond = |credits| {
        let mut graph = TaskGraph::new();
        let [read, gather, save] =
            [Task::source("read"), Task::compute("gather").every(4), Task::sink("save")].map(|task| graph.add(task));
        graph.connect(read, gather, 4);
        graph.connect(gather, save, 4);
        graph.connect(read, save, credits);
        graph
    };
    assert_eq!((diamond(4).check(9), diamond(3).check(3)), (Ok(()), Ok(())));
    let error = diamond(3).start().unwrap().run(9, |_| unreachable!()).unwrap_err();
    assert_eq!(
        error.to_string(),
        r#"the task graph would deadlock
  at step 3, "read" needs more than its 3 credits to "save"
  at step 0, "gather" waits for "read"
  at step 0, "save" waits for "gather""#
    );
}

/// Were a graph that is let through to deadlock, this would not end.
#[test]
fn random_graphs_are_refused_or_take_every_step_in_a_valid_order() {
    let mut random = fastrand::Rng::with_seed(0);
    let mut refused = 0;
    for _ in 0..300 {
        let count = random.usize(2..7);
        let steps = random.usize(..14);
        let mut graph = TaskGraph::new();
        let mut add = |at| {
            let task = if at == 0 {
                Task::source("")
            } else if at + 1 == count {
                Task::sink("")
            } else {
                Task::compute("")
            };
            graph.add(task.every(random.choice([1, 1, 2, 3]).unwrap()).thread(random.usize(..3)))
        };
        let tasks: Vec<TaskId> = (0..count).map(&mut add).collect();
        let pairs = (0..count).flat_map(|from| (from + 1..count).map(move |to| (from, to)));
        let mut edges = Vec::from_iter(pairs.map(|(from, to)| (from, to, random.usize(2..7))));
        edges.retain(|&(from, to, _)| from + 1 == to || random.u8(..4) == 0);
        edges.iter().for_each(|&(from, to, credits)| graph.connect(tasks[from], tasks[to], credits));
        if graph.check(steps).and(graph.check(1)).is_err() {
            refused += 1;
            continue;
        }
        let ended = Mutex::new(vec![0; count]);
        let run = graph.start().unwrap().run(steps, |turn| {
            let task = tasks.iter().position(|&task| task == turn.task).unwrap();
            let mut ended = ended.lock().unwrap();
            assert_eq!(std::mem::replace(&mut ended[task], turn.steps.end), turn.steps.start);
            assert!(edges.iter().all(|&(from, to, credits)| (ended[to]..=ended[to] + credits).contains(&ended[from])));
            Ok(())
        });
        assert_eq!((run, ended.into_inner().unwrap()), (Ok(()), vec![steps; count]));
    }
    assert!((20..200).contains(&refused), "{refused}");
}

#[test]
fn a_graph_that_is_not_well_formed_is_refused() {
    let refusal = |tasks: &[Task], edges: &[(usize, usize)]| {
        let mut graph = TaskGraph::new();
        let ids = chain(1).1;
        tasks.iter().for_each(|task| _ = graph.add(task.clone()));
        edges.iter().for_each(|&(from, to)| graph.connect(ids[from], ids[to], 1));
        graph.check(1).unwrap_err().to_string()
    };
    let [read, work, save] = [Task::source("read"), Task::compute("work"), Task::sink("save")];
    assert!(refusal(&[], &[]).contains("no tasks"));
    assert!(refusal(&[read.clone(), save.clone()], &[(0, 3)]).contains("another graph"));
    assert!(refusal(&[read.clone(), save.clone()], &[(1, 0)]).contains(r#""read" is a source"#));
    assert!(refusal(&[read.clone(), work], &[(0, 1)]).contains(r#""work" computes"#));
    assert!(refusal(&[read, save.every(0)], &[(0, 1)]).contains("every 0 steps"));
}

#[test]
fn a_failure_in_any_task_stops_the_others_and_the_graph_runs_again() {
    let (graph, tasks) = chain(2);
    let runner = graph.start().unwrap();
    for (position, name) in ["read", "first", "second", "save"].into_iter().enumerate() {
        for panics in [false, true] {
            let error = runner.run(1000, |turn| match turn.steps.start {
                1 if turn.task == tasks[position] && panics => std::panic::resume_unwind(Box::new("planted")),
                1 if turn.task == tasks[position] => Err("planted".into()),
                // Only the signal ends this turn.
                2.. => loop {
                    if turn.stop.is_cancelled() {
                        return Err("stopped".into());
                    }
                    std::thread::yield_now();
                },
                _ => Ok(()),
            });
            let error = error.unwrap_err();
            let how = if panics { "panicked" } else { "failed" };
            assert_eq!((error.kind(), error.to_string()), (ErrorKind::Task, format!("{name} {how}: planted")));
            assert_eq!(runner.run(5, |_| Ok(())), Ok(()));
        }
    }
    for task in [tasks[0], tasks[3]] {
        let nested = runner.run(1, |turn| Ok(if turn.task == task { runner.run(1, |_| Ok(())) } else { Ok(()) }?));
        assert!(nested.unwrap_err().to_string().contains("inside its own run"));
    }
}
