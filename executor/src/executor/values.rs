//! The ways from a model to an executor, and runs on the model's own values.

use std::path::Path;

use oarlock_ir::Program;

use crate::{Error, Executor, Interface, Model, Options, Outputs, RunOptions, Value};

impl Executor {
    /// Reads and compiles a model, as [`Model::open`] takes it. Its files are not used afterwards.
    pub fn load(path: impl AsRef<Path>, options: Options) -> Result<Self, Error> {
        Self::from_model(Model::open(path, &options)?, options)
    }

    /// Reads and compiles an ONNX model in memory, as [`Model::from_bytes`] takes it.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static, options: Options) -> Result<Self, Error> {
        Self::from_model(Model::from_bytes(bytes, &options)?, options)
    }

    /// Compiles a program.
    pub fn new(program: Program, options: Options) -> Result<Self, Error> {
        Self::from_model(program.into(), options)
    }

    /// Compiles a model that has been read.
    pub fn from_model(model: Model, options: Options) -> Result<Self, Error> {
        let (program, interface) = model.into_parts();
        let mut executor = Self::build(program, options)?;
        executor.signature.adopt(interface);
        Ok(executor)
    }

    /// What the model takes and gives in its own terms, and what it says about itself.
    pub fn interface(&self) -> &Interface {
        &self.signature.interface
    }

    /// Runs the model on values, which may be sequences, maps or absent as well as tensors. Tensors are not copied.
    pub fn run_values(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value>)>,
        options: RunOptions<'_>,
    ) -> Result<Outputs<Value>, Error> {
        self.interface().run_values(inputs, |tensors| self.run_with(tensors, options))
    }
}
