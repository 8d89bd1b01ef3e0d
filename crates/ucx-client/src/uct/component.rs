//! Components, their memory domains and their devices.

use crate::library::{Release, api, array_text};
use crate::{Result, load, sys};
use std::{ffi::CString, ptr, rc::Rc, slice};

/// A UCT component. The plugin is `srd`; UCX's built-in srd transport belongs to `ib`.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Component {
    pub raw: sys::uct_component_h,
    pub name: String,
    pub md_names: Vec<String>,
}

/// Every component of the loaded UCX.
pub fn components() -> Result<Vec<Component>> {
    let api = load()?;
    let (mut list, mut count) = (ptr::null_mut(), 0);
    // SAFETY: the list holds `count` handles, which outlive it.
    let handles = unsafe {
        api.uct_query_components(&mut list, &mut count).check("uct_query_components")?;
        let handles = slice::from_raw_parts(list, count as usize).to_vec();
        api.uct_release_component_list(list);
        handles
    };
    handles.into_iter().map(Component::query).collect()
}

/// Every device that offers a transport, with its memory domain open. A domain that does not open is
/// left out, as in UCP.
pub fn devices(transport: &str) -> Result<Vec<Device>> {
    let mut devices = Vec::new();
    for component in components()? {
        for md in component.md_names.iter().filter_map(|name| component.open(name).ok()) {
            devices.extend(md.devices()?.into_iter().filter(|device| device.transport == transport));
        }
    }
    Ok(devices)
}

impl Component {
    fn query(raw: sys::uct_component_h) -> Result<Self> {
        let fields = sys::UCT_COMPONENT_ATTR_FIELD_NAME | sys::UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT;
        let mut attr = sys::uct_component_attr { field_mask: fields.into(), ..Default::default() };
        // SAFETY: a live component.
        unsafe { api().uct_component_query(raw, &mut attr) }.check("uct_component_query")?;
        let mut mds = vec![sys::uct_md_resource_desc::default(); attr.md_resource_count as usize];
        attr.field_mask = sys::UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES.into();
        attr.md_resources = mds.as_mut_ptr();
        // SAFETY: there is room for as many domains as the first call counted.
        unsafe { api().uct_component_query(raw, &mut attr) }.check("uct_component_query")?;
        let md_names = mds.iter().map(|md| array_text(&md.md_name)).collect();
        Ok(Self { raw, name: array_text(&attr.name), md_names })
    }

    /// Opens one of the memory domains.
    pub fn open(&self, md_name: &str) -> Result<Md> {
        let (api, name) = (api(), CString::new(md_name)?);
        let (mut config, mut raw) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the configuration lives across the open, and the domain is closed once.
        let release = unsafe {
            api.uct_md_config_read(self.raw, ptr::null(), ptr::null(), &mut config)
                .check("uct_md_config_read")?;
            let status = api.uct_md_open(self.raw, name.as_ptr(), config, &mut raw);
            api.uct_config_release(config.cast());
            status.check("uct_md_open")?;
            Release::new(move || api.uct_md_close(raw))
        };
        Ok(Md { raw, shared: Rc::new((self.clone(), md_name.to_owned(), release)) })
    }
}

/// An open memory domain, shared by its clones.
#[derive(Clone)]
pub struct Md {
    raw: sys::uct_md_h,
    shared: Rc<(Component, String, Release)>,
}

impl Md {
    /// UCX's handle.
    pub fn raw(&self) -> sys::uct_md_h {
        self.raw
    }

    /// The component that serves it.
    pub fn component(&self) -> &Component {
        &self.shared.0
    }

    /// Its name, such as `efa_0`.
    pub fn name(&self) -> &str {
        &self.shared.1
    }

    /// Its capabilities.
    pub fn attr(&self) -> sys::uct_md_attr {
        let mut attr = sys::uct_md_attr::default();
        // SAFETY: a live domain.
        unsafe { api().uct_md_query(self.raw, &mut attr) }
            .check("uct_md_query")
            .expect("an open domain answers");
        attr
    }

    /// Its devices, once for each transport.
    pub fn devices(&self) -> Result<Vec<Device>> {
        let (mut list, mut count) = (ptr::null_mut(), 0);
        // SAFETY: a live domain.
        unsafe { api().uct_md_query_tl_resources(self.raw, &mut list, &mut count) }
            .check("uct_md_query_tl_resources")?;
        let describe = |index| {
            // SAFETY: the list holds `count` entries.
            let resource = unsafe { &*list.add(index) };
            let (transport, name) = (array_text(&resource.tl_name), array_text(&resource.dev_name));
            Device { md: self.clone(), transport, name, sys_device: resource.sys_device }
        };
        let devices = (0..count as usize).map(describe).collect();
        // SAFETY: the entries have been copied.
        unsafe { api().uct_release_tl_resource_list(list) };
        Ok(devices)
    }
}

/// A transport on a device, such as `srd` on `efa_0:1`.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Device {
    pub md: Md,
    pub transport: String,
    pub name: String,
    pub sys_device: sys::ucs_sys_device_t,
}

impl Device {
    /// The PCI address that UCX has for it, such as `0000:10:00.0`.
    pub fn pci_address(&self) -> String {
        let mut name = [0; 64];
        // SAFETY: the length is the array's.
        unsafe { api().ucs_topo_sys_device_bdf_name(self.sys_device, name.as_mut_ptr(), name.len()) };
        array_text(&name)
    }
}
