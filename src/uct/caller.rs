//! What an interface knows of the code that opened it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use uct_abi::sys::*;

use super::environment::Environment;

/// UCP, or a program that uses UCT itself.
pub struct Caller {
    pub is_ucp: bool,
    shares_memory: bool,
    /// What it has named of `UCT_IFACE_FEATURE_*`.
    features: u64,
    ucp_segment: usize,
    watches_peers: AtomicBool,
}

impl Caller {
    /// The caller of `iface_open`, going by the features that it names. UCP always does, and no other
    /// known caller.
    pub fn new(features: Option<u64>, environment: &Environment) -> Self {
        let is_ucp = features.is_some();
        Self {
            is_ucp,
            shares_memory: is_ucp && environment.shares_memory,
            features: features.unwrap_or(0),
            ucp_segment: environment.ucp_segment,
            watches_peers: AtomicBool::new(false),
        }
    }

    /// Whether to offer `put_short`. UCP gives its first RMA lane to any transport that has it and can
    /// register memory, within a host too, and sends every short put on its first RMA lane. Shared
    /// memory, which comes second, would then carry none.
    pub fn gets_short_puts(&self) -> bool {
        !self.shares_memory
    }

    /// Whether to offer atomics, which likewise take UCP's first lane that has them. Shared memory is
    /// ahead only where it already has RMA lanes, which a UCP that puts usually does.
    pub fn gets_atomics(&self) -> bool {
        !self.shares_memory || self.names(UCT_IFACE_FEATURE_PUT)
    }

    pub fn is_ucp_with_atomics(&self) -> bool {
        self.names(UCT_IFACE_FEATURE_AMO32 | UCT_IFACE_FEATURE_AMO64)
    }

    fn names(&self, features: u32) -> bool {
        self.features & u64::from(features) != 0
    }

    /// The `max_bcopy` to offer for messages of up to `longest` bytes. UCP allows an active message a header
    /// of nearly that length, and for a zero-copy send puts it in a buffer of its own with no check.
    pub fn longest_packed_message(&self, longest: usize) -> usize {
        if self.is_ucp { longest.min(self.ucp_segment) } else { longest }
    }

    /// Notes that UCP is choosing a keepalive lane, as it does only for peer error handling.
    pub fn note_keepalive(&self) {
        self.watches_peers.store(true, Relaxed);
    }

    /// Whether it is a UCP that has shown no sign of peer error handling.
    pub fn is_ucp_without_error_handling(&self) -> bool {
        self.is_ucp && !self.watches_peers.load(Relaxed)
    }
}
