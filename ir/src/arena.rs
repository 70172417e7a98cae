//! Where a program keeps its values, instructions and regions, and how an id is known to be its own.
//!
//! An id is a slot's index and a *stamp*. Each builder and each editor takes a stamp that no other has had, and marks the
//! slots that it fills with it. A look-up compares stamps, so it tells an id of another program from one's own at the cost of
//! one comparison. A clone has its original's slots and stamps, so ids hold in both. Whatever is added to either later is
//! added by another editor, under another stamp, and means nothing in the other.
//!
//! Ids are `slotmap` keys with the stamp as their version, so they take eight bytes and work in its secondary maps.

use std::marker::PhantomData;
use std::ops::{Index, IndexMut};
use std::sync::atomic::{AtomicU32, Ordering};

use slotmap::{Key, KeyData};

/// The mark of one builder or editor. It is odd, as a key's version must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp(u32);

impl Stamp {
    /// A stamp that differs from the 2^31 before it in this process.
    pub fn fresh() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        Self(NEXT.fetch_add(2, Ordering::Relaxed))
    }

    pub fn of(id: impl Key) -> Self {
        Self((id.data().as_ffi() >> 32) as u32)
    }
}

fn index_of(id: impl Key) -> usize {
    id.data().as_ffi() as u32 as usize
}

fn id_at<K: Key>(index: usize, stamp: Stamp) -> K {
    let index = u32::try_from(index).expect("memory runs out before ids do");
    KeyData::from_ffi(u64::from(stamp.0) << 32 | u64::from(index)).into()
}

#[derive(Clone, Debug)]
struct Slot<T> {
    stamp: Stamp,
    /// `None` once it has been removed.
    item: Option<T>,
}

/// Items in the order in which they were added. A slot is used again only after [`trim`](Self::trim).
#[derive(Clone, Debug)]
pub(crate) struct Arena<K, T> {
    slots: Vec<Slot<T>>,
    length: usize,
    key: PhantomData<K>,
}

impl<K: Key, T> Arena<K, T> {
    pub fn new() -> Self {
        Self { slots: Vec::new(), length: 0, key: PhantomData }
    }

    pub fn len(&self) -> usize {
        self.length
    }

    /// How many slots there are, empty ones included.
    pub fn slot_count(&self) -> usize {
        self.slots.len()
    }

    /// The id that the next item will get.
    pub fn next_id(&self, stamp: Stamp) -> K {
        id_at(self.slots.len(), stamp)
    }

    pub fn insert(&mut self, stamp: Stamp, item: T) -> K {
        let id = self.next_id(stamp);
        self.slots.push(Slot { stamp, item: Some(item) });
        self.length += 1;
        id
    }

    pub fn get(&self, id: K) -> Option<&T> {
        self.slots.get(index_of(id)).filter(|slot| slot.stamp == Stamp::of(id))?.item.as_ref()
    }

    fn slot_mut(&mut self, id: K) -> Option<&mut Slot<T>> {
        self.slots.get_mut(index_of(id)).filter(|slot| slot.stamp == Stamp::of(id))
    }

    #[track_caller]
    pub fn remove(&mut self, id: K) -> T {
        let Some(item) = self.slot_mut(id).and_then(|slot| slot.item.take()) else { missing(id) };
        self.length -= 1;
        item
    }

    /// Gives up the empty slots at the end, but keeps at least `least` slots. What is added next needs a fresh stamp.
    pub fn trim(&mut self, least: usize) {
        while self.slots.len() > least && self.slots.last().is_some_and(|slot| slot.item.is_none()) {
            self.slots.pop();
        }
    }

    /// The ids of the items in the slots from `first` on.
    pub fn ids_from(&self, first: usize) -> Vec<K> {
        let slots = self.slots.iter().enumerate().skip(first);
        slots.filter(|(_, slot)| slot.item.is_some()).map(|(index, slot)| id_at(index, slot.stamp)).collect()
    }

    pub fn values(&self) -> impl ExactSizeIterator<Item = &T> {
        let mut items = self.slots.iter().filter_map(|slot| slot.item.as_ref());
        (0..self.length).map(move |_| items.next().expect("the length counts the items"))
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().filter_map(|slot| slot.item.as_mut())
    }
}

#[cold]
#[track_caller]
fn missing(id: impl Key) -> ! {
    panic!("{id:?} belongs to another program, or has been erased")
}

impl<K: Key, T> Index<K> for Arena<K, T> {
    type Output = T;

    #[track_caller]
    fn index(&self, id: K) -> &T {
        let Some(item) = self.get(id) else { missing(id) };
        item
    }
}

impl<K: Key, T> IndexMut<K> for Arena<K, T> {
    #[track_caller]
    fn index_mut(&mut self, id: K) -> &mut T {
        let Some(item) = self.slot_mut(id).and_then(|slot| slot.item.as_mut()) else { missing(id) };
        item
    }
}

#[cfg(test)]
mod tests {
    use slotmap::SecondaryMap;

    use super::*;
    use crate::ValueId;

    /// `slotmap` does not promise how a key's bits are laid out, so this holds it to the layout that ids rely on.
    #[test]
    fn an_id_is_a_key_whose_version_is_the_stamp() {
        let stamp = Stamp::fresh();
        let id: ValueId = id_at(3, stamp);
        assert_eq!((index_of(id), Stamp::of(id)), (3, stamp));
        assert_eq!(format!("{:?}", id.data()), format!("3v{}", stamp.0));

        let map = SecondaryMap::from_iter([(id, ())]);
        assert!(map.contains_key(id) && !map.contains_key(id_at(3, Stamp::fresh())));
    }
}
