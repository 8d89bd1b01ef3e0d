//! The mock PCI tree and the sysfs files that describe a host.
//!
//! Every four NICs share a PCI switch with one mock GPU, and each switch has a root of its own.

use std::{
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use crate::{Config, NicId, node};

/// The PCI domain of every mock device, which keeps them apart from the machine's own.
pub const PCI_DOMAIN: &str = "00ef";
/// NICs that share a switch with one GPU.
pub const NICS_PER_SWITCH: usize = 4;
/// Major number of the verbs character devices.
pub const VERBS_MAJOR: u32 = 231;
/// Minor number of `uverbs0`.
pub const VERBS_MINOR: u32 = 192;

/// The PCI address of `efa_<index>`, such as `00ef:13:00.0`.
pub fn nic_address(index: usize) -> String {
    slot_address(index / NICS_PER_SWITCH, index % NICS_PER_SWITCH)
}

/// The PCI address of the mock GPU beside NICs `4 * gpu` to `4 * gpu + 3`.
pub fn gpu_address(gpu: usize) -> String {
    slot_address(gpu, NICS_PER_SWITCH)
}

/// What stands for `/sys` on a host of the fabric in `directory`.
pub fn sysfs_root(directory: &Path, host: usize) -> PathBuf {
    directory.join(node::name(host))
}

fn root_bus(switch: usize) -> usize {
    0x10 * (switch + 1)
}

fn slot_address(switch: usize, slot: usize) -> String {
    format!("{PCI_DOMAIN}:{:02x}:00.0", root_bus(switch) + 3 + slot)
}

/// The path below `/sys`: root, root port, the switch's upstream and downstream ports, device.
fn slot_path(switch: usize, slot: usize) -> String {
    let [root, upstream, downstream] =
        [0, 1, 2].map(|step| format!("{PCI_DOMAIN}:{:02x}", root_bus(switch) + step));
    let device = slot_address(switch, slot);
    format!("devices/pci{root}/{root}:00.0/{upstream}:00.0/{downstream}:{slot:02x}.0/{device}")
}

/// The CPUs of a node as sysfs prints them: 32-bit groups, highest first.
fn cpu_mask(node: usize, nodes: usize) -> String {
    // SAFETY: `sysconf` has no preconditions.
    let cpus = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) }.max(1) as usize;
    let first = node * cpus / nodes;
    let mut groups = vec![0u32; cpus.div_ceil(32)];
    for cpu in first..((node + 1) * cpus / nodes).max(first + 1) {
        groups[cpu / 32] |= 1 << (cpu % 32);
    }
    groups.iter().rev().map(|group| format!("{group:08x}")).collect::<Vec<_>>().join(",")
}

fn colon_groups(bytes: &[u8]) -> String {
    bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect::<Vec<_>>().join(":")
}

struct Tree<'a> {
    root: PathBuf,
    config: &'a Config,
    switches: usize,
}

impl Tree<'_> {
    fn place(&self, path: &str) -> io::Result<PathBuf> {
        let path = self.root.join(path);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        Ok(path)
    }

    fn files(&self, directory: &str, files: &[(&str, &str)]) -> io::Result<()> {
        files.iter().try_for_each(|(name, text)| {
            fs::write(self.place(&format!("{directory}/{name}"))?, format!("{text}\n"))
        })
    }

    /// Links are relative, since the tree is moved once it is complete.
    fn link(&self, path: &str, target: &str) -> io::Result<()> {
        symlink("../".repeat(path.matches('/').count()) + target, self.place(path)?)
    }

    fn pci_device(
        &self,
        switch: usize,
        slot: usize,
        [vendor, device, class]: [u32; 3],
    ) -> io::Result<String> {
        let path = slot_path(switch, slot);
        let node = switch * self.config.numa_nodes / self.switches;
        self.files(
            &path,
            &[
                ("vendor", &format!("{vendor:#06x}")),
                ("device", &format!("{device:#06x}")),
                ("class", &format!("{class:#08x}")),
                (
                    "modalias",
                    &format!(
                        "pci:v{vendor:08X}d{device:08X}sv{vendor:08X}sd{device:08X}bc{:02X}sc00i00",
                        class >> 16
                    ),
                ),
                ("numa_node", &node.to_string()),
                ("local_cpus", &cpu_mask(node, self.config.numa_nodes)),
                ("current_link_speed", "32.0 GT/s PCIe"),
                ("current_link_width", "16"),
            ],
        )?;
        self.link(&format!("bus/pci/devices/{}", slot_address(switch, slot)), &path)?;
        Ok(path)
    }

    fn nic(&self, nic: NicId) -> io::Result<()> {
        let (index, profile) = (nic.index, &self.config.hosts[nic.host].profile);
        let ids = [0x1d0f, profile.pci_id.into(), 0x02_0000];
        let pci = self.pci_device(index / NICS_PER_SWITCH, index % NICS_PER_SWITCH, ids)?;
        self.link(&format!("{pci}/driver"), "bus/pci/drivers/efa")?;
        self.files(&pci, &[("p2p", if self.config.gpu_by_address { "NVIDIA peermem" } else { "" })])?;
        let name = format!("efa_{index}");
        let (device, verbs) = (format!("infiniband/{name}"), format!("infiniband_verbs/uverbs{index}"));
        self.files(
            &format!("{pci}/{device}"),
            &[
                ("node_type", "7: unspecified"),
                ("node_guid", &colon_groups(&nic.gid()[8..])),
                ("fw_ver", "0.0.0.0"),
                ("ports/1/state", "4: ACTIVE"),
                ("ports/1/rate", &format!("{} Gb/sec", profile.gbps)),
                ("ports/1/gids/0", &colon_groups(&nic.gid())),
                ("ports/1/pkeys/0", "0xffff"),
            ],
        )?;
        let number = format!("{VERBS_MAJOR}:{}", VERBS_MINOR as usize + index);
        self.files(&format!("{pci}/{verbs}"), &[("ibdev", &name), ("dev", &number), ("abi_version", "1")])?;
        for class in [device, verbs] {
            self.link(&format!("{pci}/{class}/device"), &pci)?;
            self.link(&format!("class/{class}"), &format!("{pci}/{class}"))?;
        }
        Ok(())
    }
}

/// Writes the sysfs tree of every host.
pub(crate) fn write(directory: &Path, config: &Config) -> io::Result<()> {
    for (number, host) in config.hosts.iter().enumerate() {
        let tree = Tree {
            root: sysfs_root(directory, number),
            config,
            switches: host.nics.div_ceil(NICS_PER_SWITCH),
        };
        tree.files("class/infiniband_verbs", &[("abi_version", "6")])?;
        fs::create_dir_all(tree.root.join("bus/pci/drivers/efa"))?;
        (0..host.nics).try_for_each(|index| tree.nic(NicId::new(number, index)))?;
        for switch in 0..tree.switches {
            tree.pci_device(switch, NICS_PER_SWITCH, [0x1d0f, 0xffff, 0x03_0200])?;
        }
        if config.hosts.len() > 1 {
            node::write(&tree.root)?;
        }
    }
    Ok(())
}
