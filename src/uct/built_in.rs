//! Keeps UCX's own transports off the NICs that the plugin serves.
//!
//! `UCX_TLS=srd` would match the built-in srd too, and with either it or `ud_verbs` UCP would keep a
//! second memory domain on each NIC and register buffers twice. So the plugin stands in front of the
//! function by which each lists its devices. Other devices, and the transports themselves, stay.

use std::ffi::{CStr, c_char, c_uint};
use std::sync::{Mutex, PoisonError};

use uct_abi::layout::{Component, DeviceResource, Md, QueryDevices};
use uct_abi::sys::*;

use super::environment::Environment;
use super::md::port_name;
use super::plugin::Plugin;
use super::status::run;
use super::{NAME, c_name};

const SRD: usize = 0;
const DATAGRAMS: usize = 1;
/// The transports of the `ib` component that work on an EFA, and their stand-ins.
const TRANSPORTS: [(&str, QueryDevices); 2] =
    [(NAME, query_devices::<SRD>), ("ud_verbs", query_devices::<DATAGRAMS>)];

#[derive(Clone, Copy)]
struct Displaced {
    /// The address of the `ib` component, and an index into [`TRANSPORTS`].
    key: (usize, usize),
    original: QueryDevices,
    plugin: &'static Plugin,
}

/// For every copy of UCX in the process.
static DISPLACED: Mutex<Vec<Displaced>> = Mutex::new(Vec::new());

/// Puts the stand-ins in place, unless they are.
///
/// # Safety
/// UCX has loaded its modules.
pub unsafe fn displace(plugin: &'static Plugin) {
    let mut displaced = DISPLACED.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: the lists no longer change, and UCX keeps its transports in writable memory.
    unsafe {
        for component in plugin.host.components().filter(|&component| Component::is_named(component, "ib")) {
            for transport in Component::transports(component) {
                let is_it = |&(name, _): &(&str, _)| (*transport).name == c_name::<10>(name);
                let Some(index) = TRANSPORTS.iter().position(is_it) else { continue };
                let key = (component.addr(), index);
                if displaced.iter().all(|known| known.key != key) {
                    displaced.push(Displaced { key, original: (*transport).query_devices, plugin });
                    (*transport).query_devices = TRANSPORTS[index].1;
                }
            }
        }
    }
}

/// Whether the plugin's UCX has loaded a built-in srd.
pub fn has_srd(plugin: &Plugin) -> bool {
    let displaced = DISPLACED.lock().unwrap_or_else(PoisonError::into_inner);
    displaced.iter().any(|it| it.key.1 == SRD && std::ptr::eq(it.plugin, plugin))
}

unsafe extern "C" fn query_devices<const TRANSPORT: usize>(
    md: *mut Md,
    devices: *mut *mut DeviceResource,
    count: *mut c_uint,
) -> ucs_status_t {
    // SAFETY: the arguments are those of the original, which fills the two outputs if it succeeds.
    run(|| unsafe {
        let key = ((*md).component.addr(), TRANSPORT);
        let found =
            DISPLACED.lock().unwrap_or_else(PoisonError::into_inner).iter().copied().find(|it| it.key == key);
        let Displaced { original, plugin, .. } = found.ok_or(UCS_ERR_NO_DEVICE)?;
        let status = original(md, devices, count);
        let stays = |it: Environment| if TRANSPORT == SRD { it.keeps_built_in } else { it.keeps_datagrams };
        if status != UCS_OK || *count == 0 || Environment::read(&plugin.host).is_ok_and(stays) {
            return Ok(status);
        }
        // A domain has one device, and an EFA one port.
        let port = CStr::from_ptr((&raw const (**devices).name).cast::<c_char>()).to_string_lossy();
        if plugin.nics.names().iter().any(|name| port_name(name) == port) {
            tracing::debug!("{port}: the plugin has displaced UCX's built-in {}", TRANSPORTS[TRANSPORT].0);
            *count = 0;
        }
        Ok(UCS_OK)
    })
}
