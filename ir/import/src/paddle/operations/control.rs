//! A graph's inputs, outputs and weights; its lists and copies; and its branches and loops.

use oarlock_ir::{DType, Op, ValueId};

use crate::emit::Emitter;
use crate::error::{Result, invalid};
use crate::paddle::graph::{Fetched, Item};
use crate::paddle::node::Node;
use crate::paddle::schema::{Declared, PARAMETER, SCRATCH};
use crate::paddle::table::{Row, list, many, one};

pub const ROWS: &[Row] = &[
    many("assert", "summarize (its data is not printed)", |node| {
        // The second operand is only what Paddle prints.
        node.ignore(1);
        node.push(Op::Assert { message: "its condition is false".into() }, &[node.input(0)?], &[])?;
        Ok(Vec::new())
    }),
    one("assign", "", |node| node.input(0)),
    one("assign_out_", "", |node| {
        node.ignore(1);
        node.input(0)
    })
    .changing(1),
    list("builtin.combine", "", combine),
    one(PARAMETER, "parameter_name", |node| {
        let weight = node.importer.weights.get(node.text("parameter_name")?);
        Ok(node.constant(weight.ok_or_else(|| invalid!("a parameter cannot be inside a branch or a loop"))?.clone()))
    }),
    many(SCRATCH, "parameter_name (only training reads it)", |_| Ok(vec![Item::Absent])),
    one("builtin.slice", "index", |node| {
        let members = node.inputs(0)?;
        let index = node.int("index")?;
        members
            .get(index as usize)
            .copied()
            .ok_or_else(|| invalid!("a list of {} has no member {index}", members.len()))
    }),
    many("builtin.split", "", |node| Ok(node.inputs(0)?.into_iter().map(Item::Tensor).collect())),
    many("cf.yield", "", |_| Err(invalid!("it is not at the end of a branch or a loop"))),
    one("data", "name shape (the result's type has it too) dtype (the result's type has it too)", input),
    one("feed", "name col (inputs are given by name)", input),
    one("fetch", "name col", |node| {
        let x = node.importer.tensor(node.operation.operands.first().copied().flatten().unwrap_or(0))?;
        node.ignore(0);
        node.importer.outputs.borrow_mut().push(Fetched {
            column: node.int("col")?,
            name: node.text("name")?.into(),
            value: super::array::fetched(node, x)?,
        });
        Ok(x)
    }),
    many("if", "", branch),
    one("memcpy", "dst_place_type (the executor places values)", |node| node.input(0)),
    // Its result and its operand are one variable: a change to either shows in both.
    one("share_data_", "", |node| node.input(0)).changing(0),
    many("while", "", repeat),
];

/// Whatever reads a list takes time for each member, so the length is limited.
fn combine(node: &Node) -> Result<Vec<ValueId>> {
    const LONGEST: usize = 1 << 16;
    match node.operation.operands.len() {
        length @ ..=LONGEST => (0..length).map(|position| node.input(position)).collect(),
        length => Err(invalid!("a list of {length} tensors is over the limit of {LONGEST}")),
    }
}

fn input(node: &Node) -> Result<ValueId> {
    let Declared::Tensor(ty) = node.declared()? else { return Err(invalid!("the input is not a tensor")) };
    Ok(node.builder.borrow_mut().input(node.text("name")?, ty.clone()))
}

/// What the variables that the node's regions change hold before it.
fn before(node: &Node) -> Result<Vec<ValueId>> {
    node.operation.changes.iter().map(|&id| node.importer.tensor(id)).collect()
}

/// Gives those variables the last of the results, and returns the others.
fn finish(node: &Node, results: &[ValueId]) -> Result<Vec<Item>> {
    let own = node.operation.results.len();
    let changes = &node.operation.changes;
    if results.len() != own + changes.len() {
        return Err(invalid!("it has {own} results, which its regions do not match"));
    }
    node.importer.assign(changes, &results[own..]);
    Ok(results[..own].iter().copied().map(Item::Tensor).collect())
}

fn branch(node: &Node) -> Result<Vec<Item>> {
    let [first, second] = &node.operation.regions[..] else { return Err(invalid!("it needs two regions")) };
    let condition = node.cast(node.input(0)?, DType::Bool)?;
    let before = before(node)?;
    let region = |block| node.region(Vec::new(), |_| node.importer.region(node, block, &before));
    finish(node, &node.push(Op::If, &[condition], &[region(first)?, region(second)?])?)
}

fn repeat(node: &Node) -> Result<Vec<Item>> {
    let [body] = &node.operation.regions[..] else { return Err(invalid!("it needs one region")) };
    let mut operands = vec![node.scalar(DType::I64, i64::MAX)?, node.cast(node.input(0)?, DType::Bool)?];
    for position in 1..node.operation.operands.len() {
        operands.push(node.input(position)?);
    }
    operands.extend(before(node)?);
    // A carried value may change its shape from trip to trip.
    let carried = operands[2..].iter().map(|&value| node.ty(value).without_shape());
    let region = node
        .region(Emitter::loop_parameters(carried), |parameters| node.importer.region(node, body, &parameters[2..]))?;
    finish(node, &node.push(Op::Loop, &operands, &[region])?)
}
