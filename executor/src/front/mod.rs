//! The front door: reading a model, and the types that callers give to an executor and get from it.
//!
//! Every later phase builds on these, so nothing here knows of executors, plans or runs.

#[cfg(feature = "ndarray")]
mod arrays;
pub(crate) mod custom;
pub(crate) mod device_tensor;
pub(crate) mod interface;
pub(crate) mod log;
pub(crate) mod model;
pub(crate) mod observe;
pub(crate) mod options;
pub(crate) mod output_buffer;
pub(crate) mod report;
pub(crate) mod scope;
pub(crate) mod signature;
pub(crate) mod tensor;
pub mod text;
pub(crate) mod thread_pool;
pub(crate) mod trace;
pub(crate) mod value;
