//! All that a step does after its product, in one pass over the hidden units.

use oarlock_ir::Cell;

use crate::tuned::math::{sigmoid, tanh};
use crate::tuned::simd::{Simd, tiered};

/// What one step of one batch entry reads and writes.
pub struct Entry {
    pub hidden: usize,
    /// These three have `hidden` elements for each gate.
    pub inputs: *const f32,
    pub products: *const f32,
    pub bias: *const f32,
    /// These have `hidden` elements. Only an LSTM uses the memory.
    pub state: *mut f32,
    pub memory: *mut f32,
    pub output: *mut f32,
}

/// A vector's worth of an entry's hidden units, or fewer. Making one vouches that the entry is as [`advance`] demands.
#[derive(Clone, Copy)]
struct Units<'a, S> {
    s: S,
    entry: &'a Entry,
    first: usize,
    lanes: usize,
}

impl<'a, S: Simd> Units<'a, S> {
    /// # Safety
    /// The entry must be as [`advance`] demands, and `first` one of its units.
    #[inline(always)]
    unsafe fn new(s: S, entry: &'a Entry, first: usize) -> Self {
        Self { s, entry, first, lanes: S::LANES.min(entry.hidden - first) }
    }

    /// These units of one of the cell's gates, in one of the entry's vectors. A state has only gate 0.
    #[inline(always)]
    fn load(self, vector: *const f32, gate: usize) -> S::Vector {
        // SAFETY: this file passes only the entry's vectors, and only gates that its cell has.
        unsafe { self.s.load_some(vector.add(gate * self.entry.hidden + self.first), self.lanes) }
    }

    #[inline(always)]
    fn store(self, vector: *mut f32, value: S::Vector) {
        // SAFETY: this file passes only the vectors that the entry lets it write.
        unsafe { self.s.store_some(vector.add(self.first), self.lanes, value) }
    }

    #[inline(always)]
    fn recalled(self, gate: usize) -> S::Vector {
        self.s.add(self.load(self.entry.products, gate), self.load(self.entry.bias, gate))
    }

    #[inline(always)]
    fn sum(self, gate: usize) -> S::Vector {
        self.s.add(self.load(self.entry.inputs, gate), self.recalled(gate))
    }
}

tiered!(
    /// Replaces the entry's states by the next, and gives the state as its output too.
    ///
    /// # Safety
    /// The entry's vectors must have the lengths that this cell gives them, and those that it writes must be this thread's.
    pub unsafe fn advance(s: S, cell: Cell, entry: &Entry) {
        for first in (0..entry.hidden).step_by(S::LANES) {
            // SAFETY: the caller vouches for the entry.
            let units = unsafe { Units::new(s, entry, first) };
            let next = match cell {
                Cell::Lstm => {
                    let kept = s.mul(sigmoid(s, units.sum(2)), units.load(entry.memory, 0));
                    let memory = s.mul_add(sigmoid(s, units.sum(0)), tanh(s, units.sum(3)), kept);
                    units.store(entry.memory, memory);
                    s.mul(sigmoid(s, units.sum(1)), tanh(s, memory))
                }
                Cell::Gru | Cell::GruResetBefore => {
                    let update = sigmoid(s, units.sum(0));
                    let reset = if cell == Cell::Gru { sigmoid(s, units.sum(1)) } else { s.splat(1.0) };
                    let candidate = tanh(s, s.mul_add(reset, units.recalled(2), units.load(entry.inputs, 2)));
                    s.mul_add(s.sub(s.splat(1.0), update), candidate, s.mul(update, units.load(entry.state, 0)))
                }
                Cell::Relu => s.at_least(s.splat(0.0), units.sum(0)),
                _ => tanh(s, units.sum(0)),
            };
            units.store(entry.state, next);
            units.store(entry.output, next);
        }
    }
);

tiered!(
    /// Gives a GRU's state times its reset gate as the entry's output. The candidate's product is not read.
    ///
    /// # Safety
    /// The entry must be as [`advance`] demands for a GRU.
    pub unsafe fn reset_state(s: S, entry: &Entry) {
        for first in (0..entry.hidden).step_by(S::LANES) {
            // SAFETY: the caller vouches for the entry.
            let units = unsafe { Units::new(s, entry, first) };
            units.store(entry.output, s.mul(sigmoid(s, units.sum(1)), units.load(entry.state, 0)));
        }
    }
);
