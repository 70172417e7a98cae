//! `OrtSession`: making one, and what it says about its model.

use std::collections::HashMap;
use std::ffi::c_char;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use oarlock_executor::onnxruntime::{SessionProfile, Settings, announce_session, build_info};
use oarlock_executor::{Declaration, Executor, Interface, Model, ModelFiles, Options};

use crate::allocators::{Allocator, Placeholder};
use crate::devices::{CPU, Device};
use crate::environments::Env;
use crate::logger::{Logger, Severity};
use crate::memory::{HOST, MemoryInfo};
use crate::pointers::{Count, In, List, New, Out, PathText, Room};
use crate::session_options::{SessionOptions, copy_of};
use crate::status::{Outcome, Reason, Result, Status, failure, guarded, lock};
use crate::types::TypeInfo;

/// Clones are the same session, which lives until its last asynchronous run has ended.
#[derive(Clone)]
pub struct Session(Arc<State>);

impl Deref for Session {
    type Target = State;

    fn deref(&self) -> &State {
        &self.0
    }
}

pub struct State {
    pub interface: Interface,
    pub logger: Logger,
    /// The inputs that have no default.
    inputs: Vec<Declaration>,
    /// The inputs that have a default.
    initializers: Vec<Declaration>,
    /// As the model's file lists them, repeats included.
    outputs: Vec<Declaration>,
    sizes: HashMap<String, i64>,
    compiled: Mutex<Compiled>,
    next_seed: AtomicU64,
    /// Until profiling is ended.
    profile: Mutex<Option<Arc<SessionProfile>>>,
    profile_start: u64,
}

/// Defaults are compiled in as constants until a run first overrides one.
struct Compiled {
    executor: Arc<Executor>,
    options: Options,
    /// The inputs whose defaults are still compiled in.
    constants: Vec<String>,
    /// What to compile again from, if there are any such.
    files: Option<ModelFiles>,
}

impl Session {
    fn new(env: &Env, options: &SessionOptions, open: &dyn Fn(&Settings) -> Result<ModelFiles>) -> Result<Self> {
        let check_cancellation = || {
            let cancelled = || Status::new(Reason::LoadCancelled, "the making of the session was cancelled");
            if options.is_load_cancelled() { Err(cancelled()) } else { Ok(()) }
        };
        let logger = session_logger(env, options)?;
        let profile = options.profile_prefix.as_ref().map(SessionProfile::new);
        let executor_options = executor_options(env, options)?;
        let model = Model::from_files(open(&options.settings)?, &executor_options)?;
        let files = model.files().expect("a model that was read has files").clone();
        check_cancellation()?;
        let executor = Executor::from_model(model, executor_options.clone())?;
        check_cancellation()?;
        if let Some(path) = &options.copy_path {
            files.copy_to(path).map_err(failure)?;
        }
        if let Some(profile) = &profile {
            profile.note_ready();
        }
        announce_session(&files);
        logger.log(Severity::Info, || format!("{}, has made a session", build_info()));

        let interface = executor.interface().clone();
        let (initializers, inputs): (Vec<_>, _) = interface.inputs().cloned().partition(|input| input.has_default);
        let outputs: Vec<_> = interface.outputs().collect();
        let compiled = Compiled {
            executor: executor.into(),
            options: executor_options,
            constants: initializers.iter().map(|input| input.name.clone()).collect(),
            // Without room for a copy, the files that are held open must do.
            files: (!initializers.is_empty()).then(|| files.snapshot().unwrap_or(files)),
        };
        Ok(Self(Arc::new(State {
            outputs: interface.output_order().iter().map(|&position| outputs[position].clone()).collect(),
            interface,
            logger,
            inputs,
            initializers,
            sizes: options.sizes.clone(),
            compiled: compiled.into(),
            next_seed: AtomicU64::new(0),
            profile_start: profile.as_ref().map_or(0, SessionProfile::start_nanoseconds),
            profile: profile.map(Arc::new).into(),
        })))
    }
}

fn session_logger(env: &Env, options: &SessionOptions) -> Result<Logger> {
    let inherited = env.logger();
    Ok(Logger {
        name: options.log_name.clone().unwrap_or(inherited.name),
        severity: options.log_level.map_or(Ok(inherited.severity), Severity::from_level)?,
        sink: options.log_sink.or(inherited.sink),
    })
}

fn executor_options(env: &Env, options: &SessionOptions) -> Result<Options> {
    let common = Options::default().packed_strings(true).optimize(options.settings.optimizes());
    Ok(if options.shares_threads {
        common.thread_pool(&env.pool()?)
    } else {
        common.threads(options.settings.threads())
    })
}

impl State {
    /// An executor that takes the inputs for which `is_given` holds. If one overrides a constant, this compiles again.
    pub fn executor(&self, is_given: impl Fn(&str) -> bool) -> Result<Arc<Executor>> {
        let mut compiled = lock(&self.compiled);
        if let Some(files) = &compiled.files
            && compiled.constants.iter().any(|name| is_given(name))
        {
            let options = compiled.options.clone().overridable(compiled.constants.iter().filter(|name| is_given(name)));
            compiled.executor =
                Executor::from_model(Model::from_files(files.clone(), &options)?, options.clone())?.into();
            compiled.options = options;
            compiled.constants.retain(|name| !is_given(name));
        }
        Ok(compiled.executor.clone())
    }

    /// As in ONNX Runtime, each run draws new random values.
    pub fn draw_seed(&self) -> u64 {
        self.next_seed.fetch_add(1, Ordering::Relaxed)
    }

    pub fn profile(&self) -> Option<Arc<SessionProfile>> {
        lock(&self.profile).clone()
    }
}

/// As in ONNX Runtime, a profile that was never ended is written now.
impl Drop for State {
    fn drop(&mut self) {
        if let Some(Err(status)) = self.profile().map(|profile| profile.save()) {
            self.logger.log(Severity::Error, || status.message);
        }
    }
}

/// The options may be null.
fn create(
    env: In<Env>,
    options: In<SessionOptions>,
    out: New<Session>,
    open: &dyn Fn(&Settings) -> Result<ModelFiles>,
) -> Outcome {
    guarded(|| {
        out.check()?;
        let defaults = SessionOptions::default();
        out.give(Session::new(env.get()?, options.optional().unwrap_or(&defaults), open)?)
    })
}

pub extern "C" fn CreateSession(
    env: In<Env>,
    path: PathText,
    options: In<SessionOptions>,
    out: New<Session>,
) -> Outcome {
    create(env, options, out, &|settings| settings.open(&path.path()?))
}

/// The bytes are copied, since the caller may free them at once and a later run may have to compile them again.
pub extern "C" fn CreateSessionFromArray(
    env: In<Env>,
    bytes: List<u8>,
    length: Count,
    options: In<SessionOptions>,
    out: New<Session>,
) -> Outcome {
    create(env, options, out, &|settings| settings.open_bytes(copy_of(bytes.get(length)?)?))
}

pub extern "C" fn CreateSessionWithPrepackedWeightsContainer(
    env: In<Env>,
    path: PathText,
    options: In<SessionOptions>,
    _container: In<Placeholder>,
    out: New<Session>,
) -> Outcome {
    CreateSession(env, path, options, out)
}

pub extern "C" fn CreateSessionFromArrayWithPrepackedWeightsContainer(
    env: In<Env>,
    bytes: List<u8>,
    length: Count,
    options: In<SessionOptions>,
    _container: In<Placeholder>,
    out: New<Session>,
) -> Outcome {
    CreateSessionFromArray(env, bytes, length, options, out)
}

/// One of a session's lists of values.
type Listing = fn(&State) -> &[Declaration];

const INPUTS: Listing = |session| &session.inputs;
const INITIALIZERS: Listing = |session| &session.initializers;
const OUTPUTS: Listing = |session| &session.outputs;

fn declaration(list: &[Declaration], index: usize) -> Result<&Declaration> {
    list.get(index).ok_or_else(|| failure(format!("there is no value {index} among {}", list.len())))
}

fn give_name(
    session: In<Session>,
    list: Listing,
    index: usize,
    allocator: Allocator,
    out: Out<*mut c_char>,
) -> Outcome {
    guarded(|| allocator.give_text(&declaration(list(session.get()?), index)?.name, out))
}

fn give_type(session: In<Session>, list: Listing, index: usize, out: New<TypeInfo>) -> Outcome {
    guarded(|| {
        let session = session.get()?;
        out.give(TypeInfo::declared(declaration(list(session), index)?, &session.sizes))
    })
}

/// Gives the same answer for each value of the list.
fn give_for_each<T: Copy>(session: In<Session>, list: Listing, room: Room<T>, count: Count, answer: T) -> Outcome {
    guarded(|| {
        let wanted = list(session.get()?).len();
        if count.get() != wanted {
            return Err(Status::invalid(format!("there are {wanted} values, and room for {}", count.get())));
        }
        room.fill(count, std::iter::repeat(answer))
    })
}

pub extern "C" fn SessionGetInputCount(session: In<Session>, out: Out<usize>) -> Outcome {
    guarded(|| out.write(session.get()?.inputs.len()))
}

pub extern "C" fn SessionGetOutputCount(session: In<Session>, out: Out<usize>) -> Outcome {
    guarded(|| out.write(session.get()?.outputs.len()))
}

pub extern "C" fn SessionGetOverridableInitializerCount(session: In<Session>, out: Out<usize>) -> Outcome {
    guarded(|| out.write(session.get()?.initializers.len()))
}

pub extern "C" fn SessionGetInputName(
    session: In<Session>,
    index: usize,
    allocator: Allocator,
    out: Out<*mut c_char>,
) -> Outcome {
    give_name(session, INPUTS, index, allocator, out)
}

pub extern "C" fn SessionGetOutputName(
    session: In<Session>,
    index: usize,
    allocator: Allocator,
    out: Out<*mut c_char>,
) -> Outcome {
    give_name(session, OUTPUTS, index, allocator, out)
}

pub extern "C" fn SessionGetOverridableInitializerName(
    session: In<Session>,
    index: usize,
    allocator: Allocator,
    out: Out<*mut c_char>,
) -> Outcome {
    give_name(session, INITIALIZERS, index, allocator, out)
}

pub extern "C" fn SessionGetInputTypeInfo(session: In<Session>, index: usize, out: New<TypeInfo>) -> Outcome {
    give_type(session, INPUTS, index, out)
}

pub extern "C" fn SessionGetOutputTypeInfo(session: In<Session>, index: usize, out: New<TypeInfo>) -> Outcome {
    give_type(session, OUTPUTS, index, out)
}

pub extern "C" fn SessionGetOverridableInitializerTypeInfo(
    session: In<Session>,
    index: usize,
    out: New<TypeInfo>,
) -> Outcome {
    give_type(session, INITIALIZERS, index, out)
}

pub extern "C" fn SessionGetMemoryInfoForInputs(
    session: In<Session>,
    room: Room<&MemoryInfo>,
    count: Count,
) -> Outcome {
    give_for_each(session, INPUTS, room, count, &HOST)
}

pub extern "C" fn SessionGetMemoryInfoForOutputs(
    session: In<Session>,
    room: Room<&MemoryInfo>,
    count: Count,
) -> Outcome {
    give_for_each(session, OUTPUTS, room, count, &HOST)
}

pub extern "C" fn SessionGetEpDeviceForInputs(session: In<Session>, room: Room<&Device>, count: Count) -> Outcome {
    give_for_each(session, INPUTS, room, count, &CPU)
}

pub extern "C" fn SessionGetEpDeviceForOutputs(session: In<Session>, room: Room<&Device>, count: Count) -> Outcome {
    give_for_each(session, OUTPUTS, room, count, &CPU)
}

/// Gives the file's name, which is empty if profiling is not on.
pub extern "C" fn SessionEndProfiling(session: In<Session>, allocator: Allocator, out: Out<*mut c_char>) -> Outcome {
    guarded(|| {
        out.check()?;
        let profile = lock(&session.get()?.profile).take();
        let path = profile.map(|profile| profile.save()).transpose()?.unwrap_or_default();
        allocator.give_text(path.as_os_str().as_encoded_bytes(), out)
    })
}

pub extern "C" fn SessionGetProfilingStartTimeNs(session: In<Session>, out: Out<u64>) -> Outcome {
    guarded(|| out.write(session.get()?.profile_start))
}
