//! Many short lists in two flat arrays (compressed sparse rows), so that no buffer costs an allocation.

use std::ops::Index;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Lists<T> {
    /// List `i` is `items[bounds[i]..bounds[i + 1]]`. Callers have checked that the items can be counted in 32 bits.
    bounds: Vec<u32>,
    items: Vec<T>,
}

impl<T: Copy + Default> Lists<T> {
    pub(crate) fn with_capacity(lists: usize, items: usize) -> Self {
        let mut bounds = Vec::with_capacity(lists + 1);
        bounds.push(0);
        Self { bounds, items: Vec::with_capacity(items) }
    }

    /// Groups `(list, item)` pairs by list, keeping their order within a list.
    pub(crate) fn group(lists: usize, pairs: impl Iterator<Item = (usize, T)> + Clone) -> Self {
        // Counting two slots ahead leaves each list's cursor where the next list's bound belongs.
        let mut bounds = vec![0_u32; lists + 2];
        pairs.clone().for_each(|(list, _)| bounds[list + 2] += 1);
        for list in 2..bounds.len() {
            bounds[list] += bounds[list - 1];
        }
        let mut items = vec![T::default(); bounds[lists + 1] as usize];
        pairs.for_each(|(list, item)| {
            items[bounds[list + 1] as usize] = item;
            bounds[list + 1] += 1;
        });
        bounds.pop();
        Self { bounds, items }
    }

    pub(crate) fn push(&mut self, list: impl IntoIterator<Item = T>) {
        self.items.extend(list);
        self.bounds.push(self.items.len() as u32);
    }

    pub(crate) fn list_count(&self) -> usize {
        self.bounds.len() - 1
    }

    pub(crate) fn list_mut(&mut self, list: usize) -> &mut [T] {
        &mut self.items[self.bounds[list] as usize..self.bounds[list + 1] as usize]
    }
}

impl<T> Index<usize> for Lists<T> {
    type Output = [T];

    fn index(&self, list: usize) -> &[T] {
        &self.items[self.bounds[list] as usize..self.bounds[list + 1] as usize]
    }
}
