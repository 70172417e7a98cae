//! Tensor arrays, which Python lists become in a loop. They are the IR's sequences.

use oarlock_ir::{DType, Op, SequenceOp, ValueId};

use crate::emit::resolve_axis;
use crate::error::Result;
use crate::paddle::graph::Item;
use crate::paddle::node::Node;
use crate::paddle::table::{Row, many, one};

pub const ROWS: &[Row] = &[
    one("array_length", "", |node| node.flat(node.on_sequence(SequenceOp::Length, &[node.input(0)?])?)),
    many("array_pop", "index", pop).changing(0),
    one("array_read", "", element),
    one("array_to_tensor", "axis use_stack", to_tensor),
    one("array_write_", "", write).changing(0),
    one("create_array", "dtype", |node| node.on_sequence(SequenceOp::New(node.result_dtype()?), &[])),
    one("slice_array_dense", "", element),
];

fn element(node: &Node) -> Result<ValueId> {
    node.on_sequence(SequenceOp::At, &[node.input(0)?, node.vector_input(1)?])
}

fn write(node: &Node) -> Result<ValueId> {
    node.on_sequence(SequenceOp::Write, &[node.input(0)?, node.input(1)?, node.vector_input(2)?])
}

fn pop(node: &Node) -> Result<Vec<Item>> {
    let operands = [node.input(0)?, node.scalar(DType::I64, node.int("index")?)?];
    [SequenceOp::Erase, SequenceOp::At]
        .into_iter()
        .map(|op| node.on_sequence(op, &operands).map(Item::Tensor))
        .collect()
}

fn to_tensor(node: &Node) -> Result<ValueId> {
    let rank = node.declared_rank()?;
    let axis = resolve_axis(node.int("axis")?, rank)? as i64;
    let concat = SequenceOp::Concat { axis, new_axis: node.flag("use_stack")? };
    node.with_rank(node.on_sequence(concat, &[node.input(0)?])?, rank)
}

/// A value as a graph gives it. An array has its elements stacked, and is an empty vector if it has none.
pub fn fetched(node: &Node, x: ValueId) -> Result<ValueId> {
    if !node.ty(x).is_sequence() {
        return Ok(x);
    }
    let is_empty = node.equal(node.on_sequence(SequenceOp::Length, &[x])?, 0_i64)?;
    let empty =
        node.region(Vec::new(), |_| Ok(vec![node.expand(node.scalar(node.dtype(x), 0_i64)?, node.list(&[0]))?]))?;
    let stack = SequenceOp::Concat { axis: 0, new_axis: true };
    let stacked = node.region(Vec::new(), |_| Ok(vec![node.on_sequence(stack, &[x])?]))?;
    Ok(node.push(Op::If, &[is_empty], &[empty, stacked])?[0])
}
