//! Resizes that pick the nearest element, of any type.
//!
//! A *row* of the result lies along the last axis that changes. It is picked from one row of the input by a table, or
//! copied from the row before it if that repeats the same.

use oarlock_ir::{Coordinates, Resize};

use super::copy::pick;
use super::walk::share;
use crate::reference::resize::changed_axes;
use crate::{Call, Error, Kernel, Machine, Request};

/// A plan holds its tables outside the memory limit, so larger ones are left to the reference kernel and its scratch space.
const MOST_ENTRIES: usize = 1 << 20;

/// An axis before the rows.
struct Level {
    /// Its length in the result.
    length: usize,
    /// Its stride in the input, in bytes.
    stride: usize,
    /// The position in the input of each in the result, unless they are the same.
    table: Option<Vec<usize>>,
}

struct Nearest {
    levels: Vec<Level>,
    rows: usize,
    /// The slice of an input's row that each of a result's row is.
    columns: Vec<usize>,
    slice_bytes: usize,
    chunks: usize,
}

/// The resize, unless only the reference kernel can do it.
pub fn prepare(machine: &Machine, request: &Request<'_>, resize: &Resize) -> Option<Box<dyn Kernel>> {
    const BYTES_A_NANOSECOND: usize = 10;
    let x = request.operands[0].layout;
    let result = &request.results[0];
    let axes = changed_axes(request, resize).ok()?;
    let is_too_long = axes.iter().any(|axis| axis.stretch.output > MOST_ENTRIES);
    if resize.coordinates == Coordinates::TfCropAndResize || is_too_long {
        return None;
    }
    let (last, outer) = axes.split_last()?;
    let level = |(&length, &stride): (&usize, &usize)| Level { length, stride: stride * x.dtype.size(), table: None };
    let mut levels: Vec<Level> = result.shape.iter().zip(&x.strides).take(last.number).map(level).collect();
    for axis in outer {
        levels[axis.number].table = Some(axis.nearest(resize.rounding).ok()?.collect());
    }
    let rows = result.shape[..last.number].iter().product();
    Some(Box::new(Nearest {
        levels,
        rows,
        columns: last.nearest(resize.rounding).ok()?.collect(),
        slice_bytes: x.strides[last.number] * x.dtype.size(),
        chunks: machine.chunks(rows, result.extent() / BYTES_A_NANOSECOND),
    }))
}

impl Nearest {
    /// Where the row of the input starts that one of the result repeats.
    fn source(&self, mut row: usize) -> usize {
        let mut start = 0;
        for Level { length, stride, table } in self.levels.iter().rev() {
            start += table.as_ref().map_or(row % length, |table| table[row % length]) * stride;
            row /= length;
        }
        start
    }
}

impl Kernel for Nearest {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let x = call.input::<u8>(0);
        let output = call.outputs[0];
        let row_bytes = self.columns.len() * self.slice_bytes;
        call.crew.parallel_for(self.chunks, |chunk, _| {
            let rows = share(self.rows, chunk, self.chunks);
            // SAFETY: each chunk has its own rows of the result.
            let target: &mut [u8] = unsafe { output.elements_mut(rows.start * row_bytes..rows.end * row_bytes) };
            let mut previous = None;
            for (row, at) in rows.zip((0..).step_by(row_bytes)) {
                let start = self.source(row);
                if previous.replace(start) == Some(start) {
                    target.copy_within(at - row_bytes..at, at);
                } else {
                    pick(&mut target[at..at + row_bytes], &x[start..], self.slice_bytes, &self.columns);
                }
            }
        });
        Ok(())
    }
}
