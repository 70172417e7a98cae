//! The offset planner against brute force, and its checker against a comparison of every pair.

use std::ops::Range;

use oarlock_gc::{Effort, Error, Item, Options, Violation, check_offsets, pack};
use proptest::collection::vec;
use proptest::prelude::*;

#[derive(Clone, Debug)]
struct Piece {
    lifetime: Range<u64>,
    size: u64,
    alignment: u64,
}

impl Piece {
    fn meets(&self, other: &Piece) -> bool {
        self.lifetime.start < other.lifetime.end && other.lifetime.start < self.lifetime.end
    }
}

fn items(pieces: &[Piece]) -> Vec<Item> {
    pieces.iter().map(|piece| Item::new(piece.lifetime.clone(), piece.size).alignment(piece.alignment)).collect()
}

fn thorough() -> Options {
    Options::default().effort(Effort::Steps(100_000_000))
}

fn pieces(counts: Range<usize>) -> impl Strategy<Value = Vec<Piece>> {
    let piece = (0..7_u64, 1..4_u64, 1..6_u64, prop_oneof![4 => Just(1_u64), 1 => Just(2), 1 => Just(4)]);
    let piece = piece.prop_map(|(start, length, size, alignment)| Piece {
        lifetime: start..start + length,
        size: size.next_multiple_of(alignment),
        alignment,
    });
    vec(piece, counts)
}

/// Rectangles that tile a strip exactly, so that the bound can be met, and only with no byte to spare.
fn tiling() -> impl Strategy<Value = Vec<Piece>> {
    vec((1..5_usize, 1..9_u64), 60).prop_map(|shapes| {
        let mut levels = [0; 10];
        let top = 20;
        let mut pieces = Vec::new();
        for (length, size) in shapes.into_iter().cycle() {
            let start = (0..levels.len()).min_by_key(|&time| levels[time]).unwrap();
            let level = levels[start];
            if level == top {
                break;
            }
            let end = start + levels[start..].iter().take(length).take_while(|&&other| other == level).count();
            let size = size.min(top - level);
            levels[start..end].fill(level + size);
            pieces.push(Piece { lifetime: start as u64..end as u64, size, alignment: 1 });
        }
        pieces
    })
}

fn clashes(pieces: &[Piece], offsets: &[u64], index: usize) -> bool {
    (0..index).any(|other| {
        pieces[index].meets(&pieces[other])
            && offsets[index] < offsets[other] + pieces[other].size
            && offsets[other] < offsets[index] + pieces[index].size
    })
}

/// Drops the pieces in every order, each onto those before it.
fn lowest_height(pieces: &[Piece], tops: &mut [u64], floor: u64, mut best: u64) -> u64 {
    let height = tops.iter().copied().max().unwrap_or(0);
    if height >= best || !tops.contains(&0) {
        return height.min(best);
    }
    for index in 0..pieces.len() {
        let under = (0..pieces.len()).filter(|&other| pieces[index].meets(&pieces[other])).map(|other| tops[other]);
        let offset = under.max().unwrap_or(0).next_multiple_of(pieces[index].alignment);
        if tops[index] == 0 && offset >= floor {
            tops[index] = offset + pieces[index].size;
            best = lowest_height(pieces, tops, offset, best);
            tops[index] = 0;
        }
    }
    best
}

/// Tries every offset of every piece that is not fixed. The fixed ones come first, and `offsets` starts with theirs.
fn fits(pieces: &[Piece], offsets: &mut Vec<u64>, height: u64) -> bool {
    let index = offsets.len();
    let Some(piece) = pieces.get(index) else { return true };
    (0..height).step_by(piece.alignment as usize).filter(|offset| offset + piece.size <= height).any(|offset| {
        offsets.push(offset);
        let does_fit = !clashes(pieces, offsets, index) && fits(pieces, offsets, height);
        offsets.pop();
        does_fit
    })
}

/// The items with the first few fixed, each at its slot times its alignment, and the offsets of those.
fn fix(pieces: &[Piece], slots: &[u64]) -> (Vec<Item>, Vec<u64>) {
    let offsets: Vec<u64> = pieces.iter().zip(slots).map(|(piece, slot)| slot * piece.alignment).collect();
    let mut items = items(pieces);
    for (item, &offset) in items.iter_mut().zip(&offsets) {
        *item = item.offset(offset);
    }
    (items, offsets)
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn the_search_finds_and_proves_the_optimum_round_fixed_items(pieces in pieces(3..8), slots in vec(0..5_u64, 1..4)) {
        let (items, mut fixed) = fix(&pieces, &slots);
        let outcome = pack(&items, thorough());
        if (0..fixed.len()).any(|index| clashes(&pieces, &fixed, index)) {
            prop_assert!(matches!(outcome, Err(Error::FixedOverlap(..))), "{:?}", outcome);
            return Ok(());
        }
        let packing = outcome.unwrap();
        let lower = packing.height() - 1;
        prop_assert!(packing.is_optimal() && packing.offsets().starts_with(&fixed));
        prop_assert_eq!(check_offsets(&items, packing.offsets(), packing.height()), Ok(()));
        let is_ruled_out = lower < packing.lower_bound() || fixed.iter().zip(&pieces).any(|(offset, piece)| offset + piece.size > lower);
        prop_assert!(is_ruled_out || !fits(&pieces, &mut fixed, lower));
        prop_assert!(matches!(pack(&items, thorough().capacity(lower)), Err(Error::Impossible { .. })), "at {}", lower);
    }

    #[test]
    fn a_tiling_is_put_back_together_round_some_of_its_pieces(pieces in tiling(), stride in 2..6_usize) {
        let mut items = items(&pieces);
        let known = pack(&items, thorough().capacity(20)).unwrap();
        for (item, &offset) in items.iter_mut().zip(known.offsets()).step_by(stride) {
            *item = item.offset(offset);
        }
        prop_assert_eq!(check_offsets(&items, pack(&items, thorough().capacity(20)).unwrap().offsets(), 20), Ok(()));
        for effort in [Effort::Fast, Effort::Steps(0)] {
            let packing = pack(&items, Options::default().effort(effort)).unwrap();
            prop_assert_eq!(check_offsets(&items, packing.offsets(), packing.height()), Ok(()));
        }
    }

    #[test]
    fn the_search_finds_and_proves_the_optimum(pieces in pieces(0..9)) {
        let items = items(&pieces);
        let optimum = lowest_height(&pieces, &mut vec![0; pieces.len()], 0, u64::MAX);
        for options in [thorough(), thorough().capacity(optimum)] {
            let packing = pack(&items, options).unwrap();
            prop_assert_eq!(packing.height(), optimum);
            prop_assert_eq!(check_offsets(&items, packing.offsets(), optimum), Ok(()));
        }
        prop_assert!(pack(&items, thorough()).unwrap().is_optimal());
        if let Some(capacity) = optimum.checked_sub(1) {
            let refusal = pack(&items, thorough().capacity(capacity));
            let is_exact = matches!(refusal, Err(Error::Impossible { capacity: asked, needed, .. }) if (asked, needed) == (capacity, optimum));
            prop_assert!(is_exact, "{:?}", refusal);
        }
    }

    #[test]
    fn a_tiling_is_put_back_together(pieces in tiling()) {
        let items = items(&pieces);
        let packing = pack(&items, thorough().capacity(20)).unwrap();
        prop_assert_eq!(check_offsets(&items, packing.offsets(), 20), Ok(()));
    }

    #[test]
    fn every_effort_gives_a_valid_packing_and_the_same_one_twice(pieces in pieces(0..60), steps in 0..50_000_u64) {
        let items = items(&pieces);
        for effort in [Effort::Fast, Effort::Steps(0), Effort::Steps(steps)] {
            let packing = pack(&items, Options::default().effort(effort)).unwrap();
            prop_assert_eq!(check_offsets(&items, packing.offsets(), packing.height()), Ok(()));
            let live = |time| pieces.iter().filter(|piece| piece.lifetime.contains(&time)).map(|piece| piece.size).sum();
            prop_assert_eq!(Some(packing.lower_bound()), (0..10).map(live).max());
            prop_assert_eq!(pack(&items, Options::default().effort(effort)), Ok(packing));
        }
    }

    #[test]
    fn the_checker_rejects_a_moved_offset_exactly_when_it_clashes(pieces in pieces(1..12), moved: usize, slot in 0..6_u64) {
        let items = items(&pieces);
        let mut offsets = pack(&items, Options::default()).unwrap().offsets().to_vec();
        offsets[moved % pieces.len()] = slot * pieces[moved % pieces.len()].alignment;
        let is_wrong = (0..pieces.len()).any(|index| clashes(&pieces, &offsets, index));
        prop_assert_eq!(matches!(check_offsets(&items, &offsets, 1000), Err(Violation::Overlap(..))), is_wrong);
    }
}

/// No more than 4 bytes are ever live, but no packing is lower than 5.
fn awkward() -> Vec<Item> {
    let rows = [(0..1, 2), (0..2, 2), (1..3, 1), (1..4, 1), (2..3, 1), (2..4, 1), (3..5, 2), (4..5, 2)];
    rows.into_iter().map(|(lifetime, size)| Item::new(lifetime, size)).collect()
}

#[test]
fn impossible_is_told_apart_from_not_found() {
    let with = |steps| pack(&awkward(), Options::default().capacity(4).effort(Effort::Steps(steps)));
    assert!(matches!(with(1_000_000), Err(Error::Impossible { capacity: 4, needed: 5, .. })));
    assert!(matches!(with(0), Err(Error::NotFound { capacity: 4, .. })));
}

#[test]
fn a_problem_too_dense_for_lists_of_conflicts_is_packed_tightly() {
    let item = |index: u64| Item::new(index..index + 500 + index * 7919 % 3000, 1 + index * 104_729 % 5000);
    let items: Vec<Item> = (0..6000).map(item).collect();
    let packing = pack(&items, Options::default()).unwrap();
    assert_eq!(check_offsets(&items, packing.offsets(), packing.height()), Ok(()));
    assert!(packing.height() < packing.lower_bound() / 10 * 11, "{} for {}", packing.height(), packing.lower_bound());
}

#[test]
fn a_problem_too_dense_for_lists_of_conflicts_is_packed_round_fixed_items() {
    let item = |index: u64| Item::new(index..index + 100 + index * 7919 % 600, 1 + index * 104_729 % 5000);
    let fixed = |index: u64| Item::new(index * 50..index * 50 + 900, 3000).offset(index % 20 * 50_000);
    let items: Vec<Item> = (0..2000).map(item).chain((0..40).map(fixed)).collect();
    let packing = pack(&items, Options::default()).unwrap();
    assert_eq!(check_offsets(&items, packing.offsets(), packing.height()), Ok(()));
    assert!(packing.height() < packing.lower_bound() / 4 * 5, "{} for {}", packing.height(), packing.lower_bound());
}

#[test]
fn empty_items_take_no_room() {
    let items = [Item::new(0..5, 0), Item::new(3..3, 100), Item::new(0..u64::MAX, 8)];
    let packing = pack(&items, Options::default()).unwrap();
    assert_eq!((packing.offsets(), packing.height()), (&[0, 0, 0][..], 8));
}

#[test]
fn bad_items_are_errors() {
    let error = |items: &[Item], options| pack(items, options).unwrap_err();
    let item = Item::new(0..1, 1);
    let default = Options::default();
    assert_eq!(error(&[item, Item::new(Range { start: 2, end: 1 }, 1)], default), Error::InvalidLifetime(1));
    assert_eq!(error(&[item.alignment(3)], default), Error::InvalidAlignment(3));
    assert_eq!(error(&[item.alignment(4).offset(2)], default), Error::InvalidOffset(0));
    assert_eq!(error(&[item.offset(u64::MAX)], default), Error::Overflow);
    assert_eq!(error(&[item.offset(3), item, item.offset(3)], default), Error::FixedOverlap(0, 2));
    assert_eq!(error(&[item], default.alignment(0)), Error::InvalidAlignment(0));
    assert_eq!(error(&[Item::new(0..1, u64::MAX)], default.alignment(64)), Error::Overflow);
    assert_eq!(error(&[Item::new(0..1, 1 << 62); 4], default), Error::Overflow);
}

#[test]
fn the_checker_names_other_faults() {
    let items = [Item::new(0..1, 8).alignment(4)];
    assert_eq!(check_offsets(&items, &[2], 16), Err(Violation::Misaligned(0)));
    assert_eq!(check_offsets(&[items[0].offset(8)], &[4], 16), Err(Violation::Misplaced(0)));
    assert_eq!(check_offsets(&items, &[12], 16), Err(Violation::OutOfBounds(0)));
    assert!(matches!(check_offsets(&items, &[], 16), Err(Violation::Count { buffers: 1, places: 0, .. })));
}
