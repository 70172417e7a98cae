//! Plain operations on tensors. Most were added here before ONNX had them, and older exporters still write these forms.

use oarlock_ir::{DType, Op, PadMode, Reduction, Transposition, UnaryOp, ValueId};

use crate::error::{Result, invalid};
use crate::onnx::node::Node;
use crate::onnx::operators::{linear, window};
use crate::onnx::table::Strings::Moved;
use crate::onnx::table::{Operator, one};

const DYNAMIC_PADS: &str = "auto_pad=NOTSET dilations group kernel_shape output_padding strides";

pub const OPERATORS: &[Operator] = &[
    one("com.microsoft.CDist", 1, "metric=euclidean|sqeuclidean", distances),
    one("com.microsoft.ConvTransposeWithDynamicPads", 1, DYNAMIC_PADS, conv_transpose),
    one("com.microsoft.CropAndResize", 1, "extrapolation_value mode=bilinear|nearest", |node| {
        node.widened(node.input(0)?, |x| crop_and_resize(node, x))
    }),
    one("com.microsoft.ExpandDims", 1, "", |node| node.forward(Op::Unsqueeze, 2)).strings(Moved(&[0])),
    one("com.microsoft.GatherND", 1, "", |node| node.forward(Op::GatherNd { batch_axes: 0 }, 2)).strings(Moved(&[0])),
    one("com.microsoft.Inverse", 1, "", |node| linear::eliminate(node, Op::Inverse)),
    one("com.microsoft.NGramRepeatBlock", 1, "ngram_size", block_repeats),
    one("com.microsoft.Pad", 1, "mode=constant|reflect|edge", pad),
    one("com.microsoft.Range", 1, "", |node| {
        let start = node.input(0)?;
        let step = node.optional(2).map_or_else(|| node.scalar(node.dtype(start), 1_i64), Ok)?;
        node.apply(Op::Range, &[start, node.input(1)?, step])
    }),
    one("com.microsoft.UnfoldTensor", 1, "dim size step", unfold),
];

fn pad(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let value = node.optional(2).map_or_else(|| node.scalar(node.dtype(x), 0_i64), Ok)?;
    let mode = node.choice("mode", PadMode::ALL, PadMode::name)?.unwrap_or(PadMode::Constant);
    node.apply(Op::Pad(mode), &[x, node.flat(node.input(1)?)?, value])
}

/// The distance from each row of one matrix to each row of another, as `|a|^2 + |b|^2 - 2 a·b`.
fn distances(node: &Node) -> Result<ValueId> {
    let a = node.input(0)?;
    let b = node.transpose(node.input(1)?, &[1, 0])?;
    let squares = |x, axis| node.reduce(Reduction::Sum, node.mul(x, x)?, node.list(&[axis]), true);
    let sums = node.add(squares(a, 1)?, squares(b, 0)?)?;
    // Rounding can take the square of a tiny distance below zero.
    let squared = node.max(node.sub(sums, node.mul(node.matmul(a, b)?, 2.0)?)?, 0.0)?;
    if node.text("metric")? == Some("euclidean") { node.unary(UnaryOp::Sqrt, squared) } else { Ok(squared) }
}

/// The padding of a transposed convolution only crops its result.
fn conv_transpose(node: &Node) -> Result<ValueId> {
    let mut transposition = Transposition::default();
    transposition.output_padding = node.sizes("output_padding")?.unwrap_or_default();
    let mut y = window::convolve(node, node.input(0)?, node.input(1)?, Some(transposition))?;
    if let Some(pads) = node.optional(2) {
        let operands = [y, node.sub(0_i64, pads)?, node.scalar(node.dtype(y), 0.0)?, node.axes_from(y, 2)?];
        y = node.apply(Op::Pad(PadMode::Constant), &operands)?;
    }
    node.optional(3).map_or(Ok(y), |bias| node.add(y, node.along(bias, y, 1)?))
}

/// The windows along an axis. Their elements go on a new last axis.
fn unfold(node: &Node) -> Result<ValueId> {
    let x = node.input(0)?;
    let size = node.required("size", Node::int)?;
    let step = node.int_or("step", 1)?;
    if size < 1 || step < 1 {
        return Err(invalid!("its size and its step must be above 0"));
    }
    let rank = node.known_rank(x)?;
    let axis = node.known_axis(x, node.int_or("dim", -1)?)?;
    // There is always a first window, so one that is too long is an index out of range.
    let room = node.max(node.sub(node.dim(x, axis as i64)?, size)?, 0_i64)?;
    let starts = node.mul(node.iota(node.add(node.div(room, step)?, 1_i64)?)?, step)?;
    let positions = node.add(node.with_unit_axes(starts, 1)?, node.iota(node.list(&[size]))?)?;
    let order = (0..=axis).chain(axis + 2..=rank).chain([axis + 1]);
    node.transpose(node.gather(x, positions, axis as i64)?, &Vec::from_iter(order))
}

/// Gives a score of minus infinity to each token that would repeat a run of `ngram_size` tokens.
fn block_repeats(node: &Node) -> Result<ValueId> {
    let tokens = node.input(0)?;
    let scores = node.input(1)?;
    let size @ 1.. = node.required("ngram_size", Node::int)? else { return Err(invalid!("its ngram_size is below 1")) };
    let length = node.dim(tokens, 1)?;
    let starts = node.iota(node.max(node.sub(length, size - 1)?, 0_i64)?)?;
    // A text that is shorter than a run has no runs, and so nothing is compared with its end.
    let prefix = node.iota(node.min(length, size - 1)?)?;
    let earlier = node.gather(tokens, node.add(node.with_unit_axes(starts, 1)?, prefix)?, 1)?;
    let latest = node.gather(tokens, node.unsqueeze(node.sub(prefix, node.shape(prefix)?)?, &[0])?, 1)?;
    let repeats = node.reduce(Reduction::Min, node.equal(earlier, latest)?, node.list(&[2]), false)?;
    let followers = node.gather(tokens, node.add(starts, size - 1)?, 1)?;
    let limits = node.select(repeats, node.scalar(node.dtype(scores), f64::NEG_INFINITY)?, f64::INFINITY)?;
    node.apply(Op::ScatterElements { axis: 1, reduction: Some(Reduction::Min) }, &[scores, followers, limits])
}

/// Where the samples of each box lie along one axis of its image.
struct Samples {
    /// The `i64` neighbours on either side. For the nearest neighbour, both are that one.
    neighbours: [ValueId; 2],
    /// How far each sample is from the first neighbour, towards the second.
    share: ValueId,
    is_inside: ValueId,
}

impl Samples {
    /// Along spatial axis 0 or 1, shaped to broadcast to `[boxes, height, width, 1]`.
    fn new(node: &Node, x: ValueId, axis: i64) -> Result<Self> {
        let float = |number| node.cast(number, node.dtype(x));
        let edge = |column| node.slice(node.widen(node.input(1)?)?, 1, column, column + 1);
        let start = edge(axis)?;
        let end = edge(axis + 2)?;
        let count = node.slice(node.input(3)?, 0, axis, axis + 1)?;
        let last = float(node.sub(node.dim(x, axis + 2)?, 1_i64)?)?;
        let gaps = float(node.max(node.sub(count, 1_i64)?, 1_i64)?)?;
        let numbers = float(node.iota(count)?)?;
        let step = node.div(node.mul(node.sub(end, start)?, last)?, gaps)?;
        let mut places = node.add(node.mul(start, last)?, node.mul(numbers, step)?)?;
        // The last sample is put exactly on the box's edge, so that rounding cannot push it out of the image.
        places = node.select(node.equal(numbers, gaps)?, node.mul(end, last)?, places)?;
        let middle = node.mul(node.mul(node.add(start, end)?, 0.5)?, last)?;
        places = node.unsqueeze(node.select(node.equal(count, 1_i64)?, middle, places)?, &[2 - axis, 3])?;

        let is_inside = node.and(node.less_or_equal(0.0, places)?, node.less_or_equal(places, last)?)?;
        places = node.select(is_inside, places, 0.0)?;
        if node.text("mode")? == Some("nearest") {
            places = node.unary(UnaryOp::Floor, node.add(places, 0.5)?)?;
        }
        let below = node.unary(UnaryOp::Floor, places)?;
        let neighbours = [node.cast(below, DType::I64)?, node.cast(node.unary(UnaryOp::Ceil, places)?, DType::I64)?];
        Ok(Self { neighbours, share: node.sub(places, below)?, is_inside })
    }

    /// Mixes what `read` gives at the two neighbours.
    fn mix(&self, node: &Node, read: impl Fn(ValueId) -> Result<ValueId>) -> Result<ValueId> {
        let first = read(self.neighbours[0])?;
        let mixed = node.add(first, node.mul(node.sub(read(self.neighbours[1])?, first)?, self.share)?)?;
        node.select(node.equal(self.share, 0.0)?, first, mixed)
    }
}

/// TensorFlow's operation of that name, with channels first. The corners of a box are shares of its image's sides.
fn crop_and_resize(node: &Node, x: ValueId) -> Result<ValueId> {
    let rows = Samples::new(node, x, 0)?;
    let columns = Samples::new(node, x, 1)?;
    let images = node.with_unit_axes(node.gather(node.iota(node.dim(x, 0)?)?, node.input(2)?, 0)?, 3)?;
    let pixels = node.apply(Op::Flatten { axis: 3 }, &[node.transpose(x, &[0, 2, 3, 1])?])?;
    let sampled = rows.mix(node, |row| {
        let row_start = node.mul(node.add(node.mul(images, node.dim(x, 2)?)?, row)?, node.dim(x, 3)?)?;
        columns.mix(node, |column| node.gather(pixels, node.squeeze(node.add(row_start, column)?, &[3])?, 0))
    })?;
    let is_inside = node.and(rows.is_inside, columns.is_inside)?;
    node.transpose(node.select(is_inside, sampled, node.float_or("extrapolation_value", 0.0)?)?, &[0, 3, 1, 2])
}
