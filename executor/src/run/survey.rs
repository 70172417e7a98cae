//! What `inspect` learns from a run.

use std::sync::Arc;

use indexmap::IndexMap;
use oarlock_ir::{Op, ValueId};

use crate::compile::Segment;
use crate::compile::accelerator::Side;
use crate::run::compiled::Compiled;
use crate::specialize::Specialization;
use crate::{Report, Step};

#[derive(PartialEq, Eq, Hash)]
enum Key {
    /// By its address.
    Segment(usize),
    Transfer(ValueId, Side),
}

pub(crate) enum Surveyed {
    /// A segment's plan with the largest arena.
    Plan(Arc<Specialization>),
    Transfer(Box<Step>),
}

#[derive(Default)]
pub(crate) struct Survey {
    /// In the order in which they were first met.
    items: IndexMap<Key, Surveyed>,
    pooled_bytes: usize,
    /// Whether planning the only segment is all that is wanted.
    pub plan_only: bool,
}

impl Survey {
    pub fn new(plan_only: bool) -> Self {
        Self { plan_only, ..Self::default() }
    }

    pub(super) fn note_plan(&mut self, segment: &Segment, plan: &Arc<Specialization>, pooled_bytes: usize) {
        let key = Key::Segment(std::ptr::from_ref(segment).addr());
        if !matches!(self.items.get(&key), Some(Surveyed::Plan(known)) if known.arena_bytes >= plan.arena_bytes) {
            self.items.insert(key, Surveyed::Plan(plan.clone()));
        }
        self.pooled_bytes = self.pooled_bytes.max(pooled_bytes);
    }

    pub(super) fn note_transfer(&mut self, value: ValueId, to: Side, transfer: Surveyed) {
        self.items.insert(Key::Transfer(value, to), transfer);
    }

    pub fn report(&self, compiled: &Compiled) -> Report {
        let (mut plans, mut steps) = (Vec::new(), Vec::new());
        for item in self.items.values() {
            match item {
                Surveyed::Plan(plan) => {
                    steps.extend(plan.order.iter().map(|&step| plan.describe_step(&compiled.program, step)));
                    plans.push(plan);
                }
                Surveyed::Transfer(step) => steps.push(Step::clone(step)),
            }
        }
        let instructions = compiled.program.instructions();
        Report {
            instructions: instructions.filter(|instruction| !matches!(instruction.op(), Op::Constant(_))).count(),
            weight_bytes: compiled.weight_bytes(),
            arena_bytes: plans.iter().map(|plan| plan.arena_bytes).max().unwrap_or(0),
            lower_bound_bytes: plans.iter().map(|plan| plan.lower_bound_bytes).max().unwrap_or(0),
            pooled_bytes: self.pooled_bytes,
            segments: plans.len(),
            lanes: plans.iter().map(|plan| plan.lanes.len()).max().unwrap_or(1),
            steps,
        }
    }
}
