//! A software EFA device beneath stock rdma-core.
//!
//! Preloaded into a process that `efa-fabric` has placed on a fabric, it stands in for the kernel
//! driver and the NIC. In any other process it does nothing.
//!
//! | Module | Job |
//! |---|---|
//! | `interpose` | The libc and UCX calls that are taken over |
//! | `kernel` | The driver's commands |
//! | `nic` | Reads, checks and executes send queue entries |
//! | `process` | This process's share of the fabric, and what steps it |

mod interpose;
mod kernel;
mod nic;
mod process;

use std::{fmt::Display, io::Write};

/// Tells the user why the device cannot do something.
fn complain(message: impl Display) {
    let _ = writeln!(std::io::stderr(), "efa-sim: {message}");
}
