//! Writes one line of a result along an axis, while other threads write the lines between its elements.

use bytemuck::Pod;

use crate::Bytes;

/// Every `step`th item of a result, from some byte on.
pub struct Strided {
    result: Bytes,
    start: usize,
    step: usize,
}

impl Strided {
    /// The line whose first item is `start` bytes into the result.
    ///
    /// # Safety
    /// The range must be a result of the call in hand. Nothing else may use the items that are written through this.
    pub unsafe fn new(result: Bytes, start: usize, step: usize) -> Self {
        Self { result, start, step }
    }

    /// Writes the line's items from number `first` on.
    #[inline]
    pub fn write<T: Pod>(&mut self, first: usize, items: &[T]) {
        let run = if self.step == 1 { items.len().max(1) } else { 1 };
        for (number, items) in items.chunks(run).enumerate() {
            let offset = self.start + (first + number) * self.step * size_of::<T>();
            // SAFETY: `part` checks that the items lie in the result, and `new`'s caller vouches that they are ours alone.
            let slots = unsafe { self.result.part(offset, size_of_val(items)).as_slice_mut::<T>() };
            match items {
                [item] => slots[0] = *item,
                _ => slots.copy_from_slice(items),
            }
        }
    }
}
