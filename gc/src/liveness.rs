//! Gathers the uses of every view and part under the buffer that holds their bytes.
//!
//! Time is counted in *positions*, which are indices in the order's sequence. A root is live from the first position that
//! uses any of its bytes to the last. If a read finds none of its bytes written, the contents come from before the run, so
//! it is live from the start. If any of it is kept or external, it is live to the end.

use std::ops::Range;

use crate::buffers::{Parent, Use};
use crate::byte_map::ByteMap;
use crate::lists::Lists;
use crate::{BufferId, Buffers, Error, Order};

/// Where a buffer lies within the outermost buffer that holds it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Anchor {
    pub(crate) root: BufferId,
    pub(crate) offset: usize,
}

/// Each buffer's anchor. The table is empty when every buffer is its own root.
#[derive(Clone, Debug)]
pub(crate) struct Anchors(Vec<Anchor>);

impl Anchors {
    /// Follows each buffer's parents to the top, in linear time however deep they go.
    pub(crate) fn new(count: usize, parent: impl Fn(BufferId) -> Option<Parent>) -> Self {
        if (0..count).all(|buffer| parent(buffer).is_none()) {
            return Self(Vec::new());
        }
        let one_step = |buffer| match parent(buffer) {
            Some(parent) => Anchor { root: parent.buffer, offset: parent.offset },
            None => Anchor { root: buffer, offset: 0 },
        };
        let mut anchors: Vec<Anchor> = (0..count).map(one_step).collect();
        let mut path = Vec::new();
        for mut buffer in 0..count {
            while anchors[anchors[buffer].root].root != anchors[buffer].root {
                path.push(buffer);
                buffer = anchors[buffer].root;
            }
            while let Some(inner) = path.pop() {
                let outer = anchors[anchors[inner].root];
                anchors[inner] = Anchor { root: outer.root, offset: outer.offset + anchors[inner].offset };
            }
        }
        Self(anchors)
    }

    pub(crate) fn of(&self, buffer: BufferId) -> Anchor {
        self.0.get(buffer).copied().unwrap_or(Anchor { root: buffer, offset: 0 })
    }

    pub(crate) fn root(&self, buffer: BufferId) -> BufferId {
        self.of(buffer).root
    }
}

/// A use of a buffer, at its position in the order.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Touch {
    pub(crate) position: usize,
    pub(crate) buffer: BufferId,
    pub(crate) writes: bool,
}

/// When a root's bytes matter.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Life {
    /// The positions from the first use to the last.
    start: u32,
    end: u32,
    pub(crate) from_start: bool,
    pub(crate) to_end: bool,
}

impl Life {
    pub(crate) fn last_use(self) -> usize {
        self.end as usize - 1
    }

    /// The positions at which it is live. A run of no tasks counts as one position, so that kept buffers stay apart.
    pub(crate) fn span(self, order: &Order) -> Range<usize> {
        let start = if self.from_start { 0 } else { self.start as usize };
        let end = if self.to_end { order.len().max(1) } else { self.end as usize };
        start..end
    }

    pub(crate) fn join(self, other: Self) -> Self {
        Self {
            start: self.start.min(other.start),
            end: self.end.max(other.end),
            from_start: self.from_start || other.from_start,
            to_end: self.to_end || other.to_end,
        }
    }
}

/// The uses of one root so far. Taking only minima and maxima of these leaves no branch to wait for a cache miss.
#[derive(Clone, Copy)]
struct Extent {
    /// Twice the position of the first use, and one more if that writes. So a read wins over a write at one position.
    opening: u32,
    /// The position after the last use, or 0 if there is none.
    end: u32,
}

impl Extent {
    const UNUSED: Self = Self { opening: u32::MAX, end: 0 };

    fn add_use(&mut self, position: u32, writes: bool) {
        self.opening = (2 * position + u32::from(writes)).min(self.opening);
        self.end = (position + 1).max(self.end);
    }

    fn life(self) -> Option<Life> {
        if self.end == 0 {
            return None;
        }
        Some(Life { start: self.opening / 2, end: self.end, from_start: self.opening.is_multiple_of(2), to_end: false })
    }
}

pub(crate) struct Liveness {
    /// Through views and parts, but not through in-place offers.
    pub(crate) anchors: Anchors,
    /// By root. One that is neither used nor kept has none.
    pub(crate) lives: Vec<Option<Life>>,
}

impl Liveness {
    pub(crate) fn new(buffers: &Buffers, order: &Order) -> Result<Self, Error> {
        buffers.validate()?;
        order.validate()?;
        let anchors = Anchors::new(buffers.len(), |buffer| buffers.buffers[buffer].parent());
        let mut extents = vec![Extent::UNUSED; buffers.len()];
        for used in &buffers.uses {
            extents[anchors.root(used.buffer())].add_use(order.position(used.task())? as u32, used.writes);
        }
        let mut lives: Vec<Option<Life>> = extents.into_iter().map(Extent::life).collect();
        for (id, _) in buffers.buffers.iter().enumerate().filter(|(_, buffer)| buffer.kept || buffer.external) {
            let unused = Life { start: 0, end: 1, from_start: true, to_end: true };
            lives[anchors.root(id)].get_or_insert(unused).to_end = true;
        }
        let mut liveness = Self { anchors, lives };
        if !liveness.anchors.0.is_empty() {
            liveness.find_tiled_inputs(buffers, order);
        }
        Ok(liveness)
    }

    /// A root whose first use writes only some of it may still have contents from before the run, in its other bytes.
    fn find_tiled_inputs(&mut self, buffers: &Buffers, order: &Order) {
        let root_of = |used: &Use| self.anchors.root(used.buffer());
        let mut is_tiled = vec![false; buffers.len()];
        for used in buffers.uses.iter().filter(|used| used.writes) {
            is_tiled[root_of(used)] |= buffers.buffers[used.buffer()].size < buffers.buffers[root_of(used)].size;
        }
        let mut uses: Vec<&Use> = buffers.uses.iter().filter(|used| is_tiled[root_of(used)]).collect();
        uses.sort_unstable_by_key(|used| (root_of(used), order.position_of_known(used.task()), used.writes));
        for uses in uses.chunk_by(|left, right| root_of(left) == root_of(right)) {
            let mut written = ByteMap::new();
            for used in uses {
                let Anchor { root, offset } = self.anchors.of(used.buffer());
                let bytes = offset as u64..(offset + buffers.buffers[used.buffer()].size) as u64;
                if used.writes {
                    written.set(bytes, ());
                } else if !bytes.is_empty()
                    && written.get(bytes).next().is_none()
                    && let Some(life) = &mut self.lives[root]
                {
                    life.from_start = true;
                }
            }
        }
    }

    /// Each root's uses, with their positions in the `order` that this was made from.
    pub(crate) fn touches(&self, buffers: &Buffers, order: &Order) -> Lists<Touch> {
        let touches = buffers.uses.iter().map(|used| {
            let touch =
                Touch { position: order.position_of_known(used.task()), buffer: used.buffer(), writes: used.writes };
            (self.anchors.root(used.buffer()), touch)
        });
        Lists::group(buffers.len(), touches)
    }
}
