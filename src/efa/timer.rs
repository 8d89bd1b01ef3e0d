//! Timers that a thread can sleep on.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::clock::now;

const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(10);

/// A descriptor that becomes readable at a time on the monotonic clock.
pub(super) struct Timer(OwnedFd);

impl Timer {
    pub fn new() -> io::Result<Self> {
        Ok(Self(time::timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
        )?))
    }

    /// Zero stops the timer. Either way the descriptor forgets an earlier expiry.
    pub fn set(&self, deadline: Duration) {
        self.replace(TimerfdTimerFlags::ABSTIME, deadline);
    }

    /// Returns how long it still had to run.
    fn replace(&self, flags: TimerfdTimerFlags, time: Duration) -> Duration {
        let setting =
            Itimerspec { it_interval: Timespec::default(), it_value: time.try_into().unwrap_or_default() };
        let before = time::timerfd_settime(&self.0, flags, &setting).expect("the timer and time are valid");
        before.it_value.try_into().unwrap_or_default()
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Stands in for a completion channel. It wakes a sleeper to look for completions: soon after traffic,
/// and ever more rarely without any.
pub(super) struct Ticker {
    timer: Timer,
    /// The count of traffic, and since when it has had that value.
    quiet: Cell<(u32, Duration)>,
}

impl Ticker {
    pub fn new() -> io::Result<Self> {
        Ok(Self { timer: Timer::new()?, quiet: Cell::new((0, now())) })
    }

    /// Sets the next tick. `traffic` is a count that changes with every request and completion.
    pub fn arm(&self, traffic: u32) {
        let now = now();
        if self.quiet.get().0 != traffic {
            self.quiet.set((traffic, now));
        }
        let nap = (now.saturating_sub(self.quiet.get().1) / 2).max(SHORTEST_NAP);
        // Idle interfaces tick together, so that many cost one wakeup.
        let until_all_tick =
            LONGEST_NAP - Duration::from_nanos((now.as_nanos() % LONGEST_NAP.as_nanos()) as u64);
        self.timer.set(now + nap.min(until_all_tick));
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.timer.fd()
    }
}

/// Calls the background thread to an interface, once, after a delay. Setting it wakes nobody.
///
/// The cost of a timer is in programming the hardware. Moving one does that twice, while starting a
/// later one and then stopping the earlier does it once.
pub struct Alarm {
    timers: [Timer; 2],
    running: Mutex<Option<usize>>,
}

impl Alarm {
    /// One that is not set.
    pub fn new() -> io::Result<Self> {
        Ok(Self { timers: [Timer::new()?, Timer::new()?], running: Mutex::new(None) })
    }

    /// One of these becomes readable.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        self.timers.each_ref().map(Timer::fd)
    }

    /// Replaces the delay. Returns what was left of the earlier one.
    pub fn set(&self, delay: Option<Duration>) -> Option<Duration> {
        let mut running = self.running.lock().unwrap_or_else(PoisonError::into_inner);
        let (earlier, other) = (running.take(), |index| 1 - index);
        if let Some(delay) = delay {
            let timer = &self.timers[*running.insert(earlier.map_or(0, other))];
            timer.replace(TimerfdTimerFlags::empty(), delay.max(Duration::from_nanos(1)));
        }
        Some(self.timers[earlier?].replace(TimerfdTimerFlags::empty(), Duration::ZERO))
            .filter(|left| !left.is_zero())
    }

    /// Sets it, unless it would go off much sooner as it is.
    pub fn set_no_later(&self, mut delay: Duration) {
        while let Some(sooner) = self.set(Some(delay)).filter(|&left| left < delay / 2) {
            delay = sooner;
        }
    }
}
