//! Places, and the devices that are opened at them.

#![allow(unsafe_code)]

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::backend::Backend;
#[cfg(feature = "cuda")]
use crate::cuda::{Cuda, SavedContext};
use crate::host::Lifetime;
use crate::sim::Simulator;
use crate::{Buffer, Error, PinnedBuffer, Stream};

/// Where bytes live and work runs. As text it is `cpu`, `sim` or `cuda:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Place {
    /// The host's processor and memory.
    #[default]
    Cpu,
    /// The [simulated device](crate::sim).
    Sim,
    /// The NVIDIA GPU of this number.
    ///
    /// **Unstable.** It has not run on a GPU, so what any call does at such a place may change.
    Cuda(u32),
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.pad("cpu"),
            Self::Sim => f.pad("sim"),
            Self::Cuda(number) => f.pad(&format!("cuda:{number}")),
        }
    }
}

impl FromStr for Place {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim().to_ascii_lowercase().as_str() {
            "cpu" => Some(Self::Cpu),
            "sim" => Some(Self::Sim),
            "cuda" => Some(Self::Cuda(0)),
            other => other.strip_prefix("cuda:").and_then(|number| number.parse().ok()).map(Self::Cuda),
        }
        .ok_or_else(|| Error::UnknownPlace { text: text.into() })
    }
}

struct Opened {
    place: Place,
    /// The CPU has none: it does each piece of work as it is queued.
    backend: Option<Box<dyn Backend>>,
    streams_made: AtomicU64,
}

/// Gives a thread its CUDA context back when it is dropped. See [`Device::keep_callers_context`].
#[derive(Debug, Default)]
#[must_use]
#[non_exhaustive]
pub struct CallersContext {
    #[cfg(feature = "cuda")]
    _saved: Option<SavedContext>,
}

/// An open place. Clones are equal, and so are all CPUs. Any other place that is opened twice gives two devices, which
/// do not take each other's buffers and streams.
#[derive(Clone)]
pub struct Device(Arc<Opened>);

impl Device {
    /// Opens a place. For [CUDA](Place::Cuda), this loads the driver and takes the GPU's primary context, which the
    /// runtime API and PyTorch use too. The simulated device gets the seed 0: [`Simulator::new`] takes another.
    pub fn open(place: Place) -> Result<Self, Error> {
        Ok(match place {
            Place::Cpu => Self::over(place, None),
            Place::Sim => Simulator::new(0).device().clone(),
            #[cfg(feature = "cuda")]
            Place::Cuda(number) => Self::over(place, Some(Box::new(Cuda::open(number)?))),
            #[cfg(not(feature = "cuda"))]
            Place::Cuda(_) => {
                return Err(Error::Unavailable { place, cause: "this build lacks the feature `cuda`".into() });
            }
        })
    }

    pub(crate) fn over(place: Place, backend: Option<Box<dyn Backend>>) -> Self {
        Self(Arc::new(Opened { place, backend, streams_made: AtomicU64::new(0) }))
    }

    pub(crate) fn backend(&self) -> Option<&dyn Backend> {
        self.0.backend.as_deref()
    }

    pub(crate) fn next_stream_id(&self) -> u64 {
        self.0.streams_made.fetch_add(1, Ordering::Relaxed)
    }

    pub(crate) fn check_owns(&self, what: &'static str, owner: &Self) -> Result<(), Error> {
        if self == owner { Ok(()) } else { Err(Error::WrongDevice { what, place: self.place() }) }
    }

    /// The place.
    pub fn place(&self) -> Place {
        self.0.place
    }

    /// Makes the device's CUDA context this thread's, for those who call CUDA themselves. Elsewhere it does nothing.
    ///
    /// **Unstable.** It has not run on a GPU, and may change.
    pub fn make_current(&self) -> Result<(), Error> {
        self.backend().map_or(Ok(()), Backend::make_current)
    }

    /// Gives this thread its present CUDA context back when the result is dropped, which must be on the same thread.
    /// The crate's own calls, other than [`make_current`](Self::make_current), leave it as it is.
    ///
    /// **Unstable.** It has not run on a GPU, and may change.
    pub fn keep_callers_context(&self) -> CallersContext {
        CallersContext {
            #[cfg(feature = "cuda")]
            _saved: matches!(self.place(), Place::Cuda(_)).then(SavedContext::save),
        }
    }

    /// A buffer that is aligned to [`Buffer::ALIGNMENT`]. On the CPU it holds zeros; elsewhere it is unwritten.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer, Error> {
        Buffer::new(self, bytes, Lifetime::Short)
    }

    /// [Allocates](Self::allocate) a buffer that will be kept and reused, as in a pool. On the CPU, all but small ones
    /// bypass the heap: the first use is slower, and dropping one really gives its memory back to the system.
    pub fn allocate_lasting(&self, bytes: usize) -> Result<Buffer, Error> {
        Buffer::new(self, bytes, Lifetime::Long)
    }

    /// Zeros in host memory that this device's streams can copy to and from without blocking the host.
    pub fn allocate_pinned(&self, bytes: usize) -> Result<PinnedBuffer, Error> {
        PinnedBuffer::new(self, bytes)
    }

    /// A new stream, which is destroyed with its last clone. It does not wait for CUDA's default stream.
    pub fn create_stream(&self) -> Result<Stream, Error> {
        let raw = self.backend().map_or(Ok(0), Backend::create_stream)?;
        Ok(Stream::new(self.clone(), raw, |backend, raw| backend.destroy_stream(raw)))
    }

    /// Wraps a stream that someone else owns, such as a `CUstream`. It is never destroyed from here. Each call gives a
    /// new [id](Stream::id), since a driver gives the address of a destroyed stream to the next.
    ///
    /// # Safety
    /// `raw` must be a stream of this device, and must not be destroyed while the result, a clone of it, or a
    /// [`Binding`](crate::Binding) that is switched to it is alive.
    pub unsafe fn borrow_stream(&self, raw: usize) -> Stream {
        Stream::new(self.clone(), raw, |_, _| ())
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || (self.place(), other.place()) == (Place::Cpu, Place::Cpu)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.place())
    }
}
