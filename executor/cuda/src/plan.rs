//! A kernel as a list of launches and library calls, which pass values through its scratch space.

use std::ops::Deref;
use std::sync::Arc;

use oarlock_ir::DType;
use oarlock_kernels::{Call, Error, Fallback, Kernel, Layout};
use smallvec::SmallVec;

use crate::compiler::Module;
use crate::library::driver;
use crate::source::{Late, Source, bits};
use crate::{Gpu, Launch, make_current};

/// The threads of a block, as in prelude.cu.
pub const BLOCK: usize = 256;

/// One of a call's ranges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    Input(usize),
    Output(usize),
    Scratch,
}

/// A byte in one of a call's ranges.
#[derive(Clone, Copy, Debug)]
pub struct Address {
    port: Port,
    offset: usize,
}

impl Address {
    pub fn in_call(self, call: &Call<'_>) -> usize {
        let range = match self.port {
            Port::Input(index) => call.input_range(index),
            Port::Output(index) => call.output_range(index),
            Port::Scratch => call.scratch_range(),
        };
        range.start.addr().wrapping_add(self.offset)
    }
}

/// Elements in device memory.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub address: Address,
    pub layout: Layout,
}

impl Deref for Tensor {
    type Target = Layout;

    fn deref(&self) -> &Layout {
        &self.layout
    }
}

impl Tensor {
    pub fn new(port: Port, layout: &Layout) -> Self {
        Self { address: Address { port, offset: 0 }, layout: layout.clone() }
    }

    /// The tensor that starts so many elements further on.
    pub fn skip(mut self, elements: usize) -> Self {
        self.address.offset = self.address.offset.wrapping_add(elements.wrapping_mul(self.dtype.size()));
        self
    }

    /// The tensor's memory, read along these axes: each one's length and stride.
    pub fn along(&self, axes: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let (shape, strides) = axes.into_iter().unzip();
        Self { address: self.address, layout: Layout { dtype: self.dtype, shape, strides } }
    }

    /// The tensor's elements in their order under another shape, if strides can express that.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        Some(Self { address: self.address, layout: self.layout.reshaped(shape)? })
    }

    /// Repeated to fill a shape.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        self.along(shape.iter().copied().zip(self.broadcast_strides(shape.len())))
    }

    /// As unsigned integers, for a kernel that only moves it.
    pub fn bits(&self) -> Self {
        Self { address: self.address, layout: Layout { dtype: bits(self.dtype), ..self.layout.clone() } }
    }
}

/// What the libraries' fastest kernels need an operand to be aligned to.
pub const LIBRARY_ALIGNMENT: usize = 16;

/// A dense operand that a library may need aligned, though its heuristic cannot be told that it is not.
pub struct Aligned {
    address: Address,
    /// Where it is copied to if it is not aligned. The algorithm, and so the result, then stays the same.
    spare: Tensor,
}

impl Aligned {
    pub fn new(plan: &mut Plan<'_>, dense: &Tensor) -> Result<Self, Error> {
        Ok(Self { address: dense.address, spare: plan.temporary(dense.dtype, &dense.shape)? })
    }

    /// The operand's address, or that of a copy.
    ///
    /// # Safety
    /// As for [`Step::queue`].
    pub unsafe fn in_call(&self, call: &Call<'_>, launch: &Launch<'_>) -> Result<usize, Error> {
        let from = self.address.in_call(call);
        if from.is_multiple_of(LIBRARY_ALIGNMENT) {
            return Ok(from);
        }
        let to = self.spare.address.in_call(call);
        let stream = std::ptr::with_exposed_provenance_mut(launch.stream);
        // SAFETY: both have the operand's elements, and our caller vouches for them.
        unsafe { driver!(cuMemcpyDtoDAsync_v2(to as u64, from as u64, self.spare.extent(), stream)) }?;
        Ok(to)
    }
}

/// Work for a stream.
pub trait Step: Send + Sync {
    /// # Safety
    /// The GPU's context must be current, and the call's ranges must be device memory for the plan that holds this.
    unsafe fn queue(&self, call: &Call<'_>, launch: &Launch<'_>) -> Result<(), Error>;
}

/// A kernel that is being put together.
pub struct Plan<'a> {
    pub gpu: &'a Gpu,
    /// The inputs on which result 0 may lie.
    pub in_place: SmallVec<[usize; 2]>,
    pub fallbacks: Vec<Fallback>,
    steps: Vec<Box<dyn Step>>,
    scratch: usize,
}

impl<'a> Plan<'a> {
    pub fn new(gpu: &'a Gpu) -> Result<Self, Error> {
        make_current(&gpu.device)?;
        Ok(Self { gpu, in_place: SmallVec::new(), fallbacks: Vec::new(), steps: Vec::new(), scratch: 0 })
    }

    /// Makes room for a dense tensor in scratch space.
    pub fn temporary(&mut self, dtype: DType, shape: &[usize]) -> Result<Tensor, Error> {
        let bytes = shape.iter().try_fold(dtype.size(), |bytes, &length| bytes.checked_mul(length));
        let end = bytes.and_then(|bytes| bytes.checked_add(self.scratch)).filter(|&end| end <= isize::MAX as usize / 4);
        let end = end.ok_or_else(|| Error("this needs more memory than can be addressed".into()))?;
        let offset = std::mem::replace(&mut self.scratch, end.next_multiple_of(64));
        Ok(Tensor { address: Address { port: Port::Scratch, offset }, layout: Layout::dense(dtype, shape) })
    }

    pub fn push(&mut self, step: impl Step + 'static) {
        self.steps.push(Box::new(step));
    }

    /// Adds a launch with a thread for each of `count` positions, and gives the kernel that number.
    pub fn for_each(&mut self, count: usize, source: Source) -> Result<(), Error> {
        self.launch(count.div_ceil(BLOCK), BLOCK, source.size("count", count))
    }

    pub fn launch(&mut self, blocks: usize, threads: usize, source: Source) -> Result<(), Error> {
        if blocks > i32::MAX as usize {
            return Err(Error("this needs more memory than a GPU has".into()));
        }
        if blocks > 0 {
            let Source { text, words, late } = source;
            let module = self.gpu.compiler.module(text)?;
            self.push(Own { module, grid: [blocks as u32, threads as u32], words, late });
        }
        Ok(())
    }

    pub fn finish(self) -> Box<dyn Kernel> {
        Box::new(Queued {
            steps: self.steps,
            scratch: self.scratch,
            in_place: self.in_place,
            fallbacks: self.fallbacks,
        })
    }
}

struct Own {
    module: Arc<Module>,
    grid: [u32; 2],
    words: Vec<u64>,
    late: SmallVec<[(usize, Late); 4]>,
}

impl Step for Own {
    unsafe fn queue(&self, call: &Call<'_>, launch: &Launch<'_>) -> Result<(), Error> {
        let mut words = SmallVec::<[u64; 128]>::from_slice(&self.words);
        for &(position, word) in &self.late {
            words[position] = match word {
                Late::Address(address) => address.in_call(call) as u64,
                Late::Flag => launch.flag as u64,
                Late::Tag => launch.tag,
                Late::Seed => call.seed,
            };
        }
        // SAFETY: the words were written with the kernel's text, and our caller vouches for the addresses.
        unsafe { self.module.launch(self.grid, &mut words, launch.stream) }
    }
}

struct Queued {
    steps: Vec<Box<dyn Step>>,
    scratch: usize,
    in_place: SmallVec<[usize; 2]>,
    fallbacks: Vec<Fallback>,
}

impl Kernel for Queued {
    fn scratch(&self) -> usize {
        self.scratch
    }

    fn works_in_place(&self, input: usize) -> bool {
        self.in_place.contains(&input)
    }

    fn fallbacks(&self) -> &[Fallback] {
        &self.fallbacks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let launch = Launch::of(call).ok_or_else(|| Error("a CUDA kernel was called without a stream".into()))?;
        // SAFETY: whoever made the call vouches for its ranges and its launch.
        self.steps.iter().try_for_each(|step| unsafe { step.queue(call, &launch) })
    }
}
