//! Operators that reshape, cut, join and pad.

use oarlock_ir::{DType, Op, PadMode, Reduction, ValueId};

use crate::emit::Emitter;
use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::table::Strings::{Measured, Moved};
use crate::onnx::table::{Operator, many, one};

pub const OPERATORS: &[Operator] = &[
    one("CenterCropPad", 18, "axes", center_crop_pad).strings(Moved(&[0])),
    one("Concat", 1, "axis", concat).strings(Moved(&[])),
    one("DepthToSpace", 1, "blocksize mode@11..=DCR|CRD", |node| blocks(node, Emitter::depth_to_space))
        .strings(Moved(&[0])),
    one("Expand", 8, "", |node| node.forward(Op::Expand, 2)).strings(Moved(&[0])),
    one("Flatten", 1, "axis", |node| node.forward(Op::Flatten { axis: node.int_or("axis", 1)? }, 1))
        .strings(Moved(&[0])),
    one("Pad", 2, "mode=constant|reflect|edge|wrap pads@..11 value@..11", pad).strings(Moved(&[0, 2])),
    one("Reshape", 1, "allowzero@14.. shape@..5", |node| {
        let shape = node.moved_list("shape", 5, 1)?.ok_or_else(|| invalid!("its shape is missing"))?;
        node.apply(Op::Reshape { allow_zero: node.flag("allowzero", false)? }, &[node.input(0)?, shape])
    })
    .strings(Moved(&[0])),
    one("Shape", 1, "start@15.. end@15..", shape).strings(Measured),
    one("Size", 1, "", |node| node.reduce_all(Reduction::Product, node.shape(node.input(0)?)?)).strings(Measured),
    one("Slice", 1, "axes@..10 ends@..10 starts@..10", slice).strings(Moved(&[0])),
    one("SpaceToDepth", 1, "blocksize mode@28..=DCR|CRD", |node| blocks(node, Emitter::space_to_depth))
        .strings(Moved(&[0])),
    many("Split", 1, "axis split@..13 num_outputs@18..", split).strings(Moved(&[0])),
    one("Squeeze", 1, "axes@..13", squeeze).strings(Moved(&[0])),
    one("Tile", 1, "", tile).strings(Moved(&[0])),
    one("Transpose", 1, "perm", |node| node.forward(Op::Transpose { permutation: node.sizes("perm")? }, 1))
        .strings(Moved(&[0])),
    one("Unsqueeze", 1, "axes@..13", |node| node.apply(Op::Unsqueeze, &[node.input(0)?, needed(node, "axes", 13, 1)?]))
        .strings(Moved(&[0])),
];

fn needed(node: &Node, name: &str, opset: i64, position: usize) -> Result<ValueId> {
    node.moved_list(name, opset, position)?.ok_or_else(|| invalid!("its {name} are missing"))
}

fn concat(node: &Node) -> Result<ValueId> {
    let axis = if node.since(4) { node.required("axis", Node::int)? } else { node.int_or("axis", 1)? };
    node.concat(&node.inputs_from(0)?, axis)
}

/// Before opset 6, the inputs are one count and its axis, which may be floats.
fn tile(node: &Node) -> Result<ValueId> {
    if node.since(6) {
        return node.forward(Op::Tile, 2);
    }
    let x = node.input(0)?;
    let whole = |position| node.with_unit_axes(node.cast(node.input(position)?, DType::I64)?, 0);
    let ones = node.clamp(node.shape(x)?, 1_i64, 1_i64)?;
    node.apply(
        Op::Tile,
        &[x, node.apply(Op::ScatterElements { axis: 0, reduction: None }, &[ones, whole(2)?, whole(1)?])?],
    )
}

fn shape(node: &Node) -> Result<ValueId> {
    match (node.int_or("start", 0)?, node.int("end")?) {
        (0, None) => node.shape(node.input(0)?),
        (start, end) => node.dims(node.input(0)?, start, end.unwrap_or(i64::MAX)),
    }
}

fn slice(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let starts = needed(node, "starts", 10, 1)?;
    let mut operands = vec![x, starts, needed(node, "ends", 10, 2)?];
    match (node.moved_list("axes", 10, 3)?, node.since(10).then(|| node.optional(4)).flatten()) {
        (None, Some(steps)) => {
            operands.extend([node.slice(node.axes_from(x, 0)?, 0, 0_i64, node.shape(starts)?)?, steps])
        }
        (axes, steps) => operands.extend(axes.into_iter().chain(steps)),
    }
    node.apply(Op::Slice, &operands)
}

fn split(node: &Node) -> Result<Vec<ValueId>> {
    let x = node.input(0)?;
    let axis = node.int_or("axis", 0)?;
    let parts = node.proto.output.len();
    if let Some(count) = node.size("num_outputs")?.filter(|&count| count != parts) {
        return Err(invalid!("num_outputs is {count}, but it has {parts} outputs"));
    }
    // The first opset takes the sizes either way.
    let given = (!node.since(2)).then(|| node.optional(1)).flatten().map(|sizes| node.cast(sizes, DType::I64));
    let sizes = given.transpose()?.or(node.moved_list("split", 13, 1)?);
    // An empty list is like none, as in ONNX Runtime. One that may turn out to be empty is filled up with equal sizes.
    let sizes = match sizes.map(|sizes| (sizes, node.ty(sizes).element_count())) {
        None | Some((_, Some(0))) => None,
        Some((sizes, Some(_))) => Some(sizes),
        Some((sizes, None)) => {
            let sizes = node.flat(sizes)?;
            let missing = node.select(node.equal(node.shape(sizes)?, 0_i64)?, node.list(&[parts as i64]), 0_i64)?;
            let equal_size = node.cast(node.div(node.dim(x, axis)?, parts.max(1) as i64)?, node.dtype(sizes))?;
            Some(node.concat(&[sizes, node.expand(equal_size, missing)?], 0)?)
        }
    };
    node.push(Op::Split { axis, parts }, &Vec::from_iter([x].into_iter().chain(sizes)), &[])
}

/// An empty list of axes is like none, as in ONNX Runtime: every axis of length 1 is dropped.
fn squeeze(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let all = || node.apply(Op::Squeeze, &[x]);
    let Some(axes) = node.moved_list("axes", 13, 1)? else { return all() };
    let listed = || node.apply(Op::Squeeze, &[x, axes]);
    match node.ty(axes).element_count() {
        Some(0) => all(),
        Some(_) => listed(),
        None => {
            let is_empty = node.equal(node.shape(node.flat(axes)?)?, 0_i64)?;
            let branch = |lower: &dyn Fn() -> Result<ValueId>| node.region(Vec::new(), |_| Ok(vec![lower()?]));
            Ok(node.push(Op::If, &[is_empty], &[branch(&all)?, branch(&listed)?])?[0])
        }
    }
}

fn pad(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let pads = needed(node, "pads", 11, 1)?;
    let given = node.since(11).then(|| node.optional(2)).flatten();
    let value = match given.filter(|&value| node.ty(value).element_count() != Some(0)) {
        Some(value) => value,
        None => node.scalar(node.dtype(x), node.float_or("value", 0.0)?)?,
    };
    let axes = node.since(18).then(|| node.optional(3)).flatten();
    let mode = node.choice("mode", PadMode::ALL, PadMode::name)?.unwrap_or(PadMode::Constant);
    node.apply(Op::Pad(mode), &Vec::from_iter([x, pads, value].into_iter().chain(axes)))
}

fn center_crop_pad(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let wanted = node.cast(node.input(1)?, DType::I64)?;
    let axes = node.ints("axes")?.map_or_else(|| node.axes_from(x, 0), |axes| Ok(node.list(axes)))?;
    let growth = node.sub(wanted, node.gather(node.shape(x)?, axes, 0)?)?;
    // Division rounds towards zero, so an odd element is both added and cropped at the end.
    let before = node.div(growth, 2_i64)?;
    let pads = node.concat(&[before, node.sub(growth, before)?], 0)?;
    node.apply(Op::Pad(PadMode::Constant), &[x, pads, node.scalar(node.dtype(x), 0_i64)?, axes])
}

fn blocks(node: &Node, rearrange: fn(&Emitter, ValueId, i64, bool) -> Result<ValueId>) -> Result<ValueId> {
    rearrange(node, node.input(0)?, node.required("blocksize", Node::int)?, node.text("mode")? == Some("CRD"))
}
