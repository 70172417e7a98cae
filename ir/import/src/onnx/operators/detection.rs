//! Non-maximum suppression, as a loop that keeps one box of every image and class in each trip.

use oarlock_ir::{DType, Op, PadMode, Reduction, Type, ValueId};

use crate::emit::Emitter;
use crate::error::Result;
use crate::onnx::node::Node;
use crate::onnx::table::{Operator, one};

pub const OPERATORS: &[Operator] = &[one("NonMaxSuppression", 10, "center_point_box=0|1", suppress)];

/// The least and the greatest corner of each box, as `[images, boxes, 2]`.
fn corners(node: &Node, boxes: ValueId) -> Result<[ValueId; 2]> {
    let halves = node.split(boxes, 2)?;
    let [a, b] = if node.flag("center_point_box", false)? {
        let [center, size] = halves;
        let reach = node.mul(size, 0.5)?;
        [node.sub(center, reach)?, node.add(center, reach)?]
    } else {
        halves
    };
    Ok([node.min(a, b)?, node.max(a, b)?])
}

/// The intersection over union of every box with each class's `best`, as `[images, classes, boxes]`.
fn overlaps(node: &Node, [low, high]: [ValueId; 2], best: ValueId) -> Result<ValueId> {
    let area =
        |low, high| node.reduce(Reduction::Product, node.max(node.sub(high, low)?, 0.0)?, node.list(&[3]), false);
    let picked = |corner| node.unsqueeze(node.apply(Op::GatherNd { batch_axes: 1 }, &[corner, best])?, &[2]);
    let best_low = picked(low)?;
    let best_high = picked(high)?;
    let low = node.unsqueeze(low, &[1])?;
    let high = node.unsqueeze(high, &[1])?;
    let shared = area(node.max(low, best_low)?, node.min(high, best_high)?)?;
    node.div(shared, node.sub(node.add(area(low, high)?, area(best_low, best_high)?)?, shared)?)
}

fn suppress(node: &Node) -> Result<ValueId> {
    let setting = |position, dtype, default: f64| match node.optional(position) {
        Some(given) => node.single(given),
        None => node.scalar(dtype, default),
    };
    let most = setting(2, DType::I64, 0.0)?;
    let most_overlap = setting(3, DType::F32, 0.0)?;
    let least_score = setting(4, DType::F32, f64::NEG_INFINITY)?;
    let gone = f64::NEG_INFINITY;
    // One more box, which is never kept, gives every trip something to pick.
    let padded = |position, axis| {
        let operands = [node.input(position)?, node.list(&[0, 1]), node.scalar(DType::F32, gone)?, node.list(&[axis])];
        node.apply(Op::Pad(PadMode::Constant), &operands)
    };
    let corners = corners(node, padded(0, 1)?)?;
    let scores = padded(1, 2)?;
    let scores = node.select(node.less(least_score, scores)?, scores, gone)?;
    let positions = node.iota(node.dim(scores, 2)?)?;
    let body = node.region(Emitter::loop_parameters([Type::unranked(DType::F32)]), |parameters| {
        let trip = parameters[0];
        let scores = parameters[2];
        let best = node.apply(Op::ArgReduce { axis: 2, largest: true, keep_axis: true, last: false }, &[scores])?;
        let remains = node.less(gone, node.apply(Op::GatherElements { axis: 2 }, &[scores, best])?)?;
        let kept = node.and(remains, node.less(trip, most)?)?;
        let dropped =
            node.or(node.less(most_overlap, overlaps(node, corners, best)?)?, node.equal(positions, best)?)?;
        Ok(vec![node.reduce_all(Reduction::Max, kept)?, node.select(dropped, gone, scores)?, best, kept])
    })?;
    let always = node.scalar(DType::Bool, 1_i64)?;
    let results = node.push(Op::Loop, &[node.max(most, 1_i64)?, always, scores], &[body])?;
    let by_class = |stack| node.transpose(node.squeeze(stack, &[3])?, &[1, 2, 0]);
    let places = node.transpose(node.non_zero(by_class(results[2])?)?, &[1, 0])?;
    let boxes = node.apply(Op::GatherNd { batch_axes: 0 }, &[by_class(results[1])?, places])?;
    node.concat(&[node.slice(places, 1, 0_i64, 2_i64)?, node.unsqueeze(boxes, &[1])?], 1)
}
