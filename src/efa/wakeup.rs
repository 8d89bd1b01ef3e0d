//! The one descriptor that a sleeping worker waits on: the completion channel and a timer.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::event::epoll;

use super::timer::Timer;

/// Becomes readable on a completion event, at a deadline, or when poked.
pub struct Wakeup {
    epoll: OwnedFd,
    timer: Timer,
    /// The timer is running or has expired.
    timer_set: AtomicBool,
    /// The worker may be asleep.
    armed: AtomicBool,
}

impl Wakeup {
    pub(super) fn new(channel: BorrowedFd<'_>) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer = Timer::new()?;
        epoll::add(&epoll, channel, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        epoll::add(&epoll, timer.fd(), epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        Ok(Self { epoll, timer, timer_set: AtomicBool::new(false), armed: AtomicBool::new(false) })
    }

    /// The descriptor.
    pub fn fd(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }

    /// Forgets earlier wakeups by the timer, and sets the next. Check for work after this.
    pub fn arm(&self, deadline: Option<Duration>) {
        if self.timer_set.swap(deadline.is_some(), SeqCst) || deadline.is_some() {
            self.timer.set(deadline.unwrap_or_default());
        }
        self.armed.store(true, SeqCst);
    }

    /// Wakes the worker if it has armed since the last poke. Any thread may call this.
    #[inline]
    pub fn poke(&self) {
        if self.armed.load(SeqCst) && self.armed.swap(false, SeqCst) {
            self.timer.set(Duration::from_nanos(1));
            self.timer_set.store(true, SeqCst);
        }
    }
}
