//! Takes each packet from its completion to the host.

use efa_io::cq::{self, UNKNOWN_AH, status};
use zerocopy::IntoBytes;

use super::buffers::{RxBuffer, RxPool};
use super::inbox::Inbox;
use super::packet::{Message, Packet, Place};
use super::peers::Peers;
use super::stream::{Expected, Reply, State};
use super::table::Tag;
use crate::proto::address::{Gid, Identity};
use crate::proto::agenda::{Chore, Timer};
use crate::proto::atomic::{Addressee, Answer};
use crate::proto::ids::StreamId;
use crate::proto::nic::Nic;
use crate::proto::settings::Settings;
use crate::proto::shared::Shared;
use crate::proto::slots::Slot;
use crate::proto::wire::{self, Header, INTRODUCTION_LEN, Introduction, Kind, News};

/// What has come of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    /// It waits, or has been dealt with.
    Nothing,
    /// This stream can deliver now.
    Ready(StreamId),
    /// It is for the sending half.
    News(News),
}

/// What a good packet turned out to be.
enum Verdict {
    /// For this stream, with this many bytes at the start of its buffer.
    Numbered(StreamId, Kind, u16),
    Unnumbered(Arrival),
}

pub struct Receiver<N: Nic> {
    peers: Peers<N>,
    buffers: RxPool<N::Buffer>,
    inbox: Inbox,
    /// The bytes of the packet being delivered, if it has no buffer.
    spilled: Box<[u64]>,
    own_qkey: u32,
    segment: u16,
}

impl<N: Nic> Receiver<N> {
    /// Allocates the first buffers and fills the receive queue.
    pub fn new(nic: &mut N, settings: &Settings) -> Result<Self, N::Error> {
        Ok(Self {
            peers: Peers::new(settings.address.identity),
            buffers: RxPool::new(nic, settings.receive_depth, settings.receive_limit)?,
            inbox: Inbox::default(),
            segment: settings.address.segment,
            spilled: Box::default(),
            own_qkey: settings.address.identity.qkey,
        })
    }

    /// Takes a packet that is the next message of the last stream, if nothing else is going on there.
    #[inline(always)]
    pub fn try_receive(&mut self, completion: &cq::Entry) -> Option<Message> {
        let header = Header(completion.immediate);
        let stream = self.peers.streams().last()?;
        let arrived = Expected { ah: completion.ah, qp: completion.src_qp, header: header.without_id() };
        let is_next = completion.is_good_receive() && stream.is_next(arrived);
        if !(is_next && self.buffers.holds(completion.req_id, completion.length)) {
            return None;
        }
        debug_assert_eq!(stream.place_for(header), Some(0));
        stream.advance();
        let (buffer, lendable) = (Some(completion.req_id), self.buffers.can_lend());
        Some(Message { id: header.id(), lendable, buffer, offset: 0, length: completion.length })
    }

    /// The same for the next message of another stream.
    #[inline(always)]
    pub fn try_receive_from_another(&mut self, completion: &cq::Entry) -> Option<Message> {
        let tag = Tag::new(completion.ah, completion.src_qp, Header(completion.immediate).generation());
        if self.inbox.is_empty() && self.peers.streams().switch_to(tag) {
            self.try_receive(completion)
        } else {
            None
        }
    }

    /// Carries out an atomic operation that is the next packet of the last stream.
    #[inline(always)]
    pub fn try_atomic(&mut self, io: &mut Shared<N>, completion: &cq::Entry) -> bool {
        let header = Header(completion.immediate);
        let arrived =
            Expected { ah: completion.ah, qp: completion.src_qp, header: header.with(Kind::Message, 0) };
        let streams = self.peers.streams();
        let Some(id) = streams.last_id().filter(|_| header == header.with(Kind::Atomic, 0)) else {
            return false;
        };
        let Some(stream) = streams.last().filter(|stream| stream.is_next(arrived)) else { return false };
        let Some(payload) = self.buffers.payload(completion) else { return false };
        stream.advance();
        self.peers.carry_out(io, id, payload);
        self.buffers.repost(io.nic.queue(), completion.req_id);
        true
    }

    /// Takes an answer to atomic operations of ours.
    #[inline(always)]
    pub fn try_answer(&mut self, io: &mut Shared<N>, completion: &cq::Entry) -> Option<(Answer, Addressee)> {
        self.read_answer(completion).inspect(|_| self.buffers.repost(io.nic.queue(), completion.req_id))
    }

    #[inline(always)]
    fn read_answer(&mut self, completion: &cq::Entry) -> Option<(Answer, Addressee)> {
        let completion =
            Some(completion).filter(|it| Header(it.immediate) == Header::reply(Kind::Answer, 0))?;
        Answer::parse(self.buffers.payload(completion)?).filter(|(_, to)| to.qkey == self.own_qkey)
    }

    pub fn take_had_atomic(&mut self) -> bool {
        self.peers.take_had_atomic()
    }

    /// Ends the delivery of a message that was taken in place.
    #[inline(always)]
    pub fn finish_in_place(&mut self, io: &mut Shared<N>, buffer: RxBuffer, kept: bool) {
        if kept { self.buffers.hold_back() } else { self.buffers.repost(io.nic.queue(), buffer) }
    }

    /// Takes any receive completion, with the device that it names in place of an address handle.
    pub fn receive(&mut self, io: &mut Shared<N>, completion: cq::Entry, gid: Option<Gid>) -> Arrival {
        let whole = completion.is_good_receive() && self.buffers.holds(completion.req_id, completion.length);
        let verdict = if whole { self.classify(io, completion, gid) } else { None };
        self.sweep(io);
        if let Some(Verdict::Numbered(id, kind, length)) = verdict
            && let Some(stream) = self.peers.streams().get(id)
            && let Some(distance) = stream.place_for(Header(completion.immediate))
        {
            return self.hold(io, id, distance, kind, length, completion);
        }
        if !io.is_stopped && self.buffers.holds(completion.req_id, 0) {
            self.buffers.repost(io.nic.queue(), completion.req_id);
        }
        if let Some(Verdict::Unnumbered(arrival)) = verdict {
            return arrival;
        }
        io.counters.dropped.add(i64::from(completion.status != status::FLUSHED));
        Arrival::Nothing
    }

    fn classify(&mut self, io: &mut Shared<N>, completion: cq::Entry, gid: Option<Gid>) -> Option<Verdict> {
        let header = Header(completion.immediate);
        match (header.kind()?, header.generation()) {
            (Kind::Answer, 0) => {
                let (answer, to) = self.read_answer(&completion)?;
                Some(Verdict::Unnumbered(Arrival::News(News::Answered { qp: completion.src_qp, answer, to })))
            }
            (kind, 0) => self.classify_introduced(io, completion, kind),
            (kind, _) if !kind.is_numbered() => None,
            (kind, generation) => {
                let found = self.find_stream(&io.nic, completion, gid).filter(|&id| !self.is_closed(id));
                if found.is_none() {
                    let gid = |nic: &N| gid.or_else(|| nic.device_of(completion.ah));
                    self.peers.disown_generation(io, gid, completion.src_qp, generation);
                }
                Some(Verdict::Numbered(found?, kind, completion.length))
            }
        }
    }

    fn is_closed(&mut self, id: StreamId) -> bool {
        matches!(self.peers.streams()[id].state(), State::Closed)
    }

    /// The stream of a packet that has no introduction.
    fn find_stream(&mut self, nic: &N, completion: cq::Entry, gid: Option<Gid>) -> Option<StreamId> {
        let (qp, generation) = (completion.src_qp, Header(completion.immediate).generation());
        let streams = self.peers.streams();
        if let Some(gid) = gid {
            return streams.find_by_generation(gid, qp, generation);
        }
        let find = |ah| streams.find_by_tag(Tag::new(ah, qp, generation));
        find(completion.ah)
            .or_else(|| streams.find_by_generation(nic.device_of(completion.ah)?, qp, generation))
            .or_else(|| find(UNKNOWN_AH).filter(|&id| streams[id].was_dormant()))
    }

    fn classify_introduced(
        &mut self,
        io: &mut Shared<N>,
        completion: cq::Entry,
        kind: Kind,
    ) -> Option<Verdict> {
        let (header, length) = (Header(completion.immediate), usize::from(completion.length));
        let (Introduction { gid, qkey, conn_sn, to, taken }, _) =
            Introduction::parse(&self.buffers.bytes(completion.req_id)[..length])?;
        // The completion's address handle is no help: its number may have been reused since.
        let (peer, is_for_us) = (Identity { gid, qp: completion.src_qp, qkey }, to == self.own_qkey);
        let news = |news| Some(Verdict::Unnumbered(Arrival::News(news)));
        let found = match (kind, header.named_generation()) {
            (Kind::Stranger, Some(generation)) => {
                return news(News::UnknownGeneration { owner: peer, generation });
            }
            (Kind::Stranger, None) if is_for_us => {
                return news(News::UnknownConnection { owner: peer, conn_sn });
            }
            (Kind::Accept, Some(generation)) if is_for_us => {
                return news(News::Accepted { peer, conn_sn, generation });
            }
            (Kind::Probe, _) if is_for_us => return Some(Verdict::Unnumbered(Arrival::Nothing)),
            _ if !kind.is_numbered() => return None,
            _ if !is_for_us => None,
            (Kind::Recall, _) => self.peers.find(&peer, conn_sn),
            _ => self.peers.find_or_open(io, peer, conn_sn, taken),
        };
        let Some(id) = found.filter(|&id| !self.is_closed(id)) else {
            self.peers.disown(io, peer, conn_sn);
            return None;
        };
        // A payload starts its buffer, where the host expects it to be aligned.
        self.buffers.bytes(completion.req_id).copy_within(INTRODUCTION_LEN..length, 0);
        if kind == Kind::Recall || (kind == Kind::Noop && header.sequence() != 0) {
            self.peers.owe(io, id, Reply::Accept);
        }
        Some(Verdict::Numbered(id, kind, (length - INTRODUCTION_LEN) as u16))
    }

    fn hold(
        &mut self,
        io: &mut Shared<N>,
        id: StreamId,
        distance: usize,
        kind: Kind,
        length: u16,
        completion: cq::Entry,
    ) -> Arrival {
        if self.peers.streams()[id].is_dormant() {
            self.peers.revive(io, id);
            self.sweep(io);
        }
        let (buffer, stream) = (completion.req_id, &mut self.peers.streams()[id]);
        let ready = distance == 0 && !stream.is_suspect();
        let (keeps_buffer, place) = (ready || self.buffers.can_spare(), Place::Buffer(buffer));
        let mut packet = Packet { kind, id: Header(completion.immediate).id(), length, place };
        self.buffers.hold_back();
        if !keeps_buffer {
            packet.copy_out(&mut self.buffers, io.nic.queue());
        }
        stream.hold(distance, packet);
        io.counters.reordered.add(i64::from(distance > 0));
        if ready { Arrival::Ready(id) } else { Arrival::Nothing }
    }

    /// The stream's next packet for the host, unless earlier ones wait in the inbox. Then it joins those.
    pub fn pop_ready(&mut self, io: &mut Shared<N>, id: StreamId) -> Option<Packet> {
        if !self.inbox.is_empty() {
            self.put_aside(io, id);
        }
        self.next_for_host(io, id)
    }

    /// Moves the stream's packets that are in order to the inbox.
    pub fn put_aside(&mut self, io: &mut Shared<N>, id: StreamId) {
        while let Some(mut packet) = self.next_for_host(io, id) {
            // A copy frees its buffer, which keeps the way open for handshakes and atomics.
            let is_short = !self.buffers.can_spare() && !self.buffers.is_capped();
            if is_short && self.inbox.takes_copies() {
                packet.copy_out(&mut self.buffers, io.nic.queue());
            }
            self.inbox.push(packet);
            self.peers.streams().forget_last();
            io.agenda.wake();
        }
    }

    #[inline(always)]
    pub fn has_inbox(&self) -> bool {
        !self.inbox.is_empty()
    }

    #[inline(always)]
    pub fn pop_inbox(&mut self) -> Option<Packet> {
        self.inbox.pop()
    }

    /// Deals with the stream's packets that are in order, until one has messages in it.
    fn next_for_host(&mut self, io: &mut Shared<N>, id: StreamId) -> Option<Packet> {
        loop {
            let stream = self.peers.streams().get(id)?;
            let mut packet = stream.pop_ready()?;
            // A head that no tail follows was cancelled, as was a tail without a head.
            let head = stream
                .replace_head((packet.kind == Kind::Head).then(|| packet.bytes(&mut self.buffers).into()));
            match packet.kind {
                Kind::Message | Kind::Footed | Kind::Bundle => return Some(packet),
                Kind::Tail => {
                    let fits = |head: &[u8]| head.len() + usize::from(packet.length) <= self.segment.into();
                    if let Some(head) = head.filter(|head| fits(head)) {
                        packet.prepend(&head, &mut self.buffers);
                        return Some(Packet { kind: Kind::Message, ..packet });
                    }
                }
                Kind::Atomic => self.peers.carry_out(io, id, packet.bytes(&mut self.buffers)),
                Kind::Close => {
                    self.peers.close(io, id);
                    self.sweep(io);
                }
                _ => {}
            }
            self.discard(io, &packet);
        }
    }

    /// Makes a packet the one that is being delivered. Returns its message, or all of its bundle.
    pub fn unwrap(&mut self, packet: &mut Packet) -> Option<Message> {
        if let Place::Heap(words) = &mut packet.place {
            self.spilled = std::mem::take(words);
        }
        let whole = Message {
            id: packet.id,
            lendable: self.buffers.can_lend(),
            buffer: packet.buffer(),
            offset: 0,
            length: packet.length,
        };
        if packet.kind != Kind::Footed {
            return Some(whole);
        }
        let place = wire::restore_footer(self.packet_bytes(whole.buffer), whole.length.into())?;
        Some(Message { lendable: false, offset: place.start as u16, length: place.len() as u16, ..whole })
    }

    pub fn discard(&mut self, io: &mut Shared<N>, packet: &Packet) {
        if let Some(buffer) = packet.buffer() {
            self.buffers.give_back(io.nic.queue(), buffer);
        }
    }

    /// Takes back the buffers of streams that have ended or fallen silent.
    #[inline(always)]
    fn sweep(&mut self, io: &mut Shared<N>) {
        while let Some(packet) = self.peers.pop_discarded() {
            io.counters.dropped.add(1);
            self.discard(io, &packet);
        }
        while let Some(id) = self.peers.pop_silenced() {
            let held = self.peers.streams().get(id).into_iter().flat_map(|stream| stream.held_packets());
            held.for_each(|packet| packet.copy_out(&mut self.buffers, io.nic.queue()));
        }
    }

    /// The bytes of the message that is being delivered, aligned to at least 8.
    #[inline(always)]
    pub fn message_bytes(&mut self, message: &Message) -> &mut [u8] {
        &mut self.packet_bytes(message.buffer)[message.offset.into()..][..message.length.into()]
    }

    #[inline(always)]
    pub fn packet_bytes(&mut self, buffer: Option<RxBuffer>) -> &mut [u8] {
        match buffer {
            Some(buffer) => self.buffers.bytes(buffer),
            None => self.spilled.as_mut_bytes(),
        }
    }

    /// Whether replies to this side may be refused for want of buffers.
    pub fn may_be_deaf(&self) -> bool {
        self.buffers.is_short()
    }

    /// Takes back a buffer that the host has kept.
    pub fn release(&mut self, io: &mut Shared<N>, buffer: RxBuffer) {
        self.buffers.give_back(io.nic.queue(), buffer);
        self.replenish(io, 0);
    }

    /// Keeps the receive queue full, after up to `reposted` packets.
    #[inline(always)]
    pub fn replenish(&mut self, io: &mut Shared<N>, reposted: usize) {
        self.buffers.replenish(&mut io.nic, reposted);
    }

    /// The same while the host is away.
    pub fn restock(&mut self, io: &mut Shared<N>, reposted: usize) {
        self.buffers.restock(&mut io.nic, reposted);
    }

    pub fn handle_reply_completion(&mut self, io: &mut Shared<N>, slot: Slot, code: u8) {
        self.peers.handle_reply_completion(io, slot, code);
        self.sweep(io);
    }

    /// Takes one of the timers that name a stream.
    pub fn handle_timer(&mut self, io: &mut Shared<N>, timer: Timer) {
        match timer {
            Timer::Accept(id) => self.peers.owe(io, id, Reply::Accept),
            Timer::Probe(id) => self.peers.owe(io, id, Reply::Probe),
            Timer::Answers(id) => _ = self.peers.send_answers(io, id),
            Timer::Discard(id) => self.peers.handle_discard_timer(io, id),
            _ => unreachable!("the timer is the sender's"),
        }
        self.sweep(io);
    }

    /// Does one of the chores that name a stream. Returns false if it is back on the agenda, for want of a slot.
    pub fn run_chore(&mut self, io: &mut Shared<N>, chore: Chore) -> bool {
        match chore {
            Chore::Stream(id) => return self.peers.send_reply(io, id),
            Chore::Answers(id) => return self.peers.send_answers(io, id),
            Chore::Resume(id) => self.put_aside(io, id),
            Chore::Connection(_) => unreachable!("the chore is the sender's"),
        }
        true
    }

    /// Ends all streams, as the queue pair is of no more use.
    pub fn shut_down(&mut self, io: &mut Shared<N>) {
        self.buffers.shut_down();
        self.peers.shut_down(io);
        self.sweep(io);
    }

    pub fn probe_all(&mut self, io: &mut Shared<N>) {
        self.peers.probe_all(io);
    }

    /// `lent` is how many buffers the host has.
    #[cfg(test)]
    pub fn assert_consistent(&self, io: &Shared<N>, lent: usize) {
        assert!(
            self.buffers.held_back()
                <= lent + self.inbox.assert_consistent() + self.peers.assert_consistent(io),
            "a receive buffer has leaked"
        );
    }
}
