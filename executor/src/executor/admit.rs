//! Checks a call's inputs against the signature, and lends them to the root frame.

#![allow(unsafe_code)]

use std::sync::Arc;

use oarlock_device::Stream;
use oarlock_ir::Type;

use crate::front::device_tensor::Given;
use crate::front::scope::{Found, Variable};
use crate::front::signature::{Inputs, Signature};
use crate::memory::{RunEnd, TensorBuffer};
use crate::run::{FrameValue, OpenCaches, Target, Targets};
use crate::{DeviceTensor, Error, Input, Port};

/// Where a call's inputs come from.
pub(super) struct Sources<'s, 'list, 'a> {
    pub given: &'s mut Inputs<'list, 'a>,
    /// Some of these may hold an input.
    pub targets: &'s Targets<'s>,
    /// What the scope has for each variable's input, by that one's position.
    pub loaded: &'s mut dyn Iterator<Item = (usize, &'s mut Option<Found>)>,
}

impl Signature {
    /// # Safety
    /// The input must stay borrowed until the value, and all others of its run, have been dropped.
    unsafe fn hold(
        &self,
        position: usize,
        input: Input<'_>,
        stream: &Stream,
        end: &RunEnd,
    ) -> Result<FrameValue, Error> {
        let Port { name, ty, .. } = &self.inputs[position];
        let value = match input.0 {
            Given::Host(tensor) => match tensor.in_other_layout(ty.dtype())? {
                Some(converted) => FrameValue::of_tensor(converted),
                // SAFETY: the tensor is the input, which this method's contract keeps borrowed for as long as the value.
                None => unsafe { FrameValue::input(tensor) },
            },
            Given::Foreign(..) if stream.device().is_host() => {
                return Err(Error::input(format!("input {name:?} is on a device, and the executor is not")));
            }
            Given::Foreign(shaped, address) => {
                // SAFETY: whoever made the input keeps its memory as it is until the run's work, which only reads it, ends.
                let buffer = unsafe { stream.device().borrow_memory(address, shaped.byte_count()) };
                let storage = Arc::new(TensorBuffer::foreign(buffer));
                FrameValue::device_input(
                    &DeviceTensor { dtype: shaped.dtype, shape: shaped.shape, storage },
                    stream,
                    end,
                )?
            }
            Given::Device(tensor) if tensor.dtype.is_text() && ty.dtype().is_text() && tensor.dtype != ty.dtype() => {
                FrameValue::of_tensor(tensor.download()?.view().to_strings_as(ty.dtype())?)
            }
            Given::Device(tensor) if tensor.storage.buffer().device() == stream.device() => {
                FrameValue::device_input(tensor, stream, end)?
            }
            Given::Device(tensor) => {
                let message = format!("input {name:?} is on another device ({}) than the executor's", tensor.place());
                return Err(Error::input(message).with_line("download it, or use `Options::shared_device`"));
            }
        };
        self.checked(position, value)
    }

    /// The value, if it has a type and a shape that its input takes.
    fn checked(&self, position: usize, value: FrameValue) -> Result<FrameValue, Error> {
        let port @ Port { name, ty, .. } = &self.inputs[position];
        let dtype = value.shaped.dtype;
        let shape = &value.shaped.shape;
        if dtype != ty.dtype() || !ty.admits(shape) {
            return Err(
                self.input_error(format!("input {name:?} is {}, but must be {port}", Type::fixed(dtype, shape)))
            );
        }
        Ok(value)
    }

    /// Checks the inputs and lends them to the root frame's first slots. What the scope holds fills those that are left.
    ///
    /// # Safety
    /// The frame must be cleared while all the sources and the executor are still borrowed.
    pub(super) unsafe fn admit(
        &self,
        Sources { given, targets, loaded }: Sources<'_, '_, '_>,
        caches: &mut OpenCaches<'_>,
        stream: &Stream,
        end: &RunEnd,
        frame: &mut [Option<FrameValue>],
    ) -> Result<(), Error> {
        let mut lend = |position: usize, value| match frame[position].replace(value) {
            Some(_) => Err(self.input_error(format!("input {:?} is given twice", self.inputs[position].name))),
            None => Ok(()),
        };
        for input in given {
            let (position, input) = input?;
            // SAFETY: the value goes into the frame, which is cleared while the inputs are still borrowed.
            lend(position, unsafe { self.hold(position, input, stream, end) }?)?;
        }
        for (_, Target { shaped, bytes, input }) in targets.iter() {
            if let &Some(position) = input {
                lend(position, self.checked(position, FrameValue::lasting(shaped.clone(), *bytes))?)?;
            }
        }
        for (position, found) in loaded {
            if frame[position].is_some() {
                continue;
            }
            if let Some(Found { value: Variable::Tensor(tensor), .. }) = &*found {
                // SAFETY: the value goes into the frame, which is cleared while `loaded` is still borrowed.
                frame[position] = Some(unsafe { self.hold(position, tensor.into(), stream, end) }?);
            } else if let Some(Found { value: Variable::Cache(prefix), is_own }) = found.take() {
                frame[position] = Some(self.checked(position, caches.admit(position, prefix, is_own)?)?);
            }
        }
        let mut missing = Vec::new();
        for (slot, (name, default)) in frame.iter_mut().zip(&self.defaults).filter(|(slot, _)| slot.is_none()) {
            match default {
                // SAFETY: the executor owns the default, and is still borrowed when the frame is cleared.
                Some(default) => *slot = Some(unsafe { FrameValue::input(default.view()) }),
                None => missing.push(format!("{name:?}")),
            }
        }
        match &missing[..] {
            [] => Ok(()),
            [name] => Err(self.input_error(format!("input {name} is missing"))),
            names => Err(self.input_error(format!("inputs {} are missing", names.join(", ")))),
        }
    }
}
