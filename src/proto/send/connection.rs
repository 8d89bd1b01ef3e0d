//! One connection: the sending side of the protocol, shared by all endpoints to one peer.

use std::time::Duration;

use efa_io::wqe::Destination;

use super::backlog::Backlog;
use super::line::Line;
use super::operation::Gate;
use super::window::Window;
use crate::proto::address::{Address, Capabilities, Identity};
use crate::proto::agenda::{Agenda, Backoff, Chore, Timer};
use crate::proto::ids::{ConnectionId, EndpointId};
use crate::proto::nic::{AddressHandle, Nic};
use crate::proto::request::Track;
use crate::proto::settings::Settings;
use crate::proto::shared::Shared;
use crate::proto::wire::{Header, Introduction, max_message};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Nothing has been sent.
    Unused,
    /// Its packets carry an introduction.
    Introduced,
    Accepted,
    /// It has failed, or its `Close` is sent. It goes once its requests and endpoints have.
    Ended,
}

/// It changes only through methods that keep `gate` and `watched` true to the rest.
pub struct Connection<N: Nic> {
    destination: Destination,
    window: Window,
    /// Most bytes in a message.
    max_message: u16,
    /// What may start with no introduction. It lacks what would add to the backlog.
    gate: Gate,
    /// Something waits for its completions.
    watched: bool,
    phase: Phase,
    /// It is among the agenda's chores.
    has_chore: bool,
    owes_noop: bool,
    capabilities: Capabilities,
    id: ConnectionId,
    peer: Identity,
    introduction: Introduction,
    endpoints: Vec<EndpointId>,
    line: Line,
    backlog: Backlog<N>,
    /// Pauses between checks that a peer which has not answered the handshake is still there.
    reminder: Backoff<50_000, 2_000_000>,
    /// When RDMA first had to wait for the handshake.
    awaited_since: Option<Duration>,
    _handle: N::Handle,
}

impl<N: Nic> Connection<N> {
    pub fn new(
        id: ConnectionId,
        conn_sn: u32,
        settings: &Settings,
        peer: &Address,
        handle: N::Handle,
    ) -> Self {
        let (own, capabilities) = (settings.address.identity, settings.address.shared_capabilities(peer));
        Self {
            destination: Destination::new(handle.number(), peer.identity.qp, peer.identity.qkey),
            window: Window::default(),
            max_message: max_message(settings.segment.min(peer.segment)) as u16,
            gate: Gate::empty(),
            watched: true,
            phase: Phase::Unused,
            has_chore: false,
            // The handshake starts now, so that the first RDMA need not wait for it.
            owes_noop: !capabilities.is_empty(),
            capabilities,
            id,
            peer: peer.identity,
            introduction: Introduction { gid: own.gid, qkey: own.qkey, conn_sn },
            endpoints: Vec::new(),
            line: Line::default(),
            backlog: Backlog::new(id),
            reminder: Backoff::new(Timer::Handshake(id)),
            awaited_since: None,
            _handle: handle,
        }
    }

    fn derive(&self) -> (Gate, bool) {
        let mut gate = Gate::empty();
        if self.phase == Phase::Accepted {
            gate.set(Gate::from_bits_retain(self.capabilities.bits()), self.backlog.overflow().is_none());
            gate.set(Gate::SEND, !self.backlog.has_parked());
        }
        (gate, self.has_work_after_completion() || self.line.awaits_completion())
    }

    fn refresh(&mut self) {
        (self.gate, self.watched) = self.derive();
    }

    pub fn has_work_after_completion(&self) -> bool {
        self.backlog.len() > 0 || self.endpoints.is_empty()
    }

    #[inline(always)]
    pub fn is_watched(&self) -> bool {
        self.watched
    }

    /// Whether an operation needs no introduction, and no look at the window.
    #[inline(always)]
    pub fn is_open_for(&self, gate: Gate) -> bool {
        self.gate.contains(gate) && !(gate.contains(Gate::SEND) && self.window.starts_half())
    }

    /// Whether an operation may start.
    pub fn allows(&self, gate: Gate) -> bool {
        self.gate.contains(gate - Gate::SEND)
            && (!gate.contains(Gate::SEND) || (!self.backlog.has_parked() && self.window.is_open()))
    }

    /// Whether both sides have the kind of operation.
    pub fn supports(&self, gate: Gate) -> bool {
        self.capabilities.contains(gate.capabilities())
    }

    #[inline(always)]
    pub fn destination(&self) -> Destination {
        self.destination
    }

    #[inline(always)]
    pub fn max_message(&self) -> u16 {
        self.max_message
    }

    pub fn id(&self) -> ConnectionId {
        self.id
    }

    pub fn peer(&self) -> Identity {
        self.peer
    }

    #[inline(always)]
    pub fn phase(&self) -> Phase {
        self.phase
    }

    #[inline(always)]
    pub fn window(&mut self) -> &mut Window {
        &mut self.window
    }

    pub fn in_device(&self) -> usize {
        self.window.requests() - self.backlog.len()
    }

    pub fn backlog(&self) -> &Backlog<N> {
        &self.backlog
    }

    pub fn change_backlog<T>(&mut self, change: impl FnOnce(&mut Backlog<N>) -> T) -> T {
        let result = change(&mut self.backlog);
        self.refresh();
        result
    }

    pub fn line(&self) -> &Line {
        &self.line
    }

    /// For the scheduler alone.
    pub(super) fn change_line<T>(&mut self, change: impl FnOnce(&mut Line) -> T) -> T {
        let result = change(&mut self.line);
        self.watched = self.derive().1;
        result
    }

    pub fn endpoints(&self) -> &[EndpointId] {
        &self.endpoints
    }

    /// Returns the endpoint's position.
    pub fn add_endpoint(&mut self, id: EndpointId) -> u32 {
        self.endpoints.push(id);
        self.refresh();
        self.endpoints.len() as u32 - 1
    }

    /// Returns the endpoint that has moved to `position`.
    pub fn remove_endpoint(&mut self, position: u32) -> Option<EndpointId> {
        self.endpoints.swap_remove(position as usize);
        self.refresh();
        self.endpoints.get(position as usize).copied()
    }

    /// The introduction for a packet with `header`, if it needs one.
    #[inline(always)]
    pub fn introduce(&mut self, header: Header) -> Option<Introduction> {
        if header.generation() != 0 {
            return None;
        }
        if self.phase == Phase::Unused {
            (self.phase, self.owes_noop) = (Phase::Introduced, false);
        }
        Some(self.introduction)
    }

    /// Takes an `Accept`. Returns whether it is the one that the connection waits for.
    pub fn accept(&mut self, agenda: &mut Agenda, conn_sn: u32, generation: u16) -> bool {
        let awaited = self.introduction.conn_sn == conn_sn && self.phase == Phase::Introduced;
        if awaited {
            self.phase = Phase::Accepted;
            self.window.set_generation(generation);
            self.reminder.stop(agenda);
            self.refresh();
        }
        awaited
    }

    /// Notes that an operation waits for the handshake. Returns whether that is news.
    pub fn await_handshake(&mut self, io: &mut Shared<N>) -> bool {
        let is_news = self.phase != Phase::Accepted && !self.reminder.is_running();
        if is_news {
            let now = io.nic.now();
            self.awaited_since.get_or_insert(now);
            self.reminder.start(&mut io.agenda, || now);
        }
        is_news
    }

    /// The handshake is still unanswered. Returns for how long operations have waited.
    pub fn note_reminder(&mut self, agenda: &mut Agenda, now: Duration) -> Duration {
        self.reminder.expire();
        if self.line.has_sleepers() {
            self.reminder.start(agenda, || now);
        }
        now - self.awaited_since.unwrap_or(now)
    }

    /// Asks that some packet go to the peer, so that its loss shows.
    pub fn owe_noop(&mut self) {
        self.owes_noop = true;
    }

    /// Whether that still takes a `Noop`. Any numbered packet on its way does as well.
    pub fn owes_noop(&mut self) -> bool {
        self.owes_noop &= self.phase != Phase::Ended && self.window.packets() == 0;
        self.owes_noop
    }

    /// Takes a number for a packet of its own.
    pub fn number_control_packet(&mut self) -> (Header, Track) {
        self.owes_noop = false;
        self.window.number()
    }

    /// For the table alone. Returns whether it had not ended before.
    pub(super) fn end(&mut self, agenda: &mut Agenda) -> bool {
        let before = std::mem::replace(&mut self.phase, Phase::Ended);
        self.reminder.stop(agenda);
        self.refresh();
        before != Phase::Ended
    }

    /// Has the next progress call send what it owes.
    pub fn queue_chore(&mut self, agenda: &mut Agenda) {
        if !std::mem::replace(&mut self.has_chore, true) {
            agenda.push_chore(Chore::Connection(self.id));
        }
    }

    /// Notes that its chore leaves the agenda. Returns whether it had one.
    pub fn take_chore(&mut self) -> bool {
        std::mem::take(&mut self.has_chore)
    }

    /// `requests` is how many of its requests are in slots or in its backlog.
    #[cfg(test)]
    pub fn assert_consistent(&self, agenda: &Agenda, requests: usize) {
        assert_eq!((self.gate, self.watched), self.derive());
        assert_eq!(self.window.requests(), requests);
        assert_eq!(usize::from(self.has_chore), agenda.count_chore(Chore::Connection(self.id)));
    }
}
