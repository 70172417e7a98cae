//! Times one kernel or copy on a device, for a profile.

use std::time::Instant;

use oarlock_device::{Stream, TimedEvent};

use crate::{Error, Profile, Step};

/// Measures what is queued on a stream between two events, on the device's own clock.
pub(super) struct DeviceTimer<'a> {
    stream: &'a Stream,
    start: TimedEvent,
    /// When the host recorded `start`, on a stream that was idle. The profile places the step there.
    started_at: Instant,
}

impl<'a> DeviceTimer<'a> {
    /// Waits for the stream's work, so that the step runs by itself.
    pub fn start(stream: &'a Stream) -> Result<Self, Error> {
        stream.synchronize()?;
        Ok(Self { stream, started_at: Instant::now(), start: stream.record_timed()? })
    }

    /// Waits for what has been queued since the start, and adds it to the profile.
    pub fn finish(self, profile: &Profile, step: Step) -> Result<(), Error> {
        let duration = self.stream.record_timed()?.since(&self.start)?;
        profile.add(step, 0, self.started_at, duration);
        Ok(())
    }
}
