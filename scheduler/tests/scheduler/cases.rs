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
fn eight_tiles_of_one_buffer_take_eight_lanes_unless_they_overlap() {
    let lane_count = |tile_size| {
        let mut tasks = Tasks::new();
        let image = tasks.add_resource(1000);
        for tile in 0..8 {
            let tile = tasks.add_view(image, 100 * tile, tile_size);
            tasks.add_task().writes([tile]).cost(10);
        }
        let reader = tasks.add_task().reads([image]).id();
        let graph = Graph::new(tasks).unwrap();
        assert!((0..8).all(|writer| graph.happens_before(writer, reader)));
        graph.schedule(&graph.order(Strategy::Program), LaneOptions::new(8)).unwrap().lane_count()
    };
    assert_eq!([100, 101].map(lane_count), [8, 1]);
}

#[test]
fn many_readers_of_many_tiles_cost_only_their_edges() {
    const COUNT: usize = 10_000;
    let mut tasks = Tasks::new();
    let image = tasks.add_resource(COUNT);
    let tiles: Vec<usize> = (0..COUNT).map(|tile| tasks.add_view(image, tile, 1)).collect();
    tiles.iter().for_each(|&tile| _ = tasks.add_task().reads([tile]));
    tiles.iter().for_each(|_| _ = tasks.add_task().reads([image]));
    tiles.iter().for_each(|_| _ = tasks.add_task().writes([tiles[0]]));
    let graph = Graph::new(tasks).unwrap();
    assert_eq!((graph.upstream(2 * COUNT).len(), graph.edges().count()), (COUNT + 1, 2 * COUNT));
}

#[test]
fn happens_before_needs_no_table_for_a_wide_graph() {
    const WIDTH: usize = 20_000;
    let heads = (0..WIDTH).map(|_| (vec![], 1));
    let tails = (0..WIDTH).map(|branch| (vec![branch], 1));
    let graph = Graph::new(dataflow(heads.chain(tails).chain([((WIDTH..2 * WIDTH).collect(), 1)]))).unwrap();
    for branch in 1..WIDTH {
        let answers = [WIDTH + branch, 2 * WIDTH, WIDTH + branch - 1].map(|other| graph.happens_before(branch, other));
        assert_eq!(answers, [true, true, false]);
    }
}

#[test]
fn a_lane_keeps_its_number_when_those_below_it_are_empty() {
    let mut tasks = Tasks::new();
    let copy = tasks.add_task().lane(3).id();
    let graph = Graph::new(tasks).unwrap();
    let schedule = graph.schedule(&[copy], LaneOptions::new(4)).unwrap();
    assert_eq!((schedule.lane_count(), schedule.lane_of(copy), schedule.lane(0)), (4, 3, &[][..]));
    assert_eq!(graph.schedule(&[copy], LaneOptions::new(3)), Err(Error::NoLane(copy)));
    for lane in [0, usize::MAX] {
        assert_eq!(graph.schedule_assigned(&[copy], LaneOptions::new(4), |_| lane), Err(Error::NoLane(copy)));
    }
}

#[test]
fn a_budget_lets_as_many_branches_run_at_once_as_it_has_room_for() {
    const BRANCHES: usize = 12;
    let swell = (0..BRANCHES).map(|_| (vec![], 100));
    let shrink = (0..BRANCHES).map(|branch| (vec![branch], 1));
    let graph = Graph::new(dataflow(swell.chain(shrink).chain([((BRANCHES..2 * BRANCHES).collect(), 1)]))).unwrap();
    let order = graph.order(Strategy::LowestMemory);
    let within = |budget| graph.schedule(&order, LaneOptions::new(4).memory_budget(budget));
    for at_once in 1..=4 {
        let makespan = within(100 * at_once + BRANCHES).unwrap().makespan() as usize;
        assert!((100 * BRANCHES / at_once..=101 * BRANCHES / at_once + 1).contains(&makespan), "{at_once}: {makespan}");
    }
    let refusal = within(111).unwrap_err().to_string();
    assert!(refusal.starts_with("the budget is 111 bytes, and the order needs 112 even on one lane"), "{refusal}");
}

#[test]
fn bad_views_parts_and_pins_are_errors() {
    let error = |declare: fn(&mut Tasks)| {
        let mut tasks = dataflow([(vec![], 8), (vec![], 8)]);
        tasks.add_view(0, 4, 4);
        declare(&mut tasks);
        Graph::new(tasks).unwrap_err()
    };
    assert_eq!(error(|tasks| _ = tasks.add_view(9, 0, 1)), Error::UnknownResource(9));
    assert_eq!(error(|tasks| _ = tasks.add_view(2, 1, 4)), Error::OutOfBounds(3));
    assert_eq!(error(|tasks| _ = tasks.add_view(1, 1, usize::MAX)), Error::OutOfBounds(3));
    assert_eq!(error(|tasks| tasks.place_inside(0, 1, 0, 7)), Error::OutOfBounds(2));
    assert_eq!(error(|tasks| tasks.place_inside(0, 2, 0, 4)), Error::InvalidPlacement(0));
    assert_eq!(error(|tasks| tasks.place_inside(2, 1, 0, 4)), Error::InvalidPlacement(2));
    assert_eq!(error(|tasks| _ = tasks.add_task().lanes([])), Error::InvalidPin(2));
    assert_eq!(error(|tasks| _ = tasks.add_task().lanes([0, 64])), Error::InvalidPin(2));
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
    assert!(huge.schedule(&order, LaneOptions::new(2).memory_budget(usize::MAX)).is_err());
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
