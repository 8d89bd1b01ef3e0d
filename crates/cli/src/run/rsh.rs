//! `efa-rsh HOST COMMAND...`, which stands for `ssh` between the hosts of a software fabric.
//!
//! It is this program under another name, since launchers take the name of one file.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs, io,
    os::unix::{fs::symlink, process::CommandExt},
    path::Path,
    process::{Command, ExitCode},
};

use anyhow::{Context, Result};
use efa_fabric::{Fabric, node};

use crate::{launch, supervise::not_started};

const NAME: &str = "efa-rsh";
/// The exit status with which `ssh` reports a failure of its own.
pub const OWN_FAILURE: u8 = 255;

/// Makes Open MPI's and MPICH's launchers start their daemons with it, and reach them over loopback.
/// The hosts share the machine's cores, so ranks that each host bound to its first core would collide.
const LAUNCHERS: [(&str, &str); 7] = [
    ("PRTE_MCA_plm_ssh_agent", NAME),
    ("PRTE_MCA_prte_if_include", node::LAUNCHER_INTERFACE),
    ("PRTE_MCA_hwloc_default_binding_policy", "none"),
    ("HYDRA_LAUNCHER", "rsh"),
    ("HYDRA_LAUNCHER_EXEC", NAME),
    ("HYDRA_IFACE", "lo"),
    // Ranks inherit the environment anyway, and the launcher's copy would put them all on its host.
    ("HYDRA_ENV", "none"),
];

/// Puts it on the `PATH` of `command`, and names it to the launchers that the user has not set up.
pub fn offer(command: &mut Command, fabric: &Fabric) -> Result<()> {
    let (directory, program) = (fabric.path().join("bin"), launch::this_program()?);
    match fs::create_dir_all(&directory).and_then(|()| symlink(program, directory.join(NAME))) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
        linked => linked.with_context(|| format!("cannot put {NAME} in {}", directory.display()))?,
    }
    super::extend_path(command, &directory);
    command.envs(LAUNCHERS.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
    Ok(())
}

/// Whether this program was started under that name.
pub fn is_this_program() -> bool {
    env::args_os().next().is_some_and(|program| Path::new(&program).ends_with(NAME))
}

/// As `ssh` does, it gives the words to a shell. The environment travels whole.
pub fn main() -> Result<ExitCode> {
    let words: Vec<OsString> = env::args_os().skip(1).collect();
    let usage = || format!("usage: {NAME} HOST COMMAND...");
    let (name, script) = words.split_first().filter(|(_, script)| !script.is_empty()).with_context(usage)?;
    let fabric = Fabric::current()?;
    let hosts = fabric.config().hosts.len();
    let host = name.to_str().and_then(node::number).map(usize::from).filter(|&host| host < hosts);
    let host = host.with_context(|| {
        let last = node::name(hosts - 1);
        format!("the software fabric has no host `{}`; use host0 to {last}, or raise --hosts", name.display())
    })?;
    let mut shell = Command::new("/bin/sh");
    let error = shell.arg("-c").arg(script.join(OsStr::new(" "))).envs(fabric.env(host)).exec();
    Ok(not_started(&shell, &error))
}
