//! Branches and loops.

use oarlock_ir::{DType, Op, ValueId};

use crate::emit::sequence::Ranks;
use crate::emit::{Emitter, resolve_axis};
use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::proto::GraphProto;
use crate::onnx::table::Strings::Understood;
use crate::onnx::table::{Operator, general, many};
use crate::onnx::tensor::declared_type;
use crate::onnx::value::{Form, Value};

const SCAN: &str = "body directions@..9 num_scan_inputs scan_input_axes@9.. scan_input_directions@9.. \
    scan_output_axes@9.. (only for stacked outputs) scan_output_directions@9.. (only for stacked outputs)";

pub const OPERATORS: &[Operator] = &[
    general("If", 1, "else_branch then_branch", branch).strings(Understood),
    general("Loop", 1, "body", repeat).strings(Understood),
    many("Scan", 8, SCAN, |node| if node.since(9) { scan(node, &node.inputs_from(0)?) } else { batched_scan(node) })
        .strings(Understood),
];

fn take_apart(node: &Node, values: &[Value]) -> Result<(Vec<Form>, Vec<ValueId>)> {
    let mut parts = Vec::new();
    let forms = values.iter().map(|value| value.take_apart(node, &mut parts)).collect::<Result<_>>()?;
    Ok((forms, parts))
}

fn branch(node: &Node) -> Result<Vec<Value>> {
    let mut forms = [Vec::new(), Vec::new()];
    let region = |name, forms: &mut Vec<Form>| {
        node.region(Vec::new(), |_| {
            let parts;
            (*forms, parts) =
                take_apart(node, &node.importer.general_subgraph(node, node.required(name, Node::graph)?, &[])?)?;
            Ok(parts)
        })
    };
    let regions = [region("then_branch", &mut forms[0])?, region("else_branch", &mut forms[1])?];
    let joined = forms[0].iter().zip(&forms[1]).map(|(&first, &second)| first.join(second, Ranks::join));
    let joined = joined.collect::<Result<Vec<_>>>()?;
    let mut parts = &node.push(Op::If, &[node.input(0)?], &regions)?[..];
    Ok(joined.into_iter().map(|form| form.put_together(&mut parts)).collect())
}

fn repeat(node: &Node) -> Result<Vec<Value>> {
    let body = node.required("body", Node::graph)?;
    let trips = node.optional_tensor(0)?;
    let condition = node.optional_tensor(1)?;
    let mut initial = node.values_from(2)?;
    for (value, input) in initial.iter_mut().zip(body.input.iter().skip(2)) {
        if input.r#type.as_ref().is_some_and(|ty| ty.optional_type.is_some()) {
            *value = value.clone().with_optional(node, true)?;
        }
    }
    let most_trips = trips.map_or_else(|| node.scalar(DType::I64, i64::MAX), Ok)?;
    let starts = condition.map_or_else(|| node.scalar(DType::Bool, 1_i64), Ok)?;
    loop_over(node, [most_trips, starts], &initial, |counters, carried| {
        let mut arguments = Vec::new();
        for (position, counter) in counters.into_iter().enumerate() {
            let is_vector = declared_rank(body, position) == Some(1);
            arguments.push(if is_vector { node.unsqueeze(counter, &[0])? } else { counter }.into());
        }
        arguments.extend(carried);
        let mut results = node.importer.general_subgraph(node, body, &arguments)?.into_iter();
        let next = results.next().ok_or_else(|| invalid!("its body gives no condition"))?.tensor()?;
        // The specification ignores this condition if there is no initial one. ONNX Runtime and exporters do not.
        Ok((next, results.collect()))
    })
}

/// Adds a loop with this count and condition. `step` is given the trip, the condition and the carried values. It returns
/// the next condition, and the next carried values followed by any tensors to stack.
pub fn loop_over(
    node: &Node,
    limits: [ValueId; 2],
    initial: &[Value],
    step: impl FnOnce([ValueId; 2], Vec<Value>) -> Result<(ValueId, Vec<Value>)>,
) -> Result<Vec<Value>> {
    let (forms, operands) = take_apart(node, initial)?;
    // Each result's form, and whether it stays optional: a body may take an optional value and give its content.
    let mut outcomes = Vec::new();
    // A carried value may change its shape from trip to trip.
    let types = operands.iter().map(|&value| node.ty(value).without_shape());
    let region = node.region(Emitter::loop_parameters(types), |parameters| {
        let mut rest = &parameters[2..];
        let mut carried = Vec::new();
        let mut firsts = Vec::new();
        for &form in &forms {
            firsts.push(rest[0]);
            let ranks = form.ranks.map(|_| Ranks::of_parameter(rest[0]));
            carried.push(Form { ranks, ..form }.put_together(&mut rest));
        }
        let (condition, results) = step([parameters[0], parameters[1]], carried)?;
        let Some((next, stacked)) = results.split_at_checked(forms.len()) else {
            return Err(invalid!("its body gives {} of its {} carried values", results.len(), forms.len()));
        };
        let mut yielded = vec![condition];
        for ((value, &form), first) in next.iter().zip(&forms).zip(firsts) {
            let next = value.clone().with_optional(node, form.optional)?.take_apart(node, &mut yielded)?;
            outcomes.push((next.join(form, |next, initial| next.after_loop(first, initial))?, value.present.is_some()));
        }
        yielded.into_iter().map(Ok).chain(stacked.iter().map(|layer| node.packed(layer.tensor()?))).collect()
    })?;
    let mut parts = &node.push(Op::Loop, &[&limits, &operands[..]].concat(), &[region])?[..];
    let carried =
        outcomes.into_iter().map(|(form, optional)| form.put_together(&mut parts).with_optional(node, optional));
    let carried = carried.collect::<Result<Vec<_>>>()?;
    Ok(carried.into_iter().chain(parts.iter().copied().map(Value::from)).collect())
}

/// Some exporters declare the trip and the condition as vectors of one element, and use them so.
fn declared_rank(graph: &GraphProto, position: usize) -> Option<usize> {
    declared_type(graph.input.get(position)?.r#type.as_ref()?).ok()?.rank()
}

/// In opset 8, every input and output has a batch axis first. Past an entry's own length, its outputs are zeros.
fn batched_scan(node: &Node) -> Result<Vec<ValueId>> {
    let lengths = node.optional(0);
    let inputs = node.inputs_from(1)?;
    let states = inputs.len().saturating_sub(node.required("num_scan_inputs", Node::size)?);
    let batch = inputs.iter().try_fold(node.list(&[0]), |longest, &x| node.max(longest, node.dim(x, 0)?))?;
    node.counted_loop(batch, &[], |entry, _| {
        let mut own = inputs.iter().map(|&x| node.pick(x, entry)).collect::<Result<Vec<_>>>()?;
        let (Some(lengths), Some(&first)) = (lengths, own.get(states)) else { return scan(node, &own) };
        let length = node.flat(node.gather(lengths, entry, 0)?)?;
        for scanned in &mut own[states..] {
            *scanned = node.pick(*scanned, node.iota(length)?)?;
        }
        let mut results = scan(node, &own)?;
        let missing = node.sub(node.dim(first, 0)?, length)?;
        for stack in &mut results[states..] {
            *stack = node.moved(*stack, |numbers| node.pad_end(numbers, 0, missing, 0_i64))?;
        }
        Ok(results)
    })
}

fn scan(node: &Node, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
    let body = node.required("body", Node::graph)?;
    let directions = if node.since(9) { "scan_input_directions" } else { "directions" };
    let count = node.required("num_scan_inputs", Node::size)?;
    if !(1..=inputs.len()).contains(&count) {
        return Err(invalid!("it cannot scan {count} of its {} inputs", inputs.len()));
    }
    let entry = |name, position: usize| match node.ints(name)? {
        Some(list) => list.get(position).copied().ok_or_else(|| invalid!("the attribute {name:?} is too short")),
        None => Ok(0),
    };
    let (initial, scanned) = inputs.split_at(inputs.len() - count);
    let length = |position: usize| {
        let x = scanned[position];
        node.dim(x, node.tensor_axis(x, entry("scan_input_axes", position)?)?)
    };
    let mut sequences = Vec::new();
    let mut trips = length(0)?;
    for (position, &(mut x)) in scanned.iter().enumerate() {
        let axis = entry("scan_input_axes", position)?;
        if entry(directions, position)? != 0 {
            x = node.moved(x, |numbers| node.reverse(numbers, axis))?;
            node.note_spans(x)?;
        }
        sequences.push((x, axis));
        // With the longest, a shorter input is an index out of range rather than cut in silence.
        trips = node.max(trips, length(position)?)?;
    }
    let mut results = node.counted_loop(trips, initial, |trip, states| {
        let slices = sequences.iter().map(|&(x, axis)| node.moved(x, |numbers| node.gather(numbers, trip, axis)));
        let arguments = states.iter().copied().map(Ok).chain(slices).collect::<Result<Vec<_>>>()?;
        node.importer.subgraph(node, body, &arguments)
    })?;
    for (position, stack) in results[initial.len()..].iter_mut().enumerate() {
        if entry("scan_output_directions", position)? != 0 {
            *stack = node.moved(*stack, |numbers| node.reverse(numbers, 0))?;
        }
        let axis = entry("scan_output_axes", position)?;
        if axis != 0 {
            let declared = body.output.get(initial.len() + position).and_then(|output| output.r#type.as_ref());
            let declared = declared.and_then(|ty| declared_type(ty).ok());
            // The stack has one more axis than a layer, and the numbers that stand for strings have one less.
            let rank = declared.and_then(|ty| Some(ty.rank()? + usize::from(!ty.dtype().is_text())));
            *stack = node.moved(*stack, |numbers| move_first_axis(node, numbers, axis, rank))?;
        }
    }
    Ok(results)
}

/// Where the rank is not known the declared one serves, since the transpose refuses any other when it runs.
fn move_first_axis(node: &Node, x: ValueId, axis: i64, declared_rank: Option<usize>) -> Result<ValueId> {
    let rank = node.known_rank(x).or_else(|unknown| declared_rank.ok_or(unknown))?;
    let axis = resolve_axis(axis, rank)?;
    node.transpose(x, &Vec::from_iter((1..=axis).chain([0]).chain(axis + 1..rank)))
}
