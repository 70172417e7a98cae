//! Queues one kernel on a device's stream, and later says whether any has failed.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, Mutex};

use oarlock_device::sim::{Simulator, Work};
use oarlock_device::{Buffer, Device, Stream};
use oarlock_ir::{InstructionId, Program};
use oarlock_kernels::{Bytes, Call, Crew, cuda};
use slotmap::{Key, KeyData};

use crate::base::threads::lock;
use crate::compile::accelerator::Accelerator;
use crate::specialize::Specialization;
use crate::{Error, ErrorKind};

type Failure = (InstructionId, oarlock_kernels::Error);

/// What one context keeps for launching. Kernels note the first failure in a flag, which stays set until it is cleared.
pub(super) enum Launcher {
    Sim { simulator: Simulator, flag: Arc<Mutex<Option<Failure>>> },
    Cuda { handles: Vec<cuda::Handles>, flag: Buffer },
}

fn addresses(bytes: Bytes) -> Range<usize> {
    bytes.start.addr()..bytes.start.addr() + bytes.length
}

/// Runs a step on `ranges`, which are its inputs, its outputs and its scratch space.
///
/// # Safety
/// As for [`Call::new`].
unsafe fn call<'a>(ranges: &'a [Bytes], inputs: usize, seed: u64) -> Call<'a> {
    let (scratch, rest) = ranges.split_last().expect("every step has scratch space");
    // SAFETY: passed on to the caller.
    unsafe { Call::new(&rest[..inputs], &rest[inputs..], *scratch, Crew::ALONE, seed) }
}

impl Launcher {
    pub fn new(accelerator: &Accelerator, device: &Device) -> Result<Self, Error> {
        Ok(match accelerator {
            Accelerator::Sim(simulator) => Self::Sim { simulator: simulator.clone(), flag: Arc::default() },
            Accelerator::Cuda(_) => Self::Cuda { handles: Vec::new(), flag: device.allocate(cuda::FLAG_BYTES)? },
        })
    }

    /// Gets ready to launch on this many lanes.
    pub fn prepare(&mut self, accelerator: &Accelerator, lanes: usize) -> Result<(), Error> {
        if let (Self::Cuda { handles, .. }, Some(gpu)) = (self, accelerator.gpu()) {
            for _ in handles.len()..lanes {
                handles.push(gpu.handles().map_err(|cause| Error::new(ErrorKind::Device, cause))?);
            }
        }
        Ok(())
    }

    /// `ranges` are the whole plan's, as addresses on the device.
    pub fn launch(
        &self,
        (program, plan, index): (&Program, &Specialization, usize),
        ranges: &[Bytes],
        stream: &Stream,
        seed: u64,
    ) -> Result<(), Error> {
        let (step, detail) = (&plan.steps[index], &plan.details[index]);
        let (ranges, id) = (&ranges[step.first..][..=step.inputs + step.outputs], detail.instruction);
        let failed = |cause: &dyn std::fmt::Display| {
            Error::new(ErrorKind::Device, format!("cannot queue {}\n  {cause}", program.instruction(id).describe()))
        };
        match self {
            Self::Cuda { handles, flag } => {
                let (stream, handles) = (stream.as_raw(), &handles[detail.lane]);
                let launch = cuda::Launch { stream, handles, flag: flag.address(), tag: id.data().as_ffi() };
                // SAFETY: the guards held, so each range has the layout that the kernel was prepared for. The memory
                // plan and the events keep what a step writes apart from everything that is live beside it.
                let call = unsafe { call(ranges, step.inputs, seed).on_gpu(&launch) };
                step.kernel.run(&call).map_err(|cause| failed(&cause))
            }
            Self::Sim { simulator, flag } => {
                let (steps, flag, on_device) = (plan.steps.clone(), flag.clone(), ranges.to_vec());
                let work = Work::new(program.instruction(id).describe(), move |memory| {
                    let mut flag = lock(&flag);
                    // Later kernels would read what the failed one left unwritten.
                    if flag.is_none() {
                        let on_host = |&bytes: &Bytes| Bytes { start: memory.pointer(addresses(bytes)), ..bytes };
                        let ranges: Vec<_> = on_device.iter().map(on_host).collect();
                        // SAFETY: as above. The simulator has checked the ranges too, and runs one kernel at a time.
                        let call = unsafe { call(&ranges, steps[index].inputs, seed) };
                        *flag = steps[index].kernel.run(&call).err().map(|cause| (id, cause));
                    }
                });
                let (inputs, rest) = ranges.split_at(step.inputs);
                let work = inputs.iter().copied().map(addresses).fold(work, Work::reads);
                let work = match &detail.written {
                    Some(parts) => {
                        let parts = parts.iter().map(|part| addresses(rest[0].part(part.start, part.len())));
                        parts.chain([addresses(rest[1])]).fold(work, Work::writes)
                    }
                    None => rest.iter().copied().map(addresses).fold(work, Work::writes),
                };
                simulator.launch(stream, work).map_err(|cause| failed(&cause))
            }
        }
    }

    /// Unsets the flag for the work that is queued from now on.
    pub fn clear(&mut self, stream: &Stream) -> Result<(), Error> {
        match self {
            Self::Cuda { flag, .. } => stream.upload(&[0; cuda::FLAG_BYTES], flag, 0)?,
            Self::Sim { simulator, flag } => {
                let flag = flag.clone();
                let unset = Work::new("clearing the flag", move |_| *lock(&flag) = None);
                simulator.launch(stream, unset)?
            }
        }
        Ok(())
    }

    /// Waits for the stream's work, and gives the failure that the flag holds.
    pub fn check(&self, program: &Program, stream: &Stream) -> Result<(), Error> {
        let failure = match self {
            Self::Cuda { flag, .. } => {
                let mut bytes = [0; cuda::FLAG_BYTES];
                stream.download(flag, 0, &mut bytes)?;
                cuda::read_flag(&bytes).map(|(tag, cause)| (KeyData::from_ffi(tag).into(), cause))
            }
            Self::Sim { flag, .. } => {
                stream.synchronize()?;
                lock(flag).clone()
            }
        };
        failure.map_or(Ok(()), |(id, cause)| Err(Error::in_instruction(program.instruction(id), cause)))
    }
}
