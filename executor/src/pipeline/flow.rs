//! The pipeline: a task that feeds micro-batches, one for each stage, and one that collects the results.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use indexmap::IndexSet;
use oarlock_ir::Type;

use super::rows::Rows;
use super::runner::{Drive, Flow, guarded};
use super::splitter::{Given, Named, Split, Splitter, borrowed};
use super::worker::{Terms, Worker, fetch};
use super::{Partition, Runner, Task, TaskGraph, Turn, batch};
use crate::base::threads::lock;
use crate::front::scope::Writer;
use crate::optimize::variables::OpenScope;
use crate::run::finite::FiniteCheck;
use crate::{
    Cancellation, Error, ErrorKind, Failure, Interface, Observer, Outputs, Port, RunOptions, Scope, Statistics, Tensor,
    TensorView, Value,
};

/// The stages that run in other processes, all of them after those of this one.
pub(super) trait Remote: Send + Sync {
    fn stages(&self) -> usize;
    /// Returns once the next stage has room, and has the micro-batch.
    fn send(&self, scope: &Scope, terms: Terms<'_>, check_finite: bool, stop: &Cancellation) -> Result<(), Error>;
    /// Waits for the results of the oldest micro-batch, and puts them in its scope.
    fn receive(&self, scope: &Scope, terms: Terms<'_>, stop: &Cancellation) -> Result<(), Error>;
    /// A run has failed with micro-batches under way.
    fn fail(&self, error: &Error);
}

/// A compiled model whose stages work on different micro-batches at once. Calls from several threads take turns.
///
/// An error, a panic or a timeout in one stage stops them all, and comes back with the stage's number. On threads,
/// the pipeline is as good as new after it.
pub struct Pipeline {
    splitter: Splitter,
    workers: Vec<Worker>,
    remote: Option<Box<dyn Remote>>,
    runner: Runner,
    /// The inputs that a stage or an output wants.
    wanted: IndexSet<String>,
    /// The name in a micro-batch's scope of each output, and then of each variable that is stored.
    results: Vec<String>,
    outputs: Vec<Port>,
    interface: Interface,
    output_names: Arc<IndexSet<String>>,
}

/// A batch on its way.
struct Minibatch<'a> {
    /// Holds the inputs that are not split.
    scope: Scope,
    types: Vec<Type>,
    joins: Vec<Option<Rows>>,
    parts: usize,
    terms: Terms<'a>,
    finite: Option<FiniteCheck<'a>>,
    /// The right to store the model's variables in the caller's scope.
    writer: Mutex<Option<Writer<'a>>>,
}

impl Minibatch<'_> {
    fn terms(&self) -> Terms<'_> {
        Terms {
            observer: self.finite.as_ref().map(|finite| finite as &dyn Observer).or(self.terms.observer),
            ..self.terms
        }
    }
}

struct MicroBatch<'a> {
    /// Holds its rows of the inputs, and the values that cross stages.
    scope: Scope,
    whole: Arc<Minibatch<'a>>,
}

/// What is under way, by step. Credits bound its length.
pub(super) struct Window<T>(Mutex<(usize, VecDeque<Arc<T>>)>);

impl<T> Window<T> {
    pub fn new() -> Self {
        Self(Mutex::new((0, VecDeque::new())))
    }

    pub fn push(&self, item: T) {
        lock(&self.0).1.push_back(Arc::new(item));
    }

    pub fn at(&self, step: usize) -> Arc<T> {
        let (first, items) = &*lock(&self.0);
        items[step - first].clone()
    }

    pub fn pop(&self) -> Arc<T> {
        let (first, items) = &mut *lock(&self.0);
        *first += 1;
        items.pop_front().expect("the last task follows the first")
    }
}

/// Gives the next batch, and the time from which its deadline counts.
type Batches<'f, 'a> = dyn FnMut() -> Option<(Named<'a>, Instant)> + 'f;
type Deliver<'f> = dyn FnMut(Outputs) -> Result<(), Error> + Send + 'f;

impl Pipeline {
    /// Compiles every stage in this process. Each reads its own weights, and has its own threads.
    pub fn new(partition: Partition) -> Result<Self, Error> {
        Self::with_remote(partition, None)
    }

    pub(super) fn with_remote(partition: Partition, remote: Option<Box<dyn Remote>>) -> Result<Self, Error> {
        let Partition { splitter, pieces, outputs, interface, whole, .. } = partition;
        drop(whole);
        let (options, far) = (&splitter.options, remote.as_ref().map_or(0, |remote| remote.stages()));
        let (wanted, near) = (pieces.stages[0].arriving.iter().cloned().collect(), pieces.stages.len() - far);
        let worker = |(stage, piece)| Worker::new(stage, piece, options, near);
        let workers = pieces.stages.into_iter().take(near).enumerate().map(worker).collect::<Result<Vec<_>, _>>()?;

        let mut tasks: Vec<_> =
            (0..near).map(|stage| (Task::compute(format!("stage {stage}")), options.credits)).collect();
        if far > 0 {
            tasks.push((Task::compute("the sender"), options.credits));
            tasks.push((Task::compute("the receiver"), options.credits.saturating_mul(2 * far)));
        }
        tasks.push((Task::sink("the consumer of results"), options.credits));
        let mut graph = TaskGraph::new();
        let mut previous = graph.add(Task::source("the source of batches"));
        for (task, credits) in tasks {
            let next = graph.add(task);
            graph.connect(std::mem::replace(&mut previous, next), next, credits);
        }
        let output_names = Arc::new(outputs.iter().map(|port| port.name.clone()).collect());
        Ok(Self {
            runner: graph.start()?,
            splitter,
            workers,
            remote,
            wanted,
            results: pieces.results,
            outputs,
            interface,
            output_names,
        })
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

    /// Runs one batch of values, which may be sequences or absent as well as tensors.
    pub fn run_values(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value>)>,
        options: RunOptions<'_>,
    ) -> Result<Outputs<Value>, Error> {
        self.interface.run_values(inputs, |tensors| self.run_with(tensors, options))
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

    /// The same, with a deadline, a scope or other options. An observer sees each micro-batch, from several threads.
    pub fn run_with<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, TensorView<'a>)>,
        options: RunOptions<'_>,
    ) -> Result<Outputs, Error> {
        let (mut only, mut result) = (Some((borrowed(inputs), Instant::now())), None);
        self.flow(
            &mut || only.take(),
            options,
            &mut |outputs| {
                result = Some(outputs);
                Ok(())
            },
            &|| (),
        )?;
        Ok(result.expect("a batch that did not fail has results"))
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
        let owned =
            |batch: B| batch.into_iter().map(|(name, tensor)| (name.as_ref().into(), Given::Owned(tensor))).collect();
        let mut batches = batches.into_iter().map(|batch| (owned(batch), Instant::now()));
        let failed = |cause| Error::new(ErrorKind::Task, format!("the consumer of results failed: {cause}"));
        // It is taken out while it runs, so that a failure never waits for it.
        let consumer = Mutex::new((Some(deliver), false));
        let abandon = &|| drop(std::mem::replace(&mut *lock(&consumer), (None, true)));
        let deliver = &mut |outputs| {
            let Some(mut deliver) = lock(&consumer).0.take() else { return Ok(()) };
            deliver(outputs).map_err(failed)?;
            let (slot, abandoned) = &mut *lock(&consumer);
            *slot = (!*abandoned).then_some(deliver);
            Ok(())
        };
        if options.scope.is_some() && !self.splitter.variables.written_outputs.is_empty() {
            return batches
                .map(Some)
                .try_for_each(|mut only| self.flow(&mut || only.take(), options, deliver, abandon));
        }
        self.flow(&mut || batches.next(), options, deliver, abandon)
    }

    fn flow(
        &self,
        batches: &mut Batches<'_, '_>,
        options: RunOptions<'_>,
        deliver: &mut Deliver<'_>,
        abandon: &(dyn Fn() + Sync),
    ) -> Result<(), Error> {
        if self.remote.is_some() && (options.observer.is_some() || options.profile.is_some()) {
            return Err(Error::input("stages in other processes cannot be observed or profiled"));
        }
        if options.stream.is_some() {
            return Err(Error::input("a pipeline's stages run on streams of their own, not the caller's"));
        }
        let (start, stop) = (Instant::now(), Cancellation::following(options.cancellation));
        let claim = self.runner.claim(|| match options.timeout {
            Some(limit) if start.elapsed() >= limit => {
                Err(Error::timed_out(limit).with_line("it waited for another run to end"))
            }
            _ if stop.is_cancelled() => Err(Error::cancelled()),
            _ => Ok(()),
        })?;
        let root = Scope::new();
        let (root, window) = (options.scope.unwrap_or(&root), Window::new());
        let (mut open, mut refusal) = (None, None);
        let mut feed = |_: &Turn<'_>| {
            if open.is_none() {
                let Some((inputs, since)) = batches() else { return Ok(Flow::End) };
                match guarded("the splitter", || self.admit(inputs, since, root, options)) {
                    Ok((whole, split)) => open = Some((whole, split, 0)),
                    Err(error) => refusal = Some(error),
                }
            }
            let Some((whole, split, part)) = &mut open else { return Ok(Flow::End) };
            window.push(self.take_part(whole, split, *part)?);
            *part += 1;
            open.take_if(|(whole, _, part)| *part == whole.parts);
            Ok(Flow::Continue)
        };
        let collected = Mutex::new((Vec::new(), deliver));
        let others = |turn: &Turn<'_>| {
            let (task, micro_batch) = (turn.task.0 - 1, window.at(turn.steps.start));
            let MicroBatch { scope, whole } = &*micro_batch;
            match (self.workers.get(task), &self.remote) {
                (Some(worker), _) => worker
                    .run(turn.steps.start, scope, whole.terms(), turn.stop)
                    .map_err(|error| self.splitter.explain(error, worker.stage, &whole.types))?,
                (_, Some(remote)) if task == self.workers.len() => {
                    remote.send(scope, whole.terms, whole.finite.is_some(), turn.stop)?
                }
                (_, Some(remote)) if task == self.workers.len() + 1 => remote.receive(scope, whole.terms, turn.stop)?,
                _ => {
                    let (parts, deliver) = &mut *lock(&collected);
                    parts.push(self.results.iter().map(|name| fetch(scope, name)).collect::<Result<_, _>>()?);
                    let whole = whole.clone();
                    drop((window.pop(), micro_batch));
                    if parts.len() == whole.parts {
                        let outputs = self.conclude(&whole, std::mem::take(parts))?;
                        drop(whole);
                        deliver(outputs)?;
                    }
                }
            }
            Ok(Flow::Continue)
        };
        let failed = |error: &Error| {
            self.remote.iter().for_each(|remote| remote.fail(error));
            abandon();
        };
        claim.drive(usize::MAX, Drive { first: &mut feed, others: &others, failed: &failed, stop })?;
        refusal.map_or(Ok(()), Err)
    }

    fn admit<'a, 'b>(
        &'a self,
        inputs: Named<'b>,
        since: Instant,
        root: &Scope,
        options: RunOptions<'a>,
    ) -> Result<(Arc<Minibatch<'a>>, Split<'b>), Error> {
        let OpenScope { loaded, writer } = self.splitter.variables.open(options.scope, true)?;
        let (mut split, scope) = (self.splitter.split(inputs, loaded)?, root.child());
        let (finite, mut types) = (options.check_finite.then(|| FiniteCheck::new(options.observer)), Vec::new());
        for (name, (tensor, axis)) in self.splitter.names().zip(&split.inputs) {
            let view = tensor.view();
            finite.iter().try_for_each(|finite| finite.check_input(name, &view))?;
            types.push(Type::fixed(view.dtype(), view.shape()));
            if axis.is_none() && self.wanted.contains(name) {
                scope.set(name, tensor.to_tensor()?)?;
            }
        }
        let terms = Terms {
            deadline: options.timeout.and_then(|limit| Some((since.checked_add(limit)?, limit))),
            seed: options.seed.unwrap_or(self.splitter.options.common.seed),
            observer: options.observer,
            profile: options.profile,
        };
        let (joins, parts) = (std::mem::take(&mut split.joins), split.parts.len());
        Ok((Arc::new(Minibatch { scope, types, joins, parts, terms, finite, writer: Mutex::new(writer) }), split))
    }

    fn take_part<'a>(
        &self,
        whole: &Arc<Minibatch<'a>>,
        split: &Split<'_>,
        part: usize,
    ) -> Result<MicroBatch<'a>, Error> {
        let scope = whole.scope.child();
        for (name, (tensor, axis)) in self.splitter.names().zip(&split.inputs) {
            if let Some(axis) = axis.filter(|_| self.wanted.contains(name)) {
                scope.set(name, batch::take_rows(&tensor.view(), axis, split.parts[part].clone())?)?;
            }
        }
        Ok(MicroBatch { scope, whole: whole.clone() })
    }

    /// Puts a batch's results together, and stores its variables.
    fn conclude(&self, whole: &Minibatch<'_>, parts: Vec<Vec<Tensor>>) -> Result<Outputs, Error> {
        let output = |(position, rows): (usize, &Option<Rows>)| match *rows {
            Some(rows) => batch::join(&parts.iter().map(|part| &part[position]).collect::<Vec<_>>(), rows),
            None => Ok(parts[0][position].clone()),
        };
        let tensors = whole.joins.iter().enumerate().map(output).collect::<Result<Vec<_>, _>>()?;
        let outputs = Outputs { names: self.output_names.clone(), tensors: tensors[..self.outputs.len()].to_vec() };
        whole.finite.iter().try_for_each(|finite| finite.check_outputs(&outputs))?;
        if let Some(writer) = lock(&whole.writer).take() {
            writer.commit(
                self.splitter.variables.written_outputs.iter().map(|&position| tensors[position].clone().into()),
            );
        }
        Ok(outputs)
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
