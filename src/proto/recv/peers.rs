//! The lives of streams: who opens one, when its sender counts as gone, and when it is forgotten.

use std::sync::Arc;
use std::time::Duration;

use efa_io::cq::status;

use super::packet::Packet;
use super::replies::{Handle, Purpose, Replies, Stranger, Streams};
use super::stream::{Reply, State};
use super::table::{PER_QUEUE_PAIR, Table};
use crate::proto::address::{Gid, Identity};
use crate::proto::agenda::{Chore, Timer};
use crate::proto::atomic::{Atomic, Denial};
use crate::proto::fault;
use crate::proto::ids::StreamId;
use crate::proto::nic::Nic;
use crate::proto::shared::Shared;
use crate::proto::slots::Slot;
use crate::proto::wire::QKEYS;

/// How long the packets behind a gap are kept once their sender is gone.
const DISCARD_DELAY: Duration = Duration::from_secs(1);
/// Pause before a reply that did not get through is tried again.
const REPLY_DELAY: Duration = Duration::from_millis(5);

/// Whether the sender of a stream that gives up its address handle can come back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outlook {
    MayLive,
    Over,
}

/// The peers that send to this interface.
pub struct Peers<N: Nic> {
    streams: Streams<N>,
    replies: Replies<N>,
    /// Packets of streams that have ended, whose buffers the receiver has yet to take back.
    discarded: Vec<Packet>,
    /// Streams whose held packets may wait for ever, and so should leave their buffers.
    silenced: Vec<StreamId>,
    /// An atomic operation has come since the host last asked.
    has_had_atomic: bool,
}

impl<N: Nic> Peers<N> {
    pub fn new(own: Identity) -> Self {
        Self {
            streams: Table::new(own.qkey),
            replies: Replies::new(own),
            discarded: Vec::new(),
            silenced: Vec::new(),
            has_had_atomic: false,
        }
    }

    #[inline(always)]
    pub fn streams(&mut self) -> &mut Streams<N> {
        &mut self.streams
    }

    #[inline(always)]
    pub fn pop_discarded(&mut self) -> Option<Packet> {
        self.discarded.pop()
    }

    #[inline(always)]
    pub fn pop_silenced(&mut self) -> Option<StreamId> {
        self.silenced.pop()
    }

    /// The stream for the connection `conn_sn` of `sender`.
    pub fn find(&self, sender: &Identity, conn_sn: u32) -> Option<StreamId> {
        let mut siblings = self.streams.siblings(sender.gid, sender.qp).into_iter();
        siblings.find(|&id| (self.streams[id].sender(), self.streams[id].conn_sn()) == (sender, conn_sn))
    }

    /// The same, made if this is its first packet, with any generation but `taken`.
    pub fn find_or_open(
        &mut self,
        io: &mut Shared<N>,
        sender: Identity,
        conn_sn: u32,
        taken: u16,
    ) -> Option<StreamId> {
        let siblings = self.streams.siblings(sender.gid, sender.qp);
        let own = || siblings.iter().copied().filter(|&id| *self.streams[id].sender() == sender);
        if let Some(id) = self.find(&sender, conn_sn) {
            return Some(id);
        }
        // A connection starts only after the one before has delivered all or failed, so this is a
        // replay from one that has been forgotten.
        if own().filter(|&id| is_before(conn_sn, self.streams[id].conn_sn())).count() >= PER_QUEUE_PAIR / 2 {
            return None;
        }
        if siblings.is_full() {
            let worth = |&id: &StreamId| {
                let stream = &self.streams[id];
                (!matches!(stream.state(), State::Closed), stream.handle().is_some())
            };
            self.forget(io, siblings.iter().copied().min_by_key(worth)?);
        }
        self.replies.probe_some(io, &mut self.streams);
        let id = self.streams.insert(sender, conn_sn, taken, io.nic.now());
        self.revive(io, id);
        for sibling in self.streams.siblings(sender.gid, sender.qp) {
            self.supersede(io, sibling, &sender, conn_sn);
        }
        Some(id)
    }

    /// Deals with an earlier stream from the queue pair number on which `sender` has opened one.
    fn supersede(&mut self, io: &mut Shared<N>, id: StreamId, sender: &Identity, conn_sn: u32) {
        let Some(stream) = self.streams.get(id) else { return };
        let same_owner = stream.sender() == sender;
        // The new stream may be a straggler's, so only a probe can end this one, and that needs a handle.
        if stream.is_dormant() && !same_owner {
            self.revive(io, id);
        }
        let Some(stream) = self.streams.get(id).filter(|it| matches!(it.state(), State::Live(_))) else {
            return;
        };
        if !same_owner {
            stream.set_suspect(true);
            self.owe(io, id, Reply::Probe);
        } else if is_before(stream.conn_sn(), conn_sn) {
            self.retire(io, id, State::Dormant, Outlook::Over);
        }
    }

    /// Tries to make a dormant stream live, and to tell its sender so.
    pub fn revive(&mut self, io: &mut Shared<N>, id: StreamId) {
        let (now, stream) = (io.nic.now(), &mut self.streams[id]);
        if !stream.may_try(now) {
            return;
        }
        match io.nic.resolve(stream.sender().gid) {
            Ok(handle) => {
                self.streams.set_state(id, State::Live(Arc::new(handle)));
                io.counters.streams.add(1);
                self.replies.list(id);
                self.owe(io, id, Reply::Accept);
                self.send_answers(io, id);
            }
            Err(error) => {
                stream.note_refusal(now);
                io.nic.warn(error);
                self.probe_all(io);
            }
        }
    }

    pub fn owe(&mut self, io: &mut Shared<N>, id: StreamId, reply: Reply) {
        self.replies.owe(io, &mut self.streams, id, reply);
    }

    /// Sends what the stream owes. Returns false if that has become a chore, for want of a slot.
    pub fn send_reply(&mut self, io: &mut Shared<N>, id: StreamId) -> bool {
        self.replies.send(io, &mut self.streams, id)
    }

    /// Carries out the stream's next atomic operation. Those that fetch nothing share an answer.
    #[inline(always)]
    pub fn carry_out(&mut self, io: &mut Shared<N>, id: StreamId, payload: &[u8]) {
        let (outcome, fetches) = match Atomic::parse(payload) {
            Some((atomic, fetches)) => (io.nic.apply(&atomic), fetches),
            None => (Err(Denial::Malformed), false),
        };
        let answers = self.streams[id].answers();
        let is_first = !answers.has_unsent();
        answers.push(outcome, fetches);
        self.has_had_atomic = true;
        if is_first && fetches {
            self.send_answers(io, id);
        } else if is_first {
            io.agenda.push_chore(Chore::Answers(id));
        }
    }

    pub fn take_had_atomic(&mut self) -> bool {
        std::mem::take(&mut self.has_had_atomic)
    }

    /// Sends its answers to atomic operations, and returns as [`Self::send_reply`].
    pub fn send_answers(&mut self, io: &mut Shared<N>, id: StreamId) -> bool {
        self.replies.send_answers(io, &mut self.streams, id)
    }

    /// Tells the sender of an introduced packet that its connection is not known here.
    pub fn disown(&mut self, io: &mut Shared<N>, sender: Identity, conn_sn: u32) {
        self.replies.tell_stranger(io, Stranger { sender, conn_sn, generation: 0 });
    }

    /// The same for a packet without an introduction, which does not give its sender's qkey. Either
    /// that is known from an ended stream, or the packet was for an earlier owner of our number and
    /// the device ignores qkeys.
    pub fn disown_generation(
        &mut self,
        io: &mut Shared<N>,
        gid: impl FnOnce(&N) -> Option<Gid>,
        qp: u16,
        generation: u16,
    ) {
        let Some(gid) = self.replies.may_tell_stranger(io).then(|| gid(&io.nic)).flatten() else { return };
        let known = self.streams.find_by_generation(gid, qp, generation).or(self
            .streams
            .siblings(gid, qp)
            .last()
            .copied());
        let qkey = known.map_or(QKEYS.start, |id| self.streams[id].sender().qkey);
        self.replies
            .tell_stranger(io, Stranger { sender: Identity { gid, qp, qkey }, conn_sn: 0, generation });
    }

    /// Ends all streams, as the queue pair is of no more use.
    pub fn shut_down(&mut self, io: &mut Shared<N>) {
        self.streams.ids().into_iter().for_each(|id| self.forget(io, id));
    }

    pub fn probe_all(&mut self, io: &mut Shared<N>) {
        self.replies.probe_all(io, &mut self.streams);
    }

    /// A reply's fate says whether the stream's sender lives. It never fails an endpoint of ours.
    pub fn handle_reply_completion(&mut self, io: &mut Shared<N>, slot: Slot, code: u8) {
        let Some((purpose, _handle)) = self.replies.take_completed(slot) else { return };
        match purpose {
            Purpose::Reply(id, reply) => self.handle_reply(io, id, reply, code),
            Purpose::Answer(id, answer) => {
                let Some(stream) = self.streams.get(id) else { return };
                stream.answers().note_completion(answer, code == status::OK);
                if code == status::OK {
                    if stream.answers().has_unsent() {
                        self.send_answers(io, id);
                    }
                } else if self.judge(io, id, code) {
                    io.start_timer(REPLY_DELAY, Timer::Answers(id));
                }
            }
            Purpose::Stranger(_) => {}
        }
        self.replies.send_deferred_probes(io, &mut self.streams);
    }

    fn handle_reply(&mut self, io: &mut Shared<N>, id: StreamId, reply: Reply, code: u8) {
        let Some(stream) = self.streams.get(id) else { return };
        stream.stop_replying();
        if !self.judge(io, id, code) {
            return;
        }
        let (stream, exists) = (&mut self.streams[id], matches!(code, status::OK | status::REMOTE_NOT_READY));
        // A reply sent before the stream became suspect says nothing about now.
        if let Some(owed) = stream.owes() {
            self.owe(io, id, owed);
        } else if exists && stream.is_suspect() {
            stream.set_suspect(false);
            io.agenda.push_chore(Chore::Resume(id));
        }
        match reply {
            Reply::Accept if code != status::OK => io.start_timer(REPLY_DELAY, Timer::Accept(id)),
            Reply::Probe if !exists => io.start_timer(REPLY_DELAY, Timer::Probe(id)),
            _ => {}
        }
    }

    /// Retires the stream if a reply's status shows that its sender is gone. Returns whether it goes on.
    fn judge(&mut self, io: &mut Shared<N>, id: StreamId, code: u8) -> bool {
        let stream = &mut self.streams[id];
        let is_lost = match code {
            status::FLUSHED => false,
            status::OK | status::REMOTE_NOT_READY => stream.note_timeout(false),
            _ => !fault::is_timeout(code) || stream.note_timeout(true),
        };
        if stream.handle().is_none() || !is_lost {
            return stream.handle().is_some();
        }
        let (state, outlook) = match (fault::proves_exit(code), stream.is_suspect()) {
            (true, true) => (State::Closed, Outlook::Over),
            (true, false) => (State::Dormant, Outlook::Over),
            (false, _) => (State::Dormant, Outlook::MayLive),
        };
        self.retire(io, id, state, outlook);
        io.agenda.push_chore(Chore::Resume(id));
        false
    }

    /// Ends a stream for good.
    pub fn close(&mut self, io: &mut Shared<N>, id: StreamId) {
        self.retire(io, id, State::Closed, Outlook::Over);
    }

    /// The sender is gone and its last packets have had time to arrive, so the gap is for good.
    pub fn handle_discard_timer(&mut self, io: &mut Shared<N>, id: StreamId) {
        if self.streams.get(id).is_some_and(|stream| stream.is_dormant() && stream.held() > 0) {
            self.close(io, id);
        }
    }

    /// Takes the stream's address handle away.
    fn retire(&mut self, io: &mut Shared<N>, id: StreamId, state: State<Handle<N>>, outlook: Outlook) {
        let stream = &mut self.streams[id];
        let was_live = stream.handle().is_some();
        stream.note_retirement(io.nic.now());
        if matches!(state, State::Closed) {
            self.discarded.extend(stream.take_held());
        } else if outlook == Outlook::Over && stream.held() > 0 {
            io.start_timer(DISCARD_DELAY, Timer::Discard(id));
        } else if stream.held() > 0 {
            self.silenced.push(id);
        }
        self.streams.set_state(id, state);
        io.counters.streams.add(-i64::from(was_live));
        if outlook == Outlook::Over
            && let Some(oldest) = self.streams.remember(id)
        {
            self.forget(io, oldest);
        }
    }

    fn forget(&mut self, io: &mut Shared<N>, id: StreamId) {
        self.discarded.extend(self.streams[id].take_held());
        io.counters.streams.add(-i64::from(self.streams[id].handle().is_some()));
        self.streams.remove(id);
    }

    /// Returns how many packets the streams hold.
    #[cfg(test)]
    pub fn assert_consistent(&self, io: &Shared<N>) -> usize {
        self.replies.assert_consistent(io);
        assert!(self.discarded.is_empty());
        let live = self.streams.checked_streams().filter(|stream| stream.handle().is_some());
        assert_eq!(live.count() as u64, io.counters.streams.get());
        self.streams.checked_streams().map(|stream| stream.held()).sum()
    }
}

/// Orders connection sequence numbers, which wrap.
fn is_before(first: u32, second: u32) -> bool {
    (first.wrapping_sub(second) as i32) < 0
}
