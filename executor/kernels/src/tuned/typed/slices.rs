//! Gathers and scatters of whole *slices*: the elements that follow the indexed axes, which are contiguous.
//!
//! Indices are checked and turned into the numbers of slices a block at a time, so that moving those is a plain loop.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::{cast_slice, cast_slice_mut};
use oarlock_ir::{DType, Reduction, geometry};

use super::number::{Number, with_number};
use crate::reference::out_of_range;
use crate::tuned::copy::pick;
use crate::tuned::walk::share;
use crate::{Bytes, Call, Error, Kernel, Layout, Machine, Request, Sizes};

/// The lookups of a block.
const BLOCK: usize = 256;
/// About how many bytes a nanosecond moves, beside a nanosecond for each lookup.
const BYTES_A_NANOSECOND: usize = 16;

/// How operand 1 selects slices. Each *lookup* is a few coordinates, along adjacent axes of the data.
struct Lookups {
    dtype: DType,
    first_axis: usize,
    /// The lengths of the indexed axes.
    lengths: Sizes,
    slice_bytes: usize,
}

impl Lookups {
    fn new(data: &Layout, indices: &Layout, axes: Range<usize>) -> Option<Self> {
        let slice_bytes = data.shape[axes.end..].iter().product::<usize>() * data.dtype.size();
        let suits = matches!(indices.dtype, DType::I32 | DType::I64) && indices.count() > 0;
        suits.then(|| Self {
            dtype: indices.dtype,
            first_axis: axes.start,
            lengths: data.shape[axes].into(),
            slice_bytes,
        })
    }

    /// The slices that one lookup chooses among.
    fn choices(&self) -> usize {
        self.lengths.iter().product()
    }

    /// Writes the slice that each lookup from `first` on selects. It returns whether all are in range.
    fn resolve(&self, indices: &[u8], first: usize, slices: &mut [usize]) -> bool {
        fn add<I: Copy + Into<i64>>(indices: &[I], step: usize, length: usize, slices: &mut [usize]) -> bool {
            let mut are_inside = true;
            for (slice, coordinates) in slices.iter_mut().zip(indices.chunks(step)) {
                let index: i64 = coordinates[0].into();
                let position = (if index < 0 { index + length as i64 } else { index }) as u64;
                are_inside &= position < length as u64;
                *slice = slice.wrapping_mul(length).wrapping_add(position as usize);
            }
            are_inside
        }
        let step = self.lengths.len();
        slices.fill(0);
        self.lengths.iter().enumerate().all(|(coordinate, &length)| match self.dtype {
            DType::I32 => add(&cast_slice::<u8, i32>(indices)[first * step + coordinate..], step, length, slices),
            _ => add(&cast_slice::<u8, i64>(indices)[first * step + coordinate..], step, length, slices),
        })
    }

    /// Runs each chunk, which says whether its indices were in range. The error does not depend on who met one that was not.
    fn share(&self, call: &Call<'_>, chunks: usize, work: &(dyn Fn(usize) -> bool + Sync)) -> Result<(), Error> {
        let has_failed = AtomicBool::new(false);
        call.crew.parallel_for(chunks, |chunk, _| {
            if !work(chunk) {
                has_failed.store(true, Ordering::Relaxed);
            }
        });
        if !has_failed.into_inner() {
            return Ok(());
        }
        for (coordinate, &length) in self.lengths.iter().enumerate() {
            let elements = call.input::<u8>(1).chunks_exact(self.dtype.size()).skip(coordinate);
            let mut indices = elements.step_by(self.lengths.len()).map(|bytes| self.dtype.read(bytes).to_i64());
            if let Some(index) = indices.find(|&index| geometry::index(index, length).is_none()) {
                return Err(out_of_range(self.dtype, index, self.first_axis + coordinate, length));
            }
        }
        unreachable!("an index was out of range")
    }
}

/// A gather from each of several *tables*, which follow one another in the data.
struct Gather {
    lookups: Lookups,
    tables: usize,
    /// The lookups in one table.
    count: usize,
    /// Whether each table has lookups of its own.
    is_batched: bool,
    chunks: usize,
}

/// The gather along an axis, unless only the reference kernel can do it.
pub fn gather(machine: &Machine, request: &Request<'_>, axis: usize) -> Option<Box<dyn Kernel>> {
    prepare_gather(machine, request, axis..axis + 1, false)
}

/// The gather by coordinates, unless only the reference kernel can do it.
pub fn gather_nd(machine: &Machine, request: &Request<'_>, batch_axes: usize) -> Option<Box<dyn Kernel>> {
    let depth = request.operands[1].layout.shape.last()?;
    prepare_gather(machine, request, batch_axes..batch_axes + depth, true)
}

fn prepare_gather(
    machine: &Machine,
    request: &Request<'_>,
    axes: Range<usize>,
    is_batched: bool,
) -> Option<Box<dyn Kernel>> {
    let data = request.operands[0].layout;
    let tables: usize = data.shape[..axes.start].iter().product();
    let lookups = Lookups::new(data, request.operands[1].layout, axes)?;
    let bytes = request.results[0].extent();
    let slices = bytes / lookups.slice_bytes;
    let chunks = machine.chunks(slices, slices + bytes / BYTES_A_NANOSECOND);
    Some(Box::new(Gather { lookups, tables, count: slices / tables, is_batched, chunks }))
}

impl Kernel for Gather {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let [data, indices] = [0, 1].map(|operand| call.input::<u8>(operand));
        let output = call.outputs[0];
        let slice_bytes = self.lookups.slice_bytes;
        let table_bytes = self.lookups.choices() * slice_bytes;
        self.lookups.share(call, self.chunks, &|chunk| {
            let mut numbers = share(self.tables * self.count, chunk, self.chunks);
            let mut table = numbers.start / self.count;
            let mut slices = [0; BLOCK];
            // Tables that share a few lookups need them resolved only once.
            let mut resolved = 0..0;
            while !numbers.is_empty() {
                let within = numbers.start - table * self.count;
                let length = BLOCK.min(self.count - within).min(numbers.len());
                let first = if self.is_batched { numbers.start } else { within };
                if resolved != (first..first + length) && !self.lookups.resolve(indices, first, &mut slices[..length]) {
                    return false;
                }
                resolved = first..first + length;
                // SAFETY: each chunk has its own slices of the result.
                let target = unsafe { output.part(numbers.start * slice_bytes, length * slice_bytes).as_slice_mut() };
                pick(target, &data[table * table_bytes..], slice_bytes, &slices[..length]);
                numbers.start += length;
                table += usize::from(within + length == self.count);
            }
            true
        })
    }
}

/// Gives a slice its new value from its old one and an update.
type Update = fn(&mut [u8], &[u8]);

/// Each chunk has a part of the result, and goes through all the lookups for those that fall in it. So they keep their order.
struct Scatter {
    lookups: Lookups,
    count: usize,
    update: Update,
    chunks: usize,
}

/// The scatter by coordinates, unless only the reference kernel can do it.
pub fn scatter(machine: &Machine, request: &Request<'_>, reduction: Option<Reduction>) -> Option<Box<dyn Kernel>> {
    fn combine<T: Number>(slice: &mut [u8], update: &[u8], function: impl Fn(T, T) -> T) {
        for (old, &new) in cast_slice_mut::<u8, T>(slice).iter_mut().zip(cast_slice(update)) {
            *old = function(*old, new);
        }
    }
    let [data, indices] = [0, 1].map(|operand| request.operands[operand].layout);
    let lookups = Lookups::new(data, indices, 0..*indices.shape.last()?)?;
    let update: Update = match reduction {
        None => <[u8]>::copy_from_slice,
        Some(reduction) => with_number!(data.dtype, T => match reduction {
            Reduction::Sum => Some::<Update>(|slice, update| combine(slice, update, T::plus)),
            Reduction::Product => Some::<Update>(|slice, update| combine(slice, update, T::times)),
            Reduction::Min => Some::<Update>(|slice, update| combine(slice, update, T::least)),
            Reduction::Max => Some::<Update>(|slice, update| combine(slice, update, T::greatest)),
            _ => None,
        }, F32 f32, F64 f64, I32 i32, I64 i64)?,
    };
    let count = indices.count() / lookups.lengths.len();
    let nanoseconds = (data.extent() + count * lookups.slice_bytes) / BYTES_A_NANOSECOND;
    // Every chunk takes the time of all the lookups, so there are only as many as the moving outweighs.
    let chunks = machine.chunks(lookups.choices().min(nanoseconds / count).min(machine.threads), nanoseconds);
    Some(Box::new(Scatter { lookups, count, update, chunks }))
}

/// Some bytes of a scatter's result, as they are before any update.
///
/// # Safety
/// The ranges must be a call's data and its result, and nothing else may use those bytes of the result during `'a`.
pub unsafe fn starting_from<'a>(data: Bytes, output: Bytes, bytes: Range<usize>) -> &'a mut [u8] {
    let [source, target] = [data, output].map(|whole| whole.part(bytes.start, bytes.len()));
    if source.start != target.start {
        // SAFETY: a result either is its operand exactly, or does not overlap it.
        unsafe { target.start.copy_from_nonoverlapping(source.start, target.length) };
    }
    // SAFETY: the caller vouches for these bytes.
    unsafe { target.as_slice_mut() }
}

impl Kernel for Scatter {
    fn works_in_place(&self, input: usize) -> bool {
        input == 0
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let Call { inputs, outputs, .. } = *call;
        let [indices, updates] = [1, 2].map(|operand| call.input::<u8>(operand));
        let slice_bytes = self.lookups.slice_bytes;
        self.lookups.share(call, self.chunks, &|chunk| {
            let own = share(self.lookups.choices(), chunk, self.chunks);
            // SAFETY: each chunk has its own slices of the result.
            let target =
                unsafe { starting_from(inputs[0], outputs[0], own.start * slice_bytes..own.end * slice_bytes) };
            let mut block = [0; BLOCK];
            for first in (0..self.count).step_by(BLOCK) {
                let slices = &mut block[..BLOCK.min(self.count - first)];
                if !self.lookups.resolve(indices, first, slices) {
                    return false;
                }
                for (slice, update) in slices.iter().zip(updates[first * slice_bytes..].chunks_exact(slice_bytes)) {
                    if own.contains(slice) {
                        (self.update)(&mut target[(slice - own.start) * slice_bytes..][..slice_bytes], update);
                    }
                }
            }
            true
        })
    }
}
