//! Judges the uses of each buffer against the order, byte by byte.
//!
//! Happens-before is transitive, so it is enough that each use follows the last write of each of its bytes in the sequence,
//! and precedes the next. One pass forwards over a map of writers checks the first, and one pass backwards the second.

use std::ops::Range;

use super::Violation;
use crate::byte_map::ByteMap;
use crate::liveness::Anchors;
use crate::{BufferId, Buffers, Error, Order, TaskId};

/// Checks that the order leaves no write of a buffer's bytes unordered with another task's read or write of them.
///
/// Views and parts count for their own bytes. It needs no locations, so it also suits buffers that are
/// [released](Buffers::releases) one by one. Its time is near-linear in the uses, and in the writes that each of them meets.
pub fn check_races(buffers: &Buffers, order: &Order) -> Result<(), Violation> {
    Accesses::new(buffers, order)?.check_races(order)
}

/// A use, as bytes of a root.
struct Access {
    root: BufferId,
    position: usize,
    task: TaskId,
    writes: bool,
    bytes: Range<u64>,
}

/// All uses, by root and then by position. A task's reads come before its writes.
pub(super) struct Accesses {
    sorted: Vec<Access>,
    buffer_count: usize,
}

impl Accesses {
    pub(super) fn new(buffers: &Buffers, order: &Order) -> Result<Self, Error> {
        buffers.validate()?;
        let anchors = Anchors::new(buffers.len(), |buffer| buffers.buffers[buffer].parent());
        let mut sorted = Vec::with_capacity(buffers.uses.len());
        for used in &buffers.uses {
            let anchor = anchors.of(used.buffer());
            let start = anchor.offset as u64;
            sorted.push(Access {
                root: anchor.root,
                position: order.position(used.task())?,
                task: used.task(),
                writes: used.writes,
                bytes: start..start + buffers.buffers[used.buffer()].size as u64,
            });
        }
        sorted.sort_unstable_by_key(|access| (access.root, access.position, access.writes));
        Ok(Self { sorted, buffer_count: buffers.len() })
    }

    fn by_root(&self) -> impl Iterator<Item = &[Access]> {
        self.sorted.chunk_by(|left, right| left.root == right.root)
    }

    pub(super) fn check_races(&self, order: &Order) -> Result<(), Violation> {
        if order.lane_count() == 1 {
            return Ok(());
        }
        for accesses in self.by_root() {
            meet_writers(accesses.iter(), |access, previous| require_order(order, previous, access))?;
            meet_writers(accesses.iter().rev(), |access, next| require_order(order, access, next))?;
        }
        Ok(())
    }

    /// By root: whether it has contents from before the run, because it is read first or a read finds no byte written.
    pub(super) fn inputs(&self) -> Vec<bool> {
        let mut inputs = vec![false; self.buffer_count];
        for accesses in self.by_root() {
            let mut is_input = !accesses[0].writes;
            let mut written = ByteMap::new();
            for access in accesses.iter().filter(|access| !access.bytes.is_empty()) {
                if access.writes {
                    written.set(access.bytes.clone(), ());
                }
                is_input |= written.get(access.bytes.clone()).next().is_none();
            }
            inputs[accesses[0].root] = is_input;
        }
        inputs
    }
}

/// Gives `check` each access, with each write of its bytes that was the nearest so far.
fn meet_writers<'a>(
    accesses: impl Iterator<Item = &'a Access>,
    check: impl Fn(&Access, &Access) -> Result<(), Violation>,
) -> Result<(), Violation> {
    let mut writers = ByteMap::new();
    for access in accesses {
        writers.get(access.bytes.clone()).try_for_each(|writer| check(access, writer))?;
        if access.writes {
            writers.set(access.bytes.clone(), access);
        }
    }
    Ok(())
}

fn require_order(order: &Order, first: &Access, second: &Access) -> Result<(), Violation> {
    if first.task == second.task {
        return Ok(());
    }
    match order.decide(first.position, second.position) {
        Some(true) => Ok(()),
        Some(false) => Err(Violation::Race { buffer: first.root, first: first.task, second: second.task }),
        None => Err(Violation::Undecided(first.task, second.task)),
    }
}
