//! UCP, the protocol layer that applications use.

mod context;
mod ep;
mod listener;
mod request;
mod worker;

pub use context::{Allocation, Context, Memory};
pub use ep::{Ep, ErrorMode, Rkey, Sgl};
pub use listener::Listener;
pub use request::Request;
pub use worker::{Message, Worker};
