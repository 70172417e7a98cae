//! The memory of a cache, which has room to grow along one axis, and is shared by all who hold some of its first rows.
//!
//! Whoever holds a [`Prefix`] sees so many rows of each series, and those never change under it. The buffer keeps the length
//! of every prefix. So a run may write from some row on if no one else's prefix reaches beyond that row. It makes its own
//! prefix longer in the same moment, which keeps the next run away from the rows that it writes.
//!
//! For example, a scope holds a prompt of 100 rows, and a child's run appends 5. No prefix is longer than 100, so that is done
//! in place, and the child then holds 105. A second child must copy the prompt. Once the first is gone, a third need not.

#![allow(unsafe_code)]

use std::fmt;
use std::sync::{Arc, Mutex};

use oarlock_device::{Buffer, Device, Error};
use oarlock_ir::{DType, Type};
use oarlock_kernels::{Bytes, Sizes};
use smallvec::{SmallVec, smallvec};

use super::{Charge, Rows};
use crate::base::threads::lock;

/// How a cache lies in its buffer.
#[derive(Clone, PartialEq)]
pub(crate) struct CacheLayout {
    pub dtype: DType,
    /// The shape of the whole buffer, which has the capacity along the axis.
    pub shape: Sizes,
    pub axis: usize,
    /// Whether its length may differ from run to run. Otherwise the model says in another input how much is in use.
    pub can_grow: bool,
}

impl CacheLayout {
    pub fn capacity(&self) -> usize {
        self.shape[self.axis]
    }

    pub fn byte_count(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }
}

struct CacheBuffer {
    /// No work on it is queued, other than by a run that holds a prefix.
    buffer: Buffer,
    layout: CacheLayout,
    /// The length of each prefix.
    lengths: Mutex<SmallVec<[usize; 4]>>,
    _charge: Charge,
}

/// The first rows of a cache.
pub(crate) struct Prefix {
    cache: Arc<CacheBuffer>,
    length: usize,
}

impl Prefix {
    /// The only prefix of a new buffer. Its rows are for its holder to write, before anyone else sees them.
    pub fn new(buffer: Buffer, charge: Charge, layout: CacheLayout, length: usize) -> Self {
        assert!(length <= layout.capacity() && layout.byte_count() <= buffer.len(), "the buffer is too small");
        let lengths = Mutex::new(smallvec![length]);
        Self { cache: Arc::new(CacheBuffer { buffer, layout, lengths, _charge: charge }), length }
    }

    pub fn layout(&self) -> &CacheLayout {
        &self.cache.layout
    }

    pub fn device(&self) -> &Device {
        self.cache.buffer.device()
    }

    pub fn length(&self) -> usize {
        self.length
    }

    /// The shape of the tensor that it is.
    pub fn shape(&self) -> Sizes {
        let mut shape = self.layout().shape.clone();
        shape[self.layout().axis] = self.length;
        shape
    }

    /// The whole buffer, of which only this prefix's rows are sure not to change.
    pub fn bytes(&self) -> Bytes {
        let buffer = &self.cache.buffer;
        Bytes { start: std::ptr::with_exposed_provenance_mut(buffer.address()), length: buffer.len() }
    }

    /// The rows of the whole buffer.
    pub fn rows(&self) -> Rows<'_> {
        let CacheLayout { dtype, shape, axis, .. } = self.layout();
        Rows::new(self.device(), self.bytes(), *dtype, shape, *axis)
    }

    /// Another prefix of the same buffer, with at most `length` rows.
    pub fn truncated(&self, length: usize) -> Self {
        let length = length.min(self.length);
        lock(&self.cache.lengths).push(length);
        Self { cache: self.cache.clone(), length }
    }

    /// Grows to `length` rows, and takes the right to write those from `first_row` on. It fails, changing nothing, if more
    /// than `allowed` prefixes have that row. The caller answers for those that it allows, of which this may be one.
    #[must_use]
    pub fn claim(&mut self, first_row: usize, length: usize, allowed: usize) -> bool {
        assert!((self.length..=self.layout().capacity()).contains(&length), "the length does not fit");
        let mut lengths = lock(&self.cache.lengths);
        if lengths.iter().filter(|&&other| other > first_row).count() > allowed {
            return false;
        }
        *lengths.iter_mut().find(|own| **own == self.length).expect("every prefix is listed") = length;
        self.length = length;
        true
    }

    /// A dense copy on the host.
    pub fn gather(&self) -> Result<Buffer, Error> {
        let CacheLayout { dtype, axis, .. } = *self.layout();
        let shape = self.shape();
        let mut buffer = Device::host().allocate(shape.iter().product::<usize>() * dtype.size())?;
        let bytes = Bytes::of_mut(buffer.host_bytes_mut().unwrap_or_default());
        let target = Rows::new(Device::host(), bytes, dtype, &shape, axis);
        let stream = self.device().create_stream()?;
        // SAFETY: the target is a new buffer, and no one writes the rows of a prefix.
        unsafe { target.copy_from(&self.rows(), self.length, &stream) }?;
        Ok(buffer)
    }
}

impl Clone for Prefix {
    fn clone(&self) -> Self {
        self.truncated(self.length)
    }
}

impl Drop for Prefix {
    fn drop(&mut self) {
        let mut lengths = lock(&self.cache.lengths);
        if let Some(own) = lengths.iter().position(|&length| length == self.length) {
            lengths.swap_remove(own);
        }
    }
}

impl fmt::Debug for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ty = Type::fixed(self.layout().dtype, &self.shape());
        write!(f, "Cache({ty} on {}, with room for {})", self.device().place(), self.layout().capacity())
    }
}
