#![doc = include_str!("../README.md")]

mod accepted;
mod emit;
mod error;
pub mod files;
mod oar;
pub mod onnx;
mod options;
mod paddle;
#[cfg(test)]
mod page;
mod storage;

use std::path::Path;

pub use error::{Error, ErrorKind};
pub use files::{Imported, ModelFiles};
use oarlock_ir::Program;
pub use options::Options;

/// Reads an `.oar` file, a Paddle model's `.json` file or the folder that holds it, or any other file as ONNX.
///
/// Large weights are not read: the program refers to their file, which it holds open. If that file is overwritten in
/// place, reading them is an error.
pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Program, Error> {
    Ok(ModelFiles::open(path)?.import(options)?.program)
}

/// Reads a copy of an ONNX model in memory. It has no folder, so it cannot have external data.
pub fn load_bytes(bytes: &[u8], options: &Options) -> Result<Program, Error> {
    Ok(ModelFiles::from_bytes(bytes.to_vec()).import(options)?.program)
}
