//! Times the host's work, and steps the device outside of that time.

use std::{
    sync::atomic::{Ordering, fence},
    time::Duration,
};

use anyhow::Result;
use efa_fabric::Device;
use rustix::time::{ClockId, clock_gettime};

use super::clock::{self, HostClock};
use crate::{
    model::{Assumptions, NANOSECOND},
    reply::Sample,
};

/// Its name is [`COUNTED_FUNCTION`](crate::reply::COUNTED_FUNCTION).
#[unsafe(no_mangle)]
#[inline(never)]
fn srd_bench_counted(work: &mut dyn FnMut()) {
    work();
    // Not a tail call, so that callgrind sees this function return.
    std::hint::black_box(());
}

/// A window this long may hold another thread's time slice.
const SUSPECT: Duration = Duration::from_micros(100);

/// A moment on the wall clock and on this thread's CPU clock, which takes a system call to read.
struct Mark(Duration, Duration);

impl Mark {
    fn now() -> Self {
        Self(clock::real(), clock_gettime(ClockId::ThreadCPUTime).try_into().expect("it is not negative"))
    }

    /// Nanoseconds since then in which this thread did not run.
    #[cold]
    fn time_away(&self) -> f64 {
        let now = Self::now();
        (now.0 - self.0).saturating_sub(now.1 - self.1).as_nanos() as f64
    }
}

/// What the code under test sees of time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Timeline {
    Real,
    /// Its own measured time, and what the device would have taken.
    Simulated,
    /// The same, with a fixed time for each reading in place of the measured one.
    Counted,
}

pub struct Meter {
    device: Device,
    timeline: Timeline,
    /// The clock of a row whose hosts take their turns in step.
    clock: HostClock,
    /// Never much older than the start of the current window.
    mark: Mark,
    /// Sends windows through the function in which callgrind collects.
    pub collecting: bool,
    pub sample: Sample,
}

/// Waits for every earlier instruction and store, so that no work leaks into or out of a window.
#[inline(always)]
fn serialize() {
    fence(Ordering::SeqCst);
    // SAFETY: a barrier has no operands.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("lfence", options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("isb", options(nostack, preserves_flags));
    }
}

#[inline(always)]
fn time(work: impl FnOnce()) -> f64 {
    serialize();
    let start = clock::real();
    serialize();
    work();
    serialize();
    (clock::real() - start).as_nanos() as f64
}

impl Meter {
    pub fn new(timeline: Timeline) -> Result<Self> {
        if timeline == Timeline::Counted {
            clock::tick_from_now();
        }
        let (device, clock, mark) = (Device::current()?, HostClock::new(), Mark::now());
        Ok(Self { device, timeline, clock, mark, collecting: false, sample: Sample::default() })
    }

    /// Charges `work` to the host, less an empty window timed right after it and less any time
    /// for which the thread was preempted.
    #[inline(always)]
    pub fn window(&mut self, mut work: impl FnMut()) {
        match self.timeline {
            Timeline::Counted if self.collecting => srd_bench_counted(&mut work),
            Timeline::Counted | Timeline::Real => work(),
            Timeline::Simulated => {
                let mut clock = self.clock;
                clock.catch_up();
                self.window_on(&mut clock, work);
                self.clock = clock;
            }
        }
    }

    /// The same for a host with a clock of its own, which advances by the nanoseconds returned.
    #[inline(always)]
    pub fn window_on(&mut self, host: &mut HostClock, work: impl FnOnce()) -> f64 {
        if clock::real() - self.mark.0 > SUSPECT {
            self.mark = Mark::now();
        }
        // The device's step has evicted the clock's code and data; neither window should pay for that.
        time(|| ());
        host.show(time(|| ()).min(100.0));
        let (mut gross, mut timer) = (time(work), time(|| ()));
        let limit = SUSPECT.as_nanos() as f64;
        if timer > limit {
            timer = time(|| ());
        } else if gross > limit {
            gross = (gross - self.mark.time_away()).max(timer);
        }
        self.sample += Sample { cost: gross - timer, timer, windows: 1, ..Sample::default() };
        host.pass((gross - timer) as u64);
        host.catch_up();
        gross - timer
    }

    /// Lets the device do all that has been rung, and returns the number of entries.
    pub fn step(&mut self) -> usize {
        let entries = self.device.step();
        self.count_step(entries);
        entries
    }

    /// Counts a step of the device, and advances the clock by what the model would take for it.
    pub fn count_step(&mut self, entries: usize) {
        let model = Assumptions::default();
        self.sample += Sample { entries, trips: (entries > 0).into(), ..Sample::default() };
        if self.timeline != Timeline::Real {
            self.clock.catch_up();
            self.clock.pass((2 * model.trip() + entries as u64 * model.entry()) / NANOSECOND);
            self.clock.show(0.0);
        }
    }

    /// The totals since the last call.
    pub fn take(&mut self) -> Sample {
        std::mem::take(&mut self.sample)
    }
}
