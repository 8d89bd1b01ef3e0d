//! Work that waits for a progress call: callbacks, control packets and timers.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::ids::{ConnectionId, EndpointId, StreamId};

/// Progress calls that may pass between two looks at the clock, if they are busy or no timer is near.
const SKIPS: u8 = 8;
/// A timer that is further off than this is not near.
const NEAR: Duration = Duration::from_millis(40);

/// Work that needs no callback, but may have to wait for a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Chore {
    /// Send what the connection owes.
    Connection(ConnectionId),
    /// Send the `Accept` or `Probe` that the stream owes.
    Stream(StreamId),
    /// Send its answers to atomic operations.
    Answers(StreamId),
    /// Take the packets that it may now deliver.
    Resume(StreamId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    /// Try a parked packet.
    Retry(ConnectionId),
    /// See whether a peer from which something is awaited is still there.
    Reminder(ConnectionId),
    /// Send a reply again that did not get through.
    Accept(StreamId),
    Probe(StreamId),
    Answers(StreamId),
    /// Stop waiting for the missing packets of a stream whose sender is gone.
    Discard(StreamId),
    /// Renew or stop the alarm that bursts have set.
    Alarm,
    /// Give back send buffers that are no longer needed.
    Trim,
}

/// Whatever is added here makes progress look, so nothing can wait unseen.
#[derive(Default)]
pub(super) struct Agenda {
    /// Progress has something to try besides polling.
    attention: bool,
    /// That something is more than timers.
    has_work: bool,
    /// That something waits for neither a completion nor a timer.
    ready: bool,
    /// Progress calls that may still pass without a look at the clock.
    skips: u8,
    /// At the last look no timer was near.
    distant: bool,
    /// Endpoints whose failure the host may not have been told of.
    failures: VecDeque<EndpointId>,
    /// An endpoint for each call into the host that it has queued. It may have gone since.
    callers: VecDeque<EndpointId>,
    chores: VecDeque<Chore>,
    timers: BTreeSet<(Duration, Timer)>,
}

/// How far pending requests got in a progress call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Turns {
    /// None waits for its turn.
    Finished,
    /// Some wait for a completion.
    Blocked,
    /// Some could run now.
    Unfinished,
}

impl Agenda {
    #[inline(always)]
    pub fn needs_attention(&self) -> bool {
        self.attention
    }

    /// Whether it has more than timers.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.has_work
    }

    /// Whether there is work that needs no completion first.
    pub fn is_ready(&mut self, now: impl FnOnce() -> Duration) -> bool {
        let is_due = self.next_deadline().is_some_and(|deadline| deadline <= now());
        if is_due {
            self.skips = 0;
        }
        self.ready || is_due
    }

    /// Asks for a progress call.
    pub fn wake(&mut self) {
        (self.attention, self.has_work, self.ready) = (true, true, true);
    }

    /// Notes at the end of a progress call what is left for the next one.
    #[inline(always)]
    pub fn settle(&mut self, turns: Turns, has_free_slot: bool) {
        let has_chores = !self.chores.is_empty();
        self.ready = turns == Turns::Unfinished || (has_chores && has_free_slot) || self.has_callbacks();
        self.has_work = self.ready || turns == Turns::Blocked || has_chores;
        self.attention = self.has_work || self.has_timers();
    }

    pub fn push_failure(&mut self, id: EndpointId) {
        self.failures.push_back(id);
        self.wake();
    }

    #[inline(always)]
    pub fn pop_failure(&mut self) -> Option<EndpointId> {
        self.failures.pop_front()
    }

    pub fn push_caller(&mut self, id: EndpointId) {
        self.callers.push_back(id);
        self.wake();
    }

    #[inline(always)]
    pub fn callers(&self) -> &VecDeque<EndpointId> {
        &self.callers
    }

    #[inline(always)]
    pub fn pop_caller(&mut self) -> Option<EndpointId> {
        self.callers.pop_front()
    }

    #[inline(always)]
    pub fn has_callbacks(&self) -> bool {
        !(self.failures.is_empty() && self.callers.is_empty())
    }

    pub fn push_chore(&mut self, chore: Chore) {
        self.chores.push_back(chore);
        self.wake();
    }

    #[inline(always)]
    pub fn has_chores(&self) -> bool {
        !self.chores.is_empty()
    }

    pub fn pop_chore(&mut self) -> Option<Chore> {
        self.chores.pop_front()
    }

    pub fn withdraw_chore(&mut self, chore: Chore) {
        self.chores.retain(|&other| other != chore);
    }

    pub fn start_timer(&mut self, deadline: Duration, timer: Timer) {
        self.timers.insert((deadline, timer));
        (self.attention, self.distant) = (true, false);
    }

    pub fn stop_timer(&mut self, deadline: Duration, timer: Timer) {
        self.timers.remove(&(deadline, timer));
        self.attention = self.has_work || self.has_timers();
    }

    /// Whether this progress call should pay for a look at the clock.
    #[inline(always)]
    pub fn wants_clock(&mut self, is_busy: bool) -> bool {
        let skips = self.skips > 0 && (is_busy || self.distant);
        self.skips -= u8::from(skips);
        !skips && self.has_timers()
    }

    #[inline(always)]
    pub fn has_timers(&self) -> bool {
        !self.timers.is_empty()
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.timers.first().map(|&(deadline, _)| deadline)
    }

    pub fn pop_due_timer(&mut self, now: Duration) -> Option<Timer> {
        let deadline = self.next_deadline()?;
        if deadline > now {
            (self.skips, self.distant) = (SKIPS, deadline - now > NEAR);
            return None;
        }
        self.timers.pop_first().map(|(_, timer)| timer)
    }

    #[cfg(test)]
    pub fn assert_consistent(&self) {
        assert!(self.attention || !(self.has_work || self.has_timers()));
        assert!(self.has_work || !(self.ready || self.has_chores()));
        assert!(self.ready || !self.has_callbacks());
    }

    #[cfg(test)]
    pub fn count_chore(&self, chore: Chore) -> usize {
        self.chores.iter().filter(|&&other| other == chore).count()
    }
}

/// A timer whose delay doubles each time it expires.
#[derive(Clone, Copy, Debug)]
pub(super) struct Backoff<const FIRST_MICROS: u64, const LONGEST_MICROS: u64> {
    timer: Timer,
    deadline: Option<Duration>,
    doublings: u8,
}

impl<const FIRST_MICROS: u64, const LONGEST_MICROS: u64> Backoff<FIRST_MICROS, LONGEST_MICROS> {
    pub fn new(timer: Timer) -> Self {
        Self { timer, deadline: None, doublings: 0 }
    }

    pub fn is_running(&self) -> bool {
        self.deadline.is_some()
    }

    /// Starts it, unless it is running.
    pub fn start(&mut self, agenda: &mut Agenda, now: impl FnOnce() -> Duration) {
        if !self.is_running() {
            let delay = Duration::from_micros((FIRST_MICROS << self.doublings).min(LONGEST_MICROS));
            agenda.start_timer(*self.deadline.insert(now() + delay), self.timer);
        }
    }

    pub fn stop(&mut self, agenda: &mut Agenda) {
        if let Some(deadline) = self.deadline.take() {
            agenda.stop_timer(deadline, self.timer);
        }
    }

    /// Notes that the agenda has given out its timer.
    pub fn expire(&mut self) {
        self.deadline = None;
        self.doublings = (self.doublings + 1).min(20);
    }

    /// Goes back to the first delay.
    pub fn reset(&mut self) {
        self.doublings = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICROSECOND: Duration = Duration::from_micros(1);

    #[test]
    fn a_distant_timer_spares_calls_the_clock_but_not_a_worker_that_it_woke() {
        let (mut agenda, second) = (Agenda::default(), Duration::from_secs(1));
        agenda.start_timer(second, Timer::Trim);
        assert!(agenda.wants_clock(false) && agenda.pop_due_timer(Duration::ZERO).is_none());
        assert!(!agenda.wants_clock(false));
        assert!(agenda.is_ready(|| second) && agenda.wants_clock(true));
    }

    #[test]
    fn a_chore_without_a_slot_keeps_attention_but_lets_a_worker_sleep() {
        let mut agenda = Agenda::default();
        agenda.push_chore(Chore::Connection(0));
        agenda.settle(Turns::Finished, false);
        assert!(agenda.needs_attention() && !agenda.is_ready(Duration::default));
        agenda.pop_chore();
        agenda.settle(Turns::Finished, true);
        assert!(!agenda.needs_attention());
    }

    #[test]
    fn a_backoff_doubles_up_to_its_limit() {
        let (mut agenda, mut backoff) = (Agenda::default(), Backoff::<10, 25>::new(Timer::Retry(3)));
        for delay in [10, 20, 25, 25] {
            backoff.start(&mut agenda, Duration::default);
            assert_eq!(agenda.pop_due_timer((delay - 1) * MICROSECOND), None);
            assert_eq!(agenda.pop_due_timer(delay * MICROSECOND), Some(Timer::Retry(3)));
            backoff.expire();
        }
        backoff.start(&mut agenda, Duration::default);
        backoff.stop(&mut agenda);
        assert!(!agenda.has_timers());
    }
}
