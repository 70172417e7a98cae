//! Runs work without the interpreter's lock, and still lets Python's signal handlers stop it.
//!
//! Python runs its handlers only on its main thread, and only while that holds the lock. So a run that has gone on for
//! a while takes the lock now and then, and asks. A short run never does.

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use oarlock_executor::{self as executor, Error};
use pyo3::prelude::*;

use crate::error::raise;

/// Taking the lock from a busy thread takes 5 ms, so this bounds the loss at a twentieth.
const MILLISECONDS_BETWEEN_ASKING: u64 = 100;
/// How often a thread that only waits looks up.
pub const NAP: Duration = Duration::from_millis(20);

/// Stops runs from another thread. Give it to any number of them as `cancellation`.
#[pyclass(frozen, module = "oarlock")]
pub struct Cancellation(pub executor::Cancellation);

#[pymethods]
impl Cancellation {
    #[new]
    fn new() -> Self {
        Self(executor::Cancellation::new())
    }

    /// Makes every run that has this signal, now or later, raise `CancelledError`.
    fn cancel(&self) {
        self.0.cancel();
    }

    /// Whether `cancel` has been called.
    #[getter]
    fn cancelled(&self) -> bool {
        self.0.is_cancelled()
    }
}

struct Listener {
    caller: ThreadId,
    start: Instant,
    /// When to ask next, in milliseconds from the start.
    due: AtomicU64,
    raised: OnceLock<PyErr>,
}

impl Listener {
    fn has_heard(&self) -> bool {
        let now = self.start.elapsed().as_millis() as u64;
        if now >= self.due.load(Ordering::Relaxed) && thread::current().id() == self.caller {
            let ask = |py: Python<'_>| {
                py.check_signals()?;
                let threading = py.import("threading")?;
                threading.call_method0("main_thread")?.getattr("ident")?.eq(threading.call_method0("get_ident")?)
            };
            let is_main = Python::try_attach(ask).and_then(|asked| asked.map_err(|error| self.raised.set(error)).ok());
            let due = if is_main == Some(true) { now + MILLISECONDS_BETWEEN_ASKING } else { u64::MAX };
            self.due.store(due, Ordering::Relaxed);
        }
        self.raised.get().is_some()
    }
}

/// Calls `run` with a signal that is given with `callers`, or when a handler raises an exception, which then comes back
/// in place of the result. `run` must look at the signal on this thread now and then.
pub fn interruptible<T: Send>(
    py: Python<'_>,
    callers: Option<executor::Cancellation>,
    run: impl FnOnce(&executor::Cancellation) -> Result<T, Error> + Send,
) -> PyResult<T> {
    let listener = Arc::new(Listener {
        caller: thread::current().id(),
        start: Instant::now(),
        due: MILLISECONDS_BETWEEN_ASKING.into(),
        raised: OnceLock::new(),
    });
    let asked = listener.clone();
    let signal = executor::Cancellation::when(move || {
        asked.has_heard() || callers.as_ref().is_some_and(executor::Cancellation::is_cancelled)
    });
    let outcome = py.detach(|| run(&signal));
    listener.raised.get().map_or_else(|| outcome.map_err(raise), |raised| Err(raised.clone_ref(py)))
}

/// Calls `run` on another thread, and looks at `signal` on this one meanwhile.
pub fn while_listening<T: Send>(signal: &executor::Cancellation, run: impl FnOnce() -> T + Send) -> T {
    let (sender, ended) = channel::<()>();
    thread::scope(|scope| {
        let running = scope.spawn(move || {
            let _sender = sender;
            run()
        });
        while ended.recv_timeout(NAP) == Err(RecvTimeoutError::Timeout) {
            signal.is_cancelled();
        }
        running.join().unwrap_or_else(|panic| resume_unwind(panic))
    })
}

/// Waits for work that cannot be stopped, such as a download. If a handler raises, the work is left to end by itself.
pub fn abandonable<T: Send + 'static>(py: Python<'_>, work: impl FnOnce() -> T + Send + 'static) -> PyResult<T> {
    let working = thread::spawn(work);
    while !working.is_finished() {
        py.detach(|| thread::sleep(NAP));
        py.check_signals()?;
    }
    Ok(working.join().unwrap_or_else(|panic| resume_unwind(panic)))
}
