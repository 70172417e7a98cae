//! Pipelines across MPI ranks: stage `n` runs on rank `n`.
//!
//! Each rank hands all that is still live to the next, and the last hands the results to rank 0. A rank has one thread
//! that receives and one that sends, so transfers overlap its stage's work.

mod link;
mod pulse;
mod wire;

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;

use oarlock_ir::Program;

use super::extract::{StageProgram, extract};
use super::flow::{InFlight, Remote};
use super::lifetimes::Groups;
use super::runner::{Handlers, Outcome, guarded};
use super::worker::{BatchOptions, Worker};
use super::{Partition, Pipeline, PipelineOptions, Task, TaskGraph, Turn};
use crate::optimize::{prepare, run_passes};
use crate::run::finite::FiniteCheck;
use crate::{Cancellation, Error, ErrorKind, Observer, Scope};
use link::{Link, Timeout};
use pulse::Pulse;
use wire::{Agreement, Ticket, checksum, options_checksum, weights_checksum};

/// This process's part in an MPI job. Rank 0 [leads](Self::lead) one pipeline, which all others [serve](Self::serve).
///
/// ```no_run
/// use oarlock_executor::pipeline::{Job, Partition, PipelineOptions};
/// use oarlock_executor::{Error, Options, Tensor, read_model};
///
/// Job::run(|job| -> Result<(), Error> {
///     let program = read_model("model.onnx", &Options::default())?;
///     let options = PipelineOptions::default().stages(job.ranks()).micro_batches(4);
///     if job.rank() > 0 {
///         return job.serve(program, options);
///     }
///     let x = Tensor::new(&[8, 2], &[1.0_f32; 16])?;
///     let pipeline = job.lead(Partition::new(program, options, [("x", x.view())])?)?;
///     println!("{:?}", pipeline.run([("x", x.view())])?);
///     Ok(())
/// })?;
/// # Ok::<(), Error>(())
/// ```
pub struct Job {
    link: Arc<Link>,
    /// Whether this rank has led or served.
    has_begun: Cell<bool>,
}

impl Job {
    /// Initialises MPI, calls `body`, and finalises MPI, which a process can do only once.
    ///
    /// Other ranks cannot be left waiting. So if `body` fails or panics, or a run fails once it is under way, the
    /// message goes to standard error and the whole job ends with status 1. So it does if a rank has stopped or
    /// cannot be reached. The only error that is returned is that
    /// MPI cannot be initialised.
    pub fn run<T, E: fmt::Display>(body: impl FnOnce(&Self) -> Result<T, E>) -> Result<T, Error> {
        let (universe, threading) = mpi::initialize_with_threading(mpi::Threading::Serialized)
            .ok_or_else(|| Error::input("MPI has been initialised before in this process"))?;
        let job = Self { link: Arc::new(Link::new()), has_begun: Cell::new(false) };
        if threading < mpi::Threading::Serialized {
            job.link.abort("this MPI library cannot be called from several threads in turn");
        }
        let pulse = Pulse::start(job.link.clone()).unwrap_or_else(|error| job.link.abort(error));
        let result = guarded("its main thread", || body(&job).map_err(Error::input))
            .unwrap_or_else(|error| job.link.abort(error));
        match (job.rank(), job.has_begun.get()) {
            (0, false) => (1..job.ranks()).for_each(|rank| job.link.send_words(rank, &[])),
            (0, true) if job.ranks() > 1 => job.link.send_words(1, &[]),
            (_, true) => {}
            (_, false) => job.link.abort("it ended without serving its stage"),
        }
        pulse.stop();
        job.link.close();
        drop(universe);
        Ok(result)
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.link.rank
    }

    /// The number of processes.
    pub fn ranks(&self) -> usize {
        self.link.ranks
    }

    fn begin(&self, leads: bool, stages: usize) -> Result<(), Error> {
        if leads != (self.rank() == 0) || self.has_begun.get() {
            return Err(Error::input("rank 0 leads a job's one pipeline, and each other rank serves it"));
        }
        if stages != self.ranks() {
            return Err(Error::input(format!("{stages} stages need as many ranks, but the job has {}", self.ranks())));
        }
        self.has_begun.set(true);
        Ok(())
    }

    /// On rank 0: gives the other ranks the cuts, compiles the first stage, and waits until all are ready. The pipeline
    /// cannot be run once the job has ended.
    pub fn lead(&self, partition: Partition) -> Result<Pipeline, Error> {
        self.begin(true, partition.stages().len())?;
        if self.ranks() == 1 {
            return Pipeline::new(partition);
        }
        let link = &self.link;
        let options = &partition.splitter.options;
        let stages = &partition.extracted.stages;
        let instructions = partition.whole.region(partition.whole.root()).instructions();
        let agreement = Agreement {
            options: options_checksum(options),
            program: checksum(&partition.whole.to_string()),
            overridable: options.common.overridable.iter().map(|name| checksum(name)).collect(),
            stages: instructions.iter().map(|&id| partition.stage_of.get(id).copied()).collect(),
        };
        (1..self.ranks()).for_each(|rank| link.send_words(rank, &agreement.to_words()));
        for (rank, stage) in stages.iter().enumerate().skip(1) {
            link.send_words(rank, &[weights_checksum(&stage.program).unwrap_or_else(|error| link.abort(error))]);
        }
        let sent = stages[0].leaving.clone();
        let received = stages[stages.len() - 1].leaving.clone();
        let ring = Ring { link: link.clone(), sent, received };
        let pipeline = Pipeline::with_remote(partition, Some(Box::new(ring))).unwrap_or_else(|error| link.abort(error));
        (1..self.ranks()).try_for_each(|rank| link.receive_words(rank, || Ok(())).map(drop))?;
        Ok(pipeline)
    }

    /// On any other rank: checks that the model and the options are those of rank 0, and runs this rank's stage until
    /// rank 0 leaves the job.
    pub fn serve(&self, program: Program, options: PipelineOptions) -> Result<(), Error> {
        self.begin(false, options.stage_count())?;
        let words = self.link.receive_words(0, || Ok(()))?;
        // With no words, rank 0 has left without leading a pipeline.
        if !words.is_empty()
            && let Err(error) = self.follow(program, options, &words)
        {
            self.link.abort(error);
        }
        Ok(())
    }

    fn follow(&self, program: Program, mut options: PipelineOptions, words: &[u64]) -> Result<(), Error> {
        let own = self.own_stage(program, &mut options, &Agreement::from_words(words)?)?;
        let relay = Relay {
            link: &self.link,
            arriving: own.arriving.clone(),
            leaving: own.leaving.clone(),
            worker: Worker::new(self.rank(), own, &options, 1)?,
            in_flight: InFlight::new(),
        };
        relay.run(options.credits)
    }

    /// Cuts the program as rank 0 has, and gives this rank's stage if all is the same as there.
    fn own_stage(
        &self,
        program: Program,
        options: &mut PipelineOptions,
        agreement: &Agreement,
    ) -> Result<StageProgram, Error> {
        let differs = |what: &str| Err(Error::new(ErrorKind::Model, format!("its {what} not the same as on rank 0")));
        if options_checksum(options) != agreement.options {
            return differs("version, stages, micro-batches, cuts, batch axes, seed or optimisation are");
        }
        let names = program.inputs().iter().map(|input| input.name.clone());
        options.common.overridable = names.filter(|name| agreement.overridable.contains(&checksum(name))).collect();
        let prepared = prepare(program, &options.common)?.program;
        let whole = run_passes(&prepared, &options.common, options.places())?.unwrap_or(prepared);
        if checksum(&whole.to_string()) != agreement.program {
            return differs("model is");
        }
        let instructions = whole.region(whole.root()).instructions().iter().zip(&agreement.stages);
        let stage_of: Groups = instructions.filter_map(|(&id, &stage)| Some((id, stage?))).collect();
        let own = extract(&whole, &stage_of, self.ranks())?.stages.swap_remove(self.rank());
        drop(whole);
        if [weights_checksum(&own.program)?] != self.link.receive_words(0, || Ok(()))?[..] {
            return differs("model's weights are");
        }
        Ok(own)
    }
}

/// A micro-batch on a rank other than 0.
struct Received {
    ticket: Ticket,
    scope: Scope,
}

/// What a rank other than 0 does: it receives micro-batches, runs its stage on them, and sends them on.
struct Relay<'a> {
    link: &'a Link,
    worker: Worker,
    arriving: Vec<String>,
    leaving: Vec<String>,
    in_flight: InFlight<Received>,
}

impl Relay<'_> {
    /// Tells rank 0 that it is ready, and works until the rank before it says that nothing more will come.
    fn run(&self, credits: usize) -> Result<(), Error> {
        let mut graph = TaskGraph::new();
        let receiver = graph.add(Task::source("the receiver"));
        let stage = graph.add(Task::compute(format!("stage {}", self.link.rank)));
        let sender = graph.add(Task::sink("the sender"));
        graph.connect(receiver, stage, credits);
        graph.connect(stage, sender, credits);
        let runner = graph.start()?;
        self.link.send_words(0, &[]);

        let next_rank = (self.link.rank + 1) % self.link.ranks;
        let handlers = Handlers {
            on_callers_thread: &mut |_| self.receive(),
            on_other_threads: &|turn| {
                if turn.task == stage {
                    self.compute(turn)?;
                } else {
                    let done = self.in_flight.pop();
                    done.ticket.send(self.link, next_rank, &done.scope, &self.leaving)?;
                }
                Ok(Outcome::Continue)
            },
            on_failure: &|error| self.link.abort(error),
            stop: Cancellation::new(),
        };
        runner.reserve(|| Ok(()))?.run(usize::MAX, handlers)?;
        if next_rank > 0 {
            self.link.send_words(next_rank, &[]);
        }
        Ok(())
    }

    fn receive(&self) -> Result<Outcome, Error> {
        let previous_rank = self.link.rank - 1;
        let words = self.link.receive_words(previous_rank, || Ok(()))?;
        if words.is_empty() {
            return Ok(Outcome::End);
        }
        let scope = Scope::new();
        let ticket = Ticket::receive(self.link, previous_rank, &words, &scope, &self.arriving)?;
        self.in_flight.push(Received { ticket, scope });
        Ok(Outcome::Continue)
    }

    fn compute(&self, turn: &Turn<'_>) -> Result<(), Error> {
        let Received { ticket, scope } = &*self.in_flight.at(turn.steps.start);
        let finite = FiniteCheck::new(None);
        let observer = if ticket.check_finite { Some(&finite as &dyn Observer) } else { None };
        let batch = BatchOptions { deadline: ticket.deadline, seed: ticket.seed, observer, profile: None };
        self.worker.run(turn.steps.start, scope, batch, turn.stop)
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("rank", &self.rank()).field("ranks", &self.ranks()).finish()
    }
}

/// The other ranks, as rank 0 sees them.
struct Ring {
    link: Arc<Link>,
    sent: Vec<String>,
    received: Vec<String>,
}

impl Remote for Ring {
    fn stages(&self) -> usize {
        self.link.ranks - 1
    }

    fn send(
        &self,
        scope: &Scope,
        batch: BatchOptions<'_>,
        check_finite: bool,
        stop: &Cancellation,
    ) -> Result<(), Error> {
        let send = || Ticket::new(batch, check_finite).send(&self.link, 1, scope, &self.sent);
        self.link.with_timeout(
            Timeout { deadline: batch.deadline, stop: stop.clone(), silence: "stage 1 takes no input".into() },
            send,
        )?;
        self.sent.iter().try_for_each(|name| scope.remove(name).map(drop))
    }

    fn receive(&self, scope: &Scope, batch: BatchOptions<'_>, stop: &Cancellation) -> Result<(), Error> {
        let last = self.stages();
        let timeout = Timeout {
            deadline: batch.deadline,
            stop: stop.clone(),
            silence: format!("stage {last} has sent no result"),
        };
        let words = self.link.receive_words(last, || timeout.check())?;
        self.link.with_timeout(timeout, || Ticket::receive(&self.link, last, &words, scope, &self.received)).map(drop)
    }

    fn fail(&self, error: &Error) {
        self.link.abort(error)
    }
}
