//! Where a model's bytes are: its own file, and the files of weights in its folder.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use oarlock_ir::{Constant, DType, WeightFile, download};

use crate::Error;
use crate::error::{Result, invalid};

/// What constants may unpack to, however small the files are. Sparse tensors, strings of uneven lengths and functions
/// that are called many times could otherwise ask for any amount of memory.
const FREE_BYTES: u64 = 1 << 30;
/// How much more for each byte of the files.
const MOST_GROWTH: u64 = 16;

/// The bytes of a model, and the means to refer to parts of them without reading those.
#[derive(Default)]
pub struct Storage {
    bytes: Bytes,
    origin: Option<Origin>,
    /// The files of weights by the locations that name them, and by their real paths, of which each has one.
    locations: RefCell<HashMap<String, WeightFile>>,
    neighbours: RefCell<HashMap<PathBuf, WeightFile>>,
    neighbour_bytes: Cell<u64>,
    unpacked: Cell<u64>,
}

struct Origin {
    file: WeightFile,
    folder: PathBuf,
}

impl Storage {
    pub fn in_memory(bytes: &[u8]) -> Self {
        Self { bytes: Bytes::copy_from_slice(bytes), ..Self::default() }
    }

    /// Maps a file for as long as `read` takes, and names the file in any error.
    pub fn with_file<T>(path: &Path, read: impl FnOnce(&Self) -> Result<T>) -> Result<T, Error> {
        Self::open(path).and_then(|storage| read(&storage)).map_err(|kind| Error::new(Some(path), kind))
    }

    pub fn open(path: &Path) -> Result<Self> {
        if !path.metadata()?.is_file() {
            return Err(invalid!("it is a folder, a pipe or a device, where a file is needed"));
        }
        let bytes = crate::mapping::map(&File::open(path)?)?;
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let origin = Origin { file: WeightFile::open(path)?, folder: folder.into() };
        Ok(Self { bytes, origin: Some(origin), ..Self::default() })
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// What the file is instead, if it is one of the things that a failed download leaves.
    pub fn impostor(&self) -> Option<&'static str> {
        if self.bytes.is_empty() {
            Some("the file is empty")
        } else if self.bytes.starts_with(b"PK\x03\x04") {
            Some("it is a zip archive, such as a PyTorch checkpoint or an .npz file; export the model to ONNX")
        } else {
            download::impostor(&self.bytes)
        }
    }

    /// Counts bytes that are about to be unpacked or copied into memory, and refuses more than the files account for.
    pub fn allow(&self, bytes: usize) -> Result<()> {
        self.unpacked.update(|sum| sum.saturating_add(bytes as u64));
        let stored = self.bytes.len() as u64 + self.neighbour_bytes.get();
        match self.unpacked.get() <= FREE_BYTES.saturating_add(stored.saturating_mul(MOST_GROWTH)) {
            true => Ok(()),
            false => Err(invalid!(
                "the model's constants and functions unpack to over the limit of {} GiB and {MOST_GROWTH} times its files' size",
                FREE_BYTES >> 30
            )),
        }
    }

    /// A constant with these bytes. If they are a slice of the mapped file, it refers to them and does not read them.
    pub fn constant(&self, dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Constant> {
        let ty = oarlock_ir::Type::fixed(dtype, shape);
        let fits = ty.element_count().and_then(|count| count.checked_mul(dtype.size())) == Some(bytes.len());
        if !fits {
            return Err(invalid!("it is declared as {ty}, but holds {} bytes", bytes.len()));
        }
        // Reading a few bytes from the map is cheaper than asking the system for them.
        const FEW_BYTES: usize = 1024;
        Ok(match &self.origin {
            Some(origin) if bytes.len() > FEW_BYTES && self.bytes.as_ptr_range().contains(&bytes.as_ptr()) => {
                let offset = bytes.as_ptr().addr() - self.bytes.as_ptr().addr();
                Constant::from_file(dtype, shape, &origin.file, offset as u64)?
            }
            _ => {
                self.allow(bytes.len())?;
                Constant::from_bytes(dtype, shape, bytes)?
            }
        })
    }

    /// Opens a file of weights, which must lie in the model's folder or below it.
    pub fn neighbour(&self, location: &str) -> Result<WeightFile> {
        if let Some(file) = self.locations.borrow().get(location) {
            return Ok(file.clone());
        }
        let Some(origin) = &self.origin else {
            return Err(invalid!("its data is in {location:?}, so the model must be loaded from its file"));
        };
        check_location(location)?;
        let folder = origin.folder.canonicalize()?;
        let path = folder.join(location).canonicalize().map_err(|cause| {
            invalid!("its data is in {location:?}, which must be in the model's folder and cannot be opened: {cause}")
        })?;
        if !path.starts_with(&folder) && !is_hub_blob(&folder, &path) {
            return Err(invalid!("its data is in {location:?}, a link that leads out of the model's folder"));
        }
        if !path.is_file() {
            return Err(invalid!("its data is in {location:?}, which is not a file"));
        }
        let file = match self.neighbours.borrow_mut().entry(path) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => {
                let (length, file) = (new.key().metadata()?.len(), WeightFile::open(new.key())?);
                self.neighbour_bytes.update(|sum| sum.saturating_add(length));
                new.insert(file).clone()
            }
        };
        if let Some(instead) = file.impostor() {
            return Err(invalid!("its data should be in {location:?}, but {instead}"));
        }
        self.locations.borrow_mut().insert(location.into(), file.clone());
        Ok(file)
    }
}

/// Refuses a path that, by its spelling alone, could leave the folder that it is relative to.
pub fn check_location(location: &str) -> Result<()> {
    match Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        true => Ok(()),
        false => Err(invalid!("external data must be inside the model's folder, and {location:?} is not")),
    }
}

/// The hub's cache keeps each file of `REPO/snapshots/..` as a link into `REPO/blobs`.
fn is_hub_blob(folder: &Path, path: &Path) -> bool {
    let mut snapshots = folder.ancestors().filter(|ancestor| ancestor.ends_with("snapshots"));
    snapshots.any(|snapshots| path.parent() == Some(&snapshots.with_file_name("blobs")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_unpacked_adds_up_against_the_size_of_the_file() {
        let storage = Storage::in_memory(&[0; 10]);
        for bytes in [1 << 29, 1 << 29, 160] {
            assert!(storage.allow(bytes).is_ok());
        }
        assert!(storage.allow(1).is_err());
    }

    #[test]
    fn a_file_counts_once_however_it_is_spelled() {
        let folder = tempfile::tempdir().unwrap();
        ["model", "data"].iter().for_each(|name| std::fs::write(folder.path().join(name), [0; 10]).unwrap());
        let storage = Storage::open(&folder.path().join("model")).unwrap();
        ["data", "./data", "././data"].iter().for_each(|location| drop(storage.neighbour(location).unwrap()));
        assert_eq!(storage.neighbour_bytes.get(), 10);
    }
}
