//! Takes each packet from its completion to the host.

use efa_io::cq::{self, UNKNOWN_AH, status};
use zerocopy::IntoBytes;

use super::buffers::{RxBuffer, RxPool};
use super::packet::{Message, Packet, Place};
use super::peers::Peers;
use super::stream::{Expected, Reply};
use super::table::Tag;
use crate::proto::address::Identity;
use crate::proto::ids::StreamId;
use crate::proto::nic::{Nic, Queue};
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
    /// The bytes of the packet being delivered, if it has no buffer.
    spilled: Box<[u64]>,
    own_qkey: u32,
}

impl<N: Nic> Receiver<N> {
    /// Allocates the first buffers and fills the receive queue.
    pub fn new(nic: &mut N, settings: &Settings) -> Result<Self, N::Error> {
        Ok(Self {
            peers: Peers::new(settings.address.identity),
            buffers: RxPool::new(nic, settings.receive_depth, settings.receive_limit)?,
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
        if self.peers.streams().switch_to(tag) { self.try_receive(completion) } else { None }
    }

    /// Ends the delivery of a message that one of those two gave.
    #[inline(always)]
    pub fn finish_in_place(&mut self, io: &mut Shared<N>, buffer: RxBuffer, kept: bool) {
        if kept { self.buffers.hold_back() } else { self.buffers.repost(io.nic.queue(), buffer) }
    }

    /// Takes any receive completion.
    pub fn receive(&mut self, io: &mut Shared<N>, completion: cq::Entry) -> Arrival {
        let whole = completion.is_good_receive() && self.buffers.holds(completion.req_id, completion.length);
        let verdict = if whole { self.classify(io, completion) } else { None };
        self.sweep(io);
        if let Some(Verdict::Numbered(id, kind, length)) = verdict
            && let Some(stream) = self.peers.streams().get(id)
            && let Some(distance) = stream.place_for(Header(completion.immediate))
        {
            return self.hold(io, id, distance, kind, length, completion);
        }
        // A queue pair in error would flush the buffer again at once.
        if completion.status != status::FLUSHED && self.buffers.holds(completion.req_id, 0) {
            self.buffers.repost(io.nic.queue(), completion.req_id);
        }
        if let Some(Verdict::Unnumbered(arrival)) = verdict {
            return arrival;
        }
        io.counters.dropped.add(1);
        Arrival::Nothing
    }

    fn classify(&mut self, io: &mut Shared<N>, completion: cq::Entry) -> Option<Verdict> {
        let header = Header(completion.immediate);
        match (header.kind()?, header.generation()) {
            (kind, 0) => self.classify_introduced(io, completion, kind),
            (Kind::Accept | Kind::Probe, _) => None,
            (kind, _) => Some(Verdict::Numbered(self.find_stream(io, completion)?, kind, completion.length)),
        }
    }

    /// The stream of a packet that has no introduction.
    fn find_stream(&mut self, io: &mut Shared<N>, completion: cq::Entry) -> Option<StreamId> {
        let (qp, generation) = (completion.src_qp, Header(completion.immediate).generation());
        let streams = self.peers.streams();
        if completion.ah == UNKNOWN_AH
            && let Some(gid) = io.nic.queue().unknown_sender()
        {
            return streams.find_by_generation(gid, qp, generation);
        }
        let find = |ah| streams.find_by_tag(Tag::new(ah, qp, generation));
        find(completion.ah).or_else(|| find(UNKNOWN_AH).filter(|&id| streams[id].was_dormant()))
    }

    fn classify_introduced(
        &mut self,
        io: &mut Shared<N>,
        completion: cq::Entry,
        kind: Kind,
    ) -> Option<Verdict> {
        let (header, length) = (Header(completion.immediate), usize::from(completion.length));
        let bytes = &mut self.buffers.bytes(completion.req_id)[..length];
        let (Introduction { gid, qkey, conn_sn }, rest) = Introduction::parse(bytes)?;
        // The completion's address handle is no help: its number may have been reused since.
        let peer = Identity { gid, qp: completion.src_qp, qkey };
        match kind {
            Kind::Accept | Kind::Probe if rest != self.own_qkey.to_le_bytes() => None,
            Kind::Accept => {
                let news = News::Accepted { peer, conn_sn, generation: header.accepted_generation()? };
                Some(Verdict::Unnumbered(Arrival::News(news)))
            }
            Kind::Probe => Some(Verdict::Unnumbered(Arrival::Nothing)),
            _ => {
                let id = self.peers.find_or_open(io, peer, conn_sn)?;
                // A payload starts its buffer, where the host expects it to be aligned.
                bytes.copy_within(INTRODUCTION_LEN.., 0);
                if kind == Kind::Noop && header.sequence() != 0 {
                    self.peers.owe(io, id, Reply::Accept);
                }
                Some(Verdict::Numbered(id, kind, (length - INTRODUCTION_LEN) as u16))
            }
        }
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
        let place = if ready || self.buffers.can_spare() {
            self.buffers.hold_back();
            Place::Buffer(buffer)
        } else {
            let copy = Place::copy_of(&self.buffers.bytes(buffer)[..length.into()]);
            self.buffers.repost(io.nic.queue(), buffer);
            copy
        };
        stream.hold(distance, Packet { kind, id: Header(completion.immediate).id(), length, place });
        io.counters.reordered.add(i64::from(distance > 0));
        if ready { Arrival::Ready(id) } else { Arrival::Nothing }
    }

    /// The stream's next packet, if it has arrived. The caller discards it unless the host keeps it.
    pub fn pop_ready(&mut self, io: &mut Shared<N>, id: StreamId) -> Option<Packet> {
        let mut packet = self.peers.streams().get(id)?.pop_ready()?;
        if let Place::Heap(words) = &mut packet.place {
            self.spilled = std::mem::take(words);
        }
        if packet.kind == Kind::Close {
            self.peers.close(io, id);
            self.sweep(io);
        }
        Some(packet)
    }

    /// The message that is all of `packet`.
    pub fn whole_message(&self, packet: &Packet) -> Message {
        let (buffer, lendable) = (packet.buffer(), self.buffers.can_lend());
        Message { id: packet.id, lendable, buffer, offset: 0, length: packet.length }
    }

    /// The message at `offset` in a bundle. Moves `offset` past it.
    #[inline(always)]
    pub fn next_part(&mut self, io: &Shared<N>, packet: &Packet, offset: &mut usize) -> Option<Message> {
        let (buffer, end) = (packet.buffer(), usize::from(packet.length));
        if *offset >= end {
            return None;
        }
        let Some((id, place)) = wire::parse_part(&self.packet_bytes(buffer)[..end], *offset) else {
            io.counters.dropped.add(1);
            return None;
        };
        *offset += wire::part_len(place.len());
        Some(Message { id, lendable: false, buffer, offset: place.start as u16, length: place.len() as u16 })
    }

    pub fn discard(&mut self, io: &mut Shared<N>, packet: &Packet) {
        if let Some(buffer) = packet.buffer() {
            self.buffers.give_back(io.nic.queue(), buffer);
        }
    }

    /// Takes back the buffers of streams that have ended.
    fn sweep(&mut self, io: &mut Shared<N>) {
        while let Some(packet) = self.peers.pop_discarded() {
            io.counters.dropped.add(1);
            self.discard(io, &packet);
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

    pub fn handle_reply_completion(&mut self, io: &mut Shared<N>, slot: Slot, code: u8) {
        self.peers.handle_reply_completion(io, slot, code);
        self.sweep(io);
    }

    pub fn handle_reply_timer(&mut self, io: &mut Shared<N>, id: StreamId) {
        self.peers.owe(io, id, Reply::Accept);
    }

    pub fn handle_discard_timer(&mut self, io: &mut Shared<N>, id: StreamId) {
        self.peers.handle_discard_timer(io, id);
        self.sweep(io);
    }

    /// Sends what the stream owes. Returns false if it is back on the agenda, for want of a slot.
    pub fn run_chore(&mut self, io: &mut Shared<N>, id: StreamId) -> bool {
        self.peers.send_reply(io, id)
    }

    pub fn probe_all(&mut self, io: &mut Shared<N>) {
        self.peers.probe_all(io);
    }

    /// `lent` is how many buffers the host has.
    #[cfg(test)]
    pub fn assert_consistent(&self, io: &Shared<N>, lent: usize) {
        assert!(
            self.buffers.held_back() <= lent + self.peers.assert_consistent(io),
            "a receive buffer has leaked"
        );
    }
}
