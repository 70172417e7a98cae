//! The crate's one error type.

use std::fmt;

use crate::Place;
use crate::sim::Fault;

/// Why a device refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    /// An allocation failed.
    #[error("{place} has no memory for {bytes} bytes")]
    #[non_exhaustive]
    OutOfMemory { place: Place, bytes: usize },
    /// A range reaches past the end of a buffer.
    #[error("{length} bytes at offset {offset} do not fit a buffer of {size}")]
    #[non_exhaustive]
    OutOfRange { offset: usize, length: usize, size: usize },
    /// The two ends of a copy differ in length.
    #[error("cannot copy {source_bytes} bytes into {target_bytes}")]
    #[non_exhaustive]
    UnequalLengths { source_bytes: usize, target_bytes: usize },
    /// Two outputs of one piece of work have bytes in common.
    #[error("two outputs of {work} overlap")]
    #[non_exhaustive]
    OverlappingOutputs { work: String },
    /// The body of a piece of work gave an error, or panicked.
    #[error("{work} failed: {cause}")]
    #[non_exhaustive]
    WorkFailed { work: String, cause: String },
    /// The device lacks something that others have, such as graphs.
    #[error("{place} has no {what}")]
    #[non_exhaustive]
    Unsupported { place: Place, what: &'static str },
    /// The text is not the name of a place.
    #[error("{text:?} is not a device; use cpu, sim or cuda:N")]
    #[non_exhaustive]
    UnknownPlace { text: String },
    /// The place cannot be opened on this machine.
    #[error("cannot open {place}: {cause}")]
    #[non_exhaustive]
    Unavailable { place: Place, cause: String },
    /// A buffer, stream, event or graph was given to a device that it does not belong to.
    #[error("this {what} belongs to another device than this {place}")]
    #[non_exhaustive]
    WrongDevice { what: &'static str, place: Place },
    /// A context handle has been released, or belongs to another binding.
    #[error("the context handle has been released, or belongs to another binding")]
    StaleHandle,
    /// The device failed, or does not allow the call.
    #[error("{place} failed: {cause}")]
    #[non_exhaustive]
    Failed { place: Place, cause: String },
    /// The simulated device found a mistake in the work that it was given.
    #[error(transparent)]
    Fault(#[from] Fault),
}

impl Error {
    /// A [`Failed`](Self::Failed), as for a [context](crate::ContextPool::new) whose library handle cannot be made.
    pub fn failed(place: Place, cause: impl fmt::Display) -> Self {
        Self::Failed { place, cause: cause.to_string() }
    }

    /// An [`OutOfMemory`](Self::OutOfMemory), for a back end's allocation.
    pub fn out_of_memory(place: Place, bytes: usize) -> Self {
        Self::OutOfMemory { place, bytes }
    }

    /// An [`Unsupported`](Self::Unsupported), which reads "`place` has no `what`".
    pub fn unsupported(place: Place, what: &'static str) -> Self {
        Self::Unsupported { place, what }
    }
}
