//! What a model declares, as the fields of the classes `oarlock.Port` and `oarlock.Metadata`.

use oarlock_executor::{Declaration, Dimension, Metadata, ValueKind};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyTuple};

use crate::dtypes;

/// An axis of `oarlock.Port.shape`, unless nothing is known of it.
#[derive(IntoPyObject)]
enum Axis<'a> {
    Fixed(usize),
    Named(&'a str),
}

fn axis(dimension: &Dimension) -> Option<Axis<'_>> {
    match dimension {
        Dimension::Fixed(size) => Some(Axis::Fixed(*size)),
        Dimension::Named(name) => Some(Axis::Named(name)),
        Dimension::Unknown => None,
    }
}

pub fn port_fields<'py>(py: Python<'py>, value: &Declaration) -> PyResult<Bound<'py, PyDict>> {
    let shape = value.shape.as_ref().map(|shape| PyTuple::new(py, shape.iter().map(axis))).transpose()?;
    let fields = PyDict::new(py);
    fields.set_item("name", &value.name)?;
    fields.set_item("dtype", dtypes::name(value.dtype))?;
    fields.set_item("shape", shape)?;
    fields.set_item("is_sequence", matches!(value.kind, ValueKind::Sequence | ValueKind::Maps))?;
    fields.set_item("key_dtype", value.key_dtype.map(dtypes::name))?;
    fields.set_item("is_optional", value.is_optional)?;
    fields.set_item("has_default", value.has_default)?;
    Ok(fields)
}

pub fn metadata_fields<'py>(py: Python<'py>, metadata: &Metadata) -> PyResult<Bound<'py, PyDict>> {
    let fields = PyDict::new(py);
    fields.set_item("producer", &metadata.producer)?;
    fields.set_item("domain", &metadata.domain)?;
    fields.set_item("version", metadata.version)?;
    fields.set_item("documentation", &metadata.documentation)?;
    fields.set_item("graph_name", &metadata.graph_name)?;
    fields.set_item("graph_documentation", &metadata.graph_documentation)?;
    fields.set_item("properties", metadata.properties.clone().into_py_dict(py)?)?;
    Ok(fields)
}
