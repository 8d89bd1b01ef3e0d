//! Send queue entries: a [`Meta`], then buffers or inline data.
//!
//! | Operation | Bytes 32..48 | From byte 48 |
//! |---|---|---|
//! | Send | local [`Buffer`] | second local [`Buffer`] |
//! | Inline send | payload | payload |
//! | RDMA read or write | remote [`Buffer`] | local [`Buffer`] |
//! | Inline RDMA write (wide only) | remote [`Buffer`] | payload |

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Size of a standard entry.
pub const NARROW_SIZE: usize = 64;
/// Size of a wide entry.
pub const WIDE_SIZE: usize = 128;
/// Most inline bytes in a standard entry.
pub const NARROW_INLINE: usize = 32;
/// Most inline bytes in a wide entry.
pub const WIDE_INLINE: usize = 80;

/// Operation code of a send.
pub const OP_SEND: u8 = 0;
/// Operation code of an RDMA read.
pub const OP_READ: u8 = 1;
/// Operation code of an RDMA write.
pub const OP_WRITE: u8 = 2;
/// `ctrl1`: the operation code.
pub const CTRL1_OP_MASK: u8 = 0x0f;
/// `ctrl1`: `immediate` is valid.
pub const CTRL1_IMMEDIATE: u8 = 0x10;
/// `ctrl1`: the payload is in the entry.
pub const CTRL1_INLINE: u8 = 0x20;
/// `ctrl1`: this is a meta descriptor. Always set.
pub const CTRL1_META: u8 = 0x80;
/// `ctrl2`: 0 on the ring's first lap, flipped at each wrap.
pub const CTRL2_PHASE: u8 = 0x01;
/// `ctrl2`: first, last and completion requested. Always set.
pub const CTRL2_FIXED: u8 = 0x1c;
/// `ctrl3`: the request is part of a burst, whose packet rate matters more than its latency.
pub const CTRL3_PACKET_RATE: u8 = 0x01;

/// The first 32 bytes of every entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Meta {
    /// Returned in the completion.
    pub req_id: u16,
    /// Operation code and `CTRL1_*` flags.
    pub ctrl1: u8,
    /// `CTRL2_*` flags.
    pub ctrl2: u8,
    /// The peer's queue pair.
    pub dest_qp: u16,
    /// Payload bytes if inline, otherwise the number of local buffers.
    pub length: u16,
    /// Delivered in the peer's completion.
    pub immediate: u32,
    /// Address handle number.
    pub ah: u16,
    /// Processing hints in bits 1:0.
    pub ctrl3: u8,
    /// Zero.
    pub reserved: u8,
    /// The peer's qkey.
    pub qkey: u32,
    /// Zero.
    pub reserved2: [u8; 6],
    /// Bits 63:16 of the request id, where the device has 64-bit ids.
    pub req_id_high: [u16; 3],
}

/// A range of registered memory, local or remote.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Buffer {
    /// Bytes in the range.
    pub length: u32,
    /// Local key (24 bits) or remote key (32 bits).
    pub key: u32,
    /// Start of the range.
    pub address: u64,
}

const _: () = assert!(size_of::<Meta>() == 32 && size_of::<Buffer>() == 16);
