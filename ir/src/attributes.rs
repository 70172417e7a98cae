//! The attributes of the larger operations. Make each with `new`, then set the fields that differ.

use crate::op::named;
use crate::{DType, Formula};

named! {
    /// The size of the *codes* that stand for a quantised matrix's weights.
    CodeBits {
        /// Two to a byte, the low nibble first.
        Four = "4",
        Eight = "8",
    }
}

impl CodeBits {
    /// How many codes a byte holds.
    #[inline]
    pub fn per_byte(self) -> usize {
        match self {
            Self::Four => 2,
            Self::Eight => 1,
        }
    }
}

named! {
    /// How several elements become one. Of none, it is the identity: NaN for a mean of floats, and 0 of integers.
    Reduction {
        Sum = "sum",
        Mean = "mean",
        Product = "product",
        /// NaN if any is. Takes `bool` too.
        Min = "min",
        /// NaN if any is. Takes `bool` too.
        Max = "max",
    }
}

named! {
    /// What a padded tensor holds outside the original.
    PadMode {
        Constant = "constant",
        /// A mirror image that does not repeat the edge.
        Reflect = "reflect",
        Edge = "edge",
        Wrap = "wrap",
    }
}

named! {
    /// What random values are drawn from.
    Distribution {
        /// From 0 up to, but not including, 1.
        Uniform = "uniform",
        /// With mean 0 and variance 1.
        Normal = "normal",
    }
}

/// A reduction over some axes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Reduce {
    /// How the elements are combined.
    pub reduction: Reduction,
    /// Whether reduced axes stay, with length 1.
    pub keep_axes: bool,
    /// Whether absent or empty axes mean all of them, rather than none.
    pub empty_means_all: bool,
}

impl Reduce {
    /// A reduction in which absent axes mean all of them.
    pub fn new(reduction: Reduction, keep_axes: bool) -> Self {
        Self { reduction, keep_axes, empty_means_all: true }
    }
}

/// `x / sqrt(mean(x^2) + epsilon)`, over the axes from `axis` to the last.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Normalize {
    /// The first axis that is normalised.
    pub axis: i64,
    /// Added to the variance.
    pub epsilon: f32,
    /// Whether the mean is subtracted first: layer rather than RMS normalisation.
    pub center: bool,
    /// Applied to the result; a scale and a bias go here.
    pub epilogue: Option<Formula>,
}

impl Normalize {
    /// Layer normalisation.
    pub fn new(axis: i64, epsilon: f32) -> Self {
        Self { axis, epsilon, center: true, epilogue: None }
    }
}

/// `softmax(queries · keys * scale + mask) · values`, with the softmax along the last axis.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Attention {
    /// Multiplies the scores.
    pub scale: f32,
    /// Whether a weight that is NaN, as in a row masked wholly by minus infinity, counts as 0.
    pub zero_nan: bool,
}

impl Attention {
    /// Attention with this scale.
    pub fn new(scale: f32) -> Self {
        Self { scale, zero_nan: false }
    }
}

/// Attention in which each query sees one *span* of the keys. Spans say what is causal, a window or a cache's length.
///
/// A score is `query · key * scale`, capped, plus the mask. A query's weights are the softmax of the scores in its span,
/// and of its sink, which takes a share and has no value. If all of those are minus infinity, or there are none, it gives
/// zeros.
///
/// Keys outside a query's span have no effect on it. Values that lie before or after the spans of all queries of their
/// matrix are never read, so the unused part of a cache may hold anything. Any other value that is not finite may also
/// spoil the results of queries that do not see it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct SpanAttention {
    /// Multiplies the products of queries and keys.
    pub scale: f32,
    /// A soft cap, which turns a scaled product `x` into `cap * tanh(x / cap)`.
    pub cap: Option<f32>,
}

impl SpanAttention {
    /// Attention with this scale, and no cap.
    pub fn new(scale: f32) -> Self {
        Self { scale, cap: None }
    }
}

named! {
    /// What one step of a [`Recurrent`] layer computes. The gates are listed in the order of their columns, which is ONNX's.
    ///
    /// A gate's *sum* is its part of the step's inputs plus its *recalled* part, which is that of `state · weightsᵀ + bias`.
    Cell {
        /// One gate. The next state is the `tanh` of its sum.
        Tanh = "tanh",
        /// One gate. The next state is its sum, or 0 if that is negative.
        Relu = "relu",
        /// The update gate and the reset gate are the sigmoids of their sums. The candidate is the `tanh` of its input plus
        /// `reset` times its recalled part. The next state is `(1 - update) * candidate + update * state`.
        Gru = "gru",
        /// Like `Gru`, but the candidate is the `tanh` of a sum whose recalled part is taken of `reset * state`.
        GruResetBefore = "gru_reset_before",
        /// The input, output and forget gates are the sigmoids of their sums, and the candidate is the `tanh` of its own. The
        /// next memory is `forget * memory + input * candidate`, and the next state is `output` times the `tanh` of that.
        Lstm = "lstm",
    }
}

impl Cell {
    /// How many gates it has, the candidate included.
    pub fn gates(self) -> usize {
        match self {
            Self::Tanh | Self::Relu => 1,
            Self::Gru | Self::GruResetBefore => 3,
            Self::Lstm => 4,
        }
    }

    /// How many tensors it carries from step to step: the state, and an LSTM's memory.
    pub fn states(self) -> usize {
        if self == Self::Lstm { 2 } else { 1 }
    }
}

named! {
    /// The order in which a [`Recurrent`] layer takes its steps.
    Direction {
        Forward = "forward",
        Backward = "backward",
        /// Forward and backward, each with weights and states of its own.
        Both = "both",
    }
}

impl Direction {
    /// How many directions that is.
    pub fn count(self) -> usize {
        if self == Self::Both { 2 } else { 1 }
    }

    /// Whether the direction of this number goes from the last step to the first.
    pub fn is_backward(self, number: usize) -> bool {
        self == Self::Backward || number == 1
    }
}

/// The steps of a recurrent layer.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Recurrent {
    /// What a step computes.
    pub cell: Cell,
    /// The order of the steps.
    pub direction: Direction,
}

impl Recurrent {
    /// The position of the first state among the operands.
    pub const FIRST_STATE: usize = 3;

    /// A layer of these cells.
    pub fn new(cell: Cell, direction: Direction) -> Self {
        Self { cell, direction }
    }

    /// The position of the lengths among the operands, if they are given.
    pub fn lengths_operand(self) -> usize {
        Self::FIRST_STATE + self.cell.states()
    }
}

/// How far a window may hang over each end of each spatial axis.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Padding {
    /// Before and after, for each axis.
    Explicit(Vec<[usize; 2]>),
    /// Enough for one output per stride, with any odd element at the end.
    SameUpper,
    /// Enough for one output per stride, with any odd element at the start.
    SameLower,
}

named! {
    /// What becomes of a window that is longer than its padded input.
    ///
    /// Unless it is refused, the number of windows is that of ONNX Runtime's and Paddle's formula, which rounds a negative
    /// quotient towards zero. So there is one window if less than a stride is missing, and else none.
    Overhang {
        /// It is an error.
        Refused = "refused",
        /// The window ends where the padding does.
        Clipped = "clipped",
        /// The padding grows to the window's end. Only a padded average tells this from `Clipped`, by its divisor.
        Padded = "padded",
    }
}

/// How a convolution or a pool moves over its input.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Window {
    /// The step along each spatial axis.
    pub strides: Vec<usize>,
    /// The distance between taps along each spatial axis.
    pub dilations: Vec<usize>,
    /// How far the window may reach beyond the input.
    pub padding: Padding,
    /// What happens if even the first window reaches beyond the padding. A transposed convolution has no such case.
    pub overhang: Overhang,
    /// Whether input and result are `[batch, spatial.., channels]`, rather than `[batch, channels, spatial..]`.
    pub channels_last: bool,
}

impl Window {
    /// Unit steps and no padding over this many spatial axes, with channels first.
    pub fn new(axes: usize) -> Self {
        let padding = Padding::Explicit(vec![[0, 0]; axes]);
        Self {
            strides: vec![1; axes],
            dilations: vec![1; axes],
            padding,
            overhang: Overhang::Refused,
            channels_last: false,
        }
    }
}

/// What only a transposed convolution has.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Transposition {
    /// Added to the end of each spatial axis of the result. Empty means none.
    pub output_padding: Vec<usize>,
    /// The result's spatial sizes, from which the padding then follows. Empty means not given.
    pub output_sizes: Vec<usize>,
}

/// A convolution. In either layout the weights are `[outputs, inputs / groups, taps..]`, or
/// `[inputs, outputs / groups, taps..]` when it is transposed.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Conv {
    /// How it moves.
    pub window: Window,
    /// The number of independent groups of channels.
    pub groups: usize,
    /// Present if the convolution is transposed.
    pub transposition: Option<Transposition>,
    /// Applied to the result; a bias goes here.
    pub epilogue: Option<Formula>,
}

impl Conv {
    /// A forward convolution with one group.
    pub fn new(window: Window) -> Self {
        Self { window, groups: 1, transposition: None, epilogue: None }
    }
}

named! {
    /// What a pool makes of each window.
    PoolKind {
        /// The largest element, padding aside. NaN if any is.
        Max = "max",
        /// The mean of the elements, padding aside.
        Average = "average",
        /// The mean with padding counted as zeros, but not what `ceil` adds beyond the padding.
        PaddedAverage = "padded_average",
        /// The `i64` position of the first largest element in the whole input. Channels come first.
        ArgMax = "arg_max",
        /// The `i64` position of the first largest element, with the spatial axes counted in column-major order.
        ArgMaxColumnMajor = "arg_max_column_major",
    }
}

impl PoolKind {
    /// Whether the result holds positions in the input, rather than values.
    pub fn gives_positions(self) -> bool {
        matches!(self, Self::ArgMax | Self::ArgMaxColumnMajor)
    }
}

/// A pool over spatial windows.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Pool {
    /// What it computes.
    pub kind: PoolKind,
    /// The number of taps along each spatial axis.
    pub taps: Vec<usize>,
    /// How it moves.
    pub window: Window,
    /// Whether a last, partial window counts, as long as it starts before the end of the input.
    pub ceil: bool,
}

impl Pool {
    /// A pool with unit steps and no padding.
    pub fn new(kind: PoolKind, taps: Vec<usize>) -> Self {
        Self { kind, window: Window::new(taps.len()), taps, ceil: false }
    }
}

named! {
    /// How a resize mixes neighbours.
    Interpolation {
        Nearest = "nearest",
        Linear = "linear",
        Cubic = "cubic",
    }
}

named! {
    /// Which neighbour is the nearest.
    Rounding {
        PreferFloor = "prefer_floor",
        PreferCeil = "prefer_ceil",
        Floor = "floor",
        Ceil = "ceil",
    }
}

named! {
    /// How a position in a resize's result maps to its input: ONNX's `coordinate_transformation_mode`.
    Coordinates {
        HalfPixel = "half_pixel",
        HalfPixelSymmetric = "half_pixel_symmetric",
        PytorchHalfPixel = "pytorch_half_pixel",
        AlignCorners = "align_corners",
        Asymmetric = "asymmetric",
        TfHalfPixelForNn = "tf_half_pixel_for_nn",
        /// Reads the region operand, which the others ignore.
        TfCropAndResize = "tf_crop_and_resize",
    }
}

named! {
    /// How a resize reads its sizes: ONNX's `keep_aspect_ratio_policy`.
    Aspect {
        Stretch = "stretch",
        NotLarger = "not_larger",
        NotSmaller = "not_smaller",
    }
}

/// A change of resolution, as ONNX's `Resize` defines it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Resize {
    /// How neighbours are mixed.
    pub interpolation: Interpolation,
    /// Which neighbour is the nearest.
    pub rounding: Rounding,
    /// How positions map.
    pub coordinates: Coordinates,
    /// How sizes are read.
    pub aspect: Aspect,
    /// The axes that the scales, sizes and region speak of. `None` means all, in order.
    pub axes: Option<Vec<i64>>,
    /// The coefficient of the cubic filter.
    pub cubic_coefficient: f32,
    /// Whether the filter widens when it shrinks an axis.
    pub antialias: bool,
    /// Whether neighbours outside the input get no weight.
    pub exclude_outside: bool,
    /// The result outside the input, when cropping.
    pub extrapolation: f32,
}

impl Resize {
    /// A resize with ONNX's defaults.
    pub fn new(interpolation: Interpolation) -> Self {
        Self {
            interpolation,
            rounding: Rounding::PreferFloor,
            coordinates: Coordinates::HalfPixel,
            aspect: Aspect::Stretch,
            axes: None,
            cubic_coefficient: -0.75,
            antialias: false,
            exclude_outside: false,
            extrapolation: 0.0,
        }
    }
}

named! {
    /// What a sample finds beyond an image.
    Outside {
        Zeros = "zeros",
        /// The nearest element.
        Border = "border",
        /// A mirror image, about the coordinates -1 and 1.
        Reflection = "reflection",
    }
}

/// How an image is read between and beyond its elements.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// How neighbours are mixed. A tie for the nearest goes to the even one, and the cubic filter's coefficient is -0.75.
    pub interpolation: Interpolation,
    /// What a neighbour beyond the image is.
    pub outside: Outside,
    /// Whether -1 and 1 are the centres of the outermost elements, rather than their outer edges.
    pub align_corners: bool,
}

impl Sampling {
    /// Sampling with -1 and 1 at the image's outer edges.
    pub fn new(interpolation: Interpolation, outside: Outside) -> Self {
        Self { interpolation, outside, align_corners: false }
    }
}

/// Pooling of regions, as ONNX's `RoiAlign` defines it.
///
/// Each bin is the mean of evenly spaced samples, each of which mixes its four neighbours linearly. A sample that lies more
/// than one element outside the image is 0, and so is a bin with no samples. The mean leaves out a neighbour of no
/// weight, in case it is infinite.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RoiAlign {
    /// The height and the width of the result.
    pub bins: [usize; 2],
    /// The samples along each axis of a bin. `None` means its size rounded up. Either is at most [`Self::MOST_SAMPLES`].
    pub samples: Option<usize>,
    /// Multiplies the regions' coordinates.
    pub scale: f32,
    /// Whether half an element is then subtracted. If not, a region is made at least 1 wide and high.
    pub half_pixel: bool,
    /// Whether a bin is the largest product of a sample's neighbour and its weight, rather than the mean.
    pub largest: bool,
}

impl RoiAlign {
    /// The most samples along each axis of a bin. It bounds the time that a region of any size can take.
    pub const MOST_SAMPLES: usize = 4096;

    /// Pooling to so many bins, with ONNX's defaults.
    pub fn new(bins: [usize; 2]) -> Self {
        Self { bins, samples: None, scale: 1.0, half_pixel: true, largest: false }
    }
}

named! {
    /// What the four numbers of a box are, and so how its overlap with another is measured.
    ///
    /// An overlap is the area of the intersection over that of the union.
    BoxForm {
        /// Any two opposite corners. A box that has no area, or has a NaN, overlaps nothing.
        Corners = "corners",
        /// The centre, then the two sizes. A box that has no area, or has a NaN, overlaps nothing.
        Center = "center",
        /// The least corner, then the greatest. Two boxes without area that touch overlap by NaN, as in Paddle.
        Bounds = "bounds",
        /// The first pixel, then the last, so that each size is 1 more than their difference. Otherwise as `Bounds`.
        Pixels = "pixels",
    }
}

named! {
    /// The factor by which a better box lowers a score. `o` is their overlap, and `m` is the largest overlap of the better
    /// box with one that is better still.
    Decay {
        /// `(1 - o) / (1 - m)`.
        Linear = "linear",
        /// `exp((m² - o²) * sigma)`.
        Gaussian = "gaussian",
    }
}

/// Non-maximum suppression, for each image and class by itself.
///
/// The *candidates* are the boxes whose scores are above the operand `floor`, or all if there is none. They are visited from
/// the highest score down. Ties go to the earlier, and NaN is last. A candidate is kept if its overlap with each one that was
/// kept before it is at most the operand `threshold`. An image's boxes are listed by class, and then in that order.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Suppress {
    /// What the numbers of a box are.
    pub form: BoxForm,
    /// A class of which nothing is kept.
    pub background: Option<usize>,
    /// Only so many of the best candidates of a class are visited.
    pub most_candidates: Option<usize>,
    /// Only so many of the best boxes of an image stay, whatever their classes. Ties go to the earlier class.
    pub most_per_image: Option<usize>,
    /// Multiplies the threshold after each box that is kept, if this is below 1 and the threshold is still above 0.5.
    pub tightening: f32,
    /// Makes it *matrix* suppression. A candidate's score is multiplied by the least factor, up to 1, that any candidate
    /// before it gives, and it is kept if that leaves more than `threshold`. An image's boxes are listed by these scores.
    pub decay: Option<Decay>,
    /// The steepness of a Gaussian decay.
    pub sigma: f32,
}

impl Suppress {
    /// Suppression as ONNX defines it, with no further limits.
    pub fn new(form: BoxForm) -> Self {
        Self {
            form,
            background: None,
            most_candidates: None,
            most_per_image: None,
            tightening: 1.0,
            decay: None,
            sigma: 2.0,
        }
    }

    /// The most candidates that a class of so many boxes can have.
    pub fn candidates(&self, boxes: usize) -> usize {
        boxes.min(self.most_candidates.unwrap_or(usize::MAX))
    }

    /// The most that a class of so many boxes can keep, given the operand `most`. A negative one counts as 0.
    pub fn kept_per_class(&self, boxes: usize, most: i64) -> usize {
        self.candidates(boxes).min(usize::try_from(most).unwrap_or(0))
    }
}

/// An operation on the [strings](crate::strings) in a tensor, or one that makes them. It takes either
/// [type of text](DType::is_text), unless it says otherwise.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Text {
    /// `x`, with each character mapped to one other. The result is half as wide again.
    Lower,
    /// As [`Lower`](Self::Lower). A character such as `ß`, which would become several, stays.
    Upper,
    /// `x`, of numbers, as `char` in decimal. A float is written as C's `%.8g` does, or as `NaN`, `INF` or `-INF`.
    Format,
    /// `x`, as numbers that are [cast](crate::Op::Cast) to this type. Anything else is an error.
    Parse(DType),
    /// `x [.., width]` of `char`: where in each row its parts start and their lengths, in bytes and as `i64[.., width + 1]`
    /// filled up with zeros, and how many there are, as `i64[..]`. With an empty delimiter, the parts are what stands
    /// between white space.
    Split { delimiter: String, most_splits: Option<usize> },
    /// `x, transitions`: the `u16` state that a string's bytes lead to from state 0. `transitions` is `u16[states, 256]`.
    Automaton,
    /// `x [.., width]`: where each string starts among all the bytes of `x`, and its length, both as `i64[..]`.
    Spans,
    /// `x [.., width], parts`: the [spans](Self::Spans) of each string's first so many parts, as `i64[.., parts]` filled up
    /// with zeros, and how many it has in all, as `i64[..]`. The parts are those of [`Split`](Self::Split).
    Parts { delimiter: String, most_splits: Option<usize> },
    /// `source, starts [.., k], lengths [.., k], width`: strings `[.., width]` of this type, each made of `k` spans of the
    /// bytes of `source`, which is text or `u8`. It is an error if a span is out of range, or the strings do not fit.
    Join(DType),
    /// `a, b`: whether their strings are equal, broadcast as in NumPy.
    Equal,
    /// `x [.., width]`: for each string, how many come before it in the order of their bytes, as `i64[..]`.
    Rank,
}

impl Text {
    /// The name in messages and in the text form.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Lower => "text_lower",
            Self::Upper => "text_upper",
            Self::Format => "text_format",
            Self::Parse(_) => "text_parse",
            Self::Split { .. } => "text_split",
            Self::Automaton => "text_automaton",
            Self::Spans => "text_spans",
            Self::Parts { .. } => "text_parts",
            Self::Join(_) => "text_join",
            Self::Equal => "text_equal",
            Self::Rank => "text_rank",
        }
    }
}

/// An operation on a sequence of tensors, or one that makes one. Its items have one element type, and any shapes.
///
/// Only these operations, `if` and `loop` take and give sequences. Their results' shapes are found as they run, so a back
/// end cannot plan them with others. A position is one integer. A negative one counts from the end, and one out of range
/// is an error. The last axis of [`PackedChar`](DType::PackedChar) cannot be split or joined along, and need not fit.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum SequenceOp {
    /// `items...`: a sequence of them, with this element type.
    New(DType),
    /// `sequence`: the number of its items, as `i64[]`.
    Length,
    /// `sequence, position`: one item.
    At,
    /// `sequence, x, [position]`: the sequence with `x` before that position, or at its end.
    Insert,
    /// `sequence, x, position`: the sequence with `x` in place of an item, or at its end if the position is its length.
    Write,
    /// `sequence, position`: the sequence without one item.
    Erase,
    /// `x, [lengths]`: the parts of `x` along an axis. `lengths` is a vector, or one length with no axes for all parts but
    /// the last. Without it, the parts are single slices, which lose the axis.
    Split { axis: i64 },
    /// `sequence`, which is not empty: its items joined as by [`Concat`](crate::Op::Concat), or stacked along a new axis.
    Concat { axis: i64, new_axis: bool },
    /// `sequence`: the elements of one item after another as a vector, and an `i64` row for each item, which is its shape
    /// filled up with -1 to the highest rank. For `packed_char`, they are a vector of strings and the strings' shapes.
    Pack,
    /// `elements, shapes`: the sequence that [`Pack`](Self::Pack) makes these of. It is an error if an item has another
    /// rank than the one given, which counts all its axes.
    Unpack { rank: Option<usize> },
}

impl SequenceOp {
    /// The name in messages and in the text form.
    pub fn name(self) -> &'static str {
        match self {
            Self::New(_) => "sequence_new",
            Self::Length => "sequence_length",
            Self::At => "sequence_at",
            Self::Insert => "sequence_insert",
            Self::Write => "sequence_write",
            Self::Erase => "sequence_erase",
            Self::Split { .. } => "sequence_split",
            Self::Concat { .. } => "sequence_concat",
            Self::Pack => "sequence_pack",
            Self::Unpack { .. } => "sequence_unpack",
        }
    }
}
