//! The device beside the host, if there is one: which instructions it takes, and whose kernels run them.

use oarlock_device::sim::Simulator;
use oarlock_device::{Device, Place};
use oarlock_ir::{DType, Instruction, Op, Program};
use oarlock_kernels::{Accepts, cuda};
use smallvec::SmallVec;

use crate::{Error, ErrorKind, Options, Precision};

/// Where a segment runs, or a copy of a value lies. Without an accelerator, everything is on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Side {
    Host,
    Device,
}

pub(crate) enum Accelerator {
    /// It runs the CPU's kernels.
    Sim(Simulator),
    Cuda(Box<cuda::Gpu>),
}

impl Accelerator {
    pub fn open(device: &Device, options: &Options) -> Result<Option<Self>, Error> {
        const MOST_STREAMS: usize = 64;
        if options.streams > MOST_STREAMS {
            return Err(Error::input(format!("{} streams are more than the limit of {MOST_STREAMS}", options.streams)));
        }
        if options.precision == Precision::Tf32 && !matches!(device.place(), Place::Cuda(_)) {
            return Err(Error::input(format!("tf32 is for CUDA, and {} has none", device.place())));
        }
        if !matches!(device.place(), Place::Cuda(_)) {
            return Ok(Simulator::of(device).map(Self::Sim));
        }
        let gpu = cuda::Gpu::new(device, options.precision == Precision::Tf32);
        Ok(Some(Self::Cuda(Box::new(gpu.map_err(|cause| Error::new(ErrorKind::Device, cause))?))))
    }

    pub fn gpu(&self) -> Option<&cuda::Gpu> {
        if let Self::Cuda(gpu) = self { Some(gpu) } else { None }
    }
}

pub(crate) fn operand_types(program: &Program, instruction: &Instruction) -> SmallVec<[DType; 8]> {
    instruction.operands().iter().map(|&value| program.ty(value).dtype()).collect()
}

/// What compiling needs to know of the executor's place.
#[derive(Clone, Copy)]
pub(crate) struct Target(pub Place);

impl Target {
    /// The side that runs whatever it can.
    pub fn home(self) -> Side {
        if self.0 == Place::Cpu { Side::Host } else { Side::Device }
    }

    pub fn uses_cpu_kernels(self, side: Side) -> bool {
        side == Side::Host || self.0 == Place::Sim
    }

    /// Where an instruction's kernel runs. Assertions, and kernels that users register, are always the host's.
    pub fn side_of(self, program: &Program, instruction: &Instruction) -> Side {
        match instruction.op() {
            Op::Custom(_) | Op::Assert { .. } => Side::Host,
            _ if self.uses_cpu_kernels(self.home()) => self.home(),
            op if cuda::supports(op, &operand_types(program, instruction)) => Side::Device,
            _ => Side::Host,
        }
    }

    pub fn accepts(self, side: Side, op: &Op, operand: usize, dtypes: &[DType]) -> Accepts {
        (if self.uses_cpu_kernels(side) { oarlock_kernels::accepts } else { cuda::accepts })(op, operand, dtypes)
    }
}

/// Whether a kernel that has been prepared can still fail, for the values that it meets.
pub(crate) fn can_fail(program: &Program, instruction: &Instruction) -> bool {
    let first_operand = instruction.operands().first().map(|&value| program.ty(value).dtype());
    instruction.op().can_fail(first_operand)
}
