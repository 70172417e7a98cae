//! The check for races against a comparison of every pair of uses.

use std::ops::Range;

use oarlock_gc::{Buffers, Options, Order, Violation, check_races};
use proptest::collection::vec;
use proptest::prelude::*;

const TASKS: usize = 6;

#[derive(Clone, Debug)]
struct Use {
    task: usize,
    bytes: Range<usize>,
    writes: bool,
}

fn uses() -> impl Strategy<Value = Vec<Use>> {
    let used = (0..TASKS, 0..12_usize, 0..5_usize, any::<bool>());
    vec(used.prop_map(|(task, start, size, writes)| Use { task, bytes: start..start + size, writes }), 1..8)
}

/// One buffer of 16 bytes. Its upper half is a part, through which go the uses that lie within that.
fn declare(uses: &[Use]) -> Buffers {
    let mut buffers = Buffers::new();
    let whole = buffers.add(16, 1);
    let part = buffers.add(8, 1);
    assert!(buffers.offer_inside(part, whole, 8));
    for Use { task, bytes, writes } in uses {
        let view = match bytes.start.checked_sub(8) {
            Some(offset) => buffers.add_view(part, offset, bytes.len()),
            None => buffers.add_view(whole, bytes.start, bytes.len()),
        };
        if *writes { buffers.write(*task, view) } else { buffers.read(*task, view) }
    }
    buffers
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn the_checkers_find_a_race_exactly_when_there_is_one(uses in uses(), mut edges in vec((0..TASKS, 0..TASKS), 0..24)) {
        edges.retain(|(before, after)| before < after);
        edges.sort_unstable();
        let mut ancestors = [0_u32; TASKS];
        edges.iter().for_each(|&(before, after)| ancestors[after] |= ancestors[before] | 1 << before);
        let race = |first: &Use, second: &Use| {
            let overlap = first.bytes.clone().any(|byte| second.bytes.contains(&byte));
            first.task < second.task && overlap && (first.writes || second.writes) && ancestors[second.task] >> first.task & 1 == 0
        };
        let races = uses.iter().flat_map(|first| uses.iter().filter(|second| race(first, second)).map(|second| (first.task, second.task)));
        let races: Vec<_> = races.collect();

        let buffers = declare(&uses);
        let order = Order::from_edges(&Vec::from_iter(0..TASKS), edges).unwrap();
        let verdict = check_races(&buffers, &order);
        match verdict {
            Err(Violation::Race { buffer: 0, first, second, .. }) => prop_assert!(races.contains(&(first, second))),
            _ => prop_assert_eq!((&verdict, races), (&Ok(()), vec![])),
        }
        prop_assert_eq!(buffers.plan(&order, Options::default()).unwrap().check(&buffers, &order), verdict);
    }
}
