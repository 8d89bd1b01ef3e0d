//! Incoming packets: checked, put in order, and handed to the host as messages.

use efa_io::cq::{self, UNKNOWN_AH, status};
use zerocopy::IntoBytes;

use super::Core;
use super::address::Identity;
use super::buffers::RxBuffer;
use super::nic::{Nic, Queue};
use super::stream::{self, Expected, State, StreamId};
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

impl<N: Nic> Core<N> {
    /// Takes a packet that is the next message of the last stream, if nothing else is going on there.
    #[inline(always)]
    pub(super) fn try_receive(&mut self, completion: &cq::Entry) -> Option<Message> {
        let header = Header(completion.immediate);
        let stream = self.streams.all.get_mut(self.streams.last)?;
        let arrived = Expected { ah: completion.ah, qp: completion.src_qp, header: header.without_id() };
        let is_next = completion.is_good_receive() && stream.smooth && stream.expected.is(arrived);
        if !(is_next && self.rx.holds(completion.req_id, completion.length)) {
            return None;
        }
        stream.expected.header = stream.expected.header.next();
        let (buffer, lendable) = (Some(completion.req_id), self.rx.can_lend());
        Some(Message { id: header.id(), lendable, buffer, offset: 0, length: completion.length })
    }

    /// Makes the packet's stream the last one, if that is a change.
    #[inline(always)]
    pub(super) fn switch_stream(&mut self, completion: &cq::Entry) -> Option<()> {
        let tag = stream::tag(completion.ah, completion.src_qp, Header(completion.immediate).generation());
        self.streams.last = self.streams.find_by_tag(tag).filter(|&index| index != self.streams.last)?;
        Some(())
    }

    /// Handles any other receive completion. Returns its stream if that can deliver now.
    pub(super) fn handle_unexpected(&mut self, completion: cq::Entry) -> Option<StreamId> {
        let whole = completion.is_good_receive() && self.rx.holds(completion.req_id, completion.length);
        let verdict = if whole { self.classify(completion) } else { Verdict::Bad };
        if let Verdict::Numbered(index, kind, length) = verdict
            && let Some(distance) = self.free_place(index, Header(completion.immediate))
        {
            return self.hold(index, distance, kind, length, completion);
        }
        self.shared.counters.dropped.add(i64::from(verdict != Verdict::Handled));
        // A queue pair in error would flush the buffer again at once.
        if completion.status != status::FLUSHED && self.rx.holds(completion.req_id, 0) {
            self.rx.repost(self.shared.nic.queue(), completion.req_id);
        }
        None
    }

    fn classify(&mut self, completion: cq::Entry) -> Verdict {
        let header = Header(completion.immediate);
        let Some(kind) = header.kind() else { return Verdict::Bad };
        if header.generation() == 0 {
            return self.classify_introduced(completion, kind).unwrap_or(Verdict::Bad);
        }
        match self.find_stream(completion) {
            Some(index) if !matches!(kind, Kind::Accept | Kind::Probe) => {
                Verdict::Numbered(index, kind, completion.length)
            }
            _ => Verdict::Bad,
        }
    }

    /// The stream of a packet that has no introduction.
    fn find_stream(&mut self, completion: cq::Entry) -> Option<usize> {
        let (qp, generation) = (completion.src_qp, Header(completion.immediate).generation());
        if completion.ah == UNKNOWN_AH
            && let Some(gid) = self.shared.nic.queue().unknown_sender()
        {
            return self.streams.find_by_generation(gid, qp, generation);
        }
        let find = |ah| self.streams.find_by_tag(stream::tag(ah, qp, generation));
        find(completion.ah).or_else(|| find(UNKNOWN_AH).filter(|&index| self.streams.all[index].was_dormant))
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
        let distance = header.distance_from(stream.expected.header);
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
    ) -> Option<StreamId> {
        if self.streams.all[index].state == State::Dormant {
            self.revive(index);
        }
        let (buffer, stream) = (completion.req_id, &mut self.streams.all[index]);
        let ready = distance == 0 && stream.state != State::Suspect;
        let place = if ready || self.rx.can_spare() {
            self.rx.hold_back();
            Place::Buffer(buffer)
        } else {
            let length = usize::from(length);
            let mut words = vec![0u64; length.div_ceil(8)].into_boxed_slice();
            words.as_mut_bytes()[..length].copy_from_slice(&self.rx.bytes(buffer)[..length]);
            self.rx.repost(self.shared.nic.queue(), buffer);
            Place::Heap(words)
        };
        if stream.held.len() <= distance {
            stream.held.resize_with(distance + 1, || None);
        }
        stream.held[distance] = Some(Packet { kind, id: Header(completion.immediate).id(), length, place });
        stream.smooth = false;
        self.shared.counters.reordered.add(i64::from(distance > 0));
        ready.then(|| self.streams.reference(index))
    }

    /// The stream's next packet, if it has arrived. The caller discards it unless the host keeps it.
    pub(super) fn pop_ready(&mut self, reference: StreamId) -> Option<Packet> {
        let stream = self.streams.get(reference).filter(|stream| stream.state != State::Suspect)?;
        let mut packet = stream.held.front_mut()?.take()?;
        stream.held.pop_front();
        stream.expected.header = stream.expected.header.next();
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
            self.shared.counters.dropped.add(1);
            return None;
        };
        *offset += wire::part_len(place.len());
        Some(Message { id, lendable: false, buffer, offset: place.start as u16, length: place.len() as u16 })
    }

    pub(super) fn discard(&mut self, packet: &Packet) {
        if let Some(buffer) = packet.buffer() {
            self.rx.give_back(self.shared.nic.queue(), buffer);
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
        self.rx.give_back(self.shared.nic.queue(), buffer);
        self.rx.replenish(&mut self.shared.nic, 0);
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
