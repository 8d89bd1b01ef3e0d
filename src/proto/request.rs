//! Request slots. There is one per send queue credit, and its index is the request id.

use super::buffers::{NO_BUFFER, TxBuffer};
use super::connection::ConnectionId;
use super::endpoint::EndpointId;
use super::nic::Nic;
use super::shared::{Doorbell, Tally};
pub(super) use super::slots::Slot;
use super::wire::Header;
use super::{Core, Entry, Token};

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct Flags: u8 {
        /// No endpoint waits for it.
        const ORPHAN = 1 << 1;
        /// No interface flush waits for it either.
        const BACKGROUND = 1 << 2;
        /// Its endpoint has cancelled it or failed, and waits for the device to let go of it.
        const ABANDONED = 1 << 3;
        /// A read whose data the host unpacks.
        const FETCH = 1 << 4;
        /// A send that names the host's memory.
        const ZERO_COPY = 1 << 6;
        /// Its entry holds its payload.
        const INLINE = 1 << 7;

        /// A connection's own packet.
        const CONTROL = Self::ORPHAN.bits() | Self::BACKGROUND.bits();
        /// All that may be set on a request whose success needs no special handling.
        const ORDINARY = Self::ZERO_COPY.bits() | Self::INLINE.bits();
    }
}

/// Which of a connection's counts a request is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Lane {
    /// A packet numbered in an even half of the window.
    Even,
    /// A packet numbered in an odd half of the window.
    Odd,
    Rdma,
}

/// What to do when a request completes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Request {
    pub completion: Option<Token>,
    pub endpoint: EndpointId,
    pub connection: ConnectionId,
    /// How many flushes the endpoint had started.
    pub epoch: u32,
    pub buffer: TxBuffer,
    pub lane: Lane,
    pub flags: Flags,
}

impl Request {
    /// A request with no endpoint, completion or buffer.
    #[inline(always)]
    pub fn bare(connection: ConnectionId, lane: Lane, flags: Flags) -> Self {
        Self {
            completion: None,
            endpoint: EndpointId::NONE,
            connection,
            epoch: 0,
            buffer: NO_BUFFER,
            lane,
            flags,
        }
    }

    pub fn belongs_to(&self, endpoint: EndpointId) -> bool {
        self.endpoint == endpoint && !self.flags.intersects(Flags::ORPHAN)
    }
}

/// A request and its entry. The ring cannot be read, so a retry needs this copy.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
pub(super) struct Posted<E> {
    pub entry: E,
    pub request: Request,
}

/// A slot and a send buffer, held while the host packs data. The host must commit it.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Reservation {
    pub(super) slot: Slot,
    pub(super) buffer: TxBuffer,
    pub(super) connection: ConnectionId,
    /// The packet's number, if it is a send.
    pub(super) header: Header,
    /// The entry may wait for the doorbell at the end of dispatch.
    pub(super) batched: bool,
}

impl<N: Nic> Core<N> {
    /// Where the host packs the data of `reservation`.
    #[inline(always)]
    pub fn reserved_bytes(&mut self, reservation: Reservation) -> &mut [u8] {
        self.tx.bytes(reservation.buffer, 0)
    }

    /// Posts and counts the entry for `slot`.
    #[inline(always)]
    pub(super) fn post(&mut self, entry: &Entry<N>, slot: Slot, inline: bool, batched: bool) {
        let tally = Tally { cargo: srd_counters::Cargo::Message, inline, bytes: 0 };
        self.shared.post(entry, slot, tally, if batched { Doorbell::Later } else { Doorbell::Now });
    }

    /// The same for the entry that has just been built in the slot.
    #[inline(always)]
    pub(super) fn post_kept(&mut self, slot: Slot, inline: bool, batched: bool) {
        let tally = Tally { cargo: srd_counters::Cargo::Message, inline, bytes: 0 };
        self.shared.post_kept(slot, tally, if batched { Doorbell::Later } else { Doorbell::Now });
    }

    /// Gives a built entry a slot, and posts it.
    pub(super) fn post_packet(&mut self, packet: &Posted<Entry<N>>, batched: bool) {
        let (slot, kept) = self.shared.slots.take(packet.request);
        *kept = packet.entry;
        self.post(&packet.entry, slot, packet.request.flags.contains(Flags::INLINE), batched);
    }
}
