//! Runs `if` and `loop`, with a frame for each branch and each trip.

use oarlock_ir::{DType, Fact, Instruction, Op, Type};
use oarlock_kernels::{Bytes, Sizes};

use super::{Frame, Held, Run};
use crate::Error;
use crate::compile::accelerator::Side;
use crate::compile::{Branch, Control, Origin, RegionPlan};
use crate::front::tensor::check_size;
use crate::specialize::Shaped;

fn only_element(instruction: &Instruction, value: &Held) -> Result<i64, Error> {
    let Shaped { dtype, shape } = &value.shaped;
    if value.as_slice().len() != dtype.size() {
        return Err(Error::in_instruction(
            instruction,
            format!("a condition or a trip count has shape {shape:?}, not one element"),
        ));
    }
    Ok(dtype.read(value.as_slice()).to_i64())
}

/// A stack is the one value whose shape no rule has seen.
fn check_stack(instruction: &Instruction, stack: &Held, bytes: usize) -> Result<(), Error> {
    check_size(stack.shaped.dtype, &stack.shaped.shape, bytes)
        .map_err(|cause| Error::in_instruction(instruction, cause))
}

/// The seed of one trip: SplitMix64's step, so that trips and nested loops draw unrelated values.
fn trip_seed(seed: u64, trip: i64) -> u64 {
    let mixed = seed.wrapping_add((trip as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ (mixed >> 31)
}

impl Run<'_> {
    fn bring_slot(&mut self, plan: &RegionPlan, frame: &mut Frame, slot: usize, side: Side) -> Result<(), Error> {
        frame[slot].as_mut().map_or(Ok(()), |value| self.bring(value, plan.slots[slot], side))
    }

    pub(super) fn control(
        &mut self,
        control: &Control,
        plan: &RegionPlan,
        frame: &mut Frame,
        seed: u64,
    ) -> Result<(), Error> {
        let instruction = self.compiled.program.instruction(control.instruction);
        if self.compiled.accelerator.is_some() {
            for origin in control.operands.iter().take(2) {
                if let Origin::Slot(slot) = *origin {
                    self.bring_slot(plan, frame, slot, Side::Host)?;
                }
            }
            // Otherwise each trip would upload them again.
            let mut captures = control.branches[0].captures.iter().filter(|_| *instruction.op() == Op::Loop);
            captures.try_for_each(|&slot| self.bring_slot(plan, frame, slot, Side::Device))?;
        }
        self.with_frame(0, |run, results| {
            if *instruction.op() == Op::If {
                let holds = only_element(instruction, &run.borrow(control.operands[0], frame))? != 0;
                run.branch(&control.branches[usize::from(!holds)], [].into_iter(), frame, seed, results)?;
            } else {
                run.with_frame(0, |run, stacks| run.repeat(control, frame, seed, results, stacks))?;
            }
            control.results.iter().zip(results.drain(..)).for_each(|(&slot, value)| frame[slot] = value);
            Ok(())
        })?;
        let Some(observer) = self.watch.observer else { return Ok(()) };
        control.results.iter().try_for_each(|&slot| self.bring_slot(plan, frame, slot, Side::Host))?;
        let results: Vec<_> = control.results.iter().map(|&slot| Held::at(frame, slot).view()).collect();
        observer.observe(instruction, &results).map_err(|cause| Error::in_instruction(instruction, cause))
    }

    /// Lends a frame, and clears it however `body` ends.
    fn with_frame(
        &mut self,
        slots: usize,
        body: impl FnOnce(&mut Self, &mut Frame) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut frame = self.tables.take_frame(slots);
        let outcome = body(self, &mut frame);
        self.return_frame(frame);
        outcome
    }

    fn branch(
        &mut self,
        branch: &Branch,
        parameters: impl Iterator<Item = Option<Held>>,
        parent: &Frame,
        seed: u64,
        results: &mut Frame,
    ) -> Result<(), Error> {
        self.with_frame(branch.plan.slots.len(), |run, frame| {
            let captures = branch.captures.iter().map(|&slot| parent[slot].as_ref().map(Held::borrowed));
            frame.iter_mut().zip(parameters.chain(captures)).for_each(|(slot, value)| *slot = value);
            run.region(&branch.plan, frame, seed, results)
        })
    }

    /// Leaves the loop's results in `carried`.
    fn repeat(
        &mut self,
        control: &Control,
        parent: &Frame,
        seed: u64,
        carried: &mut Frame,
        stacks: &mut Frame,
    ) -> Result<(), Error> {
        let (instruction, body) = (self.compiled.program.instruction(control.instruction), &control.branches[0]);
        let most_trips = only_element(instruction, &self.borrow(control.operands[0], parent))?;
        let mut goes_on = only_element(instruction, &self.borrow(control.operands[1], parent))? != 0;
        carried.extend(control.operands[2..].iter().map(|&origin| Some(self.borrow(origin, parent))));
        let (count, mut trip) = (carried.len(), 0_i64);
        stacks.resize_with(control.results.len() - count, || None);

        while goes_on && trip < most_trips {
            self.watch.check()?;
            self.with_frame(0, |run, yielded| {
                let scalar = |dtype, bytes| Some(Held::over(Shaped { dtype, shape: Sizes::new() }, bytes));
                let (number, condition) = ([trip], [1_u8]);
                let own = [scalar(DType::I64, Bytes::of(&number)), scalar(DType::Bool, Bytes::of(&condition))];
                run.branch(body, own.into_iter().chain(carried.drain(..)), parent, trip_seed(seed, trip), yielded)?;
                let next = run.compiled.program.region(body.id).results()[0];
                yielded[0].iter_mut().try_for_each(|condition| run.bring(condition, next, Side::Host))?;
                goes_on = only_element(instruction, Held::at(yielded, 0))? != 0;
                carried.extend(yielded[1..=count].iter_mut().map(Option::take));
                run.check_carried(instruction, body, carried)?;
                let mut layers = stacks.iter_mut().zip(yielded[count + 1..].iter().flatten());
                layers.try_for_each(|(stack, layer)| run.push_layer(instruction, stack, layer))
            })?;
            trip += 1;
        }
        if trip == 0 {
            self.empty_stacks(body, parent, carried, stacks)?;
            stacks.iter().flatten().try_for_each(|stack| check_stack(instruction, stack, 0))?;
            for slot in carried.iter_mut() {
                *slot = slot.as_ref().map(|initial| self.duplicate(initial)).transpose()?;
            }
        }
        for stack in stacks.iter_mut() {
            // A copy that is exactly as long, so that the spare room does not stay with a result.
            let exact = stack.as_ref().map(|stack| self.duplicate(stack)).transpose()?;
            self.release(stack);
            carried.push(exact);
        }
        Ok(())
    }

    /// The body was compiled for its parameters' declared shapes.
    fn check_carried(&self, instruction: &Instruction, body: &Branch, carried: &Frame) -> Result<(), Error> {
        for (position, (&parameter, value)) in body.plan.slots[2..].iter().zip(carried.iter().flatten()).enumerate() {
            let (declared, shape) = (self.compiled.program.ty(parameter), &value.shaped.shape);
            if !declared.admits(shape) {
                let cause = format!("carried value {position} is declared as {declared}, but has become {shape:?}");
                return Err(Error::in_instruction(instruction, cause));
            }
        }
        Ok(())
    }

    /// A stack's bytes run on past its shape, and double when they are full.
    fn push_layer(&mut self, instruction: &Instruction, slot: &mut Option<Held>, layer: &Held) -> Result<(), Error> {
        let shape = || std::iter::once(0).chain(layer.shaped.shape.iter().copied()).collect();
        let stack =
            slot.get_or_insert_with(|| Held::over(Shaped { dtype: layer.shaped.dtype, shape: shape() }, Bytes::EMPTY));
        if stack.shaped.shape[1..] != layer.shaped.shape[..] {
            let (first, now) = (&stack.shaped.shape[1..], &layer.shaped.shape);
            return Err(Error::in_instruction(
                instruction,
                format!("a value to stack has shape {now:?}, but had {first:?} on the first trip"),
            ));
        }
        let (side, used, length) = (self.compiled.target.home(), stack.shaped.byte_count(), layer.shaped.byte_count());
        if used + length > stack.owned_bytes(side) {
            let larger = self.resized(stack, side, 2 * used + length)?;
            self.release(&mut Some(std::mem::replace(stack, larger)));
        }
        self.copy(layer, stack, (side, used), length)?;
        stack.shaped.shape[0] += 1;
        check_stack(instruction, stack, used + length)
    }

    /// With no trips, a stack's other axes are those that the first trip would have given, or 0 where data decides.
    fn empty_stacks(
        &mut self,
        body: &Branch,
        parent: &Frame,
        carried: &Frame,
        stacks: &mut Frame,
    ) -> Result<(), Error> {
        if stacks.is_empty() {
            return Ok(());
        }
        let (program, mut given) = (&self.compiled.program, Vec::new());
        let values = carried.iter().chain(body.captures.iter().map(|&slot| &parent[slot]));
        for (&id, value) in body.plan.slots[2..].iter().zip(values).filter(|(id, _)| !program.fact(**id).is_known()) {
            let Some(value) = value else { continue };
            let ty = Type::fixed(value.shaped.dtype, &value.shaped.shape);
            if ty.element_count() > Some(Fact::SMALL) || value.nearest(Side::Host).is_none() {
                given.push((id, ty.into()));
                continue;
            }
            let mut on_host = value.borrowed();
            self.bring(&mut on_host, id, Side::Host)?;
            given.push((id, Fact::from_bytes(ty, on_host.as_slice())));
            self.release(&mut Some(on_host));
        }
        let yielded = self.compiled.program.infer_region(body.id, given);
        for (stack, layer) in stacks.iter_mut().zip(&yielded[1 + carried.len()..]) {
            let sizes = layer.ty().dims().unwrap_or_default().iter().map(|dim| dim.unwrap_or(0));
            *stack = Some(Held::over(
                Shaped { dtype: layer.ty().dtype(), shape: [0].into_iter().chain(sizes).collect() },
                Bytes::EMPTY,
            ));
        }
        Ok(())
    }
}
