//! `OrtEnv`: a log, and the threads that its sessions may share.
//!
//! ONNX Runtime has one environment in a process, which the first call sets up. Here each is apart, so one that was made
//! without threads starts them when a session first asks.

use std::ffi::c_int;
use std::sync::Mutex;

use oarlock_executor::ThreadPool;

use crate::logger::{Logger, LoggingFunction, Severity, Sink};
use crate::pairs::KeyValuePairs;
use crate::pointers::{In, Mut, New, Text, UserData};
use crate::status::{Outcome, Result, guarded, lock};

pub struct Env {
    logger: Mutex<Logger>,
    threading: ThreadingOptions,
    pool: Mutex<Option<ThreadPool>>,
}

#[derive(Clone, Copy, Default)]
pub struct ThreadingOptions {
    /// With 0, as many as the process may have.
    threads: usize,
}

/// `OrtEnvCreationOptions`.
#[repr(C)]
pub struct CreationOptions<'a> {
    version: u32,
    severity: c_int,
    name: Text<'a>,
    function: Option<LoggingFunction>,
    data: UserData,
    threading: In<'a, ThreadingOptions>,
    entries: In<'a, KeyValuePairs>,
}

impl Env {
    fn new(severity: c_int, name: &Text, sink: Option<Sink>, threading: ThreadingOptions) -> Result<Self> {
        let logger = Logger { name: name.c_str()?.into(), severity: Severity::from_level(severity)?, sink };
        Ok(Self { logger: logger.into(), threading, pool: Mutex::default() })
    }

    pub fn logger(&self) -> Logger {
        lock(&self.logger).clone()
    }

    /// The threads of the sessions that have none of their own.
    pub fn pool(&self) -> Result<ThreadPool> {
        let mut pool = lock(&self.pool);
        match &*pool {
            Some(started) => Ok(started.clone()),
            None => Ok(pool.insert(ThreadPool::new(self.threading.threads)?).clone()),
        }
    }
}

fn sink(function: Option<LoggingFunction>, data: UserData) -> Option<Sink> {
    function.map(|function| Sink { function, data })
}

pub extern "C" fn CreateEnv(severity: c_int, name: Text, out: New<Env>) -> Outcome {
    guarded(|| out.give(Env::new(severity, &name, None, ThreadingOptions::default())?))
}

pub extern "C" fn CreateEnvWithCustomLogger(
    function: Option<LoggingFunction>,
    data: UserData,
    severity: c_int,
    name: Text,
    out: New<Env>,
) -> Outcome {
    guarded(|| out.give(Env::new(severity, &name, sink(function, data), ThreadingOptions::default())?))
}

pub extern "C" fn CreateEnvWithGlobalThreadPools(
    severity: c_int,
    name: Text,
    threading: In<ThreadingOptions>,
    out: New<Env>,
) -> Outcome {
    guarded(|| out.give(Env::new(severity, &name, None, *threading.get()?)?))
}

pub extern "C" fn CreateEnvWithCustomLoggerAndGlobalThreadPools(
    function: Option<LoggingFunction>,
    data: UserData,
    severity: c_int,
    name: Text,
    threading: In<ThreadingOptions>,
    out: New<Env>,
) -> Outcome {
    guarded(|| out.give(Env::new(severity, &name, sink(function, data), *threading.get()?)?))
}

pub extern "C" fn CreateEnvWithOptions(options: In<CreationOptions>, out: New<Env>) -> Outcome {
    guarded(|| {
        let options = options.get()?;
        let threading = options.threading.optional().copied().unwrap_or_default();
        out.give(Env::new(options.severity, &options.name, sink(options.function, options.data), threading)?)
    })
}

pub extern "C" fn UpdateEnvWithCustomLogLevel(env: In<Env>, severity: c_int) -> Outcome {
    guarded(|| {
        lock(&env.get()?.logger).severity = Severity::from_level(severity)?;
        Ok(())
    })
}

pub extern "C" fn CreateThreadingOptions(out: New<ThreadingOptions>) -> Outcome {
    guarded(|| out.give(ThreadingOptions::default()))
}

pub extern "C" fn SetGlobalIntraOpNumThreads(threading: Mut<ThreadingOptions>, threads: c_int) -> Outcome {
    guarded(|| {
        threading.get()?.threads = threads.try_into().unwrap_or(0);
        Ok(())
    })
}
