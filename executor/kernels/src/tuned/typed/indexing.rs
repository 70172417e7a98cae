//! Gathers and scatters of single elements, in which each index replaces its own coordinate along one axis.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytemuck::Pod;
use oarlock_ir::{DType, Reduction, geometry};

use super::number::{Number, with_bits, with_number};
use super::slices::starting_from;
use crate::reference::out_of_range;
use crate::tuned::walk::{Axes, SHARED_ELEMENTS, share_by};
use crate::{Call, Error, Kernel, Layout, Machine, Request};

/// The positions of the strides of a walk. `NUMBERS` counts the indices, as the result or the updates lie.
const INDICES: usize = 0;
const DATA: usize = 1;
const NUMBERS: usize = 2;

/// An integer type of indices.
trait Index: Pod + Into<i64> + Send + Sync {}
impl Index for i32 {}
impl Index for i64 {}

/// How indices of type `I` select elements of the data.
struct Selection<I> {
    /// The indices' axes. The data has the stride 0 along the axis that they index.
    walk: Axes<3>,
    count: usize,
    axis: usize,
    /// The data's length and stride along that axis.
    length: usize,
    stride: usize,
    chunks: usize,
    index: PhantomData<I>,
}

/// Indices that follow one another along their last axis.
struct Run<'a, I> {
    numbers: Range<usize>,
    indices: &'a [I],
    index_step: usize,
    /// The element of the data that the first index would select if it were 0, and the distance to that of the next.
    start: usize,
    step: usize,
    /// The data's length and stride along the indexed axis.
    length: usize,
    stride: usize,
}

impl<I: Index> Run<'_, I> {
    /// The position along the axis that an index names, if it is in range.
    #[inline(always)]
    fn position(&self, index: I) -> Option<usize> {
        let index: i64 = index.into();
        // Most indices are in range as they are, and take one comparison.
        if (index as u64) < self.length as u64 { Some(index as usize) } else { from_the_end(index, self.length) }
    }

    /// The elements that the run selects, if they are contiguous because it repeats one index that is in range.
    #[inline(always)]
    fn contiguous(&self) -> Option<Range<usize>> {
        if self.index_step != 0 || self.step != 1 {
            return None;
        }
        let first = self.start + self.position(self.indices[0])? * self.stride;
        Some(first..first + self.numbers.len())
    }

    /// Calls `visit` with the place of each index in the run, and the element that it selects. It stops at the first
    /// index that is out of range, and gives its place.
    #[inline(always)]
    fn for_each(&self, mut visit: impl FnMut(usize, usize)) -> Option<usize> {
        for along in 0..self.numbers.len() {
            let Some(position) = self.position(self.indices[along * self.index_step]) else { return Some(along) };
            visit(along, self.start + along * self.step + position * self.stride);
        }
        None
    }

    /// Writes the selected elements, or gives the place of the first index that is out of range.
    #[inline(always)]
    fn gather<T: Pod>(&self, data: &[T], results: &mut [T]) -> Option<usize> {
        if let Some(elements) = self.contiguous() {
            results.copy_from_slice(&data[elements]);
            return None;
        }
        if (self.index_step, self.step, self.stride) != (1, 0, 1) {
            return self.for_each(|along, element| results[along] = data[element]);
        }
        // Along the last axis, a run picks from one row, and a check of its bounds is all that an index needs.
        let row = &data[self.start..][..self.length];
        for (along, (result, &index)) in results.iter_mut().zip(self.indices).enumerate() {
            let Some(position) = self.position(index) else { return Some(along) };
            *result = row[position];
        }
        None
    }
}

#[cold]
fn from_the_end(index: i64, length: usize) -> Option<usize> {
    geometry::index(index, length)
}

impl<I: Index> Selection<I> {
    /// Threads share the indices in runs of `unit`.
    fn new(machine: &Machine, request: &Request<'_>, axis: usize, unit: usize) -> Self {
        let data = request.operands[0].layout;
        let indices = request.operands[1].layout;
        let mut data_strides = data.strides.clone();
        data_strides[axis] = 0;
        let dense = Layout::dense(indices.dtype, &indices.shape);
        Self {
            walk: Axes::over(&indices.shape, &[&indices.strides, &data_strides, &dense.strides]),
            count: indices.count(),
            axis,
            length: data.shape[axis],
            stride: data.strides[axis],
            // An index takes about a nanosecond.
            chunks: machine.chunks(indices.count().div_ceil(unit), indices.count()),
            index: PhantomData,
        }
    }

    /// Calls `visit` with each run of the indices in a range. It stops once that gives the place in its run of an index
    /// that is out of range, and gives that one's number.
    #[inline(always)]
    fn for_each_run(
        &self,
        indices: &[I],
        numbers: Range<usize>,
        mut visit: impl FnMut(Run<'_, I>) -> Option<usize>,
    ) -> Option<usize> {
        let steps = self.walk.inner_strides();
        let mut first_bad = None;
        self.walk.for_each_run(numbers, |offsets, count| {
            if first_bad.is_none() {
                let first = offsets[NUMBERS] as usize;
                let run = Run {
                    numbers: first..first + count,
                    indices: &indices[offsets[INDICES] as usize..],
                    index_step: steps[INDICES] as usize,
                    start: offsets[DATA] as usize,
                    step: steps[DATA] as usize,
                    length: self.length,
                    stride: self.stride,
                };
                first_bad = visit(run).map(|along| first + along);
            }
        });
        first_bad
    }

    /// Shares the indices among threads. The error is that of the first bad index, whichever thread meets one first.
    fn share(
        &self,
        call: &Call<'_>,
        unit: usize,
        work: impl Fn(&[I], Range<usize>) -> Option<usize> + Sync,
    ) -> Result<(), Error> {
        let indices = call.input::<I>(1);
        let first_bad = AtomicUsize::new(self.count);
        call.crew.parallel_for(self.chunks, |chunk, _| {
            if let Some(number) = work(indices, share_by(self.count, unit, chunk, self.chunks)) {
                first_bad.fetch_min(number, Ordering::Relaxed);
            }
        });
        match first_bad.into_inner() {
            number if number == self.count => Ok(()),
            number => {
                let index = indices[self.walk.offsets(number)[INDICES] as usize];
                Err(out_of_range(DType::I64, index.into(), self.axis, self.length))
            }
        }
    }
}

struct Gather<I, T> {
    selection: Selection<I>,
    element: PhantomData<T>,
}

pub fn gather(machine: &Machine, request: &Request<'_>, axis: usize) -> Option<Box<dyn Kernel>> {
    let size = request.results[0].dtype.size();
    with_number!(request.operands[1].layout.dtype, I => with_bits!(size, T => {
        let selection = Selection::new(machine, request, axis, SHARED_ELEMENTS);
        Some(Box::new(Gather::<I, T> { selection, element: PhantomData }) as Box<dyn Kernel>)
    }), I32 i32, I64 i64)
}

impl<I: Index, T: Pod + Send + Sync> Kernel for Gather<I, T> {
    fn chunks(&self) -> usize {
        self.selection.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let data = call.input::<T>(0);
        let output = call.outputs[0];
        self.selection.share(call, SHARED_ELEMENTS, |indices, numbers| {
            self.selection.for_each_run(indices, numbers, |run| {
                // SAFETY: the result has an element for each index, and no other chunk has these indices.
                run.gather(data, unsafe { output.elements_mut(run.numbers.clone()) })
            })
        })
    }
}

struct Scatter<I, T, F> {
    selection: Selection<I>,
    /// So many indices share their coordinates before the axis. Only those can select the same element.
    unit: usize,
    /// Gives an element's new value from its old one and an update.
    combine: F,
    element: PhantomData<T>,
}

pub fn scatter(
    machine: &Machine,
    request: &Request<'_>,
    axis: usize,
    reduction: Option<Reduction>,
) -> Option<Box<dyn Kernel>> {
    fn with<T: Pod + Send + Sync>(
        machine: &Machine,
        request: &Request<'_>,
        axis: usize,
        combine: impl Fn(T, T) -> T + Send + Sync + 'static,
    ) -> Option<Box<dyn Kernel>> {
        let indices = request.operands[1].layout;
        let unit = indices.shape[axis..].iter().product();
        with_number!(indices.dtype, I => {
            let selection = Selection::<I>::new(machine, request, axis, unit);
            Some(Box::new(Scatter { selection, unit, combine, element: PhantomData }) as Box<dyn Kernel>)
        }, I32 i32, I64 i64)
    }
    let indices = request.operands[1].layout;
    if indices.count() == 0 {
        return None;
    }
    let dtype = request.results[0].dtype;
    let Some(reduction) = reduction else {
        return with_bits!(dtype.size(), T => with(machine, request, axis, |_: T, update| update));
    };
    with_number!(dtype, T => match reduction {
        Reduction::Sum => with(machine, request, axis, T::plus),
        Reduction::Product => with(machine, request, axis, T::times),
        Reduction::Min => with(machine, request, axis, T::least),
        Reduction::Max => with(machine, request, axis, T::greatest),
        _ => None,
    }, F32 f32, F64 f64, I32 i32, I64 i64)
}

impl<I: Index, T: Pod + Send + Sync, F: Fn(T, T) -> T + Send + Sync> Kernel for Scatter<I, T, F> {
    fn works_in_place(&self, input: usize) -> bool {
        input == 0
    }

    fn chunks(&self) -> usize {
        self.selection.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let updates = call.input::<T>(2);
        let output = call.outputs[0];
        // SAFETY: these are the call's data and result, and no other thread has started.
        unsafe { starting_from(call.inputs[0], output, 0..output.length) };
        // SAFETY: another chunk's indices differ from these in a coordinate before the axis, and so do its elements.
        let targets = |elements: Range<usize>| unsafe { output.elements_mut::<T>(elements) };
        self.selection.share(call, self.unit, |indices, numbers| {
            self.selection.for_each_run(indices, numbers, move |run| {
                let updates = &updates[run.numbers.clone()];
                let Some(elements) = run.contiguous() else {
                    return run.for_each(|along, element| {
                        // SAFETY: the position was in range, so the element is in the result. No other chunk selects it.
                        let target = unsafe { &mut *output.pointer::<T>().add(element) };
                        *target = (self.combine)(*target, updates[along]);
                    });
                };
                for (target, &update) in targets(elements).iter_mut().zip(updates) {
                    *target = (self.combine)(*target, update);
                }
                None
            })
        })
    }
}
