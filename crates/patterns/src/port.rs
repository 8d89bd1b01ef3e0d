//! What a pattern needs of a communication library.

use anyhow::Result;

/// How a message is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// As `MPI_Send`: the sender waits until it may reuse the buffer.
    Blocking,
    /// The sender goes on at once, and tells the library nothing.
    NonBlocking,
    /// As Open MPI's `MPI_Isend`, which tells UCP that more sends will follow.
    Hinted,
}

/// One operation's data. Only a [`Part`](crate::Part) makes these, within the memory that it holds.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[repr(C)]
pub struct Transfer {
    /// The other host, counted among those that this one is connected to.
    pub partner: usize,
    /// The tag of a message.
    pub tag: u64,
    /// The local bytes.
    pub local: *mut u8,
    /// For a put or get, the offset in the partner's memory.
    pub remote: usize,
    /// The number of bytes.
    pub len: usize,
}

/// One host's library, connected to its partners. A call that returns false was not accepted, and
/// is made again after progress.
pub trait Port {
    /// Starts a tagged send.
    fn send(&mut self, transfer: &Transfer, style: Style) -> bool;
    /// Starts a tagged receive.
    fn receive(&mut self, transfer: &Transfer) -> bool;
    /// Starts a write to the partner's memory.
    fn put(&mut self, transfer: &Transfer) -> bool;
    /// Starts a read of the partner's memory.
    fn get(&mut self, transfer: &Transfer) -> bool;
    /// Leaves something outstanding until the earlier puts and gets have taken effect.
    fn flush(&mut self, partner: usize);
    /// Polls once, and returns the number of events.
    fn progress(&mut self) -> usize;
    /// Whether every operation has ended.
    fn is_idle(&self) -> bool;
    /// Fails if an operation has.
    fn health(&self) -> Result<()>;
}
