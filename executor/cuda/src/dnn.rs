//! Forward convolutions over two axes by cuDNN, with channels first in every tensor, as the weights arrive.

use std::ffi::c_void;
use std::ptr::with_exposed_provenance_mut as pointer;
use std::sync::OnceLock;

use cudarc::cudnn::sys::cudnnDataType_t::{CUDNN_DATA_BFLOAT16, CUDNN_DATA_FLOAT, CUDNN_DATA_HALF};
use cudarc::cudnn::sys::cudnnTensorFormat_t::CUDNN_TENSOR_NCHW;
use cudarc::cudnn::sys::{self, cudnnConvolutionMode_t, cudnnDeterminism_t, cudnnMathType_t, cudnnStatus_t};
use oarlock_ir::DType;
use oarlock_ir::geometry::Sweep;
use oarlock_kernels::{Call, Error};

use crate::library::{Owned, call, owned, workspace, workspace_room};
use crate::plan::{Address, Aligned, Plan, Step, Tensor};
use crate::search::Library;
use crate::{Gpu, Launch};

const MOST_WORKSPACE: usize = 256 << 20;
/// Version 8 numbers its statuses differently, and cudarc takes them for an enum.
const VERSION: i32 = 9;

static LIBRARY: Library = Library {
    title: "cuDNN",
    file: |major| if cfg!(windows) { format!("cudnn64_{major}.dll") } else { format!("libcudnn.so.{major}") },
    companions: if cfg!(windows) { Some("cudnn_") } else { None },
    functions: "cudnnCreate cudnnDestroy cudnnSetStream cudnnConvolutionForward
        cudnnCreateTensorDescriptor cudnnSetTensor4dDescriptor cudnnDestroyTensorDescriptor
        cudnnCreateFilterDescriptor cudnnSetFilter4dDescriptor cudnnDestroyFilterDescriptor
        cudnnCreateConvolutionDescriptor cudnnSetConvolution2dDescriptor cudnnDestroyConvolutionDescriptor
        cudnnSetConvolutionGroupCount cudnnSetConvolutionMathType
        cudnnGetConvolutionForwardAlgorithm_v7 cudnnGetConvolutionForwardWorkspaceSize",
    loaded: OnceLock::new(),
};

/// Whether it is installed.
pub fn load() -> Result<bool, Error> {
    LIBRARY.load(&[VERSION]).map_err(with_way_out)
}

fn with_way_out(cause: Error) -> Error {
    Error(format!("{cause}; set OARLOCK_CUDNN=0 to do without cuDNN"))
}

/// Winograd's algorithms and the Fourier ones mix all inputs of a tile, so NaN or a no-data value would leave its windows.
fn sums_each_window_alone(algorithm: sys::cudnnConvolutionFwdAlgo_t) -> bool {
    use sys::cudnnConvolutionFwdAlgo_t::*;
    matches!(
        algorithm,
        CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM
            | CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM
            | CUDNN_CONVOLUTION_FWD_ALGO_GEMM
            | CUDNN_CONVOLUTION_FWD_ALGO_DIRECT
    )
}

pub struct Handle(Owned<sys::cudnnContext, cudnnStatus_t>);

impl Handle {
    /// The library must be loaded, and the context current.
    pub fn new() -> Result<Self, Error> {
        // SAFETY: the two functions belong together.
        unsafe { owned!(cudnnCreate(), cudnnDestroy).map(Self).map_err(with_way_out) }
    }

    fn raw(&self) -> sys::cudnnHandle_t {
        self.0.0
    }
}

/// A convolution whose input, weights and result have one type. Its sums are in `f32`.
pub struct Problem<'a> {
    pub dtype: DType,
    pub batch: usize,
    /// Those of the input and of the result.
    pub channels: [usize; 2],
    pub groups: usize,
    pub sweeps: &'a [Sweep],
}

/// A convolution for which cuDNN has an algorithm.
pub struct Convolution {
    input: Owned<sys::cudnnTensorStruct, cudnnStatus_t>,
    filter: Owned<sys::cudnnFilterStruct, cudnnStatus_t>,
    window: Owned<sys::cudnnConvolutionStruct, cudnnStatus_t>,
    result: Owned<sys::cudnnTensorStruct, cudnnStatus_t>,
    algorithm: sys::cudnnConvolutionFwdAlgo_t,
    workspace: usize,
}

impl Convolution {
    /// `None` if cuDNN is not in use, or has no deterministic algorithm of the right precision. Nothing is timed.
    pub fn new(gpu: &Gpu, problem: &Problem<'_>) -> Option<Self> {
        let &Problem { dtype, batch, channels, groups, sweeps } = problem;
        let &[down, across] = sweeps else { return None };
        // cuDNN pads both ends alike, which does as well wherever it gives the same number of outputs.
        let is_symmetric = |sweep: Sweep| {
            let room = (sweep.input + 2 * sweep.before).checked_sub((sweep.taps - 1) * sweep.dilation + 1);
            room.is_some_and(|room| room / sweep.stride + 1 == sweep.output)
        };
        if !gpu.has_cudnn || !is_symmetric(down) || !is_symmetric(across) {
            return None;
        }
        let narrow = |sizes: [usize; 4]| {
            let count = sizes.iter().try_fold(1_i32, |count, &size| count.checked_mul(size.try_into().ok()?));
            count.filter(|&count| count > 0).map(|_| sizes.map(|size| size as i32))
        };
        let shapes = [
            narrow([batch, channels[0], down.input, across.input])?,
            narrow([channels[1], channels[0] / groups, down.taps, across.taps])?,
            narrow([batch, channels[1], down.output, across.output])?,
        ];
        let pair = |pick: fn(Sweep) -> usize| Some([pick(down).try_into().ok()?, pick(across).try_into().ok()?]);
        let window = [pair(|sweep| sweep.before)?, pair(|sweep| sweep.stride)?, pair(|sweep| sweep.dilation)?];
        // Whatever cuDNN objects to, our own lowering can do.
        Self::describe(dtype, shapes, window, groups as i32).ok()?.choose(gpu, dtype).ok()?
    }

    fn describe(
        dtype: DType,
        [input, filter, result]: [[i32; 4]; 3],
        window: [[i32; 2]; 3],
        groups: i32,
    ) -> Result<Self, Error> {
        let [[top, left], [down, across], [tall, wide]] = window;
        let [outputs, inputs, height, width] = filter;
        let format = CUDNN_TENSOR_NCHW;
        let float = match dtype {
            DType::F16 => CUDNN_DATA_HALF,
            DType::BF16 => CUDNN_DATA_BFLOAT16,
            _ => CUDNN_DATA_FLOAT,
        };
        let sums = CUDNN_DATA_FLOAT;
        let mode = cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;
        // SAFETY: each descriptor is made with the function that destroys it, and is live when it is set.
        unsafe {
            let tensor = |[batch, channels, height, width]: [i32; 4]| {
                let made = owned!(cudnnCreateTensorDescriptor(), cudnnDestroyTensorDescriptor)?;
                call!(cudnnSetTensor4dDescriptor(made.0, format, float, batch, channels, height, width)).map(|()| made)
            };
            let filter = owned!(cudnnCreateFilterDescriptor(), cudnnDestroyFilterDescriptor)?;
            call!(cudnnSetFilter4dDescriptor(filter.0, float, format, outputs, inputs, height, width))?;
            let window = owned!(cudnnCreateConvolutionDescriptor(), cudnnDestroyConvolutionDescriptor)?;
            call!(cudnnSetConvolution2dDescriptor(window.0, top, left, down, across, tall, wide, mode, sums))?;
            call!(cudnnSetConvolutionGroupCount(window.0, groups))?;
            let algorithm = sys::cudnnConvolutionFwdAlgo_t::CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM;
            Ok(Self { input: tensor(input)?, filter, window, result: tensor(result)?, algorithm, workspace: 0 })
        }
    }

    fn choose(mut self, gpu: &Gpu, dtype: DType) -> Result<Option<Self>, Error> {
        use cudnnMathType_t::{CUDNN_DEFAULT_MATH, CUDNN_FMA_MATH, CUDNN_TENSOR_OP_MATH};
        let allowed = match dtype {
            // The default allows TF32.
            DType::F32 if gpu.tf32 => CUDNN_DEFAULT_MATH,
            DType::F32 => CUDNN_FMA_MATH,
            _ => CUDNN_TENSOR_OP_MATH,
        };
        let has_tensor_cores = allowed != CUDNN_FMA_MATH;
        let handles = gpu.handles()?;
        let Some(handle) = handles.dnn().map(Handle::raw) else { return Ok(None) };
        let x = self.input.0;
        let filter = self.filter.0;
        let window = self.window.0;
        let y = self.result.0;
        // SAFETY: every descriptor is live, no other thread has the handle, and a choice may be all zeros.
        unsafe {
            call!(cudnnSetConvolutionMathType(window, allowed))?;
            let mut choices: [sys::cudnnConvolutionFwdAlgoPerf_t; 16] = std::mem::zeroed();
            let mut found = 0;
            let room = choices.len() as i32;
            let list = choices.as_mut_ptr();
            call!(cudnnGetConvolutionForwardAlgorithm_v7(handle, x, filter, window, y, room, &mut found, list))?;
            for choice in choices.iter().take(found as usize) {
                let algorithm = choice.algo;
                let size = &raw mut self.workspace;
                // A choice holds only with its own math type. In true `f32`, that must not be one of tensor cores.
                let is_plain = matches!(choice.mathType, CUDNN_DEFAULT_MATH | CUDNN_FMA_MATH);
                let math = if has_tensor_cores { choice.mathType } else { CUDNN_FMA_MATH };
                if choice.status.result().is_ok()
                    && (has_tensor_cores || is_plain)
                    && call!(cudnnSetConvolutionMathType(window, math)).is_ok()
                    && sums_each_window_alone(algorithm)
                    && choice.determinism == cudnnDeterminism_t::CUDNN_DETERMINISTIC
                    && call!(cudnnGetConvolutionForwardWorkspaceSize(handle, x, filter, window, y, algorithm, size))
                        .is_ok()
                    && self.workspace <= MOST_WORKSPACE
                {
                    return Ok(Some(Self { algorithm, ..self }));
                }
            }
        }
        Ok(None)
    }

    /// Adds it to a plan, for dense tensors. The input and the result are temporaries, and so are aligned.
    pub fn push(self, plan: &mut Plan<'_>, x: &Tensor, weights: &Tensor, y: &Tensor) -> Result<(), Error> {
        let weights = Aligned::new(plan, weights)?;
        let room = plan.temporary(DType::U8, &[workspace_room(self.workspace)])?.address;
        plan.push(Forward { convolution: self, x: x.address, weights, y: y.address, room });
        Ok(())
    }
}

struct Forward {
    convolution: Convolution,
    x: Address,
    weights: Aligned,
    y: Address,
    room: Address,
}

impl Step for Forward {
    unsafe fn queue(&self, call: &Call<'_>, launch: &Launch<'_>) -> Result<(), Error> {
        let Some(handle) = launch.handles.dnn().map(Handle::raw) else {
            return Err(Error("the library handles were made without cuDNN".into()));
        };
        // SAFETY: this demands what our caller vouches for.
        let weights = unsafe { self.weights.in_call(call, launch) }?;
        let [x, weights, y] = [self.x.in_call(call), weights, self.y.in_call(call)].map(pointer::<c_void>);
        let own = &self.convolution;
        let alpha = 1.0_f32;
        let beta = 0.0_f32;
        // SAFETY: our caller vouches for the memory, and that no other thread has the handle.
        unsafe {
            call!(cudnnSetStream(handle, pointer(launch.stream)))?;
            call!(cudnnConvolutionForward(
                handle,
                (&raw const alpha).cast(),
                own.input.0,
                x,
                own.filter.0,
                weights,
                own.window.0,
                own.algorithm,
                workspace(self.room.in_call(call), own.workspace),
                own.workspace,
                (&raw const beta).cast(),
                own.result.0,
                y,
            ))
        }
    }
}
