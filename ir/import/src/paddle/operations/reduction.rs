//! Operations that combine or rank the elements along axes.

use oarlock_ir::{DType, Op, Reduce, Reduction, UnaryOp, ValueId};

use crate::error::Result;
use crate::paddle::graph::Item;
use crate::paddle::node::Node;
use crate::paddle::table::{Row, many, one};

pub const ROWS: &[Row] = &[
    one("all", "axis keepdim", |node| over_attribute(node, Reduction::Min)),
    one("amax", "axis keepdim", |node| over_attribute(node, Reduction::Max)),
    one("amin", "axis keepdim", |node| over_attribute(node, Reduction::Min)),
    one("any", "axis keepdim", |node| over_attribute(node, Reduction::Max)),
    one("argmax", "keepdims flatten dtype", |node| arg_extreme(node, true)),
    one("argmin", "keepdims flatten dtype", |node| arg_extreme(node, false)),
    many("argsort", "axis descending stable (every sort is stable)", |node| {
        let x = node.input(0)?;
        let axis = node.int("axis")?;
        ranked(node, Op::TopK { axis, largest: node.flag("descending")? }, node.dim(x, axis)?)
    }),
    one("cumprod", "dim exclusive reverse", |node| {
        let axis = node.list(&[node.int("dim")?]);
        node.cumulative_product(node.promoted(0)?, axis, node.flag("exclusive")?, node.flag("reverse")?)
    }),
    one("cumsum", "flatten exclusive reverse", |node| {
        let op = Op::CumSum { exclusive: node.flag("exclusive")?, reverse: node.flag("reverse")? };
        node.apply(op, &[flat_if_asked(node, node.promoted(0)?)?, node.single_input(1, DType::I64)?])
    }),
    one("frobenius_norm", "keep_dim reduce_all", |node| {
        let x = node.input(0)?;
        let axes = node.vector_input(1)?;
        node.unary(UnaryOp::Sqrt, reduce(node, Reduction::Sum, node.mul(x, x)?, axes, node.flag("keep_dim")?)?)
    }),
    one("logsumexp", "axis keepdim reduce_all", log_sum_exp),
    one("max", "keepdim", |node| over_operand(node, Reduction::Max)),
    one("mean", "axis keepdim", |node| match node.given("axis") {
        Some(_) => over_attribute(node, Reduction::Mean),
        None => over_operand(node, Reduction::Mean),
    }),
    one("min", "keepdim", |node| over_operand(node, Reduction::Min)),
    one("p_norm", "porder axis epsilon (it only concerns gradients) keepdim asvector", norm),
    one("prod", "keepdim reduce_all", |node| over_operand(node, Reduction::Product)),
    one("sum", "dtype keepdim", |node| over_operand(node, Reduction::Sum)),
    many("topk", "axis largest sorted (the results are always sorted)", |node| {
        ranked(node, Op::TopK { axis: node.int("axis")?, largest: node.flag("largest")? }, node.vector_input(1)?)
    }),
];

/// No axes mean all of them. A tensor without axes takes 0 or -1 for them too.
fn reduce(node: &Node, reduction: Reduction, x: ValueId, axes: ValueId, keep_axes: bool) -> Result<ValueId> {
    let op = Op::Reduce(Reduce::new(reduction, keep_axes));
    let all = node.flag("reduce_all")? || node.flag("asvector")? || node.known_rank(x)? == 0;
    if all { node.apply(op, &[x]) } else { node.apply(op, &[x, axes]) }
}

fn over_attribute(node: &Node, reduction: Reduction) -> Result<ValueId> {
    reduce(node, reduction, node.promoted(0)?, node.list(&node.ints("axis")?), node.flag("keepdim")?)
}

fn over_operand(node: &Node, reduction: Reduction) -> Result<ValueId> {
    reduce(node, reduction, node.promoted(0)?, node.vector_input(1)?, node.flag("keepdim")?)
}

fn log_sum_exp(node: &Node) -> Result<ValueId> {
    let axes = node.list(&node.ints("axis")?);
    node.widened(node.input(0)?, |x| {
        let sum = |powers| reduce(node, Reduction::Sum, powers, axes, node.flag("keepdim")?);
        node.log_sum_exp(x, reduce(node, Reduction::Max, x, axes, true)?, sum)
    })
}

fn norm(node: &Node) -> Result<ValueId> {
    let axes = node.list(&[node.int("axis")?]);
    let keep_axes = node.flag("keepdim")?;
    let reduce = |reduction, x| reduce(node, reduction, x, axes, keep_axes);
    node.widened(node.input(0)?, |x| {
        let magnitudes = || node.unary(UnaryOp::Abs, x);
        match node.float("porder")? {
            0.0 => reduce(Reduction::Sum, node.cast(node.cast(x, DType::Bool)?, node.dtype(x))?),
            2.0 => node.unary(UnaryOp::Sqrt, reduce(Reduction::Sum, node.mul(x, x)?)?),
            f64::INFINITY => reduce(Reduction::Max, magnitudes()?),
            f64::NEG_INFINITY => reduce(Reduction::Min, magnitudes()?),
            p => node.pow(reduce(Reduction::Sum, node.pow(magnitudes()?, p)?)?, p.recip()),
        }
    })
}

fn flat_if_asked(node: &Node, x: ValueId) -> Result<ValueId> {
    if node.flag("flatten")? { node.flat(x) } else { Ok(x) }
}

fn arg_extreme(node: &Node, largest: bool) -> Result<ValueId> {
    let x = node.input(0)?;
    let axis = node.known_number(1)?.to_i64();
    let keep_axis = node.flag("keepdims")?;
    let op = Op::ArgReduce { axis: if node.flag("flatten")? { 0 } else { axis }, largest, keep_axis, last: false };
    let mut positions = node.apply(op, &[flat_if_asked(node, x)?])?;
    if keep_axis && node.flag("flatten")? {
        positions = node.reshape(positions, node.list(&vec![1; node.known_rank(x)?]))?;
    }
    node.cast(positions, node.result_dtype()?)
}

fn ranked(node: &Node, op: Op, count: ValueId) -> Result<Vec<Item>> {
    Ok(node.push(op, &[node.input(0)?, count], &[])?.into_iter().map(Item::Tensor).collect())
}
