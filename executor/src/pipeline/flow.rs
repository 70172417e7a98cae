//! One run of a pipeline: batches go in at one end, micro-batches pass through the stages, and results come out.
//!
//! Each step of the task graph is one micro-batch. The first task [feeds](Feeder) them, each stage is a task, and the last
//! task [collects](Collector) a batch's micro-batches and joins their results. Tensors never travel along the edges:
//! they wait in the micro-batch's scope, which every task finds by the step's number.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use oarlock_ir::Type;

use super::rows::Rows;
use super::runner::{Handlers, Outcome, guarded};
use super::splitter::{NamedInputs, Split};
use super::worker::{BatchOptions, fetch};
use super::{Pipeline, Turn, batch};
use crate::base::threads::lock;
use crate::front::scope::{Variable, Writer};
use crate::optimize::variables::OpenScope;
use crate::run::Deadline;
use crate::run::finite::FiniteCheck;
use crate::{Cancellation, Error, Observer, Outputs, RunOptions, Scope, Tensor};

/// The stages that run in other processes, all of them after those of this one.
pub(super) trait Remote: Send + Sync {
    fn stages(&self) -> usize;
    /// Returns once the next stage has room, and has the micro-batch.
    fn send(
        &self,
        scope: &Scope,
        batch: BatchOptions<'_>,
        check_finite: bool,
        stop: &Cancellation,
    ) -> Result<(), Error>;
    /// Waits for the results of the oldest micro-batch, and puts them in its scope.
    fn receive(&self, scope: &Scope, batch: BatchOptions<'_>, stop: &Cancellation) -> Result<(), Error>;
    /// A run has failed with micro-batches under way.
    fn fail(&self, error: &Error);
}

/// What one task of a pipeline's graph does.
#[derive(Clone, Copy)]
pub(super) enum Duty {
    Feed,
    /// Runs this stage, in this process.
    Compute(usize),
    /// Passes micro-batches to the stages in other processes.
    Send,
    /// Takes their results back.
    Receive,
    Collect,
}

/// A batch as it comes in.
pub(super) struct Arrival<'a> {
    pub inputs: NamedInputs<'a>,
    /// When its time limit started to count.
    pub time: Instant,
}

/// The caller's ends of one run.
pub(super) struct Endpoints<'f, 'a> {
    /// Gives the next batch, if there is one.
    pub next_batch: &'f mut dyn FnMut() -> Option<Arrival<'a>>,
    pub deliver: &'f (dyn Fn(Outputs) -> Result<(), Error> + Sync),
    /// Is called at the first failure, so that a `next_batch` that blocks can be woken.
    pub abandon: &'f (dyn Fn() + Sync),
}

/// A batch on its way.
struct Batch<'a> {
    /// Holds the inputs that are not split.
    scope: Scope,
    input_types: Vec<Type>,
    joins: Vec<Option<Rows>>,
    part_count: usize,
    options: BatchOptions<'a>,
    finite: Option<FiniteCheck<'a>>,
    /// The right to store the model's variables in the caller's scope.
    writer: Mutex<Option<Writer<'a>>>,
}

impl Batch<'_> {
    /// The options for a stage in this process, where an observer does the check for NaNs.
    fn local_options(&self) -> BatchOptions<'_> {
        match &self.finite {
            Some(finite) => BatchOptions { observer: Some(finite as &dyn Observer), ..self.options },
            None => self.options,
        }
    }
}

struct MicroBatch<'a> {
    /// Holds its rows of the inputs, and the values that cross stages.
    scope: Scope,
    batch: Arc<Batch<'a>>,
}

/// What is under way, by step. Credits bound its length.
pub(super) struct InFlight<T>(Mutex<Queue<T>>);

struct Queue<T> {
    first_step: usize,
    items: VecDeque<Arc<T>>,
}

impl<T> InFlight<T> {
    pub fn new() -> Self {
        Self(Mutex::new(Queue { first_step: 0, items: VecDeque::new() }))
    }

    pub fn push(&self, item: T) {
        lock(&self.0).items.push_back(Arc::new(item));
    }

    pub fn at(&self, step: usize) -> Arc<T> {
        let queue = lock(&self.0);
        queue.items[step - queue.first_step].clone()
    }

    /// Takes the oldest out.
    pub fn pop(&self) -> Arc<T> {
        let mut queue = lock(&self.0);
        queue.first_step += 1;
        queue.items.pop_front().expect("the last task follows the first")
    }
}

impl Pipeline {
    /// Runs every batch that the endpoints give. One that is refused ends the run, once those before it have been delivered.
    pub(super) fn flow(&self, endpoints: Endpoints<'_, '_>, options: RunOptions<'_>) -> Result<(), Error> {
        self.check_options(&options)?;
        let stop = Cancellation::following(options.cancellation);
        let deadline = options.timeout.map(Deadline::from_now);
        let reservation = self.runner.reserve(|| {
            if let Some(deadline) = deadline {
                deadline.check().map_err(|error| error.with_line("it waited for another run to end"))?;
            }
            if stop.is_cancelled() { Err(Error::cancelled()) } else { Ok(()) }
        })?;

        let in_flight = InFlight::new();
        let Endpoints { next_batch, deliver, abandon } = endpoints;
        let root = options.scope.cloned().unwrap_or_default();
        let mut feeder = Feeder { pipeline: self, next_batch, root, options, open: None, refusal: None };
        let collector = Collector { pipeline: self, wanted: options.outputs, parts: Mutex::default(), deliver };
        let handlers = Handlers {
            on_callers_thread: &mut |_| feeder.feed(&in_flight),
            on_other_threads: &|turn| {
                match self.duties[turn.task.0] {
                    Duty::Collect => collector.collect(in_flight.pop())?,
                    duty => self.pass_on(duty, turn, &in_flight.at(turn.steps.start))?,
                }
                Ok(Outcome::Continue)
            },
            on_failure: &|error| {
                if let Some(remote) = &self.remote {
                    remote.fail(error);
                }
                abandon();
            },
            stop,
        };
        reservation.run(usize::MAX, handlers)?;
        match feeder.refusal {
            Some(refusal) => Err(refusal),
            None => Ok(()),
        }
    }

    fn check_options(&self, options: &RunOptions<'_>) -> Result<(), Error> {
        if self.remote.is_some() && (options.observer.is_some() || options.profile.is_some()) {
            return Err(Error::input("stages in other processes cannot be observed or profiled"));
        }
        if let Some(names) = options.outputs {
            self.interface().select(&self.output_names, names)?;
        }
        if options.stream.is_some() {
            return Err(Error::input("a pipeline's stages run on streams of their own, not the caller's"));
        }
        Ok(())
    }

    /// The turn of a task between the feeder and the collector.
    fn pass_on(&self, duty: Duty, turn: &Turn<'_>, MicroBatch { scope, batch }: &MicroBatch<'_>) -> Result<(), Error> {
        let remote = || self.remote.as_ref().expect("only a pipeline with remote stages sends and receives");
        match duty {
            Duty::Compute(stage) => {
                let outcome = self.workers[stage].run(turn.steps.start, scope, batch.local_options(), turn.stop);
                outcome.map_err(|error| self.splitter.explain(error, stage, &batch.input_types))
            }
            Duty::Send => remote().send(scope, batch.options, batch.finite.is_some(), turn.stop),
            Duty::Receive => remote().receive(scope, batch.options, turn.stop),
            Duty::Feed | Duty::Collect => unreachable!("those are at the ends"),
        }
    }
}

/// A batch that has micro-batches left to feed.
struct OpenBatch<'a, 'inputs> {
    batch: Arc<Batch<'a>>,
    split: Split<'inputs>,
    next_part: usize,
}

/// The first task, on the caller's thread. It takes a batch only when there is room for its first micro-batch.
struct Feeder<'a, 'f, 'inputs> {
    pipeline: &'a Pipeline,
    next_batch: &'f mut dyn FnMut() -> Option<Arrival<'inputs>>,
    /// The scope that each batch's is a child of.
    root: Scope,
    options: RunOptions<'a>,
    open: Option<OpenBatch<'a, 'inputs>>,
    /// Why a batch was not admitted. It is no failure of the run, whose earlier batches go on.
    refusal: Option<Error>,
}

impl<'a, 'inputs> Feeder<'a, '_, 'inputs> {
    fn feed(&mut self, in_flight: &InFlight<MicroBatch<'a>>) -> Result<Outcome, Error> {
        let Some(mut open) = self.open.take().or_else(|| self.open_next()) else { return Ok(Outcome::End) };
        let scope = open.batch.scope.child();
        for (name, input) in self.pipeline.splitter.input_names().zip(&open.split.inputs) {
            if input.axis.is_some() && self.pipeline.wanted_inputs.contains(name) {
                scope.set(name, input.part(&open.split.parts[open.next_part])?)?;
            }
        }
        in_flight.push(MicroBatch { scope, batch: open.batch.clone() });
        open.next_part += 1;
        if open.next_part < open.batch.part_count {
            self.open = Some(open);
        }
        Ok(Outcome::Continue)
    }

    fn open_next(&mut self) -> Option<OpenBatch<'a, 'inputs>> {
        let arrival = (self.next_batch)()?;
        match guarded("the splitter", || self.admit(arrival)) {
            Ok(open) => Some(open),
            Err(refusal) => {
                self.refusal = Some(refusal);
                None
            }
        }
    }

    /// Checks a batch, decides how to split it, and puts what is not split in a new scope.
    fn admit(&self, arrival: Arrival<'inputs>) -> Result<OpenBatch<'a, 'inputs>, Error> {
        let splitter = &self.pipeline.splitter;
        let options = self.options;
        let OpenScope { loaded, writer } = splitter.variables.open(options.scope, true)?;
        let mut split = splitter.split(arrival.inputs, splitter.variables.tensors(loaded)?)?;
        let scope = self.root.child();
        let finite = options.check_finite.then(|| FiniteCheck::new(options.observer));
        for (name, input) in splitter.input_names().zip(&split.inputs) {
            if let Some(finite) = &finite {
                finite.check_input(name, &input.tensor.view())?;
            }
            if input.axis.is_none() && self.pipeline.wanted_inputs.contains(name) {
                scope.set(name, input.tensor.to_tensor()?)?;
            }
        }
        let batch = Batch {
            scope,
            input_types: split.input_types(),
            joins: std::mem::take(&mut split.joins),
            part_count: split.parts.len(),
            options: BatchOptions {
                deadline: options.timeout.map(|limit| Deadline { start: arrival.time, limit }),
                seed: options.seed.unwrap_or(splitter.options.common.seed),
                observer: options.observer,
                profile: options.profile,
            },
            finite,
            writer: Mutex::new(writer),
        };
        Ok(OpenBatch { batch: Arc::new(batch), split, next_part: 0 })
    }
}

/// The last task.
struct Collector<'a> {
    pipeline: &'a Pipeline,
    /// The outputs that were asked for, if not all.
    wanted: Option<&'a [&'a str]>,
    /// The results of the oldest batch's micro-batches so far.
    parts: Mutex<Vec<Vec<Tensor>>>,
    deliver: &'a (dyn Fn(Outputs) -> Result<(), Error> + Sync),
}

impl Collector<'_> {
    /// Scopes are freed as early as they can be, since `deliver` may take any time.
    fn collect(&self, micro_batch: Arc<MicroBatch<'_>>) -> Result<(), Error> {
        let results = self.pipeline.result_names.iter().map(|name| fetch(&micro_batch.scope, name));
        let results = results.collect::<Result<_, _>>()?;
        let batch = micro_batch.batch.clone();
        drop(micro_batch);

        let mut parts = lock(&self.parts);
        parts.push(results);
        if parts.len() < batch.part_count {
            return Ok(());
        }
        let outputs = self.conclude(&batch, &std::mem::take(&mut *parts))?;
        drop(batch);
        let Some(names) = self.wanted else { return (self.deliver)(outputs) };
        (self.deliver)(outputs.only(&self.pipeline.interface().select(&self.pipeline.output_names, names)?))
    }

    /// Puts a batch's results together, and stores its variables.
    fn conclude(&self, batch: &Batch<'_>, parts: &[Vec<Tensor>]) -> Result<Outputs, Error> {
        let mut tensors = Vec::with_capacity(batch.joins.len());
        for (position, &rows) in batch.joins.iter().enumerate() {
            tensors.push(match rows {
                Some(rows) => batch::join(&parts.iter().map(|part| &part[position]).collect::<Vec<_>>(), rows)?,
                None => parts[0][position].clone(),
            });
        }
        let names = self.pipeline.output_names.clone();
        let outputs = Outputs { tensors: tensors[..self.pipeline.outputs.len()].to_vec(), names };
        if let Some(finite) = &batch.finite {
            finite.check_outputs(&outputs)?;
        }
        if let Some(writer) = lock(&batch.writer).take() {
            let written = &self.pipeline.splitter.variables.written_outputs;
            writer.commit(written.iter().map(|&position| Variable::Tensor(tensors[position].clone().into())));
        }
        Ok(outputs)
    }
}
