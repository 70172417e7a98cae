//! Why a file cannot be imported.

use std::fmt;
use std::path::{Path, PathBuf};

pub(crate) type Result<T, E = ErrorKind> = std::result::Result<T, E>;

/// A failure to import, with the file that it concerns.
#[derive(Debug)]
pub struct Error {
    /// What could not be done to the file.
    action: &'static str,
    path: Option<PathBuf>,
    kind: ErrorKind,
}

impl Error {
    pub(crate) fn new(path: Option<&Path>, kind: ErrorKind) -> Self {
        Self { action: "load", path: path.map(PathBuf::from), kind }
    }

    pub(crate) fn writing(path: &Path, kind: ErrorKind) -> Self {
        Self { action: "write", path: Some(path.into()), kind }
    }

    /// What went wrong.
    pub fn kind(&self) -> &ErrorKind {
        &self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.path {
            Some(path) => write!(f, "cannot {} {path:?}: {}", self.action, self.kind),
            None => write!(f, "cannot {} the model: {}", self.action, self.kind),
        }
    }
}

impl std::error::Error for Error {}

/// What went wrong. Names from the model are escaped, so a message is safe to print.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The file cannot be read.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// The file is not a valid model.
    #[error("{0}")]
    Invalid(String),
    /// The model may be valid, but needs these operators, attributes or element types.
    #[error("it needs what Oarlock does not support:\n  {}", .0.join("\n  "))]
    Unsupported(Vec<String>),
    /// A node's operands do not fit, or a constant cannot be read.
    #[error(transparent)]
    Ir(#[from] oarlock_ir::Error),
}

impl ErrorKind {
    /// Says which part of the model the failure concerns.
    pub(crate) fn within(self, part: impl fmt::Display) -> Self {
        match self {
            Self::Invalid(cause) | Self::Ir(oarlock_ir::Error::Malformed(cause)) => {
                Self::Invalid(format!("in {part}:\n  {cause}"))
            }
            Self::Unsupported(lacks) => {
                Self::Unsupported(lacks.into_iter().map(|lack| format!("{lack}, in {part}")).collect())
            }
            other => other,
        }
    }
}

macro_rules! invalid {
    ($($message:tt)*) => { $crate::ErrorKind::Invalid(format!($($message)*)) };
}
macro_rules! unsupported {
    ($($message:tt)*) => { $crate::ErrorKind::Unsupported(vec![format!($($message)*)]) };
}
pub(crate) use {invalid, unsupported};
