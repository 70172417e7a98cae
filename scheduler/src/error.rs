//! What can be wrong with a description of tasks, or with an order given for them.

use crate::{ResourceId, TaskId};

/// Why tasks cannot be scheduled.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A resource was named before it was declared.
    #[error("resource {0} is used before it is declared")]
    UnknownResource(ResourceId),
    /// An explicit edge names a task that was never declared.
    #[error("an edge names task {0}, which is not declared")]
    UnknownTask(TaskId),
    /// A view or a part reaches past the end of the view or part that it lies in.
    #[error("resource {0} reaches past the end of the bytes that it lies in")]
    OutOfBounds(ResourceId),
    /// A resource was placed inside itself, or inside another although it already lay in one.
    #[error("resource {0} is placed inside itself, or inside two others")]
    InvalidPlacement(ResourceId),
    /// A task is pinned to no lane at all, or to one that no schedule can have.
    #[error("task {0} must be pinned to at least one lane, and only to lanes below 64")]
    InvalidPin(TaskId),
    /// No lane is left for a task: its pin, the number of lanes, the reserved lanes or its assignment rule out each one.
    #[error("task {0} has no lane to run on: compare its pin with the lanes that it is offered")]
    NoLane(TaskId),
    /// An order needs more memory than the budget even on one lane, and more lanes never need less.
    #[error(
        "the budget is {budget} bytes, and the order needs {needed} even on one lane: \
         raise the budget, or take the order for the lowest memory"
    )]
    #[non_exhaustive]
    OverBudget {
        /// The budget asked for.
        budget: usize,
        /// The least budget that this order can meet.
        needed: usize,
    },
    /// The tasks of one cycle, lowest id first. Each must run before the next, and the last before the first.
    #[error("tasks wait for each other in a cycle: {}", describe_cycle(.0))]
    Cycle(Vec<TaskId>),
    /// An order omits or repeats a task, or puts one ahead of a task that it depends on.
    #[error("the order must hold task {0} exactly once, after the tasks that it depends on")]
    InvalidOrder(TaskId),
    /// Tasks, resources, reads, writes and edges together number 2³¹ or more.
    #[error("there are 2^31 or more tasks, resources, reads, writes and edges in all: split the graph")]
    TooLarge,
}

fn describe_cycle(members: &[TaskId]) -> String {
    members.iter().chain(members.first()).map(TaskId::to_string).collect::<Vec<_>>().join(" -> ")
}
