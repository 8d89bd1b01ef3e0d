//! The two exported functions: one for each way in which UCX comes to load the plugin.

use std::arch::naked_asm;
use std::error::Error;
use std::ffi::{c_uint, c_void};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use uct_abi::sys::*;
use uct_abi::{Host, loader};

use super::status::{guard, run};
use super::{component, environment};

type QueryComponents = unsafe extern "C" fn(*mut *mut uct_component_h, *mut c_uint) -> ucs_status_t;

/// Called by UCX 1.22 and later for a library on `UCX_PLUGIN_PATH`.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_module_global_init() -> ucs_status_t {
    guard((), join_hosts);
    UCS_OK
}

/// Stands in front of libuct's function when the plugin is preloaded. It passes on its return
/// address, which tells whose libuct is meant when a process has several.
///
/// # Safety
/// As for libuct's function.
#[unsafe(no_mangle)]
#[unsafe(naked)]
pub unsafe extern "C" fn uct_query_components(
    components: *mut *mut uct_component_h,
    count: *mut c_uint,
) -> ucs_status_t {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("endbr64", "mov rdx, [rsp]", "jmp {}", sym query_components_for);
    #[cfg(target_arch = "aarch64")]
    naked_asm!("hint #34", "mov x2, x30", "b {}", sym query_components_for);
}

unsafe extern "C" fn query_components_for(
    components: *mut *mut uct_component_h,
    count: *mut c_uint,
    caller: *const c_void,
) -> ucs_status_t {
    run(|| {
        guard((), join_hosts);
        let library =
            libuct_of(caller).and_then(|path| loader::reopen(path.as_os_str())).ok_or(UCS_ERR_NO_ELEM)?;
        // SAFETY: this is libuct's own function, of the same type, and the arguments are the caller's.
        unsafe {
            Ok(library.get::<QueryComponents>(b"uct_query_components").map_err(|_| UCS_ERR_NO_ELEM)?(
                components, count,
            ))
        }
    })
}

/// The libuct that the code at `caller` links, or else the first that is loaded.
fn libuct_of(caller: *const c_void) -> Option<PathBuf> {
    let linked = loader::path_at(caller)
        .and_then(|path| loader::reopen(path.as_os_str()))
        .and_then(|library| loader::symbol(&library, "uct_component_query"))
        .and_then(|function| loader::path_at(function.as_ptr()));
    linked.or_else(|| libucts().next())
}

/// The loaded copies of libuct.
fn libucts() -> impl Iterator<Item = PathBuf> {
    let exports_query = |path: &PathBuf| {
        loader::reopen(path.as_os_str())
            .is_some_and(|library| loader::symbol(&library, "uct_component_query").is_some())
    };
    loader::loaded("libuct").into_iter().filter(exports_query)
}

/// The UCX at `path`, if the plugin knows its layouts or is told to guess them.
fn admit(path: &Path) -> Result<Host, Box<dyn Error>> {
    let host = Host::open(path)?;
    match host.doubt() {
        Some(doubt) if !environment::tries_unknown_ucx()? => Err(format!(
            "{doubt}; update the plugin, or set UCX_SRD_UNKNOWN_UCX=try and check with `ucx-srd selftest`"
        )
        .into()),
        _ => Ok(host),
    }
}

/// Registers the component with each loaded libuct that has not been seen yet.
fn join_hosts() {
    static SEEN: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    let mut seen = SEEN.lock().unwrap_or_else(PoisonError::into_inner);
    for path in libucts() {
        if seen.contains(&path) {
            continue;
        }
        match admit(&path) {
            Ok(host) => component::register(host),
            // UCX's log is out of reach in a host that is not recognised.
            Err(error) => eprintln!("srd: the plugin stays out of {}, because {error}", path.display()),
        }
        seen.push(path);
    }
}
