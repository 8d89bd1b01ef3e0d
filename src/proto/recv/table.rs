//! All streams, and the indexes that find the one that a packet belongs to.

use std::collections::VecDeque;
use std::time::Duration;

use arrayvec::ArrayVec;
use efa_io::cq::UNKNOWN_AH;
use rustc_hash::FxHashMap;
use slab::Slab;

use super::stream::{State, Stream};
use crate::proto::address::{Gid, Identity};
use crate::proto::ids::StreamId;
use crate::proto::nic::AddressHandle;
use crate::proto::wire::Header;

/// Streams remembered for one queue pair number of one device.
pub const PER_QUEUE_PAIR: usize = 8;

/// Ended streams that are remembered, to recognise their late packets.
const REMEMBERED: usize = 512;

/// Where a packet comes from, as its completion says, and its generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tag(u64);

impl Tag {
    #[inline(always)]
    pub fn new(ah: u16, qp: u16, generation: u16) -> Self {
        Self(u64::from(ah) | u64::from(qp) << 16 | u64::from(generation) << 32)
    }

    fn of<H: AddressHandle>(stream: &Stream<H>, ah: u16) -> Self {
        Self::new(ah, stream.sender().qp, stream.generation())
    }
}

struct Item<H> {
    stream: Stream<H>,
    serial: u32,
    /// Its entries among the ended streams.
    remembered: u16,
}

pub struct Table<H> {
    items: Slab<Item<H>>,
    /// Index of the stream that had the last packet.
    last: usize,
    /// Each stream is also here under the unknown address handle, which a device may report for a
    /// known sender.
    by_tag: FxHashMap<Tag, u32>,
    /// Oldest first.
    by_queue_pair: FxHashMap<(Gid, u16), ArrayVec<StreamId, PER_QUEUE_PAIR>>,
    /// Streams whose senders are known to be gone, oldest first. One whose sender may live is never
    /// forgotten, since its messages would then vanish.
    ended: VecDeque<StreamId>,
    next_serial: u32,
}

impl<H: AddressHandle> Table<H> {
    /// Generations start from `seed`, so that they differ between owners of our queue pair number.
    pub fn new(seed: u32) -> Self {
        Self {
            items: Slab::new(),
            last: 0,
            by_tag: FxHashMap::default(),
            by_queue_pair: FxHashMap::default(),
            ended: VecDeque::new(),
            next_serial: seed,
        }
    }

    pub fn ids(&self) -> Vec<StreamId> {
        self.items.iter().map(|(index, item)| StreamId { index: index as u32, serial: item.serial }).collect()
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }

    #[inline(always)]
    pub fn get(&mut self, id: StreamId) -> Option<&mut Stream<H>> {
        self.item(id).map(|item| &mut item.stream)
    }

    #[inline(always)]
    fn item(&mut self, id: StreamId) -> Option<&mut Item<H>> {
        self.items.get_mut(id.index as usize).filter(|item| item.serial == id.serial)
    }

    /// The stream that had the last packet, and so most likely has the next.
    #[inline(always)]
    pub fn last(&mut self) -> Option<&mut Stream<H>> {
        self.items.get_mut(self.last).map(|item| &mut item.stream)
    }

    #[inline(always)]
    pub fn last_id(&self) -> Option<StreamId> {
        self.items.get(self.last).map(|item| StreamId { index: self.last as u32, serial: item.serial })
    }

    /// Sends every next packet the long way.
    pub fn forget_last(&mut self) {
        self.last = usize::MAX;
    }

    /// Makes the stream with `tag` the last one. Returns whether that is a change.
    #[inline(always)]
    pub fn switch_to(&mut self, tag: Tag) -> bool {
        self.by_tag
            .get(&tag)
            .is_some_and(|&index| std::mem::replace(&mut self.last, index as usize) != self.last)
    }

    #[inline(always)]
    pub fn find_by_tag(&self, tag: Tag) -> Option<StreamId> {
        self.by_tag.get(&tag).map(|&index| StreamId { index, serial: self.items[index as usize].serial })
    }

    pub fn find_by_generation(&self, gid: Gid, qp: u16, generation: u16) -> Option<StreamId> {
        self.by_queue_pair.get(&(gid, qp))?.iter().copied().find(|&id| self[id].generation() == generation)
    }

    /// The streams from one queue pair number, oldest first.
    pub fn siblings(&self, gid: Gid, qp: u16) -> ArrayVec<StreamId, PER_QUEUE_PAIR> {
        self.by_queue_pair.get(&(gid, qp)).cloned().unwrap_or_default()
    }

    /// Adds a dormant stream, for which there is room among its siblings.
    pub fn insert(&mut self, sender: Identity, conn_sn: u32, taken: u16, now: Duration) -> StreamId {
        let (serial, generation) = self.next_generation(&sender, taken);
        let stream = Stream::new(sender, conn_sn, generation, now);
        let tag = Tag::of(&stream, UNKNOWN_AH);
        let id = StreamId { index: self.items.insert(Item { stream, serial, remembered: 0 }) as u32, serial };
        self.by_queue_pair.entry((sender.gid, sender.qp)).or_default().push(id);
        self.by_tag.insert(tag, id.index);
        id
    }

    /// A serial number and a generation for a new stream. With the queue pair number alone, the
    /// generation tells it from all others. Only if a thousand hosts use that number does it take
    /// over the generation of another host's stream, whose address handle has long been known.
    fn next_generation(&mut self, sender: &Identity, taken: u16) -> (u32, u16) {
        let last_choosy = self.next_serial.wrapping_add(Header::GENERATIONS.end.into());
        let mut choosy = true;
        loop {
            self.next_serial = self.next_serial.wrapping_add(1);
            choosy &= self.next_serial != last_choosy;
            let generation = (self.next_serial % u32::from(Header::GENERATIONS.end)) as u16;
            let in_family =
                generation == taken || self.find_by_generation(sender.gid, sender.qp, generation).is_some();
            let shared = self.by_tag.contains_key(&Tag::new(UNKNOWN_AH, sender.qp, generation));
            if Header::GENERATIONS.contains(&generation) && !in_family && !(shared && choosy) {
                return (self.next_serial, generation);
            }
        }
    }

    /// Changes a stream's state, and files it by its address handle.
    pub fn set_state(&mut self, id: StreamId, state: State<H>) {
        if let Some(ah) = self[id].handle().map(H::number) {
            self.untag(id, ah);
        }
        match &state {
            State::Closed => self.untag(id, UNKNOWN_AH),
            State::Dormant => {}
            State::Live(handle) | State::Suspect(handle) => {
                self.by_tag.insert(Tag::of(&self[id], handle.number()), id.index);
            }
        }
        self[id].set_state(state);
    }

    fn untag(&mut self, id: StreamId, ah: u16) {
        let tag = Tag::of(&self[id], ah);
        if self.by_tag.get(&tag) == Some(&id.index) {
            self.by_tag.remove(&tag);
        }
    }

    /// Adds a stream to the ended ones. Returns the oldest of those if it is one too many.
    pub fn remember(&mut self, id: StreamId) -> Option<StreamId> {
        self.item(id)?.remembered += 1;
        self.ended.push_back(id);
        let oldest = if self.ended.len() > REMEMBERED { self.ended.pop_front()? } else { return None };
        let item = self.item(oldest)?;
        item.remembered -= 1;
        (item.remembered == 0 && item.stream.handle().is_none()).then_some(oldest)
    }

    pub fn remove(&mut self, id: StreamId) {
        self.set_state(id, State::Closed);
        let Identity { gid, qp, .. } = *self.items.remove(id.index as usize).stream.sender();
        if let Some(siblings) = self.by_queue_pair.get_mut(&(gid, qp)) {
            siblings.retain(|sibling| *sibling != id);
            if siblings.is_empty() {
                self.by_queue_pair.remove(&(gid, qp));
            }
        }
    }

    /// All streams, after checking them and the indexes.
    #[cfg(test)]
    pub fn checked_streams(&self) -> impl Iterator<Item = &Stream<H>> {
        assert_eq!(self.by_queue_pair.values().map(ArrayVec::len).sum::<usize>(), self.len());
        assert!(self.by_tag.values().all(|&index| self.items.contains(index as usize)));
        self.items.iter().map(|(index, Item { stream, .. })| {
            stream.assert_consistent();
            let filed = |handle: &H| self.by_tag[&Tag::of(stream, handle.number())] as usize == index;
            assert!(stream.handle().is_none_or(filed));
            stream
        })
    }
}

/// For a stream that is known to exist.
impl<H> std::ops::Index<StreamId> for Table<H> {
    type Output = Stream<H>;

    fn index(&self, id: StreamId) -> &Stream<H> {
        &self.items[id.index as usize].stream
    }
}

impl<H> std::ops::IndexMut<StreamId> for Table<H> {
    fn index_mut(&mut self, id: StreamId) -> &mut Stream<H> {
        &mut self.items[id.index as usize].stream
    }
}
