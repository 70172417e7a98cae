//! How many rows a cache has room for.

use super::Planner;

/// Where untouched pages are free, a cache has room for at least this many rows, so that a short text makes one plan.
const LEAST_CAPACITY: usize = 256;
/// That holds unless those rows would take more than this. Both numbers are judgements.
const MOST_BYTES_OF_LEAST_CAPACITY: usize = 16 << 20;

/// What a run says of the memory in which an append's result will lie. A plan is made for one.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Capacity {
    /// It has no rows to spare.
    Exact,
    /// It has so many rows, which are enough.
    Given(usize),
    /// It has so many rows, and [grows](Planner::capacity_for) if that is too few.
    Growing(usize),
}

impl Planner {
    /// The capacity of a cache that has room for `capacity` rows now, once it has this shape and element size.
    ///
    /// Each growth costs a copy and a plan, so it is by a share of the length. Spare rows cost the host only addresses, so there
    /// it is to a power of two with a quarter to spare. On a device or under a limit they count, and it is by an eighth.
    pub fn capacity_for(&self, capacity: usize, shape: &[usize], axis: usize, element_bytes: usize) -> usize {
        let length = shape[axis];
        if length <= capacity {
            return capacity;
        }
        if self.hardware.accelerator.is_some() || self.options.memory_limit.is_some() {
            return length + length / 8;
        }
        let bytes_a_row = shape.iter().product::<usize>() / length * element_bytes;
        let least = if bytes_a_row <= MOST_BYTES_OF_LEAST_CAPACITY / LEAST_CAPACITY { LEAST_CAPACITY } else { 0 };
        (length + length / 4).next_power_of_two().max(least)
    }
}
