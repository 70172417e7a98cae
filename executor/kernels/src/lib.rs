#![doc = include_str!("../README.md")]
#![allow(unsafe_code)]

pub mod cuda;
mod halt;
mod kernel;
mod layout;
mod machine;
pub mod reference;
mod sequence;
mod team;
mod tuned;
mod work;

pub use kernel::{Bytes, Call, Error, Kernel, Operand, Request};
pub use layout::{Layout, Sizes};
pub use machine::{Machine, Tier};
pub use team::{Crew, Cursors, Stretch, Team};
pub use tuned::{Accepts, Packing, Part, Window, accepts, copy, measure_ceilings, prepare};
pub use work::Work;
