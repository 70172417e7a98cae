//! Any other device as an accelerator: the simulated one, or one with a back end of the user's. It runs the CPU's kernels,
//! as work over bytes.

#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, OnceLock};

use oarlock_device::sim::Simulator;
use oarlock_device::{Device, Stream, Work};
use oarlock_kernels::{self as kernels, Bytes, Call, Crew, Kernel, Machine};

use super::{Accelerator, FlagCopy, KernelFailure, KernelSet, Launch, Launcher};
use crate::Error;
use crate::base::threads::lock;

pub(super) fn open(device: &Device, machine: Machine) -> Box<dyn Accelerator> {
    Box::new(Portable { machine, is_simulated: Simulator::of(device).is_some() })
}

struct Portable {
    machine: Machine,
    is_simulated: bool,
}

impl Accelerator for Portable {
    fn kernels(&self) -> &dyn KernelSet {
        &self.machine
    }

    fn launcher(&self, _: &Device) -> Result<Box<dyn Launcher>, Error> {
        Ok(Box::new(PortableLauncher { flag: Arc::default() }))
    }

    fn tracks_dead_bytes(&self) -> bool {
        self.is_simulated
    }
}

struct PortableLauncher {
    flag: Arc<Mutex<Option<KernelFailure>>>,
}

/// What runs when a kernel's turn comes.
struct Body {
    kernel: Arc<dyn Kernel>,
    seed: u64,
}

impl Body {
    /// The last of the outputs is the scratch space.
    ///
    /// # Safety
    /// The slices must be what [`Launch::declare`] lists, and have the layouts that the kernel was prepared for.
    unsafe fn run(&self, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<(), kernels::Error> {
        let (scratch, outputs) = outputs.split_last_mut().expect("the scratch space is always declared");
        let inputs: Vec<Bytes> = inputs.iter().map(|input| Bytes::of(input)).collect();
        let results: Vec<Bytes> = outputs.iter_mut().map(|output| Bytes::of_mut(output)).collect();
        // SAFETY: the ranges are borrowed slices, so they are apart, and the caller vouches for their layouts.
        self.kernel.run(&unsafe { Call::new(&inputs, &results, Bytes::of_mut(scratch), Crew::ALONE, self.seed) })
    }
}

impl Launcher for PortableLauncher {
    fn prepare_lanes(&mut self, _: usize) -> Result<(), Error> {
        Ok(())
    }

    unsafe fn work<'a>(&'a self, launch: &'a Launch<'a>) -> Work<'a> {
        let body = Body { kernel: launch.kernel.clone(), seed: launch.seed };
        let instruction = launch.id;
        let flag = self.flag.clone();
        Work::new(launch.instruction.describe(), move |inputs, outputs| {
            // Later kernels would read what the failed one left unwritten.
            if lock(&flag).is_some() {
                return;
            }
            // SAFETY: this method's caller declares the launch's own ranges, and vouches for their layouts.
            if let Err(cause) = unsafe { body.run(inputs, outputs) } {
                lock(&flag).get_or_insert(KernelFailure { instruction, cause });
            }
        })
    }

    fn clear_flag(&mut self, stream: &Stream) -> Result<(), Error> {
        let flag = self.flag.clone();
        Ok(stream.launch(Work::new("clearing the flag", move |_, _| *lock(&flag) = None))?)
    }

    fn read_flag(&self, stream: &Stream) -> Result<Option<KernelFailure>, Error> {
        stream.synchronize()?;
        Ok(lock(&self.flag).clone())
    }

    fn copy_flag(&mut self, stream: &Stream) -> Result<FlagCopy, Error> {
        let flag = self.flag.clone();
        let copy = Arc::new(OnceLock::new());
        let target = copy.clone();
        stream.launch(Work::new("copying the flag", move |_, _| _ = target.set(lock(&flag).clone())))?;
        Ok(Box::new(move || Ok(copy.get().cloned().flatten())))
    }
}
