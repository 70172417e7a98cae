//! What becomes of a session's options.
//!
//! An option that says which model runs, or on what, is followed. One that tunes a part of ONNX Runtime is accepted and has
//! no effect. So is one that only allows a faster, less exact result, such as `session.set_denormal_as_zero` or
//! `optimization.enable_gelu_approximation`: the exact result is among those that it allows. One that demands other results
//! than Oarlock's is refused.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use oarlock_ir::{Constant, WeightFile};

use super::{Reason, Status};
use crate::{Error, ModelFiles, TensorView, locate};

/// The entry that names the folder in which a model in memory has its external data.
const DATA_FOLDER: &str = "session.model_external_initializers_file_folder_path";
/// The entry that forbids the host to run what a device cannot.
const NO_HOST_FALLBACK: &str = "session.disable_cpu_ep_fallback";
/// Entries that are refused unless they are empty or have the value that they have by default.
const FIXED_ENTRIES: [(&str, &str); 2] = [("session.gqa_value_layout", "BNSH"), ("session.load_model_format", "ONNX")];
/// The most bytes that ONNX Runtime takes in an entry's key.
const LONGEST_KEY: usize = 1024;

/// The options of a session that both drop-ins have. Clones share the initialisers.
#[derive(Clone, Debug)]
pub struct Settings {
    threads: usize,
    optimizes: bool,
    entries: IndexMap<String, String>,
    initializers: IndexMap<String, Initializer>,
    data_files: Vec<WeightFile>,
}

/// A tensor that takes the place of one of the model's.
#[derive(Clone, Debug)]
struct Initializer {
    elements: Constant,
    /// Whether it is an error if the model has none of its name.
    is_required: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            threads: 0,
            optimizes: true,
            entries: IndexMap::new(),
            initializers: IndexMap::new(),
            data_files: Vec::new(),
        }
    }
}

impl Settings {
    /// Sets `intra_op_num_threads`. Any number below 1 asks for all that the process may have.
    pub fn set_threads(&mut self, threads: i64) {
        self.threads = threads.try_into().unwrap_or(0);
    }

    /// What to give [`Options::threads`](crate::Options::threads).
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Sets the `GraphOptimizationLevel`. All but `ORT_DISABLE_ALL` are alike.
    pub fn set_optimization_level(&mut self, level: i64) -> Result<(), Status> {
        if !matches!(level, 0..=3 | 99) {
            return Err(Status::invalid(format!("the level of optimisation is {level}, but must be 0 to 3, or 99")));
        }
        self.optimizes = level != 0;
        Ok(())
    }

    /// What to give [`Options::optimize`](crate::Options::optimize).
    pub fn optimizes(&self) -> bool {
        self.optimizes
    }

    /// What to give [`Options::allow_host`](crate::Options::allow_host).
    pub fn allows_host(&self) -> bool {
        self.entry(NO_HOST_FALLBACK) != Some("1")
    }

    /// Adds a configuration entry, or replaces its value. As in ONNX Runtime, a key that is not known is accepted.
    pub fn add_entry(&mut self, key: &str, value: &str) -> Result<(), Status> {
        if key.is_empty() || key.len() > LONGEST_KEY {
            return Err(Status::invalid(format!("the key of an entry must have 1 to {LONGEST_KEY} bytes")));
        }
        if let Some((_, only)) = FIXED_ENTRIES.iter().find(|(fixed, _)| *fixed == key)
            && !value.is_empty()
            && value != *only
        {
            let message = format!("the entry {key} is {value:?}, and Oarlock supports only {only:?}");
            return Err(Status::new(Reason::NotImplemented, message));
        }
        self.entries.insert(key.into(), value.into());
        Ok(())
    }

    /// The value of an entry that was added.
    pub fn entry(&self, key: &str) -> Option<&str> {
        self.entries.get(key).map(String::as_str)
    }

    /// Each entry's key and value.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &str)> {
        self.entries.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    /// Puts a copy of a tensor in the place of the model's initialiser of this name, if it has one. Several models may so
    /// share their options.
    pub fn add_initializer(&mut self, name: &str, tensor: &TensorView<'_>) -> Result<(), Status> {
        self.supply(name, tensor, false)
    }

    /// Puts a copy of a tensor in the place of an initialiser that the model must have. Its external data is then not needed.
    pub fn add_external_initializer(&mut self, name: &str, tensor: &TensorView<'_>) -> Result<(), Status> {
        self.supply(name, tensor, true)
    }

    /// Gives the contents of the file of external data that the model calls `location`.
    pub fn add_data_file(&mut self, location: &Path, contents: Vec<u8>) {
        self.data_files.push(WeightFile::from_memory(location, contents));
    }

    /// The files of the model at a path or an `hf://` address, with all that has been supplied in their place.
    pub fn open(&self, path: &Path) -> Result<ModelFiles, Status> {
        let path = locate(path)?;
        if !path.exists() {
            return Err(Status::new(Reason::NoSuchFile, format!("cannot load {path:?}: there is no such file")));
        }
        self.complete(ModelFiles::open(path)?)
    }

    /// The files of a model in memory, with all that has been supplied in their place.
    pub fn open_bytes(&self, bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<ModelFiles, Status> {
        let mut files = ModelFiles::from_bytes(bytes);
        if let Some(folder) = self.entry(DATA_FOLDER).filter(|folder| !folder.is_empty()) {
            files.set_data_folder(PathBuf::from(folder))?;
        }
        self.complete(files)
    }

    fn supply(&mut self, name: &str, tensor: &TensorView<'_>, is_required: bool) -> Result<(), Status> {
        if self.initializers.contains_key(name) {
            return Err(Status::invalid(format!("the initialiser {name:?} has been added already")));
        }
        if tensor.dtype().is_text() {
            return Err(Status::invalid(format!("the initialiser {name:?} holds strings, which cannot be supplied")));
        }
        let elements = Constant::from_bytes(tensor.dtype(), tensor.shape(), tensor.bytes()).map_err(Error::from)?;
        self.initializers.insert(name.into(), Initializer { elements, is_required });
        Ok(())
    }

    fn complete(&self, mut files: ModelFiles) -> Result<ModelFiles, Status> {
        for file in &self.data_files {
            files.supply_data_file(file.clone());
        }
        if self.initializers.is_empty() {
            return Ok(files);
        }
        let declared = files.initializers()?;
        for (name, Initializer { elements, is_required }) in &self.initializers {
            let fault = match declared.get(name) {
                Some(ty) if *ty == elements.ty() => {
                    files.supply_initializer(name, elements.clone());
                    continue;
                }
                Some(ty) => format!("the initialiser {name:?} is {ty}, but {} was supplied", elements.ty()),
                None if *is_required => format!("the model has no initialiser named {name:?}"),
                None => continue,
            };
            return Err(Status::new(Reason::Other, fault));
        }
        Ok(files)
    }
}
