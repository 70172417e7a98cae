//! The values that a call, a branch or a loop trip holds between segments.

#![allow(unsafe_code)]

use std::sync::Arc;

use oarlock_device::{Address, Stream};
use oarlock_kernels::Bytes;

use crate::compile::accelerator::Side;
use crate::memory::{Block, Fence, Lease};
use crate::specialize::Shaped;
use crate::{DeviceTensor, TensorView};

/// A slot for each value that crosses between a region's pieces.
pub(crate) type Frame = Vec<Option<Held>>;

/// A dense tensor in a frame, with a copy of its elements on either side or on both. It has neither if it is empty, or
/// only its shape is wanted.
///
/// A copy owns a pooled buffer, or borrows from something that outlives the frame: the caller's inputs, the weights, or
/// a slot of an enclosing frame, which is released only after the piece that lends it.
pub(crate) struct Held {
    pub shaped: Shaped,
    host: Stored,
    device: Option<Box<Queued>>,
}

struct Stored {
    bytes: Bytes,
    owner: Option<Lease>,
}

impl Stored {
    const NOTHING: Self = Self { bytes: Bytes::EMPTY, owner: None };

    fn owned_bytes(&self) -> usize {
        if self.owner.is_some() { self.bytes.length } else { 0 }
    }
}

/// A copy on the device. Dropping it records the run's stream, behind which alone another may have the memory.
struct Queued {
    stored: Stored,
    /// The caller's tensor, if that is what is borrowed.
    lender: Option<Arc<Block>>,
    stream: Stream,
}

impl Drop for Queued {
    fn drop(&mut self) {
        // Recording fails only on a broken device, where nothing runs any more.
        if let Some(lease) = &mut self.stored.owner {
            let _ = self.stream.record().map(|event| lease.set_fence(self.stream.id(), Fence(event)));
        }
        let _ = self.lender.as_ref().map(|block| block.note_use(&self.stream));
    }
}

fn at_address(address: usize, length: usize) -> Bytes {
    Bytes { start: std::ptr::with_exposed_provenance_mut(address), length }
}

impl Held {
    /// The value in a slot that the plan has filled.
    pub fn at(frame: &[Option<Self>], slot: usize) -> &Self {
        frame[slot].as_ref().expect("a slot is filled before it is read")
    }

    pub fn at_mut(frame: &mut [Option<Self>], slot: usize) -> &mut Self {
        frame[slot].as_mut().expect("a slot is filled before it is read")
    }

    /// Borrows bytes of the host that outlive the frame.
    pub(super) fn over(shaped: Shaped, bytes: Bytes) -> Self {
        Self { shaped, host: Stored { bytes, owner: None }, device: None }
    }

    /// Borrows an input.
    ///
    /// # Safety
    /// The value must be dropped while the tensor's bytes are still borrowed.
    pub unsafe fn input(tensor: TensorView<'_>) -> Self {
        Self::over(Shaped { dtype: tensor.dtype, shape: tensor.shape }, Bytes::of(tensor.bytes))
    }

    /// Borrows an input that is on the stream's device, once it is ready.
    pub fn device_input(tensor: &DeviceTensor, stream: &Stream) -> Result<Self, crate::Error> {
        let shaped = Shaped { dtype: tensor.dtype, shape: tensor.shape.clone() };
        Ok(Self::on_device(shaped, tensor.address_on(stream)?, Some(tensor.block.clone()), stream))
    }

    /// Borrows memory of the stream's device that is ready for it.
    pub fn on_device(shaped: Shaped, address: usize, lender: Option<Arc<Block>>, stream: &Stream) -> Self {
        let stored = Stored { bytes: at_address(address, shaped.byte_count()), owner: None };
        let queued = Queued { stored, lender, stream: stream.clone() };
        Self { shaped, host: Stored::NOTHING, device: Some(Box::new(queued)) }
    }

    /// Makes the first `length` bytes of a lease its copy on one side.
    pub(super) fn own(&mut self, side: Side, mut lease: Lease, length: usize, stream: &Stream) {
        let address = lease.address();
        let bytes = lease.host_bytes_mut().map_or(at_address(address, length), |all| Bytes::of_mut(&mut all[..length]));
        let stored = Stored { bytes, owner: Some(lease) };
        match side {
            Side::Host => self.host = stored,
            Side::Device => self.device = Some(Box::new(Queued { stored, lender: None, stream: stream.clone() })),
        }
    }

    pub(super) fn borrowed(&self) -> Self {
        let device = self.device.as_ref().map(|queued| {
            let stored = Stored { bytes: queued.stored.bytes, owner: None };
            Box::new(Queued { stored, lender: None, stream: queued.stream.clone() })
        });
        Self { device, ..Self::over(self.shaped.clone(), self.host.bytes) }
    }

    pub(super) fn drop_copy(&mut self, side: Side) {
        match side {
            Side::Host => self.host = Stored::NOTHING,
            Side::Device => self.device = None,
        }
    }

    /// Whether it has elements, and they are only on the other side.
    #[inline]
    pub fn is_missing_from(&self, side: Side) -> bool {
        self.nearest(side).is_some_and(|nearest| nearest != side)
    }

    /// Lets go of copies that are only borrowed, so that it can outlive its frame. If it owns none, nothing changes.
    pub(super) fn make_independent(&mut self) -> bool {
        let owns = [Side::Host, Side::Device].map(|side| self.owned_bytes(side) > 0);
        match owns {
            [true, false] => self.drop_copy(Side::Device),
            [false, true] => self.drop_copy(Side::Host),
            _ => {}
        }
        owns != [false; 2]
    }

    fn stored(&self, side: Side) -> Option<&Stored> {
        if side == Side::Host { Some(&self.host) } else { self.device.as_ref().map(|queued| &queued.stored) }
    }

    /// Its copy on one side, which is empty if there is none.
    pub fn bytes(&self, side: Side) -> Bytes {
        self.stored(side).map_or(Bytes::EMPTY, |stored| stored.bytes)
    }

    pub fn owned_bytes(&self, side: Side) -> usize {
        self.stored(side).map_or(0, Stored::owned_bytes)
    }

    /// The side to copy it from: this one if it can be, and none if it has no elements.
    pub fn nearest(&self, side: Side) -> Option<Side> {
        [side, Side::Host, Side::Device].into_iter().find(|&side| self.bytes(side).length > 0)
    }

    pub fn address(&self, side: Side, offset: usize) -> Address {
        let address = self.bytes(side).start.expose_provenance() + offset;
        if side == Side::Host { Address::Host(address) } else { Address::Device(address) }
    }

    /// The host's copy.
    pub fn as_slice(&self) -> &[u8] {
        // SAFETY: the bytes are owned, or outlive the frame. Kernels write them only before anything reads them.
        unsafe { std::slice::from_raw_parts(self.host.bytes.start, self.host.bytes.length) }
    }

    /// The host's copy.
    pub fn view(&self) -> TensorView<'_> {
        TensorView { dtype: self.shaped.dtype, shape: self.shaped.shape.clone(), bytes: self.as_slice() }
    }

    /// Takes one side's buffer away, as a result. Whoever gets the device's must record the stream.
    pub(super) fn take_lease(&mut self, side: Side) -> Option<Lease> {
        match side {
            Side::Host => std::mem::replace(&mut self.host, Stored::NOTHING).owner,
            Side::Device => self.device.take()?.stored.owner.take(),
        }
    }
}
