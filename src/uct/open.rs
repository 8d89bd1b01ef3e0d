//! Opens an interface: settings, queue pair, data path, and the base that libuct constructs.

use std::cell::{Cell, UnsafeCell};
use std::ffi::CString;
use std::mem::MaybeUninit;
use std::num::NonZeroU16;
use std::sync::LazyLock;

use efa_io::sq::WIDE_SIZE;
use efa_io::wqe::{Narrow, Wide};
use uct_abi::Table;
use uct_abi::layout::{BaseIface, IfaceConfig, Md};
use uct_abi::sys::*;

use super::caller::Caller;
use super::common::{Common, Iface};
use super::config::Config;
use super::inbox::Inbox;
use super::inside::Access;
use super::limits::Limits;
use super::loans::Loans;
use super::md::Domain;
use super::settings::Options;
use super::status::{self, Outcome, run};
use super::{iface, log, ops, vfs};
use crate::background;
use crate::efa::{DataPath, Direct, Fallback, Plan, Port, Problem, QueuePair, Verbs};
use crate::proto::address::{Address, Features};
use crate::proto::{Core, Settings};
use crate::rate_limit::{RateLimit, Topic};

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
        let mut options = Options::parse(|key| config.text(key)).map_err(|invalid| {
            tracing::error!("{}: {invalid}", domain.device.info.name);
            UCS_ERR_INVALID_PARAM
        })?;
        if options.background && !background::is_available() {
            static LIMIT: LazyLock<RateLimit> = LazyLock::new(RateLimit::default);
            let message = format_args!(
                "{}: the kernel refuses membarrier, so there is no background thread; allow that system call, or set \
                 UCX_SRD_BACKGROUND=n",
                domain.device.info.name
            );
            log::limited(&LIMIT, Topic::Setting, UCS_LOG_LEVEL_WARN, message);
            options.background = false;
        }
        let pair = QueuePair::new(&domain.device, &options.queue()).map_err(status::logged)?;
        pair.fallbacks().iter().for_each(|fallback| report(&domain.device.info.name, fallback));
        let plan = pair.plan();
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

/// Says what an interface goes without. The limit is the process's, since all of them will say the same.
fn report(device: &str, fallback: &Fallback) {
    static LIMIT: LazyLock<RateLimit> = LazyLock::new(RateLimit::default);
    let (topic, level) = match fallback {
        Fallback::NoChannel(_) => (Topic::Channel, UCS_LOG_LEVEL_DIAG),
        Fallback::NoSenders(_) => (Topic::Device, UCS_LOG_LEVEL_DIAG),
        Fallback::DefaultServiceLevel(_) | Fallback::NoHint => (Topic::Setting, UCS_LOG_LEVEL_WARN),
    };
    log::limited(&LIMIT, topic, level, format_args!("{device}: {fallback}"));
}

impl Opening<'_> {
    /// # Safety
    /// The fields are the arguments of `iface_open`.
    unsafe fn finish_with_either<D: DataPath, V: DataPath>(
        &self,
        pair: Box<QueuePair>,
    ) -> Outcome<uct_iface_h> {
        let (device, identity) = (&self.domain.device, pair.identity());
        let capabilities = self.options.capabilities() & device.info.capabilities;
        let mut features = Features::empty();
        let keeps_built_in = self.domain.environment.keeps_built_in;
        features.set(Features::BUILT_IN, keeps_built_in && super::built_in::has_srd(self.domain.plugin));
        // Where UCP emulates puts or gets, an atomic operation could pass one that waits for progress.
        features.set(Features::ATOMICS, self.options.background && capabilities.is_all());
        let address = Address {
            identity,
            segment: device.info.max_segment,
            capabilities,
            served: self.options.capabilities() & device.info.served,
            series: device.info.series(),
            features,
            attended_depth: NonZeroU16::new(self.plan.receive_depth).filter(|_| self.options.background),
        };
        // SAFETY: the parameters are UCX's. Only the core drives the port, with settings from the pair's plan,
        // and UCT binds its users to leave an operation's memory alone until the operation completes.
        unsafe {
            let loans = Loans::new(&self.domain.plugin.host, self.params, address.segment)?;
            match Port::<D>::new(pair, loans.layout) {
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
    /// The fields are the arguments of `iface_open`.
    unsafe fn finish<Q: DataPath>(
        &self,
        mut port: Port<Q>,
        address: Address,
        loans: Loans,
    ) -> Outcome<uct_iface_h> {
        let Self { domain, options, plan, .. } = self;
        let host = &domain.plugin.host;
        let settings = Settings {
            address,
            segment: options.segment.min(address.segment.into()) as u16,
            send_depth: plan.send_depth,
            receive_depth: plan.receive_depth,
            inline_size: plan.inline_size,
            send_poll: options.send_poll,
            receive_poll: options.receive_poll,
            send_buffers: options.send_buffers(),
            receive_limit: options.receive_limit,
            finite_retry: plan.finite_retry,
            join: options.join && options.background,
            connect_timeout: options.connect_timeout,
        };
        // SAFETY: the caller's promise, and the mask says which parameters are set.
        let features = unsafe {
            ((*self.params).field_mask & u64::from(UCT_IFACE_PARAM_FIELD_FEATURES) != 0)
                .then(|| (*self.params).features)
        };
        let limits = Limits::new(domain, &settings, options.paths);
        let wakeup = port.wakeup().map_err(status::logged)?;
        if options.background {
            port.add_alarm().map_err(status::logged)?;
        }
        let (access, alarm) = (Access::new(&port), port.alarm().cloned());
        let core = Core::new(port, settings).map_err(status::logged)?;
        let common = Common {
            base: UnsafeCell::new(MaybeUninit::zeroed()),
            inbox: Inbox::default(),
            scratch: Cell::new(Some(vec![0; usize::from(limits.segment).div_ceil(8)].into())),
            access,
            progressing: Cell::new(false),
            progress_flags: 0.into(),
            limits,
            caller: Caller::new(features, &domain.environment),
            loans: loans.for_interface(limits.message, iface::release::<Q>),
            wakeup,
            host,
            device: domain.device.clone(),
            address,
            plan: *plan,
            data_path: Q::NAME,
            counters: Default::default(),
            borrower: Default::default(),
            failure_level: self.config.base.failure,
            errors: RateLimit::default(),
            internal_ops: ops::internal::<Q>().table(host.release),
        };
        let iface = Box::into_raw(Iface::new(common, core));
        // SAFETY: the box starts with room for the base, holds the table, and is freed only on failure or by `close`.
        // Nobody else knows of the core until it is enrolled.
        unsafe {
            (*iface)
                .common
                .borrower
                .get_or_init(|| domain.lent_keys.add((*(*iface).core()).key_view(), alarm));
            if let Err(error) = (*iface).enrol() {
                drop(Box::from_raw(iface));
                return Err(status::logged(
                    domain.device.error(Problem::Call("starting the background thread", error)),
                ));
            }
            let status = self.construct_base(
                iface.cast(),
                &ops::public::<Q>(host),
                &raw const (*iface).common.internal_ops,
            );
            if status != UCS_OK {
                (*iface).common.access.withdraw();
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
    /// The fields are the arguments of `iface_open`, and `base` and `internal_ops` last until the interface closes.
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
        // SAFETY: the constructor gets UCX's own arguments back, and the mask says which parameters are set.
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
