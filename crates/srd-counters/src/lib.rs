//! An interface's counters, and how another process finds and reads them.
//!
//! The interface holds its [`Counters`] by value, so counting is one instruction. It makes their
//! address known with a [`Label`], and a reader has the kernel copy them into a [`Snapshot`].
#![forbid(unsafe_code)]

mod counters;
mod label;

pub use self::counters::{Cargo, Counter, Counters, Snapshot, Traffic};
pub use self::label::{Foreign, Label};
