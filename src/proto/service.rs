//! Work that waits for a progress call: callbacks, control packets and timers.

use std::time::Duration;

use super::Core;
use super::agenda::{Chore, Event, Timer, Turns};
use super::fault::{Cause, Failure};
use super::nic::{Nic, Queue};

impl<N: Nic> Core<N> {
    /// Whether a progress call has anything to look at.
    #[inline(always)]
    pub fn wants_progress(&mut self) -> bool {
        self.shared.agenda.needs_attention() || self.shared.nic.queue().has_completion()
    }

    /// Whether anything but a completion can need a progress call.
    #[inline(always)]
    pub fn has_deferred_work(&self) -> bool {
        self.shared.agenda.needs_attention()
    }

    /// Whether a progress call has work now.
    pub fn is_ready(&mut self) -> bool {
        self.shared.agenda.is_ready(|| self.shared.nic.now()) || self.shared.nic.queue().has_completion()
    }

    /// When progress is next needed even if nothing completes, on the NIC's clock.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.shared.agenda.next_deadline()
    }

    /// Progress for an interface that is closing: calls nobody, and lets the last packets go out.
    /// Returns whether the device still has some.
    pub fn wind_down(&mut self) -> bool {
        while let Some(completion) = self.shared.nic.queue().poll() {
            if completion.is_send() {
                self.handle_send_completion(completion.req_id, completion.status);
            }
        }
        self.run_chores();
        self.shared.slots.free() < self.shared.slots.depth()
    }

    pub(super) fn push_event(&mut self, event: Event) {
        if let Some(id) = event.endpoint() {
            self.endpoints[id.index()].events += 1;
        }
        self.shared.agenda.push_event(event);
    }

    /// The next failure that the host has not been told of.
    pub(super) fn pop_failure(&mut self) -> Option<Failure> {
        let &Event::Failed(failure) = self.shared.agenda.events().front()? else { return None };
        self.pop_event().map(|_| failure)
    }

    /// The next call into the host.
    #[inline(always)]
    pub(super) fn pop_event(&mut self) -> Option<Event> {
        loop {
            let event = self.shared.agenda.pop_event()?;
            if let Some(id) = event.endpoint() {
                self.endpoints[id.index()].events -= 1;
            }
            let Event::Invalidate(id) = event else { return Some(event) };
            self.fail_endpoint(id, Cause::Invalidated, false);
        }
    }

    /// Runs the timers that are due. Returns how many.
    pub(super) fn run_timers(&mut self) -> u32 {
        let (now, mut count) = (self.shared.nic.now(), 0);
        while let Some(timer) = self.shared.agenda.pop_due_timer(now) {
            count += 1;
            match timer {
                Timer::Retry(id) => self.handle_retry_timer(id),
                Timer::Handshake(id) => self.handle_handshake_timer(id, now),
                Timer::Reply(stream) => self.receiver.handle_reply_timer(&mut self.shared, stream),
                Timer::Discard(stream) => self.receiver.handle_discard_timer(&mut self.shared, stream),
            }
        }
        count
    }

    /// Does chores until one needs a slot. Returns how many it finished.
    pub(super) fn run_chores(&mut self) -> u32 {
        let mut count = 0;
        while let Some(chore) = self.shared.agenda.pop_chore() {
            let finished = match chore {
                Chore::Connection(id) => {
                    self.connections[id as usize].queued = false;
                    let finished = self.tend(id);
                    if !finished {
                        self.connections[id as usize].queued = true;
                    }
                    finished
                }
                Chore::Stream(stream) => self.receiver.run_chore(&mut self.shared, stream),
            };
            if !finished {
                self.shared.agenda.push_chore(chore);
                break;
            }
            count += 1;
        }
        count
    }

    /// Notes at the end of a progress call what is left for the next one.
    #[inline(always)]
    pub(super) fn settle(&mut self, dispatch_unfinished: bool) {
        let turns = match (dispatch_unfinished, self.runnable.is_empty()) {
            (true, _) => Turns::Unfinished,
            (false, false) => Turns::Blocked,
            (false, true) => Turns::Finished,
        };
        self.shared.agenda.settle(turns, self.shared.slots.free() > 0);
    }
}
