//! The direct data path: the three rings, driven with no library call.
//!
//! The send queue and the doorbells are device memory that must never be read, so no reference
//! points into them, and every access is a volatile store through a raw pointer.

use std::ptr::{self, NonNull};

use efa_io::wqe::{self, Wqe};
use efa_io::{cq, rq};
use zerocopy::transmute;

use super::barrier;
use super::data_path::{DataPath, Tally};
use super::plan::CQ_DOORBELL_BATCH;
use super::queue_pair::QueuePair;
use super::sys::{efadv_cq_attr, efadv_wq_attr};
use crate::proto::Queue;
use crate::proto::address::Gid;

/// A register of the device.
#[derive(Clone, Copy)]
struct Doorbell(NonNull<u32>);

impl Doorbell {
    /// Tells the device a count, modulo 65536, and any higher `bits`.
    #[inline(always)]
    fn ring(self, count: u32, bits: u32) {
        // SAFETY: the library gave this aligned word, which stays mapped while the rings' owner lives.
        unsafe { self.0.write_volatile(count & 0xffff | bits) };
    }
}

/// Whether a ring's position and lap can be told from a 16-bit count.
fn is_countable(buffer: *mut u8, depth: u32) -> bool {
    !buffer.is_null() && depth.is_power_of_two() && depth <= 1 << 16
}

/// A send or receive queue, and the free-running count of the entries that have gone through it.
struct WorkRing<T> {
    base: *mut T,
    /// A power of two.
    depth: u32,
    count: u32,
    doorbell: Doorbell,
}

impl<T> WorkRing<T> {
    /// Takes a ring that the library describes, if its entries are of type `T`.
    fn new(attr: &efadv_wq_attr) -> Option<Self> {
        let known = attr.entry_size as usize == size_of::<T>() && is_countable(attr.buffer, attr.num_entries);
        let doorbell = Doorbell(NonNull::new(attr.doorbell)?);
        known.then_some(Self { base: attr.buffer.cast(), depth: attr.num_entries, count: 0, doorbell })
    }

    fn end(&self) -> *mut T {
        self.base.wrapping_add(self.depth as usize)
    }
}

/// Marks the branch that calls it as rare.
#[cold]
#[inline(always)]
fn rarely() {}

/// The rings of one queue pair, whose send queue has entries of type `E`.
pub struct Direct<E, Owner = Box<QueuePair>> {
    send: WorkRing<E>,
    /// Where the next entry goes, unless that is the ring's end.
    next_entry: *mut E,
    /// From here on there is more to posting than a copy. It is the ring's end, or null if writes get
    /// the hint, so that one comparison covers both.
    plain_end: *mut E,
    /// Zero or [`wqe::PHASE`].
    send_phase: u64,
    /// Entries written since the last doorbell. Always below `max_batch`.
    unrung: u32,
    max_batch: u32,
    receive: WorkRing<rq::Descriptor>,
    completions: CompletionRing,
    /// The count of completions when the other rings were last at their start.
    completed_before: u32,
    reports_senders: bool,
    /// Keeps the rings mapped, and others away from them.
    owner: Owner,
}

// SAFETY: the pointers lead to rings and doorbells that only this value uses, and a mapping is the same
// in every thread.
unsafe impl<E> Send for Direct<E> {}

struct CompletionRing {
    base: *const u8,
    /// A power of two, and a multiple of the batch.
    depth: u32,
    stride: usize,
    /// Completions taken before the current batch.
    count: u32,
    /// Where the next completion will be.
    next: *const u8,
    /// Where the current batch ends.
    batch_end: *const u8,
    /// The phase that the next completion will have.
    phase: u8,
    /// The count of events read, in its place in the doorbell word.
    command: u32,
    doorbell: Option<Doorbell>,
}

impl CompletionRing {
    fn new(attr: &efadv_cq_attr) -> Option<Self> {
        let (depth, stride) = (attr.num_entries, attr.entry_size as usize);
        let known = is_countable(attr.buffer, depth)
            && depth >= CQ_DOORBELL_BATCH
            && stride >= size_of::<cq::Entry>()
            && stride.is_multiple_of(8);
        known.then_some(Self {
            base: attr.buffer,
            depth,
            stride,
            count: 0,
            next: attr.buffer,
            batch_end: attr.buffer.wrapping_add(CQ_DOORBELL_BATCH as usize * stride),
            phase: cq::FLAG_PHASE,
            command: 0,
            doorbell: NonNull::new(attr.doorbell).map(Doorbell),
        })
    }

    /// Once per batch: wraps around if need be, and gives the places back to the device.
    #[inline(always)]
    fn finish_batch(&mut self) {
        self.count = self.count.wrapping_add(CQ_DOORBELL_BATCH);
        self.next = self.base.wrapping_add((self.count & (self.depth - 1)) as usize * self.stride);
        self.batch_end = self.next.wrapping_add(CQ_DOORBELL_BATCH as usize * self.stride);
        self.phase = u8::from(self.count & self.depth == 0);
        if let Some(doorbell) = self.doorbell {
            barrier::from_device();
            doorbell.ring(self.count, self.command);
        }
    }

    fn taken(&self) -> u32 {
        let left_in_batch = (self.batch_end.addr() - self.next.addr()) / self.stride;
        self.count.wrapping_add(CQ_DOORBELL_BATCH - left_in_batch as u32)
    }

    /// Asks for an event on the next completion, after `events_read` more have been read.
    fn arm(&mut self, events_read: u32) {
        let sequence = (self.command >> cq::DOORBELL_CMD_SN_SHIFT).wrapping_add(events_read) % 4;
        self.command = sequence << cq::DOORBELL_CMD_SN_SHIFT;
        if let Some(doorbell) = self.doorbell {
            barrier::from_device();
            doorbell.ring(self.taken(), self.command | cq::DOORBELL_ARM);
            barrier::full();
        }
    }
}

/// What the library says about the rings, and what is to be done with them.
struct Description {
    send: efadv_wq_attr,
    receive: efadv_wq_attr,
    completions: efadv_cq_attr,
    hint_writes: bool,
    reports_senders: bool,
}

impl Description {
    fn of(pair: &QueuePair) -> Option<Self> {
        let (query, (mut send, mut receive)) =
            (pair.device().library().efadv_query_qp_wqs?, Default::default());
        // SAFETY: the queue pair is live, and the query fills zeroed structs whose size it is told.
        let result =
            unsafe { query(pair.as_ptr(), &mut send, &mut receive, size_of::<efadv_wq_attr>() as u32) };
        (result == 0 && pair.plan().direct).then_some(Self {
            send,
            receive,
            completions: pair.completions().ring()?,
            hint_writes: pair.plan().hint_writes,
            reports_senders: pair.completions().reports_senders(),
        })
    }
}

impl<E: Wqe, Owner> Direct<E, Owner> {
    /// # Safety
    /// The rings are unused, stay mapped while `owner` lives, and are driven by nothing else. The
    /// rules of [`DataPath::attach`] are kept.
    unsafe fn new(rings: &Description, owner: Owner) -> Result<Self, Owner> {
        let known = (
            WorkRing::new(&rings.send),
            WorkRing::new(&rings.receive),
            CompletionRing::new(&rings.completions),
        );
        let ((Some(send), Some(receive), Some(completions)), max_batch @ 1..) = (known, rings.send.max_batch)
        else {
            return Err(owner);
        };
        Ok(Self {
            next_entry: send.base,
            plain_end: if rings.hint_writes { ptr::null_mut() } else { send.end() },
            send,
            send_phase: 0,
            unrung: 0,
            max_batch,
            receive,
            reports_senders: rings.reports_senders && completions.stride >= size_of::<(cq::Entry, Gid)>(),
            completions,
            completed_before: 0,
            owner,
        })
    }

    /// Copies all of `entry` into the next place of the send queue.
    #[inline(always)]
    fn write(&mut self, entry: &E, id: u16) {
        let (mut target, mut second) = (self.next_entry, entry.as_ref()[1]);
        if target >= self.plain_end {
            rarely();
            if target == self.send.end() {
                target = self.send.base;
                self.send_phase ^= wqe::PHASE;
            }
            if self.plain_end.is_null() && entry.is_small_write() {
                second |= wqe::PACKET_RATE_HINT;
            }
        }
        let first = wqe::first_word(entry, id, self.send_phase);
        for (index, line) in entry.as_ref().as_chunks::<8>().0.iter().enumerate() {
            let mut line = *line;
            if index == 0 {
                (line[0], line[1]) = (first, second);
            }
            // SAFETY: `target` is a place of the ring, which is free since the caller had a credit.
            unsafe { barrier::store_line(target.cast::<u64>().add(8 * index), line) };
        }
        self.next_entry = target.wrapping_add(1);
        self.send.count = self.send.count.wrapping_add(1);
    }

    #[inline(always)]
    fn ring_send(&mut self) {
        self.unrung = 0;
        let count = self.send.count;
        barrier::flush_writes();
        self.send.doorbell.ring(count, 0);
    }
}

impl<E: Wqe, Owner> Queue for Direct<E, Owner> {
    type Entry = E;

    #[inline(always)]
    fn post(&mut self, entry: &E, id: u16) {
        barrier::flush_writes();
        self.write(entry, id);
        self.ring_send();
    }

    #[inline(always)]
    fn post_batched(&mut self, entry: &E, id: u16) -> bool {
        if self.unrung == 0 {
            barrier::flush_writes();
        } else {
            // The device may fetch the entry's payload before the doorbell.
            barrier::to_device();
        }
        self.write(entry, id);
        self.unrung += 1;
        self.unrung == self.max_batch && self.ring()
    }

    #[inline(always)]
    fn ring(&mut self) -> bool {
        let waiting = self.unrung > 0;
        if waiting {
            self.ring_send();
        }
        waiting
    }

    #[inline(always)]
    fn post_receive(&mut self, descriptor: rq::Descriptor) {
        let (ring, words): (_, [u64; 2]) = (&mut self.receive, transmute!(descriptor));
        // SAFETY: the mask keeps the place inside the ring, and it is free since the caller had a credit.
        unsafe {
            let target = ring.base.add((ring.count & (ring.depth - 1)) as usize).cast::<u64>();
            target.write_volatile(words[0]);
            target.add(1).write_volatile(words[1]);
        }
        ring.count = ring.count.wrapping_add(1);
    }

    #[inline(always)]
    fn ring_receives(&mut self) {
        // The device must not refill a buffer before our last loads from it.
        barrier::from_device();
        barrier::to_device();
        self.receive.doorbell.ring(self.receive.count, 0);
    }

    #[inline(always)]
    fn has_completion(&mut self) -> bool {
        let ring = &self.completions;
        // SAFETY: `next` is an entry of the ring.
        let flags = unsafe { ring.next.add(std::mem::offset_of!(cq::Entry, flags)).read_volatile() };
        flags & cq::FLAG_PHASE == ring.phase
    }

    #[inline(always)]
    fn poll(&mut self) -> Option<cq::Entry> {
        if !self.has_completion() {
            return None;
        }
        barrier::from_device();
        let ring = &mut self.completions;
        let words = ring.next.cast::<u64>();
        // SAFETY: the entry is aligned, and its phase says that the device has finished writing it.
        let entry = unsafe { [ptr::read_volatile(words), ptr::read_volatile(words.add(1))] };
        ring.next = ring.next.wrapping_add(ring.stride);
        if ring.next == ring.batch_end {
            ring.finish_batch();
        }
        Some(transmute!(entry))
    }

    fn unknown_sender(&self) -> Option<Gid> {
        let CompletionRing { base, depth, stride, next, .. } = self.completions;
        let end = if next == base { base.wrapping_add(depth as usize * stride) } else { next };
        let tail = end.wrapping_sub(stride - size_of::<cq::Entry>());
        // SAFETY: this is in the ring, in the last entry polled. There are spare places, so that is still whole.
        self.reports_senders.then(|| Gid(unsafe { tail.cast::<[u8; 16]>().read_volatile() }))
    }
}

impl<E: Wqe> DataPath for Direct<E> {
    const NAME: &str = "direct";

    unsafe fn attach(pair: Box<QueuePair>) -> Result<Self, Box<QueuePair>> {
        let Some(rings) = Description::of(&pair) else { return Err(pair) };
        // SAFETY: a pair that no data path owns has never been posted to, and it unmaps its rings only
        // when it is dropped. The caller vouches for the rules.
        unsafe { Self::new(&rings, pair) }
    }

    fn pair(&self) -> &QueuePair {
        &self.owner
    }

    fn arm(&mut self) {
        if let Some(events_read) = self.owner.completions().take_events() {
            self.completions.arm(events_read);
        }
    }

    fn tally(&self) -> Tally {
        let completions = self.completions.taken().wrapping_sub(self.completed_before);
        Tally { sends: self.send.count, receives: self.receive.count, completions }
    }

    unsafe fn rewind(&mut self) {
        (self.send.count, self.next_entry, self.send_phase) = (0, self.send.base, 0);
        (self.receive.count, self.completed_before) = (0, self.completions.taken());
    }
}

#[cfg(test)]
mod tests;
