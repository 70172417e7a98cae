//! Reading and writing slices, as `x[1, ::2]` and `x[1, ::2] = y` do.

use oarlock_ir::{Op, Type, ValueId};

use super::generator::literal;
use crate::error::{Result, invalid};
use crate::paddle::node::Node;
use crate::paddle::table::{Row, one};

pub const ROWS: &[Row] = &[
    one("set_value", "axes decrease_axes none_axes shape values", |node| {
        set(node, literal(node, &node.sizes("shape")?, &node.numbers("values")?)?, 1)
    }),
    one("set_value_with_tensor", "axes decrease_axes none_axes", |node| set(node, node.promoted(1)?, 2)),
    one("slice", "axes infer_flags (it only helps Paddle infer shapes) decrease_axis", slice),
    one("strided_slice", "axes", |node| {
        let [starts, ends, steps] = bounds(node, 1)?;
        node.apply(Op::Slice, &[node.input(0)?, starts, ends, node.list(&node.ints("axes")?), steps])
    }),
];

fn bounds(node: &Node, first: usize) -> Result<[ValueId; 3]> {
    Ok([node.vector_input(first)?, node.vector_input(first + 1)?, node.vector_input(first + 2)?])
}

/// A single position `i` is saved as the range up to `i + 1`, which for -1 must reach the end and not the start.
fn ends_of_positions(node: &Node, starts: ValueId, ends: ValueId, dropped: &[i64]) -> Result<ValueId> {
    if dropped.is_empty() {
        return Ok(ends);
    }
    if dropped.len() > Type::MAX_RANK {
        return Err(invalid!("it drops {} axes, over the limit of {}", dropped.len(), Type::MAX_RANK));
    }
    let is_dropped = Vec::from_iter(node.ints("axes")?.iter().map(|axis| i64::from(dropped.contains(axis))));
    let is_last = node.and(node.equal(starts, -1_i64)?, node.equal(ends, 0_i64)?)?;
    node.select(node.and(is_last, node.equal(node.list(&is_dropped), 1_i64)?)?, i64::MAX, ends)
}

fn slice(node: &Node) -> Result<ValueId> {
    let starts = node.vector_input(1)?;
    let dropped = node.ints("decrease_axis")?;
    let ends = ends_of_positions(node, starts, node.vector_input(2)?, &dropped)?;
    let y = node.apply(Op::Slice, &[node.input(0)?, starts, ends, node.list(&node.ints("axes")?)])?;
    if dropped.is_empty() { Ok(y) } else { node.squeeze(y, &dropped) }
}

/// Cuts one axis after another, fills the innermost piece, and scatters each piece back into the one it came from.
fn set(node: &Node, value: ValueId, first_bound: usize) -> Result<ValueId> {
    let mut piece = node.input(0)?;
    let [starts, ends, steps] = bounds(node, first_bound)?;
    let axes = node.ints("axes")?;
    let dropped = node.ints("decrease_axes")?;
    let rank = node.known_rank(piece)?;
    if axes.len() > rank {
        return Err(invalid!("it names {} axes of {}", axes.len(), node.ty(piece)));
    }
    let ends = ends_of_positions(node, starts, ends, &dropped)?;
    let mut outer = Vec::new();
    for (position, axis) in (0..).zip(axes) {
        let own = |bounds| node.slice(bounds, 0, position, position + 1);
        let cut = |x, axis| node.apply(Op::Slice, &[x, own(starts)?, own(ends)?, node.list(&[axis]), own(steps)?]);
        outer.push((piece, axis, cut(node.iota(node.dim(piece, axis)?)?, 0)?));
        piece = cut(piece, axis)?;
    }
    // The value broadcasts against the piece as the index shows it: without dropped axes, and with new ones.
    let mut shown = vec![node.list(&[])];
    let mut added = node.ints("none_axes")?.into_iter().peekable();
    for axis in 0..rank as i64 {
        while added.next_if(|&added| added <= axis).is_some() {
            shown.push(node.list(&[1]));
        }
        if !dropped.contains(&axis) {
            shown.push(node.dim(piece, axis)?);
        }
    }
    shown.extend(added.map(|_| node.list(&[1])));
    let filled = node.reshape_like(node.expand(value, node.concat(&shown, 0)?)?, piece)?;
    outer.into_iter().rev().try_fold(filled, |inner, (whole, axis, positions)| {
        let positions = node.expand(node.along(positions, inner, axis)?, node.shape(inner)?)?;
        node.apply(Op::ScatterElements { axis, reduction: None }, &[whole, positions, inner])
    })
}
