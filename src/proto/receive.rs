//! Incoming packets: checked, put in order, and handed to the host as messages.

use efa_io::cq::{self, UNKNOWN_AH, status};
use zerocopy::IntoBytes;

use super::Core;
use super::address::Identity;
use super::buffers::RxBuffer;
use super::nic::Nic;
use super::stream::{self, State, Stream, StreamRef};
use super::wire::{self, Header, INTRODUCTION_LEN, Introduction, Kind, REORDER_LIMIT};

/// An active message for the host.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// The handler's id, below [`wire::MESSAGE_IDS`].
    pub id: u8,
    lendable: bool,
    /// None if the bytes are in the spill area.
    buffer: Option<RxBuffer>,
    offset: u16,
    length: u16,
}

impl Message {
    /// The buffer, which the message starts, if the host may keep it until [`Core::release`].
    #[inline(always)]
    pub fn loan(&self) -> Option<RxBuffer> {
        self.buffer.filter(|_| self.lendable)
    }
}

/// A numbered packet that waits in a stream.
#[derive(Debug)]
pub(super) struct Packet {
    pub kind: Kind,
    id: u8,
    length: u16,
    place: Place,
}

#[derive(Debug)]
enum Place {
    Buffer(RxBuffer),
    /// Copied out, so that the gap before it can still be received when buffers are short.
    Heap(Box<[u64]>),
    /// Moved to the spill area for delivery.
    Spilled,
}

/// What a receive completion gives.
#[derive(Clone, Copy, Debug)]
pub(super) enum Arrival {
    /// A message in order, in the completion's buffer.
    Message(Message),
    /// The stream has packets in order.
    Ready(StreamRef),
    Nothing,
}

impl<N: Nic> Stream<N> {
    /// Takes the packet if it is the next message and nothing else is going on.
    #[inline(always)]
    fn takes(&mut self, completion: &cq::Entry) -> bool {
        let next = self.smooth
            && self.source == (completion.ah, completion.src_qp)
            && self.expected == Header(completion.immediate).without_id();
        if next {
            self.expected = self.expected.next();
        }
        next
    }
}

impl<N: Nic> Core<N> {
    #[inline(always)]
    pub(super) fn handle_receive(&mut self, completion: cq::Entry) -> Arrival {
        let in_bounds = self.rx.consume(completion.req_id, completion.length.into());
        if !in_bounds || completion.status != status::OK {
            self.handle_bad_receive(completion.req_id, completion.status);
            return Arrival::Nothing;
        }
        let header = Header(completion.immediate);
        let streams = &mut self.streams;
        if completion.flags & cq::FLAG_IMMEDIATE != 0
            && (streams.all.get_mut(streams.last).is_some_and(|stream| stream.takes(&completion))
                || self.another_stream_takes(completion))
        {
            let (buffer, lendable) = (Some(completion.req_id), self.rx.can_lend());
            return Arrival::Message(Message {
                id: header.id(),
                lendable,
                buffer,
                offset: 0,
                length: completion.length,
            });
        }
        self.handle_unexpected(completion).map_or(Arrival::Nothing, Arrival::Ready)
    }

    #[inline(never)]
    fn another_stream_takes(&mut self, completion: cq::Entry) -> bool {
        let tag = stream::tag(completion.ah, completion.src_qp, Header(completion.immediate).generation());
        let Some(index) = self.streams.find_by_tag(tag) else { return false };
        self.streams.last = index;
        self.streams.all[index].takes(&completion)
    }

    #[cold]
    fn handle_bad_receive(&mut self, buffer: RxBuffer, code: u8) {
        self.counters.dropped.add(1);
        // A queue pair in error would flush the buffer again at once.
        if code != status::FLUSHED && self.rx.exists(buffer) {
            self.rx.recycle(self.nic.queue(), buffer);
        }
    }

    /// Handles any packet but the next message. Returns its stream if that can deliver now.
    #[inline(never)]
    fn handle_unexpected(&mut self, completion: cq::Entry) -> Option<StreamRef> {
        let verdict = self.classify(completion);
        if let Verdict::Numbered(index, kind, length) = verdict
            && let Some(distance) = self.free_place(index, Header(completion.immediate))
        {
            return self.hold(index, distance, kind, length, completion);
        }
        self.counters.dropped.add(i64::from(verdict != Verdict::Handled));
        self.rx.recycle(self.nic.queue(), completion.req_id);
        None
    }

    fn classify(&mut self, completion: cq::Entry) -> Verdict {
        let header = Header(completion.immediate);
        let Some(kind) = header.kind().filter(|_| completion.flags & cq::FLAG_IMMEDIATE != 0) else {
            return Verdict::Bad;
        };
        if header.generation() == 0 {
            return self.classify_introduced(completion, kind).unwrap_or(Verdict::Bad);
        }
        let find = |ah| self.streams.find_by_tag(stream::tag(ah, completion.src_qp, header.generation()));
        match find(completion.ah).or_else(|| find(UNKNOWN_AH)) {
            Some(index) if !matches!(kind, Kind::Accept | Kind::Probe) => {
                Verdict::Numbered(index, kind, completion.length)
            }
            _ => Verdict::Bad,
        }
    }

    fn classify_introduced(&mut self, completion: cq::Entry, kind: Kind) -> Option<Verdict> {
        let (header, length) = (Header(completion.immediate), usize::from(completion.length));
        let (introduction, rest) = Introduction::parse(&self.rx.bytes(completion.req_id)[..length])?;
        let echoes_us = rest == self.settings.address.identity.qkey.to_le_bytes();
        // The completion's address handle is no help: its number may have been reused since.
        let sender = Identity { gid: introduction.gid, qp: completion.src_qp, qkey: introduction.qkey };
        match kind {
            Kind::Accept | Kind::Probe if !echoes_us => return None,
            Kind::Accept => self.handle_accept(sender, introduction.conn_sn, header.accepted_generation()?),
            Kind::Probe => {}
            _ => {
                let index = self.find_or_open_stream(sender, introduction.conn_sn)?;
                // A payload starts its buffer, where the host expects it to be aligned.
                self.rx.bytes(completion.req_id).copy_within(INTRODUCTION_LEN..length, 0);
                if kind == Kind::Noop && header.sequence() != 0 {
                    self.owe_reply(self.streams.reference(index), Kind::Accept);
                }
                return Some(Verdict::Numbered(index, kind, (length - INTRODUCTION_LEN) as u16));
            }
        }
        Some(Verdict::Handled)
    }

    /// How far ahead in the stream the packet belongs, unless it is stale or a duplicate.
    fn free_place(&self, index: usize, header: Header) -> Option<usize> {
        let stream = self.streams.all.get(index).filter(|stream| stream.state != State::Closed)?;
        let distance = header.distance_from(stream.expected);
        (distance < REORDER_LIMIT && stream.held.get(distance).is_none_or(Option::is_none))
            .then_some(distance)
    }

    fn hold(
        &mut self,
        index: usize,
        distance: usize,
        kind: Kind,
        length: u16,
        completion: cq::Entry,
    ) -> Option<StreamRef> {
        if self.streams.all[index].state == State::Dormant {
            self.revive(index);
        }
        let (buffer, stream) = (completion.req_id, &mut self.streams.all[index]);
        let ready = distance == 0 && stream.state != State::Suspect;
        let place = if ready || self.rx.can_spare() {
            Place::Buffer(buffer)
        } else {
            let length = usize::from(length);
            let mut words = vec![0u64; length.div_ceil(8)].into_boxed_slice();
            words.as_mut_bytes()[..length].copy_from_slice(&self.rx.bytes(buffer)[..length]);
            self.rx.recycle(self.nic.queue(), buffer);
            Place::Heap(words)
        };
        if stream.held.len() <= distance {
            stream.held.resize_with(distance + 1, || None);
        }
        stream.held[distance] = Some(Packet { kind, id: Header(completion.immediate).id(), length, place });
        stream.smooth = false;
        self.counters.reordered.add(i64::from(distance > 0));
        ready.then(|| self.streams.reference(index))
    }

    /// The stream's next packet, if it has arrived. The caller discards it unless the host keeps it.
    pub(super) fn pop_ready(&mut self, reference: StreamRef) -> Option<Packet> {
        let stream = self.streams.get(reference).filter(|stream| stream.state != State::Suspect)?;
        let mut packet = stream.held.front_mut()?.take()?;
        stream.held.pop_front();
        stream.expected = stream.expected.next();
        stream.update_smooth();
        if let Place::Heap(words) = &mut packet.place {
            self.streams.spilled = std::mem::take(words);
            packet.place = Place::Spilled;
        }
        if packet.kind == Kind::Close {
            self.retire_stream(reference.index(), State::Closed, true);
        }
        Some(packet)
    }

    /// The message that is all of `packet`.
    pub(super) fn whole_message(&self, packet: &Packet) -> Message {
        let buffer = packet.buffer();
        Message { id: packet.id, lendable: self.rx.can_lend(), buffer, offset: 0, length: packet.length }
    }

    /// The message at `offset` in a bundle. Moves `offset` past it.
    #[inline(always)]
    pub(super) fn next_part(&mut self, packet: &Packet, offset: &mut usize) -> Option<Message> {
        let (buffer, end) = (packet.buffer(), usize::from(packet.length));
        if *offset >= end {
            return None;
        }
        let Some((id, place)) = wire::parse_part(&self.packet_bytes(buffer)[..end], *offset) else {
            self.counters.dropped.add(1);
            return None;
        };
        *offset += wire::part_len(place.len());
        Some(Message { id, lendable: false, buffer, offset: place.start as u16, length: place.len() as u16 })
    }

    pub(super) fn discard(&mut self, packet: &Packet) {
        if let Some(buffer) = packet.buffer() {
            self.rx.recycle(self.nic.queue(), buffer);
        }
    }

    /// The bytes of the message that is being delivered, aligned to at least 8.
    #[inline(always)]
    pub fn message_bytes(&mut self, message: &Message) -> &mut [u8] {
        &mut self.packet_bytes(message.buffer)[message.offset.into()..][..message.length.into()]
    }

    #[inline(always)]
    fn packet_bytes(&mut self, buffer: Option<RxBuffer>) -> &mut [u8] {
        match buffer {
            Some(buffer) => self.rx.bytes(buffer),
            None => self.streams.spilled.as_mut_bytes(),
        }
    }

    /// Takes back a buffer that the host has kept.
    pub fn release(&mut self, buffer: RxBuffer) {
        self.rx.recycle(self.nic.queue(), buffer);
        self.rx.replenish(&mut self.nic);
    }
}

impl Packet {
    fn buffer(&self) -> Option<RxBuffer> {
        if let Place::Buffer(buffer) = self.place { Some(buffer) } else { None }
    }
}

/// What a packet turned out to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verdict {
    /// For this stream, with this many bytes at the start of its buffer.
    Numbered(usize, Kind, u16),
    /// Unnumbered, and dealt with.
    Handled,
    Bad,
}
