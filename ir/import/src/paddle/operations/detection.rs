//! The ends of detectors: decoding a YOLO head's boxes, and suppressing those that overlap.

use oarlock_ir::{BoxForm, DType, Decay, Op, SequenceOp, Suppress, UnaryOp, ValueId};

use super::regions::Batch;
use crate::error::{Result, invalid, unsupported};
use crate::paddle::graph::Item;
use crate::paddle::node::{Node, sizes};
use crate::paddle::table::{Row, many, one};

const MATRIX: &str =
    "score_threshold nms_top_k keep_top_k post_threshold use_gaussian gaussian_sigma background_label normalized";
const MULTICLASS: &str = "score_threshold nms_top_k keep_top_k nms_threshold normalized nms_eta background_label";
const YOLO: &str = "anchors class_num conf_thresh downsample_ratio clip_bbox scale_x_y iou_aware iou_aware_factor";

pub const ROWS: &[Row] = &[
    many("matrix_nms", MATRIX, matrix),
    many("multiclass_nms3", MULTICLASS, multiclass),
    one("nms", "threshold", in_order),
    many("yolo_box", YOLO, yolo),
];

/// The rules that both kinds of suppression have. A negative attribute means none.
fn common_rules(node: &Node) -> Result<Suppress> {
    if node.known_dim(node.input(0)?, 2).is_some_and(|numbers| numbers > 4) {
        return Err(unsupported!("polygons in place of boxes"));
    }
    let optional = |name| node.int(name).map(|number| usize::try_from(number).ok());
    let mut rules = Suppress::new(if node.flag("normalized")? { BoxForm::Bounds } else { BoxForm::Pixels });
    rules.background = optional("background_label")?;
    rules.most_candidates = optional("nms_top_k")?;
    rules.most_per_image = optional("keep_top_k")?;
    Ok(rules)
}

fn multiclass(node: &Node) -> Result<Vec<Item>> {
    let mut rules = common_rules(node)?;
    rules.tightening = node.float("nms_eta")? as f32;
    // A class keeps its best boxes first, so any after the image's limit could not stay.
    let most = rules.most_per_image.map_or(i64::MAX, |most| most as i64);
    if node.known_rank(node.input(1)?)? == 2 {
        return with_own_boxes(node, &rules, most);
    }
    // The number of boxes in each image only matters for scores of two axes.
    node.ignore(2);
    detections(node, rules, most, node.float("nms_threshold")?)
}

/// The [`detections`] of a two-stage detector, in which each class has its own box for each region. The boxes are
/// `[regions, classes, 4]`, and the scores `[regions, classes]`. Images differ in their number of regions, so a loop takes
/// one at a time.
fn with_own_boxes(node: &Node, rules: &Suppress, most: i64) -> Result<Vec<Item>> {
    let boxes = node.input(0)?;
    let scores = node.input(1)?;
    let batch = Batch::new(node, 2, scores)?;
    let class_count = node.max(node.dim(scores, 1)?, 1_i64)?;
    let images = node.dim(batch.counts, 0)?;
    // An empty item lets the sequence be joined even if there is no image.
    let none = node.on_sequence(SequenceOp::New(DType::I64), &[node.list(&[])])?;
    let results = node.counted_loop(images, &[none], |image, so_far| {
        let image = node.unsqueeze(image, &[0])?;
        let end = node.gather(batch.ends, image, 0)?;
        let start = node.sub(end, node.gather(batch.counts, image, 0)?)?;
        let kept =
            kept_in_image(node, rules, most, node.slice(boxes, 0, start, end)?, node.slice(scores, 0, start, end)?)?;
        let kept = node.add(kept, node.mul(start, class_count)?)?;
        Ok(vec![node.on_sequence(SequenceOp::Insert, &[so_far[0], kept])?, node.dim(kept, 0)?])
    })?;
    let joined = node.on_sequence(SequenceOp::Concat { axis: 0, new_axis: false }, &[results[0]])?;
    let positions = node.unsqueeze(node.with_rank(joined, 1)?, &[1])?;

    let classes = node.cast(node.modulo(positions, class_count)?, DType::F32)?;
    let kept_scores = node.gather(node.flat(scores)?, positions, 0)?;
    let kept_boxes =
        node.apply(Op::GatherNd { batch_axes: 0 }, &[node.apply(Op::Flatten { axis: 2 }, &[boxes])?, positions])?;
    let rows = node.concat(&[classes, kept_scores, kept_boxes], 1)?;
    let counts = node.cast(node.reshape(results[1], images)?, DType::I32)?;
    Ok([rows, node.cast(positions, DType::I32)?, counts].map(Item::Tensor).into())
}

/// The positions in one image's flattened scores `[regions, classes]` of the boxes that stay: by class, and then by region.
///
/// The IR's classes share their boxes, so each class is suppressed as an image of its own. The background and the limit for
/// the whole image are therefore applied here.
fn kept_in_image(node: &Node, rules: &Suppress, most: i64, boxes: ValueId, scores: ValueId) -> Result<ValueId> {
    let mut by_class = node.transpose(scores, &[1, 0])?;
    let mut class_rules = rules.clone();
    class_rules.most_per_image = None;
    if let Some(background) = class_rules.background.take() {
        let is_background = node.equal(node.positions(by_class, 0)?, background as i64)?;
        by_class = node.select(is_background, f64::NEG_INFINITY, by_class)?;
    }
    let operands = [
        node.transpose(boxes, &[1, 0, 2])?,
        node.unsqueeze(by_class, &[1])?,
        node.list(&[most]),
        node.scalar(DType::F32, node.float("nms_threshold")?)?,
        node.scalar(DType::F32, node.float("score_threshold")?)?,
    ];
    let ascending =
        |x| -> Result<ValueId> { Ok(node.push(Op::TopK { axis: 0, largest: false }, &[x, node.dim(x, 0)?], &[])?[0]) };
    let mut kept = ascending(node.suppress(class_rules, &operands)?.positions)?;
    if rules.most_per_image.is_some() {
        let operands = [node.gather(node.flat(by_class)?, kept, 0)?, node.min(node.dim(kept, 0)?, most)?];
        let best = node.push(Op::TopK { axis: 0, largest: true }, &operands, &[])?[1];
        kept = ascending(node.gather(kept, best, 0)?)?;
    }
    let regions = node.max(node.dim(scores, 0)?, 1_i64)?;
    node.add(node.mul(node.modulo(kept, regions)?, node.dim(scores, 1)?)?, node.div(kept, regions)?)
}

/// The numbers of the boxes that stay, when each is better than the next.
fn in_order(node: &Node) -> Result<ValueId> {
    let [least, greatest] = node.split(node.input(0)?, 1)?;
    // A box whose corners are swapped overlaps nothing, like one without area.
    let boxes = node.concat(&[least, node.max(greatest, least)?], 1)?;
    // Of equal scores, the earlier goes first.
    let scores = node.filled(DType::F32, 0.0, node.dim(boxes, 0)?)?;
    let operands = [
        node.unsqueeze(boxes, &[0])?,
        node.unsqueeze(scores, &[0, 1])?,
        node.list(&[i64::MAX]),
        node.scalar(DType::F32, node.float("threshold")?)?,
    ];
    Ok(node.suppress(Suppress::new(BoxForm::Corners), &operands)?.positions)
}

fn matrix(node: &Node) -> Result<Vec<Item>> {
    let mut rules = common_rules(node)?;
    rules.decay = Some(if node.flag("use_gaussian")? { Decay::Gaussian } else { Decay::Linear });
    rules.sigma = node.float("gaussian_sigma")? as f32;
    detections(node, rules, i64::MAX, node.float("post_threshold")?)
}

/// A row of the class, the score and the box for each that is kept; each one's number among the batch's boxes; and the
/// count for each image.
fn detections(node: &Node, rules: Suppress, most: i64, threshold: f64) -> Result<Vec<Item>> {
    let boxes = node.input(0)?;
    let scores = node.input(1)?;
    let threshold = node.scalar(DType::F32, threshold)?;
    let floor = node.scalar(DType::F32, node.float("score_threshold")?)?;
    let kept = node.suppress(rules, &[boxes, scores, node.list(&[most]), threshold, floor])?;

    let [images, classes, numbers] = node.split(node.unravel(kept.positions, scores)?, 1)?;
    let kept_scores = match kept.lowered_scores {
        Some(lowered) => lowered,
        None => node.gather(node.flat(scores)?, kept.positions, 0)?,
    };
    let numbers = node.add(node.mul(images, node.dim(boxes, 1)?)?, numbers)?;
    let kept_boxes =
        node.apply(Op::GatherNd { batch_axes: 0 }, &[node.apply(Op::Flatten { axis: 2 }, &[boxes])?, numbers])?;
    let rows = node.concat(&[node.cast(classes, DType::F32)?, node.unsqueeze(kept_scores, &[1])?, kept_boxes], 1)?;
    Ok([rows, node.cast(numbers, DType::I32)?, node.cast(kept.counts, DType::I32)?].map(Item::Tensor).into())
}

/// The output of a YOLO head. Each part is `[images, anchors, numbers, height, width]`.
struct Head {
    /// Where a box's centre lies in its cell, and the logarithms of its sizes over its anchor's: `x` and then `y` of each.
    geometry: ValueId,
    /// How sure it is that there is an object, from 0 to 1.
    confidence: ValueId,
    /// The logit of each class.
    classes: ValueId,
}

fn head(node: &Node, x: ValueId, anchors: i64, classes: i64) -> Result<Head> {
    let by_anchor = |channels, numbers| {
        node.reshape_to(channels, &[node.dim(x, 0)?, node.list(&[anchors, numbers]), node.dims(x, 2, 4)?])
    };
    // A head that predicts overlaps has a channel of them for each anchor, before all others.
    let overlap_channels = if node.flag("iou_aware")? { anchors } else { 0 };
    let overlap_share = node.float_or("iou_aware_factor", 0.5)?;
    let entries = by_anchor(node.slice(x, 1, overlap_channels, i64::MAX)?, 5 + classes)?;
    let mut confidence = node.unary(UnaryOp::Sigmoid, node.slice(entries, 2, 4_i64, 5_i64)?)?;
    if overlap_channels > 0 {
        let overlaps = node.unary(UnaryOp::Sigmoid, by_anchor(node.slice(x, 1, 0_i64, anchors)?, 1)?)?;
        confidence = node.mul(node.pow(confidence, 1.0 - overlap_share)?, node.pow(overlaps, overlap_share)?)?;
    }
    let geometry = node.slice(entries, 2, 0_i64, 4_i64)?;
    Ok(Head { geometry, confidence, classes: node.slice(entries, 2, 5_i64, i64::MAX)? })
}

/// The least and the greatest coordinate of each box, in the image's pixels: of `x` for coordinate 0, and `y` for 1.
fn extent(node: &Node, geometry: ValueId, anchors: &[i64], coordinate: i64) -> Result<[ValueId; 2]> {
    let float = |x| node.cast(x, node.dtype(geometry));
    let part = |number: i64| node.slice(geometry, 2, number, number + 1);
    let axis = 4 - coordinate;
    let cells = float(node.dim(geometry, axis)?)?;
    // An image's size is its height and then its width.
    let pixels = node.gather(node.input(1)?, node.scalar(DType::I64, 1 - coordinate)?, 1)?;
    let pixels = node.with_unit_axes(float(pixels)?, 4)?;

    let scale = node.float_or("scale_x_y", 1.0)?;
    let within = node.mul(node.unary(UnaryOp::Sigmoid, part(coordinate)?)?, scale)?;
    let centre = node.add(node.add(float(node.positions(geometry, axis)?)?, within)?, -0.5 * (scale - 1.0))?;
    let centre = node.div(node.mul(centre, pixels)?, cells)?;

    let anchors = Vec::from_iter(anchors.iter().copied().skip(coordinate as usize).step_by(2));
    let anchors = node.with_unit_axes(float(node.list(&anchors))?, 3)?;
    let size = node.mul(node.mul(node.unary(UnaryOp::Exp, part(2 + coordinate)?)?, anchors)?, pixels)?;
    let reach = node.mul(node.div(size, node.mul(cells, node.int("downsample_ratio")?)?)?, 0.5)?;

    let low = node.sub(centre, reach)?;
    let high = node.add(centre, reach)?;
    if !node.flag("clip_bbox")? {
        return Ok([low, high]);
    }
    // A NaN becomes the image's edge.
    let last = node.sub(pixels, 1.0)?;
    Ok([node.select(node.less(0.0, low)?, low, 0.0)?, node.select(node.less(high, last)?, high, last)?])
}

/// Gives `[images, boxes, 4]` and `[images, boxes, classes]`, which are zeros where the confidence is too low.
fn yolo(node: &Node) -> Result<Vec<Item>> {
    let x = node.input(0)?;
    let anchors = node.ints("anchors")?;
    if anchors.is_empty() || !anchors.len().is_multiple_of(2) {
        return Err(invalid!(
            "its anchors have {} numbers, where a width and a height of each are needed",
            anchors.len()
        ));
    }
    let anchor_count = anchors.len() as i64 / 2;
    let class_count = sizes(&[node.int("class_num")?])?[0] as i64;
    let Head { geometry, confidence, classes } = head(node, x, anchor_count, class_count)?;
    let [left, right] = extent(node, geometry, &anchors, 0)?;
    let [top, bottom] = extent(node, geometry, &anchors, 1)?;
    let boxes = node.concat(&[left, top, right, bottom], 2)?;
    let scores = node.mul(confidence, node.unary(UnaryOp::Sigmoid, classes)?)?;

    let is_unsure = node.less(confidence, node.float("conf_thresh")?)?;
    let count = node.mul(node.mul(node.dim(x, 2)?, node.dim(x, 3)?)?, anchor_count)?;
    let by_box = |part, numbers| {
        let part = node.transpose(node.select(is_unsure, 0.0, part)?, &[0, 1, 3, 4, 2])?;
        node.reshape_to(part, &[node.dim(x, 0)?, count, node.list(&[numbers])]).map(Item::Tensor)
    };
    Ok(vec![by_box(boxes, 4)?, by_box(scores, class_count)?])
}
