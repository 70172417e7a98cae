//! Distinct elements or slices, found by sorting.

use oarlock_ir::{DType, Op, Reduction, Text, UnaryOp, ValueId};

use crate::error::Result;
use crate::onnx::node::Node;
use crate::onnx::table::Strings::Understood;
use crate::onnx::table::{Operator, many};

pub const OPERATORS: &[Operator] = &[
    many("Unique", 11, "axis sorted", |node| unique(node, node.flag("sorted", true)?)).strings(Understood),
    // It keeps the order in which elements are met, and does not give the position of each one's first occurrence.
    many("com.microsoft.Unique", 1, "", |node| {
        let mut results = unique(node, false)?;
        results.remove(1);
        Ok(results)
    }),
];

/// The positions of a vector's elements in ascending order. Equal ones keep theirs.
fn sorting_order(node: &Node, keys: ValueId) -> Result<ValueId> {
    Ok(node.push(Op::TopK { axis: 0, largest: false }, &[keys, node.shape(keys)?], &[])?[1])
}

/// The slices of `x` along an axis, as the rows of a matrix.
fn rows(node: &Node, x: ValueId, axis: usize) -> Result<ValueId> {
    let rows = node.slices_as_rows(x, axis)?;
    if node.dtype(x) == DType::Bool { node.cast(rows, DType::U8) } else { Ok(rows) }
}

fn unique(node: &Node, is_sorted: bool) -> Result<Vec<ValueId>> {
    let x = node.input(0)?;
    // Strings sort as their ranks do.
    let keys = if node.dtype(x).is_text() { node.apply(Op::Text(Text::Rank), &[x])? } else { x };
    let given_axis = node.int("axis")?.map(|axis| node.known_axis(keys, axis)).transpose()?;
    let axis = given_axis.unwrap_or(0);
    let with_axis = |numbers| if given_axis.is_some() { Ok(numbers) } else { node.flat(numbers) };
    let rows = rows(node, with_axis(keys)?, axis)?;
    let count = node.dim(rows, 0)?;
    // Sorting by each column in turn, the last first, sorts whole rows.
    let order = node.counted_loop(node.dim(rows, 1)?, &[node.iota(count)?], |trip, states| {
        let keys = node.gather(node.gather(rows, node.sub(-1_i64, trip)?, 1)?, states[0], 0)?;
        Ok(vec![node.gather(states[0], sorting_order(node, keys)?, 0)?])
    })?;
    let order = node.reshape(order[0], count)?;
    let sorted = node.gather(rows, order, 0)?;
    let earlier = node.slice(sorted, 0, 0_i64, -1_i64)?;
    let later = node.slice(sorted, 0, 1_i64, i64::MAX)?;
    let mut same = node.equal(earlier, later)?;
    if node.dtype(rows).is_float() {
        same = node.or(same, node.and(node.unary(UnaryOp::IsNan, earlier)?, node.unary(UnaryOp::IsNan, later)?)?)?;
    }
    let differs = node.unary(UnaryOp::Not, node.reduce(Reduction::Min, same, node.list(&[1]), false)?)?;
    let is_first = node.slice(node.concat(&[node.list(&[1]), node.cast(differs, DType::I64)?], 0)?, 0, 0_i64, count)?;
    let starts = node.squeeze(node.non_zero(is_first)?, &[0])?;
    let mut firsts = node.gather(order, starts, 0)?;
    let mut counts = node.sub(node.slice(node.concat(&[starts, count], 0)?, 0, 1_i64, i64::MAX)?, starts)?;
    let groups = node.apply(Op::CumSum { exclusive: false, reverse: false }, &[is_first, node.list(&[0])])?;
    let mut inverse =
        node.apply(Op::ScatterElements { axis: 0, reduction: None }, &[order, order, node.sub(groups, 1_i64)?])?;
    if !is_sorted {
        let as_met = sorting_order(node, firsts)?;
        firsts = node.gather(firsts, as_met, 0)?;
        counts = node.gather(counts, as_met, 0)?;
        inverse = node.gather(sorting_order(node, as_met)?, inverse, 0)?;
    }
    let distinct = node.moved(x, |numbers| node.gather(with_axis(numbers)?, firsts, axis as i64))?;
    Ok(vec![distinct, firsts, inverse, counts])
}
