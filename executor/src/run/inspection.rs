//! What `inspect` learns from a run.

use std::sync::Arc;

use indexmap::IndexMap;
use oarlock_ir::{Op, ValueId};

use crate::compile::SegmentId;
use crate::hardware::Side;
use crate::specialize::{Plan, Planner};
use crate::{Report, Step};

/// Something that a run may do many times, and that a report lists once.
#[derive(PartialEq, Eq, Hash)]
enum Key {
    Segment(SegmentId),
    Transfer { value: ValueId, to: Side },
}

enum Item {
    /// Among a segment's plans, the one with the largest arena.
    Plan(Arc<Plan>),
    Transfer(Box<Step>),
}

pub(crate) struct Inspection {
    /// In the order in which they were first met.
    items: IndexMap<Key, Item>,
    most_pooled_bytes: usize,
    /// Whether the program is one segment on the host, whose plan can be made with no kernel running.
    pub(super) only_plans: bool,
}

impl Inspection {
    pub fn new(only_plans: bool) -> Self {
        Self { items: IndexMap::new(), most_pooled_bytes: 0, only_plans }
    }

    pub(super) fn note_plan(&mut self, segment: SegmentId, plan: &Arc<Plan>, pooled_bytes: usize) {
        let key = Key::Segment(segment);
        if !matches!(self.items.get(&key), Some(Item::Plan(known)) if known.arena_bytes >= plan.arena_bytes) {
            self.items.insert(key, Item::Plan(plan.clone()));
        }
        self.note_pooled(pooled_bytes);
    }

    /// Notes how many bytes the run now holds outside its arena.
    pub(super) fn note_pooled(&mut self, bytes: usize) {
        self.most_pooled_bytes = self.most_pooled_bytes.max(bytes);
    }

    pub(super) fn note_transfer(&mut self, value: ValueId, to: Side, step: Step) {
        self.items.insert(Key::Transfer { value, to }, Item::Transfer(Box::new(step)));
    }

    pub fn report(&self, planner: &Planner) -> Report {
        let mut plans = Vec::new();
        let mut steps = Vec::new();
        for item in self.items.values() {
            match item {
                Item::Plan(plan) => {
                    steps.extend(plan.trace_order.iter().map(|&step| plan.describe_step(&planner.program, step)));
                    plans.push(plan);
                }
                Item::Transfer(step) => steps.push(Step::clone(step)),
            }
        }
        let instructions = planner.program.instructions();
        Report {
            instructions: instructions.filter(|instruction| !matches!(instruction.op(), Op::Constant(_))).count(),
            weight_bytes: planner.weight_bytes(),
            largest_weights: planner.largest_weights(),
            arena_bytes: plans.iter().map(|plan| plan.arena_bytes).max().unwrap_or(0),
            lower_bound_bytes: plans.iter().map(|plan| plan.lower_bound_bytes).max().unwrap_or(0),
            pooled_bytes: self.most_pooled_bytes,
            segments: plans.len(),
            lanes: plans.iter().map(|plan| plan.lanes.len()).max().unwrap_or(1),
            steps,
        }
    }
}
