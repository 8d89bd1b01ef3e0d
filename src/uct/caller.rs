//! What an interface knows of the code that opened it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use uct_abi::sys::*;

use super::environment::Environment;

/// UCP, or a program that uses UCT itself.
pub struct Caller {
    pub is_ucp: bool,
    shares_memory: bool,
    watches_peers: AtomicBool,
}

impl Caller {
    /// The caller of `iface_open` whose parameters have this mask.
    pub fn new(field_mask: u64, environment: &Environment) -> Self {
        // UCP always says which features it needs, and no other known caller does.
        let is_ucp = field_mask & u64::from(UCT_IFACE_PARAM_FIELD_FEATURES) != 0;
        Self {
            is_ucp,
            shares_memory: is_ucp && environment.shares_memory,
            watches_peers: AtomicBool::new(false),
        }
    }

    /// Whether to offer `put_short`. UCP gives its first RMA lane to any transport that has it and can
    /// register memory, within a host too, and sends every short put on its first RMA lane. Shared
    /// memory, which comes second, would then carry none.
    pub fn gets_short_puts(&self) -> bool {
        !self.shares_memory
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
