//! What the host learns by polling an event, which must not hide a missing wait.
//!
//! A program that acts on a poll is right whatever the answer. One that ignores it, and lacks a wait, is wrong when the
//! answer is no. So a plain poll says no for as long as a real device could, and the two are told apart with no guess
//! at what the program meant. It must say yes in the end, or a loop that polls would never stop. It does so when the
//! program insists, by asking again and again. If work is queued between those polls, they may be a pool's, so the event
//! must also be older than a queue is deep. All of this is counted, so none of it depends on the seed.
//!
//! That would starve a pool, which asks now and then. And a pool that rightly reuses one buffer would still hide a wait
//! that is missing on another. So a pool says which memory it is asking about. It gets the true answer, and a yes orders
//! the earlier uses of that memory, and nothing else, before all later work.

use std::ops::Range;

use super::{Engine, EventId, Point, QUEUE_DEPTH};

/// So many polls of one event are a wait. It is a judgement: more than anyone asks in passing, and few enough that a loop
/// that sleeps between polls soon ends.
const POLLS_THAT_INSIST: u32 = 100;
/// Each poll lets up to this much work run, so that a host that only polls still gets to the end.
const MOST_PIECES_PER_POLL: usize = 2;

/// How one event has been polled. Its times are counts of the pieces of work that had been queued.
pub(super) struct Polls {
    recorded_at: u64,
    latest_at: u64,
    in_all: u32,
    /// Those since work was last queued.
    in_a_row: u32,
}

impl Polls {
    pub fn new(now: u64) -> Self {
        Self { recorded_at: now, latest_at: now, in_all: 0, in_a_row: 0 }
    }

    /// Counts a poll, and says whether it must be answered with yes.
    fn count(&mut self, now: u64) -> bool {
        self.in_a_row = if now == self.latest_at { self.in_a_row.saturating_add(1) } else { 1 };
        self.latest_at = now;
        self.in_all = self.in_all.saturating_add(1);
        let is_old = now - self.recorded_at > QUEUE_DEPTH as u64;
        (if is_old { self.in_all } else { self.in_a_row }) >= POLLS_THAT_INSIST
    }
}

impl Engine {
    /// Lets a little work run, and says whether a poll is allowed now.
    fn begin_poll(&mut self) -> bool {
        for _ in 0..self.random.usize(0..=MOST_PIECES_PER_POLL) {
            self.advance();
        }
        self.forbid_in_capture("a poll").is_ok()
    }

    pub fn is_complete(&mut self, event: EventId) -> bool {
        if !self.begin_poll() {
            return false;
        }
        let Some(Point::Queued { clock, polls }) = self.events.get_mut(&event) else { return false };
        let is_complete = polls.count(self.pieces_queued) || self.host.covers(clock);
        if is_complete {
            let clock = clock.clone();
            self.finish(&clock);
        }
        is_complete
    }

    pub fn is_done_with(&mut self, event: EventId, addresses: &Range<usize>) -> bool {
        if !self.begin_poll() {
            return false;
        }
        let Point::Queued { clock, .. } = &self.events[&event] else { return false };
        let has_ended = self.ended.covers(clock);
        if has_ended {
            self.heap.settle(addresses, clock);
        }
        has_ended
    }
}
