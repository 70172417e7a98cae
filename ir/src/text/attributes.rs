//! The name and the default of every operation's attributes, listed once for both printing and parsing.
//!
//! Files depend on these names and defaults, so none may change within a version of the format.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use indexmap::IndexMap;

use super::literal::Literal;
use super::scanner::{Result, Scanner};
use crate::{
    Aspect, Attention, BinaryOp, BoxForm, Cell, CodeBits, Conv, Coordinates, Custom, DType, Direction, Distribution,
    Effects, Interpolation, Normalize, Op, Outside, Overhang, PadMode, Padding, Pool, PoolKind, Recurrent, Reduce,
    Reduction, Resize, RoiAlign, Rounding, Sampling, SequenceOp, SpanAttention, Suppress, Text, Transposition, UnaryOp,
    Window,
};

/// Prints an attribute, or fills it in.
trait Visitor {
    fn field<T: Literal>(&mut self, name: &'static str, value: &mut T, default: Option<T>) -> Result<()>;

    fn required<T: Literal>(&mut self, name: &'static str, value: &mut T) -> Result<()> {
        self.field(name, value, None)
    }

    fn optional<T: Literal>(&mut self, name: &'static str, value: &mut T, default: T) -> Result<()> {
        self.field(name, value, Some(default))
    }
}

fn visit(op: &mut Op, visitor: &mut impl Visitor) -> Result<()> {
    match op {
        Op::Constant(_) | Op::Formula(_) | Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Shape => Ok(()),
        Op::Squeeze | Op::Unsqueeze | Op::Slice | Op::Expand | Op::Tile | Op::Range | Op::NonZero => Ok(()),
        Op::Quantize | Op::Dequantize | Op::DynamicQuantize | Op::QuantizationRange | Op::If | Op::Loop => Ok(()),
        Op::Lookup | Op::Text(Text::Lower | Text::Upper | Text::Format | Text::Automaton) => Ok(()),
        Op::Determinant | Op::Inverse => Ok(()),
        Op::Text(Text::Spans | Text::Equal | Text::Rank) => Ok(()),
        Op::Cast(dtype) | Op::BitCast(dtype) | Op::Text(Text::Parse(dtype) | Text::Join(dtype)) => {
            visitor.required("to", dtype)
        }
        Op::Sequence(sequence) => visit_sequence(sequence, visitor),
        Op::Text(Text::Split { delimiter, most_splits } | Text::Parts { delimiter, most_splits }) => {
            visitor.optional("delimiter", delimiter, String::new())?;
            visitor.optional("most_splits", most_splits, None)
        }
        Op::Assert { message } => visitor.required("message", message),
        Op::Reshape { allow_zero } => visitor.optional("allow_zero", allow_zero, false),
        Op::Transpose { permutation } => visitor.optional("permutation", permutation, None),
        Op::Flatten { axis } | Op::Concat { axis } | Op::Gather { axis } | Op::GatherElements { axis } => {
            visitor.required("axis", axis)
        }
        Op::Split { axis, parts } => {
            visitor.required("axis", axis)?;
            visitor.required("parts", parts)
        }
        Op::Pad(mode) => visitor.optional("mode", mode, PadMode::Constant),
        Op::GatherNd { batch_axes } => visitor.optional("batch_axes", batch_axes, 0),
        Op::ScatterElements { axis, reduction } => {
            visitor.required("axis", axis)?;
            visitor.optional("reduction", reduction, None)
        }
        Op::Append { axis, ends } => {
            visitor.required("axis", axis)?;
            visitor.optional("ends", ends, false)
        }
        Op::ScatterNd { reduction } => visitor.optional("reduction", reduction, None),
        Op::Random { distribution, stream } => {
            visitor.required("distribution", distribution)?;
            visitor.optional("stream", stream, 0)
        }
        Op::Reduce(Reduce { reduction, keep_axes, empty_means_all }) => {
            visitor.required("reduction", reduction)?;
            visitor.optional("keep_axes", keep_axes, false)?;
            visitor.optional("empty_means_all", empty_means_all, true)
        }
        Op::ArgReduce { axis, largest, keep_axis, last } => {
            visitor.required("axis", axis)?;
            visitor.optional("largest", largest, true)?;
            visitor.optional("keep_axis", keep_axis, false)?;
            visitor.optional("last", last, false)
        }
        Op::CumSum { exclusive, reverse } => {
            visitor.optional("exclusive", exclusive, false)?;
            visitor.optional("reverse", reverse, false)
        }
        Op::TopK { axis, largest } => {
            visitor.required("axis", axis)?;
            visitor.optional("largest", largest, true)
        }
        Op::Softmax { axis, log } => {
            visitor.required("axis", axis)?;
            visitor.optional("log", log, false)
        }
        Op::Normalize(Normalize { axis, epsilon, center, epilogue }) => {
            visitor.required("axis", axis)?;
            visitor.required("epsilon", epsilon)?;
            visitor.optional("center", center, true)?;
            visitor.optional("epilogue", epilogue, None)
        }
        Op::MatMul { epilogue }
        | Op::MatMulInteger { epilogue }
        | Op::MatMulQuantizing { epilogue }
        | Op::MatMul4Bit { epilogue }
        | Op::MatMul8Bit { epilogue } => visitor.optional("epilogue", epilogue, None),
        Op::MatMulRounded { bits, epilogue } => {
            visitor.required("bits", bits)?;
            visitor.optional("epilogue", epilogue, None)
        }
        Op::Rotate { interleaved } => visitor.optional("interleaved", interleaved, false),
        Op::MatMulExperts { bits, rounded } => {
            visitor.optional("bits", bits, None)?;
            visitor.optional("rounded", rounded, false)
        }
        Op::GatherCoded(bits) => visitor.required("bits", bits),
        Op::Attention(Attention { scale, zero_nan }) => {
            visitor.optional("scale", scale, 1.0)?;
            visitor.optional("zero_nan", zero_nan, false)
        }
        Op::SpanAttention(SpanAttention { scale, cap }) => {
            visitor.optional("scale", scale, 1.0)?;
            visitor.optional("cap", cap, None)
        }
        Op::Recurrent(Recurrent { cell, direction }) => {
            visitor.required("cell", cell)?;
            visitor.optional("direction", direction, Direction::Forward)
        }
        Op::Conv(conv) | Op::ConvInteger(conv) => visit_conv(conv, visitor),
        Op::Pool(pool) => {
            let Pool { kind, taps, window, ceil } = &mut **pool;
            visitor.required("kind", kind)?;
            visitor.required("taps", taps)?;
            visit_window(window, Some(taps.len()), visitor)?;
            visitor.optional("ceil", ceil, false)
        }
        Op::Resize(resize) => visit_resize(resize, visitor),
        Op::GridSample(Sampling { interpolation, outside, align_corners }) => {
            visitor.required("interpolation", interpolation)?;
            visitor.optional("outside", outside, Outside::Zeros)?;
            visitor.optional("align_corners", align_corners, false)
        }
        Op::RoiAlign(align) => {
            let RoiAlign { bins: [height, width], samples, scale, half_pixel, largest } = &mut **align;
            visitor.required("height", height)?;
            visitor.required("width", width)?;
            visitor.optional("samples", samples, None)?;
            visitor.optional("scale", scale, 1.0)?;
            visitor.optional("half_pixel", half_pixel, true)?;
            visitor.optional("largest", largest, false)
        }
        Op::Fold(window) => visit_window(window, None, visitor),
        Op::Fourier { inverse, one_sided } => {
            visitor.optional("inverse", inverse, false)?;
            visitor.optional("one_sided", one_sided, false)
        }
        Op::ShortTimeFourier { one_sided } => visitor.optional("one_sided", one_sided, false),
        Op::Suppress(suppress) => visit_suppress(suppress, visitor),
        Op::Load { name, ty } => {
            visitor.required("name", name)?;
            visitor.required("type", ty)
        }
        Op::Trees { reduction, targets } => {
            visitor.required("targets", targets)?;
            visitor.optional("reduction", reduction, Reduction::Sum)
        }
        Op::Couple { classes } => visitor.required("classes", classes),
        Op::Store { name } => visitor.required("name", name),
        Op::Custom(custom) => {
            let Custom { name, results, attributes, effects, reads, writes, definition: _ } = &mut **custom;
            visitor.required("name", name)?;
            visitor.optional("results", results, Vec::new())?;
            visitor.optional("attributes", attributes, BTreeMap::new())?;
            visitor.optional("effects", effects, Effects::empty())?;
            visitor.optional("reads", reads, BTreeSet::new())?;
            visitor.optional("writes", writes, BTreeSet::new())
        }
    }
}

fn visit_sequence(sequence: &mut SequenceOp, visitor: &mut impl Visitor) -> Result<()> {
    match sequence {
        SequenceOp::Length | SequenceOp::At | SequenceOp::Pack => Ok(()),
        SequenceOp::Insert | SequenceOp::Write | SequenceOp::Erase => Ok(()),
        SequenceOp::New(dtype) => visitor.required("of", dtype),
        SequenceOp::Split { axis } => visitor.required("axis", axis),
        SequenceOp::Concat { axis, new_axis } => {
            visitor.required("axis", axis)?;
            visitor.optional("new_axis", new_axis, false)
        }
        SequenceOp::Unpack { rank } => visitor.optional("rank", rank, None),
    }
}

/// Unless the number of spatial axes is known, the strides must be given and say it.
fn visit_window(window: &mut Window, axes: Option<usize>, visitor: &mut impl Visitor) -> Result<()> {
    let Window { strides, dilations, padding, overhang, channels_last } = window;
    visitor.field("strides", strides, axes.map(|axes| vec![1; axes]))?;
    visitor.optional("dilations", dilations, vec![1; strides.len()])?;
    visitor.optional("padding", padding, Padding::Explicit(vec![[0, 0]; strides.len()]))?;
    visitor.optional("overhang", overhang, Overhang::Refused)?;
    visitor.optional("channels_last", channels_last, false)
}

fn visit_conv(Conv { window, groups, transposition, epilogue }: &mut Conv, visitor: &mut impl Visitor) -> Result<()> {
    visit_window(window, None, visitor)?;
    visitor.optional("groups", groups, 1)?;
    let mut transposed = transposition.is_some();
    visitor.optional("transposed", &mut transposed, false)?;
    if transposed {
        let Transposition { output_padding, output_sizes } = transposition.get_or_insert_default();
        visitor.optional("output_padding", output_padding, Vec::new())?;
        visitor.optional("output_sizes", output_sizes, Vec::new())?;
    }
    visitor.optional("epilogue", epilogue, None)
}

fn visit_resize(resize: &mut Resize, visitor: &mut impl Visitor) -> Result<()> {
    let Resize {
        interpolation,
        rounding,
        coordinates,
        aspect,
        axes,
        cubic_coefficient,
        antialias,
        exclude_outside,
        extrapolation,
    } = resize;
    visitor.required("interpolation", interpolation)?;
    visitor.optional("rounding", rounding, Rounding::PreferFloor)?;
    visitor.optional("coordinates", coordinates, Coordinates::HalfPixel)?;
    visitor.optional("aspect", aspect, Aspect::Stretch)?;
    visitor.optional("axes", axes, None)?;
    visitor.optional("cubic_coefficient", cubic_coefficient, -0.75)?;
    visitor.optional("antialias", antialias, false)?;
    visitor.optional("exclude_outside", exclude_outside, false)?;
    visitor.optional("extrapolation", extrapolation, 0.0)
}

fn visit_suppress(suppress: &mut Suppress, visitor: &mut impl Visitor) -> Result<()> {
    let Suppress { form, background, most_candidates, most_per_image, tightening, decay, sigma } = suppress;
    visitor.optional("form", form, BoxForm::Corners)?;
    visitor.optional("background", background, None)?;
    visitor.optional("most_candidates", most_candidates, None)?;
    visitor.optional("most_per_image", most_per_image, None)?;
    visitor.optional("tightening", tightening, 1.0)?;
    visitor.optional("decay", decay, None)?;
    visitor.optional("sigma", sigma, 2.0)
}

/// One of each operation but `constant` and `formula`, by name, for [`read`] to fill in.
pub fn blanks() -> IndexMap<&'static str, Op> {
    let others = [
        Op::Select,
        Op::Cast(DType::F32),
        Op::BitCast(DType::F32),
        Op::Shape,
        Op::Reshape { allow_zero: false },
        Op::Flatten { axis: 0 },
        Op::Squeeze,
        Op::Unsqueeze,
        Op::Transpose { permutation: None },
        Op::Slice,
        Op::Expand,
        Op::Split { axis: 0, parts: 1 },
        Op::Concat { axis: 0 },
        Op::Tile,
        Op::Pad(PadMode::Constant),
        Op::Gather { axis: 0 },
        Op::GatherElements { axis: 0 },
        Op::GatherNd { batch_axes: 0 },
        Op::ScatterElements { axis: 0, reduction: None },
        Op::Append { axis: 0, ends: false },
        Op::ScatterNd { reduction: None },
        Op::Lookup,
        Op::Range,
        Op::NonZero,
        Op::Random { distribution: Distribution::Uniform, stream: 0 },
        Op::Reduce(Reduce::new(Reduction::Sum, false)),
        Op::ArgReduce { axis: 0, largest: true, keep_axis: false, last: false },
        Op::CumSum { exclusive: false, reverse: false },
        Op::TopK { axis: 0, largest: true },
        Op::Softmax { axis: 0, log: false },
        Op::Normalize(Normalize::new(0, 0.0)),
        Op::MatMul { epilogue: None },
        Op::MatMulInteger { epilogue: None },
        Op::MatMulQuantizing { epilogue: None },
        Op::MatMul4Bit { epilogue: None },
        Op::MatMul8Bit { epilogue: None },
        Op::MatMulRounded { bits: CodeBits::Four, epilogue: None },
        Op::GatherCoded(CodeBits::Four),
        Op::MatMulExperts { bits: None, rounded: false },
        Op::Rotate { interleaved: false },
        Op::Determinant,
        Op::Inverse,
        Op::Quantize,
        Op::Dequantize,
        Op::DynamicQuantize,
        Op::QuantizationRange,
        Op::Attention(Attention::new(1.0)),
        Op::SpanAttention(SpanAttention::new(1.0)),
        Op::Recurrent(Recurrent::new(Cell::Tanh, Direction::Forward)),
        Op::Conv(Box::new(Conv::new(Window::new(0)))),
        Op::ConvInteger(Box::new(Conv::new(Window::new(0)))),
        Op::Pool(Box::new(Pool::new(PoolKind::Max, Vec::new()))),
        Op::Resize(Box::new(Resize::new(Interpolation::Nearest))),
        Op::GridSample(Sampling::new(Interpolation::Linear, Outside::Zeros)),
        Op::RoiAlign(Box::new(RoiAlign::new([1, 1]))),
        Op::Fold(Box::new(Window::new(0))),
        Op::Fourier { inverse: false, one_sided: false },
        Op::ShortTimeFourier { one_sided: false },
        Op::Suppress(Box::new(Suppress::new(BoxForm::Corners))),
        Op::Text(Text::Lower),
        Op::Text(Text::Upper),
        Op::Text(Text::Format),
        Op::Text(Text::Parse(DType::F32)),
        Op::Text(Text::Split { delimiter: String::new(), most_splits: None }),
        Op::Text(Text::Automaton),
        Op::Text(Text::Spans),
        Op::Text(Text::Parts { delimiter: String::new(), most_splits: None }),
        Op::Text(Text::Join(DType::Char)),
        Op::Text(Text::Equal),
        Op::Text(Text::Rank),
        Op::Sequence(SequenceOp::New(DType::F32)),
        Op::Sequence(SequenceOp::Length),
        Op::Sequence(SequenceOp::At),
        Op::Sequence(SequenceOp::Insert),
        Op::Sequence(SequenceOp::Write),
        Op::Sequence(SequenceOp::Erase),
        Op::Sequence(SequenceOp::Split { axis: 0 }),
        Op::Sequence(SequenceOp::Concat { axis: 0, new_axis: false }),
        Op::Sequence(SequenceOp::Pack),
        Op::Sequence(SequenceOp::Unpack { rank: None }),
        Op::Trees { reduction: Reduction::Sum, targets: 1 },
        Op::Couple { classes: 2 },
        Op::If,
        Op::Loop,
        Op::Load { name: String::new(), ty: crate::Type::unranked(DType::F32) },
        Op::Store { name: String::new() },
        Op::Assert { message: String::new() },
        Custom::new("", Vec::new()).into(),
    ];
    let families = UnaryOp::ALL.iter().copied().map(Op::Unary).chain(BinaryOp::ALL.iter().copied().map(Op::Binary));
    families.chain(others).map(|op| (op.name(), op)).collect()
}

impl Visitor for String {
    fn field<T: Literal>(&mut self, name: &'static str, value: &mut T, default: Option<T>) -> Result<()> {
        // Comparing texts tells the two zeros apart.
        let text = value.text().to_string();
        if default.is_none_or(|default| default.text().to_string() != text) {
            write!(self, " {name}={text}").expect("a string takes any text");
        }
        Ok(())
    }
}

/// The attributes that differ from their defaults, each as ` name=value`.
pub fn text(op: &Op) -> String {
    let mut text = String::new();
    visit(&mut op.clone(), &mut text).expect("only reading can fail");
    text
}

struct Reader<'a> {
    /// Where the name and the value of each attribute stand, until it has been read.
    given: IndexMap<&'a str, [Scanner<'a>; 2]>,
    known: Vec<&'static str>,
    missing: Option<&'static str>,
}

impl Visitor for Reader<'_> {
    fn field<T: Literal>(&mut self, name: &'static str, value: &mut T, default: Option<T>) -> Result<()> {
        self.known.push(name);
        match (self.given.shift_remove(name), default) {
            (Some([_, mut scanner]), _) => *value = T::read(&mut scanner)?,
            (None, Some(default)) => *value = default,
            (None, None) => self.missing = self.missing.or(Some(name)),
        }
        Ok(())
    }
}

/// Reads any attributes that come next, in any order, into the operation whose name stands at `start`.
pub fn read<'a>(op: &mut Op, start: Scanner<'a>, scanner: &mut Scanner<'a>) -> Result<()> {
    let mut given = IndexMap::new();
    let operation = op.name();
    while !scanner.peek_word().is_empty() {
        let place = *scanner;
        let name = scanner.word("an attribute", Some)?;
        if !scanner.eat('=') {
            return Err(place.expected("an operand such as `%x`, or an attribute such as `axis=1`"));
        }
        if given.insert(name, [place, *scanner]).is_some() {
            return Err(place.error(format!("`{name}` is given twice")));
        }
        scanner.skip_value()?;
    }
    let mut reader = Reader { given, known: Vec::new(), missing: None };
    visit(op, &mut reader)?;
    if let Some((name, [place, _])) = reader.given.first() {
        let known = if reader.known.is_empty() { "none".into() } else { reader.known.join(", ") };
        return Err(place.error(format!("{operation} has no attribute `{name}`; it has {known}")));
    }
    reader.missing.map_or(Ok(()), |name| Err(start.error(format!("{operation} needs the attribute `{name}`"))))
}
