//! Request slots. There is one per send queue credit, and its index is the request id.

use efa_io::sq::NARROW_SIZE;
use efa_io::wqe::Wqe;

use super::buffers::{NO_BUFFER, TxBuffer};
use super::connection::ConnectionId;
use super::endpoint::EndpointId;
use super::nic::{Nic, Queue};
use super::rma::Fetch;
use super::wire::Header;
use super::{Core, Counters, Entry, Token};

/// Index of a slot.
pub(super) type Slot = u16;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct Flags: u8 {
        /// The slot is not in use.
        const FREE = 1 << 0;
        /// No endpoint waits for it.
        const ORPHAN = 1 << 1;
        /// No interface flush waits for it either.
        const BACKGROUND = 1 << 2;
        /// Its endpoint has cancelled it or failed, and waits for the device to let go of it.
        const ABANDONED = 1 << 3;
        /// A read whose data the host unpacks.
        const FETCH = 1 << 4;
        /// An `Accept` or `Probe`, which belongs to a stream and to no connection.
        const REPLY = 1 << 5;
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
        self.endpoint == endpoint && !self.flags.intersects(Flags::FREE | Flags::ORPHAN)
    }
}

/// A request and its entry. The ring cannot be read, so a retry needs this copy.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
pub(super) struct Posted<E> {
    pub entry: E,
    pub request: Request,
}

pub(super) struct Requests<E> {
    pub slots: Box<[Posted<E>]>,
    /// Where the data of each slot's read goes, if it is a fetch.
    pub fetches: Box<[Fetch]>,
    /// The first free slot. Each has the next in its request's `epoch`.
    first_free: Slot,
    credits: usize,
}

impl<E: Wqe> Requests<E> {
    pub fn new(depth: u16) -> Self {
        let free = |next: u16| Request { epoch: next.into(), ..Request::bare(0, Lane::Rdma, Flags::FREE) };
        Self {
            slots: (1..=depth).map(|next| Posted { entry: E::default(), request: free(next) }).collect(),
            fetches: vec![Fetch::default(); depth.into()].into(),
            first_free: 0,
            credits: depth.into(),
        }
    }

    /// Free slots, which are the send queue's credits.
    #[inline(always)]
    pub fn credits(&self) -> usize {
        self.credits
    }

    pub fn in_flight(&self) -> usize {
        self.slots.len() - self.credits
    }

    /// Fills a slot that admission has made sure of, and returns it with its entry.
    #[inline(always)]
    pub fn take(&mut self, request: Request) -> (Slot, &mut E) {
        // The last free slot leads past the end, so taking one too many fails here.
        let slot = self.first_free;
        let posted = &mut self.slots[usize::from(slot)];
        self.first_free = posted.request.epoch as Slot;
        self.credits -= 1;
        posted.request = request;
        (slot, &mut posted.entry)
    }

    /// The request in `slot`, if it is in use.
    #[inline(always)]
    pub fn get(&self, slot: Slot) -> Option<Request> {
        Some(self.slots.get(usize::from(slot))?.request)
            .filter(|request| !request.flags.contains(Flags::FREE))
    }

    /// Frees a slot that is in use.
    #[inline(always)]
    pub fn release(&mut self, slot: Slot) {
        let request = &mut self.slots[usize::from(slot)].request;
        (request.flags, request.epoch) = (Flags::FREE, self.first_free.into());
        self.first_free = slot;
        self.credits += 1;
    }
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
        post(self.nic.queue(), &self.counters, entry, slot, inline, batched);
    }

    /// The same for the entry that has just been built in the slot.
    #[inline(always)]
    pub(super) fn post_kept(&mut self, slot: Slot, inline: bool, batched: bool) {
        let entry = &self.requests.slots[usize::from(slot)].entry;
        // A standard entry is still in registers, and a copy keeps it there across the fence.
        if size_of_val(entry) == NARROW_SIZE {
            self.post(&{ *entry }, slot, inline, batched);
        } else {
            post(self.nic.queue(), &self.counters, entry, slot, inline, batched);
        }
    }

    /// Gives a built entry a slot, and posts it.
    pub(super) fn post_packet(&mut self, packet: &Posted<Entry<N>>, batched: bool) {
        let (slot, kept) = self.requests.take(packet.request);
        *kept = packet.entry;
        self.post(&packet.entry, slot, packet.request.flags.contains(Flags::INLINE), batched);
    }

    /// Rings for the entries that were posted batched.
    pub(super) fn ring(&mut self) {
        if self.nic.queue().ring() {
            self.counters.unrung_wqes.add(-1);
        }
    }
}

#[inline(always)]
fn post<Q: Queue>(
    queue: &mut Q,
    counters: &Counters,
    entry: &Q::Entry,
    slot: Slot,
    inline: bool,
    batched: bool,
) {
    counters.count_entry(srd_counters::Cargo::Message, inline, 0);
    if !batched {
        queue.post(entry, slot);
    } else if !queue.post_batched(entry, slot) {
        counters.unrung_wqes.add(1);
    }
}
