//! Times the host's work, and steps the device outside of that time.

use std::{
    ops::AddAssign,
    sync::atomic::{Ordering, fence},
    time::{Duration, Instant},
};

use anyhow::Result;
use efa_fabric::Device;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// The function inside which callgrind collects.
pub const COUNTED_FUNCTION: &str = "srd_bench_counted";

#[unsafe(no_mangle)]
#[inline(never)]
fn srd_bench_counted(work: &mut dyn FnMut()) {
    work();
    // Not a tail call, so that callgrind sees this function return.
    std::hint::black_box(());
}

/// Totals over some messages.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    pub messages: usize,
    /// Nanoseconds less the timer's; or bytes, or instructions.
    pub cost: f64,
    pub wqes: usize,
    /// Steps in which the device had work: one-way trips that had to follow each other.
    pub trips: usize,
    /// The timer's nanoseconds, and the number of windows that paid them.
    pub timer: f64,
    pub windows: usize,
}

impl Sample {
    pub fn per_message(&self, total: f64) -> f64 {
        total / self.messages as f64
    }
}

impl AddAssign for Sample {
    fn add_assign(&mut self, other: Self) {
        self.messages += other.messages;
        self.cost += other.cost;
        self.wqes += other.wqes;
        self.trips += other.trips;
        self.timer += other.timer;
        self.windows += other.windows;
    }
}

/// A window this long may hold another thread's time slice.
const SUSPECT: Duration = Duration::from_micros(100);

/// A moment on the wall clock and on this thread's CPU clock, which takes a system call to read.
struct Mark(Instant, Duration);

impl Mark {
    fn now() -> Self {
        Self(Instant::now(), clock_gettime(ClockId::ThreadCPUTime).try_into().expect("it is not negative"))
    }

    /// Nanoseconds since then in which this thread did not run.
    #[cold]
    fn time_away(&self) -> f64 {
        let now = Self::now();
        (now.0 - self.0).saturating_sub(now.1 - self.1).as_nanos() as f64
    }
}

pub struct Meter {
    device: Device,
    /// Never much older than the start of the current window.
    mark: Mark,
    /// Sends windows through [`COUNTED_FUNCTION`].
    pub counting: bool,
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
    let start = Instant::now();
    serialize();
    work();
    serialize();
    start.elapsed().as_nanos() as f64
}

impl Meter {
    pub fn new() -> Result<Self> {
        Ok(Self { device: Device::current()?, mark: Mark::now(), counting: false, sample: Sample::default() })
    }

    /// Charges `work` to the host, less an empty window timed right after it and less any time
    /// for which the thread was preempted. Returns that time.
    #[inline(always)]
    pub fn window(&mut self, mut work: impl FnMut()) -> f64 {
        if self.counting {
            srd_bench_counted(&mut work);
            return 0.0;
        }
        if self.mark.0.elapsed() > SUSPECT {
            self.mark = Mark::now();
        }
        // The device's step has evicted the clock's code and data; neither window should pay for that.
        time(|| ());
        let (mut gross, mut timer) = (time(work), time(|| ()));
        let limit = SUSPECT.as_nanos() as f64;
        if timer > limit {
            timer = time(|| ());
        } else if gross > limit {
            gross = (gross - self.mark.time_away()).max(timer);
        }
        self.sample += Sample { cost: gross - timer, timer, windows: 1, ..Sample::default() };
        gross - timer
    }

    /// Lets the device do all that has been rung, and returns the number of WQEs.
    pub fn step(&mut self) -> usize {
        self.advance(Duration::from_millis(10))
    }

    /// Lets a device with a limited rate work for `time`.
    pub fn advance(&mut self, time: Duration) -> usize {
        let wqes = self.device.advance(time);
        self.sample += Sample { wqes, trips: (wqes > 0).into(), ..Sample::default() };
        wqes
    }

    /// The totals since the last call.
    pub fn take(&mut self) -> Sample {
        std::mem::take(&mut self.sample)
    }
}
