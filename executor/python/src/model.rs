//! Reads a model from a path, the hub or bytes, and tells Python what it declares.

use std::path::PathBuf;

use oarlock_executor::ir::Program;
use oarlock_executor::{Options, Type};
use oarlock_import::onnx::{self, Declaration, Description};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use crate::error::{bad_model, raise};
use crate::{dtypes, signals};

pub fn read(source: &Bound<'_, PyAny>) -> PyResult<(Program, Description)> {
    let py = source.py();
    if let Ok(bytes) = source.cast::<PyBytes>().map(PyBytesMethods::as_bytes) {
        let read = || Ok((oarlock_import::load_bytes(bytes, &Default::default())?, onnx::describe_bytes(bytes)?));
        return py.detach(read).map_err(|cause: oarlock_import::Error| bad_model(cause));
    }
    let mut path: PathBuf = source.extract()?;
    if path.to_str().is_some_and(|name| name.starts_with("hf://")) {
        path = signals::abandonable(py, move || oarlock_cli::locate(&path))?.map_err(bad_model)?;
    }
    let program = py.detach(|| oarlock_executor::read_model(&path, &Options::default())).map_err(raise)?;
    Ok((program, py.detach(|| onnx::describe(&path)).map_err(bad_model)?))
}

/// A tensor's name, NumPy's name for its elements, its sizes if its rank is known, and whether it has a default.
pub type Port = (String, &'static str, Option<Vec<Option<usize>>>, bool);

pub fn port(name: &str, ty: &Type, has_default: bool) -> Port {
    (name.into(), dtypes::name(ty.dtype()), ty.dims().map(<[_]>::to_vec), has_default)
}

/// The inputs, with those whose defaults an executor compiles in.
pub fn inputs(program: &Program) -> Vec<Port> {
    program.inputs().iter().map(|input| port(&input.name, program.ty(input.value), input.default.is_some())).collect()
}

/// The fields of `oarlock.Metadata`.
pub fn metadata<'py>(py: Python<'py>, description: &Description) -> PyResult<Bound<'py, PyDict>> {
    let fields = PyDict::new(py);
    fields.set_item("producer", &description.producer)?;
    fields.set_item("domain", &description.domain)?;
    fields.set_item("version", description.version)?;
    fields.set_item("documentation", &description.documentation)?;
    fields.set_item("graph_name", &description.graph_name)?;
    fields.set_item("graph_documentation", &description.graph_documentation)?;
    fields.set_item("properties", PyDict::from_sequence(description.metadata.clone().into_pyobject(py)?.as_any())?)?;
    Ok(fields)
}

/// A value's name, and each axis's size and name.
pub type Declared = (String, Option<Vec<(Option<usize>, Option<String>)>>);

pub fn declared(declarations: &[Declaration]) -> Vec<Declared> {
    let declared = |value: &Declaration| {
        let axes = value.axes.as_ref().map(|axes| axes.iter().map(|axis| (axis.size, axis.name.clone())).collect());
        (value.name.clone(), axes)
    };
    declarations.iter().map(declared).collect()
}
