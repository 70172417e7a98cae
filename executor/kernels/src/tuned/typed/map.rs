//! Applies functions to each position of operands that broadcast together.
//!
//! The result is cut into *slabs* of contiguous elements. An operand that is not contiguous over a slab, because it is
//! broadcast, is first copied out in full. So a function is one loop over slices, whatever the shapes are, and short rows
//! cost no more than long ones. A copy is kept while the next slab needs the same, as it does of a number or of a short row.

use std::sync::atomic::{AtomicBool, Ordering};

use oarlock_ir::{DType, Formula};
use smallvec::SmallVec;

use super::number::with_bits;
use crate::tuned::copy::copy_matrix;
use crate::tuned::rooms::Rooms;
use crate::tuned::simd::LINE_BYTES;
use crate::tuned::walk::{Axes, Axis, share_matrix};
use crate::{Bytes, Call, Error, Kernel, Layout, Machine, Sizes};

/// A slab of the widest type has at most this many bytes, so that a few of them fit the first-level cache.
const SLAB_BYTES: usize = 4096;
pub const MOST_OPERANDS: usize = Formula::MAX_INPUTS;
/// The position of the result's stride, after the operands'.
const RESULT: usize = MOST_OPERANDS;

/// The only way in which a function fails.
pub struct DividedByZero;

/// A slab of each operand. Those that a function does not take are empty.
pub type Operands<'a> = [&'a [u8]; MOST_OPERANDS];
type Loop = dyn Fn(&Operands<'_>, &mut [u8]) -> Result<(), DividedByZero> + Send + Sync;

/// A loop that computes one slab.
pub struct Function {
    pub run: Box<Loop>,
    /// About how long its arithmetic takes for an element. It only decides how far work is split among threads.
    pub picoseconds: usize,
}

/// What an operation of a [`Recipe`](super::Recipe) reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The input with this number.
    Input(usize),
    /// What an earlier function gave.
    Stage(usize),
}

/// A function, with what it reads and the type that it gives.
pub struct Stage {
    pub function: Function,
    pub arguments: SmallVec<[Source; 3]>,
    pub dtype: DType,
    /// Whether it gives the result, or a later stage reads it.
    pub is_needed: bool,
}

struct Map {
    /// The last gives the result.
    stages: SmallVec<[Stage; 1]>,
    /// The bytes of an element of each operand, and of the result.
    operand_sizes: SmallVec<[usize; MOST_OPERANDS]>,
    result_size: usize,
    /// The most elements of a slab.
    slab: usize,
    /// A slab is a multiple of this many.
    unit: usize,
    /// The bytes of the room for one stage's slab.
    stage_bytes: usize,
    rows: Axes<{ RESULT + 1 }>,
    columns: Axis<{ RESULT + 1 }>,
    /// Each thread's copy of each operand, and then a slab for each stage but the last.
    rooms: Rooms<{ MOST_OPERANDS + 1 }>,
    chunks: usize,
}

/// The elements of one operand that a slab reads.
#[derive(Clone, Copy, PartialEq)]
struct Patch {
    first: usize,
    rows: usize,
    columns: usize,
}

/// The kernel that runs stages on slabs which are multiples of `unit` elements. That is 1, or the result's last size.
pub fn prepare(
    machine: &Machine,
    inputs: &[&Layout],
    stages: SmallVec<[Stage; 1]>,
    unit: usize,
    result: &Layout,
) -> Box<dyn Kernel> {
    /// About how long a byte takes to come from the second-level cache, or to go there.
    const PICOSECONDS_A_BYTE: usize = 12;
    let operand_sizes: SmallVec<_> = inputs.iter().map(|input| input.dtype.size()).collect();
    let widest = stages.iter().map(|stage| stage.dtype.size()).chain(operand_sizes.iter().copied()).fold(1, usize::max);
    let slab = (SLAB_BYTES / widest / unit).max(1) * unit;
    let stage_bytes = (slab * widest).next_multiple_of(LINE_BYTES);

    let mut strides: SmallVec<[Sizes; RESULT + 1]> = SmallVec::from_elem(Sizes::from_elem(0, result.rank()), RESULT);
    let mut area_bytes = [0; MOST_OPERANDS + 1];
    for (index, input) in inputs.iter().enumerate() {
        strides[index] = input.broadcast_strides(result.rank());
        if input.count() != result.count() || !input.is_dense() {
            area_bytes[index] = result.count().min(slab) * input.dtype.size();
        }
    }
    strides.push(result.strides.clone());
    area_bytes[MOST_OPERANDS] = (stages.len() - 1) * stage_bytes;
    let mut rows = Axes::over(&result.shape, &strides);

    let result_size = result.dtype.size();
    let arithmetic: usize = stages.iter().map(|stage| stage.function.picoseconds).sum();
    let picoseconds = arithmetic + PICOSECONDS_A_BYTE * (operand_sizes.iter().sum::<usize>() + result_size);
    let chunks = machine.chunks(result.count(), (result.count() / 1000).saturating_mul(picoseconds));
    let rooms = Rooms::new(machine, chunks, area_bytes.map(|bytes: usize| bytes.div_ceil(size_of::<f32>())));
    Box::new(Map {
        stages,
        operand_sizes,
        result_size,
        slab,
        unit,
        stage_bytes,
        columns: rows.pop(),
        rows,
        rooms,
        chunks,
    })
}

impl Map {
    /// Where an operand's patch lies contiguously: in the operand itself, or else in `copy`, which holds `copied`.
    fn contiguous(&self, operand: usize, input: Bytes, patch: Patch, copy: Bytes, copied: &mut Option<Patch>) -> Bytes {
        let size = self.operand_sizes[operand];
        let length = patch.rows * patch.columns * size;
        let row_stride = self.rows.inner_strides()[operand];
        let column_stride = self.columns.strides[operand];
        if (patch.columns == 1 || column_stride == 1) && (patch.rows == 1 || row_stride == patch.columns as isize) {
            return input.part(patch.first * size, length);
        }
        let copy = copy.part(0, length);
        if copied.replace(patch) != Some(patch) {
            let down = Axis { length: patch.rows, strides: [row_stride, patch.columns as isize] };
            let across = Axis { length: patch.columns, strides: [column_stride, 1] };
            with_bits!(size, T => {
                // SAFETY: the patch lies within the operand's layout, and the copy is this thread's own and as long.
                unsafe { copy_matrix(input.pointer::<T>().add(patch.first), copy.pointer::<T>(), down, across) }
            });
        }
        copy
    }

    /// Runs the stages on one slab. Each but the last leaves its results in `between`.
    fn run_stages(&self, inputs: &Operands<'_>, between: &mut [u8], results: &mut [u8]) -> Result<(), DividedByZero> {
        let count = results.len() / self.result_size;
        for (number, stage) in self.stages.iter().enumerate().filter(|(_, stage)| stage.is_needed) {
            let (earlier, own) = between.split_at_mut(number * self.stage_bytes);
            let mut operands: Operands<'_> = [&[]; MOST_OPERANDS];
            for (operand, &source) in operands.iter_mut().zip(&stage.arguments) {
                *operand = match source {
                    Source::Input(input) => inputs[input],
                    Source::Stage(from) => {
                        &earlier[from * self.stage_bytes..][..count * self.stages[from].dtype.size()]
                    }
                };
            }
            let is_last = number + 1 == self.stages.len();
            (stage.function.run)(&operands, if is_last { results } else { &mut own[..count * stage.dtype.size()] })?;
        }
        Ok(())
    }

    fn run_chunk(&self, inputs: &[Bytes], output: Bytes, areas: [Bytes; MOST_OPERANDS + 1], chunk: usize) -> bool {
        let [copies @ .., between] = areas;
        // SAFETY: this is an area of this thread's own room.
        let between = unsafe { between.as_slice_mut() };
        let mut part = share_matrix(self.rows.count(), self.columns.length, chunk, self.chunks);
        part.columns = part.columns.start.next_multiple_of(self.unit)..part.columns.end.next_multiple_of(self.unit);
        // A slab has several rows only if they are whole, so that it is contiguous in the result.
        let height =
            if part.columns.len() == self.columns.length { (self.slab / self.columns.length).max(1) } else { 1 };
        let row_strides = self.rows.inner_strides();
        let mut copied = [None; MOST_OPERANDS];
        let mut has_failed = false;
        self.rows.for_each_run(part.rows, |offsets, run| {
            for top in (0..run).step_by(height) {
                for left in part.columns.clone().step_by(self.slab) {
                    let rows = height.min(run - top);
                    let columns = self.slab.min(part.columns.end - left);
                    let first = |tensor: usize| {
                        let row = offsets[tensor] + top as isize * row_strides[tensor];
                        (row + left as isize * self.columns.strides[tensor]) as usize
                    };
                    let mut operands: Operands<'_> = [&[]; MOST_OPERANDS];
                    for (index, &input) in inputs.iter().enumerate() {
                        let patch = Patch { first: first(index), rows, columns };
                        let bytes = self.contiguous(index, input, patch, copies[index], &mut copied[index]);
                        // SAFETY: this is an input, or this thread's copy, and neither is written during the function.
                        operands[index] = unsafe { std::slice::from_raw_parts(bytes.start, bytes.length) };
                    }
                    let slab = output.part(first(RESULT) * self.result_size, rows * columns * self.result_size);
                    // SAFETY: no other chunk writes this slab, and the kernel does not work in place.
                    has_failed |= self.run_stages(&operands, between, unsafe { slab.as_slice_mut() }).is_err();
                }
            }
        });
        has_failed
    }
}

impl Kernel for Map {
    fn scratch(&self) -> usize {
        self.rooms.bytes()
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Call { inputs, outputs, scratch, .. } = *call;
        let has_failed = AtomicBool::new(false);
        call.crew.parallel_for(self.chunks, |chunk, member| {
            if self.run_chunk(inputs, outputs[0], self.rooms.areas(scratch, member), chunk) {
                has_failed.store(true, Ordering::Relaxed);
            }
        });
        if has_failed.into_inner() { Err(crate::reference::divided_by_zero()) } else { Ok(()) }
    }
}
