//! Work that waits for a progress call: callbacks, control packets and timers.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::fault::{Failure, Status};
use super::ids::{ConnectionId, EndpointId, StreamId, Token};

/// A call into the host that is due.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Event {
    Complete(EndpointId, Token, Status),
    Failed(Failure),
    /// Becomes a failure when its time comes.
    Invalidate(EndpointId),
    /// The stream may have packets to deliver.
    Resume(StreamId),
}

impl Event {
    pub fn endpoint(&self) -> Option<EndpointId> {
        match *self {
            Self::Complete(id, ..) | Self::Invalidate(id) | Self::Failed(Failure { endpoint: id, .. }) => {
                Some(id)
            }
            Self::Resume(_) => None,
        }
    }
}

/// Something that has control packets to send, and may have to wait for a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Chore {
    Connection(ConnectionId),
    Stream(StreamId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    /// Try a parked packet.
    Retry(ConnectionId),
    /// Ask again for an `Accept`.
    Handshake(ConnectionId),
    /// Send an `Accept` again that the peer was not ready for.
    Reply(StreamId),
    /// Stop waiting for the missing packets of a stream whose sender is gone.
    Discard(StreamId),
}

/// Whatever is added here makes progress look, so nothing can wait unseen.
#[derive(Default)]
pub(super) struct Agenda {
    /// Progress has something to try besides polling.
    attention: bool,
    /// That something waits for neither a completion nor a timer.
    ready: bool,
    events: VecDeque<Event>,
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

    /// Whether there is work that needs no completion first.
    pub fn is_ready(&self, now: impl FnOnce() -> Duration) -> bool {
        self.ready || self.next_deadline().is_some_and(|deadline| deadline <= now())
    }

    /// Asks for a progress call.
    pub fn wake(&mut self) {
        (self.attention, self.ready) = (true, true);
    }

    /// Notes at the end of a progress call what is left for the next one.
    #[inline(always)]
    pub fn settle(&mut self, turns: Turns, has_free_slot: bool) {
        let has_chores = !self.chores.is_empty();
        self.ready = turns == Turns::Unfinished || (has_chores && has_free_slot) || !self.events.is_empty();
        self.attention = self.ready || turns == Turns::Blocked || has_chores || self.has_timers();
    }

    pub fn push_event(&mut self, event: Event) {
        // The host must learn of a failure before any handler can send on that endpoint.
        if matches!(event, Event::Failed(_)) {
            self.events.push_front(event);
        } else {
            self.events.push_back(event);
        }
        self.wake();
    }

    #[inline(always)]
    pub fn events(&self) -> &VecDeque<Event> {
        &self.events
    }

    #[inline(always)]
    pub fn pop_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Removes an endpoint's events, and returns the completions among them.
    pub fn withdraw_events(&mut self, id: EndpointId) -> Vec<(Token, Status)> {
        let mut owed = Vec::new();
        self.events.retain(|event| {
            if let Event::Complete(owner, token, status) = *event
                && owner == id
            {
                owed.push((token, status));
            }
            event.endpoint() != Some(id)
        });
        owed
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
        self.attention = true;
    }

    #[inline(always)]
    pub fn has_timers(&self) -> bool {
        !self.timers.is_empty()
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.timers.first().map(|&(deadline, _)| deadline)
    }

    pub fn pop_due_timer(&mut self, now: Duration) -> Option<Timer> {
        self.next_deadline().filter(|&deadline| deadline <= now)?;
        self.timers.pop_first().map(|(_, timer)| timer)
    }

    #[cfg(test)]
    pub fn assert_consistent(&self) {
        assert!(self.attention || !(self.ready || self.has_chores() || self.has_timers()));
        assert!(self.ready || self.events.is_empty());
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
            agenda.timers.remove(&(deadline, self.timer));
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
    use crate::proto::address::{Gid, Identity};
    use crate::proto::fault::Cause;

    const MICROSECOND: Duration = Duration::from_micros(1);

    #[test]
    fn a_failure_goes_before_earlier_completions() {
        let (mut agenda, endpoint) = (Agenda::default(), EndpointId(0));
        let peer = Identity { gid: Gid([1; 16]), qp: 0, qkey: 1 };
        let failed = Event::Failed(Failure { endpoint, peer, cause: Cause::Invalidated, repeat: false });
        agenda.push_event(Event::Complete(endpoint, Token::MIN, Ok(())));
        agenda.push_event(failed);
        assert_eq!(agenda.pop_event(), Some(failed));
        assert_eq!(agenda.withdraw_events(endpoint), [(Token::MIN, Ok(()))]);
        assert_eq!(agenda.pop_event(), None);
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
