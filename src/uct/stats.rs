//! UCX's own counters, on a host built with `--enable-stats`. Only such a host gets the counting
//! entry points, which wrap the ordinary ones.

use std::ffi::{c_char, c_uint, c_void};

use uct_abi::layout::{BaseEp, BaseIface};
use uct_abi::sys::*;

use super::{am, array, endpoint, iface, rma};
use crate::efa::DataPath;

/// The start of `ucs_stats_class_t`.
#[repr(C)]
struct Class {
    name: *const c_char,
    counters: c_uint,
}

/// `ucs_stats_node_t`, which its counters follow.
#[repr(C)]
struct Node {
    class: *const Class,
    _private: [u64; 15],
}

/// A counter's index. A negative one is from the end, since some builds have an endpoint counter
/// for tag offload in the middle.
#[derive(Clone, Copy)]
struct Counter(isize);

const AM: Counter = Counter(0);
const PUT: Counter = Counter(1);
const GET: Counter = Counter(2);
const BYTES_SHORT: Counter = Counter(-8);
const BYTES_BCOPY: Counter = Counter(-7);
const BYTES_ZCOPY: Counter = Counter(-6);
const NO_RESOURCE: Counter = Counter(-5);
const FLUSH: Counter = Counter(-4);
const FLUSH_WAIT: Counter = Counter(-3);
const PENDING: Counter = Counter(-2);
const FENCE: Counter = Counter(-1);

const IFACE_RX_AM: Counter = Counter(0);
const IFACE_RX_AM_BYTES: Counter = Counter(1);
const IFACE_FLUSH: Counter = Counter(3);
const IFACE_FLUSH_WAIT: Counter = Counter(4);
const IFACE_FENCE: Counter = Counter(5);

/// # Safety
/// `node` is null, as it is while statistics are off, or a live node that has this counter.
unsafe fn add(node: *mut ucs_stats_node_t, Counter(index): Counter, amount: usize) {
    let node = node.cast::<Node>();
    if node.is_null() {
        return;
    }
    // SAFETY: the caller's promise.
    unsafe {
        let index = index.rem_euclid((*(*node).class).counters as isize);
        *node.add(1).cast::<u64>().offset(index) += amount as u64;
    }
}

/// # Safety
/// `base` is an open interface of ours.
#[inline(always)]
pub unsafe fn count_received(base: *const BaseIface, length: usize) {
    #[cold]
    #[inline(never)]
    unsafe fn count(node: *mut ucs_stats_node_t, length: usize) {
        // SAFETY: the node is an interface's.
        unsafe {
            add(node, IFACE_RX_AM, 1);
            add(node, IFACE_RX_AM_BYTES, length);
        }
    }
    // SAFETY: the caller's promise. On a host without statistics the field stays null.
    unsafe {
        if !(*base).stats.is_null() {
            count((*base).stats, length);
        }
    }
}

/// # Safety
/// `node` is an endpoint's.
unsafe fn count_send(
    node: *mut ucs_stats_node_t,
    result: isize,
    kind: Counter,
    bytes: Counter,
    length: usize,
) {
    // SAFETY: the caller's promise.
    unsafe {
        if result >= 0 {
            add(node, kind, 1);
            add(node, bytes, length);
        } else if result == UCS_ERR_NO_RESOURCE.into() {
            add(node, NO_RESOURCE, 1);
        }
    }
}

/// # Safety
/// `node` has both counters.
unsafe fn count_status(node: *mut ucs_stats_node_t, status: ucs_status_t, done: Counter, waiting: Counter) {
    // SAFETY: the caller's promise.
    unsafe {
        match status {
            UCS_OK => add(node, done, 1),
            UCS_INPROGRESS => add(node, waiting, 1),
            _ => {}
        }
    }
}

/// # Safety
/// As for [`array`].
unsafe fn total(iov: *const uct_iov_t, count: usize) -> usize {
    // SAFETY: the caller's promise.
    unsafe { array(iov, count) }.iter().map(am::piece_length).fold(0, usize::saturating_add)
}

/// Makes `counting`, which replaces each listed slot with a function that calls the ordinary entry
/// point and then counts, given the node of its first argument and the result.
macro_rules! counting {
    (|$node:ident, $result:ident| $(
        $slot:ident($handle:ident as $base:ty $(, $name:ident: $type:ty)*) -> $output:ty = $inner:expr => $count:expr;
    )*) => {
        /// `ops`, with the operations that UCX keeps statistics of replaced.
        pub fn counting<Q: DataPath>(ops: uct_iface_ops_t) -> uct_iface_ops_t {
            $(unsafe extern "C" fn $slot<Q: DataPath>(handle: *mut $handle $(, $name: $type)*) -> $output {
                // SAFETY: the arguments are the inner function's, which leaves them valid.
                unsafe {
                    let ($node, $result) = ((*handle.cast::<$base>()).stats, $inner(handle $(, $name)*));
                    $count;
                    $result
                }
            })*
            uct_iface_ops_t { $($slot: Some($slot::<Q>),)* ..ops }
        }
    };
}

counting! {
    |node, result|
    ep_am_short(uct_ep as BaseEp, id: u8, header: u64, data: *const c_void, length: c_uint) -> ucs_status_t
        = am::short::<Q> => count_send(node, result.into(), AM, BYTES_SHORT, size_of::<u64>() + length as usize);
    ep_am_short_iov(uct_ep as BaseEp, id: u8, iov: *const uct_iov_t, count: usize) -> ucs_status_t
        = am::short_iov::<Q> => count_send(node, result.into(), AM, BYTES_SHORT, total(iov, count));
    ep_am_bcopy(uct_ep as BaseEp, id: u8, pack: uct_pack_callback_t, argument: *mut c_void, flags: c_uint) -> isize
        = am::bcopy::<Q> => count_send(node, result, AM, BYTES_BCOPY, result as usize);
    ep_am_zcopy(
        uct_ep as BaseEp, id: u8, header: *const c_void, length: c_uint, iov: *const uct_iov_t, count: usize,
        flags: c_uint, comp: *mut uct_completion_t
    ) -> ucs_status_t
        = am::zcopy::<Q>
        => count_send(node, result.into(), AM, BYTES_ZCOPY, total(iov, count).saturating_add(length as usize));
    ep_put_short(uct_ep as BaseEp, data: *const c_void, length: c_uint, address: u64, key: uct_rkey_t) -> ucs_status_t
        = rma::put_short::<Q> => count_send(node, result.into(), PUT, BYTES_SHORT, length as usize);
    ep_put_bcopy(
        uct_ep as BaseEp, pack: uct_pack_callback_t, argument: *mut c_void, address: u64, key: uct_rkey_t
    ) -> isize
        = rma::put_bcopy::<Q> => count_send(node, result, PUT, BYTES_BCOPY, result as usize);
    ep_put_zcopy(
        uct_ep as BaseEp, iov: *const uct_iov_t, count: usize, address: u64, key: uct_rkey_t,
        comp: *mut uct_completion_t
    ) -> ucs_status_t
        = rma::zcopy::<Q, true> => count_send(node, result.into(), PUT, BYTES_ZCOPY, total(iov, count));
    ep_get_bcopy(
        uct_ep as BaseEp, unpack: uct_unpack_callback_t, argument: *mut c_void, length: usize, address: u64,
        key: uct_rkey_t, comp: *mut uct_completion_t
    ) -> ucs_status_t
        = rma::get_bcopy::<Q> => count_send(node, result.into(), GET, BYTES_BCOPY, length);
    ep_get_zcopy(
        uct_ep as BaseEp, iov: *const uct_iov_t, count: usize, address: u64, key: uct_rkey_t,
        comp: *mut uct_completion_t
    ) -> ucs_status_t
        = rma::zcopy::<Q, false> => count_send(node, result.into(), GET, BYTES_ZCOPY, total(iov, count));
    ep_pending_add(uct_ep as BaseEp, request: *mut uct_pending_req_t, flags: c_uint) -> ucs_status_t
        = endpoint::pending_add::<Q> => add(node, PENDING, (result == UCS_OK).into());
    ep_flush(uct_ep as BaseEp, flags: c_uint, comp: *mut uct_completion_t) -> ucs_status_t
        = endpoint::flush::<Q> => count_status(node, result, FLUSH, FLUSH_WAIT);
    ep_fence(uct_ep as BaseEp, flags: c_uint) -> ucs_status_t
        = endpoint::fence::<Q> => add(node, FENCE, 1);
    iface_flush(uct_iface as BaseIface, flags: c_uint, comp: *mut uct_completion_t) -> ucs_status_t
        = iface::flush::<Q> => count_status(node, result, IFACE_FLUSH, IFACE_FLUSH_WAIT);
    iface_fence(uct_iface as BaseIface, flags: c_uint) -> ucs_status_t
        = iface::fence::<Q> => add(node, IFACE_FENCE, 1);
}
