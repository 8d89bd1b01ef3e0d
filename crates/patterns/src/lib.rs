//! The traffic patterns of the OSU benchmarks, which `srd-bench` runs on its model of a NIC and
//! `ucx-srd selftest` on a real one.
//!
//! A [`Pattern`] gives each host a [`Part`]. A part never blocks: each [`Part::turn`] makes a few
//! calls on a [`Port`], so one thread can play many hosts, or one host can spin on its own part.

mod part;
mod pattern;
mod port;
mod requests;
mod ucp;

pub use part::Part;
pub use pattern::{Kind, Pattern, Role};
pub use port::{Port, Style, Transfer};
pub use requests::Requests;
pub use ucp::{Card, FEATURES, UcpPort};
