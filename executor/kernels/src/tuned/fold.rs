//! Puts windows back into an image, a row of windows at a time.
//!
//! Threads share the planes. For one tap, the windows along the last axis land on evenly spaced elements of one row of the
//! image, so they are added in one loop with no test in it.

use std::marker::PhantomData;
use std::ops::Range;

use oarlock_ir::geometry::Sweep;
use oarlock_ir::{DType, Window};

use super::typed::series::Real;
use super::walk::share;
use crate::reference::fold::{landing, sweeps};
use crate::{Call, Error, Kernel, Machine, Request};

struct Fold<T> {
    /// The axes before the last two. Each position along them is a *sheet*.
    outer: Vec<Sweep>,
    down: Sweep,
    across: Sweep,
    planes: usize,
    /// The elements of one plane of the result, and of the columns that make it.
    area: usize,
    column_area: usize,
    chunks: usize,
    element: PhantomData<T>,
}

pub fn prepare(machine: &Machine, request: &Request<'_>, window: &Window) -> Option<Box<dyn Kernel>> {
    match request.results[0].dtype {
        DType::F32 => Some(Box::new(Fold::<f32>::new(machine, request, window)?)),
        DType::F64 => Some(Box::new(Fold::<f64>::new(machine, request, window)?)),
        _ => None,
    }
}

impl<T: Real> Fold<T> {
    fn new(machine: &Machine, request: &Request<'_>, window: &Window) -> Option<Self> {
        const ELEMENTS_A_NANOSECOND: usize = 4;
        let mut outer = sweeps(request, window).ok()?;
        let across = outer.pop()?;
        let down = outer.pop().unwrap_or(Sweep::UNIT);
        let result = &request.results[0];
        let planes = result.shape[0] * result.shape[1];
        let given = request.operands[0].layout.count();
        let chunks = machine.chunks(planes, (given + result.count()) / ELEMENTS_A_NANOSECOND);
        let area = result.count() / planes;
        Some(Self { outer, down, across, planes, area, column_area: given / planes, chunks, element: PhantomData })
    }

    fn fold_plane(&self, columns: &[T], image: &mut [T]) {
        let Self { down, across, .. } = self;
        image.fill(T::ZERO);
        if columns.is_empty() {
            return;
        }
        let sheet_windows = down.output * across.output;
        let sheets: usize = self.outer.iter().map(|sweep| sweep.output).product();
        for (number, windows) in columns.chunks_exact(sheet_windows).enumerate() {
            let tap = number / sheets;
            let Some(sheet) = landing(&self.outer, number % sheets, tap / across.taps / down.taps) else { continue };
            let (rows, first_row) = inside(down, tap / across.taps % down.taps);
            let (used, first_column) = inside(across, tap % across.taps);
            if used.is_empty() {
                continue;
            }
            for (step, row) in rows.enumerate() {
                let line = sheet * down.input + first_row + step * down.stride;
                let sums = &mut image[line * across.input + first_column..];
                let terms = &windows[row * across.output..][used.clone()];
                if across.stride == 1 {
                    add_row(&mut sums[..terms.len()], terms);
                } else {
                    sums.iter_mut().step_by(across.stride).zip(terms).for_each(|(sum, &term)| *sum = *sum + term);
                }
            }
        }
    }
}

/// The windows that have a tap in the image rather than in its padding, and the element on which the first one has it.
#[inline(always)]
fn inside(sweep: &Sweep, tap: usize) -> (Range<usize>, usize) {
    let reach = tap * sweep.dilation;
    let first = sweep.before.saturating_sub(reach).div_ceil(sweep.stride);
    let end = (sweep.input + sweep.before).saturating_sub(reach).div_ceil(sweep.stride).min(sweep.output);
    (first..end, first * sweep.stride + reach - sweep.before)
}

/// Rows are short, so they are added in groups of a fixed size. A loop that the compiler unrolls would be mostly its tail.
#[inline(always)]
fn add_row<T: Real>(sums: &mut [T], terms: &[T]) {
    const GROUP: usize = 8;
    let Some(&last_sums) = sums.last_chunk::<GROUP>() else {
        return sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum = *sum + term);
    };
    let added = |sums: [T; GROUP], terms: &[T; GROUP]| std::array::from_fn(|lane| sums[lane] + terms[lane]);
    for (sums, terms) in sums.as_chunks_mut().0.iter_mut().zip(terms.as_chunks().0) {
        *sums = added(*sums, terms);
    }
    // The last group may overlap the one before it, so it starts from the sums as they were.
    if let (Some(sums), Some(terms)) = (sums.last_chunk_mut(), terms.last_chunk()) {
        *sums = added(last_sums, terms);
    }
}

impl<T: Real> Kernel for Fold<T> {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let columns = call.input::<T>(0);
        let result = call.outputs[0];
        let plane_bytes = self.area * size_of::<T>();
        call.crew.parallel_for(self.chunks, |chunk, _| {
            for plane in share(self.planes, chunk, self.chunks) {
                // SAFETY: this is one plane of the result, and each plane is in one chunk.
                let image = unsafe { result.part(plane * plane_bytes, plane_bytes).as_slice_mut() };
                self.fold_plane(&columns[plane * self.column_area..][..self.column_area], image);
            }
        });
        Ok(())
    }
}
