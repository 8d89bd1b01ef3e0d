//! What a process holds through one open device.

use efa_fabric::NicId;
use rustc_hash::FxHashMap;

use super::{abi, pinning::Pinned};

/// One open device, and what has been created through it. Handles are slots of the shared tables,
/// or keys of `Nic::queues` and `Nic::completion_queues`.
#[derive(Default)]
pub struct Context {
    pub nic: NicId,
    pub domains: Vec<u32>,
    /// A slot once for each reference, with its domain.
    pub address_handles: Vec<(u32, u32)>,
    pub regions: FxHashMap<u32, Registration>,
    pub completion_queues: Vec<u32>,
    pub queue_pairs: FxHashMap<u32, QueuePair>,
}

/// What only the driver knows of a memory region.
pub struct Registration {
    pub domain: u32,
    pub lkey: u32,
    pub _pinned: Pinned,
}

/// What only the driver knows of a queue pair.
pub struct QueuePair {
    /// The handles of the send and the receive completion queue.
    pub completion_queues: [u32; 2],
    pub capacities: abi::Capacities,
    /// The last state that was set. The driver does not learn that the NIC has left it.
    pub state: u8,
}
