//! Creates and controls a fabric of software EFA devices.
//!
//! A fabric is a private directory that holds a sysfs tree for each host and the tables that all
//! its processes share. A process joins it by preloading `libefa_sim.so` with the environment of
//! [`Fabric::env`], as `srd-launch` arranges. This crate intercepts nothing, so any program can link it.
//!
//! ```no_run
//! use efa_fabric::{Config, Fabric, Fault, Profile};
//! use std::process::Command;
//!
//! let fabric = Fabric::create(&Config::new(2, 1, Profile::V3).reorder(7))?;
//! let cut = fabric.add_fault(Fault::partition().from_host(0).to_host(1))?;
//! fabric.remove_fault(cut);
//! Command::new("ibv_devinfo").envs(fabric.env(0)).env("LD_PRELOAD", "libefa_sim.so").status()?;
//! assert_eq!(fabric.counters().queue_pairs, 0);
//! assert!(fabric.violations().is_empty());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod config;
mod counters;
mod detained;
mod device;
mod directory;
mod fabric;
mod fault;
mod profile;
pub mod topology;
#[doc(hidden)]
pub mod wire;

use std::{io, path::PathBuf};

pub use config::{Config, HostConfig, Limits, NicId, OnViolation, Stepping};
pub use counters::Counters;
pub use detained::{Collect, Detained, Detention, Station};
pub use device::Device;
pub use fabric::{CapturedEntry, Fabric, Packet, QueuePair};
pub use fault::{Fault, FaultId, Operation};
pub use profile::Profile;

/// File name of the library to preload.
pub const LIBRARY: &str = "libefa_sim.so";
/// Name of the device's thread, as in `/proc/PID/task/*/comm`.
pub const THREAD_NAME: &str = "efa-sim";
/// The variable that holds the fabric's directory.
pub const FABRIC_VARIABLE: &str = "EFA_SIM_FABRIC";
/// The variable that holds the number of the process's host.
pub const HOST_VARIABLE: &str = "EFA_SIM_HOST";

/// Why a fabric could not be created, joined or changed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A setting is out of range.
    #[error("{0}")]
    Invalid(String),
    /// The fabric's files could not be created or opened.
    #[error("cannot use the software fabric in {}: {cause}", .path.display())]
    Files {
        /// The fabric's directory.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A shared fabric is in use with other settings.
    #[error("the software fabric `{0}` is in use with other settings; use the same ones, or another name")]
    Mismatch(String),
    /// The process was not started on a fabric.
    #[error("this process is not on a software fabric; start it with `ucx-srd run --sim`")]
    Absent,
}
