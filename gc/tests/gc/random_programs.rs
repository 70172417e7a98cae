//! Plans for random programs on lanes, judged by running them: every read must find the bytes that were written.

use std::collections::BTreeMap;

use oarlock_gc::{Buffers, Effort, Error, Location, Options, Order, Violation, check_locations};
use proptest::collection::vec;
use proptest::prelude::*;

#[derive(Clone, Debug)]
struct Recipe {
    kind: u8,
    operands: [usize; 2],
    size: usize,
    alignment: usize,
    lane: usize,
    fate: u8,
}

fn recipes() -> impl Strategy<Value = Vec<Recipe>> {
    let recipe = (0..8_u8, [0..3_usize, 0..6_usize], 0..5_usize, 0..3_u32, 0..3_usize, 0..12_u8);
    let recipe = recipe.prop_map(|(kind, operands, size, shift, lane, fate)| Recipe {
        kind,
        operands,
        size: 2 * size,
        alignment: 1 << (shift / 2),
        lane,
        fate,
    });
    vec(recipe, 1..24)
}

/// A buffer or view, and the label that each of its bytes must hold once written.
#[derive(Clone, Debug)]
struct Value {
    buffer: usize,
    labels: Vec<(usize, usize)>,
    writers: Vec<usize>,
}

#[derive(Debug, Default)]
struct Task {
    lane: usize,
    reads: Vec<Value>,
    writes: Vec<Value>,
    in_place: bool,
}

#[derive(Debug, Default)]
struct Program {
    buffers: Buffers,
    input: Option<Value>,
    results: Vec<Value>,
    tasks: Vec<Task>,
    /// Bit `a` of `ancestors[b]` says that task `a` happens before task `b`.
    ancestors: Vec<u32>,
}

impl Program {
    fn new(recipes: &[Recipe], lanes: usize, shares: bool) -> Self {
        let mut program = Self::default();
        let input = program.fresh(4, 2);
        program.buffers.mark_external(input.buffer).unwrap();
        let mut values = vec![input.clone()];
        program.input = Some(input);
        for recipe in recipes {
            let [left, right] = recipe.operands.map(|back| values[values.len() - 1 - back % values.len()].clone());
            let mut task = Task { lane: recipe.lane % lanes, ..Task::default() };
            let value = match recipe.kind {
                0 if shares => {
                    let start = (recipe.size / 6).min(left.labels.len());
                    let buffer = program.buffers.add_view(left.buffer, start, left.labels.len() - start);
                    values.push(Value { buffer, labels: left.labels[start..].to_vec(), ..left });
                    continue;
                }
                1 | 2 if shares && left.labels.len() + right.labels.len() < 64 => {
                    program.concatenate([left, right], task)
                }
                3..=5 if shares => {
                    let output = program.fresh(left.labels.len(), recipe.alignment);
                    for operand in [&left, &right] {
                        program.buffers.offer_in_place(program.tasks.len(), operand.buffer, output.buffer);
                    }
                    task.in_place = true;
                    program.compute(vec![left, right], output, task)
                }
                _ => {
                    task.writes.push(program.fresh(recipe.operands[1], 1));
                    let output = program.fresh(recipe.size, recipe.alignment);
                    program.compute(vec![left], output, task)
                }
            };
            match recipe.fate {
                0 if shares => program.buffers.mark_external(value.buffer).unwrap(),
                1 if shares => program.buffers.keep(value.buffer),
                _ => {}
            }
            if shares && recipe.fate < 2 {
                program.results.push(value.clone());
            }
            values.push(value);
        }
        program
    }

    fn fresh(&mut self, size: usize, alignment: usize) -> Value {
        let buffer = self.buffers.add(size, alignment);
        Value { buffer, labels: (0..size).map(|byte| (buffer, byte)).collect(), writers: Vec::new() }
    }

    fn compute(&mut self, reads: Vec<Value>, output: Value, mut task: Task) -> Value {
        task.reads = reads;
        task.writes.push(output.clone());
        Value { writers: vec![self.add_task(task)], ..output }
    }

    fn concatenate(&mut self, parts: [Value; 2], mut task: Task) -> Value {
        let labels: Vec<_> = parts.iter().flat_map(|part| part.labels.clone()).collect();
        let mut whole = Value { buffer: self.buffers.add(labels.len(), 2), labels, writers: Vec::new() };
        let mut offset = 0;
        for part in parts {
            whole.writers.extend(&part.writers);
            if !self.buffers.offer_inside(part.buffer, whole.buffer, offset) {
                let buffer = self.buffers.add_view(whole.buffer, offset, part.labels.len());
                task.writes.push(Value { buffer, ..part.clone() });
                task.reads.push(part.clone());
            }
            offset += part.labels.len();
        }
        if !task.writes.is_empty() {
            whole.writers.push(self.add_task(task));
        }
        whole
    }

    fn add_task(&mut self, task: Task) -> usize {
        let id = self.tasks.len();
        let buffer = |value: &Value| value.buffer;
        self.buffers.add_uses(id, task.reads.iter().map(buffer), task.writes.iter().map(buffer));
        let previous = self.tasks.iter().rposition(|other| other.lane == task.lane);
        let upstream = task.reads.iter().flat_map(|value| value.writers.iter().copied()).chain(previous);
        self.ancestors.push(upstream.fold(0, |set, before| set | self.ancestors[before] | 1 << before));
        self.tasks.push(task);
        id
    }

    fn happens_before(&self, first: usize, second: usize) -> bool {
        self.ancestors[second] >> first & 1 == 1
    }

    fn order(&self) -> Order {
        let sequence: Vec<usize> = (0..self.tasks.len()).collect();
        Order::lanes(&sequence, |task| self.tasks[task].lane, |first, second| self.happens_before(first, second))
            .unwrap()
    }

    fn edges(&self) -> impl Iterator<Item = (usize, usize)> {
        let pairs = (0..self.tasks.len()).flat_map(|second| (0..second).map(move |first| (first, second)));
        pairs.filter(|&(first, second)| self.happens_before(first, second))
    }

    fn users(&self, buffer: usize) -> Vec<usize> {
        let uses = |task: &Task| task.reads.iter().chain(&task.writes).any(|value| value.buffer == buffer);
        (0..self.tasks.len()).filter(|&task| uses(&self.tasks[task])).collect()
    }

    /// Whether a run that always takes the ready task that `ranks` favours reads only the right bytes.
    fn runs_correctly(&self, locations: &[Location], ranks: &[u8]) -> bool {
        let bytes = |value: &Value| -> Vec<_> {
            let Location { external: space, offset, .. } = locations[value.buffer];
            (offset..).map(|address| (space, address)).zip(value.labels.iter().copied()).collect()
        };
        let mut memory: BTreeMap<_, _> = self.input.iter().flat_map(bytes).collect();
        let holds = |memory: &BTreeMap<_, _>, value: &Value| {
            bytes(value).iter().all(|(address, label)| memory.get(address) == Some(label))
        };
        let mut done = 0_u32;
        let is_ready = |task: usize, done: u32| done >> task & 1 == 0 && self.ancestors[task] & !done == 0;
        while let Some(id) = (0..self.tasks.len()).filter(|&task| is_ready(task, done)).max_by_key(|&task| ranks[task])
        {
            let task = &self.tasks[id];
            let before = task.reads.iter().all(|value| holds(&memory, value));
            let written: Vec<_> = task.writes.iter().flat_map(bytes).collect();
            memory.extend(written.iter().copied());
            let is_reused =
                |value: &Value| task.in_place && locations[value.buffer] == locations[task.writes[0].buffer];
            let after = task.reads.iter().all(|value| is_reused(value) || holds(&memory, value));
            if !before || !after || written.iter().any(|(address, label)| memory[address] != *label) {
                return false;
            }
            done |= 1 << id;
        }
        self.input.iter().chain(&self.results).all(|value| holds(&memory, value))
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn plans_run_correctly_however_lanes_interleave(recipes in recipes(), lanes in 1..4_usize, runs in vec(vec(any::<u8>(), 24), 4)) {
        let program = Program::new(&recipes, lanes, true);
        let sequence: Vec<usize> = (0..program.tasks.len()).collect();
        let relation = Order::from_relation(&sequence, |first, second| program.happens_before(first, second)).unwrap();
        let graph = Order::from_edges(&sequence, program.edges()).unwrap();
        for (order, effort) in [(program.order(), Effort::Fast), (relation, Effort::Steps(5_000)), (graph, Effort::Fast)] {
            let plan = program.buffers.plan(&order, Options::default().effort(effort)).unwrap();
            prop_assert_eq!(plan.check(&program.buffers, &order), Ok(()));
            prop_assert!(plan.arena_size() >= plan.lower_bound());
            prop_assert!(runs.iter().all(|ranks| program.runs_correctly(plan.locations(), ranks)));
        }
    }

    #[test]
    fn plans_keep_fixed_offsets(recipes in recipes(), lanes in 1..4_usize, wishes in vec((any::<usize>(), 0..24_usize), 1..5), ranks in vec(any::<u8>(), 24)) {
        let mut program = Program::new(&recipes, lanes, true);
        let count = program.buffers.len();
        let wishes = wishes.into_iter().map(|(buffer, offset)| (buffer % count, offset));
        let fixed: Vec<_> = wishes.filter(|&(buffer, offset)| program.buffers.fix_offset(buffer, offset).is_ok()).collect();
        let order = program.order();
        for effort in [Effort::Fast, Effort::Steps(0), Effort::Steps(5_000)] {
            let plan = match program.buffers.plan(&order, Options::default().alignment(4).effort(effort)) {
                Err(Error::FixedOverlap(..)) if fixed.len() > 1 => continue,
                outcome => outcome.unwrap(),
            };
            prop_assert!(fixed.iter().all(|&(buffer, offset)| plan.location(buffer) == Location::in_arena(offset)));
            prop_assert_eq!(plan.check(&program.buffers, &order), Ok(()));
            prop_assert!(program.runs_correctly(plan.locations(), &ranks));
        }
    }

    #[test]
    fn the_checker_rejects_every_move_that_breaks_a_run(recipes in recipes(), lanes in 1..4_usize, offset in 0..12_usize, ranks in vec(any::<u8>(), 24)) {
        let program = Program::new(&recipes, lanes, true);
        let order = program.order();
        let plan = program.buffers.plan(&order, Options::default()).unwrap();
        for moved in 0..program.buffers.len() {
            let mut locations = plan.locations().to_vec();
            locations[moved] = Location::in_arena(offset);
            let is_accepted = check_locations(&program.buffers, &order, &locations, 1 << 20).is_ok();
            prop_assert!(!is_accepted || program.runs_correctly(&locations, &ranks), "moved {}", moved);
        }
    }

    #[test]
    fn the_checker_rejects_a_moved_offset_exactly_when_it_clashes(recipes in recipes(), lanes in 1..4_usize, moved: usize, slot in 0..8_usize) {
        let program = Program::new(&recipes, lanes, false);
        let order = program.order();
        let mut locations = program.buffers.plan(&order, Options::default()).unwrap().locations().to_vec();
        let moved = 1 + moved % (locations.len() - 1);
        locations[moved] = Location::in_arena(2 * slot);
        let written = program.tasks.iter().flat_map(|task| &task.writes);
        let extents: BTreeMap<_, _> = written.map(|value| match locations[value.buffer] {
            Location { external: None, offset, .. } => (value.buffer, offset..offset + value.labels.len()),
            _ => unreachable!("only the input is external"),
        }).collect();
        let precedes = |first, second| {
            program.users(first).iter().all(|&early| program.users(second).iter().all(|&late| program.happens_before(early, late)))
        };
        let is_wrong = extents.iter().any(|(&other, extent)| {
            other != moved && extent.clone().any(|byte| extents[&moved].contains(&byte)) && !precedes(other, moved) && !precedes(moved, other)
        });
        let verdict = check_locations(&program.buffers, &order, &locations, 1 << 20);
        prop_assert_eq!(matches!(verdict, Err(Violation::Overlap(..))), is_wrong);
        prop_assert_eq!(verdict.is_ok(), !is_wrong);
    }

    #[test]
    fn last_users_are_the_users_that_precede_no_other(recipes in recipes(), lanes in 1..4_usize) {
        let program = Program::new(&recipes, lanes, false);
        let releases = program.buffers.releases(&program.order()).unwrap();
        let graph = Order::from_edges(&Vec::from_iter(0..program.tasks.len()), program.edges()).unwrap();
        let graph_releases = program.buffers.releases(&graph).unwrap();
        for buffer in 0..program.buffers.len() {
            let users = program.users(buffer);
            let is_last = |&task: &usize| !users.iter().any(|&other| program.happens_before(task, other));
            let last: Vec<usize> = users.iter().copied().filter(is_last).collect();
            prop_assert_eq!(releases.last_users(buffer), &last);
            prop_assert_eq!(graph_releases.last_users(buffer), &last);
            for task in 0..program.tasks.len() {
                prop_assert_eq!(releases.after(task).contains(&buffer), buffer != 0 && last.contains(&task));
            }
        }
    }
}
