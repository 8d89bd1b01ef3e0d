//! `ucx-srd run`.

mod defaults;
pub mod env;
pub mod rsh;

use std::{
    ffi::OsString,
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, ExitCode},
};

use anyhow::Result;
use clap::Args;
use efa_fabric::Fabric;

use crate::{
    doctor,
    launch::{self, Srd},
    sim::SimOptions,
    supervise::not_started,
};
use defaults::Job;

/// The exit status for a failure that is not the command's, as with `env` and `timeout`.
pub const OWN_FAILURE: u8 = 125;

#[derive(Args)]
pub struct Options {
    /// Leave the plugin out, so that `srd` is UCX's own
    #[arg(long)]
    builtin: bool,
    /// Fail between hosts if UCX does not take the plugin, instead of using another transport
    #[arg(long, conflicts_with = "builtin")]
    require: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    device: SimOptions,
}

pub fn main(options: &Options) -> Result<ExitCode> {
    if options.device.sim {
        return options.device.run_on_fabric(|fabric| prepare(options, Some(fabric)));
    }
    let mut command = prepare(options, None)?;
    let error = command.exec();
    Ok(not_started(&command, &error))
}

fn prepare(options: &Options, fabric: Option<&Fabric>) -> Result<Command> {
    let host = options.device.host;
    let srd = if options.builtin { Srd::Builtin } else { Srd::Plugin };
    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]);
    launch::load_into(&mut command, srd, fabric.map(|fabric| (fabric, host)))?;

    let nics = fabric.map_or_else(count_nics, |fabric| fabric.config().hosts[host].nics);
    command.envs(Job { srd, nics, requires_plugin: options.require, words: &options.command }.settings()?);

    // The tools of the UCX that `make` installed are found where the system has none.
    if let Some(tools) = crate::ucx::tools_built_with() {
        extend_path(&mut command, &tools);
    }
    if let Some(fabric) = fabric.filter(|fabric| fabric.config().hosts.len() > 1) {
        rsh::offer(&mut command, fabric)?;
    }
    Ok(command)
}

fn count_nics() -> usize {
    doctor::nics().iter().filter(|nic| nic.name.is_some()).count()
}

/// Adds a directory to the end of the command's `PATH`. With no `PATH`, the default one stays in force.
fn extend_path(command: &mut Command, directory: &Path) {
    let Some(mut path) = launch::variable(command, "PATH").filter(|path| !path.is_empty()) else { return };
    if !std::env::split_paths(&path).any(|entry| entry == directory) {
        path.extend([":".as_ref(), directory.as_os_str()]);
        command.env("PATH", path);
    }
}
