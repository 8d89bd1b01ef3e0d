//! UCX's types and symbols, and all that differs between its releases.
//!
//! UCX has no plugin ABI. [`sys`] is generated from its installed headers, [`layout`] declares the
//! private types, and a [`Host`] is one copy of UCX in the process: its release, its functions, and
//! the tables in the shape that it expects.

pub mod activation;
pub mod config;
mod host;
pub mod layout;
pub mod list;
pub mod loader;
mod release;
pub mod stats;
mod tables;
pub mod wireup;

pub use host::{Functions, Host, HostError};
pub use release::{Doubt, Release};
pub use tables::{Bandwidth, InternalOps, MdOps, PerfEstimate, RkeyUnpack, Table};

/// UCX's public types and constants.
#[allow(warnings, missing_docs, clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod sys {
    include!(concat!(env!("OUT_DIR"), "/ucx.rs"));
}
