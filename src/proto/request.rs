//! What the sender has to do when one of its entries completes.

use super::ids::{ConnectionId, EndpointId, Token};
use super::pool::NO_BUFFER;

/// Who waits for a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Claim {
    /// Its endpoint.
    Awaited,
    /// Its endpoint, and the host then unpacks what it has read.
    Fetch,
    /// Its endpoint, for several transfers whose completions are kept apart.
    Span,
    /// Its endpoint has cancelled it or failed, and waits for the device to let go of it.
    Abandoned,
    /// Only a flush of the interface.
    Orphan,
    /// Nobody.
    Unclaimed,
}

/// Which of a connection's counts a request is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Track {
    /// A packet numbered in an even half of the window.
    Even,
    /// A packet numbered in an odd half of the window.
    Odd,
    Rdma,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Request {
    pub completion: Option<Token>,
    pub endpoint: EndpointId,
    pub connection: ConnectionId,
    /// How many flushes the endpoint had started.
    pub epoch: u32,
    /// The send buffer that it holds, or [`NO_BUFFER`].
    pub buffer: u32,
    pub track: Track,
    pub claim: Claim,
    /// It names the host's memory.
    pub zero_copy: bool,
}

impl Request {
    /// A request with no endpoint, completion or buffer.
    #[inline(always)]
    pub fn bare(connection: ConnectionId, track: Track, claim: Claim) -> Self {
        let endpoint = EndpointId::NONE;
        Self {
            completion: None,
            endpoint,
            connection,
            epoch: 0,
            buffer: NO_BUFFER,
            track,
            claim,
            zero_copy: false,
        }
    }

    /// Whether its endpoint still counts it.
    pub fn is_claimed(&self) -> bool {
        !matches!(self.claim, Claim::Orphan | Claim::Unclaimed)
    }

    pub fn belongs_to(&self, endpoint: EndpointId) -> bool {
        self.endpoint == endpoint && self.is_claimed()
    }

    /// Whether the device may read or write memory of the host or of its peer for it.
    pub fn touches_memory(&self) -> bool {
        self.track == Track::Rdma || self.zero_copy
    }
}
