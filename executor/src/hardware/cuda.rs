//! An NVIDIA GPU as an accelerator. No other file of the executor uses the CUDA kernels.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use oarlock_cuda::{self as cuda, Gpu, Handles};
use oarlock_device::{Buffer, Device, Event, PinnedBuffer, Stream, Work};
use oarlock_ir::{DType, Op};
use oarlock_kernels::{
    self as kernels, Accepts, Call, Crew, InPlaceAppend, Kernel, Layout, Machine, Packing, Part, Request,
};
use slotmap::{Key, KeyData};

use super::{Accelerator, FlagCopy, KernelFailure, KernelSet, Launch, Launcher};
use crate::base::threads::lock;
use crate::{Error, ErrorKind, Precision};

/// Loads the libraries that the kernels need.
pub(super) fn open(device: &Device, precision: Precision) -> Result<Box<dyn Accelerator>, Error> {
    let gpu = Gpu::new(device, precision == Precision::Tf32).map_err(device_error)?;
    Ok(Box::new(Cuda(Arc::new(gpu))))
}

fn device_error(cause: kernels::Error) -> Error {
    Error::new(ErrorKind::Device, cause)
}

struct Cuda(Arc<Gpu>);

impl KernelSet for Cuda {
    fn supports(&self, op: &Op, dtypes: &[DType]) -> bool {
        cuda::supports(op, dtypes)
    }

    fn accepts(&self, op: &Op, operand: usize, dtypes: &[DType]) -> Accepts {
        cuda::accepts(op, operand, dtypes)
    }

    fn packs_for(&self) -> Option<&Machine> {
        None
    }

    fn converts_halves(&self, op: &Op) -> bool {
        cuda::converts(op)
    }

    fn append_in_place(&self, append: &InPlaceAppend<'_>) -> Result<Box<dyn Kernel>, kernels::Error> {
        self.0.append_in_place(append)
    }

    fn prepare(&self, request: &Request<'_>, _: Option<Packing>) -> Result<Box<dyn Kernel>, kernels::Error> {
        self.0.prepare(request)
    }

    fn copy(&self, parts: &mut dyn Iterator<Item = Part>, target: &Layout) -> Result<Box<dyn Kernel>, kernels::Error> {
        self.0.copy(parts, target)
    }
}

impl Accelerator for Cuda {
    fn kernels(&self) -> &dyn KernelSet {
        self
    }

    fn launcher(&self, device: &Device) -> Result<Box<dyn Launcher>, Error> {
        let flag = device.allocate(cuda::FLAG_BYTES)?;
        Ok(Box::new(CudaLauncher { handles: Vec::new(), flag, spare_copies: Arc::default(), gpu: self.0.clone() }))
    }
}

struct CudaLauncher {
    /// The libraries' state, for each lane.
    handles: Vec<Handles>,
    flag: Buffer,
    spare_copies: SpareCopies,
    gpu: Arc<Gpu>,
}

/// Page-locked memory for a copy of the flag, with the end of the last copy into it.
struct PinnedFlag {
    bytes: PinnedBuffer,
    copied: Event,
}

/// They are used again, the oldest first, because freeing page-locked memory waits for the whole GPU.
type SpareCopies = Arc<Mutex<VecDeque<PinnedFlag>>>;

/// A copy of the flag, which becomes a spare one when it is dropped.
struct LentFlag {
    flag: Option<PinnedFlag>,
    home: SpareCopies,
}

impl LentFlag {
    fn read(mut self) -> Result<Option<KernelFailure>, Error> {
        Ok(failure_in(self.flag.as_mut().expect("only a drop takes the flag").bytes.bytes_mut()?))
    }
}

impl Drop for LentFlag {
    fn drop(&mut self) {
        lock(&self.home).extend(self.flag.take());
    }
}

fn failure_in(flag: &[u8]) -> Option<KernelFailure> {
    let (tag, cause) = cuda::read_flag(flag)?;
    Some(KernelFailure { instruction: KeyData::from_ffi(tag).into(), cause })
}

impl Launcher for CudaLauncher {
    fn prepare_lanes(&mut self, lanes: usize) -> Result<(), Error> {
        while self.handles.len() < lanes {
            self.handles.push(self.gpu.handles().map_err(device_error)?);
        }
        Ok(())
    }

    unsafe fn work<'a>(&'a self, launch: &'a Launch<'a>) -> Work<'a> {
        Work::native(launch.instruction.op().name(), |native| {
            let queue = kernels::Queue {
                stream: native.stream,
                libraries: &self.handles[launch.lane],
                flag: self.flag.address(),
                tag: launch.id.data().as_ffi(),
            };
            // SAFETY: this method's contract covers the ranges, and a kernel on a GPU uses no crew.
            let call = unsafe { Call::new(launch.inputs, launch.outputs, launch.scratch, Crew::ALONE, launch.seed) };
            // SAFETY: the handles come from the GPU that prepared the kernel, and belong to this context's lane alone.
            // The flag has the right size, and lives as long as the context, which waits for its work when it is dropped.
            let call = unsafe { call.on_device(&queue) };
            launch.kernel.run(&call).map_err(|cause| cause.0)
        })
    }

    fn clear_flag(&mut self, stream: &Stream) -> Result<(), Error> {
        Ok(stream.fill(&mut self.flag, 0)?)
    }

    fn read_flag(&self, stream: &Stream) -> Result<Option<KernelFailure>, Error> {
        let mut bytes = [0; cuda::FLAG_BYTES];
        stream.download(&self.flag, 0, &mut bytes)?;
        Ok(failure_in(&bytes))
    }

    fn copy_flag(&mut self, stream: &Stream) -> Result<FlagCopy, Error> {
        let spare = lock(&self.spare_copies).pop_front_if(|oldest| oldest.copied.is_complete());
        let mut bytes = match spare {
            Some(spare) => spare.bytes,
            None => stream.device().allocate_pinned(cuda::FLAG_BYTES)?,
        };
        bytes.download(stream, &self.flag, 0)?;
        let flag = Some(PinnedFlag { bytes, copied: stream.record()? });
        let lent = LentFlag { flag, home: self.spare_copies.clone() };
        Ok(Box::new(move || lent.read()))
    }
}
