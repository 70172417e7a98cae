//! Ways to watch a run: its values, and its times.

use std::ops::Range;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use oarlock_ir::Instruction;

use crate::base::threads::lock;
use crate::{Failure, Step, TensorView};

/// Sees each instruction's results, once for each time that it runs.
///
/// Fused instructions show only their final results, and convolutions may show theirs with channels last. To see every
/// node of the model as it is written, turn [`optimize`](crate::Options::optimize) off. A result that is a sequence shows as
/// an empty vector.
pub trait Observer: Sync {
    /// Looks at the results. An error fails the run, and names the instruction.
    fn observe(&self, instruction: &Instruction, results: &[TensorView<'_>]) -> Result<(), Failure>;
}

impl<F: Fn(&Instruction, &[TensorView<'_>]) -> Result<(), Failure> + Sync> Observer for F {
    fn observe(&self, instruction: &Instruction, results: &[TensorView<'_>]) -> Result<(), Failure> {
        self(instruction, results)
    }
}

/// One run of one kernel, or one copy between places.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Span {
    /// What ran.
    pub step: Step,
    /// The thread that led it, where the caller's is 0.
    pub thread: usize,
    /// Its stage, which is 0 outside a pipeline.
    pub stage: usize,
    /// Its micro-batch, counted from the start of a pipeline's run or stream. It is 0 outside a pipeline.
    pub micro_batch: usize,
    /// When it started, since the profile was made.
    pub start: Duration,
    /// How long it took.
    pub duration: Duration,
}

/// Collects the time of every kernel in the runs that it is [given to](crate::RunOptions::profile).
///
/// ```
/// use oarlock_executor::{Executor, Options, Profile, RunOptions, TensorView, ir::Program};
///
/// let program = Program::parse("oarlock 1\ninput %x: f32[?]\n%y = softmax %x axis=0\noutput %y")?;
/// let executor = Executor::new(program, Options::default())?;
/// let profile = Profile::new();
/// executor.run_with([("x", TensorView::new(&[2], &[1.0_f32, 2.0])?)], RunOptions::default().profile(&profile))?;
/// for span in profile.take_spans() {
///     println!("{} took {:?}", span.step.operation, span.duration);
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Profile {
    origin: Instant,
    spans: Mutex<Vec<Span>>,
    /// When each run started and ended, since the origin.
    runs: Mutex<Vec<Range<Duration>>>,
}

impl Default for Profile {
    fn default() -> Self {
        Self { origin: Instant::now(), spans: Mutex::default(), runs: Mutex::default() }
    }
}

impl Profile {
    /// An empty profile, whose clock starts now.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes out what has been collected, in the order in which the kernels ended.
    pub fn take_spans(&self) -> Vec<Span> {
        lock(&self.runs).clear();
        std::mem::take(&mut lock(&self.spans))
    }

    /// Takes out when each run started and ended, of those since the spans were last taken.
    pub(crate) fn take_runs(&self) -> Vec<Range<Duration>> {
        std::mem::take(&mut lock(&self.runs))
    }

    /// The time since it was made.
    pub(crate) fn elapsed(&self) -> Duration {
        self.origin.elapsed()
    }

    /// Times a run that starts now, and ends when the result is dropped.
    pub(crate) fn time_run(&self) -> RunTimer<'_> {
        RunTimer { profile: self, start: self.elapsed() }
    }

    pub(crate) fn add(&self, step: Step, thread: usize, start: Instant, duration: Duration) {
        let span = Span { step, thread, stage: 0, micro_batch: 0, start: start - self.origin, duration };
        lock(&self.spans).push(span);
    }

    /// Takes over what a stage did for one micro-batch.
    pub(crate) fn add_turn(&self, turn: &Self, stage: usize, micro_batch: usize, first_thread: usize) {
        let delay = turn.origin - self.origin;
        let mut spans = lock(&self.spans);
        spans.extend(turn.take_spans().into_iter().map(|span| Span {
            thread: first_thread + span.thread,
            stage,
            micro_batch,
            start: delay + span.start,
            ..span
        }));
    }
}

/// Adds a run to a profile when it is dropped.
pub(crate) struct RunTimer<'a> {
    profile: &'a Profile,
    start: Duration,
}

impl Drop for RunTimer<'_> {
    fn drop(&mut self) {
        lock(&self.profile.runs).push(self.start..self.profile.elapsed());
    }
}
