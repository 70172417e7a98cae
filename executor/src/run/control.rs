//! Runs `if` and `loop`, with a frame for each branch and each trip.
//!
//! A loop's operands are the most trips, a condition and the values to carry. Its body takes the trip's number, the
//! condition and the carried values, and yields the next condition, the carried values, and a layer for each *stack*. A
//! stack gathers its layers along a new first axis. Packed strings cannot lie end to end, so a stack of them is a
//! sequence until the loop ends.

use oarlock_ir::{DType, Fact, Instruction, Op, Type};
use oarlock_kernels::reference::split_mix;
use oarlock_kernels::{Bytes, Sizes};

use super::sequence::SequenceRun;
use super::{Frame, FrameValue, Run, Values, filled};
use crate::Error;
use crate::compile::{Branch, CompiledRegion, Control, LOOP_CONTROLS, SlotId};
use crate::front::tensor::{Shaped, check_size};
use crate::hardware::Side;

/// A loop in progress.
struct Loop<'a, 'r> {
    instruction: &'a Instruction,
    body: &'r Branch,
    parent: &'r Frame,
    carried: &'r mut Values,
    /// Each is empty until its first layer comes.
    stacks: &'r mut Values,
}

/// A condition, a number of trips or a position, from a value that is on the host.
pub(super) fn only_element(instruction: &Instruction, value: &FrameValue) -> Result<i64, Error> {
    let Shaped { dtype, shape } = &value.shaped;
    if value.host_bytes().len() != dtype.size() {
        let cause = format!("a condition, a trip count or a position has shape {shape:?}, not one element");
        return Err(Error::in_instruction(instruction, cause));
    }
    Ok(dtype.read(value.host_bytes()).to_i64())
}

/// A stack is the one value whose shape no rule has seen, so its size and rank are checked here.
fn check_stack(instruction: &Instruction, stack: &FrameValue, bytes: usize) -> Result<(), Error> {
    check_size(stack.shaped.dtype, &stack.shaped.shape, bytes)
        .map_err(|cause| Error::in_instruction(instruction, cause))
}

/// A stack with no layers, whose layers would have this shape.
fn empty_stack(dtype: DType, layer_shape: impl Iterator<Item = usize>) -> FrameValue {
    FrameValue::without_elements(Shaped { dtype, shape: std::iter::once(0).chain(layer_shape).collect() })
}

impl<'a> Run<'a> {
    /// Runs an `if`, a `loop`, a measure or an operation on sequences of `region`, and puts its results in their slots.
    pub(super) fn run_control(
        &mut self,
        control: &Control,
        region: &CompiledRegion,
        frame: &mut Frame,
        seed: u64,
    ) -> Result<(), Error> {
        let instruction = self.program().instruction(control.instruction);
        let is_loop = *instruction.op() == Op::Loop;
        if self.runtime.planner.hardware.accelerator.is_some() && !control.branches.is_empty() {
            let deciding = control.operands.iter().take(LOOP_CONTROLS).filter_map(|origin| origin.slot());
            self.bring_slots(deciding, region, frame, Side::Host)?;
            if is_loop {
                // Otherwise each trip would upload them again.
                self.bring_slots(control.branches[0].captures.iter().copied(), region, frame, Side::Device)?;
            }
        }
        if self.caches.are_in_scope() {
            // Only a branch passes a cache on as it is. Each trip of a loop would make a dense copy of its own.
            let captures = if is_loop { &control.branches[0].captures[..] } else { &[] };
            for slot in control.operands.iter().filter_map(|origin| origin.slot()).chain(captures.iter().copied()) {
                if let Some(value) = frame[slot].as_mut().filter(|value| value.cache().is_some()) {
                    self.bring(value, region.slots[slot], Side::Host)?;
                }
            }
        }
        self.with_values(0, |run, results| {
            if let Op::Shape | Op::Reduce(_) = instruction.op() {
                let input = control.operands[0].slot().expect("only inputs are measured");
                results.push(Some(run.measure(instruction, filled(frame[input].as_mut()))?));
            } else if let Op::Sequence(op) = *instruction.op() {
                run.with_values(0, |run, operands| {
                    for (&origin, &is_last_use) in control.operands.iter().zip(&control.last_uses) {
                        operands.push(match origin.slot() {
                            Some(slot) if is_last_use => frame[slot].take(),
                            _ => Some(run.borrow(origin, frame)),
                        });
                    }
                    SequenceRun { run, instruction }.apply(op, operands, results)
                })?;
            } else if is_loop {
                run.with_values(0, |run, stacks| {
                    let body = &control.branches[0];
                    run.run_loop(
                        control,
                        &mut Loop { instruction, body, parent: frame, carried: results, stacks },
                        seed,
                    )
                })?;
            } else {
                let holds = only_element(instruction, &run.borrow(control.operands[0], frame))? != 0;
                let branch = &control.branches[if holds { 0 } else { 1 }];
                run.run_branch(branch, std::iter::empty(), frame, seed, results)?;
            }
            for (&slot, result) in control.results.iter().zip(results.drain(..)) {
                frame[slot] = result;
            }
            Ok(())
        })?;

        let Some(observer) = self.monitor.observer else { return Ok(()) };
        self.bring_slots(control.results.iter().copied(), region, frame, Side::Host)?;
        let results: Vec<_> = control.results.iter().map(|&slot| filled(frame[slot].as_ref()).view()).collect();
        observer.observe(instruction, &results).map_err(|cause| Error::in_instruction(instruction, cause))
    }

    fn bring_slots(
        &mut self,
        slots: impl Iterator<Item = SlotId>,
        region: &CompiledRegion,
        frame: &mut Frame,
        side: Side,
    ) -> Result<(), Error> {
        for slot in slots {
            if let Some(value) = &mut frame[slot] {
                self.bring(value, region.slots[slot], side)?;
            }
        }
        Ok(())
    }

    /// Runs a region in a new frame, which takes its parameters and borrows its captures from `parent`.
    fn run_branch(
        &mut self,
        branch: &Branch,
        parameters: impl Iterator<Item = Option<FrameValue>>,
        parent: &Frame,
        seed: u64,
        results: &mut Values,
    ) -> Result<(), Error> {
        self.with_values(branch.region.slots.len(), |run, slots| {
            let captures = branch.captures.iter().map(|&slot| parent[slot].as_ref().map(FrameValue::borrowed));
            for (slot, value) in slots.iter_mut().zip(parameters.chain(captures)) {
                *slot = value;
            }
            run.run_region(&branch.region, Frame::from_slice_mut(slots), seed, results)
        })
    }

    /// Leaves the loop's results in its carried values: those, and then the stacks.
    fn run_loop(&mut self, control: &Control, state: &mut Loop<'a, '_>, seed: u64) -> Result<(), Error> {
        let most_trips = only_element(state.instruction, &self.borrow(control.operands[0], state.parent))?;
        let mut goes_on = only_element(state.instruction, &self.borrow(control.operands[1], state.parent))? != 0;
        for &initial in &control.operands[LOOP_CONTROLS..] {
            state.carried.push(Some(self.borrow(initial, state.parent)));
        }
        state.stacks.resize_with(control.results.len() - state.carried.len(), || None);

        let mut trip = 0;
        while goes_on && trip < most_trips {
            self.monitor.check()?;
            self.with_values(0, |run, yielded| {
                goes_on = run.run_trip(state, trip, seed, yielded)?;
                Ok(())
            })?;
            trip += 1;
        }
        if trip == 0 {
            self.make_empty_stacks(state)?;
            // The initial values are only borrowed, and results must own their bytes.
            for initial in state.carried.iter_mut().flatten() {
                *initial = self.duplicate(initial)?;
            }
        }
        for stack in state.stacks.iter_mut() {
            if let Some(layers) = stack.take_if(|stack| stack.is_sequence()) {
                let mut joining = SequenceRun { run: self, instruction: state.instruction };
                state.carried.push(Some(joining.concat(&layers.into_sequence(), 0, true)?));
                continue;
            }
            // A copy that is exactly as long, so that the spare room does not stay with a result.
            let exact = stack.as_ref().map(|stack| self.duplicate(stack)).transpose()?;
            self.release(stack.take());
            state.carried.push(exact);
        }
        Ok(())
    }

    /// Runs the body once, and gives the condition that it yields.
    fn run_trip(
        &mut self,
        state: &mut Loop<'a, '_>,
        trip: i64,
        seed: u64,
        yielded: &mut Values,
    ) -> Result<bool, Error> {
        let scalar = |dtype, bytes| Some(FrameValue::over(Shaped { dtype, shape: Sizes::new() }, bytes));
        let number = [trip];
        let condition = [1_u8];
        let controls = [scalar(DType::I64, Bytes::of(&number)), scalar(DType::Bool, Bytes::of(&condition))];
        let carried_count = state.carried.len();
        // Each trip has a seed of its own, so that trips and nested loops draw unrelated values.
        let seed = split_mix(seed, trip as u64);
        self.run_branch(state.body, controls.into_iter().chain(state.carried.drain(..)), state.parent, seed, yielded)?;

        let (next_condition, rest) = yielded.split_first_mut().expect("a body yields its condition");
        let next_condition = filled(next_condition.as_mut());
        self.bring(next_condition, self.program().region(state.body.id).results()[0], Side::Host)?;
        let goes_on = only_element(state.instruction, next_condition)? != 0;

        state.carried.extend(rest[..carried_count].iter_mut().map(Option::take));
        self.check_carried(state)?;
        for (stack, layer) in state.stacks.iter_mut().zip(rest[carried_count..].iter().flatten()) {
            self.push_layer(state.instruction, stack, layer)?;
        }
        Ok(goes_on)
    }

    /// The body was compiled for its parameters' declared shapes, so the carried values must keep to them.
    fn check_carried(&self, state: &Loop<'a, '_>) -> Result<(), Error> {
        let parameters = &state.body.region.slots.raw[LOOP_CONTROLS..];
        for (position, (&parameter, value)) in parameters.iter().zip(state.carried.iter().flatten()).enumerate() {
            let declared = self.program().ty(parameter);
            let shape = &value.shaped.shape;
            if !declared.admits(shape) {
                let cause = format!("carried value {position} is declared as {declared}, but has become {shape:?}");
                return Err(Error::in_instruction(state.instruction, cause));
            }
        }
        Ok(())
    }

    /// A stack's bytes run on past its shape, and double when they are full, so stacking takes linear time.
    fn push_layer(
        &mut self,
        instruction: &'a Instruction,
        stack: &mut Option<FrameValue>,
        layer: &FrameValue,
    ) -> Result<(), Error> {
        if layer.shaped.dtype == DType::PackedChar {
            return SequenceRun { run: self, instruction }.push_layer(stack, layer);
        }
        let shape = &layer.shaped.shape;
        let stack = stack.get_or_insert_with(|| empty_stack(layer.shaped.dtype, shape.iter().copied()));
        let first_shape = &stack.shaped.shape[1..];
        if *first_shape != shape[..] {
            let cause = format!("a value to stack has shape {shape:?}, but had {first_shape:?} on the first trip");
            return Err(Error::in_instruction(instruction, cause));
        }
        let side = self.runtime.planner.hardware.home();
        let used = stack.shaped.byte_count();
        let length = layer.shaped.byte_count();
        if used + length > stack.owned_bytes(side) {
            let larger = self.copy_with_room(stack, side, 2 * used + length)?;
            self.release(Some(std::mem::replace(stack, larger)));
        }
        self.copy_into(layer, stack, side, used)?;
        stack.shaped.shape[0] += 1;
        check_stack(instruction, stack, used + length)
    }

    /// With no trips, a stack's other axes are those that the first trip would have given, or 0 where data decides.
    fn make_empty_stacks(&mut self, state: &mut Loop<'a, '_>) -> Result<(), Error> {
        if state.stacks.is_empty() {
            return Ok(());
        }
        let program = self.program();
        let captured = state.body.captures.iter().map(|&slot| &state.parent[slot]);
        let values = state.carried.iter().chain(captured);
        let mut given = Vec::new();
        for (&id, value) in state.body.region.slots.raw[LOOP_CONTROLS..].iter().zip(values) {
            let Some(value) = value else { continue };
            if program.fact(id).is_known() || value.is_sequence() {
                continue;
            }
            let ty = Type::fixed(value.shaped.dtype, &value.shaped.shape);
            if ty.element_count() > Some(Fact::SMALL) || value.nearest_copy(Side::Host).is_none() {
                given.push((id, ty.into()));
                continue;
            }
            let mut on_host = value.borrowed();
            self.bring(&mut on_host, id, Side::Host)?;
            given.push((id, Fact::from_bytes(ty, on_host.host_bytes())));
            self.release(Some(on_host));
        }

        let yielded = program.infer_region(state.body.id, given);
        for (stack, layer) in state.stacks.iter_mut().zip(&yielded[1 + state.carried.len()..]) {
            let sizes = layer.ty().dims().unwrap_or_default().iter().map(|dim| dim.unwrap_or(0));
            check_stack(state.instruction, stack.insert(empty_stack(layer.ty().dtype(), sizes)), 0)?;
        }
        Ok(())
    }
}
