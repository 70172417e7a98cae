//! The planner's input: buffers, their views, the tasks that use them, and offers to share bytes.
//!
//! Buffers nest in two ways. A *view* names some of the bytes of its *owner*, and using it keeps all of that live. A *part* is a
//! buffer that has been placed inside a *whole*, and has uses of its own. Owner and whole are both a buffer's *parent*, and
//! following parents to the top gives its *root*: the buffer that really needs bytes.

use std::collections::BTreeMap;

use crate::{BufferId, Error, MOST_ENTRIES, TaskId};

/// Packed into 32 bytes, because a large program pays for each page that it touches.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Buffer {
    pub(crate) size: usize,
    alignment_log2: u8,
    owner: u32,
    /// Together with `offset` and `is_held`, this is [`parent`](Self::parent) in less room.
    holder: u32,
    offset: usize,
    is_held: bool,
    /// A shortcut towards the outermost whole, or the buffer itself if it is that.
    outer: u32,
    pub(crate) external: bool,
    pub(crate) kept: bool,
}

impl Buffer {
    pub(crate) fn alignment(&self) -> usize {
        1 << self.alignment_log2
    }

    /// The buffer that a view shows. Anything that is not a view is its own owner.
    pub(crate) fn owner(&self) -> BufferId {
        self.owner as usize
    }

    /// What holds these bytes: a view's owner, or the whole that a part was placed in.
    pub(crate) fn parent(&self) -> Option<Parent> {
        if self.is_held { Some(Parent { buffer: self.holder as usize, offset: self.offset }) } else { None }
    }

    fn held_by(self, holder: u32, offset: usize) -> Self {
        Self { holder, offset, is_held: true, ..self }
    }
}

/// A buffer that holds the bytes of another, and where in it they start.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Parent {
    pub(crate) buffer: BufferId,
    pub(crate) offset: usize,
}

/// A task's read or write of a buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Use {
    task: u32,
    buffer: u32,
    pub(crate) writes: bool,
}

impl Use {
    pub(crate) fn task(&self) -> TaskId {
        self.task as usize
    }

    pub(crate) fn buffer(&self) -> BufferId {
        self.buffer as usize
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct InPlaceOffer {
    pub(crate) task: TaskId,
    pub(crate) input: BufferId,
    pub(crate) output: BufferId,
}

/// Buffers and their uses, declared in any order. Ids count up from zero.
///
/// A buffer is live from its first use to its last, through all its views and parts. If a read finds none of its
/// bytes written, they come from before the run, and the buffer is live from the start.
///
/// Declaring never fails: the first mistake is reported by [`plan`](Self::plan) or [`releases`](Self::releases).
#[derive(Clone, Debug, Default)]
pub struct Buffers {
    pub(crate) buffers: Vec<Buffer>,
    pub(crate) uses: Vec<Use>,
    pub(crate) offers: Vec<InPlaceOffer>,
    /// The offsets in the arena that were fixed, by root.
    pub(crate) fixed: BTreeMap<BufferId, usize>,
    /// The end of each part, by its whole and its offset there.
    parts: BTreeMap<(BufferId, usize), usize>,
    mistake: Option<Error>,
}

impl Buffers {
    /// No buffers.
    pub fn new() -> Self {
        Self::default()
    }

    /// As [`new`](Self::new), with room for this many buffers.
    pub fn with_capacity(buffers: usize) -> Self {
        Self {
            buffers: Vec::with_capacity(buffers),
            uses: Vec::with_capacity(buffers.saturating_mul(3)),
            ..Self::default()
        }
    }

    /// Declares a buffer of `size` bytes, which may be zero.
    ///
    /// `alignment` is what the buffer cannot do without, and offers that would break it are refused. Give a merely
    /// preferred alignment, such as a cache line, to [`Options::alignment`](crate::Options::alignment) instead.
    pub fn add(&mut self, size: usize, alignment: usize) -> BufferId {
        if !alignment.is_power_of_two() {
            self.mistake.get_or_insert(Error::InvalidAlignment(alignment as u64));
        }
        let id = self.buffers.len();
        self.buffers.push(Buffer {
            size,
            alignment_log2: alignment.max(1).ilog2() as u8,
            owner: id as u32,
            holder: id as u32,
            offset: 0,
            is_held: false,
            outer: id as u32,
            external: false,
            kept: false,
        });
        id
    }

    /// Declares a buffer that only `task` uses.
    pub fn add_scratch(&mut self, task: TaskId, size: usize, alignment: usize) -> BufferId {
        let id = self.add(size, alignment);
        self.write(task, id);
        id
    }

    /// Declares a name for `size` bytes of `base`, from `offset` on.
    ///
    /// Using it keeps all of the buffer behind it live. Tasks that use views with no byte in common need no order.
    pub fn add_view(&mut self, base: BufferId, offset: usize, size: usize) -> BufferId {
        let known = self.get(base);
        let id = self.add(size, 1);
        let Some(viewed) = known else { return id };
        if offset.checked_add(size).is_none_or(|end| end > viewed.size) {
            self.mistake.get_or_insert(Error::ViewOutOfBounds(id));
            return id;
        }
        let view = self.buffers[id].held_by(viewed.owner, self.offset_in_owner(base) + offset);
        self.buffers[id] = Buffer { owner: viewed.owner, ..view };
        id
    }

    /// Says that a buffer, or the one behind a view, lives outside the arena, as inputs and results do.
    ///
    /// Its contents are never overwritten after its last use. Before a task first writes it, it may hold the input of
    /// an [in-place offer](Self::offer_in_place).
    ///
    /// Fails, changing nothing, if the buffer was already placed [inside](Self::offer_inside) another: copy it out.
    /// It also fails if the buffer has a [fixed offset](Self::fix_offset).
    pub fn mark_external(&mut self, buffer: BufferId) -> Result<(), Error> {
        let owner = self.buffers.get(buffer).ok_or(Error::UnknownBuffer(buffer))?.owner();
        if self.buffers[owner].parent().is_some() {
            return Err(Error::AlreadyInside(buffer));
        }
        if self.fixed.contains_key(&owner) {
            return Err(Error::AlreadyPlaced(buffer));
        }
        self.buffers[owner].external = true;
        Ok(())
    }

    /// Puts a buffer at this offset in the arena in every plan. For a view, the buffer behind it moves to suit.
    ///
    /// Others may still have its bytes while it is not live. It is held to its own alignment, and not to that of the
    /// [options](crate::Options::alignment).
    ///
    /// Fails, changing nothing, if the offset is misaligned, or if the buffer is external, inside another or fixed elsewhere.
    pub fn fix_offset(&mut self, buffer: BufferId, offset: usize) -> Result<(), Error> {
        let owner = self.buffers.get(buffer).ok_or(Error::UnknownBuffer(buffer))?.owner();
        let root = self.buffers[owner];
        if root.parent().is_some() {
            return Err(Error::AlreadyInside(buffer));
        }
        let start = offset.checked_sub(self.offset_in_owner(buffer)).ok_or(Error::InvalidOffset(buffer))?;
        if !start.is_multiple_of(root.alignment()) || start.checked_add(root.size).is_none() {
            return Err(Error::InvalidOffset(buffer));
        }
        if root.external || *self.fixed.entry(owner).or_insert(start) != start {
            return Err(Error::AlreadyPlaced(buffer));
        }
        Ok(())
    }

    /// Keeps a buffer's contents until the run ends. It is never released or overwritten.
    pub fn keep(&mut self, buffer: BufferId) {
        if let Some(named) = self.get(buffer) {
            self.buffers[named.owner()].kept = true;
        }
    }

    /// Says that `task` reads `buffer`.
    pub fn read(&mut self, task: TaskId, buffer: BufferId) {
        self.add_use(task, buffer, false);
    }

    /// Says that `task` writes `buffer`.
    pub fn write(&mut self, task: TaskId, buffer: BufferId) {
        self.add_use(task, buffer, true);
    }

    /// Says all that `task` [reads](Self::read) and [writes](Self::write), in one call.
    pub fn add_uses(
        &mut self,
        task: TaskId,
        reads: impl IntoIterator<Item = BufferId>,
        writes: impl IntoIterator<Item = BufferId>,
    ) {
        reads.into_iter().for_each(|buffer| self.read(task, buffer));
        writes.into_iter().for_each(|buffer| self.write(task, buffer));
    }

    /// Says that `task` still works if `output`, which it writes, has the same bytes as `input`, which it reads.
    ///
    /// The plan takes the offer only if all of this holds, and the first that it can of several for one output:
    ///
    /// - The two are the same size, and each is a whole buffer or a view of all of one.
    /// - `input` is not external, kept or inside another buffer.
    /// - Every other use of `input` happens before `task`, which does not also reach it through another view.
    /// - Every other use of `output` happens after `task`.
    /// - If `output` is inside another buffer, that whole is external or already live when `input` is first written.
    /// - Neither lies at a [fixed offset](Self::fix_offset), unless both are fixed at the same one.
    ///
    /// When `output` is external or inside another buffer, it is `input` that moves there.
    pub fn offer_in_place(&mut self, task: TaskId, input: BufferId, output: BufferId) {
        if self.is_declared(input) && self.is_declared(output) {
            self.offers.push(InPlaceOffer { task, input, output });
        }
    }

    /// Asks for `part` to be the bytes of `whole` from `offset` on, so that its producer writes straight into a
    /// concatenation. If this returns `true` it will be, in every plan, and the copy can be dropped.
    ///
    /// The whole may be external, or a part of something else, before or after this call. The offer is refused if
    /// the part is external, fixed, a view of less than a whole buffer, or already inside something; or if it would be
    /// misaligned, stick out, overlap another part or contain itself.
    #[must_use = "the part must be copied if the offer is refused"]
    pub fn offer_inside(&mut self, part: BufferId, whole: BufferId, offset: usize) -> bool {
        let Some(given) = self.get(part) else { return false };
        let Some(target) = self.get(whole) else { return false };
        let inner = self.buffers[given.owner()];
        let outer = self.buffers[target.owner()];
        let has_place = inner.external || inner.parent().is_some() || self.fixed.contains_key(&given.owner());
        let is_movable = given.size == inner.size && !has_place;
        if !is_movable || offset.checked_add(inner.size).is_none_or(|end| end > target.size) {
            return false;
        }
        let start = self.offset_in_owner(whole) + offset;
        let end = start + inner.size;
        let is_aligned = inner.alignment() <= outer.alignment() && start.is_multiple_of(inner.alignment());
        let nearest = self.parts.range((target.owner(), 0)..(target.owner(), end)).next_back();
        let is_taken = inner.size > 0 && nearest.is_some_and(|(_, &other_end)| other_end > start);
        if !is_aligned || is_taken || self.outermost(target.owner()) == given.owner() {
            return false;
        }
        if inner.size > 0 {
            self.parts.insert((target.owner(), start), end);
        }
        self.buffers[given.owner()] = Buffer { outer: target.owner, ..inner.held_by(target.owner, start) };
        true
    }

    /// The number of buffers and views.
    pub fn len(&self) -> usize {
        self.buffers.len()
    }

    /// Whether nothing is declared.
    pub fn is_empty(&self) -> bool {
        self.buffers.is_empty()
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        if self.len() + self.uses.len() + self.offers.len() > MOST_ENTRIES {
            return Err(Error::TooLarge);
        }
        match &self.mistake {
            Some(mistake) => Err(mistake.clone()),
            None => Ok(()),
        }
    }

    fn add_use(&mut self, task: TaskId, buffer: BufferId, writes: bool) {
        if !self.is_declared(buffer) {
            return;
        }
        match u32::try_from(task) {
            Ok(task) => self.uses.push(Use { task, buffer: buffer as u32, writes }),
            // No order is that long.
            Err(_) => _ = self.mistake.get_or_insert(Error::UnknownTask(task)),
        }
    }

    fn is_declared(&mut self, buffer: BufferId) -> bool {
        if buffer >= self.len() {
            self.mistake.get_or_insert(Error::UnknownBuffer(buffer));
        }
        buffer < self.len()
    }

    fn get(&mut self, buffer: BufferId) -> Option<Buffer> {
        if self.is_declared(buffer) { Some(self.buffers[buffer]) } else { None }
    }

    /// Where a view starts in the buffer that it shows. Anything else is all of itself.
    fn offset_in_owner(&self, buffer: BufferId) -> usize {
        let named = &self.buffers[buffer];
        if named.owner() == buffer { 0 } else { named.offset }
    }

    /// The outermost whole that a buffer is part of. It halves the path as it goes, so that deep nesting is not walked again and again.
    fn outermost(&mut self, mut buffer: BufferId) -> BufferId {
        while self.buffers[buffer].outer as usize != buffer {
            self.buffers[buffer].outer = self.buffers[self.buffers[buffer].outer as usize].outer;
            buffer = self.buffers[buffer].outer as usize;
        }
        buffer
    }
}
