//! A growing set of registered buffers.

use efa_io::{LKEY_MASK, rq, sq};

use super::nic::{Nic, Pool, Registered};
use super::settings::Growth;

/// Requests for growth that are turned down after the device has refused memory.
const GROWTH_BACKOFF: u32 = 1 << 16;

/// Stands for no buffer.
pub(super) const NO_BUFFER: u32 = u32::MAX;

/// Its size is a power of two, which is quickest to index.
#[repr(align(64))]
struct Item<B> {
    buffer: B,
    /// Posts it as a receive.
    descriptor: rq::Descriptor,
    next_free: u32,
}

/// Buffers by index, with a stack of the free ones threaded through them.
pub(super) struct Store<B> {
    items: Vec<Item<B>>,
    first_free: u32,
    free: usize,
    pool: Pool,
    growth: Growth,
    backoff: u32,
}

impl<B: Registered> Store<B> {
    pub fn new<N: Nic<Buffer = B>>(
        nic: &mut N,
        pool: Pool,
        growth: Growth,
        first: usize,
    ) -> Result<Self, N::Error> {
        let mut store = Self { items: Vec::new(), first_free: NO_BUFFER, free: 0, pool, growth, backoff: 0 };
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
    pub fn grow<N: Nic<Buffer = B>>(&mut self, nic: &mut N) -> bool {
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
    pub fn free(&self) -> usize {
        self.free
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }

    /// Drops the free buffers at the end, down to `least` in all, and has the lowest taken first.
    pub fn shrink(&mut self, least: usize) {
        let mut is_free = vec![false; self.len()];
        while let Some(index) = self.pop() {
            is_free[index as usize] = true;
        }
        self.items.truncate(is_free.iter().rposition(|free| !free).map_or(0, |last| last + 1).max(least));
        (0..self.len()).rev().filter(|&index| is_free[index]).for_each(|index| self.push(index as u32));
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<u32> {
        let index = self.first_free;
        self.first_free = self.items.get(index as usize)?.next_free;
        self.free -= 1;
        Some(index)
    }

    /// Frees a buffer, unless it is [`NO_BUFFER`].
    #[inline(always)]
    pub fn push(&mut self, index: u32) {
        if let Some(item) = self.items.get_mut(index as usize) {
            item.next_free = std::mem::replace(&mut self.first_free, index);
            self.free += 1;
        }
    }

    #[inline(always)]
    pub fn get(&mut self, index: u32) -> Option<&mut B> {
        self.items.get_mut(index as usize).map(|item| &mut item.buffer)
    }

    #[inline(always)]
    pub fn range(&self, index: u32) -> sq::Buffer {
        self.items[index as usize].buffer.range()
    }

    #[inline(always)]
    pub fn bytes(&mut self, index: u32) -> &mut [u8] {
        self.items[index as usize].buffer.bytes()
    }

    /// The bytes of two different buffers.
    #[inline(always)]
    pub fn pair(&mut self, indexes: [u32; 2]) -> [&mut [u8]; 2] {
        let items =
            self.items.get_disjoint_mut(indexes.map(|index| index as usize)).expect("they are two buffers");
        items.map(|item| item.buffer.bytes())
    }

    #[inline(always)]
    pub fn descriptor(&self, index: u32) -> rq::Descriptor {
        self.items[index as usize].descriptor
    }

    #[cfg(test)]
    pub fn taken(&self) -> usize {
        let next = |&index: &u32| self.items.get(index as usize).map(|item| item.next_free);
        assert_eq!(std::iter::successors(Some(self.first_free), next).count(), self.free + 1);
        self.len() - self.free
    }
}
