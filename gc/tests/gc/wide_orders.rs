//! Orders with more chains than are tracked: plans stay safe, releases stay prompt, and the checkers stay exact.

use oarlock_gc::{Buffers, Location, Options, Order, Violation, check_locations, check_races};

/// Stages of branches, each stage forked from one task and joined by the next stage's fork. Task `i` writes buffer `i`.
struct Stages {
    buffers: Buffers,
    operands: Vec<Vec<usize>>,
}

/// With these, there is room for about 700 chains.
const BRANCHES: usize = 1000;
const DEPTH: usize = 3;
const STAGE: usize = 1 + BRANCHES * DEPTH;
const TASKS: usize = 2 * STAGE + 1;
/// The first task of the last branch of the first stage, which no chain holds.
const LAST_BRANCH: usize = STAGE - DEPTH;

impl Stages {
    fn new() -> Self {
        let operands_of = |task: usize| match task % STAGE {
            0 => (task.saturating_sub(STAGE)..task).step_by(DEPTH).skip(1).collect(),
            within if (within - 1) % DEPTH == 0 => vec![task - within],
            _ => vec![task - 1],
        };
        let operands: Vec<Vec<usize>> = (0..TASKS).map(operands_of).collect();
        let mut buffers = Buffers::new();
        for (task, operands) in operands.iter().enumerate() {
            let result = buffers.add(8, 1);
            buffers.add_uses(task, operands.iter().copied(), [result]);
            operands.iter().for_each(|&operand| buffers.offer_in_place(task, operand, result));
        }
        Self { buffers, operands }
    }

    fn happens_before(first: usize, second: usize) -> bool {
        let branch = |task: usize| (task % STAGE).checked_sub(1).map(|within| within / DEPTH);
        first < second
            && (first / STAGE < second / STAGE || branch(first).is_none_or(|own| Some(own) == branch(second)))
    }

    fn order(&self) -> Order {
        let edges =
            self.operands.iter().enumerate().flat_map(|(task, own)| own.iter().map(move |&operand| (operand, task)));
        Order::from_edges(&Vec::from_iter(0..TASKS), edges).unwrap()
    }

    /// Whether each buffer is freed just as its last user ends, in a run that takes the branches from the last back.
    fn frees_promptly(&self, order: &Order) -> bool {
        let mut run: Vec<usize> = (0..TASKS).collect();
        run.sort_by_key(|&task| (task / STAGE, task % STAGE > 0, BRANCHES - (task % STAGE).div_ceil(DEPTH)));
        let mut last_users = Vec::from_iter(0..TASKS);
        let mut freed_by = vec![Vec::new(); TASKS];
        let releases = self.buffers.releases(order).unwrap();
        let countdown = releases.countdown();
        for task in run {
            self.operands[task].iter().for_each(|&operand| last_users[operand] = task);
            countdown.end_task(task, |buffer| freed_by[buffer].push(task));
        }
        freed_by.iter().zip(last_users).all(|(freers, last)| freers == &[last])
    }

    /// The arena's size, once each byte is seen to pass only from a buffer to one that follows all of its users.
    fn safe_arena_size(&self, order: &Order) -> usize {
        let plan = self.buffers.plan(order, Options::default()).unwrap();
        let mut users = vec![Vec::new(); TASKS];
        for (task, operands) in self.operands.iter().enumerate() {
            operands.iter().chain([&task]).for_each(|&buffer| users[buffer].push(task));
        }
        let mut holders = vec![None; plan.arena_size()];
        for buffer in 0..TASKS {
            for holder in
                holders[plan.location(buffer).offset..][..8].iter_mut().filter_map(|byte| byte.replace(buffer))
            {
                assert!(users[holder].iter().all(|&user| user == buffer || Self::happens_before(user, buffer)));
            }
        }
        plan.arena_size()
    }
}

#[test]
fn a_wide_graph_is_planned_released_and_checked() {
    let mut stages = Stages::new();
    let order = stages.order();
    assert!(!order.is_exact() && stages.frees_promptly(&order));
    // Even with no reuse within a branch, the second stage has the first one's bytes.
    assert!(stages.safe_arena_size(&order) <= 8 * (DEPTH + 1) * BRANCHES);

    let plan = stages.buffers.plan(&order, Options::default()).unwrap();
    assert_eq!(plan.check(&stages.buffers, &order), Ok(()));
    let mut locations: Vec<_> = (0..TASKS).map(|buffer| Location::in_arena(8 * buffer)).collect();
    let mut verdict_of_sharing = |first: usize, second: usize| {
        let own = std::mem::replace(&mut locations[second], Location::in_arena(8 * first));
        let verdict = check_locations(&stages.buffers, &order, &locations, 8 * TASKS);
        locations[second] = own;
        verdict
    };
    assert_eq!(verdict_of_sharing(LAST_BRANCH, LAST_BRANCH + 2), Ok(()));
    assert_eq!(verdict_of_sharing(LAST_BRANCH - 3, LAST_BRANCH), Err(Violation::Overlap(LAST_BRANCH - 3, LAST_BRANCH)));

    stages.buffers.read(LAST_BRANCH + 2, LAST_BRANCH);
    assert_eq!(check_races(&stages.buffers, &order), Ok(()));
    stages.buffers.read(LAST_BRANCH, LAST_BRANCH - 3);
    assert!(matches!(check_races(&stages.buffers, &order), Err(Violation::Race { second: LAST_BRANCH, .. })));
}

#[test]
fn a_wide_relation_is_planned_and_released_and_the_checker_says_what_it_cannot_tell() {
    let stages = Stages::new();
    let order = Order::from_relation(&Vec::from_iter(0..TASKS), Stages::happens_before).unwrap();
    assert!(!order.is_exact() && stages.frees_promptly(&order));
    assert!(stages.safe_arena_size(&order) <= 8 * (DEPTH + 1) * BRANCHES);
    assert!(matches!(check_races(&stages.buffers, &order), Err(Violation::Undecided(..))));
}
