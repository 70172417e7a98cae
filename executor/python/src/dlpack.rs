//! Tensors from and to other libraries, through DLPack.

#![allow(unsafe_code)]

use dlpark::ffi::{DLDevice, DLDeviceType};
use dlpark::metadata::Dynamic;
use dlpark::python::consumer::stream::{DlpackStream, StreamArg, cuda};
use dlpark::python::{CudaStreamRequest, ExportRequest, ImportRequest};
use dlpark::{AllocationDeleter, DlpackFlags, Managed, ManagedTensorBase};
use oarlock_executor::device::{Device, Stream};
use oarlock_executor::{DType, DeviceTensor, Input, Place};
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};

use crate::error::{bad_input, raise};
use crate::{array, dtypes};

/// Another library's tensor, which stays where it is.
pub enum Imported<'py> {
    /// An array of unsigned integers over its memory, with its strides, and the type that they stand for.
    Host(Bound<'py, PyAny>, DType),
    /// The input is valid for work that is queued on the stream while the memory lives.
    Device(Input<'static>, Borrowed),
}

/// Dense memory of a GPU, which this keeps alive for another library.
#[pyclass(frozen, module = "oarlock._native")]
pub struct Borrowed {
    #[pyo3(get)]
    gpu: i32,
    #[pyo3(get)]
    address: usize,
    #[pyo3(get)]
    dtype: &'static str,
    #[pyo3(get)]
    shape: Vec<usize>,
    _deleter: AllocationDeleter,
}

pub fn is_offered_by(value: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(value.is_instance_of::<PyCapsule>() || value.hasattr(pyo3::intern!(value.py(), "__dlpack__"))?)
}

pub fn device_at(place: Place) -> DLDevice {
    match place {
        Place::Cpu => DLDevice::CPU,
        Place::Cuda(number) => DLDevice::cuda(number.cast_signed()),
        _ => DLDevice { device_type: DLDeviceType::EXTDEV, device_id: 0 },
    }
}

struct Consumer<'a>(&'a Stream);

// SAFETY: the stream is borrowed, so alive, and is offered only to tensors on its own GPU.
unsafe impl DlpackStream for Consumer<'_> {
    fn as_python_arg(&self, _: Python<'_>, _: DLDevice) -> PyResult<StreamArg> {
        Ok(cuda(std::ptr::without_provenance_mut(self.0.as_raw())))
    }
}

/// Takes a tensor from the host, or from the GPU of `stream`, which then waits until it is ready.
pub fn import<'py>(what: &str, value: &Bound<'py, PyAny>, stream: Option<&Stream>) -> PyResult<Imported<'py>> {
    let malformed = |cause| bad_input(format!("{what} is not a valid DLPack tensor: {cause}"));
    let gpu = stream.map(|stream| device_at(stream.device().place()));
    let request = ImportRequest::new(value.as_borrowed())?;
    // A bare capsule names no device beforehand, and takes no stream.
    let consumer = if request.device().ok() == gpu { stream.map(Consumer) } else { None };
    let managed = match request.import(consumer.as_ref().map(|consumer| consumer as _), None) {
        // A producer from before DLPack 1.0 takes no `max_version`.
        Err(error) if error.is_instance_of::<PyTypeError>(value.py()) => {
            let arguments = PyDict::new(value.py());
            if let Some(Consumer(stream)) = consumer {
                // DLPack writes the default stream as 1.
                arguments.set_item("stream", stream.as_raw().max(1))?;
            }
            let capsule = value.call_method("__dlpack__", (), Some(&arguments)).map_err(|_| error)?;
            ImportRequest::new(capsule.as_borrowed())?.import(None, None)?
        }
        outcome => outcome?,
    };
    let tensor = managed.validate().map_err(malformed)?;
    let Some(dtype) = dtypes::from_dlpack(tensor.dtype()) else {
        return Err(bad_input(format!("{what} has an element type that Oarlock lacks: {:?}", tensor.dtype())));
    };
    let shape: Vec<_> = tensor.shape().iter().map(|&size| size as usize).collect();
    let data = tensor.data_ptr().cast::<u8>().cast_mut().wrapping_add(tensor.byte_offset() as usize);
    if tensor.data_ptr().is_null() && tensor.num_elements() > 0 {
        return Err(bad_input(format!("{what} has no memory for its elements")));
    }
    let device = tensor.device();
    if matches!(device.device_type, DLDeviceType::CPU | DLDeviceType::CUDAHOST) {
        let in_bytes = |&stride: &i64| (stride as isize).wrapping_mul(dtype.size() as isize);
        let strides: Option<Vec<_>> = tensor.strides().map(|strides| strides.iter().map(in_bytes).collect());
        let carrier = [DType::U8, DType::U16, DType::U32, DType::U64][dtype.size().ilog2() as usize];
        let descriptor = dtypes::to_numpy(value.py(), carrier)?;
        let writable = !managed.flags().contains(DlpackFlags::READ_ONLY);
        let owner = Box::new(managed.into_deleter());
        // SAFETY: DLPack keeps the elements valid until the deleter runs.
        let array = unsafe { array::over(descriptor, &shape, strides.as_deref(), data, writable, owner) }?;
        return Ok(Imported::Host(array, dtype));
    }
    if Some(device) != gpu {
        let place = match device.device_type {
            DLDeviceType::CUDA => format!("cuda:{}", device.device_id),
            other => format!("a device of DLPack's type {}", other.0),
        };
        return Err(bad_input(format!(
            "{what} is on {place}, where it cannot be read\n  move it to the CPU, or give it to an executor there"
        )));
    }
    if tensor.num_elements() > 0 && tensor.strides().is_some_and(|strides| !is_dense(&shape, strides)) {
        return Err(bad_input(format!("{what} is on a GPU and is not contiguous\n  call `.contiguous()` on it first")));
    }
    // SAFETY: it is dense and on the stream's GPU, its producer has ordered the stream after its own, and the caller
    // keeps the deleter until the work has ended.
    let input = unsafe { Input::from_device_address(dtype, &shape, data.addr()) }.map_err(raise)?;
    let memory = Borrowed {
        gpu: device.device_id,
        address: data.addr(),
        dtype: dtypes::name(dtype),
        shape,
        _deleter: managed.into_deleter(),
    };
    Ok(Imported::Device(input, memory))
}

/// Whether strides are those of row-major order. That of an axis of one element may be anything.
fn is_dense(shape: &[usize], strides: &[i64]) -> bool {
    let mut dense = 1;
    shape.iter().zip(strides).rev().all(|(&length, &stride)| {
        let fits = length == 1 || stride as usize == dense;
        dense = dense.saturating_mul(length);
        fits
    })
}

/// Shares another library's tensor once it is ready: as an array or, on a GPU, as [`Borrowed`] memory.
#[pyfunction]
pub fn adopt<'py>(value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let py = value.py();
    let device = ImportRequest::new(value.as_borrowed())?.device().ok();
    let gpu = device.filter(|device| device.device_type == DLDeviceType::CUDA);
    let open = |gpu: DLDevice| Device::open(Place::Cuda(gpu.device_id.cast_unsigned()))?.create_stream();
    let stream = gpu.map(open).transpose().map_err(raise)?;
    match import("the value", value, stream.as_ref())? {
        Imported::Host(array, dtype) => array.call_method1("view", (dtypes::to_numpy(py, dtype)?,)),
        Imported::Device(_, memory) => {
            py.detach(|| stream.iter().try_for_each(Stream::synchronize)).map_err(raise)?;
            Ok(Bound::new(py, memory)?.into_any())
        }
    }
}

/// A tensor in a consumer's hands. Its memory is used again only after the work that was then on the consumer's stream.
struct Exported(DeviceTensor, Stream);

impl Drop for Exported {
    fn drop(&mut self) {
        // Recording fails only on a broken device, where nothing runs any more.
        let _ = self.0.used_on(&self.1);
    }
}

/// Elements that lie densely, in row-major order, at an address of a device.
#[derive(Clone, Copy)]
struct Dense<'a> {
    dtype: DType,
    shape: &'a [usize],
    device: DLDevice,
    address: usize,
}

impl Dense<'_> {
    /// # Safety
    /// The elements must stay at their address for as long as `owner` lives.
    unsafe fn describe<M: ManagedTensorBase>(self, owner: Box<impl Send>) -> PyResult<Managed<M>> {
        let Self { dtype, shape, device, address } = self;
        let ty =
            dtypes::to_dlpack(dtype).ok_or_else(|| PyBufferError::new_err(format!("DLPack cannot carry {dtype}")))?;
        let described = Dynamic::compact(shape.to_vec()).initialize_as::<M>(owner);
        let mut described = described.map_err(|cause| PyBufferError::new_err(cause.to_string()))?;
        described.set_data(std::ptr::with_exposed_provenance_mut(address)).set_device(device).set_dtype(ty);
        // SAFETY: every field is set, and the description holds `owner`, which keeps the elements at that address.
        Ok(unsafe { described.finish() })
    }
}

/// A capsule that shares the memory of a tensor of `device`.
pub fn export<'py>(
    py: Python<'py>,
    tensor: &DeviceTensor,
    device: &Device,
    request: &ExportRequest<'py>,
) -> PyResult<Py<PyAny>> {
    const LEGACY_DEFAULT: usize = 1;
    const PER_THREAD_DEFAULT: usize = 2;
    let stream = match tensor.place() {
        Place::Cpu => Device::host().create_stream().map_err(raise)?,
        Place::Cuda(_) => {
            let raw = match request.cuda_stream()? {
                CudaStreamRequest::Pointer(raw) => raw,
                CudaStreamRequest::PerThreadDefault => PER_THREAD_DEFAULT,
                _ => LEGACY_DEFAULT,
            };
            // SAFETY: the consumer names its own stream, which the class's documentation asks it to keep meanwhile.
            unsafe { device.borrow_stream(raw) }
        }
        place => return Err(PyBufferError::new_err(format!("no other library can read {place}; call `.numpy()`"))),
    };
    let address = py.detach(|| tensor.address_on(&stream)).map_err(raise)?;
    let dense = Dense { dtype: tensor.dtype(), shape: tensor.shape(), device: device_at(tensor.place()), address };
    let owner = || Box::new(Exported(tensor.clone(), stream.clone()));
    // SAFETY: the owner holds a clone of the tensor, so its memory is not freed or reused while the capsule lives.
    unsafe {
        request.export_zero_copy(
            py,
            dense.device,
            DlpackFlags::empty(),
            || dense.describe(owner()),
            || dense.describe(owner()),
        )
    }
}

/// A capsule over dense memory of a GPU that the caller keeps alive, for ONNX Runtime's binding of raw addresses.
#[pyfunction]
pub fn borrow_memory(gpu: u32, address: usize, dtype: &str, shape: Vec<usize>) -> PyResult<dlpark::versioned::Dlpack> {
    let dtype = dtypes::from_name(dtype).ok_or_else(|| bad_input(format!("there is no element type {dtype:?}")))?;
    let dense = Dense { dtype, shape: &shape, device: device_at(Place::Cuda(gpu)), address };
    // SAFETY: as in ONNX Runtime, whoever binds an address vouches for it.
    unsafe { dense.describe(Box::new(())) }
}
