//! Checks a call's inputs against the signature, and lends them to the root frame.

#![allow(unsafe_code)]

use oarlock_device::{Place, Stream};
use oarlock_ir::Type;

use crate::front::device_tensor::Given;
use crate::front::signature::{Inputs, Signature};
use crate::run::{Frame, Held};
use crate::{DeviceTensor, Error, Input, Port};

impl Signature {
    /// # Safety
    /// The value must be dropped while the input is still borrowed.
    unsafe fn hold(&self, position: usize, input: Input<'_>, stream: &Stream) -> Result<Held, Error> {
        let port @ Port { name, ty, .. } = &self.inputs[position];
        let value = match input.0 {
            // SAFETY: passed on to the caller.
            Given::Host(tensor) => unsafe { Held::input(tensor) },
            Given::Foreign(..) if stream.device().place() == Place::Cpu => {
                return Err(Error::input(format!("input {name:?} is on a device, and the executor is not")));
            }
            Given::Foreign(shaped, address) => Held::on_device(shaped, address, None, stream),
            Given::Device(tensor) if tensor.block.buffer().device() == Some(stream.device()) => {
                Held::device_input(tensor, stream)?
            }
            Given::Device(tensor) => {
                let message = format!("input {name:?} is on another device ({}) than the executor's", tensor.place());
                return Err(Error::input(message).with_line("download it, or use `Options::shared_device`"));
            }
        };
        let (dtype, shape) = (value.shaped.dtype, &value.shaped.shape);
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
    /// The frame must be cleared while the inputs, `loaded` and the executor are still borrowed.
    pub unsafe fn admit(
        &self,
        inputs: &mut Inputs<'_, '_>,
        loaded: &[(usize, DeviceTensor)],
        stream: &Stream,
        frame: &mut Frame,
    ) -> Result<(), Error> {
        for input in inputs {
            let (position, input) = input?;
            // SAFETY: passed on to the caller.
            if frame[position].replace(unsafe { self.hold(position, input, stream) }?).is_some() {
                return Err(self.input_error(format!("input {:?} is given twice", self.inputs[position].name)));
            }
        }
        for (position, tensor) in loaded {
            if frame[*position].is_none() {
                // SAFETY: as above.
                frame[*position] = Some(unsafe { self.hold(*position, tensor.into(), stream) }?);
            }
        }
        let mut missing = Vec::new();
        for (slot, (name, default)) in frame.iter_mut().zip(&self.defaults).filter(|(slot, _)| slot.is_none()) {
            match default {
                // SAFETY: as above.
                Some(default) => *slot = Some(unsafe { Held::input(default.view()) }),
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
