//! One stage, compiled: it takes its inputs from a micro-batch's scope, and leaves its outputs there.

use indexmap::IndexSet;

use super::PipelineOptions;
use super::extract::StageProgram;
use crate::base::threads::available_threads;
use crate::run::Deadline;
use crate::{Cancellation, Error, ErrorKind, Executor, Observer, Profile, Report, RunOptions, Scope, Tensor};

/// How one batch is run, in every stage.
#[derive(Clone, Copy)]
pub(super) struct BatchOptions<'a> {
    pub deadline: Option<Deadline>,
    pub seed: u64,
    pub observer: Option<&'a dyn Observer>,
    pub profile: Option<&'a Profile>,
}

/// A value that the feeder or an earlier stage has left in a micro-batch's scope.
pub(super) fn fetch(scope: &Scope, name: &str) -> Result<Tensor, Error> {
    Ok(scope.get(name)?.expect("a value is set before the stage that reads it"))
}

/// Puts a stage's number before an error's message.
pub(super) fn in_stage(stage: usize, error: Error) -> Error {
    Error::new(error.kind(), format!("stage {stage}: {error}"))
}

pub(super) struct Worker {
    pub stage: usize,
    pub executor: Executor,
    /// The values that arrive, and that no later stage wants.
    spent: Vec<String>,
    /// The number that a profile gives its first thread.
    first_thread: usize,
}

impl Worker {
    /// Reads the stage's weights. `local_stages` stages run in this process, and by default share its threads evenly.
    pub fn new(
        stage: usize,
        program: StageProgram,
        options: &PipelineOptions,
        local_stages: usize,
    ) -> Result<Self, Error> {
        let even_share = (available_threads() / local_stages).max(1);
        let threads_of = |stage| options.of_stage(stage).threads.unwrap_or(even_share);
        // The whole model has been optimised, and its defaults and carried values have been seen to.
        let mut own = options.of_stage(stage).clone().optimize(false).seed(options.common.seed);
        own.threads = Some(threads_of(stage));
        own.carried.clear();
        own.overridable.clear();
        let executor = Executor::new(program.program, own).map_err(|error| in_stage(stage, error))?;

        let leaving: IndexSet<String> = program.leaving.into_iter().collect();
        let spent = program.arriving.into_iter().filter(|name| !leaving.contains(name)).collect();
        let first_thread = (0..stage).map(threads_of).fold(0, usize::saturating_add);
        Ok(Self { stage, executor, spent, first_thread })
    }

    /// Runs the stage on one micro-batch, which has this number in its run or stream.
    pub fn run(&self, number: usize, scope: &Scope, batch: BatchOptions<'_>, stop: &Cancellation) -> Result<(), Error> {
        let mut options = RunOptions::default().seed(batch.seed).cancellation(stop);
        if let Some(deadline) = batch.deadline {
            options = options.timeout(deadline.remaining());
        }
        if let Some(observer) = batch.observer {
            options = options.observer(observer);
        }
        let outcome = match batch.profile {
            Some(whole) => {
                let own = Profile::new();
                let outcome = self.run_with(scope, options.profile(&own));
                whole.add_turn(&own, self.stage, number, self.first_thread);
                outcome
            }
            None => self.run_with(scope, options),
        };
        outcome.map_err(|error| match batch.deadline {
            // The executor knows only the time that was left.
            Some(deadline) if error.kind() == ErrorKind::Timeout => {
                in_stage(self.stage, Error::timed_out(deadline.limit))
            }
            _ => in_stage(self.stage, error),
        })
    }

    /// The stage's plan for the values in `scope`. With `then_run`, it also leaves its outputs there for the next stage.
    pub fn inspect(&self, scope: &Scope, options: RunOptions<'_>, then_run: bool) -> Result<Report, Error> {
        let inputs = self.inputs(scope)?;
        let report = self.executor.inspect_with(inputs.iter().map(|(name, tensor)| (name, tensor.view())), options);
        let report = report.map_err(|error| in_stage(self.stage, error))?;
        if then_run {
            self.run_with(scope, options).map_err(|error| in_stage(self.stage, error))?;
        }
        Ok(report)
    }

    fn inputs(&self, scope: &Scope) -> Result<Vec<(&str, Tensor)>, Error> {
        self.executor.inputs().iter().map(|port| Ok((port.name.as_str(), fetch(scope, &port.name)?))).collect()
    }

    fn run_with(&self, scope: &Scope, options: RunOptions<'_>) -> Result<(), Error> {
        let inputs = self.inputs(scope)?;
        let outputs = self.executor.run_with(inputs.iter().map(|(name, tensor)| (name, tensor.view())), options)?;
        for name in &self.spent {
            scope.remove(name)?;
        }
        for (name, tensor) in outputs.iter() {
            scope.set(name, tensor.clone())?;
        }
        Ok(())
    }
}
