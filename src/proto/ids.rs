//! The names by which the parts of the core, and the host, refer to each other's things.

use std::num::NonZeroUsize;

/// A completion or pending request of the host, opaque to the core.
pub type Token = NonZeroUsize;

/// Names an endpoint of one core until it is destroyed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EndpointId(pub(super) u32);

impl EndpointId {
    /// Names no endpoint.
    pub const NONE: Self = Self(u32::MAX);

    /// A small number that no other live endpoint of the core has.
    #[inline(always)]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Index of a connection.
pub(super) type ConnectionId = u32;

/// Names a stream, and no later one in the same place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct StreamId {
    pub index: u32,
    pub serial: u32,
}
