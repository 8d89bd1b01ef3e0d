//! Starts processes with the plugin and the software device, and talks to them.
//!
//! `ucx-srd`, the benchmark, the gtest bridge and the tests all start their processes this way.
//!
//! ```no_run
//! use efa_fabric::{Config, Fabric};
//! use srd_launch::{Running, Srd, load_into};
//! use std::process::Command;
//!
//! let fabric = Fabric::create(&Config::default())?;
//! let mut command = Command::new("ucx_info");
//! load_into(command.arg("-d"), Srd::Plugin, Some((&fabric, 0)))?;
//! let (status, output) = Running::captured(&mut command)?.finish()?;
//! assert!(status.success() && output.contains("Component: srd"));
//! # Ok::<(), anyhow::Error>(())
//! ```

pub mod link;
mod preload;
mod running;

pub use link::Link;
pub use preload::{PLUGIN, Srd, library, load_into, on_path, path_list, preload, this_program, variable};
pub use running::Running;
