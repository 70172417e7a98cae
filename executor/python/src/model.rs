//! Where a model comes from: a path, the hub, bytes, or the files that an earlier load holds.

use std::path::PathBuf;

use oarlock_executor::import::ErrorKind;
use oarlock_executor::{Model, ModelFiles, Options};
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::error::raise;
use crate::signals;

/// The files of a model as they were when it was loaded, from which it can be compiled again.
#[pyclass(frozen, module = "oarlock._native")]
pub struct Files(pub ModelFiles);

#[pymethods]
impl Files {
    /// Files that stay the same even if the originals are overwritten in place.
    fn snapshot(&self, py: Python<'_>) -> PyResult<Self> {
        py.detach(|| self.0.snapshot()).map(Self).map_err(raise)
    }

    /// Writes a copy of the model that needs none of these files.
    fn copy_to(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        let Err(error) = py.detach(|| self.0.copy_to(&path)) else { return Ok(()) };
        if let ErrorKind::Io(cause) = error.kind()
            && let Some(code) = cause.raw_os_error()
        {
            let reason = py.import("os")?.call_method1("strerror", (code,))?.unbind();
            return Err(PyOSError::new_err((code, reason, path.into_os_string())));
        }
        Err(raise(error))
    }
}

pub fn read(source: &Bound<'_, PyAny>) -> PyResult<Model> {
    let py = source.py();
    let options = Options::default().packed_strings(true);
    if let Ok(files) = source.cast::<Files>() {
        let files = files.get().0.clone();
        return py.detach(|| Model::from_files(files, &options)).map_err(raise);
    }
    if let Ok(bytes) = source.extract::<PyBackedBytes>() {
        return py.detach(|| Model::from_bytes(bytes, &options)).map_err(raise);
    }
    let path = locate(source)?;
    py.detach(|| Model::open(path, &options)).map_err(raise)
}

/// The local path of a model. One on the hub is fetched first, which Ctrl-C can interrupt.
pub fn locate(source: &Bound<'_, PyAny>) -> PyResult<PathBuf> {
    let path: PathBuf = source.extract()?;
    if path.to_str().is_some_and(|name| name.starts_with("hf://")) {
        return signals::abandonable(source.py(), move || oarlock_executor::locate(path))?.map_err(raise);
    }
    Ok(path)
}
