//! Outputs that go into the caller's own memory.
//!
//! A segment on the host writes such an output where it belongs. One that comes from a device or a branch, or whose memory
//! holds an input too, is computed apart and copied when the run has ended.

#![allow(unsafe_code)]

use std::marker::PhantomData;

use oarlock_ir::Type;
use oarlock_kernels::Bytes;

use super::{FrameValue, Run, Values, filled};
use crate::front::signature::Signature;
use crate::front::tensor::Shaped;
use crate::hardware::Side;
use crate::{Error, ErrorKind, OutputBuffer, TensorView};

/// The caller's memory for one output.
pub(crate) struct Target {
    pub shaped: Shaped,
    pub bytes: Bytes,
    /// The input that it holds when the run starts, if any.
    pub input: Option<usize>,
}

/// A call's targets, by the positions of their outputs. They are the call's alone while this lives.
#[derive(Default)]
pub(crate) struct Targets<'a> {
    by_output: Vec<Option<Target>>,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Targets<'a> {
    pub fn add(&mut self, signature: &Signature, name: &str, buffer: OutputBuffer<'a>) -> Result<(), Error> {
        let output = signature.interface.port_position(&signature.output_names, name)?;
        let input = buffer.input.map(|input| signature.input_position(input)).transpose()?;
        self.by_output.resize_with(signature.outputs.len(), || None);
        let target = Target { shaped: buffer.shaped, bytes: Bytes::of_mut(buffer.bytes), input };
        match self.by_output[output].replace(target) {
            Some(_) => Err(Error::input(format!("output {name:?} is given two buffers"))),
            None => Ok(()),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_output.is_empty()
    }

    pub fn get(&self, output: usize) -> Option<&Target> {
        self.by_output.get(output)?.as_ref()
    }

    /// Each target with its output's position.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &Target)> {
        self.by_output.iter().enumerate().filter_map(|(output, target)| Some((output, target.as_ref()?)))
    }
}

impl Target {
    /// What it holds.
    ///
    /// # Safety
    /// No run may be writing it.
    pub unsafe fn view(&self) -> TensorView<'_> {
        // SAFETY: the bytes are borrowed from the caller for as long as the target lives, and nothing writes them now.
        let bytes = unsafe { std::slice::from_raw_parts(self.bytes.start, self.bytes.length) };
        TensorView { dtype: self.shaped.dtype, shape: self.shaped.shape.clone(), bytes }
    }

    fn holds(&self, value: &FrameValue) -> bool {
        value.bytes(Side::Host).start == self.bytes.start
    }
}

impl Run<'_> {
    /// A value in the target of an output, which must have this type and shape.
    pub(super) fn value_in_target(&self, output: usize, shaped: Shaped) -> Result<FrameValue, Error> {
        let target = filled(self.targets.get(output));
        if target.shaped.dtype == shaped.dtype && target.shaped.shape == shaped.shape {
            return Ok(FrameValue::lasting(shaped, target.bytes));
        }
        let name = &self.program().outputs()[output].name;
        let [given, wanted] = [&target.shaped, &shaped].map(|shaped| Type::fixed(shaped.dtype, &shaped.shape));
        Err(Error::new(ErrorKind::Output, format!("output {name:?} is {wanted}, but its buffer is {given}")))
    }

    /// Copies each of the root region's results that has a target there, unless it lies there already.
    pub fn fill_targets(&mut self, results: &mut Values) -> Result<(), Error> {
        let targets = self.targets;
        if targets.is_empty() {
            return Ok(());
        }
        // A result may be an input whose memory is about to be written over.
        for (output, value) in results.iter_mut().enumerate() {
            if let Some(value) = value
                && value.outlives_the_run()
                && !targets.get(output).is_some_and(|target| target.holds(value))
            {
                *value = self.duplicate(value)?;
            }
        }
        for (output, target) in targets.iter() {
            let value = filled(results[output].as_ref());
            self.value_in_target(output, value.shaped.clone())?;
            if !target.holds(value) {
                // SAFETY: the target is this run's alone, is as long as the value, and no result borrows from it.
                unsafe { self.copy_to(value, Side::Host, target.bytes) }?;
            }
        }
        Ok(())
    }
}
