#![doc = include_str!("../README.md")]

mod backend;
mod binding;
mod buffer;
pub mod conformance;
mod context;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod erased;
mod error;
mod event;
mod fork;
mod host;
mod job;
mod launch;
mod pinned;
mod place;
mod range_lock;
pub mod sim;
mod slice;
mod stream;
mod work;

pub use backend::Backend;
pub use binding::{Binding, Context, Handle, Switched};
pub use buffer::Buffer;
pub use context::ContextPool;
pub use device::{CallersContext, Device};
pub use error::Error;
pub use event::{Event, TimedEvent};
pub use fork::Fork;
pub use job::Job;
pub use launch::Launch;
pub use pinned::PinnedBuffer;
pub use place::Place;
pub use slice::{Slice, SliceMut};
pub use stream::{Graph, Stream};
pub use work::{NativeCall, Work};
