//! The executor's one error type.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use oarlock_ir::Instruction;

/// Any error of the caller's own code.
pub type Failure = oarlock_ir::Failure;

/// What sort of failure an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The model cannot be read, is not valid, or needs something that is not supported.
    Model,
    /// An input is missing, unknown, or of the wrong type or shape; or an option is not valid.
    Input,
    /// The caller's buffer for an output has another type or shape than that output.
    Output,
    /// An instruction cannot run on these inputs.
    Instruction,
    /// The memory limit, or the system, does not allow it.
    Memory,
    /// The device cannot be opened, or has failed.
    Device,
    /// The run's time was up.
    Timeout,
    /// The run was cancelled.
    Cancelled,
    /// A task of a pipeline panicked, or the caller's own code in one failed.
    Task,
}

/// A failure, with a message in the model's own names. The executor is as good as new after it.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// What sort of failure it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub(crate) fn input(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Input, message)
    }

    pub(crate) fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "the run was cancelled")
    }

    pub(crate) fn timed_out(limit: Duration) -> Self {
        Self::new(ErrorKind::Timeout, format!("the run passed its time limit of {limit:?}"))
    }

    pub(crate) fn in_node(node: &str, cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Instruction, format!("cannot run {node}\n  {cause}"))
    }

    pub(crate) fn in_instruction(instruction: &Instruction, cause: impl fmt::Display) -> Self {
        Self::in_node(&instruction.describe(), cause)
    }

    pub(crate) fn with_line(self, line: impl fmt::Display) -> Self {
        Self::new(self.kind, format!("{}\n  {line}", self.message))
    }
}

/// So that `?` in `main` shows the message as it is written.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

impl From<oarlock_ir::Error> for Error {
    fn from(error: oarlock_ir::Error) -> Self {
        let kind =
            if matches!(error, oarlock_ir::Error::OutOfMemory(_)) { ErrorKind::Memory } else { ErrorKind::Model };
        Self::new(kind, error)
    }
}

impl From<oarlock_device::Error> for Error {
    fn from(error: oarlock_device::Error) -> Self {
        let is_memory = matches!(error, oarlock_device::Error::OutOfMemory { .. });
        Self::new(if is_memory { ErrorKind::Memory } else { ErrorKind::Device }, error)
    }
}

/// Turns a panic into a message that names `who`.
pub(crate) fn catch_panic<T>(who: &str, call: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(call)).map_err(|panic| {
        let text = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
        format!("{who} panicked: {}", text.unwrap_or("with no message"))
    })
}

/// A number of bytes, as messages print it.
pub(crate) struct Size(pub usize);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (unit, bytes) in [("TiB", 1_u64 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)] {
            if self.0 as u64 >= bytes {
                return write!(f, "{:.1} {unit}", self.0 as f64 / bytes as f64);
            }
        }
        write!(f, "{} bytes", self.0)
    }
}

/// Something that takes memory, as a message names it.
pub(crate) struct MemoryUse {
    pub bytes: usize,
    pub what: String,
}

/// The refusal of something that needs `needed` bytes, with the largest of the uses that make them up. With no `limit`, it
/// is the system that has refused.
pub(crate) fn out_of_memory(needed: usize, limit: Option<usize>, mut uses: Vec<MemoryUse>) -> Error {
    const USES_SHOWN: usize = 3;
    let allowed = match limit {
        Some(limit) => format!("the limit is {}", Size(limit)),
        None => "the system has no more".into(),
    };
    let message = format!("not enough memory: {} ({needed} bytes) is needed, and {allowed}", Size(needed));
    let mut error = Error::new(ErrorKind::Memory, message);
    uses.sort_by_key(|used| std::cmp::Reverse(used.bytes));
    for used in uses.iter().take(USES_SHOWN) {
        error = error.with_line(format!("{} for {}", Size(used.bytes), used.what));
    }
    error
}
