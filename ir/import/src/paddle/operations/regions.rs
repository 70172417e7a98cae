//! The middle of a two-stage detector: proposing regions, sharing them among the levels of a pyramid, and pooling them.

use oarlock_ir::{BoxForm, DType, Op, Reduction, RoiAlign, Suppress, UnaryOp, ValueId};

use super::boxes::Centred;
use crate::emit::detection::Kept;
use crate::error::{Result, invalid};
use crate::paddle::graph::Item;
use crate::paddle::node::{Node, sizes};
use crate::paddle::table::{Row, many, one};

const PROPOSALS: &str = "pre_nms_top_n post_nms_top_n nms_thresh min_size eta pixel_offset";

pub const ROWS: &[Row] = &[
    many("distribute_fpn_proposals", "min_level max_level refer_level refer_scale pixel_offset", distribute),
    // Its counts are declared as `f32`, and are `i32`.
    many("generate_proposals", PROPOSALS, propose).misdeclaring(2),
    one("roi_align", "pooled_height pooled_width spatial_scale sampling_ratio aligned", align),
];

/// How a list of regions is shared among the images of a batch. Those of one image follow those of the last.
pub struct Batch {
    /// How many regions each image has, as `i64`.
    pub counts: ValueId,
    /// Where in the list each image's regions end.
    pub ends: ValueId,
    /// The length of the list, as a vector of one element.
    total: ValueId,
}

impl Batch {
    /// From the counts in the operand at this position. The run fails unless they cover the rows of `regions`.
    pub fn new(node: &Node, position: usize, regions: ValueId) -> Result<Self> {
        let counts = node.vector_input(position)?;
        let total = node.dim(regions, 0)?;
        let adds_up = node.equal(node.reduce_all(Reduction::Sum, counts)?, total)?;
        let fits = node.concat(&[adds_up, node.less_or_equal(0_i64, counts)?], 0)?;
        let message = "its counts for each image do not add up to the number of regions".into();
        node.push(Op::Assert { message }, &[fits], &[])?;
        Ok(Self { counts, ends: running_sums(node, counts)?, total })
    }

    /// The number of each region's image, which is how many images end at or before it.
    fn images(&self, node: &Node) -> Result<ValueId> {
        let endings = histogram(node, self.ends, node.add(self.total, 1_i64)?)?;
        node.slice(running_sums(node, endings)?, 0, 0_i64, -1_i64)
    }
}

fn running_sums(node: &Node, vector: ValueId) -> Result<ValueId> {
    node.apply(Op::CumSum { exclusive: false, reverse: false }, &[vector, node.scalar(DType::I64, 0_i64)?])
}

/// How often each number below `length` occurs in a vector.
fn histogram(node: &Node, numbers: ValueId, length: ValueId) -> Result<ValueId> {
    let zeros = node.filled(DType::I64, 0_i64, length)?;
    let ones = node.filled(DType::I64, 1_i64, node.shape(numbers)?)?;
    node.apply(Op::ScatterElements { axis: 0, reduction: Some(Reduction::Sum) }, &[zeros, numbers, ones])
}

/// The positions in a vector of flags that hold.
fn positions_of(node: &Node, flags: ValueId) -> Result<ValueId> {
    node.squeeze(node.non_zero(flags)?, &[0])
}

fn align(node: &Node) -> Result<ValueId> {
    let bins = sizes(&[node.int("pooled_height")?, node.int("pooled_width")?])?;
    if bins.contains(&0) {
        return Err(invalid!("its pooled height and width must be positive"));
    }
    let mut align = RoiAlign::new([bins[0], bins[1]]);
    let samples = node.int("sampling_ratio")?;
    align.samples = (samples > 0).then_some(samples as usize);
    align.scale = node.float("spatial_scale")? as f32;
    align.half_pixel = node.flag("aligned")?;
    let regions = node.widen(node.input(1)?)?;
    let images = Batch::new(node, 2, regions)?.images(node)?;
    node.widened(node.input(0)?, |x| node.apply(Op::RoiAlign(Box::new(align)), &[x, regions, images]))
}

/// The level of each region, counted from the lowest of `count`. It rises by one each time that the region's side doubles.
fn levels(node: &Node, regions: ValueId, count: i64) -> Result<ValueId> {
    /// Paddle adds this, so that rounding does not put a side of exactly a level's size below that level.
    const MARGIN: f64 = 1e-6;
    let [left, top, right, bottom] = node.split(regions, 1)?;
    let extra = f64::from(node.flag("pixel_offset")?);
    let size = |low, high| node.select(node.less(high, low)?, 0.0, node.add(node.sub(high, low)?, extra)?);
    let sides = node.unary(UnaryOp::Sqrt, node.mul(size(left, right)?, size(top, bottom)?)?)?;
    let ratios = node.add(node.div(sides, node.float("refer_scale")?)?, MARGIN)?;
    let lowest = node.float("min_level")? - node.float("refer_level")?;
    let mut levels = node.filled(DType::I64, 0_i64, node.shape(ratios)?)?;
    for level in 1..count {
        levels = node.select(node.less_or_equal((lowest + level as f64).exp2(), ratios)?, level, levels)?;
    }
    node.squeeze(levels, &[1])
}

/// The regions of each level; how many of them each image has; and where each region is once the levels are joined.
fn distribute(node: &Node) -> Result<Vec<Item>> {
    /// Each level has half the resolution of the last, so no image has more.
    const MOST_LEVELS: i64 = 64;
    let count @ 1..=MOST_LEVELS = node.int("max_level")?.saturating_sub(node.int("min_level")?).saturating_add(1)
    else {
        return Err(invalid!("it needs 1 to {MOST_LEVELS} levels"));
    };
    let regions = node.input(0)?;
    let batch = Batch::new(node, 1, regions)?;
    let images = batch.images(node)?;
    let levels = levels(node, regions, count)?;
    let mut order = Vec::new();
    let mut parts = Vec::new();
    let mut counts = Vec::new();
    for level in 0..count {
        let members = positions_of(node, node.equal(levels, level)?)?;
        let per_image = histogram(node, node.gather(images, members, 0)?, node.shape(batch.counts)?)?;
        order.push(members);
        parts.push(node.gather(regions, members, 0)?);
        counts.push(node.cast(per_image, DType::I32)?);
    }
    let numbers = node.cast(node.iota(batch.total)?, DType::I32)?;
    let places =
        node.apply(Op::ScatterElements { axis: 0, reduction: None }, &[numbers, node.concat(&order, 0)?, numbers])?;
    Ok(vec![Item::List(parts), Item::List(counts), Item::Tensor(node.unsqueeze(places, &[1])?)])
}

/// The regions that may be proposed for each image, from the best down.
struct Candidates {
    /// `[images, candidates, 4]`.
    boxes: ValueId,
    /// `[images, candidates]`.
    scores: ValueId,
    /// Whether each is large enough, as `[images, candidates]`.
    is_fit: ValueId,
}

/// Moves the anchors with the best scores, and clips them to their images.
fn candidates(node: &Node, in_pixels: bool) -> Result<Candidates> {
    /// No side becomes more than so many times its anchor's.
    const MOST_GROWTH: f64 = 1000.0 / 16.0;
    let by_anchor = |position| node.transpose(node.input(position)?, &[0, 2, 3, 1]);
    let scores = node.apply(Op::Flatten { axis: 1 }, &[by_anchor(0)?])?;
    let codes = node.reshape_to(by_anchor(1)?, &[node.shape(scores)?, node.list(&[4])])?;
    let count = node.min(node.dim(scores, 1)?, limit(node, "pre_nms_top_n")?)?;
    let best = node.push(Op::TopK { axis: 1, largest: true }, &[scores, count], &[])?;
    let of_best = |position| node.gather(node.reshape(node.input(position)?, node.list(&[-1, 4]))?, best[1], 0);
    let codes = node.apply(Op::GatherNd { batch_axes: 1 }, &[codes, node.unsqueeze(best[1], &[2])?])?;
    let [shifts, growths] = node.split(node.mul(codes, of_best(4)?)?, 2)?;
    let boxes =
        Centred::new(node, of_best(3)?, in_pixels)?.decode(node, shifts, node.min(growths, MOST_GROWTH.ln())?)?;

    // An image's size is its height and then its width.
    let image_sizes = |order: &[i64]| node.unsqueeze(node.gather(node.input(2)?, node.list(order), 1)?, &[1]);
    let edges = node.sub(image_sizes(&[1, 0, 1, 0])?, f64::from(in_pixels))?;
    let boxes = node.max(node.min(boxes, edges)?, 0.0)?;
    let clipped = Centred::new(node, boxes, in_pixels)?;
    let mut is_fit = node.less_or_equal(node.float("min_size")?.max(1.0), clipped.sizes)?;
    if in_pixels {
        is_fit = node.and(is_fit, node.less_or_equal(clipped.centres, image_sizes(&[1, 0])?)?)?;
    }
    Ok(Candidates { boxes, scores: best[0], is_fit: node.reduce(Reduction::Min, is_fit, node.list(&[2]), false)? })
}

/// An attribute that is a limit only if it is positive.
fn limit(node: &Node, name: &str) -> Result<i64> {
    node.int(name).map(|limit| if limit > 0 { limit } else { i64::MAX })
}

/// The regions `[n, 4]`, their scores `[n, 1]`, and the count for each image.
fn propose(node: &Node) -> Result<Vec<Item>> {
    let in_pixels = node.flag("pixel_offset")?;
    let Candidates { boxes, scores, is_fit } = candidates(node, in_pixels)?;
    // An image with no fit candidate gets one of zeros.
    let boxes = node.pad_end(boxes, 1, node.list(&[1]), 0.0)?;
    let scores = node.pad_end(scores, 1, node.list(&[1]), 0.0)?;
    let fit_counts = node.reduce(Reduction::Sum, node.cast(is_fit, DType::I64)?, node.list(&[1]), true)?;
    let is_fit = node.concat(&[is_fit, node.equal(fit_counts, 0_i64)?], 1)?;

    let mut rules = Suppress::new(if in_pixels { BoxForm::Pixels } else { BoxForm::Bounds });
    rules.tightening = node.float("eta")? as f32;
    let most = limit(node, "post_nms_top_n")?;
    let threshold = node.float("nms_thresh")?;
    let kept = if threshold > 0.0 {
        let floor = node.scalar(DType::F32, f64::NEG_INFINITY)?;
        let fit_scores = node.unsqueeze(node.select(is_fit, scores, floor)?, &[1])?;
        node.suppress(rules, &[boxes, fit_scores, node.list(&[most]), node.scalar(DType::F32, threshold)?, floor])?
    } else {
        // With no suppression, Paddle does not apply the limit that follows it either.
        let counts = node.squeeze(node.max(fit_counts, 1_i64)?, &[1])?;
        Kept { positions: positions_of(node, node.flat(is_fit)?)?, counts, lowered_scores: None }
    };
    let rows = |x| node.gather(node.apply(Op::Flatten { axis: 2 }, &[x])?, kept.positions, 0);
    Ok([rows(boxes)?, rows(scores)?, node.cast(kept.counts, DType::I32)?].map(Item::Tensor).into())
}
