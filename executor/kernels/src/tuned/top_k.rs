//! The `k` largest or smallest elements along an axis, in every number type.
//!
//! An element's bits become a *key*, an unsigned number that is the less the better the element is. A key and a position
//! together are an *entry*, so that ties go to the earlier by plain comparison.
//!
//! A line is read once. Its entries go to a buffer, and whenever that is full it is cut down to its best `k`. The worst of
//! those is the *bar*: a later element must have a lesser key to matter. Soon few do, and whole blocks are passed over by one
//! vectorised test. Cutting takes linear time and makes room for `k` more entries, so no order of the elements is slow.
//! For a small `k`, the best are simply kept in order, and each element that beats the last of them is inserted.
//!
//! Threads share the lines. Where there are too few, each line is split into parts, and the best of the parts' best are taken.

use std::ops::{BitAnd, BitXor, Not, Range};

use bytemuck::Pod;
use oarlock_ir::{DType, Scalar, geometry};

use super::rooms::Rooms;
use super::simd::{LINE_BYTES, tiered};
use super::strided::Strided;
use super::walk::share;
use crate::{Bytes, Call, Error, Kernel, Machine, Request, Tier};

/// So many elements are tested against the bar at once.
const BLOCK: usize = 32;
/// Up to this `k`, inserting an entry among the best costs less than its share of a cut.
const MOST_INSERTED: usize = 16;
/// A line is split only into parts that are at least so many times as long as the buffer, as each part fills it anew.
const LEAST_PART_BUFFERS: usize = 8;

/// The bits of an element, or its key.
trait Bits: Pod + Ord + Send + Sync + Not<Output = Self> + BitAnd<Output = Self> + BitXor<Output = Self> {
    type Entry: Pod + Ord + Send + Sync;
    const SIGN: Self;

    fn entry(self, position: usize) -> Self::Entry;
    fn key_of(entry: Self::Entry) -> Self;
    fn position_of(entry: Self::Entry) -> usize;
    fn negated(self) -> Self;
    /// [`pass_over`], for this type.
    fn pass_over(tier: Tier, order: &Order<Self>, elements: &[Self], bar: Self) -> usize;
}

macro_rules! bits {
    ($($bits:ty: $entry:ty),*) => {$(
        impl Bits for $bits {
            type Entry = $entry;
            const SIGN: Self = 1 << (Self::BITS - 1);

            #[inline(always)]
            fn entry(self, position: usize) -> $entry {
                <$entry>::from(self) << (<$entry>::BITS / 2) | position as $entry
            }

            fn key_of(entry: $entry) -> Self {
                (entry >> (<$entry>::BITS / 2)) as Self
            }

            fn position_of(entry: $entry) -> usize {
                entry as u32 as usize
            }

            #[inline(always)]
            fn negated(self) -> Self {
                self.wrapping_neg()
            }

            fn pass_over(tier: Tier, order: &Order<Self>, elements: &[Self], bar: Self) -> usize {
                tiered! {
                    unsafe fn widest(_simd: S, order: &Order<$bits>, elements: &[$bits], bar: $bits) -> usize {
                        pass_over(order, elements, bar)
                    }
                }
                // SAFETY: the tier is a machine's, and the function asks nothing else.
                unsafe { widest(tier, order, elements, bar) }
            }
        }
    )*};
}
bits!(u8: u64, u16: u64, u32: u64, u64: u128);

/// How the bits of one element type become keys.
struct Order<B> {
    /// For floats, the bits of infinity. Any greater magnitude is NaN.
    infinity: Option<B>,
    /// The bits that are flipped last: the sign of a signed type, and then all of them if the largest are wanted.
    flipped: B,
}

impl<B: Bits> Order<B> {
    fn new(dtype: DType, largest: bool) -> Self {
        let mut infinity = B::zeroed();
        dtype.write(Scalar::Float(f64::INFINITY), bytemuck::bytes_of_mut(&mut infinity));
        let is_unsigned = matches!(dtype, DType::U8 | DType::U16 | DType::U32 | DType::U64);
        let sign = if is_unsigned { B::zeroed() } else { B::SIGN };
        Self { infinity: dtype.is_float().then_some(infinity), flipped: if largest { !sign } else { sign } }
    }

    /// A float is first made the signed integer of the same order, in which the two zeros are one and NaN is the greatest.
    #[inline(always)]
    fn key(&self, bits: B) -> B {
        let Some(infinity) = self.infinity else { return bits ^ self.flipped };
        let magnitude = bits & !B::SIGN;
        let signed = if bits == magnitude { magnitude } else { magnitude.negated() };
        (if magnitude > infinity { !B::SIGN } else { signed }) ^ self.flipped
    }
}

/// How many of the elements, in whole blocks from the start, all fail to beat the bar.
#[inline(always)]
fn pass_over<B: Bits>(order: &Order<B>, elements: &[B], bar: B) -> usize {
    let mut passed = 0;
    for block in elements.as_chunks::<BLOCK>().0 {
        let mut is_beaten = false;
        for &bits in block {
            is_beaten |= order.key(bits) < bar;
        }
        if is_beaten {
            break;
        }
        passed += BLOCK;
    }
    passed
}

struct TopK<B> {
    tier: Tier,
    order: Order<B>,
    lines: usize,
    length: usize,
    /// The distance between a line's elements.
    inner: usize,
    kept: usize,
    /// The entries that the buffer holds.
    capacity: usize,
    /// Into how many parts each line is split. If several, their best entries come before the rooms in the scratch space.
    parts: usize,
    chunks: usize,
    rooms: Rooms<1>,
}

pub fn prepare(machine: &Machine, request: &Request<'_>, axis: i64, largest: bool) -> Option<Box<dyn Kernel>> {
    let x = request.operands[0].layout;
    let axis = geometry::axis(axis, x.rank()).ok()?;
    // An entry has 32 bits for the position.
    u32::try_from(x.shape[axis]).ok()?;
    Some(match x.dtype.size() {
        1 => Box::new(TopK::<u8>::new(machine, request, axis, largest)),
        2 => Box::new(TopK::<u16>::new(machine, request, axis, largest)),
        4 => Box::new(TopK::<u32>::new(machine, request, axis, largest)),
        _ => Box::new(TopK::<u64>::new(machine, request, axis, largest)),
    })
}

impl<B: Bits> TopK<B> {
    fn new(machine: &Machine, request: &Request<'_>, axis: usize, largest: bool) -> Self {
        const ELEMENTS_A_NANOSECOND: usize = 4;
        const NANOSECONDS_A_RESULT: usize = 30;
        let x = request.operands[0].layout;
        let result = &request.results[0];
        let length = x.shape[axis];
        let kept = result.shape[axis];
        let lines = result.count().checked_div(kept).unwrap_or(0);
        let capacity = (2 * kept + BLOCK).min(length);
        let most_parts = length / (LEAST_PART_BUFFERS * capacity).max(1);
        let parts = (machine.threads / lines.max(1)).min(most_parts).max(1);
        let nanoseconds = x.count() / ELEMENTS_A_NANOSECOND + result.count() * NANOSECONDS_A_RESULT;
        let chunks = machine.chunks(lines * parts, nanoseconds);
        Self {
            tier: machine.tier,
            order: Order::new(x.dtype, largest),
            lines,
            length,
            inner: x.shape[axis + 1..].iter().product(),
            kept,
            capacity,
            parts: if chunks > 1 { parts } else { 1 },
            chunks,
            rooms: Rooms::new(machine, chunks, [capacity * size_of::<B::Entry>() / size_of::<f32>()]),
        }
    }

    /// The bytes of one part's best entries.
    fn best_bytes(&self) -> usize {
        if self.parts > 1 { self.kept * size_of::<B::Entry>() } else { 0 }
    }

    fn rooms_start(&self) -> usize {
        (self.lines * self.parts * self.best_bytes()).next_multiple_of(LINE_BYTES)
    }

    /// Where a line starts in a tensor whose lines have this length.
    fn start(&self, line: usize, length: usize) -> usize {
        line / self.inner * length * self.inner + line % self.inner
    }

    /// Moves the best entries to the front, and returns the key of the worst of them.
    fn cut(&self, entries: &mut [B::Entry]) -> B {
        B::key_of(*entries.select_nth_unstable(self.kept - 1).1)
    }

    /// The next block of positions that may hold an element that beats the bar.
    #[inline(always)]
    fn next_block(&self, x: &[B], rest: Range<usize>, bar: B) -> Range<usize> {
        // The last blocks are not worth a call: in a short line, nearly every block has an element that beats the bar.
        let passed = if self.inner == 1 && rest.len() >= 2 * BLOCK {
            B::pass_over(self.tier, &self.order, &x[rest.clone()], bar)
        } else {
            0
        };
        rest.start + passed..rest.end.min(rest.start + passed + BLOCK)
    }

    /// Fills `best` with the best entries of some positions of the line that starts `x`.
    fn select_few(&self, x: &[B], positions: Range<usize>, best: &mut [B::Entry]) {
        let key = |position: usize| self.order.key(x[position * self.inner]);
        let mut next = positions.start + best.len();
        for (slot, position) in best.iter_mut().zip(positions.clone()) {
            *slot = key(position).entry(position);
        }
        best.sort_unstable();
        let mut bar = B::key_of(best[best.len() - 1]);
        while next < positions.end {
            let block = self.next_block(x, next..positions.end, bar);
            next = block.end;
            for position in block {
                if key(position) < bar {
                    // The worse of each pair moves on, and the last one drops out.
                    let mut moving = key(position).entry(position);
                    for slot in best.iter_mut() {
                        (*slot, moving) = (moving.min(*slot), moving.max(*slot));
                    }
                    bar = B::key_of(best[best.len() - 1]);
                }
            }
        }
    }

    /// Leaves at the front of the buffer the best entries of some positions of the line that starts `x`.
    fn select(&self, x: &[B], positions: Range<usize>, buffer: &mut [B::Entry]) {
        if self.kept <= MOST_INSERTED {
            return self.select_few(x, positions, &mut buffer[..self.kept]);
        }
        let key = |position: usize| self.order.key(x[position * self.inner]);
        let mut filled = buffer.len().min(positions.len());
        for (slot, position) in buffer.iter_mut().zip(positions.clone()) {
            *slot = key(position).entry(position);
        }
        let mut next = positions.start + filled;
        while next < positions.end {
            let bar = self.cut(&mut buffer[..filled]);
            filled = self.kept;
            while next < positions.end && filled + BLOCK <= buffer.len() {
                let block = self.next_block(x, next..positions.end, bar);
                next = block.end;
                for position in block {
                    // Writing every entry, and moving on only after one that beats the bar, needs no branch.
                    let key = key(position);
                    buffer[filled] = key.entry(position);
                    filled += usize::from(key < bar);
                }
            }
        }
        if filled > self.kept {
            self.cut(&mut buffer[..filled]);
        }
    }

    /// Sorts a line's best entries, and writes their elements and positions.
    ///
    /// # Safety
    /// The ranges must be the results, and nothing else may use this line of them.
    unsafe fn write(&self, x: &[B], line: usize, best: &mut [B::Entry], results: &[Bytes]) {
        let from = self.start(line, self.length);
        let to = self.start(line, self.kept);
        // SAFETY: the caller vouches for this line of the values.
        let mut values = unsafe { Strided::new(results[0], to * size_of::<B>(), self.inner) };
        // SAFETY: the caller vouches for this line of the positions.
        let mut positions = unsafe { Strided::new(results[1], to * size_of::<i64>(), self.inner) };
        best.sort_unstable();
        for (place, &entry) in best.iter().enumerate() {
            let position = B::position_of(entry);
            values.write(place, &[x[from + position * self.inner]]);
            positions.write(place, &[position as i64]);
        }
    }
}

impl<B: Bits> Kernel for TopK<B> {
    fn scratch(&self) -> usize {
        self.rooms_start().saturating_add(self.rooms.bytes())
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let x = call.input::<B>(0);
        let results = call.outputs;
        let [bests, rooms] = call.scratch.split([self.rooms_start(), self.rooms.bytes()]);
        call.crew.parallel_for(self.chunks, |chunk, member| {
            let [buffer] = self.rooms.areas(rooms, member);
            // SAFETY: the area is a part of the scratch space that only this member of the team uses.
            let buffer = &mut unsafe { buffer.as_slice_mut::<B::Entry>() }[..self.capacity];
            for number in share(self.lines * self.parts, chunk, self.chunks) {
                let line = number / self.parts;
                let positions = share(self.length, number % self.parts, self.parts);
                self.select(&x[self.start(line, self.length)..], positions, buffer);
                let best = &mut buffer[..self.kept];
                if self.parts == 1 {
                    // SAFETY: a line that is not split is in one chunk.
                    unsafe { self.write(x, line, best, results) };
                } else {
                    let own = bests.part(number * self.best_bytes(), self.best_bytes());
                    // SAFETY: each part is in one chunk, and has these entries to itself.
                    unsafe { own.as_slice_mut() }.copy_from_slice(best);
                }
            }
        });
        if self.parts > 1 {
            // SAFETY: the loop has ended, so nothing else uses the scratch space.
            let bests = unsafe { bests.as_slice_mut::<B::Entry>() };
            for (line, entries) in (0..self.lines).zip(bests.chunks_exact_mut(self.parts * self.kept)) {
                self.cut(entries);
                // SAFETY: the loop has ended, so nothing else uses the results.
                unsafe { self.write(x, line, &mut entries[..self.kept], results) };
            }
        }
        Ok(())
    }
}
