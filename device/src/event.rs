//! Points in a stream's work, and the time between two of them.

use std::fmt;
use std::ops::{Deref, Range};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crate::erased::Opaque;
use crate::{Device, Error, Stream, Work};

/// A back end's event, which is destroyed with this.
struct Recorded {
    device: Device,
    opaque: Opaque,
}

impl Drop for Recorded {
    fn drop(&mut self) {
        self.device.any_backend().destroy_event(&self.opaque);
    }
}

/// A point in a stream's work. It stays valid after the stream is gone. The default is complete.
#[derive(Clone, Default)]
pub struct Event(Option<Arc<Recorded>>);

impl Event {
    pub(crate) fn new(device: &Device, opaque: Opaque) -> Self {
        Self(Some(Arc::new(Recorded { device: device.clone(), opaque })))
    }

    /// The back end's own event, if that is this device's.
    pub(crate) fn opaque_of(&self, device: &Device) -> Option<&Opaque> {
        let recorded = self.0.as_ref()?;
        if recorded.device == *device { Some(&recorded.opaque) } else { None }
    }

    /// Whether the work before it has ended. This does not block.
    ///
    /// The [simulated device](crate::sim#polls) says no for as long as it can, so that a poll hides no missing wait. To
    /// learn whether some memory can be used again, ask [`is_done_with`](Self::is_done_with).
    pub fn is_complete(&self) -> bool {
        self.0.as_ref().is_none_or(|recorded| recorded.device.any_backend().is_complete(&recorded.opaque))
    }

    /// Whether the work before it has ended, asked in order to reuse or free the memory at these
    /// [addresses](crate::Buffer::addresses), as a pool does. This does not block.
    ///
    /// Rely on a yes for that memory alone: the [simulated device](crate::sim#polls) still wants a wait for any other.
    pub fn is_done_with(&self, addresses: Range<usize>) -> bool {
        self.0.as_ref().is_none_or(|recorded| recorded.device.any_backend().is_done_with(&recorded.opaque, addresses))
    }

    /// Blocks until the work before it has ended. It fails if [work](Work::fallible) on its device has failed, and no
    /// call has said so yet.
    pub fn synchronize(&self) -> Result<(), Error> {
        let Some(recorded) = &self.0 else { return Ok(()) };
        recorded.device.any_backend().synchronize(&recorded.opaque)?;
        recorded.device.shared().report_failure()
    }

    /// Blocks until the work before it has ended, where no error can be given, as in a drop. A body's failure stays for
    /// the next synchronisation. A failure of the device means that the work has been abandoned, and so has ended.
    pub(crate) fn wait_quietly(&self) {
        if let Some(recorded) = &self.0 {
            let _ = recorded.device.any_backend().synchronize(&recorded.opaque);
        }
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Some(recorded) => write!(f, "Event(on {})", recorded.device.place()),
            None => f.write_str("Event(complete)"),
        }
    }
}

/// An [`Event`] that notes when its stream reaches it. See [`Stream::record_timed`].
#[derive(Clone, Debug)]
pub struct TimedEvent {
    event: Event,
    device: Device,
    /// What launched work read on the host's clock, if the device has no clock of its own.
    host_time: Option<Arc<OnceLock<Instant>>>,
}

impl TimedEvent {
    pub(crate) fn record(stream: &Stream) -> Result<Self, Error> {
        let device = stream.device().clone();
        if let Some(opaque) = device.any_backend().record_timed(stream.opaque())? {
            return Ok(Self { event: Event::new(&device, opaque), device, host_time: None });
        }
        let host_time = Arc::new(OnceLock::new());
        let reading = host_time.clone();
        stream.launch(Work::new("a reading of the clock", move |_, _| _ = reading.set(Instant::now())))?;
        Ok(Self { event: stream.record()?, device, host_time: Some(host_time) })
    }

    /// The time from `start` to this event, or zero if this one came first. They may be on two streams of one device.
    /// This blocks until both are complete.
    pub fn since(&self, start: &Self) -> Result<Duration, Error> {
        self.device.check_owns("event", &start.device)?;
        start.synchronize()?;
        self.synchronize()?;
        let times = match (&start.host_time, &self.host_time) {
            (Some(start), Some(end)) => start.get().zip(end.get()).map(|(&start, end)| Ok(end.duration_since(start))),
            _ => {
                let events = start.opaque_of(&self.device).zip(self.opaque_of(&self.device));
                events.map(|(start, end)| self.device.any_backend().elapsed(start, end))
            }
        };
        times.unwrap_or_else(|| Err(Error::failed(self.device.place(), "an event is complete, and has no time")))
    }
}

impl Deref for TimedEvent {
    type Target = Event;

    fn deref(&self) -> &Event {
        &self.event
    }
}
