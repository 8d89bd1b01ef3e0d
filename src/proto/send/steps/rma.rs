//! RDMA reads and writes. They take no packet number, and a completion means that the data has moved.

use efa_io::wqe::{Destination, Payload, Rdma, Remote, Wqe};
use srd_counters::Cargo;

use super::upkeep::cargo;
use crate::proto::ids::{EndpointId, Token};
use crate::proto::nic::{Entry, Nic};
use crate::proto::request::{Claim, Request, Track};
use crate::proto::send::Sender;
use crate::proto::send::backlog::Waiting;
use crate::proto::send::buffers::TxBuffer;
use crate::proto::send::operation::{Fetch, Need, Refusal, Reservation, Transfer};
use crate::proto::shared::{Doorbell, Shared, Tally};
use crate::proto::slots::{Owner, Slot};
use crate::proto::wire::Header;

/// Up to this length an inline write is built in registers.
const SHORTEST_PATH: usize = 16;

impl<N: Nic> Sender<N> {
    #[inline(always)]
    pub fn try_put_inline(
        &mut self,
        io: &mut Shared<N>,
        id: EndpointId,
        remote: Remote,
        data: &[u8],
    ) -> bool {
        let admitted = data.len() <= SHORTEST_PATH
            && self.writes_inline(data.len())
            && self.admits_at_once(io, id, Need::rdma(Rdma::Write, false));
        if admitted {
            self.put_inline(io, id, remote, data);
        }
        admitted
    }

    #[inline(always)]
    pub fn put(
        &mut self,
        io: &mut Shared<N>,
        id: EndpointId,
        remote: Remote,
        data: &[u8],
    ) -> Result<(), Refusal> {
        if data.is_empty() {
            return self.send_noop(io, id, None);
        }
        if self.writes_inline(data.len()) {
            self.admit(io, id, Need::rdma(Rdma::Write, false))?;
            self.put_inline(io, id, remote, data);
            return Ok(());
        }
        self.admit(io, id, Need::rdma(Rdma::Write, true))?;
        let buffer = self.buffers.take();
        data.copy_to(self.buffers.bytes(buffer, 0));
        let reservation = self.reserve_admitted_put(io, id, buffer);
        self.commit_put(io, reservation, remote, data.len())
    }

    #[inline(always)]
    pub fn reserve_put(&mut self, io: &mut Shared<N>, id: EndpointId) -> Result<Reservation, Refusal> {
        self.admit(io, id, Need::rdma(Rdma::Write, true))?;
        let buffer = self.buffers.take();
        Ok(self.reserve_admitted_put(io, id, buffer))
    }

    #[inline(always)]
    fn reserve_admitted_put(&mut self, io: &mut Shared<N>, id: EndpointId, buffer: TxBuffer) -> Reservation {
        let (request, _) = self.start_rdma(id);
        let (slot, _) = io.slots.take(Request { buffer, ..request });
        let doorbell = self.endpoints[id].doorbell();
        Reservation { slot, buffer, connection: request.connection, header: Header::default(), doorbell }
    }

    #[inline(always)]
    pub fn commit_put(
        &mut self,
        io: &mut Shared<N>,
        reservation: Reservation,
        remote: Remote,
        length: usize,
    ) -> Result<(), Refusal> {
        let Reservation { slot, buffer, connection, doorbell, .. } = reservation;
        if length == 0 || length > self.settings.segment.into() {
            self.unreserve(io, slot);
            return if length == 0 { Ok(()) } else { Err(Refusal::TooLong(self.settings.segment)) };
        }
        let (to, mut entry) = (self.connections[connection].destination(), Entry::<N>::default());
        let inline = self.writes_inline(length)
            && entry.set_inline_write(to, remote, &self.buffers.bytes(buffer, 0)[..length]).is_ok();
        if !inline {
            entry.set_rdma(to, Rdma::Write, remote, self.buffers.range(buffer, 0, length));
        }
        io.post(&entry, slot, Tally { cargo: Cargo::Put, inline, bytes: length }, doorbell);
        Ok(())
    }

    #[cold]
    fn unreserve(&mut self, io: &mut Shared<N>, slot: Slot) {
        if let Some(Owner::Sender(request)) = io.slots.release(slot) {
            self.retire(io, request, Ok(()));
        }
    }

    #[inline(always)]
    pub fn fetch(
        &mut self,
        io: &mut Shared<N>,
        id: EndpointId,
        remote: Remote,
        fetch: Fetch,
        completion: Option<Token>,
    ) -> Result<(), Refusal> {
        self.admit(io, id, Need::rdma(Rdma::Read, true))?;
        let (buffer, doorbell) = (self.buffers.take(), self.endpoints[id].doorbell());
        let ((request, to), mut entry) = (self.start_rdma(id), Entry::<N>::default());
        let (slot, _) = io.slots.take(Request { buffer, completion, claim: Claim::Fetch, ..request });
        self.fetches[usize::from(slot)] = fetch;
        entry.set_rdma(to, Rdma::Read, remote, self.buffers.range(buffer, 0, fetch.length));
        io.post(&entry, slot, Tally::buffered(Cargo::Get, fetch.length), doorbell);
        Ok(())
    }

    #[inline(always)]
    pub fn transfer(
        &mut self,
        io: &mut Shared<N>,
        id: EndpointId,
        direction: Rdma,
        transfer: Transfer,
        completion: Option<Token>,
    ) -> Result<(), Refusal> {
        self.admit(io, id, Need::rdma(direction, false))?;
        self.post_transfer(io, id, direction, transfer, completion, self.endpoints[id].doorbell());
        Ok(())
    }

    pub fn scatter(
        &mut self,
        io: &mut Shared<N>,
        id: EndpointId,
        direction: Rdma,
        transfers: &[Transfer],
        completion: Option<Token>,
    ) -> Result<(), Refusal> {
        self.admit(io, id, Need::rdma(direction, false))?;
        let connection = self.endpoints[id].connection();
        for &transfer in transfers {
            if self.has_slot_for(io, connection) {
                self.post_transfer(io, id, direction, transfer, None, Doorbell::Later);
                continue;
            }
            let ((request, to), mut entry) = (self.start_rdma(id), Entry::<N>::default());
            entry.set_rdma(to, direction, transfer.remote, transfer.local);
            let connection = &mut self.connections[connection];
            connection
                .change_backlog(|it| it.push_overflow(io, &mut self.ledger, Waiting { entry, request }));
            connection.queue_chore(&mut io.agenda);
        }
        if self.endpoints[id].doorbell() == Doorbell::Now {
            io.ring();
        }
        self.endpoints[id].complete_after_outstanding(&mut io.agenda, id, completion, Ok(()));
        Ok(())
    }

    #[inline(always)]
    fn writes_inline(&self, length: usize) -> bool {
        Entry::<N>::INLINE_WRITE && length > 0 && self.fits_inline(length)
    }

    #[inline(always)]
    fn put_inline(&mut self, io: &mut Shared<N>, id: EndpointId, remote: Remote, data: &[u8]) {
        let doorbell = self.endpoints[id].doorbell();
        let ((request, to), mut entry) = (self.start_rdma(id), Entry::<N>::default());
        let (slot, _) = io.slots.take(request);
        entry.set_inline_write(to, remote, data).expect("the inline size is within the entry's");
        io.post(&entry, slot, Tally::inline(Cargo::Put, data.len()), doorbell);
    }

    #[inline(always)]
    fn post_transfer(
        &mut self,
        io: &mut Shared<N>,
        id: EndpointId,
        direction: Rdma,
        transfer: Transfer,
        completion: Option<Token>,
        doorbell: Doorbell,
    ) {
        let ((request, to), mut entry) = (self.start_rdma(id), Entry::<N>::default());
        let (slot, _) = io.slots.take(Request { completion, ..request });
        entry.set_rdma(to, direction, transfer.remote, transfer.local);
        io.post(&entry, slot, Tally::buffered(cargo(direction), transfer.local.length as usize), doorbell);
    }

    /// Counts an admitted RDMA. It is never tried again, so its slot need not keep the entry.
    #[inline(always)]
    fn start_rdma(&mut self, id: EndpointId) -> (Request, Destination) {
        let endpoint = &mut self.endpoints[id];
        let connection = &mut self.connections[endpoint.connection()];
        connection.window().start(Track::Rdma);
        (endpoint.start(id, Track::Rdma), connection.destination())
    }
}
