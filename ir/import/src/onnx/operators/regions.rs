//! Pools over regions of interest.

use oarlock_ir::{DType, Op, Reduction, RoiAlign, UnaryOp, ValueId};

use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, one};

const ROI_ALIGN: &str = "coordinate_transformation_mode@16..=half_pixel|output_half_pixel mode=avg|max output_height \
    output_width sampling_ratio spatial_scale";

pub const OPERATORS: &[Operator] = &[
    one("MaxRoiPool", 1, "pooled_shape spatial_scale", |node| node.widened(node.input(0)?, |x| max_pool(node, x))),
    one("RoiAlign", 10, ROI_ALIGN, |node| node.widened(node.input(0)?, |x| align(node, x))),
];

fn align(node: &Node, x: ValueId) -> Result<ValueId> {
    let height = node.int_or("output_height", 1)?;
    let width = node.int_or("output_width", 1)?;
    if height < 1 || width < 1 {
        return Err(invalid!("its output of {height} by {width} is empty"));
    }
    let mut align = RoiAlign::new([height as usize, width as usize]);
    let samples = node.int_or("sampling_ratio", 0)?;
    align.samples = (samples > 0).then_some(samples as usize);
    align.scale = node.float_or("spatial_scale", 1.0)?;
    align.half_pixel = node.since(16) && node.text("coordinate_transformation_mode")? != Some("output_half_pixel");
    align.largest = node.text("mode")? == Some("max");
    let operands = [x, node.widen(node.input(1)?)?, node.cast(node.input(2)?, DType::I64)?];
    node.apply(Op::RoiAlign(Box::new(align)), &operands)
}

/// The greatest element of each bin along one axis of an image, and whether the bin has any. The edges are whole numbers.
fn bin_maxima(node: &Node, image: ValueId, axis: i64, [first, last]: [ValueId; 2], bins: i64) -> Result<[ValueId; 2]> {
    let length = node.dim(image, axis)?;
    let size = node.div(node.max(node.add(node.sub(last, first)?, 1.0)?, 1.0)?, bins)?;
    let numbers = node.cast(node.with_unit_axes(node.iota(node.list(&[bins]))?, 1)?, node.dtype(size))?;
    let edge = |op, numbers| {
        let edge = node.add(node.unary(op, node.mul(numbers, size)?)?, first)?;
        node.clamp(node.cast(edge, DType::I64)?, 0_i64, length)
    };
    let starts = edge(UnaryOp::Floor, numbers)?;
    let ends = edge(UnaryOp::Ceil, node.add(numbers, 1.0)?)?;
    let longest = node.max(node.reduce_all(Reduction::Max, node.sub(ends, starts)?)?, 1_i64)?;
    // A shorter bin repeats its last element.
    let positions = node.min(node.add(starts, node.iota(longest)?)?, node.sub(ends, 1_i64)?)?;
    let maxima = node.reduce(Reduction::Max, node.gather(image, positions, axis)?, node.list(&[axis + 1]), false)?;
    Ok([maxima, node.less(starts, ends)?])
}

fn max_pool(node: &Node, x: ValueId) -> Result<ValueId> {
    let &[height @ 1..=i64::MAX, width @ 1..=i64::MAX] = node.required("pooled_shape", Node::ints)? else {
        return Err(invalid!("its pooled_shape must be a positive height and width"));
    };
    let regions = node.widen(node.input(1)?)?;
    let scale = node.float_or("spatial_scale", 1.0)?;
    let count = node.dim(regions, 0)?;
    let corners = node.mul(node.slice(regions, 1, 1_i64, i64::MAX)?, scale)?;
    // Halves are rounded away from zero.
    let distances = node.unary(UnaryOp::Floor, node.add(node.unary(UnaryOp::Abs, corners)?, 0.5)?)?;
    let corners = node.mul(distances, node.unary(UnaryOp::Sign, corners)?)?;
    let pooled = node.counted_loop(count, &[], |trip, _| {
        let number = node.single(node.slice(node.gather(regions, trip, 0)?, 0, 0_i64, 1_i64)?)?;
        let [left, top, right, bottom] = node.split(node.gather(corners, trip, 0)?, 0)?;
        let image = node.gather(x, node.cast(number, DType::I64)?, 0)?;
        let [rows, has_rows] = bin_maxima(node, image, 1, [top, bottom], height)?;
        let [maxima, has_columns] = bin_maxima(node, rows, 2, [left, right], width)?;
        Ok(vec![node.select(node.and(has_rows, node.squeeze(has_columns, &[1])?)?, maxima, 0.0)?])
    })?;
    node.reshape_to(pooled[0], &[count, node.dim(x, 1)?, node.list(&[height, width])])
}
