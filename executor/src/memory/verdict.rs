//! Whether a queued run's kernels have failed, which is known only once its work has ended.

use std::sync::{Arc, LazyLock};

use oarlock_device::Event;

use crate::Error;

type Reading = Box<dyn FnOnce() -> Result<(), Error> + Send>;

struct Verdict {
    known: Event,
    outcome: LazyLock<Result<(), Error>, Reading>,
}

/// The verdicts on the runs that some elements come from, the earliest first.
#[derive(Clone, Default)]
pub(crate) struct Verdicts(Vec<Arc<Verdict>>);

impl Verdicts {
    /// Adds one that `read` gives once the event is complete.
    pub fn push(&mut self, known: Event, read: impl FnOnce() -> Result<(), Error> + Send + 'static) {
        self.0.push(Arc::new(Verdict { known, outcome: LazyLock::new(Box::new(read)) }));
    }

    /// Adds those of an input. To keep a chain of runs short, this leaves out the first ones if they have turned out well, and
    /// all after a failure.
    pub fn inherit(&mut self, other: &Self) {
        let has_passed = |verdict: &&Arc<Verdict>| verdict.known.is_complete() && verdict.outcome.is_ok();
        let earlier = self.0.len();
        for verdict in other.0.iter().skip_while(has_passed) {
            if !self.0[..earlier].iter().any(|own| Arc::ptr_eq(own, verdict)) {
                self.0.push(verdict.clone());
            }
            if verdict.known.is_complete() && verdict.outcome.is_err() {
                break;
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Waits for the runs, and gives the error of the first that has failed.
    pub fn wait(&self) -> Result<(), Error> {
        for verdict in &self.0 {
            verdict.known.synchronize()?;
            verdict.outcome.clone()?;
        }
        Ok(())
    }
}
