//! Tensors that stay where the executor runs, and may still be being computed.

use std::fmt;
use std::sync::Arc;

use oarlock_device::{Device, Event, Place, Stream};
use oarlock_ir::{DType, Type};
use oarlock_kernels::Sizes;

use super::tensor::{Shaped, check_size};
use crate::memory::{TensorBuffer, Verdicts};
use crate::{Error, Tensor, TensorView};

/// A tensor in a device's memory, with the event at which its elements are ready. Clones share the elements, which never
/// change. Its memory is not used again until every run that read it has ended.
#[derive(Clone)]
pub struct DeviceTensor {
    pub(crate) dtype: DType,
    pub(crate) shape: Sizes,
    /// May be longer than the elements.
    pub(crate) storage: Arc<TensorBuffer>,
}

impl DeviceTensor {
    /// Queues a copy of a tensor to the stream's device.
    pub fn upload(tensor: &TensorView<'_>, stream: &Stream) -> Result<Self, Error> {
        let mut buffer = stream.device().allocate(tensor.bytes.len())?;
        stream.upload(tensor.bytes, &mut buffer, 0)?;
        let storage = Arc::new(TensorBuffer::from(buffer).written_on(stream)?);
        Ok(Self { dtype: tensor.dtype, shape: tensor.shape.clone(), storage })
    }

    /// Waits until the elements are ready. It fails if the [queued](crate::Executor::queue) run that made them has, or one that
    /// made that one's inputs.
    pub fn wait(&self) -> Result<(), Error> {
        self.check_runs()?;
        Ok(self.ready().synchronize()?)
    }

    /// Waits for the runs that the elements come from, if those can fail.
    fn check_runs(&self) -> Result<(), Error> {
        self.storage.verdicts().map_or(Ok(()), Verdicts::wait)
    }

    /// [Waits](Self::wait) until the elements are ready, and copies them to the host. One that is there already is shared.
    pub fn download(&self) -> Result<Tensor, Error> {
        let device = self.storage.buffer().device();
        if device.is_host() {
            return Ok(Tensor(self.clone()));
        }
        self.check_runs()?;
        let stream = device.create_stream()?;
        let mut buffer = Device::host().allocate(self.byte_count())?;
        stream.wait(self.ready())?;
        stream.download(self.storage.buffer(), 0, buffer.host_bytes_mut().unwrap_or_default())?;
        Ok(Tensor(Self { storage: Arc::new(buffer.into()), ..self.clone() }))
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The shape.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Where it is. A result that has no elements is on the CPU.
    pub fn place(&self) -> Place {
        self.storage.buffer().place()
    }

    /// The event after which the elements can be read. Only [`wait`](Self::wait) says whether they are right.
    pub fn ready(&self) -> &Event {
        self.storage.ready()
    }

    /// Where its device's kernels find the first element, for reading on `stream`, which this makes wait until it is
    /// ready. Call [`used_on`](Self::used_on) once that work is queued. If its run can fail, the host [waits](Self::wait) to
    /// learn whether it has.
    ///
    /// **Unstable.** It has not run on a GPU.
    pub fn address_on(&self, stream: &Stream) -> Result<usize, Error> {
        self.check_device(stream)?;
        self.check_runs()?;
        stream.wait(self.ready())?;
        Ok(self.storage.buffer().address())
    }

    /// Keeps its memory from being used again until the work that is on `stream` now has ended.
    ///
    /// **Unstable.** It has not run on a GPU.
    pub fn used_on(&self, stream: &Stream) -> Result<(), Error> {
        self.check_device(stream)?;
        Ok(self.storage.note_use(stream)?)
    }

    /// The pool tells streams apart by ids that each device counts for itself.
    fn check_device(&self, stream: &Stream) -> Result<(), Error> {
        if self.storage.buffer().device() != stream.device() {
            return Err(Error::input("the stream belongs to another device than the tensor"));
        }
        Ok(())
    }

    pub(crate) fn byte_count(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }
}

/// Shares the elements, which stay on the host.
impl From<Tensor> for DeviceTensor {
    fn from(tensor: Tensor) -> Self {
        tensor.0
    }
}

impl fmt::Debug for DeviceTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceTensor({} on {})", Type::fixed(self.dtype, &self.shape), self.place())
    }
}

/// An input of [`Executor::queue`](crate::Executor::queue): a [`TensorView`], or a borrowed [`DeviceTensor`].
#[derive(Clone, Debug)]
pub struct Input<'a>(pub(crate) Given<'a>);

#[derive(Clone, Debug)]
pub(crate) enum Given<'a> {
    Host(TensorView<'a>),
    Device(&'a DeviceTensor),
    /// Memory of the executor's device that another library owns.
    Foreign(Shaped, usize),
}

impl Input<'_> {
    /// Elements in row-major order that another library keeps on the executor's device, which may not be the CPU.
    ///
    /// **Unstable.** It has not run on a GPU.
    ///
    /// # Safety
    /// They must lie at `address` on the device of each executor that is given this, and be ready for the run's
    /// [stream](crate::RunOptions::stream). They must neither change nor be freed until the run's work there has ended.
    #[allow(unsafe_code)]
    pub unsafe fn from_device_address(dtype: DType, shape: &[usize], address: usize) -> Result<Self, Error> {
        let length = shape.iter().fold(dtype.size(), |length, &size| length.saturating_mul(size));
        check_size(dtype, shape, length)?;
        if length > 0 && !address.is_multiple_of(dtype.size()) {
            return Err(Error::input(format!("the address is not aligned for {dtype}")));
        }
        Ok(Self(Given::Foreign(Shaped { dtype, shape: shape.into() }, address)))
    }
}

impl<'a> From<TensorView<'a>> for Input<'a> {
    fn from(tensor: TensorView<'a>) -> Self {
        Self(Given::Host(tensor))
    }
}

impl<'a> From<&'a DeviceTensor> for Input<'a> {
    fn from(tensor: &'a DeviceTensor) -> Self {
        Self(match tensor.storage.buffer().host_bytes() {
            Some(bytes) => {
                let bytes = &bytes[..tensor.byte_count()];
                Given::Host(TensorView { dtype: tensor.dtype, shape: tensor.shape.clone(), bytes })
            }
            None => Given::Device(tensor),
        })
    }
}
