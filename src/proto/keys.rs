//! Which of the host's keys requests name, for a thread that cannot borrow the core.

use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use efa_io::LKEY_MASK;
use rustc_hash::FxHashMap;

use super::slots::SlotView;

/// How many requests in backlogs name each key.
#[derive(Clone, Default)]
pub(super) struct WaitingKeys(Arc<Mutex<FxHashMap<u32, usize>>>);

impl WaitingKeys {
    fn lock(&self) -> MutexGuard<'_, FxHashMap<u32, usize>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, key: u32) {
        *self.lock().entry(key & LKEY_MASK).or_default() += 1;
    }

    pub fn remove(&self, key: u32) {
        if let Entry::Occupied(mut count) = self.lock().entry(key & LKEY_MASK) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }

    fn has(&self, key: u32) -> bool {
        self.lock().contains_key(&(key & LKEY_MASK))
    }

    #[cfg(test)]
    pub fn count(&self) -> usize {
        self.lock().values().sum()
    }
}

/// It holds while its core stays where it is.
pub struct KeyView {
    pub(super) slots: SlotView,
    pub(super) waiting: WaitingKeys,
}

impl KeyView {
    /// Whether a request names the host's memory by `key`. `copy` fills a buffer from an address, if it can.
    pub fn names(&self, key: u32, copy: impl Fn(usize, &mut [u8]) -> bool) -> bool {
        // A request may move either way between a backlog and a slot meanwhile.
        self.waiting.has(key) || self.slots.names(key, copy) || self.waiting.has(key)
    }
}
