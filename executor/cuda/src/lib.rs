#![doc = include_str!("../README.md")]
#![allow(unsafe_code)]

mod append;
mod attention;
mod blas;
mod border;
mod compiler;
mod dnn;
mod epilogue;
mod flag;
#[cfg(test)]
mod gpu_tests;
mod handles;
mod indexing;
mod lanes;
mod library;
mod map;
mod matmul;
mod plan;
mod recurrent;
mod sampling;
mod search;
mod source;
#[cfg(test)]
#[allow(dead_code, reason = "the CPU's tests use more of it")]
#[path = "../../kernels/tests/kernels/support/mod.rs"]
mod support;
mod window;

use oarlock_device::Device;
use oarlock_ir::{DType, Op};
use oarlock_kernels::{Accepts, Call, Error, InPlaceAppend, Kernel, Layout, Part, Request};

use append::NewRows;
use compiler::Compiler;
use epilogue::{Epilogue, with_epilogue};
pub use flag::{FLAG_BYTES, read_flag};
pub use handles::Handles;
use plan::{Plan, Port, Tensor};
use search::Platform;

/// A GPU with its libraries, and the kernels that have been compiled for it.
pub struct Gpu {
    device: Device,
    tf32: bool,
    compiler: Compiler,
    has_cudnn: bool,
}

/// A call's [`Queue`](oarlock_kernels::Queue), with the type of its libraries known.
#[derive(Clone, Copy)]
struct Launch<'a> {
    stream: usize,
    handles: &'a Handles,
    flag: usize,
    tag: u64,
}

impl<'a> Launch<'a> {
    fn of(call: &Call<'a>) -> Option<Self> {
        let queue = call.queue()?;
        Some(Self { stream: queue.stream, handles: queue.libraries.downcast_ref()?, flag: queue.flag, tag: queue.tag })
    }
}

fn make_current(device: &Device) -> Result<(), Error> {
    device.make_current().map_err(|cause| Error(cause.to_string()))
}

impl Gpu {
    /// Loads NVRTC and cuBLASLt, and cuDNN if it is installed and `OARLOCK_CUDNN` is not 0. With `tf32`, products and
    /// convolutions may round their operands to 11 bits.
    pub fn new(device: &Device, tf32: bool) -> Result<Self, Error> {
        if !matches!(device.place(), oarlock_device::Place::Cuda(_)) {
            return Err(Error(format!("{} is not a CUDA device", device.place())));
        }
        make_current(device)?;
        let platform = Platform::current()?;
        let compiler = Compiler::new(device, platform)?;
        blas::load(platform)?;
        let has_cudnn = std::env::var_os("OARLOCK_CUDNN").is_none_or(|value| value != "0") && dnn::load()?;
        Ok(Self { device: device.clone(), tf32, compiler, has_cudnn })
    }

    /// This GPU with every convolution done by our own lowering.
    #[cfg(test)]
    fn without_cudnn(self) -> Self {
        Self { has_cudnn: false, ..self }
    }

    /// Takes a set of library handles. This may allocate and synchronise.
    pub fn handles(&self) -> Result<Handles, Error> {
        Handles::new(&self.device, self.has_cudnn)
    }

    /// Prepares an operation that [`supports`] allows, other than the views and concatenations that
    /// [`copy`](Self::copy) makes. This makes the GPU's context current.
    ///
    /// If the operation [`converts`], the layout of an operand or a result in `f32` may have a 16-bit float instead.
    ///
    /// A call of the kernel needs a [`Queue`](oarlock_kernels::Queue). Its stream is a `CUstream` of the current context,
    /// its libraries are [`Handles`] of this GPU, and its flag has [`FLAG_BYTES`] bytes, aligned to 8.
    pub fn prepare(&self, request: &Request<'_>) -> Result<Box<dyn Kernel>, Error> {
        let op = request.op;
        let missing = || Error(format!("{} has no CUDA kernel for these types", op.name()));
        let inputs = request.operands.iter().enumerate();
        let inputs: Vec<_> = inputs.map(|(index, operand)| Tensor::new(Port::Input(index), operand.layout)).collect();
        if !supports(op, &inputs.iter().map(|input| input.dtype).collect::<Vec<_>>()) {
            return Err(missing());
        }
        let mut plan = Plan::new(self)?;
        let y = Tensor::new(Port::Output(0), &request.results[0]);
        let p = &mut plan;
        let x = inputs.first().ok_or_else(missing)?;
        let epilogue = op
            .epilogue()
            .map(|formula| Epilogue { formula, operands: &inputs[inputs.len() - op.epilogue_operands()..] });
        match op {
            _ if op.is_elementwise() => map::elementwise(p, op, &inputs, &y),
            Op::Shape => map::shape(p, x, &y),
            Op::Tile => map::tile(p, x, &y),
            Op::Range => map::range(p, request, &y),
            Op::Random { distribution, stream } => map::random(p, *distribution, *stream, &y),
            Op::Pad(mode) => border::pad(p, request, *mode, &inputs, &y),
            Op::Resize(resize) => border::resize(p, request, resize, x, &y),
            Op::GridSample(rules) => sampling::grid_sample(p, *rules, &inputs, &y),
            Op::RoiAlign(align) => sampling::roi_align(p, align, &inputs, &y),
            Op::Fold(window) => sampling::fold(p, request, window, x, &y),
            Op::Gather { axis } => indexing::gather(p, *axis, &inputs, &y),
            Op::GatherElements { axis } => indexing::Lookup::elements(&inputs, *axis)?.gather(p, &y),
            Op::GatherNd { batch_axes } => indexing::Lookup::slices(&inputs, *batch_axes).gather(p, &y),
            Op::ScatterElements { axis, reduction } => {
                indexing::Lookup::elements(&inputs, *axis)?.scatter(p, &inputs[2], *reduction, &y)
            }
            Op::ScatterNd { reduction } => indexing::Lookup::slices(&inputs, 0).scatter(p, &inputs[2], *reduction, &y),
            Op::NonZero => lanes::non_zero(p, x, &y),
            Op::Reduce(reduce) => lanes::reduce(p, request, reduce, x, &y),
            Op::ArgReduce { axis, largest, last, .. } => lanes::arg_reduce(p, *axis, *largest, *last, x, &y),
            Op::CumSum { exclusive, reverse } => lanes::cum_sum(p, request, *exclusive, *reverse, x, &y),
            Op::TopK { axis, largest } => lanes::top_k(p, *axis, *largest, x, &y),
            Op::Softmax { axis, log } => lanes::softmax(p, *axis, *log, x, &y),
            Op::Normalize(normalize) => {
                with_epilogue(p, request, epilogue, &y, |p, epilogue, y| lanes::normalize(p, normalize, x, epilogue, y))
            }
            Op::MatMul { .. } => {
                with_epilogue(p, request, epilogue, &y, |p, epilogue, y| matmul::prepare(p, x, &inputs[1], epilogue, y))
            }
            Op::MatMul4Bit { .. } | Op::MatMul8Bit { .. } | Op::MatMulRounded { .. } => {
                let bits = op.code_bits().ok_or_else(missing)?;
                with_epilogue(p, request, epilogue, &y, |p, epilogue, y| {
                    matmul::prepare_coded(p, bits, &inputs, epilogue, y)
                })
            }
            Op::Append { axis, ends } => append::prepare(p, *axis, *ends, &inputs, &y),
            Op::Conv(conv) => with_epilogue(p, request, epilogue, &y, |p, epilogue, y| {
                window::conv(p, conv, x, &inputs[1], epilogue, y)
            }),
            Op::Pool(pool) => window::pool(p, pool, x, &y),
            Op::Attention(attention) => attention::prepare(p, *attention, &inputs, &y),
            Op::SpanAttention(attention) => attention::prepare_spans(p, *attention, &inputs, &y),
            Op::Rotate { interleaved } => map::rotate(p, *interleaved, &inputs, &y),
            Op::Recurrent(layer) => recurrent::prepare(p, request, *layer, &inputs),
            _ => Err(missing()),
        }?;
        Ok(plan.finish())
    }

    /// Prepares an `append` to a cache that is in its result's place already.
    pub fn append_in_place(&self, append: &InPlaceAppend<'_>) -> Result<Box<dyn Kernel>, Error> {
        let &InPlaceAppend { cache, rows, positions, axis, ends } = append;
        let mut plan = Plan::new(self)?;
        let rows = &Tensor::new(Port::Input(0), rows);
        let positions = &Tensor::new(Port::Input(1), &Layout::dense(DType::I64, &[positions]));
        NewRows { rows, positions, axis, ends }.write_in_place(&mut plan, &Tensor::new(Port::Output(0), cache))?;
        Ok(plan.finish())
    }

    /// Copies each part into a block of a result that has the strides of `target`.
    pub fn copy(&self, parts: impl IntoIterator<Item = Part>, target: &Layout) -> Result<Box<dyn Kernel>, Error> {
        let mut plan = Plan::new(self)?;
        for Part { input, source, offset } in parts {
            // A stride that runs backwards is kept as its two's complement.
            let (shape, strides) = source.axes.iter().map(|&(length, stride)| (length, stride as usize)).unzip();
            let from = Layout { dtype: target.dtype, shape, strides };
            let to = Layout { strides: target.strides.clone(), ..from.clone() };
            let from = Tensor::new(Port::Input(input), &from).skip(source.start);
            map::copy(&mut plan, &from, &Tensor::new(Port::Output(0), &to).skip(offset))?;
        }
        Ok(plan.finish())
    }
}

/// Whether an operation on operands of these element types can run on a GPU.
pub fn supports(op: &Op, dtypes: &[DType]) -> bool {
    let is_only_stored = |dtype: &DType| dtype.is_compact() || dtype.is_text();
    match op {
        _ if dtypes.iter().any(is_only_stored) => false,
        Op::Formula(formula) => formula.zero_point().is_none(),
        Op::Cast(to) => !is_only_stored(to),
        _ if op.is_view() || converts(op) => true,
        Op::Constant(_) | Op::If | Op::Loop | Op::Concat { .. } | Op::Tile | Op::Pad(_) | Op::Append { .. } => true,
        Op::Gather { .. } | Op::GatherElements { .. } | Op::GatherNd { .. } | Op::Random { .. } => true,
        Op::ScatterElements { .. } | Op::ScatterNd { .. } => true,
        Op::NonZero | Op::ArgReduce { .. } | Op::CumSum { .. } | Op::TopK { .. } => true,
        Op::Range | Op::GridSample(_) | Op::RoiAlign(_) | Op::Fold(_) | Op::Recurrent(_) => {
            !dtypes.iter().any(|dtype| dtype.is_half())
        }
        _ => false,
    }
}

/// Whether an operation's kernel widens each 16-bit float as it reads it, and rounds its result as it writes it. So any of its
/// tensors of `f32` may be stored in 16 bits, whatever the others are.
pub fn converts(op: &Op) -> bool {
    matches!(op, Op::Unary(_) | Op::Binary(_) | Op::Formula(_) | Op::Cast(_) | Op::Select | Op::Shape)
        || matches!(op, Op::Reduce(_) | Op::Softmax { .. } | Op::Normalize(_) | Op::Pool(_) | Op::Resize(_))
        || matches!(op, Op::MatMul { .. } | Op::MatMul4Bit { .. } | Op::MatMul8Bit { .. } | Op::MatMulRounded { .. })
        || matches!(op, Op::Conv(_) | Op::Attention(_) | Op::SpanAttention(_) | Op::Rotate { .. })
}

/// The strides that [`Gpu::prepare`] takes for one of an operation's operands, which have these element types.
pub fn accepts(op: &Op, operand: usize, dtypes: &[DType]) -> Accepts {
    match (op, operand) {
        _ if operand + op.epilogue_operands() >= dtypes.len() || op.is_elementwise() => Accepts::Any,
        (Op::Concat { .. } | Op::Tile | Op::Pad(_) | Op::Resize(_) | Op::Reduce(_), _) => Accepts::Any,
        (Op::MatMul { .. } | Op::Attention(_) | Op::SpanAttention(_), _) | (Op::Append { .. }, 0 | 1) => Accepts::Any,
        (Op::MatMul4Bit { .. } | Op::MatMul8Bit { .. } | Op::MatMulRounded { .. }, 0) => Accepts::Any,
        (Op::Rotate { .. }, 0) => Accepts::Rows,
        (Op::Conv(_) | Op::Gather { .. } | Op::GatherElements { .. } | Op::GatherNd { .. }, 0) => Accepts::Any,
        _ => Accepts::Dense,
    }
}
