//! Runs a program one instruction at a time on the reference kernels, giving every value memory of its own.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::error::Error;

use oarlock_ir::{Constant, DType, Fact, Instruction, Op, Program, RegionId, ValueId, infer};
use oarlock_kernels::{Bytes, Call, Crew, Layout, Operand, Request, reference};

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;
pub type Values = HashMap<ValueId, Constant>;

pub const SEED: u64 = 7;
/// Larger results are refused, and so never generated: they would be slow.
const MOST_ELEMENTS: usize = 40_000;
/// So are larger results of float arithmetic, whose rounding errors would drown those of small ones.
const LARGEST: f32 = 128.0;

pub fn bytes(tensor: &Constant) -> &[u8] {
    tensor.bytes().expect("it is in memory")
}

/// The largest magnitude among `f32` elements, which is NaN if any is. It is 0 for other types.
pub fn peak(tensor: &Constant) -> f32 {
    let floats: &[f32] = if tensor.dtype() == DType::F32 { bytemuck::cast_slice(bytes(tensor)) } else { &[] };
    floats.iter().map(|value| value.abs()).max_by(f32::total_cmp).unwrap_or(0.0)
}

pub fn run(program: &Program, inputs: &[Constant]) -> Result<Vec<Constant>> {
    region(program, program.root(), inputs, &mut Values::new())
}

fn region(program: &Program, id: RegionId, arguments: &[Constant], values: &mut Values) -> Result<Vec<Constant>> {
    let region = program.region(id);
    for (&parameter, argument) in region.parameters().iter().zip(arguments) {
        if !program.ty(parameter).covers(&argument.ty()) {
            return Err("an argument does not have its parameter's type".into());
        }
        values.insert(parameter, argument.clone());
    }
    for instruction in region.instructions().iter().map(|&id| program.instruction(id)) {
        let results = execute(program, instruction, values)?;
        values.extend(instruction.results().iter().copied().zip(results));
    }
    Ok(region.results().iter().map(|value| values[value].clone()).collect())
}

pub fn execute(program: &Program, instruction: &Instruction, values: &mut Values) -> Result<Vec<Constant>> {
    let operands: Vec<_> = instruction.operands().iter().map(|value| values[value].clone()).collect();
    let results = match instruction.op() {
        Op::If => region(program, instruction.regions()[usize::from(number(&operands[0])? == 0)], &[], values)?,
        Op::Loop => repeat(program, instruction.regions()[0], &operands, values)?,
        op => apply(op, &operands)?,
    };
    for (&value, result) in instruction.results().iter().zip(&results) {
        assert!(program.ty(value).covers(&result.ty()), "a rule gave {} for {}", program.ty(value), result.ty());
    }
    Ok(results)
}

fn number(tensor: &Constant) -> Result<i64> {
    Ok(Fact::from_bytes(tensor.ty(), bytes(tensor)).scalar().ok_or("one element is needed")?.to_i64())
}

fn repeat(program: &Program, body: RegionId, operands: &[Constant], values: &mut Values) -> Result<Vec<Constant>> {
    let mut goes_on = number(&operands[1])? != 0;
    let mut carried = operands[2..].to_vec();
    let mut trips = Vec::new();
    let arguments = |trip: usize, carried: &[Constant]| {
        [&[Constant::scalar(trip as i64), Constant::scalar(true)], carried].concat()
    };
    let parameters = program.region(body).parameters();
    while goes_on && (trips.len() as i64) < number(&operands[0])? {
        let mut yielded = region(program, body, &arguments(trips.len(), &carried), values)?;
        trips.push(yielded.split_off(1 + carried.len()));
        goes_on = number(&yielded[0])? != 0;
        carried = yielded.split_off(1);
        if !parameters[2..].iter().zip(&carried).all(|(&declared, next)| program.ty(declared).covers(&next.ty())) {
            return Err("a carried value has left its type".into());
        }
    }
    // With no trips, the layers would have had the types that follow from what enters the body.
    let captures = program.captures(body).into_iter().filter(|&value| !program.fact(value).is_known());
    let entering = parameters[2..].iter().copied().zip(&carried).chain(captures.map(|value| (value, &values[&value])));
    let inferred = program.infer_region(body, entering.map(|(value, tensor)| (value, tensor.ty().into())));
    for (position, fact) in inferred[1 + carried.len()..].iter().enumerate() {
        let layers: Vec<&Constant> = trips.iter().map(|yielded| &yielded[position]).collect();
        let shape = layers.first().map(|first| first.shape().to_vec()).or(fact.ty().shape());
        let shape = shape.filter(|shape| layers.iter().all(|layer| layer.shape() == shape)).ok_or("no one shape")?;
        let all = layers.iter().map(|layer| bytes(layer)).collect::<Vec<_>>().concat();
        carried.push(Constant::from_bytes(fact.ty().dtype(), &[&[layers.len()], &shape[..]].concat(), &all)?);
    }
    Ok(carried)
}

/// Any operation that has no regions.
pub fn apply(op: &Op, operands: &[Constant]) -> Result<Vec<Constant>> {
    if let Op::Constant(constant) = op {
        return Ok(vec![constant.load()?]);
    }
    let fact = |(position, tensor): (usize, &Constant)| {
        if op.reads_as_size(position) { Fact::from_bytes(tensor.ty(), bytes(tensor)) } else { tensor.ty().into() }
    };
    let facts: Vec<Fact> = operands.iter().enumerate().map(fact).collect();
    let layout = |fact: &Fact| Layout::of(fact.ty()).expect("every size is known");
    let results: Vec<_> = infer(op, &facts.iter().collect::<Vec<_>>())?.map(|fact| layout(&fact)).collect();
    if results.iter().any(|result| result.count() > MOST_ELEMENTS) {
        return Err("a result has too many elements".into());
    }

    let mut memory: Vec<_> = results.iter().map(|result| vec![0_u64; result.extent().div_ceil(8)]).collect();
    if results.len() > 1 || results[0].count() > 0 {
        let layouts: Vec<_> = facts.iter().map(layout).collect();
        let given: Vec<_> = layouts.iter().zip(&facts).map(|(layout, fact)| Operand { layout, fact }).collect();
        let kernel = reference::prepare(&Request { op, operands: &given, results: &results })?;
        let inputs: Vec<_> = operands.iter().map(|tensor| Bytes::of(bytes(tensor))).collect();
        let outputs: Vec<_> =
            memory.iter_mut().zip(&results).map(|(words, ty)| Bytes::of_mut(words).part(0, ty.extent())).collect();
        let mut scratch = vec![0_u64; kernel.scratch().div_ceil(8)];
        // SAFETY: the ranges are allocations of words, of the sizes asked for, and those written are separate.
        kernel.run(&unsafe { Call::new(&inputs, &outputs, Bytes::of_mut(&mut scratch), Crew::ALONE, SEED) })?;
    }
    let tensor = |(words, result): (&Vec<u64>, &Layout)| {
        let tensor =
            Constant::from_bytes(result.dtype, &result.shape, &bytemuck::cast_slice(words)[..result.extent()])?;
        let is_tame = peak(&tensor) <= LARGEST || matches!(op, Op::Cast(_));
        if is_tame { Ok(tensor) } else { Err("a result is too large".into()) }
    };
    memory.iter().zip(&results).map(tensor).collect()
}
