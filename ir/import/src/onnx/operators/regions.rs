//! Pools over regions of interest, one region to a trip.

use oarlock_ir::{DType, Reduction, UnaryOp, ValueId};

use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, one};

const ROI_ALIGN: &str = "coordinate_transformation_mode@16..=half_pixel|output_half_pixel mode=avg|max output_height \
    output_width sampling_ratio spatial_scale";

pub const OPERATORS: &[Operator] = &[
    one("MaxRoiPool", 1, "pooled_shape spatial_scale", |node| node.widened(node.input(0)?, |x| max_pool(node, x))),
    one("RoiAlign", 10, ROI_ALIGN, |node| node.widened(node.input(0)?, |x| align(node, x))),
];

/// The positions and the weights of the two neighbours of each sample along one axis, all as `[bins, samples]`.
fn neighbours(node: &Node, [start, end]: [ValueId; 2], length: ValueId, bins: i64) -> Result<[[ValueId; 2]; 2]> {
    let is_centred = node.since(16) && node.text("coordinate_transformation_mode")? != Some("output_half_pixel");
    let scale = node.float_or("spatial_scale", 1.0)?;
    let place = |x| node.sub(node.mul(x, scale)?, if is_centred { 0.5 } else { 0.0 });
    let start = place(start)?;
    let float = |x| node.cast(x, node.dtype(start));
    let extent = node.sub(place(end)?, start)?;
    let size = node.div(if is_centred { extent } else { node.max(extent, 1.0)? }, bins)?;
    let count = match node.int_or("sampling_ratio", 0)? {
        count @ 1.. => node.scalar(node.dtype(start), count)?,
        _ => node.unary(UnaryOp::Ceil, size)?,
    };
    // A region without extent has no samples. It gets one of no weight.
    let has_samples = node.less(0.0, count)?;
    let count = node.max(count, 1.0)?;
    let within = node.div(node.mul(node.add(float(node.iota(count)?)?, 0.5)?, size)?, count)?;
    let bins = node.with_unit_axes(float(node.iota(node.list(&[bins]))?)?, 1)?;
    let positions = node.add(node.add(start, node.mul(bins, size)?)?, within)?;
    let last = node.sub(length, 1_i64)?;
    let is_near = node.and(node.less_or_equal(-1.0, positions)?, node.less_or_equal(positions, float(length)?)?)?;
    let counts = node.and(is_near, has_samples)?;
    let positions = node.clamp(positions, 0.0, float(last)?)?;
    let below = node.cast(positions, DType::I64)?;
    let above = node.min(node.add(below, 1_i64)?, last)?;
    let share = node.sub(positions, float(below)?)?;
    Ok([[below, node.select(counts, node.sub(1.0, share)?, 0.0)?], [above, node.select(counts, share, 0.0)?]])
}

fn align(node: &Node, x: ValueId) -> Result<ValueId> {
    let regions = node.widen(node.input(1)?)?;
    let images = node.input(2)?;
    let height = node.int_or("output_height", 1)?;
    let width = node.int_or("output_width", 1)?;
    if height < 1 || width < 1 {
        return Err(invalid!("its output of {height} by {width} is empty"));
    }
    let count = node.dim(regions, 0)?;
    let is_max = node.text("mode")? == Some("max");
    let pooled = node.counted_loop(count, &[], |trip, _| {
        let region = node.gather(regions, trip, 0)?;
        let image = node.unsqueeze(node.gather(images, trip, 0)?, &[0])?;
        let image = node.squeeze(node.slice(x, 0, image, node.add(image, 1_i64)?)?, &[0])?;
        let [left, top, right, bottom] = node.split(region, 0)?;
        let columns = neighbours(node, [left, right], node.dim(x, 3)?, width)?;
        let mut terms = Vec::new();
        for [rows, row_weights] in neighbours(node, [top, bottom], node.dim(x, 2)?, height)? {
            let rows = node.gather(image, rows, 1)?;
            let row_weights = node.unsqueeze(row_weights, &[2, 3])?;
            for [columns, weights] in columns {
                terms.push(node.mul(node.gather(rows, columns, 3)?, node.mul(row_weights, weights)?)?);
            }
        }
        let combine = |all, &term| if is_max { node.max(all, term) } else { node.add(all, term) };
        let samples = terms[1..].iter().try_fold(terms[0], combine)?;
        let reduction = if is_max { Reduction::Max } else { Reduction::Mean };
        Ok(vec![node.reduce(reduction, samples, node.list(&[2, 4]), false)?])
    })?;
    node.reshape_to(pooled[0], &[count, node.dim(x, 1)?, node.list(&[height, width])])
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
