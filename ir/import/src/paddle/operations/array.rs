//! Tensor arrays, which Python lists become in a loop. An array is one tensor, with its elements along axis 0.

use oarlock_ir::{DType, Op, ValueId};

use crate::emit::resolve_axis;
use crate::error::Result;
use crate::paddle::graph::Item;
use crate::paddle::node::Node;
use crate::paddle::table::{Row, many, one};

pub const ROWS: &[Row] = &[
    one("array_length", "", |node| node.dim(node.input(0)?, 0)),
    many("array_pop", "index", pop).changing(0),
    one("array_read", "", element),
    one("array_to_tensor", "axis use_stack", to_tensor),
    one("array_write_", "", write).changing(0),
    one("create_array", "dtype", |node| node.expand(node.scalar(node.result_dtype()?, 0_i64)?, node.list(&[0]))),
    one("slice_array_dense", "", element),
];

fn element(node: &Node) -> Result<ValueId> {
    node.gather(node.input(0)?, node.single(node.vector_input(1)?)?, 0)
}

fn write(node: &Node) -> Result<ValueId> {
    let array = node.input(0)?;
    let x = node.input(1)?;
    let position = node.vector_input(2)?;
    let next = node.add(position, 1_i64)?;
    // An empty array has no shape for its elements. The reshapes refuse a position that would leave a gap.
    let first = node.region(Vec::new(), |_| Ok(vec![node.reshape_to(x, &[next, node.shape(x)?])?]))?;
    let later = node.region(Vec::new(), |_| {
        let earlier = node.slice(array, 0, 0_i64, position)?;
        let earlier = node.reshape_to(earlier, &[position, node.dims(array, 1, i64::MAX)?])?;
        Ok(vec![node.concat(&[earlier, node.unsqueeze(x, &[0])?, node.slice(array, 0, next, i64::MAX)?], 0)?])
    })?;
    Ok(node.push(Op::If, &[node.equal(node.dim(array, 0)?, 0_i64)?], &[first, later])?[0])
}

fn pop(node: &Node) -> Result<Vec<Item>> {
    let array = node.input(0)?;
    let index = node.int("index")?;
    let after = if index == -1 { i64::MAX } else { index.saturating_add(1) };
    let rest = node.concat(&[node.slice(array, 0, 0_i64, index)?, node.slice(array, 0, after, i64::MAX)?], 0)?;
    Ok(vec![Item::Tensor(rest), Item::Tensor(node.gather(array, node.scalar(DType::I64, index)?, 0)?)])
}

fn to_tensor(node: &Node) -> Result<ValueId> {
    let array = node.input(0)?;
    let stacks = node.flag("use_stack")?;
    let rank = node.declared_rank()?;
    let axis = resolve_axis(node.int("axis")?, rank)?;
    let order = (1..=axis).chain([0]).chain(axis + 1..rank + usize::from(!stacks));
    let moved = node.transpose(array, &Vec::from_iter(order))?;
    let axis = axis as i64;
    if stacks {
        return Ok(moved);
    }
    let joined = node.mul(node.dim(moved, axis)?, node.dim(moved, axis + 1)?)?;
    node.reshape_to(moved, &[node.dims(moved, 0, axis)?, joined, node.dims(moved, axis + 2, i64::MAX)?])
}
