//! Entry points that wrap the ordinary ones to keep UCX's statistics, and to log each operation at
//! the `data` level. A process that has a use for neither never gets them.

use std::ffi::{CStr, c_uint, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use uct_abi::Host;
use uct_abi::layout::{BaseEp, BaseIface};
use uct_abi::stats::*;
use uct_abi::sys::*;

use super::atomic::{self, Word};
use super::{am, array, bytes, endpoint, iface, log, rma};
use crate::efa::DataPath;

static WANTED: AtomicBool = AtomicBool::new(false);

/// `ops`, wrapped if the host has statistics or is logging data.
pub fn where_wanted<Q: DataPath>(host: &Host, ops: uct_iface_ops_t) -> uct_iface_ops_t {
    if !host.has_stats && !log::traces_data() {
        return ops;
    }
    WANTED.store(true, Relaxed);
    uct_iface_ops_t {
        ep_am_short: Some(am_short::<Q>),
        ep_am_short_iov: Some(am_short_iov::<Q>),
        ep_am_bcopy: Some(am_bcopy::<Q>),
        ep_am_zcopy: Some(am_zcopy::<Q>),
        ep_put_short: Some(put_short::<Q>),
        ep_put_bcopy: Some(put_bcopy::<Q>),
        ep_put_zcopy: Some(zcopy::<Q, true>),
        ep_get_bcopy: Some(get_bcopy::<Q>),
        ep_get_zcopy: Some(zcopy::<Q, false>),
        ep_atomic32_post: Some(atomic_post::<Q, u32>),
        ep_atomic64_post: Some(atomic_post::<Q, u64>),
        ep_atomic32_fetch: Some(atomic_fetch::<Q, u32>),
        ep_atomic64_fetch: Some(atomic_fetch::<Q, u64>),
        ep_atomic_cswap32: Some(compare_swap::<Q, u32>),
        ep_atomic_cswap64: Some(compare_swap::<Q, u64>),
        ep_pending_add: Some(pending_add::<Q>),
        ep_flush: Some(ep_flush::<Q>),
        ep_fence: Some(ep_fence::<Q>),
        iface_flush: Some(iface_flush::<Q>),
        iface_fence: Some(iface_fence::<Q>),
        ..ops
    }
}

/// Notes a message that is about to be delivered.
///
/// # Safety
/// `base` is an open interface of ours, and `data` has `length` bytes.
#[inline(always)]
pub unsafe fn received(base: *const BaseIface, id: u8, data: *const u8, length: usize) {
    #[cold]
    #[inline(never)]
    unsafe fn note(base: *const BaseIface, id: u8, data: *const u8, length: usize) {
        // SAFETY: as above.
        unsafe {
            add((*base).stats, IFACE_RX_AM, 1);
            add((*base).stats, IFACE_RX_AM_BYTES, length);
            if log::traces_data() {
                let content = describe(base, UCT_AM_TRACE_TYPE_RECV, id, array(data, length));
                log::data(&format!("iface {base:p} received {length} bytes, {content}"));
            }
        }
    }
    if WANTED.load(Relaxed) {
        // SAFETY: the caller's promise.
        unsafe { note(base, id, data, length) }
    }
}

/// A message as the interface's user explains it. UCP names its packets and their fields.
///
/// # Safety
/// `base` is an open interface of ours.
unsafe fn describe(base: *const BaseIface, direction: uct_am_trace_type_t, id: u8, data: &[u8]) -> String {
    let mut text = [0u8; 256];
    // SAFETY: the caller's promise, and the tracer writes no more than it is told.
    unsafe {
        if let Some(tracer) = (*base).am_tracer {
            let (data, length, limit) = (data.as_ptr().cast(), data.len(), text.len() - 1);
            tracer((*base).am_tracer_arg, direction, id, data, length, text.as_mut_ptr().cast(), limit);
        }
    }
    format!("am_id {id} {}", CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy())
}

/// An operation that was tried on a live endpoint of ours.
struct Attempt {
    ep: uct_ep_h,
    /// A status or a length.
    result: isize,
    name: &'static str,
    counters: (Counter, Counter),
    length: usize,
}

impl Attempt {
    fn new(
        ep: uct_ep_h,
        result: impl Into<isize>,
        name: &'static str,
        counters: (Counter, Counter),
        length: usize,
    ) -> Self {
        Self { ep, result: result.into(), name, counters, length }
    }

    unsafe fn note(self, detail: impl FnOnce() -> String) {
        let Self { ep, result, name, counters: (operations, total_bytes), length } = self;
        // SAFETY: the endpoint is live, and its node has these counters.
        unsafe {
            let node = ep_node(ep);
            add(node, NO_RESOURCE, (result == UCS_ERR_NO_RESOURCE.into()).into());
            if result < 0 {
                return;
            }
            add(node, operations, 1);
            add(node, total_bytes, length);
        }
        if log::traces_data() {
            let size = if length == 0 { String::new() } else { format!(" of {length} bytes") };
            log::data(&format!("ep {ep:p} {name}{size}, {}", detail()));
        }
    }

    /// `start` gives what the CPU may read of the message.
    unsafe fn note_message(self, id: u8, start: impl FnOnce() -> Vec<u8>) {
        let ep = self.ep;
        // SAFETY: the endpoint is live, and so is its interface.
        unsafe { self.note(|| describe((*ep).iface.cast(), UCT_AM_TRACE_TYPE_SEND, id, &start())) }
    }

    /// UCX counts no bytes for these.
    unsafe fn note_atomic(
        ep: uct_ep_h,
        status: ucs_status_t,
        name: &'static str,
        address: u64,
        key: uct_rkey_t,
    ) {
        // SAFETY: the endpoint is live.
        unsafe { Self::new(ep, status, name, (ATOMIC, BYTES_SHORT), 0).note_rma(address, key) }
    }

    unsafe fn note_rma(self, address: u64, key: uct_rkey_t) {
        // SAFETY: the endpoint is live.
        unsafe { self.note(|| format!("address {address:#x} rkey {key:#x}")) }
    }
}

unsafe fn ep_node(ep: uct_ep_h) -> *mut ucs_stats_node_t {
    // SAFETY: our endpoints start with the base, whose field stays null on a host without statistics.
    unsafe { (*ep.cast::<BaseEp>()).stats }
}

fn total(pieces: &[uct_iov_t]) -> usize {
    pieces.iter().map(am::piece_length).fold(0, usize::saturating_add)
}

/// Stands in for a pack callback, to keep what it packs.
struct Recorder {
    pack: unsafe extern "C" fn(*mut c_void, *mut c_void) -> usize,
    argument: *mut c_void,
    packed: Vec<u8>,
}

unsafe extern "C" fn record(buffer: *mut c_void, recorder: *mut c_void) -> usize {
    // SAFETY: `am_bcopy` passes its recorder, and the callback has written as much as it says.
    unsafe {
        let recorder = &mut *recorder.cast::<Recorder>();
        let length = (recorder.pack)(buffer, recorder.argument);
        recorder.packed = bytes(buffer, length).to_vec();
        length
    }
}

/// Makes each function an entry point, with its body as its one unsafe block.
macro_rules! entry_points {
    ($(fn $name:ident$(<const $flag:ident>)?$([$word:ident])?($($argument:ident: $type:ty),*) -> $output:ty $body:block)*) => {$(
        unsafe extern "C" fn $name<Q: DataPath $(, const $flag: bool)? $(, $word: Word)?>($($argument: $type),*) -> $output {
            // SAFETY: the arguments are those of the wrapped entry point, which leaves them valid.
            unsafe { $body }
        }
    )*};
}

entry_points! {
    fn am_short(ep: uct_ep_h, id: u8, header: u64, data: *const c_void, length: c_uint) -> ucs_status_t {
        let status = am::short::<Q>(ep, id, header, data, length);
        Attempt::new(ep, status, "am_short", (AM, BYTES_SHORT), size_of::<u64>() + length as usize)
            .note_message(id, || [&header.to_ne_bytes(), bytes(data, length as usize)].concat());
        status
    }

    fn am_short_iov(ep: uct_ep_h, id: u8, iov: *const uct_iov_t, count: usize) -> ucs_status_t {
        let (status, pieces) = (am::short_iov::<Q>(ep, id, iov, count), array(iov, count));
        let gather = || pieces.iter().flat_map(|it| bytes(it.buffer, am::piece_length(it))).copied().collect();
        Attempt::new(ep, status, "am_short_iov", (AM, BYTES_SHORT), total(pieces)).note_message(id, gather);
        status
    }

    fn am_bcopy(ep: uct_ep_h, id: u8, pack: uct_pack_callback_t, argument: *mut c_void, flags: c_uint) -> isize {
        let recorded = pack.filter(|_| log::traces_data());
        let mut recorder = recorded.map(|pack| Recorder { pack, argument, packed: Vec::new() });
        let result = match &mut recorder {
            Some(recorder) => am::bcopy::<Q>(ep, id, Some(record), std::ptr::from_mut(recorder).cast(), flags),
            None => am::bcopy::<Q>(ep, id, pack, argument, flags),
        };
        Attempt::new(ep, result, "am_bcopy", (AM, BYTES_BCOPY), result as usize)
            .note_message(id, || recorder.map(|it| it.packed).unwrap_or_default());
        result
    }

    fn am_zcopy(
        ep: uct_ep_h, id: u8, header: *const c_void, header_length: c_uint, iov: *const uct_iov_t, count: usize,
        flags: c_uint, comp: *mut uct_completion_t
    ) -> ucs_status_t {
        let status = am::zcopy::<Q>(ep, id, header, header_length, iov, count, flags, comp);
        let length = total(array(iov, count)).saturating_add(header_length as usize);
        Attempt::new(ep, status, "am_zcopy", (AM, BYTES_ZCOPY), length)
            .note_message(id, || bytes(header, header_length as usize).to_vec());
        status
    }

    fn put_short(ep: uct_ep_h, data: *const c_void, length: c_uint, address: u64, key: uct_rkey_t) -> ucs_status_t {
        let status = rma::put_short::<Q>(ep, data, length, address, key);
        Attempt::new(ep, status, "put_short", (PUT, BYTES_SHORT), length as usize).note_rma(address, key);
        status
    }

    fn put_bcopy(
        ep: uct_ep_h, pack: uct_pack_callback_t, argument: *mut c_void, address: u64, key: uct_rkey_t
    ) -> isize {
        let result = rma::put_bcopy::<Q>(ep, pack, argument, address, key);
        Attempt::new(ep, result, "put_bcopy", (PUT, BYTES_BCOPY), result as usize).note_rma(address, key);
        result
    }

    fn get_bcopy(
        ep: uct_ep_h, unpack: uct_unpack_callback_t, argument: *mut c_void, length: usize, address: u64,
        key: uct_rkey_t, comp: *mut uct_completion_t
    ) -> ucs_status_t {
        let status = rma::get_bcopy::<Q>(ep, unpack, argument, length, address, key, comp);
        Attempt::new(ep, status, "get_bcopy", (GET, BYTES_BCOPY), length).note_rma(address, key);
        status
    }

    fn zcopy<const WRITE>(
        ep: uct_ep_h, iov: *const uct_iov_t, count: usize, address: u64, key: uct_rkey_t,
        comp: *mut uct_completion_t
    ) -> ucs_status_t {
        let status = rma::zcopy::<Q, WRITE>(ep, iov, count, address, key, comp);
        let (name, counter) = if WRITE { ("put_zcopy", PUT) } else { ("get_zcopy", GET) };
        Attempt::new(ep, status, name, (counter, BYTES_ZCOPY), total(array(iov, count))).note_rma(address, key);
        status
    }

    fn atomic_post[W](ep: uct_ep_h, code: uct_atomic_op_t, value: W, address: u64, key: uct_rkey_t) -> ucs_status_t {
        let status = atomic::post::<Q, W>(ep, code, value, address, key);
        Attempt::note_atomic(ep, status, "atomic_post", address, key);
        status
    }

    fn atomic_fetch[W](
        ep: uct_ep_h, code: uct_atomic_op_t, value: W, result: *mut W, address: u64, key: uct_rkey_t,
        comp: *mut uct_completion_t
    ) -> ucs_status_t {
        let status = atomic::fetch::<Q, W>(ep, code, value, result, address, key, comp);
        Attempt::note_atomic(ep, status, "atomic_fetch", address, key);
        status
    }

    fn compare_swap[W](
        ep: uct_ep_h, compare: W, swap: W, address: u64, key: uct_rkey_t, result: *mut W, comp: *mut uct_completion_t
    ) -> ucs_status_t {
        let status = atomic::compare_swap::<Q, W>(ep, compare, swap, address, key, result, comp);
        Attempt::note_atomic(ep, status, "atomic_cswap", address, key);
        status
    }

    fn pending_add(ep: uct_ep_h, request: *mut uct_pending_req_t, flags: c_uint) -> ucs_status_t {
        let status = endpoint::pending_add::<Q>(ep, request, flags);
        add(ep_node(ep), PENDING, (status == UCS_OK).into());
        status
    }

    fn ep_flush(ep: uct_ep_h, flags: c_uint, comp: *mut uct_completion_t) -> ucs_status_t {
        let status = endpoint::flush::<Q>(ep, flags, comp);
        count_status(ep_node(ep), status, FLUSH, FLUSH_WAIT);
        status
    }

    fn ep_fence(ep: uct_ep_h, flags: c_uint) -> ucs_status_t {
        add(ep_node(ep), FENCE, 1);
        endpoint::fence::<Q>(ep, flags)
    }

    fn iface_flush(handle: uct_iface_h, flags: c_uint, comp: *mut uct_completion_t) -> ucs_status_t {
        let status = iface::flush::<Q>(handle, flags, comp);
        count_status((*handle.cast::<BaseIface>()).stats, status, IFACE_FLUSH, IFACE_FLUSH_WAIT);
        status
    }

    fn iface_fence(handle: uct_iface_h, flags: c_uint) -> ucs_status_t {
        add((*handle.cast::<BaseIface>()).stats, IFACE_FENCE, 1);
        iface::fence::<Q>(handle, flags)
    }
}
