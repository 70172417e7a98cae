//! A gather by bytes from a table of 256 bytes, which is how any activation of a quantised network runs.

use super::walk::{SHARED_ELEMENTS, share_by};
use crate::{Call, Error, Kernel, Machine, Request};

const ENTRIES: usize = 256;

struct ByteTable {
    chunks: usize,
}

/// The kernel of a gather, if it is of this kind. No index can then be out of range.
pub fn prepare(machine: &Machine, request: &Request<'_>) -> Option<Box<dyn Kernel>> {
    const ELEMENTS_A_NANOSECOND: usize = 3;
    let [table, indices] = [0, 1].map(|operand| request.operands[operand].layout);
    if table.shape[..] != [ENTRIES] || table.dtype.size() != 1 || !indices.dtype.is_byte() {
        return None;
    }
    Some(Box::new(ByteTable { chunks: machine.chunks(indices.count(), indices.count() / ELEMENTS_A_NANOSECOND) }))
}

impl Kernel for ByteTable {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let table: &[u8; ENTRIES] = call.input(0).try_into().expect("the table has an entry for each byte");
        let indices = call.input::<u8>(1);
        let result = call.outputs[0];
        call.crew.parallel_for(self.chunks, |chunk, _| {
            let part = share_by(indices.len(), SHARED_ELEMENTS, chunk, self.chunks);
            // SAFETY: each chunk has its own part of the result.
            let target = unsafe { result.elements_mut::<u8>(part.clone()) };
            // Eight at a time take one load and one store besides their entries.
            let (words, rest) = target.as_chunks_mut::<8>();
            let (index_words, index_rest) = indices[part].as_chunks::<8>();
            for (word, &indices) in words.iter_mut().zip(index_words) {
                let indices = u64::from_le_bytes(indices);
                let entry = |byte: u32| u64::from(table[usize::from((indices >> (8 * byte)) as u8)]) << (8 * byte);
                *word = (0..8).map(entry).fold(0, |word, entry| word | entry).to_le_bytes();
            }
            for (slot, &index) in rest.iter_mut().zip(index_rest) {
                *slot = table[usize::from(index)];
            }
        });
        Ok(())
    }
}
