//! Borrowed ranges of a device's memory, which is how work names the bytes that it reads and writes.

#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Bound, Deref, Range, RangeBounds};
use std::sync::Arc;

use crate::buffer::Allocation;
use crate::range_lock::Claim;
use crate::{Buffer, Device, Error};

/// Bytes of a device that work may read: a [part of a buffer](Buffer::slice), all of a `&Buffer`, or the host's own
/// `&[u8]`.
#[derive(Clone, Copy)]
pub struct Slice<'a> {
    device: &'a Device,
    address: usize,
    length: usize,
    /// What work that runs later keeps alive, if the bytes are a buffer's.
    allocation: Option<&'a Arc<Allocation>>,
    /// Whether safe code could have another thread's work write the bytes meanwhile.
    must_be_claimed: bool,
}

/// Bytes of a device that work may read and write: a [part of a buffer](Buffer::slice_mut), all of a `&mut Buffer`, or
/// the host's own `&mut [u8]`.
///
/// Like a `&Cell`, it can be copied and cut up freely. So one arena can give a piece of work all its inputs and outputs,
/// and can serve several threads. Work that touches the same bytes must still be ordered, by a stream or an event. If
/// it is not, the bytes get one of the possible results, and the [simulated device](crate::sim) reports a race.
#[derive(Clone, Copy, Debug)]
pub struct SliceMut<'a>(Slice<'a>);

/// The offsets that `range` stands for, if they lie within `size` bytes.
fn resolve(range: impl RangeBounds<usize>, size: usize) -> Result<Range<usize>, Error> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => size,
    };
    if start > end || end > size {
        return Err(Error::OutOfRange { offset: start, length: end.saturating_sub(start), size });
    }
    Ok(start..end)
}

impl<'a> Slice<'a> {
    /// Names memory by its address, for a runtime that has planned its own.
    ///
    /// # Safety
    /// The bytes must be memory of `device` until all work that is given the slice has ended. Nothing may write them
    /// meanwhile, unless it is ordered before or after that work. In the host's memory they must be initialised, and
    /// the address must have exposed provenance.
    pub unsafe fn from_raw(device: &'a Device, address: usize, length: usize) -> Self {
        Self { device, address, length, allocation: None, must_be_claimed: false }
    }

    /// A part of it, by offsets.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self, Error> {
        let offsets = resolve(range, self.length)?;
        Ok(Self { address: self.address + offsets.start, length: offsets.len(), ..self })
    }

    /// The `length` bytes at `offset`.
    pub(crate) fn at(self, offset: usize, length: usize) -> Result<Self, Error> {
        let end = offset.checked_add(length).ok_or(Error::OutOfRange { offset, length, size: self.length })?;
        self.slice(offset..end)
    }

    /// The device whose memory it is.
    pub fn device(&self) -> &'a Device {
        self.device
    }

    /// Where its first byte is, as its device's kernels see it.
    pub fn address(&self) -> usize {
        self.address
    }

    /// Where all its bytes are, as its device's kernels see them.
    pub fn addresses(&self) -> Range<usize> {
        self.address..self.address + self.length
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    pub(crate) fn allocation(&self) -> Option<&'a Arc<Allocation>> {
        self.allocation
    }

    /// Its first byte, if it is in the host's memory.
    pub(crate) fn host_pointer(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    /// What a thread must hold while it reads the bytes.
    pub(crate) fn claim(&self) -> Option<Claim> {
        self.must_be_claimed.then(|| Claim { addresses: self.addresses(), writes: false })
    }
}

impl<'a> SliceMut<'a> {
    /// Names memory by its address, for a runtime that has planned its own.
    ///
    /// # Safety
    /// The bytes must be writable memory of `device` until all work that is given the slice has ended. Nothing else may
    /// use them meanwhile, unless it is ordered before or after that work. In the host's memory they must be
    /// initialised, and the address must have exposed provenance.
    pub unsafe fn from_raw(device: &'a Device, address: usize, length: usize) -> Self {
        // SAFETY: this function asks all that `Slice::from_raw` does.
        Self(unsafe { Slice::from_raw(device, address, length) })
    }

    /// A part of it, by offsets.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self, Error> {
        self.0.slice(range).map(Self)
    }

    /// The `length` bytes at `offset`.
    pub(crate) fn at(self, offset: usize, length: usize) -> Result<Self, Error> {
        self.0.at(offset, length).map(Self)
    }

    /// What a thread must hold while it writes the bytes.
    pub(crate) fn claim(&self) -> Option<Claim> {
        self.0.claim().map(|claim| Claim { writes: true, ..claim })
    }
}

impl<'a> Deref for SliceMut<'a> {
    type Target = Slice<'a>;

    fn deref(&self) -> &Slice<'a> {
        &self.0
    }
}

impl<'a> From<SliceMut<'a>> for Slice<'a> {
    fn from(slice: SliceMut<'a>) -> Self {
        slice.0
    }
}

impl<'a> From<&'a Buffer> for Slice<'a> {
    fn from(buffer: &'a Buffer) -> Self {
        Self {
            device: buffer.device(),
            address: buffer.address(),
            length: buffer.len(),
            allocation: Some(buffer.allocation()),
            must_be_claimed: true,
        }
    }
}

impl<'a> From<&'a mut Buffer> for SliceMut<'a> {
    fn from(buffer: &'a mut Buffer) -> Self {
        Self(Slice::from(&*buffer))
    }
}

// The CPU's work ends within the call that queues it, and so within these two borrows. Other devices take such a slice
// only as one end of a transfer, which has done with it when it returns.
impl<'a> From<&'a [u8]> for Slice<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        let address = bytes.as_ptr().expose_provenance();
        Self { device: Device::host(), address, length: bytes.len(), allocation: None, must_be_claimed: false }
    }
}

impl<'a> From<&'a mut [u8]> for SliceMut<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        let address = bytes.as_mut_ptr().expose_provenance();
        Self(Slice { device: Device::host(), address, length: bytes.len(), allocation: None, must_be_claimed: true })
    }
}

impl fmt::Debug for Slice<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Slice({} bytes at {:#x} on {})", self.length, self.address, self.device.place())
    }
}
