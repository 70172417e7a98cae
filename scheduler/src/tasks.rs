//! The scheduler's input: resources, and the tasks that read and write them.

use crate::lane_set::LaneSet;
use crate::{Error, ResourceId, TaskId};

/// A large graph is planned at the speed of memory, so tables hold 32-bit indices. An access can make two edges.
pub(crate) const MOST_ENTRIES: usize = i32::MAX as usize;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Resource {
    /// The resource that this one is an alias or a view of, or itself.
    owner: u32,
    pub(crate) bytes: usize,
    pub(crate) kept: bool,
}

/// Says that one resource's bytes are some of another's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Nesting {
    pub(crate) inner: ResourceId,
    pub(crate) outer: ResourceId,
    pub(crate) offset: usize,
    /// An alias has none, since it is all of the outer resource.
    pub(crate) size: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Access {
    resource: u32,
    pub(crate) writes: bool,
}

impl Access {
    /// As the task named it, which may be by an alias or a view.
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
    pub(crate) nestings: Vec<Nesting>,
    /// By task, up to the last one that is pinned.
    pins: Vec<Option<LaneSet>>,
    mistake: Option<Error>,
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

    /// Declares a resource. Its size matters only to what counts memory: [`Graph::peak_bytes`](crate::Graph::peak_bytes),
    /// [`Strategy::LowestMemory`](crate::Strategy::LowestMemory) and a [budget](crate::LaneOptions::memory_budget).
    /// Give zero for one that should not count.
    pub fn add_resource(&mut self, bytes: usize) -> ResourceId {
        let id = self.resources.len();
        self.resources.push(Resource { owner: id as u32, bytes, kept: false });
        id
    }

    /// Declares another name for `base`. Touching either touches both.
    pub fn add_alias(&mut self, base: ResourceId) -> ResourceId {
        self.add_name(base, 0, None)
    }

    /// Declares an alias of `size` bytes of `base`, from `offset` on. Tasks that touch no byte in common need no order.
    ///
    /// All of the resource behind it is live while any of it is. A view of a view must lie within that.
    pub fn add_view(&mut self, base: ResourceId, offset: usize, size: usize) -> ResourceId {
        self.add_name(base, offset, Some(size))
    }

    /// Makes `part` the `size` bytes of `whole` from `offset` on, as if it had been declared as that
    /// [view](Self::add_view). This holds for tasks that are already declared too, such as the producers of a concatenation.
    ///
    /// The part must not be an alias, a view or a part already. Its own size no longer counts.
    pub fn place_inside(&mut self, part: ResourceId, whole: ResourceId, offset: usize, size: usize) {
        if self.is_declared(part) && self.is_declared(whole) {
            self.nestings.push(Nesting { inner: part, outer: whole, offset, size: Some(size) });
        }
    }

    /// Changes the size of a resource, or of the one behind an alias or a view.
    pub fn set_bytes(&mut self, resource: ResourceId, bytes: usize) {
        if self.is_declared(resource) {
            let owner = self.resources[resource].owner as usize;
            self.resources[owner].bytes = bytes;
        }
    }

    /// Counts a resource as live until the end of the run, as a result is.
    pub fn keep(&mut self, resource: ResourceId) {
        if self.is_declared(resource) {
            self.resources[resource].kept = true;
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

    /// The lanes that a task may run on, if it is pinned.
    pub(crate) fn pin_of(&self, task: TaskId) -> Option<LaneSet> {
        self.pins.get(task).copied().flatten()
    }

    /// The number of tasks, resources, reads, writes and edges.
    pub(crate) fn entry_count(&self) -> usize {
        self.len() + self.resources.len() + self.accesses.len() + self.edges.len()
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        if self.entry_count() > MOST_ENTRIES {
            return Err(Error::TooLarge);
        }
        if let Some(mistake) = &self.mistake {
            return Err(mistake.clone());
        }
        let unknown = self.edges.iter().map(|&(before, after)| before.max(after)).find(|&task| task >= self.len());
        match unknown {
            Some(task) => Err(Error::UnknownTask(task)),
            None => Ok(()),
        }
    }

    fn add_name(&mut self, base: ResourceId, offset: usize, size: Option<usize>) -> ResourceId {
        let is_declared = self.is_declared(base);
        let id = self.add_resource(0);
        if is_declared {
            self.resources[id].owner = self.resources[base].owner;
            self.nestings.push(Nesting { inner: id, outer: base, offset, size });
        }
        id
    }

    /// Whether a resource is declared. One that is not is noted as a mistake.
    fn is_declared(&mut self, resource: ResourceId) -> bool {
        if resource >= self.resources.len() {
            self.mistake.get_or_insert(Error::UnknownResource(resource));
        }
        resource < self.resources.len()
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

    /// Pins the task to one lane of every [`Schedule`](crate::Schedule), such as a stream for copies.
    pub fn lane(self, lane: usize) -> Self {
        self.lanes([lane])
    }

    /// Pins the task to a class of lanes, such as the streams of one device. The scheduler chooses among them.
    pub fn lanes(self, lanes: impl IntoIterator<Item = usize>) -> Self {
        let mut class = LaneSet::EMPTY;
        let mut is_valid = true;
        for lane in lanes {
            class = class.with(lane);
            is_valid &= class.contains(lane);
        }
        if !is_valid || class == LaneSet::EMPTY {
            self.tasks.mistake.get_or_insert(Error::InvalidPin(self.id));
        }
        self.tasks.pins.resize(self.id + 1, None);
        self.tasks.pins[self.id] = Some(class);
        self
    }

    /// The task's id.
    pub fn id(self) -> TaskId {
        self.id
    }

    fn touches(self, resources: impl IntoIterator<Item = ResourceId>, writes: bool) -> Self {
        for resource in resources {
            if self.tasks.is_declared(resource) {
                self.tasks.accesses.push(Access { resource: resource as u32, writes });
            }
        }
        self
    }
}
