//! Endpoints: their creation, failure and end.

use std::collections::VecDeque;

use super::address::Address;
use super::admission::Need;
use super::agenda::Event;
use super::connection::ConnectionId;
use super::fault::{Cause, Error, Failure, Status};
use super::flush::Flushes;
pub(super) use super::ids::EndpointId;
use super::nic::Nic;
use super::request::{Flags as RequestFlags, Lane, Request};
use super::{Core, Token};

bitflags::bitflags! {
    /// Any of these sends an endpoint's operations through full admission.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct Flags: u8 {
        /// It has pending requests.
        const PENDING = 1 << 0;
        /// It is on one of its connection's two lists of endpoints with pending requests.
        const LISTED = 1 << 1;
        /// One of its pending requests is running.
        const DISPATCHING = 1 << 2;
        /// That request has started an operation.
        const SPENT = 1 << 3;
        /// Nothing may start until its operations have completed.
        const FENCED = 1 << 4;
        const FAILED = 1 << 5;
    }
}

impl Flags {
    /// Whether a new operation would pass pending requests.
    ///
    /// The running request may start one. A second may come from its completion callback, so that
    /// is refused; if it is the request's own, the request runs again at once.
    #[inline(always)]
    pub fn would_overtake(self) -> bool {
        self.contains(Self::PENDING) && self & (Self::DISPATCHING | Self::SPENT) != Self::DISPATCHING
    }

    /// Notes that an operation starts.
    #[inline(always)]
    pub fn spend(&mut self) {
        if self.contains(Self::DISPATCHING) {
            self.insert(Self::SPENT);
        }
    }
}

pub(super) struct Endpoint {
    pub connection: ConnectionId,
    /// Operations that have not completed.
    pub outstanding: u32,
    /// How many flushes it has started.
    pub epoch: u32,
    pub flags: Flags,
    /// A flush or a fence waits for its completions.
    pub watched: bool,
    /// What the last refused operation needed.
    pub wants: Need,
    /// The status of its abandoned operations.
    pub error: Error,
    /// Its place in the connection's list of endpoints.
    pub position: u32,
    /// Its entries in the event queue.
    pub events: u32,
    /// Boxed, to keep an endpoint that never waits small.
    pub queues: Option<Box<Queues>>,
    /// The host's own name for it.
    pub context: usize,
}

#[derive(Default)]
pub(super) struct Queues {
    pub pending: VecDeque<Token>,
    pub flushes: Flushes,
}

impl Endpoint {
    pub fn queues(&mut self) -> &mut Queues {
        self.queues.get_or_insert_default()
    }

    /// Counts a new operation, and returns its request.
    #[inline(always)]
    pub fn start(&mut self, id: EndpointId, lane: Lane, flags: RequestFlags) -> Request {
        self.outstanding += 1;
        self.flags.spend();
        Request { endpoint: id, epoch: self.epoch, ..Request::bare(self.connection, lane, flags) }
    }

    /// Whether its entries may wait for the doorbell at the end of dispatch.
    #[inline(always)]
    pub fn batches(&self) -> bool {
        self.flags.contains(Flags::DISPATCHING)
    }

    /// Whether its operations have ended, and their callbacks have run.
    pub fn is_idle(&self) -> bool {
        self.outstanding == 0 && self.events == 0
    }

    pub fn status(&self) -> Status {
        if self.flags.contains(Flags::FAILED) { Err(self.error) } else { Ok(()) }
    }
}

impl<N: Nic> Core<N> {
    /// Creates an endpoint to `peer`, whose device `handle` stands for.
    pub fn create_endpoint(&mut self, peer: &Address, handle: N::Handle, context: usize) -> EndpointId {
        let connection = self.connect(peer, handle);
        let members = &mut self.connections[connection as usize].endpoints;
        let id = EndpointId(self.endpoints.insert(Endpoint {
            connection,
            outstanding: 0,
            epoch: 0,
            flags: Flags::empty(),
            watched: false,
            wants: Need::ANY,
            error: Error::Canceled,
            position: members.len() as u32,
            events: 0,
            queues: None,
            context,
        }) as u32);
        members.push(id);
        id
    }

    /// What the host gave when it created the endpoint.
    pub fn context(&self, id: EndpointId) -> usize {
        self.endpoints[id.index()].context
    }

    /// Destroys an endpoint and forgets its pending requests. Messages that it has copied are still
    /// delivered. Returns the completions that it still owed, for the host to fire now.
    pub fn destroy_endpoint(&mut self, id: EndpointId) -> Vec<(Token, Status)> {
        self.take_pending(id);
        self.leave_turn(id);
        self.abandon(id, Parting::Destroy);

        let endpoint = self.endpoints.remove(id.index());
        let owed = if endpoint.events > 0 { self.shared.agenda.withdraw_events(id) } else { Vec::new() };
        let members = &mut self.connections[endpoint.connection as usize].endpoints;
        members.swap_remove(endpoint.position as usize);
        match members.get(endpoint.position as usize) {
            Some(moved) => self.endpoints[moved.index()].position = endpoint.position,
            None if members.is_empty() => self.tend_now(endpoint.connection),
            None => {}
        }
        owed
    }

    /// Makes the endpoint fail in the next progress call.
    pub fn invalidate(&mut self, id: EndpointId) {
        self.push_event(Event::Invalidate(id));
    }

    /// Fails an endpoint, unless it has failed before. Returns whether it did.
    pub(super) fn fail_endpoint(&mut self, id: EndpointId, cause: Cause, repeat: bool) -> bool {
        let endpoint = &mut self.endpoints[id.index()];
        if endpoint.flags.contains(Flags::FAILED) {
            return false;
        }
        self.backlogged -= usize::from(endpoint.flags.contains(Flags::PENDING));
        endpoint.flags.insert(Flags::FAILED);
        endpoint.error = cause.error();
        let peer = self.connections[endpoint.connection as usize].peer;
        self.shared.counters.peer_errors.add(1);
        self.push_event(Event::Failed(Failure { endpoint: id, peer, cause, repeat }));
        self.abandon(id, Parting::Cancel);
        true
    }

    /// Gives up the endpoint's operations. Those that name no memory of the host end at once.
    pub(super) fn abandon(&mut self, id: EndpointId, parting: Parting) {
        let endpoint = &mut self.endpoints[id.index()];
        if endpoint.outstanding == 0 {
            return;
        }
        let (connection, error) = (endpoint.connection as usize, endpoint.error);
        if let Some(queues) = &mut endpoint.queues {
            queues.flushes.fail(error);
        }
        for slot in 0..self.shared.slots.depth() as u16 {
            let Some((&mut mut request, _)) = self.shared.slots.get(slot) else { continue };
            if !request.belongs_to(id) {
                continue;
            }
            let touches_memory =
                request.lane == Lane::Rdma || request.flags.contains(RequestFlags::ZERO_COPY);
            if touches_memory && parting == Parting::Cancel {
                request.flags.insert(RequestFlags::ABANDONED);
            } else {
                self.orphan(&mut request, parting);
            }
            *self.shared.slots.get(slot).unwrap().0 = request;
        }
        for index in 0..self.connections[connection].parked.len() {
            let mut packet = self.connections[connection].parked[index];
            if packet.request.belongs_to(id) {
                self.orphan(&mut packet.request, parting);
                self.let_go_of_memory(&mut packet);
                self.connections[connection].parked[index] = packet;
            }
        }
        self.drop_overflow(connection as ConnectionId, id, error);
    }

    /// Ends an operation for its endpoint, while its request carries on for the connection.
    pub(super) fn orphan(&mut self, request: &mut Request, parting: Parting) {
        let error = self.endpoints[request.endpoint.index()].error;
        self.end_operation(request, Err(error));
        if parting == Parting::Cancel {
            request.flags.insert(RequestFlags::BACKGROUND);
            self.background += 1;
        }
    }

    /// Queues the completion of an operation, and takes it off its endpoint.
    pub(super) fn end_operation(&mut self, request: &mut Request, status: Status) {
        if let Some(token) = request.completion.take() {
            self.push_event(Event::Complete(request.endpoint, token, status));
        }
        request.flags.insert(RequestFlags::ORPHAN);
        self.count_completion(request.endpoint, request.epoch);
    }
}

/// Why an endpoint gives up its operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Parting {
    /// It waits for the device to let go of the host's memory, and no flush waits for the rest.
    Cancel,
    /// It cannot wait, and an interface flush still covers what it sent.
    Destroy,
}
