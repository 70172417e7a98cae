//! The operations. Each variant's comment lists its operands; `[x]` may be left off the end.
//!
//! A negative axis counts from the back. An operand that gives axes, sizes or positions may be of any integer type.

mod cost;
mod functions;
mod properties;
pub mod rows;

pub use self::functions::{BinaryOp, UnaryOp};
use crate::{
    Attention, CodeBits, Constant, Conv, Custom, DType, Distribution, Formula, Normalize, PadMode, Pool, Recurrent,
    Reduce, Reduction, Resize, RoiAlign, Sampling, SequenceOp, SpanAttention, Suppress, Text, Type, Window,
};

bitflags::bitflags! {
    /// What an instruction does besides computing its results from its operands.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Effects: u32 {
        /// Its results depend on the run's seed, so it is never folded or merged.
        const RANDOM = 1;
        /// It touches the world outside: it is never dropped, and keeps its order among others that do.
        const ORDERED = 1 << 1;
        /// It [reads a named resource](Custom::reads): it is never dropped, and keeps its order among that one's writers.
        const READS = 1 << 2;
        /// It [writes a named resource](Custom::writes): it is never dropped, and keeps its order among all that one's users.
        const WRITES = 1 << 3;
    }
}

impl Effects {
    /// Whether an instruction with these effects runs even if nothing uses its results.
    pub fn must_run(self) -> bool {
        self.intersects(Self::ORDERED | Self::READS | Self::WRITES)
    }
}

/// An enum of plain variants with a name each.
macro_rules! named {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[allow(missing_docs)]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)*
        }

        impl $name {
            /// Every variant.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name in messages and in the text form.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }
        }
    };
}
pub(crate) use named;

/// What an instruction computes.
///
/// Some operations carry an *epilogue*: a [`Formula`] that is applied to their `f32` result. That result is the
/// formula's input 0, and its other inputs follow the operation's own operands. Only after a
/// [sum of integers](Self::sums_integers) may an epilogue read or give bytes.
///
/// A variant keeps its fields, so that it can be built and matched. What it cannot say comes as a new variant.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Op {
    /// No operands.
    Constant(Constant),
    /// `x`.
    Unary(UnaryOp),
    /// `a, b`, broadcast as in NumPy.
    Binary(BinaryOp),
    /// `condition, a, b`, broadcast: `a` where the condition holds, else `b`.
    Select,
    /// `x`. Integers wrap; a float becomes an integer by rounding towards zero and saturating, and NaN becomes 0.
    /// Floats round to the nearest. One that is too large becomes infinite, or NaN where the type has only that, or else
    /// the largest.
    Cast(DType),
    /// `x`: the same bits as another type of as many. Neither is `bool`.
    BitCast(DType),
    /// The formula's inputs, broadcast.
    Formula(Formula),
    /// `x, scale, zero`, broadcast: `round(x / scale) + zero`, in the `u8` or `i8` of `zero`. The other two are `f32`.
    /// Halves go to the even neighbour, the sum saturates, and NaN becomes the lowest level.
    Quantize,
    /// `x, scale, zero`, broadcast: `(x - zero) * scale`, in the `f32` of `scale`. The other two are both `u8` or both `i8`.
    Dequantize,

    /// `x`: its shape, as `i64`. The elements of `x` are not read.
    Shape,
    /// `x, shape`. One size may be -1. A size of 0 copies that of `x`, unless `allow_zero`.
    Reshape { allow_zero: bool },
    /// `x`: a matrix of the axes before `axis` by the rest. `axis` may equal the rank.
    Flatten { axis: i64 },
    /// `x, [axes]`: drops these axes of length 1, or all such.
    Squeeze,
    /// `x, axes`: adds axes of length 1 at these positions of the result.
    Unsqueeze,
    /// `x`. Axis `i` of the result is axis `permutation[i]` of `x`. With none, the axes are reversed.
    Transpose { permutation: Option<Vec<usize>> },
    /// `x, starts, ends, [axes, [steps]]`, clamped as in ONNX.
    Slice,
    /// `x, shape`, broadcast both ways.
    Expand,
    /// `x, [sizes]`: `parts` results. With no sizes, each is as long as the quotient rounded up, or what is left.
    Split { axis: i64, parts: usize },

    /// One or more parts of one rank. A part with no length along the axis is skipped, so its other sizes need not fit.
    /// If all are skipped, the result has the shape of the first.
    Concat { axis: i64 },
    /// `x, repeats`.
    Tile,
    /// `x, pads, value, [axes]`. `pads` lists all the starts, then all the ends. A negative one crops, before padding.
    Pad(PadMode),
    /// `data, indices`. Here and in the other gathers and scatters, a negative index counts from the end, and one
    /// out of range is an error.
    Gather { axis: i64 },
    /// `data, indices`, of one rank.
    GatherElements { axis: i64 },
    /// `data, indices`, whose last axis holds coordinates.
    GatherNd { batch_axes: usize },
    /// `data, indices, updates`, applied in row-major order. The reduction is not `Mean`.
    ScatterElements { axis: i64, reduction: Option<Reduction> },
    /// `data, indices, updates`, applied in row-major order. The reduction is not `Mean`.
    ScatterNd { reduction: Option<Reduction> },
    /// `cache, rows, positions, length`: `cache`, filled up with zeros along the axis if it is shorter than `length`, and with
    /// `rows` written into it. `rows` has the shape of `cache` but for that axis.
    ///
    /// The `i64` `positions` are one for each entry of axis 0, or one for all. Each says where the rows start. With `ends`, it
    /// says where they end instead, and rows that would then start before the cache start with it. It is an error if rows
    /// start beyond the end of `cache`, or end beyond that of the result.
    ///
    /// With `ends`, whatever follows the new rows is not in use, and becomes zeros. Only an executor that appends to a cache
    /// where it lies may leave it as it was.
    Append { axis: i64, ends: bool },
    /// `x [.., k], table [n, k]`: the `i64` position of each row of `x` in a table of ascending rows, or -1. Both are `i64`, or
    /// both are strings, whose widths and layouts may differ.
    Lookup,
    /// `start, limit, step`.
    Range,
    /// `x, count`: the coordinates of the elements that are not zero, as `i64[rank, count]`. `count` is their number.
    NonZero,
    /// `shape`: `f32` values that depend on the run's seed, `stream`, the trips of enclosing loops and the position.
    Random { distribution: Distribution, stream: u64 },

    /// `x, [axes]`.
    Reduce(Reduce),
    /// `x`: the `i64` position of the first, or `last`, extreme. NaN is the most extreme.
    ArgReduce { axis: i64, largest: bool, keep_axis: bool, last: bool },
    /// `x, axis`.
    CumSum { exclusive: bool, reverse: bool },
    /// `x, k`: the sorted values and their `i64` positions. Ties go to the earlier; NaN is above every number.
    TopK { axis: i64, largest: bool },
    /// `x`.
    Softmax { axis: i64, log: bool },
    /// `x`, then the epilogue's.
    Normalize(Normalize),

    /// `a, b`, as in NumPy, then the epilogue's. If `a` is `f32`, `b` may be a 16-bit float.
    MatMul { epilogue: Option<Formula> },
    /// `a, b, a_zero, b_zero`, then the epilogue's: the `i32` product of 8-bit matrices less their zero points, which
    /// broadcast against them and are constant along the summed axis (a vector is per row of `a`, or per column of
    /// `b`). An epilogue takes the product as `f32`.
    MatMulInteger { epilogue: Option<Formula> },
    /// `a, b, a_zero, b_zero, a_scale`, then the epilogue's: the [`MatMulInteger`](Self::MatMulInteger) of an `f32` matrix
    /// that is [quantised](Self::Quantize) on the way, by one scale and one zero point.
    MatMulQuantizing { epilogue: Option<Formula> },
    /// `a, codes, scales, zeros`, then the epilogue's: the `f32` product of `a [.., k]` and a matrix `[k, n]` of
    /// `(code - zero) * scale`. `codes` are `u8[n, runs, bytes]`: each column in *runs* of nibbles that share a scale, the low one
    /// first. The last run may have some to spare. `scales` are `[runs, n]`, and `zeros` are the same or one number.
    MatMul4Bit { epilogue: Option<Formula> },
    /// A [`MatMul4Bit`](Self::MatMul4Bit) whose codes are whole bytes.
    MatMul8Bit { epilogue: Option<Formula> },
    /// A [`MatMul4Bit`](Self::MatMul4Bit) or a [`MatMul8Bit`](Self::MatMul8Bit) whose rows are first rounded to 8 bits.
    ///
    /// A row is cut into groups of 32 elements, or of the largest power of two that divides a run. Each element is rounded to a
    /// whole number of steps, of which the largest in its group has 127. A group that is not finite is NaN, and one that is below
    /// 2^-120 is zero.
    MatMulRounded { bits: CodeBits, epilogue: Option<Formula> },
    /// `indices, codes, scales, zeros`: the columns at these indices of a matrix like [`MatMul4Bit`](Self::MatMul4Bit)'s, each
    /// along a new last axis.
    GatherCoded(CodeBits),
    /// `a [tokens, 1 or chosen, k], weights [experts, k, n], choices [tokens, chosen]`: each row of `a` times the weights of the
    /// expert that it has chosen, as `f32[tokens, chosen, n]`. The choices are `i64`, and one that names no expert is an error.
    /// The weights are `f32` or 16-bit floats. With `bits`, the codes, scales and zero points of a
    /// [coded product](Self::coded_product) take their place, each with a first axis of experts unless it is one number.
    MatMulExperts { bits: Option<CodeBits>, rounded: bool },
    /// `x [.., d], cosines [.., pairs], sines [.., pairs]`, in `f32`: turns that many pairs of elements at the start of each row of
    /// `x`, and keeps the rest. A pair is two neighbours if it is `interleaved`, and else lies `pairs` apart. The tables' rows
    /// broadcast to those of `x`.
    Rotate { interleaved: bool },
    /// `x [.., n, n]`, in `f64`: the determinant of each matrix.
    Determinant,
    /// `x [.., n, n]`, in `f64`: the inverse of each matrix. That of a singular one is not finite.
    Inverse,
    /// `x` in `f32`: it as `u8` over its own range widened to hold 0, with the scale and the zero point.
    DynamicQuantize,
    /// `x`: only the scale and the zero point of its [`DynamicQuantize`](Self::DynamicQuantize).
    QuantizationRange,
    /// `queries [.., m, d], keys [.., d, n], values [.., n, e], [mask]`, in `f32`.
    Attention(Attention),
    /// `queries [.., m, d], keys [.., d, n], values [.., n, e], spans [.., m, 2], [mask [.., m, n], [sinks [.., m, 1]]]`, in
    /// `f32` but for the `i64` spans. Keys and values may both be 16-bit floats. A span is the first key that a query sees and one past the last, and is clamped to the
    /// keys. All broadcast, which is how heads share their keys and values. [`SpanAttention`] has the rules.
    SpanAttention(SpanAttention),
    /// `inputs [steps, batch, directions, gates * hidden], weights [directions, gates * hidden, hidden], bias [directions,
    /// gates * hidden], state [directions, batch, hidden], memory, [lengths [batch]]`, in `f32` but for the `i64` lengths.
    /// Only an LSTM has a `memory`, of the state's shape. The inputs have been multiplied by their own weights already.
    ///
    /// The results are the state after each step, as `[steps, batch, directions, hidden]`, the last state, and an LSTM's last
    /// memory. At the steps from its length on, a batch entry keeps its states and gives zeros.
    Recurrent(Recurrent),
    /// `x, weights`, then the epilogue's. A bias is a separate addition. If `x` is `f32`, weights may be 16-bit floats.
    Conv(Box<Conv>),
    /// `x, weights, x_zero, weights_zero`, then the epilogue's: the `i32` convolution of 8-bit tensors less their zero points.
    /// `x` has one of those, and the weights one or a vector with one for each output. It is not transposed, and its sums
    /// wrap. An epilogue takes them as `f32`.
    ConvInteger(Box<Conv>),
    /// `x`.
    Pool(Box<Pool>),
    /// `x, scales or sizes, [region]`. Floats are scales, and integers are sizes. If no size changes, nothing does.
    Resize(Box<Resize>),
    /// `x [batch, channels, spatial..], grid [batch, points.., axes]`, each `f32` or `f64`: every channel read at each point, as
    /// `[batch, channels, points..]`. There are 1 to 3 spatial axes, and as many of points. A point lists its coordinate along
    /// the last axis first, and the image lies from -1 to 1.
    GridSample(Sampling),
    /// `x [batch, channels, height, width], regions [n, 4], images [n]`: each region pooled to a few bins, as
    /// `[n, channels, bins..]`. A region is its left, top, right and bottom, in the `f32` or `f64` of `x`. `images` holds the
    /// `i64` number of each one's image, and one that is negative or out of range is an error.
    RoiAlign(Box<RoiAlign>),
    /// `columns [batch, channels * taps, windows], sizes, taps`: images `[batch, channels, sizes..]`, in which each element
    /// is the sum of the taps that fall on it. `taps` has their number along each axis. The window has channels first.
    Fold(Box<Window>),
    /// `x [.., parts], axis, length`, in `f32` or `f64`: the discrete Fourier transform along an axis other than the last.
    /// The last holds a real part and perhaps an imaginary one, and in the result holds both. `x` is cut or filled up with
    /// zeros to the length. The inverse is divided by the length.
    ///
    /// With `one_sided`, the spectrum has only the bins up to `length / 2`, and the inverse has only a real part.
    ///
    /// The first and the middle bin of a real signal are real. A forward transform adds 2⁻⁴⁰ of its size (2⁻⁷⁰ in `f64`) to
    /// the imaginary part of such a bin if the real part is negative, so that its phase is +π however that is computed.
    Fourier { inverse: bool, one_sided: bool },
    /// `x [batch, samples, parts], step, length, [window [length]]`: the forward [`Fourier`](Self::Fourier) transform of
    /// each whole frame times the window, as `[batch, frames, bins, 2]`. Frames start `step` samples apart.
    ShortTimeFourier { one_sided: bool },
    /// `boxes [images, n, 4], scores [images, classes, n], most, threshold, [floor]`, in `f32` but for `most`: non-maximum
    /// suppression, which keeps at most `most` boxes of each image and class. [`Suppress`] has the rules.
    ///
    /// The first result lists the `i64` position in the flattened `scores` of each box that is kept, image by image. It is
    /// as long as the most that could be, and is filled up with -1. The second is the `i64` count for each image. With a
    /// [decay](Suppress::decay), a third lists the lowered scores beside the positions, and is filled up with 0.
    Suppress(Box<Suppress>),
    /// What each variant says.
    Text(Text),
    /// What each variant says.
    Sequence(SequenceOp),

    /// `x [rows, features], nodes [n, 4], roots [trees], weights [leaves, width], offsets [leaves]`: the scores
    /// `[rows, targets]` of an ensemble of decision trees. `x` and `weights` are both `f32` or both `f64`, `nodes` are unsigned
    /// integers of as many bits, and the rest are `u32`.
    ///
    /// A node is `low, high, feature, link`, with its bounds as the bits of floats. A row goes from it to node `link + 1` if
    /// `low <= x[feature] <= high`, and else to node `link`. So a NaN goes to `link`. Links lead forwards, except that a leaf's
    /// is its own position. A leaf's `low` is NaN, its `feature` is any that `x` has, and its `high` is the number of its row
    /// of `weights`, which belong to the targets from its offset on.
    ///
    /// A score starts as the identity of the reduction, which is `Sum`, `Min` or `Max`, and takes in the weights in the order
    /// of `roots`. The last two skip NaN. Tables that break these rules give an error, or scores that mean nothing.
    Trees { reduction: Reduction, targets: usize },
    /// `x [rows, pairs]` in `f32`: each class's probability, `[rows, classes]`, from the probability that the first of each
    /// pair beats the second. The pairs go `(0, 1), (0, 2) .. (1, 2) ..`. It is LIBSVM's pairwise coupling, with its tolerance.
    Couple { classes: usize },

    /// `condition`, with two regions that have no parameters: the results of the first if it holds, else the second's.
    If,
    /// `most_trips, condition, carried...`, with one region. That takes `trip` (`i64[]`), `condition` (`bool[]`) and
    /// the carried values, and yields the next condition, the next carried values, and any values to stack. The
    /// results are the last carried values, then the stacks.
    Loop,
    /// No operands: the variable `name` of the run's scope, as the run has stored it so far. The scope's value must
    /// be a `ty`, or suit another `load` of that name. What the run stores need only have its element type.
    Load { name: String, ty: Type },
    /// `x`, with no results: makes `x` the variable `name`. The scope gets all of a run's stores once that has succeeded.
    Store { name: String },
    /// `condition`, with no results: fails the run with the message, unless every element holds.
    Assert { message: String },
    /// Whatever the user's [definition](crate::Definition) takes.
    Custom(Box<Custom>),
}

impl Op {
    /// The call, if this is a user's operation.
    pub fn custom(&self) -> Option<&Custom> {
        match self {
            Self::Custom(call) => Some(call),
            _ => None,
        }
    }

    /// What a message calls it: its [name](Self::name), or that of the user's operation.
    pub(crate) fn label(&self) -> impl std::fmt::Display {
        self.custom().map_or(self.name(), |call| call.name.as_str()).escape_debug()
    }

    /// The formula that is applied to the result, if there is one.
    pub fn epilogue(&self) -> Option<&Formula> {
        match self {
            Self::MatMul { epilogue }
            | Self::MatMulInteger { epilogue }
            | Self::MatMulQuantizing { epilogue }
            | Self::MatMul4Bit { epilogue }
            | Self::MatMul8Bit { epilogue }
            | Self::MatMulRounded { epilogue, .. } => epilogue.as_ref(),
            Self::Conv(conv) | Self::ConvInteger(conv) => conv.epilogue.as_ref(),
            Self::Normalize(normalize) => normalize.epilogue.as_ref(),
            _ => None,
        }
    }

    /// This operation with another epilogue, if it is of a kind that can have one.
    pub fn with_epilogue(&self, epilogue: Option<Formula>) -> Option<Self> {
        Some(match self {
            Self::MatMul { .. } => Self::MatMul { epilogue },
            Self::MatMulInteger { .. } => Self::MatMulInteger { epilogue },
            Self::MatMulQuantizing { .. } => Self::MatMulQuantizing { epilogue },
            Self::MatMul4Bit { .. } => Self::MatMul4Bit { epilogue },
            Self::MatMul8Bit { .. } => Self::MatMul8Bit { epilogue },
            &Self::MatMulRounded { bits, .. } => Self::MatMulRounded { bits, epilogue },
            Self::Conv(conv) => Self::Conv(Box::new(Conv { epilogue, ..(**conv).clone() })),
            Self::ConvInteger(conv) => Self::ConvInteger(Box::new(Conv { epilogue, ..(**conv).clone() })),
            Self::Normalize(normalize) => Self::Normalize(Normalize { epilogue, ..*normalize }),
            _ => return None,
        })
    }

    /// The product with coded weights of this size, which may be [rounded](Self::MatMulRounded).
    pub fn coded_product(bits: CodeBits, is_rounded: bool) -> Self {
        match bits {
            _ if is_rounded => Self::MatMulRounded { bits, epilogue: None },
            CodeBits::Four => Self::MatMul4Bit { epilogue: None },
            CodeBits::Eight => Self::MatMul8Bit { epilogue: None },
        }
    }

    /// For a [`MatMulExperts`](Self::MatMulExperts), the product of some rows and one expert's weights.
    pub fn expert_product(&self) -> Option<Self> {
        let &Self::MatMulExperts { bits, rounded } = self else { return None };
        Some(bits.map_or(Self::MatMul { epilogue: None }, |bits| Self::coded_product(bits, rounded)))
    }

    /// The size of its weights' codes, if its operands 1 to 3 are codes, scales and zero points.
    pub fn code_bits(&self) -> Option<CodeBits> {
        match *self {
            Self::MatMul4Bit { .. } => Some(CodeBits::Four),
            Self::MatMul8Bit { .. } => Some(CodeBits::Eight),
            Self::MatMulRounded { bits, .. } | Self::GatherCoded(bits) => Some(bits),
            _ => None,
        }
    }

    /// Whether it sums products of bytes in `i32`, which an epilogue then takes as `f32`.
    pub fn sums_integers(&self) -> bool {
        matches!(self, Self::MatMulInteger { .. } | Self::MatMulQuantizing { .. } | Self::ConvInteger(_))
    }

    /// How many operands, at the end, belong to the epilogue.
    pub fn epilogue_operands(&self) -> usize {
        self.epilogue().map_or(0, |formula| formula.inputs() - 1)
    }
}
