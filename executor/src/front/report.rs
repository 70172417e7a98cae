//! What an executor can say about its plans, its memory and the processor.

use std::ops::Range;

use oarlock_device::{Device, Place};
use oarlock_ir::{InstructionId, Source, Type};
use oarlock_kernels::Machine;

use crate::{Error, ErrorKind};

/// One kernel of a plan.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Step {
    /// The name of the instruction's operation. A view that has to be copied keeps its own. A copy between the host and
    /// a device is an `upload` or a `download`.
    pub operation: &'static str,
    /// Tells one executor's instructions apart. One may take several kernels, and a copy between places has none.
    pub instruction: Option<InstructionId>,
    /// The model's nodes that it computes.
    pub sources: Vec<Source>,
    /// The type of its first result.
    pub result: Option<Type>,
    /// Whether it is a reference kernel: a plain one on one thread, for an operation or an element type that has no
    /// tuned kernel. It may be many times slower than one.
    pub is_reference: bool,
    /// Into how many pieces its work is split for threads to share. That depends on the executor's number of threads.
    pub chunks: usize,
    /// Where it runs.
    pub place: Place,
    /// The lane that it runs on. On a device, each is a stream.
    pub lane: usize,
    /// The other lanes that it waits for.
    pub waits: Vec<usize>,
    /// The instruction that it waits for on each of those lanes.
    pub awaited: Vec<InstructionId>,
    /// The bytes of its place's arena that it reads.
    pub reads: Vec<Range<usize>>,
    /// The bytes of the arena that hold its results. Those that leave their segment are not there.
    pub writes: Vec<Range<usize>>,
    /// The bytes of the arena that it needs only while it runs.
    pub scratch: Option<Range<usize>>,
    /// The multiplications and additions in the operation's definition; for any other, one an element.
    pub operations: u64,
    /// The bytes that it reads and writes, each counted once.
    pub bytes: u64,
}

/// A constant, as it is stored.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Weight {
    /// Its element type and shape.
    pub ty: Type,
    /// The bytes that it takes, in its kernel's own layout if it has one.
    pub bytes: usize,
    /// The nodes of the first instruction that reads it.
    pub sources: Vec<Source>,
}

impl Weight {
    /// How many a list of the largest weights has at most.
    pub(crate) const MOST_LISTED: usize = 8;

    /// The few largest of these, the largest first. It joins the lists of a pipeline's stages into one.
    pub fn largest_of<'a>(weights: impl IntoIterator<Item = &'a Self>) -> Vec<Self> {
        let mut weights = Vec::from_iter(weights);
        weights.sort_by_key(|weight| std::cmp::Reverse(weight.bytes));
        weights.into_iter().take(Self::MOST_LISTED).cloned().collect()
    }
}

/// The plan for one set of inputs.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The instructions of the compiled program, in all regions, constants aside.
    pub instructions: usize,
    /// The bytes of the weights, as they are packed.
    pub weight_bytes: usize,
    /// The largest of those weights, the largest first.
    pub largest_weights: Vec<Weight>,
    /// The bytes of the arena, scratch space included: the most that any segment needs.
    pub arena_bytes: usize,
    /// The most arena bytes that are live at once in the chosen order. No placement could be smaller.
    pub lower_bound_bytes: usize,
    /// The most bytes that lie outside the arena at once: results, and values that cross between segments.
    pub pooled_bytes: usize,
    /// The segments that ran. A program is cut where a size depends on data, and at control flow.
    pub segments: usize,
    /// The most lanes that any segment uses.
    pub lanes: usize,
    /// The kernels and the copies between places, in trace order. A segment that runs several times is listed once.
    pub steps: Vec<Step>,
}

/// An executor's memory and caches at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// The bytes of the weights, as they are packed.
    pub weight_bytes: usize,
    /// The bytes that runs in flight hold.
    pub live_bytes: usize,
    /// The bytes of the caches that its runs have left in scopes, with their room to grow.
    pub state_bytes: usize,
    /// The bytes that are kept for later runs: idle arenas and pooled buffers.
    pub idle_bytes: usize,
    /// The specialisations that are cached, over all segments.
    pub cached_plans: usize,
    /// How often a segment had to be specialised.
    pub plan_misses: u64,
    /// Which guard failed the last time that a segment had plans and none of them fitted.
    pub last_miss: Option<String>,
    /// How its work has gone to its device. Without one, all are 0.
    pub device: DeviceCounts,
}

/// What an executor has done on its device so far, and how many instructions have taken a slower way. The log names each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceCounts {
    /// How often a plan has been captured as a graph.
    pub graphs_captured: usize,
    /// How often that has failed, so that the plan goes on kernel by kernel.
    pub graphs_failed: usize,
    /// The products that cuBLASLt does not take.
    pub naive_products: usize,
    /// The products and convolutions whose 16-bit weights are copied to `f32` in each run.
    pub widened_weights: usize,
    /// The convolutions that would go to cuDNN, if it were there and took them.
    pub convolutions_without_cudnn: usize,
    /// The instructions that run on the host.
    pub host_instructions: usize,
}

impl DeviceCounts {
    /// Each count, with the name of its field.
    pub fn named(self) -> impl Iterator<Item = (&'static str, usize)> {
        [
            ("graphs_captured", self.graphs_captured),
            ("graphs_failed", self.graphs_failed),
            ("naive_products", self.naive_products),
            ("widened_weights", self.widened_weights),
            ("convolutions_without_cudnn", self.convolutions_without_cudnn),
            ("host_instructions", self.host_instructions),
        ]
        .into_iter()
    }
}

/// What one core of this processor can do at best, to hold the rates of a profile's kernels against.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Ceilings {
    /// The instruction set that kernels use: `portable`, `avx2` or `avx512`.
    pub instruction_set: String,
    /// Thousands of millions of `f32` multiplications and additions a second.
    pub gigaflops: f64,
    /// Thousands of millions of bytes read from main memory a second.
    pub gigabytes: f64,
}

impl Ceilings {
    /// Measures them, which takes a fraction of a second.
    pub fn measure() -> Result<Self, Error> {
        let machine = Machine::detect(1).map_err(Error::input)?;
        let memory = Device::host().allocate(256 << 20);
        let mut memory = memory.map_err(|cause| Error::new(ErrorKind::Memory, cause))?;
        let floats = bytemuck::cast_slice_mut(memory.host_bytes_mut().unwrap_or_default());
        let oarlock_kernels::Ceilings { gigaflops, gigabytes } = oarlock_kernels::measure_ceilings(&machine, floats);
        Ok(Self { instruction_set: machine.tier().to_string(), gigaflops, gigabytes })
    }
}
