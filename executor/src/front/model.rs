//! From a file, a name on the hub or bytes to a model.

use std::path::{Path, PathBuf};
use std::time::Instant;

use oarlock_import::ModelFiles;
use oarlock_import::onnx::Description;
use oarlock_ir::Program;

use crate::{Error, ErrorKind, Interface, Options};

/// A model that has been read and is not yet compiled: its program, and what it takes and gives.
///
/// Large weights stay in their files, which the model holds open. So it can be compiled any number of times, whatever
/// becomes of the files' names. Only if one is overwritten in place is that an error.
#[derive(Clone, Debug)]
pub struct Model {
    program: Program,
    interface: Interface,
    files: Option<ModelFiles>,
}

impl Model {
    /// Reads an `.oar` file, a Paddle model's `.json` file or the folder that holds it, or any other file as ONNX. With
    /// the feature `hub`, `path` may be `hf://OWNER/REPO/PATH`.
    ///
    /// Of the options, only the user's operations and kernels and [`packed_strings`](Options::packed_strings) matter here.
    pub fn open(path: impl AsRef<Path>, options: &Options) -> Result<Self, Error> {
        Self::from_files(ModelFiles::open(locate(path)?)?, options)
    }

    /// Reads an ONNX model in memory, such as a `Vec<u8>` or what `include_bytes!` gives. It has no folder, so it cannot
    /// have external data.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static, options: &Options) -> Result<Self, Error> {
        Self::from_files(ModelFiles::from_bytes(bytes), options)
    }

    /// Reads a model from files that are open already, such as [another's](Self::files).
    pub fn from_files(mut files: ModelFiles, options: &Options) -> Result<Self, Error> {
        let start = Instant::now();
        let imported = files.import(&importer_options(options))?;
        tracing::info!(
            path = ?files.path().unwrap_or(Path::new("(bytes)")),
            bytes = files.total_bytes(),
            instructions = imported.program.instructions().len(),
            time = ?start.elapsed(),
            "read a model"
        );
        let interface = Interface::new(&imported.program, imported.description);
        Ok(Self { program: imported.program, interface, files: Some(files) })
    }

    /// What it takes and gives, and what it says about itself.
    pub fn interface(&self) -> &Interface {
        &self.interface
    }

    /// What it computes.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// The program alone, without the names of axes, the kinds of values and the metadata.
    pub fn into_program(self) -> Program {
        self.program
    }

    /// Lets go of the files, so that each is freed as soon as the last of its weights has been compiled.
    pub(crate) fn into_parts(self) -> (Program, Interface) {
        (self.program, self.interface)
    }

    /// The files that it was read from, unless it was made from a program. To read the model again later, keep a clone
    /// of these: they take far less memory than the model.
    pub fn files(&self) -> Option<&ModelFiles> {
        self.files.as_ref()
    }
}

impl From<Program> for Model {
    fn from(program: Program) -> Self {
        Self { interface: Interface::new(&program, Description::default()), program, files: None }
    }
}

/// The program of the model that [`Model::open`] reads.
pub fn read_model(path: impl AsRef<Path>, options: &Options) -> Result<Program, Error> {
    Model::open(path, options).map(Model::into_program)
}

/// The local path of a model. One that is named `hf://OWNER/REPO/PATH` is fetched first, with its weights, into the
/// Hugging Face hub's usual cache. That needs the feature `hub`.
pub fn locate(model: impl AsRef<Path>) -> Result<PathBuf, Error> {
    let model = model.as_ref();
    match model.to_str() {
        Some(name) if name.starts_with("hf://") => fetch(name),
        _ => Ok(model.into()),
    }
}

#[cfg(feature = "hub")]
fn fetch(name: &str) -> Result<PathBuf, Error> {
    let hub = oarlock_hub::Hub::new(oarlock_hub::Settings::from_env());
    hub.fetch_with(name, |model| Ok(ModelFiles::open(model)?.weight_locations()?))
}

#[cfg(not(feature = "hub"))]
fn fetch(name: &str) -> Result<PathBuf, Error> {
    Err(Error::new(ErrorKind::Model, format!("cannot fetch {name:?}: Oarlock was built without its feature `hub`")))
}

fn importer_options(options: &Options) -> oarlock_import::Options {
    let mut importer = oarlock_import::Options::default().packed_strings(options.packed_strings);
    for definition in options.definitions.iter() {
        importer = importer.operation(definition.clone());
    }
    importer
}

impl From<oarlock_import::Error> for Error {
    fn from(error: oarlock_import::Error) -> Self {
        let is_memory = matches!(error.kind(), oarlock_import::ErrorKind::Ir(oarlock_ir::Error::OutOfMemory(_)));
        Self::new(if is_memory { ErrorKind::Memory } else { ErrorKind::Model }, error)
    }
}

#[cfg(feature = "hub")]
impl From<oarlock_hub::Error> for Error {
    fn from(error: oarlock_hub::Error) -> Self {
        Self::new(ErrorKind::Model, error)
    }
}
