//! A tree of named variables: state that outlives a run.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use indexmap::{IndexMap, IndexSet};
use oarlock_ir::DType;
use oarlock_kernels::Sizes;

use crate::base::threads::lock;
use crate::memory::Prefix;
use crate::{DeviceTensor, Error, Tensor};

/// The variables that one run will store.
pub(crate) type Names = Arc<IndexSet<String>>;

/// The value of a variable.
#[derive(Clone)]
pub(crate) enum Variable {
    Tensor(DeviceTensor),
    /// What runs append to, with room to grow.
    Cache(Prefix),
}

impl Variable {
    pub fn dtype(&self) -> DType {
        match self {
            Self::Tensor(tensor) => tensor.dtype,
            Self::Cache(prefix) => prefix.layout().dtype,
        }
    }

    pub fn shape(&self) -> Sizes {
        match self {
            Self::Tensor(tensor) => tensor.shape.clone(),
            Self::Cache(prefix) => prefix.shape(),
        }
    }

    /// Its elements on the host. A cache is copied.
    pub fn to_tensor(&self) -> Result<Tensor, Error> {
        match self {
            Self::Tensor(tensor) => tensor.download(),
            Self::Cache(prefix) => Ok(Tensor::from_storage(self.dtype(), prefix.shape(), prefix.gather()?.into())),
        }
    }
}

impl fmt::Debug for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor(tensor) => tensor.fmt(f),
            Self::Cache(prefix) => prefix.fmt(f),
        }
    }
}

/// A variable that has been looked up.
#[derive(Clone)]
pub(crate) struct Found {
    pub value: Variable,
    /// Whether the scope itself has it, rather than an ancestor.
    pub is_own: bool,
}

/// The variables that a run in flight will write.
struct Claim {
    names: Names,
    /// The run's thread, if it is writing over rows that a cache among them holds now. They must not be read until it ends.
    overwriter: Option<ThreadId>,
}

#[derive(Default)]
struct Variables {
    values: IndexMap<String, Variable>,
    claims: Vec<Claim>,
}

impl Variables {
    fn check_unclaimed(&self, name: &str) -> Result<(), Error> {
        if self.claims.iter().any(|claim| claim.names.contains(name)) {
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
    /// Signalled when a run that was overwriting has ended.
    settled: Condvar,
}

impl Node {
    fn variables(&self) -> MutexGuard<'_, Variables> {
        lock(&self.variables)
    }

    /// The variables, once no run is overwriting any whose name `is_wanted`. That run's own thread cannot wait for it, as a
    /// signal handler or a custom kernel would.
    fn settled_variables(&self, is_wanted: impl Fn(&Names) -> bool) -> Result<MutexGuard<'_, Variables>, Error> {
        let mut variables = self.variables();
        while let Some(overwriter) =
            variables.claims.iter().find_map(|claim| claim.overwriter.filter(|_| is_wanted(&claim.names)))
        {
            if overwriter == thread::current().id() {
                return Err(Error::input("a cache cannot be read from within the run that is writing over it"));
            }
            variables = self.settled.wait(variables).unwrap_or_else(PoisonError::into_inner);
        }
        Ok(variables)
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

    /// A new scope under this one. It shares this one's caches, and copies one only if another scope has appended to it too.
    pub fn child(&self) -> Self {
        self.0.children.fetch_add(1, Ordering::Relaxed);
        let parent = Some(self.0.clone());
        let children = AtomicUsize::new(0);
        Self(Arc::new(Node { parent, children, variables: Mutex::default(), settled: Condvar::new() }))
    }

    /// How many of its own children are alive.
    pub fn children(&self) -> usize {
        self.0.children.load(Ordering::Relaxed)
    }

    /// The variable of this name, here or in the nearest ancestor that has one. One that a run has left on a device is
    /// downloaded, and a cache is copied. The tensor never changes.
    pub fn get(&self, name: &str) -> Result<Option<Tensor>, Error> {
        self.look_up(&[name])?.pop().flatten().map(|found| found.value.to_tensor()).transpose()
    }

    /// Whether this scope or an ancestor has a variable of this name.
    pub fn contains(&self, name: &str) -> bool {
        self.lineage().any(|node| node.variables().values.contains_key(name))
    }

    /// Cuts each cache that is longer back to `length` rows, as if no more had been appended. This copies nothing, and
    /// never reaches the parent. It is an error if a run that will write one of them is in flight.
    ///
    /// A *cache* is a [carried](crate::Options::carry) value that a run has made longer by appending to it. Other variables
    /// stay as they are: one that has only been [set](Self::set), a cache of a fixed size, or a recurrent state.
    pub fn truncate(&self, length: usize) -> Result<(), Error> {
        let shortened = |value: &Variable| match value {
            Variable::Cache(prefix) if prefix.layout().can_grow && prefix.length() > length => {
                Some(Variable::Cache(prefix.truncated(length)))
            }
            _ => None,
        };
        // What each name would become, from the nearest scope that has it.
        let mut visible = IndexMap::new();
        let mut own = self.0.variables();
        let mut note = |variables: &Variables| {
            for (name, value) in &variables.values {
                visible.entry(name.clone()).or_insert_with(|| shortened(value));
            }
        };
        note(&own);
        for ancestor in self.lineage().skip(1) {
            note(&*ancestor.settled_variables(|_| true)?);
        }
        let changed: Vec<_> = visible.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        changed.iter().try_for_each(|(name, _)| own.check_unclaimed(name))?;
        own.values.extend(changed);
        Ok(())
    }

    /// Sets a variable of this scope, which hides any of that name in its ancestors. It is an error if a run that will
    /// write it is in flight.
    pub fn set(&self, name: impl Into<String>, value: impl Into<DeviceTensor>) -> Result<(), Error> {
        let name = name.into();
        let value = value.into();
        let mut variables = self.0.variables();
        variables.check_unclaimed(&name)?;
        variables.values.insert(name, Variable::Tensor(value));
        Ok(())
    }

    /// Drops a variable of this scope, and says whether it had one. It is an error if a run that will write it is in
    /// flight.
    pub fn remove(&self, name: &str) -> Result<bool, Error> {
        let mut variables = self.0.variables();
        variables.check_unclaimed(name)?;
        Ok(variables.values.swap_remove(name).is_some())
    }

    /// This scope, and then its ancestors.
    fn lineage(&self) -> impl Iterator<Item = &Node> {
        std::iter::successors(Some(&*self.0), |node| node.parent.as_deref())
    }

    /// Reads several variables, and each scope's at one moment, so that they never show part of a run's stores.
    pub(crate) fn look_up(&self, names: &[impl AsRef<str>]) -> Result<Vec<Option<Found>>, Error> {
        let mut found = vec![None; names.len()];
        for (depth, node) in self.lineage().enumerate() {
            let lacks_one_of = |claimed: &Names| {
                names.iter().zip(&found).any(|(name, slot)| Option::is_none(slot) && claimed.contains(name.as_ref()))
            };
            let variables = node.settled_variables(lacks_one_of)?;
            for (name, slot) in names.iter().zip(&mut found).filter(|(_, slot)| slot.is_none()) {
                let value = variables.values.get(name.as_ref()).cloned();
                *slot = value.map(|value| Found { value, is_own: depth == 0 });
            }
        }
        Ok(found)
    }

    pub(crate) fn claim<'a>(&'a self, names: &'a Names) -> Result<Writer<'a>, Error> {
        let mut variables = self.0.variables();
        names.iter().try_for_each(|name| variables.check_unclaimed(name))?;
        variables.claims.push(Claim { names: names.clone(), overwriter: None });
        Ok(Writer { scope: self, names })
    }
}

impl Writer<'_> {
    /// Gives the variable at this position among the names other memory, which holds the same elements.
    pub fn relocate(&self, variable: usize, prefix: Prefix) {
        let name = self.names[variable].clone();
        let earlier = self.scope.0.variables().values.insert(name, Variable::Cache(prefix));
        // Freeing a buffer takes a while, so the lock has gone first.
        drop(earlier);
    }

    /// Calls `claim` while no one can look a variable up. If that succeeds, no one can look up this writer's until it is dropped.
    pub fn begin_overwriting(&self, claim: impl FnOnce() -> bool) -> bool {
        let mut variables = self.scope.0.variables();
        if !claim() {
            return false;
        }
        for own in variables.claims.iter_mut().filter(|claim| Arc::ptr_eq(&claim.names, self.names)) {
            own.overwriter.get_or_insert_with(|| thread::current().id());
        }
        true
    }

    /// Sets all the variables at once, from values in the order of their names.
    pub fn commit(self, values: impl IntoIterator<Item = Variable>) {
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
        let mut variables = self.scope.0.variables();
        let own = variables.claims.iter().position(|claim| Arc::ptr_eq(&claim.names, self.names));
        if own.is_some_and(|own| variables.claims.swap_remove(own).overwriter.is_some()) {
            self.scope.0.settled.notify_all();
        }
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.0.variables().values.iter()).finish()
    }
}
