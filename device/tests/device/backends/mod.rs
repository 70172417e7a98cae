//! Back ends that are written as an outsider would write them.

#![allow(unsafe_code)]

pub mod lazy;
pub mod remote;
pub mod workers;
