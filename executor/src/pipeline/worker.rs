//! One stage, compiled: it takes its inputs from a micro-batch's scope, and leaves its outputs there.

use std::time::{Duration, Instant};

use indexmap::IndexSet;

use super::PipelineOptions;
use super::extract::Piece;
use crate::{Cancellation, Error, ErrorKind, Executor, Observer, Profile, Report, RunOptions, Scope, Tensor};

/// How one batch is run, in every stage.
#[derive(Clone, Copy)]
pub(super) struct Terms<'a> {
    /// When the time is up, and the limit that was given.
    pub deadline: Option<(Instant, Duration)>,
    pub seed: u64,
    pub observer: Option<&'a dyn Observer>,
    pub profile: Option<&'a Profile>,
}

/// A value that the feeder or an earlier stage has left.
pub(super) fn fetch(scope: &Scope, name: &str) -> Result<Tensor, Error> {
    Ok(scope.get(name)?.expect("a value is set before the stage that reads it"))
}

pub(super) struct Worker {
    pub stage: usize,
    pub executor: Executor,
    /// The values that no later stage wants.
    spent: Vec<String>,
    /// The number that a profile gives its first thread.
    first_thread: usize,
}

pub(super) fn in_stage(stage: usize, error: Error) -> Error {
    Error::new(error.kind(), format!("stage {stage}: {error}"))
}

impl Worker {
    /// Reads the stage's weights. `sharing` stages run in this process.
    pub fn new(stage: usize, piece: Piece, options: &PipelineOptions, sharing: usize) -> Result<Self, Error> {
        let share = (std::thread::available_parallelism().map_or(1, usize::from) / sharing).max(1);
        let threads = |stage| options.of_stage(stage).threads.unwrap_or(share);
        let mut own = options.of_stage(stage).clone().threads(threads(stage)).optimize(false).seed(options.common.seed);
        own.carried.clear();
        own.overridable.clear();
        let executor = Executor::new(piece.program, own).map_err(|error| in_stage(stage, error))?;
        let leaving: IndexSet<String> = piece.leaving.into_iter().collect();
        let spent = piece.arriving.into_iter().filter(|name| !leaving.contains(name)).collect();
        Ok(Self { stage, executor, spent, first_thread: (0..stage).map(threads).fold(0, usize::saturating_add) })
    }

    fn operands(&self, scope: &Scope) -> Result<Vec<(&str, Tensor)>, Error> {
        self.executor.inputs().iter().map(|port| Ok((port.name.as_str(), fetch(scope, &port.name)?))).collect()
    }

    pub fn run(&self, micro_batch: usize, scope: &Scope, terms: Terms<'_>, stop: &Cancellation) -> Result<(), Error> {
        let (start, profile) = (Instant::now(), terms.profile.map(|_| Profile::new()));
        let options = RunOptions::default().seed(terms.seed).cancellation(stop);
        let options = terms.deadline.iter().fold(options, |options, (end, _)| options.timeout(*end - start));
        let options =
            profile.iter().fold(terms.observer.into_iter().fold(options, RunOptions::observer), RunOptions::profile);
        let outcome = self.run_with(scope, options);
        if let Some((whole, own)) = terms.profile.zip(profile) {
            whole.add_turn(&own, self.stage, micro_batch, self.first_thread);
        }
        outcome.map_err(|error| match terms.deadline {
            Some((_, limit)) if error.kind() == ErrorKind::Timeout => in_stage(self.stage, Error::timed_out(limit)),
            _ => in_stage(self.stage, error),
        })
    }

    fn run_with(&self, scope: &Scope, options: RunOptions<'_>) -> Result<(), Error> {
        let operands = self.operands(scope)?;
        let outputs = self.executor.run_with(operands.iter().map(|(name, tensor)| (name, tensor.view())), options)?;
        self.spent.iter().try_for_each(|name| scope.remove(name).map(drop))?;
        outputs.iter().try_for_each(|(name, tensor)| scope.set(name, tensor.clone()))
    }

    pub fn inspect(&self, scope: &Scope, options: RunOptions<'_>, then_run: bool) -> Result<Report, Error> {
        let operands = self.operands(scope)?;
        let report = self.executor.inspect_with(operands.iter().map(|(name, tensor)| (name, tensor.view())), options);
        let report = report
            .and_then(|report| if then_run { self.run_with(scope, options).map(|()| report) } else { Ok(report) });
        report.map_err(|error| in_stage(self.stage, error))
    }
}
