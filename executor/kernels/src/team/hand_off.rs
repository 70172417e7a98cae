//! How loops are opened, claimed and awaited. `tests/hand_off.rs` checks this file against the memory model.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, PoisonError};

use super::threads::{AtomicBool, AtomicU64, AtomicUsize, Idle, ThreadPool, UnsafeCell};

type Body<'a> = dyn Fn(usize, Crew<'_>) + Sync + 'a;

/// One loop that is open for others to help with.
#[repr(align(128))]
struct Job {
    /// The chunks that are unclaimed: the first in the high half, and one past the last in the low half.
    unclaimed: AtomicU64,
    unfinished: AtomicUsize,
    /// Written only while no chunk is unclaimed or unfinished, and read only by whoever holds a chunk.
    body: UnsafeCell<Option<*const Body<'static>>>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: `body` is handed over through `unclaimed` and handed back through `unfinished`, and what it points to is
// `Sync`.
unsafe impl Sync for Job {}
// SAFETY: `body` points to something `Sync`, so it may be called from whichever thread has the job.
unsafe impl Send for Job {}

impl Job {
    /// The owner claims from the front and helpers from the back, so that each meets the same data kernel after kernel.
    fn claim(&self, from_front: bool) -> Option<usize> {
        let take = |range: u64| {
            (range >> 32 < range & 0xffff_ffff).then(|| if from_front { range + (1 << 32) } else { range - 1 })
        };
        let range = self.unclaimed.fetch_update(Acquire, Relaxed, take).ok()?;
        Some(if from_front { range >> 32 } else { (range & 0xffff_ffff) - 1 } as usize)
    }

    /// Runs chunks until none is unclaimed, and says whether there were any.
    fn work(&self, from_front: bool, crew: Crew<'_>) -> bool {
        let mut worked = false;
        while let Some(chunk) = self.claim(from_front) {
            // SAFETY: the owner set `body` before it opened this chunk, and neither changes it nor returns until the
            // chunk is counted as finished.
            let body = self.body.with(|body| unsafe { (*body).map(|body| &*body) });
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| body.map(|body| body(chunk, crew)))) {
                *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
            }
            self.unfinished.fetch_sub(1, Release);
            worked = true;
        }
        worked
    }
}

struct Shared {
    /// One for each member, then one for the lanes.
    jobs: Box<[Job]>,
    /// For each worker, whether it has been asked for and has not left. The caller is member 0.
    recruited: Box<[AtomicBool]>,
    running: AtomicBool,
}

/// The threads that one run at a time may use. It is kept from run to run, and costs nothing while idle.
pub struct Team {
    shared: Arc<Shared>,
    pool: Option<Arc<ThreadPool>>,
}

impl Team {
    /// The caller, and as many workers as the pool has threads.
    pub fn new(pool: Option<Arc<ThreadPool>>) -> Self {
        let size = 1 + pool.as_ref().map_or(0, |pool| pool.current_num_threads());
        let job = |_| Job {
            unclaimed: AtomicU64::new(0),
            unfinished: AtomicUsize::new(0),
            body: UnsafeCell::default(),
            panic: Mutex::new(None),
        };
        let jobs = (0..=size).map(job).collect();
        let recruited = (0..size).map(|_| AtomicBool::new(false)).collect();
        Self { shared: Arc::new(Shared { jobs, recruited, running: AtomicBool::new(false) }), pool }
    }

    /// Calls `run` as the team's first member. Workers leave when it ends.
    pub fn lead<R>(&mut self, run: impl FnOnce(Crew<'_>) -> R) -> R {
        struct Dismiss<'a>(&'a Shared);
        impl Drop for Dismiss<'_> {
            fn drop(&mut self) {
                self.0.running.store(false, Relaxed);
            }
        }
        self.shared.running.store(true, Relaxed);
        let _dismiss = Dismiss(&self.shared);
        run(Crew { team: Some(self), member: 0, alone: self.pool.is_none(), local: std::marker::PhantomData })
    }

    fn recruit(&self, wanted: usize) {
        let Some(pool) = &self.pool else { return };
        for (member, recruited) in self.shared.recruited.iter().enumerate().take(wanted).skip(1) {
            if !recruited.load(Relaxed) && !recruited.swap(true, AcqRel) {
                let team = Self { shared: self.shared.clone(), pool: Some(pool.clone()) };
                pool.spawn(move || team.serve(member));
            }
        }
    }

    fn serve(&self, member: usize) {
        let crew = Crew { team: Some(self), member, alone: false, local: std::marker::PhantomData };
        let lanes = &self.shared.jobs[self.shared.recruited.len()];
        let mut idle = Idle::default();
        while self.shared.running.load(Relaxed) && !idle.is_long() {
            if lanes.work(false, crew) || crew.help() { idle = Idle::default() } else { idle.pause() }
        }
        self.shared.recruited[member].store(false, Release);
    }
}

/// One thread's access to its team. It cannot be sent to another thread.
#[derive(Clone, Copy)]
pub struct Crew<'a> {
    team: Option<&'a Team>,
    member: usize,
    /// Set inside a loop's body, where a further loop runs on this thread.
    alone: bool,
    local: std::marker::PhantomData<*const ()>,
}

impl Crew<'_> {
    /// No threads but the caller's.
    pub const ALONE: Self = Self { team: None, member: 0, alone: true, local: std::marker::PhantomData };

    /// Which member this thread is, from 0. It picks the thread's share of scratch space.
    pub fn member(self) -> usize {
        self.member
    }

    /// Calls `body(chunk, member)` once for each chunk, on any of the team's threads.
    #[inline]
    pub fn parallel_for(self, chunks: usize, body: impl Fn(usize, usize) + Sync) {
        if self.alone || chunks < 2 {
            return (0..chunks).for_each(|chunk| body(chunk, self.member));
        }
        self.share(self.member, chunks, &|chunk, crew| body(chunk, crew.member));
    }

    /// Calls `step` again and again on up to `threads` threads, until it returns `None` on each. It returns
    /// `Some(false)` when it has nothing to do for now, and the thread then helps with the others' loops.
    ///
    /// Only the team's leader may call this, and `step` must be able to finish on one thread.
    pub fn cooperate(self, threads: usize, step: impl Fn(Crew<'_>) -> Option<bool> + Sync) {
        let serve = |_, crew: Crew<'_>| {
            let mut idle = Idle::default();
            while let Some(progressed) = step(crew) {
                if !progressed && !crew.help() {
                    idle.pause();
                }
            }
        };
        assert!(self.member == 0, "only the leader starts lanes");
        match self.team {
            Some(team) if !self.alone => self.share(team.shared.recruited.len(), threads, &serve),
            _ => serve(0, self),
        }
    }

    fn help(self) -> bool {
        let Some(team) = self.team else { return false };
        let loops = &team.shared.jobs[..team.shared.recruited.len()];
        loops.iter().any(|job| job.work(false, Self { alone: true, ..self }))
    }

    fn share(self, slot: usize, chunks: usize, body: &Body<'_>) {
        let Some(team) = self.team else { return };
        let job = &team.shared.jobs[slot];
        assert!(u32::try_from(chunks).is_ok() && job.unfinished.load(Acquire) == 0, "a loop cannot be shared");
        // SAFETY: the slot is this thread's and is idle, so nobody reads `body`. The lifetime is erased only until
        // every chunk has finished, which is awaited below; chunks catch their own panics.
        job.body.with_mut(|slot| unsafe {
            *slot = Some(std::mem::transmute::<*const Body<'_>, *const Body<'static>>(body))
        });
        job.unfinished.store(chunks, Relaxed);
        job.unclaimed.store(chunks as u64, Release);
        team.recruit(chunks);
        job.work(true, Self { alone: slot == self.member, ..self });
        let mut idle = Idle::default();
        while job.unfinished.load(Acquire) != 0 {
            idle.pause();
        }
        let panic = job.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }
}
