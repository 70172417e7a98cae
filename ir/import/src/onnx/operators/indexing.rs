//! Operators that pick or place elements by position.

use oarlock_ir::{DType, Op, Reduction, ValueId};

use super::strings;
use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::table::Strings::{Moved, Understood};
use crate::onnx::table::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("Compress", 9, "axis", compress).strings(Moved(&[0])),
    one("Gather", 1, "axis", |node| node.forward(Op::Gather { axis: node.int_or("axis", 0)? }, 2)).strings(Moved(&[0])),
    one("GatherElements", 11, "axis", |node| node.forward(Op::GatherElements { axis: node.int_or("axis", 0)? }, 2))
        .strings(Moved(&[0])),
    one("GatherND", 11, "batch_dims@12..", |node| {
        node.forward(Op::GatherNd { batch_axes: node.size("batch_dims")?.unwrap_or(0) }, 2)
    })
    .strings(Moved(&[0])),
    one("NonZero", 9, "", |node| node.non_zero(strings::lengths_or_numbers(node, node.input(0)?)?)).strings(Understood),
    one("OneHot", 9, "axis", one_hot).strings(Moved(&[2])),
    one("ReverseSequence", 10, "batch_axis=0|1 time_axis=0|1", reverse_sequence).strings(Moved(&[0])),
    one("Scatter", 9, "axis", scatter_elements).strings(Moved(&[0, 2])),
    one("ScatterElements", 11, "axis reduction@16..=none|add|mul|max|min|mean", scatter_elements)
        .strings(Moved(&[0, 2])),
    one("ScatterND", 11, "reduction@16..=none|add|mul|max|min|mean", |node| {
        scatter(node, |reduction| Op::ScatterNd { reduction })
    })
    .strings(Moved(&[0, 2])),
    one("TensorScatter", 24, "axis mode=linear|circular", tensor_scatter).strings(Moved(&[0, 1])),
    one("Trilu", 14, "upper", trilu).strings(Moved(&[0])),
    one("com.microsoft.Trilu", 1, "upper", trilu),
];

fn reduction(node: &Node) -> Result<Option<Reduction>> {
    Ok(match node.text("reduction")? {
        Some("add") => Some(Reduction::Sum),
        Some("mul") => Some(Reduction::Product),
        Some("max") => Some(Reduction::Max),
        Some("min") => Some(Reduction::Min),
        _ => None,
    })
}

fn scatter_elements(node: &Node) -> Result<ValueId> {
    let axis = node.int_or("axis", 0)?;
    scatter(node, |reduction| Op::ScatterElements { axis, reduction })
}

/// A mean counts the element that was there. One of integers is rounded down.
fn scatter(node: &Node, op: impl Fn(Option<Reduction>) -> Op) -> Result<ValueId> {
    if node.text("reduction")? != Some("mean") {
        return node.forward(op(reduction(node)?), 3);
    }
    let data = node.input(0)?;
    let indices = node.input(1)?;
    let updates = node.input(2)?;
    let wide = if node.dtype(data).is_float() {
        DType::F64
    } else if node.dtype(data) == DType::U64 {
        DType::U64
    } else {
        DType::I64
    };
    let sum = |data, updates| node.apply(op(Some(Reduction::Sum)), &[data, indices, updates]);
    let ones = |like| node.expand(node.scalar(wide, 1_i64)?, node.shape(like)?);
    let sums = sum(node.cast(data, wide)?, node.cast(updates, wide)?)?;
    let counts = sum(ones(data)?, ones(updates)?)?;
    let sums = if wide.is_float() { sums } else { node.sub(sums, node.modulo(sums, counts)?)? };
    node.cast(node.div(sums, counts)?, node.dtype(data))
}

/// Flags beyond the end of the axis are ignored, as in ONNX Runtime.
fn compress(node: &Node) -> Result<ValueId> {
    let axis = node.int("axis")?;
    let x = if axis.is_some() { node.input(0)? } else { node.flat(node.input(0)?)? };
    let axis = axis.unwrap_or(0);
    let flags = node.slice(node.input(1)?, 0, 0_i64, node.dim(x, axis)?)?;
    node.gather(x, node.squeeze(node.non_zero(flags)?, &[0])?, axis)
}

fn one_hot(node: &Node) -> Result<ValueId> {
    let axis = node.int_or("axis", -1)?;
    let values = node.input(2)?;
    let depth = node.single(node.cast(node.input(1)?, DType::I64)?)?;
    let mut indices = node.unsqueeze(node.cast(node.input(0)?, DType::I64)?, &[axis])?;
    if node.since(11) {
        indices = node.select(node.less(indices, 0_i64)?, node.add(indices, depth)?, indices)?;
    }
    let hot = node.equal(indices, node.along(node.iota(depth)?, indices, axis)?)?;
    let value = |position: i64| node.gather(values, node.scalar(DType::I64, position)?, 0);
    node.select(hot, value(1)?, value(0)?)
}

fn reverse_sequence(node: &Node) -> Result<ValueId> {
    let batch_axis = node.int_or("batch_axis", 1)?;
    let time_axis = node.int_or("time_axis", 0)?;
    if batch_axis == time_axis {
        return Err(invalid!("batch_axis and time_axis are both {time_axis}"));
    }
    node.reverse_prefixes(node.input(0)?, node.input(1)?, batch_axis, time_axis)
}

fn tensor_scatter(node: &Node) -> Result<ValueId> {
    let cache = node.input(0)?;
    let update = node.input(1)?;
    let axis = node.int_or("axis", -2)?;
    let is_circular = node.text("mode")? == Some("circular");
    if !is_circular && node.ty(cache).rank().is_some() {
        let starts = match node.optional(2) {
            Some(starts) => node.flat(node.cast(starts, DType::I64)?)?,
            None => node.list(&[0]),
        };
        return node.apply(Op::Append { axis, ends: false }, &[cache, update, starts, node.list(&[0])]);
    }
    let mut targets = node.positions(update, axis)?;
    if let Some(starts) = node.optional(2) {
        targets = node.add(targets, node.along(starts, update, 0)?)?;
    }
    if is_circular {
        targets = node.modulo(targets, node.dim(cache, axis)?)?;
    }
    let targets = node.expand(targets, node.shape(update)?)?;
    node.apply(Op::ScatterElements { axis, reduction: None }, &[cache, targets, update])
}

fn trilu(node: &Node) -> Result<ValueId> {
    let edge = node.optional(1).map_or_else(|| node.scalar(DType::I64, 0_i64), |edge| node.single(edge))?;
    node.triangle(node.input(0)?, edge, node.flag("upper", true)?)
}
