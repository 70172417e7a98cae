//! The crate's one error type.

use std::fmt;
use std::io;
use std::path::Path;
use std::time::Duration;

/// What sort of failure an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The name is not of the form `hf://OWNER/REPO/PATH`, or the endpoint is not a URL.
    Address,
    /// The hub has no such repository, revision or file. In offline mode, the cache has none.
    NotFound,
    /// The hub refuses the request, or does not answer as a hub does.
    Refused,
    /// The hub cannot be reached, is too slow or is busy. A later try may succeed.
    Unavailable,
    /// A file does not have the size or the hash that the hub gives for it.
    Damaged,
    /// The cache cannot be read or written.
    Cache,
}

/// A failure, with a message that names the file and the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// How long the server asked us to wait before the next try.
    pub(crate) retry_after: Option<Duration>,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// What sort of failure it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string(), retry_after: None }
    }

    /// Makes an error of the system's about this path in the cache into one of ours.
    pub(crate) fn in_cache(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::new(ErrorKind::Cache, format!("cannot use {path:?}: {cause}"))
    }

    /// Puts the file that was wanted before the cause.
    pub(crate) fn about(self, file: impl fmt::Display) -> Self {
        Self { message: format!("cannot fetch {file}: {}", self.message), ..self }
    }

    /// Whether the same request may succeed if it is made again.
    pub(crate) fn is_transient(&self) -> bool {
        matches!(self.kind, ErrorKind::Unavailable | ErrorKind::Damaged)
    }
}
