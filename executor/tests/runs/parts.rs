//! The scheduler and the collector together, which neither crate can test alone.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicUsize};

use oarlock_gc::{Buffers, Effort, Options, Order};
use oarlock_scheduler::{Graph, LaneOptions, Schedule, Strategy, Tasks};

/// Task `i` reads some earlier buffers, and writes buffer `i`, whose size is also its cost.
struct Node {
    operands: Vec<usize>,
    bytes: usize,
}

fn declare(nodes: &[Node]) -> (Graph, Buffers) {
    let mut tasks = Tasks::new();
    let mut buffers = Buffers::new();
    for Node { operands, bytes } in nodes {
        let result = tasks.add_resource(*bytes);
        let task = tasks.add_task().reads(operands.iter().copied()).writes([result]).cost(*bytes as u64).id();
        buffers.add(*bytes, 1);
        buffers.add_uses(task, operands.iter().copied(), [result]);
    }
    (Graph::new(tasks).unwrap(), buffers)
}

#[test]
fn threads_run_each_task_once_and_free_each_buffer_after_its_last_use() {
    const UNWRITTEN: u8 = 0;
    const WRITTEN: u8 = 1;
    const FREED: u8 = 2;
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        // The first graph is too wide for the collector to track exactly.
        let count = if seed == 0 { 8000 } else { 300 };
        let node = |task: usize| Node {
            operands: (0..random.usize(..4).min(task)).map(|_| random.usize(..task)).collect(),
            bytes: 1,
        };
        let nodes: Vec<Node> = (0..count).map(node).collect();
        let (graph, buffers) = declare(&nodes);
        let sequence = graph.order(Strategy::CriticalPath);
        let order = Order::from_edges(&sequence, graph.edges()).unwrap();
        assert_eq!((order.is_exact(), oarlock_gc::check_races(&buffers, &order)), (seed > 0, Ok(())));

        let states: Vec<AtomicU8> = (0..count).map(|_| AtomicU8::new(UNWRITTEN)).collect();
        let ended = AtomicUsize::new(0);
        let releases = buffers.releases(&order).unwrap();
        let countdown = releases.countdown();
        let queue = graph.ready_queue(&sequence).unwrap();
        let outcome = queue.run(6, |task| {
            let are_operands_there =
                || nodes[task].operands.iter().all(|&operand| states[operand].load(Relaxed) == WRITTEN);
            let were_there = are_operands_there();
            if task % 7 == 0 {
                std::thread::yield_now();
            }
            if !were_there || !are_operands_there() || states[task].swap(WRITTEN, Relaxed) != UNWRITTEN {
                return Err(task);
            }
            countdown.end_task(task, |buffer| assert_eq!(states[buffer].swap(FREED, Relaxed), WRITTEN));
            ended.fetch_add(1, Relaxed);
            Ok(())
        });
        assert_eq!((outcome, queue.is_finished(), ended.into_inner()), (Ok(()), true, count), "seed {seed}");
        assert!(states.into_iter().all(|state| state.into_inner() == FREED), "seed {seed}");
    }
}

/// Twelve branches of one source, whose values swell to between 2 and 32 KiB and then shrink again, and their join.
fn towers(seed: u64) -> Vec<Node> {
    const DEPTH: usize = 6;
    let mut random = fastrand::Rng::with_seed(seed);
    let mut nodes = vec![Node { operands: Vec::new(), bytes: 1024 }];
    let mut tops = Vec::new();
    for _ in 0..12 {
        for level in 1..=DEPTH {
            let below = if level == 1 { 0 } else { nodes.len() - 1 };
            nodes.push(Node {
                operands: vec![below],
                bytes: if level == DEPTH { 1024 } else { 1024 << random.u32(1..6) },
            });
        }
        tops.push(nodes.len() - 1);
    }
    nodes.push(Node { operands: tops, bytes: 1024 });
    nodes
}

fn arena_size(buffers: &Buffers, schedule: &Schedule, options: Options) -> usize {
    let happens_before = |first, second| schedule.happens_before(first, second);
    let order = Order::lanes(schedule.order(), |task| schedule.lane_of(task), happens_before).unwrap();
    let plan = buffers.plan(&order, options).unwrap();
    assert_eq!(plan.check(buffers, &order), Ok(()));
    plan.arena_size()
}

#[test]
fn the_arena_of_lanes_follows_their_budget() {
    for seed in 0..6 {
        let (graph, buffers) = declare(&towers(seed));
        let lean_order = graph.order(Strategy::LowestMemory);
        let budget = graph.peak_bytes(&lean_order).unwrap() * 3 / 2;
        let fastest = graph.schedule(&graph.order(Strategy::CriticalPath), LaneOptions::new(3)).unwrap();
        let within = graph.schedule(&lean_order, LaneOptions::new(3).memory_budget(budget)).unwrap();
        assert!(within.makespan() < graph.total_cost() / 3 * 2, "seed {seed}");
        assert!(arena_size(&buffers, &fastest, Options::default()) > 2 * budget, "seed {seed}");
        assert!(arena_size(&buffers, &within, Options::default()) <= budget + budget / 5, "seed {seed}");
        let thorough = Options::default().effort(Effort::Steps(1_000_000));
        assert!(arena_size(&buffers, &within, thorough) <= budget + budget / 20, "seed {seed}");
    }
}

/// Buffers of one size leave no gaps, so here the arena can and must meet the budget to the byte.
#[test]
fn the_arena_of_equal_buffers_is_within_the_budget_at_any_length() {
    for (seed, count) in [(0, 30), (1, 300), (2, 10_000)] {
        let mut random = fastrand::Rng::with_seed(seed);
        let recent = |task: usize, random: &mut fastrand::Rng| random.usize(task.saturating_sub(12)..task);
        let node =
            |task: usize| Node { operands: (0..task.min(2)).map(|_| recent(task, &mut random)).collect(), bytes: 64 };
        let (graph, buffers) = declare(&Vec::from_iter((0..count).map(node)));
        let lean_order = graph.order(Strategy::LowestMemory);
        for spare in [0, 3] {
            let budget = graph.peak_bytes(&lean_order).unwrap() + 64 * spare;
            let schedule = graph.schedule(&lean_order, LaneOptions::new(4).memory_budget(budget)).unwrap();
            assert!(schedule.lane_count() > 1);
            assert!(arena_size(&buffers, &schedule, Options::default().capacity(budget as u64)) <= budget);
        }
    }
}
