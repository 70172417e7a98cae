//! From a file to the program that is compiled.

use std::path::Path;

use oarlock_ir::{Program, passes};
use oarlock_kernels::Machine;

use crate::{Error, ErrorKind, Options, custom, evaluate};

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

/// The program that an executor with these options would run.
pub fn optimize(program: &Program, options: &Options) -> Result<Program, Error> {
    let bound = bind_defaults(program.clone(), options)?;
    if options.optimize { run_passes(&bound) } else { Ok(bound) }
}

pub(crate) fn detect(threads: usize) -> Result<Machine, Error> {
    Machine::detect(threads).map_err(|cause| Error::new(ErrorKind::Input, cause))
}

pub(crate) fn bind_defaults(program: Program, options: &Options) -> Result<Program, Error> {
    if program.inputs().iter().all(|input| input.default.is_none()) {
        return Ok(program);
    }
    Ok(passes::bind_defaults(&program, |name| !options.overridable.contains(name))?)
}

pub(crate) fn run_passes(program: &Program) -> Result<Program, Error> {
    let machine = detect(1)?;
    Ok(passes::optimize(program, &|op, operands| evaluate::on_constants(&machine, op, operands))?)
}
