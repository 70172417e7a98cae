#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod check;
mod dot;
mod error;
mod extents;
mod graph;
mod lane_set;
mod lanes;
mod lists;
mod memory;
mod order;
mod queue;
mod reach;
mod reduce;
mod tasks;
mod tiles;
mod writers;

pub use check::{Violation, check_edges, check_lanes, check_order};
pub use error::Error;
pub use graph::Graph;
pub use lanes::{LaneOptions, Schedule, Wait};
pub use order::Strategy;
pub use queue::{Claim, ReadyQueue, TryTakeError};
pub use tasks::{TaskBuilder, Tasks};

/// A task: its index in the order of declaration, which is program order.
pub type TaskId = usize;

/// A resource, or an alias or a view of one: its index in the order of declaration.
pub type ResourceId = usize;
