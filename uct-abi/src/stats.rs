//! UCX's own counters, which a host built with `--enable-stats` has.
#![allow(missing_docs, reason = "the counters are UCX's, under UCX's names")]

use crate::sys::*;

/// A counter's index. A negative one is from the end, since some builds have an endpoint counter
/// for tag offload in the middle.
#[derive(Clone, Copy)]
pub struct Counter(isize);

pub const AM: Counter = Counter(0);
pub const PUT: Counter = Counter(1);
pub const GET: Counter = Counter(2);
pub const ATOMIC: Counter = Counter(3);
pub const BYTES_SHORT: Counter = Counter(-8);
pub const BYTES_BCOPY: Counter = Counter(-7);
pub const BYTES_ZCOPY: Counter = Counter(-6);
pub const NO_RESOURCE: Counter = Counter(-5);
pub const FLUSH: Counter = Counter(-4);
pub const FLUSH_WAIT: Counter = Counter(-3);
pub const PENDING: Counter = Counter(-2);
pub const FENCE: Counter = Counter(-1);

pub const IFACE_RX_AM: Counter = Counter(0);
pub const IFACE_RX_AM_BYTES: Counter = Counter(1);
pub const IFACE_FLUSH: Counter = Counter(3);
pub const IFACE_FLUSH_WAIT: Counter = Counter(4);
pub const IFACE_FENCE: Counter = Counter(5);

/// Adds to a counter.
///
/// # Safety
/// `node` is null, as it is while statistics are off, or a live node that has this counter.
pub unsafe fn add(node: *mut ucs_stats_node_t, Counter(index): Counter, amount: usize) {
    if node.is_null() {
        return;
    }
    // SAFETY: the caller's promise.
    unsafe {
        let index = index.rem_euclid((*(*node).cls).num_counters as isize);
        *(&raw mut (*node).counters).cast::<u64>().offset(index) += amount as u64;
    }
}

/// Counts an operation as done or as waiting.
///
/// # Safety
/// `node` has both counters.
pub unsafe fn count_status(
    node: *mut ucs_stats_node_t,
    status: ucs_status_t,
    done: Counter,
    waiting: Counter,
) {
    // SAFETY: the caller's promise.
    unsafe {
        match status {
            UCS_OK => add(node, done, 1),
            UCS_INPROGRESS => add(node, waiting, 1),
            _ => {}
        }
    }
}
