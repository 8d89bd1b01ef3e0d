//! The EFAs on the PCI bus, which show even where no library does.

use std::{fs, path::Path};

use serde::Serialize;

use super::probe::Interface;

#[derive(Serialize)]
pub struct Nic {
    /// The name that the kernel driver gave it, if that is loaded.
    pub name: Option<String>,
    pub pci_address: String,
    pub pci_id: String,
    pub generation: u32,
    pub link: Option<String>,
    /// Present if the plugin could open it.
    pub interface: Option<Interface>,
}

pub fn find(sysfs: &Path) -> Vec<Nic> {
    let devices = fs::read_dir(sysfs.join("bus/pci/devices")).into_iter().flatten().flatten();
    let mut nics: Vec<Nic> = devices.filter_map(|device| nic(&device.path())).collect();
    nics.sort_by(|left, right| left.pci_address.cmp(&right.pci_address));
    nics
}

fn nic(device: &Path) -> Option<Nic> {
    let read = |file: &str| Some(fs::read_to_string(device.join(file)).ok()?.trim().to_owned());
    read("vendor").filter(|vendor| vendor == "0x1d0f")?;
    let pci_id = read("device")?;
    let generation = u32::from_str_radix(pci_id.strip_prefix("0xefa")?, 16).ok()? + 1;
    let mut names = fs::read_dir(device.join("infiniband")).into_iter().flatten().flatten();
    let name = names.next().map(|entry| entry.file_name().to_string_lossy().into_owned());
    let rate = name.as_ref().and_then(|name| read(&format!("infiniband/{name}/ports/1/rate")));
    let link = rate.and_then(|rate| Some(format!("{} Gb/s", rate.split(' ').next()?)));
    Some(Nic {
        name,
        pci_address: device.file_name()?.to_str()?.into(),
        pci_id,
        generation,
        link,
        interface: None,
    })
}
