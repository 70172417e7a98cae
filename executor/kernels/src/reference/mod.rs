//! A plain version of every operation, for every element type, on dense operands and one thread.

mod classical;
pub(crate) mod coded;
mod copy;
mod elementwise;
pub(crate) mod elimination;
mod experts;
pub(crate) mod fold;
pub(crate) mod fourier;
mod generate;
mod indexing;
mod matrix;
mod number;
mod recurrent;
mod reduction;
pub(crate) mod resize;
pub(crate) mod sampling;
mod suppress;
mod text;
mod walk;
mod window;

use oarlock_ir::{Op, RuleError};

pub(crate) use elementwise::{binary, divided_by_zero, unary};
pub use fold::sweeps as fold_sweeps;
pub(crate) use generate::miscounted;
pub use generate::split_mix;
pub use indexing::out_of_range;
pub(crate) use number::Source;
use number::widest;
pub(crate) use reduction::Quantization;

use crate::{Call, Error, Kernel, Request};

type Prepared = Result<Box<dyn Kernel>, Error>;

/// Prepares the plain kernel of any operation but `constant`, `custom` and the [dynamic](Op::is_dynamic) ones, without its epilogue.
#[deny(clippy::wildcard_enum_match_arm)]
pub fn prepare(request: &Request<'_>) -> Result<Box<dyn Kernel>, Error> {
    let missing = || Err(Error(format!("{} has no kernel", request.op.name())));
    let Some(first) = request.operands.first().map(|operand| operand.layout) else { return missing() };
    match request.op {
        Op::Unary(op) => elementwise::prepare_unary(request, *op),
        Op::Binary(op) => elementwise::prepare_binary(request, *op),
        Op::Select => elementwise::select(request),
        Op::Cast(_) => elementwise::cast(request),
        Op::BitCast(_) => copy::whole(),
        Op::Formula(formula) => elementwise::formula(request, formula),
        Op::Quantize => elementwise::quantize(request),
        Op::Dequantize => elementwise::dequantize(request),
        Op::Shape => generate::shape(request),
        Op::Reshape { .. } | Op::Flatten { .. } | Op::Squeeze | Op::Unsqueeze => copy::whole(),
        Op::Transpose { permutation } => copy::transpose(request, permutation.as_deref()),
        Op::Slice => copy::slice(request),
        Op::Expand => copy::expand(request),
        Op::Split { axis, .. } => copy::split(request, *axis),
        Op::Concat { axis } => copy::concat(request, *axis),
        Op::Tile => copy::tile(request),
        Op::Pad(mode) => copy::pad(request, *mode),
        Op::Gather { axis } => indexing::gather(request, *axis),
        Op::GatherElements { axis } => indexing::gather_by(request, indexing::Lookup::elements(request, *axis)?),
        Op::GatherNd { batch_axes } => indexing::gather_by(request, indexing::Lookup::slices(request, *batch_axes)),
        Op::ScatterElements { axis, reduction } => {
            indexing::scatter_by(request, indexing::Lookup::elements(request, *axis)?, *reduction)
        }
        Op::ScatterNd { reduction } => indexing::scatter_by(request, indexing::Lookup::slices(request, 0), *reduction),
        Op::Append { axis, ends } => copy::append(request, *axis, *ends),
        Op::Lookup => indexing::lookup(request),
        Op::Range => generate::range(request),
        Op::NonZero => generate::non_zero(request),
        Op::Random { distribution, stream } => generate::random(*distribution, *stream),
        Op::Reduce(reduce) => widest!(first.dtype, W => reduction::reduce::<W>(request, reduce)),
        Op::ArgReduce { axis, largest, last, .. } => reduction::arg_reduce(request, *axis, *largest, *last),
        Op::CumSum { exclusive, reverse } => {
            widest!(first.dtype, W => reduction::cum_sum::<W>(request, *exclusive, *reverse))
        }
        Op::TopK { axis, largest } => reduction::top_k(request, *axis, *largest),
        Op::Softmax { axis, log } => reduction::softmax(request, *axis, *log),
        Op::Normalize(normalize) => reduction::normalize(request, normalize),
        Op::MatMul { .. } | Op::MatMulInteger { .. } => widest!(first.dtype, W => matrix::multiply::<W>(request)),
        Op::MatMulQuantizing { .. } => matrix::multiply_quantizing(request),
        Op::MatMul4Bit { .. } | Op::MatMul8Bit { .. } | Op::MatMulRounded { .. } => coded::multiply(request),
        Op::Rotate { interleaved } => matrix::rotate(request, *interleaved),
        Op::Determinant | Op::Inverse => elimination::prepare(request),
        Op::MatMulExperts { .. } => experts::multiply(request),
        Op::GatherCoded(_) => coded::gather(request),
        Op::DynamicQuantize => reduction::dynamic_quantize(),
        Op::QuantizationRange => reduction::quantization_range(),
        Op::Attention(attention) => matrix::attention(request, *attention),
        Op::SpanAttention(attention) => matrix::span_attention(request, *attention),
        Op::Recurrent(layer) => recurrent::prepare(request, *layer),
        Op::Conv(conv) | Op::ConvInteger(conv) => window::conv(request, conv),
        Op::Pool(pool) => widest!(first.dtype, W => window::pool::<W>(request, pool)),
        Op::Resize(resize) => resize::prepare(request, resize),
        Op::GridSample(sampling) => sampling::grid_sample(request, *sampling),
        Op::RoiAlign(align) => sampling::roi_align(request, align),
        Op::Fold(window) => widest!(first.dtype, W => fold::prepare::<W>(request, window)),
        Op::Fourier { .. } | Op::ShortTimeFourier { .. } => fourier::prepare(request),
        Op::Suppress(rules) => suppress::prepare(request, rules),
        Op::Text(text) => text::prepare(request, text),
        Op::Trees { reduction, .. } => classical::trees(request, *reduction),
        Op::Couple { classes } => classical::couple(*classes),
        Op::Assert { message } => elementwise::assert(message.escape_debug().to_string()),
        Op::Constant(_) | Op::If | Op::Loop | Op::Load { .. } | Op::Store { .. } | Op::Custom(_) => missing(),
        Op::Sequence(_) => missing(),
        _ => missing(),
    }
}

/// A kernel that runs a closure, with this many eight-byte words of scratch space.
fn kernel(words: usize, run: impl Fn(&Call<'_>) -> Result<(), Error> + Send + Sync + 'static) -> Prepared {
    struct Closure<F>(usize, F);

    impl<F: Fn(&Call<'_>) -> Result<(), Error> + Send + Sync> Kernel for Closure<F> {
        fn scratch(&self) -> usize {
            self.0
        }

        fn is_reference(&self) -> bool {
            true
        }

        fn run(&self, call: &Call<'_>) -> Result<(), Error> {
            self.1(call)
        }
    }

    match words.checked_mul(8).filter(|&bytes| bytes <= isize::MAX as usize / 4) {
        Some(bytes) => Ok(Box::new(Closure(bytes, run))),
        None => Err(Error("this needs more memory than can be addressed".into())),
    }
}

/// The elements of a size operand, if it is present.
fn ints(request: &Request<'_>, operand: usize) -> Option<Vec<i64>> {
    request.operands.get(operand).map(|operand| operand.fact.ints().unwrap_or_default())
}

/// The error for an attribute's variant that was added to the IR after its kernel was written.
fn unknown(name: &str) -> Error {
    Error(format!("{name} has no kernel"))
}

impl From<RuleError> for Error {
    fn from(cause: RuleError) -> Self {
        Self(cause.to_string())
    }
}
