//! Types from headers that UCX does not install. They are the same in every known release, but for
//! fields that later ones append.
//!
//! [`FACTS`] states them as C expressions, which a test checks against the real headers.
#![allow(missing_docs, reason = "the fields are UCX's, under UCX's names")]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::offset_of;

use crate::sys::*;

/// A function whose real type depends on the release.
pub type AnyFn = unsafe extern "C" fn();

/// `uct_component_t`.
#[repr(C)]
pub struct Component {
    pub name: [c_char; 16],
    pub query_md_resources:
        unsafe extern "C" fn(*mut Self, *mut *mut uct_md_resource_desc_t, *mut c_uint) -> ucs_status_t,
    pub md_open: unsafe extern "C" fn(*mut Self, *const c_char, *const c_void, *mut *mut Md) -> ucs_status_t,
    pub cm_open: unsafe extern "C" fn(*mut Self, uct_worker_h, *const c_void, *mut uct_cm_h) -> ucs_status_t,
    pub rkey_unpack: AnyFn,
    pub rkey_ptr:
        unsafe extern "C" fn(*mut Self, uct_rkey_t, *mut c_void, u64, *mut *mut c_void) -> ucs_status_t,
    pub rkey_release: unsafe extern "C" fn(*mut Self, uct_rkey_t, *mut c_void) -> ucs_status_t,
    pub rkey_compare: AnyFn,
    pub md_config: ucs_config_global_list_entry_t,
    pub cm_config: ucs_config_global_list_entry_t,
    pub tl_list: ucs_list_link_t,
    pub list: ucs_list_link_t,
    pub flags: u64,
    pub md_vfs_init: unsafe extern "C" fn(*mut Md),
}

/// Lists the devices that a transport has in a memory domain.
pub type QueryDevices = unsafe extern "C" fn(*mut Md, *mut *mut DeviceResource, *mut c_uint) -> ucs_status_t;

/// Opens an interface.
pub type IfaceOpen = unsafe extern "C" fn(
    *mut Md,
    uct_worker_h,
    *const uct_iface_params_t,
    *const IfaceConfig,
    *mut uct_iface_h,
) -> ucs_status_t;

/// `uct_tl_t`.
#[repr(C)]
pub struct Transport {
    pub name: [c_char; 10],
    pub query_devices: QueryDevices,
    pub iface_open: IfaceOpen,
    pub config: ucs_config_global_list_entry_t,
    pub list: ucs_list_link_t,
}

/// `uct_tl_device_resource_t`.
#[repr(C)]
pub struct DeviceResource {
    pub name: [c_char; 32],
    pub kind: uct_device_type_t,
    pub sys_device: ucs_sys_device_t,
}

/// `uct_md_t`.
#[repr(C)]
pub struct Md {
    pub ops: *const crate::Table,
    pub component: *mut Component,
}

/// `uct_iface_config_t`.
#[repr(C)]
pub struct IfaceConfig {
    pub alloc_methods: *mut c_void,
    pub alloc_method_count: c_uint,
    _padding: c_uint,
    pub failure: ucs_log_level_t,
    pub max_num_eps: usize,
}

/// `uct_am_handler_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct AmHandler {
    pub cb: unsafe extern "C" fn(*mut c_void, *mut c_void, usize, c_uint) -> ucs_status_t,
    pub arg: *mut c_void,
    pub flags: u32,
}

/// `uct_base_iface_t`, with room for the statistics of a build that has them.
#[repr(C)]
pub struct BaseIface {
    pub ops: uct_iface_ops_t,
    pub internal_ops: *const crate::Table,
    pub md: *mut Md,
    pub worker: uct_worker_h,
    pub am: [AmHandler; 32],
    pub am_tracer: uct_am_tracer_t,
    pub am_tracer_arg: *mut c_void,
    _private: [u64; 9],
    pub stats: *mut ucs_stats_node_t,
}

/// `uct_base_ep_t`, with room for the statistics of a build that has them.
#[repr(C)]
pub struct BaseEp {
    pub iface: uct_iface_h,
    pub stats: *mut ucs_stats_node_t,
}

/// `uct_md_attr_v2_t`, up to the fields that 1.22 appends.
#[repr(C)]
pub struct MdAttr {
    pub field_mask: u64,
    pub max_alloc: u64,
    pub max_reg: usize,
    pub flags: u64,
    pub reg_mem_types: u64,
    pub reg_nonblock_mem_types: u64,
    pub cache_mem_types: u64,
    pub gva_mem_types: u64,
    pub detect_mem_types: u64,
    pub alloc_mem_types: u64,
    pub access_mem_types: u64,
    pub dmabuf_mem_types: u64,
    pub reg_cost: ucs_linear_func_t,
    pub component_name: [c_char; 16],
    pub rkey_packed_size: usize,
    pub local_cpus: [u64; 16],
    pub exported_mkey_packed_size: usize,
    pub global_id: [c_char; 256],
    pub reg_alignment: usize,
}

pub const MD_FLAG_INVALIDATE_RMA: u64 = 1 << 11;

/// `uct_md_mem_reg_params_t`, up to the fields that 1.22 appends.
#[repr(C)]
pub struct RegParams {
    pub field_mask: u64,
    pub flags: u64,
    pub dmabuf_fd: c_int,
    pub dmabuf_offset: usize,
}

impl RegParams {
    pub const FLAGS: u64 = 1 << 0;
    pub const DMABUF_FD: u64 = 1 << 1;
    pub const DMABUF_OFFSET: u64 = 1 << 2;
}

/// `uct_md_mem_dereg_params_t`.
#[repr(C)]
pub struct DeregParams {
    pub field_mask: u64,
    pub flags: c_uint,
    pub memh: uct_mem_h,
    pub comp: *mut uct_completion_t,
}

impl DeregParams {
    pub const MEMH: u64 = 1 << 0;
    pub const FLAGS: u64 = 1 << 1;
    pub const COMPLETION: u64 = 1 << 2;
    pub const FLAG_INVALIDATE: c_uint = 1 << 0;
}

/// `uct_md_mkey_pack_params_t`.
#[repr(C)]
pub struct PackParams {
    pub field_mask: u64,
    pub flags: c_uint,
}

impl PackParams {
    pub const FLAGS: u64 = 1 << 0;
    pub const FLAG_INVALIDATE_RMA: c_uint = 1 << 0;
    pub const FLAG_EXPORT: c_uint = 1 << 2;
}

/// `uct_iface_is_reachable_params_t`.
#[repr(C)]
pub struct ReachableParams {
    pub field_mask: u64,
    pub device_addr: *const u8,
    pub iface_addr: *const u8,
    pub info_string: *mut c_char,
    pub info_string_length: usize,
    pub scope: c_uint,
    pub device_addr_length: usize,
    pub iface_addr_length: usize,
}

impl ReachableParams {
    pub const DEVICE_ADDR: u64 = 1 << 0;
    pub const IFACE_ADDR: u64 = 1 << 1;
    pub const SCOPE: u64 = 1 << 4;
    pub const DEVICE_ADDR_LENGTH: u64 = 1 << 5;
    pub const IFACE_ADDR_LENGTH: u64 = 1 << 6;
    pub const SCOPE_DEVICE: c_uint = 0;
}

/// `uct_ep_is_connected_params_t`.
#[repr(C)]
pub struct ConnectedParams {
    pub field_mask: u64,
    pub device_addr: *const u8,
    pub iface_addr: *const u8,
}

impl ConnectedParams {
    pub const DEVICE_ADDR: u64 = 1 << 0;
    pub const IFACE_ADDR: u64 = 1 << 1;
}

/// The start of `uct_perf_attr_t`. What follows moves between releases.
#[repr(C)]
pub struct PerfAttr {
    pub field_mask: u64,
    pub operation: c_uint,
    _memory_types: [c_uint; 2],
    _sys_devices: [u8; 2],
    pub send_pre_overhead: f64,
    pub send_post_overhead: f64,
    pub recv_overhead: f64,
    pub bandwidth: uct_ppn_bandwidth_t,
}

impl PerfAttr {
    pub const OPERATION: u64 = 1 << 0;
    /// The bit of `send_pre_overhead`. Each later field has the next bit.
    pub const FIRST_OUTPUT: u64 = 1 << 5;
    pub const BANDWIDTH: u64 = 1 << 8;

    /// The bit of `max_inflight_eps`, which `path_bandwidth` has moved.
    pub const fn max_inflight_eps(release: crate::Release) -> u64 {
        if matches!(release, crate::Release::V1_18) { 1 << 10 } else { 1 << 11 }
    }
}

/// Values of `uct_ep_operation_t`.
pub mod operation {
    pub const AM_SHORT: u32 = 0;
    pub const AM_BCOPY: u32 = 1;
    pub const AM_ZCOPY: u32 = 2;
    pub const PUT_SHORT: u32 = 3;
    pub const PUT_BCOPY: u32 = 4;
    pub const PUT_ZCOPY: u32 = 5;
    pub const GET_BCOPY: u32 = 7;
    pub const GET_ZCOPY: u32 = 8;
}

macro_rules! facts {
    ($($c:ident = $rust:ident { $($field:ident),* })*; $($name:literal = $value:expr),* $(,)?) => {
        &[
            $($((concat!("offsetof(", stringify!($c), ", ", stringify!($field), ")"), offset_of!($rust, $field) as u64),)*)*
            $(($name, $value as u64),)*
        ]
    };
}

/// C expressions, and the values that this module assumes for them in a build with statistics.
pub const FACTS: &[(&str, u64)] = facts! {
    uct_component_t = Component {
        query_md_resources, md_open, cm_open, rkey_unpack, rkey_ptr, rkey_release, rkey_compare, md_config, cm_config,
        tl_list, list, flags, md_vfs_init
    }
    uct_tl_t = Transport { query_devices, iface_open, config, list }
    uct_tl_device_resource_t = DeviceResource { sys_device }
    uct_md_t = Md { ops, component }
    uct_iface_config_t = IfaceConfig { failure, max_num_eps }
    uct_am_handler_t = AmHandler { cb, arg, flags }
    uct_base_iface_t = BaseIface { internal_ops, md, worker, am, am_tracer, am_tracer_arg, stats }
    uct_base_ep_t = BaseEp { stats }
    uct_md_attr_v2_t = MdAttr {
        max_reg, flags, reg_mem_types, cache_mem_types, access_mem_types, reg_cost, rkey_packed_size, local_cpus,
        global_id, reg_alignment
    }
    uct_md_mem_reg_params_t = RegParams { flags, dmabuf_fd, dmabuf_offset }
    uct_md_mem_dereg_params_t = DeregParams { flags, memh, comp }
    uct_md_mkey_pack_params_t = PackParams { flags }
    uct_iface_is_reachable_params_t = ReachableParams {
        device_addr, iface_addr, scope, device_addr_length, iface_addr_length
    }
    uct_ep_is_connected_params_t = ConnectedParams { device_addr, iface_addr }
    uct_perf_attr_t = PerfAttr { operation, send_pre_overhead, send_post_overhead, recv_overhead, bandwidth };
    "sizeof(uct_component_t)" = size_of::<Component>(),
    "sizeof(uct_tl_t)" = size_of::<Transport>(),
    "sizeof(uct_tl_device_resource_t)" = size_of::<DeviceResource>(),
    "sizeof(uct_iface_config_t)" = size_of::<IfaceConfig>(),
    "sizeof(uct_base_iface_t)" = size_of::<BaseIface>(),
    "sizeof(uct_base_ep_t)" = size_of::<BaseEp>(),
    "sizeof(uct_iface_ops_t)" = size_of::<uct_iface_ops_t>(),
    "sizeof(uct_iface_attr_t)" = size_of::<uct_iface_attr_t>(),
    "sizeof(uct_iface_params_t)" = size_of::<uct_iface_params_t>(),
    "sizeof(uct_ep_params_t)" = size_of::<uct_ep_params_t>(),
    "sizeof(ucs_config_field_t)" = size_of::<ucs_config_field_t>(),
    "UCT_MD_FLAG_INVALIDATE_RMA" = MD_FLAG_INVALIDATE_RMA,
    "UCT_MD_MEM_REG_FIELD_FLAGS" = RegParams::FLAGS,
    "UCT_MD_MEM_REG_FIELD_DMABUF_FD" = RegParams::DMABUF_FD,
    "UCT_MD_MEM_REG_FIELD_DMABUF_OFFSET" = RegParams::DMABUF_OFFSET,
    "UCT_MD_MEM_DEREG_FIELD_MEMH" = DeregParams::MEMH,
    "UCT_MD_MEM_DEREG_FIELD_FLAGS" = DeregParams::FLAGS,
    "UCT_MD_MEM_DEREG_FIELD_COMPLETION" = DeregParams::COMPLETION,
    "UCT_MD_MEM_DEREG_FLAG_INVALIDATE" = DeregParams::FLAG_INVALIDATE,
    "UCT_MD_MKEY_PACK_FIELD_FLAGS" = PackParams::FLAGS,
    "UCT_MD_MKEY_PACK_FLAG_INVALIDATE_RMA" = PackParams::FLAG_INVALIDATE_RMA,
    "UCT_MD_MKEY_PACK_FLAG_EXPORT" = PackParams::FLAG_EXPORT,
    "UCT_IFACE_IS_REACHABLE_FIELD_DEVICE_ADDR" = ReachableParams::DEVICE_ADDR,
    "UCT_IFACE_IS_REACHABLE_FIELD_IFACE_ADDR" = ReachableParams::IFACE_ADDR,
    "UCT_IFACE_IS_REACHABLE_FIELD_SCOPE" = ReachableParams::SCOPE,
    "UCT_IFACE_IS_REACHABLE_FIELD_DEVICE_ADDR_LENGTH" = ReachableParams::DEVICE_ADDR_LENGTH,
    "UCT_IFACE_IS_REACHABLE_FIELD_IFACE_ADDR_LENGTH" = ReachableParams::IFACE_ADDR_LENGTH,
    "UCT_IFACE_REACHABILITY_SCOPE_DEVICE" = ReachableParams::SCOPE_DEVICE,
    "UCT_EP_IS_CONNECTED_FIELD_DEVICE_ADDR" = ConnectedParams::DEVICE_ADDR,
    "UCT_EP_IS_CONNECTED_FIELD_IFACE_ADDR" = ConnectedParams::IFACE_ADDR,
    "UCT_PERF_ATTR_FIELD_OPERATION" = PerfAttr::OPERATION,
    "UCT_PERF_ATTR_FIELD_SEND_PRE_OVERHEAD" = PerfAttr::FIRST_OUTPUT,
    "UCT_PERF_ATTR_FIELD_BANDWIDTH" = PerfAttr::BANDWIDTH,
    "UCT_PERF_ATTR_FIELD_MAX_INFLIGHT_EPS" = PerfAttr::max_inflight_eps(crate::Release::LATEST),
    "UCT_EP_OP_AM_SHORT" = operation::AM_SHORT,
    "UCT_EP_OP_AM_BCOPY" = operation::AM_BCOPY,
    "UCT_EP_OP_AM_ZCOPY" = operation::AM_ZCOPY,
    "UCT_EP_OP_PUT_SHORT" = operation::PUT_SHORT,
    "UCT_EP_OP_PUT_BCOPY" = operation::PUT_BCOPY,
    "UCT_EP_OP_PUT_ZCOPY" = operation::PUT_ZCOPY,
    "UCT_EP_OP_GET_BCOPY" = operation::GET_BCOPY,
    "UCT_EP_OP_GET_ZCOPY" = operation::GET_ZCOPY,
};
