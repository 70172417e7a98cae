//! The CUDA driver as a back end. It is loaded when a GPU is first opened, so building needs no toolkit.

#![allow(unsafe_code)]

mod staging;

use std::ptr::{null_mut, with_exposed_provenance_mut as pointer};
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult};

use self::staging::Staging;
use crate::{Backend, Error, Launch, Place, Slice, SliceMut};

/// Version 12.0. An older driver lacks symbols, which cudarc answers with a panic.
const OLDEST_DRIVER: i32 = 12_000;

pub(crate) struct Cuda {
    place: Place,
    device: sys::CUdevice,
    context: usize,
    staging: Staging,
}

pub(crate) struct CudaStream {
    raw: usize,
    is_borrowed: bool,
}

impl CudaStream {
    fn handle(&self) -> sys::CUstream {
        pointer(self.raw)
    }
}

pub(crate) struct CudaEvent(usize);

impl CudaEvent {
    fn handle(&self) -> sys::CUevent {
        pointer(self.0)
    }
}

/// A thread's CUDA context, which is made current again when this is dropped.
///
/// Having none is restored too: CUDA's runtime takes a thread's GPU from its context, and GPU 0 if it has none.
#[derive(Debug)]
pub(crate) struct SavedContext(usize);

impl SavedContext {
    /// The driver has been loaded.
    pub(crate) fn save() -> Self {
        Self(current_context())
    }
}

/// This thread's context, or 0 if it has none. The driver has been loaded.
fn current_context() -> usize {
    let mut context = null_mut();
    // SAFETY: the pointer is to a local. On a failure it stays null, which means that there is none.
    let _ = unsafe { sys::cuCtxGetCurrent(&mut context) };
    context.expose_provenance()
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
            // SAFETY: the driver is loaded, the public types keep each handle alive, and each pointer is to a local or
            // is vouched for by the caller of an unsafe method.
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
    /// Loads the driver, and retains the primary context of a GPU.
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
        Ok(Self { place, device, context: context.expose_provenance(), staging: Staging::new() })
    }

    /// Makes the context current, and gives what undoes that, unless it was current already.
    fn enter(&self) -> Result<Option<SavedContext>, Error> {
        let callers = current_context();
        if callers == self.context {
            return Ok(None);
        }
        let saved = SavedContext(callers);
        self.make_current().map(|()| Some(saved))
    }

    /// A graph would replay a staged copy with whatever its slot holds by then.
    fn refuse_capture(&self, stream: &CudaStream) -> Result<(), Error> {
        use sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as NONE;
        let mut status = NONE;
        call!(self, cuStreamIsCapturing(stream.handle(), &mut status))?;
        let refusal = Error::Unsupported { place: self.place(), what: "graphs of copies to or from ordinary memory" };
        if status == NONE { Ok(()) } else { Err(refusal) }
    }

    fn record_with(&self, stream: &CudaStream, flags: sys::CUevent_flags) -> Result<CudaEvent, Error> {
        let mut handle = null_mut();
        call!(self, cuEventCreate(&mut handle, flags as u32))?;
        let event = CudaEvent(handle.expose_provenance());
        call!(self, cuEventRecord(handle, stream.handle())).inspect_err(|_| self.destroy_event(&event))?;
        Ok(event)
    }

    fn allocated(&self, function: &str, result: CUresult, place: Place, bytes: usize) -> Result<(), Error> {
        match result {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::out_of_memory(place, bytes)),
            other => check(self.place, function, other),
        }
    }
}

// SAFETY: these are CUDA's own promises for streams, events and memory. No job is run: bodies over bytes are staged. A
// failure to destroy something is ignored, since the context is then broken, and the next call says so.
unsafe impl Backend for Cuda {
    type Stream = CudaStream;
    type Event = CudaEvent;

    fn place(&self) -> Place {
        self.place
    }

    fn create_stream(&self, _: u64) -> Result<CudaStream, Error> {
        let mut stream = null_mut();
        call!(self, cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        Ok(CudaStream { raw: stream.expose_provenance(), is_borrowed: false })
    }

    fn launch(&self, stream: &CudaStream, launch: Launch<'_>) -> Result<(), Error> {
        let _caller = self.enter()?;
        match launch.call_native(stream.raw) {
            Some(outcome) => outcome,
            None => launch.stage(self, stream),
        }
    }

    fn record(&self, stream: &CudaStream) -> Result<CudaEvent, Error> {
        self.record_with(stream, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    fn wait(&self, stream: &CudaStream, event: &CudaEvent) -> Result<(), Error> {
        call!(self, cuStreamWaitEvent(stream.handle(), event.handle(), 0))
    }

    fn is_complete(&self, event: &CudaEvent) -> bool {
        let Ok(_caller) = self.enter() else { return true };
        // SAFETY: the event is live.
        let result = unsafe { sys::cuEventQuery(event.handle()) };
        // The last two refuse the question, because of a capture. Any other error is that of work that has failed.
        !matches!(
            result,
            CUresult::CUDA_ERROR_NOT_READY
                | CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
                | CUresult::CUDA_ERROR_CAPTURED_EVENT
        )
    }

    fn synchronize(&self, event: &CudaEvent) -> Result<(), Error> {
        call!(self, cuEventSynchronize(event.handle()))
    }

    fn destroy_stream(&self, stream: &CudaStream) {
        if !stream.is_borrowed {
            let _ = call!(self, cuStreamDestroy_v2(stream.handle()));
        }
    }

    fn destroy_event(&self, event: &CudaEvent) {
        let _ = call!(self, cuEventDestroy_v2(event.handle()));
    }

    fn raw_stream(&self, stream: &CudaStream) -> Option<usize> {
        Some(stream.raw)
    }

    unsafe fn borrow_stream(&self, raw: usize, _: u64) -> Option<CudaStream> {
        Some(CudaStream { raw, is_borrowed: true })
    }

    fn make_current(&self) -> Result<(), Error> {
        // SAFETY: the context is retained until this is dropped.
        check(self.place, "cuCtxSetCurrent", unsafe { sys::cuCtxSetCurrent(pointer(self.context)) })
    }

    fn synchronize_all(&self) -> Result<(), Error> {
        call!(self, cuCtxSynchronize())
    }

    fn record_timed(&self, stream: &CudaStream) -> Result<Option<CudaEvent>, Error> {
        self.record_with(stream, sys::CUevent_flags::CU_EVENT_DEFAULT).map(Some)
    }

    fn elapsed(&self, start: &CudaEvent, end: &CudaEvent) -> Result<Duration, Error> {
        type ElapsedTime = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> CUresult;
        // cudarc's bindings for CUDA 13 have only the first of these, which a driver before 12.8 lacks.
        const NAMES: [&[u8]; 2] = [b"cuEventElapsedTime_v2\0", b"cuEventElapsedTime\0"];
        // SAFETY: the driver is loaded, and both of its functions have this type.
        let function = NAMES.into_iter().find_map(|name| unsafe { sys::culib().get::<ElapsedTime>(name) }.ok());
        let function = function.ok_or(Error::unsupported(self.place, "cuEventElapsedTime in its driver"))?;
        let _caller = self.enter()?;
        let mut milliseconds = 0.0;
        // SAFETY: the events are live, and the pointer is to a local.
        check(self.place, "cuEventElapsedTime", unsafe { function(&mut milliseconds, start.handle(), end.handle()) })?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1000.0).unwrap_or_default())
    }

    fn allocate(&self, bytes: usize) -> Result<Option<usize>, Error> {
        let _caller = self.enter()?;
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        self.allocated("cuMemAlloc", unsafe { sys::cuMemAlloc_v2(&mut address, bytes) }, self.place, bytes)?;
        Ok(Some(address as usize))
    }

    unsafe fn free(&self, address: usize) {
        let _ = call!(self, cuMemFree_v2(address as u64));
    }

    unsafe fn upload(&self, stream: &CudaStream, bytes: &[u8], target: SliceMut<'_>) -> Result<(), Error> {
        self.refuse_capture(stream)?;
        // SAFETY: the caller vouches for the target.
        unsafe { self.staging.upload(self, stream, bytes, target) }
    }

    unsafe fn download(&self, stream: &CudaStream, source: Slice<'_>, bytes: &mut [u8]) -> Result<(), Error> {
        self.refuse_capture(stream)?;
        // SAFETY: the caller vouches for the source.
        unsafe { self.staging.download(self, stream, source, bytes) }
    }

    unsafe fn copy(&self, stream: &CudaStream, source: Slice<'_>, target: SliceMut<'_>) -> Result<(), Error> {
        call!(
            self,
            cuMemcpyDtoDAsync_v2(target.address() as u64, source.address() as u64, source.len(), stream.handle())
        )
    }

    unsafe fn fill(&self, stream: &CudaStream, target: SliceMut<'_>, value: u8) -> Result<(), Error> {
        call!(self, cuMemsetD8Async(target.address() as u64, value, target.len(), stream.handle()))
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

    unsafe fn free_pinned(&self, address: usize) {
        let _ = call!(self, cuMemFreeHost(pointer(address)));
    }

    unsafe fn upload_pinned(&self, stream: &CudaStream, source: *const u8, target: SliceMut<'_>) -> Result<(), Error> {
        if target.is_empty() {
            return Ok(());
        }
        call!(self, cuMemcpyHtoDAsync_v2(target.address() as u64, source.cast(), target.len(), stream.handle()))
    }

    unsafe fn download_pinned(&self, stream: &CudaStream, source: Slice<'_>, target: *mut u8) -> Result<(), Error> {
        if source.is_empty() {
            return Ok(());
        }
        call!(self, cuMemcpyDtoHAsync_v2(target.cast(), source.address() as u64, source.len(), stream.handle()))
    }

    fn begin_capture(&self, stream: &CudaStream) -> Result<(), Error> {
        // In the global mode, other threads could not allocate or synchronise meanwhile.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        call!(self, cuStreamBeginCapture_v2(stream.handle(), mode))
    }

    fn end_capture(&self, stream: &CudaStream) -> Result<usize, Error> {
        let mut graph = null_mut();
        let mut executable = null_mut();
        call!(self, cuStreamEndCapture(stream.handle(), &mut graph))?;
        let instantiated = call!(self, cuGraphInstantiateWithFlags(&mut executable, graph, 0));
        let _ = call!(self, cuGraphDestroy(graph));
        instantiated.map(|()| executable.expose_provenance())
    }

    unsafe fn launch_graph(&self, stream: &CudaStream, graph: usize) -> Result<(), Error> {
        call!(self, cuGraphLaunch(pointer(graph), stream.handle()))
    }

    unsafe fn destroy_graph(&self, graph: usize) {
        let _ = call!(self, cuGraphExecDestroy(pointer(graph)));
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        self.staging.free(self);
        let _ = call!(self, cuDevicePrimaryCtxRelease_v2(self.device));
    }
}
