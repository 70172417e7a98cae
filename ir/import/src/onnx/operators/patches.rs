//! Operators that put windows back into an image, or that move them about in it.

use oarlock_ir::{DType, Interpolation, Op, Outside, Padding, Reduction, Sampling, ValueId, Window};

use super::window::window;
use crate::error::{Result, invalid, unsupported};
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, one};

const DEFORMABLE: &str = "dilations group kernel_shape (the weights have it too) offset_group pads strides";

pub const OPERATORS: &[Operator] = &[
    one("Col2Im", 18, "dilations pads strides", columns_to_image),
    one("DeformConv", 19, DEFORMABLE, deformable_conv),
    one("MaxUnpool", 9, "kernel_shape pads strides", unpool),
];

/// How a window moves along one spatial axis.
struct Steps {
    stride: i64,
    dilation: i64,
    /// The padding at each end.
    before: i64,
    after: i64,
}

fn steps(window: &Window, axis: usize) -> Result<Steps> {
    /// Below this, sums and products of a few of the numbers do not overflow.
    const LIMIT: usize = 1 << 30;
    let Padding::Explicit(pads) = &window.padding else { return Err(invalid!("its pads are not given")) };
    let misfit = || invalid!("it needs a stride and a dilation, each in range, for each axis");
    let stride = window.strides[axis];
    let dilation = *window.dilations.get(axis).ok_or_else(misfit)?;
    let [before, after] = pads[axis];
    if stride == 0 || stride.max(dilation).max(before).max(after) >= LIMIT {
        return Err(misfit());
    }
    Ok(Steps { stride: stride as i64, dilation: dilation as i64, before: before as i64, after: after as i64 })
}

/// Where each tap of each window lies along one of `axes` spatial axes, padding included. The result broadcasts to
/// `[taps.., windows..]`.
fn reach(node: &Node, [axis, axes]: [usize; 2], window: &Window, taps: ValueId, windows: ValueId) -> Result<ValueId> {
    let Steps { stride, dilation, .. } = steps(window, axis)?;
    let spread = |count, step: i64, later| node.with_unit_axes(node.mul(node.iota(count)?, step)?, later);
    node.add(spread(taps, dilation, 2 * axes - axis - 1)?, spread(windows, stride, axes - axis - 1)?)
}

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

/// Samples every tap of every window, and multiplies by the weights.
fn deformable_conv(node: &Node) -> Result<ValueId> {
    let input = node.input(0)?;
    let weights = node.widen(node.input(1)?)?;
    let offsets = node.input(2)?;
    let groups = node.int_or("group", 1)?;
    let offset_groups = node.int_or("offset_group", 1)?;
    let axes = node.known_rank(weights)?.saturating_sub(2);
    let x = node.widen(input)?;
    if !(1..=3).contains(&axes) {
        return Err(unsupported!("a window over {axes} axes"));
    }
    let window = window(node, axes)?;
    let batch = node.dim(x, 0)?;
    let any = node.list(&[-1]);
    let taps = node.dims(weights, 2, i64::MAX)?;
    let windows = node.dims(offsets, 2, i64::MAX)?;
    let images = node.mul(batch, offset_groups)?;
    // Positions are in `f64`, so that mapping them to the range of a grid and back costs no digits.
    let offsets =
        node.reshape_to(node.cast(offsets, DType::F64)?, &[images, taps, node.list(&[axes as i64]), windows])?;
    let coordinate = |axis: usize| {
        let number = axis as i64;
        let before = steps(&window, axis)?.before;
        let own = |sizes| node.slice(sizes, 0, number, number + 1);
        let regular = node.sub(reach(node, [axis, axes], &window, own(taps)?, own(windows)?)?, before)?;
        let offset = node.gather(offsets, node.scalar(DType::I64, number)?, axes as i64 + 1)?;
        let doubled = node.add(node.mul(node.add(node.cast(regular, DType::F64)?, offset)?, 2.0)?, 1.0)?;
        node.unsqueeze(node.sub(node.div(doubled, node.cast(node.dim(x, number + 2)?, DType::F64)?)?, 1.0)?, &[-1])
    };
    let grid = node.concat(&(0..axes).rev().map(coordinate).collect::<Result<Vec<_>>>()?, -1)?;
    let spatial = (0..axes as i64).map(|axis| node.dim(x, axis + 2)).collect::<Result<Vec<_>>>()?;
    let planes = node.reshape_to(x, &[&[images, any], &spatial[..]].concat())?;
    let sampling = Sampling::new(Interpolation::Linear, Outside::Zeros);
    // A grid has as many axes of points as its image has spatial ones, so all points go along the first.
    let points = node.reduce(Reduction::Product, node.concat(&[taps, windows], 0)?, node.list(&[0]), true)?;
    let grid = node.reshape_to(grid, &[images, points, node.list(&vec![1; axes - 1]), node.list(&[axes as i64])])?;
    let sampled = node.grid_sample(planes, grid, sampling)?;
    let mut sampled = node.reshape_to(sampled, &[node.dims(planes, 0, 2)?, taps, windows])?;
    if let Some(mask) = node.optional(4) {
        sampled = node.mul(sampled, node.reshape_to(node.widen(mask)?, &[images, node.list(&[1]), taps, windows])?)?;
    }
    let outputs = node.dim(weights, 0)?;
    let groups = node.list(&[groups]);
    let matrices = node.reshape_to(weights, &[groups, node.div(outputs, groups)?, any])?;
    let columns = node.reshape_to(sampled, &[batch, groups, node.dim(matrices, 2)?, any])?;
    let y = node.reshape_to(node.matmul(matrices, columns)?, &[batch, outputs, windows])?;
    let y = node.optional(3).map_or(Ok(y), |bias| node.add(y, node.with_unit_axes(node.widen(bias)?, axes)?))?;
    node.cast(y, node.dtype(input))
}
