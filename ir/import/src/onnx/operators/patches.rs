//! Operators that put windows back into an image, or that move them about in it.

use oarlock_ir::{Op, ValueId};

use super::window::window;
use crate::emit::windows::{Deformation, Steps, steps};
use crate::error::{Result, unsupported};
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, one};

const DEFORMABLE: &str = "dilations group kernel_shape (the weights have it too) offset_group pads strides";

pub const OPERATORS: &[Operator] = &[
    one("Col2Im", 18, "dilations pads strides", columns_to_image),
    one("DeformConv", 19, DEFORMABLE, deformable_conv),
    one("MaxUnpool", 9, "kernel_shape pads strides", unpool),
];

fn zeros(node: &Node, like: ValueId, shape: &[ValueId]) -> Result<ValueId> {
    node.expand(node.scalar(node.dtype(like), 0_i64)?, node.concat(shape, 0)?)
}

fn columns_to_image(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let image = node.input(1)?;
    let block = node.input(2)?;
    let axes @ 1..=8 = node.known_last_size(image)? else {
        return Err(unsupported!("an image_shape of type {}, where 1 to 8 elements are needed", node.ty(image)));
    };
    let fold = Op::Fold(Box::new(window(node, axes)?));
    node.widened(x, |x| node.apply(fold, &[x, image, block]))
}

fn unpool(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let taps = node.required("kernel_shape", Node::ints)?;
    let window = window(node, taps.len())?;
    let mut shape = vec![node.dims(x, 0, 2)?];
    for (axis, &taps) in taps.iter().enumerate() {
        let Steps { stride, before, after, .. } = steps(&window, axis)?;
        let last_start = node.mul(node.sub(node.dim(x, axis as i64 + 2)?, 1_i64)?, stride)?;
        shape.push(node.add(last_start, taps.saturating_sub(before + after))?);
    }
    let shape = node.optional(2).map_or_else(|| node.concat(&shape, 0), Ok)?;
    let operands = [node.flat(zeros(node, x, &[shape])?)?, node.flat(node.input(1)?)?, node.flat(x)?];
    node.reshape(node.apply(Op::ScatterElements { axis: 0, reduction: None }, &operands)?, shape)
}

fn deformable_conv(node: &Node) -> Result<ValueId> {
    let input = node.input(0)?;
    let weights = node.input(1)?;
    let axes = node.known_rank(weights)?.saturating_sub(2);
    if !(1..=3).contains(&axes) {
        return Err(unsupported!("a window over {axes} axes"));
    }
    let deformation =
        Deformation { offsets: node.input(2)?, mask: node.optional(4), groups: node.int_or("offset_group", 1)? };
    node.widened(input, |x| {
        let y = node.deformable_conv(x, weights, &window(node, axes)?, node.int_or("group", 1)?, deformation)?;
        node.optional(3).map_or(Ok(y), |bias| node.add(y, node.with_unit_axes(node.widen(bias)?, axes)?))
    })
}
