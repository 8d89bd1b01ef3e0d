//! The pools of registered send and receive buffers.

use efa_io::{LKEY_MASK, rq, sq};

use super::nic::{Nic, Pool, Queue, Registered};
use super::wire::SEND_HEADROOM;

/// Requests for growth that are turned down after the device has refused memory.
const GROWTH_BACKOFF: u32 = 1 << 16;

/// How a pool grows.
#[derive(Clone, Copy, Debug)]
pub struct Growth {
    /// Buffers added at a time.
    pub step: usize,
    /// Most buffers.
    pub limit: usize,
}

/// Buffers by index, and the indices that are free.
struct Store<B, I> {
    buffers: Vec<B>,
    free: Vec<I>,
    pool: Pool,
    growth: Growth,
    backoff: u32,
}

impl<B, I: TryFrom<usize>> Store<B, I> {
    fn new<N: Nic<Buffer = B>>(
        nic: &mut N,
        pool: Pool,
        growth: Growth,
        first: usize,
    ) -> Result<Self, N::Error> {
        let mut store = Self { buffers: Vec::new(), free: Vec::new(), pool, growth, backoff: 0 };
        store.add(nic, first)?;
        Ok(store)
    }

    fn add<N: Nic<Buffer = B>>(&mut self, nic: &mut N, count: usize) -> Result<(), N::Error> {
        let first = self.buffers.len();
        self.buffers.append(&mut nic.allocate(self.pool, count.min(self.growth.limit - first))?);
        self.free.reserve(self.buffers.len() - self.free.len());
        self.free.extend((first..self.buffers.len()).rev().filter_map(|index| I::try_from(index).ok()));
        Ok(())
    }

    /// Adds buffers if the limit and the device allow it.
    #[cold]
    fn grow<N: Nic<Buffer = B>>(&mut self, nic: &mut N) -> bool {
        if self.buffers.len() >= self.growth.limit {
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
}

/// Index of a send buffer.
pub(super) type TxBuffer = u32;
/// Stands for no send buffer.
pub(super) const NO_BUFFER: TxBuffer = TxBuffer::MAX;

/// Buffers for payloads that the CPU copies and that do not fit an entry.
pub(super) struct TxPool<B>(Store<B, TxBuffer>);

impl<B: Registered> TxPool<B> {
    pub fn new<N: Nic<Buffer = B>>(nic: &mut N, growth: Growth) -> Result<Self, N::Error> {
        Store::new(nic, Pool::Send, growth, growth.step).map(Self)
    }

    #[inline(always)]
    pub fn has_free(&self) -> bool {
        !self.0.free.is_empty()
    }

    /// Whether a buffer is free, after growing the pool if need be.
    pub fn ensure_free<N: Nic<Buffer = B>>(&mut self, nic: &mut N) -> bool {
        self.has_free() || self.0.grow(nic)
    }

    /// Takes the buffer that admission has made sure of.
    #[inline(always)]
    pub fn take(&mut self) -> TxBuffer {
        self.0.free.pop().expect("admission found a free buffer")
    }

    /// Frees `buffer`, unless it is [`NO_BUFFER`].
    #[inline(always)]
    pub fn release(&mut self, buffer: TxBuffer) {
        if buffer != NO_BUFFER {
            self.0.free.push(buffer);
        }
    }

    /// The payload area, with `prefix` bytes of the headroom before it.
    #[inline(always)]
    pub fn bytes(&mut self, buffer: TxBuffer, prefix: usize) -> &mut [u8] {
        &mut self.0.buffers[buffer as usize].bytes()[SEND_HEADROOM - prefix..]
    }

    /// The first `length` of those bytes, as an entry names them.
    #[inline(always)]
    pub fn range(&self, buffer: TxBuffer, prefix: usize, length: usize) -> sq::Buffer {
        let whole = self.0.buffers[buffer as usize].range();
        sq::Buffer {
            address: whole.address + (SEND_HEADROOM - prefix) as u64,
            length: length as u32,
            ..whole
        }
    }

    #[cfg(test)]
    pub fn in_use(&self) -> usize {
        self.0.buffers.len() - self.0.free.len()
    }
}

/// Index of a receive buffer, which is also the request id of its receive.
pub type RxBuffer = u16;

/// Keeps the receive queue full while the host and the streams hold on to buffers.
pub(super) struct RxPool<B> {
    store: Store<B, RxBuffer>,
    depth: usize,
    /// Receives in the queue, rung or not.
    posted: usize,
    unrung: usize,
    /// Receives that share a doorbell.
    batch: usize,
    /// The user has capped the pool, and wants reception to stop rather than data to be copied.
    capped: bool,
}

impl<B: Registered> RxPool<B> {
    pub fn new<N: Nic<Buffer = B>>(nic: &mut N, depth: u16, cap: Option<usize>) -> Result<Self, N::Error> {
        let limit = cap.unwrap_or(4 * usize::from(depth).max(1024)).min(usize::from(RxBuffer::MAX));
        let depth = usize::from(depth).min(limit);
        let store = Store::new(nic, Pool::Receive, Growth { step: (depth / 4).max(16), limit }, depth)?;
        let batch = (depth / 8).clamp(1, 32);
        let mut pool = Self { store, depth, posted: 0, unrung: 0, batch, capped: cap.is_some() };
        pool.refill(nic);
        Ok(pool)
    }

    /// Notes that the device has used a receive. Returns whether `length` bytes of it exist.
    #[inline(always)]
    pub fn consume(&mut self, buffer: RxBuffer, length: usize) -> bool {
        self.posted = self.posted.saturating_sub(1);
        self.store
            .buffers
            .get(usize::from(buffer))
            .is_some_and(|buffer| length <= buffer.range().length as usize)
    }

    pub fn exists(&self, buffer: RxBuffer) -> bool {
        usize::from(buffer) < self.store.buffers.len()
    }

    #[inline(always)]
    pub fn bytes(&mut self, buffer: RxBuffer) -> &mut [u8] {
        self.store.buffers[usize::from(buffer)].bytes()
    }

    /// Whether the queue stays well stocked if one more buffer is held back.
    #[inline(always)]
    pub fn can_spare(&self) -> bool {
        2 * (self.posted + self.store.free.len()) >= self.depth
    }

    /// Whether the host may keep a buffer.
    #[inline(always)]
    pub fn can_lend(&self) -> bool {
        self.can_spare() || self.capped
    }

    /// Takes a buffer back.
    #[inline(always)]
    pub fn recycle(&mut self, queue: &mut impl Queue, buffer: RxBuffer) {
        if self.posted == self.depth {
            return self.store.free.push(buffer);
        }
        let sq::Buffer { address, length, key } = self.store.buffers[usize::from(buffer)].range();
        let lkey_ctrl = key & LKEY_MASK | rq::FIRST | rq::LAST;
        self.posted += 1;
        self.unrung += 1;
        queue.post_receive(rq::Descriptor { address, req_id: buffer, length: length as u16, lkey_ctrl });
    }

    /// Replaces buffers that are held back, and rings for a full batch.
    #[inline(always)]
    pub fn replenish<N: Nic<Buffer = B>>(&mut self, nic: &mut N) {
        if self.posted < self.depth || self.unrung >= self.batch {
            self.refill(nic);
        }
    }

    #[inline(never)]
    fn refill<N: Nic<Buffer = B>>(&mut self, nic: &mut N) {
        while self.posted < self.depth {
            match self.store.free.pop() {
                Some(buffer) => self.recycle(nic.queue(), buffer),
                None if 4 * self.posted < 3 * self.depth && self.store.grow(nic) => {}
                None => break,
            }
        }
        let running_low = 2 * (self.posted - self.unrung.min(self.posted)) <= self.depth;
        if self.unrung >= self.batch || (self.unrung > 0 && running_low) {
            self.unrung = 0;
            nic.queue().ring_receives();
        }
    }

    #[cfg(test)]
    pub fn held_back(&self) -> usize {
        self.store.buffers.len() - self.store.free.len() - self.posted
    }
}
