//! A list whose clones share what neither has changed.
//!
//! A program may change a sequence and still use it as it was, and a branch only borrows the sequence that it appends to.
//! So a change must never copy the whole list, whoever else holds it. The list is a B-tree in which each node knows how
//! many items lie below it. A change walks one path from the root, and copies those nodes on it that are shared. A full
//! node is halved. An empty one is removed, but thin ones are not merged: a node splits only after 16 insertions into it,
//! so a million insertions make five levels at most, in whatever order they come.

use std::sync::Arc;

/// The most entries of a node. A shared node is copied whole, and each level is searched entry by entry.
const MOST_ENTRIES: usize = 32;

#[derive(Clone)]
pub(crate) struct List<T> {
    length: usize,
    node: Arc<Node<T>>,
}

#[derive(Clone)]
enum Node<T> {
    Leaf(Vec<T>),
    /// None of its children is empty, and it has at least one.
    Branch(Vec<List<T>>),
}

impl<T: Clone> List<T> {
    pub fn new() -> Self {
        Self::leaf(Vec::new())
    }

    fn leaf(items: Vec<T>) -> Self {
        Self { length: items.len(), node: Arc::new(Node::Leaf(items)) }
    }

    fn branch(children: Vec<Self>) -> Self {
        Self { length: children.iter().map(Self::len).sum(), node: Arc::new(Node::Branch(children)) }
    }

    pub fn len(&self) -> usize {
        self.length
    }

    /// The item at a position that is in range.
    pub fn get(&self, mut position: usize) -> &T {
        match &*self.node {
            Node::Leaf(items) => &items[position],
            Node::Branch(children) => children[Self::descend(children, &mut position)].get(position),
        }
    }

    /// All the items, in order.
    pub fn items(&self) -> Vec<&T> {
        let mut all = Vec::with_capacity(self.length);
        let mut waiting = vec![self];
        while let Some(list) = waiting.pop() {
            match &*list.node {
                Node::Leaf(items) => all.extend(items),
                Node::Branch(children) => waiting.extend(children.iter().rev()),
            }
        }
        all
    }

    pub fn push(&mut self, item: T) {
        self.insert(self.length, item);
    }

    /// Adds an item before a position, which may be the length.
    pub fn insert(&mut self, position: usize, item: T) {
        if let Some(second_half) = self.insert_below(position, item) {
            *self = Self::branch(vec![self.clone(), second_half]);
        }
    }

    /// Inserts an item. If that makes the node too large, it gives the half that it has split off.
    fn insert_below(&mut self, mut position: usize, item: T) -> Option<Self> {
        self.length += 1;
        let second_half = match Arc::make_mut(&mut self.node) {
            Node::Leaf(items) => {
                items.insert(position, item);
                (items.len() > MOST_ENTRIES).then(|| Self::leaf(items.split_off(MOST_ENTRIES / 2)))
            }
            Node::Branch(children) => {
                let child = Self::descend(children, &mut position);
                let sibling = children[child].insert_below(position, item)?;
                children.insert(child + 1, sibling);
                (children.len() > MOST_ENTRIES).then(|| Self::branch(children.split_off(MOST_ENTRIES / 2)))
            }
        }?;
        self.length -= second_half.length;
        Some(second_half)
    }

    /// Removes the item at a position that is in range.
    pub fn remove(&mut self, mut position: usize) {
        if self.length == 1 {
            *self = Self::new();
            return;
        }
        self.length -= 1;
        match Arc::make_mut(&mut self.node) {
            Node::Leaf(items) => drop(items.remove(position)),
            Node::Branch(children) => match Self::descend(children, &mut position) {
                child if children[child].length == 1 => drop(children.remove(child)),
                child => children[child].remove(position),
            },
        }
    }

    /// Finds the child that has a position, or the last one for the end, and makes the position count from its start.
    fn descend(children: &[Self], position: &mut usize) -> usize {
        let mut child = 0;
        while child + 1 < children.len() && *position >= children[child].length {
            *position -= children[child].length;
            child += 1;
        }
        child
    }
}

#[cfg(test)]
mod tests {
    use super::List;

    #[test]
    fn it_changes_as_a_vector_does_and_its_clones_stay_as_they_were() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut list = List::new();
        let mut vector = Vec::new();
        let mut earlier = Vec::new();
        // It grows to three levels, shrinks to nothing, and grows again.
        for step in 0..12_000 {
            let grows = vector.is_empty() || (random.u8(..10) > 0) != (3000..9000).contains(&step);
            let end = vector.len() - usize::from(!grows);
            let position = [0, end, random.usize(..=end)][random.usize(..3)];
            if grows {
                list.insert(position, step);
                vector.insert(position, step);
                assert_eq!(*list.get(position), step);
            } else {
                list.remove(position);
                vector.remove(position);
            }
            assert_eq!(list.len(), vector.len());
            if step % 97 == 0 {
                earlier.push((list.clone(), vector.clone()));
            }
        }
        for (list, vector) in earlier {
            assert!(list.items().into_iter().eq(&vector));
        }
    }
}
