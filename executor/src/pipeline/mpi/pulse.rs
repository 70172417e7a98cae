//! Notices a rank that has stopped, or that can no longer be reached. MPI reports neither, and would wait for ever.
//!
//! Each rank has a thread that sends a *pulse* to the next one in a ring, whatever its stage is doing, so a slow stage is not taken
//! for a dead one. A rank that hears none for too long ends the job. The last pulse is a farewell, and a rank leaves only once it has
//! sent its own and heard the other's.

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use mpi::request::{Request, StaticScope};
use mpi::traits::{Communicator, Destination, Source};

use super::link::{Link, PULSE_TAG};
use crate::Error;

const PATIENCE_VARIABLE: &str = "OARLOCK_MPI_PATIENCE";
const DEFAULT_PATIENCE: Duration = Duration::from_secs(30);
/// The time between two pulses.
const BEAT: Duration = Duration::from_millis(250);
/// The time between two looks for a farewell.
const LEAVING_BEAT: Duration = Duration::from_millis(1);

const ALIVE: &u8 = &0;
const FAREWELL: &u8 = &1;

/// One rank's thread.
pub struct Pulse {
    /// Dropping this tells the thread to leave.
    stay: Sender<()>,
    thread: JoinHandle<()>,
}

/// How long a rank may be silent.
fn patience() -> Result<Duration, Error> {
    let Some(setting) = std::env::var_os(PATIENCE_VARIABLE) else { return Ok(DEFAULT_PATIENCE) };
    match setting.to_string_lossy().trim().parse() {
        Ok(seconds @ 1..) => Ok(Duration::from_secs(seconds)),
        _ => Err(Error::input(format!("{PATIENCE_VARIABLE} is {setting:?}; use a whole number of seconds, from 1"))),
    }
}

impl Pulse {
    pub fn start(link: Arc<Link>) -> Result<Self, Error> {
        let patience = patience()?;
        let (stay, leave) = channel();
        let beat = move || {
            let mut ring = Neighbours { link, patience, sending: None, silence: Duration::ZERO, has_left: false };
            while leave.recv_timeout(BEAT) == Err(RecvTimeoutError::Timeout) {
                ring.listen(BEAT);
                if ring.has_sent() {
                    ring.send(ALIVE);
                }
            }
            ring.leave();
        };
        let thread = std::thread::Builder::new().name("oarlock-pulse".into()).spawn(beat);
        Ok(Self { stay, thread: thread.map_err(|cause| Error::input(format!("cannot start a thread: {cause}")))? })
    }

    /// Returns once no pulse of this rank, or for it, is under way.
    pub fn stop(self) {
        drop(self.stay);
        self.thread.join().expect("the thread of pulses does not panic");
    }
}

/// What a rank knows of the ranks before and after it.
struct Neighbours {
    link: Arc<Link>,
    patience: Duration,
    /// A pulse that has not left yet.
    sending: Option<Request<'static, u8, StaticScope>>,
    /// It is added up from this thread's own sleeps, so a job that is suspended as a whole can go on afterwards.
    silence: Duration,
    /// Whether the previous rank has said farewell.
    has_left: bool,
}

impl Neighbours {
    fn send(&mut self, pulse: &'static u8) {
        let next = (self.link.rank + 1) % self.link.ranks;
        let request = self
            .link
            .call(|world| world.process_at_rank(next as i32).immediate_send_with_tag(StaticScope, pulse, PULSE_TAG));
        self.sending = Some(request);
    }

    fn has_sent(&mut self) -> bool {
        self.sending = self.sending.take().and_then(|request| self.link.call(|_| request.test()).err());
        self.sending.is_none()
    }

    /// Takes the pulses that have come during a sleep of this length.
    fn listen(&mut self, slept: Duration) {
        let previous = (self.link.rank + self.link.ranks - 1) % self.link.ranks;
        let receive = || {
            self.link.call(|world| {
                let (message, _) =
                    world.process_at_rank(previous as i32).immediate_matched_probe_with_tag(PULSE_TAG)?;
                Some(message.matched_receive::<u8>().0)
            })
        };
        self.silence += slept;
        while let Some(pulse) = receive() {
            self.silence = Duration::ZERO;
            self.has_left |= pulse == *FAREWELL;
        }
        if !self.has_left && self.silence > self.patience {
            self.link.abort(format_args!(
                "rank {previous} has given no sign of life for {} s: it has stopped, or cannot be reached\n  \
                {PATIENCE_VARIABLE} sets how many seconds to wait",
                self.patience.as_secs()
            ));
        }
    }

    fn leave(mut self) {
        let mut has_said_farewell = false;
        loop {
            if self.has_sent() {
                if !has_said_farewell {
                    self.send(FAREWELL);
                    has_said_farewell = true;
                    continue;
                }
                if self.has_left {
                    return;
                }
            }
            std::thread::sleep(LEAVING_BEAT);
            self.listen(LEAVING_BEAT);
        }
    }
}
