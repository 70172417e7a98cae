//! Gathers and scatters. Each first checks all its indices and turns them into positions, and then moves runs.

use oarlock_ir::{DType, Reduction, geometry};
use smallvec::{SmallVec, smallvec};

use super::copy::pick;
use super::number::{BLOCK, Source, Target, Wide, blocks, widest};
use super::walk::{Lanes, Walk};
use super::{Prepared, kernel, text};
use crate::{Call, Error, Request};

/// An axis that is indexed, with its stride in runs.
struct Indexed {
    axis: usize,
    length: usize,
    stride: usize,
}

/// How operand 1 selects runs of operand 0.
pub struct Lookup {
    dtype: DType,
    /// The axis of each coordinate of one lookup.
    coordinates: SmallVec<[Indexed; 2]>,
    /// The part of each lookup's position that follows from its own place among the indices.
    bases: Walk<1>,
    count: usize,
    /// The elements in a run.
    run: usize,
}

impl Lookup {
    /// Each index replaces its own coordinate along `axis`.
    pub fn elements(request: &Request<'_>, axis: i64) -> Result<Self, Error> {
        let data = request.operands[0].layout;
        let indices = request.operands[1].layout;
        let axis = geometry::axis(axis, data.rank())?;
        let base = |other: usize| (indices.shape[other], [if other == axis { 0 } else { data.strides[other] }]);
        Ok(Self {
            dtype: indices.dtype,
            coordinates: smallvec![Indexed { axis, length: data.shape[axis], stride: data.strides[axis] }],
            bases: Walk::new((0..data.rank()).map(base)),
            count: indices.count(),
            run: 1,
        })
    }

    /// The last axis of the indices holds coordinates along the axes that follow the batch's.
    pub fn slices(request: &Request<'_>, batch_axes: usize) -> Self {
        let data = request.operands[0].layout;
        let indices = request.operands[1].layout;
        let outer = &indices.shape[..indices.rank() - 1];
        let end = batch_axes + indices.shape[outer.len()];
        let stride = |axis: usize| data.shape[axis + 1..end].iter().product();
        let indexed = |axis| Indexed { axis, length: data.shape[axis], stride: stride(axis) };
        let base = |axis: usize| (outer[axis], [if axis < batch_axes { stride(axis) } else { 0 }]);
        Self {
            dtype: indices.dtype,
            coordinates: (batch_axes..end).map(indexed).collect(),
            bases: Walk::new((0..outer.len()).map(base)),
            count: outer.iter().product(),
            run: data.shape[end..].iter().product(),
        }
    }

    /// The number of the run that each lookup selects, in scratch space.
    fn positions<'a>(&self, call: &Call<'a>) -> Result<&'a [usize], Error> {
        let positions = &mut call.scratch::<usize>()[..self.count];
        for (part, row) in positions.chunks_exact_mut(self.bases.length.max(1)).zip(self.bases.rows()) {
            part.iter_mut().enumerate().for_each(|(index, position)| [*position] = self.bases.along(row, index));
        }
        let indices = Source::new(call, 1, self.dtype);
        let depth = self.coordinates.len();
        let mut block = [0_i64; BLOCK];
        for (coordinate, indexed) in self.coordinates.iter().enumerate() {
            for (start, length) in blocks(self.count) {
                indices.load(start * depth + coordinate, depth, &mut block[..length]);
                for (position, &index) in positions[start..].iter_mut().zip(&block[..length]) {
                    let resolved =
                        geometry::index(index, indexed.length).filter(|_| index >= 0 || self.dtype != DType::U64);
                    *position += resolved.ok_or_else(|| self.out_of_range(index, indexed))? * indexed.stride;
                }
            }
        }
        Ok(positions)
    }

    fn out_of_range(&self, index: i64, indexed: &Indexed) -> Error {
        out_of_range(self.dtype, index, indexed.axis, indexed.length)
    }
}

/// The error for an index of this type that lies outside an axis of this length.
#[cold]
pub fn out_of_range(dtype: DType, index: i64, axis: usize, length: usize) -> Error {
    let index = if dtype == DType::U64 { i128::from(index as u64) } else { index.into() };
    Error(format!("index {index} is out of range for axis {axis}, which has {length} elements"))
}

pub fn gather(request: &Request<'_>, axis: i64) -> Prepared {
    let data = request.operands[0].layout;
    let indices = request.operands[1].layout;
    let axis = geometry::axis(axis, data.rank())?;
    let Lanes { outer, length, inner } = Lanes::new(&data.shape, axis);
    let count = indices.count();
    let coordinates = smallvec![Indexed { axis, length, stride: 1 }];
    let lookup = Lookup { dtype: indices.dtype, coordinates, bases: Walk::new([(count, [0])]), count, run: inner };
    let run = inner * data.dtype.size();
    kernel(count, move |call| {
        let positions = lookup.positions(call)?;
        let source = call.input::<u8>(0);
        let target = call.output::<u8>(0);
        for outer in 0..outer {
            let part = &mut target[outer * count * run..][..count * run];
            pick(part, &source[outer * length * run..], run, positions.iter().copied());
        }
        Ok(())
    })
}

pub fn gather_by(request: &Request<'_>, lookup: Lookup) -> Prepared {
    let run = lookup.run * request.results[0].dtype.size();
    kernel(lookup.count, move |call| {
        pick(call.output(0), call.input(0), run, lookup.positions(call)?.iter().copied());
        Ok(())
    })
}

/// A binary search for each row.
pub fn lookup(request: &Request<'_>) -> Prepared {
    fn search(entries: usize, compare: impl Fn(usize) -> std::cmp::Ordering) -> i64 {
        let mut low = 0;
        let mut high = entries;
        while low < high {
            let middle = low.midpoint(high);
            match compare(middle) {
                std::cmp::Ordering::Less => low = middle + 1,
                std::cmp::Ordering::Greater => high = middle,
                std::cmp::Ordering::Equal => return middle as i64,
            }
        }
        -1
    }
    let x = request.operands[0].layout.clone();
    let table = request.operands[1].layout.clone();
    let entries = table.shape[0];
    let width = table.shape[1];
    kernel(0, move |call| {
        let positions = call.output::<i64>(0);
        if table.dtype.is_text() {
            let table = text::operand(call, 1, &table);
            for (position, string) in positions.iter_mut().zip(text::operand(call, 0, &x).iter()) {
                *position = search(entries, |entry| table.get(entry).cmp(string));
            }
        } else {
            let [rows, table] = [0, 1].map(|operand| call.input::<i64>(operand));
            for (row, position) in positions.iter_mut().enumerate() {
                *position = search(entries, |entry| table[entry * width..][..width].cmp(&rows[row * width..][..width]));
            }
        }
        Ok(())
    })
}

pub fn scatter_by(request: &Request<'_>, lookup: Lookup, reduction: Option<Reduction>) -> Prepared {
    let dtype = request.results[0].dtype;
    kernel(lookup.count, move |call| {
        let positions = lookup.positions(call)?;
        let updates = Source::new(call, 2, dtype);
        let mut target = Target::new(call, 0, dtype);
        target.bytes.copy_from_slice(call.input(0));
        match reduction {
            Some(reduction) => widest!(dtype, W => merge::<W>(&mut target, updates, positions, lookup.run, reduction)),
            None => place(target.bytes, updates.bytes, positions, lookup.run * dtype.size()),
        }
        Ok(())
    })
}

/// Copies each run of `updates` to its position.
fn place(target: &mut [u8], updates: &[u8], positions: &[usize], run: usize) {
    #[inline(always)]
    fn each(target: &mut [u8], updates: &[u8], positions: &[usize], run: usize) {
        for (&position, update) in positions.iter().zip(updates.chunks_exact(run)) {
            target[position * run..][..run].copy_from_slice(update);
        }
    }
    // With a constant length, a copy is one move rather than a call.
    match run {
        0 => {}
        4 => each(target, updates, positions, 4),
        8 => each(target, updates, positions, 8),
        _ => each(target, updates, positions, run),
    }
}

fn merge<W: Wide>(target: &mut Target<'_>, updates: Source<'_>, positions: &[usize], run: usize, how: Reduction) {
    let mut old = [W::ZERO; BLOCK];
    let mut new = [W::ZERO; BLOCK];
    for (update, position) in positions.iter().enumerate() {
        for (start, length) in blocks(run) {
            let old = &mut old[..length];
            let new = &mut new[..length];
            target.as_source().load(position * run + start, 1, old);
            updates.load(update * run + start, 1, new);
            old.iter_mut().zip(new).for_each(|(old, new)| *old = old.combine(how, *new));
            target.store(position * run + start, 1, old);
        }
    }
}
