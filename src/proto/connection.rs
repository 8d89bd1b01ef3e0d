//! Connections: the sending side of the protocol, shared by all endpoints to one peer.

use std::collections::VecDeque;
use std::time::Duration;

use efa_io::wqe::{Destination, Rdma};

use super::address::{Address, Capabilities, Identity};
use super::agenda::{Chore, Timer};
use super::endpoint::EndpointId;
use super::fault::Cause;
use super::handshake::HandshakeTimer;
use super::nic::{AddressHandle, Nic};
use super::request::{Flags, Lane, Posted, Request};
use super::retry::RetryTimer;
use super::wire::{HALF_WINDOW, Header, Introduction, Kind, max_message};
use super::{Core, Entry};

pub(super) use super::ids::ConnectionId;

bitflags::bitflags! {
    /// The operations that a connection is open for.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct Gate: u8 {
        const READ = Rdma::Read as u8;
        const WRITE = Rdma::Write as u8;
        const SEND = 1 << 2;
    }
}

impl Gate {
    #[inline(always)]
    pub fn rdma(direction: Rdma) -> Self {
        Self::from_bits_retain(direction as u8)
    }

    pub fn capabilities(self) -> Capabilities {
        Capabilities::from_bits_truncate(self.bits())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// Nothing has been sent.
    Unused,
    Open,
    /// It has failed, or its `Close` is sent. It goes once its requests and endpoints have.
    Ended,
}

pub(super) struct Connection<N: Nic> {
    pub destination: Destination,
    /// The header of the next packet. Its generation is 0 until the peer has accepted.
    pub next: Header,
    /// Requests in the device or parked, by lane.
    pub outstanding: [u16; 3],
    /// Most bytes in a message.
    pub max_message: u16,
    /// Empty until the peer has accepted. It lacks what would add to `parked` or `overflow`.
    gate: Gate,
    /// Something waits for its completions.
    pub watched: bool,
    /// It is in the queue of runnable connections.
    pub scheduled: bool,
    /// It is in the queue of chores.
    pub queued: bool,
    pub owes_noop: bool,
    pub state: State,
    pub capabilities: Capabilities,
    pub peer: Identity,
    pub conn_sn: u32,
    pub endpoints: Vec<EndpointId>,
    /// Endpoints with pending requests, in the order of their turns.
    pub waiters: VecDeque<EndpointId>,
    /// Endpoints with pending requests that wait for the peer.
    pub sleepers: VecDeque<EndpointId>,
    /// Packets that the receiver was not ready for.
    pub parked: VecDeque<Posted<Entry<N>>>,
    /// How many of those may be sent again now.
    pub allowance: usize,
    /// The transfers of a scatter-gather list that found no slot.
    pub overflow: VecDeque<Posted<Entry<N>>>,
    pub retry: RetryTimer,
    pub handshake: HandshakeTimer,
    /// When RDMA first had to wait for the handshake.
    pub awaited_since: Option<Duration>,
    _handle: N::Handle,
}

impl<N: Nic> Connection<N> {
    /// Whether an operation needs no introduction, and no look at the window.
    #[inline(always)]
    pub fn is_open_for(&self, gate: Gate) -> bool {
        self.gate.contains(gate) && (gate != Gate::SEND || !self.starts_half())
    }

    /// Whether an operation may start.
    pub fn allows(&self, gate: Gate) -> bool {
        if gate != Gate::SEND {
            return self.gate.contains(gate);
        }
        // Entering a half of the window needs the one before last to have completed.
        self.parked.is_empty() && (!self.starts_half() || self.outstanding[self.next_lane() as usize] == 0)
    }

    #[inline(always)]
    fn starts_half(&self) -> bool {
        self.next.sequence().is_multiple_of(HALF_WINDOW)
    }

    #[inline(always)]
    fn next_lane(&self) -> Lane {
        if self.next.sequence() & HALF_WINDOW == 0 { Lane::Even } else { Lane::Odd }
    }

    /// Takes the next packet number. That packet must be delivered, or a `Noop` in its place.
    #[inline(always)]
    pub fn number(&mut self) -> (Header, Lane) {
        let (header, lane) = (self.next, self.next_lane());
        self.next = header.next();
        self.outstanding[lane as usize] += 1;
        (header, lane)
    }

    /// The introduction for a packet with `header`, if it needs one.
    #[inline(always)]
    pub fn introduce(&mut self, header: Header, own: &Identity) -> Option<Introduction> {
        if header.generation() != 0 {
            return None;
        }
        if self.state == State::Unused {
            (self.state, self.owes_noop) = (State::Open, false);
        }
        Some(Introduction { gid: own.gid, qkey: own.qkey, conn_sn: self.conn_sn })
    }

    pub fn in_device(&self) -> usize {
        self.outstanding.iter().map(|&count| usize::from(count)).sum::<usize>()
            - self.parked.len()
            - self.overflow.len()
    }

    pub fn is_accepted(&self) -> bool {
        self.next.generation() != 0
    }

    /// Whether a numbered packet is on its way, whose completion will show if the peer lives.
    fn has_packets(&self) -> bool {
        self.outstanding[Lane::Even as usize] + self.outstanding[Lane::Odd as usize] > 0
    }

    pub fn update_gate(&mut self) {
        self.gate = Gate::empty();
        if self.is_accepted() {
            self.gate.set(Gate::from_bits_retain(self.capabilities.bits()), self.overflow.is_empty());
            self.gate.set(Gate::SEND, self.parked.is_empty());
        }
    }
}

impl<N: Nic> Core<N> {
    /// The open connection to `peer`, made if there is none.
    pub(super) fn connect(&mut self, peer: &Address, handle: N::Handle) -> ConnectionId {
        if let Some(&id) = self.peers.get(&peer.identity) {
            return id;
        }
        let capabilities = self.settings.address.shared_capabilities(peer);
        let key = self.connections.vacant_key() as ConnectionId;
        let id = self.connections.insert(Connection {
            destination: Destination::new(handle.number(), peer.identity.qp, peer.identity.qkey),
            next: Header::default(),
            outstanding: [0; 3],
            max_message: max_message(self.settings.segment.min(peer.segment)) as u16,
            gate: Gate::empty(),
            watched: false,
            scheduled: false,
            queued: false,
            // The handshake starts now, since an RDMA target may stop calling progress later.
            owes_noop: !capabilities.is_empty(),
            state: State::Unused,
            capabilities,
            peer: peer.identity,
            conn_sn: self.next_conn_sn,
            endpoints: Vec::new(),
            waiters: VecDeque::new(),
            sleepers: VecDeque::new(),
            parked: VecDeque::new(),
            allowance: 0,
            overflow: VecDeque::new(),
            retry: RetryTimer::new(Timer::Retry(key)),
            handshake: HandshakeTimer::new(Timer::Handshake(key)),
            awaited_since: None,
            _handle: handle,
        }) as ConnectionId;
        self.next_conn_sn = self.next_conn_sn.wrapping_add(1);
        self.peers.insert(peer.identity, id);
        self.shared.counters.connections.add(1);
        self.tend_later(id);
        id
    }

    /// Opens the connection for all that it now can do, and tells the endpoints that wait.
    pub(super) fn reopen(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id as usize];
        let before = connection.gate;
        connection.update_gate();
        if connection.gate != before || !connection.is_accepted() {
            self.wake_sleepers(id);
        }
    }

    /// Follows up a completion on a watched connection.
    #[inline(never)]
    pub(super) fn follow_completion(&mut self, id: ConnectionId, lane: Lane) {
        let connection = &mut self.connections[id as usize];
        if !connection.parked.is_empty() && lane != Lane::Rdma {
            connection.allowance += 2;
            connection.retry.reset();
        }
        let has_chore = !(connection.parked.is_empty() && connection.overflow.is_empty())
            || connection.endpoints.is_empty();
        let window_opened = lane != Lane::Rdma && connection.outstanding[lane as usize] == 0;
        connection.watched = has_chore || !connection.sleepers.is_empty();
        if has_chore {
            self.tend_later(id);
        }
        if window_opened {
            self.wake_sleepers(id);
        }
        self.make_runnable(id);
    }

    /// Fails every endpoint of a connection. A later endpoint to the peer starts a new one.
    pub(super) fn fail_connection(&mut self, id: ConnectionId, cause: Cause) {
        self.end_connection(id);
        let mut told = false;
        for index in 0..self.connections[id as usize].endpoints.len() {
            told |= self.fail_endpoint(self.connections[id as usize].endpoints[index], cause, told);
        }
        while let Some(mut packet) = self.connections[id as usize].parked.pop_front() {
            self.parked -= 1;
            self.retire(&mut packet.request, Err(cause.error()));
        }
        self.tend_later(id);
    }

    fn end_connection(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id as usize];
        if std::mem::replace(&mut connection.state, State::Ended) != State::Ended {
            self.peers.remove(&connection.peer);
        }
        connection.owes_noop = false;
        connection.handshake.stop(&mut self.shared.agenda);
    }

    /// Queues [`Self::tend`] for the next progress call.
    pub(super) fn tend_later(&mut self, id: ConnectionId) {
        if !std::mem::replace(&mut self.connections[id as usize].queued, true) {
            self.shared.agenda.push_chore(Chore::Connection(id));
        }
    }

    /// Runs [`Self::tend`], or queues it if no slot is free.
    pub(super) fn tend_now(&mut self, id: ConnectionId) {
        if !self.tend(id) {
            self.tend_later(id);
        }
    }

    /// Sends what the connection itself owes, and frees it when it is done with. Returns false if
    /// that needs more slots.
    pub(super) fn tend(&mut self, id: ConnectionId) -> bool {
        if !self.post_overflow(id) {
            return false;
        }
        let connection = &mut self.connections[id as usize];
        connection.owes_noop &= connection.state != State::Ended && !connection.has_packets();
        if !connection.parked.is_empty() {
            connection.watched = true;
            return self.repost(id);
        }
        let kind = if !connection.endpoints.is_empty() {
            if !connection.owes_noop {
                return true;
            }
            Kind::Noop
        } else if connection.in_device() > 0 {
            connection.watched = true;
            return true;
        } else if connection.state == State::Open {
            Kind::Close
        } else {
            self.free_connection(id);
            return true;
        };
        if self.shared.slots.free() == 0 {
            return false;
        }
        let (header, lane) = connection.number();
        connection.owes_noop = false;
        connection.watched |= kind == Kind::Close;
        self.background += 1;
        self.post_empty(Request::bare(id, lane, Flags::CONTROL), header.with(kind, 0), false);
        if kind == Kind::Close {
            self.end_connection(id);
        }
        true
    }

    fn free_connection(&mut self, id: ConnectionId) {
        self.end_connection(id);
        let mut connection = self.connections.remove(id as usize);
        connection.retry.stop(&mut self.shared.agenda);
        if connection.scheduled {
            self.runnable.retain(|&other| other != id);
        }
        if connection.queued {
            self.shared.agenda.withdraw_chore(Chore::Connection(id));
        }
        self.shared.counters.connections.add(-1);
    }
}
