//! Pending requests: first in, first out on each endpoint, and in turns between endpoints.
//!
//! Runnable connections take turns, and within one its waiting endpoints do. An endpoint that has
//! to wait for its peer or its fence leaves that order until the wait is over.

use std::collections::VecDeque;

use super::admission::{Need, Wait};
use super::connection::ConnectionId;
use super::endpoint::{EndpointId, Flags};
use super::nic::Nic;
use super::send::Bundle;
use super::{Core, Token};

/// Entries that an endpoint posts in one turn, if it has that many to post.
const TURN_ENTRIES: usize = 16;
/// Requests that it runs in one turn, however few entries they take.
const TURN_REQUESTS: u32 = 1024;

/// Stands for a fence among pending requests. It is the first only while the request before it runs.
const FENCE: Token = Token::MAX;

/// What a pending request says after running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dispatched {
    /// It is finished, and no longer the core's.
    Done,
    /// It did some of its work, and may run again.
    Partly,
    /// It could not go on.
    Blocked,
}

/// One endpoint's time to run its pending requests.
pub(super) struct Turn {
    /// [`EndpointId::NONE`] once a request has destroyed it.
    pub endpoint: EndpointId,
    pub bundle: Option<Bundle>,
    /// Free slots at the start.
    credits: usize,
    requests: u32,
}

impl<N: Nic> Core<N> {
    /// Queues `request`, unless the operation that was refused would now start or fail.
    pub fn add_pending(&mut self, id: EndpointId, request: Token) -> bool {
        let endpoint = &self.endpoints[id.index()];
        if endpoint.flags.contains(Flags::PENDING) {
            self.endpoints[id.index()].queues().pending.push_back(request);
            return true;
        }
        let (wants, has_turn) = (endpoint.wants, endpoint.batches());
        if endpoint.status().is_err() || self.obstacle(id, wants, has_turn).is_none() {
            return false;
        }
        self.endpoints[id.index()].queues().pending.push_back(request);
        self.set_pending(id, true);
        self.schedule(id);
        true
    }

    /// Puts a fence behind the pending requests of an endpoint, if it exists and has some.
    pub(super) fn queue_fence(&mut self, id: EndpointId) {
        if let Some(endpoint) = self.endpoints.get_mut(id.index())
            && endpoint.flags.would_overtake()
            && endpoint.queues().pending.back() != Some(&FENCE)
        {
            endpoint.queues().pending.push_back(FENCE);
        }
    }

    /// Raises the fence that has come to the front of the queue, if one has.
    #[inline(always)]
    fn raise_fence(&mut self, id: EndpointId) {
        if self.endpoints[id.index()]
            .queues
            .as_ref()
            .is_some_and(|queues| queues.pending.front() == Some(&FENCE))
        {
            self.pop_pending(id);
            self.fence_outstanding(id);
        }
    }

    #[inline(always)]
    fn pop_pending(&mut self, id: EndpointId) -> Option<Token> {
        let pending = &mut self.endpoints[id.index()].queues.as_mut()?.pending;
        let request = pending.pop_front()?;
        if pending.is_empty() {
            self.set_pending(id, false);
        }
        Some(request)
    }

    /// Takes all pending requests off the endpoint, oldest first.
    pub fn take_pending(&mut self, id: EndpointId) -> VecDeque<Token> {
        let endpoint = &mut self.endpoints[id.index()];
        if endpoint.flags.contains(Flags::LISTED) {
            endpoint.flags.remove(Flags::LISTED);
            let connection = &mut self.connections[endpoint.connection as usize];
            for list in [&mut connection.waiters, &mut connection.sleepers] {
                if let Some(position) = list.iter().position(|&other| other == id) {
                    list.remove(position);
                }
            }
        }
        if !endpoint.flags.contains(Flags::PENDING) {
            return VecDeque::new();
        }
        let mut pending = std::mem::take(&mut endpoint.queues().pending);
        self.set_pending(id, false);
        if pending.contains(&FENCE) {
            pending.retain(|&request| request != FENCE);
            self.fence_outstanding(id);
        }
        pending
    }

    fn set_pending(&mut self, id: EndpointId, pending: bool) {
        let flags = &mut self.endpoints[id.index()].flags;
        if flags.contains(Flags::PENDING) != pending && !flags.contains(Flags::FAILED) {
            self.backlogged = if pending { self.backlogged + 1 } else { self.backlogged - 1 };
        }
        flags.set(Flags::PENDING, pending);
    }

    /// Gives an endpoint with pending requests a place in the order of turns, unless it has one.
    pub(super) fn schedule(&mut self, id: EndpointId) {
        let endpoint = &mut self.endpoints[id.index()];
        if endpoint.flags & (Flags::PENDING | Flags::LISTED | Flags::DISPATCHING) == Flags::PENDING {
            endpoint.flags.insert(Flags::LISTED);
            let connection = endpoint.connection;
            self.connections[connection as usize].waiters.push_back(id);
            self.make_runnable(connection);
        }
    }

    /// Lets the endpoints that wait for the peer try again.
    pub(super) fn wake_sleepers(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id as usize];
        connection.waiters.append(&mut connection.sleepers);
        self.make_runnable(id);
    }

    pub(super) fn make_runnable(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id as usize];
        if !connection.waiters.is_empty() {
            if !std::mem::replace(&mut connection.scheduled, true) {
                self.runnable.push_back(id);
            }
            self.shared.agenda.wake();
        }
    }

    /// Starts the turn of the next endpoint that can send, and returns its first request.
    pub(super) fn begin_turn(&mut self) -> Option<Token> {
        loop {
            let id = *self.runnable.front()?;
            let Some(&endpoint) = self.connections[id as usize].waiters.front() else {
                self.rotate(id, false);
                continue;
            };
            let state = &self.endpoints[endpoint.index()];
            let wait = if state.flags & (Flags::PENDING | Flags::FAILED) == Flags::PENDING {
                self.obstacle(endpoint, state.wants, true)
            } else {
                // Nothing to run: like a fenced endpoint, it just leaves the list.
                Some(Wait::Fence)
            };
            let connection = &mut self.connections[id as usize];
            match wait {
                Some(Wait::Interface) => return None,
                Some(Wait::Share) => {
                    connection.watched = true;
                    self.rotate(id, false);
                }
                Some(Wait::Peer) => {
                    connection.watched = true;
                    connection.sleepers.extend(connection.waiters.pop_front());
                    if !self.endpoints[endpoint.index()].wants.gate.capabilities().is_empty() {
                        self.await_handshake(id);
                    }
                }
                Some(Wait::Fence) | None => {
                    connection.waiters.pop_front();
                    self.endpoints[endpoint.index()].flags.remove(Flags::LISTED);
                    if wait.is_none() {
                        self.rotate(id, true);
                        self.endpoints[endpoint.index()].flags.insert(Flags::DISPATCHING);
                        self.turn = Some(Turn {
                            endpoint,
                            bundle: None,
                            credits: self.shared.slots.free(),
                            requests: 0,
                        });
                        return self.next_request(endpoint);
                    }
                }
            }
        }
    }

    /// Moves the first runnable connection to the back, or takes it off.
    fn rotate(&mut self, id: ConnectionId, keep: bool) {
        self.runnable.pop_front();
        let connection = &mut self.connections[id as usize];
        connection.scheduled = keep && !connection.waiters.is_empty();
        if connection.scheduled {
            self.runnable.push_back(id);
        }
    }

    /// Unlinks the next request, since running it may free it or queue it elsewhere.
    #[inline(always)]
    fn next_request(&mut self, id: EndpointId) -> Option<Token> {
        let endpoint = &mut self.endpoints[id.index()];
        endpoint.wants = Need::ANY;
        endpoint.flags.remove(Flags::SPENT);
        self.pop_pending(id)
    }

    /// Takes the answer of `request`, and returns the next one to run in this turn.
    #[inline(always)]
    pub(super) fn continue_turn(&mut self, request: Token, answer: Dispatched) -> Option<Token> {
        let turn = self.turn.as_mut()?;
        let id = turn.endpoint;
        let endpoint = self.endpoints.get_mut(id.index())?;
        turn.requests += 1;
        let credits = self.shared.slots.free();
        let has_room = turn.bundle.is_some() || (credits > 0 && turn.credits < credits + TURN_ENTRIES);
        let goes_on = has_room && turn.requests < TURN_REQUESTS;
        if answer != Dispatched::Done {
            endpoint.queues().pending.push_front(request);
            let only_held_back = endpoint.flags.contains(Flags::SPENT) && endpoint.wants == Need::ANY;
            self.set_pending(id, true);
            if answer == Dispatched::Blocked && !only_held_back {
                return None;
            }
        } else {
            self.raise_fence(id);
        }
        if goes_on && self.endpoints[id.index()].flags.contains(Flags::PENDING) {
            self.next_request(id)
        } else {
            None
        }
    }

    /// Ends the turn. Returns whether the endpoint got anything done.
    pub(super) fn end_turn(&mut self) -> bool {
        self.seal_bundle();
        let Some(turn) = self.turn.take() else { return false };
        let Some(endpoint) = self.endpoints.get_mut(turn.endpoint.index()) else { return true };
        endpoint.flags.remove(Flags::DISPATCHING | Flags::SPENT);
        // A request that stops for a reason of its own would stop again if it ran now.
        let stuck =
            turn.requests == 1 && endpoint.wants == Need::ANY && endpoint.flags.contains(Flags::PENDING);
        self.schedule(turn.endpoint);
        !stuck || self.shared.slots.free() < turn.credits
    }

    /// Takes a destroyed endpoint out of its turn.
    pub(super) fn leave_turn(&mut self, id: EndpointId) {
        self.leave_bundle(id);
        if let Some(turn) = self.turn.as_mut().filter(|turn| turn.endpoint == id) {
            turn.endpoint = EndpointId::NONE;
        }
    }
}
