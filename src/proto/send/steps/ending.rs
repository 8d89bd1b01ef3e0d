//! How requests and operations end, and how endpoints and connections fail.

use crate::proto::fault::{Cause, Status};
use crate::proto::ids::{ConnectionId, EndpointId};
use crate::proto::nic::Nic;
use crate::proto::request::{Claim, Request, Track};
use crate::proto::send::Sender;
use crate::proto::send::call::Call;
use crate::proto::send::unanswered::Awaited;
use crate::proto::shared::Shared;
use crate::proto::slots::Slot;

/// Why an endpoint gives up its operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parting {
    /// It waits for all that touches memory on either side, and no flush waits for the rest.
    Cancel,
    /// It waits only for what names the host's memory, and an interface flush covers the rest.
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
            self.endpoints[id].queue_call(&mut io.agenda, id, Call::Complete(token, status));
        }
        request.claim = Claim::Orphan;
        self.leave_endpoint(io, id, request.epoch);
    }

    pub(super) fn end_atomic(&mut self, io: &mut Shared<N>, awaited: Awaited, status: Status) {
        let Awaited { endpoint, epoch, completion, .. } = awaited;
        if let Some(token) = completion {
            self.endpoints[endpoint].queue_call(&mut io.agenda, endpoint, Call::Complete(token, status));
        }
        self.ledger.count_unanswered(-1);
        self.leave_endpoint(io, endpoint, epoch);
    }

    /// How the operation of a request ends, if the request ends with `status`.
    pub(super) fn outcome(&self, request: &Request, status: Status) -> Status {
        if request.claim == Claim::Abandoned { Err(self.endpoints[request.endpoint].error()) } else { status }
    }

    /// Ends a request that is neither in a slot nor in a backlog.
    pub(super) fn retire(&mut self, io: &mut Shared<N>, mut request: Request, status: Status) {
        self.ledger.note_end(&request);
        self.leave_connection(io, &request);
        if request.is_claimed() {
            let status = self.outcome(&request, status);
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

    /// Gives up the endpoint's operations. Those that it need not wait for end at once.
    pub(super) fn abandon(&mut self, io: &mut Shared<N>, id: EndpointId, parting: Parting) {
        let endpoint = &mut self.endpoints[id];
        if !endpoint.has_operations() {
            return;
        }
        endpoint.fail_flushes();
        let (connection, error) = (endpoint.connection(), endpoint.error());
        self.seal(io, connection);
        self.abandon_posted(io, id, parting, |request| {
            request.zero_copy || (parting == Parting::Cancel && request.touches_memory())
        });
        self.abandon_parked(io, id, connection, parting);
        while let connection = &mut self.connections[connection]
            && connection.backlog().overflow().is_some_and(|request| request.endpoint == id)
            && let Some(transfer) =
                connection.change_backlog(|backlog| backlog.pop_overflow(io, &mut self.ledger))
        {
            if connection.backlog().overflow().is_none() {
                self.scheduler.wake_sleepers(io, connection);
            }
            self.retire(io, transfer.request, Err(error));
        }
        for awaited in self.connections[connection].abandon_atomics(id) {
            self.end_atomic(io, awaited, Err(error));
        }
    }

    /// The same for those in slots, of which it waits for the ones that `must_wait` picks.
    pub(super) fn abandon_posted(
        &mut self,
        io: &mut Shared<N>,
        id: EndpointId,
        parting: Parting,
        must_wait: impl Fn(&Request) -> bool,
    ) {
        for slot in 0..io.slots.depth() as Slot {
            let Some(mut request) = io.slots.get(slot).map(|it| *it.0).filter(|it| it.belongs_to(id)) else {
                continue;
            };
            if must_wait(&request) {
                request.claim = Claim::Abandoned;
            } else {
                self.orphan(io, &mut request, parting);
            }
            *io.slots.get(slot).expect("it is still there").0 = request;
        }
    }

    fn abandon_parked(
        &mut self,
        io: &mut Shared<N>,
        id: EndpointId,
        connection: ConnectionId,
        parting: Parting,
    ) {
        for index in 0.. {
            let Some(mut packet) = self.connections[connection].backlog().parked(index) else { break };
            if !packet.request.belongs_to(id) {
                continue;
            }
            self.orphan(io, &mut packet.request, parting);
            let stand_in = packet.request.zero_copy.then(|| self.without_memory(packet));
            self.connections[connection].change_backlog(|backlog| match stand_in {
                Some(stand_in) => backlog.replace(io, &mut self.ledger, index, stand_in),
                None => backlog.amend(index, packet.request),
            });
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
        if endpoint.has_failed() {
            return false;
        }
        self.scheduler.fail(endpoint, cause, repeat);
        io.counters.peer_errors.add(1);
        io.agenda.push_failure(id);
        self.abandon(io, id, Parting::Cancel);
        true
    }

    /// Fails every endpoint of a connection. If none has started anything, that waits until one does:
    /// a peer may well leave in good order before an endpoint that was never used is closed.
    pub(super) fn fail_connection(&mut self, io: &mut Shared<N>, id: ConnectionId, cause: Cause) {
        self.connections.end(io, id);
        let (connection, mut told) = (&mut self.connections[id], false);
        for index in 0..if connection.defer_failure(cause) { 0 } else { connection.endpoints().len() } {
            told |= self.fail_endpoint(io, self.connections[id].endpoints()[index], cause, told);
        }
        while let Some(parked) =
            self.connections[id].change_backlog(|backlog| backlog.unpark(io, &mut self.ledger))
        {
            self.retire(io, parked.packet.request, Err(cause.error()));
        }
        self.connections[id].queue_chore(&mut io.agenda);
    }

    /// Notes that the host starts something on a connection, which brings out a failure that has waited.
    #[inline(always)]
    pub(super) fn note_use(&mut self, io: &mut Shared<N>, id: ConnectionId) {
        if let Some(cause) = self.connections[id].note_use() {
            self.fail_connection(io, id, cause);
        }
    }

    /// Fails all, as the queue pair is of no more use.
    pub fn shut_down(&mut self, io: &mut Shared<N>) {
        // One that has ended may still have its `Close` parked.
        let all = Vec::from_iter(self.connections.iter().map(|connection| connection.id()));
        all.into_iter().for_each(|id| self.fail_connection(io, id, Cause::Stopped));
    }
}
