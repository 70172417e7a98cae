//! A tree of named variables: state that outlives a run.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use indexmap::IndexMap;

use crate::{Error, Tensor};

#[derive(Default)]
struct Node {
    parent: Option<Arc<Node>>,
    children: AtomicUsize,
    variables: Mutex<IndexMap<String, Tensor>>,
}

impl Node {
    fn variables(&self) -> MutexGuard<'_, IndexMap<String, Tensor>> {
        self.variables.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.parent.iter().for_each(|parent| _ = parent.children.fetch_sub(1, Ordering::Relaxed));
    }
}

/// Named tensors. A name that a scope does not have is looked up in its parent.
///
/// Clones are the same scope. It is freed once its last clone and its last child have been dropped.
#[derive(Clone, Default)]
pub struct Scope(Arc<Node>);

impl Scope {
    /// A root with no variables.
    pub fn new() -> Self {
        Self::default()
    }

    /// A new scope under this one.
    pub fn child(&self) -> Self {
        self.0.children.fetch_add(1, Ordering::Relaxed);
        Self(Arc::new(Node {
            parent: Some(self.0.clone()),
            children: AtomicUsize::new(0),
            variables: Mutex::default(),
        }))
    }

    /// How many of its own children are alive.
    pub fn children(&self) -> usize {
        self.0.children.load(Ordering::Relaxed)
    }

    /// The variable of this name, here or in the nearest ancestor that has one.
    pub fn get(&self, name: &str) -> Result<Option<Tensor>, Error> {
        let mut lineage = std::iter::successors(Some(&*self.0), |node| node.parent.as_deref());
        Ok(lineage.find_map(|node| node.variables().get(name).cloned()))
    }

    /// Sets a variable of this scope, which hides any of that name in its ancestors.
    pub fn set(&self, name: impl Into<String>, value: Tensor) -> Result<(), Error> {
        self.0.variables().insert(name.into(), value);
        Ok(())
    }

    /// Drops a variable of this scope, and says whether it had one.
    pub fn remove(&self, name: &str) -> Result<bool, Error> {
        Ok(self.0.variables().swap_remove(name).is_some())
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.0.variables().iter()).finish()
    }
}
