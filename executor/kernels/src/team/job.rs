//! One loop that several threads share: how its chunks are dealt, claimed and awaited.
//!
//! The loop's *owner* deals each member a *hand*: a contiguous range of the chunks, on a cache line of its own. A member takes
//! its own chunks from the front, so it meets the same part of the data in loop after loop, and no other thread wants that
//! line. Only when it has none left does it steal, from the backs of the others' hands. A hand has all that is needed to run
//! its chunks and to count them, so no word is written by every member.
//!
//! A range is stored with release ordering after the hand's body has been set, and claimed with acquire ordering. The body stays
//! as it is until all the hand's chunks have been counted. So whoever holds an uncounted chunk may use the body, even a thread
//! that looked at the job during an earlier loop and only now gets to claim.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, PoisonError};

use super::Crew;
use super::threads::{AtomicBool, AtomicU64, AtomicUsize, Idle, UnsafeCell};

pub type Body<'a> = dyn Fn(usize, Crew<'_>) + Sync + 'a;

type Panic = Box<dyn Any + Send>;

#[derive(Clone, Copy, PartialEq)]
enum End {
    Front,
    Back,
}

/// One member's chunks. It has two cache lines to itself, as processors fetch lines in pairs.
#[repr(align(128))]
struct Hand {
    /// The first unclaimed chunk in the high half, and one past the last in the low half.
    unclaimed: AtomicU64,
    unfinished: AtomicUsize,
    /// How many hands the loop has. It is a hint, and orders nothing.
    width: AtomicUsize,
    /// Written only while no chunk is unfinished, and read only by whoever holds an uncounted chunk.
    body: UnsafeCell<Option<*const Body<'static>>>,
}

// SAFETY: `body` is handed over through `unclaimed` and handed back through `unfinished`, and what it points to is `Sync`.
unsafe impl Sync for Hand {}
// SAFETY: `body` points to something `Sync`, so it may be called from whichever thread has the hand.
unsafe impl Send for Hand {}

impl Hand {
    fn claim(&self, from: End) -> Option<usize> {
        let first = |range: u64| range >> 32;
        let end = |range: u64| range & 0xffff_ffff;
        let shorten = |range: u64| match from {
            _ if first(range) >= end(range) => None,
            End::Front => Some(range + (1 << 32)),
            End::Back => Some(range - 1),
        };
        let range = self.unclaimed.fetch_update(Acquire, Relaxed, shorten).ok()?;
        Some(if from == End::Front { first(range) } else { end(range) - 1 } as usize)
    }
}

/// A place for one loop at a time.
#[repr(align(128))]
pub struct Job {
    hands: Box<[Hand]>,
    /// How many hands a loop has that [anyone](Helpers::Anyone) may help with, until nothing is left to claim. It is a
    /// hint, and orders nothing.
    public_width: AtomicUsize,
    /// The panic of one of the chunks, stored before the chunk is counted.
    panic: Mutex<Option<Panic>>,
    /// Spares each loop the lock.
    has_panic: AtomicBool,
}

/// Which members look for a loop's chunks.
#[derive(Clone, Copy, PartialEq)]
pub enum Helpers {
    /// Those that are dealt a hand. Each watches only its own.
    Dealt,
    /// Any that are idle, since those that are dealt a hand may be busy.
    Anyone,
}

impl Job {
    pub fn new(members: usize) -> Self {
        let hand = |_| Hand {
            unclaimed: AtomicU64::new(0),
            unfinished: AtomicUsize::new(0),
            width: AtomicUsize::new(0),
            body: UnsafeCell::default(),
        };
        Self {
            hands: (0..members).map(hand).collect(),
            public_width: AtomicUsize::new(0),
            panic: Mutex::new(None),
            has_panic: AtomicBool::new(false),
        }
    }

    /// Runs a loop of at least one chunk with whoever helps. The owner itself runs the first chunk of its hand, and
    /// calls `invite`, which must not panic, once the others can be claimed.
    ///
    /// # Safety
    /// No other thread may run a loop on this job meanwhile.
    pub unsafe fn run(&self, chunks: usize, body: &Body<'_>, helpers: Helpers, owner: Crew<'_>, invite: impl FnOnce()) {
        assert!(u32::try_from(chunks).is_ok(), "a loop has too many chunks");
        // SAFETY: the lifetime is erased only until every chunk has finished, which is awaited below. Chunks catch
        // their own panics.
        let body = unsafe { std::mem::transmute::<*const Body<'_>, *const Body<'static>>(body) };
        let width = chunks.min(self.hands.len());
        let home = owner.member() % width;
        let bound = |member: usize| chunks as u64 * member as u64 / width as u64;
        for (member, hand) in self.hands[..width].iter().enumerate() {
            let first = bound(member);
            let end = bound(member + 1);
            // SAFETY: the loop before has awaited all the hand's chunks, so nobody reads its body.
            hand.body.with_mut(|slot| unsafe { *slot = Some(body) });
            hand.width.store(width, Relaxed);
            hand.unfinished.store((end - first) as usize, Relaxed);
            hand.unclaimed.store((first + u64::from(member == home)) << 32 | end, Release);
        }
        if helpers == Helpers::Anyone {
            self.public_width.store(width, Relaxed);
        }
        invite();

        self.drain(&self.hands[home], bound(home) as usize, End::Front, owner);
        self.steal(home, width, owner);
        if helpers == Helpers::Anyone {
            self.public_width.store(0, Relaxed);
        }
        let mut idle = Idle::default();
        for hand in &self.hands[..width] {
            while hand.unfinished.load(Acquire) != 0 {
                idle.pause();
            }
        }
        if self.has_panic.load(Relaxed) {
            self.has_panic.store(false, Relaxed);
            let panic = self.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
            resume_unwind(panic.expect("a panic was stored"));
        }
    }

    /// If a loop is open to this member, runs chunks until none is unclaimed. It says whether there were any.
    pub fn help(&self, crew: Crew<'_>) -> bool {
        let member = crew.member();
        let width = match self.hands.get(member) {
            Some(own) if own.unfinished.load(Relaxed) != 0 => own.width.load(Relaxed),
            _ => self.public_width.load(Relaxed),
        };
        if width == 0 {
            return false;
        }
        // A member that was dealt no hand steals from all of them.
        let end = if member < width { End::Front } else { End::Back };
        let home = member % width;
        self.take(&self.hands[home], end, crew) | self.steal(home, width, crew)
    }

    /// Empties all hands but `home`. Each thief starts with its neighbour, so that they seldom meet.
    fn steal(&self, home: usize, width: usize, crew: Crew<'_>) -> bool {
        let mut has_worked = false;
        for victim in self.hands[home + 1..width].iter().chain(&self.hands[..home]) {
            has_worked |= self.take(victim, End::Back, crew);
        }
        has_worked
    }

    /// Empties one hand, and says whether it had any chunk.
    fn take(&self, hand: &Hand, from: End, crew: Crew<'_>) -> bool {
        let Some(chunk) = hand.claim(from) else { return false };
        self.drain(hand, chunk, from, crew);
        true
    }

    /// Runs a chunk that this thread has claimed from a hand, and then what is left of that hand.
    fn drain(&self, hand: &Hand, claimed: usize, from: End, crew: Crew<'_>) {
        // SAFETY: the owner set `body` before it dealt the claimed chunk, and neither changes it nor returns until that
        // is counted as finished, below.
        let body = hand.body.with(|body| unsafe { (*body).map(|body| &*body) });
        let mut finished = 0;
        let mut next = Some(claimed);
        while let Some(chunk) = next {
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| body.map(|body| body(chunk, crew)))) {
                *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
                self.has_panic.store(true, Relaxed);
            }
            finished += 1;
            next = hand.claim(from);
        }
        hand.unfinished.fetch_sub(finished, Release);
    }
}
