//! Finds the hazards on resources that are written a range of bytes at a time.
//!
//! Every hazard follows from two kinds of pair: an access after the last write of one of its bytes, and a read before the
//! next write of one of its bytes. A pass forwards over a map of writers finds the first kind, and a pass backwards finds
//! the second. Readers are never stored, so many reads of overlapping ranges cost nothing beyond the edges that they need.

use crate::extents::Extents;
use crate::tasks::MOST_ENTRIES;
use crate::writers::Writers;
use crate::{Error, ResourceId, TaskId, Tasks};

/// What the tiled roots add to a graph.
#[derive(Default)]
pub(crate) struct TiledHazards {
    /// As `(before, after)`, perhaps with repeats.
    pub(crate) edges: Vec<(TaskId, TaskId)>,
    /// The roots of which some read finds no byte written, each once.
    pub(crate) inputs: Vec<ResourceId>,
}

impl TiledHazards {
    pub(crate) fn new(tasks: &Tasks, extents: &Extents) -> Result<Self, Error> {
        let mut hazards = Self::default();
        if !extents.has_tiles() {
            return Ok(hazards);
        }
        let most_edges = MOST_ENTRIES - tasks.entry_count();
        let histories = extents.histories(tasks, |root| extents.is_tiled(root));
        let mut writers = Writers::default();
        for root in (0..histories.list_count()).filter(|&root| extents.is_tiled(root)) {
            let mut is_input = false;
            for touch in &histories[root] {
                let mut is_written = touch.writes;
                writers.visit(touch, |previous| {
                    is_written = true;
                    hazards.add_edge(previous, touch.task);
                });
                is_input |= !is_written;
                hazards.check_count(most_edges)?;
            }
            writers.clear();
            for touch in histories[root].iter().rev() {
                writers.visit(touch, |next| {
                    if !touch.writes {
                        hazards.add_edge(touch.task, next);
                    }
                });
                hazards.check_count(most_edges)?;
            }
            writers.clear();
            if is_input {
                hazards.inputs.push(root);
            }
        }
        Ok(hazards)
    }

    fn add_edge(&mut self, before: TaskId, after: TaskId) {
        if before != after {
            self.edges.push((before, after));
        }
    }

    fn check_count(&self, most_edges: usize) -> Result<(), Error> {
        if self.edges.len() > most_edges { Err(Error::TooLarge) } else { Ok(()) }
    }
}
