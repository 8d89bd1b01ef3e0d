//! UCT, the transport layer.

mod callbacks;
mod component;
mod ep;
mod iface;
mod memory;

pub use callbacks::{Completion, Descriptor, Message, Pending};
pub use component::{Component, Device, Md, components, devices};
pub use ep::{Ep, EpId, Sgl};
pub use iface::{Address, Iface, IfaceParams, Worker};
pub use memory::{Iov, Region, Rkey};
