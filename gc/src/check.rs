//! Judges placements against the declarations, knowing nothing of how they were made.
//!
//! It replays the run over a map of who holds each byte. A buffer may take bytes over only if every use of their last
//! holder happens before every use of its own, or if one task hands them over in place, as it offered to.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::lists::Lists;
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

/// Checks the offsets of a [`pack`](crate::pack()) problem against a height, in `O(n log n)` time.
pub fn check_offsets(items: &[Item], offsets: &[u64], height: u64) -> Result<(), Violation> {
    if items.len() != offsets.len() {
        return Err(Violation::Count { buffers: items.len(), places: offsets.len() });
    }
    let mut by_start: Vec<usize> = (0..items.len()).filter(|&item| items[item].lower < items[item].upper).collect();
    by_start.sort_by_key(|&item| items[item].lower);
    let mut holders = Holders::default();
    for index in by_start {
        let item = items[index];
        let offset = offsets[index];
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
        check_location(buffers, id, locations, arena_size)?;
        if buffer.owner() == id
            && (history.is_live_from_start(id) || history.to_end[id] || history.uses(id).next().is_some())
        {
            tenants.push(id);
        }
    }

    // A task that hands bytes over comes first in the new holder's life, so it may tie with the old holder's start
    // only if that one was live from the start of the run.
    tenants.sort_by_cached_key(|&id| {
        let first_use = history.uses(id).map(|span| span.first).min().unwrap_or(order.len());
        if history.is_live_from_start(id) { None } else { Some(first_use) }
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

/// Checks one buffer's location by itself: against its declaration, the bounds and its alignment.
fn check_location(buffers: &Buffers, id: BufferId, locations: &[Location], arena_size: usize) -> Result<(), Violation> {
    let buffer = &buffers.buffers[id];
    let location = locations[id];
    let declared = match buffer.parent() {
        Some(parent) => {
            let outer = locations[parent.buffer];
            Location { offset: outer.offset.saturating_add(parent.offset), ..outer }
        }
        None if buffer.external => Location::in_external(id, 0),
        None => location,
    };
    if declared != location {
        return Err(Violation::Misplaced(id));
    }

    let mut limit = arena_size;
    let mut is_aligned = location.offset.is_multiple_of(buffer.alignment());
    if let Some(external) = location.external {
        let external =
            buffers.buffers.get(external).filter(|holder| holder.external).ok_or(Violation::Misplaced(id))?;
        limit = external.size;
        is_aligned &= external.alignment() >= buffer.alignment();
    }
    if location.offset.checked_add(buffer.size).is_none_or(|end| end > limit) {
        return Err(Violation::OutOfBounds(id));
    }
    if is_aligned { Ok(()) } else { Err(Violation::Misaligned(id)) }
}

/// The external buffer that some bytes are in, or `None` for the arena.
type Space = Option<BufferId>;

/// The latest holder of every byte, as disjoint runs, by where each starts.
#[derive(Default)]
struct Holders(BTreeMap<(Space, u64), Run>);

/// Bytes that one buffer holds.
#[derive(Clone, Copy)]
struct Run {
    end: u64,
    holder: BufferId,
}

impl Holders {
    /// Gives some bytes to `taker`, if it may evict each buffer that holds any of them.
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
        while let Some((&(_, start), &Run { end, holder })) = self.0.range((space, 0)..(space, bytes.end)).next_back()
            && end > bytes.start
        {
            if !may_evict(holder) {
                return Err(Violation::Overlap(holder, taker));
            }
            self.0.remove(&(space, start));
            if start < bytes.start {
                self.0.insert((space, start), Run { end: bytes.start, holder });
            }
            if end > bytes.end {
                self.0.insert((space, bytes.end), Run { end, holder });
            }
        }
        self.0.insert((space, bytes.start), Run { end: bytes.end, holder: taker });
        Ok(())
    }
}

/// The first and the last position that use some bytes.
#[derive(Clone, Copy)]
struct Span {
    first: usize,
    last: usize,
}

fn widen(span: &mut Option<Span>, other: Span) {
    let span = span.get_or_insert(other);
    span.first = span.first.min(other.first);
    span.last = span.last.max(other.last);
}

/// One use. They are ordered by position and then by root, and a read comes before a write of the same buffer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Touch {
    position: usize,
    root: BufferId,
    buffer: BufferId,
    writes: bool,
}

/// A root's first use. At one position, a read comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Opening {
    position: usize,
    writes: bool,
}

/// An in-place offer, at its task's position.
#[derive(Clone, Copy, Default)]
struct Offer {
    position: usize,
    input: BufferId,
    output: BufferId,
}

/// What the declarations say about each buffer's bytes.
struct History<'a> {
    buffers: &'a Buffers,
    order: &'a Order,
    locations: &'a [Location],
    children: Lists<BufferId>,
    roots: Vec<BufferId>,
    /// By root: whether it has any bytes that are used, kept or external.
    matters: Vec<bool>,
    /// By root.
    openings: Vec<Option<Opening>>,
    to_end: Vec<bool>,
    /// For each owner and lane, the uses of it and of the wholes around it.
    spans: Vec<Option<Span>>,
    /// Sorted.
    touches: Vec<Touch>,
    /// By the output's owner.
    offers: Lists<Offer>,
}

impl<'a> History<'a> {
    fn new(buffers: &'a Buffers, order: &'a Order, locations: &'a [Location]) -> Result<Self, Error> {
        let all = &buffers.buffers;
        let count = buffers.len();
        let width = order.lane_count();
        let mut spans = vec![None; count * width];
        for used in &buffers.uses {
            let position = order.position(used.task())?;
            let span = &mut spans[all[used.buffer()].owner() * width + order.lane_at(position)];
            widen(span, Span { first: position, last: position });
        }

        // What holds of a parent holds of its children, from the roots down.
        let children = Lists::group(count, (0..count).filter_map(|id| Some((all[id].parent()?.buffer, id))));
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
        let mut openings: Vec<Option<Opening>> = vec![None; count];
        for used in &buffers.uses {
            let position = order.position(used.task())?;
            let root = roots[used.buffer()];
            touches.push(Touch { position, root, buffer: used.buffer(), writes: used.writes });
            let opening = Opening { position, writes: used.writes };
            if openings[root].is_none_or(|earlier| opening < earlier) {
                openings[root] = Some(opening);
            }
        }
        touches.sort_unstable();
        let mut matters = vec![false; count];
        for (id, &root) in roots.iter().enumerate() {
            matters[root] |= all[root].size > 0 && (to_end[id] || openings[root].is_some());
        }
        let mut offers = Vec::new();
        for offer in &buffers.offers {
            let position = order.position(offer.task)?;
            offers.push((all[offer.output].owner(), Offer { position, input: offer.input, output: offer.output }));
        }
        let offers = Lists::group(count, offers.iter().copied());
        Ok(Self { buffers, order, locations, children, roots, matters, openings, to_end, spans, touches, offers })
    }

    /// A span for each lane that uses an owner.
    fn uses(&self, owner: BufferId) -> impl Iterator<Item = Span> {
        let width = self.order.lane_count();
        self.spans[owner * width..][..width].iter().flatten().copied()
    }

    fn is_live_from_start(&self, owner: BufferId) -> bool {
        self.openings[self.roots[owner]].is_none_or(|opening| !opening.writes)
    }

    fn may_follow(&self, holder: BufferId, taker: BufferId) -> bool {
        let is_ordered =
            |last, first| self.order.precedes(last, first) || (last == first && self.hands_over(last, holder, taker));
        !self.to_end[holder]
            && !self.is_live_from_start(taker)
            && self.uses(holder).all(|old| self.uses(taker).all(|new| is_ordered(old.last, new.first)))
    }

    /// Whether the task at `position` offered this reuse, and reaches the old bytes only by reading the input.
    fn hands_over(&self, position: usize, holder: BufferId, taker: BufferId) -> bool {
        let key = (position, self.roots[holder]);
        let start = self.touches.partition_point(|touch| (touch.position, touch.root) < key);
        let touches = self.touches[start..].iter().take_while(|touch| (touch.position, touch.root) == key);
        self.offers[taker].iter().any(|offer| {
            offer.position == position
                && self.locations[offer.input] == self.locations[offer.output]
                && self.buffers.buffers[offer.input].size == self.buffers.buffers[offer.output].size
                && touches.clone().all(|touch| touch.buffer == offer.input && !touch.writes)
        })
    }
}
