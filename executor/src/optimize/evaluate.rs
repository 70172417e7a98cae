//! Runs one operation at once, on values that are known before the run: for constant folding and shape arithmetic.

#![allow(unsafe_code)]

use oarlock_ir::{Constant, Fact, Op};
use oarlock_kernels::{self as kernels, Bytes, Call, Crew, Layout, Machine, Operand, Request};

/// Zeroed memory that is aligned for any element and for scratch space.
#[derive(Debug)]
pub(crate) struct HostBytes(oarlock_device::Buffer);

impl HostBytes {
    fn zeroed(length: usize) -> Result<Self, String> {
        let buffer = oarlock_device::Device::host().allocate(length);
        buffer.map(Self).map_err(|cause| cause.to_string())
    }

    /// The elements of a value that is known.
    pub fn of(fact: &Fact) -> Result<Self, String> {
        let bytes = fact.to_bytes().ok_or("a size is not known before the run")?;
        let mut aligned = Self::zeroed(bytes.len())?;
        aligned.as_mut_slice().copy_from_slice(&bytes);
        Ok(aligned)
    }

    pub fn as_slice(&self) -> &[u8] {
        self.0.host_bytes().unwrap_or_default()
    }

    fn as_mut_slice(&mut self) -> &mut [u8] {
        self.0.host_bytes_mut().unwrap_or_default()
    }
}

/// The bytes of each result, given each operand's fact and its aligned bytes.
fn evaluate(
    machine: &Machine,
    op: &Op,
    facts: &[&Fact],
    bytes: &[&[u8]],
    results: &[Fact],
) -> Result<Vec<HostBytes>, String> {
    let layout = |fact: &Fact| Layout::of(fact.ty()).ok_or("a shape is not known before the run");
    let layouts = facts.iter().map(|fact| layout(fact)).collect::<Result<Vec<_>, _>>()?;
    let results = results.iter().map(layout).collect::<Result<Vec<_>, _>>()?;
    let mut buffers = results.iter().map(|layout| HostBytes::zeroed(layout.extent())).collect::<Result<Vec<_>, _>>()?;
    if results.iter().all(|layout| layout.count() == 0) {
        return Ok(buffers);
    }
    assert!(layouts.iter().map(Layout::extent).eq(bytes.iter().map(|bytes| bytes.len())), "a value is not of its type");
    let operands: Vec<_> = layouts.iter().zip(facts).map(|(layout, fact)| Operand { layout, fact }).collect();
    let kernel = kernels::prepare(machine, &Request { op, operands: &operands, results: &results }, None)
        .map_err(|cause| cause.0)?;
    let mut scratch = HostBytes::zeroed(kernel.scratch())?;
    let inputs: Vec<_> = bytes.iter().map(|bytes| Bytes::of(bytes)).collect();
    let outputs: Vec<_> = buffers.iter_mut().map(|buffer| Bytes::of_mut(buffer.as_mut_slice())).collect();
    // SAFETY: the inputs are aligned and were checked against their layouts, and the rest was just allocated to size.
    let call = unsafe { Call::new(&inputs, &outputs, Bytes::of_mut(scratch.as_mut_slice()), Crew::ALONE, 0) };
    kernel.run(&call).map_err(|cause| cause.0)?;
    Ok(buffers)
}

/// Fills in the elements of `results`, from operands that are all known.
pub(super) fn on_facts(machine: &Machine, op: &Op, operands: &[&Fact], results: &mut [Fact]) -> Result<(), String> {
    let held = operands.iter().map(|fact| HostBytes::of(fact)).collect::<Result<Vec<_>, _>>()?;
    let buffers = evaluate(machine, op, operands, &held.iter().map(HostBytes::as_slice).collect::<Vec<_>>(), results)?;
    for (result, buffer) in results.iter_mut().zip(buffers) {
        *result = Fact::from_bytes(result.ty().clone(), buffer.as_slice());
    }
    Ok(())
}

/// Folds an instruction on constants. One that fails is left for the run, which may never reach it.
pub(super) fn on_constants(machine: &Machine, op: &Op, operands: &[Constant]) -> Option<Vec<Constant>> {
    let loaded: Vec<Constant> = operands.iter().map(|operand| operand.load().ok()).collect::<Option<_>>()?;
    let bytes: Vec<&[u8]> = loaded.iter().map(Constant::bytes).collect::<Option<_>>()?;
    // Rules look only at the elements of sizes, and a fact would be a second copy of any other.
    let fact = |(position, constant): (usize, &Constant)| {
        if op.reads_as_size(position) { Fact::from_bytes(constant.ty(), bytes[position]) } else { constant.ty().into() }
    };
    let facts: Vec<Fact> = loaded.iter().enumerate().map(fact).collect();
    let facts: Vec<&Fact> = facts.iter().collect();
    let results: Vec<Fact> = oarlock_ir::infer(op, &facts).ok()?.collect();
    let buffers = evaluate(machine, op, &facts, &bytes, &results).ok()?;
    let mut constants = Vec::with_capacity(results.len());
    for (fact, buffer) in results.iter().zip(buffers) {
        constants.push(Constant::from_bytes(fact.ty().dtype(), &fact.ty().shape()?, buffer.as_slice()).ok()?);
    }
    Some(constants)
}
