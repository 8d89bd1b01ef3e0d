//! The protocol: ordered, exactly-once messages and RDMA over a reliable, unordered device.
//!
//! A [`Core`] is one interface. It does no I/O of its own: the device is a [`Nic`], and the
//! application is a [`Host`], which [`progress()`] calls with no borrow of the core held, so that
//! any callback may call back in.
//!
//! The core has a sending and a receiving half. Neither knows the other; they share the device,
//! the slots of its send queue, and the agenda of work that waits for a progress call.
#![forbid(unsafe_code)]

pub mod address;
mod agenda;
pub mod atomic;
mod fault;
mod front;
mod ids;
mod keys;
mod nic;
mod pool;
mod progress;
mod recv;
mod request;
mod route;
mod send;
mod settings;
mod shared;
#[cfg(test)]
mod simulation;
mod slots;
pub mod wire;

pub use self::fault::{Cause, Error, Failure, Status};
pub use self::front::Core;
pub use self::ids::{EndpointId, Token};
pub use self::keys::KeyView;
pub use self::nic::{AddressHandle, Nic, Pool, Queue, Registered};
pub use self::progress::{Host, destroy_endpoint, progress};
pub use self::recv::{Message, RxBuffer};
pub use self::send::{Dispatched, Fetch, Fetched, Flushed, Framed, Prior, Refusal, Reservation, Transfer};
pub use self::settings::{Growth, Settings};

/// Most transfers in one scatter-gather operation.
pub const MAX_SCATTER: usize = 64;
