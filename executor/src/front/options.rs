//! How an executor is built, and how one run goes.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use indexmap::IndexSet;

use oarlock_device::{Device, Place, Stream};
use oarlock_ir::passes::Passes;
use oarlock_ir::{Definition, Definitions};

use super::custom;
use crate::{CustomKernel, Observer, Profile, Scope, ThreadPool};

/// The order in which instructions run. Every mode gives the same bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Whichever of the others the instructions' costs favour, for each set of input shapes.
    #[default]
    Auto,
    /// One instruction at a time, each shared among the threads if it is large enough.
    Trace,
    /// Independent branches on different threads. A thread with no branch to run helps with the others' kernels.
    Parallel,
}

/// How exact the products of `f32` matrices and convolutions are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Every bit of every operand counts.
    #[default]
    F32,
    /// On CUDA, operands may be rounded to 11 bits, for tensor cores. Other places refuse it.
    ///
    /// **Unstable.** It has not run on a GPU.
    Tf32,
}

/// How an [`Executor`](crate::Executor) is built.
#[derive(Clone)]
#[must_use]
pub struct Options {
    pub(crate) threads: Option<usize>,
    pub(crate) thread_pool: Option<ThreadPool>,
    pub(crate) place: Place,
    pub(crate) shared_device: Option<Device>,
    pub(crate) streams: usize,
    pub(crate) graphs: bool,
    pub(crate) precision: Precision,
    pub(crate) allow_host: bool,
    pub(crate) packed_strings: bool,
    /// Each output and its input.
    pub(crate) carried: Vec<(String, String)>,
    pub(crate) optimize: bool,
    pub(crate) mode: Mode,
    pub(crate) memory_limit: Option<usize>,
    pub(crate) seed: u64,
    pub(crate) cache_capacity: usize,
    pub(crate) overridable: IndexSet<String>,
    pub(crate) definitions: Definitions,
    pub(crate) passes: Passes,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            threads: None,
            thread_pool: None,
            place: Place::Cpu,
            shared_device: None,
            streams: 1,
            graphs: true,
            precision: Precision::default(),
            allow_host: false,
            packed_strings: false,
            carried: Vec::new(),
            optimize: true,
            mode: Mode::default(),
            memory_limit: None,
            seed: 0,
            cache_capacity: 16,
            overridable: IndexSet::new(),
            definitions: Definitions::default(),
            passes: Passes::standard(),
        }
    }
}

impl Options {
    /// The threads that one run may use, the caller's included. With 0, or by default, it is as many as the process's
    /// affinity and container allow.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: (threads > 0).then_some(threads), thread_pool: None, ..self }
    }

    /// Runs on the threads of a pool that other executors may use too, and starts none of its own. Of this and
    /// [`threads`](Self::threads), the later one holds.
    pub fn thread_pool(self, pool: &ThreadPool) -> Self {
        Self { threads: Some(pool.threads()), thread_pool: Some(pool.clone()), ..self }
    }

    /// Where the model runs: on the CPU by default. The simulated device draws its order from the [seed](Self::seed).
    pub fn device(self, place: Place) -> Self {
        Self { place, shared_device: None, ..self }
    }

    /// Runs the model on a device that is open already, so that its streams and tensors serve several executors.
    pub fn shared_device(self, device: &Device) -> Self {
        Self { place: device.place(), shared_device: Some(device.clone()), ..self }
    }

    /// Over how many of a device's streams a run may spread independent branches: 1 by default, and at most 64.
    pub fn streams(self, streams: usize) -> Self {
        Self { streams: streams.max(1), ..self }
    }

    /// Whether a plan that repeats on a device is captured and replayed as a graph. It is by default. That takes a second
    /// copy of its inputs and results, in the arena.
    ///
    /// **Unstable.** It has not run on a GPU.
    pub fn graphs(self, graphs: bool) -> Self {
        Self { graphs, ..self }
    }

    /// How exact products are.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Whether the host runs the instructions that the device has no kernel for. By default they are refused. A
    /// [registered kernel](Self::kernel) always runs on the host.
    ///
    /// **Unstable.** It has not run on a GPU.
    pub fn allow_host(self, allow_host: bool) -> Self {
        Self { allow_host, ..self }
    }

    /// Whether an ONNX model takes its strings as [`PackedChar`](crate::DType::PackedChar), and may give them so. Each then
    /// costs its own bytes. By default it takes and gives [`Char`](crate::DType::Char), in which each takes the room of the
    /// longest. This counts when the model is read. An input in the other layout is converted.
    ///
    /// ```
    /// # use oarlock_executor::{DType, Options, Tensor};
    /// let options = Options::default().packed_strings(true);
    /// let long = "a".repeat(10_000);
    /// let mut texts = vec!["short"; 999];
    /// texts.push(&long);
    /// let input = Tensor::from_strings_as(DType::PackedChar, &[1000], &texts)?;
    /// assert_eq!(input.bytes().len(), 24_000);
    /// # Ok::<(), oarlock_executor::Error>(())
    /// ```
    pub fn packed_strings(self, packed_strings: bool) -> Self {
        Self { packed_strings, ..self }
    }

    /// Binds an output to an input of the next run, with no copy. A run with a [scope](RunOptions::scope) stores the output
    /// there under the input's name, and takes the input from there unless it is given.
    ///
    /// If the output is the input with rows appended, as a decoder's cache is, the scope keeps it with room to grow, and runs
    /// write only the new rows.
    pub fn carry(mut self, output: impl Into<String>, input: impl Into<String>) -> Self {
        let input = input.into();
        self.overridable.insert(input.clone());
        self.carried.push((output.into(), input));
        self
    }

    /// Whether instructions are folded and fused. They are by default. Arithmetic on `f16` and `bf16` is done in `f32`
    /// either way.
    pub fn optimize(self, optimize: bool) -> Self {
        Self { optimize, ..self }
    }

    /// The passes that run if [optimisation](Self::optimize) is on: [`Passes::standard`] by default.
    ///
    /// They see the program once its defaults are constants, its variables are inputs and outputs, and products of dequantised
    /// tensors are [on integers](oarlock_ir::passes::multiply_integers). Without `widen_halves`, 16-bit floats may overflow.
    pub fn passes(self, passes: Passes) -> Self {
        Self { passes, ..self }
    }

    /// The order in which instructions run.
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// A budget for the weights and for the values of all runs in flight. Results leave it once they are returned.
    /// The caches that its runs have left in scopes count too, with their room to grow. With a device, it is a budget for
    /// the device's memory.
    ///
    /// A run waits for room while it holds nothing. Once it has passed a branch, a loop or a size that depends on data,
    /// waiting could deadlock, so it fails if other runs have left it no room.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: Some(bytes), ..self }
    }

    /// The seed of random operators, unless a run [has its own](RunOptions::seed). The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// How many sets of input shapes keep their plan: 16 by default, and at least 1. The least recently used goes first.
    pub fn cache_capacity(self, plans: usize) -> Self {
        Self { cache_capacity: plans.max(1), ..self }
    }

    /// Inputs with a default that runs may override. All other defaults are compiled in as constants.
    pub fn overridable(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.overridable.extend(names.into_iter().map(Into::into));
        self
    }

    /// Defines the `custom` instructions of this definition's name. For an ONNX node, that is `DOMAIN.OpType`. A call that
    /// was made from a definition needs none here.
    ///
    /// Calls run on the host. Those that use a named resource keep their order within a run, and runs do not wait for each other.
    pub fn operation(mut self, definition: Definition) -> Self {
        self.definitions.insert(definition);
        self
    }

    /// Defines an [operation](Self::operation) of this name by a kernel.
    pub fn kernel(self, name: impl Into<String>, kernel: impl CustomKernel + 'static) -> Self {
        self.operation(custom::define(name.into(), kernel))
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("place", &self.place)
            .field("threads", &self.threads)
            .field("optimize", &self.optimize)
            .field("mode", &self.mode)
            .field("memory_limit", &self.memory_limit)
            .finish_non_exhaustive()
    }
}

/// Stops runs from another thread. Clones are the same signal.
#[derive(Clone, Default)]
pub struct Cancellation {
    given: Arc<AtomicBool>,
    condition: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

impl Cancellation {
    /// A signal that has not been given.
    pub fn new() -> Self {
        Self::default()
    }

    /// A signal that also counts as given while `condition` holds. Any of a run's threads may ask it at any
    /// time, so it should be quick. An executor's run asks on the caller's thread too; a pipeline's may not.
    pub fn when(condition: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { given: Arc::default(), condition: Some(Arc::new(condition)) }
    }

    /// Makes every run that has this signal, now or later, fail.
    pub fn cancel(&self) {
        self.given.store(true, Ordering::Relaxed);
    }

    /// Whether it has been given.
    pub fn is_cancelled(&self) -> bool {
        self.given.load(Ordering::Relaxed) || self.condition.as_ref().is_some_and(|holds| holds())
    }

    /// A signal that is given with `leader`, and can be given without it.
    pub(crate) fn following(leader: Option<&Self>) -> Self {
        leader.cloned().map_or_else(Self::new, |leader| Self::when(move || leader.is_cancelled()))
    }
}

impl fmt::Debug for Cancellation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cancellation").field("given", &self.given).finish_non_exhaustive()
    }
}

/// How one run goes.
#[derive(Clone, Copy, Default)]
#[must_use]
pub struct RunOptions<'a> {
    pub(crate) timeout: Option<Duration>,
    pub(crate) cancellation: Option<&'a Cancellation>,
    pub(crate) seed: Option<u64>,
    pub(crate) scope: Option<&'a Scope>,
    pub(crate) outputs: Option<&'a [&'a str]>,
    pub(crate) stream: Option<&'a Stream>,
    pub(crate) observer: Option<&'a dyn Observer>,
    pub(crate) check_finite: bool,
    pub(crate) profile: Option<&'a Profile>,
}

impl<'a> RunOptions<'a> {
    /// Fails the run once it has taken this long. It looks between instructions and, on the CPU, within a long product,
    /// window or attention.
    pub fn timeout(self, limit: Duration) -> Self {
        Self { timeout: Some(limit), ..self }
    }

    /// Fails the run once this signal is given. It looks as often as for a [`timeout`](Self::timeout).
    pub fn cancellation(self, signal: &'a Cancellation) -> Self {
        Self { cancellation: Some(signal), ..self }
    }

    /// The seed of random operators. Runs with one seed draw the same values.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Where `load` and `store` instructions, and [carried](Options::carry) inputs, find their variables. The run's stores
    /// take effect together, in this scope itself, if it succeeds. A second run that would write one of them meanwhile fails.
    pub fn scope(self, scope: &'a Scope) -> Self {
        Self { scope: Some(scope), ..self }
    }

    /// Gives only the outputs of these names, in the model's order. What nothing but the others needs is not computed,
    /// unless they are carried or have a [buffer](crate::Executor::run_into). A pipeline computes them all the same.
    pub fn outputs(self, names: &'a [&'a str]) -> Self {
        Self { outputs: Some(names), ..self }
    }

    /// Runs after the work that is on this stream of the executor's [device](crate::Executor::device), and before whatever
    /// is queued there later. The stream is only borrowed, and may be another one each time: nothing is planned again.
    pub fn stream(self, stream: &'a Stream) -> Self {
        Self { stream: Some(stream), ..self }
    }

    /// Shows each instruction's results to `observer`. The run then goes in program order.
    pub fn observer(self, observer: &'a dyn Observer) -> Self {
        Self { observer: Some(observer), ..self }
    }

    /// Fails at the first instruction that makes a NaN. Masks hold infinities on purpose, so one of those is a failure
    /// only if an output holds one too. With [`Options::optimize`] on, the instruction may be several nodes fused.
    /// A NaN in an input that is on a device is blamed on the first instruction that passes it on.
    pub fn check_finite(self, check: bool) -> Self {
        Self { check_finite: check, ..self }
    }

    /// Adds the time of each kernel to `profile`. On a device, the host then waits for each kernel in turn.
    pub fn profile(self, profile: &'a Profile) -> Self {
        Self { profile: Some(profile), ..self }
    }
}

impl fmt::Debug for RunOptions<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RunOptions").field("timeout", &self.timeout).field("seed", &self.seed).finish_non_exhaustive()
    }
}
