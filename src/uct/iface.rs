//! Interfaces: closing, progress, flush, fence and events.

use std::cell::{Cell, UnsafeCell};
use std::ffi::{c_int, c_uint};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::panic::Location;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use uct_abi::layout::BaseIface;
use uct_abi::sys::*;
use uct_abi::{Host, Table};

use super::attributes::Limits;
use super::caller::Caller;
use super::endpoint::Inbox;
use super::loans::Loans;
use super::published::Published;
use super::status::{Outcome, guard, run};
use super::{log, vfs};
use crate::efa::{DataPath, Device, Origin, Plan, Port, Wakeup};
use crate::proto::address::Address;
use crate::proto::{self, Core};
use crate::rate_limit::{RateLimit, Topic};

/// How long closing waits for the last packets, which tell peers that their connections have ended.
const LINGER: Duration = Duration::from_millis(10);

/// The part of an interface that does not depend on its data path.
#[repr(C)]
pub struct Common {
    /// libuct reads and writes this.
    pub base: UnsafeCell<MaybeUninit<BaseIface>>,
    pub inbox: Inbox,
    pub origin: Origin,
    pub progressing: Cell<bool>,
    pub limits: Limits,
    pub caller: Caller,
    pub loans: Loans,
    pub wakeup: Wakeup,
    pub host: &'static Host,
    pub device: Arc<Device>,
    pub address: Address,
    pub plan: Plan,
    pub data_path: &'static str,
    /// Set once the interface is where it will stay.
    pub counters: OnceLock<Published>,
    /// The level at which a lost peer is logged.
    pub failure_level: ucs_log_level_t,
    pub errors: RateLimit,
    pub internal_ops: Table,
}

/// What a `uct_iface_h` points to.
#[repr(C)]
pub struct Iface<Q: DataPath> {
    pub common: Common,
    core: UnsafeCell<Core<Port<Q>>>,
}

impl Common {
    /// # Safety
    /// `iface` is an open interface of ours, and stays open during `'a`.
    #[inline(always)]
    pub unsafe fn of<'a>(iface: uct_iface_h) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*iface.cast() }
    }

    /// Logs a caller's mistake.
    #[cold]
    #[track_caller]
    pub fn reject(&self, status: ucs_status_t, message: impl Display) -> ucs_status_t {
        let topic = Topic::Misuse(Location::caller());
        log::limited(
            &self.errors,
            topic,
            UCS_LOG_LEVEL_ERROR,
            format_args!("{}: {message}", self.device.info.name),
        );
        status
    }

    /// Refuses a length above `limit`.
    #[inline(always)]
    pub fn check_length(&self, operation: &'static str, length: usize, limit: usize) -> Outcome<()> {
        if length <= limit { Ok(()) } else { Err(self.reject_length(operation, length, limit)) }
    }

    #[cold]
    #[inline(never)]
    fn reject_length(&self, operation: &str, length: usize, limit: usize) -> ucs_status_t {
        self.reject(
            UCS_ERR_INVALID_PARAM,
            format_args!("{operation} length {length} is above the limit of {limit}; split the transfer"),
        )
    }
}

impl<Q: DataPath> Iface<Q> {
    /// The interface must stay in its box, since the address of its counters is published.
    pub fn new(common: Common, core: Core<Port<Q>>) -> Box<Self> {
        let iface = Box::new(Self { common, core: UnsafeCell::new(core) });
        let common = &iface.common;
        common.counters.get_or_init(|| iface.with_core(|core| Published::new(common, core.counters())));
        iface
    }

    /// # Safety
    /// `iface` is an open interface with this data path, which only this thread uses during `'a`.
    #[inline(always)]
    pub unsafe fn of<'a>(iface: uct_iface_h) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*iface.cast() }
    }

    /// Lends the core to `action`, which calls neither UCX's users nor this again.
    #[inline(always)]
    pub fn with_core<T>(&self, action: impl FnOnce(&mut Core<Port<Q>>) -> T) -> T {
        // SAFETY: one thread at a time uses an interface, and no other borrow is live, as said above.
        action(unsafe { &mut *self.core.get() })
    }

    /// Wakes a sleeping worker if a call outside progress has left work for it.
    #[inline(always)]
    pub fn wake_for_deferred_work(&self) {
        if self.with_core(|core| core.has_deferred_work()) {
            self.common.wakeup.poke();
        }
    }
}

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
        if !iface.common.origin.is_here() {
            return;
        }
        let start = Instant::now();
        while iface.with_core(Core::wind_down) && start.elapsed() < LINGER {
            std::thread::yield_now();
        }
        tracing::debug!("{}: closing {}", iface.common.device.info.name, vfs::describe(&iface.common));
        drop(Box::from_raw(handle.cast::<Iface<Q>>()));
    });
}

pub unsafe extern "C" fn progress<Q: DataPath>(handle: uct_iface_h) -> c_uint {
    // SAFETY: UCX passes our interface.
    let iface = unsafe { Iface::<Q>::of(handle) };
    // The verbs path takes completions just to look at them, which a forked child must not do.
    let may_look = Q::LOOKS_WITHOUT_TAKING || iface.common.origin.is_here();
    let busy =
        may_look && (guard(false, || iface.with_core(Core::wants_progress)) || iface.common.inbox.has_news());
    if busy { progress_busy(iface) } else { 0 }
}

/// Apart, so that an idle call saves no registers.
#[inline(never)]
extern "C" fn progress_busy<Q: DataPath>(iface: &Iface<Q>) -> c_uint {
    if !iface.common.origin.is_here() || iface.common.progressing.replace(true) {
        return 0;
    }
    let count = guard(0, || {
        if iface.common.inbox.has_news() {
            iface.empty_inbox();
        }
        proto::progress(iface)
    });
    iface.common.progressing.set(false);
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
        let flushed = iface.with_core(|core| core.is_flushed()) || !iface.common.origin.is_here();
        Ok(if flushed { UCS_OK } else { UCS_INPROGRESS })
    })
}

pub unsafe extern "C" fn fence<Q: DataPath>(handle: uct_iface_h, _flags: c_uint) -> ucs_status_t {
    run(|| {
        // SAFETY: UCX passes our interface.
        unsafe { Iface::<Q>::of(handle) }.with_core(Core::fence_all);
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
        if !iface.common.origin.is_here() {
            return Ok(UCS_OK);
        }
        let armed = iface.with_core(|core| {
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
