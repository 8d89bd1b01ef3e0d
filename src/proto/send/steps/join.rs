//! Decides whether an operation joins others in one entry, and adds it there.

use efa_io::wqe::{Payload, Rdma, Remote};

use crate::proto::ids::{EndpointId, Token};
use crate::proto::nic::Nic;
use crate::proto::send::Sender;
use crate::proto::send::buffers::TxPool;
use crate::proto::send::endpoint::Endpoint;
use crate::proto::send::open::OpenEntry;
use crate::proto::send::operation::{Reservation, Transfer};
use crate::proto::send::pace::{Pace, Rate};
use crate::proto::send::table::{Connections, Endpoints};
use crate::proto::shared::Shared;
use crate::proto::slots::{Owner, Slot};

/// Most entries that are open at once.
const MAX_OPEN: usize = 256;

impl<N: Nic> Sender<N> {
    /// The endpoint's open entry, if it has one and nothing is in the way. The endpoint may be unknown.
    #[inline(always)]
    fn joinable<'a>(
        endpoints: &'a mut Endpoints,
        connections: &'a mut Connections<N>,
        pace: &Pace,
        id: EndpointId,
    ) -> Option<(&'a mut Endpoint, &'a mut OpenEntry)> {
        let endpoint = pace.has_credit().then(|| endpoints.get_mut(id))??;
        let open = connections.get_mut(endpoint.connection())?.open_entry()?;
        (open.endpoint() == id && (endpoint.is_clear() || endpoint.is_clear_in_turn()))
            .then_some((endpoint, open))
    }

    #[inline(always)]
    pub fn is_in_burst(&self) -> bool {
        self.pace.is_in_burst()
    }

    /// Whether a put to `remote` would continue the open entry, and be admitted even if it did not fit.
    #[inline(always)]
    pub fn continues_put(&mut self, io: &mut Shared<N>, id: EndpointId, remote: Remote) -> bool {
        Self::joinable(&mut self.endpoints, &mut self.connections, &self.pace, id)
            .is_some_and(|(_, open)| open.takes_bytes_at(remote))
            && self.shares.is_ample(io.slots.free())
            && self.buffers.has_free()
    }

    /// Has `add` put an operation into that entry.
    #[inline(always)]
    pub(super) fn try_join(
        &mut self,
        id: EndpointId,
        add: impl FnOnce(&mut OpenEntry, &mut TxPool<N::Buffer>) -> bool,
    ) -> bool {
        let Some((endpoint, open)) =
            Self::joinable(&mut self.endpoints, &mut self.connections, &self.pace, id)
        else {
            return false;
        };
        let joins = add(open, &mut self.buffers);
        if joins {
            endpoint.spend();
            self.pace.spend_credit();
        }
        joins
    }

    /// The same for an operation that has been admitted and has its reservation.
    pub(super) fn try_join_reserved(
        &mut self,
        reservation: Reservation,
        add: impl FnOnce(&mut OpenEntry, &mut TxPool<N::Buffer>) -> bool,
    ) -> bool {
        let open = self.connections[reservation.connection].open_entry();
        let open = open.filter(|open| open.endpoint() == reservation.endpoint && self.pace.has_credit());
        let joins = open.is_some_and(|open| add(open, &mut self.buffers));
        if joins {
            self.pace.spend_credit();
        }
        joins
    }

    /// Gives back the slot and the buffer of a reservation that is not needed after all.
    #[inline(never)]
    pub(super) fn unreserve(&mut self, io: &mut Shared<N>, slot: Slot) {
        if let Some(Owner::Sender(request)) = io.slots.release(slot) {
            self.retire(io, request, Ok(()));
        }
    }

    #[inline(always)]
    pub fn try_join_message(
        &mut self,
        id: EndpointId,
        handler: u8,
        payload: &(impl Payload + ?Sized),
    ) -> bool {
        self.try_join(
            id,
            #[inline(always)]
            |open, buffers| {
                let Some(buffer) = buffers.get(open.reservation().buffer) else { return false };
                open.add_message(buffer, handler, payload)
            },
        )
    }

    #[inline(always)]
    pub fn try_join_put(&mut self, id: EndpointId, remote: Remote, data: &[u8]) -> bool {
        !data.is_empty()
            && self.try_join(
                id,
                #[inline(always)]
                |open, buffers| {
                    let Some(start) = open.add_bytes(remote, data.len()) else { return false };
                    data.copy_to(&mut buffers.bytes(open.reservation().buffer, 0)[start..]);
                    true
                },
            )
    }

    #[inline(always)]
    pub(super) fn try_join_transfer(
        &mut self,
        id: EndpointId,
        direction: Rdma,
        transfer: Transfer,
        completion: Option<Token>,
    ) -> bool {
        self.try_join(
            id,
            #[inline(always)]
            |open, _| open.add_transfer(direction, transfer, completion),
        )
    }

    /// Whether a short message should wait for company. `reserved` is how many slots it has already.
    pub(super) fn message_expects_company(
        &mut self,
        io: &mut Shared<N>,
        id: EndpointId,
        reserved: usize,
    ) -> bool {
        if self.pace.has_lead() && !self.endpoints[id].has_turn() {
            self.pace.spend_lead();
            return false;
        }
        self.expects_company(io, id, reserved, true)
    }

    /// The same for an RDMA, which can be expected to be continued if it continues the one before.
    pub(super) fn rdma_expects_company(
        &mut self,
        io: &mut Shared<N>,
        id: EndpointId,
        reserved: usize,
        remote: Remote,
        length: u32,
        is_joinable: bool,
    ) -> bool {
        let continues = self.connections[self.endpoints[id].connection()].note_remote_end(remote, length);
        let is_busy = self.pace.suggests_burst(io.slots.depth() - io.slots.free() - reserved);
        let expects = continues
            && is_joinable
            && self.pace.is_enabled()
            && self.expects_company(io, id, reserved, is_busy);
        self.pace.note_rdma(expects);
        expects
    }

    fn expects_company(
        &mut self,
        io: &mut Shared<N>,
        id: EndpointId,
        reserved: usize,
        is_busy: bool,
    ) -> bool {
        let endpoint = &self.endpoints[id];
        let connection = &mut self.connections[endpoint.connection()];
        if endpoint.has_turn() {
            self.pace.grant_turn();
            return endpoint.has_pending() || connection.open_entry().is_some();
        }
        // The first entry to each peer is no part of a burst, however many peers there are.
        if !(is_busy && endpoint.is_clear() && self.pace.is_enabled() && connection.in_device() > reserved) {
            return false;
        }
        match self.pace.look(io) {
            Rate::Slow => {
                self.seal_all(io);
                return false;
            }
            Rate::Starving => self.seal_oldest(io),
            Rate::Burst => {}
        }
        true
    }

    /// Makes `open` the open entry of its connection, which has none.
    pub(super) fn open(&mut self, io: &mut Shared<N>, open: OpenEntry) {
        if self.open_entries.len() == MAX_OPEN {
            self.seal_oldest(io);
        }
        let connection = open.reservation().connection;
        self.connections[connection].set_open_entry(open);
        self.open_entries.push_back(connection);
        io.agenda.wake();
    }

    /// Posts the endpoint's open entry, which an operation of a burst could not join.
    pub(super) fn seal_full(&mut self, io: &mut Shared<N>, id: EndpointId) {
        if self.seal(io, self.endpoints[id].connection()) {
            self.pace.note_full_entry();
        }
    }
}
