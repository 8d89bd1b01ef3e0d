//! The pools of registered send and receive buffers.

use efa_io::{LKEY_MASK, rq, sq};

use super::nic::{Nic, Pool, Queue, Registered};
use super::wire::SEND_HEADROOM;

/// Requests for growth that are turned down after the device has refused memory.
const GROWTH_BACKOFF: u32 = 1 << 16;

/// Index of a send buffer.
pub(super) type TxBuffer = u32;
/// Index of a receive buffer, which is also the request id of its receive.
pub type RxBuffer = u16;
/// Stands for no buffer.
pub(super) const NO_BUFFER: u32 = u32::MAX;

/// How a pool grows.
#[derive(Clone, Copy, Debug)]
pub struct Growth {
    /// Buffers added at a time.
    pub step: usize,
    /// Most buffers.
    pub limit: usize,
}

struct Item<B> {
    buffer: B,
    /// Posts it as a receive.
    descriptor: rq::Descriptor,
    next_free: u32,
}

/// Buffers by index, with a stack of the free ones threaded through them.
struct Store<B> {
    items: Vec<Item<B>>,
    first_free: u32,
    pool: Pool,
    growth: Growth,
    backoff: u32,
}

impl<B: Registered> Store<B> {
    fn new<N: Nic<Buffer = B>>(
        nic: &mut N,
        pool: Pool,
        growth: Growth,
        first: usize,
    ) -> Result<Self, N::Error> {
        let mut store = Self { items: Vec::new(), first_free: NO_BUFFER, pool, growth, backoff: 0 };
        store.add(nic, first)?;
        Ok(store)
    }

    fn add<N: Nic<Buffer = B>>(&mut self, nic: &mut N, count: usize) -> Result<(), N::Error> {
        let first = self.items.len();
        let buffers = nic.allocate(self.pool, count.min(self.growth.limit - first))?;
        self.items.extend(buffers.into_iter().zip(first..).map(|(buffer, index)| {
            let sq::Buffer { address, length, key } = buffer.range();
            let lkey_ctrl = key & LKEY_MASK | rq::FIRST | rq::LAST;
            let descriptor =
                rq::Descriptor { address, req_id: index as u16, length: length as u16, lkey_ctrl };
            Item { buffer, descriptor, next_free: NO_BUFFER }
        }));
        (first..self.items.len()).rev().for_each(|index| self.push(index as u32));
        Ok(())
    }

    /// Adds buffers if the limit and the device allow it.
    #[cold]
    fn grow<N: Nic<Buffer = B>>(&mut self, nic: &mut N) -> bool {
        if self.items.len() >= self.growth.limit {
            return false;
        }
        if self.backoff > 0 {
            self.backoff -= 1;
            return false;
        }
        let Err(error) = self.add(nic, self.growth.step) else { return true };
        self.backoff = GROWTH_BACKOFF;
        nic.warn(error);
        false
    }

    #[inline(always)]
    fn pop(&mut self) -> Option<u32> {
        let index = self.first_free;
        self.first_free = self.items.get(index as usize)?.next_free;
        Some(index)
    }

    /// Frees a buffer, unless it is [`NO_BUFFER`].
    #[inline(always)]
    fn push(&mut self, index: u32) {
        if let Some(item) = self.items.get_mut(index as usize) {
            item.next_free = std::mem::replace(&mut self.first_free, index);
        }
    }

    #[cfg(test)]
    fn taken(&self) -> usize {
        let next = |&index: &u32| self.items.get(index as usize).map(|item| item.next_free);
        self.items.len() + 1 - std::iter::successors(Some(self.first_free), next).count()
    }
}

/// Buffers for payloads that the CPU copies and that do not fit an entry.
pub(super) struct TxPool<B>(Store<B>);

impl<B: Registered> TxPool<B> {
    pub fn new<N: Nic<Buffer = B>>(nic: &mut N, growth: Growth) -> Result<Self, N::Error> {
        Store::new(nic, Pool::Send, growth, growth.step).map(Self)
    }

    #[inline(always)]
    pub fn has_free(&self) -> bool {
        (self.0.first_free as usize) < self.0.items.len()
    }

    /// Whether a buffer is free, after growing the pool if need be.
    pub fn ensure_free<N: Nic<Buffer = B>>(&mut self, nic: &mut N) -> bool {
        self.has_free() || self.0.grow(nic)
    }

    /// Takes the buffer that admission has made sure of.
    #[inline(always)]
    pub fn take(&mut self) -> TxBuffer {
        self.0.pop().expect("admission found a free buffer")
    }

    /// Frees `buffer`, unless it is [`NO_BUFFER`].
    #[inline(always)]
    pub fn release(&mut self, buffer: TxBuffer) {
        self.0.push(buffer);
    }

    /// The payload area, with `prefix` bytes of the headroom before it.
    #[inline(always)]
    pub fn bytes(&mut self, buffer: TxBuffer, prefix: usize) -> &mut [u8] {
        &mut self.0.items[buffer as usize].buffer.bytes()[SEND_HEADROOM - prefix..]
    }

    /// The first `length` of those bytes, as an entry names them.
    #[inline(always)]
    pub fn range(&self, buffer: TxBuffer, prefix: usize, length: usize) -> sq::Buffer {
        let whole = self.0.items[buffer as usize].buffer.range();
        sq::Buffer {
            address: whole.address + (SEND_HEADROOM - prefix) as u64,
            length: length as u32,
            ..whole
        }
    }

    #[cfg(test)]
    pub fn in_use(&self) -> usize {
        self.0.taken()
    }
}

/// Keeps the receive queue full while the host and the streams hold buffers back.
///
/// A buffer that the device has filled keeps its place in the queue until it is reposted or held back.
pub(super) struct RxPool<B> {
    store: Store<B>,
    depth: usize,
    /// Places in the queue that have no buffer.
    vacant: usize,
    /// With more vacant places than this, handlers must copy.
    lending_limit: usize,
    /// At least as many as the receives that wait for the doorbell.
    unrung: usize,
    /// Receives that share a doorbell.
    batch: usize,
}

impl<B: Registered> RxPool<B> {
    /// With a `cap`, the user wants reception to stop rather than data to be copied.
    pub fn new<N: Nic<Buffer = B>>(nic: &mut N, depth: u16, cap: Option<usize>) -> Result<Self, N::Error> {
        let limit = cap.unwrap_or(4 * usize::from(depth).max(1024)).min(usize::from(RxBuffer::MAX));
        let depth = usize::from(depth).min(limit);
        let store = Store::new(nic, Pool::Receive, Growth { step: (depth / 4).max(16), limit }, depth)?;
        let lending_limit = if cap.is_some() { usize::MAX } else { depth / 2 };
        let mut pool =
            Self { store, depth, vacant: depth, lending_limit, unrung: 0, batch: (depth / 8).clamp(1, 32) };
        pool.refill(nic);
        Ok(pool)
    }

    /// Whether there is such a buffer, with at least `length` bytes.
    #[inline(always)]
    pub fn holds(&self, buffer: RxBuffer, length: u16) -> bool {
        self.store
            .items
            .get(usize::from(buffer))
            .is_some_and(|item| u32::from(length) <= item.buffer.range().length)
    }

    #[inline(always)]
    pub fn bytes(&mut self, buffer: RxBuffer) -> &mut [u8] {
        self.store.items[usize::from(buffer)].buffer.bytes()
    }

    /// Whether the queue stays half full if one more buffer is held back.
    pub fn can_spare(&self) -> bool {
        self.vacant < self.depth / 2
    }

    /// Whether the host may keep a buffer.
    #[inline(always)]
    pub fn can_lend(&self) -> bool {
        self.vacant < self.lending_limit
    }

    /// Puts a filled buffer back in its place. [`Self::replenish`] is told of it.
    #[inline(always)]
    pub fn repost(&mut self, queue: &mut impl Queue, buffer: RxBuffer) {
        queue.post_receive(self.store.items[usize::from(buffer)].descriptor);
    }

    /// Notes that a filled buffer gives up its place.
    #[inline(always)]
    pub fn hold_back(&mut self) {
        self.vacant += 1;
    }

    /// Takes a buffer that was held back.
    #[inline(always)]
    pub fn give_back(&mut self, queue: &mut impl Queue, buffer: RxBuffer) {
        if self.vacant == 0 {
            return self.store.push(buffer.into());
        }
        self.vacant -= 1;
        self.unrung += 1;
        self.repost(queue, buffer);
    }

    /// Fills vacant places, and rings for a full batch, after up to `reposted` reposts.
    #[inline(always)]
    pub fn replenish<N: Nic<Buffer = B>>(&mut self, nic: &mut N, reposted: usize) {
        self.unrung += reposted;
        if self.vacant > 0 || self.unrung >= self.batch {
            self.refill(nic);
        }
    }

    #[inline(never)]
    fn refill<N: Nic<Buffer = B>>(&mut self, nic: &mut N) {
        while self.vacant > 0 {
            match self.store.pop() {
                Some(buffer) => self.give_back(nic.queue(), buffer as RxBuffer),
                None if 4 * self.vacant > self.depth && self.store.grow(nic) => {}
                None => break,
            }
        }
        if self.unrung >= self.batch || (self.unrung > 0 && !self.can_spare()) {
            self.unrung = 0;
            nic.queue().ring_receives();
        }
    }

    #[cfg(test)]
    pub fn held_back(&self) -> usize {
        self.store.taken() + self.vacant - self.depth
    }
}
