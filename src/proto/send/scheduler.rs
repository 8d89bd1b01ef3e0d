//! The order of pending requests: first in, first out on each endpoint, and in turns between them.
//!
//! Runnable connections take turns, and within one its waiting endpoints do. An endpoint that has
//! to wait for its peer or its fence leaves that order until the wait is over.

use std::collections::VecDeque;

use super::connection::Connection;
use super::endpoint::Endpoint;
use super::line::Line;
use super::operation::{Dispatched, Need};
use crate::proto::fault::Cause;
use crate::proto::ids::{ConnectionId, EndpointId, Token};
use crate::proto::nic::Nic;
use crate::proto::shared::Shared;

/// Entries that an endpoint posts in one turn, if it has that many to post.
const TURN_ENTRIES: usize = 16;
/// Requests that it runs in one turn, however few entries they take.
const TURN_REQUESTS: u32 = 1024;

/// One endpoint's time to run its pending requests.
struct Turn {
    /// [`EndpointId::NONE`] between turns, and once a request has destroyed it.
    endpoint: EndpointId,
    /// Free slots at the start.
    free_slots: usize,
    requests: u32,
}

pub struct Scheduler {
    /// Connections with pending requests that wait only for their turn and a free slot.
    runnable: VecDeque<ConnectionId>,
    turn: Turn,
    /// Working endpoints with pending requests.
    backlogged: usize,
    /// How many fences the interface has seen.
    fences: u32,
}

/// Who waits, and in which order.
impl Scheduler {
    pub fn new() -> Self {
        let turn = Turn { endpoint: EndpointId::NONE, free_slots: 0, requests: 0 };
        Self { runnable: VecDeque::new(), turn, backlogged: 0, fences: 0 }
    }

    pub fn backlogged(&self) -> usize {
        self.backlogged
    }

    /// The connection whose turn is next.
    #[inline(always)]
    pub fn first(&self) -> Option<ConnectionId> {
        self.runnable.front().copied()
    }

    /// Changes an endpoint's pending requests or its health, and counts accordingly.
    #[inline(always)]
    fn change<T>(&mut self, endpoint: &mut Endpoint, change: impl FnOnce(&mut Endpoint) -> T) -> T {
        let before = endpoint.is_backlogged();
        let result = change(endpoint);
        if endpoint.is_backlogged() != before {
            self.backlogged = if before { self.backlogged - 1 } else { self.backlogged + 1 };
        }
        result
    }

    #[inline(always)]
    pub fn add<N: Nic>(&mut self, io: &Shared<N>, endpoint: &mut Endpoint, request: Token) {
        let fences = self.fences;
        if endpoint.has_pending() {
            endpoint.push_pending(request, fences);
        } else {
            self.change(endpoint, |endpoint| endpoint.push_pending(request, fences));
        }
        io.counters.backlog.add(1);
    }

    pub fn fail(&mut self, endpoint: &mut Endpoint, cause: Cause, repeat: bool) {
        self.change(endpoint, |endpoint| endpoint.set_failed(cause, repeat));
    }

    /// Puts a fence behind the pending requests of every endpoint.
    pub fn fence_all(&mut self) {
        self.fences = self.fences.wrapping_add(1);
    }

    /// Takes all pending requests off the endpoint, oldest first.
    pub fn purge<N: Nic>(
        &mut self,
        io: &Shared<N>,
        endpoint: &mut Endpoint,
        connection: &mut Connection<N>,
    ) -> VecDeque<Token> {
        self.skip_endpoint(endpoint, connection);
        let fences = self.fences;
        let pending = self.change(endpoint, |endpoint| endpoint.take_pending(fences));
        io.counters.backlog.add(-(pending.len() as i64));
        pending
    }

    /// Gives an endpoint with pending requests a place in the order of turns, unless it has one.
    pub fn enlist<N: Nic>(
        &mut self,
        io: &mut Shared<N>,
        id: EndpointId,
        endpoint: &mut Endpoint,
        connection: &mut Connection<N>,
    ) {
        if connection.change_line(|line| endpoint.join_line(id, line)) {
            self.make_runnable(io, connection);
        }
    }

    /// Lets the endpoints that wait for the peer try again.
    pub fn wake_sleepers<N: Nic>(&mut self, io: &mut Shared<N>, connection: &mut Connection<N>) {
        connection.change_line(Line::wake_sleepers);
        self.make_runnable(io, connection);
    }

    pub fn make_runnable<N: Nic>(&mut self, io: &mut Shared<N>, connection: &mut Connection<N>) {
        if connection.line().has_waiters() {
            if !connection.change_line(|line| line.set_scheduled(true)) {
                self.runnable.push_back(connection.id());
            }
            io.agenda.wake();
        }
    }

    /// The first connection leaves the order, until it is made runnable again.
    pub fn skip_connection<N: Nic>(&mut self, connection: &mut Connection<N>) {
        debug_assert_eq!(self.first(), Some(connection.id()));
        self.runnable.pop_front();
        connection.change_line(|line| line.set_scheduled(false));
    }

    /// The endpoint leaves the line, if it is in it.
    pub fn skip_endpoint<N: Nic>(&mut self, endpoint: &mut Endpoint, connection: &mut Connection<N>) {
        connection.change_line(|line| endpoint.leave_line(line));
    }

    /// Its first endpoint waits for the peer.
    pub fn put_to_sleep<N: Nic>(&mut self, connection: &mut Connection<N>) {
        connection.change_line(Line::put_first_to_sleep);
    }

    pub fn forget_connection<N: Nic>(&mut self, connection: &Connection<N>) {
        if connection.line().is_scheduled() {
            self.runnable.retain(|&other| other != connection.id());
        }
    }

    #[cfg(test)]
    pub fn is_runnable(&self, id: ConnectionId) -> bool {
        self.runnable.contains(&id)
    }
}

/// The turn that is under way.
impl Scheduler {
    /// The endpoint that has it.
    #[inline(always)]
    pub fn turn(&self) -> EndpointId {
        self.turn.endpoint
    }

    /// Gives it to the first endpoint of the first connection, and returns its first request.
    pub fn begin_turn<N: Nic>(
        &mut self,
        io: &Shared<N>,
        id: EndpointId,
        endpoint: &mut Endpoint,
        connection: &mut Connection<N>,
    ) -> Option<Token> {
        self.skip_endpoint(endpoint, connection);
        if connection.line().has_waiters() {
            self.runnable.rotate_left(1);
        } else {
            self.skip_connection(connection);
        }
        endpoint.set_turn(true);
        self.turn = Turn { endpoint: id, free_slots: io.slots.free(), requests: 0 };
        self.next_request(io, endpoint)
    }

    /// Takes the answer of a request. Returns whether the turn goes on. With `has_open_entry` the next
    /// operation may need no slot.
    #[inline(always)]
    pub fn take_answer<N: Nic>(
        &mut self,
        io: &Shared<N>,
        endpoint: &mut Endpoint,
        request: Token,
        answer: Dispatched,
        has_open_entry: bool,
    ) -> bool {
        self.turn.requests += 1;
        if answer != Dispatched::Done {
            self.change(endpoint, |endpoint| endpoint.put_back(request));
            io.counters.backlog.add(1);
            let only_held_back = endpoint.has_spent() && endpoint.wants() == Need::ANY;
            if answer == Dispatched::Blocked && !only_held_back {
                return false;
            }
        }
        let free = io.slots.free();
        (has_open_entry || (free > 0 && self.turn.free_slots < free + TURN_ENTRIES))
            && self.turn.requests < TURN_REQUESTS
    }

    #[inline(always)]
    pub fn is_fence_next(&self, endpoint: &Endpoint) -> bool {
        endpoint.is_fence_next(self.fences)
    }

    pub fn raise_fence(&mut self, endpoint: &mut Endpoint) {
        self.change(endpoint, Endpoint::raise_fence);
    }

    /// The endpoint has one.
    #[inline(always)]
    pub fn next_request<N: Nic>(&mut self, io: &Shared<N>, endpoint: &mut Endpoint) -> Option<Token> {
        io.counters.backlog.add(-1);
        let request = endpoint.next_request();
        if !endpoint.has_pending() && !endpoint.has_failed() {
            self.backlogged -= 1;
        }
        request
    }

    /// Returns whether the endpoint got anything done.
    pub fn end_turn<N: Nic>(
        &mut self,
        io: &mut Shared<N>,
        endpoint: &mut Endpoint,
        connection: &mut Connection<N>,
    ) -> bool {
        let id = std::mem::replace(&mut self.turn.endpoint, EndpointId::NONE);
        endpoint.set_turn(false);
        // A request that stops for a reason of its own would stop again if it ran now.
        let stuck = self.turn.requests == 1 && endpoint.wants() == Need::ANY && endpoint.has_pending();
        self.enlist(io, id, endpoint, connection);
        !stuck || io.slots.free() < self.turn.free_slots
    }

    /// Takes a destroyed endpoint out of its turn.
    pub fn forget_endpoint(&mut self, id: EndpointId) {
        if self.turn.endpoint == id {
            self.turn.endpoint = EndpointId::NONE;
        }
    }
}
