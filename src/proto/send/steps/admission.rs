//! Decides whether an operation may start, before anything is allocated, copied or packed.

use crate::proto::ids::EndpointId;
use crate::proto::nic::Nic;
use crate::proto::send::Sender;
use crate::proto::send::endpoint::Endpoint;
use crate::proto::send::operation::{Gate, Need, Refusal, Wait};
use crate::proto::shared::Shared;

impl<N: Nic> Sender<N> {
    /// Admits an operation on an endpoint that may be unknown to the core, if that is plain to see.
    #[inline(always)]
    pub(super) fn admits_at_once(&self, io: &Shared<N>, id: EndpointId, need: Need) -> bool {
        self.has_ample_room(io, id, need, Endpoint::is_clear)
    }

    #[inline(always)]
    fn has_ample_room(
        &self,
        io: &Shared<N>,
        id: EndpointId,
        need: Need,
        is_clear: impl Fn(&Endpoint) -> bool,
    ) -> bool {
        if !self.shares.is_ample(io.slots.free()) || (need.buffer && !self.buffers.has_free()) {
            return false;
        }
        let Some(endpoint) = self.endpoints.get(id) else { return false };
        let Some(connection) = self.connections.get(endpoint.connection()) else { return false };
        is_clear(endpoint) && connection.is_open_for(need.gate)
    }

    /// Admits an operation. The caller must then start it.
    #[inline(always)]
    pub(super) fn admit(&mut self, io: &mut Shared<N>, id: EndpointId, need: Need) -> Result<(), Refusal> {
        if self.admits_at_once(io, id, need) { Ok(()) } else { self.admit_fully(io, id, need) }
    }

    #[inline(never)]
    fn admit_fully(&mut self, io: &mut Shared<N>, id: EndpointId, need: Need) -> Result<(), Refusal> {
        if self.has_ample_room(io, id, need, Endpoint::is_clear_in_turn) {
            return Ok(());
        }
        let connection = self.endpoints[id].connection();
        self.note_use(io, connection);
        let endpoint = &self.endpoints[id];
        endpoint.status().map_err(Refusal::Failed)?;
        if !self.connections[connection].supports(need.gate) {
            return Err(Refusal::Unsupported);
        }
        if endpoint.has_failed() || endpoint.would_overtake() {
            return Err(Refusal::NoResource);
        }
        let has_turn = endpoint.has_turn();
        if !need.may_join {
            self.seal(io, connection);
        }
        let Some(wait) = self.obstacle(io, id, need, has_turn) else { return Ok(()) };
        self.endpoints[id].note_refusal(need);
        if wait == Wait::Peer && need.awaits_handshake() {
            self.await_handshake(io, connection);
        }
        Err(Refusal::NoResource)
    }

    /// What stands in the way of an operation, other than the endpoint's own pending requests.
    pub(super) fn obstacle(
        &mut self,
        io: &mut Shared<N>,
        id: EndpointId,
        need: Need,
        has_turn: bool,
    ) -> Option<Wait> {
        let (endpoint, free) = (&self.endpoints[id], io.slots.free());
        let connection = &self.connections[endpoint.connection()];
        let held = connection.in_device();
        // When slots are short, those that come free go to whoever has waited.
        let kept =
            if has_turn || self.scheduler.first().is_none() { 0 } else { self.shares.kept_for_pending() };
        let jumps_line = !has_turn && connection.line().has_waiters() && !self.shares.is_ample(free);
        // The peer carries out an atomic only after all earlier packets, which is all that a fence asks.
        let keeps_order = need.gate.contains(Gate::ATOMIC) && !connection.has_rdma();
        if endpoint.is_fenced() && !keeps_order {
            Some(Wait::Fence)
        } else if !connection.allows(need.gate) {
            Some(Wait::Peer)
        } else if jumps_line || self.shares.is_used_up(held, free) {
            Some(Wait::Share)
        } else if free <= kept || self.fence_holds(io) {
            Some(Wait::Interface)
        } else if need.buffer && !self.buffers.ensure_free(io, held) {
            Some(if held > 0 { Wait::Share } else { Wait::Interface })
        } else {
            None
        }
    }

    /// Whether an interface fence still holds, lifting it if not.
    fn fence_holds(&mut self, io: &Shared<N>) -> bool {
        if self.shares.is_fenced() && !self.has_unflushed(io) {
            self.shares.set_fenced(false);
        }
        self.shares.is_fenced()
    }

    pub(super) fn has_unflushed(&self, io: &Shared<N>) -> bool {
        self.ledger.unflushed(io.slots.requests()) > 0
    }
}
