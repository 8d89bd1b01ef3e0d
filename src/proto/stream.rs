//! Streams: the receiving end of each peer's connection, and the tables that find them.

use std::collections::VecDeque;
use std::time::Duration;

use arrayvec::ArrayVec;
use efa_io::cq::UNKNOWN_AH;
use rustc_hash::FxHashMap;
use slab::Slab;
use zerocopy::{IntoBytes, transmute};

use super::Core;
use super::address::{Gid, Identity};
use super::agenda::Timer;
use super::nic::{AddressHandle, Nic};
use super::probe::Replies;
use super::receive::Packet;
use super::wire::{Header, Kind};

/// Streams remembered for one queue pair number of one device.
const PER_QUEUE_PAIR: usize = 8;
/// Streams remembered without an address handle: those whose senders may live, and ended ones.
const REMEMBERED: [usize; 2] = [8192, 512];
/// How long the packets behind a gap are kept once their sender is gone.
const DISCARD_DELAY: Duration = Duration::from_secs(1);
/// Pause before a dormant stream asks again for an address handle.
const REVIVAL_DELAY: Duration = Duration::from_millis(10);

pub(super) use super::ids::StreamId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Live,
    /// Its queue pair number has shown up with another qkey. It delivers nothing until a probe has
    /// told which of the two is the earlier owner.
    Suspect,
    /// It has no address handle, since its sender seems gone or the device had none to give. Its
    /// packets still count, and bring it back.
    Dormant,
    /// Kept only to recognise late and replayed packets.
    Closed,
}

/// Where a packet comes from, as its completion says, and its generation.
pub(super) type Tag = u64;

#[inline(always)]
pub(super) fn tag(ah: u16, qp: u16, generation: u16) -> Tag {
    u64::from(ah) | u64::from(qp) << 16 | u64::from(generation) << 32
}

/// What the completion of a stream's next message says, but for the message id.
#[derive(Clone, Copy, Debug, IntoBytes)]
#[repr(C)]
pub(super) struct Expected {
    pub ah: u16,
    pub qp: u16,
    pub header: Header,
}

impl Expected {
    #[inline(always)]
    pub fn is(self, other: Self) -> bool {
        let words: [u64; 2] = transmute!([self, other]);
        words[0] == words[1]
    }
}

pub(super) struct Stream<N: Nic> {
    pub expected: Expected,
    /// It is live and holds no packet.
    pub smooth: bool,
    pub state: State,
    /// The `Accept` or `Probe` that it has to send.
    pub owes: Option<Kind>,
    /// One of those is queued or in the device.
    pub replying: bool,
    /// It is in the order of probing.
    pub listed: bool,
    /// It has lost an address handle, so a completion may name one that it no longer has.
    pub was_dormant: bool,
    /// Its entries among the retired streams.
    remembered: u16,
    pub sender: Identity,
    pub conn_sn: u32,
    serial: u32,
    /// Packets from the expected one on, with gaps.
    pub held: VecDeque<Option<Packet>>,
    pub handle: Option<N::Handle>,
    pub created: Duration,
    /// The earliest time to probe it or, if it is dormant, to bring it back.
    pub next_try: Duration,
    /// What it expected when probing last came by.
    pub expected_before: Header,
}

impl<N: Nic> Stream<N> {
    pub fn update_smooth(&mut self) {
        self.smooth = self.state == State::Live && self.held.is_empty();
    }

    fn tag(&self, ah: u16) -> Tag {
        tag(ah, self.sender.qp, self.expected.header.generation())
    }
}

pub(super) struct Streams<N: Nic> {
    pub all: Slab<Stream<N>>,
    /// Index of the stream that had the last packet.
    pub last: usize,
    /// Each stream is also here under the unknown address handle, which a device reports for a
    /// known sender while its handle is new.
    by_tag: FxHashMap<Tag, u32>,
    /// Oldest first.
    by_queue_pair: FxHashMap<(Gid, u16), ArrayVec<u32, PER_QUEUE_PAIR>>,
    /// Streams whose senders may come back, and those that are known to be over. Oldest first.
    retired: [VecDeque<StreamId>; 2],
    next_serial: u32,
    pub replies: Replies<N::Handle>,
    /// The bytes of the packet being delivered, if it has no buffer.
    pub spilled: Box<[u64]>,
}

impl<N: Nic> Streams<N> {
    /// Generations start from `seed`, so that they differ between owners of our queue pair number.
    pub fn new(seed: u32) -> Self {
        Self {
            all: Slab::new(),
            last: 0,
            by_tag: FxHashMap::default(),
            by_queue_pair: FxHashMap::default(),
            retired: Default::default(),
            next_serial: seed,
            replies: Replies::default(),
            spilled: Box::default(),
        }
    }

    pub fn get(&mut self, stream: StreamId) -> Option<&mut Stream<N>> {
        self.all.get_mut(stream.index as usize).filter(|found| found.serial == stream.serial)
    }

    pub fn reference(&self, index: usize) -> StreamId {
        StreamId { index: index as u32, serial: self.all[index].serial }
    }

    #[inline(always)]
    pub fn find_by_tag(&self, tag: Tag) -> Option<usize> {
        self.by_tag.get(&tag).map(|&index| index as usize)
    }

    pub fn find_by_generation(&self, gid: Gid, qp: u16, generation: u16) -> Option<usize> {
        let mut siblings = self.by_queue_pair.get(&(gid, qp))?.iter().map(|&index| index as usize);
        siblings.find(|&index| self.all[index].expected.header.generation() == generation)
    }

    /// The streams from one queue pair number, oldest first.
    pub fn siblings(&self, sender: &Identity) -> ArrayVec<u32, PER_QUEUE_PAIR> {
        self.by_queue_pair.get(&(sender.gid, sender.qp)).cloned().unwrap_or_default()
    }

    /// A serial number and a generation for a new stream. With the queue pair number alone, the
    /// generation tells it from all others. Only if a thousand hosts use that number does it take
    /// over the generation of another host's stream, whose address handle has long been known.
    fn next_generation(&mut self, sender: &Identity) -> (u32, u16) {
        let last_choosy = self.next_serial.wrapping_add(Header::GENERATIONS.end.into());
        let mut choosy = true;
        loop {
            self.next_serial = self.next_serial.wrapping_add(1);
            choosy &= self.next_serial != last_choosy;
            let generation = (self.next_serial % u32::from(Header::GENERATIONS.end)) as u16;
            let in_family = self.find_by_generation(sender.gid, sender.qp, generation).is_some();
            let shared = self.by_tag.contains_key(&tag(UNKNOWN_AH, sender.qp, generation));
            if Header::GENERATIONS.contains(&generation) && !in_family && !(shared && choosy) {
                return (self.next_serial, generation);
            }
        }
    }

    fn untag(&mut self, index: usize, ah: u16) {
        let tag = self.all[index].tag(ah);
        if self.find_by_tag(tag) == Some(index) {
            self.by_tag.remove(&tag);
        }
    }

    /// Gives the stream an address handle or takes it away, and files it accordingly.
    fn set_handle(&mut self, index: usize, handle: Option<N::Handle>, state: State) {
        if self.all[index].handle.is_some() {
            self.untag(index, self.all[index].expected.ah);
        }
        let stream = &mut self.all[index];
        stream.expected.ah = handle.as_ref().map_or(UNKNOWN_AH, AddressHandle::number);
        (stream.handle, stream.state) = (handle, state);
        stream.update_smooth();
        if state == State::Closed {
            self.untag(index, UNKNOWN_AH);
        } else if stream.handle.is_some() {
            self.by_tag.insert(stream.tag(stream.expected.ah), index as u32);
        }
    }
}

impl<N: Nic> Core<N> {
    /// The stream for the connection `conn_sn` of `sender`, made if this is its first packet.
    pub(super) fn find_or_open_stream(&mut self, sender: Identity, conn_sn: u32) -> Option<usize> {
        let siblings = self.streams.siblings(&sender);
        let mut later_connections = 0;
        for &index in &siblings {
            let stream = &self.streams.all[index as usize];
            if stream.sender == sender {
                if stream.conn_sn == conn_sn {
                    return Some(index as usize);
                }
                later_connections += usize::from(is_before(conn_sn, stream.conn_sn));
            }
        }
        // A connection starts only after the one before has delivered all or failed, so this is a
        // replay from one that has been forgotten.
        if later_connections >= PER_QUEUE_PAIR / 2 {
            return None;
        }
        if siblings.is_full() {
            let worth = |&index: &usize| {
                let stream = &self.streams.all[index];
                (stream.state != State::Closed, stream.handle.is_some())
            };
            self.remove_stream(siblings.iter().map(|&index| index as usize).min_by_key(worth)?);
        }
        self.probe_some();
        let index = self.insert_stream(sender, conn_sn);
        self.revive(index);
        for sibling in self.streams.siblings(&sender) {
            self.supersede(sibling as usize, &sender, conn_sn);
        }
        Some(index)
    }

    fn insert_stream(&mut self, sender: Identity, conn_sn: u32) -> usize {
        let streams = &mut self.streams;
        let (serial, generation) = streams.next_generation(&sender);
        let header = Header::default().with_generation(generation);
        let index = streams.all.insert(Stream {
            expected: Expected { ah: UNKNOWN_AH, qp: sender.qp, header },
            smooth: false,
            state: State::Dormant,
            owes: None,
            replying: false,
            listed: false,
            was_dormant: false,
            remembered: 0,
            sender,
            conn_sn,
            serial,
            held: VecDeque::new(),
            handle: None,
            created: self.shared.nic.now(),
            next_try: Duration::ZERO,
            expected_before: header,
        });
        streams.by_queue_pair.entry((sender.gid, sender.qp)).or_default().push(index as u32);
        streams.by_tag.insert(tag(UNKNOWN_AH, sender.qp, generation), index as u32);
        index
    }

    /// Deals with an earlier stream from the queue pair number on which `sender` has opened one.
    fn supersede(&mut self, index: usize, sender: &Identity, conn_sn: u32) {
        let Some(stream) = self.streams.all.get(index) else { return };
        // The new stream may be a straggler's, so only a probe can end this one, and that needs a handle.
        if stream.state == State::Dormant && stream.sender != *sender {
            self.revive(index);
        }
        let stream = &mut self.streams.all[index];
        match (stream.state, stream.sender == *sender) {
            (State::Live, true) if is_before(stream.conn_sn, conn_sn) => {
                self.retire_stream(index, State::Dormant, true)
            }
            (State::Live, false) => {
                (stream.state, stream.smooth) = (State::Suspect, false);
                self.owe_reply(self.streams.reference(index), Kind::Probe);
            }
            _ => {}
        }
    }

    /// Tries to make a dormant stream live, and to tell its sender so.
    pub(super) fn revive(&mut self, index: usize) {
        let (now, reference) = (self.shared.nic.now(), self.streams.reference(index));
        let stream = &mut self.streams.all[index];
        if now < stream.next_try {
            return;
        }
        match self.shared.nic.resolve(stream.sender.gid) {
            Ok(handle) => {
                self.streams.set_handle(index, Some(handle), State::Live);
                self.shared.counters.streams.add(1);
                self.list_for_probing(reference);
                self.owe_reply(reference, Kind::Accept);
            }
            Err(error) => {
                if std::mem::replace(&mut stream.next_try, now + REVIVAL_DELAY).is_zero() {
                    self.remember(reference, false);
                }
                self.shared.nic.warn(error);
                self.probe_all();
            }
        }
    }

    /// Frees the stream's address handle. `over` says that its sender will not come back.
    pub(super) fn retire_stream(&mut self, index: usize, state: State, over: bool) {
        let reference = self.streams.reference(index);
        let stream = &mut self.streams.all[index];
        let was_live = stream.handle.is_some();
        stream.was_dormant = true;
        (stream.owes, stream.next_try) = (None, self.shared.nic.now().max(Duration::from_nanos(1)));
        if state == State::Closed {
            self.discard_held(index);
        } else if over && !stream.held.is_empty() {
            self.shared.agenda.start_timer(self.shared.nic.now() + DISCARD_DELAY, Timer::Discard(reference));
        }
        self.streams.set_handle(index, None, state);
        if was_live {
            self.shared.counters.streams.add(-1);
            self.remember(reference, over);
        }
    }

    /// Adds a stream to the retired ones, and forgets the oldest of those if there are too many.
    fn remember(&mut self, stream: StreamId, over: bool) {
        self.streams.all[stream.index()].remembered += 1;
        let retired = &mut self.streams.retired[usize::from(over)];
        retired.push_back(stream);
        if retired.len() > REMEMBERED[usize::from(over)]
            && let Some(oldest) = retired.pop_front()
            && let Some(stream) = self.streams.get(oldest)
        {
            stream.remembered -= 1;
            if stream.remembered == 0 && stream.handle.is_none() {
                self.remove_stream(oldest.index());
            }
        }
    }

    /// The sender is gone and its last packets have had time to arrive, so the gap is for good.
    pub(super) fn handle_discard_timer(&mut self, reference: StreamId) {
        if self
            .streams
            .get(reference)
            .is_some_and(|stream| stream.state == State::Dormant && !stream.held.is_empty())
        {
            self.retire_stream(reference.index as usize, State::Closed, true);
        }
    }

    fn discard_held(&mut self, index: usize) {
        for packet in std::mem::take(&mut self.streams.all[index].held).into_iter().flatten() {
            self.shared.counters.dropped.add(1);
            self.discard(&packet);
        }
    }

    fn remove_stream(&mut self, index: usize) {
        self.discard_held(index);
        self.shared.counters.streams.add(-i64::from(self.streams.all[index].handle.is_some()));
        self.streams.set_handle(index, None, State::Closed);
        let stream = self.streams.all.remove(index);
        let key = (stream.sender.gid, stream.sender.qp);
        if let Some(siblings) = self.streams.by_queue_pair.get_mut(&key) {
            siblings.retain(|sibling| *sibling as usize != index);
            if siblings.is_empty() {
                self.streams.by_queue_pair.remove(&key);
            }
        }
    }
}

impl StreamId {
    pub fn index(self) -> usize {
        self.index as usize
    }
}

/// Orders connection sequence numbers, which wrap.
fn is_before(first: u32, second: u32) -> bool {
    (first.wrapping_sub(second) as i32) < 0
}
