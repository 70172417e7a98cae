//! Open places, which make buffers and streams.

#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use crate::buffer::Allocation;
use crate::cpu::Cpu;
#[cfg(feature = "cuda")]
use crate::cuda::{Cuda, SavedContext};
use crate::erased::{AnyBackend, Erased};
use crate::host::Lifetime;
use crate::job::Shared;
use crate::sim::Simulator;
use crate::{Backend, Buffer, Error, PinnedBuffer, Place, Stream};

struct Opened {
    place: Place,
    backend: Box<AnyBackend>,
    shared: Arc<Shared>,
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
    /// Opens one of this crate's places. For [CUDA](Place::Cuda), this loads the driver and takes the GPU's primary
    /// context, which the runtime API and PyTorch use too. The simulated device gets the seed 0: [`Simulator::new`]
    /// takes another.
    pub fn open(place: Place) -> Result<Self, Error> {
        let refuse = |cause: &str| Err(Error::Unavailable { place, cause: cause.into() });
        match place {
            Place::Cpu => Ok(Self::host().clone()),
            Place::Sim => Ok(Simulator::new(0).device().clone()),
            #[cfg(feature = "cuda")]
            Place::Cuda(number) => Ok(Self::over(Cuda::open(number)?)),
            #[cfg(not(feature = "cuda"))]
            Place::Cuda(_) => refuse("this build lacks the feature `cuda`"),
            Place::Custom { .. } => refuse("give its back end to `Device::new`"),
        }
    }

    /// Opens a device of your own. Its place must be a [`Place::Custom`].
    pub fn new(backend: impl Backend) -> Result<Self, Error> {
        match backend.place() {
            Place::Custom { .. } => Ok(Self::over(backend)),
            place => Err(Error::Unavailable { place, cause: "a back end of your own needs a `Place::Custom`".into() }),
        }
    }

    /// The CPU, which is always open. There is only one, since there is only one memory of the host.
    pub fn host() -> &'static Self {
        static HOST: LazyLock<Device> = LazyLock::new(|| Device::over(Cpu));
        &HOST
    }

    pub(crate) fn over(backend: impl Backend) -> Self {
        Self(Arc::new(Opened {
            place: backend.place(),
            backend: Box::new(Erased(backend)),
            shared: Arc::default(),
            streams_made: AtomicU64::new(0),
        }))
    }

    pub(crate) fn any_backend(&self) -> &AnyBackend {
        &*self.0.backend
    }

    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.0.shared
    }

    fn next_stream_id(&self) -> u64 {
        self.0.streams_made.fetch_add(1, Ordering::Relaxed)
    }

    pub(crate) fn check_owns(&self, what: &'static str, owner: &Self) -> Result<(), Error> {
        if self == owner { Ok(()) } else { Err(Error::WrongDevice { what, place: self.place() }) }
    }

    /// The place.
    #[inline]
    pub fn place(&self) -> Place {
        self.0.place
    }

    /// Whether it is the CPU.
    #[inline]
    pub fn is_host(&self) -> bool {
        matches!(self.0.place, Place::Cpu)
    }

    /// Its back end, if that is a `B`.
    pub fn backend<B: Backend>(&self) -> Option<&B> {
        let erased: &Erased<B> = (self.any_backend() as &dyn Any).downcast_ref()?;
        Some(&erased.0)
    }

    /// Makes the device's CUDA context this thread's, for those who call CUDA themselves. On the CPU and the simulated
    /// device it does nothing.
    ///
    /// **Unstable.** It has not run on a GPU, and may change.
    pub fn make_current(&self) -> Result<(), Error> {
        self.any_backend().make_current()
    }

    /// Waits for all work on a GPU, that of other libraries too. It spoils any capture that is under way.
    ///
    /// **Unstable.** It has not run on a GPU, and may change.
    pub fn synchronize(&self) -> Result<(), Error> {
        self.any_backend().synchronize_all()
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

    /// A buffer that is aligned to [`Buffer::ALIGNMENT`]. On the CPU it holds zeros. Elsewhere, count it as unwritten.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer, Error> {
        Buffer::new(self, bytes, Lifetime::Short)
    }

    /// [Allocates](Self::allocate) a buffer that will be kept and reused, as in a pool. On the CPU, all but small ones
    /// bypass the heap: the first use is slower, and dropping one really gives its memory back to the system.
    pub fn allocate_lasting(&self, bytes: usize) -> Result<Buffer, Error> {
        Buffer::new(self, bytes, Lifetime::Long)
    }

    /// [Allocates](Self::allocate) a buffer of which much may never be used, such as room to grow. On the CPU, the pages of
    /// all but a small one take no memory until they are written.
    pub fn allocate_sparse(&self, bytes: usize) -> Result<Buffer, Error> {
        Buffer::new(self, bytes, Lifetime::Sparse)
    }

    /// Zeros in host memory that this device's streams can copy to and from without blocking the host.
    pub fn allocate_pinned(&self, bytes: usize) -> Result<PinnedBuffer, Error> {
        PinnedBuffer::new(self, bytes)
    }

    /// Wraps memory that someone else owns, such as another library's tensor. It is never freed from here.
    ///
    /// # Safety
    /// The bytes must be memory of this device until the result has been dropped and the work that uses it has ended.
    /// Others must leave them alone meanwhile, or order their uses with that work. They may be read-only if the buffer
    /// is never borrowed mutably. In the host's memory they must be initialised, and the address must have exposed
    /// provenance.
    pub unsafe fn borrow_memory(&self, address: usize, length: usize) -> Buffer {
        // An empty tensor's address is often null, which no Rust slice may be.
        let address = if length == 0 { Buffer::ALIGNMENT } else { address };
        Buffer::over(self, address, length, Allocation::Unowned)
    }

    /// A new stream, which is destroyed with its last clone. It does not wait for CUDA's default stream.
    pub fn create_stream(&self) -> Result<Stream, Error> {
        let id = self.next_stream_id();
        Ok(Stream::new(self.clone(), id, self.any_backend().create_stream(id)?))
    }

    /// Wraps a stream that someone else owns, such as a `CUstream`. It is never destroyed from here. Each call gives a
    /// new [id](Stream::id), since a driver gives the address of a destroyed stream to the next.
    ///
    /// # Safety
    /// `raw` must be a stream of this device, and must not be destroyed while the result, a clone of it, or a
    /// [`Binding`](crate::Binding) that is switched to it is alive.
    ///
    /// # Panics
    /// If the device's streams have no [raw names](Backend::raw_stream), so that `raw` cannot be one.
    pub unsafe fn borrow_stream(&self, raw: usize) -> Stream {
        let id = self.next_stream_id();
        // SAFETY: the caller keeps the stream alive for as long as the result, which owns the back end's wrapper.
        let borrowed = unsafe { self.any_backend().borrow_stream(raw, id) };
        Stream::new(self.clone(), id, borrowed.expect("the device has no raw streams to borrow"))
    }
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.place())
    }
}
