//! Sets of lanes, each in one word.

/// Bit `i` stands for lane `i`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LaneSet(u64);

impl LaneSet {
    /// No set holds a lane from this number on.
    pub(crate) const CAPACITY: usize = u64::BITS as usize;
    pub(crate) const EMPTY: Self = Self(0);

    /// The lanes `0..count`, where the count is from 1 to the capacity.
    pub(crate) fn below(count: usize) -> Self {
        Self(u64::MAX >> (Self::CAPACITY - count))
    }

    /// This set and one more lane. A lane beyond the capacity is left out.
    pub(crate) fn with(self, lane: usize) -> Self {
        if lane < Self::CAPACITY { Self(self.0 | 1 << lane) } else { self }
    }

    pub(crate) fn contains(self, lane: usize) -> bool {
        lane < Self::CAPACITY && self.0 >> lane & 1 == 1
    }

    pub(crate) fn intersection(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub(crate) fn difference(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub(crate) fn lowest(self) -> Option<usize> {
        if self == Self::EMPTY { None } else { Some(self.0.trailing_zeros() as usize) }
    }
}
