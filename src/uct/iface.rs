//! Interfaces: closing, progress, flush, fence and events.

use std::ffi::{c_int, c_uint, c_void};
use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use uct_abi::sys::*;

use super::common::{Common, Iface};
use super::inside::Inside;
use super::loans::Loans;
use super::status::{guard, run};
use super::{log, vfs};
use crate::efa::DataPath;
use crate::proto::{self, Core, Flushed};

/// How long closing waits for the last packets, which tell peers that their connections have ended.
const LINGER: Duration = Duration::from_millis(10);

pub unsafe extern "C" fn close<Q: DataPath>(handle: uct_iface_h) {
    // SAFETY: `open` boxed it, and UCX is done with it.
    guard((), || unsafe {
        let iface = Iface::<Q>::of(handle);
        let host = iface.common.host;
        (host.functions.uct_base_iface_progress_disable)(handle, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
        (host.functions.ucs_class_call_cleanup_chain)(
            host.variables.uct_base_iface_t_class,
            handle.cast(),
            -1,
        );
        // A forked child leaves all to its parent.
        let Some(inside) = iface.enter() else { return };
        let start = Instant::now();
        while inside.with_core(|core| (core.step(), core.is_sending()).1) && start.elapsed() < LINGER {
            std::thread::yield_now();
        }
        drop(inside);
        log::release_held();
        iface.common.access.withdraw();
        tracing::debug!("{}: closing {}", iface.common.device.info.name, vfs::describe(&iface.common));
        drop(Box::from_raw(handle.cast::<Iface<Q>>()));
    });
}

pub unsafe extern "C" fn switch_progress<const ON: bool>(handle: uct_iface_h, flags: c_uint) {
    // SAFETY: UCX passes our interface.
    unsafe {
        let (common, kinds) = (Common::of(handle), flags & (UCT_PROGRESS_SEND | UCT_PROGRESS_RECV));
        if ON {
            common.progress_flags.fetch_or(kinds, Relaxed);
            (common.host.functions.uct_base_iface_progress_enable)(handle, flags);
        } else {
            common.progress_flags.fetch_and(!kinds, Relaxed);
            (common.host.functions.uct_base_iface_progress_disable)(handle, flags);
        }
    }
}

pub unsafe extern "C" fn progress<Q: DataPath>(handle: uct_iface_h) -> c_uint {
    // SAFETY: UCX passes our interface.
    let iface = unsafe { Iface::<Q>::of(handle) };
    let Some(inside) = iface.try_enter(true) else { return progress_after_visit(iface) };
    if iface.common.access.count_poll() {
        return progress_and_look(inside);
    }
    let busy = guard(false, || inside.with_core(Core::wants_progress)) || iface.common.inbox.has_news();
    if busy { progress_busy(inside) } else { 0 }
}

#[cold]
#[inline(never)]
extern "C" fn progress_after_visit<Q: DataPath>(iface: &Iface<Q>) -> c_uint {
    guard(None, || iface.enter()).map_or(0, |inside| progress_busy(inside))
}

#[cold]
#[inline(never)]
extern "C" fn progress_and_look<Q: DataPath>(inside: Inside<'_, Q>) -> c_uint {
    guard((), || inside.common().access.offer_look());
    progress_busy(inside)
}

/// Apart, so that an idle call saves no registers.
#[inline(never)]
extern "C" fn progress_busy<Q: DataPath>(inside: Inside<'_, Q>) -> c_uint {
    let common = inside.common();
    if common.progressing.replace(true) {
        return 0;
    }
    let count = guard(0, || {
        if common.inbox.has_news() {
            inside.empty_inbox();
        }
        let count = proto::progress(&inside);
        if common.progress_flags.load(Relaxed) == 0 {
            inside.activate_for_atomics();
        }
        count
    });
    common.progressing.set(false);
    count
}

pub unsafe extern "C" fn flush<Q: DataPath>(
    handle: uct_iface_h,
    _flags: c_uint,
    comp: *mut uct_completion_t,
) -> ucs_status_t {
    run(|| {
        // SAFETY: UCX passes our interface.
        let iface = unsafe { Iface::<Q>::of(handle) };
        if !comp.is_null() {
            return Err(UCS_ERR_UNSUPPORTED);
        }
        let flushed =
            iface.enter_if_used().is_none_or(|inside| inside.with_core(Core::flush_all) == Flushed::Done);
        Ok(if flushed { UCS_OK } else { UCS_INPROGRESS })
    })
}

pub unsafe extern "C" fn fence<Q: DataPath>(handle: uct_iface_h, _flags: c_uint) -> ucs_status_t {
    run(|| {
        // SAFETY: UCX passes our interface.
        unsafe { Iface::<Q>::of(handle) }.enter_if_used().inspect(|inside| inside.with_core(Core::fence_all));
        Ok(UCS_OK)
    })
}

pub unsafe extern "C" fn event_fd_get(handle: uct_iface_h, fd: *mut c_int) -> ucs_status_t {
    // SAFETY: UCX passes our interface and an output.
    run(|| unsafe {
        *fd = Common::of(handle).wakeup.fd();
        Ok(UCS_OK)
    })
}

/// Sends and receives share a completion queue, so either kind of event arms for both.
pub unsafe extern "C" fn event_arm<Q: DataPath>(handle: uct_iface_h, _events: c_uint) -> ucs_status_t {
    run(|| {
        // SAFETY: UCX passes our interface.
        let iface = unsafe { Iface::<Q>::of(handle) };
        let Some(inside) = iface.enter() else { return Ok(UCS_OK) };
        let armed = inside.with_core(|core| {
            if core.is_ready() {
                return false;
            }
            iface.common.wakeup.arm(core.next_deadline());
            core.nic().arm();
            // What came before the device saw the request raises no event.
            !core.is_ready()
        });
        Ok(if armed && !iface.common.inbox.has_news() { UCS_OK } else { UCS_ERR_BUSY })
    })
}

/// Takes back a message that a handler kept.
pub unsafe extern "C" fn release<Q: DataPath>(hook: *mut uct_recv_desc_t, descriptor: *mut c_void) {
    // SAFETY: the descriptor was lent, and its hook is a field of an interface with this data path.
    guard((), || unsafe {
        let iface = Iface::<Q>::of(hook.byte_sub(offset_of!(Common, loans) + Loans::HOOK_OFFSET).cast());
        if let Some(buffer) = Loans::take_back(descriptor)
            && let Some(inside) = iface.enter()
        {
            inside.with_core(|core| core.release(buffer));
        }
    });
}
