//! Handles, and switching to a caller's stream.

#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};

use oarlock_device::sim::{Call, Simulator};
use oarlock_device::{Buffer, ContextPool, Error, Stream};

use crate::{SEEDS, contents, fill, increment};

fn workspaces() -> ContextPool<Buffer> {
    ContextPool::new(|device| device.allocate(16))
}

fn first_byte(stream: &Stream, buffer: &Buffer) -> u8 {
    contents(stream, buffer)[0]
}

#[test]
fn a_handle_taken_before_a_switch_allocates_and_launches_on_the_new_stream() {
    let simulator = Simulator::new(1);
    let pool = workspaces();
    let device = simulator.device();
    let mut binding = pool.bind();
    let handle = binding.handle(device).unwrap();
    let mut shared = device.allocate(4).unwrap();
    binding.context(handle).unwrap().stream.launch(fill("before", &mut shared, 5)).unwrap();

    let callers = device.create_stream().unwrap();
    assert_eq!(binding.switch(&callers), Ok(handle));
    assert_eq!((simulator.count(Call::Synchronize), simulator.statistics().queued), (0, 1), "the host blocked");

    let context = binding.context(handle).unwrap();
    assert_eq!(context.stream.id(), callers.id());
    let mut fresh = context.stream.device().allocate(4).unwrap();
    context.stream.launch(increment(&mut shared)).unwrap();
    context.stream.copy((&shared, 0), (&mut fresh, 0), 4).unwrap();
    assert_eq!(first_byte(&callers, &fresh), 6);
}

#[test]
fn a_switch_to_the_stream_that_is_in_use_does_nothing() {
    let simulator = Simulator::new(1);
    let pool = ContextPool::new(|_| Ok(0));
    let device = simulator.device();
    let callers = device.create_stream().unwrap();
    for is_switched in [false, true] {
        let mut binding = pool.bind();
        let handle = if is_switched { binding.switch(&callers) } else { binding.handle(device) }.unwrap();
        let current = binding.context(handle).unwrap().stream.clone();
        // SAFETY: `current` is dropped after the last use of this.
        let borrowed = unsafe { device.borrow_stream(current.as_raw()) };
        let calls = || (simulator.count(Call::Record), simulator.count(Call::Wait), simulator.statistics());
        let before = calls();
        for stream in [&current, &borrowed] {
            assert_eq!(binding.switch(stream), Ok(handle));
            *binding.context(handle).unwrap().state += 1;
            *binding.switch_scoped(stream).unwrap().context(handle).unwrap().state += 1;
        }
        let context = binding.context(handle).unwrap();
        assert_eq!((*context.state, context.stream.id(), calls()), (4, current.id(), before));
    }
}

#[test]
fn the_state_follows_every_switch_and_its_work_stays_in_order() {
    for seed in 0..SEEDS / 4 {
        let simulator = Simulator::new(seed);
        let mut random = fastrand::Rng::with_seed(seed);
        let device = simulator.device();
        let streams = [(); 3].map(|()| device.create_stream().unwrap());
        let pool = workspaces();
        for lease in 0..4 {
            let mut binding = pool.bind();
            let handle = binding.handle(device).unwrap();
            let context = binding.context(handle).unwrap();
            if lease == 0 {
                context.stream.fill(context.state, 0).unwrap();
            }
            for _ in 0..5 {
                binding.switch(&streams[random.usize(..3)]).unwrap();
                let mut switched = binding.switch_scoped(&streams[random.usize(..3)]).unwrap();
                let context = switched.context(handle).unwrap();
                context.stream.launch(increment(context.state)).unwrap();
            }
        }
        let mut binding = pool.bind();
        let handle = binding.handle(device).unwrap();
        let context = binding.context(handle).unwrap();
        assert_eq!((first_byte(context.stream, context.state), pool.idle_count()), (20, 0));
    }
}

#[test]
fn a_switch_leaves_other_bindings_alone_and_a_stale_handle_is_an_error() {
    let simulator = Simulator::new(1);
    let pool = workspaces();
    let other_pool = workspaces();
    let device = simulator.device();
    let mut first = pool.bind();
    let mut second = pool.bind();
    let a = first.handle(device).unwrap();
    let b = second.handle(device).unwrap();
    let before = second.context(b).unwrap().stream.id();
    first.switch(&device.create_stream().unwrap()).unwrap();
    assert_eq!(second.context(b).unwrap().stream.id(), before);

    let mut foreign = other_pool.bind();
    foreign.handle(device).unwrap();
    assert_eq!([second.context(a).err(), foreign.context(a).err()], [const { Some(Error::StaleHandle) }; 2]);
    first.release(a).unwrap();
    assert_ne!(first.handle(device).unwrap(), a);
    assert_eq!(first.context(a).err(), Some(Error::StaleHandle));
}

#[test]
fn a_state_that_cannot_be_made_gives_its_own_error_and_leaves_nothing() {
    let simulator = Simulator::new(1);
    let pool = ContextPool::<()>::new(|device| Err(Error::failed(device.place(), "no library")));
    assert_eq!(pool.bind().handle(simulator.device()).unwrap_err().to_string(), "sim failed: no library");
    assert_eq!((pool.idle_count(), simulator.statistics().streams), (0, 0));
}

#[test]
fn a_scoped_switch_is_undone_by_a_return_and_by_a_panic() {
    let simulator = Simulator::new(2);
    let pool = workspaces();
    let device = simulator.device();
    let mut binding = pool.bind();
    let handle = binding.handle(device).unwrap();
    let callers = device.create_stream().unwrap();
    let own = binding.context(handle).unwrap().stream.clone();
    let mut buffer = device.allocate(1).unwrap();
    own.launch(fill("start", &mut buffer, 0)).unwrap();
    for panics in [false, true] {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let mut switched = binding.switch_scoped(&callers).unwrap();
            switched.context(handle).unwrap().stream.launch(increment(&mut buffer)).unwrap();
            assert!(!panics, "planted");
        }));
        assert_eq!((outcome.is_err(), binding.context(handle).unwrap().stream.id()), (panics, own.id()));
        own.launch(increment(&mut buffer)).unwrap();
    }
    assert_eq!(first_byte(&own, &buffer), 4);
}

#[test]
fn alternating_two_streams_ten_thousand_times_keeps_memory_flat() {
    let simulator = Simulator::new(3);
    let pool = workspaces();
    let device = simulator.device();
    let mut binding = pool.bind();
    let streams = [(); 2].map(|()| device.create_stream().unwrap());
    let mut counter = device.allocate(1).unwrap();
    let handle = binding.switch(&streams[0]).unwrap();
    streams[0].launch(fill("start", &mut counter, 0)).unwrap();
    let mut held = Vec::new();
    for turn in 1..=10_000 {
        binding.switch(&streams[turn % 2]).unwrap();
        binding.context(handle).unwrap().stream.launch(increment(&mut counter)).unwrap();
        held.extend((turn % 2500 == 0).then(|| simulator.statistics()));
    }
    assert!(
        held.iter().all(|now| (now.bytes, now.streams, now.events) == (17, 3, 1) && now.queued <= 1024),
        "{held:?}"
    );
    assert_eq!(simulator.count(Call::Synchronize), 0);
    assert_eq!(first_byte(&streams[0], &counter), (10_000 % 256) as u8);
}

#[test]
fn a_new_stream_at_a_destroyed_ones_address_waits_for_the_context_and_contexts_stay_few() {
    let simulator = Simulator::new(4);
    let pool = workspaces().external_limit(2);
    let device = simulator.device();
    let mut addresses = Vec::new();
    for round in 0..50 {
        let owner = device.create_stream().unwrap();
        addresses.push(owner.as_raw());
        let mut binding = pool.bind();
        // SAFETY: `owner` is dropped after the binding.
        let handle = binding.switch(&unsafe { device.borrow_stream(owner.as_raw()) }).unwrap();
        let context = binding.context(handle).unwrap();
        for _ in 0..8 {
            context.stream.launch(fill("use", &mut *context.state, round)).unwrap();
        }
        drop(binding);
        owner.record().expect("a borrowed stream is not destroyed");
    }
    assert!(addresses.iter().all(|&address| address == addresses[0]));
    assert_eq!(pool.idle_count(), 2);
    drop(pool);
    assert_eq!((simulator.take_faults(), simulator.statistics().bytes), (vec![], 0));
}
