//! Judges placements against the declarations, knowing nothing of how they were made.
//!
//! It replays the run over a map of who holds each byte. A buffer may take bytes over only if every use of their last
//! holder happens before every use of its own, or if one task hands them over in place, as it offered to. Uses of
//! one buffer must not race with each other either.

mod races;

use std::collections::BTreeMap;
use std::ops::Range;

use races::Accesses;
pub use races::check_races;

use crate::byte_map::ByteMap;
use crate::lists::Lists;
use crate::{BufferId, Buffers, Error, Item, Location, Order, TaskId};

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
    /// A view, a part, an external buffer or one with a fixed offset is not where its declaration puts it.
    #[error("buffer {0} is not where its declaration puts it")]
    Misplaced(BufferId),
    /// Two buffers that may be live together share bytes.
    #[error("buffers {0} and {1} overlap while both may be live")]
    Overlap(BufferId, BufferId),
    /// Two tasks use the same bytes of one buffer, at least one of them writes those, and the order lets them run at once.
    #[error(
        "tasks {first} and {second} race on buffer {buffer}: one writes bytes that the other uses, in no set order"
    )]
    #[non_exhaustive]
    Race {
        /// The outermost buffer that holds the bytes.
        buffer: BufferId,
        /// The task that is earlier in the sequence.
        first: TaskId,
        /// The task that is later in the sequence.
        second: TaskId,
    },
    /// Two tasks must be ordered, and a relation that was too wide to keep [exactly](Order::is_exact) cannot say if they are.
    #[error("the order is too wide to tell whether task {0} precedes task {1}: make it with `Order::from_edges`")]
    Undecided(TaskId, TaskId),
}

/// Checks the offsets of a [`pack`](crate::pack()) problem against a height, in `O(n log n)` time.
pub fn check_offsets(items: &[Item], offsets: &[u64], height: u64) -> Result<(), Violation> {
    if items.len() != offsets.len() {
        return Err(Violation::Count { buffers: items.len(), places: offsets.len() });
    }
    if let Some(moved) = (0..items.len()).find(|&item| items[item].offset.is_some_and(|fixed| fixed != offsets[item])) {
        return Err(Violation::Misplaced(moved));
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

/// Checks a location for each buffer, in `O(n log n)` time for a bounded number of lanes. It also does [`check_races`].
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
    if let Some((&moved, _)) = buffers.fixed.iter().find(|&(&id, &offset)| locations[id] != Location::in_arena(offset))
    {
        return Err(Violation::Misplaced(moved));
    }
    let accesses = Accesses::new(buffers, order)?;
    accesses.check_races(order)?;
    let history = History::new(buffers, order, locations, accesses.inputs())?;
    drop(accesses);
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

/// The latest holder of every byte.
#[derive(Default)]
struct Holders(BTreeMap<Space, ByteMap<BufferId>>);

impl Holders {
    /// Gives some bytes to `taker`, if it may evict each buffer that holds any of them.
    fn take(
        &mut self,
        space: Space,
        bytes: Range<u64>,
        taker: BufferId,
        may_evict: impl Fn(BufferId) -> bool,
    ) -> Result<(), Violation> {
        let holders = self.0.entry(space).or_insert_with(ByteMap::new);
        if let Some(holder) = holders.get(bytes.clone()).find(|&holder| !may_evict(holder)) {
            return Err(Violation::Overlap(holder, taker));
        }
        holders.set(bytes, taker);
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
    /// By root: whether it is unused, or has contents from before the run.
    from_start: Vec<bool>,
    to_end: Vec<bool>,
    /// For each owner and lane, the uses of it and of the wholes around it.
    spans: Vec<Option<Span>>,
    /// For each owner, the positions of its untracked users.
    untracked: Lists<usize>,
    /// Sorted.
    touches: Vec<Touch>,
    /// By the output's owner.
    offers: Lists<Offer>,
}

impl<'a> History<'a> {
    /// `inputs` says of each root whether it has contents from before the run.
    fn new(
        buffers: &'a Buffers,
        order: &'a Order,
        locations: &'a [Location],
        inputs: Vec<bool>,
    ) -> Result<Self, Error> {
        let all = &buffers.buffers;
        let count = buffers.len();
        let width = order.lane_count();
        let mut spans = vec![None; count * width];
        let mut untracked = Vec::new();
        for used in &buffers.uses {
            let position = order.position(used.task())?;
            let owner = all[used.buffer()].owner();
            match order.lane_at(position) {
                Some(lane) => widen(&mut spans[owner * width + lane], Span { first: position, last: position }),
                None => untracked.push((owner, position)),
            }
        }
        let untracked = Lists::group(count, untracked.iter().copied());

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
        let mut is_used = vec![false; count];
        for used in &buffers.uses {
            let position = order.position(used.task())?;
            let root = roots[used.buffer()];
            touches.push(Touch { position, root, buffer: used.buffer(), writes: used.writes });
            is_used[root] = true;
        }
        touches.sort_unstable();
        let mut matters = vec![false; count];
        for (id, &root) in roots.iter().enumerate() {
            matters[root] |= all[root].size > 0 && (to_end[id] || is_used[root]);
        }
        let from_start = inputs.into_iter().zip(is_used).map(|(is_input, is_used)| is_input || !is_used).collect();
        let mut offers = Vec::new();
        for offer in &buffers.offers {
            let position = order.position(offer.task)?;
            offers.push((all[offer.output].owner(), Offer { position, input: offer.input, output: offer.output }));
        }
        let offers = Lists::group(count, offers.iter().copied());
        Ok(Self {
            buffers,
            order,
            locations,
            children,
            roots,
            matters,
            from_start,
            to_end,
            spans,
            untracked,
            touches,
            offers,
        })
    }

    /// A span for each lane that uses an owner, and one for each untracked use of it or of a whole around it.
    fn uses(&self, owner: BufferId) -> impl Iterator<Item = Span> {
        let width = self.order.lane_count();
        let innermost = if self.order.is_exact() { None } else { Some(owner) };
        let holders = std::iter::successors(innermost, |&inner| Some(self.buffers.buffers[inner].parent()?.buffer));
        let untracked = holders.flat_map(|holder| &self.untracked[holder]).map(|&at| Span { first: at, last: at });
        self.spans[owner * width..][..width].iter().flatten().copied().chain(untracked)
    }

    fn is_live_from_start(&self, owner: BufferId) -> bool {
        self.from_start[self.roots[owner]]
    }

    fn may_follow(&self, holder: BufferId, taker: BufferId) -> bool {
        if self.to_end[holder] || self.is_live_from_start(taker) {
            return false;
        }
        // The taker's earliest use answers for all that follow it, which may be very many.
        let Some(earliest) = self.uses(taker).map(|span| span.first).min() else { return true };
        let firsts = self.uses(taker).map(|span| span.first);
        let firsts: Vec<usize> = firsts.filter(|&first| self.order.decide(earliest, first) != Some(true)).collect();
        let is_ordered = |last, first| {
            self.order.decide(last, first) == Some(true) || (last == first && self.hands_over(last, holder, taker))
        };
        self.uses(holder).all(|old| firsts.iter().all(|&first| is_ordered(old.last, first)))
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
