//! The CPU as a back end. It does each piece of work on the thread that queues it, so its streams are always idle.
//!
//! Its copies and fills do not go through a launch, so that they allocate nothing.

#![allow(unsafe_code)]

use crate::{Backend, Error, Launch, Place, Slice, SliceMut};

pub(crate) struct Cpu;

// SAFETY: all work has ended when the call that queues it returns, and the buffers are the heap's.
unsafe impl Backend for Cpu {
    type Stream = ();
    type Event = ();

    fn place(&self) -> Place {
        Place::Cpu
    }

    fn create_stream(&self, _: u64) -> Result<(), Error> {
        Ok(())
    }

    fn launch(&self, (): &(), launch: Launch<'_>) -> Result<(), Error> {
        launch.into_job()?.try_run()
    }

    fn record(&self, (): &()) -> Result<(), Error> {
        Ok(())
    }

    fn wait(&self, (): &(), (): &()) -> Result<(), Error> {
        Ok(())
    }

    fn is_complete(&self, (): &()) -> bool {
        true
    }

    fn synchronize(&self, (): &()) -> Result<(), Error> {
        Ok(())
    }

    fn is_idle(&self, (): &()) -> bool {
        true
    }

    unsafe fn borrow_stream(&self, _: usize, _: u64) -> Option<()> {
        Some(())
    }

    unsafe fn upload(&self, (): &(), bytes: &[u8], target: SliceMut<'_>) -> Result<(), Error> {
        copy(bytes.into(), target);
        Ok(())
    }

    unsafe fn download(&self, (): &(), source: Slice<'_>, bytes: &mut [u8]) -> Result<(), Error> {
        copy(source, bytes.into());
        Ok(())
    }

    unsafe fn copy(&self, (): &(), source: Slice<'_>, target: SliceMut<'_>) -> Result<(), Error> {
        copy(source, target);
        Ok(())
    }

    unsafe fn fill(&self, (): &(), target: SliceMut<'_>, value: u8) -> Result<(), Error> {
        let _claim = target.device().shared().ranges.lock(target.claim());
        // SAFETY: the caller has checked that the target is the host's memory, and the claim keeps others off it.
        unsafe { target.host_pointer().write_bytes(value, target.len()) };
        Ok(())
    }
}

/// Copies between two slices of the host's memory that have one length. They may overlap.
pub(crate) fn copy(source: Slice<'_>, target: SliceMut<'_>) {
    assert!(source.device().is_host() && target.device().is_host() && source.len() == target.len());
    let _claim = target.device().shared().ranges.lock(source.claim().into_iter().chain(target.claim()));
    // SAFETY: both slices are borrowed memory of the host, and the claim keeps other threads' work off them.
    unsafe { std::ptr::copy(source.host_pointer(), target.host_pointer(), source.len()) };
}
