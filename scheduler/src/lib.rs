#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod check;
mod dot;
mod error;
mod graph;
mod lanes;
mod lists;
mod memory;
mod order;
mod reduce;
mod tasks;

pub use check::{Violation, check_edges, check_lanes, check_order};
pub use error::Error;
pub use graph::Graph;
pub use lanes::{LaneOptions, Schedule, Wait};
pub use order::Strategy;
pub use tasks::{TaskBuilder, Tasks};

/// A task: its index in the order of declaration, which is program order.
pub type TaskId = usize;

/// A resource or an alias of one: its index in the order of declaration.
pub type ResourceId = usize;
