//! A plan's ranges of memory, as streams take them.

#![allow(unsafe_code)]

use oarlock_device::{Device, Slice, SliceMut};
use oarlock_kernels::Bytes;

/// A range for queued work to read.
///
/// # Safety
/// It must be the device's memory until that work has ended, and nothing unordered may write it.
pub(crate) unsafe fn readable(device: &Device, bytes: Bytes) -> Slice<'_> {
    // SAFETY: the caller vouches for the range, and the executor's memory on the host is always initialised.
    unsafe { Slice::from_raw(device, bytes.start.expose_provenance(), bytes.length) }
}

/// A range for queued work to write.
///
/// # Safety
/// It must be writable memory of the device until that work has ended, and nothing unordered may use it.
pub(crate) unsafe fn writable(device: &Device, bytes: Bytes) -> SliceMut<'_> {
    // SAFETY: the caller vouches for the range, and the executor's memory on the host is always initialised.
    unsafe { SliceMut::from_raw(device, bytes.start.expose_provenance(), bytes.length) }
}
