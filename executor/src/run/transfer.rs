//! Values outside any segment's plan: their buffers, and the copies that bring them to the side that needs them.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Instant;

use oarlock_device::Place;
use oarlock_ir::{Type, ValueId};
use oarlock_kernels::Bytes;

use super::{Held, Run, Surveyed};
use crate::base::error::out_of_memory;
use crate::compile::accelerator::Side;
use crate::memory::Block;
use crate::specialize::Shaped;
use crate::{DeviceTensor, Error, Step, Tensor};

impl Run<'_> {
    /// Gives a value room for `capacity` bytes on one side.
    fn add_room(&mut self, value: &mut Held, side: Side, capacity: usize) -> Result<(), Error> {
        if capacity == 0 {
            return Ok(());
        }
        let claim = self.claim(side);
        let lease =
            claim.take_between_segments(capacity, &mut self.tables.arenas[side as usize]).map_err(|shortage| {
                let needed = (claim.memory.weights.byte_count() + self.owned[side as usize]).saturating_add(capacity);
                let what =
                    format!("{}, which passes between segments", Type::fixed(value.shaped.dtype, &value.shaped.shape));
                shortage.explain(out_of_memory(needed, shortage.limit(claim.memory.limit), vec![(capacity, what)]))
            })?;
        value.own(side, lease, capacity, self.stream);
        self.owned[side as usize] += capacity;
        Ok(())
    }

    /// Copies `length` bytes of `source`, from whichever side is nearest, to an offset in the room that `target` owns.
    pub(super) fn copy(
        &mut self,
        source: &Held,
        target: &mut Held,
        to: (Side, usize),
        length: usize,
    ) -> Result<(), Error> {
        let Some(from) = source.nearest(to.0).filter(|_| length > 0) else { return Ok(()) };
        assert!(
            length <= source.bytes(from).length && to.1 + length <= target.owned_bytes(to.0),
            "a copy does not fit"
        );
        if (from, to.0) == (Side::Device, Side::Host) {
            self.check_device()?;
        }
        // SAFETY: both ranges were checked, and the target is owned and borrowed alone. The device's memory is not
        // reused before the stream gets there.
        Ok(unsafe { self.stream.copy_raw(source.address(from, 0), target.address(to.0, to.1), length) }?)
    }

    /// A copy on one side, with room for `capacity` bytes.
    pub(super) fn resized(&mut self, value: &Held, side: Side, capacity: usize) -> Result<Held, Error> {
        let mut copy = Held::over(value.shaped.clone(), Bytes::EMPTY);
        self.add_room(&mut copy, side, capacity)?;
        self.copy(value, &mut copy, (side, 0), value.shaped.byte_count())?;
        Ok(copy)
    }

    /// A copy that owns its elements.
    pub(super) fn duplicate(&mut self, value: &Held) -> Result<Held, Error> {
        match value.nearest(Side::Device) {
            Some(side) => self.resized(value, side, value.shaped.byte_count()),
            None => Ok(Held::over(value.shaped.clone(), Bytes::EMPTY)),
        }
    }

    /// Makes sure that the elements of the value `id`, if it has any, are on one side.
    #[inline]
    pub fn bring(&mut self, value: &mut Held, id: ValueId, side: Side) -> Result<(), Error> {
        if !value.is_missing_from(side) {
            return Ok(());
        }
        self.add_room(value, side, value.shaped.byte_count())?;
        self.transfer(value, id, side)
    }

    /// Fills the room that a value has been given on one side, from its copy on the other.
    pub(super) fn transfer(&mut self, value: &mut Held, id: ValueId, side: Side) -> Result<(), Error> {
        let (mut source, length) = (value.borrowed(), value.shaped.byte_count());
        source.drop_copy(side);
        if let Some(profile) = self.watch.profile {
            self.stream.synchronize()?;
            let start = Instant::now();
            self.copy(&source, value, (side, 0), length)?;
            self.stream.synchronize()?;
            let duration = start.elapsed();
            profile.add(self.describe_transfer(value, id, side), 0, start, duration);
        } else {
            self.copy(&source, value, (side, 0), length)?;
        }
        let step = self.survey.is_some().then(|| self.describe_transfer(value, id, side));
        if let Some((survey, step)) = self.survey.as_mut().zip(step) {
            survey.note_transfer(id, side, Surveyed::Transfer(Box::new(step)));
        }
        Ok(())
    }

    fn describe_transfer(&self, value: &Held, id: ValueId, to: Side) -> Step {
        let program = &self.compiled.program;
        let input = program.inputs().iter().find(|input| input.value == id);
        Step {
            operation: if to == Side::Host { "download" } else { "upload" },
            instruction: None,
            sources: match (program.producer(id), input) {
                (Some(producer), _) => producer.sources().to_vec(),
                (None, input) => Vec::from_iter(input.map(|input| oarlock_ir::Source::new(&input.name, "input"))),
            },
            result: Some(Type::fixed(value.shaped.dtype, &value.shaped.shape)),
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
    pub fn hand_over(&mut self, value: &mut Held, id: ValueId, side: Side) -> Result<DeviceTensor, Error> {
        self.bring(value, id, side)?;
        let (lease, Shaped { dtype, shape }) = (value.take_lease(side), value.shaped.clone());
        let Some(lease) = lease else { return Ok(Tensor::from_bytes(dtype, &shape, &[])?.into()) };
        let block = Block::lent(lease, &self.compiled.memory(side).pool);
        let block = if block.buffer().place() == Place::Cpu { block } else { block.written_on(self.stream)? };
        Ok(DeviceTensor { dtype, shape, block: Arc::new(block) })
    }
}
