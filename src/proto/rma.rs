//! RDMA reads and writes. They take no packet number, and a completion means that the data has moved.

use efa_io::sq;
use efa_io::wqe::{Destination, Payload, Rdma, Remote, Wqe};

use super::admission::{Need, Refusal};
use super::buffers::{NO_BUFFER, TxBuffer};
use super::connection::{ConnectionId, Gate};
use super::endpoint::EndpointId;
use super::fault::Error;
use super::nic::Nic;
use super::request::{Flags, Lane, Posted, Request, Reservation, Slot};
use super::wire::Header;
use super::{Core, Entry, Token};

/// What the host does with the data of a buffered read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fetch {
    /// The host's function and its argument, opaque to the core.
    pub unpack: [usize; 2],
    /// Bytes to read.
    pub length: usize,
}

/// A buffered read that has completed.
#[derive(Clone, Copy, Debug)]
pub struct Fetched {
    /// What the host asked for.
    pub fetch: Fetch,
    pub(super) buffer: TxBuffer,
}

/// One zero-copy RDMA.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// The host's memory, which only the device touches.
    pub local: sq::Buffer,
    /// The peer's memory.
    pub remote: Remote,
}

#[inline(always)]
fn need(direction: Rdma, buffer: bool) -> Need {
    Need { gate: Gate::rdma(direction), buffer }
}

impl<N: Nic> Core<N> {
    /// Writes a few bytes inline, if nothing at all is in the way. The endpoint may be unknown.
    #[inline(always)]
    pub fn try_put_inline(&mut self, id: EndpointId, remote: Remote, data: &[u8]) -> bool {
        // Up to this length the entry is built in registers.
        if data.len() <= 16
            && self.writes_inline(data.len())
            && self.admits_at_once(id, need(Rdma::Write, false))
        {
            self.put_inline(id, remote, data);
            return true;
        }
        false
    }

    /// Writes `data`, of at most [`Self::max_copied_rdma`] bytes, copying it before the call returns.
    #[inline(always)]
    pub fn put(&mut self, id: EndpointId, remote: Remote, data: &[u8]) -> Result<(), Refusal> {
        if data.is_empty() {
            return self.send_noop(id, None);
        }
        if self.writes_inline(data.len()) {
            self.admit(id, need(Rdma::Write, false))?;
            self.put_inline(id, remote, data);
            return Ok(());
        }
        self.admit(id, need(Rdma::Write, true))?;
        let buffer = self.tx.take();
        data.copy_to(self.tx.bytes(buffer, 0));
        let reservation = self.reserve_admitted_put(id, buffer);
        self.commit_put(reservation, remote, data.len())
    }

    /// Takes a slot and a buffer for a write whose data the host packs.
    #[inline(always)]
    pub fn reserve_put(&mut self, id: EndpointId) -> Result<Reservation, Refusal> {
        self.admit(id, need(Rdma::Write, true))?;
        let buffer = self.tx.take();
        Ok(self.reserve_admitted_put(id, buffer))
    }

    #[inline(always)]
    fn reserve_admitted_put(&mut self, id: EndpointId, buffer: TxBuffer) -> Reservation {
        let (slot, _) = self.start_rdma(id, Flags::empty(), buffer, None);
        let endpoint = &self.endpoints[id.index()];
        let (connection, batched) = (endpoint.connection, endpoint.batches());
        Reservation { slot, buffer, connection, header: Header::default(), batched }
    }

    /// Writes the `length` bytes that the host has packed.
    #[inline(always)]
    pub fn commit_put(
        &mut self,
        reservation: Reservation,
        remote: Remote,
        length: usize,
    ) -> Result<(), Refusal> {
        let Reservation { slot, buffer, connection, batched, .. } = reservation;
        if length == 0 || length > self.max_copied_rdma() {
            self.unreserve(slot);
            return if length == 0 { Ok(()) } else { Err(Refusal::TooLong(self.settings.segment)) };
        }
        let to = self.connections[connection as usize].destination;
        let mut entry = Entry::<N>::default();
        let inline = self.writes_inline(length)
            && entry.set_inline_write(to, remote, &self.tx.bytes(buffer, 0)[..length]).is_ok();
        if !inline {
            entry.set_rdma(to, Rdma::Write, remote, self.tx.range(buffer, 0, length));
        }
        self.post(&entry, slot, inline, batched);
        Ok(())
    }

    /// Reads at least one and at most [`Self::max_copied_rdma`] bytes, for the host to unpack.
    #[inline(always)]
    pub fn fetch(
        &mut self,
        id: EndpointId,
        remote: Remote,
        fetch: Fetch,
        completion: Option<Token>,
    ) -> Result<(), Refusal> {
        self.admit(id, need(Rdma::Read, true))?;
        let (buffer, batched) = (self.tx.take(), self.endpoints[id.index()].batches());
        let (slot, to) = self.start_rdma(id, Flags::FETCH, buffer, completion);
        self.fetches[usize::from(slot)] = fetch;
        let mut entry = Entry::<N>::default();
        entry.set_rdma(to, Rdma::Read, remote, self.tx.range(buffer, 0, fetch.length));
        self.post(&entry, slot, false, batched);
        Ok(())
    }

    /// The data that the host is unpacking.
    pub fn fetched_bytes(&mut self, fetched: Fetched) -> &[u8] {
        &self.tx.bytes(fetched.buffer, 0)[..fetched.fetch.length]
    }

    /// Starts a transfer that is not empty.
    #[inline(always)]
    pub fn transfer(
        &mut self,
        id: EndpointId,
        direction: Rdma,
        transfer: Transfer,
        completion: Option<Token>,
    ) -> Result<(), Refusal> {
        self.admit(id, need(direction, false))?;
        self.post_transfer(id, direction, transfer, completion, self.endpoints[id.index()].batches());
        Ok(())
    }

    /// Starts from 1 to [`super::MAX_SCATTER`] transfers, none empty. They share doorbells and one
    /// completion. Those that find no slot wait in the connection, so a list holds up no other peer.
    pub fn scatter(
        &mut self,
        id: EndpointId,
        direction: Rdma,
        transfers: &[Transfer],
        completion: Option<Token>,
    ) -> Result<(), Refusal> {
        self.admit(id, need(direction, false))?;
        let connection = self.endpoints[id.index()].connection;
        for &transfer in transfers {
            if self.has_slot_for(connection) {
                self.post_transfer(id, direction, transfer, None, true);
            } else {
                let (request, to) = self.count_rdma(id, Flags::empty());
                let mut entry = Entry::<N>::default();
                entry.set_rdma(to, direction, transfer.remote, transfer.local);
                self.connections[connection as usize].overflow.push_back(Posted { entry, request });
                self.parked += 1;
            }
        }
        if !self.connections[connection as usize].overflow.is_empty() {
            self.connections[connection as usize].update_gate();
            self.tend_later(connection);
        }
        if !self.endpoints[id.index()].batches() {
            self.shared.ring();
        }
        self.complete_after_outstanding(id, completion, Ok(()));
        Ok(())
    }

    #[inline(always)]
    fn has_slot_for(&self, connection: ConnectionId) -> bool {
        let credits = self.shared.slots.free();
        credits > self.reserve || (credits > 0 && !self.has_its_share(&self.connections[connection as usize]))
    }

    /// Posts the transfers that wait in a connection. Returns false if they need more slots.
    pub(super) fn post_overflow(&mut self, id: ConnectionId) -> bool {
        if self.connections[id as usize].overflow.is_empty() {
            return true;
        }
        while self.has_slot_for(id)
            && let Some(transfer) = self.connections[id as usize].overflow.pop_front()
        {
            self.parked -= 1;
            self.post_packet(&transfer, true);
        }
        self.shared.ring();
        self.reopen(id);
        let connection = &mut self.connections[id as usize];
        connection.watched = true;
        connection.overflow.is_empty() || self.shared.slots.free() > 0
    }

    /// Ends the waiting transfers if they are the endpoint's. They are all of one list.
    pub(super) fn drop_overflow(&mut self, id: ConnectionId, endpoint: EndpointId, error: Error) {
        while let overflow = &mut self.connections[id as usize].overflow
            && overflow.front().is_some_and(|transfer| transfer.request.endpoint == endpoint)
            && let Some(mut transfer) = overflow.pop_front()
        {
            self.parked -= 1;
            self.retire(&mut transfer.request, Err(error));
            self.reopen(id);
        }
    }

    #[inline(always)]
    fn writes_inline(&self, length: usize) -> bool {
        Entry::<N>::INLINE_WRITE && length > 0 && self.fits_inline(length)
    }

    #[inline(always)]
    fn put_inline(&mut self, id: EndpointId, remote: Remote, data: &[u8]) {
        let batched = self.endpoints[id.index()].batches();
        let (slot, to) = self.start_rdma(id, Flags::empty(), NO_BUFFER, None);
        let mut entry = Entry::<N>::default();
        entry.set_inline_write(to, remote, data).expect("the inline size is within the entry's");
        self.post(&entry, slot, true, batched);
    }

    #[inline(always)]
    fn post_transfer(
        &mut self,
        id: EndpointId,
        direction: Rdma,
        transfer: Transfer,
        completion: Option<Token>,
        batched: bool,
    ) {
        let (slot, to) = self.start_rdma(id, Flags::empty(), NO_BUFFER, completion);
        let mut entry = Entry::<N>::default();
        entry.set_rdma(to, direction, transfer.remote, transfer.local);
        self.post(&entry, slot, false, batched);
    }

    /// Takes a slot for an admitted RDMA. It is never tried again, so the slot keeps no entry.
    #[inline(always)]
    fn start_rdma(
        &mut self,
        id: EndpointId,
        flags: Flags,
        buffer: TxBuffer,
        completion: Option<Token>,
    ) -> (Slot, Destination) {
        let (request, destination) = self.count_rdma(id, flags);
        (self.shared.slots.take(Request { buffer, completion, ..request }).0, destination)
    }

    #[inline(always)]
    fn count_rdma(&mut self, id: EndpointId, flags: Flags) -> (Request, Destination) {
        let endpoint = &mut self.endpoints[id.index()];
        let connection = &mut self.connections[endpoint.connection as usize];
        connection.outstanding[Lane::Rdma as usize] += 1;
        (endpoint.start(id, Lane::Rdma, flags), connection.destination)
    }

    #[cold]
    fn unreserve(&mut self, slot: Slot) {
        if let Some(super::slots::Owner::Sender(mut request)) = self.shared.slots.release(slot) {
            self.retire(&mut request, Ok(()));
        }
    }
}
