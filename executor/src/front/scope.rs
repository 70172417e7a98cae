//! A tree of named variables: state that outlives a run.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use indexmap::{IndexMap, IndexSet};

use crate::base::threads::lock;
use crate::{DeviceTensor, Error, Tensor};

/// The variables that one run will store.
pub(crate) type Names = Arc<IndexSet<String>>;

#[derive(Default)]
struct Variables {
    values: IndexMap<String, DeviceTensor>,
    /// The names that each run in flight will write.
    claimed: Vec<Names>,
}

impl Variables {
    fn check_unclaimed(&self, name: &str) -> Result<(), Error> {
        if self.claimed.iter().any(|names| names.contains(name)) {
            let message = format!("variable {name:?} is being written by a run that has not ended");
            return Err(Error::input(message).with_line("give each concurrent run a scope of its own"));
        }
        Ok(())
    }
}

#[derive(Default)]
struct Node {
    parent: Option<Arc<Node>>,
    children: AtomicUsize,
    variables: Mutex<Variables>,
}

impl Node {
    fn variables(&self) -> MutexGuard<'_, Variables> {
        lock(&self.variables)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // A loop, so that a long line of scopes does not overflow the stack.
        let mut next = self.parent.take();
        while let Some(parent) = next {
            parent.children.fetch_sub(1, Ordering::Relaxed);
            next = Arc::into_inner(parent).and_then(|mut parent| parent.parent.take());
        }
    }
}

/// Named tensors, which a run [reads and writes](crate::RunOptions::scope). A name that a scope does not have is looked
/// up in its parent. Writing never reaches the parent.
///
/// Clones are the same scope. It is freed once its last clone and its last child have been dropped.
#[derive(Clone, Default)]
pub struct Scope(Arc<Node>);

/// A run's sole right to write some of a scope's variables, until it is dropped.
pub(crate) struct Writer<'a> {
    scope: &'a Scope,
    names: &'a Names,
}

impl Scope {
    /// A root with no variables.
    pub fn new() -> Self {
        Self::default()
    }

    /// A new scope under this one.
    pub fn child(&self) -> Self {
        self.0.children.fetch_add(1, Ordering::Relaxed);
        let parent = Some(self.0.clone());
        Self(Arc::new(Node { parent, children: AtomicUsize::new(0), variables: Mutex::default() }))
    }

    /// How many of its own children are alive.
    pub fn children(&self) -> usize {
        self.0.children.load(Ordering::Relaxed)
    }

    /// The variable of this name, here or in the nearest ancestor that has one. One that a run has left on a device is
    /// downloaded.
    pub fn get(&self, name: &str) -> Result<Option<Tensor>, Error> {
        self.look_up(&[name]).pop().flatten().map(|value| value.download()).transpose()
    }

    /// Sets a variable of this scope, which hides any of that name in its ancestors. It is an error if a run that will
    /// write it is in flight.
    pub fn set(&self, name: impl Into<String>, value: impl Into<DeviceTensor>) -> Result<(), Error> {
        let name = name.into();
        let value = value.into();
        let mut variables = self.0.variables();
        variables.check_unclaimed(&name)?;
        variables.values.insert(name, value);
        Ok(())
    }

    /// Drops a variable of this scope, and says whether it had one. It is an error if a run that will write it is in
    /// flight.
    pub fn remove(&self, name: &str) -> Result<bool, Error> {
        let mut variables = self.0.variables();
        variables.check_unclaimed(name)?;
        Ok(variables.values.swap_remove(name).is_some())
    }

    /// Reads several variables, and each scope's at one moment, so that they never show part of a run's stores.
    pub(crate) fn look_up(&self, names: &[impl AsRef<str>]) -> Vec<Option<DeviceTensor>> {
        let mut found = vec![None; names.len()];
        for node in std::iter::successors(Some(&*self.0), |node| node.parent.as_deref()) {
            let variables = node.variables();
            for (name, slot) in names.iter().zip(&mut found).filter(|(_, slot)| slot.is_none()) {
                *slot = variables.values.get(name.as_ref()).cloned();
            }
        }
        found
    }

    pub(crate) fn claim<'a>(&'a self, names: &'a Names) -> Result<Writer<'a>, Error> {
        let mut variables = self.0.variables();
        names.iter().try_for_each(|name| variables.check_unclaimed(name))?;
        variables.claimed.push(names.clone());
        Ok(Writer { scope: self, names })
    }
}

impl Writer<'_> {
    /// Sets all the variables at once, from values in the order of their names.
    pub fn commit(self, values: impl IntoIterator<Item = DeviceTensor>) {
        let mut variables = self.scope.0.variables();
        for (name, value) in self.names.iter().zip(values) {
            match variables.values.get_mut(name) {
                Some(slot) => *slot = value,
                None => _ = variables.values.insert(name.clone(), value),
            }
        }
    }
}

impl Drop for Writer<'_> {
    fn drop(&mut self) {
        self.scope.0.variables().claimed.retain(|names| !Arc::ptr_eq(names, self.names));
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.0.variables().values.iter()).finish()
    }
}
