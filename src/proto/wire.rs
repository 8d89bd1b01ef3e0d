//! Packet formats. `docs/protocol.md` gives their meaning.

use std::ops::Range;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes, transmute};

use super::address::{Gid, Identity};
use super::atomic::{Addressee, Answer};

/// The protocol version, in addresses and introductions.
pub const VERSION: u8 = 2;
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
/// The most that a footer adds to a packet besides its own bytes, in whole words.
pub const FOOTER_OVERHEAD: usize = 16;
/// Bytes before each message in a bundle.
pub const PART_HEADER_LEN: usize = 8;

const MAGIC: u8 = b'S';

/// Most bytes in an active message: a segment less the introduction, in whole words.
pub fn max_message(segment: u16) -> usize {
    usize::from(segment) - INTRODUCTION_LEN.next_multiple_of(8)
}

/// What a packet is for. The first three leave their low bits to a message id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Kind {
    /// One active message.
    Message = 0x00,
    /// One whose last few bytes travel at the front.
    Footed = 0x20,
    /// The rest of one whose start is in the packet before.
    Tail = 0x40,
    /// Several active messages.
    Bundle = 0xe0,
    /// Takes a sequence number and nothing else. With an introduction, it asks for an `Accept`.
    Noop,
    /// The last packet of a connection.
    Close,
    /// An atomic operation.
    Atomic,
    /// The start of a message whose rest is in the next packet.
    Head,
    /// A `Noop` with an introduction, on a connection that has been accepted. It asks for an `Accept`, and opens no stream.
    Recall,
    /// Unnumbered: answers an introduction with a generation.
    Accept = 0xf0,
    /// Unnumbered: its completion tells whether the peer's queue pair exists.
    Probe,
    /// Unnumbered: says what came of atomic operations.
    Answer,
    /// Unnumbered: says that a packet was for no stream of its receiver.
    Stranger,
}

impl Kind {
    /// Whether it belongs to a connection, and is not a receiver's reply.
    pub fn is_numbered(self) -> bool {
        (self as u8) < Self::Accept as u8
    }
}

/// A packet's immediate: kind and message id (bits 7:0), generation (17:8) and sequence number
/// (31:18). Generation 0 in a numbered packet means that the payload starts with an [`Introduction`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoBytes)]
#[repr(transparent)]
pub struct Header(pub u32);

impl Header {
    /// The generations that a receiver assigns.
    pub const GENERATIONS: Range<u16> = 1..1 << 10;

    const ID: u32 = 0x1f;
    const KIND_AND_ID: u32 = 0xff;
    const GENERATION_SHIFT: u32 = 8;
    const GENERATION: u32 = 0x3ff << Self::GENERATION_SHIFT;
    const SEQUENCE_SHIFT: u32 = 18;

    /// The same packet number with a kind and a message id.
    #[inline(always)]
    pub fn with(self, kind: Kind, id: u8) -> Self {
        Self(self.0 & !Self::KIND_AND_ID | kind as u32 | u32::from(id) & Self::ID)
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
        let code = if self.0 as u8 >= Kind::Bundle as u8 { self.0 } else { self.without_id().0 };
        Kind::try_read_from_bytes(&[code as u8]).ok()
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

    /// The header of a reply that names `generation`, which travels as its sequence number.
    pub fn reply(kind: Kind, generation: u16) -> Self {
        Self(u32::from(generation) << Self::SEQUENCE_SHIFT).with(kind, 0)
    }

    /// The generation that a reply names.
    pub fn named_generation(self) -> Option<u16> {
        Some(self.sequence() as u16).filter(|generation| Self::GENERATIONS.contains(generation))
    }
}

/// What a peer's receiver tells one of our connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum News {
    /// It has opened a stream, and packets need no introduction from now on.
    Accepted { peer: Identity, conn_sn: u32, generation: u16 },
    /// It has dealt with atomic operations.
    Answered { qp: u16, answer: Answer, to: Addressee },
    /// The present owner of the queue pair number does not know this connection.
    UnknownConnection { owner: Identity, conn_sn: u32 },
    /// The same, for packets that had only a generation to show.
    UnknownGeneration { owner: Identity, generation: u16 },
}

/// Says who sends a packet, to whom, and on which connection. The completion gives the queue pair number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Introduction {
    /// The sender's device.
    pub gid: Gid,
    /// The sender's qkey.
    pub qkey: u32,
    /// Tells the connection from earlier ones between the same two queue pairs.
    pub conn_sn: u32,
    /// The qkey of the queue pair that it is for. A device need not check that.
    pub to: u32,
    /// The generation that an earlier owner of that queue pair number has given the sender, or 0.
    pub taken: u16,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PackedIntroduction {
    magic: u8,
    taken: U16,
    version: u8,
    qkey: U32,
    conn_sn: U32,
    gid: Gid,
    to: U32,
}

impl Introduction {
    /// The bytes on the wire.
    pub fn emit(self) -> [u8; INTRODUCTION_LEN] {
        let Self { gid, qkey, conn_sn, to, taken } = self;
        transmute!(PackedIntroduction {
            magic: MAGIC,
            taken: taken.into(),
            version: VERSION,
            qkey: qkey.into(),
            conn_sn: conn_sn.into(),
            gid,
            to: to.into(),
        })
    }

    /// Splits a packet into its introduction and the rest.
    pub fn parse(packet: &[u8]) -> Option<(Self, &[u8])> {
        let (packed, rest) = PackedIntroduction::read_from_prefix(packet).ok()?;
        let introduction = Self {
            gid: packed.gid,
            qkey: packed.qkey.get(),
            conn_sn: packed.conn_sn.get(),
            to: packed.to.get(),
            taken: packed.taken.get(),
        };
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
    (PART_HEADER_LEN + length + 7) & !7
}

/// Writes a part's header and padding into `part`, of [`part_len`] bytes, and returns where the
/// message goes.
#[inline(always)]
pub fn emit_part(part: &mut [u8], id: u8, length: usize) -> &mut [u8] {
    let last_word = part.len() - 8;
    part[last_word..].fill(0);
    let (header, message) = part.split_at_mut(PART_HEADER_LEN);
    // One store, laid out as a `PartHeader`.
    header.copy_from_slice(&(u64::from(length as u16) | u64::from(id) << 16).to_le_bytes());
    message
}

/// The id and place of the message whose part starts at `offset`, if that part is whole.
#[inline(always)]
pub fn parse_part(bundle: &[u8], offset: usize) -> Option<(u8, Range<usize>)> {
    let (header, rest) = PartHeader::read_from_prefix(bundle.get(offset..)?).ok()?;
    let (start, length) = (offset + PART_HEADER_LEN, usize::from(header.length.get()));
    (header.id < MESSAGE_IDS && length <= rest.len()).then_some((header.id, start..start + length))
}

/// Calls `each` with the id and place of each message in a bundle of `length` bytes. `part_at` is
/// [`parse_part`] on those bytes, which so are not borrowed meanwhile. Returns whether all were whole.
#[inline(always)]
pub fn parts(
    length: usize,
    part_at: impl Fn(usize) -> Option<(u8, Range<usize>)>,
    mut each: impl FnMut(u8, Range<usize>),
) -> bool {
    let mut offset = 0;
    while offset < length {
        let Some((id, place)) = part_at(offset) else { return false };
        offset += part_len(place.len());
        each(id, place);
    }
    true
}

/// Bytes that a footer of `length` takes at the front of a packet: that length, itself, and padding.
pub fn footer_len(length: usize) -> usize {
    (size_of::<U16>() + length).next_multiple_of(8)
}

/// Writes `footer` at the start of `packet`, and returns the rest.
pub fn emit_footer<'a>(packet: &'a mut [u8], footer: &[u8]) -> &'a mut [u8] {
    let (front, rest) = packet.split_at_mut(footer_len(footer.len()));
    let (length, bytes) = front.split_at_mut(size_of::<U16>());
    length.copy_from_slice(&(footer.len() as u16).to_le_bytes());
    bytes[..footer.len()].copy_from_slice(footer);
    bytes[footer.len()..].fill(0);
    rest
}

/// Moves the footer of a packet of `length` bytes behind the rest, and returns where the message
/// then is. If `buffer` has no room for that, the rest moves instead.
pub fn restore_footer(buffer: &mut [u8], length: usize) -> Option<Range<usize>> {
    let size = usize::from(U16::read_from_prefix(buffer.get(..length)?).ok()?.0.get());
    let (front, start) = (footer_len(size), size_of::<U16>());
    let rest = length.checked_sub(front)?;
    if length + size <= buffer.len() {
        buffer.copy_within(start..start + size, length);
        return Some(front..length + size);
    }
    buffer[..length].rotate_left(front);
    buffer.copy_within(rest + start..rest + start + size, rest);
    Some(0..rest + size)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::proto::simulation::seeded;

    #[test]
    fn header_has_fixed_bits() {
        let header = Header::default().with_generation(0x2aa).next().next().with(Kind::Tail, 0x15);
        assert_eq!(header.0, 2 << 18 | 0x2aa << 8 | 0x40 | 0x15);
        assert_eq!((header.sequence(), header.generation(), header.id()), (2, 0x2aa, 0x15));
        assert_eq!(header.kind(), Some(Kind::Tail));
        assert_eq!(
            [0xe2, 0xf3, 0x60, 0xef].map(|code| Header(code).kind()),
            [Some(Kind::Close), Some(Kind::Stranger), None, None]
        );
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
        let introduction = Introduction { gid: Gid([9; 16]), qkey: 0x0102, conn_sn: 3, to: 4, taken: 5 };
        let mut bytes = introduction.emit();
        assert_eq!(bytes[..13], *b"S\x05\0\x02\x02\x01\0\0\x03\0\0\0\x09");
        assert_eq!(Introduction::parse(&bytes), Some((introduction, &[][..])));
        assert_eq!(bytes[28..], [4, 0, 0, 0]);
        bytes[3] = 1;
        assert_eq!(Introduction::parse(&bytes), None);
    }

    #[test]
    fn a_footer_ends_up_last_with_or_without_room() {
        for room in [0, 2, 3] {
            let mut buffer = vec![0; footer_len(3) + 5 + room];
            emit_footer(&mut buffer, b"end")[..5].copy_from_slice(b"start");
            let message = restore_footer(&mut buffer, footer_len(3) + 5).unwrap();
            assert_eq!(&buffer[message], b"startend");
        }
        assert_eq!(restore_footer(&mut [9, 0, 0, 0, 0, 0, 0, 0], 8), None);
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
