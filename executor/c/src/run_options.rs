//! `OrtRunOptions`. Other threads may change them while they are in use, which is how a run is terminated.

use std::ffi::{CString, c_char, c_int};
use std::path::PathBuf;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use oarlock_executor::Cancellation;

use crate::logger::{Logger, Severity};
use crate::pairs::KeyValuePairs;
use crate::pointers::{In, New, Out, PathText, Text};
use crate::status::{Outcome, Status, guarded, lock};

/// Clones are the same options.
#[derive(Clone)]
pub struct RunOptions {
    is_terminated: Arc<AtomicBool>,
    /// Follows `is_terminated`, which unlike a cancellation can be cleared.
    pub cancellation: Cancellation,
    details: Arc<Mutex<Details>>,
}

struct Details {
    tag: CString,
    /// With -1, it is the session's.
    log_level: c_int,
    verbosity: c_int,
    entries: KeyValuePairs,
    profile_prefix: Option<PathBuf>,
}

impl RunOptions {
    /// Where a run writes a profile of its own, if it should.
    pub fn profile_prefix(&self) -> Option<PathBuf> {
        lock(&self.details).profile_prefix.clone()
    }

    /// The session's log, with this run's tag and severity.
    pub fn logger(&self, session: &Logger) -> Logger {
        let details = lock(&self.details);
        Logger {
            name: if details.tag.is_empty() { &session.name } else { &details.tag }.clone(),
            severity: Severity::from_level(details.log_level).unwrap_or(session.severity),
            sink: session.sink,
        }
    }
}

/// Does the work of a function that only sets an option.
fn set(options: &In<RunOptions>, change: impl FnOnce(&mut Details)) -> Result<(), Status> {
    change(&mut lock(&options.get()?.details));
    Ok(())
}

pub extern "C" fn CreateRunOptions(out: New<RunOptions>) -> Outcome {
    guarded(|| {
        let is_terminated = Arc::new(AtomicBool::new(false));
        let flag = is_terminated.clone();
        let details = Details {
            tag: CString::default(),
            log_level: -1,
            verbosity: 0,
            entries: KeyValuePairs::new(),
            profile_prefix: None,
        };
        out.give(RunOptions {
            is_terminated,
            cancellation: Cancellation::when(move || flag.load(Ordering::Relaxed)),
            details: Arc::new(details.into()),
        })
    })
}

pub extern "C" fn RunOptionsSetTerminate(options: In<RunOptions>) -> Outcome {
    guarded(|| options.get().map(|options| options.is_terminated.store(true, Ordering::Relaxed)))
}

pub extern "C" fn RunOptionsUnsetTerminate(options: In<RunOptions>) -> Outcome {
    guarded(|| options.get().map(|options| options.is_terminated.store(false, Ordering::Relaxed)))
}

pub extern "C" fn RunOptionsSetRunLogVerbosityLevel(options: In<RunOptions>, verbosity: c_int) -> Outcome {
    guarded(|| set(&options, |details| details.verbosity = verbosity))
}

pub extern "C" fn RunOptionsGetRunLogVerbosityLevel(options: In<RunOptions>, out: Out<c_int>) -> Outcome {
    guarded(|| out.write(lock(&options.get()?.details).verbosity))
}

pub extern "C" fn RunOptionsSetRunLogSeverityLevel(options: In<RunOptions>, level: c_int) -> Outcome {
    guarded(|| set(&options, |details| details.log_level = level))
}

pub extern "C" fn RunOptionsGetRunLogSeverityLevel(options: In<RunOptions>, out: Out<c_int>) -> Outcome {
    guarded(|| out.write(lock(&options.get()?.details).log_level))
}

pub extern "C" fn RunOptionsSetRunTag(options: In<RunOptions>, tag: Text) -> Outcome {
    guarded(|| tag.c_str().and_then(|tag| set(&options, |details| details.tag = tag.into())))
}

pub extern "C" fn RunOptionsGetRunTag(options: In<RunOptions>, out: Out<*const c_char>) -> Outcome {
    guarded(|| out.write(lock(&options.get()?.details).tag.as_ptr()))
}

/// No entry has any effect.
pub extern "C" fn AddRunConfigEntry(options: In<RunOptions>, key: Text, value: Text) -> Outcome {
    guarded(|| {
        let key = key.c_str()?;
        let value = value.c_str()?;
        if key.is_empty() {
            return Err(Status::invalid("the key of an entry is empty"));
        }
        set(&options, |details| details.entries.insert(key, value))
    })
}

pub extern "C" fn GetRunConfigEntry(options: In<RunOptions>, key: Text) -> *const c_char {
    match (options.optional(), key.c_str()) {
        (Some(options), Ok(key)) => lock(&options.details).entries.value_of(key),
        _ => ptr::null(),
    }
}

pub extern "C" fn RunOptionsEnableProfiling(options: In<RunOptions>, prefix: PathText) -> Outcome {
    guarded(|| prefix.path().and_then(|prefix| set(&options, |details| details.profile_prefix = Some(prefix))))
}

pub extern "C" fn RunOptionsDisableProfiling(options: In<RunOptions>) -> Outcome {
    guarded(|| set(&options, |details| details.profile_prefix = None))
}
