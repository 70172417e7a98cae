#![doc = include_str!("../README.md")]

mod backend;
mod binding;
mod buffer;
mod context;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod error;
mod host;
mod pinned;
pub mod sim;
mod stream;

pub use binding::{Binding, Context, Handle, Switched};
pub use buffer::Buffer;
pub use context::ContextPool;
pub use device::{CallersContext, Device, Place};
pub use error::Error;
pub use pinned::PinnedBuffer;
pub use stream::{Address, Event, Graph, Stream};
