//! Which offers are taken and which refused, and what bad declarations do.

use oarlock_gc::{Buffers, Error, Location, Options, Order, Plan, Violation, check_locations};

fn plan(buffers: &Buffers, order: &Order) -> Plan {
    let plan = buffers.plan(order, Options::default()).unwrap();
    assert_eq!(plan.check(buffers, order), Ok(()));
    plan
}

/// Task 0 writes buffer 0. Task 2 reads it and writes buffer 1, and offers to do so in place.
fn element_wise() -> Buffers {
    let mut buffers = Buffers::new();
    let input = buffers.add(16, 4);
    let output = buffers.add(16, 4);
    buffers.write(0, input);
    buffers.read(2, input);
    buffers.write(2, output);
    buffers.offer_in_place(2, input, output);
    buffers
}

fn runs_in_place(order: &Order, change: impl FnOnce(&mut Buffers)) -> bool {
    let mut buffers = element_wise();
    change(&mut buffers);
    let plan = plan(&buffers, order);
    plan.location(0) == plan.location(1)
}

#[test]
fn an_input_is_overwritten_only_where_it_dies() {
    let order = Order::program(4);
    assert!(runs_in_place(&order, |buffers| buffers.read(1, 0)));
    assert!(!runs_in_place(&order, |buffers| buffers.read(3, 0)));
    assert!(!runs_in_place(&order, |buffers| buffers.keep(0)));
    assert!(!runs_in_place(&order, |buffers| buffers.mark_external(0).unwrap()));
    assert!(!runs_in_place(&order, |buffers| buffers.write(1, 1)));
    assert!(!runs_in_place(&order, |buffers| {
        let transposed = buffers.add_view(0, 0, 16);
        buffers.read(2, transposed);
    }));
}

#[test]
fn a_fixed_buffer_is_overwritten_only_by_one_that_is_fixed_in_its_place() {
    let order = Order::program(3);
    assert!(!runs_in_place(&order, |buffers| buffers.fix_offset(0, 0).unwrap()));
    assert!(!runs_in_place(&order, |buffers| buffers.fix_offset(1, 0).unwrap()));
    assert!(runs_in_place(&order, |buffers| (0..2).for_each(|buffer| buffers.fix_offset(buffer, 32).unwrap())));
}

#[test]
fn a_fixed_offset_is_refused_where_it_cannot_hold() {
    let mut buffers = element_wise();
    let [external, part] = [(); 2].map(|()| buffers.add(8, 4));
    let view = buffers.add_view(0, 4, 4);
    buffers.mark_external(external).unwrap();
    assert!(buffers.offer_inside(part, 1, 0));
    assert_eq!(buffers.fix_offset(9, 0), Err(Error::UnknownBuffer(9)));
    assert_eq!(buffers.fix_offset(external, 0), Err(Error::AlreadyPlaced(external)));
    assert_eq!(buffers.fix_offset(part, 0), Err(Error::AlreadyInside(part)));
    for offset in [0, 6, usize::MAX - 3] {
        assert_eq!(buffers.fix_offset(view, offset), Err(Error::InvalidOffset(view)));
    }
    buffers.fix_offset(view, 12).unwrap();
    assert_eq!(buffers.fix_offset(0, 0), Err(Error::AlreadyPlaced(0)));
    assert_eq!(buffers.mark_external(0), Err(Error::AlreadyPlaced(0)));
    let roomy = buffers.add(64, 4);
    assert!(!buffers.offer_inside(0, roomy, 0));

    let order = Order::program(3);
    let mut locations = plan(&buffers, &order).locations().to_vec();
    assert_eq!(locations[0], Location::in_arena(8));
    locations[0] = Location::in_arena(64);
    assert_eq!(check_locations(&buffers, &order, &locations, 128), Err(Violation::Misplaced(0)));
    buffers.fix_offset(1, 20).unwrap();
    assert_eq!(buffers.plan(&order, Options::default()), Err(Error::FixedOverlap(0, 1)));
}

#[test]
fn a_buffer_is_live_from_the_start_if_one_of_its_tiles_is_read_unwritten() {
    let mut buffers = Buffers::new();
    let image = buffers.add(16, 1);
    let [top, bottom] = [0, 8].map(|offset| buffers.add_view(image, offset, 8));
    let scratch = buffers.add_scratch(0, 16, 1);
    buffers.write(1, top);
    buffers.read(2, image);
    let order = Order::program(3);
    let shared = plan(&buffers, &order);
    assert_eq!(shared.location(scratch), shared.location(image));
    buffers.read(2, bottom);
    assert_eq!(plan(&buffers, &order).lifetime(image), Some(0..3));
    assert_eq!(shared.check(&buffers, &order), Err(Violation::Overlap(image, scratch)));
}

#[test]
fn a_reader_on_another_lane_keeps_the_input_alive() {
    let order = Order::from_relation(&[0, 1, 2], |first, second| first == 0 && second > 0).unwrap();
    assert!(runs_in_place(&order, |_| {}));
    assert!(!runs_in_place(&order, |buffers| buffers.read(1, 0)));
}

#[test]
fn a_chain_in_place_moves_into_an_external_concatenation() {
    let mut buffers = element_wise();
    let inner = buffers.add(32, 4);
    let outer = buffers.add(48, 4);
    assert!(buffers.offer_inside(inner, outer, 8));
    assert!(buffers.offer_inside(1, inner, 16));
    buffers.mark_external(outer).unwrap();
    assert_eq!(buffers.mark_external(1), Err(Error::AlreadyInside(1)));
    let plan = plan(&buffers, &Order::program(3));
    assert_eq!(plan.locations()[..2], [Location::in_external(outer, 24); 2]);
    assert_eq!(plan.arena_size(), 0);
}

#[test]
fn an_input_joins_a_concatenation_only_once_that_is_live() {
    for is_live in [false, true] {
        let moves = runs_in_place(&Order::program(3), |buffers| {
            let sibling = buffers.add(16, 4);
            let whole = buffers.add(32, 4);
            buffers.write(usize::from(!is_live), sibling);
            assert!(buffers.offer_inside(sibling, whole, 0) && buffers.offer_inside(1, whole, 16));
        });
        assert_eq!(moves, is_live);
    }
}

#[test]
fn a_part_is_refused_where_it_cannot_lie() {
    let mut buffers = Buffers::new();
    let [placed, part, external, twin] = [(); 4].map(|()| buffers.add(8, 4));
    let whole = buffers.add(24, 4);
    let slice = buffers.add_view(part, 4, 4);
    buffers.mark_external(external).unwrap();
    assert!(buffers.offer_inside(placed, whole, 8));
    for (refused, offset) in
        [(placed, 0), (external, 0), (slice, 0), (part, 4), (part, 12), (part, 20), (part, usize::MAX)]
    {
        assert!(!buffers.offer_inside(refused, whole, offset), "buffer {refused} at {offset}");
    }
    let roomy = buffers.add(24, 4);
    assert!(!buffers.offer_inside(part, roomy, 2));
    assert!(buffers.offer_inside(part, twin, 0));
    assert!(!buffers.offer_inside(twin, part, 0));
}

#[test]
fn the_checker_refuses_reuse_that_was_not_offered_or_is_shifted() {
    let order = Order::program(3);
    let at = Location::in_arena;
    assert_eq!(check_locations(&element_wise(), &order, &[at(0), at(4)], 32), Err(Violation::Overlap(0, 1)));
    assert_eq!(check_locations(&element_wise(), &order, &[at(0), at(18)], 64), Err(Violation::Misaligned(1)));
    assert_eq!(check_locations(&element_wise(), &order, &[at(0), at(20)], 32), Err(Violation::OutOfBounds(1)));
    let mut buffers = Buffers::new();
    buffers.add_scratch(0, 16, 4);
    buffers.add_scratch(0, 16, 4);
    assert_eq!(check_locations(&buffers, &order, &[at(0), at(0)], 32), Err(Violation::Overlap(0, 1)));
}

#[test]
fn a_buffer_is_released_after_the_last_use_of_any_view() {
    let mut buffers = element_wise();
    let view = buffers.add_view(0, 4, 4);
    let idle = buffers.add(1, 1);
    buffers.read(1, view);
    buffers.keep(1);
    let order = Order::sequence(&[0, 2, 1]).unwrap();
    let releases = buffers.releases(&order).unwrap();
    assert_eq!([0, 1, 2].map(|task| releases.after(task)), [&[][..], &[0], &[]]);
    assert_eq!((releases.last_users(view), releases.unused()), (&[1][..], &[idle][..]));
    let plan = plan(&buffers, &order);
    assert_eq!([0, 1, idle].map(|buffer| plan.lifetime(buffer)), [Some(0..3), Some(1..3), None]);
}

#[test]
fn bad_declarations_are_errors() {
    let error = |declare: fn(&mut Buffers)| {
        let mut buffers = element_wise();
        declare(&mut buffers);
        buffers.plan(&Order::program(3), Options::default().alignment(64)).unwrap_err()
    };
    assert_eq!(error(|buffers| buffers.read(0, 9)), Error::UnknownBuffer(9));
    assert_eq!(error(|buffers| buffers.read(3, 0)), Error::UnknownTask(3));
    assert_eq!(error(|buffers| buffers.read(usize::MAX, 0)), Error::UnknownTask(usize::MAX));
    assert_eq!(element_wise().releases(&Order::program(1 << 31)).unwrap_err(), Error::TooLarge);
    assert_eq!(error(|buffers| _ = buffers.add(8, 0)), Error::InvalidAlignment(0));
    assert_eq!(error(|buffers| _ = buffers.add_view(0, 1, usize::MAX)), Error::ViewOutOfBounds(2));
    assert_eq!(error(|buffers| _ = buffers.add_scratch(0, usize::MAX, 1)), Error::Overflow);
    assert_eq!(Order::sequence(&[0, 0]).unwrap_err(), Error::InvalidOrder(0));
    assert_eq!(Order::sequence(&[0, 2]).unwrap_err(), Error::InvalidOrder(2));
    assert_eq!(Order::from_edges(&[0, 1], [(1, 0)]).unwrap_err(), Error::InvalidOrder(0));
    assert_eq!(Order::from_edges(&[0, 1], [(0, 2)]).unwrap_err(), Error::UnknownTask(2));
    assert!(Order::from_edges(&[], []).unwrap().is_empty());
    assert_eq!(Order::lanes(&[0, 1], |_| 0, |_, _| false).unwrap_err(), Error::InvalidOrder(1));
    assert_eq!(Order::lanes(&[0, 1], |task| task, |first, _| first == 1).unwrap_err(), Error::InvalidOrder(0));
}

#[test]
fn the_numbers_of_lanes_cost_nothing() {
    const TASKS: usize = 200_000;
    let sequence = Vec::from_iter(0..TASKS);
    let mut buffers = Buffers::new();
    let lane_of = |task| if task == TASKS - 1 { task } else { 0 };
    let order = Order::lanes(&sequence, lane_of, |first, second| first < second && second < TASKS - 1).unwrap();
    for task in [0, 1, TASKS - 1] {
        buffers.add_scratch(task, 8, 1);
    }
    assert_eq!(buffers.plan(&order, Options::default()).unwrap().arena_size(), 16);
}

#[test]
#[should_panic(expected = "task 2 has ended twice")]
fn a_task_cannot_end_twice() {
    let releases = element_wise().releases(&Order::program(3)).unwrap();
    let countdown = releases.countdown();
    countdown.end_task(2, drop);
    countdown.end_task(2, drop);
}

/// Task 1 adds to what a cache held before the run, and could take the place of its input if that were all that it wrote.
#[test]
fn nothing_moves_into_an_external_buffer_that_is_updated() {
    let mut buffers = Buffers::new();
    let rows = buffers.add(16, 4);
    let cache = buffers.add(16, 4);
    buffers.mark_external(cache).unwrap();
    buffers.write(0, rows);
    buffers.add_uses(1, [rows, cache], [cache]);
    buffers.offer_in_place(1, rows, cache);
    let order = Order::program(2);
    assert_eq!(plan(&buffers, &order).location(rows), Location::in_arena(0));
    let moved = [Location::in_external(cache, 0); 2];
    assert!(matches!(check_locations(&buffers, &order, &moved, 0), Err(Violation::Overlap(..))));
}
