//! Waits for a child, and passes on to it the signals that are meant to stop or steer it.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io;
use std::process::{Child, ExitStatus};
use std::sync::atomic::{AtomicI32, Ordering};

const FORWARDED: [c_int; 6] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2];

/// The child's id while it runs, and otherwise 0. A signal handler has no other way to learn it.
static CHILD: AtomicI32 = AtomicI32::new(0);

extern "C" fn forward(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: a handler that is installed with `SA_SIGINFO` is given a valid `siginfo_t`.
    let is_from_kernel = unsafe { (*info).si_code } == libc::SI_KERNEL;
    // The terminal sends Ctrl-C to the child too, and many programs take a second one as an order to skip their clean-up.
    let has_reached_child = is_from_kernel && signal != libc::SIGHUP;
    let child = CHILD.load(Ordering::Relaxed);
    if child > 0 && !has_reached_child {
        // SAFETY: `kill` touches no memory, and may be called from a handler.
        unsafe { libc::kill(child, signal) };
    }
}

pub fn wait_and_forward(mut child: Child) -> io::Result<ExitStatus> {
    CHILD.store(child.id() as i32, Ordering::Relaxed);
    // SAFETY: all zeros are a valid `sigaction`, with an empty mask.
    let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
    action.sa_sigaction = forward as *const () as usize;
    action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
    for signal in FORWARDED {
        // SAFETY: the handler has the signature that `SA_SIGINFO` asks for, and does only what a handler may.
        unsafe { libc::sigaction(signal, &action, std::ptr::null_mut()) };
    }
    let status = child.wait();
    CHILD.store(0, Ordering::Relaxed);
    status
}
