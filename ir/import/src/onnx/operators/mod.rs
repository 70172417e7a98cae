//! The lowerings of ONNX's operators, by family. Each family opens with its rows of the [table](super::table).

mod activation;
mod attention;
mod blocks;
mod control;
mod detection;
mod elementwise;
mod experimental;
mod fourier;
mod generator;
mod indexing;
mod layout;
mod linear;
mod linear_attention;
mod loss;
pub mod microsoft;
pub mod ml;
mod ngrams;
mod normalization;
mod packing;
mod patches;
mod pattern;
mod quantization;
mod recurrent;
mod reduction;
mod regions;
mod resize;
mod sampling;
mod sequence;
mod spans;
pub mod strings;
mod unique;
mod window;

use oarlock_ir::{Attribute, DType, Fact, Op, ValueId};

use super::model::qualified_name;
use super::node::{Given, Node};
use super::proto::AttributeType;
use super::table::Operator;
use crate::error::{Result, invalid, unsupported};

pub const FAMILIES: &[&[Operator]] = &[
    activation::OPERATORS,
    attention::OPERATORS,
    blocks::OPERATORS,
    control::OPERATORS,
    detection::OPERATORS,
    elementwise::OPERATORS,
    experimental::OPERATORS,
    fourier::OPERATORS,
    generator::OPERATORS,
    indexing::OPERATORS,
    layout::OPERATORS,
    linear::OPERATORS,
    linear_attention::OPERATORS,
    loss::OPERATORS,
    microsoft::attention::OPERATORS,
    microsoft::experts::OPERATORS,
    microsoft::fused::OPERATORS,
    microsoft::grouped::OPERATORS,
    microsoft::hybrid::OPERATORS,
    microsoft::packed::OPERATORS,
    microsoft::quantized::OPERATORS,
    microsoft::requantized::OPERATORS,
    microsoft::rotary::OPERATORS,
    microsoft::tensors::OPERATORS,
    ml::categories::OPERATORS,
    ml::features::OPERATORS,
    ml::linear::OPERATORS,
    ml::maps::OPERATORS,
    ml::trees::OPERATORS,
    ngrams::OPERATORS,
    normalization::OPERATORS,
    packing::OPERATORS,
    patches::OPERATORS,
    quantization::OPERATORS,
    recurrent::OPERATORS,
    reduction::OPERATORS,
    regions::OPERATORS,
    resize::OPERATORS,
    sampling::OPERATORS,
    sequence::OPERATORS,
    strings::OPERATORS,
    unique::OPERATORS,
    window::OPERATORS,
];

/// A node of an operator that the caller registered. It gets its strings in rows.
pub fn custom(node: &Node) -> Result<Vec<ValueId>> {
    let operator = qualified_name(node.proto);
    let definition = node.importer.model.options.definitions.get(&operator);
    let mut call = definition.ok_or_else(|| unsupported!("operator {}", operator.escape_debug()))?.call();
    for &Given { name, value, .. } in node.attributes {
        let value = match value.r#type() {
            AttributeType::Int => Attribute::Int(value.i),
            AttributeType::Float => Attribute::Float(value.f),
            AttributeType::String => Attribute::Text(node.required(name, Node::text)?.into()),
            AttributeType::Ints => Attribute::Ints(value.ints.clone()),
            AttributeType::Floats => Attribute::Floats(value.floats.clone()),
            kind => return Err(unsupported!("the attribute {name:?}, of kind {kind:?}, on a custom operator")),
        };
        call.attributes.insert(name.into(), value);
    }
    let given = node.inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
    let operands =
        (0..given).map(|position| node.strings_as(node.input(position)?, DType::Char)).collect::<Result<Vec<_>>>()?;
    // The call declares its results, so that they stay known to a rule that can size them only from whole shapes.
    let facts: Vec<Fact> = operands.iter().map(|&operand| node.ty(operand).into()).collect();
    let results = oarlock_ir::infer(&call.clone().into(), &Vec::from_iter(&facts));
    call.results = results.map_err(|cause| invalid!("{cause}"))?.map(|fact| fact.ty().clone()).collect();
    node.push(Op::from(call), &operands, &[])
}
