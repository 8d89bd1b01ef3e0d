//! What a kind of NIC can do.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Choices, Error};

/// The generation and firmware features of a NIC. Start from a constant and change fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    /// PCI device id, 0xefa0 to 0xefa4.
    pub pci_id: u16,
    /// Rings in a completion queue. Only the first generation has more than one.
    pub sub_cqs: u16,
    /// RDMA read.
    pub read: bool,
    /// RDMA write.
    pub write: bool,
    /// 128-byte entries with 80 inline bytes and, given `write`, inline RDMA write.
    pub wide: bool,
    /// The RNR retry count can be set. Otherwise it is infinite.
    pub rnr_retry: bool,
    /// A completion can carry the GID of an unknown sender. Only old drivers lack this.
    pub sgid: bool,
    /// Every completion queue has a doorbell, not only those with a channel.
    pub cq_doorbell: bool,
    /// 64-bit request ids on the send queue.
    pub long_ids: bool,
    /// Most 64-byte units between two doorbells; 0 for no limit.
    pub max_batch: u16,
    /// Least send queue depth.
    pub min_sq_depth: u16,
    /// Largest send, in bytes.
    pub max_message: u32,
    /// Largest RDMA, in bytes.
    pub max_rdma: u32,
    /// Link speed in Gb/s. A port's width and speed show at most 400.
    pub gbps: u32,
    /// The driver answers `ibv_query_port_speed`.
    pub speed_query: bool,
    /// A queue pair can have service level 8. Otherwise only 0 is accepted.
    pub low_latency: bool,
    /// Interrupt vectors. With none, a completion queue cannot have a channel.
    pub vectors: u32,
    /// What it does where no source settles it.
    pub choices: Choices,
}

impl Profile {
    /// 0xefa0 as on c5n: sends only, split completion queues, infinite RNR retry.
    pub const V1: Self = Self {
        pci_id: 0xefa0,
        sub_cqs: 2,
        read: false,
        write: false,
        wide: false,
        rnr_retry: false,
        sgid: true,
        cq_doorbell: false,
        long_ids: false,
        max_batch: 16,
        min_sq_depth: 16,
        max_message: 8928,
        max_rdma: 1 << 30,
        gbps: 100,
        speed_query: false,
        low_latency: false,
        vectors: 4,
        choices: Choices::KIND,
    };
    /// 0xefa0 as on p4d: adds RDMA read and settable RNR retry.
    pub const V1_READ: Self = Self { read: true, rnr_retry: true, ..Self::V1 };
    /// 0xefa1: read and write, 64-byte entries.
    pub const V2: Self = Self {
        pci_id: 0xefa1,
        sub_cqs: 1,
        write: true,
        cq_doorbell: true,
        low_latency: true,
        ..Self::V1_READ
    };
    /// 0xefa2 with wide entries. The default.
    pub const V3: Self = Self { pci_id: 0xefa2, wide: true, gbps: 200, ..Self::V2 };
    /// 0xefa3 with wide entries, 64-bit request ids and the speed query.
    pub const V4: Self = Self { pci_id: 0xefa3, long_ids: true, gbps: 400, speed_query: true, ..Self::V3 };
    /// Direct rings, but no RDMA.
    pub const SEND_ONLY: Self = Self { read: false, write: false, ..Self::V2 };
    /// 0xefa2 as on c7gn: RDMA read, no write, 64-byte entries.
    pub const READ_ONLY: Self = Self { write: false, wide: false, ..Self::V3 };
    /// The default, with the least kind reading of every open point.
    pub const HARSH: Self = Self { choices: Choices::HARSH, ..Self::V3 };

    /// Each kind of hardware. [`str::parse`] knows these names and `harsh`, in any letter case.
    pub const NAMED: [(&str, Self); 7] = [
        ("v1", Self::V1),
        ("v1-read", Self::V1_READ),
        ("v2", Self::V2),
        ("v3", Self::V3),
        ("v4", Self::V4),
        ("send-only", Self::SEND_ONLY),
        ("read-only", Self::READ_ONLY),
    ];

    /// Most entries of `entry_size` bytes between two doorbells.
    pub fn batch_limit(&self, entry_size: usize) -> usize {
        match usize::from(self.max_batch) {
            0 => usize::MAX,
            units => (units * efa_io::sq::NARROW_SIZE / entry_size).max(1),
        }
    }
}

impl Default for Profile {
    fn default() -> Self {
        Self::V3
    }
}

impl FromStr for Profile {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let wanted = text.trim().replace('_', "-");
        let known = || Self::NAMED.into_iter().chain([("harsh", Self::HARSH)]);
        let found = known().find(|(name, _)| name.eq_ignore_ascii_case(&wanted));
        found.map(|(_, profile)| profile).ok_or_else(|| {
            let names = known().map(|(name, _)| name).collect::<Vec<_>>().join(", ");
            Error::Invalid(format!("unknown device profile `{text}`; choose one of {names}"))
        })
    }
}
