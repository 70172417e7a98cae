//! A segment's plans, behind guards on everything that each one was made from.
//!
//! A plan depends on the shape of each value that enters, and on the elements of those that set a size. There are few
//! plans and the latest usually fits, so they are simply tried in turn, from the most recently used.

use std::sync::{Arc, Mutex};

use oarlock_ir::{Program, ValueId};
use oarlock_kernels::Sizes;

use super::{Argument, Capacity, Plan, Setting};
use crate::base::threads::lock;
use crate::compile::Segment;

/// What one entering value was when a plan was made.
struct Guard {
    shape: Sizes,
    /// An axis that may have any length, since the plan is for a cache's capacity.
    elastic_axis: Option<usize>,
    elements: Option<Box<[u8]>>,
}

impl Guard {
    fn holds(&self, argument: Argument<'_>) -> bool {
        let shape = &argument.shaped.shape;
        let has_shape = match self.elastic_axis {
            None => self.shape == *shape,
            Some(axis) => self.shape[..axis] == shape[..axis] && self.shape[axis + 1..] == shape[axis + 1..],
        };
        has_shape && self.elements.as_deref().is_none_or(|elements| elements == argument.host_bytes)
    }
}

struct Entry {
    guards: Vec<Guard>,
    is_observed: bool,
    capacities: Box<[Capacity]>,
    plan: Arc<Plan>,
}

impl Entry {
    fn fits<'a>(&self, arguments: impl Iterator<Item = Argument<'a>>, setting: Setting<'_>) -> bool {
        self.is_observed == setting.is_observed
            && *self.capacities == *setting.capacities
            && self.guards.iter().zip(arguments).all(|(guard, value)| guard.holds(value))
    }
}

/// The most recently used comes last.
#[derive(Default)]
pub(super) struct Cache(Mutex<Vec<Entry>>);

impl Cache {
    pub fn count(&self) -> usize {
        lock(&self.0).len()
    }

    /// The plan whose guards hold, which becomes the most recently used.
    pub fn find<'a>(
        &self,
        arguments: impl Iterator<Item = Argument<'a>> + Clone,
        setting: Setting<'_>,
    ) -> Option<Arc<Plan>> {
        let mut entries = lock(&self.0);
        let position = entries.iter().rposition(|entry| entry.fits(arguments.clone(), setting))?;
        let plan = entries[position].plan.clone();
        entries[position..].rotate_left(1);
        Some(plan)
    }

    /// Keeps a plan that was made for these arguments. If `capacity` are kept already, the least recently used goes.
    pub fn insert(
        &self,
        segment: &Segment,
        arguments: &[Argument<'_>],
        setting: Setting<'_>,
        plan: Arc<Plan>,
        capacity: usize,
    ) {
        let mut guards = Vec::with_capacity(arguments.len());
        for (entering, argument) in segment.entering.iter().zip(arguments) {
            let elements = if entering.is_guarded { Some(argument.host_bytes.into()) } else { None };
            guards.push(Guard { shape: argument.shaped.shape.clone(), elastic_axis: entering.elastic_axis, elements });
        }
        let mut entries = lock(&self.0);
        // Another thread may have made the same plan meanwhile.
        let evicted = match entries.iter().position(|entry| entry.fits(arguments.iter().copied(), setting)) {
            Some(duplicate) => Some(entries.remove(duplicate)),
            None if entries.len() >= capacity => Some(entries.remove(0)),
            None => None,
        };
        entries.push(Entry { guards, is_observed: setting.is_observed, capacities: setting.capacities.into(), plan });
        // Dropping a plan's kernels takes a while, so the lock goes first.
        drop(entries);
        drop(evicted);
    }

    /// Why the most recently used plan does not fit, or `None` if there is no plan.
    pub fn explain_miss(
        &self,
        program: &Program,
        segment: &Segment,
        arguments: &[Argument<'_>],
        setting: Setting<'_>,
    ) -> Option<String> {
        let entries = lock(&self.0);
        let latest = entries.last()?;
        for ((guard, &argument), entering) in latest.guards.iter().zip(arguments).zip(&segment.entering) {
            if guard.holds(argument) {
                continue;
            }
            let name = describe_value(program, entering.value);
            return Some(if guard.shape == argument.shaped.shape {
                format!("{name} sets a size, and its value has changed")
            } else {
                format!("{name} has shape {:?}, not {:?}", argument.shaped.shape, guard.shape)
            });
        }
        if *latest.capacities != *setting.capacities {
            return Some("a cache has room for another number of rows".into());
        }
        if latest.is_observed == setting.is_observed {
            return Some("another run was still making the same one".into());
        }
        Some("one run is observed, and the other is not".into())
    }
}

fn describe_value(program: &Program, value: ValueId) -> String {
    if let Some(producer) = program.producer(value) {
        format!("the result of {}", producer.describe())
    } else if let Some(input) = program.inputs().iter().find(|input| input.value == value) {
        format!("input {:?}", input.name)
    } else {
        "a loop's parameter".into()
    }
}
