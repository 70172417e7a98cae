//! The CUDA driver as a back end. It is loaded when a GPU is first opened, so building needs no toolkit.

#![allow(unsafe_code)]

use std::ptr::{null_mut, with_exposed_provenance_mut as pointer};

use cudarc::driver::sys::{self, CUresult};

use crate::backend::{Backend, End, Raw};
use crate::{Error, Place};

/// Version 12.0. An older driver lacks symbols, which cudarc answers with a panic.
const OLDEST_DRIVER: i32 = 12_000;

pub(crate) struct Cuda {
    place: Place,
    device: sys::CUdevice,
    context: usize,
}

/// A thread's CUDA context, which is made current again when this is dropped.
///
/// Having none is restored too: CUDA's runtime takes a thread's GPU from its context, and GPU 0 if it has none.
#[derive(Debug)]
pub(crate) struct SavedContext(usize);

impl SavedContext {
    /// The driver has been loaded.
    pub(crate) fn save() -> Self {
        let mut context = null_mut();
        // SAFETY: the pointer is to a local. On a failure it stays null, which means that there is none.
        let _ = unsafe { sys::cuCtxGetCurrent(&mut context) };
        Self(context.expose_provenance())
    }
}

impl Drop for SavedContext {
    fn drop(&mut self) {
        // SAFETY: it is null, or the driver gave it and its owner keeps it while a thread has it current.
        let _ = unsafe { sys::cuCtxSetCurrent(pointer(self.0)) };
    }
}

/// Calls the driver with the context current, and names the function if it fails.
macro_rules! call {
    ($cuda:expr, $function:ident($($argument:expr),*)) => {
        $cuda.enter().and_then(|_caller| {
            // SAFETY: the driver is loaded, `Backend`'s handles are live, and each pointer is to a local or is vouched
            // for by the caller of `copy`.
            let result = unsafe { sys::$function($($argument),*) };
            check($cuda.place, stringify!($function), result)
        })
    };
}

fn check(place: Place, function: &str, result: CUresult) -> Result<(), Error> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        failure => Err(Error::failed(place, format_args!("{function} gave {failure:?}"))),
    }
}

impl Cuda {
    pub fn open(number: u32) -> Result<Self, Error> {
        let place = Place::Cuda(number);
        let refuse = |cause: String| Err(Error::Unavailable { place, cause });
        let mut version = 0;
        let mut count = 0;
        let mut device = 0;
        let mut context = null_mut();
        // SAFETY: nothing is called before the library is known to load, nor anything but the oldest functions before
        // its version is known. Each pointer is to a local.
        unsafe {
            if !sys::is_culib_present() {
                return refuse("the NVIDIA driver (libcuda) is not installed, or is not on the loader's path".into());
            }
            let started = sys::cuInit(0);
            if started != CUresult::CUDA_SUCCESS {
                return refuse(format!("the NVIDIA driver did not start ({started:?}); see what nvidia-smi says"));
            }
            check(place, "cuDriverGetVersion", sys::cuDriverGetVersion(&mut version))?;
            if version < OLDEST_DRIVER {
                let major = version / 1000;
                let minor = version % 1000 / 10;
                return refuse(format!("the NVIDIA driver is for CUDA {major}.{minor}, and 12.0 or later is needed"));
            }
            check(place, "cuDeviceGetCount", sys::cuDeviceGetCount(&mut count))?;
            if i64::from(number) >= i64::from(count) {
                return refuse(format!("the NVIDIA driver sees {count} GPUs, which are numbered from 0"));
            }
            check(place, "cuDeviceGet", sys::cuDeviceGet(&mut device, number as i32))?;
            check(place, "cuDevicePrimaryCtxRetain", sys::cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        Ok(Self { place, device, context: context.expose_provenance() })
    }

    fn enter(&self) -> Result<SavedContext, Error> {
        let caller = SavedContext::save();
        self.make_current().map(|()| caller)
    }

    fn allocated(&self, function: &str, result: CUresult, place: Place, bytes: usize) -> Result<(), Error> {
        match result {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory { place, bytes }),
            other => check(self.place, function, other),
        }
    }

    /// The driver stages a copy from pageable memory before it returns, but not one from memory that it has locked.
    fn is_page_locked(&self, address: usize) -> bool {
        let mut kind = 0_u32;
        let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
        call!(self, cuPointerGetAttribute((&raw mut kind).cast(), attribute, address as u64)).is_ok() && kind != 0
    }
}

// A failure to destroy something is ignored: the context is then broken, and the next call says so.
impl Backend for Cuda {
    fn make_current(&self) -> Result<(), Error> {
        // SAFETY: the context is retained until this is dropped.
        check(self.place, "cuCtxSetCurrent", unsafe { sys::cuCtxSetCurrent(pointer(self.context)) })
    }

    fn allocate(&self, bytes: usize) -> Result<usize, Error> {
        let _caller = self.enter()?;
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        self.allocated("cuMemAlloc", unsafe { sys::cuMemAlloc_v2(&mut address, bytes) }, self.place, bytes)?;
        Ok(address as usize)
    }

    fn free(&self, address: usize) {
        let _ = call!(self, cuMemFree_v2(address as u64));
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<Option<usize>, Error> {
        let _caller = self.enter()?;
        let mut start = null_mut();
        // SAFETY: the pointer is to a local.
        self.allocated("cuMemHostAlloc", unsafe { sys::cuMemHostAlloc(&mut start, bytes, 0) }, Place::Cpu, bytes)?;
        // SAFETY: that many bytes were just allocated there.
        unsafe { start.cast::<u8>().write_bytes(0, bytes) };
        Ok(Some(start.expose_provenance()))
    }

    fn free_pinned(&self, address: usize) {
        let _ = call!(self, cuMemFreeHost(pointer(address)));
    }

    fn create_stream(&self) -> Result<Raw, Error> {
        let mut stream = null_mut();
        call!(self, cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        Ok(stream.expose_provenance())
    }

    fn destroy_stream(&self, stream: Raw) {
        let _ = call!(self, cuStreamDestroy_v2(pointer(stream)));
    }

    unsafe fn copy(&self, stream: Raw, source: End, target: End, length: usize) -> Result<(), Error> {
        let stream = pointer(stream);
        match (source, target) {
            (End::Device(source), End::Device(target)) => {
                call!(self, cuMemcpyDtoDAsync_v2(target as u64, source as u64, length, stream))
            }
            (End::Device(source), End::Pageable(target) | End::Pinned(target)) => {
                call!(self, cuMemcpyDtoHAsync_v2(pointer(target), source as u64, length, stream))
            }
            (End::Pageable(source) | End::Pinned(source), End::Device(target)) => {
                call!(self, cuMemcpyHtoDAsync_v2(target as u64, pointer(source), length, stream))
            }
            _ => unreachable!("one end is on the device"),
        }?;
        match (source, target) {
            (_, End::Pageable(_)) => call!(self, cuStreamSynchronize(stream)),
            (End::Pageable(source), _) if self.is_page_locked(source) => call!(self, cuStreamSynchronize(stream)),
            _ => Ok(()),
        }
    }

    fn record(&self, stream: Raw) -> Result<Raw, Error> {
        let mut event = null_mut();
        call!(self, cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
        let raw = event.expose_provenance();
        call!(self, cuEventRecord(event, pointer(stream))).inspect_err(|_| self.destroy_event(raw))?;
        Ok(raw)
    }

    fn wait(&self, stream: Raw, event: Raw) -> Result<(), Error> {
        call!(self, cuStreamWaitEvent(pointer(stream), pointer(event), 0))
    }

    fn is_complete(&self, event: Raw) -> bool {
        let Ok(_caller) = self.enter() else { return true };
        // SAFETY: the event is live.
        let result = unsafe { sys::cuEventQuery(pointer(event)) };
        result != CUresult::CUDA_ERROR_NOT_READY
    }

    fn synchronize(&self, event: Raw) -> Result<(), Error> {
        call!(self, cuEventSynchronize(pointer(event)))
    }

    fn destroy_event(&self, event: Raw) {
        let _ = call!(self, cuEventDestroy_v2(pointer(event)));
    }

    fn begin_capture(&self, stream: Raw) -> Result<(), Error> {
        // In the global mode, other threads could not allocate or synchronise meanwhile.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        call!(self, cuStreamBeginCapture_v2(pointer(stream), mode))
    }

    fn end_capture(&self, stream: Raw) -> Result<Raw, Error> {
        let mut graph = null_mut();
        let mut executable = null_mut();
        call!(self, cuStreamEndCapture(pointer(stream), &mut graph))?;
        let instantiated = call!(self, cuGraphInstantiateWithFlags(&mut executable, graph, 0));
        let _ = call!(self, cuGraphDestroy(graph));
        instantiated.map(|()| executable.expose_provenance())
    }

    fn launch_graph(&self, stream: Raw, graph: Raw) -> Result<(), Error> {
        call!(self, cuGraphLaunch(pointer(graph), pointer(stream)))
    }

    fn destroy_graph(&self, graph: Raw) {
        let _ = call!(self, cuGraphExecDestroy(pointer(graph)));
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        let _ = call!(self, cuDevicePrimaryCtxRelease_v2(self.device));
    }
}
