//! Turns failures into the exceptions of `oarlock._errors`, with the messages that the command prints.

use std::fmt::Display;

use oarlock_executor::onnxruntime::Reason;
use oarlock_executor::text::escape_lines;
use oarlock_executor::{Error, ErrorKind};
use pyo3::prelude::*;

pyo3::import_exception!(oarlock._errors, ModelError);
pyo3::import_exception!(oarlock._errors, InputError);
pyo3::import_exception!(oarlock._errors, InstructionError);
pyo3::import_exception!(oarlock._errors, OutOfMemoryError);
pyo3::import_exception!(oarlock._errors, DeviceError);
pyo3::import_exception!(oarlock._errors, TimeLimitError);
pyo3::import_exception!(oarlock._errors, CancelledError);
pyo3::import_exception!(oarlock._errors, TaskError);

pub fn raise(error: impl Into<Error>) -> PyErr {
    let error = error.into();
    let new: fn(String) -> PyErr = match error.kind() {
        ErrorKind::Model => ModelError::new_err,
        ErrorKind::Input | ErrorKind::Output => InputError::new_err,
        ErrorKind::Instruction => InstructionError::new_err,
        ErrorKind::Memory => OutOfMemoryError::new_err,
        ErrorKind::Device => DeviceError::new_err,
        ErrorKind::Timeout => TimeLimitError::new_err,
        ErrorKind::Cancelled => CancelledError::new_err,
        _ => TaskError::new_err,
    };
    let raised = new(escape_lines(&error.to_string()));
    // The drop-in chooses ONNX Runtime's exception by this.
    let noted = Python::attach(|py| raised.value(py).setattr("_reason", format!("{:?}", Reason::of(&error))));
    noted.err().unwrap_or(raised)
}

pub fn bad_input(message: impl Display) -> PyErr {
    InputError::new_err(message.to_string())
}
