//! What a device is and can do.

use std::fs;
use std::path::{Path, PathBuf};

use efa_io::sq::{NARROW_INLINE, WIDE_INLINE};

use super::library::Library;
use super::sys::*;
use crate::proto::address::{Capabilities, Gid};

/// A device's identity, capabilities and limits, as far as the loaded rdma-core can use them.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// Its name, such as `efa_0`.
    pub name: String,
    /// Its address.
    pub gid: Gid,
    /// The PCI device id, such as 0xefa2.
    pub pci_id: u32,
    /// Its directory in sysfs, named for its PCI address.
    pub pci_path: Option<PathBuf>,
    /// The link's bytes per second.
    pub bandwidth: f64,
    /// The RDMA that it has.
    pub capabilities: Capabilities,
    /// The RDMA that peers can do to it. Once it is open, that may be more than the library knows of.
    pub served: Capabilities,
    /// Most bytes in a send.
    pub max_segment: u16,
    /// Most bytes in an RDMA.
    pub max_rdma: u32,
    /// Inline bytes in a standard entry.
    pub standard_inline: usize,
    /// Most inline bytes, which is more than the standard only with wide entries.
    pub max_inline: usize,
    /// Its rings can be driven directly.
    pub direct_rings: bool,
    /// It can give a packet back when the receiver is not ready.
    pub finite_retry: bool,
    /// Its completions can give the address of a sender that has no address handle.
    pub reports_senders: bool,
    /// Its driver registers NVIDIA memory by address.
    pub cuda_addresses: bool,
    /// Most standard entries in a send queue.
    pub max_send_depth: u32,
    /// Most receives in a queue.
    pub max_receive_depth: u32,
    /// Most entries in a completion queue.
    pub max_completions: u32,
    /// Queue pairs for all processes.
    pub max_queue_pairs: u32,
    /// Address handles for all processes.
    pub max_address_handles: u32,
}

/// What the library says about a device.
pub(super) struct Attributes {
    pub device: ibv_device_attr,
    pub port: ibv_port_attr,
    pub efa: efadv_device_attr,
    pub gid: Gid,
    /// In units of 100 Mb/s, if library and driver can tell.
    pub speed: Option<u64>,
}

const FIRST_SERIES: u32 = 0xefa0;

impl DeviceInfo {
    pub(super) fn new(name: String, sysfs: &Path, attributes: &Attributes, library: &Library) -> Self {
        let Attributes { device, port, efa, gid, speed } = attributes;
        let has = |cap| efa.device_caps & cap != 0;
        let mut capabilities = Capabilities::empty();
        capabilities.set(Capabilities::READ, has(EFADV_DEVICE_ATTR_CAPS_RDMA_READ));
        capabilities.set(Capabilities::WRITE, has(EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE));

        let standard_inline = usize::from(efa.inline_buf_size).min(NARROW_INLINE);
        let wide_inline =
            if library.has_wide_entries() { usize::from(efa.inline_buf_size_ex).min(WIDE_INLINE) } else { 0 };
        let pci_path = sysfs.join("class/infiniband").join(&name).join("device").canonicalize().ok();
        let p2p = pci_path.as_ref().and_then(|path| fs::read_to_string(path.join("p2p")).ok());
        Self {
            gid: *gid,
            pci_id: device.vendor_part_id,
            bandwidth: speed.map_or_else(
                || lane_bandwidth(port.active_width, port.active_speed),
                |speed| speed as f64 * 1e8 / 8.0,
            ),
            capabilities,
            served: capabilities,
            max_segment: port.max_msg_sz.min(u16::MAX.into()) as u16,
            max_rdma: efa.max_rdma_size,
            standard_inline,
            max_inline: standard_inline.max(wide_inline),
            // The first series splits a completion queue into rings of which the library shows one.
            direct_rings: library.has_direct_rings() && device.vendor_part_id != FIRST_SERIES,
            finite_retry: has(EFADV_DEVICE_ATTR_CAPS_RNR_RETRY),
            reports_senders: has(EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID),
            cuda_addresses: p2p.is_some_and(|text| text.starts_with("NVIDIA"))
                || sysfs.join("module/efa_nv_peermem/version").exists(),
            max_send_depth: efa.max_sq_wr.min(device.max_qp_wr as u32),
            max_receive_depth: efa.max_rq_wr,
            max_completions: device.max_cqe as u32,
            max_queue_pairs: device.max_qp as u32,
            max_address_handles: device.max_ah as u32,
            name,
            pci_path,
        }
    }

    /// The last digit of the PCI id: 0 for EFA v1.
    pub fn series(&self) -> u8 {
        self.pci_id.wrapping_sub(FIRST_SERIES) as u8
    }

    /// The CPUs near the device, as a bit mask in 64-bit words, lowest first.
    pub fn local_cpus(&self) -> Option<Vec<u64>> {
        parse_cpu_mask(&fs::read_to_string(self.pci_path.as_ref()?.join("local_cpus")).ok()?)
    }
}

/// Every driver gives its speed as InfiniBand lanes and a lane speed, rounded down and to at most 400 Gb/s in r3.1.0.
fn lane_bandwidth(width: u8, speed: u8) -> f64 {
    let lanes = match width {
        2 => 4.0,
        4 => 8.0,
        8 => 12.0,
        16 => 2.0,
        _ => 1.0,
    };
    let lane_gigabits = match speed {
        1 => 2.5,
        2 => 5.0,
        4 | 8 => 10.0,
        16 => 14.0,
        32 => 25.0,
        64 => 50.0,
        _ => 100.0,
    };
    lanes * lane_gigabits * 1e9 / 8.0
}

/// Parses the kernel's comma-separated 32-bit groups, highest first.
fn parse_cpu_mask(text: &str) -> Option<Vec<u64>> {
    let groups: Vec<u32> =
        text.trim().rsplit(',').map(|group| u32::from_str_radix(group, 16).ok()).collect::<Option<_>>()?;
    let words =
        groups.chunks(2).map(|pair| pair.iter().rev().fold(0, |word, &group| word << 32 | u64::from(group)));
    Some(words.collect()).filter(|_| groups.iter().any(|&group| group != 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_mask_is_read_lowest_word_first() {
        assert_eq!(parse_cpu_mask("5,00000001,000000f0\n"), Some(vec![0x1_0000_00f0, 5]));
        assert_eq!(parse_cpu_mask("0,0"), None);
    }

    #[test]
    fn link_speed_is_lanes_times_lane_speed() {
        assert_eq!(lane_bandwidth(2, 32), 12.5e9);
        assert_eq!(lane_bandwidth(4, 64), 50e9);
    }
}
