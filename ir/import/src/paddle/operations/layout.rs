//! Operations that reshape, join, repeat and pad.

use oarlock_ir::{Op, PadMode, Reduction, ValueId};

use crate::error::{Result, invalid, unsupported};
use crate::paddle::node::{Node, sizes};
use crate::paddle::schema::Declared;
use crate::paddle::table::{Row, list, one};

pub const ROWS: &[Row] = &[
    list("broadcast_tensors", "", |node| broadcast(node, node.inputs(0)?)),
    one("channel_shuffle", "groups data_format", |node| {
        node.with_channels_first(|x| {
            node.reshape_like(node.transpose(node.group_channels(x, node.int("groups")?)?, &[0, 2, 1, 3, 4])?, x)
        })
    }),
    one("concat", "", |node| node.concat(&node.inputs(0)?, node.known_number(1)?.to_i64())),
    // A size of -1 keeps the operand's.
    one("expand", "", |node| {
        let shape = node.vector_input(1)?;
        node.expand(node.input(0)?, node.select(node.equal(shape, -1_i64)?, 1_i64, shape)?)
    }),
    one("expand_as", "target_shape (an operand overrides it)", |node| {
        let shape = node.optional(1)?.map_or_else(|| Ok(node.list(&node.ints("target_shape")?)), |y| node.shape(y))?;
        node.expand(node.input(0)?, shape)
    }),
    one("flatten", "start_axis stop_axis", flatten),
    one("flip", "axis", |node| {
        node.ints("axis")?.into_iter().try_fold(node.input(0)?, |x, axis| node.reverse(x, axis))
    }),
    list("meshgrid", "", |node| {
        let vectors = node.inputs(0)?;
        let spread = vectors.iter().zip((0..vectors.len()).rev()).map(|(&x, later)| node.with_unit_axes(x, later));
        broadcast(node, spread.collect::<Result<_>>()?)
    }),
    one("numel", "", |node| node.reduce_all(Reduction::Product, node.shape(node.input(0)?)?)),
    one("pad", "paddings", pad),
    one("pad3d", "mode=constant|reflect|replicate|circular pad_value data_format", pad_volume),
    one("pixel_shuffle", "upscale_factor data_format", |node| {
        node.with_channels_first(|x| node.depth_to_space(x, node.int("upscale_factor")?, true))
    }),
    one("pixel_unshuffle", "downscale_factor data_format", |node| {
        node.with_channels_first(|x| node.space_to_depth(x, node.int("downscale_factor")?, true))
    }),
    one("repeat_interleave", "repeats axis output_size (a hint for speed)", repeat_interleave),
    one("reshape", "", |node| node.apply(Op::Reshape { allow_zero: false }, &[node.input(0)?, node.vector_input(1)?])),
    one("roll", "axis", roll),
    one("shape", "", shape),
    one("shape64", "", shape),
    list("split", "", split),
    list("split_with_num", "num (the result's type has it too)", |node| {
        let x = node.input(0)?;
        let axis = node.known_number(1)?.to_i64();
        let parts = parts(node)?;
        // With sizes, a length that does not divide is an error.
        let sizes = node.expand(node.div(node.dim(x, axis)?, parts as i64)?, node.list(&[parts as i64]))?;
        node.push(Op::Split { axis, parts }, &[x, sizes], &[])
    }),
    one("squeeze", "", squeeze),
    one("stack", "axis", |node| {
        let axis = node.int("axis")?;
        let parts = node.inputs(0)?.into_iter().map(|x| node.unsqueeze(x, &[axis]));
        node.concat(&parts.collect::<Result<Vec<_>>>()?, axis)
    }),
    one("tile", "", tile),
    one("transpose", "perm", |node| {
        let x = node.input(0)?;
        let order = node.ints("perm")?.into_iter().map(|axis| node.known_axis(x, axis));
        node.transpose(x, &order.collect::<Result<Vec<_>>>()?)
    }),
    list("unbind", "axis", unstack),
    one("unfold", "kernel_sizes strides paddings dilations", unfold),
    one("unsqueeze", "", unsqueeze),
    list("unstack", "axis num (the result's type has it too)", unstack),
];

fn shape(node: &Node) -> Result<ValueId> {
    node.cast(node.shape(node.input(0)?)?, node.result_dtype()?)
}

pub fn broadcast(node: &Node, all: Vec<ValueId>) -> Result<Vec<ValueId>> {
    let shape = node.shape(all[1..].iter().try_fold(all[0], |wide, &x| node.expand(wide, node.shape(x)?))?)?;
    all.into_iter().map(|x| node.expand(x, shape)).collect()
}

fn flatten(node: &Node) -> Result<ValueId> {
    let mut x = node.input(0)?;
    if node.known_rank(x)? == 0 {
        x = node.unsqueeze(x, &[0])?;
    }
    let first = node.known_axis(x, node.int("start_axis")?)? as i64;
    let last = node.known_axis(x, node.int("stop_axis")?)? as i64;
    let joined = (first + 1..=last).try_fold(node.dim(x, first)?, |size, axis| node.mul(size, node.dim(x, axis)?))?;
    node.reshape_to(x, &[node.dims(x, 0, first)?, joined, node.dims(x, last + 1, i64::MAX)?])
}

/// An axis whose length is not 1 stays. Where that is not known, the declared rank tells which Paddle expects.
fn squeeze(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let listed = node.known_ints(1)?;
    let rank = node.known_rank(x)?;
    if listed.is_empty() || rank == 0 {
        return node.apply(Op::Squeeze, &[x]);
    }
    let mut axes = listed.into_iter().map(|axis| node.known_axis(x, axis)).collect::<Result<Vec<_>>>()?;
    axes.sort_unstable();
    axes.dedup();
    axes.retain(|&axis| node.known_dim(x, axis).is_none_or(|size| size == 1));
    if node.declared_rank()? + axes.len() == rank {
        return node.squeeze(x, &Vec::from_iter(axes.into_iter().map(|axis| axis as i64)));
    }
    Err(unsupported!("squeezing an axis whose length is not known until the model runs"))
}

/// Each axis is added in turn, to the result of the last.
fn unsqueeze(node: &Node) -> Result<ValueId> {
    node.known_ints(1)?.into_iter().try_fold(node.input(0)?, |x, axis| node.unsqueeze(x, &[axis]))
}

fn parts(node: &Node) -> Result<usize> {
    match node.declared()? {
        &Declared::List(count) if count > 0 => Ok(count),
        _ => Err(invalid!("its result is not a list of tensors")),
    }
}

/// One size may be -1, for what the others leave.
fn split(node: &Node) -> Result<Vec<ValueId>> {
    let x = node.input(0)?;
    let sizes = node.vector_input(1)?;
    let axis = node.known_number(2)?.to_i64();
    let parts = parts(node)?;
    let rest = (0..parts as i64).try_fold(node.dim(x, axis)?, |rest, part| {
        node.sub(rest, node.max(node.slice(sizes, 0, part, part + 1)?, 0_i64)?)
    })?;
    node.push(Op::Split { axis, parts }, &[x, node.select(node.equal(sizes, -1_i64)?, rest, sizes)?], &[])
}

fn unstack(node: &Node) -> Result<Vec<ValueId>> {
    let axis = node.int("axis")?;
    let slices = node.push(Op::Split { axis, parts: parts(node)? }, &[node.input(0)?], &[])?;
    slices.into_iter().map(|slice| node.squeeze(slice, &[axis])).collect()
}

/// The shorter of the shape and the repeats gets ones in front.
fn tile(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let repeats = node.vector_input(1)?;
    let rank = node.known_rank(x)?;
    let count = node.known_length(repeats)?;
    let x = node.unsqueeze(x, &Vec::from_iter(0..count.saturating_sub(rank) as i64))?;
    node.apply(Op::Tile, &[x, node.concat(&[node.list(&vec![1; rank.saturating_sub(count)]), repeats], 0)?])
}

fn repeat_interleave(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let axis = node.int("axis")?;
    let repeats = node.int("repeats")?;
    node.gather(x, node.div(node.iota(node.mul(node.dim(x, axis)?, repeats)?)?, repeats)?, axis)
}

fn roll(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let shifts = node.vector_input(1)?;
    let axes = node.ints("axis")?;
    let along = |x, (position, axis): (i64, i64)| {
        let shift = node.slice(shifts, 0, position, position + 1)?;
        let length = node.max(node.dim(x, axis)?, 1_i64)?;
        // This remainder has the sign of the shift, so its opposite is a position from either end.
        let cut = node.sub(node.mul(node.div(shift, length)?, length)?, shift)?;
        node.concat(&[node.slice(x, axis, cut, i64::MAX)?, node.slice(x, axis, 0_i64, cut)?], axis)
    };
    if axes.is_empty() {
        node.reshape_like(along(node.flat(x)?, (0, 0))?, x)
    } else {
        (0..).zip(axes).try_fold(x, along)
    }
}

fn pad(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let pairs = node.ints("paddings")?;
    let pads = Vec::from_iter(pairs.iter().step_by(2).chain(pairs.iter().skip(1).step_by(2)).copied());
    node.apply(Op::Pad(PadMode::Constant), &[x, node.list(&pads), node.single_input(1, node.dtype(x))?])
}

/// Its pairs of pads start with the innermost spatial axis.
fn pad_volume(node: &Node) -> Result<ValueId> {
    let mode = match node.text("mode")? {
        "reflect" => PadMode::Reflect,
        "replicate" => PadMode::Edge,
        "circular" => PadMode::Wrap,
        _ => PadMode::Constant,
    };
    let x = node.input(0)?;
    let pads = node.gather(node.vector_input(1)?, node.list(&[4, 2, 0, 5, 3, 1]), 0)?;
    let axes = node.list(if node.channels_last() { &[1, 2, 3] } else { &[2, 3, 4] });
    node.apply(Op::Pad(mode), &[x, pads, node.scalar(node.dtype(x), node.float("pad_value")?)?, axes])
}

/// The windows of images, as `[batch, channels * taps, windows]`.
fn unfold(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let zero = node.scalar(node.result_dtype()?, 0_i64)?;
    let lists = [node.ints("kernel_sizes")?, node.ints("strides")?, node.ints("dilations")?];
    let [taps, strides, dilations] = &lists;
    if lists.iter().any(|list| list.len() != 2 || list.contains(&0) || sizes(list).is_err()) {
        return Err(invalid!("it needs two sizes, strides and dilations"));
    }
    let mut y =
        node.apply(Op::Pad(PadMode::Constant), &[x, node.list(&node.ints("paddings")?), zero, node.list(&[2, 3])])?;
    for axis in [1, 0] {
        let room = node.sub(node.dim(y, axis as i64 + 2)?, (taps[axis] - 1) * dilations[axis] + 1)?;
        let starts = node.mul(node.iota(node.div(node.add(room, strides[axis])?, strides[axis])?)?, strides[axis])?;
        let offsets = node.mul(node.iota(node.list(&[taps[axis]]))?, dilations[axis])?;
        y = node.gather(y, node.add(node.unsqueeze(offsets, &[1])?, starts)?, axis as i64 + 2)?;
    }
    let rows = node.mul(node.dim(x, 1)?, taps[0] * taps[1])?;
    let windows = node.mul(node.dim(y, 3)?, node.dim(y, 5)?)?;
    node.reshape_to(node.transpose(y, &[0, 1, 2, 4, 3, 5])?, &[node.dim(x, 0)?, rows, windows])
}
