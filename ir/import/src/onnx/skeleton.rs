//! Reads a model without its weights: each large run of elements is replaced by a note of where it lies in the file.

use std::ops::Range;

use bytes::Bytes;
use oarlock_ir::WeightFile;
use prost::Message;

use super::proto::{StoredProto, TensorProto};
use super::wire::{Splice, edit_tensors, take_field};
use crate::error::Result;
use crate::files::Reader;

/// The tags of the fields of `TensorProto` that hold elements as they are in memory.
pub const FLOAT_DATA: u32 = 4;
pub const RAW_DATA: u32 = 9;
pub const DOUBLE_DATA: u32 = 10;

/// A tensor of up to this many bytes is read with the structure around it, which is cheaper than asking for it later.
const FEW_BYTES: u64 = 1024;

/// The encoding of the model in this file, in which each large tensor has the field `stored` in place of its elements.
pub fn read(file: &WeightFile) -> Result<Bytes> {
    let splice = edit_tensors(file, FEW_BYTES, leave_elements)?;
    let length = usize::try_from(splice.length()).unwrap_or(usize::MAX);
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(length).map_err(|_| oarlock_ir::Error::OutOfMemory(length))?;
    splice.write_to(file, &mut bytes)?;
    Ok(bytes.into())
}

fn leave_elements(reader: &mut Reader, tensor: Range<u64>) -> Result<Splice> {
    let mut runs = Vec::new();
    let mut rest = tensor.clone();
    while runs.len() < 2
        && let Some(field) = take_field(reader, &mut rest)?
    {
        let is_empty = field.content.as_ref().is_some_and(Range::is_empty);
        if matches!(field.tag, FLOAT_DATA | RAW_DATA | DOUBLE_DATA) && !is_empty {
            runs.push(field);
        }
    }
    let mut splice = Splice::default();
    // Elements that come in several runs have to be joined, and so read.
    if let [only] = &runs[..]
        && let Some(content) = &only.content
    {
        let stored = StoredProto { tag: only.tag, start: content.start, end: content.end };
        splice.push_kept(tensor.start..only.whole.start);
        splice.push_kept(only.whole.end..tensor.end);
        splice.push_new(TensorProto { stored: Some(stored), ..TensorProto::default() }.encode_to_vec());
    } else {
        splice.push_kept(tensor);
    }
    Ok(splice)
}
