//! Receive queue descriptors.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// `lkey_ctrl`: first buffer of a receive.
pub const FIRST: u32 = 1 << 30;
/// `lkey_ctrl`: last buffer of a receive.
pub const LAST: u32 = 1 << 31;

/// One buffer of a posted receive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Descriptor {
    /// Start of the buffer.
    pub address: u64,
    /// Returned in the completion.
    pub req_id: u16,
    /// Bytes in the buffer.
    pub length: u16,
    /// Local key, [`FIRST`] and [`LAST`].
    pub lkey_ctrl: u32,
}

const _: () = assert!(size_of::<Descriptor>() == 16);
