//! What a run does around a plan that appends to caches.
//!
//! The plan writes only the new rows. So before it starts, the run finds memory for each result, checks where the rows will
//! go, and sees to it that the old rows are there. That memory is the cache of a scope, the caller's target, or a pooled buffer.

#![allow(unsafe_code)]

use std::ops::Range;

use oarlock_ir::geometry::Appending;

use super::{Frame, FrameValue, Run, filled};
use crate::Error;
use crate::compile::{Origin, Placing, Segment, SegmentAppend};
use crate::front::tensor::Shaped;
use crate::hardware::Side;
use crate::memory::{CacheLayout, Rows, writable};
use crate::specialize::{Capacity, Plan, PlannedAppend};

/// An append whose plan has been found.
struct SizedAppend<'a> {
    append: &'a SegmentAppend,
    /// Its result as it really is, whatever the plan sees.
    shaped: Shaped,
    capacity: usize,
    /// The rows that it starts with, and those that it adds.
    held: usize,
    rows: usize,
}

impl SizedAppend<'_> {
    fn length(&self) -> usize {
        self.shaped.shape[self.append.axis]
    }
}

/// The new rows of the series that share a position.
struct Written {
    series: Range<usize>,
    rows: Range<usize>,
    /// The rows that are zeros in a copy of the cache.
    cleared: Range<usize>,
}

impl Run<'_> {
    /// Says how much room the result of each of a segment's appends will have.
    pub(super) fn choose_capacities(
        &mut self,
        segment: &Segment,
        frame: &mut Frame,
        capacities: &mut Vec<Capacity>,
    ) -> Result<(), Error> {
        for append in &segment.appends {
            let has_spare_rows =
                self.caches.is_in_scope(append.cache) && self.caches.appends.caches[append.cache].can_grow;
            let Some(placing) = &append.placing else {
                // Only the plan can tell how long a concatenation is.
                let now = has_spare_rows.then(|| self.caches.capacity(append.cache));
                capacities.push(now.map_or(Capacity::Exact, Capacity::Growing));
                continue;
            };
            if segment.side == Side::Device {
                self.download_placing(segment, placing, frame)?;
            }
            let Shaped { dtype, shape } = self.appended_shape(append, placing, frame)?;
            let mut capacity = shape[append.axis];
            if has_spare_rows {
                let now = self.caches.capacity(append.cache);
                capacity = self.runtime.planner.capacity_for(now, &shape, append.axis, dtype.size());
            }
            capacities.push(Capacity::Given(capacity));
        }
        Ok(())
    }

    /// Puts the result of each append in its slot, if it has memory outside the pool. A scope's has the old rows afterwards.
    pub(super) fn place_appends(&mut self, segment: &Segment, plan: &Plan, frame: &mut Frame) -> Result<(), Error> {
        for (append, planned) in segment.appends.iter().zip(&plan.appends) {
            let sized = self.sized(append, planned, plan, frame)?;
            let mut first_row = sized.held;
            for entry in 0..self.position_count(append, frame) {
                first_row = first_row.min(self.written(&sized, entry, frame)?.rows.start);
            }
            let cache = &self.caches.appends.caches[append.cache];
            let target =
                self.targets.get(cache.output).filter(|target| target.input.is_none_or(|input| input == cache.input));
            let slot = segment.leaving[append.leaving].slot;
            if plan.outputs[append.leaving].byte_count == 0 {
                continue;
            }
            if self.caches.is_in_scope(append.cache) {
                frame[slot] = Some(self.place_in_scope(&sized, first_row, segment.side, frame)?);
            } else if segment.side == Side::Host && target.is_some() {
                frame[slot] = Some(self.value_in_target(cache.output, sized.shaped)?);
            }
        }
        Ok(())
    }

    /// Once every result has its memory, gives it the old rows if it lacks them, and zeros where no rows will go.
    pub(super) fn fill_appends(&mut self, segment: &Segment, plan: &Plan, frame: &mut Frame) -> Result<(), Error> {
        let device = self.runtime.planner.hardware.device_of(segment.side);
        for (append, planned) in segment.appends.iter().zip(&plan.appends) {
            let sized = self.sized(append, planned, plan, frame)?;
            let result = filled(frame[segment.leaving[append.leaving].slot].as_mut());
            result.shaped.shape[append.axis] = sized.length();
            let bytes = result.bytes(segment.side);
            if bytes.length == 0 {
                continue;
            }
            let mut whole = sized.shaped.shape.clone();
            whole[append.axis] = sized.capacity;
            let target = Rows::new(device, bytes, sized.shaped.dtype, &whole, append.axis);

            let past = filled(frame[append.past].as_ref());
            let is_in_place = self.caches.is_in_scope(append.cache) || past.bytes(segment.side).start == bytes.start;
            if !is_in_place {
                let source = self.rows_of(past, append.axis, segment.side);
                // SAFETY: the result's memory is this run's alone, and is not that of the old rows, which do not change.
                unsafe { target.copy_from(&source, sized.held, self.stream) }?;
            }
            for entry in 0..self.position_count(append, frame) {
                let Written { series, mut cleared, .. } = self.written(&sized, entry, frame)?;
                if is_in_place {
                    cleared.start = cleared.start.max(sized.held);
                }
                for series in series.filter(|_| !cleared.is_empty()) {
                    // SAFETY: these rows are in a copy or come after the old ones, so they are this run's to write.
                    self.stream.fill(unsafe { writable(device, target.part(series, cleared.clone())) }, 0)?;
                }
            }
        }
        Ok(())
    }

    /// After the plan, makes each result that lies in a scope's memory the first rows of its cache.
    pub(super) fn finish_appends(&self, segment: &Segment, plan: &Plan, frame: &mut Frame) {
        for append in segment.appends.iter().filter(|append| self.caches.is_in_scope(append.cache)) {
            if plan.outputs[append.leaving].byte_count > 0 {
                let result = filled(frame[segment.leaving[append.leaving].slot].as_mut());
                *result = FrameValue::of_cache(result.shaped.clone(), append.cache);
            }
        }
    }

    /// A value over all the memory of the cache, whose rows from `first_row` on are the run's to write.
    fn place_in_scope(
        &mut self,
        sized: &SizedAppend<'_>,
        first_row: usize,
        side: Side,
        frame: &Frame,
    ) -> Result<FrameValue, Error> {
        let SegmentAppend { cache, axis, past, .. } = *sized.append;
        let can_grow = self.caches.appends.caches[cache].can_grow;
        let mut layout = CacheLayout { dtype: sized.shaped.dtype, shape: sized.shaped.shape.clone(), axis, can_grow };
        layout.shape[axis] = sized.capacity;
        let bytes = self.open_for_append(cache, filled(frame[past].as_ref()), layout, first_row, sized.length())?;
        if first_row < sized.held {
            for entry in 0..self.position_count(sized.append, frame) {
                let Written { series, rows, .. } = self.written(sized, entry, frame)?;
                self.caches.save(cache, series, rows.start..rows.end.min(sized.held))?;
            }
        }
        Ok(FrameValue::over_side(sized.shaped.clone(), side, bytes))
    }

    fn sized<'s>(
        &self,
        append: &'s SegmentAppend,
        &PlannedAppend { capacity, rows }: &PlannedAppend,
        plan: &Plan,
        frame: &Frame,
    ) -> Result<SizedAppend<'s>, Error> {
        let mut shaped = plan.outputs[append.leaving].shaped.clone();
        let held = filled(frame[append.past].as_ref()).shaped.shape[append.axis];
        if let Some(placing) = &append.placing {
            shaped.shape[append.axis] = held.max(self.least_length(append, placing, frame)?);
        }
        Ok(SizedAppend { append, shaped, capacity, held, rows })
    }

    /// The type and shape of an `append`'s result, before its rule has seen the operands.
    fn appended_shape(&self, append: &SegmentAppend, placing: &Placing, frame: &Frame) -> Result<Shaped, Error> {
        let Shaped { dtype, mut shape } = filled(frame[append.past].as_ref()).shaped.clone();
        shape[append.axis] = shape[append.axis].max(self.least_length(append, placing, frame)?);
        Shaped::checked(dtype, shape).map_err(|cause| self.append_error(append, cause))
    }

    fn least_length(&self, append: &SegmentAppend, placing: &Placing, frame: &Frame) -> Result<usize, Error> {
        let count = self.count_of(placing.length, frame);
        if count != 1 {
            return Err(self.append_error(append, format!("its length has {count} elements, not one")));
        }
        let length = self.integer_of(placing.length, 0, frame);
        usize::try_from(length).map_err(|_| self.append_error(append, format!("{length} is not a valid size")))
    }

    /// A concatenation has no positions.
    fn position_count(&self, append: &SegmentAppend, frame: &Frame) -> usize {
        append.placing.as_ref().map_or(0, |placing| self.count_of(placing.positions, frame))
    }

    /// Where the rows of one position go. It is an error if they do not fit.
    fn written(&self, sized: &SizedAppend<'_>, entry: usize, frame: &Frame) -> Result<Written, Error> {
        let append = sized.append;
        let placing = append.placing.as_ref().expect("only an append has positions");
        let appending = Appending { held: sized.held, rows: sized.rows, length: sized.length(), ends: placing.ends };
        let rows = appending.written(self.integer_of(placing.positions, entry, frame));
        let series = sized.shaped.shape[..append.axis].iter().product::<usize>() / self.position_count(append, frame);
        let rows = rows.map_err(|cause| self.append_error(append, cause))?;
        Ok(Written { series: entry * series..(entry + 1) * series, cleared: appending.cleared(&rows), rows })
    }

    fn download_placing(&mut self, segment: &Segment, placing: &Placing, frame: &mut Frame) -> Result<(), Error> {
        let slots = [placing.positions.slot(), placing.length.slot()];
        for entering in segment.entering.iter().filter(|entering| slots.contains(&Some(entering.slot))) {
            self.bring(filled(frame[entering.slot].as_mut()), entering.value, Side::Host)?;
        }
        Ok(())
    }

    fn count_of(&self, origin: Origin, frame: &Frame) -> usize {
        match origin {
            Origin::Slot(slot) => filled(frame[slot].as_ref()).shaped.shape.iter().product(),
            Origin::Constant(value) => self.program().ty(value).element_count().unwrap_or(0),
        }
    }

    /// One element of a value that is on the host, or of a small constant.
    fn integer_of(&self, origin: Origin, index: usize, frame: &Frame) -> i64 {
        let element = match origin {
            Origin::Slot(slot) => {
                let value = filled(frame[slot].as_ref());
                let dtype = value.shaped.dtype;
                Some(dtype.read(&value.host_bytes()[index * dtype.size()..][..dtype.size()]))
            }
            Origin::Constant(value) => self.program().fact(value).elements().and_then(|elements| elements[index]),
        };
        element.expect("the fact of a small constant has its elements").to_i64()
    }

    fn append_error(&self, append: &SegmentAppend, cause: impl std::fmt::Display) -> Error {
        Error::in_instruction(self.program().instruction(append.instruction), cause)
    }
}
