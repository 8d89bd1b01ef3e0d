//! Hands completions, packets, timers and chores to the half that they are for. It calls no host,
//! and so is also all that runs while the host is away.

use std::time::Duration;

use efa_io::cq::{self, UNKNOWN_AH, status};

use super::address::Gid;
use super::agenda::{Chore, Timer};
use super::front::Core;
use super::ids::StreamId;
use super::nic::{Nic, Queue};
use super::recv::Arrival;
use super::send::Completed;
use super::slots::{Owner, Slot};

/// Most completions in one step without the host, who may be waiting to get back in.
const STEP: usize = 256;

impl<N: Nic> Core<N> {
    /// Takes any completion of the send queue, within a progress call.
    #[inline(always)]
    pub(super) fn route_completion(&mut self, slot: Slot, code: u8) -> Completed {
        if code != status::OK {
            self.absorb(
                cq::Entry { req_id: slot, status: code, flags: cq::QUEUE_SEND, ..Default::default() },
                None,
            );
            return Completed::default();
        }
        let io = &mut self.shared;
        match io.slots.release(slot) {
            Some(Owner::Sender(request)) => return self.sender.handle_completion(io, slot, request),
            Some(Owner::Receiver) => self.receiver.handle_reply_completion(io, slot, code),
            None => io.counters.dropped.add(1),
        }
        Completed::default()
    }

    /// Takes any receive completion, within a progress call. Returns its stream if that can deliver now.
    #[inline(always)]
    pub(super) fn route_packet(&mut self, completion: cq::Entry) -> Option<StreamId> {
        if self.receiver.try_atomic(&mut self.shared, &completion) {
            return None;
        }
        if let Some((answer, to)) = self.receiver.try_answer(&mut self.shared, &completion) {
            self.sender.take_answer(&mut self.shared, completion.src_qp, answer, to);
            return None;
        }
        if completion.status == status::FLUSHED {
            self.absorb(completion, None);
            return None;
        }
        let gid = self.unknown_sender(&completion);
        self.receive(completion, gid)
    }

    /// What the queue says of the completion that has just been polled.
    fn unknown_sender(&mut self, completion: &cq::Entry) -> Option<Gid> {
        let is_unknown = completion.is_good_receive() && completion.ah == UNKNOWN_AH;
        if is_unknown { self.shared.nic.queue().unknown_sender() } else { None }
    }

    fn receive(&mut self, completion: cq::Entry, gid: Option<Gid>) -> Option<StreamId> {
        match self.receiver.receive(&mut self.shared, completion, gid) {
            Arrival::Ready(stream) => return Some(stream),
            Arrival::News(news) => self.sender.hear(&mut self.shared, news),
            Arrival::Nothing => {}
        }
        None
    }

    /// Takes any completion, and leaves what it means for the host on the agenda.
    #[inline(never)]
    fn absorb(&mut self, completion: cq::Entry, gid: Option<Gid>) {
        // A flushed request is the only sign that the device has stopped the queue pair.
        if completion.status != status::FLUSHED || !self.recover(completion) {
            self.put_aside(completion, gid, false);
        }
    }

    fn put_aside(&mut self, completion: cq::Entry, gid: Option<Gid>, was_stopped: bool) {
        let (io, slot, code) = (&mut self.shared, completion.req_id, completion.status);
        if !completion.is_send() {
            if let Some(stream) = self.receive(completion, gid) {
                self.receiver.put_aside(&mut self.shared, stream);
            }
            return;
        }
        match io.slots.release(slot) {
            Some(Owner::Sender(request)) if was_stopped && code == status::FLUSHED => {
                self.sender.handle_interruption(io, slot, request)
            }
            Some(Owner::Sender(request)) => self.sender.queue_completion(io, slot, request, code),
            Some(Owner::Receiver) => self.receiver.handle_reply_completion(io, slot, code),
            None => io.counters.dropped.add(1),
        }
    }

    /// Deals with `first` and all else that was outstanding, if the queue pair has been stopped.
    /// Returns whether it has.
    #[cold]
    fn recover(&mut self, first: cq::Entry) -> bool {
        if self.shared.is_stopped {
            return true;
        }
        self.sender.seal_all(&mut self.shared);
        self.shared.ring();
        let mut ended = vec![(first, None)];
        match self.shared.nic.recover(|completion, gid| ended.push((completion, gid))) {
            Ok(false) => return false,
            Ok(true) => {
                ended.iter().for_each(|&(completion, gid)| self.put_aside(completion, gid, true));
                self.receiver.restock(&mut self.shared, ended.len());
                // Peers that probed meanwhile have taken us for gone.
                self.sender.ping_all(&mut self.shared);
            }
            Err(error) => {
                self.shared.nic.warn(error);
                self.shared.is_stopped = true;
                self.sender.shut_down(&mut self.shared);
                self.receiver.shut_down(&mut self.shared);
                let in_use = self.shared.slots.in_use();
                in_use.into_iter().for_each(|req_id| {
                    self.put_aside(cq::Entry { req_id, flags: cq::QUEUE_SEND, ..first }, None, true)
                });
            }
        }
        self.shared.agenda.wake();
        true
    }

    /// Runs the timers that are due. Returns how many.
    pub(super) fn run_timers(&mut self) -> u32 {
        let io = &mut self.shared;
        let (now, mut count) = (io.nic.now(), 0);
        while let Some(timer) = io.agenda.pop_due_timer(now) {
            count += 1;
            match timer {
                Timer::Retry(id) => self.sender.handle_retry_timer(io, id),
                Timer::Reminder(id) => self.sender.handle_reminder(io, id, now, self.receiver.may_be_deaf()),
                Timer::Alarm => self.sender.review_alarm(io, now),
                Timer::Trim => self.sender.handle_trim_timer(io),
                _ => self.receiver.handle_timer(io, timer),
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
                _ => self.receiver.run_chore(io, chore),
            }
        {
            count += 1;
        }
        count
    }

    /// Does all that needs no call into the host, and leaves the rest for the next progress call.
    /// Returns whether there was anything to do.
    pub fn step(&mut self) -> bool {
        let mut count = self.sender.seal_all(&mut self.shared);
        self.shared.ring();
        let (mut taken, mut received) = (0, 0);
        while taken < STEP
            && let Some(completion) = self.shared.nic.queue().poll()
        {
            let gid = self.unknown_sender(&completion);
            self.absorb(completion, gid);
            (taken, received) = (taken + 1, received + usize::from(!completion.is_send()));
        }
        self.shared.counters.received.add(received as i64);
        count += self.run_timers();
        count += self.run_chores();
        if !self.shared.is_stopped {
            self.receiver.restock(&mut self.shared, received);
        }
        // Even with no callback due, what the host waits for may have come about, such as a flush.
        let worked = taken > 0 || count > 0;
        if worked {
            self.shared.agenda.wake();
        }
        worked
    }

    /// A step of the background thread, after which the alarm is the thread's to set.
    pub fn visit(&mut self) -> bool {
        let sealed = self.sender.cool_down(&mut self.shared) > 0;
        self.step() || sealed
    }

    /// How soon it needs another visit, unless a new completion brings one.
    pub fn next_visit(&mut self) -> Option<Duration> {
        if self.shared.nic.queue().has_completion() {
            return Some(Duration::ZERO);
        }
        self.next_deadline().map(|deadline| deadline.saturating_sub(self.shared.nic.now()))
    }

    /// Whether requests are still in the device, or wait to go there.
    pub fn is_sending(&self) -> bool {
        self.shared.slots.free() < self.shared.slots.depth() || self.sender.has_backlog()
    }
}
