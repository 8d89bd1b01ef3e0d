//! Opens rdma-core at run time. A link-time dependency would break every preloaded process on a
//! machine without it, or bring in an older copy ahead of the one that UCX uses.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library as Handle, RTLD_LOCAL, RTLD_NOW};
use once_cell::sync::OnceCell;
use uct_abi::loader;

use super::error::Problem;
use super::sys::*;

const LIBEFA: &str = "libefa.so.1";

macro_rules! functions {
    (required { $($name:ident: $type:ty,)* } optional { $($newer:ident: $newer_type:ty,)* }) => {
        /// libefa and the libibverbs that it is registered with.
        pub(super) struct Library {
            $(pub $name: $type,)*
            $(pub $newer: Option<$newer_type>,)*
            _handle: Handle,
        }

        impl Library {
            fn resolve(handle: Handle) -> Result<Self, libloading::Error> {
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
        ibv_create_cq: unsafe extern "C" fn(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq,
        ibv_destroy_cq: unsafe extern "C" fn(*mut ibv_cq) -> c_int,
        ibv_modify_qp: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_qp_attr, c_uint) -> c_int,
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
        efadv_create_cq:
            unsafe extern "C" fn(*mut ibv_context, *mut ibv_cq_init_attr_ex, *mut efadv_cq_init_attr, u32) -> *mut ibv_cq,
        efadv_query_qp_wqs: unsafe extern "C" fn(*mut ibv_qp, *mut efadv_wq_attr, *mut efadv_wq_attr, u32) -> c_int,
        efadv_query_cq: unsafe extern "C" fn(*mut ibv_cq, *mut efadv_cq_attr, u32) -> c_int,
        efadv_get_max_sq_depth: unsafe extern "C" fn(*mut ibv_context, *mut efadv_sq_depth_attr, u32) -> c_int,
    }
}

/// The rdma-core in use.
#[derive(Clone, Debug)]
pub struct LibraryInfo {
    /// libefa's file.
    pub path: PathBuf,
    /// It hands out the rings (rdma-core 59).
    pub direct_rings: bool,
    /// It creates wide entries (rdma-core 63).
    pub wide_entries: bool,
}

/// Opens rdma-core if need be, and describes it.
pub fn library_info() -> Result<LibraryInfo, Problem> {
    library().map(Library::info)
}

impl Library {
    pub fn info(&self) -> LibraryInfo {
        LibraryInfo {
            path: loader::path_at(self.efadv_query_device as *const c_void).unwrap_or_default(),
            direct_rings: self.efadv_query_qp_wqs.is_some() && self.efadv_query_cq.is_some(),
            wide_entries: self.efadv_get_max_sq_depth.is_some(),
        }
    }
}

pub(super) fn library() -> Result<&'static Library, Problem> {
    static LIBRARY: OnceCell<Library> = OnceCell::new();
    LIBRARY
        .get_or_try_init(|| {
            let library = Library::resolve(open()?)?;
            let LibraryInfo { path, direct_rings, wide_entries } = library.info();
            let missing = match (direct_rings, wide_entries) {
                (false, _) => ", which has no direct rings (rdma-core 59) and no wide entries (63)",
                (true, false) => ", which has no wide entries (rdma-core 63)",
                (true, true) => "",
            };
            tracing::debug!("using {}{missing}", path.display());
            Ok(library)
        })
        .map_err(|error: libloading::Error| Problem::NoLibrary(error.to_string()))
}

/// Opens rdma-core at once if UCX comes with a renamed libibverbs, as in NIXL's wheel. Were UCX's
/// modules to load the system's copy first, its own calls would be bound to the renamed one.
pub fn open_ahead_of_a_bundled_copy() {
    let hosts = loader::loaded("libuct");
    let mut neighbours = hosts.iter().filter_map(|path| path.parent()?.read_dir().ok()).flatten().flatten();
    if neighbours.any(|file| file.file_name().as_encoded_bytes().starts_with(b"libibverbs-")) {
        // A failure is reported when devices are listed.
        let _ = library();
    }
}

/// Prefers a libefa that is loaded, then one beside the loaded libibverbs or libuct.
fn open() -> Result<Handle, libloading::Error> {
    // SAFETY: libefa's initialiser only registers it with libibverbs.
    let load = |path: &Path| unsafe { Handle::open(Some(path), RTLD_NOW | RTLD_LOCAL) };
    let neighbours = [loader::loaded("libibverbs"), loader::loaded("libuct")].concat();
    let mut candidates =
        loader::loaded("libefa").into_iter().chain(neighbours.iter().map(|path| path.with_file_name(LIBEFA)));
    candidates.find_map(|path| load(&path).ok()).map_or_else(|| load(LIBEFA.as_ref()), Ok)
}
