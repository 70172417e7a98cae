//! Gives every buffer a location: buffers that share bytes become one block, and blocks are packed into an arena.
//!
//! A *block* is a root together with its views, its parts, and the inputs that were overwritten in place to make any of
//! them. It is one size and one span of time, which is all that the packer needs to know on one lane. On several, it is
//! also told which blocks are sure not to be live together.

use std::ops::Range;

use crate::buffers::Parent;
use crate::in_place::accept_offers;
use crate::liveness::{Anchor, Anchors, Life, Liveness};
use crate::pack::{Block, Concurrency, Fixed, pack_blocks};
use crate::{BufferId, Buffers, Error, Options, Order, Violation, check_locations};

/// How many uses are looked up at a time: enough to overlap their cache misses, and few enough to stay in the first cache.
const BATCH: usize = 256;

/// Where a buffer's first byte is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// The external buffer that holds it, or `None` for the arena. It may be the buffer itself, and is never a view.
    pub external: Option<BufferId>,
    /// From the start of that buffer, or of the arena.
    pub offset: usize,
}

impl Location {
    /// At this offset in the arena.
    pub fn in_arena(offset: usize) -> Self {
        Self { external: None, offset }
    }

    /// At this offset in an external buffer.
    pub fn in_external(buffer: BufferId, offset: usize) -> Self {
        Self { external: Some(buffer), offset }
    }
}

/// A location for every buffer, valid for one [`Order`]. It holds offsets and no memory.
///
/// Methods panic on a buffer that is out of range, as indexing a slice does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    locations: Vec<Location>,
    lifetimes: Vec<Option<Range<u32>>>,
    arena_size: usize,
    arena_alignment: usize,
    lower_bound: usize,
}

impl Buffers {
    /// Takes what in-place offers it can, then places everything that is not external in one arena.
    ///
    /// Two buffers share bytes only if every use of one happens before every use of the other, or by an offer.
    pub fn plan(&self, order: &Order, options: Options) -> Result<Plan, Error> {
        let liveness = Liveness::new(self, order)?;
        let sharing = accept_offers(self, order, &liveness)?;
        let homes = Anchors::new(self.len(), |buffer| match sharing.successor(buffer) {
            Some(successor) => Some(Parent { buffer: successor, offset: 0 }),
            None => self.buffers[buffer].parent(),
        });
        let lives = joined_lives(&liveness, &homes);

        let mut blocks = Vec::with_capacity(self.len());
        let mut fixed = Vec::new();
        let mut block_indices = vec![None; self.len()];
        for (root, buffer) in self.buffers.iter().enumerate() {
            let Some(life) = lives[root] else { continue };
            if !buffer.external && buffer.size > 0 {
                let alignment = sharing.alignment(self, root);
                block_indices[root] = Some(blocks.len() as u32);
                let mut options = options;
                if let Some(&offset) = self.fixed.get(&root) {
                    fixed.push(Fixed { block: blocks.len(), offset: offset as u64, buffer: root });
                    options.alignment = 1;
                }
                blocks.push(Block::new(life.span(order), buffer.size as u64, alignment as u64, options)?);
            }
        }
        let mut concurrency = None;
        if order.lane_count() > 1 {
            let concurrency = concurrency.insert(Concurrency::new(order, blocks.len()));
            self.note_uses(concurrency, order, |buffer| block_indices[homes.root(buffer)]);
            for (&life, &block) in lives.iter().zip(&block_indices) {
                if let (Some(life), Some(block)) = (life, block) {
                    concurrency.extend_to_run(block as usize, life);
                }
            }
        }
        // Tables go as soon as they can, since a large program is planned at the speed of fresh pages.
        drop((lives, sharing));
        let packing = pack_blocks(&blocks, fixed, concurrency.as_ref(), options)?;
        // No allocation can be larger than `isize::MAX`.
        let arena_size = isize::try_from(packing.height()).map_err(|_| Error::Overflow)? as usize;
        let arena_alignment = blocks.iter().map(|block| block.alignment).fold(options.alignment, u64::max);

        drop((blocks, concurrency));

        let locate = |Anchor { root, offset }| match block_indices[root] {
            Some(block) => Location::in_arena(packing.offsets()[block as usize] as usize + offset),
            None if self.buffers[root].external => Location::in_external(root, offset),
            None => Location::in_arena(self.fixed.get(&root).map_or(0, |start| start + offset)),
        };
        let lifetime = |buffer| {
            let span = liveness.lives[liveness.anchors.root(buffer)]?.span(order);
            Some(span.start as u32..span.end as u32)
        };
        Ok(Plan {
            locations: (0..self.len()).map(|buffer| locate(homes.of(buffer))).collect(),
            lifetimes: (0..self.len()).map(lifetime).collect(),
            arena_size,
            arena_alignment: usize::try_from(arena_alignment).map_err(|_| Error::Overflow)?,
            lower_bound: packing.lower_bound() as usize,
        })
    }

    /// Tells `concurrency` of every use of a buffer that is in a block.
    fn note_uses(&self, concurrency: &mut Concurrency<'_>, order: &Order, block_of: impl Fn(BufferId) -> Option<u32>) {
        // Looking blocks up in a loop of its own keeps one cache miss from waiting for another.
        let mut looked_up = Vec::with_capacity(BATCH);
        for batch in self.uses.chunks(BATCH) {
            looked_up.extend(batch.iter().map(|used| (block_of(used.buffer()), order.position_of_known(used.task()))));
            for (block, position) in looked_up.drain(..) {
                if let Some(block) = block {
                    concurrency.add_use(block as usize, position);
                }
            }
        }
    }
}

/// The life of each buffer that has bytes of its own, joined with the lives of all that have moved into it.
fn joined_lives(liveness: &Liveness, homes: &Anchors) -> Vec<Option<Life>> {
    let mut lives: Vec<Option<Life>> = vec![None; liveness.lives.len()];
    for (buffer, &life) in liveness.lives.iter().enumerate() {
        if let Some(life) = life {
            let joined = lives[homes.root(buffer)].get_or_insert(life);
            *joined = joined.join(life);
        }
    }
    lives
}

impl Plan {
    /// Where `buffer` is. A task runs in place when its input and output have the same location.
    ///
    /// A buffer that needs no bytes, being empty or never used, is at the start of the arena unless its offset is fixed.
    /// The arena need not reach that far.
    pub fn location(&self, buffer: BufferId) -> Location {
        self.locations[buffer]
    }

    /// Every buffer's location, by id.
    pub fn locations(&self) -> &[Location] {
        &self.locations
    }

    /// The positions in the order's sequence at which `buffer` is live, if it ever is.
    /// A view or a part has the lifetime of the buffer that holds it.
    pub fn lifetime(&self, buffer: BufferId) -> Option<Range<usize>> {
        self.lifetimes[buffer].as_ref().map(|span| span.start as usize..span.end as usize)
    }

    /// The bytes that the arena must have.
    pub fn arena_size(&self) -> usize {
        self.arena_size
    }

    /// The alignment that the arena's first byte must have.
    pub fn arena_alignment(&self) -> usize {
        self.arena_alignment
    }

    /// The most arena bytes that are live at one position of the sequence, each size rounded up to its alignment and
    /// shared bytes counted once. Under lanes, buffers that are apart in the sequence may still have to be kept apart.
    pub fn lower_bound(&self) -> usize {
        self.lower_bound
    }

    /// Gives this plan to [`check_locations`].
    pub fn check(&self, buffers: &Buffers, order: &Order) -> Result<(), Violation> {
        check_locations(buffers, order, &self.locations, self.arena_size)
    }
}
