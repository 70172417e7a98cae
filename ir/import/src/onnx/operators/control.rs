//! Branches and loops.

use oarlock_ir::{DType, Op, Type, ValueId, geometry};

use crate::emit::Emitter;
use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::proto::GraphProto;
use crate::onnx::table::{Operator, many};
use crate::onnx::tensor::declared_type;

pub const OPERATORS: &[Operator] = &[
    many("If", 1, "else_branch then_branch", branch),
    many("Loop", 1, "body", repeat),
    many(
        "Scan",
        9,
        "body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions",
        scan,
    ),
];

fn branch(node: &Node) -> Result<Vec<ValueId>> {
    let region =
        |name| node.region(Vec::new(), |_| node.importer.subgraph(node, node.required(name, Node::graph)?, &[]));
    node.push(Op::If, &[node.input(0)?], &[region("then_branch")?, region("else_branch")?])
}

fn repeat(node: &Node) -> Result<Vec<ValueId>> {
    let (body, trips, condition) = (node.required("body", Node::graph)?, node.optional(0), node.optional(1));
    let initial = node.inputs_from(2)?;
    // A carried value may change its shape from trip to trip.
    let carried = initial.iter().map(|&value| Type::unranked(node.dtype(value)));
    let region = node.region(Emitter::loop_parameters(carried), |parameters| {
        let mut arguments = parameters.to_vec();
        for (position, argument) in arguments.iter_mut().enumerate().take(2) {
            if declared_rank(body, position) == Some(1) {
                *argument = node.unsqueeze(*argument, &[0])?;
            }
        }
        let mut results = node.importer.subgraph(node, body, &arguments)?;
        // A loop with a count and no condition ignores the condition that its body gives.
        if let (Some(_), None, Some(next)) = (trips, condition, results.first_mut()) {
            *next = node.scalar(DType::Bool, 1_i64)?;
        }
        Ok(results)
    })?;
    let trips = trips.map_or_else(|| node.scalar(DType::I64, i64::MAX), Ok)?;
    let condition = condition.map_or_else(|| node.scalar(DType::Bool, 1_i64), Ok)?;
    node.push(Op::Loop, &[&[trips, condition], &initial[..]].concat(), &[region])
}

/// Some exporters declare the trip and the condition as vectors of one element, and use them so.
fn declared_rank(graph: &GraphProto, position: usize) -> Option<usize> {
    declared_type(graph.input.get(position)?.r#type.as_ref()?).ok()?.rank()
}

fn scan(node: &Node) -> Result<Vec<ValueId>> {
    let (body, inputs) = (node.required("body", Node::graph)?, node.inputs_from(0)?);
    let count = node.required("num_scan_inputs", Node::size)?;
    if !(1..=inputs.len()).contains(&count) {
        return Err(invalid!("it cannot scan {count} of its {} inputs", inputs.len()));
    }
    let entry = |name, position: usize| match node.ints(name)? {
        Some(list) => list.get(position).copied().ok_or_else(|| invalid!("the attribute {name:?} is too short")),
        None => Ok(0),
    };
    let (initial, scanned) = inputs.split_at(inputs.len() - count);
    let (mut sequences, mut trips) = (Vec::new(), node.dim(scanned[0], entry("scan_input_axes", 0)?)?);
    for (position, &x) in scanned.iter().enumerate() {
        let (axis, backwards) = (entry("scan_input_axes", position)?, entry("scan_input_directions", position)? != 0);
        sequences.push((if backwards { node.reverse(x, axis)? } else { x }, axis));
        // With the longest, a shorter input is an index out of range rather than cut in silence.
        trips = node.max(trips, node.dim(x, axis)?)?;
    }
    let mut results = node.counted_loop(trips, initial, |trip, states| {
        let slices = sequences.iter().map(|&(x, axis)| node.gather(x, trip, axis));
        let arguments = states.iter().copied().map(Ok).chain(slices).collect::<Result<Vec<_>>>()?;
        node.importer.subgraph(node, body, &arguments)
    })?;
    for (position, stack) in results[initial.len()..].iter_mut().enumerate() {
        if entry("scan_output_directions", position)? != 0 {
            *stack = node.reverse(*stack, 0)?;
        }
        let axis = entry("scan_output_axes", position)?;
        if axis != 0 {
            let declared = body.output.get(initial.len() + position).and_then(|output| output.r#type.as_ref());
            let declared = declared.and_then(|ty| declared_type(ty).ok()?.rank()).map(|rank| rank + 1);
            *stack = move_first_axis(node, *stack, axis, declared)?;
        }
    }
    Ok(results)
}

/// Where the rank is not known the declared one serves, since the transpose refuses any other when it runs.
fn move_first_axis(node: &Node, x: ValueId, axis: i64, declared_rank: Option<usize>) -> Result<ValueId> {
    let rank = node.known_rank(x).or_else(|unknown| declared_rank.ok_or(unknown))?;
    let axis = geometry::axis(axis, rank).map_err(|cause| invalid!("{cause}"))?;
    node.transpose(x, &Vec::from_iter((1..=axis).chain([0]).chain(axis + 1..rank)))
}
