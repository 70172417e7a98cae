#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod buffers;
mod byte_map;
mod check;
mod countdown;
mod error;
mod in_place;
mod lists;
mod liveness;
mod options;
mod order;
mod pack;
mod plan;
mod pool;
mod releases;

pub use buffers::Buffers;
pub use check::{Violation, check_locations, check_offsets, check_races};
pub use countdown::Countdown;
pub use error::Error;
pub use options::{Effort, Options};
pub use order::Order;
pub use pack::{Item, Packing, pack};
pub use plan::{Location, Plan};
pub use pool::{Allocator, Charge, Fence, Lease, NoFence, Pool, PoolError, PoolOptions, Statistics, StreamId};
pub use releases::Releases;

/// A task: any index below the length of the [`Order`].
pub type TaskId = usize;

/// A buffer or a view of one: its index in the order of declaration.
pub type BufferId = usize;

/// A large program is planned at the speed of memory, so tables hold 32-bit indices, with a bit to spare.
const MOST_ENTRIES: usize = i32::MAX as usize;
