//! Who may use an interface's core: its owner for the length of a call, or else the background thread.

use std::cell::Cell;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::common::{Common, Iface};
use super::log;
use crate::background::{self, BiasedLock, Care, Enrolment, Entry, Ward};
use crate::efa::{Alarm, DataPath, Port};
use crate::proto::Core;

/// Polls between two looks at the clock.
const POLLS: u32 = 2048;

/// The lock on an interface's core, and its ties to the background thread.
pub struct Access {
    lock: BiasedLock,
    /// The port's alarm and completion channel, unless the thread is to keep off.
    care: Option<(Arc<Alarm>, RawFd)>,
    /// From when the interface is where it will stay, until it closes.
    enrolment: Mutex<Option<Enrolment>>,
    /// The polls, and the time, until the owner offers to take the thread's look. Only the owner uses these.
    polls_left: Cell<u32>,
    next_offer: Cell<Instant>,
}

impl Access {
    pub fn new<Q: DataPath>(port: &Port<Q>) -> Self {
        let care =
            port.alarm().map(|alarm| (alarm.clone(), std::os::fd::AsRawFd::as_raw_fd(&port.channel())));
        Self {
            lock: BiasedLock::default(),
            care,
            enrolment: Mutex::new(None),
            polls_left: Cell::new(POLLS),
            next_offer: Cell::new(Instant::now()),
        }
    }

    /// Counts a poll. Returns whether it is time for [`Self::offer_look`].
    #[inline(always)]
    pub fn count_poll(&self) -> bool {
        self.polls_left.set(self.polls_left.get().wrapping_sub(1));
        self.polls_left.get() == 0
    }

    /// Waking the thread takes far longer than its look does, and interrupts a rank that has the same core.
    pub fn offer_look(&self) {
        self.polls_left.set(POLLS);
        let now = Instant::now();
        if now >= self.next_offer.get() {
            self.next_offer.set(background::look_instead(now));
        }
    }

    /// Keeps the thread off from now on.
    pub fn withdraw(&self) {
        self.enrolment().take();
    }

    fn enrolment(&self) -> MutexGuard<'_, Option<Enrolment>> {
        self.enrolment.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns false in a forked child.
    #[cold]
    #[inline(never)]
    fn enter_slowly(&self) -> bool {
        let entry = self.lock.enter();
        if entry == Entry::Visited {
            self.enrolment().iter().for_each(Enrolment::announce_return);
            log::release_held();
        }
        entry != Entry::Forked
    }
}

/// An interface whose owner is within a call.
#[repr(transparent)]
pub struct Inside<'a, Q: DataPath>(&'a Iface<Q>);

impl<Q: DataPath> Iface<Q> {
    /// Hands the interface to the background thread, if it wants one.
    ///
    /// # Safety
    /// It stays where it is until [`Access::withdraw`].
    pub unsafe fn enrol(&self) -> std::io::Result<()> {
        // SAFETY: the caller's promise.
        *self.common.access.enrolment() = Some(unsafe { Enrolment::new(self) }?);
        Ok(())
    }

    /// Lets the owner in, unless that takes [`Self::enter`].
    #[inline(always)]
    pub fn try_enter(&self, is_poll: bool) -> Option<Inside<'_, Q>> {
        self.common.access.lock.try_enter(is_poll).then(|| Inside(self))
    }

    /// Lets the owner in. A forked child stays out.
    #[inline(always)]
    pub fn enter(&self) -> Option<Inside<'_, Q>> {
        (self.common.access.lock.try_enter(false) || self.common.access.enter_slowly()).then(|| Inside(self))
    }

    /// The same, unless it has never had an endpoint. UCP flushes and fences all its interfaces, and
    /// the thread would have to take each idle one over anew.
    pub fn enter_if_used(&self) -> Option<Inside<'_, Q>> {
        self.common.inbox.has_had_endpoint().then(|| self.enter())?
    }
}

impl<'a, Q: DataPath> Inside<'a, Q> {
    #[inline(always)]
    pub fn common(&self) -> &'a Common {
        &self.0.common
    }

    /// Lends the core to `action`, which calls neither UCX's users nor this again.
    #[inline(always)]
    pub fn with_core<T>(&self, action: impl FnOnce(&mut Core<Port<Q>>) -> T) -> T {
        // SAFETY: UCX lets one thread at a time call, the lock keeps the background thread out, and no
        // other borrow is live, as said above.
        action(unsafe { &mut *self.0.core() })
    }

    /// Wakes a sleeping worker if a call outside progress has left work for it.
    #[inline(always)]
    pub fn wake_for_deferred_work(&self) {
        if self.with_core(|core| core.has_deferred_work()) {
            self.common().wakeup.poke();
        }
    }
}

impl<Q: DataPath> Drop for Inside<'_, Q> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.common.access.lock.leave();
    }
}

// SAFETY: the thread uses only the lock and care of `access`, `device` and `wakeup`, which are `Sync`, and under the lock the core, which is `Send`.
unsafe impl<Q: DataPath> Sync for Iface<Q> {}

impl<Q: DataPath> Ward for Iface<Q> {
    fn lock(&self) -> &BiasedLock {
        &self.common.access.lock
    }

    fn care(&self) -> Option<Care<'_>> {
        let (alarm, channel) = self.common.access.care.as_ref()?;
        // SAFETY: the channel is the port's, which lasts as long as the interface.
        Some(Care { alarm, channel: unsafe { BorrowedFd::borrow_raw(*channel) } })
    }

    fn tidy(&self) -> Option<Duration> {
        self.common.device.expire_handles()
    }

    unsafe fn visit(&self) {
        // SAFETY: the caller holds the lock, so the owner is in no call.
        let core = unsafe { &mut *self.core() };
        if core.visit() {
            self.common.wakeup.poke();
        }
        // This empties the channel, on which a worker may sleep too. A completion that has come meanwhile
        // brings the next visit at once, and that one wakes the worker.
        core.nic().arm();
        if let Some(care) = self.care() {
            care.alarm.set(core.next_visit());
        }
    }
}
