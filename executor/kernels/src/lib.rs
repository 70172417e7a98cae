#![doc = include_str!("../README.md")]
#![allow(unsafe_code)]

// The tests' support is also compiled into `oarlock-cuda`, so it calls this crate by its name.
#[cfg(test)]
extern crate self as oarlock_kernels;

mod halt;
mod kernel;
mod layout;
mod machine;
pub mod reference;
mod sequence;
#[cfg(test)]
#[path = "../tests/support/mod.rs"]
mod support;
mod team;
mod tuned;
mod work;

pub use kernel::{Bare, Bytes, Call, Error, Kernel, Operand, Queue, Request};
pub use layout::{Layout, Sizes};
pub use machine::{Machine, Tier};
pub use team::{Crew, Team};
pub use tuned::{Accepts, Ceilings, Packing, Part, Window, accepts, copy, measure_ceilings, prepare};
pub use work::Work;
