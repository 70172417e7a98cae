//! `oarlock._native`: the part of the Python package that touches memory, threads and signals. The classes that users
//! build are written in Python, over its `Engine`.

mod array;
mod buffers;
mod dlpack;
mod dtypes;
mod engine;
mod error;
mod flow;
mod inputs;
mod interface;
mod model;
mod onnxruntime;
mod options;
mod outputs;
mod profile;
mod scope;
mod signals;
mod strings;
mod tensor;
mod thread_pool;
mod whole;

use pyo3::prelude::*;

#[pymodule(name = "_native")]
mod native {
    use std::ffi::OsString;

    use oarlock_executor::device::Device;
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        dlpack::{Borrowed, adopt, borrow_memory},
        engine::Engine,
        flow::Flow,
        model::Files,
        onnxruntime::{SessionProfile, SessionSettings, announce_session, build_info},
        options::{Options, RunOptions, Staging},
        profile::{Profile, Span},
        scope::Scope,
        signals::Cancellation,
        tensor::{Tensor, copy_from_gpu, upload},
        thread_pool::ThreadPool,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const ONNXRUNTIME_VERSION: &str = oarlock_executor::onnxruntime::VERSION;

    #[pymodule_export]
    const NO_MODEL_VERSION: i64 = oarlock_executor::onnxruntime::NO_MODEL_VERSION;

    #[pymodule_init]
    fn initialize(_module: &Bound<'_, PyModule>) -> PyResult<()> {
        oarlock_executor::show_log();
        Ok(())
    }

    /// Runs the `oarlock` command, and gives its exit status.
    #[pyfunction]
    fn command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| oarlock_cli::main(arguments))
    }

    /// Whether a device can be opened.
    #[pyfunction]
    fn can_open(py: Python<'_>, place: &str) -> bool {
        py.detach(|| place.parse().and_then(Device::open).is_ok())
    }
}
