//! What every phase uses: the error type, and threads and locks.

pub(crate) mod error;
pub(crate) mod threads;
