//! The word on which the device's thread of one process naps.

use std::{
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    time::Duration,
};

use rustix::thread::futex;

const QUIET: u32 = 0;
const RUNG: u32 = 1;
const NAPPING: u32 = 2;

/// Lies in the fabric's shared file, so any process can ring it.
#[repr(transparent)]
pub struct Alarm(AtomicU32);

impl Alarm {
    /// Ends the current nap, or else the next. Safe in a signal handler.
    pub fn ring(&self) {
        if self.0.swap(RUNG, SeqCst) == NAPPING {
            let _ = futex::wake(&self.0, futex::Flags::empty(), 1);
        }
    }

    /// Naps for at most `time`, or until it rings. Returns whether it rang.
    pub fn nap(&self, time: Option<Duration>) -> bool {
        if self.0.compare_exchange(QUIET, NAPPING, SeqCst, SeqCst).is_ok() {
            let timeout = time.and_then(|time| time.try_into().ok());
            let _ = futex::wait(&self.0, futex::Flags::empty(), NAPPING, timeout.as_ref());
        }
        self.0.swap(QUIET, SeqCst) == RUNG
    }
}
