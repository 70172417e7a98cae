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

    use oarlock_executor::Executor;
    use oarlock_executor::device::Device;
    use oarlock_executor::ir::Program;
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

    /// Why no model can run on a device, such as for want of a library. It is `None` if one can.
    #[pyfunction]
    fn why_unavailable(py: Python<'_>, place: &str) -> Option<String> {
        let open = || {
            let program = Program::parse("oarlock 1\ninput %x: f32[]\noutput %x")?;
            Executor::new(program, oarlock_executor::Options::default().threads(1).device(place.parse()?))
        };
        py.detach(|| open().err().map(|error| error.to_string()))
    }

    /// Waits for all work on a GPU.
    #[pyfunction]
    fn synchronize(py: Python<'_>, place: &str) -> PyResult<()> {
        py.detach(|| place.parse().and_then(Device::open)?.synchronize()).map_err(crate::error::raise)
    }
}
