//! The threads that teams share, and where they sleep.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError};

use super::hand_off::Shared;
use super::threads::{AtomicBool, Builder, Condvar, JoinHandle, Mutex};

/// The teams that have asked for one worker.
#[derive(Default)]
struct Invitations {
    /// The oldest comes first. A team is here at most once.
    teams: VecDeque<Arc<Shared>>,
    is_closed: bool,
}

/// How one worker is reached.
#[repr(align(128))]
pub(super) struct Mailbox {
    invitations: Mutex<Invitations>,
    changed: Condvar,
    /// Whether there is an invitation, or the mailbox is closed. A worker that spins looks here, without the lock.
    has_news: AtomicBool,
}

impl Mailbox {
    fn new() -> Self {
        /// Enough that asking for a worker allocates only when many runs do so at once.
        const USUAL_TEAMS: usize = 4;
        let invitations = Invitations { teams: VecDeque::with_capacity(USUAL_TEAMS), is_closed: false };
        Self { invitations: Mutex::new(invitations), changed: Condvar::new(), has_news: AtomicBool::new(false) }
    }

    pub fn invite(&self, team: Arc<Shared>) {
        self.change(|invitations| invitations.teams.push_back(team));
    }

    pub fn has_news(&self) -> bool {
        self.has_news.load(Relaxed)
    }

    fn change(&self, change: impl FnOnce(&mut Invitations)) {
        let mut invitations = self.invitations.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut invitations);
        self.has_news.store(true, Relaxed);
        drop(invitations);
        self.changed.notify_one();
    }

    /// Sleeps until there is an invitation, or the mailbox is closed.
    fn next_team(&self) -> Option<Arc<Shared>> {
        let mut invitations = self.invitations.lock().unwrap_or_else(PoisonError::into_inner);
        while !invitations.is_closed {
            if let Some(team) = invitations.teams.pop_front() {
                self.has_news.store(!invitations.teams.is_empty(), Relaxed);
                return Some(team);
            }
            invitations = self.changed.wait(invitations).unwrap_or_else(PoisonError::into_inner);
        }
        None
    }
}

/// Threads that help with runs. Each is the same member of every [team](super::Team), and serves one team at a time.
///
/// Dropping it waits for the threads to end.
pub struct Workers {
    /// That of member 1 comes first.
    pub(super) mailboxes: Arc<[Mailbox]>,
    threads: Vec<JoinHandle<()>>,
    /// The process that has the threads.
    process: u32,
}

impl Workers {
    /// Starts so many threads, which sleep until a team has work for them.
    pub fn start(count: usize) -> io::Result<Self> {
        let mailboxes = (0..count).map(|_| Mailbox::new()).collect();
        let mut workers = Self { mailboxes, threads: Vec::with_capacity(count), process: std::process::id() };
        for member in 1..=count {
            let mailboxes = workers.mailboxes.clone();
            let work = move || {
                while let Some(team) = mailboxes[member - 1].next_team() {
                    team.serve(member, &mailboxes);
                }
            };
            workers.threads.push(Builder::new().name(format!("oarlock-{member}")).spawn(work)?);
        }
        Ok(workers)
    }

    /// Whether this process is a forked child of the one that started them, and so does not have them.
    pub fn are_inherited(&self) -> bool {
        self.process != std::process::id()
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        let threads = std::mem::take(&mut self.threads);
        if self.are_inherited() {
            // The threads are gone, and may have held their mailboxes' locks.
            return std::mem::forget((threads, self.mailboxes.clone()));
        }
        for mailbox in self.mailboxes.iter() {
            mailbox.change(|invitations| *invitations = Invitations { is_closed: true, ..Invitations::default() });
        }
        for thread in threads {
            // A worker's panics are caught where they happen, and go to the owner of the loop.
            let _ = thread.join();
        }
    }
}
