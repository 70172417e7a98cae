//! How a team's members come, find its loops, and leave. `tests/hand_off.rs` checks this folder against the memory model.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::job::{Body, Helpers, Job};
use super::threads::{AtomicBool, AtomicUsize, Idle, fence};
use super::workers::{Mailbox, Workers};

/// How long a worker spins for the next loop of a run, which is several times what it costs to wake one.
const PATIENCE_IN_A_RUN: Duration = Duration::from_micros(500);
/// How long it spins for the next run. That covers a caller's loop, and takes little from a caller that does other work.
const PATIENCE_BETWEEN_RUNS: Duration = Duration::from_micros(100);
/// How many sleeping workers one thread wakes. Each wakes as many more, so the caller pays for only these.
const WOKEN_BY_EACH: usize = 3;
/// The most threads that cooperate, and so may each own a loop. No plan has more lanes.
const MOST_OWNERS: usize = 64;

/// What a team's members share. Workers hold it while they are invited, which may be after the team has been dropped.
pub(super) struct Shared {
    /// A job for each thread that may own a loop. Outside [`Crew::cooperate`], only the first is used.
    loops: Box<[Job]>,
    /// The job whose chunks are the turns of [`Crew::cooperate`].
    turns: Job,
    /// How many of `loops` are in use.
    owners: AtomicUsize,
    /// How many members the latest loop has asked for.
    wanted: AtomicUsize,
    /// For each member, whether it has been invited and has not left. The caller is member 0, and needs no invitation.
    invited: Box<[AtomicBool]>,
    /// How often a run has started or ended, so it is odd during one.
    phase: AtomicUsize,
}

impl Shared {
    /// Invites a few of the members that are wanted and missing.
    fn invite(self: &Arc<Self>, mailboxes: &[Mailbox]) {
        let wanted = self.invited[1..self.wanted.load(Relaxed)].iter().zip(mailboxes);
        let missing = wanted.filter(|(invited, _)| !invited.load(Relaxed) && !invited.swap(true, Relaxed));
        for (_, mailbox) in missing.take(WOKEN_BY_EACH) {
            mailbox.invite(self.clone());
        }
    }

    /// Works as one member until the team has had nothing to do for a while. If another team is waiting for this
    /// worker, it leaves as soon as the run that it came for is over.
    pub fn serve(self: &Arc<Self>, member: usize, mailboxes: &[Mailbox]) {
        let crew = Crew { seat: Some(Seat { team: self, mailboxes }), member, job: None, local: PhantomData };
        let arrival = self.phase.load(Relaxed);
        // A worker that comes too late wakes nobody, and counts the next run as the one that it came for.
        let first_run = arrival | 1;
        if arrival == first_run {
            self.invite(mailboxes);
        }
        let mut idle = Idle::default();
        loop {
            let has_worked = self.find_work(crew);
            let phase = self.phase.load(Relaxed);
            if phase != first_run && mailboxes[member - 1].has_news() {
                return self.invited[member].store(false, Relaxed);
            }
            if has_worked {
                idle = Idle::default();
            } else if !idle.has_lasted(if phase % 2 == 1 { PATIENCE_IN_A_RUN } else { PATIENCE_BETWEEN_RUNS }) {
                idle.pause();
            } else if self.leave(member, crew) {
                return;
            } else {
                idle = Idle::default();
            }
        }
    }

    /// Takes a turn or helps with a loop, and says whether there was either.
    fn find_work(&self, crew: Crew<'_>) -> bool {
        self.turns.help(crew) || crew.help()
    }

    /// Says whether an idle worker has left. The owner of a loop that opened just now may have seen it as present, and
    /// not invited it. With a fence on each side, the worker then sees that loop, and helps.
    fn leave(&self, member: usize, crew: Crew<'_>) -> bool {
        self.invited[member].store(false, Relaxed);
        fence(SeqCst);
        // If it has been invited again meanwhile, it comes back through its mailbox.
        !self.find_work(crew) || self.invited[member].swap(true, Relaxed)
    }
}

/// The threads that one run at a time may use. It is kept from run to run, and costs nothing while idle.
pub struct Team {
    helped: Option<Helped>,
}

struct Helped {
    shared: Arc<Shared>,
    workers: Arc<Workers>,
}

impl Team {
    /// The caller, and all these workers. Any number of teams may have the same ones.
    pub fn new(workers: Option<Arc<Workers>>) -> Self {
        let helped = workers.map(|workers| {
            let size = 1 + workers.mailboxes.len();
            let shared = Shared {
                loops: (0..size.min(MOST_OWNERS)).map(|_| Job::new(size)).collect(),
                turns: Job::new(size.min(MOST_OWNERS)),
                owners: AtomicUsize::new(1),
                wanted: AtomicUsize::new(1),
                invited: (0..size).map(|_| AtomicBool::new(false)).collect(),
                phase: AtomicUsize::new(0),
            };
            Helped { shared: Arc::new(shared), workers }
        });
        Self { helped }
    }

    /// Calls `run` as the team's first member.
    pub fn lead<R>(&mut self, run: impl FnOnce(Crew<'_>) -> R) -> R {
        let Some(Helped { shared, workers }) = &self.helped else { return run(Crew::ALONE) };
        let phase = shared.phase.load(Relaxed);
        shared.phase.store(phase.wrapping_add(1), Relaxed);
        let _end = StoreOnDrop { place: &shared.phase, value: phase.wrapping_add(2) };
        let seat = Seat { team: shared, mailboxes: &workers.mailboxes };
        run(Crew { seat: Some(seat), member: 0, job: Some(0), local: PhantomData })
    }
}

struct StoreOnDrop<'a> {
    place: &'a AtomicUsize,
    value: usize,
}

impl Drop for StoreOnDrop<'_> {
    fn drop(&mut self) {
        self.place.store(self.value, Relaxed);
    }
}

/// A team, and the way to its workers.
#[derive(Clone, Copy)]
struct Seat<'a> {
    team: &'a Arc<Shared>,
    mailboxes: &'a [Mailbox],
}

/// One thread's access to its team. It cannot be sent to another thread.
#[derive(Clone, Copy)]
pub struct Crew<'a> {
    seat: Option<Seat<'a>>,
    member: usize,
    /// Which of the team's loops is this thread's to open. Inside a loop's body there is none, and a further loop runs
    /// on this thread.
    job: Option<usize>,
    local: PhantomData<*const ()>,
}

impl Crew<'_> {
    /// No threads but the caller's.
    pub const ALONE: Self = Self { seat: None, member: 0, job: None, local: PhantomData };

    /// Which member this thread is, from 0. It picks the thread's share of scratch space.
    pub fn member(self) -> usize {
        self.member
    }

    /// Calls `body(chunk, member)` once for each chunk, on any of the team's threads. Unless some fall behind, each member
    /// takes a contiguous share of the chunks, in the order of the members.
    #[inline]
    pub fn parallel_for(self, chunks: usize, body: impl Fn(usize, usize) + Sync) {
        match (self.seat, self.job) {
            (Some(seat), Some(job)) if chunks > 1 => {
                self.share(seat, &seat.team.loops[job], chunks, &|chunk, crew| body(chunk, crew.member));
            }
            _ => (0..chunks).for_each(|chunk| body(chunk, self.member)),
        }
    }

    /// Calls `step` again and again on up to `threads` threads, of which the leader is one, until it returns `None` on
    /// each. It returns `Some(false)` when it has nothing to do for now, and the thread then helps with the others' loops.
    ///
    /// Only the team's leader may call this, and `step` must be able to finish on one thread.
    pub fn cooperate(self, threads: usize, step: impl Fn(Crew<'_>) -> Option<bool> + Sync) {
        let take_turn = |crew: Crew<'_>| {
            let mut idle = Idle::default();
            while let Some(has_progressed) = step(crew) {
                if !has_progressed && !crew.help() {
                    idle.pause();
                }
            }
        };
        assert!(self.member == 0, "only the leader starts lanes");
        let (Some(seat), Some(_)) = (self.seat, self.job) else { return take_turn(self) };
        let owners = threads.clamp(1, seat.team.loops.len());
        seat.team.owners.store(owners, Relaxed);
        let _end = StoreOnDrop { place: &seat.team.owners, value: 1 };
        self.share(seat, &seat.team.turns, owners, &|turn, crew| take_turn(Crew { job: Some(turn), ..crew }));
    }

    /// Helps with the open loops, and says whether any had a chunk left.
    fn help(self) -> bool {
        let Some(Seat { team, .. }) = self.seat else { return false };
        team.loops[..team.owners.load(Relaxed)].iter().any(|job| job.help(Self { job: None, ..self }))
    }

    fn share(self, Seat { team, mailboxes }: Seat<'_>, job: &Job, chunks: usize, body: &Body<'_>) {
        let owners = team.owners.load(Relaxed);
        let helpers = if owners > 1 { Helpers::Anyone } else { Helpers::Dealt };
        // The other owners may have loops as large as this one.
        let loops = if std::ptr::eq(job, &team.turns) { 1 } else { owners };
        let wanted = chunks.saturating_mul(loops).min(team.invited.len());
        let invite = || {
            // Idle workers read the line that this is in, so it is written only when it changes.
            if team.wanted.load(Relaxed) != wanted {
                team.wanted.store(wanted, Relaxed);
            }
            // See `Shared::leave`.
            fence(SeqCst);
            team.invite(mailboxes);
        };
        // SAFETY: only the leader opens the turns. Each loop belongs to the one thread that has the turn of its number,
        // or outside the turns to the leader, and a crew cannot be sent to another thread.
        unsafe { job.run(chunks, body, helpers, Self { job: None, ..self }, invite) }
    }
}
