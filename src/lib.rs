//! The `srd` transport for UCX on AWS EFA.
//!
//! Calls go one way. `uct` holds the C entry points and only translates; [`proto`] is the protocol,
//! in safe Rust and with no I/O; [`efa`] is the device beneath it. `background` is the thread that
//! keeps an interface moving while its application makes no calls.

mod background;
pub mod efa;
pub mod proto;
mod rate_limit;
mod uct;
