//! Queues pending requests, and runs the scheduler's turns past admission.

use std::collections::VecDeque;

use crate::proto::ids::{EndpointId, Token};
use crate::proto::nic::Nic;
use crate::proto::send::Sender;
use crate::proto::send::operation::{Dispatched, Wait};
use crate::proto::shared::Shared;

impl<N: Nic> Sender<N> {
    pub fn add_pending(&mut self, io: &mut Shared<N>, id: EndpointId, request: Token) -> bool {
        let endpoint = &mut self.endpoints[id];
        if endpoint.has_pending() {
            self.scheduler.add(io, endpoint, request);
            return true;
        }
        let (wants, has_turn) = (endpoint.wants(), endpoint.has_turn());
        if endpoint.status().is_err()
            || (!endpoint.has_failed() && self.obstacle(io, id, wants, has_turn).is_none())
        {
            return false;
        }
        self.scheduler.add(io, &mut self.endpoints[id], request);
        self.enlist(io, id);
        true
    }

    pub fn take_pending(&mut self, io: &mut Shared<N>, id: EndpointId) -> VecDeque<Token> {
        self.seal(io, self.endpoints[id].connection());
        let endpoint = &mut self.endpoints[id];
        self.scheduler.purge(io, endpoint, &mut self.connections[endpoint.connection()])
    }

    /// Whether pending requests wait for their turn.
    #[inline(always)]
    pub fn has_runnable(&self) -> bool {
        self.scheduler.first().is_some()
    }

    /// Notes a progress call, after which a burst has to show itself anew.
    #[inline(always)]
    pub fn note_progress(&mut self) {
        self.pace.note_progress();
    }

    /// Working endpoints with pending requests.
    pub fn backlogged(&self) -> usize {
        self.scheduler.backlogged()
    }

    /// Starts the turn of the next endpoint that can send, and returns its first request.
    pub fn begin_turn(&mut self, io: &mut Shared<N>) -> Option<Token> {
        loop {
            let first = self.scheduler.first()?;
            let Some(id) = self.connections[first].line().first() else {
                self.scheduler.skip_connection(&mut self.connections[first]);
                continue;
            };
            let (wants, may_run) = (self.endpoints[id].wants(), self.endpoints[id].is_backlogged());
            // With nothing to run it just leaves the line, as a fenced endpoint does.
            let wait = if may_run { self.obstacle(io, id, wants, true) } else { Some(Wait::Fence) };
            let (endpoint, connection) = (&mut self.endpoints[id], &mut self.connections[first]);
            match wait {
                None => return self.scheduler.begin_turn(io, id, endpoint, connection),
                Some(Wait::Interface) => return None,
                Some(Wait::Share) => self.scheduler.skip_connection(connection),
                Some(Wait::Fence) => self.scheduler.skip_endpoint(endpoint, connection),
                Some(Wait::Peer) => {
                    self.scheduler.put_to_sleep(connection);
                    if wants.awaits_handshake() {
                        self.await_handshake(io, first);
                    }
                }
            }
        }
    }

    /// Takes the answer of `request`, and returns the next one to run in this turn.
    #[inline(always)]
    pub fn continue_turn(&mut self, io: &mut Shared<N>, request: Token, answer: Dispatched) -> Option<Token> {
        let id = self.scheduler.turn();
        let endpoint = self.endpoints.get_mut(id)?;
        let goes_on =
            self.scheduler.take_answer(io, endpoint, request, answer, !self.open_entries.is_empty());
        if self.scheduler.is_fence_next(endpoint) {
            self.seal_all(io);
            self.scheduler.raise_fence(&mut self.endpoints[id]);
        }
        let endpoint = &mut self.endpoints[id];
        if goes_on && endpoint.has_pending() { self.scheduler.next_request(io, endpoint) } else { None }
    }

    /// Ends the turn. Returns whether the endpoint got anything done.
    pub fn end_turn(&mut self, io: &mut Shared<N>) -> bool {
        self.seal_all(io);
        let Some(endpoint) = self.endpoints.get_mut(self.scheduler.turn()) else { return true };
        self.scheduler.end_turn(io, endpoint, &mut self.connections[endpoint.connection()])
    }
}
