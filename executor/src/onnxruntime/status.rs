//! Failures, as ONNX Runtime tells them apart.

use std::fmt;

use crate::{Error, ErrorKind};

/// Why a call has failed. ONNX Runtime's C interface and its Python package group these differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// An argument, an option or an input is not valid.
    InvalidArgument,
    /// A run lacks an input.
    MissingInput,
    /// The model's file does not exist.
    NoSuchFile,
    /// The model cannot be read, or is not valid.
    InvalidModel,
    /// The model needs an operator, an attribute or a type that Oarlock lacks.
    UnsupportedModel,
    /// A function or an option asks for something that Oarlock lacks.
    NotImplemented,
    /// A node has met an index that is out of range.
    IndexOutOfRange,
    /// A node cannot run on its inputs for any other reason.
    NodeFailed,
    /// The device cannot be opened, or has failed.
    DeviceFailed,
    /// The making of a session was cancelled.
    LoadCancelled,
    /// Anything else, such as a run that was terminated.
    Other,
}

impl Reason {
    /// The reason for an executor's error. The finer ones are told from the wording of its message.
    pub fn of(error: &Error) -> Self {
        let message = error.to_string();
        match error.kind() {
            ErrorKind::Model if message.contains("does not support:") => Self::UnsupportedModel,
            ErrorKind::Model => Self::InvalidModel,
            ErrorKind::Input if message.contains("\" is missing") || message.contains("\" are missing") => {
                Self::MissingInput
            }
            ErrorKind::Input | ErrorKind::Output => Self::InvalidArgument,
            ErrorKind::Instruction if message.contains("is out of range for axis") => Self::IndexOutOfRange,
            ErrorKind::Instruction if message.contains("are out of range for a cache") => Self::IndexOutOfRange,
            ErrorKind::Instruction => Self::NodeFailed,
            ErrorKind::Device => Self::DeviceFailed,
            ErrorKind::Memory | ErrorKind::Timeout | ErrorKind::Cancelled | ErrorKind::Task => Self::Other,
        }
    }

    /// The `OrtErrorCode` that ONNX Runtime gives.
    pub fn code(self) -> i32 {
        match self {
            Self::MissingInput | Self::UnsupportedModel | Self::NodeFailed | Self::Other => 1,
            Self::InvalidArgument | Self::IndexOutOfRange => 2,
            Self::NoSuchFile => 3,
            Self::InvalidModel => 7,
            Self::NotImplemented => 9,
            Self::DeviceFailed => 11,
            Self::LoadCancelled => 12,
        }
    }
}

/// A failure of a drop-in, with Oarlock's own message.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Status {
    /// Which sort of failure it is.
    pub reason: Reason,
    /// What went wrong, in the model's own names.
    pub message: String,
}

impl Status {
    /// A failure for this reason.
    pub fn new(reason: Reason, message: impl fmt::Display) -> Self {
        Self { reason, message: message.to_string() }
    }

    /// A failure that is the fault of an argument.
    pub fn invalid(message: impl fmt::Display) -> Self {
        Self::new(Reason::InvalidArgument, message)
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        Self::new(Reason::of(&error), error)
    }
}

impl From<oarlock_import::Error> for Status {
    fn from(error: oarlock_import::Error) -> Self {
        Error::from(error).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::Program;
    use crate::{Executor, Options, TensorView};

    #[test]
    fn the_finer_reasons_are_told_from_real_messages() {
        let text = "oarlock 1\ninput %x: f32[?]\ninput %at: i64[?]\n%y = gather %x, %at axis=0\noutput %y";
        let executor = Executor::new(Program::parse(text).unwrap(), Options::default().threads(1)).unwrap();
        let reason = |inputs: Vec<(&str, TensorView<'_>)>| Reason::of(&executor.run(inputs).unwrap_err());
        let x = TensorView::new(&[1], &[0_f32]).unwrap();
        let at = TensorView::new(&[1], &[5_i64]).unwrap();
        assert_eq!(reason(vec![]), Reason::MissingInput);
        assert_eq!(reason(vec![("x", x.clone())]), Reason::MissingInput);
        assert_eq!(reason(vec![("x", at.clone())]), Reason::InvalidArgument);
        assert_eq!(reason(vec![("x", x), ("at", at)]), Reason::IndexOutOfRange);
    }
}
