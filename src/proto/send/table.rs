//! The endpoints and the connections, by id.

use std::collections::hash_map::Entry;
use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;
use slab::Slab;

use super::connection::Connection;
use super::endpoint::Endpoint;
use crate::proto::address::{Address, Gid, Identity};
use crate::proto::agenda::Chore;
use crate::proto::ids::{ConnectionId, EndpointId};
use crate::proto::nic::Nic;
use crate::proto::settings::Settings;
use crate::proto::shared::Shared;

#[derive(Default)]
pub struct Endpoints(Slab<Endpoint>);

impl Endpoints {
    #[inline(always)]
    pub fn get(&self, id: EndpointId) -> Option<&Endpoint> {
        self.0.get(id.index())
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: EndpointId) -> Option<&mut Endpoint> {
        self.0.get_mut(id.index())
    }

    #[cfg(test)]
    pub fn ids(&self) -> Vec<EndpointId> {
        self.0.iter().map(|(index, _)| EndpointId(index as u32)).collect()
    }

    pub fn insert<N: Nic>(&mut self, connection: &mut Connection<N>, context: usize) -> EndpointId {
        let id = EndpointId(self.0.vacant_key() as u32);
        self.0.insert(Endpoint::new(connection.id(), connection.add_endpoint(id), context));
        id
    }

    pub fn remove<N: Nic>(&mut self, id: EndpointId, connection: &mut Connection<N>) -> Endpoint {
        let endpoint = self.0.remove(id.index());
        if let Some(moved) = connection.remove_endpoint(endpoint.position()) {
            self[moved].move_to(endpoint.position());
        }
        endpoint
    }
}

impl Index<EndpointId> for Endpoints {
    type Output = Endpoint;

    #[inline(always)]
    fn index(&self, id: EndpointId) -> &Endpoint {
        &self.0[id.index()]
    }
}

impl IndexMut<EndpointId> for Endpoints {
    #[inline(always)]
    fn index_mut(&mut self, id: EndpointId) -> &mut Endpoint {
        &mut self.0[id.index()]
    }
}

pub struct Connections<N: Nic> {
    all: Slab<Connection<N>>,
    /// Those that have not ended, oldest first. A queue pair number can have had several owners.
    by_queue_pair: FxHashMap<(Gid, u16), Vec<ConnectionId>>,
    /// The same by `conn_sn`.
    by_number: FxHashMap<u32, ConnectionId>,
    next_conn_sn: u32,
}

impl<N: Nic> Connections<N> {
    pub fn new() -> Self {
        Self {
            all: Slab::new(),
            by_queue_pair: FxHashMap::default(),
            by_number: FxHashMap::default(),
            next_conn_sn: 0,
        }
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.all.len()
    }

    #[inline(always)]
    pub fn get(&self, id: ConnectionId) -> Option<&Connection<N>> {
        self.all.get(id as usize)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: ConnectionId) -> Option<&mut Connection<N>> {
        self.all.get_mut(id as usize)
    }

    #[inline(always)]
    pub fn find_by_number(&self, conn_sn: u32) -> Option<ConnectionId> {
        self.by_number.get(&conn_sn).copied()
    }

    /// Those to any owner of the queue pair number of `peer`, oldest first.
    pub fn siblings(&self, peer: &Identity) -> &[ConnectionId] {
        self.by_queue_pair.get(&(peer.gid, peer.qp)).map_or(&[], Vec::as_slice)
    }

    /// Those that have not ended.
    pub fn open(&self) -> Vec<ConnectionId> {
        self.by_number.values().copied().collect()
    }

    /// The connection to `peer`, made if there is none.
    pub fn connect(
        &mut self,
        io: &mut Shared<N>,
        settings: &Settings,
        peer: &Address,
        handle: N::Handle,
    ) -> &mut Connection<N> {
        let known =
            self.siblings(&peer.identity).iter().copied().find(|&id| self[id].peer() == peer.identity);
        let id = known.unwrap_or_else(|| {
            let id = self.all.vacant_key() as ConnectionId;
            // A device that ignores qkeys gives this peer what is still being sent to an earlier owner.
            let earlier = self.siblings(&peer.identity).iter().map(|&id| self[id].generation());
            let taken = earlier.max().unwrap_or(0);
            let mut connection = Connection::new(id, self.next_conn_sn, taken, settings, peer, handle);
            connection.queue_chore(&mut io.agenda);
            self.all.insert(connection);
            self.by_queue_pair.entry((peer.identity.gid, peer.identity.qp)).or_default().push(id);
            self.by_number.insert(self.next_conn_sn, id);
            self.next_conn_sn = self.next_conn_sn.wrapping_add(1);
            io.counters.connections.add(1);
            id
        });
        &mut self[id]
    }

    /// A later endpoint to the peer starts a new connection.
    pub fn end(&mut self, io: &mut Shared<N>, id: ConnectionId) {
        if !self[id].end(&mut io.agenda) {
            return;
        }
        self.by_number.remove(&self[id].conn_sn());
        if let Entry::Occupied(mut siblings) =
            self.by_queue_pair.entry((self[id].peer().gid, self[id].peer().qp))
        {
            siblings.get_mut().retain(|&other| other != id);
            if siblings.get().is_empty() {
                siblings.remove();
            }
        }
    }

    /// Frees a connection that has no endpoints and no requests.
    pub fn remove(&mut self, io: &mut Shared<N>, id: ConnectionId) {
        self.end(io, id);
        if self.all.remove(id as usize).take_chore() {
            io.agenda.withdraw_chore(Chore::Connection(id));
        }
        io.counters.connections.add(-1);
    }

    pub fn iter(&self) -> impl Iterator<Item = &Connection<N>> {
        self.all.iter().map(|(_, connection)| connection)
    }
}

impl<N: Nic> Index<ConnectionId> for Connections<N> {
    type Output = Connection<N>;

    #[inline(always)]
    fn index(&self, id: ConnectionId) -> &Connection<N> {
        &self.all[id as usize]
    }
}

impl<N: Nic> IndexMut<ConnectionId> for Connections<N> {
    #[inline(always)]
    fn index_mut(&mut self, id: ConnectionId) -> &mut Connection<N> {
        &mut self.all[id as usize]
    }
}
