//! Pipelines across MPI ranks: stage `n` runs on rank `n`.
//!
//! Each rank hands all that is still live to the next, and the last hands the results to rank 0. A rank has one thread
//! that receives and one that sends, so transfers overlap its stage's work.

mod link;
mod wire;

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;

use oarlock_ir::Program;

use super::extract::extract;
use super::flow::{Remote, Window};
use super::runner::{Drive, Flow, guarded};
use super::worker::{Terms, Worker};
use super::{Partition, Pipeline, PipelineOptions, Task, TaskGraph, Turn};
use crate::optimize::{prepare, run_passes};
use crate::run::finite::FiniteCheck;
use crate::{Cancellation, Error, ErrorKind, Observer, Scope};
use link::{Link, Watch};
use wire::{Plan, Ticket, checksum, options_checksum, weights_checksum};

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
    /// message goes to standard error and the whole job ends with status 1. The only error that is returned is that
    /// MPI cannot be initialised.
    pub fn run<T, E: fmt::Display>(body: impl FnOnce(&Self) -> Result<T, E>) -> Result<T, Error> {
        let (universe, threading) = mpi::initialize_with_threading(mpi::Threading::Serialized)
            .ok_or_else(|| Error::input("MPI has been initialised before in this process"))?;
        let job = Self { link: Arc::new(Link::new()), has_begun: Cell::new(false) };
        if threading < mpi::Threading::Serialized {
            job.link.abort("this MPI library cannot be called from several threads in turn");
        }
        let result = guarded("its main thread", || body(&job).map_err(Error::input))
            .unwrap_or_else(|error| job.link.abort(error));
        match (job.rank(), job.has_begun.get()) {
            (0, false) => (1..job.ranks()).for_each(|rank| job.link.send_words(rank, &[])),
            (0, true) if job.ranks() > 1 => job.link.send_words(1, &[]),
            (_, true) => {}
            (_, false) => job.link.abort("it ended without serving its stage"),
        }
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
        let (link, options, stages) = (&self.link, &partition.splitter.options, &partition.pieces.stages);
        let plan = Plan {
            options: options_checksum(options),
            program: checksum(&partition.whole.to_string()),
            overridable: options.common.overridable.iter().map(|name| checksum(name)).collect(),
            homes: partition.homes.clone(),
        };
        (1..self.ranks()).for_each(|rank| link.send_words(rank, &plan.to_words()));
        for (rank, piece) in stages.iter().enumerate().skip(1) {
            link.send_words(rank, &[weights_checksum(&piece.program).unwrap_or_else(|error| link.abort(error))]);
        }
        let (sent, received) = (stages[0].leaving.clone(), stages[stages.len() - 1].leaving.clone());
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
        if !words.is_empty() {
            Plan::from_words(&words)
                .and_then(|plan| self.follow(program, options, &plan))
                .unwrap_or_else(|error| self.link.abort(error));
        }
        Ok(())
    }

    fn follow(&self, program: Program, mut options: PipelineOptions, plan: &Plan) -> Result<(), Error> {
        let (link, stage) = (&*self.link, self.rank());
        let differs = |what: &str| Err(Error::new(ErrorKind::Model, format!("its {what} not the same as on rank 0")));
        if options_checksum(&options) != plan.options {
            return differs("version, stages, micro-batches, cuts, batch axes, seed or optimisation are");
        }
        let names = program.inputs().iter().map(|input| input.name.clone());
        options.common.overridable = names.filter(|name| plan.overridable.contains(&checksum(name))).collect();
        let prepared = prepare(program, &options.common)?.program;
        let optimized = run_passes(&prepared, &options.common, options.places())?.unwrap_or(prepared);
        if checksum(&optimized.to_string()) != plan.program {
            return differs("model is");
        }
        let piece = extract(&optimized, &plan.homes, self.ranks())?.stages.swap_remove(stage);
        drop(optimized);
        if [weights_checksum(&piece.program)?] != link.receive_words(0, || Ok(()))?[..] {
            return differs("model's weights are");
        }
        let (arriving, leaving) = (piece.arriving.clone(), piece.leaving.clone());
        let worker = Worker::new(stage, piece, &options, 1)?;

        let mut graph = TaskGraph::new();
        let tasks = [Task::source("the receiver"), Task::compute(format!("stage {stage}")), Task::sink("the sender")];
        let [receiver, compute, sender] = tasks.map(|task| graph.add(task));
        graph.connect(receiver, compute, options.credits);
        graph.connect(compute, sender, options.credits);
        let runner = graph.start()?;
        link.send_words(0, &[]);

        let (root, window, next) = (Scope::new(), Window::new(), (stage + 1) % self.ranks());
        let mut receive = |_: &Turn<'_>| {
            let (words, scope) = (link.receive_words(stage - 1, || Ok(()))?, root.child());
            if words.is_empty() {
                return Ok(Flow::End);
            }
            window.push((Ticket::receive(link, stage - 1, &words, &scope, &arriving)?, scope));
            Ok(Flow::Continue)
        };
        let others = |turn: &Turn<'_>| {
            let (ticket, scope) = &*if turn.task == compute { window.at(turn.steps.start) } else { window.pop() };
            if turn.task == compute {
                let finite = ticket.check_finite.then(|| FiniteCheck::new(None));
                let observer = finite.as_ref().map(|finite| finite as &dyn Observer);
                worker.run(
                    turn.steps.start,
                    scope,
                    Terms { deadline: ticket.deadline, seed: ticket.seed, observer, profile: None },
                    turn.stop,
                )?;
            } else {
                ticket.send(link, next, scope, &leaving)?;
            }
            Ok(Flow::Continue)
        };
        let drive = Drive {
            first: &mut receive,
            others: &others,
            failed: &|error| link.abort(error),
            stop: Cancellation::new(),
        };
        runner.claim(|| Ok(()))?.drive(usize::MAX, drive)?;
        if next > 0 {
            link.send_words(next, &[]);
        }
        Ok(())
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

    fn send(&self, scope: &Scope, terms: Terms<'_>, check_finite: bool, stop: &Cancellation) -> Result<(), Error> {
        let send = || Ticket::new(terms, check_finite).send(&self.link, 1, scope, &self.sent);
        self.link.watching(
            Watch { deadline: terms.deadline, stop: stop.clone(), silence: "stage 1 takes no input".into() },
            send,
        )?;
        self.sent.iter().try_for_each(|name| scope.remove(name).map(drop))
    }

    fn receive(&self, scope: &Scope, terms: Terms<'_>, stop: &Cancellation) -> Result<(), Error> {
        let last = self.stages();
        let watch =
            Watch { deadline: terms.deadline, stop: stop.clone(), silence: format!("stage {last} has sent no result") };
        let words = self.link.receive_words(last, || watch.check())?;
        self.link.watching(watch, || Ticket::receive(&self.link, last, &words, scope, &self.received)).map(drop)
    }

    fn fail(&self, error: &Error) {
        self.link.abort(error)
    }
}
