//! The clock of deadlines.

use std::time::Duration;

/// Monotonic time. It comes from the C library, so that a preloaded library can stand in for it.
#[inline]
pub(super) fn now() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
