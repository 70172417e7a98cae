//! Graphs, orders, lanes and checkers against brute force on small random programs.

use oarlock_scheduler::{
    Graph, LaneOptions, Strategy as Trace, Tasks, Violation, check_edges, check_lanes, check_order,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

/// Names from this one on are aliases of the first resources.
const RESOURCES: usize = 9;
const NAMES: usize = 12;
const STRATEGIES: [Trace; 3] = [Trace::Program, Trace::LowestMemory, Trace::CriticalPath];

#[derive(Clone, Debug)]
struct Task {
    reads: Vec<usize>,
    writes: Vec<usize>,
    cost: u64,
    priority: i32,
    ordered: bool,
}

#[derive(Clone, Debug)]
struct Program {
    sizes: Vec<usize>,
    tasks: Vec<Task>,
    edges: Vec<(usize, usize)>,
}

fn touches(names: &[usize], resource: usize) -> bool {
    names.iter().any(|name| name % RESOURCES == resource)
}

impl Program {
    fn graph(&self) -> Graph {
        let mut tasks = Tasks::new();
        self.sizes.iter().for_each(|&size| _ = tasks.add_resource(size));
        (RESOURCES..NAMES).for_each(|name| _ = tasks.add_alias(name % RESOURCES));
        tasks.keep(0);
        for task in &self.tasks {
            let builder = tasks.add_task().writes(task.writes.clone()).reads(task.reads.clone());
            builder.cost(task.cost).priority(task.priority).ordered(task.ordered);
        }
        self.edges.iter().for_each(|&(before, after)| tasks.add_edge(before, after));
        Graph::new(tasks).unwrap()
    }

    /// Every pair that must be ordered, found by comparing every pair.
    fn conflicts(&self) -> Vec<(usize, usize)> {
        let overwrites = |writer: &Task, other: &Task| {
            (0..RESOURCES).any(|resource| {
                touches(&writer.writes, resource)
                    && (touches(&other.reads, resource) || touches(&other.writes, resource))
            })
        };
        let pairs = (0..self.tasks.len()).flat_map(|after| (0..after).map(move |before| (before, after)));
        let conflicts = pairs.filter(|&(before, after)| {
            let first = &self.tasks[before];
            let second = &self.tasks[after];
            overwrites(first, second) || overwrites(second, first) || (first.ordered && second.ordered)
        });
        conflicts.chain(self.edges.iter().copied()).collect()
    }

    fn peak(&self, order: &[usize]) -> usize {
        let is_live = |resource: usize, now: usize| {
            let uses = |&task: &usize| {
                touches(&self.tasks[task].reads, resource) || touches(&self.tasks[task].writes, resource)
            };
            let is_input =
                order.iter().find(|task| uses(task)).is_none_or(|&task| touches(&self.tasks[task].reads, resource));
            (is_input || order[..=now].iter().any(uses)) && (resource == 0 || order[now..].iter().any(uses))
        };
        let live =
            |now| (0..RESOURCES).filter(|&resource| is_live(resource, now)).map(|resource| self.sizes[resource]).sum();
        (0..order.len()).map(live).max().unwrap()
    }
}

fn programs(lengths: std::ops::Range<usize>) -> impl Strategy<Value = Program> {
    let task = (vec(0..NAMES, 0..3), vec(0..NAMES, 0..2), 0..20_u64, -1..2, proptest::bool::weighted(0.1));
    let task =
        task.prop_map(|(reads, writes, cost, priority, ordered)| Task { reads, writes, cost, priority, ordered });
    (vec(0..50_usize, RESOURCES), vec(task, lengths), vec(any::<(usize, usize)>(), 0..3)).prop_map(
        |(sizes, tasks, wishes)| {
            let count = tasks.len();
            let mut program = Program { sizes, tasks, edges: Vec::new() };
            for (before, after) in wishes.into_iter().map(|(before, after)| (before % count, after % count)) {
                if before != after && !closure(count, &program.conflicts())[after][before] {
                    program.edges.push((before, after));
                }
            }
            program
        },
    )
}

/// For each task, the tasks that a path leads to.
fn closure(count: usize, edges: &[(usize, usize)]) -> Vec<Vec<bool>> {
    let mut followers = vec![Vec::new(); count];
    edges.iter().for_each(|&(before, after)| followers[before].push(after));
    let reach = |start: usize| {
        let mut reached = vec![false; count];
        let mut pending = followers[start].clone();
        while let Some(task) = pending.pop() {
            if !std::mem::replace(&mut reached[task], true) {
                pending.extend(&followers[task]);
            }
        }
        reached
    };
    (0..count).map(reach).collect()
}

fn without<T: Copy>(items: &[T], removed: usize) -> Vec<T> {
    [&items[..removed], &items[removed + 1..]].concat()
}

/// The same cases on every run, unless `PROPTEST_RNG_SEED` or `PROPTEST_CASES` asks for others.
fn seeded(share: u32) -> Config {
    let default = Config::default();
    let rng_seed = if default.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { default.rng_seed };
    Config { rng_seed, cases: default.cases / share, failure_persistence: None, ..default }
}

proptest! {
    #![proptest_config(seeded(1))]

    #[test]
    fn the_edges_say_what_the_hazards_do_and_the_checker_misses_none(program in programs(1..24)) {
        let graph = program.graph();
        let count = program.tasks.len();
        let edges: Vec<_> = graph.edges().collect();
        prop_assert_eq!(closure(count, &edges), closure(count, &program.conflicts()));
        prop_assert_eq!(check_edges(graph.tasks(), edges.clone()), Ok(()));
        for (removed, &(before, after)) in edges.iter().enumerate() {
            prop_assert!(graph.upstream(after).contains(&before) && graph.downstream(before).contains(&after));
            prop_assert!(!closure(count, &without(&edges, removed))[before][after], "the edge is redundant");
            prop_assert!(check_edges(graph.tasks(), without(&edges, removed)).is_err());
        }
    }

    #[test]
    fn orders_are_valid_and_their_peaks_right(program in programs(1..16)) {
        let graph = program.graph();
        let conflicts = program.conflicts();
        for strategy in STRATEGIES {
            let order = graph.order(strategy);
            let position = |task| order.iter().position(|&other| other == task).unwrap();
            prop_assert!(conflicts.iter().all(|&(before, after)| position(before) < position(after)));
            prop_assert_eq!(check_order(graph.tasks(), &order), Ok(()));
            prop_assert_eq!(graph.peak_bytes(&order), Ok(program.peak(&order)));
            for index in 1..order.len() {
                let mut swapped = order.clone();
                swapped.swap(index - 1, index);
                let is_wrong = conflicts.contains(&(order[index - 1], order[index]));
                prop_assert_eq!(check_order(graph.tasks(), &swapped).is_err(), is_wrong);
                prop_assert_eq!(graph.peak_bytes(&swapped).is_err(), is_wrong);
            }
        }
        let plain = graph.order(Trace::Program);
        let frugal = graph.order(Trace::LowestMemory);
        prop_assert!(frugal == plain || program.peak(&frugal) < program.peak(&plain));
    }

    #[test]
    fn lanes_keep_every_hazard_with_no_wait_to_spare(program in programs(1..24), lanes in 1..5_usize, wait_cost in 0..8_u64, strategy in 0..3_usize) {
        let graph = program.graph();
        let count = program.tasks.len();
        let schedule = graph.schedule(&graph.order(STRATEGIES[strategy]), LaneOptions::new(lanes).wait_cost(wait_cost)).unwrap();
        prop_assert_eq!(schedule.check(&graph), Ok(()));
        let members: Vec<_> = (0..schedule.lane_count()).map(|lane| schedule.lane(lane)).collect();
        prop_assert!(members.len() <= lanes && members.iter().all(|lane| !lane.is_empty()));
        let waits: Vec<_> = (0..count).flat_map(|task| schedule.waits(task).iter().map(move |wait| (wait.task, task))).collect();
        let within = members.iter().flat_map(|lane| lane.windows(2).map(|pair| (pair[0], pair[1])));
        let reach = closure(count, &within.chain(waits.iter().copied()).collect::<Vec<_>>());
        prop_assert!(program.conflicts().iter().all(|&(before, after)| reach[before][after]));
        for (task, reached) in reach.iter().enumerate() {
            prop_assert_eq!(&(0..count).map(|other| schedule.happens_before(task, other)).collect::<Vec<_>>(), reached);
            prop_assert_eq!(schedule.is_awaited(task), waits.iter().any(|wait| wait.0 == task));
            prop_assert!(schedule.waits(task).iter().all(|wait| members[wait.lane][wait.position] == wait.task));
        }
        for removed in 0..waits.len() {
            let verdict = check_lanes(graph.tasks(), &members, without(&waits, removed));
            prop_assert!(matches!(verdict, Err(Violation::Unordered { .. })), "wait {:?} is not needed", waits[removed]);
        }

        let mut ends = vec![0; count];
        for &task in schedule.order() {
            let previous = schedule.position_of(task).checked_sub(1).map(|index| ends[members[schedule.lane_of(task)][index]]);
            let start = schedule.waits(task).iter().map(|wait| ends[wait.task] + wait_cost).chain(previous).max();
            ends[task] = start.unwrap_or(0) + program.tasks[task].cost;
        }
        prop_assert_eq!(ends.into_iter().max(), Some(schedule.makespan()));
        prop_assert!((graph.critical_path_cost()..=graph.total_cost()).contains(&schedule.makespan()));
    }
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn long_edges_are_dropped_only_where_implied(program in programs(200..260), distant in vec((0..60_usize, 190..200_usize), 150)) {
        let program = Program { edges: distant, ..program };
        let graph = program.graph();
        let count = program.tasks.len();
        prop_assert_eq!(closure(count, &graph.edges().collect::<Vec<_>>()), closure(count, &program.conflicts()));
        prop_assert_eq!(check_edges(graph.tasks(), graph.edges()), Ok(()));
    }
}
