//! One copy of UCX in the process.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::offset_of;
use std::path::{Path, PathBuf};
use std::ptr;

use libloading::os::unix::Library;

use crate::layout::*;
use crate::list::members;
use crate::sys::*;
use crate::{Doubt, Release, Table, loader};

/// Why the plugin cannot work in a copy of UCX.
#[derive(Debug, thiserror::Error)]
pub enum HostError {
    /// It is older than the oldest known release.
    #[error("it is older than UCX 1.18; upgrade UCX")]
    TooOld,
    /// It lacks a symbol that every known release exports.
    #[error("it does not export {0}; use a UCX from 1.18 to {latest}", latest = Release::LATEST)]
    Missing(&'static str),
    /// A private type has an unknown layout.
    #[error("its {0} has the unknown size {1}; use a UCX from 1.18 to {latest}", latest = Release::LATEST)]
    Layout(&'static str, usize),
}

macro_rules! symbols {
    ($(#[$meta:meta])* $name:ident via $find:path { $($field:ident: $type:ty,)* }) => {
        $(#[$meta])*
        #[allow(missing_docs, reason = "the symbols are UCX's, under UCX's names")]
        pub struct $name {
            $(pub $field: $type,)*
        }

        impl $name {
            fn resolve(library: &Library) -> Result<Self, HostError> {
                Ok(Self {$(
                    $field: {
                        let address = $find(library, stringify!($field)).ok_or(HostError::Missing(stringify!($field)))?;
                        // SAFETY: the symbol has this type in every known release.
                        unsafe { std::mem::transmute::<*mut c_void, $type>(address.as_ptr()) }
                    },
                )*})
            }
        }
    };
}

type Status = ucs_status_t;
type Read = unsafe extern "C" fn(*const c_char, *mut c_void, *const c_void) -> c_int;
type Write = unsafe extern "C" fn(*mut c_char, usize, *const c_void, *const c_void) -> c_int;
type Duplicate = unsafe extern "C" fn(*const c_void, *mut c_void, *const c_void) -> Status;
type Dispose = unsafe extern "C" fn(*mut c_void, *const c_void);
type Help = unsafe extern "C" fn(*mut c_char, usize, *const c_void);

symbols! {
    /// The functions of libuct and libucs that the plugin calls.
    Functions via loader::symbol {
        uct_component_register: unsafe extern "C" fn(*mut Component),
        uct_tl_register: unsafe extern "C" fn(*mut Component, *mut Transport),
        uct_base_rkey_compare: AnyFn,
        uct_md_base_md_query: unsafe extern "C" fn(*mut MdAttr),
        uct_base_iface_t_init: unsafe extern "C" fn(
            *mut BaseIface, *mut ucs_class_t, *mut c_int, *const uct_iface_ops_t, *const Table, *mut Md, uct_worker_h,
            *const uct_iface_params_t, *const IfaceConfig, *mut ucs_stats_node_t, *const c_char,
        ) -> Status,
        uct_base_ep_t_init: unsafe extern "C" fn(*mut BaseEp, *mut ucs_class_t, *mut c_int, uct_iface_h) -> Status,
        ucs_class_call_cleanup_chain: unsafe extern "C" fn(*mut ucs_class_t, *mut c_void, c_int),
        uct_base_iface_query: unsafe extern "C" fn(uct_iface_h, *mut uct_iface_attr_t),
        uct_base_iface_progress_enable: unsafe extern "C" fn(uct_iface_h, c_uint),
        uct_base_iface_progress_disable: unsafe extern "C" fn(uct_iface_h, c_uint),
        uct_base_iface_is_reachable:
            unsafe extern "C" fn(uct_iface_h, *const uct_device_addr_t, *const uct_iface_addr_t) -> c_int,
        uct_iface_fill_info_str_buf: unsafe extern "C" fn(*const ReachableParams, *const c_char, ...),
        uct_iface_handle_ep_err: unsafe extern "C" fn(uct_iface_h, uct_ep_h, Status) -> Status,
        uct_iface_param_am_alignment:
            unsafe extern "C" fn(*const uct_iface_params_t, usize, usize, usize, *mut usize, *mut usize) -> Status,
        ucs_calloc: unsafe extern "C" fn(usize, usize, *const c_char) -> *mut c_void,
        ucs_log_dispatch: unsafe extern "C" fn(
            *const c_char, c_uint, *const c_char, ucs_log_level_t, *mut ucs_log_component_config_t, *const c_char, ...
        ),
        ucs_topo_get_sysfs_dev: unsafe extern "C" fn(*const c_char, *const c_char, c_uint) -> ucs_sys_device_t,
        ucs_topo_get_pci_bw: unsafe extern "C" fn(*const c_char, *const c_char) -> f64,
        ucs_vfs_obj_add_ro_file:
            unsafe extern "C" fn(*mut c_void, ucs_vfs_file_read_cb_t, *mut c_void, u64, *const c_char, ...) -> Status,
        ucs_string_buffer_appendf: unsafe extern "C" fn(*mut ucs_string_buffer_t, *const c_char, ...),
        ucs_config_parser_fill_opts:
            unsafe extern "C" fn(*mut c_void, *mut ucs_config_global_list_entry_t, *const c_char, c_int) -> Status,
        ucs_config_parser_release_opts: unsafe extern "C" fn(*mut c_void, *mut ucs_config_field_t),
        ucs_config_sscanf_table: Read,
        ucs_config_clone_table: Duplicate,
        ucs_config_release_table: Dispose,
        ucs_config_help_table: Help,
        ucs_config_sscanf_string: Read,
        ucs_config_sprintf_string: Write,
        ucs_config_clone_string: Duplicate,
        ucs_config_release_string: Dispose,
        ucs_config_help_generic: Help,
        ucs_config_doc_nop: unsafe extern "C" fn(*mut ucs_string_buffer_t, *const c_void),
    }
}

symbols! {
    /// The variables of libuct and libucs that the plugin uses.
    Variables via loader::variable {
        uct_components_list: *mut ucs_list_link_t,
        uct_base_iface_t_class: *mut ucs_class_t,
        uct_base_ep_t_class: *mut ucs_class_t,
        uct_iface_config_table: *mut ucs_config_field_t,
        ucs_global_opts: *mut ucs_global_opts_t,
    }
}

/// A loaded libuct, with its libucs.
pub struct Host {
    /// Where libuct was loaded from.
    pub path: PathBuf,
    /// Its ABI.
    pub release: Release,
    /// Whether it was built with `--enable-stats`.
    pub has_stats: bool,
    /// Its functions.
    pub functions: Functions,
    /// Its variables.
    pub variables: Variables,
    /// Keeps the library loaded.
    pub(crate) library: Library,
}

// SAFETY: the pointers are to statics of a library that stays loaded, and UCX shares those between threads.
unsafe impl Send for Host {}
// SAFETY: as above.
unsafe impl Sync for Host {}

impl Host {
    /// Recognises the libuct that is loaded from `path`.
    pub fn open(path: &Path) -> Result<Self, HostError> {
        let library = loader::reopen(path.as_os_str()).ok_or(HostError::Missing("uct_query_components"))?;
        let release =
            Release::detect(|name| loader::symbol(&library, name).is_some()).ok_or(HostError::TooOld)?;
        let (functions, variables) = (Functions::resolve(&library)?, Variables::resolve(&library)?);

        // SAFETY: a class is a constant, and `ucs_class_t` is public.
        let sizes =
            unsafe { ((*variables.uct_base_iface_t_class).size, (*variables.uct_base_ep_t_class).size) };
        let has_stats = sizes.0 == size_of::<BaseIface>();
        if !has_stats && sizes.0 != offset_of!(BaseIface, stats) {
            return Err(HostError::Layout("uct_base_iface_t", sizes.0));
        }
        if sizes.1 != if has_stats { size_of::<BaseEp>() } else { offset_of!(BaseEp, stats) } {
            return Err(HostError::Layout("uct_base_ep_t", sizes.1));
        }
        Ok(Self { path: path.into(), release, has_stats, functions, variables, library })
    }

    /// Why its layouts may not be those of its [`Host::release`].
    pub fn doubt(&self) -> Option<Doubt> {
        self.release.doubt(|name| self.exports(name), self.ucp_version())
    }

    pub(crate) fn exports(&self, name: &str) -> bool {
        loader::symbol(&self.library, name).is_some()
    }

    /// The version of the libucp that uses this libuct, if one is loaded.
    fn ucp_version(&self) -> Option<(u32, u32)> {
        let ours = loader::symbol(&self.library, "uct_component_query");
        let mut libraries =
            loader::loaded("libucp").into_iter().filter_map(|path| loader::reopen(path.as_os_str()));
        let ucp = libraries.find(|ucp| loader::symbol(ucp, "uct_component_query") == ours)?;
        let (mut major, mut minor, mut patch) = (0, 0, 0);
        // SAFETY: ucp_get_version is public, and has always had this type.
        unsafe {
            ucp.get::<unsafe extern "C" fn(&mut u32, &mut u32, &mut u32)>(b"ucp_get_version").ok()?(
                &mut major, &mut minor, &mut patch,
            );
        }
        Some((major, minor))
    }

    /// The parent for an interface's statistics when its caller names none.
    pub fn stats_root(&self) -> *mut ucs_stats_node_t {
        // SAFETY: a build with statistics exports the function with this type.
        let root = unsafe {
            self.library.get::<unsafe extern "C" fn() -> *mut ucs_stats_node_t>(b"ucs_stats_get_root")
        };
        // SAFETY: it only returns an address.
        root.map_or(ptr::null_mut(), |root| unsafe { root() })
    }

    /// The components that UCX has listed.
    ///
    /// # Safety
    /// Nothing changes the list meanwhile.
    pub unsafe fn components(&self) -> impl Iterator<Item = *mut Component> {
        // SAFETY: the list links components by their `list`.
        unsafe { members(self.variables.uct_components_list, offset_of!(Component, list)) }
    }
}

impl Component {
    /// Whether a component has this name.
    ///
    /// # Safety
    /// `component` is registered.
    pub unsafe fn is_named(component: *const Self, name: &str) -> bool {
        // SAFETY: the caller's promise, and the name is terminated.
        unsafe { CStr::from_ptr((&raw const (*component).name).cast()) }.to_bytes() == name.as_bytes()
    }

    /// The transports of a component.
    ///
    /// # Safety
    /// `component` is registered, and nothing changes its list meanwhile.
    pub unsafe fn transports(component: *mut Self) -> impl Iterator<Item = *mut Transport> {
        // SAFETY: the list links transports by their `list`.
        unsafe { members(&raw mut (*component).tl_list, offset_of!(Transport, list)) }
    }
}
