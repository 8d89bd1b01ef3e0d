//! Calls by which a thread waits for the device, or would be killed by it.

use std::{ffi::c_int, io, ptr};

use super::export;
use crate::process::Process;

/// The bit of a signal in the kernel's mask.
const fn bit(signal: c_int) -> u64 {
    1 << (signal - 1)
}

/// The signals with which glibc runs threads, and which it lets nobody block.
const RESERVED: u64 = bit(32) | bit(33);

export!(sched_yield: () -> c_int =
    if Process::current().is_none_or(Process::notice_yield) {
        libc::syscall(libc::SYS_sched_yield) as c_int
    } else {
        0
    }
);
// A trapped doorbell would kill a thread that blocks `SIGBUS`.
export!(pthread_sigmask: (how: c_int, set: *const libc::sigset_t, old: *mut libc::sigset_t) -> c_int = {
    let traps = Process::current().is_some_and(|process| process.shared.config.trap_doorbells);
    let spared = RESERVED | if traps && how != libc::SIG_UNBLOCK { bit(libc::SIGBUS) } else { 0 };
    let mask = set.cast::<u64>().as_ref().map(|mask| mask & !spared);
    let mask = mask.as_ref().map_or(ptr::null(), ptr::from_ref);
    match libc::syscall(libc::SYS_rt_sigprocmask, how, mask, old, size_of::<u64>()) {
        0 => 0,
        _ => io::Error::last_os_error().raw_os_error().unwrap_or(libc::EINVAL),
    }
});
