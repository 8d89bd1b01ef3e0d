//! How requests and operations end, and how endpoints and connections fail.

use crate::proto::agenda::Event;
use crate::proto::fault::{Cause, Failure, Status};
use crate::proto::ids::{ConnectionId, EndpointId};
use crate::proto::nic::Nic;
use crate::proto::request::{Claim, Request, Track};
use crate::proto::send::Sender;
use crate::proto::shared::Shared;
use crate::proto::slots::Slot;

/// Why an endpoint gives up its operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parting {
    /// It waits for the device to let go of the host's memory, and no flush waits for the rest.
    Cancel,
    /// It cannot wait, and an interface flush still covers what it sent.
    Destroy,
}

impl<N: Nic> Sender<N> {
    /// Takes a request that has ended off its connection, and frees its buffer.
    #[inline(always)]
    pub(super) fn leave_connection(&mut self, io: &mut Shared<N>, request: &Request) {
        self.buffers.release(request.buffer);
        let connection = &mut self.connections[request.connection];
        connection.window().end(request.track);
        if connection.is_watched() {
            self.follow_completion(io, request.connection, request.track);
        }
    }

    #[inline(never)]
    fn follow_completion(&mut self, io: &mut Shared<N>, id: ConnectionId, track: Track) {
        let connection = &mut self.connections[id];
        if connection.has_work_after_completion() {
            connection.queue_chore(&mut io.agenda);
        }
        if track != Track::Rdma {
            connection.change_backlog(|backlog| backlog.note_packet_ended());
            if connection.window().count(track) == 0 {
                self.scheduler.wake_sleepers(io, connection);
            }
        }
        self.scheduler.make_runnable(io, connection);
    }

    /// Takes an operation that started in `epoch` off its endpoint.
    #[inline(always)]
    pub(super) fn leave_endpoint(&mut self, io: &mut Shared<N>, id: EndpointId, epoch: u32) {
        if self.endpoints[id].end(&mut io.agenda, id, epoch) {
            self.enlist(io, id);
        }
    }

    #[inline(never)]
    pub(super) fn enlist(&mut self, io: &mut Shared<N>, id: EndpointId) {
        let endpoint = &mut self.endpoints[id];
        self.scheduler.enlist(io, id, endpoint, &mut self.connections[endpoint.connection()]);
    }

    /// Queues the completion of an operation, and takes it off its endpoint.
    fn end_operation(&mut self, io: &mut Shared<N>, request: &mut Request, status: Status) {
        let id = request.endpoint;
        if let Some(token) = request.completion.take() {
            self.endpoints[id].queue_event(&mut io.agenda, Event::Complete(id, token, status));
        }
        request.claim = Claim::Orphan;
        self.leave_endpoint(io, id, request.epoch);
    }

    /// Ends a request that is neither in a slot nor in a backlog.
    pub(super) fn retire(&mut self, io: &mut Shared<N>, mut request: Request, status: Status) {
        self.ledger.note_end(&request);
        self.leave_connection(io, &request);
        if request.is_claimed() {
            let abandoned = request.claim == Claim::Abandoned;
            let status = if abandoned { Err(self.endpoints[request.endpoint].error()) } else { status };
            self.end_operation(io, &mut request, status);
        }
    }

    /// Ends an operation for its endpoint, while its request carries on for the connection.
    pub(super) fn orphan(&mut self, io: &mut Shared<N>, request: &mut Request, parting: Parting) {
        let error = self.endpoints[request.endpoint].error();
        self.end_operation(io, request, Err(error));
        if parting == Parting::Cancel {
            self.ledger.disclaim(request);
        }
    }

    /// Gives up the endpoint's operations. Those that name no memory of the host end at once.
    pub(super) fn abandon(&mut self, io: &mut Shared<N>, id: EndpointId, parting: Parting) {
        let endpoint = &mut self.endpoints[id];
        if !endpoint.has_operations() {
            return;
        }
        endpoint.fail_flushes();
        let (connection, error) = (endpoint.connection(), endpoint.error());
        for slot in 0..io.slots.depth() as Slot {
            let Some(mut request) = io.slots.get(slot).map(|it| *it.0).filter(|it| it.belongs_to(id)) else {
                continue;
            };
            if request.touches_memory() && parting == Parting::Cancel {
                request.claim = Claim::Abandoned;
            } else {
                self.orphan(io, &mut request, parting);
            }
            *io.slots.get(slot).expect("it is still there").0 = request;
        }
        for index in 0.. {
            let Some(mut packet) =
                self.connections[connection].change_backlog(|it| it.parked(index).copied())
            else {
                break;
            };
            if packet.request.belongs_to(id) {
                self.orphan(io, &mut packet.request, parting);
                self.let_go_of_memory(&mut packet);
                self.connections[connection]
                    .change_backlog(|it| it.parked(index).map(|place| *place = packet));
            }
        }
        while let connection = &mut self.connections[connection]
            && connection.backlog().overflow().is_some_and(|request| request.endpoint == id)
            && let Some(transfer) =
                connection.change_backlog(|backlog| backlog.pop_overflow(io, &mut self.ledger))
        {
            let (emptied, connection) = (connection.backlog().overflow().is_none(), connection.id());
            self.retire(io, transfer.request, Err(error));
            if emptied {
                self.scheduler.wake_sleepers(io, &mut self.connections[connection]);
            }
        }
    }

    /// Fails an endpoint, unless it has failed before. Returns whether it did.
    pub(super) fn fail_endpoint(
        &mut self,
        io: &mut Shared<N>,
        id: EndpointId,
        cause: Cause,
        repeat: bool,
    ) -> bool {
        let endpoint = &mut self.endpoints[id];
        if endpoint.status().is_err() {
            return false;
        }
        self.scheduler.fail(endpoint, cause.error());
        io.counters.peer_errors.add(1);
        let peer = self.connections[endpoint.connection()].peer();
        endpoint.queue_event(&mut io.agenda, Event::Failed(Failure { endpoint: id, peer, cause, repeat }));
        self.abandon(io, id, Parting::Cancel);
        true
    }

    /// Fails every endpoint of a connection.
    pub(super) fn fail_connection(&mut self, io: &mut Shared<N>, id: ConnectionId, cause: Cause) {
        self.connections.end(io, id);
        let mut told = false;
        for index in 0..self.connections[id].endpoints().len() {
            told |= self.fail_endpoint(io, self.connections[id].endpoints()[index], cause, told);
        }
        while let Some(packet) =
            self.connections[id].change_backlog(|backlog| backlog.unpark(io, &mut self.ledger))
        {
            self.retire(io, packet.request, Err(cause.error()));
        }
        self.connections[id].queue_chore(&mut io.agenda);
    }
}
