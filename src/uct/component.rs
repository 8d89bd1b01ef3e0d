//! The `srd` component: its registration, its list of devices, and its remote keys.

use std::ffi::{CStr, c_char, c_uint, c_void};

use uct_abi::layout::{Component, Md, Transport};
use uct_abi::sys::*;
use uct_abi::{Host, RkeyUnpack, Table};

use super::status::{Outcome, run};
use super::{NAME, c_name, config, log, md, open, rdma_core};
use crate::efa;

/// The plugin within one copy of UCX. It lasts as long as the process.
pub struct Plugin {
    pub host: Host,
    pub md_ops: Table,
}

/// What UCX lists, and writes its links into.
#[repr(C)]
struct Registration {
    component: Component,
    transport: Transport,
    plugin: &'static Plugin,
}

impl Plugin {
    /// # Safety
    /// `component` is one that [`register`] made.
    pub unsafe fn of(component: *mut Component) -> &'static Self {
        // SAFETY: the component is the first field of a registration, which is never freed.
        unsafe { (*component.cast::<Registration>()).plugin }
    }

    /// Hands `items` to UCX, which frees them.
    ///
    /// # Safety
    /// The two outputs are writable.
    pub unsafe fn hand_over<T>(&self, items: Vec<T>, start: *mut *mut T, count: *mut c_uint) -> Outcome {
        // SAFETY: the array has room for the items, and the rest is the caller's promise.
        unsafe {
            let array = (self.host.functions.ucs_calloc)(
                items.len().max(1),
                size_of::<T>(),
                c"srd resources".as_ptr(),
            );
            if array.is_null() {
                return Err(UCS_ERR_NO_MEMORY);
            }
            array.cast::<T>().copy_from_nonoverlapping(items.as_ptr(), items.len());
            (*start, *count) = (array.cast(), items.len() as c_uint);
        }
        Ok(UCS_OK)
    }
}

/// # Safety
/// `name` is a C string.
unsafe fn is_named(name: *const c_char, expected: &str) -> bool {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(name) }.to_bytes() == expected.as_bytes()
}

/// Adds the component to `host`, unless another copy of the plugin has.
pub fn register(host: Host) {
    // SAFETY: UCX changes the list only while it loads modules, which is on this thread or over.
    if unsafe { host.components().any(|component| is_named((&raw const (*component).name).cast(), NAME)) } {
        return;
    }
    let plugin: &'static Plugin = Box::leak(Box::new(Plugin { host, md_ops: md::OPS.table() }));
    let host = &plugin.host;
    log::start(host);
    rdma_core::open_ahead_of_a_bundled_copy();
    let registration = Box::into_raw(Box::new(Registration {
        component: Component {
            name: c_name(NAME),
            query_md_resources,
            md_open: md::open,
            cm_open,
            rkey_unpack: RemoteKey::function(host.release),
            rkey_ptr,
            rkey_release,
            rkey_compare: host.functions.uct_base_rkey_compare,
            md_config: config::md_entry(),
            cm_config: config::unused_entry(),
            tl_list: ucs_list_link_t::default(),
            list: ucs_list_link_t::default(),
            flags: 0,
            md_vfs_init,
        },
        transport: Transport {
            name: c_name(NAME),
            query_devices: md::query_devices,
            iface_open: open::open,
            config: config::iface_entry(host),
            list: ucs_list_link_t::default(),
        },
        plugin,
    }));
    // SAFETY: the registration is never freed, and its list of transports starts empty.
    unsafe {
        let (component, transports) =
            (&raw mut (*registration).component, &raw mut (*registration).component.tl_list);
        *transports = ucs_list_link_t { prev: transports, next: transports };
        (host.functions.uct_tl_register)(component, &raw mut (*registration).transport);
        (host.functions.uct_component_register)(component);
    }
    tracing::info!(
        "plugin {} loaded into UCX {} ({})",
        env!("CARGO_PKG_VERSION"),
        host.release,
        host.path.display()
    );
    if let Some((major, minor)) = host.unknown_ucp_version() {
        tracing::warn!(
            "UCX {major}.{minor} is newer than any that this plugin knows; if it misbehaves, update the plugin"
        );
    }
}

/// Takes the built-in `srd` off the `ib` component, since `UCX_TLS=srd` would match it too. Its
/// configuration stays listed, because its destructor unlinks that.
///
/// # Safety
/// UCX has loaded its modules, and nobody is listing transports.
unsafe fn displace_built_in(host: &Host) {
    // SAFETY: the caller's promise, and the lists are well-formed.
    unsafe {
        let components =
            host.components().filter(|&component| is_named((&raw const (*component).name).cast(), "ib"));
        let mut transports = components.flat_map(|component| Component::transports(component));
        if let Some(built_in) =
            transports.find(|&transport| is_named((&raw const (*transport).name).cast(), NAME))
        {
            let ucs_list_link_t { prev, next } = (*built_in).list;
            ((*prev).next, (*next).prev) = (next, prev);
            tracing::debug!("the plugin has displaced UCX's built-in srd");
        }
    }
}

/// UCP calls this for every component before it lists any transport.
unsafe extern "C" fn query_md_resources(
    component: *mut Component,
    resources: *mut *mut uct_md_resource_desc_t,
    count: *mut c_uint,
) -> ucs_status_t {
    run(|| {
        // SAFETY: UCX passes our component.
        let plugin = unsafe { Plugin::of(component) };
        let devices = rdma_core::library()
            .map(efa::devices)
            .inspect_err(|problem| tracing::debug!("{problem}"))
            .unwrap_or_default();
        let names =
            devices.iter().map(|device| uct_md_resource_desc_t { md_name: c_name(&device.name) }).collect();
        // SAFETY: UCX lists components only once its modules are loaded, and passes two outputs.
        unsafe {
            displace_built_in(&plugin.host);
            plugin.hand_over(names, resources, count)
        }
    })
}

/// A remote key is the device's 32 bits, little-endian when packed.
pub struct RemoteKey;

impl RemoteKey {
    pub const PACKED_LEN: usize = size_of::<u32>();
}

impl RkeyUnpack for RemoteKey {
    unsafe fn unpack(packed: *const c_void) -> uct_rkey_t {
        // SAFETY: `mkey_pack` wrote these bytes.
        u32::from_le_bytes(unsafe { packed.cast::<[u8; Self::PACKED_LEN]>().read() }) as uct_rkey_t
    }
}

extern "C" fn rkey_release(_: *mut Component, _: uct_rkey_t, _: *mut c_void) -> ucs_status_t {
    UCS_OK
}

extern "C" fn rkey_ptr(
    _: *mut Component,
    _: uct_rkey_t,
    _: *mut c_void,
    _: u64,
    _: *mut *mut c_void,
) -> ucs_status_t {
    UCS_ERR_UNSUPPORTED
}

extern "C" fn cm_open(
    _: *mut Component,
    _: uct_worker_h,
    _: *const c_void,
    _: *mut uct_cm_h,
) -> ucs_status_t {
    UCS_ERR_UNSUPPORTED
}

/// A memory domain has no files of its own.
extern "C" fn md_vfs_init(_: *mut Md) {}
