//! A segment's specialisations, behind guards on everything that each one read.

use std::sync::{Arc, Mutex, MutexGuard};

use oarlock_ir::Program;
use oarlock_kernels::Sizes;

use super::Specialization;
use crate::Error;
use crate::base::threads::lock;
use crate::compile::Segment;
use crate::run::Held;
use crate::run::compiled::Compiled;

/// What one entering value was.
struct Guard {
    shape: Sizes,
    elements: Option<Box<[u8]>>,
}

impl Guard {
    fn holds(&self, value: &Held) -> bool {
        self.shape == value.shaped.shape
            && self.elements.as_ref().is_none_or(|elements| **elements == *value.as_slice())
    }
}

struct Entry {
    guards: Vec<Guard>,
    observed: bool,
    plan: Arc<Specialization>,
}

/// The most recently used comes last.
#[derive(Default)]
pub(crate) struct Cache(Mutex<Vec<Entry>>);

impl Cache {
    fn entries(&self) -> MutexGuard<'_, Vec<Entry>> {
        lock(&self.0)
    }

    pub fn count(&self) -> usize {
        self.entries().len()
    }
}

impl Segment {
    /// The plan for the values that are in `slots`.
    pub fn specialization(
        &self,
        compiled: &Compiled,
        slots: &[Option<Held>],
        observed: bool,
    ) -> Result<Arc<Specialization>, Error> {
        let entering = || self.entering.iter().map(|value| Held::at(slots, value.slot));
        let fits = |entry: &Entry| {
            entry.observed == observed && entry.guards.iter().zip(entering()).all(|(guard, value)| guard.holds(value))
        };
        let mut entries = self.cache.entries();
        if let Some(position) = entries.iter().rposition(fits) {
            let plan = entries[position].plan.clone();
            entries[position..].rotate_left(1);
            return Ok(plan);
        }
        compiled.note_miss(entries.last().map(|latest| self.explain_miss(&compiled.program, latest, slots)));
        drop(entries);

        let plan = Arc::new(Specialization::new(compiled, self, &entering().collect::<Vec<_>>(), observed)?);
        let guards = self.entering.iter().zip(entering()).map(|(entering, value)| Guard {
            shape: value.shaped.shape.clone(),
            elements: entering.guarded.then(|| value.as_slice().into()),
        });
        let entry = Entry { guards: guards.collect(), observed, plan: plan.clone() };
        let mut entries = self.cache.entries();
        // Another thread may have made the same plan meanwhile.
        let stale = entries.iter().position(fits).or((entries.len() >= compiled.options.cache_capacity).then_some(0));
        let evicted = stale.map(|position| entries.remove(position));
        entries.push(entry);
        drop((entries, evicted));
        Ok(plan)
    }

    fn explain_miss(&self, program: &Program, latest: &Entry, slots: &[Option<Held>]) -> String {
        let values = self.entering.iter().map(|entering| (entering.value, Held::at(slots, entering.slot)));
        let Some((guard, (id, value))) =
            latest.guards.iter().zip(values).find(|(guard, (_, value))| !guard.holds(value))
        else {
            return "one run is observed, and the other is not".into();
        };
        let name = match (program.producer(id), program.inputs().iter().find(|input| input.value == id)) {
            (Some(producer), _) => format!("the result of {}", producer.describe()),
            (None, Some(input)) => format!("input {:?}", input.name),
            (None, None) => "a loop's parameter".into(),
        };
        if guard.shape == value.shaped.shape {
            format!("{name} sets a size, and its value has changed")
        } else {
            format!("{name} has shape {:?}, not {:?}", value.shaped.shape, guard.shape)
        }
    }
}
