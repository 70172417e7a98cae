//! The layout of a recurrent layer's weights: the panels of each direction's product, one direction after the other.

use oarlock_ir::{Cell, Constant, Recurrent};

use crate::Tier;
use crate::tuned::packing::{Reader, pieces};
use crate::tuned::product::{Panels, Strides};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Weights {
    directions: usize,
    /// The gates that multiply the state itself.
    pub gates: Panels,
    /// The candidate of a GRU whose reset gate comes first. For any other cell, it has no columns.
    pub candidate: Panels,
}

/// One packed matrix.
pub struct Part {
    pub panels: Panels,
    /// The element at which its columns start in the operand, where they are rows.
    pub source: usize,
    /// The element at which it starts in the packed weights.
    pub start: usize,
}

impl Weights {
    pub fn new(tier: Tier, layer: Recurrent, hidden: usize) -> Self {
        let apart = usize::from(layer.cell == Cell::GruResetBefore);
        Self {
            directions: layer.direction.count(),
            gates: Panels::new(tier, hidden, (layer.cell.gates() - apart) * hidden),
            candidate: Panels::new(tier, hidden, apart * hidden),
        }
    }

    pub fn bytes(&self) -> usize {
        (self.gates.size() + self.candidate.size()).saturating_mul(self.directions * size_of::<f32>())
    }

    /// One direction's gates, and its candidate.
    pub fn parts(&self, direction: usize) -> [Part; 2] {
        let Self { gates, candidate, .. } = *self;
        let source = direction * (gates.columns + candidate.columns) * gates.depth;
        let start = direction * (gates.size() + candidate.size());
        [
            Part { panels: gates, source, start },
            Part { panels: candidate, source: source + gates.columns * gates.depth, start: start + gates.size() },
        ]
    }

    /// The strides of a part in the operand.
    pub fn strides(&self) -> Strides {
        Strides { row: 1, column: self.gates.depth }
    }

    pub fn pack(&self, weights: &Constant, target: &mut [f32]) -> Result<(), oarlock_ir::Error> {
        let mut reader = Reader::new(weights)?;
        for Part { panels, source, start } in (0..self.directions).flat_map(|direction| self.parts(direction)) {
            let target = &mut target[start..start + panels.size()];
            for some in pieces(panels.count(), size_of::<f32>() * panels.depth * panels.width, 1) {
                let span = panels.span(some.clone());
                let read = reader.read(source + span.start * panels.depth..source + span.end * panels.depth)?;
                // SAFETY: what was read is these panels' columns, whole, and the target has room for all panels.
                unsafe { panels.pack(read.as_ptr(), self.strides(), 0..panels.depth, some, target.as_mut_ptr()) }
            }
        }
        Ok(())
    }
}
