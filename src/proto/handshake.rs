//! The sender's side of the handshake, and the pings that show whether a peer lives.

use std::time::Duration;

use super::Core;
use super::address::Identity;
use super::agenda::Backoff;
use super::connection::{ConnectionId, State};
use super::fault::Cause;
use super::nic::Nic;

/// Pauses between checks that a peer which has not answered the handshake is still there.
pub(super) type HandshakeTimer = Backoff<50_000, 2_000_000>;

impl<N: Nic> Core<N> {
    /// Takes the `Accept` of `peer` for our connection `conn_sn`.
    pub(super) fn handle_accept(&mut self, peer: Identity, conn_sn: u32, generation: u16) {
        let Some(&id) = self.peers.get(&peer) else { return };
        let connection = &mut self.connections[id as usize];
        if connection.conn_sn == conn_sn && connection.state == State::Open && !connection.is_accepted() {
            connection.next = connection.next.with_generation(generation);
            connection.handshake.stop(&mut self.shared.agenda);
            self.reopen(id);
        }
    }

    /// Notes that RDMA waits for the handshake.
    pub(super) fn await_handshake(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id as usize];
        if connection.is_accepted() || connection.handshake.is_running() {
            return;
        }
        let now = self.shared.nic.now();
        connection.awaited_since.get_or_insert(now);
        connection.handshake.start(&mut self.shared.agenda, || now);
        self.tend_now(id);
    }

    /// The handshake is still unanswered: asks again, which also shows whether the peer lives.
    pub(super) fn handle_handshake_timer(&mut self, id: ConnectionId, now: Duration) {
        let connection = &mut self.connections[id as usize];
        connection.handshake.expire();
        if connection.awaited_since.is_some_and(|since| now - since >= self.settings.connect_timeout) {
            return self.fail_connection(id, Cause::ConnectTimeout);
        }
        if !connection.sleepers.is_empty() {
            connection.handshake.start(&mut self.shared.agenda, || now);
        }
        self.ping(id);
    }

    /// Makes sure that a packet goes to the peer, so that its loss shows.
    pub(super) fn ping(&mut self, id: ConnectionId) {
        self.connections[id as usize].owes_noop = true;
        self.tend_now(id);
    }

    /// Pings every peer, at most once a second. UCP's keepalive stops at the first endpoint that
    /// refuses its message, and so would miss the death of the others.
    pub fn check_all(&mut self) {
        let now = self.shared.nic.now();
        if now >= self.next_check {
            self.next_check = now + Duration::from_secs(1);
            self.peers.values().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.ping(id));
        }
    }
}
