//! What names a NIC and a queue pair.

use std::fmt;

use serde::{Deserialize, Serialize};

/// One NIC of one host. Its device name is `efa_<index>`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NicId {
    /// The host's number.
    pub host: usize,
    /// The NIC's number within the host.
    pub index: usize,
}

impl NicId {
    const GID_PREFIX: [u8; 13] = [0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0x04, 0xef, 0xa0, 0xff, 0xfe];

    /// NIC `index` of `host`.
    pub const fn new(host: usize, index: usize) -> Self {
        Self { host, index }
    }

    /// The NIC's address.
    pub fn gid(self) -> [u8; 16] {
        let mut gid = [0; 16];
        gid[..13].copy_from_slice(&Self::GID_PREFIX);
        gid[13..15].copy_from_slice(&(self.host as u16).to_be_bytes());
        gid[15] = self.index as u8;
        gid
    }

    /// The NIC that would have this address.
    pub fn from_gid(gid: &[u8; 16]) -> Option<Self> {
        let host = u16::from_be_bytes([gid[13], gid[14]]);
        gid.starts_with(&Self::GID_PREFIX).then(|| Self::new(host.into(), gid[15].into()))
    }
}

impl fmt::Display for NicId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "efa_{} of host {}", self.index, self.host)
    }
}

/// One end of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct End {
    /// The NIC.
    pub nic: NicId,
    /// The queue pair's number.
    pub qp: u16,
}

/// A live queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueuePair {
    /// Its NIC.
    pub nic: NicId,
    /// Its number.
    pub number: u16,
    /// The key that senders must present.
    pub qkey: u32,
    /// The process that owns it.
    pub pid: u32,
    /// The service level that it was created with.
    pub service_level: u8,
    /// The interrupt vector of its receive completion queue, if that has a channel.
    pub vector: Option<u32>,
    /// It is in the error state, or in SQE.
    pub stopped: bool,
}
