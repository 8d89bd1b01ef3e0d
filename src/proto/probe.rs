//! What a stream sends: the `Accept` that completes a handshake, and the `Probe` that finds out
//! whether a silent sender is gone. Silence alone proves nothing, as a peer may do only RDMA.

use std::collections::VecDeque;
use std::time::Duration;

use efa_io::cq::status;
use efa_io::wqe::{Destination, Wqe};
use rustc_hash::FxHashMap;

use super::agenda::{Chore, Event, Timer};
use super::nic::{AddressHandle, Nic};
use super::request::Slot;
use super::stream::{State, StreamId};
use super::wire::{Header, Introduction, Kind};
use super::{Core, fault};

/// Streams looked at for each new one, which keeps the dead to a fraction of the live.
const VISITS_PER_ARRIVAL: usize = 4;
/// The longest that a live sender is spared another probe. A younger one is spared for its age.
const LONGEST_RESPITE: Duration = Duration::from_secs(10);
/// Pause between probes of all streams while address handles are short.
const SWEEP_DELAY: Duration = Duration::from_millis(10);
/// Pause before an `Accept` is tried again on a peer that was not ready.
const ACCEPT_DELAY: Duration = Duration::from_millis(5);

/// The replies in the device, and the order of probing.
pub(super) struct Replies<H> {
    /// Each keeps its address handle, which must outlive the request.
    posted: FxHashMap<Slot, (StreamId, Kind, H)>,
    order: VecDeque<StreamId>,
    /// Probes that wait for earlier ones to complete.
    deferred: VecDeque<StreamId>,
    probes_posted: usize,
    next_sweep: Duration,
}

impl<H> Default for Replies<H> {
    fn default() -> Self {
        Self {
            posted: FxHashMap::default(),
            order: VecDeque::new(),
            deferred: VecDeque::new(),
            probes_posted: 0,
            next_sweep: Duration::ZERO,
        }
    }
}

impl<N: Nic> Core<N> {
    /// Has the stream send `kind`. An `Accept` serves as a probe too.
    pub(super) fn owe_reply(&mut self, reference: StreamId, kind: Kind) {
        let Some(stream) = self.streams.get(reference).filter(|stream| stream.handle.is_some()) else {
            return;
        };
        if stream.owes != Some(Kind::Accept) {
            stream.owes = Some(kind);
        }
        if !std::mem::replace(&mut stream.replying, true) && !self.send_reply(reference) {
            self.shared.agenda.push_chore(Chore::Stream(reference));
        }
    }

    /// Sends what the stream owes. Returns false if that needs a slot.
    pub(super) fn send_reply(&mut self, reference: StreamId) -> bool {
        // A probe of a dead host keeps its slot for seconds, so probes get only a few slots.
        let probes_wait = self.streams.replies.probes_posted > self.shared.slots.depth() / 8;
        let Some(stream) = self.streams.get(reference) else { return true };
        let (Some(kind), Some(handle)) = (stream.owes, &stream.handle) else {
            stream.replying = false;
            return true;
        };
        if kind == Kind::Probe && probes_wait && stream.state != State::Suspect {
            stream.replying = false;
            if self.streams.replies.deferred.len() < self.streams.all.len() {
                self.streams.replies.deferred.push_back(reference);
            }
            return true;
        }
        if self.shared.slots.free() == 0 {
            return false;
        }
        let (handle, own) = (handle.clone(), &self.settings.address.identity);
        let to = Destination::new(handle.number(), stream.sender.qp, stream.sender.qkey);
        let header = match kind {
            Kind::Accept => Header::accept(stream.expected.header.generation()),
            _ => Header::default().with(kind, 0),
        };
        let introduction = Introduction { gid: own.gid, qkey: own.qkey, conn_sn: stream.conn_sn };
        let payload = introduction.emit_reply(stream.sender.qkey);
        stream.owes = None;

        let slot = self.shared.slots.take_for_reply();
        let mut entry = super::Entry::<N>::default();
        entry.set_inline_send(to, header.0, &payload[..]).expect("a reply fits any entry");
        self.streams.replies.probes_posted += usize::from(kind == Kind::Probe);
        self.streams.replies.posted.insert(slot, (reference, kind, handle));
        self.post(&entry, slot, true, false);
        true
    }

    /// A reply's fate says whether the stream's sender lives. It never fails an endpoint of ours.
    pub(super) fn handle_reply_completion(&mut self, slot: Slot, code: u8) {
        let Some((reference, kind, _handle)) = self.streams.replies.posted.remove(&slot) else { return };
        self.streams.replies.probes_posted -= usize::from(kind == Kind::Probe);
        self.judge_stream(reference, kind, code);
        if kind == Kind::Probe {
            while self.streams.replies.probes_posted <= self.shared.slots.depth() / 8
                && let Some(next) = self.streams.replies.deferred.pop_front()
            {
                self.owe_reply(next, Kind::Probe);
            }
        }
    }

    fn judge_stream(&mut self, reference: StreamId, kind: Kind, code: u8) {
        let Some(stream) = self.streams.get(reference) else { return };
        stream.replying = false;
        if stream.handle.is_none() {
            return;
        }
        if !matches!(code, status::OK | status::REMOTE_NOT_READY) {
            let replaced = stream.state == State::Suspect && fault::proves_exit(code);
            let state = if replaced { State::Closed } else { State::Dormant };
            self.retire_stream(reference.index(), state, fault::proves_exit(code));
            return self.push_event(Event::Resume(reference));
        }
        // A reply sent before the stream became suspect says nothing about now.
        if let Some(owed) = stream.owes {
            self.owe_reply(reference, owed);
        } else if stream.state == State::Suspect {
            stream.state = State::Live;
            stream.update_smooth();
            self.push_event(Event::Resume(reference));
        }
        if kind == Kind::Accept && code == status::REMOTE_NOT_READY {
            self.shared.agenda.start_timer(self.shared.nic.now() + ACCEPT_DELAY, Timer::Reply(reference));
        }
    }

    pub(super) fn list_for_probing(&mut self, reference: StreamId) {
        if self.streams.get(reference).is_some_and(|stream| !std::mem::replace(&mut stream.listed, true)) {
            self.streams.replies.order.push_back(reference);
        }
    }

    /// Probes a few streams that have been silent.
    pub(super) fn probe_some(&mut self) {
        self.visit(VISITS_PER_ARRIVAL, false);
    }

    /// Probes every stream, to win back the address handles of those that are gone.
    pub fn probe_all(&mut self) {
        let now = self.shared.nic.now();
        if now >= self.streams.replies.next_sweep {
            self.streams.replies.next_sweep = now + SWEEP_DELAY;
            self.visit(usize::MAX, true);
        }
    }

    fn visit(&mut self, count: usize, urgent: bool) {
        let now = self.shared.nic.now();
        for _ in 0..count.min(self.streams.replies.order.len()) {
            let Some(reference) = self.streams.replies.order.pop_front() else { return };
            let Some(stream) = self.streams.get(reference) else { continue };
            stream.listed = stream.handle.is_some();
            if !stream.listed {
                continue;
            }
            let silent = stream.expected_before == stream.expected.header;
            stream.expected_before = stream.expected.header;
            if !stream.replying && (urgent || (silent && now >= stream.next_try)) {
                stream.next_try = now + (now - stream.created).min(LONGEST_RESPITE);
                self.owe_reply(reference, Kind::Probe);
            }
            self.streams.replies.order.push_back(reference);
        }
    }
}
