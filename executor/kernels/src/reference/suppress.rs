//! Non-maximum suppression, by sorting all candidates and comparing them one pair at a time.

use oarlock_ir::{Decay, Suppress};

use super::{Prepared, kernel};
use crate::Request;
use crate::boxes::{Contest, Contests, Rank, rank};
use crate::halt::Halt;

pub fn prepare(request: &Request<'_>, rules: &Suppress) -> Prepared {
    let contests = Contests::new(request, rules)?;
    let record_words = contests.count() * contests.record_words();
    kernel(record_words + 2 * contests.boxes, move |call| {
        let (records, rest) = call.scratch::<u64>().split_at_mut(record_words);
        let (ranks, own_overlaps) = rest.split_at_mut(contests.boxes);
        let operands = contests.operands(call);
        for (number, record) in records.chunks_exact_mut(contests.record_words()).enumerate() {
            let contest = operands(number);
            let candidates = candidates(&contests, &contest, ranks);
            let kept = &mut record[1..];
            let count = match contests.rules.decay {
                None => keep_apart(&contests, &contest, candidates, kept, call.halt),
                Some(decay) => {
                    let own_overlaps = bytemuck::cast_slice_mut(own_overlaps);
                    lower(&contests, &contest, decay, candidates, own_overlaps, kept, call.halt)
                }
            };
            record[0] = count as u64;
        }
        contests.list(call, records);
        Ok(())
    })
}

/// The candidates, the best first.
fn candidates<'a>(contests: &Contests, contest: &Contest<'_>, ranks: &'a mut [Rank]) -> &'a [Rank] {
    let mut count = 0;
    for (number, &score) in contest.scores.iter().enumerate() {
        if contest.floor.is_none_or(|floor| score > floor) {
            ranks[count] = rank(score, contest.first + number);
            count += 1;
        }
    }
    ranks[..count].sort_unstable();
    &ranks[..contests.rules.candidates(count)]
}

fn overlap(contests: &Contests, contest: &Contest<'_>, candidate: Rank, better: Rank) -> f32 {
    let rectangle = |rank| contests.measure.rectangle(contest.numbers(rank));
    contests.measure.overlap(&rectangle(candidate), &rectangle(better))
}

/// Fills `kept` by the greedy rule, and returns the count.
fn keep_apart(contests: &Contests, contest: &Contest<'_>, candidates: &[Rank], kept: &mut [Rank], halt: Halt) -> usize {
    let mut threshold = contest.threshold;
    let mut count = 0;
    for &candidate in halt.cut(candidates) {
        let is_apart = |&better: &Rank| overlap(contests, contest, candidate, better) <= threshold;
        if count < kept.len() && kept[..count].iter().all(is_apart) {
            kept[count] = candidate;
            count += 1;
            threshold = contests.tightened(threshold);
        }
    }
    count
}

/// Fills `kept` by the matrix rule, and returns the count.
fn lower(
    contests: &Contests,
    contest: &Contest<'_>,
    decay: Decay,
    candidates: &[Rank],
    own_overlaps: &mut [f32],
    kept: &mut [Rank],
    halt: Halt,
) -> usize {
    let mut count = 0;
    for (number, &candidate) in halt.cut(candidates).enumerate() {
        let mut largest = 0.0_f32;
        let mut mildness = f32::INFINITY;
        for (&better, &own_overlap) in candidates[..number].iter().zip(&*own_overlaps) {
            let overlap = overlap(contests, contest, candidate, better);
            largest = largest.max(overlap);
            mildness = mildness.min(contests.mildness(decay, overlap, own_overlap));
        }
        own_overlaps[number] = largest;
        if let Some(lowered) = Contests::lowered(decay, candidate, mildness, contest.threshold)
            && count < kept.len()
        {
            kept[count] = lowered;
            count += 1;
        }
    }
    count
}
