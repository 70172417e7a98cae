//! Runs a child, and passes on to it the signals that are meant to stop or steer it.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io;
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicI32, Ordering};

const FORWARDED: [c_int; 6] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2];

/// What a signal handler knows: the child's id once it runs. Before that it is 0, or minus a signal that waits for the child.
static CHILD: AtomicI32 = AtomicI32::new(0);

fn send(child: libc::pid_t, signal: c_int) {
    // SAFETY: `kill` touches no memory, and may be called from a handler.
    unsafe { libc::kill(child, signal) };
}

extern "C" fn forward(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: a handler that is installed with `SA_SIGINFO` is given a valid `siginfo_t`.
    let is_from_kernel = unsafe { (*info).si_code } == libc::SI_KERNEL;
    // The terminal sends Ctrl-C to the child too, and many programs take a second one as an order to skip their clean-up.
    let has_reached_child = is_from_kernel && signal != libc::SIGHUP;
    if let Err(child @ 1..) = CHILD.compare_exchange(0, -signal, Ordering::Relaxed, Ordering::Relaxed)
        && !has_reached_child
    {
        send(child, signal);
    }
}

/// A signal that is ignored, as under `nohup`, stays so, and the child inherits that.
fn install_handler(signal: c_int) {
    // SAFETY: all zeros are a valid `sigaction`, with an empty mask.
    let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
    // SAFETY: with no new action, this only writes the present one to `action`.
    unsafe { libc::sigaction(signal, std::ptr::null(), &mut action) };
    if action.sa_sigaction != libc::SIG_IGN {
        action.sa_sigaction = forward as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
        // SAFETY: the handler has the signature that `SA_SIGINFO` asks for, and does only what a handler may.
        unsafe { libc::sigaction(signal, &action, std::ptr::null_mut()) };
    }
}

/// Starts the command, and waits for it to end.
pub fn run_and_forward(command: &mut Command) -> io::Result<ExitStatus> {
    FORWARDED.into_iter().for_each(install_handler);
    let mut child = command.spawn()?;
    let id = child.id() as libc::pid_t;
    let earlier = CHILD.swap(id, Ordering::Relaxed);
    if earlier < 0 {
        send(id, -earlier);
    }
    let status = child.wait();
    CHILD.store(0, Ordering::Relaxed);
    status
}
