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

mod address;
mod choices;
mod config;
mod counters;
mod detained;
mod device;
mod directory;
mod error;
mod fabric;
mod fault;
mod names;
pub mod node;
mod profile;
pub mod topology;
#[doc(hidden)]
pub mod wire;

pub use address::{NicId, QueuePair};
pub use choices::{Channels, Choices, DeadPeer, Deregistration, WrongQkey};
pub use config::{Config, HostConfig, Limits, OnViolation, Stepping};
pub use counters::Counters;
pub use detained::{Collect, Detained, Detention, Station};
pub use device::Device;
pub use directory::remove_when_unused;
pub use error::Error;
pub use fabric::{CapturedEntry, Fabric, Packet};
pub use fault::{Fault, FaultId, Operation};
pub use names::*;
pub use profile::Profile;
