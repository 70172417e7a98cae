//! Graphs, orders, lanes and checkers against brute force on small random programs.

use std::ops::Range;

use oarlock_scheduler::{
    Error, Graph, LaneOptions, Schedule, Strategy as Trace, Tasks, TryTakeError, Violation, check_edges, check_lanes,
    check_order,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

/// The names below this are resources. Then come aliases of the first three, a part, and last the views.
const RESOURCES: usize = 9;
const ALIASES: Range<usize> = RESOURCES..12;
/// Each view's base, offset and size. One is empty, one is of an alias, one of a view, and one of the part.
const VIEWS: [[usize; 3]; 8] =
    [[1, 0, 4], [1, 4, 4], [10, 2, 4], [14, 1, 2], [2, 0, 3], [2, 3, 0], [2, 2, 4], [PART, 1, 2]];
/// It is placed at bytes 4 to 8 of resource 2, once all tasks are declared.
const PART: usize = ALIASES.end;
const NAMES: usize = ALIASES.end + VIEWS.len() + 1;
const STRATEGIES: [Trace; 3] = [Trace::Program, Trace::LowestMemory, Trace::CriticalPath];

#[derive(Clone, Debug)]
struct Task {
    reads: Vec<usize>,
    writes: Vec<usize>,
    cost: u64,
    priority: i32,
    ordered: bool,
    /// The lanes that it is pinned to, if there are any.
    pin: Vec<usize>,
}

#[derive(Clone, Debug)]
struct Program {
    sizes: Vec<usize>,
    tasks: Vec<Task>,
    edges: Vec<(usize, usize)>,
}

/// The resource behind a name, and its bytes there.
fn extent(name: usize) -> (usize, Range<usize>) {
    if name < PART {
        return (name % RESOURCES, 0..usize::MAX);
    }
    let [base, offset, size] = if name == PART { [2, 4, 4] } else { VIEWS[name - PART - 1] };
    let (resource, bytes) = extent(base);
    (resource, bytes.start + offset..bytes.start + offset + size)
}

/// Whether any of these names has a byte in common with another name.
fn touches(names: &[usize], other: usize) -> bool {
    let (resource, bytes) = extent(other);
    let overlaps = |own: Range<usize>| own.start.max(bytes.start) < own.end.min(bytes.end);
    names.iter().map(|&name| extent(name)).any(|(own_resource, own)| own_resource == resource && overlaps(own))
}

impl Task {
    fn uses(&self, name: usize) -> bool {
        touches(&self.reads, name) || touches(&self.writes, name)
    }
}

impl Program {
    fn graph(&self) -> Graph {
        let mut tasks = Tasks::new();
        self.sizes.iter().for_each(|&size| _ = tasks.add_resource(size));
        ALIASES.for_each(|name| _ = tasks.add_alias(name % RESOURCES));
        tasks.add_resource(4);
        VIEWS.into_iter().for_each(|[base, offset, size]| _ = tasks.add_view(base, offset, size));
        tasks.keep(0);
        for task in &self.tasks {
            let builder = tasks.add_task().writes(task.writes.clone()).reads(task.reads.clone());
            let builder = builder.cost(task.cost).priority(task.priority).ordered(task.ordered);
            if !task.pin.is_empty() {
                builder.lanes(task.pin.clone());
            }
        }
        tasks.place_inside(PART, 2, 4, 4);
        self.edges.iter().for_each(|&(before, after)| tasks.add_edge(before, after));
        Graph::new(tasks).unwrap()
    }

    /// Every pair that must be ordered, found by comparing every pair.
    fn conflicts(&self) -> Vec<(usize, usize)> {
        let overwrites = |writer: &Task, other: &Task| writer.writes.iter().any(|&name| other.uses(name));
        let pairs = (0..self.tasks.len()).flat_map(|after| (0..after).map(move |before| (before, after)));
        let conflicts = pairs.filter(|&(before, after)| {
            let first = &self.tasks[before];
            let second = &self.tasks[after];
            overwrites(first, second) || overwrites(second, first) || (first.ordered && second.ordered)
        });
        conflicts.chain(self.edges.iter().copied()).collect()
    }

    /// Whether a resource is live from the start: no task uses it, or a read finds none of its bytes written.
    fn is_input(&self, resource: usize) -> bool {
        let reads_unwritten = |(index, task): (usize, &Task)| {
            let is_written = |name: usize| self.tasks[..index].iter().any(|earlier| touches(&earlier.writes, name));
            task.reads.iter().any(|&name| touches(&[name], resource) && !is_written(name))
        };
        !self.tasks.iter().any(|task| task.uses(resource)) || self.tasks.iter().enumerate().any(reads_unwritten)
    }

    /// Gives the bytes that are live, from the sets of tasks that have started and that have ended.
    fn meter(&self) -> impl Fn(u32, u32) -> usize {
        let users = |resource| {
            (0..self.tasks.len()).filter(|&task| self.tasks[task].uses(resource)).map(|task| 1 << task).sum()
        };
        let users: Vec<u32> = (0..RESOURCES).map(users).collect();
        let inputs: Vec<bool> = (0..RESOURCES).map(|resource| self.is_input(resource)).collect();
        move |started, ended| {
            let is_born = |resource: usize| inputs[resource] || users[resource] & started != 0;
            let is_needed = |resource: usize| resource == 0 || users[resource] & !ended != 0;
            (0..RESOURCES)
                .filter(|&resource| is_born(resource) && is_needed(resource))
                .map(|resource| self.sizes[resource])
                .sum()
        }
    }

    fn peak(&self, order: &[usize]) -> usize {
        let live = self.meter();
        let set = |tasks: &[usize]| tasks.iter().map(|task| 1 << task).sum();
        (0..order.len()).map(|now| live(set(&order[..=now]), set(&order[..now]))).max().unwrap()
    }

    /// The most bytes that are live in any run of a schedule. It tries every set of tasks that can have ended, with all that
    /// may then start started.
    fn peak_of_any_run(&self, schedule: &Schedule) -> usize {
        let live = self.meter();
        let count = self.tasks.len();
        let mut upstream = vec![0_u32; count];
        links(schedule).into_iter().for_each(|(before, after)| upstream[after] |= 1 << before);
        let started =
            |ended: u32| (0..count).filter(|&task| upstream[task] & !ended == 0).map(|task| 1 << task).sum::<u32>();
        (0..1 << count)
            .filter(|&ended| ended & !started(ended) == 0)
            .map(|ended| live(started(ended), ended))
            .max()
            .unwrap()
    }

    /// Checks a schedule's order, waits, clocks and length against what its lanes and waits really allow.
    fn judge(&self, graph: &Graph, schedule: &Schedule, wait_cost: u64) -> Result<(), TestCaseError> {
        let count = self.tasks.len();
        prop_assert_eq!(schedule.check(graph), Ok(()));
        let waits = waits(schedule);
        let reach = closure(count, &links(schedule));
        prop_assert!(self.conflicts().iter().all(|&(before, after)| reach[before][after]));
        for (task, reached) in reach.iter().enumerate() {
            prop_assert_eq!(&(0..count).map(|other| schedule.happens_before(task, other)).collect::<Vec<_>>(), reached);
            prop_assert_eq!(schedule.is_awaited(task), waits.iter().any(|wait| wait.0 == task));
            prop_assert!(schedule.waits(task).iter().all(|wait| schedule.lane(wait.lane)[wait.position] == wait.task));
        }
        let mut ends = vec![0; count];
        for &task in schedule.order() {
            let previous = schedule
                .position_of(task)
                .checked_sub(1)
                .map(|index| ends[schedule.lane(schedule.lane_of(task))[index]]);
            let start = schedule.waits(task).iter().map(|wait| ends[wait.task] + wait_cost).chain(previous).max();
            ends[task] = start.unwrap_or(0) + self.tasks[task].cost;
        }
        prop_assert_eq!(ends.into_iter().max(), Some(schedule.makespan()));
        Ok(())
    }

    /// Pins each of the first tasks to some lanes, or to none.
    fn pinned(mut self, pins: Vec<Vec<usize>>) -> Self {
        self.tasks.iter_mut().zip(pins).for_each(|(task, pin)| task.pin = pin);
        self
    }
}

fn members(schedule: &Schedule) -> Vec<&[usize]> {
    (0..schedule.lane_count()).map(|lane| schedule.lane(lane)).collect()
}

fn waits(schedule: &Schedule) -> Vec<(usize, usize)> {
    schedule.order().iter().flat_map(|&task| schedule.waits(task).iter().map(move |wait| (wait.task, task))).collect()
}

/// All that orders two tasks directly: a wait, or being next on a lane.
fn links(schedule: &Schedule) -> Vec<(usize, usize)> {
    let within = members(schedule).into_iter().flat_map(|lane| lane.windows(2).map(|pair| (pair[0], pair[1])));
    within.chain(waits(schedule)).collect()
}

fn has_no_wait_to_spare(graph: &Graph, schedule: &Schedule) -> bool {
    let waits = waits(schedule);
    let verdict = |removed| check_lanes(graph.tasks(), &members(schedule), without(&waits, removed));
    (0..waits.len()).all(|removed| matches!(verdict(removed), Err(Violation::Unordered { .. })))
}

/// For each task, lanes below four. Most have none.
fn pins() -> impl Strategy<Value = Vec<Vec<usize>>> {
    vec(prop_oneof![2 => Just(Vec::new()), 1 => vec(0..4_usize, 1..3)], 24)
}

fn programs(lengths: Range<usize>) -> impl Strategy<Value = Program> {
    let task = (vec(0..NAMES, 0..3), vec(0..NAMES, 0..2), 0..20_u64, -1..2, proptest::bool::weighted(0.1));
    let task = task.prop_map(|(reads, writes, cost, priority, ordered)| Task {
        reads,
        writes,
        cost,
        priority,
        ordered,
        pin: Vec::new(),
    });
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
        let reached = |task| (0..count).map(|other| graph.happens_before(task, other)).collect::<Vec<_>>();
        prop_assert_eq!((0..count).map(reached).collect::<Vec<_>>(), closure(count, &edges));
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
        let schedule = graph.schedule(&graph.order(STRATEGIES[strategy]), LaneOptions::new(lanes).wait_cost(wait_cost)).unwrap();
        program.judge(&graph, &schedule, wait_cost)?;
        prop_assert!(schedule.lane_count() <= lanes && members(&schedule).iter().all(|lane| !lane.is_empty()));
        prop_assert!(has_no_wait_to_spare(&graph, &schedule));
        prop_assert!((graph.critical_path_cost()..=graph.total_cost()).contains(&schedule.makespan()));
    }

    #[test]
    fn pins_and_reserved_lanes_hold(program in programs(1..16), pins in pins(), lanes in 3..6_usize, reserved in vec(0..4_usize, 0..4), wait_cost in 0..8_u64) {
        let program = program.pinned(pins);
        let graph = program.graph();
        let order = graph.order(Trace::CriticalPath);
        let allows = |task: usize, lane: usize| match &program.tasks[task].pin[..] {
            [] => !reserved.contains(&lane),
            pin => pin.contains(&lane),
        };
        let outcome = graph.schedule(&order, LaneOptions::new(lanes).reserve(reserved.clone()).wait_cost(wait_cost));
        if let Some(&homeless) = order.iter().find(|&&task| !(0..lanes).any(|lane| allows(task, lane))) {
            prop_assert_eq!(outcome, Err(Error::NoLane(homeless)));
            return Ok(());
        }
        let schedule = outcome.unwrap();
        program.judge(&graph, &schedule, wait_cost)?;
        prop_assert!(has_no_wait_to_spare(&graph, &schedule));
        prop_assert!(order.iter().all(|&task| allows(task, schedule.lane_of(task))));

        let mut shifted = members(&schedule);
        shifted.insert(0, &[]);
        let breaks_a_pin = |&task: &usize| !program.tasks[task].pin.is_empty() && !allows(task, schedule.lane_of(task) + 1);
        let verdict = check_lanes(graph.tasks(), &shifted, waits(&schedule));
        prop_assert_eq!(matches!(verdict, Err(Violation::WrongLane { .. })), order.iter().any(breaks_a_pin));
    }

    #[test]
    fn an_assignment_is_kept_and_given_its_waits(program in programs(1..16), lanes in vec(0..5_usize, 16), wait_cost in 0..8_u64) {
        let graph = program.graph();
        let order = graph.order(Trace::Program);
        let schedule = graph.schedule_assigned(&order, LaneOptions::new(5).wait_cost(wait_cost), |task| lanes[task]).unwrap();
        program.judge(&graph, &schedule, wait_cost)?;
        prop_assert!(has_no_wait_to_spare(&graph, &schedule));
        prop_assert!(order.iter().all(|&task| schedule.lane_of(task) == lanes[task]));
    }

    #[test]
    fn no_run_exceeds_the_budget(program in programs(1..11), pins in pins(), strategy in 0..3_usize, slack in 0..30_usize, wait_cost in 0..4_u64) {
        let program = program.pinned(pins);
        let graph = program.graph();
        let order = graph.order(STRATEGIES[strategy]);
        let options = LaneOptions::new(4).wait_cost(wait_cost);
        let peak = program.peak(&order);
        for budget in [peak, peak + slack] {
            let schedule = graph.schedule(&order, options.memory_budget(budget)).unwrap();
            program.judge(&graph, &schedule, wait_cost)?;
            prop_assert!(program.peak_of_any_run(&schedule) <= budget);
        }
        let generous = graph.schedule(&order, options.memory_budget(usize::MAX)).unwrap();
        let free = graph.schedule(&order, options).unwrap();
        prop_assert_eq!((generous.makespan(), waits(&generous).len()), (free.makespan(), waits(&free).len()));
        if peak > 0 {
            let refusal = graph.schedule(&order, options.memory_budget(peak - 1));
            prop_assert!(matches!(refusal, Err(Error::OverBudget { needed, .. }) if needed == peak), "{:?}", refusal);
        }
    }

    #[test]
    fn the_queue_offers_exactly_the_tasks_whose_upstream_has_finished(program in programs(1..16), turns in vec(any::<usize>(), 16)) {
        let graph = program.graph();
        let order = graph.order(Trace::CriticalPath);
        let conflicts = program.conflicts();
        let queue = graph.ready_queue(&order).unwrap();
        let mut claims = Vec::new();
        let mut taken = Vec::new();
        let mut finished = Vec::new();
        for turn in &turns[..order.len()] {
            let is_ready = |task: usize| conflicts.iter().all(|&(before, after)| after != task || finished.contains(&before));
            let ready: Vec<usize> = order.iter().copied().filter(|task| !taken.contains(task) && is_ready(*task)).collect();
            for &task in &ready {
                claims.push(queue.try_take().unwrap());
                prop_assert_eq!(claims[claims.len() - 1].task(), task);
            }
            taken.extend(ready);
            let reason = if taken.len() == order.len() { TryTakeError::Closed } else { TryTakeError::NotReady };
            prop_assert_eq!((queue.try_take().err(), queue.is_finished()), (Some(reason), false));
            let claim = claims.swap_remove(turn % claims.len());
            finished.push(claim.task());
            claim.finish();
        }
        prop_assert!(queue.is_finished());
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

    /// These graphs are wide enough that their labels leave many pairs to the search.
    #[test]
    fn happens_before_finds_every_path_and_no_other(wishes in vec((0..150_usize, 1..60_usize), 100..600), stride in prop_oneof![Just(1_usize), Just(77)]) {
        const COUNT: usize = 150;
        // A stride above 1 makes edges run against program order.
        let forward = wishes.into_iter().map(|(before, span)| (before, before + span)).filter(|&(_, after)| after < COUNT);
        let edges: Vec<_> = forward.map(|(before, after)| (before * stride % COUNT, after * stride % COUNT)).collect();
        let mut tasks = Tasks::new();
        (0..COUNT).for_each(|_| _ = tasks.add_task());
        edges.iter().for_each(|&(before, after)| tasks.add_edge(before, after));
        let graph = Graph::new(tasks).unwrap();
        for (task, reached) in closure(COUNT, &edges).iter().enumerate() {
            prop_assert_eq!(&(0..COUNT).map(|other| graph.happens_before(task, other)).collect::<Vec<_>>(), reached);
        }
    }
}
