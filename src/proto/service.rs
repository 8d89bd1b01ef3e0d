//! Work that waits for a progress call: callbacks, control packets and timers.

use std::collections::BTreeSet;
use std::time::Duration;

use super::connection::ConnectionId;
use super::endpoint::EndpointId;
use super::fault::{Cause, Failure, Status};
use super::nic::{Nic, Queue};
use super::stream::StreamRef;
use super::{Core, Token};

/// A call into the host that is due.
#[derive(Clone, Copy, Debug)]
pub(super) enum Event {
    Complete(EndpointId, Token, Status),
    Failed(Failure),
    /// Becomes a failure when its time comes.
    Invalidate(EndpointId),
    /// The stream may have packets to deliver.
    Resume(StreamRef),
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
    Stream(StreamRef),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    /// Try a parked packet.
    Retry(ConnectionId),
    /// Ask again for an `Accept`.
    Handshake(ConnectionId),
    /// Send an `Accept` again that the peer was not ready for.
    Reply(StreamRef),
    /// Stop waiting for the missing packets of a stream whose sender is gone.
    Discard(StreamRef),
}

/// A timer whose delay doubles each time it expires.
#[derive(Clone, Copy, Debug)]
pub(super) struct Backoff {
    deadline: Option<Duration>,
    doublings: u8,
    first_micros: u32,
    longest_micros: u32,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self {
            deadline: None,
            doublings: 0,
            first_micros: first.as_micros() as u32,
            longest_micros: longest.as_micros() as u32,
        }
    }

    pub fn is_running(&self) -> bool {
        self.deadline.is_some()
    }

    pub fn start(&mut self, timers: &mut BTreeSet<(Duration, Timer)>, timer: Timer, now: Duration) {
        let delay = (u64::from(self.first_micros) << self.doublings).min(self.longest_micros.into());
        timers.insert((*self.deadline.insert(now + Duration::from_micros(delay)), timer));
    }

    pub fn stop(&mut self, timers: &mut BTreeSet<(Duration, Timer)>, timer: Timer) {
        if let Some(deadline) = self.deadline.take() {
            timers.remove(&(deadline, timer));
        }
    }

    pub fn expire(&mut self) {
        self.deadline = None;
        self.doublings = (self.doublings + 1).min(20);
    }

    /// Goes back to the first delay.
    pub fn reset(&mut self) {
        self.doublings = 0;
    }
}

impl<N: Nic> Core<N> {
    /// Whether a progress call has anything to look at.
    #[inline(always)]
    pub fn wants_progress(&mut self) -> bool {
        self.attention || self.nic.queue().has_completion()
    }

    /// Whether anything but a completion can need a progress call.
    #[inline(always)]
    pub fn has_deferred_work(&self) -> bool {
        self.attention
    }

    /// Whether a progress call has work now.
    pub fn is_ready(&mut self) -> bool {
        let due = self.next_deadline().is_some_and(|deadline| deadline <= self.nic.now());
        self.ready || due || self.nic.queue().has_completion()
    }

    /// When progress is next needed even if nothing completes, on the NIC's clock.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.timers.first().map(|&(deadline, _)| deadline)
    }

    /// Progress for an interface that is closing: calls nobody, and lets the last packets go out.
    /// Returns whether the device still has some.
    pub fn wind_down(&mut self) -> bool {
        while let Some(completion) = self.nic.queue().poll() {
            if completion.is_send() {
                self.handle_send_completion(completion.req_id, completion.status);
            }
        }
        self.run_chores();
        self.requests.in_flight() > 0
    }

    pub(super) fn wake(&mut self) {
        (self.attention, self.ready) = (true, true);
    }

    pub(super) fn push_event(&mut self, event: Event) {
        if let Some(id) = event.endpoint() {
            self.endpoints[id.index()].events += 1;
        }
        // The host must learn of a failure before any handler can send on that endpoint.
        if matches!(event, Event::Failed(_)) {
            self.events.push_front(event);
        } else {
            self.events.push_back(event);
        }
        self.wake();
    }

    /// The next failure that the host has not been told of.
    pub(super) fn pop_failure(&mut self) -> Option<Failure> {
        let &Event::Failed(failure) = self.events.front()? else { return None };
        self.pop_event().map(|_| failure)
    }

    /// The next call into the host.
    #[inline(always)]
    pub(super) fn pop_event(&mut self) -> Option<Event> {
        loop {
            let event = self.events.pop_front()?;
            if let Some(id) = event.endpoint() {
                self.endpoints[id.index()].events -= 1;
            }
            let Event::Invalidate(id) = event else { return Some(event) };
            self.fail_endpoint(id, Cause::Invalidated, false);
        }
    }

    pub(super) fn push_chore(&mut self, chore: Chore) {
        self.chores.push_back(chore);
        self.wake();
    }

    pub(super) fn start_timer(&mut self, delay: Duration, timer: Timer) {
        self.timers.insert((self.nic.now() + delay, timer));
        self.attention = true;
    }

    /// Runs the timers that are due. Returns how many.
    pub(super) fn run_timers(&mut self) -> u32 {
        let (now, mut count) = (self.nic.now(), 0);
        while self.next_deadline().is_some_and(|deadline| deadline <= now)
            && let Some((_, timer)) = self.timers.pop_first()
        {
            count += 1;
            match timer {
                Timer::Retry(id) => self.handle_retry_timer(id),
                Timer::Handshake(id) => self.handle_handshake_timer(id, now),
                Timer::Reply(stream) => self.owe_reply(stream, super::wire::Kind::Accept),
                Timer::Discard(stream) => self.handle_discard_timer(stream),
            }
        }
        count
    }

    /// Does chores until one needs a slot. Returns how many it finished.
    pub(super) fn run_chores(&mut self) -> u32 {
        let mut count = 0;
        while let Some(chore) = self.chores.pop_front() {
            let finished = match chore {
                Chore::Connection(id) => {
                    self.connections[id as usize].queued = false;
                    let finished = self.tend(id);
                    if !finished {
                        self.connections[id as usize].queued = true;
                    }
                    finished
                }
                Chore::Stream(stream) => self.send_reply(stream),
            };
            if !finished {
                self.chores.push_back(chore);
                break;
            }
            count += 1;
        }
        count
    }

    /// Notes at the end of a progress call what is left for the next one.
    #[inline(always)]
    pub(super) fn settle(&mut self, dispatch_unfinished: bool) {
        let chores_can_run = !self.chores.is_empty() && self.requests.credits() > 0;
        self.ready = dispatch_unfinished || chores_can_run || !self.events.is_empty();
        self.attention =
            self.ready || !(self.runnable.is_empty() && self.chores.is_empty() && self.timers.is_empty());
    }
}
