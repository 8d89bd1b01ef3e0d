//! The `srd` component: its registration, its list of devices, and its remote keys.

use std::ffi::{c_uint, c_void};

use uct_abi::layout::{Component, Md, Transport};
use uct_abi::sys::*;
use uct_abi::{Host, RkeyUnpack, list};

use super::environment::Environment;
use super::nics::Nics;
use super::plugin::{Plugin, Registration};
use super::status::run;
use super::{NAME, built_in, c_name, config, log, md, open, rdma_core};

impl Registration {
    /// One that lasts as long as the process, and is in no list yet.
    fn leak(plugin: &'static Plugin, index: usize) -> *mut Self {
        let host = &plugin.host;
        let registration = Box::into_raw(Box::new(Self {
            component: Component {
                name: c_name(NAME),
                query_md_resources,
                md_open: md::open,
                cm_open,
                rkey_unpack: RemoteKey::function(host.release),
                rkey_ptr,
                rkey_release,
                rkey_compare: host.functions.uct_base_rkey_compare,
                md_config: config::md_entry(host),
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
            index,
        }));
        // SAFETY: it has just been allocated.
        unsafe {
            let transports = &raw mut (*registration).component.tl_list;
            *transports = ucs_list_link_t { prev: transports, next: transports };
        }
        registration
    }
}

/// Adds the plugin's components to `host`, unless another copy of the plugin has. The second lists
/// the NICs that UCP would not take from the first.
pub fn register(host: Host) {
    // SAFETY: UCX changes the list only while it loads modules, which is on this thread or over.
    if unsafe { host.components().any(|component| Component::is_named(component, NAME)) } {
        return;
    }
    let plugin: &'static Plugin =
        Box::leak(Box::new(Plugin { host, md_ops: md::OPS.table(), nics: Nics::default() }));
    let host = &plugin.host;
    log::start(host);
    rdma_core::open_ahead_of_a_bundled_copy(Environment::read(host).is_ok_and(|it| it.shares_nics()));
    let [first, second] = [0, 1].map(|index| Registration::leak(plugin, index));
    // SAFETY: as above, and the registrations are never freed.
    unsafe {
        (host.functions.uct_tl_register)(&raw mut (*first).component, &raw mut (*first).transport);
        (host.functions.uct_component_register)(&raw mut (*first).component);
        // UCX's functions would list the same settings again.
        list::insert_before(&raw mut (*second).component.tl_list, &raw mut (*second).transport.list);
        // Ahead of `ib`, however the plugin was loaded, so that a peer comes upon its addresses first.
        let ib = host.components().find(|&component| Component::is_named(component, "ib"));
        let place = ib.map_or(host.variables.uct_components_list, |ib| &raw mut (*ib).list);
        list::remove(&raw mut (*first).component.list);
        list::insert_before(place, &raw mut (*first).component.list);
        list::insert_before(place, &raw mut (*second).component.list);
    }
    tracing::info!(
        "plugin {} loaded into UCX {} ({})",
        env!("CARGO_PKG_VERSION"),
        host.release,
        host.path.display()
    );
}

/// UCP calls this for every component before it lists any transport.
unsafe extern "C" fn query_md_resources(
    component: *mut Component,
    resources: *mut *mut uct_md_resource_desc_t,
    count: *mut c_uint,
) -> ucs_status_t {
    // SAFETY: UCX passes our component and two outputs, and only once its modules are loaded.
    run(|| unsafe {
        let (plugin, index) = (Plugin::of(component), (*component.cast::<Registration>()).index);
        let names = plugin.nics.list(index, &plugin.environment()?);
        built_in::displace(plugin);
        let names = names.iter().map(|name| uct_md_resource_desc_t { md_name: c_name(name) }).collect();
        plugin.hand_over(names, resources, count)
    })
}

/// A remote key is the device's 32 bits, little-endian when packed.
struct RemoteKey;

impl RkeyUnpack for RemoteKey {
    unsafe fn unpack(packed: *const c_void) -> uct_rkey_t {
        // SAFETY: `mkey_pack` wrote these bytes.
        u32::from_le_bytes(unsafe { packed.cast::<[u8; md::PACKED_KEY_LEN]>().read() }) as uct_rkey_t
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
