//! The receiving half: packets are checked, put in order, and handed to the host as messages.
//!
//! A stream is the receiving end of a peer's connection.

mod answers;
mod buffers;
mod inbox;
mod intake;
mod packet;
mod peers;
mod replies;
mod stream;
mod table;

pub use self::buffers::RxBuffer;
pub(super) use self::intake::{Arrival, Receiver};
pub use self::packet::Message;
pub(super) use self::packet::Packet;
