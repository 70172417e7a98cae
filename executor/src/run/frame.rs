//! The values that a call, a branch or a loop trip holds between sections.

#![allow(unsafe_code)]

use std::sync::Arc;

use index_vec::IndexSlice;
use oarlock_device::Stream;
use oarlock_ir::DType;
use oarlock_kernels::Bytes;

use super::sequence::{Item, Sequence};
use crate::compile::{CacheId, SlotId};
use crate::front::tensor::Shaped;
use crate::hardware::Side;
use crate::memory::{End, Fence, Lease, RunEnd, TensorBuffer, Verdicts};
use crate::specialize::Argument;
use crate::{DeviceTensor, Error, Tensor, TensorView};

/// Places for values, such as a region's results. Such lists are [kept](super::Workspace::take_values) between runs.
pub(crate) type Values = Vec<Option<FrameValue>>;

/// The [`Values`] of one region, by slot.
pub(crate) type Frame = IndexSlice<SlotId, [Option<FrameValue>]>;

/// What is in a place that compiling has shown to be filled.
pub(crate) fn filled<T>(place: Option<T>) -> T {
    place.expect("a slot is filled before it is read")
}

/// A dense tensor in a frame, with a copy of its elements on either side or on both. It has neither if it is empty, or
/// only its shape is wanted.
///
/// A copy owns a pooled buffer, or borrows from something that outlives the frame: the caller's inputs, the weights, or
/// a slot of an enclosing frame, which is released only after the section that lends it. It may also borrow from what it
/// [shares](Shared).
///
/// The first rows of a cache are a value too. It has no copy until something needs one that is dense.
///
/// A sequence is a value too. As a tensor, it looks like an empty vector.
pub(crate) struct FrameValue {
    pub shaped: Shaped,
    host: Stored,
    /// Boxed, so that a value is small where there is no device.
    device: Option<Box<DeviceCopy>>,
    shared: Option<Shared>,
}

/// What a value keeps alive together with others.
#[derive(Clone)]
pub(super) enum Shared {
    /// The sequence that the value is.
    Sequence(Sequence),
    /// The item of a sequence whose elements it borrows.
    Item(Arc<Item>),
    /// A tensor that was made of an input, and whose elements it borrows.
    Tensor { _storage: Arc<TensorBuffer> },
    /// The run's cache whose first rows the value is.
    Cache(CacheId),
}

/// The elements on one side.
struct Stored {
    bytes: Bytes,
    owner: Option<Lease>,
    /// Whether they are borrowed from the caller or from the weights.
    outlives_the_run: bool,
}

impl Stored {
    const NOTHING: Self = Self::borrowed(Bytes::EMPTY);

    const fn borrowed(bytes: Bytes) -> Self {
        Self { bytes, owner: None, outlives_the_run: false }
    }
}

/// A copy on the device. Work that uses it may still be queued when it is dropped, so no other stream gets the memory before
/// the run's end.
struct DeviceCopy {
    stored: Stored,
    /// The caller's tensor, if that is what is borrowed.
    lender: Option<Arc<TensorBuffer>>,
    /// The end of the run, if it has an owner or a lender.
    end: Option<End>,
}

impl DeviceCopy {
    fn borrowed(bytes: Bytes) -> Box<Self> {
        Box::new(Self { stored: Stored::borrowed(bytes), lender: None, end: None })
    }
}

impl Drop for DeviceCopy {
    fn drop(&mut self) {
        let Some(end) = self.end.take() else { return };
        if let Some(lease) = &mut self.stored.owner {
            let addresses = lease.addresses();
            lease.set_fence(end.stream_id(), Fence { end, addresses });
        } else if let Some(lender) = &self.lender {
            lender.note_use_until(end);
        }
    }
}

fn at_address(address: usize, length: usize) -> Bytes {
    Bytes { start: std::ptr::with_exposed_provenance_mut(address), length }
}

impl FrameValue {
    /// A shape, with no copy on either side.
    pub(super) fn without_elements(shaped: Shaped) -> Self {
        Self { shaped, host: Stored::NOTHING, device: None, shared: None }
    }

    /// Borrows bytes of the host that outlive the frame.
    pub(super) fn over(shaped: Shaped, bytes: Bytes) -> Self {
        Self { shaped, host: Stored::borrowed(bytes), device: None, shared: None }
    }

    /// Borrows bytes of the host that outlive the whole run, so that a sequence can hold them without a copy.
    pub fn lasting(shaped: Shaped, bytes: Bytes) -> Self {
        Self { shaped, host: Stored { bytes, owner: None, outlives_the_run: true }, device: None, shared: None }
    }

    /// Borrows bytes of either side that outlive the frame.
    pub(super) fn over_side(shaped: Shaped, side: Side, bytes: Bytes) -> Self {
        if side == Side::Host {
            return Self::over(shaped, bytes);
        }
        Self { shaped, host: Stored::NOTHING, device: Some(DeviceCopy::borrowed(bytes)), shared: None }
    }

    /// The first rows of one of the run's caches.
    pub(super) fn of_cache(shaped: Shaped, cache: CacheId) -> Self {
        Self::without_elements(shaped).sharing(Shared::Cache(cache))
    }

    /// The cache whose first rows it is, if any.
    pub fn cache(&self) -> Option<CacheId> {
        if let Some(Shared::Cache(cache)) = self.shared { Some(cache) } else { None }
    }

    pub(super) fn of_sequence(dtype: DType, sequence: Sequence) -> Self {
        Self::without_elements(Shaped { dtype, shape: [0][..].into() }).sharing(Shared::Sequence(sequence))
    }

    /// The value, which from now on keeps something alive.
    pub(super) fn sharing(self, shared: Shared) -> Self {
        Self { shared: Some(shared), ..self }
    }

    pub(super) fn shared(&self) -> Option<&Shared> {
        self.shared.as_ref()
    }

    pub(super) fn is_sequence(&self) -> bool {
        matches!(self.shared, Some(Shared::Sequence(_)))
    }

    /// The sequence that its type has shown it to be.
    pub(super) fn into_sequence(self) -> Sequence {
        let Some(Shared::Sequence(sequence)) = self.shared else { unreachable!("the value is a sequence") };
        sequence
    }

    /// Whether the host's copy is [lasting](Self::lasting).
    pub(super) fn outlives_the_run(&self) -> bool {
        self.host.outlives_the_run
    }

    /// Borrows an input.
    ///
    /// # Safety
    /// The tensor's bytes must stay borrowed until the value, and all others of its run, have been dropped.
    pub unsafe fn input(tensor: TensorView<'_>) -> Self {
        Self::lasting(Shaped { dtype: tensor.dtype, shape: tensor.shape }, Bytes::of(tensor.bytes))
    }

    /// Holds a tensor that was made of an input. Like the input, it is no part of the pool or of the budget.
    pub fn of_tensor(tensor: Tensor) -> Self {
        let value =
            Self::over(Shaped { dtype: tensor.dtype(), shape: tensor.shape().into() }, Bytes::of(tensor.bytes()));
        value.sharing(Shared::Tensor { _storage: tensor.0.storage })
    }

    /// Borrows an input that is on the stream's device, once it is ready.
    pub fn device_input(tensor: &DeviceTensor, stream: &Stream, end: &RunEnd) -> Result<Self, Error> {
        let shaped = Shaped { dtype: tensor.dtype, shape: tensor.shape.clone() };
        stream.wait(tensor.ready())?;
        let stored = Stored::borrowed(at_address(tensor.storage.buffer().address(), shaped.byte_count()));
        let device = Box::new(DeviceCopy { stored, lender: Some(tensor.storage.clone()), end: Some(end.share()) });
        Ok(Self { shaped, host: Stored::NOTHING, device: Some(device), shared: None })
    }

    /// Makes the first `length` bytes of a lease its copy on one side.
    pub(super) fn own(&mut self, side: Side, mut lease: Lease, length: usize, end: &RunEnd) {
        let bytes = match lease.host_bytes_mut() {
            Some(all) => Bytes::of_mut(&mut all[..length]),
            None => at_address(lease.address(), length),
        };
        let stored = Stored { bytes, owner: Some(lease), outlives_the_run: false };
        match side {
            Side::Host => self.host = stored,
            Side::Device => self.device = Some(Box::new(DeviceCopy { stored, lender: None, end: Some(end.share()) })),
        }
    }

    /// Another value with the same copies, which it does not own.
    pub(super) fn borrowed(&self) -> Self {
        let device = self.device.as_ref().map(|own| DeviceCopy::borrowed(own.stored.bytes));
        let host = Stored { owner: None, ..self.host };
        Self { shaped: self.shaped.clone(), host, device, shared: self.shared.clone() }
    }

    /// Another value that borrows the elements from an offset in bytes on, under a shape of its own.
    pub(super) fn part(&self, offset: usize, shaped: Shaped) -> Self {
        let length = shaped.byte_count();
        let mut part = Self { shaped, ..self.borrowed() };
        part.shared.take_if(|shared| matches!(shared, Shared::Cache(_)));
        for stored in std::iter::once(&mut part.host).chain(part.device.as_mut().map(|device| &mut device.stored)) {
            if stored.bytes.length > 0 {
                stored.bytes = stored.bytes.part(offset, length);
            }
        }
        part
    }

    pub(super) fn drop_copy(&mut self, side: Side) {
        match side {
            Side::Host => self.host = Stored::NOTHING,
            Side::Device => self.device = None,
        }
    }

    /// Whether the value has elements, and no copy of them on this side.
    #[inline]
    pub(super) fn must_be_brought_to(&self, side: Side) -> bool {
        match self.nearest_copy(side) {
            Some(nearest) => nearest != side,
            None => self.cache().is_some() && self.shaped.byte_count() > 0,
        }
    }

    /// If the value owns a copy, it lets go of any that it only borrows, and can then outlive its frame. This says
    /// whether it does own one, or is a sequence, which never borrows from a frame.
    pub(super) fn make_independent(&mut self) -> bool {
        if self.is_sequence() {
            return true;
        }
        if Side::BOTH.iter().all(|&side| self.owned_bytes(side) == 0) {
            return false;
        }
        for side in Side::BOTH {
            if self.owned_bytes(side) == 0 {
                self.drop_copy(side);
            }
        }
        self.shared = None;
        true
    }

    fn stored(&self, side: Side) -> Option<&Stored> {
        match side {
            Side::Host => Some(&self.host),
            Side::Device => self.device.as_ref().map(|device| &device.stored),
        }
    }

    /// Its copy on one side, which is empty if there is none.
    pub(super) fn bytes(&self, side: Side) -> Bytes {
        self.stored(side).map_or(Bytes::EMPTY, |stored| stored.bytes)
    }

    pub(super) fn owned_bytes(&self, side: Side) -> usize {
        match self.stored(side) {
            Some(Stored { bytes, owner: Some(_), .. }) => bytes.length,
            _ => 0,
        }
    }

    /// The side to copy it from: `preferred` if it has a copy there, and none if it has no elements.
    pub(super) fn nearest_copy(&self, preferred: Side) -> Option<Side> {
        [preferred, Side::Host, Side::Device].into_iter().find(|&side| self.bytes(side).length > 0)
    }

    /// The bytes of the host's copy.
    pub(super) fn host_bytes(&self) -> &[u8] {
        // SAFETY: the bytes are owned, or outlive the frame. Kernels write them only before anything reads them.
        unsafe { std::slice::from_raw_parts(self.host.bytes.start, self.host.bytes.length) }
    }

    /// The bytes of the host's copy, if it owns one, and otherwise none.
    pub(super) fn host_bytes_mut(&mut self) -> &mut [u8] {
        let all = self.host.owner.as_mut().and_then(|lease| lease.host_bytes_mut());
        all.map_or(&mut [], |all| &mut all[..self.host.bytes.length])
    }

    /// The host's copy as a tensor.
    pub fn view(&self) -> TensorView<'_> {
        TensorView { dtype: self.shaped.dtype, shape: self.shaped.shape.clone(), bytes: self.host_bytes() }
    }

    pub(super) fn argument(&self) -> Argument<'_> {
        Argument { shaped: &self.shaped, host_bytes: self.host_bytes() }
    }

    /// The verdicts on the runs that made it, if it is an input on the device that has any.
    pub fn verdicts(&self) -> Option<&Verdicts> {
        self.device.as_ref()?.lender.as_ref()?.verdicts()
    }

    /// Takes one side's buffer away, as a result. Whoever gets the device's must record the stream.
    pub(super) fn take_lease(&mut self, side: Side) -> Option<Lease> {
        match side {
            Side::Host => std::mem::replace(&mut self.host, Stored::NOTHING).owner,
            Side::Device => self.device.take()?.stored.owner.take(),
        }
    }
}
