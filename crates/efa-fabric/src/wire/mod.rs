//! What lies between the processes of a fabric. For `efa-sim` only.
//!
//! The process that posts a request carries it out to the end: it takes the receiver's buffer,
//! copies the payload into the receiver's memory and writes the receiver's completion. So a peer
//! need not run for its NIC to answer. All of it happens under one lock, which survives the death
//! of its holder.

mod alarm;
mod completion;
mod delivery;
mod handles;
mod peers;
mod records;
mod rings;
mod shared;
mod slots;
mod tables;

pub use alarm::Alarm;
pub use completion::Completion;
pub use delivery::{DATAGRAM_PREFIX, Route};
pub use peers::Peers;
pub use records::{Cq, CqSlot, Domain, Handle, Qp, Region, RingFile, access, backing, qp_state};
pub use rings::{Rings, control};
pub use shared::{Log, Shared};
pub use slots::{Owner, Slots};
pub use tables::{Place, Tables};

pub use crate::{address::End, fault::Effect};
