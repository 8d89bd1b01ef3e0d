//! What streams send: the `Accept` that completes a handshake, and the `Probe` that finds out
//! whether a silent sender is gone. Silence alone proves nothing, as a peer may do only RDMA.

use std::collections::VecDeque;
use std::time::Duration;

use efa_io::wqe::{Destination, Wqe};
use rustc_hash::{FxHashMap, FxHashSet};
use srd_counters::Cargo;

use super::stream::Reply;
use super::table::Table;
use crate::proto::address::Identity;
use crate::proto::agenda::Chore;
use crate::proto::ids::StreamId;
use crate::proto::nic::{AddressHandle, Entry, Nic};
use crate::proto::shared::{Doorbell, Shared, Tally};
use crate::proto::slots::Slot;
use crate::proto::wire::{Header, Introduction, Kind};

/// Streams looked at for each new one, which keeps the dead to a fraction of the live.
const VISITS_PER_ARRIVAL: usize = 4;
/// Pause between probes of all streams while address handles are short.
const SWEEP_DELAY: Duration = Duration::from_millis(10);

/// The replies in the device, and the order of probing.
pub struct Replies<N: Nic> {
    own: Identity,
    /// Each keeps its address handle, which must outlive the request.
    posted: FxHashMap<Slot, (StreamId, Reply, N::Handle)>,
    order: VecDeque<StreamId>,
    /// The streams in `order`.
    listed: FxHashSet<StreamId>,
    /// Probes that wait for earlier ones to complete.
    deferred: VecDeque<StreamId>,
    probes_posted: usize,
    next_sweep: Duration,
}

type Streams<N> = Table<<N as Nic>::Handle>;

impl<N: Nic> Replies<N> {
    pub fn new(own: Identity) -> Self {
        Self {
            own,
            posted: FxHashMap::default(),
            order: VecDeque::new(),
            listed: FxHashSet::default(),
            deferred: VecDeque::new(),
            probes_posted: 0,
            next_sweep: Duration::ZERO,
        }
    }

    /// Has the stream send `reply`, now or once there is a slot.
    pub fn owe(&mut self, io: &mut Shared<N>, streams: &mut Streams<N>, id: StreamId, reply: Reply) {
        if streams.get(id).is_some_and(|stream| stream.owe(reply)) {
            self.send(io, streams, id);
        }
    }

    /// A probe of a dead host keeps its slot for seconds, so probes get only a few slots.
    fn probes_must_wait(&self, io: &Shared<N>) -> bool {
        self.probes_posted > io.slots.depth() / 8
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
            Reply::Accept => Header::accept(stream.generation()),
            Reply::Probe => Header::default().with(Kind::Probe, 0),
        };
        let Identity { qp, qkey, .. } = *stream.sender();
        let introduction = Introduction { gid: self.own.gid, qkey: self.own.qkey, conn_sn: stream.conn_sn() };
        let (mut entry, payload) = (Entry::<N>::default(), introduction.emit_reply(qkey));
        let to = Destination::new(handle.number(), qp, qkey);
        entry.set_inline_send(to, header.0, &payload[..]).expect("a reply fits any entry");

        let slot = io.slots.take_for_reply();
        self.probes_posted += usize::from(reply == Reply::Probe);
        self.posted.insert(slot, (id, reply, handle));
        io.post(&entry, slot, Tally::inline(Cargo::Control, payload.len()), Doorbell::Now);
        true
    }

    /// The reply that was in `slot`, and the address handle that it kept.
    pub fn take_completed(&mut self, slot: Slot) -> Option<(StreamId, Reply, N::Handle)> {
        let posted = self.posted.remove(&slot)?;
        self.probes_posted -= usize::from(posted.1 == Reply::Probe);
        Some(posted)
    }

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
            self.next_sweep = now + SWEEP_DELAY;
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
        assert_eq!(self.posted.len(), io.slots.depth() - io.slots.free() - io.slots.requests());
        assert_eq!(self.probes_posted, self.posted.values().filter(|it| it.1 == Reply::Probe).count());
        assert_eq!(self.listed.len(), self.order.len());
    }
}
