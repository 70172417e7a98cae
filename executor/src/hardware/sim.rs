//! The simulated device as an accelerator. It runs the CPU's kernels, and is told which bytes each reads and writes.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, Mutex};

use oarlock_device::sim::{Memory, Simulator, Work};
use oarlock_device::{Device, Stream};
use oarlock_kernels::{Bytes, Call, Crew, Machine};

use super::{Accelerator, KernelFailure, KernelSet, Launch, Launcher};
use crate::Error;
use crate::base::threads::lock;

/// The accelerator of a device, if that is simulated.
pub(super) fn open(device: &Device, machine: Machine) -> Option<Box<dyn Accelerator>> {
    Some(Box::new(Simulated { simulator: Simulator::of(device)?, machine }))
}

struct Simulated {
    simulator: Simulator,
    machine: Machine,
}

impl Accelerator for Simulated {
    fn kernels(&self) -> &dyn KernelSet {
        &self.machine
    }

    fn launcher(&self, _: &Device) -> Result<Box<dyn Launcher>, Error> {
        Ok(Box::new(SimLauncher { simulator: self.simulator.clone(), flag: Arc::default() }))
    }
}

struct SimLauncher {
    simulator: Simulator,
    flag: Arc<Mutex<Option<KernelFailure>>>,
}

fn addresses(bytes: Bytes) -> Range<usize> {
    bytes.start.addr()..bytes.start.addr() + bytes.length
}

/// Where the host finds a range of the simulated device's memory.
fn on_host(memory: &mut Memory<'_>, bytes: Bytes) -> Bytes {
    Bytes { start: memory.pointer(addresses(bytes)), length: bytes.length }
}

impl SimLauncher {
    /// The work that runs a kernel, before it has declared its ranges.
    ///
    /// # Safety
    /// What [`Call::new`] asks of its ranges must hold of the device's memory whenever the work runs.
    unsafe fn work(&self, launch: &Launch<'_>) -> Work {
        let &Launch { id, scratch, seed, .. } = launch;
        let kernel = launch.kernel.clone();
        let inputs = launch.inputs.to_vec();
        let outputs = launch.outputs.to_vec();
        let flag = self.flag.clone();
        Work::new(launch.instruction.describe(), move |memory| {
            let mut flag = lock(&flag);
            // Later kernels would read what the failed one left unwritten.
            if flag.is_some() {
                return;
            }
            let inputs: Vec<Bytes> = inputs.iter().map(|&bytes| on_host(memory, bytes)).collect();
            let outputs: Vec<Bytes> = outputs.iter().map(|&bytes| on_host(memory, bytes)).collect();
            // SAFETY: these are the host's addresses of the ranges that this method's contract covers. The simulator
            // has checked that each lies in a live buffer, and runs one kernel at a time.
            let call = unsafe { Call::new(&inputs, &outputs, on_host(memory, scratch), Crew::ALONE, seed) };
            if let Err(cause) = kernel.run(&call) {
                *flag = Some(KernelFailure { instruction: id, cause });
            }
        })
    }
}

impl Launcher for SimLauncher {
    fn prepare_lanes(&mut self, _: usize) -> Result<(), Error> {
        Ok(())
    }

    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<(), String> {
        // SAFETY: the work is queued once, below, and this method's contract holds until it has run.
        let mut work = unsafe { self.work(launch) };
        for &input in launch.inputs {
            work = work.reads(addresses(input));
        }
        if let Some(parts) = launch.written {
            for part in parts {
                work = work.writes(addresses(launch.outputs[0].part(part.start, part.len())));
            }
        } else {
            for &output in launch.outputs {
                work = work.writes(addresses(output));
            }
        }
        work = work.writes(addresses(launch.scratch));
        self.simulator.launch(launch.stream, work).map_err(|cause| cause.to_string())
    }

    fn clear_flag(&mut self, stream: &Stream) -> Result<(), Error> {
        let flag = self.flag.clone();
        Ok(self.simulator.launch(stream, Work::new("clearing the flag", move |_| *lock(&flag) = None))?)
    }

    fn read_flag(&self, stream: &Stream) -> Result<Option<KernelFailure>, Error> {
        stream.synchronize()?;
        Ok(lock(&self.flag).clone())
    }
}
