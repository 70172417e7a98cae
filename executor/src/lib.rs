#![doc = include_str!("../README.md")]

mod accelerator;
#[cfg(feature = "ndarray")]
mod arrays;
mod call;
mod compile;
mod compiled;
mod custom;
mod device_tensor;
mod error;
mod evaluate;
mod executor;
mod finite;
mod model;
mod observe;
mod options;
pub mod pipeline;
mod report;
mod run;
mod scope;
mod signature;
mod specialize;
mod tensor;
mod threads;
mod variables;

pub use custom::CustomKernel;
pub use device_tensor::{DeviceTensor, Input};
pub use error::{Error, ErrorKind, Failure};
pub use executor::Executor;
pub use model::{optimize, read_model};
pub use oarlock_device::{self as device, Place};
pub use oarlock_ir::{self as ir, DType, Element, Type};
pub use observe::{Observer, Profile, Span};
pub use options::{Cancellation, Mode, Options, Precision, RunOptions};
pub use report::{Ceilings, Report, Statistics, Step};
pub use scope::Scope;
pub use signature::Port;
pub use tensor::{Outputs, Tensor, TensorMut, TensorView};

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
