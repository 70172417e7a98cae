//! Applies a function to each position of operands that broadcast together.
//!
//! The result is cut into *slabs* of contiguous elements. An operand that is not contiguous over a slab, because it is
//! broadcast, is first copied out in full. So a function is one loop over slices, whatever the shapes are, and short rows
//! cost no more than long ones. A copy is kept while the next slab needs the same, as it does of a number or of a short row.

use std::sync::atomic::{AtomicBool, Ordering};

use smallvec::SmallVec;

use super::number::with_bits;
use crate::tuned::copy::copy_matrix;
use crate::tuned::rooms::Rooms;
use crate::tuned::walk::{Axes, Axis, share_matrix};
use crate::{Bytes, Call, Error, Kernel, Machine, Request, Sizes};

/// The most elements of a slab. The copies of two operands of `f64` then take half of a first-level cache.
pub const SLAB: usize = 1024;
const MOST_OPERANDS: usize = 3;
/// The position of the result's stride, after the operands'.
const RESULT: usize = MOST_OPERANDS;

/// The only way in which a function fails.
pub struct DividedByZero;

/// A slab of each operand. Those that a function does not take are empty.
pub type Operands<'a> = [&'a [u8]; MOST_OPERANDS];
type Loop = dyn Fn(Operands<'_>, &mut [u8]) -> Result<(), DividedByZero> + Send + Sync;

/// A loop that computes one slab.
pub struct Function {
    pub run: Box<Loop>,
    /// About how long its arithmetic takes for an element. It only decides how far work is split among threads.
    pub picoseconds: usize,
}

struct Map {
    function: Box<Loop>,
    /// The bytes of an element of each operand, and of the result.
    operand_sizes: SmallVec<[usize; MOST_OPERANDS]>,
    result_size: usize,
    rows: Axes<{ RESULT + 1 }>,
    columns: Axis<{ RESULT + 1 }>,
    rooms: Rooms<MOST_OPERANDS>,
    chunks: usize,
}

/// The elements of one operand that a slab reads.
#[derive(Clone, Copy, PartialEq)]
struct Patch {
    first: usize,
    rows: usize,
    columns: usize,
}

pub fn prepare(machine: &Machine, request: &Request<'_>, function: Function) -> Box<dyn Kernel> {
    /// About how long a byte takes to come from the second-level cache, or to go there.
    const PICOSECONDS_A_BYTE: usize = 12;
    let result = &request.results[0];
    let mut strides: [Sizes; RESULT + 1] = std::array::from_fn(|_| Sizes::from_elem(0, result.rank()));
    let mut copy_floats = [0; MOST_OPERANDS];
    for (index, operand) in request.operands.iter().enumerate() {
        strides[index] = operand.layout.broadcast_strides(result.rank());
        if operand.layout.count() != result.count() {
            copy_floats[index] = (result.count().min(SLAB) * operand.layout.dtype.size()).div_ceil(size_of::<f32>());
        }
    }
    strides[RESULT] = result.strides.clone();
    let mut rows = Axes::over(&result.shape, &strides);
    let operand_sizes: SmallVec<_> = request.operands.iter().map(|operand| operand.layout.dtype.size()).collect();
    let result_size = result.dtype.size();
    let picoseconds = function.picoseconds + PICOSECONDS_A_BYTE * (operand_sizes.iter().sum::<usize>() + result_size);
    let chunks = machine.chunks(result.count(), (result.count() / 1000).saturating_mul(picoseconds));
    let rooms = Rooms::new(machine, chunks, copy_floats);
    Box::new(Map { function: function.run, operand_sizes, result_size, columns: rows.pop(), rows, rooms, chunks })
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

    fn run_chunk(&self, inputs: &[Bytes], output: Bytes, copies: [Bytes; MOST_OPERANDS], chunk: usize) -> bool {
        let part = share_matrix(self.rows.count(), self.columns.length, chunk, self.chunks);
        // A slab has several rows only if they are whole, so that it is contiguous in the result.
        let height = if part.columns.len() == self.columns.length { (SLAB / self.columns.length).max(1) } else { 1 };
        let row_strides = self.rows.inner_strides();
        let mut copied = [None; MOST_OPERANDS];
        let mut has_failed = false;
        self.rows.for_each_run(part.rows, |offsets, run| {
            for top in (0..run).step_by(height) {
                for left in part.columns.clone().step_by(SLAB) {
                    let rows = height.min(run - top);
                    let columns = SLAB.min(part.columns.end - left);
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
                    has_failed |= (self.function)(operands, unsafe { slab.as_slice_mut() }).is_err();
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
