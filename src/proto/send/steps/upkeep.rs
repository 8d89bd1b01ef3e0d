//! What a connection sends by itself: its backlog, its handshake, its pings and its `Close`.

use std::time::Duration;

use efa_io::wqe::{Data, Operation, Wqe};
use srd_counters::Cargo;

use super::packet::{cargo, post_built};
use crate::proto::fault::Cause;
use crate::proto::ids::{ConnectionId, EndpointId};
use crate::proto::keys::WaitingKeys;
use crate::proto::nic::Nic;
use crate::proto::send::Sender;
use crate::proto::send::connection::{Phase, Vigil};
use crate::proto::shared::{Doorbell, Shared};
use crate::proto::wire::Kind;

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

    /// Whether one more request from the backlog may take a slot.
    #[inline(always)]
    pub(super) fn has_slot_for(&self, io: &Shared<N>, id: ConnectionId) -> bool {
        self.shares.is_ample(io.slots.free()) || (io.slots.free() > 0 && !self.has_its_share(io, id))
    }

    pub(super) fn has_its_share(&self, io: &Shared<N>, id: ConnectionId) -> bool {
        self.shares.is_used_up(self.connections[id].in_device(), io.slots.free())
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
        if self.connections[id].backlog().has_parked() {
            return self.repost(io, id);
        }
        if self.connections[id].has_question() {
            return self.post_questions(io, id);
        }
        let connection = &mut self.connections[id];
        let owes_noop = connection.owes_noop();
        let kind = match (connection.endpoints().is_empty(), connection.phase()) {
            (false, phase) if owes_noop => question(phase),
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
        self.post_control(io, id, kind, Doorbell::Now);
        if kind == Kind::Close {
            self.connections.end(io, id);
        }
        true
    }

    fn post_questions(&mut self, io: &mut Shared<N>, id: ConnectionId) -> bool {
        while self.connections[id].has_question() && self.has_slot_for(io, id) {
            self.connections[id].note_question();
            self.post_control(io, id, question(self.connections[id].phase()), Doorbell::Later);
        }
        io.ring();
        !self.connections[id].has_question() || io.slots.free() > 0
    }

    /// Posts a packet of the connection's own, for which there is a slot.
    pub(super) fn post_control(
        &mut self,
        io: &mut Shared<N>,
        id: ConnectionId,
        kind: Kind,
        doorbell: Doorbell,
    ) {
        let (header, track) = self.connections[id].number_control_packet();
        let header = if kind == Kind::Recall { header.with_generation(0) } else { header };
        let request = self.ledger.control_request(id, track);
        self.post_empty(io, request, header.with(kind, 0), doorbell);
    }

    /// Sends the parked packets that may go now.
    fn repost(&mut self, io: &mut Shared<N>, id: ConnectionId) -> bool {
        while self.connections[id].backlog().may_retry() && self.has_slot_for(io, id) {
            let connection = &mut self.connections[id];
            if connection.backlog().next_needs_buffer()
                && !self.buffers.ensure_free(io, connection.in_device())
            {
                connection.change_backlog(|backlog| backlog.back_off(io));
            } else if let Some(parked) =
                connection.change_backlog(|backlog| backlog.unpark(io, &mut self.ledger))
            {
                io.counters.retries.add(1);
                post_built(io, &self.copy_in(parked), Cargo::Control, 0, Doorbell::Later);
            }
        }
        io.ring();
        let connection = &mut self.connections[id];
        if !connection.backlog().has_parked() {
            self.scheduler.wake_sleepers(io, connection);
        }
        !connection.backlog().may_retry() || io.slots.free() > 0
    }

    pub fn has_backlog(&self) -> bool {
        self.ledger.has_waiting()
    }

    pub fn waiting_keys(&self) -> &WaitingKeys {
        self.ledger.waiting_keys()
    }

    pub fn handle_retry_timer(&mut self, io: &mut Shared<N>, id: ConnectionId) {
        self.connections[id].change_backlog(|backlog| backlog.note_timer());
        self.connections[id].queue_chore(&mut io.agenda);
    }

    pub fn handle_trim_timer(&mut self, io: &mut Shared<N>) {
        self.buffers.handle_trim_timer(io);
    }

    pub fn guard(&mut self, io: &mut Shared<N>, id: EndpointId) {
        self.connections[self.endpoints[id].connection()].guard(io, id);
    }

    /// Notes that an operation waits for the handshake.
    pub(super) fn await_handshake(&mut self, io: &mut Shared<N>, id: ConnectionId) {
        if self.connections[id].await_handshake(io) {
            self.send_owed(io, id);
        }
    }

    /// Something is still awaited from the peer: asks again, which also shows whether it lives.
    pub fn handle_reminder(
        &mut self,
        io: &mut Shared<N>,
        id: ConnectionId,
        now: Duration,
        may_be_deaf: bool,
    ) {
        match self.connections[id].note_reminder(&mut io.agenda, now, may_be_deaf) {
            Vigil::Over => {}
            Vigil::InVain => self.fail_connection(io, id, Cause::Unheard),
            Vigil::Lasts(waited) if !waited.is_zero() && waited >= self.settings.connect_timeout => {
                self.fail_connection(io, id, Cause::ConnectTimeout)
            }
            Vigil::Lasts(_) => self.ping(io, id),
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
            self.connections.open().into_iter().for_each(|id| self.connections[id].challenge(io));
            self.ping_all(io);
        }
    }

    pub fn ping_all(&mut self, io: &mut Shared<N>) {
        self.connections.open().into_iter().for_each(|id| self.ping(io, id));
    }
}

/// The packet that a peer answers with an `Accept`.
fn question(phase: Phase) -> Kind {
    if phase == Phase::Accepted { Kind::Recall } else { Kind::Noop }
}
