//! Opens rdma-core at run time. A link-time dependency would break every preloaded process on a
//! machine without it, or bring in an older copy ahead of the one that UCX uses.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::io;
use std::path::Path;

use libloading::os::unix::{Library as Handle, RTLD_LOCAL, RTLD_NOW};

use super::error::Problem;
use super::sys::*;

macro_rules! functions {
    (required { $($name:ident: $type:ty,)* } optional { $($newer:ident: $newer_type:ty,)* }) => {
        /// libefa and the libibverbs that it is registered with.
        pub struct Library {
            $(pub(super) $name: $type,)*
            $(pub(super) $newer: Option<$newer_type>,)*
            _handle: Handle,
        }

        impl Library {
            /// # Safety
            /// `handle` is libefa's.
            unsafe fn resolve(handle: Handle) -> Result<Self, libloading::Error> {
                // SAFETY: each symbol has this type in rdma-core's headers, and the handle is kept.
                unsafe {
                    Ok(Self {
                        $($name: *handle.get(stringify!($name).as_bytes())?,)*
                        $($newer: handle.get(stringify!($newer).as_bytes()).ok().map(|symbol| *symbol),)*
                        _handle: handle,
                    })
                }
            }
        }
    };
}

functions! {
    required {
        ibv_get_device_list: unsafe extern "C" fn(*mut c_int) -> *mut *mut ibv_device,
        ibv_free_device_list: unsafe extern "C" fn(*mut *mut ibv_device),
        ibv_get_sysfs_path: unsafe extern "C" fn() -> *const c_char,
        ibv_open_device: unsafe extern "C" fn(*mut ibv_device) -> *mut ibv_context,
        ibv_close_device: unsafe extern "C" fn(*mut ibv_context) -> c_int,
        ibv_query_device: unsafe extern "C" fn(*mut ibv_context, *mut ibv_device_attr) -> c_int,
        ibv_query_port: unsafe extern "C" fn(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int,
        ibv_query_gid: unsafe extern "C" fn(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int,
        ibv_fork_init: unsafe extern "C" fn() -> c_int,
        ibv_alloc_pd: unsafe extern "C" fn(*mut ibv_context) -> *mut ibv_pd,
        ibv_dealloc_pd: unsafe extern "C" fn(*mut ibv_pd) -> c_int,
        ibv_reg_mr: unsafe extern "C" fn(*mut ibv_pd, *mut c_void, usize, c_uint) -> *mut ibv_mr,
        ibv_dereg_mr: unsafe extern "C" fn(*mut ibv_mr) -> c_int,
        ibv_create_ah: unsafe extern "C" fn(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah,
        ibv_destroy_ah: unsafe extern "C" fn(*mut ibv_ah) -> c_int,
        ibv_create_comp_channel: unsafe extern "C" fn(*mut ibv_context) -> *mut ibv_comp_channel,
        ibv_destroy_comp_channel: unsafe extern "C" fn(*mut ibv_comp_channel) -> c_int,
        ibv_get_cq_event: unsafe extern "C" fn(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int,
        ibv_ack_cq_events: unsafe extern "C" fn(*mut ibv_cq, c_uint),
        ibv_destroy_cq: unsafe extern "C" fn(*mut ibv_cq) -> c_int,
        ibv_modify_qp: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_qp_attr, c_uint) -> c_int,
        ibv_query_qp: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_qp_attr, c_uint, *mut ibv_qp_init_attr) -> c_int,
        ibv_destroy_qp: unsafe extern "C" fn(*mut ibv_qp) -> c_int,
        ibv_qp_to_qp_ex: unsafe extern "C" fn(*mut ibv_qp) -> *mut ibv_qp_ex,
        efadv_query_device: unsafe extern "C" fn(*mut ibv_context, *mut efadv_device_attr, u32) -> c_int,
        efadv_query_ah: unsafe extern "C" fn(*mut ibv_ah, *mut efadv_ah_attr, u32) -> c_int,
        efadv_create_qp_ex:
            unsafe extern "C" fn(*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut efadv_qp_init_attr, u32) -> *mut ibv_qp,
    }
    optional {
        ibv_is_fork_initialized: unsafe extern "C" fn() -> ibv_fork_status,
        ibv_reg_dmabuf_mr: unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_uint) -> *mut ibv_mr,
        ibv_query_port_speed: unsafe extern "C" fn(*mut ibv_context, u32, *mut u64) -> c_int,
        efadv_cq_from_ibv_cq_ex: unsafe extern "C" fn(*mut ibv_cq_ex) -> *mut efadv_cq,
        efadv_qp_from_ibv_qp_ex: unsafe extern "C" fn(*mut ibv_qp_ex) -> *mut efadv_qp,
        efadv_create_cq:
            unsafe extern "C" fn(*mut ibv_context, *mut ibv_cq_init_attr_ex, *mut efadv_cq_init_attr, u32) -> *mut ibv_cq_ex,
        efadv_query_qp_wqs: unsafe extern "C" fn(*mut ibv_qp, *mut efadv_wq_attr, *mut efadv_wq_attr, u32) -> c_int,
        efadv_query_cq: unsafe extern "C" fn(*mut ibv_cq, *mut efadv_cq_attr, u32) -> c_int,
        efadv_get_max_sq_depth: unsafe extern "C" fn(*mut ibv_context, *mut efadv_sq_depth_attr, u32) -> c_int,
    }
}

impl Library {
    /// Loads the libefa at `path`, or finds it by that name as the dynamic loader does.
    ///
    /// # Safety
    /// The file, if there is one, is rdma-core's libefa.
    pub unsafe fn open(path: &Path) -> Result<Self, Problem> {
        // SAFETY: the caller vouches for the file, and libefa's initialiser only registers it with libibverbs.
        unsafe { Handle::open(Some(path), RTLD_NOW | RTLD_LOCAL).and_then(|handle| Self::resolve(handle)) }
            .map_err(|error| Problem::NoLibrary(error.to_string()))
    }

    /// An address inside libefa, by which the dynamic loader can name its file.
    pub fn address(&self) -> *const c_void {
        self.efadv_query_device as *const c_void
    }

    /// Whether it hands out the rings (rdma-core 59).
    pub fn has_direct_rings(&self) -> bool {
        self.efadv_query_qp_wqs.is_some() && self.efadv_query_cq.is_some()
    }

    /// Whether it creates wide entries (rdma-core 63).
    pub fn has_wide_entries(&self) -> bool {
        self.efadv_get_max_sq_depth.is_some()
    }

    /// Whether it can put hints into the entries that it builds (rdma-core 64).
    pub(super) fn has_hints(&self) -> bool {
        self.efadv_qp_from_ibv_qp_ex.is_some()
    }
}

/// Turns a call's error number into an error.
pub(super) fn checked(call: &'static str, result: c_int) -> Result<(), Problem> {
    match result {
        0 => Ok(()),
        -1 => Err(Problem::Call(call, io::Error::last_os_error())),
        errno => Err(Problem::Call(call, io::Error::from_raw_os_error(errno))),
    }
}
