//! One stream: its state, the packets that it puts in order, and what it owes its sender.

use std::collections::VecDeque;
use std::time::Duration;

use efa_io::cq::UNKNOWN_AH;
use zerocopy::{IntoBytes, transmute};

use super::answers::Answers;
use super::packet::Packet;
use crate::proto::address::Identity;
use crate::proto::nic::AddressHandle;
use crate::proto::wire::{Header, REORDER_LIMIT};

/// The longest that a live sender is spared another probe. A younger one is spared for its age.
const LONGEST_RESPITE: Duration = Duration::from_secs(10);
/// Pause before a dormant stream asks again for an address handle.
const REVIVAL_DELAY: Duration = Duration::from_millis(10);

/// Timeouts in a row after which a sender counts as gone. A live one may well miss one.
const TIMEOUTS: u8 = 3;

pub enum State<H> {
    Live(H),
    /// Its queue pair number has shown up with another qkey. It delivers nothing until a probe has
    /// told which of the two is the earlier owner.
    Suspect(H),
    /// It has no address handle, since its sender seems gone or the device had none to give. Its
    /// packets still count, and bring it back.
    Dormant,
    /// Kept only to recognise late and replayed packets.
    Closed,
}

/// What a stream sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reply {
    Probe,
    /// It serves as a probe too.
    Accept,
}

/// What the completion of a stream's next message says, but for the message id.
#[derive(Clone, Copy, Debug, IntoBytes)]
#[repr(C)]
pub struct Expected {
    pub ah: u16,
    pub qp: u16,
    pub header: Header,
}

pub struct Stream<H> {
    expected: Expected,
    /// It is live and holds no packet, so the next one can be delivered where it is.
    in_step: bool,
    state: State<H>,
    /// Packets from the expected one on, with gaps.
    held: VecDeque<Option<Packet>>,
    sender: Identity,
    conn_sn: u32,
    answers: Answers,
    /// The start of a message whose rest is in the next packet.
    head: Option<Box<[u8]>>,
    /// Replies in a row that have timed out.
    timeouts: u8,
    owes: Option<Reply>,
    /// A reply is queued or in the device.
    replying: bool,
    /// It has lost an address handle, so a completion may name one that it no longer has.
    was_dormant: bool,
    created: Duration,
    /// The earliest time to probe it or, if it is dormant, to bring it back.
    next_try: Duration,
    /// What it expected when probing last came by.
    expected_before: Header,
}

impl<H: AddressHandle> Stream<H> {
    /// A dormant stream.
    pub fn new(sender: Identity, conn_sn: u32, generation: u16, now: Duration) -> Self {
        let header = Header::default().with_generation(generation);
        Self {
            expected: Expected { ah: UNKNOWN_AH, qp: sender.qp, header },
            in_step: false,
            state: State::Dormant,
            held: VecDeque::new(),
            sender,
            conn_sn,
            answers: Answers::default(),
            head: None,
            timeouts: 0,
            owes: None,
            replying: false,
            was_dormant: false,
            created: now,
            next_try: now,
            expected_before: header,
        }
    }

    pub fn sender(&self) -> &Identity {
        &self.sender
    }

    pub fn conn_sn(&self) -> u32 {
        self.conn_sn
    }

    pub fn generation(&self) -> u16 {
        self.expected.header.generation()
    }

    pub fn state(&self) -> &State<H> {
        &self.state
    }

    pub fn handle(&self) -> Option<&H> {
        if let State::Live(handle) | State::Suspect(handle) = &self.state { Some(handle) } else { None }
    }

    pub fn is_suspect(&self) -> bool {
        matches!(self.state, State::Suspect(_))
    }

    pub fn is_dormant(&self) -> bool {
        matches!(self.state, State::Dormant)
    }

    pub fn was_dormant(&self) -> bool {
        self.was_dormant
    }

    /// For the table alone, which files a stream by its address handle.
    pub(super) fn set_state(&mut self, state: State<H>) {
        self.state = state;
        self.expected.ah = self.handle().map_or(UNKNOWN_AH, H::number);
        self.refresh();
    }

    /// Moves between live and suspect, if it is either.
    pub fn set_suspect(&mut self, suspect: bool) {
        self.state = match std::mem::replace(&mut self.state, State::Closed) {
            State::Live(handle) | State::Suspect(handle) if suspect => State::Suspect(handle),
            State::Suspect(handle) => State::Live(handle),
            other => other,
        };
        self.refresh();
    }

    fn refresh(&mut self) {
        self.in_step = self.is_in_step();
    }

    fn is_in_step(&self) -> bool {
        matches!(self.state, State::Live(_)) && self.held.is_empty() && self.head.is_none()
    }

    /// Whether `arrived` is the next packet, and nothing else is going on.
    #[inline(always)]
    pub fn is_next(&self, arrived: Expected) -> bool {
        let words: [u64; 2] = transmute!([self.expected, arrived]);
        self.in_step && words[0] == words[1]
    }

    /// Counts the next packet as delivered.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.expected.header = self.expected.header.next();
    }

    /// How far ahead the packet belongs, unless it is stale or a duplicate.
    pub fn place_for(&self, header: Header) -> Option<usize> {
        let distance = header.distance_from(self.expected.header);
        let is_free = distance < REORDER_LIMIT && self.held.get(distance).is_none_or(Option::is_none);
        (is_free && !matches!(self.state, State::Closed)).then_some(distance)
    }

    /// Keeps a packet at the place that [`Self::place_for`] gave.
    pub fn hold(&mut self, distance: usize, packet: Packet) {
        if self.held.len() <= distance {
            self.held.resize_with(distance + 1, || None);
        }
        self.held[distance] = Some(packet);
        self.refresh();
    }

    /// The next packet, if it has arrived and may be delivered.
    pub fn pop_ready(&mut self) -> Option<Packet> {
        if self.is_suspect() {
            return None;
        }
        let packet = self.held.front_mut()?.take()?;
        self.held.pop_front();
        self.advance();
        self.refresh();
        Some(packet)
    }

    /// Keeps the start of a message, and returns the one that was kept.
    #[inline(always)]
    pub fn replace_head(&mut self, head: Option<Box<[u8]>>) -> Option<Box<[u8]>> {
        let before = std::mem::replace(&mut self.head, head);
        self.refresh();
        before
    }

    pub fn answers(&mut self) -> &mut Answers {
        &mut self.answers
    }

    /// Counts a reply that has timed out, or else starts anew. Returns whether the sender counts as gone.
    pub fn note_timeout(&mut self, timed_out: bool) -> bool {
        self.timeouts = if timed_out { self.timeouts.saturating_add(1) } else { 0 };
        self.timeouts >= TIMEOUTS
    }

    pub fn held(&self) -> usize {
        self.held.iter().flatten().count()
    }

    pub fn held_packets(&mut self) -> impl Iterator<Item = &mut Packet> {
        self.held.iter_mut().flatten()
    }

    pub fn take_held(&mut self) -> impl Iterator<Item = Packet> + use<H> {
        let held = std::mem::take(&mut self.held);
        self.refresh();
        held.into_iter().flatten()
    }

    /// Notes a reply to send. Returns whether none is on its way, so that the caller has to send it.
    pub fn owe(&mut self, reply: Reply) -> bool {
        if self.handle().is_none() {
            return false;
        }
        self.owes = self.owes.max(Some(reply));
        !std::mem::replace(&mut self.replying, true)
    }

    pub fn owes(&self) -> Option<Reply> {
        self.owes
    }

    /// The reply that it owed is in the device.
    pub fn note_reply_posted(&mut self) {
        self.owes = None;
    }

    /// No reply is queued or in the device any more.
    pub fn stop_replying(&mut self) {
        self.replying = false;
    }

    /// Whether to probe now: if that is `urgent`, or else if it has been silent since the last call.
    pub fn is_due_for_probe(&mut self, now: Duration, urgent: bool) -> bool {
        let silent =
            std::mem::replace(&mut self.expected_before, self.expected.header) == self.expected.header;
        let due = !self.replying && (urgent || (silent && self.may_try(now)));
        if due {
            self.next_try = now + (now - self.created).min(LONGEST_RESPITE);
        }
        due
    }

    pub fn may_try(&self, now: Duration) -> bool {
        now >= self.next_try
    }

    /// The device had no address handle for it.
    pub fn note_refusal(&mut self, now: Duration) {
        self.next_try = now + REVIVAL_DELAY;
    }

    /// It is about to give up its address handle.
    pub fn note_retirement(&mut self, now: Duration) {
        (self.was_dormant, self.owes, self.next_try) = (true, None, now);
        self.timeouts = 0;
    }

    #[cfg(test)]
    pub fn assert_consistent(&self) {
        assert_eq!(self.in_step, self.is_in_step());
        assert_eq!(self.expected.ah, self.handle().map_or(UNKNOWN_AH, H::number));
    }
}
