//! The tensors in sequences, which frames and other sequences share, and which never change.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::Error;
use crate::front::tensor::Shaped;
use crate::hardware::{PerSide, Side};
use crate::run::frame::Shared;
use crate::run::{FrameValue, Run};

/// The bytes that a run's items have given back, and that it still counts as its own. Nothing but a reference count knows
/// when an item goes, so items report here.
pub(crate) type FreedBytes = Arc<PerSide<AtomicUsize>>;

pub(crate) struct Item {
    /// It owns its elements, is a part of another item, or borrows what outlives the run.
    pub value: FrameValue,
    freed: FreedBytes,
}

impl Drop for Item {
    fn drop(&mut self) {
        for side in Side::BOTH {
            self.freed[side].fetch_add(self.value.owned_bytes(side), Ordering::Relaxed);
        }
    }
}

impl Item {
    /// A value for a frame, which keeps the item alive.
    pub fn lend(self: &Arc<Self>) -> FrameValue {
        self.value.borrowed().sharing(Shared::Item(self.clone()))
    }

    /// An item of the elements from an offset in bytes on, which keeps all of this one alive.
    pub fn part(self: &Arc<Self>, offset: usize, shaped: Shaped) -> Arc<Self> {
        let value = self.value.part(offset, shaped).sharing(Shared::Item(self.clone()));
        Arc::new(Self { value, freed: self.freed.clone() })
    }
}

impl Run<'_> {
    /// Makes a tensor an item. Its elements are copied only if it borrows them from a frame.
    pub(super) fn make_item(&mut self, mut value: FrameValue) -> Result<Arc<Item>, Error> {
        if let Some(Shared::Item(item)) = value.shared() {
            let item = item.clone();
            self.release(Some(value));
            return Ok(item);
        }
        if !value.make_independent() {
            if value.outlives_the_run() {
                value.drop_copy(Side::Device);
            } else {
                value = self.duplicate(&value)?;
            }
        }
        Ok(Arc::new(Item { value, freed: self.freed_bytes.get_or_insert_default().clone() }))
    }

    /// Stops counting the bytes of the items that have gone.
    pub(in crate::run) fn count_freed_items(&mut self) {
        let Some(freed) = &self.freed_bytes else { return };
        for side in Side::BOTH {
            self.owned_bytes[side] -= freed[side].swap(0, Ordering::Relaxed);
        }
    }
}
