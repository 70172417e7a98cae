//! When a failed request is made again.

use std::time::Duration;

use crate::error::{Error, Result};

/// With the usual time limits, a hub that stays silent is given up on within a minute.
const MOST_TRIES: u32 = 4;
/// The longest that a server's `Retry-After` is obeyed for.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// Counts the failures of one request.
pub struct Retries {
    first_pause: Duration,
    failures: u32,
}

impl Retries {
    pub fn new(first_pause: Duration) -> Self {
        Self { first_pause, failures: 0 }
    }

    /// Pauses before the next try, or gives the error back if there should be none.
    pub fn pause_after(&mut self, error: Error) -> Result<()> {
        self.failures += 1;
        if !error.is_transient() || self.failures == MOST_TRIES {
            return Err(error);
        }
        let usual = self.first_pause * (1 << (self.failures - 1));
        let pause = usual.max(error.retry_after.unwrap_or_default().min(LONGEST_PAUSE));
        tracing::info!(cause = %error, ?pause, "trying the hub again");
        std::thread::sleep(pause);
        Ok(())
    }

    /// Makes a request until it succeeds or should not be made again.
    pub fn run<T>(mut self, mut request: impl FnMut() -> Result<T>) -> Result<T> {
        loop {
            match request() {
                Ok(answer) => return Ok(answer),
                Err(error) => self.pause_after(error)?,
            }
        }
    }
}
