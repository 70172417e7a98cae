//! Finds integers in an ascending table.
//!
//! A binary search waits for one load after another. So several go in step, with no branch that depends on the data.

use std::hint::select_unpredictable;

use oarlock_ir::DType;

use crate::tuned::walk::{SHARED_ELEMENTS, share_by};
use crate::{Call, Error, Kernel, Machine, Request};

/// The searches that go in step.
const ABREAST: usize = 16;

struct Lookup {
    chunks: usize,
}

/// The lookup, if each row is one integer and the table is not empty.
pub fn prepare(machine: &Machine, request: &Request<'_>) -> Option<Box<dyn Kernel>> {
    let table = request.operands[1].layout;
    let (DType::I64, &[entries @ (1..), 1]) = (table.dtype, &table.shape[..]) else { return None };
    let count = request.results[0].count();
    // Each halving takes about a nanosecond.
    let chunks = machine.chunks(count.div_ceil(SHARED_ELEMENTS), count * (entries.ilog2() as usize + 1));
    Some(Box::new(Lookup { chunks }))
}

fn search(table: &[i64], keys: &[i64], positions: &mut [i64]) {
    // A key that is in the table lies among the `left` entries from its start on.
    let mut starts = [0; ABREAST];
    let mut left = table.len();
    while left > 1 {
        let half = left / 2;
        for (start, &key) in starts.iter_mut().zip(keys) {
            *start = select_unpredictable(table[*start + half] <= key, *start + half, *start);
        }
        left -= half;
    }
    for ((position, start), &key) in positions.iter_mut().zip(starts).zip(keys) {
        *position = select_unpredictable(table[start] == key, start as i64, -1);
    }
}

impl Kernel for Lookup {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let [keys, table] = [0, 1].map(|operand| call.input::<i64>(operand));
        let output = call.outputs[0];
        call.crew.parallel_for(self.chunks, |chunk, _| {
            let numbers = share_by(keys.len(), SHARED_ELEMENTS, chunk, self.chunks);
            // SAFETY: each chunk has its own part of the result.
            let positions = unsafe { output.elements_mut::<i64>(numbers.clone()) };
            for (keys, positions) in keys[numbers].chunks(ABREAST).zip(positions.chunks_mut(ABREAST)) {
                search(table, keys, positions);
            }
        });
        Ok(())
    }
}
