//! Finds which bytes each alias, view and part stands for.
//!
//! Following a resource outwards through all that it lies in ends at its *root*, which has bytes of its own. A root is
//! *tiled* if some task writes less than all of it. Only then can two tasks touch it, one of them writing, and not conflict.

use crate::lists::Lists;
use crate::tasks::Nesting;
use crate::{Error, ResourceId, TaskId, Tasks};

/// Some bytes of a root.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) root: ResourceId,
    start: usize,
    end: usize,
}

impl Extent {
    /// A declared size says what a resource counts for, and may be zero. So a root reaches as far as any view can.
    fn all_of(root: ResourceId) -> Self {
        Self { root, start: 0, end: usize::MAX }
    }

    /// The extent of a resource that lies in this one.
    fn narrow(self, nesting: Nesting) -> Result<Self, Error> {
        let Some(size) = nesting.size else { return Ok(self) };
        if nesting.offset.checked_add(size).is_none_or(|end| end > self.end - self.start) {
            return Err(Error::OutOfBounds(nesting.inner));
        }
        let start = self.start + nesting.offset;
        Ok(Self { start, end: start + size, ..self })
    }
}

/// A task's read or write of at least one byte of a root.
#[derive(Clone, Copy, Default)]
pub(crate) struct Touch {
    pub(crate) task: TaskId,
    pub(crate) root: ResourceId,
    pub(crate) start: usize,
    pub(crate) end: usize,
    pub(crate) writes: bool,
}

/// Each resource's extent. The tables are empty when every resource is a root.
#[derive(Clone, Debug, Default)]
pub(crate) struct Extents {
    extents: Vec<Extent>,
    is_tiled: Vec<bool>,
}

impl Extents {
    /// Checks the declarations and resolves them, in linear time however deep resources nest.
    pub(crate) fn new(tasks: &Tasks) -> Result<Self, Error> {
        tasks.validate()?;
        if tasks.nestings.is_empty() {
            return Ok(Self::default());
        }
        let count = tasks.resources.len();
        let mut nesting_of: Vec<Option<&Nesting>> = vec![None; count];
        for nesting in &tasks.nestings {
            if nesting_of[nesting.inner].replace(nesting).is_some() {
                return Err(Error::InvalidPlacement(nesting.inner));
            }
        }

        let mut extents: Vec<Extent> = (0..count).map(Extent::all_of).collect();
        let mut is_on_path = vec![false; count];
        let mut path = Vec::new();
        for mut resource in 0..count {
            // Each nesting is taken once, so the walk stops at a root or at a resource that is resolved already.
            while let Some(&nesting) = nesting_of[resource].take() {
                is_on_path[resource] = true;
                path.push(nesting);
                resource = nesting.outer;
            }
            if is_on_path[resource] {
                return Err(Error::InvalidPlacement(resource));
            }
            while let Some(nesting) = path.pop() {
                is_on_path[nesting.inner] = false;
                extents[nesting.inner] = extents[nesting.outer].narrow(nesting)?;
            }
        }

        let mut is_tiled = vec![false; count];
        for access in tasks.accesses.iter().filter(|access| access.writes) {
            let extent = extents[access.resource()];
            is_tiled[extent.root] |= extent != Extent::all_of(extent.root);
        }
        Ok(Self { extents, is_tiled })
    }

    pub(crate) fn of(&self, resource: ResourceId) -> Extent {
        self.extents.get(resource).copied().unwrap_or(Extent::all_of(resource))
    }

    pub(crate) fn is_tiled(&self, root: ResourceId) -> bool {
        self.is_tiled.get(root) == Some(&true)
    }

    pub(crate) fn has_tiles(&self) -> bool {
        self.is_tiled.contains(&true)
    }

    /// A task's reads and writes, less those of empty views.
    pub(crate) fn touches<'a>(&'a self, tasks: &'a Tasks, task: TaskId) -> impl Iterator<Item = Touch> + Clone + 'a {
        tasks.accesses_of(task).iter().filter_map(move |access| {
            let Extent { root, start, end } = self.of(access.resource());
            if start < end { Some(Touch { task, root, start, end, writes: access.writes }) } else { None }
        })
    }

    /// For each root that is wanted, its touches in program order. A task's reads come before its writes.
    pub(crate) fn histories(&self, tasks: &Tasks, is_wanted: impl Fn(ResourceId) -> bool) -> Lists<Touch> {
        let touches = (0..tasks.len()).flat_map(|task| {
            let reads = self.touches(tasks, task).filter(|touch| !touch.writes);
            reads.chain(self.touches(tasks, task).filter(|touch| touch.writes))
        });
        let wanted = touches.filter(|touch| is_wanted(touch.root));
        Lists::group(tasks.resources.len(), wanted.map(|touch| (touch.root, touch)))
    }
}
