//! Packet formats. `docs/protocol.md` gives their meaning.

use std::ops::Range;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::address::{Gid, Identity};

/// The protocol version, in addresses and introductions.
pub const VERSION: u8 = 1;
/// The qkeys that an interface may draw. Higher ones are privileged.
pub const QKEYS: Range<u32> = 1..0x8000_0000;
/// Number of active message ids.
pub const MESSAGE_IDS: u8 = 32;
/// Packets in one half of the send window.
pub const HALF_WINDOW: u32 = 512;
/// How far past the next expected packet a receiver accepts one: twice the window.
pub const REORDER_LIMIT: usize = 4 * HALF_WINDOW as usize;
/// Bytes in an [`Introduction`].
pub const INTRODUCTION_LEN: usize = size_of::<PackedIntroduction>();
/// Bytes before the payload in a send buffer: room for an introduction, and one cache line.
pub const SEND_HEADROOM: usize = 64;
/// Bytes before each message in a bundle.
pub const PART_HEADER_LEN: usize = 8;

const MAGIC: [u8; 3] = *b"SRD";

/// Most bytes in an active message: a segment less the introduction, in whole words.
pub fn max_message(segment: u16) -> usize {
    usize::from(segment) - INTRODUCTION_LEN.next_multiple_of(8)
}

/// What a packet is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// One active message.
    Message,
    /// Several active messages.
    Bundle,
    /// Takes a sequence number and nothing else. With an introduction, it asks for an `Accept`.
    Noop,
    /// The last packet of a connection.
    Close,
    /// Unnumbered: answers an introduction with a generation.
    Accept,
    /// Unnumbered: its completion tells whether the peer's queue pair exists.
    Probe,
}

/// A packet's immediate: message id (bits 4:0), kind (7:5), generation (17:8) and sequence number
/// (31:18). Generation 0 means that the payload starts with an [`Introduction`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoBytes)]
#[repr(transparent)]
pub struct Header(pub u32);

impl Header {
    /// The generations that a receiver assigns.
    pub const GENERATIONS: Range<u16> = 1..1 << 10;

    const ID: u32 = 0x1f;
    const KIND_SHIFT: u32 = 5;
    const KIND: u32 = 0x7 << Self::KIND_SHIFT;
    const GENERATION_SHIFT: u32 = 8;
    const GENERATION: u32 = 0x3ff << Self::GENERATION_SHIFT;
    const SEQUENCE_SHIFT: u32 = 18;

    /// The same packet number with a kind and a message id.
    #[inline(always)]
    pub fn with(self, kind: Kind, id: u8) -> Self {
        Self(self.0 & !(Self::KIND | Self::ID) | (kind as u32) << Self::KIND_SHIFT | u32::from(id) & Self::ID)
    }

    /// The same with another generation.
    pub fn with_generation(self, generation: u16) -> Self {
        Self(self.0 & !Self::GENERATION | u32::from(generation) << Self::GENERATION_SHIFT)
    }

    /// The same with message id 0.
    #[inline(always)]
    pub fn without_id(self) -> Self {
        Self(self.0 & !Self::ID)
    }

    /// The same with the next sequence number.
    #[inline(always)]
    pub fn next(self) -> Self {
        Self(self.0.wrapping_add(1 << Self::SEQUENCE_SHIFT))
    }

    /// The message id.
    #[inline(always)]
    pub fn id(self) -> u8 {
        (self.0 & Self::ID) as u8
    }

    /// The kind, if it is a known one.
    pub fn kind(self) -> Option<Kind> {
        const KINDS: [Kind; 6] =
            [Kind::Message, Kind::Bundle, Kind::Noop, Kind::Close, Kind::Accept, Kind::Probe];
        KINDS.get(((self.0 & Self::KIND) >> Self::KIND_SHIFT) as usize).copied()
    }

    /// The generation.
    #[inline(always)]
    pub fn generation(self) -> u16 {
        ((self.0 & Self::GENERATION) >> Self::GENERATION_SHIFT) as u16
    }

    /// The sequence number.
    #[inline(always)]
    pub fn sequence(self) -> u32 {
        self.0 >> Self::SEQUENCE_SHIFT
    }

    /// How many packets after `earlier` this one is, modulo the sequence space.
    pub fn distance_from(self, earlier: Self) -> usize {
        (self.sequence().wrapping_sub(earlier.sequence()) & u32::MAX >> Self::SEQUENCE_SHIFT) as usize
    }

    /// The header of the `Accept` that assigns `generation`, which travels as its sequence number.
    pub fn accept(generation: u16) -> Self {
        Self(u32::from(generation) << Self::SEQUENCE_SHIFT).with(Kind::Accept, 0)
    }

    /// The generation that an `Accept` assigns.
    pub fn accepted_generation(self) -> Option<u16> {
        Some(self.sequence() as u16).filter(|generation| Self::GENERATIONS.contains(generation))
    }
}

/// What a peer's receiver tells one of our connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum News {
    /// It has opened a stream, and packets need no introduction from now on.
    Accepted { peer: Identity, conn_sn: u32, generation: u16 },
}

/// Says who sends a packet and on which connection. The completion gives the queue pair number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Introduction {
    /// The sender's device.
    pub gid: Gid,
    /// The sender's qkey.
    pub qkey: u32,
    /// Tells the connection from earlier ones between the same two queue pairs.
    pub conn_sn: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PackedIntroduction {
    magic: [u8; 3],
    version: u8,
    qkey: U32,
    conn_sn: U32,
    gid: Gid,
}

impl Introduction {
    /// The bytes on the wire.
    pub fn emit(self) -> [u8; INTRODUCTION_LEN] {
        let Self { gid, qkey, conn_sn } = self;
        transmute!(PackedIntroduction {
            magic: MAGIC,
            version: VERSION,
            qkey: qkey.into(),
            conn_sn: conn_sn.into(),
            gid
        })
    }

    /// The payload of an `Accept` or `Probe`, which echoes the qkey of the one that it answers.
    pub fn emit_reply(self, echo: u32) -> [u8; INTRODUCTION_LEN + 4] {
        let mut bytes = [0; INTRODUCTION_LEN + 4];
        bytes[..INTRODUCTION_LEN].copy_from_slice(&self.emit());
        bytes[INTRODUCTION_LEN..].copy_from_slice(&echo.to_le_bytes());
        bytes
    }

    /// Splits a packet into its introduction and the rest.
    pub fn parse(packet: &[u8]) -> Option<(Self, &[u8])> {
        let (packed, rest) = PackedIntroduction::read_from_prefix(packet).ok()?;
        let introduction = Self { gid: packed.gid, qkey: packed.qkey.get(), conn_sn: packed.conn_sn.get() };
        let valid = packed.magic == MAGIC && packed.version == VERSION && QKEYS.contains(&introduction.qkey);
        valid.then_some((introduction, rest))
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PartHeader {
    length: U16,
    id: u8,
    reserved: [u8; 5],
}

/// Bytes that a message of `length` takes in a bundle.
#[inline(always)]
pub fn part_len(length: usize) -> usize {
    PART_HEADER_LEN + length.next_multiple_of(8)
}

/// Writes a part's header and padding into `part`, of [`part_len`] bytes, and returns where the
/// message goes.
#[inline(always)]
pub fn emit_part(part: &mut [u8], id: u8, length: usize) -> &mut [u8] {
    let last_word = part.len() - 8;
    part[last_word..].fill(0);
    let (header, message) = part.split_at_mut(PART_HEADER_LEN);
    header.copy_from_slice(PartHeader { length: (length as u16).into(), id, reserved: [0; 5] }.as_bytes());
    message
}

/// The id and place of the message whose part starts at `offset`, if that part is whole.
#[inline(always)]
pub fn parse_part(bundle: &[u8], offset: usize) -> Option<(u8, Range<usize>)> {
    let (header, rest) = PartHeader::read_from_prefix(bundle.get(offset..)?).ok()?;
    let (start, length) = (offset + PART_HEADER_LEN, usize::from(header.length.get()));
    (header.id < MESSAGE_IDS && length <= rest.len()).then_some((header.id, start..start + length))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::proto::simulation::seeded;

    #[test]
    fn header_has_fixed_bits() {
        let header = Header::default().with_generation(0x2aa).next().next().with(Kind::Close, 0x15);
        assert_eq!(header.0, 2 << 18 | 0x2aa << 8 | 3 << 5 | 0x15);
        assert_eq!((header.sequence(), header.generation(), header.id()), (2, 0x2aa, 0x15));
        assert_eq!(header.kind(), Some(Kind::Close));
    }

    #[test]
    fn sequence_wraps_without_touching_other_fields() {
        let last = Header(u32::MAX);
        assert_eq!(last.next(), Header(0x3ffff));
        assert_eq!(last.next().next().distance_from(last), 2);
        assert!(last.distance_from(last.next()) >= REORDER_LIMIT);
    }

    #[test]
    fn introduction_has_fixed_bytes_and_refuses_other_versions() {
        let introduction = Introduction { gid: Gid([9; 16]), qkey: 0x0102, conn_sn: 3 };
        let mut bytes = introduction.emit();
        assert_eq!(bytes[..13], *b"SRD\x01\x02\x01\0\0\x03\0\0\0\x09");
        assert_eq!(Introduction::parse(&bytes), Some((introduction, &[][..])));
        bytes[3] = 2;
        assert_eq!(Introduction::parse(&bytes), None);
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn a_parsed_part_lies_inside_its_bundle(bundle in prop::collection::vec(0u8..40, 0..64), offset in 0usize..80) {
            if let Some((id, place)) = parse_part(&bundle, offset) {
                prop_assert!(id < MESSAGE_IDS && place.start > offset && place.end <= bundle.len());
            }
        }
    }
}
