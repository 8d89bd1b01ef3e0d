//! The send buffers.

use efa_io::sq;

use crate::proto::agenda::{Backoff, Timer};
use crate::proto::nic::{Nic, Pool, Registered};
use crate::proto::pool::Store;
use crate::proto::settings::Growth;
use crate::proto::shared::Shared;
use crate::proto::wire::SEND_HEADROOM;

/// Index of a send buffer.
pub type TxBuffer = u32;

/// Buffers for payloads that the CPU copies and that do not fit an entry.
pub struct TxPool<B> {
    store: Store<B>,
    /// Free buffers that are only for connections with nothing in the device.
    reserve: usize,
    /// What it has at first, and what it may keep when idle.
    sizes: (usize, usize),
    trim: Backoff<1_000_000, 1_000_000>,
}

impl<B: Registered> TxPool<B> {
    pub fn new<N: Nic<Buffer = B>>(nic: &mut N, growth: Growth, send_depth: u16) -> Result<Self, N::Error> {
        let store = Store::new(nic, Pool::Send, growth, growth.step)?;
        let sizes = (store.len(), store.len().max(usize::from(send_depth) / 2));
        Ok(Self { reserve: reserve(&store), store, sizes, trim: Backoff::new(Timer::Trim) })
    }

    /// Whether any connection may have a buffer.
    #[inline(always)]
    pub fn has_free(&self) -> bool {
        self.store.free() > self.reserve
    }

    /// Whether a connection that holds `held` slots may have one, after growing the pool if need be.
    pub fn ensure_free<N: Nic<Buffer = B>>(&mut self, io: &mut Shared<N>, held: usize) -> bool {
        while !self.has_free() && self.store.grow(&mut io.nic) {
            self.note_size(io);
        }
        self.has_free() || (held == 0 && self.store.free() > 0)
    }

    /// Gives back what a crowd of peers made it grow to, once little of that is in use.
    pub fn handle_trim_timer<N: Nic<Buffer = B>>(&mut self, io: &mut Shared<N>) {
        self.trim.expire();
        if self.store.free() >= self.store.len() * 7 / 8 {
            self.store.shrink(self.sizes.0);
        }
        self.note_size(io);
    }

    fn note_size<N: Nic<Buffer = B>>(&mut self, io: &mut Shared<N>) {
        self.reserve = reserve(&self.store);
        if self.store.len() > self.sizes.1 {
            self.trim.start(&mut io.agenda, || io.nic.now());
        }
    }

    /// The payload area, unless `buffer` stands for none.
    #[inline(always)]
    pub fn get(&mut self, buffer: TxBuffer) -> Option<&mut [u8]> {
        self.store.get(buffer)?.bytes().get_mut(SEND_HEADROOM..)
    }

    /// The bytes that `range`, which is part of the buffer, names.
    pub fn named(&mut self, buffer: TxBuffer, range: sq::Buffer) -> &[u8] {
        let start = range.address - self.store.range(buffer).address;
        &self.store.bytes(buffer)[start as usize..][..range.length as usize]
    }

    /// The first `length` bytes of one buffer's payload area, and all of another's.
    #[inline(always)]
    pub fn pair(&mut self, from: TxBuffer, length: usize, to: TxBuffer) -> (&[u8], &mut [u8]) {
        let [from, to] = self.store.pair([from, to]);
        (&from[SEND_HEADROOM..][..length], &mut to[SEND_HEADROOM..])
    }

    /// Takes the buffer that admission has made sure of.
    #[inline(always)]
    pub fn take(&mut self) -> TxBuffer {
        self.store.pop().expect("admission found a free buffer")
    }

    /// Frees `buffer`, unless it stands for none.
    #[inline(always)]
    pub fn release(&mut self, buffer: TxBuffer) {
        self.store.push(buffer);
    }

    /// The payload area, with `prefix` bytes of the headroom before it.
    #[inline(always)]
    pub fn bytes(&mut self, buffer: TxBuffer, prefix: usize) -> &mut [u8] {
        &mut self.store.bytes(buffer)[SEND_HEADROOM - prefix..]
    }

    /// The first `length` of those bytes, as an entry names them.
    #[inline(always)]
    pub fn range(&self, buffer: TxBuffer, prefix: usize, length: usize) -> sq::Buffer {
        let whole = self.store.range(buffer);
        sq::Buffer {
            address: whole.address + (SEND_HEADROOM - prefix) as u64,
            length: length as u32,
            ..whole
        }
    }

    #[cfg(test)]
    pub fn in_use(&self) -> usize {
        self.store.taken()
    }
}

fn reserve<B: Registered>(store: &Store<B>) -> usize {
    (store.len() / 2).min(256)
}
