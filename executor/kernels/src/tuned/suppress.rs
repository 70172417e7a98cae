//! Non-maximum suppression that sorts only the candidates that it visits.
//!
//! Threads share the contests. One quick pass over a contest's scores finds the candidates. They are then sorted a batch at
//! a time, the best first, since a contest that may keep few boxes is often over long before its last candidate. The boxes
//! that a candidate must be compared with are its *rivals*. They are stored in groups with an array for each coordinate, so
//! that the comparisons compile to vector instructions.

use oarlock_ir::{Decay, Suppress};

use super::rooms::Rooms;
use super::simd::{LINE_BYTES, tiered};
use super::walk::share;
use crate::boxes::{Contest, Contests, Rank, Rectangle, rank};
use crate::halt::Halt;
use crate::{Call, Error, Kernel, Machine, Request, Tier};

/// The rivals in a group, which fill the widest vector.
const GROUP: usize = 16;
/// So many scores are passed over at once if none is above the floor.
const SCANNED: usize = 64;
/// No smaller batch is worth a pass over the remaining candidates.
const LEAST_BATCH: usize = 64;
/// The deadline is looked at once in so many candidates.
const BETWEEN_LOOKS: usize = 256;

struct Suppression {
    contests: Contests,
    tier: Tier,
    chunks: usize,
    /// Each has the ranks of a contest's candidates, and its rivals. The records of all contests come before the rooms.
    rooms: Rooms<2>,
}

pub fn prepare(machine: &Machine, request: &Request<'_>, rules: &Suppress) -> Option<Box<dyn Kernel>> {
    const SCORES_A_NANOSECOND: usize = 4;
    const PAIRS_A_NANOSECOND: usize = 8;
    let contests = Contests::new(request, rules).ok()?;
    let rivals = if rules.decay.is_some() { rules.candidates(contests.boxes) } else { contests.most };
    let each = contests.boxes / SCORES_A_NANOSECOND + rivals.saturating_mul(rivals) / PAIRS_A_NANOSECOND;
    let chunks = machine.chunks(contests.count(), contests.count().saturating_mul(each));
    let bytes = [contests.boxes * size_of::<Rank>(), rivals.div_ceil(GROUP) * size_of::<Group>()];
    let rooms = Rooms::new(machine, chunks, bytes.map(|bytes| bytes / size_of::<f32>()));
    Some(Box::new(Suppression { contests, tier: machine.tier, chunks, rooms }))
}

impl Suppression {
    fn record_bytes(&self) -> usize {
        self.contests.record_words() * size_of::<u64>()
    }

    fn rooms_start(&self) -> usize {
        (self.contests.count() * self.record_bytes()).next_multiple_of(LINE_BYTES)
    }
}

impl Kernel for Suppression {
    fn scratch(&self) -> usize {
        self.rooms_start().saturating_add(self.rooms.bytes())
    }

    fn chunks(&self) -> usize {
        self.chunks
    }

    fn run(&self, call: &Call<'_>) -> Result<(), Error> {
        let contests = &self.contests;
        let operands = contests.operands(call);
        let halt = call.halt;
        let [records, rooms] = call.scratch.split([self.rooms_start(), self.rooms.bytes()]);
        call.crew.parallel_for(self.chunks, |chunk, member| {
            let [ranks, groups] = self.rooms.areas(rooms, member);
            // SAFETY: the area is a part of the scratch space that only this member of the team uses.
            let ranks = unsafe { ranks.as_slice_mut() };
            // SAFETY: the area is another part of the scratch space that only this member of the team uses.
            let groups = unsafe { groups.as_slice_mut() };
            for number in share(contests.count(), chunk, self.chunks) {
                let record = records.part(number * self.record_bytes(), self.record_bytes());
                // SAFETY: each contest is in one chunk, and has a record of its own.
                let record = unsafe { record.as_slice_mut::<u64>() };
                let rivals = Rivals { groups, count: 0 };
                // SAFETY: the tier is the machine's, and the function asks nothing else.
                let count =
                    unsafe { hold(self.tier, contests, &operands(number), ranks, rivals, &mut record[1..], halt) };
                record[0] = count as u64;
            }
        });
        // SAFETY: the loop has ended, so nothing else uses the scratch space.
        contests.list(call, unsafe { records.as_slice_mut() });
        Ok(())
    }
}

/// For each of some rivals: its four bounds, its area, and its largest overlap with a better box.
type Group = [[f32; GROUP]; 6];

struct Rivals<'a> {
    groups: &'a mut [Group],
    count: usize,
}

#[inline(always)]
fn rival([left, top, right, bottom, area, _]: &Group, slot: usize) -> Rectangle {
    Rectangle { low: [left[slot], top[slot]], high: [right[slot], bottom[slot]], area: area[slot] }
}

impl Rivals<'_> {
    #[inline(always)]
    fn push(&mut self, Rectangle { low, high, area }: Rectangle, own_overlap: f32) {
        let group = &mut self.groups[self.count / GROUP];
        let slot = self.count % GROUP;
        for (column, number) in group.iter_mut().zip([low[0], low[1], high[0], high[1], area, own_overlap]) {
            // A group's spare slots repeat its first rival, which changes no outcome.
            if slot == 0 {
                *column = [number; GROUP];
            }
            column[slot] = number;
        }
        self.count += 1;
    }

    #[inline(always)]
    fn groups(&self) -> &[Group] {
        &self.groups[..self.count.div_ceil(GROUP)]
    }

    /// Whether a box overlaps each rival by at most the threshold.
    #[inline(always)]
    fn admit(&self, contests: &Contests, candidate: &Rectangle, threshold: f32) -> bool {
        for group in self.groups() {
            let mut apart = 0;
            for slot in 0..GROUP {
                apart += u32::from(contests.measure.overlap(candidate, &rival(group, slot)) <= threshold);
            }
            if apart < GROUP as u32 {
                return false;
            }
        }
        true
    }

    /// Makes a box a rival, and returns the least [mildness](Contests::mildness) of the others towards it.
    #[inline(always)]
    fn join(&mut self, contests: &Contests, decay: Decay, candidate: Rectangle) -> f32 {
        let mut largest = [0.0_f32; GROUP];
        let mut least = [f32::INFINITY; GROUP];
        for group @ [.., own_overlaps] in self.groups() {
            for slot in 0..GROUP {
                let overlap = contests.measure.overlap(&candidate, &rival(group, slot));
                let mildness = contests.mildness(decay, overlap, own_overlaps[slot]);
                largest[slot] = if overlap > largest[slot] { overlap } else { largest[slot] };
                least[slot] = if mildness < least[slot] { mildness } else { least[slot] };
            }
        }
        self.push(candidate, largest.into_iter().fold(0.0, f32::max));
        least.into_iter().fold(f32::INFINITY, f32::min)
    }
}

/// Writes the ranks of the candidates, in no order, and returns their count.
#[inline(always)]
fn find_candidates(contest: &Contest<'_>, ranks: &mut [Rank]) -> usize {
    let Some(floor) = contest.floor else {
        for (number, (slot, &score)) in ranks.iter_mut().zip(contest.scores).enumerate() {
            *slot = rank(score, contest.first + number);
        }
        return contest.scores.len();
    };
    let mut count = 0;
    for (block, scores) in contest.scores.chunks(SCANNED).enumerate() {
        if !scores.iter().fold(false, |any, &score| any | (score > floor)) {
            continue;
        }
        for (number, &score) in scores.iter().enumerate() {
            // Writing every rank, and moving on only after a candidate's, needs no branch.
            ranks[count] = rank(score, contest.first + block * SCANNED + number);
            count += usize::from(score > floor);
        }
    }
    count
}

/// Moves the `count` best ranks to the front, in order.
fn sort_best(ranks: &mut [Rank], count: usize) {
    if count < ranks.len() {
        ranks.select_nth_unstable(count);
    }
    ranks[..count].sort_unstable();
}

tiered! {
    /// Holds one contest. Fills `kept` from its start, and returns the count.
    unsafe fn hold(
        _simd: S,
        contests: &Contests,
        contest: &Contest<'_>,
        ranks: &mut [Rank],
        rivals: Rivals<'_>,
        kept: &mut [Rank],
        halt: Halt<'_>,
    ) -> usize {
        let mut rivals = rivals;
        let found = find_candidates(contest, ranks);
        let candidates = contests.rules.candidates(found);
        let mut threshold = contest.threshold;
        let mut count = 0;
        let mut sorted = 0;
        for number in 0..candidates {
            if count == kept.len() || (number % BETWEEN_LOOKS == BETWEEN_LOOKS - 1 && halt.is_due()) {
                break;
            }
            if number == sorted {
                // Each batch at least triples what is sorted, so there are few passes over the rest.
                let batch = (2 * sorted.max(kept.len())).max(LEAST_BATCH).min(candidates - sorted);
                sort_best(&mut ranks[sorted..found], batch);
                sorted += batch;
            }
            let candidate = ranks[number];
            let rectangle = contests.measure.rectangle(contest.numbers(candidate));
            let outcome = match contests.rules.decay {
                Some(decay) => Contests::lowered(decay, candidate, rivals.join(contests, decay, rectangle), threshold),
                None if rivals.admit(contests, &rectangle, threshold) => {
                    rivals.push(rectangle, 0.0);
                    threshold = contests.tightened(threshold);
                    Some(candidate)
                }
                None => None,
            };
            if let Some(rank) = outcome {
                kept[count] = rank;
                count += 1;
            }
        }
        count
    }
}
