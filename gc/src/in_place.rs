//! Decides which in-place offers to take.
//!
//! Taking one always moves the input into the output, so a chain of them ends up wherever its last buffer lies: in
//! the arena, in a concatenation or in an external result.
//!
//! Offers are judged greedily, in the order of their tasks. One is taken if the input's bytes die at the task, on every
//! lane, and the output's are born there. Each input is overwritten once and each output is born once, so no later offer
//! can undo what an earlier one relied on.

use crate::buffers::InPlaceOffer;
use crate::liveness::{Liveness, Touch};
use crate::{BufferId, Buffers, Error, Order};

/// The offers that were taken. The tables are empty when nothing was offered.
#[derive(Default)]
pub(crate) struct Sharing {
    successors: Vec<Option<BufferId>>,
    alignments: Vec<usize>,
}

impl Sharing {
    /// The buffer that took over the bytes of a root that was overwritten in place.
    pub(crate) fn successor(&self, root: BufferId) -> Option<BufferId> {
        self.successors.get(root).copied().flatten()
    }

    /// A buffer's alignment, raised to that of whatever moved into it.
    pub(crate) fn alignment(&self, buffers: &Buffers, buffer: BufferId) -> usize {
        self.alignments.get(buffer).copied().unwrap_or_else(|| buffers.buffers[buffer].alignment())
    }
}

pub(crate) fn accept_offers(buffers: &Buffers, order: &Order, liveness: &Liveness) -> Result<Sharing, Error> {
    if buffers.offers.is_empty() {
        return Ok(Sharing::default());
    }
    let mut successors = vec![None; buffers.len()];
    let mut alignments: Vec<usize> = buffers.buffers.iter().map(|buffer| buffer.alignment()).collect();
    let mut offers = Vec::with_capacity(buffers.offers.len());
    for offer in &buffers.offers {
        offers.push((order.position(offer.task)?, offer));
    }
    offers.sort_by_key(|&(position, _)| position);

    let touches = liveness.touches(buffers, order);
    let mut creators = creators(buffers, order)?;
    // When each root's bytes come into use, counting what has moved into it.
    let mut starts: Vec<usize> =
        liveness.lives.iter().map(|life| life.map_or(0, |life| life.span(order).start)).collect();
    for (position, &InPlaceOffer { input, output, .. }) in offers {
        let source = liveness.anchors.root(input);
        let target = buffers.buffers[output].owner();
        let whole = liveness.anchors.root(target);

        let size = buffers.buffers[source].size;
        let are_same_size = [input, output, target].iter().all(|&buffer| buffers.buffers[buffer].size == size);
        let is_born_here =
            creators[target] == Some(position) && liveness.lives[whole].is_some_and(|life| !life.from_start);
        let ends_here = successors[source].is_none()
            && liveness.lives[source].is_some_and(|life| !life.to_end && life.last_use() == position);
        if !are_same_size || source == whole || !is_born_here || !ends_here {
            continue;
        }

        // Moving a fixed buffer is not allowed, and a longer life for one could make it clash with another.
        let fixed_offset = buffers.fixed.get(&whole);
        if buffers.fixed.get(&source) != fixed_offset || (fixed_offset.is_some() && target != whole) {
            continue;
        }

        let is_external = buffers.buffers[whole].external;
        let has_no_place_yet = target == whole && !is_external;
        // Bringing a large whole to life early could cost more than the input saves.
        let costs_nothing = is_external || starts[whole] <= starts[source];
        let can_move = has_no_place_yet || (alignments[source] <= alignments[target] && costs_nothing);
        // Being last in the sequence is not enough under lanes, and the task itself must only read the input.
        let is_out_of_the_way = |touch: &Touch| {
            order.precedes(touch.position, position)
                || (touch.position == position && touch.buffer == input && !touch.writes)
        };
        if can_move && touches[source].iter().all(is_out_of_the_way) {
            successors[source] = Some(target);
            creators[target] = None;
            alignments[target] = alignments[target].max(alignments[source]);
            starts[whole] = starts[whole].min(starts[source]);
        }
    }
    Ok(Sharing { successors, alignments })
}

/// A write of a buffer. The least is the first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Write {
    position: usize,
    /// The view that it goes through, or the buffer itself.
    through: BufferId,
}

/// For each buffer with no parts, the position of the task that only writes it, through one view, before anything
/// else touches its bytes, be it through a whole around it.
fn creators(buffers: &Buffers, order: &Order) -> Result<Vec<Option<usize>>, Error> {
    let count = buffers.len();
    let width = order.lane_count();
    // For each owner and lane, the position of the first use other than the owner's first write.
    let mut firsts: Vec<Option<usize>> = vec![None; count * width];
    let mut writers: Vec<Option<Write>> = vec![None; count];
    for used in buffers.uses.iter().filter(|used| used.writes) {
        let write = Write { position: order.position(used.task())?, through: used.buffer() };
        lower(&mut writers[buffers.buffers[used.buffer()].owner()], write);
    }
    for used in &buffers.uses {
        let position = order.position(used.task())?;
        let owner = buffers.buffers[used.buffer()].owner();
        match order.lane_at(position) {
            // No lane answers for this use, so it counts as one that nothing precedes.
            None => firsts[owner * width] = Some(0),
            Some(_) if used.writes && writers[owner] == Some(Write { position, through: used.buffer() }) => {}
            Some(lane) => lower(&mut firsts[owner * width + lane], position),
        }
    }

    // A whole's uses, its own first write included, count against every part below it.
    let mut inherited = vec![false; count];
    let mut has_parts = vec![false; count];
    let mut path = Vec::new();
    for mut buffer in (0..count).filter(|&buffer| buffers.buffers[buffer].owner() == buffer) {
        while !inherited[buffer]
            && let Some(parent) = buffers.buffers[buffer].parent()
        {
            let whole = parent.buffer;
            inherited[buffer] = true;
            has_parts[whole] = true;
            path.push((buffer, whole));
            buffer = whole;
        }
        while let Some((part, whole)) = path.pop() {
            for lane in 0..width {
                if let Some(first) = firsts[whole * width + lane] {
                    lower(&mut firsts[part * width + lane], first);
                }
            }
            if let Some(Write { position, .. }) = writers[whole]
                && let Some(lane) = order.lane_at(position)
            {
                lower(&mut firsts[part * width + lane], position);
            }
        }
    }

    let creator = |buffer: BufferId| {
        let position = writers[buffer]?.position;
        let mut others = firsts[buffer * width..][..width].iter().flatten();
        if !has_parts[buffer] && others.all(|&other| order.precedes(position, other)) { Some(position) } else { None }
    };
    Ok((0..count).map(creator).collect())
}

/// Keeps the least of the candidates so far.
fn lower<T: Ord + Copy>(least: &mut Option<T>, candidate: T) {
    if least.is_none_or(|least| candidate < least) {
        *least = Some(candidate);
    }
}
