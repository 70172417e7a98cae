//! Judges placements against the declarations, knowing nothing of how they were made.
//!
//! It replays the run over a map of who holds each byte. A buffer may take bytes over only if every use of their last
//! holder happens before every use of its own, or if one task hands them over in place, as it offered to.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::rows::Rows;
use crate::{BufferId, Buffers, Error, Item, Location, Order};

/// The first fault that a checker found.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Violation {
    /// The buffers themselves are wrongly declared.
    #[error(transparent)]
    Declaration(#[from] Error),
    /// There is not exactly one place for each buffer.
    #[error("there are {places} places for {buffers} buffers")]
    #[non_exhaustive]
    Count {
        /// How many buffers are declared.
        buffers: usize,
        /// How many places were given.
        places: usize,
    },
    /// A buffer's offset is not a multiple of its alignment.
    #[error("buffer {0} is misaligned")]
    Misaligned(BufferId),
    /// A buffer reaches past the end of the arena or of an external buffer.
    #[error("buffer {0} is out of bounds")]
    OutOfBounds(BufferId),
    /// A view, a part or an external buffer is not where its declaration puts it.
    #[error("buffer {0} is not where its declaration puts it")]
    Misplaced(BufferId),
    /// Two buffers that may be live together share bytes.
    #[error("buffers {0} and {1} overlap while both may be live")]
    Overlap(BufferId, BufferId),
}

/// Checks the offsets of a [`pack`](crate::pack) problem against a height, in `O(n log n)` time.
pub fn check_offsets(items: &[Item], offsets: &[u64], height: u64) -> Result<(), Violation> {
    if items.len() != offsets.len() {
        return Err(Violation::Count { buffers: items.len(), places: offsets.len() });
    }
    let mut by_start: Vec<usize> = (0..items.len()).filter(|&item| items[item].lower < items[item].upper).collect();
    by_start.sort_by_key(|&item| items[item].lower);
    let mut holders = Holders::default();
    for index in by_start {
        let (item, offset) = (items[index], offsets[index]);
        let end = offset.checked_add(item.size).filter(|&end| end <= height).ok_or(Violation::OutOfBounds(index))?;
        if !offset.is_multiple_of(item.alignment) {
            return Err(Violation::Misaligned(index));
        }
        holders.take(None, offset..end, index, |holder| items[holder].upper <= item.lower)?;
    }
    Ok(())
}

/// Checks a location for each buffer, in `O(n log n)` time for a bounded number of lanes.
pub fn check_locations(
    buffers: &Buffers,
    order: &Order,
    locations: &[Location],
    arena_size: usize,
) -> Result<(), Violation> {
    buffers.validate()?;
    if buffers.len() != locations.len() {
        return Err(Violation::Count { buffers: buffers.len(), places: locations.len() });
    }
    let history = History::new(buffers, order, locations)?;
    let mut tenants = Vec::new();
    for (id, buffer) in buffers.buffers.iter().enumerate().filter(|&(id, _)| history.matters[history.roots[id]]) {
        let Location { external: space, offset } = locations[id];
        let declared = match buffer.parent() {
            Some((parent, within)) => {
                Some(Location { offset: locations[parent].offset.saturating_add(within), ..locations[parent] })
            }
            None => buffer.external.then_some(Location::in_external(id, 0)),
        };
        if declared.is_some_and(|declared| declared != locations[id]) {
            return Err(Violation::Misplaced(id));
        }
        let (limit, base_alignment) = match space.map(|external| buffers.buffers.get(external)) {
            None => (arena_size, buffer.alignment()),
            Some(Some(external)) if external.external => (external.size, external.alignment()),
            Some(_) => return Err(Violation::Misplaced(id)),
        };
        if offset.checked_add(buffer.size).is_none_or(|end| end > limit) {
            return Err(Violation::OutOfBounds(id));
        }
        if !offset.is_multiple_of(buffer.alignment()) || base_alignment < buffer.alignment() {
            return Err(Violation::Misaligned(id));
        }
        if buffer.owner() == id
            && (history.is_live_from_start(id) || history.to_end[id] || history.uses(id).next().is_some())
        {
            tenants.push(id);
        }
    }

    // A task that hands bytes over comes first in the new holder's life, so it may tie with the old holder's start
    // only if that one was live from the start of the run.
    tenants.sort_by_cached_key(|&id| {
        (!history.is_live_from_start(id)).then(|| history.uses(id).map(|(first, _)| first).min().unwrap_or(order.len()))
    });
    let mut holders = Holders::default();
    let mut parts = Vec::new();
    for id in tenants {
        let Location { external: space, offset: base } = locations[id];
        // A whole holds only the bytes that none of its parts does; the parts answer for its uses there.
        let children = history.children[id].iter().filter(|&&child| buffers.buffers[child].owner() == child);
        parts.extend(children.map(|&part| (locations[part].offset, buffers.buffers[part].size)));
        parts.push((base + buffers.buffers[id].size, 0));
        parts.sort_unstable();
        let mut start = base;
        for (offset, size) in parts.drain(..) {
            holders.take(space, start as u64..offset as u64, id, |holder| history.may_follow(holder, id))?;
            start = start.max(offset + size);
        }
    }
    Ok(())
}

/// The external buffer that some bytes are in, or `None` for the arena.
type Space = Option<BufferId>;

/// The latest holder of every byte, as disjoint runs: where each starts, to its end and holder.
#[derive(Default)]
struct Holders(BTreeMap<(Space, u64), (u64, BufferId)>);

impl Holders {
    fn take(
        &mut self,
        space: Space,
        bytes: Range<u64>,
        taker: BufferId,
        may_evict: impl Fn(BufferId) -> bool,
    ) -> Result<(), Violation> {
        if bytes.is_empty() {
            return Ok(());
        }
        while let Some((&(_, start), &(end, holder))) = self.0.range((space, 0)..(space, bytes.end)).next_back()
            && end > bytes.start
        {
            if !may_evict(holder) {
                return Err(Violation::Overlap(holder, taker));
            }
            self.0.remove(&(space, start));
            if start < bytes.start {
                self.0.insert((space, start), (bytes.start, holder));
            }
            if end > bytes.end {
                self.0.insert((space, bytes.end), (end, holder));
            }
        }
        self.0.insert((space, bytes.start), (bytes.end, taker));
        Ok(())
    }
}

/// What the declarations say about each buffer's bytes.
struct History<'a> {
    buffers: &'a Buffers,
    order: &'a Order,
    locations: &'a [Location],
    children: Rows<BufferId>,
    roots: Vec<BufferId>,
    /// By root: whether it has any bytes that are used, kept or external.
    matters: Vec<bool>,
    /// By root: the position of its first use, and whether that only writes.
    openings: Vec<Option<(usize, bool)>>,
    to_end: Vec<bool>,
    /// For each owner and lane, the first and last position that uses it or a whole around it.
    spans: Vec<Option<(usize, usize)>>,
    /// Sorted `(position, root, buffer, writes)`.
    touches: Vec<(usize, BufferId, BufferId, bool)>,
    /// By the output's owner: `(position, input, output)`.
    offers: Rows<(usize, BufferId, BufferId)>,
}

impl<'a> History<'a> {
    fn new(buffers: &'a Buffers, order: &'a Order, locations: &'a [Location]) -> Result<Self, Error> {
        let (all, count, width) = (&buffers.buffers, buffers.len(), order.lane_count());
        let widen = |span: &mut Option<(usize, usize)>, (first, last): (usize, usize)| {
            *span = Some(span.map_or((first, last), |span| (span.0.min(first), span.1.max(last))));
        };
        let mut spans = vec![None; count * width];
        for used in &buffers.uses {
            let position = order.position(used.task())?;
            widen(&mut spans[all[used.buffer()].owner() * width + order.lane_at(position)], (position, position));
        }

        let children = Rows::group(count, (0..count).filter_map(|id| Some((all[id].parent()?.0, id))));
        let mut roots: Vec<BufferId> = (0..count).collect();
        let mut to_end: Vec<bool> = all.iter().map(|buffer| buffer.kept || buffer.external).collect();
        let mut pending: Vec<BufferId> = (0..count).filter(|&id| all[id].parent().is_none()).collect();
        while let Some(parent) = pending.pop() {
            for &child in &children[parent] {
                roots[child] = roots[parent];
                to_end[child] |= to_end[parent];
                for lane in 0..width {
                    if let Some(span) = spans[parent * width + lane] {
                        widen(&mut spans[child * width + lane], span);
                    }
                }
                pending.push(child);
            }
        }

        let mut touches = Vec::with_capacity(buffers.uses.len());
        let mut openings: Vec<Option<(usize, bool)>> = vec![None; count];
        for used in &buffers.uses {
            let (position, root) = (order.position(used.task())?, roots[used.buffer()]);
            touches.push((position, root, used.buffer(), used.writes));
            openings[root] = openings[root].into_iter().chain([(position, used.writes)]).min();
        }
        touches.sort_unstable();
        let mut matters = vec![false; count];
        for (id, &root) in roots.iter().enumerate() {
            matters[root] |= all[root].size > 0 && (to_end[id] || openings[root].is_some());
        }
        let mut offers = Vec::new();
        for offer in &buffers.offers {
            offers.push((all[offer.output].owner(), (order.position(offer.task)?, offer.input, offer.output)));
        }
        let offers = Rows::group(count, offers.iter().copied());
        Ok(Self { buffers, order, locations, children, roots, matters, openings, to_end, spans, touches, offers })
    }

    fn uses(&self, owner: BufferId) -> impl Iterator<Item = (usize, usize)> {
        let width = self.order.lane_count();
        self.spans[owner * width..][..width].iter().flatten().copied()
    }

    fn is_live_from_start(&self, owner: BufferId) -> bool {
        self.openings[self.roots[owner]].is_none_or(|(_, writes)| !writes)
    }

    fn may_follow(&self, holder: BufferId, taker: BufferId) -> bool {
        let is_ordered =
            |last, first| self.order.precedes(last, first) || (last == first && self.hands_over(last, holder, taker));
        !self.to_end[holder]
            && !self.is_live_from_start(taker)
            && self.uses(holder).all(|(_, last)| self.uses(taker).all(|(first, _)| is_ordered(last, first)))
    }

    /// Whether the task at `position` offered this reuse, and reaches the old bytes only by reading the input.
    fn hands_over(&self, position: usize, holder: BufferId, taker: BufferId) -> bool {
        let root = self.roots[holder];
        let start = self.touches.partition_point(|touch| (touch.0, touch.1) < (position, root));
        let touches = self.touches[start..].iter().take_while(|touch| (touch.0, touch.1) == (position, root));
        self.offers[taker].iter().any(|&(offered_at, input, output)| {
            offered_at == position
                && self.locations[input] == self.locations[output]
                && self.buffers.buffers[input].size == self.buffers.buffers[output].size
                && touches.clone().all(|&(_, _, buffer, writes)| buffer == input && !writes)
        })
    }
}
