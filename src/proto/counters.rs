//! Per-interface counters: one writer, any number of readers.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// A number that only the interface's own thread changes, so it needs no locked instruction.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    /// The current value.
    #[inline(always)]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline(always)]
    pub(super) fn add(&self, amount: i64) {
        self.0.store(self.get().wrapping_add_signed(amount), Relaxed);
    }
}

/// What an interface has done.
#[derive(Debug, Default)]
pub struct Counters {
    /// Entries posted with their payload in them.
    pub inline_wqes: Counter,
    /// Entries posted that name registered memory.
    pub buffer_wqes: Counter,
    /// Entries that shared a later one's doorbell.
    pub unrung_wqes: Counter,
    /// Packets that arrived before an earlier one.
    pub reordered: Counter,
    /// Packets discarded as malformed, replayed or from an unknown sender.
    pub dropped: Counter,
    /// Packets sent again because the receiver was not ready.
    pub retries: Counter,
    /// Endpoints that have failed.
    pub peer_errors: Counter,
    /// Connections from this interface.
    pub connections: Counter,
    /// Live connections to this interface.
    pub streams: Counter,
}

impl Counters {
    /// The figures that users see, by name.
    pub fn report(&self) -> [(&'static str, u64); 8] {
        let wqes = self.inline_wqes.get() + self.buffer_wqes.get();
        [
            ("wqes", wqes),
            ("inline_wqes", self.inline_wqes.get()),
            ("doorbells", wqes.saturating_sub(self.unrung_wqes.get())),
            ("reordered", self.reordered.get()),
            ("dropped", self.dropped.get()),
            ("retries", self.retries.get()),
            ("peer_errors", self.peer_errors.get()),
            ("peers", self.connections.get() + self.streams.get()),
        ]
    }
}
