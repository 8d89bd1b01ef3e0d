//! Packets that a receiver was not ready for. They wait in their connection, holding no slot.

use efa_io::wqe::Wqe;

use super::agenda::Backoff;
use super::connection::{ConnectionId, State};
use super::endpoint::Parting;
use super::nic::Nic;
use super::request::{Flags, Posted};
use super::wire::{Header, Kind};
use super::{Core, Entry};

/// Pauses before a packet is tried again on a receiver that was not ready.
pub(super) type RetryTimer = Backoff<50, 20_000>;

impl<N: Nic> Core<N> {
    /// Keeps a packet that the receiver was not ready for, or drops it if the connection has failed.
    pub(super) fn park(&mut self, mut packet: Posted<Entry<N>>, back_off: bool) {
        let id = packet.request.connection;
        let connection = &self.connections[id as usize];
        let closes = Header(packet.entry.immediate()).kind() == Some(Kind::Close);
        if connection.state == State::Ended && !closes {
            return self.retire(&mut packet.request, Ok(()));
        }
        if packet.request.flags.contains(Flags::ABANDONED) && !packet.request.flags.contains(Flags::ORPHAN) {
            self.orphan(&mut packet.request, Parting::Cancel);
        }
        if packet.request.flags.contains(Flags::ORPHAN) {
            self.let_go_of_memory(&mut packet);
        }
        let connection = &mut self.connections[id as usize];
        connection.parked.push_back(packet);
        connection.update_gate();
        connection.watched = true;
        self.parked += 1;
        if back_off {
            connection.allowance = 0;
            if !connection.retry.is_running() {
                connection.retry.start(&mut self.shared.agenda, || self.shared.nic.now());
            }
        } else {
            connection.allowance += 1;
            self.tend_later(id);
        }
        // The slot that came back may be all that its RDMA was waiting for.
        if !self.connections[id as usize].overflow.is_empty() {
            self.tend_later(id);
        }
        self.make_runnable(id);
    }

    /// Tries one parked packet. Each success then releases two more.
    pub(super) fn handle_retry_timer(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id as usize];
        connection.retry.expire();
        connection.allowance = connection.allowance.max(1);
        self.tend_later(id);
    }

    /// Sends the parked packets that may go now. Returns false if that needs more slots.
    pub(super) fn repost(&mut self, id: ConnectionId) -> bool {
        while let connection = &mut self.connections[id as usize]
            && connection.allowance > 0
            && self.shared.slots.free() > 0
            && let Some(packet) = connection.parked.pop_front()
        {
            connection.allowance -= 1;
            self.parked -= 1;
            self.shared.counters.retries.add(1);
            self.post_packet(&packet, true);
        }
        self.shared.ring();
        let connection = &mut self.connections[id as usize];
        if !connection.parked.is_empty() {
            return connection.allowance == 0;
        }
        connection.allowance = 0;
        connection.retry.stop(&mut self.shared.agenda);
        self.reopen(id);
        true
    }
}
