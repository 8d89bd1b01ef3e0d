//! RDMA reads and writes. They take no packet number, and a completion means that the data has moved.

use efa_io::sq;
use efa_io::wqe::{Destination, Payload, Rdma, Remote, Wqe};

use super::admission::{Need, Refusal};
use super::buffers::{NO_BUFFER, TxBuffer};
use super::connection::Gate;
use super::endpoint::EndpointId;
use super::nic::Nic;
use super::request::{Flags, Lane, Request, Reservation, Slot};
use super::send::by_size;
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
fn need(direction: Rdma, slots: usize, buffer: bool) -> Need {
    Need { gate: Gate::rdma(direction), slots: slots as u8, buffer }
}

impl<N: Nic> Core<N> {
    /// Writes a few bytes inline, if nothing at all is in the way. The endpoint may be unknown.
    #[inline(always)]
    pub fn try_put_inline(&mut self, id: EndpointId, remote: Remote, data: &[u8]) -> bool {
        if self.writes_inline(data.len()) && self.admits_at_once(id, need(Rdma::Write, 1, false)) {
            by_size::<N>(
                data.len(),
                #[inline(always)]
                || self.put_inline(id, remote, data),
            );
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
            self.admit(id, need(Rdma::Write, 1, false))?;
            self.put_inline(id, remote, data);
            return Ok(());
        }
        let reservation = self.reserve_put(id)?;
        data.copy_to(self.reserved_bytes(reservation));
        self.commit_put(reservation, remote, data.len())
    }

    /// Takes a slot and a buffer for a write whose data the host packs.
    #[inline(always)]
    pub fn reserve_put(&mut self, id: EndpointId) -> Result<Reservation, Refusal> {
        self.admit(id, need(Rdma::Write, 1, true))?;
        let buffer = self.tx.take();
        let (slot, _) = self.start_rdma(id, Flags::empty(), buffer, None);
        let endpoint = &self.endpoints[id.index()];
        let (connection, batched) = (endpoint.connection, endpoint.batches());
        Ok(Reservation { slot, buffer, connection, header: Header::default(), batched })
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
            return if length == 0 { Ok(()) } else { Err(Refusal::TooLong(self.settings.address.segment)) };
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
        self.admit(id, need(Rdma::Read, 1, true))?;
        let (buffer, batched) = (self.tx.take(), self.endpoints[id.index()].batches());
        let (slot, to) = self.start_rdma(id, Flags::FETCH, buffer, completion);
        self.requests.fetches[usize::from(slot)] = fetch;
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
        self.admit(id, need(direction, 1, false))?;
        self.post_transfer(id, direction, transfer, completion, self.endpoints[id.index()].batches());
        Ok(())
    }

    /// Starts all of `transfers` or none. There are from 1 to [`super::Settings::max_scatter`] of
    /// them, none empty. They share doorbells and one completion.
    pub fn scatter(
        &mut self,
        id: EndpointId,
        direction: Rdma,
        transfers: &[Transfer],
        completion: Option<Token>,
    ) -> Result<(), Refusal> {
        self.admit(id, need(direction, transfers.len(), false))?;
        for &transfer in transfers {
            self.post_transfer(id, direction, transfer, None, true);
        }
        if !self.endpoints[id.index()].batches() {
            self.ring();
        }
        self.complete_after_outstanding(id, completion, Ok(()));
        Ok(())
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
        let endpoint = &mut self.endpoints[id.index()];
        let connection = &mut self.connections[endpoint.connection as usize];
        connection.outstanding[Lane::Rdma as usize] += 1;
        let destination = connection.destination;
        let (slot, _) =
            self.requests.take(Request { buffer, completion, ..endpoint.start(id, Lane::Rdma, flags) });
        (slot, destination)
    }

    #[cold]
    fn unreserve(&mut self, slot: Slot) {
        if let Some(mut request) = self.requests.get(slot) {
            self.requests.release(slot);
            self.retire(&mut request, Ok(()));
        }
    }
}
