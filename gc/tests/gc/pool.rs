//! The pool's reuse rules and bounds, over an allocator that counts its bytes.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use oarlock_gc::{Allocator, Fence, Pool, PoolError, PoolOptions};
use proptest::collection::vec;
use proptest::prelude::*;

struct Device {
    size: usize,
    used: Arc<AtomicUsize>,
    peak: AtomicUsize,
}

struct Block {
    bytes: usize,
    used: Arc<AtomicUsize>,
}

impl Drop for Block {
    fn drop(&mut self) {
        self.used.fetch_sub(self.bytes, SeqCst);
    }
}

impl Allocator for Device {
    type Block = Block;
    type Error = &'static str;

    fn allocate(&self, bytes: usize) -> Result<Block, Self::Error> {
        if bytes > self.size - self.used.load(SeqCst) {
            return Err("out of memory");
        }
        self.peak.fetch_max(self.used.fetch_add(bytes, SeqCst) + bytes, SeqCst);
        Ok(Block { bytes, used: Arc::clone(&self.used) })
    }
}

#[derive(Clone, Default)]
struct Event(Arc<AtomicBool>);

impl Fence for Event {
    fn is_reached(&self) -> bool {
        self.0.load(SeqCst)
    }

    fn wait(&self) {
        self.0.store(true, SeqCst);
    }
}

fn pool_on(size: usize, options: PoolOptions) -> Pool<Device, Event> {
    Pool::new(Device { size, used: Arc::default(), peak: AtomicUsize::new(0) }, options)
}

fn pool(options: PoolOptions) -> Pool<Device, Event> {
    pool_on(1 << 30, options)
}

/// Whether the request is served from the cache. A new block is discarded, so that it leaves no trace.
fn hits(pool: &Pool<Device, Event>, stream: Option<u64>) -> bool {
    let before = pool.statistics().hits;
    drop(stream.map_or_else(|| pool.take(1000), |stream| pool.take_on(stream, 1000)).unwrap().detach());
    pool.statistics().hits > before
}

#[test]
fn a_block_is_reused_at_once_on_its_own_stream_only() {
    let pool = pool(PoolOptions::default());
    drop(pool.take_on(1, 1000));
    assert_eq!([None, Some(2), Some(1)].map(|stream| hits(&pool, stream)), [false, false, true]);
}

#[test]
fn another_stream_gets_a_block_once_every_fence_is_reached() {
    let pool = pool(PoolOptions::default());
    let first = Event::default();
    let second = Event::default();
    let mut lease = pool.take_on(1, 1000).unwrap();
    lease.set_fence(1, first.clone());
    lease.set_fence(2, second.clone());
    drop(lease);
    assert!(!hits(&pool, Some(1)));
    first.wait();
    assert!(!hits(&pool, Some(3)));
    second.wait();
    assert!(hits(&pool, Some(3)));
}

#[test]
fn the_limit_frees_cached_blocks_behind_their_fences_and_then_refuses() {
    let pool = pool(PoolOptions::default().limit(3000));
    let event = Event::default();
    pool.take_on(1, 2048).unwrap().set_fence(1, event.clone());
    let exact = pool.take(2999).unwrap();
    assert!(event.is_reached());
    assert_eq!(exact.capacity(), 2999);
    assert!(matches!(pool.take(2), Err(PoolError::Limit { requested: 2, live: 2999, limit: 3000, .. })));
    drop(exact);
    assert_eq!(pool.take(3000).unwrap().capacity(), 3000);
}

#[test]
fn a_failing_allocator_gets_the_cache_back_before_it_is_believed() {
    let pool = pool_on(3000, PoolOptions::default());
    drop(pool.take(2048));
    assert_eq!(pool.take(3000).unwrap().capacity(), 3000);
    let requested = usize::MAX;
    let refusal = pool.take(requested).unwrap_err();
    assert!(
        matches!(refusal, PoolError::Allocator { requested: asked, source: "out of memory", .. } if asked == requested)
    );
    assert_eq!(pool.statistics().live_bytes, 0);
}

#[test]
fn memory_is_flat_over_many_sizes() {
    let pool = pool(PoolOptions::default());
    (1..=10_000).for_each(|step| drop(pool.take(step * 4001).unwrap()));
    let statistics = pool.statistics();
    assert!(statistics.cached_bytes <= 2 * statistics.peak_bytes && statistics.misses < 200, "{statistics:?}");
    pool.trim(0);
    assert_eq!(pool.allocator().used.load(SeqCst), 0);
}

#[test]
fn an_oversized_block_does_not_flush_the_cache() {
    let pool = pool(PoolOptions::default().idle_limit(2000));
    drop(pool.take(1000));
    drop(pool.take(5000));
    assert!(hits(&pool, None));
}

#[test]
fn threads_stay_under_the_limit_together() {
    let pool = pool(PoolOptions::default().limit(4 * 9216));
    std::thread::scope(|scope| {
        for stream in 0..4 {
            let pool = &pool;
            scope.spawn(move || (0..2000).for_each(|step| drop(pool.take_on(stream, step * 7919 % 9000).unwrap())));
        }
    });
    assert!(pool.allocator().peak.load(SeqCst) <= 4 * 9216);
    assert_eq!(pool.statistics().live_bytes, 0);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn the_figures_match_the_allocator(actions in vec((0..4_u8, 0..3000_usize), 0..60)) {
        let pool = pool(PoolOptions::default().limit(8000).idle_limit(3000));
        let mut leases = Vec::new();
        for (action, number) in actions {
            let live = pool.statistics().live_bytes;
            match action {
                0 if !leases.is_empty() => drop(leases.swap_remove(number % leases.len())),
                1 => drop(leases.pop().map(oarlock_gc::Lease::detach)),
                _ => match pool.take(number) {
                    Ok(lease) => {
                        prop_assert!(lease.bytes >= number && lease.bytes <= (number + number / 8).max(64));
                        leases.push(lease);
                    }
                    Err(_) => prop_assert!(live + number > 8000),
                },
            }
            let statistics = pool.statistics();
            prop_assert_eq!(statistics.live_bytes, leases.iter().map(|lease| lease.bytes).sum::<usize>());
            prop_assert_eq!(statistics.live_bytes + statistics.cached_bytes, pool.allocator().used.load(SeqCst));
            prop_assert!(statistics.cached_bytes <= 3000 && pool.allocator().peak.load(SeqCst) <= 8000);
        }
    }
}

#[test]
fn exact_blocks_that_add_up_to_the_limit_fit_it() {
    let pool = pool(PoolOptions::default().limit(3003).exact(true));
    drop(pool.take(1002).unwrap());
    let leases = [1001; 3].map(|bytes| pool.take(bytes).unwrap());
    assert_eq!(leases.each_ref().map(|lease| lease.capacity()), [1001; 3]);
}

#[test]
fn a_detached_block_can_come_back_if_the_limit_has_room() {
    let pool = pool(PoolOptions::default().limit(1024));
    let [first, second] = [(); 2].map(|()| pool.take(1024).unwrap().detach());
    pool.adopt(1024, first);
    pool.adopt(1024, second);
    assert_eq!((pool.statistics().cached_bytes, pool.allocator().used.load(SeqCst)), (1024, 1024));
    drop(pool.take(1024).unwrap());
    assert_eq!(pool.statistics().hits, 1);
}

#[test]
fn a_block_is_freed_once_it_has_been_idle_for_whole_periods() {
    let pool = pool(PoolOptions::default());
    drop([4096, 1024, 64].map(|bytes| pool.take(bytes).unwrap()));
    let cached_after_a_period = |keep| {
        drop(pool.take(64).unwrap());
        pool.end_period(2, keep);
        pool.allocator().used.load(SeqCst)
    };
    assert_eq!([0, 0, 2000, 0, 0].map(cached_after_a_period), [5184, 5184, 1088, 64, 64]);
    assert_eq!(pool.statistics().misses, 3);
}

#[test]
fn a_charge_takes_its_room_from_the_cache_and_from_leases_until_it_is_dropped() {
    let used = Arc::new(AtomicUsize::new(0));
    let device = Device { size: usize::MAX, used: used.clone(), peak: AtomicUsize::new(0) };
    let pool: Pool<Device> = Pool::new(device, PoolOptions::default().limit(100).exact(true));
    drop(pool.take(60).unwrap());
    let charge = pool.charge(70).unwrap();
    assert_eq!((used.load(SeqCst), pool.statistics().charged_bytes), (0, 70));
    assert!(matches!(pool.take(31), Err(PoolError::Limit { .. })) && pool.charge(31).is_err());
    drop(charge);
    drop(pool.take(99).unwrap());

    let _outliving = pool.charge(1).unwrap();
    drop(pool);
    assert_eq!(used.load(SeqCst), 0);
}
