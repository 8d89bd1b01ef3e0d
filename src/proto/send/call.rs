//! What an endpoint has to tell its host.

use super::operation::Fetched;
use crate::proto::atomic::Width;
use crate::proto::fault::Status;
use crate::proto::ids::Token;

/// The value that a word had before an atomic operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prior {
    /// Where the host wants it.
    pub place: Token,
    /// Its size.
    pub width: Width,
    /// The value.
    pub value: u64,
}

/// A call into the host that is due.
#[derive(Clone, Copy, Debug)]
pub enum Call {
    Complete(Token, Status),
    Unpack(Fetched),
    Store(Prior),
    /// Becomes a failure when its time comes.
    Invalidate,
}
