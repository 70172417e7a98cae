//! `oarlock.Tensor`: a result that stays where the executor runs.

#![allow(unsafe_code)]

use dlpark::python::ExportRequest;
use oarlock_executor::device::Device;
use oarlock_executor::{DeviceTensor, Error, Place};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyByteArray, PyTuple};

use crate::error::{bad_input, raise};
use crate::inputs::{Lent, Reader};
use crate::{array, dlpack, dtypes};

/// A result of `Executor.queue`, which stays on the executor's device and may still be being computed.
///
/// Give it to another run or a scope, or share its memory with `torch.from_dlpack` and the like. On a GPU, the
/// consumer's stream then waits for it, and must not be destroyed before the consumer's tensor is. That is
/// unstable: it has not yet run on a GPU.
#[pyclass(frozen, module = "oarlock")]
pub struct Tensor {
    pub elements: DeviceTensor,
    pub device: Device,
}

impl Tensor {
    /// The shape, less the axis that runs along strings.
    fn sizes(&self) -> &[usize] {
        let shape = self.elements.shape();
        &shape[..shape.len().saturating_sub(usize::from(self.elements.dtype().is_text()))]
    }
}

#[pymethods]
impl Tensor {
    /// The length of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.sizes())
    }

    /// NumPy's name for the element type.
    #[getter]
    fn dtype(&self) -> &'static str {
        dtypes::name(self.elements.dtype())
    }

    /// Where it is: `cpu`, `sim` or `cuda:N`. One with no elements is on the CPU.
    #[getter]
    fn device(&self) -> String {
        self.elements.place().to_string()
    }

    /// Waits until it is ready. Like every way to its elements, this raises the error of a run that has failed.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.elements.wait()).map_err(raise)
    }

    /// Waits until it is ready, and gives a copy in the host's memory.
    fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        array::readable(py, py.detach(|| self.elements.download()).map_err(raise)?)
    }

    #[pyo3(signature = (dtype = None, copy = None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if copy == Some(false) {
            return Err(PyValueError::new_err("only `numpy.from_dlpack` shares a tensor's memory"));
        }
        let array = self.numpy(py)?;
        if let Some(dtype) = dtype { array.call_method1("astype", (dtype,)) } else { Ok(array) }
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        let device = dlpack::device_at(self.elements.place());
        (device.device_type.0, device.device_id)
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Py<PyAny>> {
        let request = ExportRequest::parse(stream, max_version, dl_device, copy)?;
        let own = dlpack::device_at(self.elements.place());
        let host = dlpack::device_at(Place::Cpu);
        if request.device().unwrap_or(own) == host && copy.unwrap_or(own != host) {
            let arguments = [("max_version", max_version)].into_py_dict(py)?;
            return Ok(self.numpy(py)?.call_method("__dlpack__", (), Some(&arguments))?.unbind());
        }
        dlpack::export(py, &self.elements, &self.device, &request)
    }

    /// Its address on its device, once it is ready.
    fn _address(&self, py: Python<'_>) -> PyResult<usize> {
        let address = || {
            self.elements.wait()?;
            self.elements.address_on(&self.device.create_stream()?)
        };
        if self.elements.shape().contains(&0) { Ok(0) } else { py.detach(address).map_err(raise) }
    }

    /// Copies its elements to other memory of its GPU, for ONNX Runtime's binding of raw addresses.
    fn _copy_to(&self, py: Python<'_>, address: usize) -> PyResult<()> {
        let length = self.elements.shape().iter().product::<usize>() * self.elements.dtype().size();
        if length > 0 && !matches!(self.elements.place(), Place::Cuda(_)) {
            return Err(bad_input("only a tensor on a GPU is copied by address"));
        }
        let source = self._address(py)?;
        let copy = || {
            let stream = self.device.create_stream()?;
            // SAFETY: the elements are ready, and `self` is borrowed until the copy has ended.
            let source = unsafe { self.device.borrow_memory(source, length) };
            // SAFETY: whoever binds the target vouches for it.
            let mut target = unsafe { self.device.borrow_memory(address, length) };
            stream.transfer(&source, &mut target)?;
            stream.synchronize()
        };
        py.detach(copy).map_err(raise)
    }

    fn __repr__(&self) -> String {
        format!("<oarlock.Tensor {}{:?} on {}>", self.dtype(), self.sizes(), self.elements.place())
    }
}

/// Copies a value of the host to a device.
#[pyfunction]
pub fn upload(value: &Bound<'_, PyAny>, place: &str) -> PyResult<Tensor> {
    let host = Lent::new("the value", value, None, Reader::default())?.to_tensor()?;
    let upload = || {
        let device = Device::open(place.parse()?)?;
        Ok::<_, Error>(Tensor { elements: DeviceTensor::upload(&host.view(), &device.create_stream()?)?, device })
    };
    value.py().detach(upload).map_err(raise)
}

/// Copies dense memory of a GPU that is ready to the host, for ONNX Runtime's binding of raw addresses.
#[pyfunction]
pub fn copy_from_gpu(py: Python<'_>, gpu: u32, address: usize, target: &Bound<'_, PyByteArray>) -> PyResult<()> {
    let host = target.data().expose_provenance();
    let length = target.len();
    let copy = || {
        let device = Device::open(Place::Cuda(gpu))?;
        // SAFETY: whoever binds the source vouches for it.
        let source = unsafe { device.borrow_memory(address, length) };
        // SAFETY: the array's bytes are initialised, and only our own caller has it.
        let mut target = unsafe { Device::host().borrow_memory(host, length) };
        device.create_stream()?.transfer(&source, &mut target)
    };
    py.detach(copy).map_err(raise)
}
