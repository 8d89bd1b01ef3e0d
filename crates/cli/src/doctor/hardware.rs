//! The EFAs on the PCI bus, which show even where no library does.

use std::{collections::BTreeMap, fs, path::Path};

use serde::Serialize;

use super::probe::Interface;

/// The driver's counters that tell of trouble on the network: each one's file, and what it counts.
const COUNTERS: [(&str, &str); 5] = [
    ("retrans_pkts", "packets retransmitted"),
    ("retrans_timeout_events", "retransmit timeouts"),
    ("rx_drops", "packets dropped"),
    ("unresponsive_remote_events", "unresponsive peers"),
    ("impaired_remote_conn_events", "impaired connections"),
];

#[derive(Serialize)]
pub struct Nic {
    /// The name that the kernel driver gave it, if that is loaded.
    pub name: Option<String>,
    pub pci_address: String,
    pub pci_id: String,
    pub generation: u32,
    pub link: Option<String>,
    /// Totals of all processes, by the driver's names. Older drivers have fewer.
    pub counters: BTreeMap<&'static str, u64>,
    /// Present if the plugin could open it.
    pub interface: Option<Interface>,
}

impl Nic {
    /// The counters in words, if the driver has any.
    pub fn describe_counters(&self) -> Option<String> {
        let describe = |(file, what): &(&str, &str)| Some(format!("{what} {}", self.counters.get(file)?));
        let parts: Vec<_> = COUNTERS.iter().filter_map(describe).collect();
        (!parts.is_empty()).then(|| format!("so far: {}", parts.join(", ")))
    }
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
    let of_port = |file: &str| read(&format!("infiniband/{}/ports/1/{file}", name.as_ref()?));
    let counter = |(file, _)| Some((file, of_port(&format!("hw_counters/{file}"))?.parse().ok()?));
    let counters = COUNTERS.into_iter().filter_map(counter).collect();
    let link = of_port("rate").and_then(|rate| Some(format!("{} Gb/s", rate.split(' ').next()?)));
    Some(Nic {
        name,
        pci_address: device.file_name()?.to_str()?.into(),
        pci_id,
        generation,
        link,
        counters,
        interface: None,
    })
}
