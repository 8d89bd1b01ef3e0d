//! The send buffers.

use efa_io::sq;

use crate::proto::nic::{Nic, Pool, Registered};
use crate::proto::pool::Store;
use crate::proto::settings::Growth;
use crate::proto::wire::SEND_HEADROOM;

/// Index of a send buffer.
pub type TxBuffer = u32;

/// Buffers for payloads that the CPU copies and that do not fit an entry.
pub struct TxPool<B>(Store<B>);

impl<B: Registered> TxPool<B> {
    pub fn new<N: Nic<Buffer = B>>(nic: &mut N, growth: Growth) -> Result<Self, N::Error> {
        Store::new(nic, Pool::Send, growth, growth.step).map(Self)
    }

    #[inline(always)]
    pub fn has_free(&self) -> bool {
        self.0.has_free()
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

    /// Frees `buffer`, unless it stands for none.
    #[inline(always)]
    pub fn release(&mut self, buffer: TxBuffer) {
        self.0.push(buffer);
    }

    /// The payload area, with `prefix` bytes of the headroom before it.
    #[inline(always)]
    pub fn bytes(&mut self, buffer: TxBuffer, prefix: usize) -> &mut [u8] {
        &mut self.0.bytes(buffer)[SEND_HEADROOM - prefix..]
    }

    /// The first `length` of those bytes, as an entry names them.
    #[inline(always)]
    pub fn range(&self, buffer: TxBuffer, prefix: usize, length: usize) -> sq::Buffer {
        let whole = self.0.range(buffer);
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
