//! Operations that pick or place elements by position.

use oarlock_ir::{DType, Op, Reduction, ValueId};

use super::layout::broadcast;
use crate::error::Result;
use crate::paddle::node::Node;
use crate::paddle::table::{Row, one};

pub const ROWS: &[Row] = &[
    one("embedding", "padding_idx sparse (it only concerns gradients)", embedding),
    one("gather", "", |node| node.gather(node.input(0)?, positions(node)?, node.known_number(2)?.to_i64())),
    one("gather_nd", "", |node| node.forward(Op::GatherNd { batch_axes: 0 }, 2)),
    one("index_put", "accumulate", index_put),
    one("index_sample", "", |node| node.forward(Op::GatherElements { axis: 1 }, 2)),
    one("index_select", "axis", |node| node.gather(node.input(0)?, positions(node)?, node.int("axis")?)),
    one("masked_select", "", |node| {
        let both = broadcast(node, vec![node.input(0)?, node.input(1)?])?;
        node.apply(Op::GatherNd { batch_axes: 0 }, &[both[0], coordinates(node, both[1])?])
    }),
    one("nonzero", "", |node| coordinates(node, node.input(0)?)),
    one("one_hot", "", |node| {
        let x = node.unsqueeze(node.cast(node.input(0)?, DType::I64)?, &[-1])?;
        let classes = node.iota(node.input(1)?)?;
        // Looking a class up refuses one that is out of range.
        node.cast(node.equal(node.gather(classes, x, 0)?, classes)?, node.result_dtype()?)
    }),
    one("put_along_axis", "axis reduce=assign|add|mul|multiply|amax|amin include_self=1", put_along_axis),
    one("scatter", "overwrite", scatter),
    one("scatter_nd_add", "", |node| node.forward(Op::ScatterNd { reduction: Some(Reduction::Sum) }, 3)),
    one("sequence_mask", "out_dtype", sequence_mask),
    one("take_along_axis", "axis", |node| node.forward(Op::GatherElements { axis: node.int("axis")? }, 2)),
    one("tril", "diagonal", |node| triangle(node, false)),
    one("triu", "diagonal", |node| triangle(node, true)),
];

/// The second operand, which may be a column where a vector is meant.
fn positions(node: &Node) -> Result<ValueId> {
    let positions = node.input(1)?;
    if node.known_rank(positions)? == 2 { node.squeeze(positions, &[1]) } else { Ok(positions) }
}

/// A row of coordinates for each element that is not zero.
fn coordinates(node: &Node, x: ValueId) -> Result<ValueId> {
    node.transpose(node.non_zero(x)?, &[1, 0])
}

fn embedding(node: &Node) -> Result<ValueId> {
    let ids = node.input(0)?;
    let rows = node.gather(node.input(1)?, ids, 0)?;
    match node.int("padding_idx")? {
        -1 => Ok(rows),
        padding => node.select(node.unsqueeze(node.equal(ids, padding)?, &[-1])?, 0.0, rows),
    }
}

fn index_put(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let mut columns = Vec::new();
    for index in node.inputs(1)? {
        if node.dtype(index) != DType::Bool {
            columns.push(node.cast(index, DType::I64)?);
            continue;
        }
        let rows = node.non_zero(index)?;
        for axis in 0..node.known_rank(index)?.max(1) as i64 {
            columns.push(node.gather(rows, node.scalar(DType::I64, axis)?, 0)?);
        }
    }
    let columns = broadcast(node, columns)?;
    let shape = node.concat(&[node.shape(columns[0])?, node.dims(x, columns.len() as i64, i64::MAX)?], 0)?;
    let columns = columns.into_iter().map(|column| node.unsqueeze(column, &[-1])).collect::<Result<Vec<_>>>()?;
    let op = Op::ScatterNd { reduction: node.flag("accumulate")?.then_some(Reduction::Sum) };
    node.apply(op, &[x, node.concat(&columns, -1)?, node.expand(node.promoted(2)?, shape)?])
}

fn put_along_axis(node: &Node) -> Result<ValueId> {
    let reduction = match node.text("reduce")? {
        "assign" => None,
        "add" => Some(Reduction::Sum),
        "amax" => Some(Reduction::Max),
        "amin" => Some(Reduction::Min),
        _ => Some(Reduction::Product),
    };
    node.forward(Op::ScatterElements { axis: node.int("axis")?, reduction }, 3)
}

/// Unless it overwrites, each row that is named becomes the sum of its updates.
fn scatter(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let rows = node.unsqueeze(positions(node)?, &[-1])?;
    let updates = node.input(2)?;
    let put = |x, updates, reduction| node.apply(Op::ScatterNd { reduction }, &[x, rows, updates]);
    if node.flag("overwrite")? {
        return put(x, updates, None);
    }
    let zeros = node.expand(node.scalar(node.dtype(x), 0_i64)?, node.shape(updates)?)?;
    put(put(x, zeros, None)?, updates, Some(Reduction::Sum))
}

/// A negative width means that of the longest sequence.
fn sequence_mask(node: &Node) -> Result<ValueId> {
    let lengths = node.cast(node.input(0)?, DType::I64)?;
    let mut width = node.single_input(1, DType::I64)?;
    if node.fact(width).scalar().is_some_and(|width| width.to_i64() < 0) {
        width = node.reduce_all(Reduction::Max, lengths)?;
    }
    node.cast(node.less(node.iota(width)?, node.unsqueeze(lengths, &[-1])?)?, node.result_dtype()?)
}

fn triangle(node: &Node, upper: bool) -> Result<ValueId> {
    node.triangle(node.input(0)?, node.scalar(DType::I64, node.int("diagonal")?)?, upper)
}
