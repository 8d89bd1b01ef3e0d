//! What the host's operations take, and how they are answered.

use efa_io::sq;
use efa_io::wqe::{Rdma, Remote};

use super::buffers::TxBuffer;
use crate::proto::fault::Error;
use crate::proto::ids::{ConnectionId, EndpointId, Token};
use crate::proto::shared::Doorbell;
use crate::proto::slots::Slot;
use crate::proto::wire::Header;

/// Why an operation did not start. It has had no effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// Try again, or add a pending request.
    NoResource,
    /// The endpoint has failed.
    Failed(Error),
    /// The message is longer than this many bytes, which is all that both sides take.
    TooLong(u16),
    /// The two sides do not share this kind of operation.
    Unsupported,
}

/// The answer to a flush.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flushed {
    /// Nothing is outstanding.
    Done,
    /// The completion fires when all that is now outstanding has ended.
    InProgress,
}

/// What a pending request says after running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dispatched {
    /// It is finished, and no longer the core's.
    Done,
    /// It did some of its work, and may run again.
    Partly,
    /// It could not go on.
    Blocked,
}

/// One zero-copy RDMA.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// The host's memory, which only the device touches.
    pub local: sq::Buffer,
    /// The peer's memory.
    pub remote: Remote,
}

/// A message of three parts, the first and last of which are copied.
#[derive(Clone, Copy, Debug)]
pub struct Framed<'a> {
    /// Its start.
    pub header: &'a [u8],
    /// The host's memory, which only the device reads.
    pub data: sq::Buffer,
    /// Its end.
    pub footer: &'a [u8],
}

/// What the host does with the data of a buffered read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fetch {
    /// The host's function and its argument, opaque to the core.
    pub unpack: [usize; 2],
    /// Bytes to read.
    pub length: usize,
}

/// A buffered read that has completed.
#[derive(Clone, Copy, Debug)]
pub struct Fetched {
    /// What the host asked for.
    pub fetch: Fetch,
    pub(super) buffer: TxBuffer,
}

/// What the host does for a completion: unpacks the data, if any, and then fires the token.
#[derive(Clone, Copy, Debug, Default)]
pub struct Completed {
    pub fetched: Option<Fetched>,
    pub token: Option<Token>,
}

/// A slot and a send buffer, held while the host packs data. The host must commit it.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Reservation {
    pub(super) slot: Slot,
    pub(super) buffer: TxBuffer,
    pub(super) connection: ConnectionId,
    pub(super) endpoint: EndpointId,
    /// The packet's number, if it is a send.
    pub(super) header: Header,
    pub(super) doorbell: Doorbell,
}

bitflags::bitflags! {
    /// The operations that a connection is open for.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Gate: u8 {
        const READ = Rdma::Read as u8;
        const WRITE = Rdma::Write as u8;
        /// Any numbered packet.
        const SEND = 1 << 2;
        /// One that has no room for an introduction.
        const BARE = 1 << 3;
        const ATOMIC = 1 << 4;
    }
}

/// What an operation takes besides a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Need {
    /// What the connection must be open for.
    pub gate: Gate,
    pub buffer: bool,
    /// It may yet join the connection's open entry, which so stays open.
    pub may_join: bool,
}

impl Need {
    /// The least that any operation takes.
    pub const ANY: Self = Self { gate: Gate::empty(), buffer: false, may_join: false };
    /// A packet that fits its entry whether or not it has an introduction.
    pub const NOOP: Self = Self { gate: Gate::SEND, ..Self::ANY };
    /// Any other packet.
    pub const PACKET: Self = Self { buffer: true, ..Self::NOOP };
    /// A message in two packets.
    pub const SPLIT: Self = Self { gate: Gate::SEND.union(Gate::BARE), ..Self::PACKET };
    pub const ATOMIC: Self = Self { gate: Gate::SEND.union(Gate::ATOMIC), ..Self::ANY };

    #[inline(always)]
    pub fn rdma(direction: Rdma, buffer: bool) -> Self {
        Self { gate: Gate::from_bits_retain(direction as u8), buffer, may_join: false }
    }

    #[inline(always)]
    pub fn joining(self) -> Self {
        Self { may_join: true, ..self }
    }

    /// Whether it can start only once the peer has accepted the connection.
    pub fn awaits_handshake(self) -> bool {
        !(self.gate - Gate::SEND).is_empty()
    }
}

/// What a refused operation waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// The completion of its endpoint's earlier operations.
    Fence,
    /// The handshake, the window, a receiver that was not ready, its answers, or the rest of a scatter-gather list.
    Peer,
    /// A completion on its connection, which has its share of the slots.
    Share,
    /// A completion anywhere: for a slot, a buffer or the interface's fence.
    Interface,
}
