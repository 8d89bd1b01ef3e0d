//! What an open interface consists of.

use std::cell::{Cell, UnsafeCell};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::panic::Location;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, OnceLock};

use uct_abi::layout::BaseIface;
use uct_abi::sys::*;
use uct_abi::{Host, Table};

use super::caller::Caller;
use super::inbox::Inbox;
use super::inside::Access;
use super::lent_keys::Borrower;
use super::limits::Limits;
use super::loans::Loans;
use super::log;
use super::published::Published;
use super::status::Outcome;
use crate::efa::{DataPath, Device, Plan, Port, Wakeup};
use crate::proto::Core;
use crate::proto::address::Address;
use crate::rate_limit::{RateLimit, Topic};

/// The part of an interface that does not depend on its data path.
#[repr(C)]
pub struct Common {
    /// libuct reads and writes this.
    pub base: UnsafeCell<MaybeUninit<BaseIface>>,
    pub inbox: Inbox,
    pub access: Access,
    pub progressing: Cell<bool>,
    /// The kinds of progress that are enabled.
    pub progress_flags: AtomicU32,
    pub limits: Limits,
    /// A segment in which the host packs a put that joins others, and so needs no buffer of its own.
    pub scratch: Cell<Option<Box<[u64]>>>,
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
    /// Likewise.
    pub borrower: OnceLock<Borrower>,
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
        // SAFETY: nobody else knows of the core yet.
        let counters = unsafe { &*iface.core() }.counters();
        let (device, qp) = (&common.device.info.name, common.address.identity.qp);
        common.counters.get_or_init(|| Published::new(device, qp, common.data_path, counters));
        iface
    }

    /// # Safety
    /// `iface` is an open interface with this data path, which only this thread uses during `'a`.
    #[inline(always)]
    pub unsafe fn of<'a>(iface: uct_iface_h) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*iface.cast() }
    }

    /// For whoever holds the lock.
    #[inline(always)]
    pub fn core(&self) -> *mut Core<Port<Q>> {
        self.core.get()
    }
}
