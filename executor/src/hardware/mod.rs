//! What an executor runs on: the host's processor, and perhaps an accelerator beside it.
//!
//! Later phases reach kernels only through [`KernelSet`], and a device's streams only through [`Launcher`]. So a new kind
//! of kernel is one more file here, and nothing else in the executor knows of CUDA or of the simulator.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod portable;
mod side;

use std::sync::Arc;

use oarlock_device::sim::Simulator;
use oarlock_device::{Device, Place, Stream, Work};
use oarlock_ir::{DType, Instruction, InstructionId, Op, Program};
use oarlock_kernels::{
    self as kernels, Accepts, Bytes, InPlaceAppend, Kernel, Layout, Machine, Packing, Part, Request,
};
use smallvec::SmallVec;

pub(crate) use side::{PerSide, Side};

use crate::memory::{readable, writable};
use crate::{Error, Options, Precision};

/// The scheduler's vector clocks have an entry for each lane, and it allows no more than this.
const MOST_STREAMS: usize = oarlock_scheduler::LaneOptions::MAX_LANES;

/// The kernels of one side.
pub(crate) trait KernelSet: Send + Sync {
    /// Whether there is a kernel for this operation on operands of these element types.
    fn supports(&self, op: &Op, dtypes: &[DType]) -> bool;

    /// The strides that the operation's kernel takes for one operand.
    fn accepts(&self, op: &Op, operand: usize, dtypes: &[DType]) -> Accepts;

    /// The processor that weights are packed for, or `None` if these kernels take them in row-major order.
    fn packs_for(&self) -> Option<&Machine>;

    /// The processor for which several element-wise operations can become one [recipe](kernels::Recipe), if there is one.
    fn blends_for(&self) -> Option<&Machine> {
        None
    }

    /// Whether any of the operation's tensors of `f32` may be [stored in 16 bits](crate::compile::Segment::halves).
    fn converts_halves(&self, _op: &Op) -> bool {
        false
    }

    /// Prepares the kernel of an operation that is [supported](Self::supports).
    fn prepare(&self, request: &Request<'_>, packing: Option<Packing>) -> Result<Box<dyn Kernel>, kernels::Error>;

    fn append_in_place(&self, append: &InPlaceAppend<'_>) -> Result<Box<dyn Kernel>, kernels::Error>;

    /// Prepares a kernel that copies each part into a result with the layout `target`.
    fn copy(&self, parts: &mut dyn Iterator<Item = Part>, target: &Layout) -> Result<Box<dyn Kernel>, kernels::Error>;
}

/// A device with memory of its own, whose kernels are queued on streams.
pub(crate) trait Accelerator: Send + Sync {
    fn kernels(&self) -> &dyn KernelSet;

    /// Makes the launcher of one context.
    fn launcher(&self, device: &Device) -> Result<Box<dyn Launcher>, Error>;

    /// Whether the device checks for reads of dead bytes, so that a plan should say when each of its values dies.
    fn tracks_dead_bytes(&self) -> bool {
        false
    }
}

/// What one context needs to queue kernels on an accelerator.
///
/// A queued kernel cannot return an error, such as an index that is out of range. So the first one to fail sets a flag,
/// which stays set until it is cleared.
pub(crate) trait Launcher: Send {
    /// Gets ready to launch on this many lanes. This may allocate, so it comes before any capture.
    fn prepare_lanes(&mut self, lanes: usize) -> Result<(), Error>;

    /// The work that runs one kernel, with no ranges yet.
    ///
    /// # Safety
    /// It must be given its ranges by [`Launch::declare`], and be launched on the launch's lane. What
    /// [`kernels::Call::new`] asks of its ranges must hold of the device's memory whenever it runs.
    #[allow(unsafe_code)]
    unsafe fn work<'a>(&'a self, launch: &'a Launch<'a>) -> Work<'a>;

    /// Clears the flag for the work that is queued from now on.
    fn clear_flag(&mut self, stream: &Stream) -> Result<(), Error>;

    /// Waits for the stream's work, and gives the failure that has set the flag, if any.
    fn read_flag(&self, stream: &Stream) -> Result<Option<KernelFailure>, Error>;

    /// Queues a copy of the flag, which can be read after the context has gone on to other runs.
    fn copy_flag(&mut self, stream: &Stream) -> Result<FlagCopy, Error>;
}

/// Gives the failure that had set a flag, if any. It is called once the copy's work has ended.
pub(crate) type FlagCopy = Box<dyn FnOnce() -> Result<Option<KernelFailure>, Error> + Send>;

/// One kernel to queue, with its memory as addresses on the device.
pub(crate) struct Launch<'a> {
    pub kernel: &'a Arc<dyn Kernel>,
    pub id: InstructionId,
    pub instruction: &'a Instruction,
    pub inputs: &'a [Bytes],
    pub outputs: &'a [Bytes],
    pub scratch: Bytes,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only CUDA keeps state for each lane"))]
    pub lane: usize,
    pub seed: u64,
}

impl Launch<'_> {
    /// Gives work the kernel's inputs, then its results, and last its scratch space.
    ///
    /// # Safety
    /// The ranges must be the device's memory until the work has run, and nothing unordered may conflict with them.
    #[allow(unsafe_code)]
    pub unsafe fn declare<'a>(&self, mut work: Work<'a>, device: &'a Device) -> Work<'a> {
        // SAFETY: the caller vouches for each of the launch's ranges.
        let to_write = |bytes| unsafe { writable(device, bytes) };
        for &input in self.inputs {
            // SAFETY: the caller vouches for each of the launch's ranges.
            work = work.reads(unsafe { readable(device, input) });
        }
        for &output in self.outputs {
            work = work.writes(to_write(output));
        }
        work.writes(to_write(self.scratch))
    }
}

/// A kernel that failed after it was queued.
#[derive(Clone)]
pub(crate) struct KernelFailure {
    pub instruction: InstructionId,
    pub cause: kernels::Error,
}

pub(crate) struct Hardware {
    pub machine: Machine,
    pub accelerator: Option<Box<dyn Accelerator>>,
    /// The accelerator's device, or the CPU if there is none.
    pub device: Device,
}

/// This processor, used with up to `threads` threads.
pub(crate) fn detect_machine(threads: usize) -> Result<Machine, Error> {
    Machine::detect(threads).map_err(Error::input)
}

/// The device that the options ask for.
pub(crate) fn open_device(options: &Options) -> Result<Device, Error> {
    Ok(match (&options.shared_device, options.place) {
        (Some(shared), _) => shared.clone(),
        (None, Place::Sim) => Simulator::new(options.seed).device().clone(),
        (None, place) => Device::open(place)?,
    })
}

/// Whether a place has kernels for quantisation and for products of 8-bit integers.
pub(crate) fn multiplies_integers(place: Place) -> bool {
    !matches!(place, Place::Cuda(_))
}

/// Assertions, and the kernels that users register, run on the host whatever the device.
fn always_runs_on_host(op: &Op) -> bool {
    matches!(op, Op::Custom(_) | Op::Assert { .. })
}

/// Whether the host may run an operation that the device lacks, without the caller's leave. Suppression and Fourier
/// transforms stand at the ends of a model, where a copy costs little.
pub(crate) fn may_fall_to_host(op: &Op) -> bool {
    always_runs_on_host(op) || matches!(op, Op::Suppress(_) | Op::Fourier { .. } | Op::ShortTimeFourier { .. })
}

/// The element type of each of an instruction's operands.
pub(crate) fn operand_types(program: &Program, instruction: &Instruction) -> SmallVec<[DType; 8]> {
    instruction.operands().iter().map(|&value| program.ty(value).dtype()).collect()
}

impl Hardware {
    pub fn new(machine: Machine, device: Device, options: &Options) -> Result<Self, Error> {
        if options.streams > MOST_STREAMS {
            return Err(Error::input(format!("{} streams are more than the limit of {MOST_STREAMS}", options.streams)));
        }
        let accelerator = match device.place() {
            #[cfg(feature = "cuda")]
            Place::Cuda(_) => Some(cuda::open(&device, options.precision)?),
            // Another crate may have turned on the device layer's feature alone.
            #[cfg(not(feature = "cuda"))]
            place @ Place::Cuda(_) => {
                let cause = format!("cannot run on {place}: this build of oarlock-executor lacks the feature `cuda`");
                return Err(Error::new(crate::ErrorKind::Device, cause));
            }
            place if options.precision == Precision::Tf32 => {
                return Err(Error::input(format!("tf32 is for CUDA, and {place} has none")));
            }
            Place::Cpu => None,
            _ => Some(portable::open(&device, machine)),
        };
        Ok(Self { machine, accelerator, device })
    }

    /// The side that runs whatever it can.
    pub fn home(&self) -> Side {
        if self.accelerator.is_some() { Side::Device } else { Side::Host }
    }

    /// The budget for one side's weights and values.
    pub fn memory_limit(&self, side: Side, options: &Options) -> Option<usize> {
        if side == self.home() { options.memory_limit } else { None }
    }

    pub fn kernels(&self, side: Side) -> &dyn KernelSet {
        match (side, &self.accelerator) {
            (Side::Device, Some(accelerator)) => accelerator.kernels(),
            _ => &self.machine,
        }
    }

    /// The device that holds one side's memory.
    pub fn device_of(&self, side: Side) -> &Device {
        match side {
            Side::Host => Device::host(),
            Side::Device => &self.device,
        }
    }

    /// Where an instruction's kernel runs.
    pub fn side_of(&self, program: &Program, instruction: &Instruction) -> Side {
        let Some(accelerator) = &self.accelerator else { return Side::Host };
        let op = instruction.op();
        if !always_runs_on_host(op) && accelerator.kernels().supports(op, &operand_types(program, instruction)) {
            Side::Device
        } else {
            Side::Host
        }
    }
}
