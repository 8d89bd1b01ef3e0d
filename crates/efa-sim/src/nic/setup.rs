//! The shape of a queue pair.

use efa_fabric::wire::{CqSlot, End, RingFile};

/// What is fixed when a queue pair is created.
#[derive(Clone, Copy)]
pub struct QueueSetup {
    pub end: End,
    pub domain: u32,
    pub send_cq: CqSlot,
    pub file: RingFile,
    /// Where the send ring starts in `file`.
    pub ring_offset: usize,
    pub depth: usize,
    pub entry_size: usize,
    pub datagram: bool,
    pub unsolicited: bool,
    pub long_ids: bool,
}
