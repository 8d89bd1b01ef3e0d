//! Shows the code under test a simulated host's time, by standing in for `clock_gettime`.
//!
//! Only `CLOCK_MONOTONIC` on the main thread is changed, and that includes `Instant`. The real call
//! is still made, so its cost counts as host time.

use std::{cell::Cell, ffi::c_int, sync::OnceLock, time::Duration};

use rustix::time::{self, ClockId};

const SECOND: i64 = 1_000_000_000;
/// Nanoseconds between two readings under callgrind, where real time means nothing.
const TICK: i64 = 20;

#[derive(Clone, Copy)]
enum Face {
    Real,
    /// Runs at the real rate, this many nanoseconds ahead.
    Shifted(i64),
    Ticking,
}

thread_local! {
    static FACE: Cell<Face> = const { Cell::new(Face::Real) };
    /// The last reading, below which none may fall.
    static LATEST: Cell<i64> = const { Cell::new(0) };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(id: libc::clockid_t, time: *mut libc::timespec) -> c_int {
    type Real = unsafe extern "C" fn(libc::clockid_t, *mut libc::timespec) -> c_int;
    static REAL: OnceLock<Real> = OnceLock::new();
    // SAFETY: the C library defines the function with this type, and fills `time` if it succeeds.
    let time = unsafe {
        let find = || std::mem::transmute(libc::dlsym(libc::RTLD_NEXT, c"clock_gettime".as_ptr()));
        match REAL.get_or_init(find)(id, time) {
            0 if id == libc::CLOCK_MONOTONIC => &mut *time,
            result => return result,
        }
    };
    let shown = match FACE.get() {
        Face::Real => return 0,
        Face::Shifted(shift) => (time.tv_sec * SECOND + time.tv_nsec + shift).max(LATEST.get()),
        Face::Ticking => LATEST.get() + TICK,
    };
    LATEST.set(shown);
    (time.tv_sec, time.tv_nsec) = (shown / SECOND, shown % SECOND);
    0
}

/// The real monotonic time. It does not pass through the C library.
#[inline(always)]
pub fn real() -> Duration {
    let now = time::clock_gettime(ClockId::Monotonic);
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

/// Makes the main thread's clock advance by the same amount at each reading.
pub fn tick_from_now() {
    FACE.set(Face::Ticking);
    LATEST.set((real().as_secs() as i64 + 1) * SECOND);
}

/// The time that one host shows. It never runs backward.
#[derive(Clone, Copy)]
pub struct HostClock {
    now: i64,
}

impl HostClock {
    pub fn new() -> Self {
        Self { now: LATEST.get().max(real().as_nanos() as i64) }
    }

    pub fn pass(&mut self, nanoseconds: u64) {
        self.now += nanoseconds as i64;
    }

    /// Goes past the last reading. That is ahead of the host's time only after an interruption,
    /// which the host then sees as such.
    #[inline]
    pub fn catch_up(&mut self) {
        self.now = self.now.max(LATEST.get());
    }

    /// Shows this host's time from `delay` nanoseconds on.
    #[inline]
    pub fn show(&self, delay: f64) {
        LATEST.set(self.now);
        if !matches!(FACE.get(), Face::Ticking) {
            FACE.set(Face::Shifted(self.now - real().as_nanos() as i64 - delay as i64));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    #[test]
    fn each_host_shows_its_own_time_to_this_thread_alone() {
        let (early, mut late) = (HostClock::new(), HostClock::new());
        let hour = Duration::from_secs(3600);
        late.pass(hour.as_nanos() as u64);
        late.show(0.0);
        let (ahead, elsewhere) = (Instant::now(), std::thread::spawn(Instant::now).join().unwrap());
        early.show(0.0);
        assert!(ahead - Instant::now() > hour / 2 && ahead - elsewhere > hour / 2);

        tick_from_now();
        let first = Instant::now();
        assert_eq!(first.elapsed(), Duration::from_nanos(TICK as u64));
    }
}
