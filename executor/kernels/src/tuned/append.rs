//! Writes new rows into a cache: where that lies, or into a copy of it.
//!
//! Where the rows go is known only when the kernel runs. So one strided copy is prepared for the rows that share a position,
//! and is run once for each position, on memory that starts there.

use oarlock_ir::geometry::{self, Appending};

use super::copy::{Part, copy};
use crate::{Bytes, Call, Error, InPlaceAppend, Kernel, Layout, Machine, Request};

/// Prepares an `append` to a cache that is in its result's place already.
pub fn append_in_place(machine: &Machine, append: &InPlaceAppend<'_>) -> Box<dyn Kernel> {
    let &InPlaceAppend { cache, rows, positions, axis, ends } = append;
    let length = cache.shape[axis];
    let appending = Appending { held: length, rows: rows.shape[axis], length, ends };
    Box::new(RowWriter::new(machine, cache, rows, positions, axis, appending))
}

pub fn prepare(machine: &Machine, request: &Request<'_>, axis: i64, ends: bool) -> Option<Box<dyn Kernel>> {
    let [cache, rows, positions] = [0, 1, 2].map(|operand| request.operands[operand].layout);
    let result = &request.results[0];
    let axis = geometry::index(axis, result.rank())?;
    let appending = Appending { held: cache.shape[axis], rows: rows.shape[axis], length: result.shape[axis], ends };
    Some(Box::new(Appender {
        old_rows: copy(machine, [Part { input: 0, source: cache.into(), offset: 0 }], result),
        new_rows: RowWriter::new(machine, result, rows, positions.count(), axis, appending),
    }))
}

struct RowWriter {
    /// Copies the rows of one position.
    copy: Box<dyn Kernel>,
    appending: Appending,
    /// The bytes from one position's entry to the next one's, among the new rows and in the cache.
    source_stride: usize,
    target_stride: usize,
    /// The bytes from one row of the cache to the next.
    row_bytes: usize,
}

impl RowWriter {
    fn new(
        machine: &Machine,
        cache: &Layout,
        rows: &Layout,
        positions: usize,
        axis: usize,
        appending: Appending,
    ) -> Self {
        let width = cache.dtype.size();
        let mut together = rows.clone();
        if positions > 1 {
            together.shape[0] = 1;
        }
        Self {
            copy: copy(machine, [Part { input: 0, source: (&together).into(), offset: 0 }], cache),
            appending,
            source_stride: rows.strides[0] * width,
            target_stride: cache.strides[0] * width,
            row_bytes: cache.strides[axis] * width,
        }
    }

    /// The call's input `rows` holds the new rows, and the next one their positions.
    fn write(&self, call: &Call<'_>, rows: usize) -> Result<(), Error> {
        let from = |bytes: Bytes, offset: usize| bytes.part(offset, bytes.length - offset);
        for (entry, &position) in call.input::<i64>(rows + 1).iter().enumerate() {
            let written = self.appending.written(position)?;
            if written.is_empty() {
                continue;
            }
            let source = [from(call.inputs[rows], entry * self.source_stride)];
            let target = [from(call.outputs[0], entry * self.target_stride + written.start * self.row_bytes)];
            // SAFETY: both ranges start at this entry's rows, and `written` has shown that those end within the cache.
            self.copy.run(&unsafe { call.on(&source, &target, Bytes::EMPTY) })?;
        }
        Ok(())
    }
}

impl Kernel for RowWriter {
    fn chunks(&self) -> usize {
        self.copy.chunks()
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        self.write(call, 0)
    }
}

struct Appender {
    old_rows: Box<dyn Kernel>,
    new_rows: RowWriter,
}

impl Kernel for Appender {
    fn works_in_place(&self, input: usize) -> bool {
        input == 0
    }

    fn chunks(&self) -> usize {
        self.old_rows.chunks().max(self.new_rows.chunks())
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        if call.inputs[0].start != call.outputs[0].start {
            self.old_rows.run(call)?;
        }
        self.new_rows.write(call, 1)?;

        let RowWriter { appending, row_bytes, .. } = self.new_rows;
        let positions = call.input::<i64>(2);
        let result = call.output::<u8>(0);
        let entry_bytes = result.len() / positions.len();
        for (entry, &position) in result.chunks_exact_mut(entry_bytes).zip(positions) {
            let cleared = appending.cleared(&appending.written(position)?);
            for series in entry.chunks_exact_mut(appending.length * row_bytes) {
                series[cleared.start * row_bytes..].fill(0);
            }
        }
        Ok(())
    }
}
