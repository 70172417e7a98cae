//! Sequences and optional values.

use oarlock_ir::DType;

use super::control::loop_over;
use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::table::Strings::Understood;
use crate::onnx::table::{Operator, general};
use crate::onnx::value::{Content, Declared, Value};

pub const OPERATORS: &[Operator] = &[
    general("ConcatFromSequence", 11, "axis new_axis", |node| {
        let axis = node.required("axis", Node::int)?;
        let new_axis = node.flag("new_axis", false)?;
        only(node.concat_sequence(node.value(0)?.sequence()?, axis, new_axis)?)
    })
    .strings(Understood),
    general("Identity", 1, "", |node| only(node.value(0)?.clone())).strings(Understood),
    general("Optional", 15, "type (only without an input)", |node| match node.optional_value(0) {
        Some(value) => only(value.clone().with_optional(node, true)?),
        None => only(Declared::new(node.required("type", Node::declared)?)?.absent(node)?),
    })
    .strings(Understood),
    general("OptionalGetElement", 15, "", |node| only(node.value(0)?.clone().with_optional(node, false)?))
        .strings(Understood),
    general("OptionalHasElement", 15, "", |node| match node.optional_value(0) {
        Some(&Value { present: Some(present), .. }) => only(present),
        value => only(node.scalar(DType::Bool, i64::from(value.is_some()))?),
    })
    .strings(Understood),
    general("SequenceAt", 11, "", |node| only(node.sequence_at(node.value(0)?.sequence()?, node.input(1)?)?))
        .strings(Understood),
    general("SequenceConstruct", 11, "", |node| {
        only(node.sequence(node.dtype(node.input(0)?), &node.inputs_from(0)?)?)
    })
    .strings(Understood),
    general("SequenceEmpty", 11, "dtype=TYPE", |node| {
        only(node.sequence(node.element_type("dtype")?.unwrap_or(DType::F32), &[])?)
    }),
    general("SequenceErase", 11, "", |node| {
        let position = node.optional_tensor(1)?.unwrap_or_else(|| node.list(&[-1]));
        only(node.sequence_erase(node.value(0)?.sequence()?, position)?)
    }),
    general("SequenceInsert", 11, "", |node| {
        only(node.sequence_insert(node.value(0)?.sequence()?, node.input(1)?, node.optional_tensor(2)?)?)
    })
    .strings(Understood),
    general("SequenceLength", 11, "", |node| only(node.sequence_length(node.value(0)?.sequence()?)?)),
    general("SequenceMap", 17, "body", map).strings(Understood),
    general("SplitToSequence", 11, "axis keepdims", |node| {
        let ones = node.flag("keepdims", true)?.then(|| node.scalar(DType::I64, 1_i64)).transpose()?;
        let axis = node.int_or("axis", 0)?;
        only(node.split_to_sequence(node.input(0)?, axis, node.optional_tensor(1)?.or(ones))?)
    })
    .strings(Understood),
];

fn only(value: impl Into<Value>) -> Result<Vec<Value>> {
    Ok(vec![value.into()])
}

fn map(node: &Node) -> Result<Vec<Value>> {
    let body = node.required("body", Node::graph)?;
    let inputs = node.values_from(0)?;
    let mut trips = node.sequence_length(node.value(0)?.sequence()?)?;
    for input in &inputs {
        // With the longest, a shorter sequence is an index out of range rather than cut in silence.
        if let Content::Sequence(sequence) = &input.content {
            trips = node.max(trips, node.sequence_length(sequence)?)?;
        }
    }
    let empty = body.output.iter().map(|output| {
        let declared = output.r#type.as_ref().ok_or_else(|| invalid!("the output {:?} has no type", output.name))?;
        Ok(node.sequence(Declared::new(declared)?.tensor.dtype(), &[])?.into())
    });
    let empty = empty.collect::<Result<Vec<_>>>()?;
    let always = node.scalar(DType::Bool, 1_i64)?;
    loop_over(node, [trips, always], &empty, |[trip, _], mapped| {
        let argument = |input: &Value| match &input.content {
            Content::Sequence(_) => node.sequence_at(input.sequence()?, trip),
            Content::Tensor(_) | Content::Map(_) => input.tensor(),
        };
        let items = node.importer.subgraph(node, body, &inputs.iter().map(argument).collect::<Result<Vec<_>>>()?)?;
        let longer = mapped
            .iter()
            .zip(items)
            .map(|(so_far, item)| Ok(node.sequence_insert(so_far.sequence()?, item, None)?.into()));
        Ok((node.scalar(DType::Bool, 1_i64)?, longer.collect::<Result<_>>()?))
    })
}
