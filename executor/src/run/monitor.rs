//! What may stop a run, or look at it.

use std::time::{Duration, Instant};

use crate::{Cancellation, Error, Observer, Profile};

/// A time limit, and the moment from which it counts.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    pub start: Instant,
    pub limit: Duration,
}

impl Deadline {
    pub fn from_now(limit: Duration) -> Self {
        Self { start: Instant::now(), limit }
    }

    /// The time that is left, which is zero once it has passed.
    pub fn remaining(self) -> Duration {
        self.limit.saturating_sub(self.start.elapsed())
    }

    pub fn check(self) -> Result<(), Error> {
        if self.remaining().is_zero() { Err(Error::timed_out(self.limit)) } else { Ok(()) }
    }
}

/// Every thread of a run shares it.
#[derive(Clone, Copy)]
pub(crate) struct Monitor<'a> {
    pub deadline: Option<Deadline>,
    pub cancellation: Option<&'a Cancellation>,
    pub observer: Option<&'a dyn Observer>,
    pub profile: Option<&'a Profile>,
}

impl Monitor<'_> {
    /// Fails if the run has been cancelled, or its time is up.
    #[inline]
    pub fn check(&self) -> Result<(), Error> {
        if self.cancellation.is_some_and(Cancellation::is_cancelled) {
            return Err(Error::cancelled());
        }
        match self.deadline {
            Some(deadline) => deadline.check(),
            None => Ok(()),
        }
    }
}
