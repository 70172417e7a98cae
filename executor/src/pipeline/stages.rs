//! A pipeline: a partition's stages, compiled, and the graph of tasks that runs them.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use indexmap::IndexSet;

use super::flow::{Arrival, Duty, Endpoints, Remote};
use super::splitter::{BatchTensor, Splitter, borrowed};
use super::worker::Worker;
use super::{Partition, Runner, Task, TaskGraph};
use crate::base::threads::lock;
use crate::{Error, ErrorKind, Failure, Interface, Outputs, Port, RunOptions, Statistics, Tensor, TensorView, Value};

/// A compiled model whose stages work on different micro-batches at once. Calls from several threads take turns.
///
/// An error, a panic or a timeout in one stage stops them all, and comes back with the stage's number. On threads,
/// the pipeline is as good as new after it.
pub struct Pipeline {
    pub(super) splitter: Splitter,
    /// The stages in this process.
    pub(super) workers: Vec<Worker>,
    pub(super) remote: Option<Box<dyn Remote>>,
    pub(super) runner: Runner,
    /// What each of the runner's tasks does.
    pub(super) duties: Vec<Duty>,
    /// The inputs that a stage or an output wants.
    pub(super) wanted_inputs: IndexSet<String>,
    /// The name in a micro-batch's scope of each output, and then of each variable that is stored.
    pub(super) result_names: Vec<String>,
    pub(super) outputs: Vec<Port>,
    pub(super) output_names: Arc<IndexSet<String>>,
    interface: Interface,
}

/// Starts the threads of a chain of tasks, one for each duty.
fn start_runner(duties: &[Duty], credits: usize, remote_stages: usize) -> Result<Runner, Error> {
    let mut graph = TaskGraph::new();
    let mut previous = None;
    for &duty in duties {
        let task = graph.add(match duty {
            Duty::Feed => Task::source("the source of batches"),
            Duty::Compute(stage) => Task::compute(format!("stage {stage}")),
            Duty::Send => Task::compute("the sender"),
            Duty::Receive => Task::compute("the receiver"),
            Duty::Collect => Task::sink("the consumer of results"),
        });
        // Between the sender and the receiver lie all the remote stages, each with an edge before it and one after.
        let edges = if matches!(duty, Duty::Receive) { 2 * remote_stages } else { 1 };
        if let Some(previous) = previous {
            graph.connect(previous, task, credits.saturating_mul(edges));
        }
        previous = Some(task);
    }
    graph.start()
}

impl Pipeline {
    /// Compiles every stage in this process. Each reads its own weights, and has its own threads.
    pub fn new(partition: Partition) -> Result<Self, Error> {
        Self::with_remote(partition, None)
    }

    /// Compiles the stages that `remote` does not run.
    pub(super) fn with_remote(partition: Partition, remote: Option<Box<dyn Remote>>) -> Result<Self, Error> {
        let Partition { splitter, extracted, outputs, interface, whole, .. } = partition;
        // It may hold folded weights, which each stage's program lets go of as it is compiled.
        drop(whole);
        let remote_stages = remote.as_ref().map_or(0, |remote| remote.stages());
        let local_stages = extracted.stages.len() - remote_stages;
        let wanted_inputs = extracted.stages[0].arriving.iter().cloned().collect();
        let mut workers = Vec::with_capacity(local_stages);
        for (stage, program) in extracted.stages.into_iter().take(local_stages).enumerate() {
            workers.push(Worker::new(stage, program, &splitter.options, local_stages)?);
        }

        let mut duties = vec![Duty::Feed];
        duties.extend((0..local_stages).map(Duty::Compute));
        if remote_stages > 0 {
            duties.extend([Duty::Send, Duty::Receive]);
        }
        duties.push(Duty::Collect);
        Ok(Self {
            runner: start_runner(&duties, splitter.options.credits, remote_stages)?,
            splitter,
            workers,
            remote,
            duties,
            wanted_inputs,
            result_names: extracted.result_names,
            output_names: Arc::new(outputs.iter().map(|port| port.name.clone()).collect()),
            outputs,
            interface,
        })
    }

    /// Gives it new threads in a child process, which inherits none from `fork`. The weights stay shared with the
    /// parent. A pipeline across MPI ranks belongs to its job's process, and is refused.
    pub fn restart_after_fork(&mut self) -> Result<(), Error> {
        if self.remote.is_some() {
            return Err(Error::input("a pipeline across MPI ranks cannot be used after a fork"));
        }
        self.splitter.input_checker.restart_after_fork()?;
        for worker in &mut self.workers {
            worker.executor.restart_after_fork()?;
        }
        let runner = start_runner(&self.duties, self.splitter.options.credits, 0)?;
        // Stopping the old threads would take locks that they may have held.
        std::mem::forget(std::mem::replace(&mut self.runner, runner));
        Ok(())
    }

    /// The inputs, in the model's order.
    pub fn inputs(&self) -> &[Port] {
        self.splitter.inputs()
    }

    /// The outputs, in the model's order.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// What the model takes and gives in its own terms, and what it says about itself.
    pub fn interface(&self) -> &Interface {
        &self.interface
    }

    /// The memory and caches of each stage in this process.
    pub fn statistics(&self) -> Vec<Statistics> {
        self.workers.iter().map(|worker| worker.executor.statistics()).collect()
    }

    /// Runs one batch.
    pub fn run<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, TensorView<'a>)>,
    ) -> Result<Outputs, Error> {
        self.run_with(inputs, RunOptions::default())
    }

    /// Runs one batch with a deadline, a scope or other options. An observer sees each micro-batch, from several threads.
    pub fn run_with<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, TensorView<'a>)>,
        options: RunOptions<'_>,
    ) -> Result<Outputs, Error> {
        let mut only = Some(Arrival { inputs: borrowed(inputs), time: Instant::now() });
        let result = OnceLock::new();
        let deliver = |outputs| {
            result.get_or_init(|| outputs);
            Ok(())
        };
        self.flow(Endpoints { next_batch: &mut || only.take(), deliver: &deliver, abandon: &|| () }, options)?;
        Ok(result.into_inner().expect("a batch that did not fail has results"))
    }

    /// Runs one batch of values, which may be sequences or absent as well as tensors.
    pub fn run_values(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value>)>,
        options: RunOptions<'_>,
    ) -> Result<Outputs<Value>, Error> {
        self.interface.run_values(inputs, |tensors| self.run_with(tensors, options))
    }

    /// Runs batch after batch without draining the stages in between, and hands each one's results to `deliver`, in
    /// order and on another thread. A batch is taken only when there is room, and a timeout is for each by itself.
    ///
    /// A batch that is refused ends the stream, once those before it have been delivered. Any other failure, or an
    /// error from `deliver`, stops it at once. If the model writes variables, each batch waits for the one before.
    ///
    /// The call cannot return while `batches` blocks. So a failure drops `deliver` at once: if that owns the sender of a
    /// channel that `batches` reads, the wait ends.
    pub fn stream<B: IntoIterator<Item = (impl AsRef<str>, Tensor)>>(
        &self,
        batches: impl IntoIterator<Item = B>,
        options: RunOptions<'_>,
        deliver: impl FnMut(Outputs) -> Result<(), Failure> + Send,
    ) -> Result<(), Error> {
        let mut arrivals = batches.into_iter().map(|batch| {
            let inputs = batch.into_iter().map(|(name, tensor)| (name.as_ref().into(), BatchTensor::Owned(tensor)));
            Arrival { inputs: inputs.collect(), time: Instant::now() }
        });
        let consumer = Consumer(Mutex::new(ConsumerState::Idle(deliver)));
        let deliver = &|outputs| consumer.deliver(outputs);
        let abandon = &|| consumer.abandon();
        if options.scope.is_none() || self.splitter.variables.written_outputs.is_empty() {
            return self.flow(Endpoints { next_batch: &mut || arrivals.next(), deliver, abandon }, options);
        }
        for arrival in arrivals {
            let mut only = Some(arrival);
            self.flow(Endpoints { next_batch: &mut || only.take(), deliver, abandon }, options)?;
        }
        Ok(())
    }
}

/// The caller's function that takes a stream's results, which another thread may drop at any time.
struct Consumer<F>(Mutex<ConsumerState<F>>);

enum ConsumerState<F> {
    Idle(F),
    /// The function has been taken out to run, so that a failure never waits for it.
    Running,
    Abandoned,
}

impl<F: FnMut(Outputs) -> Result<(), Failure>> Consumer<F> {
    fn deliver(&self, outputs: Outputs) -> Result<(), Error> {
        let mut state = lock(&self.0);
        let ConsumerState::Idle(mut function) = std::mem::replace(&mut *state, ConsumerState::Running) else {
            *state = ConsumerState::Abandoned;
            return Ok(());
        };
        drop(state);
        function(outputs)
            .map_err(|cause| Error::new(ErrorKind::Task, format!("the consumer of results failed: {cause}")))?;
        let mut state = lock(&self.0);
        if matches!(*state, ConsumerState::Running) {
            *state = ConsumerState::Idle(function);
        }
        Ok(())
    }

    /// Drops the function now or, if it is running, as soon as it returns.
    fn abandon(&self) {
        *lock(&self.0) = ConsumerState::Abandoned;
    }
}

impl fmt::Debug for Pipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pipeline")
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs)
            .finish_non_exhaustive()
    }
}
