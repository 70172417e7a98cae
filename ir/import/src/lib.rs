#![doc = include_str!("../README.md")]

mod accepted;
mod emit;
mod error;
mod mapping;
pub mod onnx;
mod options;
#[doc(hidden)]
pub mod paddle;
#[cfg(test)]
mod page;
mod storage;

use std::path::Path;

pub use error::{Error, ErrorKind};
use oarlock_ir::Program;
pub use options::Options;
use storage::Storage;

/// Reads a Paddle model from its `.json` file or from the folder that holds it, and any other file as ONNX.
///
/// Large weights are not read: the program refers to their file, which must not change meanwhile.
pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Program, Error> {
    let path = path.as_ref();
    if paddle::claims(path) {
        paddle::load(path)
    } else {
        Storage::with_file(path, |storage| onnx::import(storage, options))
    }
}

/// Reads an ONNX model from memory, copying its weights. It has no folder, so it cannot have external data.
pub fn load_bytes(bytes: &[u8], options: &Options) -> Result<Program, Error> {
    onnx::import(&Storage::in_memory(bytes), options).map_err(|kind| Error::new(None, kind))
}
