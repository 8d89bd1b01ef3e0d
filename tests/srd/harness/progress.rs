//! Drives every worker of the thread, and the device, while a test waits.

use super::{Status, VALGRIND, fabric, uncounted};
use efa_fabric::{Device, Stepping};
use std::cell::{Cell, RefCell};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::rc::{Rc, Weak};
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

/// A worker's place in `turn`, for as long as it is held.
pub struct Driver {
    progress: Box<dyn Fn() -> u32>,
    paused: Cell<bool>,
}

thread_local! {
    static DRIVERS: RefCell<Vec<Weak<Driver>>> = const { RefCell::new(Vec::new()) };
}

impl Driver {
    pub(super) fn new(progress: impl Fn() -> u32 + 'static) -> Rc<Self> {
        let driver = Rc::new(Self { progress: Box::new(progress), paused: Cell::new(false) });
        DRIVERS.with_borrow_mut(|drivers| {
            drivers.retain(|driver| driver.strong_count() > 0);
            drivers.push(Rc::downgrade(&driver));
        });
        driver
    }

    pub fn pause(&self) {
        self.paused.set(true);
    }

    pub fn resume(&self) {
        self.paused.set(false);
    }
}

/// How long anything may take before the test counts it as hung.
pub fn patience() -> Duration {
    Duration::from_secs(if *VALGRIND { 300 } else { 45 })
}

/// Steps the device once, unless it runs by itself.
pub fn step_device() -> usize {
    static DEVICE: LazyLock<Option<Device>> = LazyLock::new(|| {
        (fabric().config().stepping == Stepping::Manual).then(|| Device::current().unwrap())
    });
    uncounted(|| DEVICE.map_or(0, |device| device.step()))
}

/// Lets the device finish what it can, while no worker runs.
pub fn drain_device() {
    let mut idle = 0;
    while idle < 64 {
        idle = if step_device() == 0 { idle + 1 } else { 0 };
    }
}

/// Steps the device and progresses each worker, and says whether anything happened.
pub fn turn() -> bool {
    let mut events = step_device();
    for driver in
        (0..).map_while(|index| DRIVERS.with_borrow(|drivers| drivers.get(index).map(Weak::upgrade)))
    {
        events +=
            driver.filter(|driver| !driver.paused.get()).map_or(0, |driver| (driver.progress)() as usize);
    }
    events > 0
}

/// Turns until `condition` holds.
#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let (start, mut idle) = (Instant::now(), 0);
    while !condition() {
        idle = if turn() { 0 } else { idle + 1 };
        match idle {
            0..20 => {}
            20..60 => thread::yield_now(),
            _ => thread::sleep(Duration::from_micros(50)),
        }
        assert!(start.elapsed() < patience(), "timed out before {what}");
    }
}

/// Turns until nothing has happened for a while.
#[track_caller]
pub fn settle() {
    let mut idle = 0;
    until("the workers fall idle", || {
        idle = if turn() { 0 } else { idle + 1 };
        idle == 40
    });
}

pub fn turn_for(time: Duration) {
    let start = Instant::now();
    until("the time is up", || start.elapsed() >= time);
}

/// Repeats an operation while it lacks resources, and returns its first other status.
#[track_caller]
pub fn retry(mut operation: impl FnMut() -> Status) -> Status {
    let mut status = Status::NO_RESOURCE;
    until("there are resources", || {
        status = operation();
        status != Status::NO_RESOURCE
    });
    status
}

/// Repeats an operation until it is accepted.
#[track_caller]
pub fn post(operation: impl FnMut() -> Status) {
    let status = retry(operation);
    assert!(!status.is_error(), "the operation was refused: {status}");
}

/// Repeats an operation, without progress, until it lacks resources. Returns how many were accepted.
#[track_caller]
pub fn fill(mut operation: impl FnMut() -> Status) -> usize {
    let refused = (0..1 << 20).find(|_| {
        let status = operation();
        assert!(status == Status::NO_RESOURCE || !status.is_error(), "the operation failed: {status}");
        status == Status::NO_RESOURCE
    });
    refused.expect("resources are bounded")
}

/// Repeats an operation, with progress, until it has lacked resources for 100 ms on end.
#[track_caller]
pub fn saturate(mut operation: impl FnMut() -> Status) -> usize {
    let (mut accepted, mut last, mut tries) = (0, Instant::now(), 0);
    until("the sender is held back", || {
        let more = fill(&mut operation);
        if more > 0 {
            (accepted, last, tries) = (accepted + more, Instant::now(), 0);
        }
        tries += 1;
        tries > 200 && last.elapsed() > Duration::from_millis(100)
    });
    accepted
}

/// Sleeps until the descriptor is readable, for at most `time`.
pub fn is_readable(fd: BorrowedFd<'_>, time: Duration) -> bool {
    let mut entry = libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: one valid entry.
    unsafe { libc::poll(&mut entry, 1, time.as_millis() as i32) > 0 }
}
