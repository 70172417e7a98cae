//! `oarlock.Scope`.

use oarlock_executor as executor;
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;

use crate::array;
use crate::error::raise;
use crate::inputs::{Lent, Reader};
use crate::tensor::Tensor;

/// Named tensors that outlive a run: the state of carried inputs, and the variables of `load` and `store`.
///
/// `scope[name]` gives a copy, from this scope or the nearest ancestor that has the name. Setting copies an array and
/// shares a `Tensor`. Neither setting nor deleting reaches the parent.
#[pyclass(frozen, mapping, module = "oarlock")]
pub struct Scope(pub executor::Scope);

#[pymethods]
impl Scope {
    #[new]
    fn new() -> Self {
        Self(executor::Scope::new())
    }

    /// A new scope whose lookups fall through to this one.
    fn child(&self) -> Self {
        Self(self.0.child())
    }

    /// Cuts each cache that runs have appended to back to `length` rows, with no copy. Other variables stay as they are.
    fn truncate(&self, py: Python<'_>, length: usize) -> PyResult<()> {
        py.detach(|| self.0.truncate(length)).map_err(raise)
    }

    fn __getitem__<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
        let found = py.detach(|| self.0.get(name)).map_err(raise)?;
        array::readable(py, found.ok_or_else(|| PyKeyError::new_err(name.to_owned()))?)
    }

    fn __contains__(&self, name: &str) -> bool {
        self.0.contains(name)
    }

    fn __setitem__(&self, name: &str, value: &Bound<'_, PyAny>) -> PyResult<()> {
        let elements = match value.cast::<Tensor>() {
            Ok(own) => own.get().elements.clone(),
            Err(_) => Lent::new(&format!("variable {name:?}"), value, None, Reader::default())?.to_tensor()?.into(),
        };
        self.0.set(name, elements).map_err(raise)
    }

    fn __delitem__(&self, name: &str) -> PyResult<()> {
        self.0.remove(name).map_err(raise)?.then_some(()).ok_or_else(|| PyKeyError::new_err(name.to_owned()))
    }

    fn __repr__(&self) -> String {
        format!("<oarlock.Scope {:?}>", self.0)
    }
}
