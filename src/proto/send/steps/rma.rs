//! RDMA reads and writes. They take no packet number, and a completion means that the data has moved.

use efa_io::wqe::{Destination, Payload, Rdma, Remote, Wqe};
use srd_counters::Cargo;

use super::packet::cargo;
use crate::proto::ids::{EndpointId, Token};
use crate::proto::nic::{Entry, Nic};
use crate::proto::pool::NO_BUFFER;
use crate::proto::request::{Claim, Request, Track};
use crate::proto::send::Sender;
use crate::proto::send::backlog::Waiting;
use crate::proto::send::buffers::TxBuffer;
use crate::proto::send::open::{Contents, MAX_JOINED_TRANSFER, OpenEntry};
use crate::proto::send::operation::{Fetch, Need, Refusal, Reservation, Transfer};
use crate::proto::shared::{Doorbell, Shared, Tally};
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
            && self.pace.has_rdma_lead()
            && self.writes_inline(data.len())
            && self.admits_at_once(io, id, Need::rdma(Rdma::Write, false));
        if admitted {
            self.pace.spend_rdma_lead();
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
        if self.pace.has_rdma_lead() {
            self.pace.spend_rdma_lead();
        } else if self.join_put(io, id, remote, data)? {
            return Ok(());
        }
        if self.writes_inline(data.len()) {
            self.admit(io, id, Need::rdma(Rdma::Write, false))?;
            self.put_inline(io, id, remote, data);
            return Ok(());
        }
        let reservation = self.reserve_copy(io, id, data)?;
        self.post_put(io, reservation, remote, data.len());
        Ok(())
    }

    /// Admits a put, and copies its data into the buffer that it reserves.
    #[inline(always)]
    fn reserve_copy(
        &mut self,
        io: &mut Shared<N>,
        id: EndpointId,
        data: &[u8],
    ) -> Result<Reservation, Refusal> {
        self.admit(io, id, Need::rdma(Rdma::Write, true))?;
        let buffer = self.buffers.take();
        data.copy_to(self.buffers.bytes(buffer, 0));
        Ok(self.reserve_admitted(io, id, buffer))
    }

    /// Whether two copied puts of this length fit in one entry.
    fn is_joinable_put(&self, length: usize) -> bool {
        2 * length <= self.settings.segment.into()
    }

    /// Adds a put to the open entry, or opens one with it, if it is part of a burst. Returns whether it did.
    #[inline(never)]
    fn join_put(
        &mut self,
        io: &mut Shared<N>,
        id: EndpointId,
        remote: Remote,
        data: &[u8],
    ) -> Result<bool, Refusal> {
        if !self.rdma_expects_company(io, id, 0, remote, data.len() as u32, self.is_joinable_put(data.len()))
        {
            return Ok(false);
        }
        if !self.try_join_put(id, remote, data) {
            self.seal_full(io, id);
            let reservation = self.reserve_copy(io, id, data)?;
            self.open_with_put(io, reservation, remote, data.len());
        }
        Ok(true)
    }

    fn open_with_put(&mut self, io: &mut Shared<N>, reservation: Reservation, remote: Remote, length: usize) {
        let mut open = OpenEntry::new(reservation, self.settings.segment, Contents::Bytes(remote));
        open.add_bytes(remote, length).expect("two such puts fit");
        self.open(io, open);
    }

    #[inline(always)]
    pub fn reserve_put(&mut self, io: &mut Shared<N>, id: EndpointId) -> Result<Reservation, Refusal> {
        self.admit(io, id, Need::rdma(Rdma::Write, true).joining())?;
        let buffer = self.buffers.take();
        Ok(self.reserve_admitted(io, id, buffer))
    }

    #[inline(always)]
    fn reserve_admitted(&mut self, io: &mut Shared<N>, id: EndpointId, buffer: TxBuffer) -> Reservation {
        let (request, _) = self.start_rdma(id);
        let (slot, _) = io.slots.take(Request { buffer, ..request });
        let doorbell = self.endpoints[id].doorbell();
        Reservation {
            slot,
            buffer,
            connection: request.connection,
            endpoint: id,
            header: Header::default(),
            doorbell,
        }
    }

    #[inline(always)]
    pub fn commit_put(
        &mut self,
        io: &mut Shared<N>,
        reservation: Reservation,
        remote: Remote,
        length: usize,
    ) -> Result<(), Refusal> {
        if length == 0 || length > self.settings.segment.into() {
            self.unreserve(io, reservation.slot);
            return if length == 0 { Ok(()) } else { Err(Refusal::TooLong(self.settings.segment)) };
        }
        if self.pace.has_rdma_lead() {
            self.pace.spend_rdma_lead();
        } else if self.join_packed_put(io, reservation, remote, length) {
            return Ok(());
        }
        self.post_put(io, reservation, remote, length);
        Ok(())
    }

    /// As [`Self::join_put`], for a put that the host has packed.
    #[inline(never)]
    fn join_packed_put(
        &mut self,
        io: &mut Shared<N>,
        reservation: Reservation,
        remote: Remote,
        length: usize,
    ) -> bool {
        let join = |sender: &mut Self| {
            sender.try_join_reserved(reservation, |open, buffers| {
                let Some(start) = open.add_bytes(remote, length) else { return false };
                let (data, joined) = buffers.pair(reservation.buffer, length, open.reservation().buffer);
                data.copy_to(&mut joined[start..]);
                true
            })
        };
        if !join(self) {
            if !self.rdma_expects_company(
                io,
                reservation.endpoint,
                1,
                remote,
                length as u32,
                self.is_joinable_put(length),
            ) {
                self.seal(io, reservation.connection);
                return false;
            }
            if !join(self) {
                self.seal_full(io, reservation.endpoint);
                self.open_with_put(io, reservation, remote, length);
                return true;
            }
        }
        self.unreserve(io, reservation.slot);
        true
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
        if self.pace.has_rdma_lead() {
            self.pace.spend_rdma_lead();
        } else if self.join_transfer(io, id, direction, transfer, completion)? {
            return Ok(());
        }
        self.admit(io, id, Need::rdma(direction, false))?;
        self.post_transfer(io, id, direction, transfer, completion, self.endpoints[id].doorbell());
        Ok(())
    }

    /// As [`Self::join_put`], for a zero-copy transfer.
    #[inline(never)]
    fn join_transfer(
        &mut self,
        io: &mut Shared<N>,
        id: EndpointId,
        direction: Rdma,
        transfer: Transfer,
        completion: Option<Token>,
    ) -> Result<bool, Refusal> {
        let (Transfer { local, remote }, is_joinable) =
            (transfer, transfer.local.length <= MAX_JOINED_TRANSFER);
        if is_joinable && self.try_join_transfer(id, direction, transfer, completion) {
            return Ok(true);
        }
        let continues =
            self.connections[self.endpoints[id].connection()].note_local_end(local) && is_joinable;
        if !self.rdma_expects_company(io, id, 0, remote, local.length, continues) {
            return Ok(false);
        }
        if !self.try_join_transfer(id, direction, transfer, completion) {
            self.seal_full(io, id);
            self.admit(io, id, Need::rdma(direction, false))?;
            let reservation = self.reserve_admitted(io, id, NO_BUFFER);
            let (request, _) = io.slots.get(reservation.slot).expect("a reservation holds its slot");
            (request.claim, request.zero_copy) = (Claim::Span, true);
            io.slots.lend(reservation.slot, local.key);
            let mut open =
                OpenEntry::new(reservation, 0, Contents::Span(direction, transfer, self.spans.empty_list()));
            open.add_transfer(direction, transfer, completion);
            self.open(io, open);
        }
        Ok(true)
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
            connection.change_backlog(|it| {
                it.push_overflow(
                    io,
                    &mut self.ledger,
                    Waiting { entry, request: Request { zero_copy: true, ..request } },
                )
            });
            connection.queue_chore(&mut io.agenda);
        }
        if self.endpoints[id].doorbell() == Doorbell::Now {
            io.ring();
        }
        self.endpoints[id].complete_after_outstanding(&mut io.agenda, id, completion, Ok(()));
        Ok(())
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
        let slot = io.slots.take_lent(Request { completion, zero_copy: true, ..request }, transfer.local.key);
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
