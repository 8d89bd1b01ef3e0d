//! What tests may see of the sender, and the check of all that it caches.

use efa_io::wqe::Rdma;

use crate::proto::ids::EndpointId;
use crate::proto::nic::Nic;
use crate::proto::pool::NO_BUFFER;
use crate::proto::request::{Claim, Request};
use crate::proto::send::Sender;
use crate::proto::send::operation::Need;
use crate::proto::shared::Shared;
use crate::proto::wire::SEND_HEADROOM;

impl<N: Nic> Sender<N> {
    pub fn endpoint_ids(&self) -> Vec<EndpointId> {
        self.endpoints.ids()
    }

    /// The endpoint whose pending request runs, and whether that has started an operation.
    pub fn turn(&self) -> Option<(EndpointId, bool)> {
        self.endpoints
            .get(self.scheduler.turn())
            .map(|endpoint| (self.scheduler.turn(), endpoint.has_spent()))
    }

    pub fn has_open_entries(&self) -> bool {
        !self.open_entries.is_empty()
    }

    /// A buffer as the device sees it.
    pub fn whole_buffer(&mut self, index: u32) -> &mut [u8] {
        self.buffers.bytes(index, SEND_HEADROOM)
    }

    /// Recomputes each count and flag, and checks the fast admission against the full one.
    pub fn assert_consistent(&mut self, io: &mut Shared<N>) {
        let mut requests = io.slots.checked_requests();
        let in_slots = requests.len();
        requests.extend(self.connections.iter().flat_map(|connection| connection.backlog().requests()));
        let lenders = requests[in_slots..].iter().filter(|request| request.zero_copy);
        assert_eq!(self.ledger.waiting_keys().count(), lenders.count());
        let count = |test: &dyn Fn(&Request) -> bool| requests.iter().filter(|request| test(request)).count();
        let atomics: Vec<_> =
            self.connections.iter().flat_map(|it| it.awaited_atomics()).map(|it| it.endpoint).collect();
        assert_eq!(
            self.ledger.unflushed(in_slots),
            count(&|it| it.claim != Claim::Unclaimed) + atomics.len()
        );
        let unpacking = self.buffers.in_use() - count(&|it| it.buffer != NO_BUFFER);
        assert!(unpacking <= io.agenda.callers().len(), "a send buffer has leaked");
        assert!(self.spans.slots().all(|slot| io.slots.get(slot).is_some_and(|it| it.0.zero_copy)));
        for id in self.connections.iter().map(|it| it.id()).collect::<Vec<_>>() {
            assert_eq!(self.connections[id].open_entry().is_some(), self.open_entries.contains(&id));
        }
        assert_eq!(io.counters.connections.get(), self.connections.len() as u64);
        assert!(io.agenda.has_work() || !(self.has_runnable() || self.has_open_entries()));
        for connection in self.connections.iter() {
            connection.assert_consistent(&io.agenda, count(&|it| it.connection == connection.id()));
            assert_eq!(connection.line().is_scheduled(), self.scheduler.is_runnable(connection.id()));
        }

        let (mut backlog, mut backlogged) = (requests.len() - in_slots, 0);
        for id in self.endpoint_ids() {
            let endpoint = &self.endpoints[id];
            let connection = &self.connections[endpoint.connection()];
            assert_eq!(connection.endpoints()[endpoint.position() as usize], id);
            let operations = count(&|it| it.belongs_to(id)) + atomics.iter().filter(|&&it| it == id).count();
            backlog += endpoint.assert_consistent(id, operations, &io.agenda, connection.line());
            backlogged += usize::from(endpoint.is_backlogged());
            for need in [
                Need::NOOP,
                Need::ATOMIC,
                Need::PACKET,
                Need::rdma(Rdma::Read, true),
                Need::rdma(Rdma::Write, false),
            ] {
                assert!(!self.admits_at_once(io, id, need) || self.obstacle(io, id, need, false).is_none());
            }
        }
        assert_eq!((io.counters.backlog.get() as usize, self.scheduler.backlogged()), (backlog, backlogged));
    }
}
