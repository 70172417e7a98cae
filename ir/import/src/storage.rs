//! What one import reads from: the model's files, and a bound on what their contents may unpack to.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::path::Path;

use oarlock_ir::{Constant, DType, Type, WeightFile};

use crate::ModelFiles;
use crate::error::{Result, invalid};
use crate::files::{failed_download, start_of};

/// What constants may unpack to, however small the files are. Sparse tensors, strings of uneven lengths and functions
/// that are called many times could otherwise ask for any amount of memory.
const FREE_BYTES: u64 = 1 << 30;
/// How much more for each byte of the files.
const MOST_GROWTH: u64 = 16;

/// A model's files, and the means to make constants of parts of them without reading those.
pub struct Storage {
    main: WeightFile,
    files: RefCell<ModelFiles>,
    unpacked: Cell<u64>,
}

impl Storage {
    pub fn new(files: ModelFiles) -> Self {
        Self { main: files.main().clone(), files: files.into(), unpacked: 0.into() }
    }

    /// The files, with all that have been opened meanwhile.
    pub fn into_files(self) -> ModelFiles {
        self.files.into_inner()
    }

    /// The model's own file.
    pub fn main(&self) -> &WeightFile {
        &self.main
    }

    /// The file of weights at `location`, relative to the model's folder.
    pub fn neighbour(&self, location: impl AsRef<Path>) -> Result<WeightFile> {
        self.files.borrow_mut().neighbour(location.as_ref())
    }

    /// What the caller has put in the place of the main graph's initialiser of this name.
    pub fn supplied_initializer(&self, name: &str) -> Option<Constant> {
        self.files.borrow().supplied_initializer(name)
    }

    /// Refuses a model's file that is empty, an archive, or what a failed download leaves, and says which.
    pub fn check_kind_of_file(&self) -> Result<()> {
        let start = start_of(&self.main)?;
        if start.is_empty() {
            Err(invalid!("the file is empty"))
        } else if start.starts_with(b"PK\x03\x04") {
            Err(invalid!("it is a zip archive, such as a PyTorch checkpoint or an .npz file; export the model to ONNX"))
        } else if let Some(instead) = failed_download(&start) {
            Err(invalid!("{instead}"))
        } else {
            Ok(())
        }
    }

    /// Counts bytes that are about to be unpacked or copied into memory, and refuses more than the files account for.
    pub fn allow(&self, bytes: usize) -> Result<()> {
        self.unpacked.update(|sum| sum.saturating_add(bytes as u64));
        let limit = FREE_BYTES.saturating_add(self.files.borrow().total_bytes().saturating_mul(MOST_GROWTH));
        if self.unpacked.get() > limit {
            return Err(invalid!(
                "the model's constants and functions unpack to over the limit of {} GiB and {MOST_GROWTH} times its \
                files' size",
                FREE_BYTES >> 30
            ));
        }
        Ok(())
    }

    /// A constant with a copy of these bytes.
    pub fn constant(&self, dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Constant> {
        check_length(dtype, shape, bytes.len() as u64)?;
        self.allow(bytes.len())?;
        Ok(Constant::from_bytes(dtype, shape, bytes)?)
    }

    /// A constant that refers to these bytes of the model's own file.
    pub fn stored_constant(&self, dtype: DType, shape: &[usize], range: Range<u64>) -> Result<Constant> {
        check_length(dtype, shape, range.end.saturating_sub(range.start))?;
        Ok(Constant::from_file(dtype, shape, &self.main, range.start)?)
    }
}

fn check_length(dtype: DType, shape: &[usize], length: u64) -> Result<()> {
    let ty = Type::fixed(dtype, shape);
    match ty.element_count().and_then(|count| count.checked_mul(dtype.size())) {
        Some(wanted) if wanted as u64 == length => Ok(()),
        _ => Err(invalid!("it is declared as {ty}, but holds {length} bytes")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_unpacked_adds_up_against_the_size_of_the_file() {
        let storage = Storage::new(ModelFiles::from_bytes([0; 10]));
        for bytes in [1 << 29, 1 << 29, 160] {
            assert!(storage.allow(bytes).is_ok());
        }
        assert!(storage.allow(1).is_err());
    }
}
