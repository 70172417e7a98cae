#![doc = include_str!("../README.md")]

// The folders are in the order of the path from a file to a result, and each uses only those before it.

// Errors, locks and the pool.
mod base;
mod memory;

// Load: a file becomes a program. The types that callers handle are here too.
mod front;

// The processor and the device that the options ask for, and their kernels.
mod hardware;

// Optimise: the program's defaults are bound, and passes fold and fuse it.
mod optimize;

// Compile: it is cut into segments, and each value that passes between them gets a slot.
mod compile;

// Its weights are laid out, and then filled.
mod weights;

// Specialise: a segment and its input shapes become a plan.
mod specialize;

// Run: a call finds memory for each plan, and replays it.
mod run;

// An executor takes a program through all those phases, and a pipeline is built on executors.
mod executor;
pub mod pipeline;

// What the libraries that stand in for ONNX Runtime share.
pub mod onnxruntime;

pub use base::error::{Error, ErrorKind, Failure};
pub use executor::Executor;
pub use front::custom::CustomKernel;
pub use front::device_tensor::{DeviceTensor, Input};
pub use front::interface::{Declaration, Dimension, Interface, Metadata, ValueKind};
pub use front::log::show_log;
pub use front::model::{Model, locate, read_model};
pub use front::observe::{Observer, Profile, Span};
pub use front::options::{Cancellation, Mode, Options, Precision, RunOptions};
pub use front::output_buffer::OutputBuffer;
pub use front::report::{Ceilings, DeviceCounts, Report, Statistics, Step, Weight};
pub use front::scope::Scope;
pub use front::signature::Port;
pub use front::tensor::{Outputs, Tensor, TensorView};
pub use front::text;
pub use front::thread_pool::ThreadPool;
pub use front::trace::save_trace;
pub use front::value::Value;
pub use oarlock_device::{self as device, Place};
pub use oarlock_import::{self as import, ModelFiles};
pub use oarlock_ir::{self as ir, DType, Element, TensorMut, Type};
pub use optimize::optimize;

/// The workspace's README, so that its example is tested.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../docs/devices.md")]
struct Devices;

#[cfg(doctest)]
#[doc = include_str!("../../docs/scopes.md")]
struct Scopes;

#[cfg(doctest)]
#[doc = include_str!("../../docs/models.md")]
struct Models;
