//! Values outside any segment's plan: their buffers, and the copies that bring them to the side that needs them.

#![allow(unsafe_code)]

use std::sync::Arc;

use oarlock_ir::{Source, Type, ValueId};
use oarlock_kernels::Bytes;

use super::timer::DeviceTimer;
use super::{FrameValue, Run};
use crate::base::error::MemoryUse;
use crate::front::tensor::Shaped;
use crate::hardware::Side;
use crate::memory::{Rows, TensorBuffer, readable, writable};
use crate::{DeviceTensor, Error, Step, Tensor};

impl Run<'_> {
    /// Gives a value room for `capacity` bytes on one side.
    pub(super) fn add_room(&mut self, value: &mut FrameValue, side: Side, capacity: usize) -> Result<(), Error> {
        if capacity == 0 {
            return Ok(());
        }
        let supply = self.supply(side);
        let lease = supply.take_between_segments(capacity, &mut self.workspace.arenas[side]).map_err(|shortage| {
            let needed = (supply.memory.lasting_bytes() + self.owned_bytes[side]).saturating_add(capacity);
            let ty = Type::fixed(value.shaped.dtype, &value.shaped.shape);
            let what = if capacity > value.shaped.byte_count() {
                format!("{ty}, which a loop stacks, with room to grow")
            } else {
                format!("{ty}, which passes between segments")
            };
            supply.memory.refusal(shortage, needed, vec![MemoryUse { bytes: capacity, what }])
        })?;
        value.own(side, lease, capacity, self.end);
        self.owned_bytes[side] += capacity;
        if let Some(inspection) = &mut self.inspection {
            inspection.note_pooled(self.owned_bytes[side]);
        }
        Ok(())
    }

    /// Copies the elements of `source`, from whichever side is nearest, to an offset in the room that `target` owns on
    /// `side`.
    pub(super) fn copy_into(
        &mut self,
        source: &FrameValue,
        target: &mut FrameValue,
        side: Side,
        offset: usize,
    ) -> Result<(), Error> {
        let length = source.shaped.byte_count();
        if length == 0 || (source.nearest_copy(side).is_none() && source.cache().is_none()) {
            return Ok(());
        }
        assert!(offset + length <= target.owned_bytes(side), "a copy does not fit");
        // SAFETY: the target owns that room and is borrowed alone, and the room is not reused before the stream gets there.
        unsafe { self.copy_to(source, side, target.bytes(side).part(offset, length)) }
    }

    /// Copies the elements of `source`, from whichever side is nearest, densely.
    ///
    /// # Safety
    /// `target` must be memory of `side` that is as long as the elements, and that nothing else uses until the stream gets there.
    pub(super) unsafe fn copy_to(&mut self, source: &FrameValue, side: Side, target: Bytes) -> Result<(), Error> {
        if target.length == 0 {
            return Ok(());
        }
        let hardware = &self.runtime.planner.hardware;
        let nearest = source.nearest_copy(side);
        if nearest.unwrap_or(hardware.home()) == Side::Device && side == Side::Host {
            // The host must not act on what a failed kernel has left.
            self.check_device()?;
        }
        let Some(source_side) = nearest else {
            let prefix = self.caches.prefix(source.cache().expect("a value with no copy is in a cache"));
            let Shaped { dtype, shape } = &source.shaped;
            let axis = prefix.layout().axis;
            let target = Rows::new(hardware.device_of(side), target, *dtype, shape, axis);
            // SAFETY: the value is some first rows of the run's prefix, and the caller vouches for the target.
            return Ok(unsafe { target.copy_from(&prefix.rows(), shape[axis], self.stream) }?);
        };
        // SAFETY: the source holds that many bytes, and the device's memory is not reused before the stream gets there.
        let source =
            unsafe { readable(hardware.device_of(source_side), source.bytes(source_side).part(0, target.length)) };
        // SAFETY: the caller vouches for the target.
        let target = unsafe { writable(hardware.device_of(side), target) };
        Ok(self.stream.transfer(source, target)?)
    }

    /// A copy of a value on one side, with room for `capacity` bytes.
    pub(super) fn copy_with_room(
        &mut self,
        value: &FrameValue,
        side: Side,
        capacity: usize,
    ) -> Result<FrameValue, Error> {
        let mut copy = FrameValue::without_elements(value.shaped.clone());
        self.add_room(&mut copy, side, capacity)?;
        self.copy_into(value, &mut copy, side, 0)?;
        Ok(copy)
    }

    /// A copy that owns its elements. It stays on the device if the value is there. A sequence shares its items.
    pub(super) fn duplicate(&mut self, value: &FrameValue) -> Result<FrameValue, Error> {
        if value.is_sequence() {
            return Ok(value.borrowed());
        }
        match value.nearest_copy(Side::Device) {
            Some(side) => self.copy_with_room(value, side, value.shaped.byte_count()),
            None if value.cache().is_some() => {
                self.copy_with_room(value, self.runtime.planner.hardware.home(), value.shaped.byte_count())
            }
            None => Ok(FrameValue::without_elements(value.shaped.clone())),
        }
    }

    /// Makes sure that a value's elements, if it has any, are on one side. `id` names it in reports.
    #[inline]
    pub fn bring(&mut self, value: &mut FrameValue, id: ValueId, side: Side) -> Result<(), Error> {
        if !value.must_be_brought_to(side) {
            return Ok(());
        }
        self.add_room(value, side, value.shaped.byte_count())?;
        self.transfer(value, id, side)
    }

    /// Fills the room that a value has been given on one side, from its copy on the other.
    pub(super) fn transfer(&mut self, value: &mut FrameValue, id: ValueId, side: Side) -> Result<(), Error> {
        let mut source = value.borrowed();
        source.drop_copy(side);
        if source.nearest_copy(side).is_none() {
            // A dense copy of a cache passes between no two sides, so no report lists it.
            return self.copy_into(&source, value, side, 0);
        }
        if let Some(profile) = self.monitor.profile {
            let timer = DeviceTimer::start(self.stream)?;
            self.copy_into(&source, value, side, 0)?;
            timer.finish(profile, self.describe_transfer(value, id, side))?;
        } else {
            self.copy_into(&source, value, side, 0)?;
        }
        if let Some(inspection) = self.inspection.take() {
            inspection.note_transfer(id, side, self.describe_transfer(value, id, side));
            self.inspection = Some(inspection);
        }
        Ok(())
    }

    fn describe_transfer(&self, value: &FrameValue, id: ValueId, to: Side) -> Step {
        let program = self.program();
        let sources = if let Some(producer) = program.producer(id) {
            producer.sources().to_vec()
        } else if let Some(input) = program.inputs().iter().find(|input| input.value == id) {
            vec![Source::new(&input.name, "input")]
        } else {
            Vec::new()
        };
        Step {
            operation: if to == Side::Host { "download" } else { "upload" },
            instruction: None,
            sources,
            result: Some(Type::fixed(value.shaped.dtype, &value.shaped.shape)),
            is_reference: false,
            chunks: 1,
            place: self.stream.device().place(),
            lane: 0,
            waits: Vec::new(),
            awaited: Vec::new(),
            reads: Vec::new(),
            writes: Vec::new(),
            scratch: None,
            operations: 0,
            bytes: value.shaped.byte_count() as u64,
        }
    }

    /// Makes one of the root region's results a tensor on one side, outside the pool and the budget.
    pub fn hand_over(&mut self, value: &mut FrameValue, id: ValueId, side: Side) -> Result<DeviceTensor, Error> {
        let Shaped { dtype, shape } = value.shaped.clone();
        if let Some(prefix) = self.caches.prefix_of(value).filter(|prefix| prefix.device().is_host()) {
            return Ok(DeviceTensor { dtype, shape, storage: Arc::new(TensorBuffer::deferred(prefix)) });
        }
        self.bring(value, id, side)?;
        if value.owned_bytes(side) < value.bytes(side).length {
            *value = self.copy_with_room(value, side, value.shaped.byte_count())?;
        }
        let Some(lease) = value.take_lease(side) else { return Ok(Tensor::from_bytes(dtype, &shape, &[])?.into()) };
        let mut storage = TensorBuffer::lent(lease, &self.runtime.memories[side].pool);
        if !storage.buffer().device().is_host() {
            storage = storage.written_on(self.stream)?;
        }
        Ok(DeviceTensor { dtype, shape, storage: Arc::new(storage) })
    }
}
