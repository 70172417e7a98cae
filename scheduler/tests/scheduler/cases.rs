//! Particular graphs: what each strategy is for, large shapes, errors and Graphviz output.

use oarlock_scheduler::{Error, Graph, LaneOptions, Strategy, Tasks, Violation, check_edges, check_lanes, check_order};

/// Task `i` reads the results of the listed tasks and writes resource `i`, whose size is also its cost.
fn dataflow(nodes: impl IntoIterator<Item = (Vec<usize>, usize)>) -> Tasks {
    let mut tasks = Tasks::new();
    for (operands, size) in nodes {
        let result = tasks.add_resource(size);
        tasks.add_task().reads(operands).writes([result]).cost(size as u64);
    }
    tasks
}

fn diamond() -> Graph {
    Graph::new(dataflow([(vec![], 1), (vec![0], 10), (vec![0], 20), (vec![0, 1, 2], 1)])).unwrap()
}

#[test]
fn priority_chooses_among_ready_tasks() {
    let mut tasks = dataflow([(vec![], 1), (vec![], 1)]);
    tasks.add_task().reads([0]).priority(1);
    assert_eq!(Graph::new(tasks).unwrap().order(Strategy::Program), [0, 2, 1]);
}

#[test]
fn the_critical_path_goes_first() {
    assert_eq!(diamond().order(Strategy::CriticalPath), [0, 2, 1, 3]);
    assert_eq!(diamond().critical_path_cost(), 22);
}

#[test]
fn the_memory_order_finishes_one_branch_before_starting_the_next() {
    const BRANCHES: usize = 1000;
    let swell = (0..BRANCHES).map(|_| (vec![], 100));
    let shrink = (0..BRANCHES).map(|branch| (vec![branch], 1));
    let graph = Graph::new(dataflow(swell.chain(shrink).chain([((BRANCHES..2 * BRANCHES).collect(), 1)]))).unwrap();
    let peak = |strategy| graph.peak_bytes(&graph.order(strategy)).unwrap();
    assert_eq!([Strategy::Program, Strategy::LowestMemory].map(peak), [100 * BRANCHES + 1, 100 + BRANCHES]);
}

#[test]
fn the_memory_order_takes_the_hungrier_operand_first() {
    let graph = Graph::new(dataflow([(vec![], 50), (vec![], 100), (vec![1], 1), (vec![0, 2], 1)])).unwrap();
    assert_eq!(graph.order(Strategy::LowestMemory), [1, 2, 0, 3]);
}

#[test]
fn a_second_lane_is_used_only_if_it_repays_its_waits() {
    let graph = diamond();
    let outcome = |wait_cost| {
        let schedule = graph.schedule(&[0, 2, 1, 3], LaneOptions::new(8).wait_cost(wait_cost)).unwrap();
        (schedule.lane_count(), schedule.makespan())
    };
    assert_eq!([1, 12, 100].map(outcome), [(2, 22), (1, 32), (1, 32)]);
}

#[test]
fn a_long_chain_keeps_none_of_its_skip_edges() {
    const LENGTH: usize = 50_000;
    let node =
        |task: usize| ([1, 1000, task].into_iter().filter_map(|back| task.checked_sub(back.max(1))).collect(), 1);
    let graph = Graph::new(dataflow((0..LENGTH).map(node))).unwrap();
    assert!(graph.edges().eq((1..LENGTH).map(|task| (task - 1, task))));
    let schedule = graph.schedule(&graph.order(Strategy::LowestMemory), LaneOptions::new(4)).unwrap();
    assert_eq!((schedule.lane_count(), schedule.check(&graph)), (1, Ok(())));
    assert!(check_edges(graph.tasks(), graph.edges().filter(|edge| edge.0 != 30_000)).is_err());
}

#[test]
fn a_cycle_names_its_members_and_no_others() {
    let mut tasks = dataflow([(vec![], 1), (vec![], 1), (vec![1], 1), (vec![2], 1), (vec![3], 1)]);
    tasks.add_edge(3, 1);
    tasks.add_edge(4, 0);
    let error = Graph::new(tasks).unwrap_err();
    assert_eq!(error.to_string(), "tasks wait for each other in a cycle: 1 -> 2 -> 3 -> 1");
}

#[test]
fn bad_declarations_are_errors() {
    let error = |before, after| {
        let mut tasks = dataflow([(vec![], 1)]);
        tasks.add_edge(before, after);
        Graph::new(tasks).unwrap_err()
    };
    assert_eq!([error(0, 0), error(7, 0)], [Error::Cycle(vec![0]), Error::UnknownTask(7)]);
    assert_eq!(Graph::new(dataflow([(vec![5], 1)])).unwrap_err(), Error::UnknownResource(5));
    assert_eq!(diamond().schedule(&[0, 1, 2], LaneOptions::new(2)), Err(Error::InvalidOrder(3)));
}

#[test]
fn extreme_graphs_do_not_panic() {
    let empty = Graph::new(Tasks::new()).unwrap();
    let schedule = empty.schedule(&empty.order(Strategy::LowestMemory), LaneOptions::new(0)).unwrap();
    assert_eq!((schedule.lane_count(), schedule.check(&empty)), (0, Ok(())));
    let huge = Graph::new(dataflow([(vec![], usize::MAX), (vec![], usize::MAX), (vec![0, 1], usize::MAX)])).unwrap();
    let order = huge.order(Strategy::LowestMemory);
    assert_eq!(huge.peak_bytes(&order), Ok(usize::MAX));
    assert_eq!(huge.schedule(&order, LaneOptions::new(usize::MAX).wait_cost(u64::MAX)).unwrap().lane_count(), 1);
}

#[test]
fn the_checker_names_each_kind_of_fault() {
    let graph = diamond();
    let tasks = graph.tasks();
    assert_eq!(check_order(tasks, &[0, 1, 2]), Err(Violation::Missing(3)));
    assert_eq!(check_order(tasks, &[0, 1, 1, 2, 3]), Err(Violation::Repeated(1)));
    assert_eq!(check_order(tasks, &[0, 1, 2, 3, 4]), Err(Violation::Unknown(4)));
    assert!(matches!(check_order(tasks, &[0, 1, 3, 2]), Err(Violation::Unordered { before: 2, after: 3, .. })));
    assert_eq!(check_lanes(tasks, &[[0, 1], [2, 3]], [(1, 2), (3, 1)]), Err(Violation::Deadlock(1)));
}

#[test]
fn graphviz_output_escapes_labels_and_marks_waits() {
    let graph = diamond();
    let dot = graph.to_dot(|task| format!("\"{task}\"\n\\"));
    assert!(dot.contains(r#"2 [label="\"2\"\n\\"];"#) && dot.contains("0 -> 2;") && !dot.contains("0 -> 3"), "{dot}");
    let dot = graph.schedule(&[0, 2, 1, 3], LaneOptions::new(2)).unwrap().to_dot(|task| task);
    assert!(dot.contains("cluster_1") && dot.contains("0 -> 1 [style=dashed];"), "{dot}");
}
