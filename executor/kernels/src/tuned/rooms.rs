//! Scratch space of which each thread has a copy of its own, its *room*.

use super::simd::LINE_BYTES;
use crate::{Bytes, Machine};

/// No memory holds an area of this size. Capping sizes here keeps their sums from overflowing, and planning then refuses
/// the kernel for its scratch space.
const MOST_FLOATS: usize = usize::MAX >> 8;

/// The rooms of one kernel, each made of `N` areas that start on a cache line.
#[derive(Clone, Copy, Debug)]
pub struct Rooms<const N: usize> {
    area_bytes: [usize; N],
    count: usize,
}

impl<const N: usize> Rooms<N> {
    /// Rooms for a loop of so many chunks, with areas that hold so many `f32`.
    pub fn new(machine: &Machine, chunks: usize, floats: [usize; N]) -> Self {
        let bytes = |floats: usize| (floats.min(MOST_FLOATS) * size_of::<f32>()).next_multiple_of(LINE_BYTES);
        Self { area_bytes: floats.map(bytes), count: machine.members(chunks) }
    }

    fn room_bytes(&self) -> usize {
        self.area_bytes.iter().sum()
    }

    /// The scratch space that all rooms take.
    pub fn bytes(&self) -> usize {
        self.room_bytes().saturating_mul(self.count)
    }

    /// The areas of one member of the team. A loop of one chunk has one room, whichever member runs it.
    #[inline]
    pub fn areas(&self, scratch: Bytes, member: usize) -> [Bytes; N] {
        let room = if self.count == 1 { 0 } else { member };
        scratch.part(room * self.room_bytes(), self.room_bytes()).split(self.area_bytes)
    }
}
