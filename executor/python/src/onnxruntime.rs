//! ONNX Runtime's conventions, for the drop-in. They are decided in `oarlock_executor::onnxruntime`.

use std::path::PathBuf;

use oarlock_executor::onnxruntime::{self as conventions, Status};
use oarlock_executor::text::escape_lines;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::inputs::{Lent, Reader};
use crate::model::{self, Files};
use crate::profile::Profile;

/// The exception that the drop-in raises for a failure.
fn raise(py: Python<'_>, status: Status) -> PyErr {
    let arguments = (format!("{:?}", status.reason), escape_lines(&status.message));
    let made = py.import("oarlock.onnxruntime._errors").and_then(|errors| errors.call_method1("exception", arguments));
    made.map_or_else(|error| error, PyErr::from_value)
}

/// The options of a session that the C library has too.
#[pyclass(module = "oarlock._native")]
pub struct SessionSettings(conventions::Settings);

#[pymethods]
impl SessionSettings {
    #[new]
    #[pyo3(signature = (threads = 0, optimization_level = 99))]
    fn new(py: Python<'_>, threads: i64, optimization_level: i64) -> PyResult<Self> {
        let mut settings = conventions::Settings::default();
        settings.set_threads(threads);
        settings.set_optimization_level(optimization_level).map_err(|status| raise(py, status))?;
        Ok(Self(settings))
    }

    #[getter]
    fn threads(&self) -> usize {
        self.0.threads()
    }

    #[getter]
    fn optimizes(&self) -> bool {
        self.0.optimizes()
    }

    #[getter]
    fn allows_host(&self) -> bool {
        self.0.allows_host()
    }

    fn add_entry(&mut self, py: Python<'_>, key: &str, value: &str) -> PyResult<()> {
        self.0.add_entry(key, value).map_err(|status| raise(py, status))
    }

    fn add_initializer(&mut self, name: &str, value: &Bound<'_, PyAny>, is_external: bool) -> PyResult<()> {
        let lent = Lent::new(&format!("the initialiser {name:?}"), value, None, Reader::default())?;
        let tensor = lent.view()?;
        let added = if is_external {
            self.0.add_external_initializer(name, &tensor)
        } else {
            self.0.add_initializer(name, &tensor)
        };
        added.map_err(|status| raise(value.py(), status))
    }

    fn add_data_file(&mut self, location: PathBuf, contents: &[u8]) {
        self.0.add_data_file(&location, contents.to_vec());
    }

    /// The files of a model that is given by its path, its address or its bytes.
    fn open(&self, source: &Bound<'_, PyAny>) -> PyResult<Files> {
        let py = source.py();
        let opened = if let Ok(bytes) = source.extract::<PyBackedBytes>() {
            py.detach(|| self.0.open_bytes(bytes))
        } else {
            let path = model::locate(source)?;
            py.detach(|| self.0.open(&path))
        };
        opened.map(Files).map_err(|status| raise(py, status))
    }
}

/// Collects the times of a session and of its runs, and writes them in ONNX Runtime's layout.
#[pyclass(frozen, module = "oarlock._native")]
pub struct SessionProfile(conventions::SessionProfile);

#[pymethods]
impl SessionProfile {
    #[new]
    fn new(prefix: PathBuf) -> Self {
        Self(conventions::SessionProfile::new(prefix))
    }

    /// What to give each run.
    fn collector(&self) -> Profile {
        Profile::sharing(self.0.collector().clone())
    }

    #[getter]
    fn start_nanoseconds(&self) -> u64 {
        self.0.start_nanoseconds()
    }

    fn note_ready(&self) {
        self.0.note_ready();
    }

    /// Writes the file, and gives its path.
    fn save(&self, py: Python<'_>) -> PyResult<PathBuf> {
        py.detach(|| self.0.save()).map_err(|status| raise(py, status))
    }
}

/// Makes a new session known: in the log, and to `oarlock exec`.
#[pyfunction]
pub fn announce_session(files: &Files) {
    conventions::announce_session(&files.0);
}

/// Says what really runs the models.
#[pyfunction]
pub fn build_info() -> String {
    conventions::build_info()
}
