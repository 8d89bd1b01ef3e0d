//! Recomputes each count and flag that the core caches.

use crate::proto::admission::Need;
use crate::proto::connection::Gate;
use crate::proto::endpoint::Flags;
use crate::proto::request::{Flags as RequestFlags, Request};
use crate::proto::{Core, EndpointId, Nic};

impl<N: Nic> Core<N> {
    pub(super) fn assert_consistent(&mut self) {
        let waiting = || self.connections.iter().flat_map(|(_, it)| it.parked.iter().chain(&it.overflow));
        let posted = self.shared.slots.checked_requests().into_iter();
        let requests: Vec<Request> = posted.chain(waiting().map(|it| it.request)).collect();
        let count = |test: &dyn Fn(&Request) -> bool| requests.iter().filter(|it| test(it)).count();
        assert_eq!(self.parked, waiting().count());
        assert_eq!(self.shared.slots.requests() + self.parked, requests.len());
        assert_eq!(self.background, count(&|it| it.flags.contains(RequestFlags::BACKGROUND)));
        for (id, connection) in &self.connections {
            let own = count(&|it| it.connection as usize == id);
            assert_eq!(usize::from(connection.outstanding.iter().sum::<u16>()), own);
            assert_eq!(connection.scheduled, self.runnable.contains(&(id as u32)));
            assert!(connection.sleepers.is_empty() || connection.watched);
        }
        let backlogged = |flags: Flags| flags & (Flags::PENDING | Flags::FAILED) == Flags::PENDING;
        assert_eq!(self.backlogged, self.endpoints.iter().filter(|(_, it)| backlogged(it.flags)).count());
        let ids: Vec<_> = self.endpoints.iter().map(|(index, _)| EndpointId(index as u32)).collect();
        for &id in &ids {
            let endpoint = &self.endpoints[id.index()];
            assert_eq!(endpoint.outstanding as usize, count(&|it| it.belongs_to(id)));
            assert_eq!(
                endpoint.events as usize,
                self.shared.agenda.events().iter().filter(|it| it.endpoint() == Some(id)).count()
            );
        }
        self.shared.agenda.assert_consistent();
        for id in ids {
            for gate in [Gate::SEND, Gate::READ, Gate::WRITE] {
                let need = Need { gate, buffer: true };
                assert!(!self.admits_at_once(id, need) || self.obstacle(id, need, false).is_none());
            }
        }
    }
}
