//! Counts calls, and picks the ones that are to go wrong.

use super::Call;

/// How many calls of one kind there have been, and the number of the one that is to go wrong.
#[derive(Default)]
struct Counter {
    count: u64,
    doomed: Option<u64>,
}

/// A counter for each kind of call.
#[derive(Default)]
pub struct Calls([Counter; Call::LaunchGraph as usize + 1]);

impl Calls {
    /// Whether some call has yet to go wrong.
    pub fn is_injected(&self) -> bool {
        self.0.iter().any(|counter| counter.doomed >= Some(counter.count))
    }

    pub fn count(&self, call: Call) -> u64 {
        self.0[call as usize].count
    }

    /// Makes one call of this kind go wrong after `after` more, or none.
    pub fn doom(&mut self, call: Call, after: Option<u64>) {
        let counter = &mut self.0[call as usize];
        counter.doomed = after.map(|after| counter.count.saturating_add(after));
    }

    /// Counts a call, and says whether it goes right.
    pub fn admit(&mut self, call: Call) -> bool {
        let counter = &mut self.0[call as usize];
        let goes_right = counter.doomed != Some(counter.count);
        counter.count += 1;
        goes_right
    }
}
