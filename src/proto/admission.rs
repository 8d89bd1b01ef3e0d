//! Decides whether an operation may start, before anything is allocated, copied or packed.

use super::connection::{Connection, Gate};
use super::endpoint::{EndpointId, Flags};
use super::fault::Error;
use super::nic::Nic;
use super::{Core, Settings};

/// Why an operation did not start. It has had no effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// Try again, or add a pending request.
    NoResource,
    /// The endpoint has failed.
    Failed(Error),
    /// The message is longer than this many bytes, which is all that both sides take.
    TooLong(u16),
    /// This RDMA does not work between the two devices.
    Unsupported,
}

/// What an operation takes besides a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Need {
    /// What the connection must be open for.
    pub gate: Gate,
    pub buffer: bool,
}

impl Need {
    /// The least that any operation takes.
    pub const ANY: Self = Self { gate: Gate::empty(), buffer: false };
    /// A packet that fits its entry whether or not it has an introduction.
    pub const NOOP: Self = Self { gate: Gate::SEND, ..Self::ANY };
    /// Any other packet.
    pub const PACKET: Self = Self { buffer: true, ..Self::NOOP };
}

/// What a refused operation waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wait {
    /// The completion of its endpoint's earlier operations.
    Fence,
    /// The handshake, the window, a receiver that was not ready, or the rest of a scatter-gather list.
    Peer,
    /// A completion on its connection, which has its share of the slots.
    Share,
    /// A completion anywhere: for a slot, a buffer or the interface's fence.
    Interface,
}

/// Free slots above which no connection can be over its share, and no pending request is short.
pub(super) fn reserve(settings: &Settings) -> usize {
    let depth = usize::from(settings.send_depth);
    if settings.finite_retry { depth / 4 } else { depth * 2 / 3 }
}

impl<N: Nic> Core<N> {
    /// Admits an operation on an endpoint that may be unknown to the core, if that is plain to see.
    #[inline(always)]
    pub(super) fn admits_at_once(&self, id: EndpointId, need: Need) -> bool {
        self.has_ample_room(id, need, |flags| flags.is_empty())
    }

    #[inline(always)]
    fn has_ample_room(&self, id: EndpointId, need: Need, allowed: impl Fn(Flags) -> bool) -> bool {
        if self.shared.slots.free() <= self.reserve || (need.buffer && !self.tx.has_free()) {
            return false;
        }
        let Some(endpoint) = self.endpoints.get(id.index()) else { return false };
        let Some(connection) = self.connections.get(endpoint.connection as usize) else { return false };
        allowed(endpoint.flags) && connection.is_open_for(need.gate)
    }

    /// Admits an operation. The caller must then start it.
    #[inline(always)]
    pub(super) fn admit(&mut self, id: EndpointId, need: Need) -> Result<(), Refusal> {
        if self.admits_at_once(id, need) { Ok(()) } else { self.admit_fully(id, need) }
    }

    #[inline(never)]
    fn admit_fully(&mut self, id: EndpointId, need: Need) -> Result<(), Refusal> {
        // An RDMA has no order among messages, so in its endpoint's turn it needs no more care.
        if need.gate != Gate::SEND
            && self.has_ample_room(id, need, |flags| flags - Flags::PENDING == Flags::DISPATCHING)
        {
            return Ok(());
        }
        let endpoint = &self.endpoints[id.index()];
        endpoint.status().map_err(Refusal::Failed)?;
        let (flags, connection) = (endpoint.flags, endpoint.connection);
        if !self.connections[connection as usize].capabilities.contains(need.gate.capabilities()) {
            return Err(Refusal::Unsupported);
        }
        if flags.would_overtake() {
            return Err(Refusal::NoResource);
        }
        self.leave_bundle(id);
        if let Some(wait) = self.obstacle(id, need, flags.contains(Flags::DISPATCHING)) {
            self.endpoints[id.index()].wants = need;
            if wait == Wait::Peer && need.gate != Gate::SEND {
                self.await_handshake(connection);
            }
            return Err(Refusal::NoResource);
        }
        Ok(())
    }

    /// What stands in the way of an operation, other than the endpoint's own pending requests.
    pub(super) fn obstacle(&mut self, id: EndpointId, need: Need, has_turn: bool) -> Option<Wait> {
        let endpoint = &self.endpoints[id.index()];
        let connection = &self.connections[endpoint.connection as usize];
        // The last quarter of the slots is left to pending requests while any wait for some.
        let kept = if has_turn || self.runnable.is_empty() { 0 } else { self.shared.slots.depth() / 4 };
        if endpoint.flags.contains(Flags::FENCED) {
            Some(Wait::Fence)
        } else if !connection.allows(need.gate) {
            Some(Wait::Peer)
        } else if self.shared.slots.free() <= kept {
            Some(Wait::Interface)
        } else if self.has_its_share(connection) {
            Some(Wait::Share)
        } else if self.fence_holds() || (need.buffer && !self.tx.ensure_free(&mut self.shared.nic)) {
            Some(Wait::Interface)
        } else {
            None
        }
    }

    /// A request cannot be taken back from the device, so a peer that is dead, or not ready on a
    /// device that retries forever, keeps its slots. Each share shrinks with the free slots, which
    /// leaves some for the others.
    pub(super) fn has_its_share(&self, connection: &Connection<N>) -> bool {
        let (held, free) = (connection.in_device(), self.shared.slots.free());
        if self.settings.finite_retry {
            self.connections.len() > 1 && held >= 4 * free
        } else {
            2 * held >= free
        }
    }
}
