//! What a NIC has done and what it holds.

use std::{iter::Sum, ops::Sub};

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

/// Totals since the fabric was created, then the objects that are alive. Traffic counts at the
/// NIC that posted it. `after - before` gives the change, with decreases as 0.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, FromBytes, IntoBytes, Immutable,
)]
#[repr(C)]
pub struct Counters {
    /// Send queue entries consumed.
    pub wqes: u64,
    /// Those with an inline payload.
    pub inline_wqes: u64,
    /// Those that were 128 bytes wide.
    pub wide_wqes: u64,
    /// Those that carried the packet-rate hint.
    pub hinted_wqes: u64,
    /// Those that a datagram (UD) queue pair carried.
    pub datagrams: u64,
    /// Those that were sends.
    pub sends: u64,
    /// Those that were RDMA reads.
    pub reads: u64,
    /// Those that were RDMA writes.
    pub writes: u64,
    /// Send doorbells. Without `trap_doorbells`, those between two steps count as one.
    pub doorbells: u64,
    /// Bytes delivered by send.
    pub send_bytes: u64,
    /// Bytes moved by RDMA read.
    pub read_bytes: u64,
    /// Bytes moved by RDMA write.
    pub write_bytes: u64,
    /// Packets placed in this NIC's receive buffers.
    pub received: u64,
    /// Requests that overtook an earlier one of their queue pair.
    pub reordered: u64,
    /// Attempts that found no receive posted.
    pub not_ready: u64,
    /// Requests that completed with an error status.
    pub errors: u64,
    /// Those whose peer had no receive posted.
    pub refused: u64,
    /// Those whose peer was gone or silent, or that were flushed.
    pub undelivered: u64,
    /// Sends with a wrong qkey that this NIC dropped and acknowledged.
    pub dropped: u64,
    /// Times that this NIC stopped a queue pair.
    pub stops: u64,
    /// Commands that created or destroyed an address handle.
    pub handle_commands: u64,
    /// Events raised on completion channels.
    pub events: u64,
    /// Registrations by address.
    pub registrations: u64,
    /// Registrations by dmabuf descriptor.
    pub dmabuf_registrations: u64,
    /// Live queue pairs.
    pub queue_pairs: u64,
    /// Live completion queues.
    pub completion_queues: u64,
    /// Live address handles.
    pub address_handles: u64,
    /// Live memory regions.
    pub regions: u64,
    /// Their bytes, in whole pages.
    pub pinned_bytes: u64,
}

type Words = [u64; size_of::<Counters>() / 8];

impl Counters {
    /// Bytes moved by RDMA in either direction.
    pub fn rdma_bytes(&self) -> u64 {
        self.read_bytes + self.write_bytes
    }

    fn combine(self, other: Self, operation: fn(u64, u64) -> u64) -> Self {
        let (left, right): (Words, Words) = (transmute!(self), transmute!(other));
        let result: Words = std::array::from_fn(|i| operation(left[i], right[i]));
        transmute!(result)
    }
}

impl Sub for Counters {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }
}

impl Sum for Counters {
    fn sum<I: Iterator<Item = Self>>(nics: I) -> Self {
        nics.fold(Self::default(), |total, nic| total.combine(nic, u64::saturating_add))
    }
}
