//! What makes each host of a fabric a node of its own: a name, a boot id and no shared network.
//!
//! UCX uses shared memory, and TCP over loopback, only between processes with the same boot id.
//! MPI launchers tell nodes apart by name. The only host of a fabric stays the machine itself.

use std::{fs, io, net::Ipv4Addr, os::unix::fs::symlink, path::Path};

/// Where a host's tree holds what stands for `/proc/sys/kernel/random/boot_id`.
pub const BOOT_ID: &str = "boot_id";
/// Where it lists the network interfaces, of which it has only `lo`.
pub const INTERFACES: &str = "class/net";
/// A second name for `lo` that is not marked as loopback, which Open MPI's daemons would refuse.
/// Only the interface `ioctl`s show it, so UCX does not see it.
pub const LAUNCHER_INTERFACE: &str = "sim0";

/// The name of a host: `host0`, `host1` and so on.
pub fn name(host: usize) -> String {
    format!("host{host}")
}

/// The number of the host with this name, in any letter case.
pub fn number(name: &str) -> Option<u8> {
    let number: u8 = name.get(4..)?.parse().ok()?;
    name.eq_ignore_ascii_case(&self::name(number.into())).then_some(number)
}

/// The address that a host's name resolves to. It is on loopback but is not the interface's own, so
/// that a launcher does not take the other hosts for itself.
pub fn address(host: u8) -> Ipv4Addr {
    Ipv4Addr::new(127, 0xef, host, 1)
}

/// Writes the files of a new node into a host's tree.
pub(crate) fn write(root: &Path) -> io::Result<()> {
    let id = format!("{:032x}", fastrand::u128(..));
    let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|digits| &id[digits]);
    fs::write(root.join(BOOT_ID), groups.join("-") + "\n")?;
    fs::create_dir_all(root.join(INTERFACES))?;
    symlink("/sys/class/net/lo", root.join(INTERFACES).join("lo"))
}
