//! Completion queue entries and the doorbell word.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// `flags`: 1 on the ring's first lap, flipped at each wrap.
pub const FLAG_PHASE: u8 = 0x01;
/// `flags`: the queue that completed.
pub const QUEUE_MASK: u8 = 0x06;
/// `flags`: a send queue completion.
pub const QUEUE_SEND: u8 = 0x02;
/// `flags`: a receive queue completion.
pub const QUEUE_RECEIVE: u8 = 0x04;
/// `flags`: `immediate` is valid.
pub const FLAG_IMMEDIATE: u8 = 0x08;
/// `flags`: position of the 3-bit operation code.
pub const OP_SHIFT: u32 = 4;
/// `ah` of a packet from a sender for which the receiver has no address handle.
pub const UNKNOWN_AH: u16 = 0xffff;

/// The first 16 bytes of a completion. Wider entries add the sender's GID or more length bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Entry {
    /// Id of the request.
    pub req_id: u16,
    /// One of [`status`].
    pub status: u8,
    /// Phase, queue, immediate flag and operation code.
    pub flags: u8,
    /// The local queue pair.
    pub qp: u16,
    /// Bytes received.
    pub length: u16,
    /// The sender's address handle number, or [`UNKNOWN_AH`].
    pub ah: u16,
    /// The sender's queue pair.
    pub src_qp: u16,
    /// The sender's immediate.
    pub immediate: u32,
}

const _: () = assert!(size_of::<Entry>() == 16);

impl Entry {
    /// Whether it completes a request of the send queue, and not a receive.
    #[inline(always)]
    pub fn is_send(&self) -> bool {
        self.flags & QUEUE_MASK == QUEUE_SEND
    }

    /// Whether it completes a request of the send queue with success.
    #[inline(always)]
    pub fn is_good_send(&self) -> bool {
        self.succeeded_with(QUEUE_MASK, QUEUE_SEND)
    }

    /// Whether it is a packet that arrived whole and has an immediate.
    #[inline(always)]
    pub fn is_good_receive(&self) -> bool {
        self.succeeded_with(QUEUE_MASK | FLAG_IMMEDIATE, QUEUE_RECEIVE | FLAG_IMMEDIATE)
    }

    #[inline(always)]
    fn succeeded_with(&self, mask: u8, flags: u8) -> bool {
        u16::from_le_bytes([self.status, self.flags & mask]) == u16::from_le_bytes([status::OK, flags])
    }
}

/// Doorbell: asks for an event on the next completion.
pub const DOORBELL_ARM: u32 = 1 << 31;
/// Doorbell: position of the 2-bit count of events read.
pub const DOORBELL_CMD_SN_SHIFT: u32 = 29;

/// Completion statuses.
pub mod status {
    /// Success.
    pub const OK: u8 = 0;
    /// The queue pair or the address handle was destroyed.
    pub const FLUSHED: u8 = 1;
    /// Device fault or malformed entry.
    pub const LOCAL_QP_ERROR: u8 = 2;
    /// The device lacks the operation.
    pub const LOCAL_UNSUPPORTED: u8 = 3;
    /// No such address handle.
    pub const LOCAL_BAD_AH: u8 = 4;
    /// Wrong local key, range or access.
    pub const LOCAL_BAD_KEY: u8 = 5;
    /// Longer than the device allows.
    pub const LOCAL_TOO_LONG: u8 = 6;
    /// Wrong remote key, range or access.
    pub const REMOTE_BAD_KEY: u8 = 7;
    /// The peer reset the connection.
    pub const REMOTE_RESET: u8 = 8;
    /// The destination queue pair is absent or in error.
    pub const REMOTE_BAD_QP: u8 = 9;
    /// The peer had no receive posted. The packet was not delivered.
    pub const REMOTE_NOT_READY: u8 = 10;
    /// The peer's receive buffer is too short.
    pub const REMOTE_TOO_SHORT: u8 = 11;
    /// The peer's answer was unexpected.
    pub const REMOTE_BAD_RESPONSE: u8 = 12;
    /// The peer stopped answering.
    pub const UNRESPONSIVE: u8 = 13;
    /// The RDMA target has no address handle for the initiator.
    pub const REMOTE_UNKNOWN_PEER: u8 = 14;
    /// The peer never answered.
    pub const UNREACHABLE: u8 = 15;
    /// The peer lacks a feature that the request needs.
    pub const REMOTE_FEATURE_MISMATCH: u8 = 18;
}
