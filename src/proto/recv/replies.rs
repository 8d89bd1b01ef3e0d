//! What the receiver sends: the `Accept` that completes a handshake, answers to atomic operations,
//! word to a sender that it does not know, and the `Probe` that finds out whether a silent sender is
//! gone. Silence alone proves nothing, as a peer may do only RDMA.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use efa_io::wqe::{Destination, Wqe};
use rustc_hash::FxHashSet;
use srd_counters::Cargo;

use super::stream::Reply;
use super::table::Table;
use crate::proto::address::Identity;
use crate::proto::agenda::Chore;
use crate::proto::atomic::{Addressee, Answer};
use crate::proto::ids::StreamId;
use crate::proto::nic::{AddressHandle, Entry, Nic};
use crate::proto::shared::{Doorbell, Shared, Tally};
use crate::proto::slots::Slot;
use crate::proto::wire::{Header, INTRODUCTION_LEN, Introduction, Kind};

/// Streams looked at for each new one, which keeps the dead to a fraction of the live.
const VISITS_PER_ARRIVAL: usize = 4;
/// Pauses between probes of all streams while address handles are short. They double up to the second.
const SWEEP_DELAYS: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(5));
/// Most answers that one stream has in the device.
const ANSWERS_IN_DEVICE: usize = 64;

/// Each reply in the device shares its stream's address handle, which must outlive the request.
pub type Handle<N> = Arc<<N as Nic>::Handle>;
pub type Streams<N> = Table<Handle<N>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Reply(StreamId, Reply),
    Answer(StreamId, Answer),
    Stranger(Stranger),
}

impl Purpose {
    /// Whether it may well go to a dead host, and then keep its slot for seconds.
    fn is_doubtful(self) -> bool {
        matches!(self, Self::Reply(_, Reply::Probe) | Self::Stranger(_))
    }
}

/// The sender of a packet that was for no stream, and what the packet said of its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stranger {
    pub sender: Identity,
    pub conn_sn: u32,
    /// 0 if it had an introduction.
    pub generation: u16,
}

/// The replies in the device, and the order of probing.
pub struct Replies<N: Nic> {
    own: Identity,
    /// By slot.
    posted: Vec<Option<(Purpose, Handle<N>)>>,
    order: VecDeque<StreamId>,
    /// The streams in `order`.
    listed: FxHashSet<StreamId>,
    /// Probes that wait for earlier ones to complete.
    deferred: VecDeque<StreamId>,
    doubtful: usize,
    next_sweep: Duration,
    sweep_delay: Duration,
}

impl<N: Nic> Replies<N> {
    pub fn new(own: Identity) -> Self {
        Self {
            own,
            posted: Vec::new(),
            order: VecDeque::new(),
            listed: FxHashSet::default(),
            deferred: VecDeque::new(),
            doubtful: 0,
            next_sweep: Duration::ZERO,
            sweep_delay: SWEEP_DELAYS.0,
        }
    }

    /// Has the stream send `reply`, now or once there is a slot.
    pub fn owe(&mut self, io: &mut Shared<N>, streams: &mut Streams<N>, id: StreamId, reply: Reply) {
        if streams.get(id).is_some_and(|stream| stream.owe(reply)) {
            self.send(io, streams, id);
        }
    }

    /// Doubtful replies get only a few slots.
    fn probes_must_wait(&self, io: &Shared<N>) -> bool {
        self.doubtful > io.slots.depth() / 8
    }

    /// Sends what the stream owes. Returns false if that has become a chore, for want of a slot.
    pub fn send(&mut self, io: &mut Shared<N>, streams: &mut Streams<N>, id: StreamId) -> bool {
        let stream_count = streams.len();
        let Some(stream) = streams.get(id) else { return true };
        let (Some(reply), Some(handle)) = (stream.owes(), stream.handle().cloned()) else {
            stream.stop_replying();
            return true;
        };
        if reply == Reply::Probe && self.probes_must_wait(io) && !stream.is_suspect() {
            stream.stop_replying();
            if self.deferred.len() < stream_count {
                self.deferred.push_back(id);
            }
            return true;
        }
        if io.slots.free() == 0 {
            io.agenda.push_chore(Chore::Stream(id));
            return false;
        }
        stream.note_reply_posted();
        let header = match reply {
            Reply::Accept => Header::reply(Kind::Accept, stream.generation()),
            Reply::Probe => Header::reply(Kind::Probe, 0),
        };
        let payload = self.introduce(stream.sender(), stream.conn_sn());
        self.post(io, Purpose::Reply(id, reply), handle, stream.sender(), header, &payload);
        true
    }

    /// Sends the stream's answers, as far as its share of the slots goes. Returns as [`Self::send`].
    pub fn send_answers(&mut self, io: &mut Shared<N>, streams: &mut Streams<N>, id: StreamId) -> bool {
        let Some(stream) = streams.get(id) else { return true };
        let sender = *stream.sender();
        let to = Addressee { conn_sn: stream.conn_sn(), qkey: sender.qkey, peer_qkey: self.own.qkey };
        while stream.answers().has_unsent()
            && let Some(handle) = stream.handle().cloned()
        {
            let held = stream.answers().in_device();
            if held >= ANSWERS_IN_DEVICE || (held > 0 && io.slots.free() <= io.slots.depth() / 2) {
                break;
            }
            if io.slots.free() == 0 {
                io.agenda.push_chore(Chore::Answers(id));
                return false;
            }
            let answer = stream.answers().pop().expect("one is unsent");
            self.post(
                io,
                Purpose::Answer(id, answer),
                handle,
                &sender,
                Header::reply(Kind::Answer, 0),
                &answer.emit(to),
            );
        }
        true
    }

    /// Whether there is a slot to spare for a stranger. If not, its next packet asks again.
    pub fn may_tell_stranger(&self, io: &Shared<N>) -> bool {
        io.slots.free() > 0 && !self.probes_must_wait(io)
    }

    pub fn tell_stranger(&mut self, io: &mut Shared<N>, stranger: Stranger) {
        let (purpose, Stranger { sender, conn_sn, generation }) = (Purpose::Stranger(stranger), stranger);
        if self.may_tell_stranger(io)
            && self.posted.iter().flatten().all(|posted| posted.0 != purpose)
            && let Ok(handle) = io.nic.resolve(sender.gid)
        {
            let (header, payload) =
                (Header::reply(Kind::Stranger, generation), self.introduce(&sender, conn_sn));
            self.post(io, purpose, Arc::new(handle), &sender, header, &payload);
        }
    }

    fn introduce(&self, to: &Identity, conn_sn: u32) -> [u8; INTRODUCTION_LEN] {
        Introduction { gid: self.own.gid, qkey: self.own.qkey, conn_sn, to: to.qkey, taken: 0 }.emit()
    }

    #[inline(always)]
    fn post(
        &mut self,
        io: &mut Shared<N>,
        purpose: Purpose,
        handle: Handle<N>,
        to: &Identity,
        header: Header,
        payload: &[u8],
    ) {
        let (slot, mut entry) = (io.slots.take_for_reply(), Entry::<N>::default());
        let to = Destination::new(handle.number(), to.qp, to.qkey);
        entry.set_inline_send(to, header.0, payload).expect("a reply fits any entry");
        io.post(&entry, slot, Tally::inline(Cargo::Control, payload.len()), Doorbell::Now);
        self.doubtful += usize::from(purpose.is_doubtful());
        if self.posted.len() <= slot.into() {
            self.posted.resize_with(usize::from(slot) + 1, || None);
        }
        self.posted[usize::from(slot)] = Some((purpose, handle));
    }

    /// The reply that was in `slot`, and the address handle that it kept.
    #[inline(always)]
    pub fn take_completed(&mut self, slot: Slot) -> Option<(Purpose, Handle<N>)> {
        self.posted
            .get_mut(usize::from(slot))?
            .take()
            .inspect(|(purpose, _)| self.doubtful -= usize::from(purpose.is_doubtful()))
    }

    #[inline(always)]
    pub fn send_deferred_probes(&mut self, io: &mut Shared<N>, streams: &mut Streams<N>) {
        while !self.probes_must_wait(io)
            && let Some(id) = self.deferred.pop_front()
        {
            self.owe(io, streams, id, Reply::Probe);
        }
    }

    /// Adds a stream that has an address handle to the order of probing.
    pub fn list(&mut self, id: StreamId) {
        if self.listed.insert(id) {
            self.order.push_back(id);
        }
    }

    /// Probes a few streams that have been silent.
    pub fn probe_some(&mut self, io: &mut Shared<N>, streams: &mut Streams<N>) {
        self.visit(io, streams, VISITS_PER_ARRIVAL, false);
    }

    /// Probes every stream, to win back the address handles of those that are gone.
    pub fn probe_all(&mut self, io: &mut Shared<N>, streams: &mut Streams<N>) {
        let now = io.nic.now();
        if now >= self.next_sweep {
            let is_new_shortage = now >= self.next_sweep + 2 * self.sweep_delay;
            self.sweep_delay =
                if is_new_shortage { SWEEP_DELAYS.0 } else { (2 * self.sweep_delay).min(SWEEP_DELAYS.1) };
            self.next_sweep = now + self.sweep_delay;
            self.visit(io, streams, usize::MAX, true);
        }
    }

    fn visit(&mut self, io: &mut Shared<N>, streams: &mut Streams<N>, count: usize, urgent: bool) {
        let now = io.nic.now();
        for _ in 0..count.min(self.order.len()) {
            let Some(id) = self.order.pop_front() else { return };
            let Some(stream) = streams.get(id).filter(|stream| stream.handle().is_some()) else {
                self.listed.remove(&id);
                continue;
            };
            if stream.is_due_for_probe(now, urgent) {
                self.owe(io, streams, id, Reply::Probe);
            }
            self.order.push_back(id);
        }
    }

    #[cfg(test)]
    pub fn assert_consistent(&self, io: &Shared<N>) {
        assert_eq!(
            self.posted.iter().flatten().count(),
            io.slots.depth() - io.slots.free() - io.slots.requests()
        );
        assert_eq!(self.doubtful, self.posted.iter().flatten().filter(|it| it.0.is_doubtful()).count());
        assert_eq!(self.listed.len(), self.order.len());
    }
}
