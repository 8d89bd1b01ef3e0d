//! The receive buffers.

use efa_io::cq;

use crate::proto::nic::{Nic, Pool, Queue, Registered};
use crate::proto::pool::Store;
use crate::proto::settings::Growth;

/// Index of a receive buffer, which is also the request id of its receive.
pub type RxBuffer = u16;

/// Keeps the receive queue full while the host and the streams hold buffers back.
///
/// A buffer that the device has filled keeps its place in the queue until it is reposted or held back.
pub struct RxPool<B> {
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
        pool.refill(nic, true);
        Ok(pool)
    }

    /// Whether there is such a buffer, with at least `length` bytes.
    #[inline(always)]
    pub fn holds(&mut self, buffer: RxBuffer, length: u16) -> bool {
        self.store.get(buffer.into()).is_some_and(|it| u32::from(length) <= it.range().length)
    }

    #[inline(always)]
    pub fn bytes(&mut self, buffer: RxBuffer) -> &mut [u8] {
        self.store.bytes(buffer.into())
    }

    /// The bytes of a packet, if it has arrived whole.
    #[inline(always)]
    pub fn payload(&mut self, completion: &cq::Entry) -> Option<&[u8]> {
        let buffer = self.store.get(completion.req_id.into()).filter(|_| completion.is_good_receive())?;
        buffer.bytes().get(..completion.length.into())
    }

    /// Whether the queue stays half full if one more buffer is held back.
    pub fn can_spare(&self) -> bool {
        self.vacant < self.depth / 2
    }

    /// Whether most of the queue is empty, so that the device may be refusing packets.
    pub fn is_short(&self) -> bool {
        self.vacant > self.depth / 2
    }

    /// Whether the host may keep a buffer.
    #[inline(always)]
    pub fn can_lend(&self) -> bool {
        self.vacant < self.lending_limit
    }

    /// Puts a filled buffer back in its place. [`Self::replenish`] is told of it.
    #[inline(always)]
    pub fn repost(&mut self, queue: &mut impl Queue, buffer: RxBuffer) {
        queue.post_receive(self.store.descriptor(buffer.into()));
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
            self.refill(nic, true);
        }
    }

    /// The same while the host is away. The pool does not grow for a host that takes nothing out.
    pub fn restock<N: Nic<Buffer = B>>(&mut self, nic: &mut N, reposted: usize) {
        self.unrung += reposted;
        self.refill(nic, false);
    }

    /// Whether the user would rather have reception stop than data copied.
    pub fn is_capped(&self) -> bool {
        self.lending_limit == usize::MAX
    }

    /// Posts no buffer again, as the queue pair is of no more use.
    pub fn shut_down(&mut self) {
        (self.depth, self.vacant, self.unrung) = (0, 0, 0);
    }

    #[inline(never)]
    fn refill<N: Nic<Buffer = B>>(&mut self, nic: &mut N, may_grow: bool) {
        while self.vacant > 0 {
            match self.store.pop() {
                Some(buffer) => self.give_back(nic.queue(), buffer as RxBuffer),
                None if may_grow && 4 * self.vacant > self.depth && self.store.grow(nic) => {}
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
        if self.depth == 0 { 0 } else { self.store.taken() + self.vacant - self.depth }
    }
}
