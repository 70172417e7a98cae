//! Which outputs a call gives and which it computes, with the program compiled for just those.
//!
//! The program is compiled for all its outputs at load, which decides its weights. A call that needs fewer gets one that is
//! compiled for them, with plans of its own and the same weights.

use std::sync::{Arc, Mutex};

use indexmap::IndexSet;

use super::Executor;
use crate::Error;
use crate::base::threads::lock;
use crate::compile::{Compiled, Request, compile};
use crate::front::interface::OutputSet;
use crate::run::Targets;
use crate::specialize::Plans;

/// An executor keeps this many selections beside that of all outputs. The number is a judgement: most callers have one.
const MOST_SELECTIONS: usize = 8;

/// The program, compiled for some of its outputs.
pub(super) struct Variant {
    /// The hidden outputs are in this set too.
    computed: OutputSet,
    pub compiled: Compiled,
    pub plans: Plans,
}

pub(super) struct Selection {
    /// The outputs that the call returns, and their names.
    pub returned: OutputSet,
    pub names: Arc<IndexSet<String>>,
    pub variant: Arc<Variant>,
}

pub(super) struct Selections {
    pub all: Arc<Selection>,
    /// The most recently used comes last.
    recent: Mutex<Vec<Arc<Selection>>>,
}

impl Variant {
    pub fn new(computed: OutputSet, compiled: Compiled) -> Self {
        Self { computed, plans: Plans::new(&compiled.root), compiled }
    }
}

impl Selections {
    /// `whole` computes every output, and `names` are those of all that are not hidden.
    pub fn new(whole: Variant, names: Arc<IndexSet<String>>) -> Self {
        let all = Selection { returned: OutputSet::from_elem(true, names.len()), names, variant: Arc::new(whole) };
        Self { all: Arc::new(all), recent: Mutex::default() }
    }

    /// The number of plans that are kept, over all variants.
    pub fn cached_plans(&self) -> usize {
        let recent = lock(&self.recent);
        let mut variants: Vec<&Arc<Variant>> = recent.iter().chain([&self.all]).map(|known| &known.variant).collect();
        variants.sort_by_key(|variant| Arc::as_ptr(variant));
        variants.dedup_by_key(|variant| Arc::as_ptr(variant));
        variants.iter().map(|variant| variant.plans.count()).sum()
    }
}

impl Executor {
    /// The selection of a call that asks for the outputs of these names or else all, has these targets, and perhaps `stores`
    /// its variables.
    pub(super) fn select(
        &self,
        names: Option<&[&str]>,
        targets: &Targets<'_>,
        stores: bool,
    ) -> Result<Arc<Selection>, Error> {
        let all = &self.selections.all;
        let mut returned = match names {
            Some(names) => self.signature.interface.select(&all.names, names)?,
            None if targets.is_empty() => return Ok(all.clone()),
            None => all.returned.clone(),
        };
        let mut computed = returned.clone();
        computed.resize(all.variant.computed.len(), false);
        for (output, _) in targets.iter() {
            returned[output] = false;
            computed[output] = true;
        }
        for &output in self.variables.written_outputs.iter().filter(|_| stores) {
            computed[output] = true;
        }

        // Compiling takes less time than a first plan, so other calls wait for it rather than repeat it.
        let mut recent = lock(&self.selections.recent);
        let is_same = |known: &Arc<Selection>| known.returned == returned && known.variant.computed == computed;
        if let Some(position) = recent.iter().rposition(is_same) {
            recent[position..].rotate_left(1);
            return Ok(recent[recent.len() - 1].clone());
        }
        let variant = match recent.iter().chain([all]).find(|known| known.variant.computed == computed) {
            Some(known) => known.variant.clone(),
            None => Arc::new(self.compile_variant(computed)?),
        };
        let names = all.names.iter().zip(&returned).filter(|(_, is_returned)| **is_returned);
        let names = Arc::new(names.map(|(name, _)| name.clone()).collect());
        if recent.len() == MOST_SELECTIONS {
            recent.remove(0);
        }
        let selection = Arc::new(Selection { returned, names, variant });
        recent.push(selection.clone());
        Ok(selection)
    }

    fn compile_variant(&self, computed: OutputSet) -> Result<Variant, Error> {
        let planner = &self.runtime.planner;
        let request = Request { wanted: &computed, links: &Vec::from_iter(self.variables.links()) };
        let compiled = compile(&planner.program, &planner.hardware, &request)?;
        Ok(Variant::new(computed, compiled))
    }
}
