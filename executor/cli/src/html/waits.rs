//! Finds what each kernel of a run waited for: an instruction on another lane, or the stage before its own.

use std::collections::{BTreeMap, HashMap};

use oarlock_executor::Span;

/// Pairs of positions in `spans`, which are in order of their starts: one that waited, and the one that it waited for.
pub fn find(spans: &[Span]) -> Vec<[usize; 2]> {
    let end = |index: usize| spans[index].start + spans[index].duration;
    let mut waits = Vec::new();
    let mut earlier = HashMap::<_, Vec<usize>>::new();
    // For each micro-batch and stage so far, the span that ends last.
    let mut turns = BTreeMap::new();
    for (index, &Span { ref step, stage, micro_batch, start, .. }) in spans.iter().enumerate() {
        for (&lane, &instruction) in step.waits.iter().zip(&step.awaited) {
            let mut candidates = earlier.get(&(stage, lane, Some(instruction))).into_iter().flatten();
            waits.extend(candidates.rfind(|&&other| end(other) <= start).map(|&awaited| [index, awaited]));
        }
        earlier.entry((stage, step.lane, step.instruction)).or_default().push(index);

        let last = turns.get(&(micro_batch, stage)).copied();
        if last.is_none() {
            let before = turns.range((micro_batch, 0)..(micro_batch, stage)).next_back();
            waits.extend(before.map(|(_, &awaited)| [index, awaited]));
        }
        turns.insert((micro_batch, stage), last.filter(|&last| end(last) > end(index)).unwrap_or(index));
    }
    waits
}
