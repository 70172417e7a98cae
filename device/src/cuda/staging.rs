//! Copies between a GPU and ordinary memory, through slots of page-locked memory.
//!
//! The driver may make the host wait for the stream before it copies pageable memory. From a slot, a copy is only queued. A
//! large one is cut into pieces, so that the host fills or empties one slot while the GPU works on another.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{Cuda, CudaEvent, CudaStream};
use crate::{Backend, Error, Slice, SliceMut};

struct Slot {
    address: usize,
    /// The end of its last copy.
    copied: Option<CudaEvent>,
}

impl Slot {
    fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    /// Blocks until its last copy has ended.
    fn settle(&mut self, cuda: &Cuda) -> Result<(), Error> {
        let Some(copied) = self.copied.take() else { return Ok(()) };
        let outcome = cuda.synchronize(&copied);
        cuda.destroy_event(&copied);
        outcome
    }
}

/// The slots of one size that no thread has in hand, the longest unused first.
struct Ring {
    slot_bytes: usize,
    /// With so many copies queued, the host waits for the oldest rather than lock more memory.
    most_slots: usize,
    slots: Mutex<VecDeque<Slot>>,
}

impl Ring {
    fn slots(&self) -> MutexGuard<'_, VecDeque<Slot>> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A slot that no copy is using.
    fn take<'a>(&'a self, cuda: &'a Cuda) -> Result<Taken<'a>, Error> {
        let is_free = |slot: &Slot| slot.copied.as_ref().is_none_or(|copied| cuda.is_complete(copied));
        let mut slots = self.slots();
        let position = if slots.len() < self.most_slots {
            slots.front().is_some_and(is_free).then_some(0)
        } else {
            Some(slots.iter().position(is_free).unwrap_or(0))
        };
        let reused = position.and_then(|position| slots.remove(position));
        drop(slots);
        let slot = match reused {
            Some(slot) => slot,
            None => Slot { address: cuda.allocate_pinned(self.slot_bytes)?.expect("a GPU locks memory"), copied: None },
        };
        let mut taken = Taken { ring: self, slot };
        taken.slot.settle(cuda)?;
        Ok(taken)
    }
}

/// A slot in one thread's hands, which goes back to its ring when this is dropped.
struct Taken<'a> {
    ring: &'a Ring,
    slot: Slot,
}

impl Drop for Taken<'_> {
    fn drop(&mut self) {
        self.ring.slots().push_back(Slot { address: self.slot.address, copied: self.slot.copied.take() });
    }
}

/// The sizes are judgements, and have not been timed: most copies are a few numbers, and the rest are long.
pub(super) struct Staging {
    small: Ring,
    large: Ring,
}

impl Staging {
    pub fn new() -> Self {
        let ring = |slot_bytes, most_slots| Ring { slot_bytes, most_slots, slots: Mutex::default() };
        Self { small: ring(16 << 10, 256), large: ring(1 << 20, 32) }
    }

    fn ring_for(&self, bytes: usize) -> &Ring {
        if bytes <= self.small.slot_bytes { &self.small } else { &self.large }
    }

    /// # Safety
    /// As for [`Backend::upload`].
    pub unsafe fn upload(
        &self,
        cuda: &Cuda,
        stream: &CudaStream,
        bytes: &[u8],
        target: SliceMut<'_>,
    ) -> Result<(), Error> {
        let ring = self.ring_for(bytes.len());
        for (number, piece) in bytes.chunks(ring.slot_bytes).enumerate() {
            let target = target.at(number * ring.slot_bytes, piece.len())?;
            let mut taken = ring.take(cuda)?;
            // SAFETY: the slot is free and long enough, and is not written again before the event that follows.
            unsafe {
                taken.slot.start().copy_from_nonoverlapping(piece.as_ptr(), piece.len());
                cuda.upload_pinned(stream, taken.slot.start(), target)?;
            }
            taken.slot.copied = Some(cuda.record(stream)?);
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Backend::download`].
    pub unsafe fn download(
        &self,
        cuda: &Cuda,
        stream: &CudaStream,
        source: Slice<'_>,
        bytes: &mut [u8],
    ) -> Result<(), Error> {
        let ring = self.ring_for(bytes.len());
        let empty = |(mut taken, piece): (Taken<'_>, &mut [u8])| {
            taken.slot.settle(cuda)?;
            // SAFETY: the copy of this piece into the slot has ended.
            unsafe { taken.slot.start().copy_to_nonoverlapping(piece.as_mut_ptr(), piece.len()) };
            Ok(())
        };
        let mut arriving = None;
        for (number, piece) in bytes.chunks_mut(ring.slot_bytes).enumerate() {
            let source = source.at(number * ring.slot_bytes, piece.len())?;
            let mut taken = ring.take(cuda)?;
            // SAFETY: the slot is free and long enough, and is not used again before the event that follows.
            unsafe { cuda.download_pinned(stream, source, taken.slot.start()) }?;
            taken.slot.copied = Some(cuda.record(stream)?);
            arriving.replace((taken, piece)).map_or(Ok(()), empty)?;
        }
        arriving.map_or(Ok(()), empty)
    }

    /// Waits for the slots' copies, and frees them.
    pub fn free(&self, cuda: &Cuda) {
        for mut slot in self.small.slots().drain(..).chain(self.large.slots().drain(..)) {
            // A copy that has failed has ended too.
            let _ = slot.settle(cuda);
            // SAFETY: this back end allocated the address, and its last copy has ended.
            unsafe { cuda.free_pinned(slot.address) };
        }
    }
}
