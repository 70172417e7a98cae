//! The scheduler's input: resources, and the tasks that read and write them.

use crate::{Error, ResourceId, TaskId};

/// A large graph is planned at the speed of memory, so tables hold 32-bit indices. An access can make two edges.
pub(crate) const MOST_ENTRIES: usize = i32::MAX as usize;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Resource {
    /// The resource that this one is an alias of, or itself.
    root: u32,
    pub(crate) bytes: usize,
    pub(crate) kept: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Access {
    resource: u32,
    pub(crate) writes: bool,
}

impl Access {
    /// Never an alias.
    pub(crate) fn resource(self) -> ResourceId {
        self.resource as usize
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Task {
    first_access: usize,
    pub(crate) cost: u64,
    pub(crate) priority: i32,
    pub(crate) ordered: bool,
}

/// Tasks in program order, and the resources that they touch.
///
/// Ids count up from zero. Declaring never fails: the first mistake is reported by [`Graph::new`](crate::Graph::new).
#[derive(Clone, Debug, Default)]
pub struct Tasks {
    pub(crate) resources: Vec<Resource>,
    pub(crate) tasks: Vec<Task>,
    pub(crate) accesses: Vec<Access>,
    pub(crate) edges: Vec<(TaskId, TaskId)>,
    has_aliases: bool,
    unknown_resource: Option<ResourceId>,
}

impl Tasks {
    /// No tasks and no resources.
    pub fn new() -> Self {
        Self::default()
    }

    /// As [`new`](Self::new), with room for this many tasks and resources.
    pub fn with_capacity(tasks: usize, resources: usize) -> Self {
        Self {
            resources: Vec::with_capacity(resources),
            tasks: Vec::with_capacity(tasks),
            accesses: Vec::with_capacity(tasks.saturating_mul(3)),
            ..Self::default()
        }
    }

    /// Declares a resource. Its size matters only to [`Strategy::LowestMemory`](crate::Strategy::LowestMemory) and
    /// [`Graph::peak_bytes`](crate::Graph::peak_bytes): give zero for one that should not count.
    pub fn add_resource(&mut self, bytes: usize) -> ResourceId {
        let id = self.resources.len();
        self.resources.push(Resource { root: id as u32, bytes, kept: false });
        id
    }

    /// Declares another name for `base`. Touching either touches both.
    pub fn add_alias(&mut self, base: ResourceId) -> ResourceId {
        let id = self.resources.len();
        let root = self.root(base).unwrap_or(id) as u32;
        self.has_aliases = true;
        self.resources.push(Resource { root, bytes: 0, kept: false });
        id
    }

    /// Changes the size of a resource, or of the one behind an alias.
    pub fn set_bytes(&mut self, resource: ResourceId, bytes: usize) {
        if let Some(root) = self.root(resource) {
            self.resources[root].bytes = bytes;
        }
    }

    /// Counts a resource as live until the end of the run, as a result is.
    pub fn keep(&mut self, resource: ResourceId) {
        if let Some(root) = self.root(resource) {
            self.resources[root].kept = true;
        }
    }

    /// Declares the next task of the program, with cost 1, priority 0 and nothing read or written.
    pub fn add_task(&mut self) -> TaskBuilder<'_> {
        let id = self.tasks.len();
        self.tasks.push(Task { first_access: self.accesses.len(), cost: 1, priority: 0, ordered: false });
        TaskBuilder { tasks: self, id }
    }

    /// Requires `before` to end before `after` starts. The edge may run against program order.
    pub fn add_edge(&mut self, before: TaskId, after: TaskId) {
        self.edges.push((before, after));
    }

    /// The number of tasks.
    pub fn len(&self) -> usize {
        self.tasks.len()
    }

    /// Whether there are no tasks.
    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    pub(crate) fn accesses_of(&self, task: TaskId) -> &[Access] {
        let end = self.tasks.get(task + 1).map_or(self.accesses.len(), |next| next.first_access);
        &self.accesses[self.tasks[task].first_access..end]
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        if self.len() + self.resources.len() + self.accesses.len() + self.edges.len() > MOST_ENTRIES {
            return Err(Error::TooLarge);
        }
        if let Some(resource) = self.unknown_resource {
            return Err(Error::UnknownResource(resource));
        }
        let unknown = self.edges.iter().map(|&(before, after)| before.max(after)).find(|&task| task >= self.len());
        match unknown {
            Some(task) => Err(Error::UnknownTask(task)),
            None => Ok(()),
        }
    }

    /// The resource behind an alias. One that is not declared is noted as a mistake.
    fn root(&mut self, resource: ResourceId) -> Option<ResourceId> {
        if resource >= self.resources.len() {
            self.unknown_resource.get_or_insert(resource);
            return None;
        }
        Some(if self.has_aliases { self.resources[resource].root as usize } else { resource })
    }
}

/// Describes the task that [`Tasks::add_task`] just declared. Each call takes effect at once.
#[derive(Debug)]
pub struct TaskBuilder<'a> {
    tasks: &'a mut Tasks,
    id: TaskId,
}

impl TaskBuilder<'_> {
    /// The task follows the previous writer of each of these.
    pub fn reads(self, resources: impl IntoIterator<Item = ResourceId>) -> Self {
        self.touches(resources, false)
    }

    /// The task follows the previous writer of each of these, and every reader since.
    pub fn writes(self, resources: impl IntoIterator<Item = ResourceId>) -> Self {
        self.touches(resources, true)
    }

    /// How long the task takes, in any unit that all tasks share.
    pub fn cost(self, cost: u64) -> Self {
        self.tasks.tasks[self.id].cost = cost;
        self
    }

    /// Among ready tasks, [`Strategy::Program`](crate::Strategy::Program) takes the highest priority first.
    pub fn priority(self, priority: i32) -> Self {
        self.tasks.tasks[self.id].priority = priority;
        self
    }

    /// Whether the task has an effect that must stay in program order with all other such tasks.
    ///
    /// For several independent streams of effects, have each stream's tasks write one empty resource instead.
    pub fn ordered(self, ordered: bool) -> Self {
        self.tasks.tasks[self.id].ordered = ordered;
        self
    }

    /// The task's id.
    pub fn id(self) -> TaskId {
        self.id
    }

    fn touches(self, resources: impl IntoIterator<Item = ResourceId>, writes: bool) -> Self {
        for resource in resources {
            if let Some(resource) = self.tasks.root(resource) {
                self.tasks.accesses.push(Access { resource: resource as u32, writes });
            }
        }
        self
    }
}
