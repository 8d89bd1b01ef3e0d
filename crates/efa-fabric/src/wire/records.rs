//! The rows of the shared tables. All zeroes is an empty table.

use zerocopy::FromBytes;

use super::slots::{Marks, Owner, Row};
use crate::{Counters, Fault, Limits, config::REGIONS};

pub const PROCESSES: usize = 4096;
pub const FAULTS: usize = 1024;

/// Access rights of a region, as in verbs.
pub mod access {
    pub const LOCAL_READ: u32 = 0;
    pub const LOCAL_WRITE: u32 = 1;
    pub const REMOTE_WRITE: u32 = 2;
    pub const REMOTE_READ: u32 = 4;
}

/// States of a queue pair, as in verbs.
pub mod qp_state {
    pub const RESET: u8 = 0;
    pub const INIT: u8 = 1;
    pub const RTR: u8 = 2;
    pub const RTS: u8 = 3;
    /// Sends are flushed, and receives go on.
    pub const SQE: u8 = 5;
    pub const ERROR: u8 = 6;
}

/// What holds a region's bytes, if not a descriptor of its owner.
pub mod backing {
    /// The owner's ordinary memory.
    pub const HOST: i32 = -1;
    /// The owner's memory, which its CPU may not touch.
    pub const PROTECTED: i32 = -2;
}

#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct Process {
    pub owner: Owner,
    pub pid: u32,
    /// Also the byte of the tables' file that the process keeps locked while it lives.
    pub serial: u64,
}

/// A range of a process's memfd: a control page, then rings.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct RingFile {
    pub fd: i32,
    pub offset: u64,
    pub length: u64,
    /// Never reused on the fabric.
    pub serial: u64,
}

/// One ring of a completion queue.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct CqSlot {
    pub slot: u32,
    pub ring: u32,
}

#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct Qp {
    pub owner: Owner,
    pub rings: RingFile,
    pub domain: u32,
    pub qkey: u32,
    pub recv_cq: CqSlot,
    pub rq_depth: u32,
    pub rq_consumed: u16,
    pub number: u16,
    pub state: u8,
    pub datagram: u8,
    pub unsolicited: u8,
    pub service_level: u8,
}

#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct Cq {
    pub owner: Owner,
    pub rings: RingFile,
    /// Entries in each ring.
    pub depth: u32,
    pub ring_count: u32,
    pub entry_size: u32,
    /// The sum of the depths of the queues that complete here.
    pub demand: u32,
    /// The owner's descriptor of the completion channel, or -1.
    pub channel: i32,
    pub vector: u32,
    pub user_handle: u64,
    pub events: u32,
    /// A process died while it may have been raising an event, so `events` may be one short.
    pub events_in_doubt: u8,
    pub has_doorbell: u8,
    pub sgid: u8,
}

#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct Domain {
    pub owner: Owner,
}

/// An address handle.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct Handle {
    pub owner: Owner,
    pub domain: u32,
    pub gid: [u8; 16],
    pub references: u32,
    /// The link to the next handle of its chain.
    pub next: u16,
    /// Changes whenever a reference is destroyed, which aborts requests in flight.
    pub serial: u64,
}

#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct Region {
    pub owner: Owner,
    /// The NIC's position in the fabric.
    pub nic: u32,
    pub domain: u32,
    pub access: u32,
    /// Outlives the region, so that the next one in its slot gets other keys.
    pub generation: u32,
    /// A descriptor of the owner, or one of [`backing`].
    pub backing: i32,
    /// The address by which requests name the first byte.
    pub start: u64,
    pub length: u64,
    /// Where the first byte is in the backing.
    pub position: u64,
    pub pinned_bytes: u64,
}

impl Region {
    pub fn lkey(&self, slot: usize) -> u32 {
        (self.generation % 63 + 1) * REGIONS as u32 + slot as u32
    }

    pub fn rkey(&self, slot: usize) -> u32 {
        (self.generation % 8191 + 8192) * REGIONS as u32 + slot as u32
    }
}

macro_rules! rows {
    ($($row:ty),*) => {$(
        impl Row for $row {
            fn owner(&self) -> Owner {
                self.owner
            }

            fn disown(&mut self) {
                self.owner = 0;
            }
        }
    )*};
}
rows!(Process, Qp, Cq, Domain, Handle, Region);

#[derive(FromBytes)]
#[repr(C)]
pub struct Nic {
    pub counters: Counters,
    pub qps: Marks,
    pub cqs: Marks,
    pub domains: Marks,
    pub handles: Marks,
    pub next_qp_number: u16,
    pub handle_chains: [u16; 1024],
}

/// A receive completion in the making. It is written out before it is applied, so that another
/// process can finish it if this one is killed half way.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct Intent {
    pub host: u32,
    pub nic: u32,
    pub qp_number: u16,
    pub rq_consumed: u16,
    pub qp_serial: u64,
    pub position: u32,
    pub entry: [u8; 32],
}

#[derive(FromBytes)]
#[repr(C)]
pub struct State {
    /// The process that holds the lock, if it has joined.
    pub holder: Owner,
    pub last_serial: u64,
    pub limits: Limits,
    /// The state of the generator that draws the NICs' choices.
    pub dice: u64,
    pub capture: u8,
    pub intent_pending: u8,
    pub intent: Intent,
    pub fault_count: u32,
    pub faults: [Fault; FAULTS],
    pub processes: Marks,
    pub regions: Marks,
}
