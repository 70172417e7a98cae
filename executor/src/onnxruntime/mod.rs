//! ONNX Runtime's conventions, for the libraries that stand in for it: the C library and Python's drop-in.
//!
//! Which options are followed, ignored or refused, which code a failure has and how a profile is laid out are decided here,
//! so the drop-ins only translate.
//!
//! **Unstable.** It serves those two, and changes with them.

mod profile;
mod settings;
mod status;

use std::fs::OpenOptions;
use std::io::Write;

pub use profile::SessionProfile;
pub use settings::Settings;
pub use status::{Reason, Status};

use crate::{Declaration, ModelFiles, ValueKind};

/// The release of ONNX Runtime whose interface the drop-ins follow.
pub const VERSION: &str = "1.32.0";

/// The version of a model that has none.
pub const NO_MODEL_VERSION: i64 = i64::MAX;

/// An environment variable that names a file, to which each process adds a byte for each session that it makes. That is how
/// `oarlock exec` learns whether a program has used Oarlock.
pub const SESSION_TALLY: &str = "OARLOCK_SESSION_TALLY";

/// Says what really runs the models.
pub fn build_info() -> String {
    format!("Oarlock {}, with the interface of ONNX Runtime {VERSION}", env!("CARGO_PKG_VERSION"))
}

/// Whether a tensor of this shape, such as `[1]`, is to be taken as the scalar that an input is declared to be. ONNX Runtime
/// checks no shape against a scalar's, and programs rely on that.
pub fn is_wrapped_scalar(input: &Declaration, shape: &[usize]) -> bool {
    let is_scalar = input.kind == ValueKind::Tensor && input.shape.as_ref().is_some_and(Vec::is_empty);
    is_scalar && !shape.is_empty() && shape.iter().all(|&size| size == 1)
}

/// Makes a new session known: in the log, and to `oarlock exec` if that has started the program.
pub fn announce_session(files: &ModelFiles) {
    tracing::info!(model = ?files.path().unwrap_or("(bytes)".as_ref()), "Oarlock stands in for ONNX Runtime in a session");
    if let Some(tally) = std::env::var_os(SESSION_TALLY) {
        // The file is gone if this process has outlived the command, and then nobody is asking.
        let _ = OpenOptions::new().append(true).open(tally).and_then(|mut file| file.write_all(b"."));
    }
}
