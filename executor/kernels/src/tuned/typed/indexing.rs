//! Gathers and scatters of single elements, in which each index replaces its own coordinate along one axis.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytemuck::Pod;
use oarlock_ir::{DType, Reduction};

use super::number::{Number, with_bits, with_number};
use crate::reference::out_of_range;
use crate::tuned::walk::{Axes, SHARED_ELEMENTS, share_by};
use crate::{Call, Error, Kernel, Machine, Request};

/// The positions of the two strides of a walk.
const INDICES: usize = 0;
const DATA: usize = 1;

/// An integer type of indices.
trait Index: Pod + Into<i64> + Send + Sync {}
impl Index for i32 {}
impl Index for i64 {}

/// How indices of type `I` select elements of the data.
struct Selection<I> {
    /// The indices' axes. The data has the stride 0 along the axis that they index.
    walk: Axes<2>,
    axis: usize,
    /// The data's length and stride along that axis.
    length: usize,
    stride: usize,
    chunks: usize,
    index: PhantomData<I>,
}

impl<I: Index> Selection<I> {
    /// Threads share the indices in runs of `unit`.
    fn new(machine: &Machine, request: &Request<'_>, axis: usize, unit: usize) -> Self {
        let data = request.operands[0].layout;
        let indices = request.operands[1].layout;
        let mut data_strides = data.strides.clone();
        data_strides[axis] = 0;
        Self {
            walk: Axes::over(&indices.shape, &[&indices.strides, &data_strides]),
            axis,
            length: data.shape[axis],
            stride: data.strides[axis],
            // An index takes about a nanosecond.
            chunks: machine.chunks(indices.count().div_ceil(unit), indices.count()),
            index: PhantomData,
        }
    }

    /// Calls `visit` with the number of each index in a range, and that of the element which it selects. It stops at the
    /// first index that is out of range, and gives that one's number.
    #[inline(always)]
    fn for_each(&self, indices: &[I], numbers: Range<usize>, mut visit: impl FnMut(usize, usize)) -> Option<usize> {
        let step = self.walk.inner_strides()[DATA] as usize;
        let mut first_bad = None;
        self.walk.for_each_run(numbers, |offsets, count| {
            if first_bad.is_some() {
                return;
            }
            let first = offsets[INDICES] as usize;
            for (along, &index) in indices[first..][..count].iter().enumerate() {
                let index: i64 = index.into();
                let position = (if index < 0 { index + self.length as i64 } else { index }) as u64;
                if position >= self.length as u64 {
                    first_bad = Some(first + along);
                    return;
                }
                visit(first + along, offsets[DATA] as usize + along * step + position as usize * self.stride);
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
        let first_bad = AtomicUsize::new(indices.len());
        call.crew.parallel_for(self.chunks, |chunk, _| {
            if let Some(number) = work(indices, share_by(indices.len(), unit, chunk, self.chunks)) {
                first_bad.fetch_min(number, Ordering::Relaxed);
            }
        });
        match indices.get(first_bad.into_inner()) {
            Some(&index) => Err(out_of_range(DType::I64, index.into(), self.axis, self.length)),
            None => Ok(()),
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
            // SAFETY: the result has an element for each index, and no other chunk has these indices.
            let results = unsafe { output.elements_mut::<T>(numbers.clone()) };
            let first = numbers.start;
            self.selection.for_each(indices, numbers, |number, element| results[number - first] = data[element])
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
    if indices.count() == 0 || indices.shape != request.operands[2].layout.shape {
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
    fn chunks(&self) -> usize {
        self.selection.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        call.output::<T>(0).copy_from_slice(call.input(0));
        let updates = call.input::<T>(2);
        let output = call.outputs[0];
        self.selection.share(call, self.unit, |indices, numbers| {
            self.selection.for_each(indices, numbers, |number, element| {
                // SAFETY: another chunk's indices differ from these in a coordinate before the axis, and so do its elements.
                let target = unsafe { &mut output.elements_mut::<T>(element..element + 1)[0] };
                *target = (self.combine)(*target, updates[number]);
            })
        })
    }
}
