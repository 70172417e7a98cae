//! What is known of each operation, apart from its shape rule: one entry each, in [`Op::properties`].
//!
//! Passes, the executor and the pipeline ask their questions here. Only a rule that concerns a few operations, such as a
//! fusion, names those itself, and is safe for one that it does not know.

use std::ops::RangeInclusive;

use super::cost::Cost;
use super::rows::{NO_RULE, POSITION, RowRule};
use crate::{BinaryOp, DType, Effects, Op, SequenceOp, Text};

/// One operation's entry. No field has a default, so a new operation must answer every question.
pub(crate) struct Properties<'a> {
    /// The name in messages and in the text form.
    pub name: &'static str,
    /// How many operands it takes, not counting those of an epilogue.
    pub operands: RangeInclusive<usize>,
    pub class: Class,
    pub sizes: Sizes,
    pub failure: Failure,
    pub effects: Effects,
    pub cost: Cost<'a>,
    pub rows: RowRule<'a>,
}

/// What an operation does with its operands' elements.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Class {
    /// It gives operand 0 another shape, in the same row-major order.
    Reshape,
    /// It picks or reorders the elements of operand 0, in a way that strides can describe.
    View,
    /// It moves or passes on elements without computing on them, so they may be of any type.
    Opaque,
    /// It selects or converts each element by itself, which may be of any type.
    Conversion,
    /// It computes each element of the result from the operands' elements at the same position.
    Elementwise,
    /// It computes in any other way.
    Arithmetic,
}

/// The operands whose elements must be known before the results can be sized, or the kernel prepared.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sizes {
    None,
    /// Integers at these positions.
    At(&'static [usize]),
    /// Integers at every position after the first.
    AllButFirst,
    /// Integers or floats at every position after the first.
    NumbersButFirst,
    /// Integers or floats at every position.
    AllNumbers,
}

/// Whether a kernel that has been prepared can still fail, because of the values that it meets.
#[derive(Clone, Copy)]
pub(crate) enum Failure {
    Never,
    /// Only if operand 0 holds integers, which have no result for a division by zero.
    OnIntegers,
    /// For instance, on an index that is out of range.
    Possible,
}

impl Op {
    #[inline(always)] // Each caller reads one field, and the compiler then drops the others.
    pub(crate) fn properties(&self) -> Properties<'_> {
        match self {
            Self::Constant(_) => Properties {
                name: "constant",
                operands: 0..=0,
                class: Class::Opaque,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Unknown,
            },
            Self::Unary(op) => Properties {
                name: op.name(),
                operands: 1..=1,
                class: Class::Elementwise,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Broadcast,
            },
            Self::Binary(op @ (BinaryOp::Div | BinaryOp::Rem | BinaryOp::Mod | BinaryOp::Pow)) => Properties {
                name: op.name(),
                operands: 2..=2,
                class: Class::Elementwise,
                sizes: Sizes::None,
                failure: Failure::OnIntegers,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Broadcast,
            },
            Self::Binary(op) => Properties {
                name: op.name(),
                operands: 2..=2,
                class: Class::Elementwise,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Broadcast,
            },
            Self::Select => Properties {
                name: "select",
                operands: 3..=3,
                class: Class::Conversion,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Broadcast,
            },
            Self::Cast(_) => Properties {
                name: "cast",
                operands: 1..=1,
                class: Class::Conversion,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Broadcast,
            },
            Self::BitCast(_) => Properties {
                name: "bit_cast",
                operands: 1..=1,
                class: Class::Conversion,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Broadcast,
            },
            Self::Formula(formula) => Properties {
                name: "formula",
                operands: formula.inputs()..=formula.inputs(),
                class: Class::Elementwise,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Broadcast,
            },
            Self::Quantize => Properties {
                name: "quantize",
                operands: 3..=3,
                class: Class::Elementwise,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Broadcast,
            },
            Self::Dequantize => Properties {
                name: "dequantize",
                operands: 3..=3,
                class: Class::Elementwise,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Broadcast,
            },
            Self::Shape => Properties {
                name: "shape",
                operands: 1..=1,
                class: Class::Opaque,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Unknown,
            },
            Self::Reshape { .. } => Properties {
                name: "reshape",
                operands: 2..=2,
                class: Class::Reshape,
                sizes: Sizes::AllButFirst,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Reshape,
            },
            Self::Flatten { .. } => Properties {
                name: "flatten",
                operands: 1..=1,
                class: Class::Reshape,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Reshape,
            },
            Self::Squeeze => Properties {
                name: "squeeze",
                operands: 1..=2,
                class: Class::Reshape,
                sizes: Sizes::AllButFirst,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Reshape,
            },
            Self::Unsqueeze => Properties {
                name: "unsqueeze",
                operands: 2..=2,
                class: Class::Reshape,
                sizes: Sizes::AllButFirst,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Reshape,
            },
            Self::Transpose { .. } => Properties {
                name: "transpose",
                operands: 1..=1,
                class: Class::View,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Transpose,
            },
            Self::Slice => Properties {
                name: "slice",
                operands: 3..=5,
                class: Class::View,
                sizes: Sizes::AllButFirst,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Slice,
            },
            Self::Expand => Properties {
                name: "expand",
                operands: 2..=2,
                class: Class::View,
                sizes: Sizes::AllButFirst,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Expand,
            },
            Self::Split { axis, .. } => Properties {
                name: "split",
                operands: 1..=2,
                class: Class::View,
                sizes: Sizes::AllButFirst,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::AlongAxis(*axis),
            },
            Self::Concat { axis } => Properties {
                name: "concat",
                operands: 1..=usize::MAX,
                class: Class::Opaque,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Concat(*axis),
            },
            Self::Tile => Properties {
                name: "tile",
                operands: 2..=2,
                class: Class::Opaque,
                sizes: Sizes::AllButFirst,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Tile,
            },
            Self::Pad(_) => Properties {
                name: "pad",
                operands: 3..=4,
                class: Class::Opaque,
                sizes: Sizes::At(&[1, 3]),
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Pad,
            },
            Self::Gather { axis } => Properties {
                name: "gather",
                operands: 2..=2,
                class: Class::Opaque,
                sizes: Sizes::None,
                failure: Failure::Possible,
                effects: Effects::empty(),
                cost: Cost::Gather,
                rows: RowRule::Gather(*axis),
            },
            Self::GatherElements { axis } => Properties {
                name: "gather_elements",
                operands: 2..=2,
                class: Class::Opaque,
                sizes: Sizes::None,
                failure: Failure::Possible,
                effects: Effects::empty(),
                cost: Cost::Gather,
                rows: RowRule::GatherElements(*axis),
            },
            Self::GatherNd { batch_axes } => Properties {
                name: "gather_nd",
                operands: 2..=2,
                class: Class::Opaque,
                sizes: Sizes::None,
                failure: Failure::Possible,
                effects: Effects::empty(),
                cost: Cost::Gather,
                rows: RowRule::GatherNd { batch_axes: *batch_axes },
            },
            Self::ScatterElements { axis, reduction } => Properties {
                name: "scatter_elements",
                operands: 3..=3,
                class: if reduction.is_some() { Class::Arithmetic } else { Class::Opaque },
                sizes: Sizes::None,
                failure: Failure::Possible,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::ScatterElements(*axis),
            },
            Self::ScatterNd { reduction } => Properties {
                name: "scatter_nd",
                operands: 3..=3,
                class: if reduction.is_some() { Class::Arithmetic } else { Class::Opaque },
                sizes: Sizes::None,
                failure: Failure::Possible,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::ScatterNd,
            },
            Self::Append { axis, .. } => Properties {
                name: "append",
                operands: 4..=4,
                class: Class::Opaque,
                sizes: Sizes::At(&[3]),
                failure: Failure::Possible,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Append(*axis),
            },
            Self::Lookup => Properties {
                name: "lookup",
                operands: 2..=2,
                class: Class::Opaque,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Unknown,
            },
            Self::Range => Properties {
                name: "range",
                operands: 3..=3,
                class: Class::Arithmetic,
                sizes: Sizes::AllNumbers,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Range,
            },
            Self::NonZero => Properties {
                name: "non_zero",
                operands: 2..=2,
                class: Class::Arithmetic,
                sizes: Sizes::AllButFirst,
                failure: Failure::Possible,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Unknown,
            },
            Self::Random { .. } => Properties {
                name: "random",
                operands: 1..=1,
                class: Class::Arithmetic,
                sizes: Sizes::At(&[0]),
                failure: Failure::Never,
                effects: Effects::RANDOM,
                cost: Cost::PerElement,
                rows: RowRule::Unknown,
            },
            Self::Reduce(reduce) => Properties {
                name: "reduce",
                operands: 1..=2,
                class: Class::Arithmetic,
                sizes: Sizes::AllButFirst,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Reduce(reduce),
            },
            Self::ArgReduce { axis, .. } => Properties {
                name: "arg_reduce",
                operands: 1..=1,
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::AlongAxis(*axis),
            },
            Self::CumSum { .. } => Properties {
                name: "cum_sum",
                operands: 2..=2,
                class: Class::Arithmetic,
                sizes: Sizes::AllButFirst,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::AlongGivenAxis,
            },
            Self::TopK { axis, .. } => Properties {
                name: "top_k",
                operands: 2..=2,
                class: Class::Arithmetic,
                sizes: Sizes::AllButFirst,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::AlongAxis(*axis),
            },
            Self::Softmax { axis, .. } => Properties {
                name: "softmax",
                operands: 1..=1,
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::AlongAxis(*axis),
            },
            Self::Normalize(normalize) => Properties {
                name: "normalize",
                operands: 1..=1,
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::AlongLastAxes { first: normalize.axis },
            },
            Self::MatMul { .. } => Properties {
                name: "matmul",
                operands: 2..=2,
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::Product,
                rows: RowRule::Product,
            },
            Self::MatMulInteger { .. } => Properties {
                name: "matmul_integer",
                operands: 4..=4,
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::Product,
                rows: RowRule::Product,
            },
            Self::MatMulQuantizing { .. } => Properties {
                name: "matmul_quantizing",
                operands: 5..=5,
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::Product,
                rows: RowRule::Product,
            },
            Self::Rotate { .. } => Properties {
                name: "rotate",
                operands: 3..=3,
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::RowWise,
            },
            Self::Determinant | Self::Inverse => Properties {
                name: if matches!(self, Self::Inverse) { "inverse" } else { "determinant" },
                operands: 1..=1,
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::Elimination,
                rows: RowRule::Matrices,
            },
            Self::MatMulExperts { bits, .. } => Properties {
                name: "matmul_experts",
                operands: if bits.is_some() { 5..=5 } else { 3..=3 },
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Possible,
                effects: Effects::empty(),
                cost: Cost::Product,
                rows: RowRule::Experts,
            },
            Self::GatherCoded(_) => Properties {
                name: "gather_coded",
                operands: 4..=4,
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Possible,
                effects: Effects::empty(),
                cost: Cost::Gather,
                rows: RowRule::IndicesWithWeights,
            },
            Self::MatMul4Bit { .. } | Self::MatMul8Bit { .. } | Self::MatMulRounded { .. } => Properties {
                name: match self {
                    Self::MatMul4Bit { .. } => "matmul_4bit",
                    Self::MatMul8Bit { .. } => "matmul_8bit",
                    _ => "matmul_rounded",
                },
                operands: 4..=4,
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::Product,
                rows: RowRule::ProductWithWeights,
            },
            Self::DynamicQuantize => Properties {
                name: "dynamic_quantize",
                operands: 1..=1,
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Mixes("it takes its scale from the whole batch"),
            },
            Self::QuantizationRange => Properties {
                name: "quantization_range",
                operands: 1..=1,
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Mixes("it takes its scale from the whole batch"),
            },
            Self::Attention(_) => Properties {
                name: "attention",
                operands: 3..=4,
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::Attention,
                rows: RowRule::Attention,
            },
            Self::SpanAttention(_) => Properties {
                name: "span_attention",
                operands: 4..=6,
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::Attention,
                rows: RowRule::Attention,
            },
            Self::Recurrent(layer) => Properties {
                name: "recurrent",
                operands: layer.lengths_operand()..=layer.lengths_operand() + 1,
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::Recurrent,
                rows: RowRule::Recurrent,
            },
            Self::Conv(conv) => Properties {
                name: "conv",
                operands: 2..=2,
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::Conv { transposed: conv.transposition.is_some() },
                rows: RowRule::Images,
            },
            Self::ConvInteger(_) => Properties {
                name: "conv_integer",
                operands: 4..=4,
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::Conv { transposed: false },
                rows: RowRule::Images,
            },
            Self::Pool(pool) if pool.kind.gives_positions() => Properties {
                name: "pool",
                operands: 1..=1,
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Possible,
                effects: Effects::empty(),
                cost: Cost::Pool { taps: &pool.taps },
                rows: RowRule::Mixes(POSITION),
            },
            Self::Pool(pool) => Properties {
                name: "pool",
                operands: 1..=1,
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::Pool { taps: &pool.taps },
                rows: RowRule::Images,
            },
            Self::Resize(resize) => Properties {
                name: "resize",
                operands: 2..=3,
                class: Class::Arithmetic,
                sizes: Sizes::NumbersButFirst,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Resize(resize),
            },
            Self::GridSample(_) => Properties {
                name: "grid_sample",
                operands: 2..=2,
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::Samples,
                rows: RowRule::GridSample,
            },
            Self::RoiAlign(_) => Properties {
                name: "roi_align",
                operands: 3..=3,
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Possible,
                effects: Effects::empty(),
                cost: Cost::Samples,
                rows: RowRule::Unknown,
            },
            Self::Fold(_) => Properties {
                name: "fold",
                operands: 3..=3,
                class: Class::Arithmetic,
                sizes: Sizes::AllButFirst,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Fold,
            },
            Self::Fourier { .. } => Properties {
                name: "fourier",
                operands: 3..=3,
                class: Class::Arithmetic,
                sizes: Sizes::AllButFirst,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::Fourier,
                rows: RowRule::AlongGivenAxis,
            },
            Self::ShortTimeFourier { .. } => Properties {
                name: "short_time_fourier",
                operands: 3..=4,
                class: Class::Arithmetic,
                sizes: Sizes::At(&[1, 2]),
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::Fourier,
                rows: RowRule::AlongAxis(1),
            },
            Self::Suppress(_) => Properties {
                name: "suppress",
                operands: 4..=5,
                class: Class::Arithmetic,
                sizes: Sizes::At(&[2]),
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::Suppression,
                rows: RowRule::Mixes("it lists the boxes of the whole batch together"),
            },
            Self::Text(text) => Properties {
                name: text.name(),
                operands: match text {
                    Text::Lower | Text::Upper | Text::Format | Text::Parse(_) => 1..=1,
                    Text::Split { .. } | Text::Spans | Text::Rank => 1..=1,
                    Text::Automaton | Text::Parts { .. } | Text::Equal => 2..=2,
                    Text::Join(_) => 4..=4,
                },
                class: Class::Opaque,
                sizes: match text {
                    Text::Parts { .. } => Sizes::At(&[1]),
                    Text::Join(_) => Sizes::At(&[3]),
                    _ => Sizes::None,
                },
                failure: Failure::Possible,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Unknown,
            },
            Self::Sequence(sequence) => Properties {
                name: sequence.name(),
                operands: match sequence {
                    SequenceOp::New(_) => 0..=usize::MAX,
                    SequenceOp::Length | SequenceOp::Concat { .. } | SequenceOp::Pack => 1..=1,
                    SequenceOp::At | SequenceOp::Erase | SequenceOp::Unpack { .. } => 2..=2,
                    SequenceOp::Insert => 2..=3,
                    SequenceOp::Write => 3..=3,
                    SequenceOp::Split { .. } => 1..=2,
                },
                class: Class::Opaque,
                sizes: Sizes::None,
                failure: Failure::Possible,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Unknown,
            },
            Self::Trees { .. } => Properties {
                name: "trees",
                operands: 5..=5,
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Possible,
                effects: Effects::empty(),
                cost: Cost::Trees,
                rows: RowRule::AlongAxis(-1),
            },
            Self::Couple { .. } => Properties {
                name: "couple",
                operands: 1..=1,
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::AlongAxis(-1),
            },
            Self::If => Properties {
                name: "if",
                operands: 1..=1,
                class: Class::Opaque,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Unknown,
            },
            Self::Loop => Properties {
                name: "loop",
                operands: 2..=usize::MAX,
                class: Class::Opaque,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::empty(),
                cost: Cost::PerElement,
                rows: RowRule::Unknown,
            },
            Self::Load { .. } => Properties {
                name: "load",
                operands: 0..=0,
                class: Class::Opaque,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::ORDERED,
                cost: Cost::PerElement,
                rows: RowRule::Unknown,
            },
            Self::Store { .. } => Properties {
                name: "store",
                operands: 1..=1,
                class: Class::Opaque,
                sizes: Sizes::None,
                failure: Failure::Never,
                effects: Effects::ORDERED,
                cost: Cost::PerElement,
                rows: RowRule::Unknown,
            },
            Self::Assert { .. } => Properties {
                name: "assert",
                operands: 1..=1,
                class: Class::Arithmetic,
                sizes: Sizes::None,
                failure: Failure::Possible,
                effects: Effects::ORDERED,
                cost: Cost::PerElement,
                rows: RowRule::Unknown,
            },
            Self::Custom(custom) => Properties {
                name: "custom",
                operands: 0..=usize::MAX,
                class: Class::Opaque,
                sizes: Sizes::None,
                failure: Failure::Possible,
                effects: custom.all_effects(),
                cost: Cost::PerElement,
                rows: RowRule::Mixes(NO_RULE),
            },
        }
    }

    /// The name in messages and in the text form.
    pub fn name(&self) -> &'static str {
        self.properties().name
    }

    /// The operation's own effects. [`Instruction::effects`](crate::Instruction::effects) adds those of its regions.
    pub fn effects(&self) -> Effects {
        self.properties().effects
    }

    /// Whether only running it tells its results' shapes, as for `if`, `loop` and the operations on sequences. It has no
    /// kernel, and reads all its operands even if only those shapes are wanted.
    pub fn is_dynamic(&self) -> bool {
        matches!(self, Self::If | Self::Loop | Self::Sequence(_))
    }

    /// Whether the results only pick or rearrange the elements of operand 0, and so may share its bytes.
    pub fn is_view(&self) -> bool {
        matches!(self.properties().class, Class::Reshape | Class::View)
    }

    /// Whether the result is operand 0 under another shape, in the same row-major order.
    pub fn keeps_order(&self) -> bool {
        self.properties().class == Class::Reshape
    }

    /// Whether each element of the result depends only on the operands' elements at its own position.
    pub fn is_elementwise(&self) -> bool {
        matches!(self.properties().class, Class::Conversion | Class::Elementwise)
    }

    /// Whether it computes on its operands, which therefore cannot be characters or of a compact type.
    pub(crate) fn does_arithmetic(&self) -> bool {
        matches!(self.properties().class, Class::Elementwise | Class::Arithmetic)
    }

    /// Whether this operand's elements must be known before the results can be sized or the kernel prepared.
    pub fn reads_as_size(&self, operand: usize) -> bool {
        match self.properties().sizes {
            Sizes::None => false,
            Sizes::At(positions) => positions.contains(&operand),
            Sizes::AllButFirst | Sizes::NumbersButFirst => operand > 0,
            Sizes::AllNumbers => true,
        }
    }

    /// Whether the operands that it [reads as sizes](Self::reads_as_size) may be floats.
    pub(crate) fn takes_fractional_sizes(&self) -> bool {
        matches!(self.properties().sizes, Sizes::NumbersButFirst | Sizes::AllNumbers)
    }

    /// Whether its kernel can fail on operands of the right shapes, because of the values in them. `first_operand` is
    /// the element type of operand 0, if there is one.
    pub fn can_fail(&self, first_operand: Option<DType>) -> bool {
        match self.properties().failure {
            Failure::Never => false,
            Failure::OnIntegers => !first_operand.is_some_and(DType::is_float),
            Failure::Possible => true,
        }
    }
}
