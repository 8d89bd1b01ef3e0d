//! Hands completions, packets, timers and chores to the half that they are for. It calls no host.

use efa_io::cq;

use super::agenda::{Chore, Event, Timer};
use super::fault::Failure;
use super::front::Core;
use super::ids::StreamId;
use super::nic::{Nic, Queue};
use super::recv::Arrival;
use super::send::Completed;
use super::slots::{Owner, Slot};

impl<N: Nic> Core<N> {
    /// Takes any completion of the send queue.
    #[inline(always)]
    pub(super) fn route_completion(&mut self, slot: Slot, code: u8) -> Completed {
        let io = &mut self.shared;
        match io.slots.release(slot) {
            Some(Owner::Sender(request)) => return self.sender.handle_completion(io, slot, request, code),
            Some(Owner::Receiver) => self.receiver.handle_reply_completion(io, slot, code),
            None => io.counters.dropped.add(1),
        }
        Completed::default()
    }

    /// Takes any packet. Returns its stream if that can deliver now.
    pub(super) fn route_packet(&mut self, completion: cq::Entry) -> Option<StreamId> {
        match self.receiver.receive(&mut self.shared, completion) {
            Arrival::Ready(stream) => return Some(stream),
            Arrival::News(news) => self.sender.hear(&mut self.shared, news),
            Arrival::Nothing => {}
        }
        None
    }

    /// The next failure that the host has not been told of.
    pub(super) fn pop_failure(&mut self) -> Option<Failure> {
        let &Event::Failed(failure) = self.shared.agenda.events().front()? else { return None };
        self.sender.pop_event(&mut self.shared).map(|_| failure)
    }

    /// Runs the timers that are due. Returns how many.
    pub(super) fn run_timers(&mut self) -> u32 {
        let io = &mut self.shared;
        let (now, mut count) = (io.nic.now(), 0);
        while let Some(timer) = io.agenda.pop_due_timer(now) {
            count += 1;
            match timer {
                Timer::Retry(id) => self.sender.handle_retry_timer(io, id),
                Timer::Handshake(id) => self.sender.handle_handshake_timer(io, id, now),
                Timer::Reply(id) => self.receiver.handle_reply_timer(io, id),
                Timer::Discard(id) => self.receiver.handle_discard_timer(io, id),
            }
        }
        count
    }

    /// Does chores until one needs a slot. Returns how many it finished.
    pub(super) fn run_chores(&mut self) -> u32 {
        let (io, mut count) = (&mut self.shared, 0);
        while let Some(chore) = io.agenda.pop_chore()
            && match chore {
                Chore::Connection(id) => self.sender.run_chore(io, id),
                Chore::Stream(id) => self.receiver.run_chore(io, id),
            }
        {
            count += 1;
        }
        count
    }

    /// Progress for an interface that is closing: calls nobody, and lets the last packets go out.
    /// Returns whether the device still has some.
    pub fn wind_down(&mut self) -> bool {
        while let Some(completion) = self.shared.nic.queue().poll() {
            if completion.is_send() {
                self.route_completion(completion.req_id, completion.status);
            }
        }
        self.run_chores();
        self.shared.slots.free() < self.shared.slots.depth()
    }
}
