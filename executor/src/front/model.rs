//! From a file to a program.

use std::path::Path;

use oarlock_ir::Program;

use super::custom;
use crate::{Error, ErrorKind, Options};

/// Reads an `.oar` file, a Paddle model's `.json` file or the folder that holds it, or any other file as ONNX.
/// Weights stay in their file until an executor is made.
pub fn read_model(path: impl AsRef<Path>, options: &Options) -> Result<Program, Error> {
    let path = path.as_ref();
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("oar")) {
        return Ok(Program::open(path)?);
    }
    let importer = options.kernels.iter().fold(oarlock_import::Options::default(), |importer, (name, kernel)| {
        let kernel = kernel.clone();
        importer.custom_operator(name, move |call, operands| custom::guarded(|| kernel.result_types(call, operands)))
    });
    oarlock_import::load(path, &importer).map_err(|cause| Error::new(ErrorKind::Model, cause))
}
