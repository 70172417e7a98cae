//! One run of a session, from C's values to C's values.
//!
//! Inputs are borrowed, and an output that the caller has allocated is written in place. C lets those overlap in any way,
//! where Rust lends memory either to one writer or to readers. So the outputs claim their memory first, in order. One
//! that overlaps an earlier claim is computed apart, and copied afterwards. An input that is exactly an output, as a language
//! model's cache is, goes to the run as that output's buffer. Any other input that overlaps a claim is copied beforehand.

#![allow(unsafe_code)]

use std::collections::{BTreeMap, HashMap};

use oarlock_executor::onnxruntime::{SessionProfile, is_wrapped_scalar};
use oarlock_executor::{self as executor, Interface, Outputs, Tensor};

use crate::dense::{Dense, Lent};
use crate::logger::Severity;
use crate::run_options::RunOptions;
use crate::sessions::Session;
use crate::status::{Reason, Result, Status};
use crate::values::Value;

#[derive(Clone)]
pub struct Input {
    pub name: String,
    pub value: Value,
}

#[derive(Clone)]
pub struct Output {
    pub name: String,
    /// A tensor that the result is written to. With anything else, or nothing, the result is a new value.
    pub target: Option<Value>,
}

/// An output's memory, which a run writes in place.
struct Claim<'a> {
    output: &'a str,
    tensor: &'a Dense,
    /// The input that the memory holds when the run starts.
    input: Option<&'a str>,
}

/// Claims whose memory is disjoint.
#[derive(Default)]
struct Claims<'a> {
    claims: Vec<Claim<'a>>,
    /// The position of each claim that has any bytes, by its first address.
    by_address: BTreeMap<usize, usize>,
}

impl<'a> Claims<'a> {
    /// The last claim that overlaps a tensor.
    fn overlapping(&mut self, tensor: &Dense) -> Option<&mut Claim<'a>> {
        let addresses = tensor.addresses();
        let (_, &position) = self.by_address.range(..addresses.end).next_back()?;
        let claim = &mut self.claims[position];
        (!addresses.is_empty() && addresses.start < claim.tensor.addresses().end).then_some(claim)
    }

    /// Claims the tensor for an output if it can, and says whether it has.
    fn claim(&mut self, output: &'a str, tensor: &'a Dense) -> bool {
        if !tensor.is_direct() || self.overlapping(tensor).is_some() {
            return false;
        }
        if !tensor.addresses().is_empty() {
            self.by_address.insert(tensor.addresses().start, self.claims.len());
        }
        self.claims.push(Claim { output, tensor, input: None });
        true
    }

    /// What a run is given for an input, unless that comes in a claim's memory. It borrows nothing that is claimed.
    fn admit(&mut self, interface: &Interface, input: &'a Input) -> Result<Option<executor::Value<Lent<'a>>>> {
        if let Value::Dense(tensor) = &input.value
            && interface.input(&input.name).is_some_and(|declared| is_wrapped_scalar(declared, &tensor.shape.sizes))
        {
            let scalar = Tensor::from_bytes(tensor.dtype, &[], tensor.lend()?.view().bytes())?;
            return Ok(Some(executor::Value::Tensor(scalar.into())));
        }
        if let Value::Dense(tensor) = &input.value
            && let Some(claim) = self.overlapping(tensor)
        {
            let is_same = claim.tensor.addresses() == tensor.addresses() && claim.tensor.is_like(tensor);
            if is_same && claim.input.is_none() && interface.input(&input.name).is_some_and(|input| input.is_plain()) {
                claim.input = Some(&input.name);
                return Ok(None);
            }
            return Ok(Some(executor::Value::Tensor(tensor.lend()?.into_tensor()?.into())));
        }
        input.value.to_input().map(Some)
    }
}

/// Runs the session, and gives a value for each of the outputs.
pub fn run(
    session: &Session,
    options: Option<&RunOptions>,
    inputs: &[Input],
    outputs: &[Output],
) -> Result<Vec<Value>> {
    let outcome = attempt(session, options, inputs, outputs);
    if let Err(Status { reason: Reason::NodeFailed | Reason::IndexOutOfRange, message }) = &outcome {
        let logger = options.map_or_else(|| session.logger.clone(), |options| options.logger(&session.logger));
        logger.log(Severity::Error, || message.clone());
    }
    outcome
}

fn attempt(
    session: &Session,
    options: Option<&RunOptions>,
    inputs: &[Input],
    outputs: &[Output],
) -> Result<Vec<Value>> {
    if outputs.is_empty() {
        return Err(Status::invalid("no output is asked for"));
    }
    let interface = &session.interface;
    let mut claims = Claims::default();
    // Each output's value, once it has one. An output that is asked for twice is computed once.
    let mut values: HashMap<&str, Value> = HashMap::new();
    let mut names = Vec::new();
    let mut is_listed = vec![false; interface.outputs().len()];
    for Output { name, target } in outputs {
        if std::mem::replace(&mut is_listed[interface.output_position(name)?], true) {
            continue;
        }
        names.push(name.as_str());
        if let Some(value @ Value::Dense(tensor)) = target
            && interface.output(name).is_some_and(|output| output.is_plain())
            && claims.claim(name, tensor)
        {
            values.insert(name, value.clone());
        }
    }

    let results = execute(session, options, inputs, claims, &names)?;
    let declarations: Vec<_> = results.iter().filter_map(|(name, _)| interface.output(name)).collect();
    for (output, result) in declarations.into_iter().zip(results.into_tensors()) {
        values.insert(&output.name, Value::from_result(result, output)?);
    }
    outputs.iter().map(|output| deliver(output, &values[output.name.as_str()])).collect()
}

/// Computes the outputs with these names, and gives those that have no claim.
fn execute<'a>(
    session: &Session,
    options: Option<&RunOptions>,
    inputs: &'a [Input],
    mut claims: Claims<'a>,
    names: &[&str],
) -> Result<Outputs<executor::Value>> {
    let executor = session.executor(|name| inputs.iter().any(|input| input.name == name))?;
    let interface = executor.interface();
    let mut admitted = Vec::with_capacity(inputs.len());
    for input in inputs {
        admitted.extend(claims.admit(interface, input)?.map(|value| (&input.name, value)));
    }
    let tensors = interface.split_inputs(admitted)?;
    let mut buffers = Vec::with_capacity(claims.claims.len());
    for Claim { output, tensor, input } in claims.claims {
        // SAFETY: claims do not overlap each other, and `admit` has borrowed no input that overlaps one.
        let buffer = unsafe { tensor.as_buffer() }?;
        buffers.push((output, if let Some(input) = input { buffer.also_input(input) } else { buffer }));
    }

    let session_profile = session.profile();
    let own_profile = options.and_then(RunOptions::profile_prefix).map(SessionProfile::new);
    let mut run_options = executor::RunOptions::default().seed(session.draw_seed()).outputs(names);
    if let Some(options) = options {
        run_options = run_options.cancellation(&options.cancellation);
    }
    if let Some(profile) = own_profile.as_ref().or(session_profile.as_deref()) {
        run_options = run_options.profile(profile.collector());
    }
    let results =
        executor.run_into(tensors.iter().map(|(name, tensor)| (name, tensor.view())), buffers, run_options)?;
    if let Some(profile) = own_profile {
        profile.save()?;
    }
    Ok(interface.join_outputs(results)?)
}

/// The value that the caller gets for an output: its target with the result in it, or else the result itself.
fn deliver(output: &Output, result: &Value) -> Result<Value> {
    match (&output.target, result) {
        (Some(Value::Dense(target)), Value::Dense(written)) if std::sync::Arc::ptr_eq(target, written) => {
            Ok(result.clone())
        }
        (Some(target), _) if target.is_tensor() => {
            target.copy_from(result).map_err(|cause| Status::invalid(format!("output {:?}: {cause}", output.name)))?;
            Ok(target.clone())
        }
        _ => Ok(result.clone()),
    }
}
