//! One connection: the sending side of the protocol, shared by all endpoints to one peer.

use std::time::Duration;

use efa_io::sq;
use efa_io::wqe::{Destination, Remote};
use rustc_hash::FxHashSet;

use super::backlog::Backlog;
use super::challenge::Challenge;
use super::line::Line;
use super::open::{OpenEntry, past};
use super::operation::Gate;
use super::unanswered::{Awaited, Unanswered};
use super::window::Window;
use crate::proto::address::{Address, Features, Identity};
use crate::proto::agenda::{Agenda, Backoff, Chore, Timer};
use crate::proto::fault::Cause;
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

/// Whether the host has started anything on it. Until then a failure is no concern of the host's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Usage {
    None,
    /// None, and the handshake has failed.
    Lost(Cause),
    Some,
}

/// What a reminder has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vigil {
    Over,
    /// Operations have waited this long for the handshake, if any do.
    Lasts(Duration),
    /// The peer's device takes every packet, and no process gets them.
    InVain,
}

/// It changes only through methods that keep `gate` and `watched` true to the rest.
pub struct Connection<N: Nic> {
    destination: Destination,
    window: Window,
    /// Most bytes in a message.
    max_message: u16,
    /// What may start with no closer look.
    gate: Gate,
    /// Something waits for its completions.
    watched: bool,
    phase: Phase,
    /// It is among the agenda's chores.
    has_chore: bool,
    owes_noop: bool,
    usage: Usage,
    /// The endpoints whose host wants to hear of the peer's death, and does not yet see to that itself.
    guarded: FxHashSet<EndpointId>,
    /// All that works between the two sides.
    supported: Gate,
    open_entry: Option<OpenEntry>,
    /// Where the last RDMA that was looked at ended.
    remote_end: Remote,
    local_end: u64,
    unanswered: Unanswered,
    id: ConnectionId,
    peer: Identity,
    introduction: Introduction,
    endpoints: Vec<EndpointId>,
    line: Line,
    backlog: Backlog<N>,
    /// Pauses between checks that a peer from which something is awaited is still there.
    reminder: Backoff<50_000, 2_000_000>,
    challenge: Challenge,
    /// When RDMA first had to wait for the handshake.
    awaited_since: Option<Duration>,
    _handle: N::Handle,
}

impl<N: Nic> Connection<N> {
    /// `taken` is a generation that the peer is not to give it.
    pub fn new(
        id: ConnectionId,
        conn_sn: u32,
        taken: u16,
        settings: &Settings,
        peer: &Address,
        handle: N::Handle,
    ) -> Self {
        let own = settings.address.identity;
        let mut supported = Gate::from_bits_retain(settings.address.shared_capabilities(peer).bits());
        supported.set(Gate::ATOMIC, peer.features.contains(Features::ATOMICS));
        Self {
            destination: Destination::new(handle.number(), peer.identity.qp, peer.identity.qkey),
            window: Window::default(),
            max_message: max_message(settings.segment.min(peer.segment)) as u16,
            gate: Gate::empty(),
            watched: true,
            phase: Phase::Unused,
            has_chore: false,
            // The handshake starts now, so that the first RDMA need not wait for it.
            owes_noop: !supported.is_empty(),
            usage: Usage::None,
            guarded: FxHashSet::default(),
            supported: supported | Gate::SEND | Gate::BARE,
            open_entry: None,
            remote_end: Remote { address: 0, key: 0 },
            local_end: 0,
            unanswered: Unanswered::default(),
            id,
            peer: peer.identity,
            introduction: Introduction {
                gid: own.gid,
                qkey: own.qkey,
                conn_sn,
                to: peer.identity.qkey,
                taken,
            },
            endpoints: Vec::new(),
            line: Line::default(),
            backlog: Backlog::new(id),
            reminder: Backoff::new(Timer::Reminder(id)),
            challenge: Challenge::new(peer.attended_depth),
            awaited_since: None,
            _handle: handle,
        }
    }

    /// What may start, the window aside. It lacks what would add to the backlog.
    fn allowed(&self) -> Gate {
        let mut gate = if self.phase == Phase::Accepted { self.supported } else { Gate::SEND };
        for (closed, part) in [
            (self.backlog.overflow().is_some(), Gate::READ | Gate::WRITE),
            (self.backlog.has_parked(), Gate::SEND),
            (self.unanswered.is_full(), Gate::ATOMIC),
        ] {
            gate -= if closed { part } else { Gate::empty() };
        }
        gate
    }

    fn derive(&self) -> (Gate, bool) {
        let is_plain =
            self.phase == Phase::Accepted && self.usage == Usage::Some && self.open_entry.is_none();
        (
            if is_plain { self.allowed() } else { Gate::empty() },
            self.has_work_after_completion() || self.line.awaits_completion(),
        )
    }

    fn refresh(&mut self) {
        (self.gate, self.watched) = self.derive();
    }

    pub fn has_work_after_completion(&self) -> bool {
        self.backlog.len() > 0 || self.endpoints.is_empty() || self.challenge.has_unsent()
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
        self.allowed().contains(gate) && (!gate.contains(Gate::SEND) || self.window.is_open())
    }

    /// Whether both sides have the kind of operation.
    pub fn supports(&self, gate: Gate) -> bool {
        self.supported.contains(gate)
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

    pub fn conn_sn(&self) -> u32 {
        self.introduction.conn_sn
    }

    /// The generation that the peer has given it, or 0.
    pub fn generation(&self) -> u16 {
        self.window.generation()
    }

    /// Whether anything has come back from the peer or its device.
    pub fn has_had_answer(&self) -> bool {
        self.generation() != 0 || self.window.has_moved()
    }

    /// Notes that the host starts something. Returns the failure that has waited for that.
    #[inline(always)]
    pub fn note_use(&mut self) -> Option<Cause> {
        match std::mem::replace(&mut self.usage, Usage::Some) {
            Usage::Some => return None,
            Usage::Lost(cause) => return Some(cause),
            Usage::None => self.refresh(),
        }
        None
    }

    /// Keeps a failure for the host's first operation, unless there has been one. Returns whether it does.
    pub fn defer_failure(&mut self, cause: Cause) -> bool {
        if self.usage == Usage::None {
            self.usage = Usage::Lost(cause);
        }
        self.usage != Usage::Some
    }

    #[inline(always)]
    pub fn open_entry(&mut self) -> Option<&mut OpenEntry> {
        self.open_entry.as_mut()
    }

    pub fn set_open_entry(&mut self, open: OpenEntry) {
        debug_assert!(self.open_entry.is_none());
        (self.open_entry, self.gate) = (Some(open), Gate::empty());
    }

    pub fn take_open_entry(&mut self) -> Option<OpenEntry> {
        let open = self.open_entry.take()?;
        self.remote_end = open.remote_end().unwrap_or(self.remote_end);
        self.local_end = open.local_end().unwrap_or(self.local_end);
        self.refresh();
        Some(open)
    }

    /// Notes an RDMA. Returns whether it starts where the one before ended in the peer's memory.
    pub fn note_remote_end(&mut self, start: Remote, length: u32) -> bool {
        let before = self.open_entry.as_ref().and_then(OpenEntry::remote_end).unwrap_or(self.remote_end);
        self.remote_end = past(start, length);
        before == start
    }

    /// The same for the host's memory.
    pub fn note_local_end(&mut self, range: sq::Buffer) -> bool {
        let before = self.open_entry.as_ref().and_then(OpenEntry::local_end).unwrap_or(self.local_end);
        self.local_end = range.address.wrapping_add(range.length.into());
        before == range.address
    }

    #[inline(always)]
    pub fn await_answer(&mut self, io: &mut Shared<N>, awaited: Awaited) {
        self.unanswered.push(awaited);
        if self.unanswered.is_full() {
            self.refresh();
        }
        self.reminder.start(&mut io.agenda, || io.nic.now());
    }

    /// Notes the answer to atomic operation `number`. Returns that, if it was still awaited.
    pub fn take_answered(&mut self, number: u32) -> Option<Awaited> {
        let (was_full, awaited) = (self.unanswered.is_full(), self.unanswered.answer(number));
        if was_full {
            self.refresh();
        }
        awaited
    }

    pub fn abandon_atomics(&mut self, endpoint: EndpointId) -> Vec<Awaited> {
        self.unanswered.abandon(endpoint)
    }

    #[cfg(test)]
    pub fn awaited_atomics(&self) -> impl Iterator<Item = &Awaited> {
        self.unanswered.awaited()
    }

    /// Pings the peer for an endpoint's sake.
    pub fn guard(&mut self, io: &mut Shared<N>, id: EndpointId) {
        if self.phase != Phase::Ended {
            self.guarded.insert(id);
            self.reminder.start(&mut io.agenda, || io.nic.now());
        }
    }

    pub fn unguard(&mut self, id: EndpointId) {
        self.guarded.remove(&id);
    }

    pub fn has_rdma(&self) -> bool {
        self.window.count(Track::Rdma) > 0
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

    /// Takes an `Accept`, which shows that the peer lives. Returns whether it ends the handshake.
    pub fn accept(&mut self, agenda: &mut Agenda, generation: u16) -> bool {
        let is_first = self.phase == Phase::Introduced;
        if is_first {
            self.phase = Phase::Accepted;
            self.window.set_generation(generation);
        }
        self.challenge.close();
        if !self.awaits_peer() {
            self.reminder.stop(agenda);
            self.reminder.reset();
        }
        self.refresh();
        is_first
    }

    /// Wants the peer to show that it lives, beyond what its device says.
    pub fn challenge(&mut self, io: &mut Shared<N>) {
        if self.phase != Phase::Ended {
            self.challenge.open(|| io.nic.now());
        }
        if self.challenge.is_open() {
            self.reminder.start(&mut io.agenda, || io.nic.now());
        }
    }

    fn awaits_peer(&self) -> bool {
        !self.guarded.is_empty()
            || self.unanswered.len() > 0
            || self.challenge.is_open()
            || (self.phase != Phase::Accepted && self.line.has_sleepers())
    }

    /// Notes that an operation waits for the handshake. Returns whether that is news.
    pub fn await_handshake(&mut self, io: &mut Shared<N>) -> bool {
        let is_news = self.phase != Phase::Accepted && !self.reminder.is_running();
        if is_news {
            self.owes_noop |= self.phase == Phase::Unused;
            self.reminder.start(&mut io.agenda, || io.nic.now());
        }
        if self.phase != Phase::Accepted {
            self.awaited_since.get_or_insert_with(|| io.nic.now());
        }
        is_news
    }

    /// Takes its timer, and has the peer asked again if anything is still awaited. While this side
    /// `may_be_deaf`, the peer's silence counts for nothing.
    pub fn note_reminder(&mut self, agenda: &mut Agenda, now: Duration, may_be_deaf: bool) -> Vigil {
        self.reminder.expire();
        let is_accepted = self.phase == Phase::Accepted;
        if self.awaits_peer() {
            self.reminder.start(agenda, || now);
            if may_be_deaf {
                self.challenge.close();
            }
            self.challenge.open(|| now);
        } else if is_accepted {
            self.reminder.reset();
            return Vigil::Over;
        }
        let may_live = self.challenge.press(now);
        self.refresh();
        let since = self.awaited_since.filter(|_| !is_accepted).unwrap_or(now);
        if may_live { Vigil::Lasts(now - since) } else { Vigil::InVain }
    }

    /// Whether the challenge has a question that the window has room for.
    pub fn has_question(&self) -> bool {
        self.challenge.has_unsent() && self.window.is_open() && !self.endpoints.is_empty()
    }

    pub fn note_question(&mut self) {
        self.challenge.note_sent();
        self.refresh();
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
        self.challenge.close();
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
