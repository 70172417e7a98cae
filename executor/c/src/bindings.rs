//! `OrtIoBinding`: a run's inputs and outputs, kept from one run to the next. It shares the values that are bound.

use std::sync::Mutex;

use crate::allocators::Allocator;
use crate::exchange::{self, Input, Output};
use crate::memory::MemoryInfo;
use crate::pointers::{In, New, Out, Text};
use crate::run_options::RunOptions;
use crate::sessions::Session;
use crate::status::{Outcome, guarded, lock};
use crate::values::Value;

pub struct IoBinding(Mutex<Bound>);

#[derive(Default)]
struct Bound {
    inputs: Vec<Input>,
    outputs: Vec<Output>,
    /// For each output, its target or else what the last run gave.
    results: Vec<Value>,
}

impl IoBinding {
    fn bind_output(&self, name: &str, target: Option<Value>) {
        let mut bound = lock(&self.0);
        let result = target.clone().unwrap_or(Value::Absent);
        let output = Output { name: name.into(), target };
        if let Some(position) = bound.outputs.iter().position(|output| output.name == name) {
            bound.outputs[position] = output;
            bound.results[position] = result;
        } else {
            bound.outputs.push(output);
            bound.results.push(result);
        }
    }
}

pub extern "C" fn CreateIoBinding(session: In<Session>, out: New<IoBinding>) -> Outcome {
    guarded(|| session.get().and_then(|_| out.give(IoBinding(Mutex::default()))))
}

pub extern "C" fn BindInput(binding: In<IoBinding>, name: Text, value: In<Value>) -> Outcome {
    guarded(|| {
        let input = Input { name: name.get()?.into(), value: value.get()?.clone() };
        let inputs = &mut lock(&binding.get()?.0).inputs;
        match inputs.iter_mut().find(|earlier| earlier.name == input.name) {
            Some(earlier) => *earlier = input,
            None => inputs.push(input),
        }
        Ok(())
    })
}

pub extern "C" fn BindOutput(binding: In<IoBinding>, name: Text, value: In<Value>) -> Outcome {
    guarded(|| {
        binding.get()?.bind_output(name.get()?, Some(value.get()?.clone()));
        Ok(())
    })
}

/// Each run gives the output a new value, so its shape may change.
pub extern "C" fn BindOutputToDevice(binding: In<IoBinding>, name: Text, memory: In<MemoryInfo>) -> Outcome {
    guarded(|| {
        memory.get()?.require_host()?;
        binding.get()?.bind_output(name.get()?, None);
        Ok(())
    })
}

pub extern "C" fn ClearBoundInputs(binding: In<IoBinding>) {
    guarded(|| binding.get().map(|binding| lock(&binding.0).inputs.clear()));
}

pub extern "C" fn ClearBoundOutputs(binding: In<IoBinding>) {
    guarded(|| {
        let mut bound = lock(&binding.get()?.0);
        bound.outputs.clear();
        bound.results.clear();
        Ok(())
    });
}

pub extern "C" fn RunWithBinding(session: In<Session>, options: In<RunOptions>, binding: In<IoBinding>) -> Outcome {
    guarded(|| {
        let mut bound = lock(&binding.get()?.0);
        bound.results = exchange::run(session.get()?, options.optional(), &bound.inputs, &bound.outputs)?;
        Ok(())
    })
}

/// Gives the names back to back with no NULs, and the length of each.
pub extern "C" fn GetBoundOutputNames(
    binding: In<IoBinding>,
    allocator: Allocator,
    names: Out<*mut u8>,
    lengths: Out<*mut usize>,
    count: Out<usize>,
) -> Outcome {
    guarded(|| {
        names.check()?;
        lengths.check()?;
        let outputs = &lock(&binding.get()?.0).outputs;
        let joined = allocator.copy(&Vec::from_iter(outputs.iter().flat_map(|output| output.name.bytes())))?;
        let sizes = allocator.copy(&Vec::from_iter(outputs.iter().map(|output| output.name.len())))?;
        count.write(outputs.len())?;
        names.write(joined.hand_over())?;
        lengths.write(sizes.hand_over())
    })
}

/// The caller releases each value, and frees the array.
pub extern "C" fn GetBoundOutputValues(
    binding: In<IoBinding>,
    allocator: Allocator,
    values: Out<*mut *mut Value>,
    count: Out<usize>,
) -> Outcome {
    guarded(|| {
        values.check()?;
        let results = lock(&binding.get()?.0).results.clone();
        count.write(results.len())?;
        values.write(allocator.hand_over_objects(results)?)
    })
}
