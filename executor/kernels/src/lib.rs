#![doc = include_str!("../README.md")]
#![allow(unsafe_code)]

mod boxes;
mod experts;
mod halt;
mod kernel;
mod layout;
mod machine;
pub mod reference;
mod sequence;
mod team;
mod trees;
mod tuned;
mod work;

pub use kernel::{Bare, Bytes, Call, Error, Fallback, InPlaceAppend, Kernel, Operand, Queue, Request};
pub use layout::{Layout, Sizes};
pub use machine::{Caches, Features, Machine, Tier};
pub use team::{Crew, Team, Workers};
pub use tuned::{
    Accepts, Ceilings, Packing, Part, Recipe, Source, Window, accepts, append_in_place, copy, measure_ceilings, prepare,
};
pub use work::Work;
