//! Function tables and attributes whose shape depends on the release.

use std::ffi::{c_int, c_void};

use crate::layout::*;
use crate::sys::*;
use crate::{Host, Release, loader};

/// Slots in a table. The spare ones serve snapshots that have appended operations.
const SLOTS: usize = 20;

/// `uct_iface_internal_ops_t` or `uct_md_ops_t`, in one release's order.
#[repr(transparent)]
pub struct Table([AnyFn; SLOTS]);

/// Erases the type of a C function, for a table that UCX calls with the right one.
macro_rules! erase {
    ($function:expr) => {
        // SAFETY: function pointers have one representation, and the slot has this function's type.
        unsafe { std::mem::transmute::<*const (), AnyFn>($function as *const ()) }
    };
}

/// Fits any slot that returns a status: in the C ABI the caller cleans up the arguments.
extern "C" fn unsupported() -> ucs_status_t {
    UCS_ERR_UNSUPPORTED
}

impl Table {
    fn of(slots: impl IntoIterator<Item = Option<AnyFn>>) -> Self {
        let mut present = slots.into_iter().flatten();
        Self(std::array::from_fn(|_| present.next().unwrap_or(erase!(unsupported))))
    }
}

/// A scatter-gather put or get.
pub type Scatter = unsafe extern "C" fn(
    uct_ep_h,
    *const *mut c_void,
    *const usize,
    *const uct_mem_h,
    *const u64,
    *const uct_rkey_t,
    *const usize,
    *const usize,
    usize,
    *mut uct_completion_t,
) -> ucs_status_t;

/// An interface's private operations.
#[allow(missing_docs, reason = "the operations are UCX's, under UCX's names")]
pub struct InternalOps {
    /// Fills its argument through [`Host::fill_iface_attr_v2`].
    pub iface_query_v2: unsafe extern "C" fn(uct_iface_h, *mut c_void) -> ucs_status_t,
    /// Fills its argument through [`Host::fill_perf_attr`].
    pub iface_estimate_perf: unsafe extern "C" fn(uct_iface_h, *mut PerfAttr) -> ucs_status_t,
    pub iface_vfs_refresh: unsafe extern "C" fn(uct_iface_h),
    /// Leaves out the second argument, which is flags or parameters and says nothing in either form.
    pub ep_invalidate: unsafe extern "C" fn(uct_ep_h) -> ucs_status_t,
    pub iface_is_reachable_v2: unsafe extern "C" fn(uct_iface_h, *const ReachableParams) -> c_int,
    pub ep_is_connected: unsafe extern "C" fn(uct_ep_h, *const ConnectedParams) -> c_int,
    pub ep_put_sgl_zcopy: Scatter,
    pub ep_get_sgl_zcopy: Scatter,
}

impl InternalOps {
    /// The table as `release` lays it out.
    pub fn table(&self, release: Release) -> Table {
        let absent = Some(erase!(unsupported));
        let has_query = release == Release::V1_20 || release >= Release::V1_22;
        Table::of([
            has_query.then_some(erase!(self.iface_query_v2)),
            Some(erase!(self.iface_estimate_perf)),
            Some(erase!(self.iface_vfs_refresh)),
            absent.filter(|_| release == Release::V1_20), // iface_mem_element_pack
            absent,                                       // ep_query
            Some(erase!(self.ep_invalidate)),
            absent, // ep_connect_to_ep_v2
            Some(erase!(self.iface_is_reachable_v2)),
            Some(erase!(self.ep_is_connected)),
            absent, // ep_get_device_ep
            (release >= Release::V1_22).then_some(erase!(self.ep_put_sgl_zcopy)),
            (release >= Release::V1_23).then_some(erase!(self.ep_get_sgl_zcopy)),
        ])
    }
}

/// A memory domain's operations.
#[allow(missing_docs, reason = "the operations are UCX's, under UCX's names")]
pub struct MdOps {
    pub close: unsafe extern "C" fn(*mut Md),
    pub query: unsafe extern "C" fn(*mut Md, *mut MdAttr) -> ucs_status_t,
    pub mem_advise:
        unsafe extern "C" fn(*mut Md, uct_mem_h, *mut c_void, usize, std::ffi::c_uint) -> ucs_status_t,
    pub mem_reg:
        unsafe extern "C" fn(*mut Md, *mut c_void, usize, *const RegParams, *mut uct_mem_h) -> ucs_status_t,
    pub mem_dereg: unsafe extern "C" fn(*mut Md, *const DeregParams) -> ucs_status_t,
    pub mkey_pack: unsafe extern "C" fn(
        *mut Md,
        uct_mem_h,
        *mut c_void,
        usize,
        *const PackParams,
        *mut c_void,
    ) -> ucs_status_t,
}

impl MdOps {
    /// The table. Releases differ only in slots that it leaves unsupported.
    pub fn table(&self) -> Table {
        let absent = Some(erase!(unsupported));
        Table::of([
            Some(erase!(self.close)),
            Some(erase!(self.query)),
            absent, // mem_alloc
            absent, // mem_free
            Some(erase!(self.mem_advise)),
            Some(erase!(self.mem_reg)),
            Some(erase!(self.mem_dereg)),
            absent, // mem_query
            Some(erase!(self.mkey_pack)),
        ])
    }
}

/// Unpacks remote keys that need no handle.
pub trait RkeyUnpack: Sized {
    /// # Safety
    /// `packed` is what the component's `mkey_pack` wrote.
    unsafe fn unpack(packed: *const c_void) -> uct_rkey_t;

    /// The component's `rkey_unpack` for `release`. 1.19 added parameters before the outputs.
    fn function(release: Release) -> AnyFn {
        if release >= Release::V1_19 { erase!(unpack_with_params::<Self>) } else { erase!(unpack::<Self>) }
    }
}

unsafe extern "C" fn unpack<U: RkeyUnpack>(
    _: *mut Component,
    packed: *const c_void,
    rkey: *mut uct_rkey_t,
    handle: *mut *mut c_void,
) -> ucs_status_t {
    // SAFETY: UCX passes a packed key and two outputs.
    unsafe { (*rkey, *handle) = (U::unpack(packed), std::ptr::null_mut()) };
    UCS_OK
}

unsafe extern "C" fn unpack_with_params<U: RkeyUnpack>(
    component: *mut Component,
    packed: *const c_void,
    _params: *const c_void,
    rkey: *mut uct_rkey_t,
    handle: *mut *mut c_void,
) -> ucs_status_t {
    // SAFETY: the same arguments.
    unsafe { unpack::<U>(component, packed, rkey, handle) }
}

/// A bandwidth, in bytes per second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bandwidth {
    /// Each process has all of it.
    Dedicated(f64),
    /// UCP divides it by the number of processes on the host.
    Shared(f64),
}

/// What an operation costs, in seconds and bytes per second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PerfEstimate {
    /// Sender's time until the operation is on its way.
    pub send_pre_overhead: f64,
    /// Sender's time after that.
    pub send_post_overhead: f64,
    /// Receiver's time.
    pub recv_overhead: f64,
    /// Bytes per second.
    pub bandwidth: Bandwidth,
    /// One way.
    pub latency: f64,
}

impl Host {
    /// Tells UCP to keep from the domain any memory that cannot be registered, where it knows of such.
    ///
    /// # Safety
    /// `attr` points to this host's whole `uct_md_attr_v2_t`.
    pub unsafe fn require_registrable_memory(&self, attr: *mut MdAttr) {
        const REGISTRABLE: u8 = 1 << 0;
        // The field, `required_mem_flags`, came with this function.
        if self.exports("uct_md_mem_query_v2") {
            // SAFETY: it is the first after those of `MdAttr`.
            unsafe { attr.add(1).cast::<u8>().write(REGISTRABLE) };
        }
    }

    /// Fills the fields of a `uct_perf_attr_t` that its mask asks for.
    ///
    /// # Safety
    /// `attr` points to this host's whole `uct_perf_attr_t`.
    pub unsafe fn fill_perf_attr(&self, attr: *mut PerfAttr, estimate: &PerfEstimate) {
        let bandwidth = match estimate.bandwidth {
            Bandwidth::Dedicated(rate) => [rate, 0.0],
            Bandwidth::Shared(rate) => [0.0, rate],
        }
        .map(f64::to_bits);
        let path_bandwidth = Some(&bandwidth[..]).filter(|_| self.release >= Release::V1_19);
        let outputs: [Option<&[u64]>; 8] = [
            Some(&[estimate.send_pre_overhead.to_bits()]),
            Some(&[estimate.send_post_overhead.to_bits()]),
            Some(&[estimate.recv_overhead.to_bits()]),
            Some(&bandwidth),
            path_bandwidth,
            Some(&[estimate.latency.to_bits(), 0f64.to_bits()]),
            Some(&[u64::MAX]), // max_inflight_eps
            Some(&[0]),        // flags
        ];
        // SAFETY: the outputs follow each other in this order, in whole words.
        unsafe {
            let mut field = (&raw mut (*attr).send_pre_overhead).cast::<u64>();
            for (index, words) in outputs.into_iter().flatten().enumerate() {
                if (*attr).field_mask & PerfAttr::FIRST_OUTPUT << index != 0 {
                    field.copy_from_nonoverlapping(words.as_ptr(), words.len());
                }
                field = field.add(words.len());
            }
        }
    }

    /// Fills a `uct_iface_attr_v2_t` with the most elements in a scatter-gather put and get, where 0
    /// means none.
    ///
    /// # Safety
    /// The arguments are those of `iface_query_v2`.
    pub unsafe fn fill_iface_attr_v2(
        &self,
        iface: uct_iface_h,
        attr: *mut c_void,
        put: usize,
        get: usize,
    ) -> ucs_status_t {
        let Some(base) = loader::symbol(&self.library, "uct_iface_base_query_v2") else {
            return UCS_ERR_UNSUPPORTED;
        };
        let (put, get) = (put as u64, get as u64);
        // After the mask, each of these is one word and has the next bit of the mask.
        let outputs: &[u64] = match self.release {
            Release::V1_23 => &[put, get, u64::from(put > 0) | u64::from(get > 0) << 1],
            Release::V1_22 => &[put, u64::from(put > 0)],
            _ => &[],
        };
        // SAFETY: the base function has the slot's type, and the fields are as described above.
        unsafe {
            let base: unsafe extern "C" fn(uct_iface_h, *mut c_void) -> ucs_status_t =
                std::mem::transmute(base.as_ptr());
            let (status, words) = (base(iface, attr), attr.cast::<u64>());
            for (index, &output) in outputs.iter().enumerate() {
                if *words & 1 << index != 0 {
                    *words.add(1 + index) = output;
                }
            }
            status
        }
    }
}
