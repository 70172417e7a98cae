//! Prepares and runs kernels outside any executor.

use oarlock_ir::{DType, Fact, Formula, Op};
use oarlock_kernels::{Bytes, Call, Crew, Error, Kernel, Layout, Operand, Request, Team, reference};

use super::{Draw, Fenced, Value};

/// Runs a kernel on fenced memory. With `in_place`, result 0 lies on that input.
pub fn execute(
    kernel: &dyn Kernel,
    team: &mut Team,
    inputs: &[Fenced],
    results: &[Layout],
    in_place: Option<usize>,
) -> Vec<Value> {
    let outputs: Vec<_> = results.iter().map(|layout| Fenced::new(layout.extent(), layout.dtype.size())).collect();
    let outputs: Vec<_> =
        in_place.map(|input| &inputs[input]).into_iter().chain(&outputs[in_place.is_some().into()..]).collect();
    let scratch = Fenced::new(kernel.scratch(), 64);
    let ranges = Vec::from_iter(inputs.iter().map(Fenced::range));
    let targets = Vec::from_iter(outputs.iter().map(|output| output.range()));
    // SAFETY: every range was allocated for its layout.
    team.lead(|crew| kernel.run(&unsafe { Call::new(&ranges, &targets, scratch.range(), crew, 0) })).unwrap();
    scratch.contents();
    results
        .iter()
        .zip(outputs)
        .map(|(layout, output)| Value { layout: layout.clone(), bytes: output.contents() })
        .collect()
}

/// Builds a request, and gives it to `prepare`.
pub fn prepared(
    op: &Op,
    values: &[Value],
    prepare: impl FnOnce(&Request<'_>) -> Box<dyn Kernel>,
) -> Option<(Box<dyn Kernel>, Vec<Layout>)> {
    let fact = |(position, value): (usize, &Value)| {
        if op.reads_as_size(position) {
            Fact::from_bytes(value.layout.ty(), &value.bytes)
        } else {
            value.layout.ty().into()
        }
    };
    let facts: Vec<Fact> = values.iter().enumerate().map(fact).collect();
    let results: Vec<_> = oarlock_ir::infer(op, &facts.iter().collect::<Vec<_>>())
        .ok()?
        .map(|fact| Layout::of(fact.ty()).unwrap())
        .collect();
    let operands: Vec<_> =
        values.iter().zip(&facts).map(|(value, fact)| Operand { layout: &value.layout, fact }).collect();
    (results[0].count() > 0)
        .then(|| (prepare(&Request { op, operands: &operands, results: &results }), results.clone()))
}

/// What the reference kernels give. `None` if the operands do not fit, or the result is empty.
pub fn expected(op: &Op, values: &[Value]) -> Option<Vec<Value>> {
    if let Some(formula) = op.epilogue() {
        let (own, extra) = values.split_at(values.len() - op.epilogue_operands());
        let bare = expected(&Op::Cast(DType::F32), &expected(&op.with_epilogue(None)?, own)?)?;
        return expected(&Op::Formula(formula.clone()), &[&bare[..], extra].concat());
    }
    let (kernel, results) = prepared(op, values, |request| reference::prepare(request).unwrap())?;
    Some(execute(&*kernel, &mut Team::new(None), &Vec::from_iter(values.iter().map(Value::fenced)), &results, None))
}

/// The reference kernel's error, if it gives one.
pub fn failure(op: &Op, values: &[Value]) -> Option<Error> {
    let (kernel, results) = prepared(op, values, |request| reference::prepare(request).unwrap())?;
    let words = |length: usize| vec![0_u64; length.div_ceil(8)];
    let mut scratch = words(kernel.scratch());
    let mut result = words(results[0].extent());
    let inputs: Vec<_> = values.iter().map(|value| Bytes::of(&value.bytes)).collect();
    let outputs = [Bytes::of_mut(&mut result).part(0, results[0].extent())];
    // SAFETY: every range was just allocated for its layout.
    kernel.run(&unsafe { Call::new(&inputs, &outputs, Bytes::of_mut(&mut scratch), Crew::ALONE, 0) }).err()
}

/// Gives an operation an epilogue, and operands for it of any shapes that broadcast. Returns the factor on the
/// tolerance: an epilogue may cancel or clamp the largest sums, and leave their rounding error beside smaller results.
pub fn add_epilogue(draw: &mut Draw, op: &mut Op, values: &mut Vec<Value>, bare: &Value, formula: Formula) -> f64 {
    let shape = &bare.layout.shape[..];
    for _ in 1..formula.inputs() {
        let own = match draw.below(12) {
            0 => [&[2], shape].concat(),
            1 | 2 => draw.within(shape),
            3..7 => shape.to_vec(),
            _ => shape[shape.len().saturating_sub(1)..].to_vec(),
        };
        values.push(draw.floats(&own));
    }
    *op = op.with_epilogue(Some(formula)).unwrap();
    let largest = |value: &Value| value.numbers().into_iter().fold(1.0, |largest: f64, x| largest.max(x.abs()));
    4.0 * expected(op, values).map_or(1.0, |finished| (largest(bare) / largest(&finished[0])).max(1.0))
}
