//! The contract between a kernel and whoever runs it.

use std::any::Any;
use std::cell::Cell;
use std::ops::Range;

use bytemuck::Pod;
use oarlock_ir::{Fact, Op};
use smallvec::SmallVec;

use crate::halt::Halt;
use crate::{Crew, Layout};

/// Why a kernel cannot be prepared, or cannot finish. The caller adds which instruction it was.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

/// What is known of an operand when a kernel is prepared.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    /// Its shape and strides.
    pub layout: &'a Layout,
    /// Holds its elements, if the operation [reads it as a size](Op::reads_as_size). The run gets no bytes for it.
    pub fact: &'a Fact,
}

/// An operation on operands of known shapes, which its shape rule has accepted.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// What to compute.
    pub op: &'a Op,
    /// The operands, any of which may be empty.
    pub operands: &'a [Operand<'a>],
    /// The results, which are dense. If there is only one, it is not empty.
    pub results: &'a [Layout],
}

/// An operation without its epilogue.
pub struct Bare {
    /// The operation.
    pub op: Op,
    /// What is known of its result.
    pub fact: Fact,
    /// The dense layout of its result, which the epilogue may have enlarged or converted.
    pub layout: Layout,
}

impl<'a> Request<'a> {
    /// The operands that the operation itself reads.
    pub fn own_operands(&self) -> &'a [Operand<'a>] {
        &self.operands[..self.operands.len() - self.op.epilogue_operands()]
    }

    /// The operands that only the epilogue reads.
    pub fn epilogue_operands(&self) -> &'a [Operand<'a>] {
        &self.operands[self.own_operands().len()..]
    }

    /// Takes the epilogue off an operation that has one.
    pub fn without_epilogue(&self) -> Result<Bare, Error> {
        let op = self.op.with_epilogue(None).expect("the operation has an epilogue");
        let facts: SmallVec<[&Fact; 4]> = self.own_operands().iter().map(|operand| operand.fact).collect();
        let fact = oarlock_ir::infer(&op, &facts)?.next().expect("it has a result");
        let layout = Layout::of(fact.ty()).expect("the operands' shapes are known");
        Ok(Bare { op, fact, layout })
    }
}

/// An `append` to a cache that is in its result's place already. Its kernel's inputs are the rows and their positions, and it
/// touches only the new rows of its result.
#[derive(Clone, Copy)]
pub struct InPlaceAppend<'a> {
    /// The dense layout of the result.
    pub cache: &'a Layout,
    /// The layout of the new rows.
    pub rows: &'a Layout,
    /// How many positions there are.
    pub positions: usize,
    /// The axis along which the cache grows.
    pub axis: usize,
    /// Whether positions say where the rows end, rather than where they start.
    pub ends: bool,
}

/// A slower way that a GPU's kernel takes, because the usual one is closed to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fallback {
    /// A product that cuBLASLt does not take has a thread for each element.
    NaiveProduct,
    /// Weights of 16 bits are copied to `f32` in each run, since what they multiply has that type.
    WidenedWeights,
    /// A convolution that cuDNN does not take, or that finds none, is done by our own kernels.
    ConvolutionWithoutCudnn,
}

/// An operation that has been prepared for certain shapes.
pub trait Kernel: Send + Sync {
    /// The bytes of scratch space that a run needs. It holds anything at first, and is aligned to 64.
    fn scratch(&self) -> usize {
        0
    }

    /// Whether result 0 may lie exactly where this input does, given that both are dense and of one size.
    fn works_in_place(&self, _input: usize) -> bool {
        false
    }

    /// Into how many pieces a run splits its work for other threads.
    fn chunks(&self) -> usize {
        1
    }

    /// Whether it is, or runs, a [reference](crate::reference) kernel. Logs and reports name those, as they are slow.
    fn is_reference(&self) -> bool {
        false
    }

    /// The slower ways that it takes on a GPU. Logs and statistics count those.
    fn fallbacks(&self) -> &[Fallback] {
        &[]
    }

    /// Writes every element of every result.
    fn run(&self, call: &Call<'_>) -> Result<(), Error>;
}

/// A range of memory.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Bytes {
    pub start: *mut u8,
    pub length: usize,
}

// SAFETY: this is only an address. Whoever makes a `Call` of it vouches for access.
unsafe impl Send for Bytes {}
// SAFETY: sharing an address reads nothing. Whoever dereferences it vouches for access.
unsafe impl Sync for Bytes {}

impl Bytes {
    /// No bytes, aligned for anything.
    pub const EMPTY: Self = Self { start: std::ptr::without_provenance_mut(64), length: 0 };

    /// Memory that will only be read.
    pub fn of<T: Pod>(elements: &[T]) -> Self {
        Self { start: elements.as_ptr().cast_mut().cast(), length: size_of_val(elements) }
    }

    /// Memory that may be written.
    pub fn of_mut<T: Pod>(elements: &mut [T]) -> Self {
        Self { start: elements.as_mut_ptr().cast(), length: size_of_val(elements) }
    }

    /// A part of the range.
    #[inline]
    pub fn part(self, offset: usize, length: usize) -> Self {
        assert!(offset + length <= self.length, "a part lies outside its range");
        Self { start: self.start.wrapping_add(offset), length }
    }

    /// Consecutive parts of these lengths, from the start of the range on.
    #[inline]
    pub(crate) fn split<const N: usize>(self, lengths: [usize; N]) -> [Self; N] {
        let mut offset = 0;
        lengths.map(|length| {
            offset += length;
            self.part(offset - length, length)
        })
    }

    /// The elements of the range.
    ///
    /// # Safety
    /// The range must be initialised memory that nothing else uses during `'a`.
    pub(crate) unsafe fn as_slice_mut<'a, T: Pod>(self) -> &'a mut [T] {
        // SAFETY: the caller vouches for the range, `elements` checks its alignment, and any bits are a valid `T`.
        unsafe { &mut *self.elements() }
    }

    /// Some of the range's elements, by their numbers.
    ///
    /// # Safety
    /// Those elements must be initialised memory that nothing else uses during `'a`.
    #[inline(always)]
    pub(crate) unsafe fn elements_mut<'a, T: Pod>(self, numbers: Range<usize>) -> &'a mut [T] {
        // SAFETY: the part holds just the elements that the caller vouches for.
        unsafe { self.part(numbers.start * size_of::<T>(), numbers.len() * size_of::<T>()).as_slice_mut() }
    }

    /// The first element. A closure that calls this captures the whole range, which is `Sync`.
    #[inline(always)]
    pub(crate) fn pointer<T>(self) -> *mut T {
        self.start.cast()
    }

    fn elements<T>(self) -> *mut [T] {
        if self.length == 0 {
            return std::ptr::slice_from_raw_parts_mut(std::ptr::dangling_mut(), 0);
        }
        assert!(self.start.cast::<T>().is_aligned(), "a tensor is not aligned for its elements");
        std::ptr::slice_from_raw_parts_mut(self.start.cast(), self.length / size_of::<T>())
    }
}

/// Where a kernel for a device queues its work. The crate that prepared the kernel says what each field must be.
pub struct Queue<'a> {
    /// The device's own handle of a stream.
    pub stream: usize,
    /// The state of the device's libraries for that stream. No other thread may use it meanwhile.
    pub libraries: &'a dyn Any,
    /// The address on the device of a few bytes, which are zero until a kernel meets a fault.
    pub flag: usize,
    /// What the flag records of this kernel, if it is the first to meet one.
    pub tag: u64,
}

/// What one run of a kernel is given.
pub struct Call<'a> {
    pub(crate) inputs: &'a [Bytes],
    pub(crate) outputs: &'a [Bytes],
    pub(crate) scratch: Bytes,
    queue: Option<&'a Queue<'a>>,
    pub(crate) halt: Halt<'a>,
    /// The threads that can share the work.
    pub crew: Crew<'a>,
    /// The run's seed, mixed with the trips of the enclosing loops.
    pub seed: u64,
    /// The first result that has not been lent out.
    next_output: Cell<usize>,
    is_scratch_lent: Cell<bool>,
}

impl<'a> Call<'a> {
    /// Gathers what a kernel needs.
    ///
    /// # Safety
    /// For `'a`, each range must be initialised memory that is aligned for its elements and covers the layout that the
    /// kernel was prepared for, and the scratch space must be what the kernel asked for. Nothing else may write the
    /// inputs, or touch the rest. No result may overlap another range, except as [`Kernel::works_in_place`] allows.
    /// The crew's team must have no more members than the machine that the kernel was prepared for has threads.
    pub unsafe fn new(inputs: &'a [Bytes], outputs: &'a [Bytes], scratch: Bytes, crew: Crew<'a>, seed: u64) -> Self {
        Self {
            inputs,
            outputs,
            scratch,
            queue: None,
            halt: Halt(None),
            crew,
            seed,
            next_output: Cell::new(0),
            is_scratch_lent: Cell::new(false),
        }
    }

    /// Makes this a call of a kernel that was prepared for a device.
    ///
    /// # Safety
    /// What [`new`](Self::new) asks for must hold of device memory until the queued work has run, and the queue must be
    /// as the kernel's crate says.
    #[must_use]
    pub unsafe fn on_device(self, queue: &'a Queue<'a>) -> Self {
        Self { queue: Some(queue), ..self }
    }

    /// Lets the kernel return with its results unfinished once `is_due` has held. Any of the
    /// crew's threads may ask it.
    #[must_use]
    pub fn until(self, is_due: &'a (dyn Fn() -> bool + Sync)) -> Self {
        Self { halt: Halt(Some(is_due)), ..self }
    }

    /// A call on other memory, with this one's threads, seed and deadline.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    pub(crate) unsafe fn on<'b>(&'b self, inputs: &'b [Bytes], outputs: &'b [Bytes], scratch: Bytes) -> Call<'b> {
        // SAFETY: the caller vouches for the ranges, and the crew is one that this call was rightly made with.
        let call = unsafe { Call::new(inputs, outputs, scratch, self.crew, self.seed) };
        Call { halt: self.halt, ..call }
    }

    /// Where to queue the work, if this is a call on a device.
    pub fn queue(&self) -> Option<&'a Queue<'a>> {
        self.queue
    }

    /// Where an operand lies, which may be on a device.
    pub fn input_range(&self, index: usize) -> Bytes {
        self.inputs[index]
    }

    /// Where a result lies, which may be on a device.
    pub fn output_range(&self, index: usize) -> Bytes {
        self.outputs[index]
    }

    /// Where the scratch space lies, which may be on a device.
    pub fn scratch_range(&self) -> Bytes {
        self.scratch
    }

    /// An operand's elements. Read `bool` as `u8`. A kernel that works in place must not ask for that operand.
    pub fn input<T: Pod>(&self, index: usize) -> &'a [T] {
        // SAFETY: `new`'s caller vouches that the range can be read, and any bits are a valid `T`.
        unsafe { &*self.inputs[index].elements() }
    }

    /// A result's elements. Results can be taken once each, in rising order.
    #[allow(clippy::mut_from_ref)]
    pub fn output<T: Pod>(&self, index: usize) -> &'a mut [T] {
        assert!(index >= self.next_output.replace(index + 1), "a result was taken twice, or out of order");
        // SAFETY: `new`'s caller vouches that the range is ours alone, and it is lent only once.
        unsafe { &mut *self.outputs[index].elements() }
    }

    /// The scratch space. It can be taken once.
    #[allow(clippy::mut_from_ref)]
    pub fn scratch<T: Pod>(&self) -> &'a mut [T] {
        assert!(!self.is_scratch_lent.replace(true), "the scratch space was taken twice");
        // SAFETY: `new`'s caller vouches that the range is ours alone, and it is lent only once.
        unsafe { &mut *self.scratch.elements() }
    }
}
