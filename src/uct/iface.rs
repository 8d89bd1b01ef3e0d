//! Interfaces: opening and closing, progress, flush, fence and events.

use std::cell::{Cell, UnsafeCell};
use std::ffi::{CString, c_int, c_uint};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::{Duration, Instant};

use efa_io::sq::WIDE_SIZE;
use efa_io::wqe::{Narrow, Wide};
use uct_abi::layout::{BaseIface, IfaceConfig, Md};
use uct_abi::sys::*;
use uct_abi::{Host, Table};

use super::attributes::Limits;
use super::config::Config;
use super::endpoint::Inbox;
use super::loans::Loans;
use super::md::Domain;
use super::settings::Options;
use super::status::{self, Outcome, guard, run};
use super::{log, ops, vfs};
use crate::efa::{DataPath, Device, Direct, Origin, Plan, Port, Problem, QueuePair, Verbs, Wakeup};
use crate::proto::address::Address;
use crate::proto::{self, Core, Counters, Settings};
use crate::rate_limit::RateLimit;

/// How long closing waits for the last packets, which tell peers that their connections have ended.
const LINGER: Duration = Duration::from_millis(10);

/// The part of an interface that does not depend on its data path.
#[repr(C)]
pub struct Common {
    /// libuct reads and writes this.
    pub base: UnsafeCell<MaybeUninit<BaseIface>>,
    pub inbox: Inbox,
    pub origin: Origin,
    progressing: Cell<bool>,
    pub limits: Limits,
    pub loans: Loans,
    pub wakeup: Option<Wakeup>,
    pub host: &'static Host,
    pub device: Arc<Device>,
    pub address: Address,
    pub plan: Plan,
    pub data_path: &'static str,
    pub counters: Arc<Counters>,
    /// The level at which a lost peer is logged.
    pub failure_level: ucs_log_level_t,
    pub errors: RateLimit,
    internal_ops: Table,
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
        log::limited(&self.errors, UCS_LOG_LEVEL_ERROR, format_args!("{}: {message}", self.device.info.name));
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
        if self.with_core(|core| core.has_deferred_work())
            && let Some(wakeup) = &self.common.wakeup
        {
            wakeup.poke();
        }
    }
}

/// All that opening an interface has settled before it picks the data path.
struct Opening<'a> {
    md: *mut Md,
    domain: &'a Domain,
    worker: uct_worker_h,
    params: *const uct_iface_params_t,
    config: &'a Config,
    options: Options,
    plan: Plan,
}

pub unsafe extern "C" fn open(
    md: *mut Md,
    worker: uct_worker_h,
    params: *const uct_iface_params_t,
    config: *const IfaceConfig,
    iface: *mut uct_iface_h,
) -> ucs_status_t {
    run(|| {
        // SAFETY: UCX passes our domain, and a configuration that it filled from our table.
        let (domain, config) = unsafe { (Domain::of(md), &*config.cast::<Config>()) };
        let options = Options::parse(|name| config.text(name)).map_err(|invalid| {
            tracing::error!("{}: {invalid}", domain.device.info.name);
            UCS_ERR_INVALID_PARAM
        })?;
        let plan = Plan::new(&domain.device, options.wishes).map_err(status::logged)?;
        let pair = QueuePair::new(&domain.device, &plan).map_err(status::logged)?;
        let opening = Opening { md, domain, worker, params, config, options, plan };
        // SAFETY: the arguments are UCX's, and the last is an output.
        unsafe {
            *iface = match plan.entry_size() {
                WIDE_SIZE => opening.finish_with_either::<Direct<Wide>, Verbs<Wide>>(pair)?,
                _ => opening.finish_with_either::<Direct<Narrow>, Verbs<Narrow>>(pair)?,
            };
        }
        Ok(UCS_OK)
    })
}

impl Opening<'_> {
    /// # Safety
    /// The fields are the arguments of `iface_open`.
    unsafe fn finish_with_either<D: DataPath, V: DataPath>(&self, pair: QueuePair) -> Outcome<uct_iface_h> {
        let (device, identity) = (&self.domain.device, pair.identity());
        let address = Address {
            identity,
            segment: device.info.max_segment,
            capabilities: self.options.capabilities & device.info.capabilities,
            generation: device.info.generation(),
        };
        // SAFETY: the caller's promise.
        unsafe {
            let loans = Loans::new(&self.domain.plugin.host, self.params, address.segment)?;
            match if self.plan.direct { Port::<D>::new(pair, loans.layout) } else { Err(pair) } {
                Ok(port) => self.finish(port, address, loans),
                Err(pair) => match Port::<V>::new(pair, loans.layout) {
                    Ok(port) => self.finish(port, address, loans),
                    Err(_) => {
                        Err(status::logged(device.error(Problem::Lacks("has no extended queue pairs"))))
                    }
                },
            }
        }
    }

    /// # Safety
    /// As above.
    unsafe fn finish<Q: DataPath>(
        &self,
        port: Port<Q>,
        address: Address,
        loans: Loans,
    ) -> Outcome<uct_iface_h> {
        let Self { domain, options, plan, .. } = self;
        let host = &domain.plugin.host;
        let settings = Settings {
            address,
            segment: options.segment.min(address.segment),
            send_depth: plan.send_depth,
            receive_depth: plan.receive_depth,
            inline_size: plan.inline_size,
            send_poll: options.send_poll,
            receive_poll: options.receive_poll,
            send_buffers: options.send_buffers,
            receive_limit: options.receive_limit,
            finite_retry: domain.device.info.finite_retry,
            connect_timeout: options.connect_timeout,
        };
        let limits = Limits::new(domain, &settings, options.paths);
        let wakeup = port.wakeup().map_err(status::logged)?;
        let core = Core::new(port, settings).map_err(status::logged)?;
        let common = Common {
            base: UnsafeCell::new(MaybeUninit::zeroed()),
            inbox: Inbox::default(),
            origin: domain.device.origin(),
            progressing: Cell::new(false),
            limits,
            loans: loans.for_interface::<Q>(limits.message),
            wakeup,
            host,
            device: domain.device.clone(),
            address,
            plan: *plan,
            data_path: Q::NAME,
            counters: core.counters().clone(),
            failure_level: self.config.base.failure,
            errors: RateLimit::default(),
            internal_ops: ops::internal::<Q>().table(host.release),
        };
        let iface = Box::into_raw(Box::new(Iface { common, core: UnsafeCell::new(core) }));
        // SAFETY: the box is whole, and the rest is the caller's promise.
        unsafe {
            let status = self.construct_base(
                iface.cast(),
                &ops::public::<Q>(host),
                &raw const (*iface).common.internal_ops,
            );
            if status != UCS_OK {
                drop(Box::from_raw(iface));
                return Err(status);
            }
            tracing::debug!("{}: opened {}", domain.device.info.name, vfs::describe(&(*iface).common));
        }
        Ok(iface.cast())
    }

    /// Runs libuct's constructor. The last two arguments are read only by a build with statistics.
    ///
    /// # Safety
    /// As above, and `base` and `internal_ops` last until the interface closes.
    unsafe fn construct_base(
        &self,
        base: *mut BaseIface,
        ops: &uct_iface_ops_t,
        internal_ops: *const Table,
    ) -> ucs_status_t {
        let Self { md, worker, params, config, .. } = *self;
        let host = &self.domain.plugin.host;
        let (class, mut built) = (host.variables.uct_base_iface_t_class, 1);
        let name = CString::new(self.domain.port_name()).unwrap_or_default();
        // SAFETY: the caller's promise, and the mask says which parameters are set.
        unsafe {
            let has_root = (*params).field_mask & u64::from(UCT_IFACE_PARAM_FIELD_STATS_ROOT) != 0;
            let root = has_root.then(|| (*params).stats_root).filter(|root| !root.is_null());
            let root = root.unwrap_or_else(|| host.stats_root());
            let construct = host.functions.uct_base_iface_t_init;
            let status = construct(
                base,
                class,
                &mut built,
                ops,
                internal_ops,
                md,
                worker,
                params,
                &config.base,
                root,
                name.as_ptr(),
            );
            if status != UCS_OK {
                (host.functions.ucs_class_call_cleanup_chain)(class, base.cast(), built);
            }
            status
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
        *fd = Common::of(handle).wakeup.as_ref().ok_or(UCS_ERR_UNSUPPORTED)?.fd();
        Ok(UCS_OK)
    })
}

/// Sends and receives share a completion queue, so either kind of event arms for both.
pub unsafe extern "C" fn event_arm<Q: DataPath>(handle: uct_iface_h, _events: c_uint) -> ucs_status_t {
    run(|| {
        // SAFETY: UCX passes our interface.
        let iface = unsafe { Iface::<Q>::of(handle) };
        let wakeup = iface.common.wakeup.as_ref().ok_or(UCS_ERR_UNSUPPORTED)?;
        if !iface.common.origin.is_here() {
            return Ok(UCS_OK);
        }
        let armed = iface.with_core(|core| {
            if core.is_ready() {
                return false;
            }
            wakeup.arm(core.next_deadline());
            core.nic().arm();
            // What came before the device saw the request raises no event.
            !core.is_ready()
        });
        Ok(if armed && !iface.common.inbox.has_news() { UCS_OK } else { UCS_ERR_BUSY })
    })
}
