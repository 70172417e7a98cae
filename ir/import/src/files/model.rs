//! A model's own file and its files of weights, held so that they can be read again whatever becomes of their names.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use oarlock_ir::{Constant, Program, Type, WeightFile};

use super::folders::{Folders, check_location};
use super::write::nameless_file;
use super::{failed_download, start_of};
use crate::error::{Result, invalid};
use crate::onnx::Description;
use crate::storage::Storage;
use crate::{Error, Options, oar, onnx, paddle};

/// A model's files are copied to memory while they add up to at most this, which takes about a millisecond. So a
/// process can keep thousands of small models without running out of open files.
const HELD_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Format {
    Onnx,
    Paddle,
    Oar,
}

/// The files of one model, as they were when they were opened. Clones share them.
///
/// Replacing or removing a file afterwards has no effect. If one is overwritten in place, what needs its earlier
/// contents is an error.
#[derive(Clone, Debug)]
pub struct ModelFiles {
    format: Format,
    main: WeightFile,
    is_in_memory: bool,
    /// Where files of weights are looked for. A model in memory has none, unless it is given one.
    folders: Option<Folders>,
    /// Files of weights that the caller has given, by their locations.
    supplied_files: HashMap<PathBuf, WeightFile>,
    /// Initialisers that the caller has given, by their names.
    supplied_initializers: HashMap<String, Constant>,
    /// The real path of each file of weights, by the locations that name it.
    locations: HashMap<PathBuf, PathBuf>,
    /// The files of weights, by their real paths.
    neighbours: HashMap<PathBuf, WeightFile>,
    total_bytes: u64,
    held_bytes: u64,
}

/// What a model's files hold.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Imported {
    /// What the model computes. Its large constants refer to the files.
    pub program: Program,
    /// What an ONNX model says about itself. Other formats leave it empty.
    pub description: Description,
}

impl ModelFiles {
    /// Opens an `.oar` file, a Paddle model's `.json` file or the folder that holds it, or any other file as ONNX. Its
    /// files of weights are opened by the first [`import`](Self::import).
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        if paddle::claims(path) {
            let graph = paddle::graph_of(path).map_err(|kind| Error::new(Some(path), kind))?;
            Self::open_as(&graph, Format::Paddle)
        } else if oar::claims(path) {
            Self::open_as(path, Format::Oar)
        } else {
            Self::open_as(path, Format::Onnx)
        }
    }

    /// An ONNX model in memory, which is not copied. If it has external data, give it [a folder](Self::set_data_folder)
    /// or [the files](Self::supply_data_file).
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self::new(Format::Onnx, WeightFile::from_memory("the model", bytes), None)
    }

    fn new(format: Format, main: WeightFile, folders: Option<Folders>) -> Self {
        let total_bytes = main.length();
        Self {
            format,
            main,
            is_in_memory: folders.is_none(),
            folders,
            supplied_files: HashMap::new(),
            supplied_initializers: HashMap::new(),
            locations: HashMap::new(),
            neighbours: HashMap::new(),
            total_bytes,
            held_bytes: 0,
        }
    }

    fn open_as(path: &Path, format: Format) -> Result<Self, Error> {
        let open = || {
            if !path.metadata()?.is_file() {
                return Err(invalid!("it is a folder, a pipe or a device, where a file is needed"));
            }
            let mut files = Self::new(format, WeightFile::open(path)?, Some(Folders::of(path)?));
            files.main = files.hold_if_small(files.main.clone())?;
            Ok(files)
        };
        open().map_err(|kind| Error::new(Some(path), kind))
    }

    /// The path of the model's own file, unless it was given as bytes.
    pub fn path(&self) -> Option<&Path> {
        (!self.is_in_memory).then(|| self.main.path())
    }

    /// Looks for the files of weights that are not yet open in this folder, and nowhere else.
    pub fn set_data_folder(&mut self, folder: impl AsRef<Path>) -> Result<(), Error> {
        let folder = folder.as_ref();
        self.folders = Some(Folders::only(folder).map_err(|cause| Error::new(Some(folder), cause.into()))?);
        Ok(())
    }

    /// Uses `file` for the weights that the model says are at the file's [path](WeightFile::path).
    pub fn supply_data_file(&mut self, file: WeightFile) {
        self.total_bytes = self.total_bytes.saturating_add(file.length());
        self.supplied_files.insert(without_dots(file.path()), file);
    }

    /// The type of each dense initialiser of an ONNX model's main graph, by its name. Other formats have none.
    pub fn initializers(&self) -> Result<HashMap<String, Type>, Error> {
        if self.is_onnx() { self.read(onnx::initializers) } else { Ok(HashMap::new()) }
    }

    /// Uses `elements` for the [initialiser](Self::initializers) of this name, whose own data then need not exist.
    pub fn supply_initializer(&mut self, name: impl Into<String>, elements: Constant) {
        self.supplied_initializers.insert(name.into(), elements);
    }

    /// The size of all the files that have been opened.
    pub fn total_bytes(&self) -> u64 {
        self.total_bytes
    }

    /// The files that hold the model's weights, relative to its folder. They need not exist yet.
    pub fn weight_locations(&self) -> Result<Vec<String>, Error> {
        self.read(|storage| match self.format {
            Format::Onnx => onnx::weight_locations(storage),
            Format::Paddle => paddle::weight_locations(storage),
            Format::Oar => oar::weight_locations(storage),
        })
    }

    /// Reads the model's structure, and leaves large weights in their files. A later call gives the same model.
    pub fn import(&mut self, options: &Options) -> Result<Imported, Error> {
        let storage = Storage::new(self.clone());
        let undescribed = |program| Imported { program, description: Description::default() };
        let imported = match self.format {
            Format::Onnx => onnx::import(&storage, options),
            Format::Paddle => paddle::import(&storage).map(undescribed),
            Format::Oar => oar::import(&storage, options).map(undescribed),
        };
        let imported = imported.map_err(|kind| Error::new(self.path(), kind))?;
        let files = storage.into_files();
        // Weights that were opened by name after the model was replaced may be those of its successor.
        if files.neighbours.len() > self.neighbours.len() && !self.is_in_memory && !self.main.is_current() {
            return Err(Error::new(self.path(), invalid!("it was replaced while it was being read; load it again")));
        }
        *self = files;
        Ok(imported)
    }

    /// Copies the files that have been [imported](Self::import), so that not even overwriting the originals in place has
    /// any effect. Those that are not in memory go to nameless files in the system's temporary folder.
    pub fn snapshot(&self) -> Result<Self, Error> {
        let mut copy = self.clone();
        for file in copy.neighbours.values_mut().chain([&mut copy.main]).filter(|file| !file.is_loaded()) {
            let copied = || -> Result<WeightFile> { Ok(file.copy_into(nameless_file()?)?) };
            *file = copied().map_err(|kind| Error::writing(&std::env::temp_dir(), kind))?;
        }
        Ok(copy)
    }

    /// Writes a copy of an ONNX model that needs none of its present files, whole or not at all.
    ///
    /// External data goes into the copy itself. If that would pass ONNX's limit of 2 GiB, it goes beside the copy, into
    /// a file that is named after its contents, and so takes the place of no other model's data.
    pub fn copy_to(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        if self.format != Format::Onnx {
            return Err(Error::writing(path, invalid!("only an ONNX model can be copied")));
        }
        if !self.supplied_initializers.is_empty() {
            return Err(Error::writing(path, invalid!("a model whose initialisers were replaced cannot be copied")));
        }
        if path.canonicalize().is_ok_and(|real| self.neighbours.contains_key(&real)) {
            return Err(Error::writing(path, invalid!("it holds the weights of the model that is being copied")));
        }
        onnx::copy(&Storage::new(self.clone()), path).map_err(|kind| Error::writing(path, kind))
    }

    pub(crate) fn is_onnx(&self) -> bool {
        self.format == Format::Onnx
    }

    /// Calls `read`, and names the model's file in any error.
    pub(crate) fn read<T>(&self, read: impl FnOnce(&Storage) -> Result<T>) -> Result<T, Error> {
        read(&Storage::new(self.clone())).map_err(|kind| Error::new(self.path(), kind))
    }

    pub(crate) fn main(&self) -> &WeightFile {
        &self.main
    }

    pub(crate) fn supplied_initializer(&self, name: &str) -> Option<Constant> {
        self.supplied_initializers.get(name).cloned()
    }

    /// The file of weights at `location`, which is opened unless it has been before.
    pub(crate) fn neighbour(&mut self, location: &Path) -> Result<WeightFile> {
        if let Some(path) = self.locations.get(location) {
            return Ok(self.neighbours[path].clone());
        }
        if let Some(file) = self.supplied_files.get(&without_dots(location)) {
            return Ok(file.clone());
        }
        let Some(folders) = &self.folders else {
            return Err(invalid!("its data is in {location:?}, so the model must be loaded from its file"));
        };
        check_location(location)?;
        let path = folders.find(location).map_err(|fault| invalid!("its data is in {location:?}, {fault}"))?;
        if !self.neighbours.contains_key(&path) {
            let file = self.hold_if_small(WeightFile::open(&path)?)?;
            if let Some(instead) = failed_download(&start_of(&file)?) {
                return Err(invalid!("its data should be in {location:?}, but {instead}"));
            }
            self.total_bytes = self.total_bytes.saturating_add(file.length());
            self.neighbours.insert(path.clone(), file);
        }
        let file = self.neighbours[&path].clone();
        self.locations.insert(location.into(), path);
        Ok(file)
    }

    fn hold_if_small(&mut self, file: WeightFile) -> Result<WeightFile> {
        if file.length() > HELD_BYTES - self.held_bytes {
            return Ok(file);
        }
        self.held_bytes += file.length();
        Ok(file.load()?)
    }
}

/// A location in the one spelling by which `./weights` and `weights` are the same.
fn without_dots(location: &Path) -> PathBuf {
    location.components().filter(|part| *part != Component::CurDir).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_counts_once_however_it_is_spelled() {
        let folder = tempfile::tempdir().unwrap();
        for name in ["model", "data"] {
            std::fs::write(folder.path().join(name), [0; 10]).unwrap();
        }
        let mut files = ModelFiles::open(folder.path().join("model")).unwrap();
        for location in ["data", "./data", "././data"] {
            files.neighbour(location.as_ref()).unwrap();
        }
        assert_eq!(files.total_bytes(), 20);
    }
}
