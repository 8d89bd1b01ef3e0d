//! What a connection sends by itself: its backlog, its handshake, its pings and its `Close`.

use std::time::Duration;

use efa_io::wqe::{Data, Operation, Rdma, Wqe};
use srd_counters::Cargo;

use super::packet::post_built;
use crate::proto::fault::Cause;
use crate::proto::ids::ConnectionId;
use crate::proto::nic::Nic;
use crate::proto::send::Sender;
use crate::proto::send::connection::Phase;
use crate::proto::shared::{Doorbell, Shared};
use crate::proto::wire::{Kind, News};

/// The least time between two checks on all peers.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

impl<N: Nic> Sender<N> {
    /// Does a connection's chore from the agenda. Returns false if it is back there, for want of slots.
    pub fn run_chore(&mut self, io: &mut Shared<N>, id: ConnectionId) -> bool {
        self.connections[id].take_chore();
        self.send_owed(io, id)
    }

    /// Sends what the connection owes, and frees it when it is done with. Returns false if the
    /// rest has become a chore.
    pub(super) fn send_owed(&mut self, io: &mut Shared<N>, id: ConnectionId) -> bool {
        let finished = self.post_overflow(io, id) && self.post_packets(io, id);
        if !finished {
            self.connections[id].queue_chore(&mut io.agenda);
        }
        finished
    }

    /// Whether one more transfer of a list may take a slot.
    #[inline(always)]
    pub(super) fn has_slot_for(&self, io: &Shared<N>, id: ConnectionId) -> bool {
        self.shares.is_ample(io.slots.free()) || (io.slots.free() > 0 && !self.has_its_share(io, id))
    }

    pub(super) fn has_its_share(&self, io: &Shared<N>, id: ConnectionId) -> bool {
        self.shares.is_used_up(self.connections[id].in_device(), io.slots.free(), self.connections.len())
    }

    fn post_overflow(&mut self, io: &mut Shared<N>, id: ConnectionId) -> bool {
        if self.connections[id].backlog().overflow().is_none() {
            return true;
        }
        while self.has_slot_for(io, id)
            && let Some(transfer) =
                self.connections[id].change_backlog(|it| it.pop_overflow(io, &mut self.ledger))
        {
            let (_, Operation::Rdma(direction, _), Data::Buffers([local])) = transfer.entry.decode() else {
                unreachable!("a list has only zero-copy transfers")
            };
            post_built(io, &transfer, cargo(direction), local.length as usize, Doorbell::Later);
        }
        io.ring();
        let connection = &mut self.connections[id];
        if connection.backlog().overflow().is_some() {
            return io.slots.free() > 0;
        }
        self.scheduler.wake_sleepers(io, connection);
        true
    }

    fn post_packets(&mut self, io: &mut Shared<N>, id: ConnectionId) -> bool {
        let connection = &mut self.connections[id];
        let owes_noop = connection.owes_noop();
        if connection.backlog().has_parked() {
            return self.repost(io, id);
        }
        let kind = match (connection.endpoints().is_empty(), connection.phase()) {
            (false, _) if owes_noop => Kind::Noop,
            (false, _) => return true,
            (true, _) if connection.in_device() > 0 => return true,
            (true, Phase::Introduced | Phase::Accepted) => Kind::Close,
            (true, Phase::Unused | Phase::Ended) => {
                self.scheduler.forget_connection(connection);
                self.connections.remove(io, id);
                return true;
            }
        };
        if io.slots.free() == 0 {
            return false;
        }
        let (header, track) = connection.number_control_packet();
        let request = self.ledger.control_request(id, track);
        self.post_empty(io, request, header.with(kind, 0), Doorbell::Now);
        if kind == Kind::Close {
            self.connections.end(io, id);
        }
        true
    }

    /// Sends the parked packets that may go now.
    fn repost(&mut self, io: &mut Shared<N>, id: ConnectionId) -> bool {
        let connection = &mut self.connections[id];
        while connection.backlog().may_retry()
            && io.slots.free() > 0
            && let Some(packet) = connection.change_backlog(|backlog| backlog.unpark(io, &mut self.ledger))
        {
            io.counters.retries.add(1);
            post_built(io, &packet, Cargo::Control, 0, Doorbell::Later);
        }
        io.ring();
        if !connection.backlog().has_parked() {
            self.scheduler.wake_sleepers(io, connection);
        }
        !connection.backlog().may_retry()
    }

    pub fn handle_retry_timer(&mut self, io: &mut Shared<N>, id: ConnectionId) {
        self.connections[id].change_backlog(|backlog| backlog.note_timer());
        self.connections[id].queue_chore(&mut io.agenda);
    }

    /// Takes what a peer's receiver has said.
    pub fn hear(&mut self, io: &mut Shared<N>, news: News) {
        let News::Accepted { peer, conn_sn, generation } = news;
        let Some(id) = self.connections.find(&peer) else { return };
        if self.connections[id].accept(&mut io.agenda, conn_sn, generation) {
            self.scheduler.wake_sleepers(io, &mut self.connections[id]);
        }
    }

    /// Notes that an operation waits for the handshake.
    pub(super) fn await_handshake(&mut self, io: &mut Shared<N>, id: ConnectionId) {
        if self.connections[id].await_handshake(io) {
            self.send_owed(io, id);
        }
    }

    /// The handshake is still unanswered: asks again, which also shows whether the peer lives.
    pub fn handle_handshake_timer(&mut self, io: &mut Shared<N>, id: ConnectionId, now: Duration) {
        if self.connections[id].note_reminder(&mut io.agenda, now) >= self.settings.connect_timeout {
            self.fail_connection(io, id, Cause::ConnectTimeout);
        } else {
            self.ping(io, id);
        }
    }

    /// Makes sure that a packet goes to the peer, so that its loss shows.
    pub(super) fn ping(&mut self, io: &mut Shared<N>, id: ConnectionId) {
        self.connections[id].owe_noop();
        self.send_owed(io, id);
    }

    /// Pings every peer, unless that has just been done.
    pub fn check_all(&mut self, io: &mut Shared<N>) {
        let now = io.nic.now();
        if now >= self.next_check {
            self.next_check = now + CHECK_INTERVAL;
            self.connections.open().into_iter().for_each(|id| self.ping(io, id));
        }
    }
}

#[inline(always)]
pub(super) fn cargo(direction: Rdma) -> Cargo {
    if direction == Rdma::Read { Cargo::Get } else { Cargo::Put }
}
