//! An entry that has its slot but is not yet posted, so that later operations can join it.

use efa_io::wqe::{Payload, Rdma, Remote};

use super::operation::{Reservation, Transfer};
use crate::proto::ids::{EndpointId, Token};
use crate::proto::wire;

/// The longest zero-copy transfer that joins others. A longer one keeps the link busy for longer
/// than the device takes to start it.
pub const MAX_JOINED_TRANSFER: u32 = 32 << 10;
/// Most bytes in an entry of joined transfers.
const MAX_SPAN: u32 = 256 << 10;

/// Whether two messages of this length fit in one packet.
#[inline(always)]
pub fn is_bundled(length: usize, max_message: u16) -> bool {
    2 * wire::part_len(length) <= max_message.into()
}

#[derive(Debug)]
pub enum Contents {
    /// Messages, as parts of a bundle in the buffer.
    Messages,
    /// The bytes of puts to consecutive addresses, in the buffer.
    Bytes(Remote),
    /// Zero-copy transfers that continue each other at both ends, and their completions.
    Span(Rdma, Transfer, Vec<Token>),
}

/// It counts as one operation of its endpoint.
#[derive(Debug)]
pub struct OpenEntry {
    reservation: Reservation,
    /// Bytes so far.
    length: u32,
    capacity: u32,
    operations: u32,
    contents: Contents,
}

impl OpenEntry {
    /// An empty one. A span starts where its transfer does, and the rest have `capacity` bytes.
    pub fn new(reservation: Reservation, capacity: u16, contents: Contents) -> Self {
        let capacity = if matches!(contents, Contents::Span(..)) { MAX_SPAN } else { capacity.into() };
        Self { reservation, length: 0, capacity, operations: 0, contents }
    }

    #[inline(always)]
    pub fn endpoint(&self) -> EndpointId {
        self.reservation.endpoint
    }

    #[inline(always)]
    pub fn reservation(&self) -> Reservation {
        self.reservation
    }

    /// Counts an operation of `length` bytes, if there is room. Returns where they go.
    #[inline(always)]
    fn grow(&mut self, length: usize) -> Option<usize> {
        let start = self.length;
        self.length = u32::try_from(start as usize + length).ok().filter(|&end| end <= self.capacity)?;
        self.operations += 1;
        Some(start as usize)
    }

    /// Adds a message to `buffer`, which is the reservation's, if it fits.
    #[inline(always)]
    pub fn add_message(&mut self, buffer: &mut [u8], id: u8, payload: &(impl Payload + ?Sized)) -> bool {
        let part = wire::part_len(payload.length());
        let start = if matches!(self.contents, Contents::Messages) { self.grow(part) } else { None };
        let Some(start) = start else { return false };
        payload.copy_to(wire::emit_part(&mut buffer[start..][..part], id, payload.length()));
        true
    }

    /// Makes the first part of the message of `length` bytes that is at the start of `buffer`.
    pub fn adopt_message(&mut self, buffer: &mut [u8], id: u8, length: usize) {
        let part = wire::part_len(length);
        self.grow(part).expect("two such messages fit");
        buffer.copy_within(..length, wire::PART_HEADER_LEN);
        buffer[wire::PART_HEADER_LEN + length..part].fill(0);
        wire::emit_part(&mut buffer[..wire::PART_HEADER_LEN], id, length);
    }

    /// Makes room for a put, if it continues the earlier ones. Returns where its bytes go.
    #[inline(always)]
    pub fn add_bytes(&mut self, remote: Remote, length: usize) -> Option<usize> {
        if self.takes_bytes_at(remote) { self.grow(length) } else { None }
    }

    #[inline(always)]
    pub fn takes_bytes_at(&self, remote: Remote) -> bool {
        matches!(self.contents, Contents::Bytes(first) if past(first, self.length) == remote)
    }

    /// Adds a transfer, if it continues the earlier ones.
    #[inline(always)]
    pub fn add_transfer(&mut self, direction: Rdma, next: Transfer, completion: Option<Token>) -> bool {
        let Contents::Span(kind, first, _) = self.contents else { return false };
        let continues = (kind, self.remote_end(), self.local_end(), first.local.key)
            == (direction, Some(next.remote), Some(next.local.address), next.local.key);
        let joins = continues && self.grow(next.local.length as usize).is_some();
        if let (true, Contents::Span(_, _, completions), Some(token)) =
            (joins, &mut self.contents, completion)
        {
            completions.push(token);
        }
        joins
    }

    /// Where an RDMA has to start to join it.
    pub fn remote_end(&self) -> Option<Remote> {
        match self.contents {
            Contents::Messages => None,
            Contents::Bytes(remote) | Contents::Span(_, Transfer { remote, .. }, _) => {
                Some(past(remote, self.length))
            }
        }
    }

    pub fn local_end(&self) -> Option<u64> {
        let Contents::Span(_, first, _) = self.contents else { return None };
        Some(first.local.address.wrapping_add(self.length.into()))
    }

    /// Its bytes, its operations, and what they are.
    pub fn finish(self) -> (usize, usize, Contents) {
        (self.length as usize, self.operations as usize, self.contents)
    }
}

/// The address `length` bytes after `start`.
#[inline(always)]
pub fn past(start: Remote, length: u32) -> Remote {
    Remote { address: start.address.wrapping_add(length.into()), ..start }
}
