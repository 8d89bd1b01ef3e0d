//! The direct engine: the three rings, driven with no library call.
//!
//! The send queue and the doorbells are device memory that must never be read, so no reference
//! points into them, and every access is a volatile store through a raw pointer.

use std::marker::PhantomData;
use std::ptr;

use efa_io::wqe::{self, Wqe};
use efa_io::{cq, rq};
use zerocopy::transmute;

use super::barrier;
use super::port::DataPath;
use super::queue_pair::{QueuePair, query_cq};
use super::sys::{efadv_cq_attr, efadv_wq_attr};
use crate::proto::Queue;
use crate::proto::address::Gid;

/// Completions taken between two writes of the doorbell that frees their places.
pub(super) const CQ_DOORBELL_BATCH: u32 = 32;

/// A ring and the free-running count of the entries that have gone through it.
struct Ring<T> {
    base: *mut T,
    /// A power of two.
    depth: u32,
    count: u32,
    doorbell: *mut u32,
}

impl<T> Ring<T> {
    /// Takes a ring that the library describes, if it has a shape that the engine knows.
    fn new(buffer: *mut u8, depth: u32, doorbell: *mut u32) -> Option<Self> {
        let known = !buffer.is_null() && depth.is_power_of_two() && depth <= 1 << 16;
        known.then_some(Self { base: buffer.cast(), depth, count: 0, doorbell })
    }

    fn for_work_queue(attr: &efadv_wq_attr) -> Option<Self> {
        let known = attr.entry_size as usize == size_of::<T>() && !attr.doorbell.is_null();
        Self::new(attr.buffer, attr.num_entries, attr.doorbell).filter(|_| known)
    }

    #[inline(always)]
    fn index(&self) -> usize {
        (self.count & (self.depth - 1)) as usize
    }

    #[inline(always)]
    fn on_odd_lap(&self) -> bool {
        self.count & self.depth != 0
    }

    /// Tells the device the count, modulo 65536, and any higher `bits`.
    #[inline(always)]
    fn ring(&self, bits: u32) {
        // SAFETY: a doorbell is a mapped, aligned word. Only the completion queue's can be null,
        // and its callers check.
        unsafe { self.doorbell.write_volatile(self.count & 0xffff | bits) };
    }
}

/// The rings of one queue pair, whose send queue has entries of type `E`.
pub struct Direct<E> {
    send: Ring<E>,
    /// Entries written since the last doorbell. Always below `max_batch`.
    unrung: u32,
    max_batch: u32,
    receive: Ring<rq::Descriptor>,
    completions: Ring<u8>,
    stride: usize,
    /// Where the next completion will be.
    next: *const u8,
    /// Where the current batch of completions ends. The ring's count is that of its start.
    batch_end: *const u8,
    /// The phase that the next completion will have.
    phase: u8,
    /// The count of events read, in its place in the doorbell word.
    command: u32,
    reports_senders: bool,
    entry: PhantomData<E>,
}

impl<E: Wqe> Direct<E> {
    /// # Safety
    /// The attributes describe unused rings that stay mapped while the engine is used, and nothing
    /// else drives them.
    unsafe fn from_attrs(send: &efadv_wq_attr, receive: &efadv_wq_attr, cq: &efadv_cq_attr) -> Option<Self> {
        let stride = cq.entry_size as usize;
        let known = send.max_batch > 0 && stride >= size_of::<cq::Entry>() && stride.is_multiple_of(8);
        Some(Self {
            send: Ring::for_work_queue(send).filter(|_| known)?,
            unrung: 0,
            max_batch: send.max_batch,
            receive: Ring::for_work_queue(receive)?,
            completions: Ring::new(cq.buffer, cq.num_entries, cq.doorbell)?,
            stride,
            next: cq.buffer,
            batch_end: cq.buffer.wrapping_add(CQ_DOORBELL_BATCH as usize * stride),
            phase: cq::FLAG_PHASE,
            command: 0,
            reports_senders: false,
            entry: PhantomData,
        })
    }

    /// Copies all of `entry` into the next place of the send queue.
    #[inline(always)]
    fn write(&mut self, entry: &E, id: u16) {
        let first = wqe::first_word(entry, id, self.send.on_odd_lap());
        let target = self.send.base.wrapping_add(self.send.index()).cast::<u64>();
        self.send.count = self.send.count.wrapping_add(1);
        for (index, line) in entry.as_ref().as_chunks::<8>().0.iter().enumerate() {
            let mut line = *line;
            if index == 0 {
                line[0] = first;
            }
            // SAFETY: the index is inside the ring, and the caller's credit says that the place is free.
            unsafe { barrier::store_line(target.add(8 * index), line) };
        }
    }

    #[inline(always)]
    fn ring_send(&mut self) {
        self.unrung = 0;
        barrier::flush_writes();
        self.send.ring(0);
    }

    /// Once per batch: wraps around if need be, and gives the places back to the device.
    #[inline(always)]
    fn finish_completion_batch(&mut self) {
        let ring = &mut self.completions;
        ring.count = ring.count.wrapping_add(CQ_DOORBELL_BATCH);
        self.next = ring.base.wrapping_add(ring.index() * self.stride);
        self.batch_end = self.next.wrapping_add(CQ_DOORBELL_BATCH as usize * self.stride);
        self.phase = u8::from(!ring.on_odd_lap());
        if !ring.doorbell.is_null() {
            barrier::from_device();
            ring.ring(self.command);
        }
    }
}

impl<E: Wqe> Queue for Direct<E> {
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
        let words: [u64; 2] = transmute!(descriptor);
        // SAFETY: the index is inside the ring, and the caller's credit says that the place is free.
        unsafe {
            let target = self.receive.base.add(self.receive.index()).cast::<u64>();
            target.write_volatile(words[0]);
            target.add(1).write_volatile(words[1]);
        }
        self.receive.count = self.receive.count.wrapping_add(1);
    }

    #[inline(always)]
    fn ring_receives(&mut self) {
        // The device must not refill a buffer before our last loads from it.
        barrier::from_device();
        barrier::to_device();
        self.receive.ring(0);
    }

    #[inline(always)]
    fn has_completion(&mut self) -> bool {
        // SAFETY: `next` is an entry of the ring.
        let flags = unsafe { self.next.add(std::mem::offset_of!(cq::Entry, flags)).read_volatile() };
        flags & cq::FLAG_PHASE == self.phase
    }

    #[inline(always)]
    fn poll(&mut self) -> Option<cq::Entry> {
        if !self.has_completion() {
            return None;
        }
        barrier::from_device();
        let words = self.next.cast::<u64>();
        // SAFETY: the entry is aligned, and its phase says that the device has finished writing it.
        let entry = unsafe { [ptr::read_volatile(words), ptr::read_volatile(words.add(1))] };
        self.next = self.next.wrapping_add(self.stride);
        if self.next == self.batch_end {
            self.finish_completion_batch();
        }
        Some(transmute!(entry))
    }

    fn unknown_sender(&self) -> Option<Gid> {
        let ring = &self.completions;
        let end = if self.next == ring.base {
            ring.base.wrapping_add(ring.depth as usize * self.stride)
        } else {
            self.next
        };
        let tail = end.wrapping_sub(self.stride - size_of::<cq::Entry>());
        // SAFETY: this is in the last entry polled. The ring has spare places, so that is still whole.
        self.reports_senders.then(|| Gid(unsafe { tail.cast::<[u8; 16]>().read_volatile() }))
    }
}

impl<E: Wqe> DataPath for Direct<E> {
    const NAME: &str = "direct";
    const LOOKS_WITHOUT_TAKING: bool = true;

    unsafe fn attach(pair: &QueuePair) -> Option<Self> {
        let library = pair.device.library();
        let (mut send, mut receive) = Default::default();
        // SAFETY: the query fills zeroed structs whose size it is told. The rest is the caller's promise.
        unsafe {
            // A wrap of the completion queue must fall on the end of a batch.
            let cq = query_cq(library, pair.cq).filter(|cq| cq.num_entries >= CQ_DOORBELL_BATCH)?;
            let result = library.efadv_query_qp_wqs?(
                pair.qp,
                &mut send,
                &mut receive,
                size_of::<efadv_wq_attr>() as u32,
            );
            let engine = Self::from_attrs(&send, &receive, &cq).filter(|_| result == 0)?;
            let reports_senders = pair.reports_senders && engine.stride >= size_of::<(cq::Entry, Gid)>();
            Some(Self { reports_senders, ..engine })
        }
    }

    fn arm(&mut self, events_read: u32) {
        let sequence = (self.command >> cq::DOORBELL_CMD_SN_SHIFT).wrapping_add(events_read) % 4;
        self.command = sequence << cq::DOORBELL_CMD_SN_SHIFT;
        if !self.completions.doorbell.is_null() {
            barrier::from_device();
            let left_in_batch = (self.batch_end.addr() - self.next.addr()) / self.stride;
            let count = self.completions.count.wrapping_add(CQ_DOORBELL_BATCH - left_in_batch as u32);
            Ring { count, ..self.completions }.ring(self.command | cq::DOORBELL_ARM);
            barrier::full();
        }
    }
}

#[cfg(test)]
mod tests;
