//! Makes a child process load the plugin and the software device.

use std::{
    env,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use efa_fabric::Fabric;

/// File name of the plugin.
pub const PLUGIN: &str = "libuct_srd.so";

/// Which transport answers to the name `srd`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Srd {
    Plugin,
    Builtin,
    /// Whichever the user's environment gives.
    Inherited,
}

pub fn this_program() -> Result<PathBuf> {
    env::current_exe().context("cannot find this program's own path")
}

/// Finds one of our libraries: beside this program in a checkout, in `../lib` once installed.
pub fn library(name: &str) -> Result<PathBuf> {
    let program = this_program()?;
    let beside = program.with_file_name(name);
    let installed = program.ancestors().nth(2).unwrap_or(Path::new("/")).join("lib").join(name);
    [&beside, &installed].into_iter().find(|path| path.exists()).cloned().with_context(|| {
        format!(
            "neither {} nor {} exists; run `make`, or install again",
            beside.display(),
            installed.display()
        )
    })
}

/// The entries of a variable that holds a list of paths.
pub fn path_list(name: &str) -> Vec<PathBuf> {
    let list = env::var_os(name).unwrap_or_default();
    env::split_paths(&list).filter(|entry| !entry.as_os_str().is_empty()).collect()
}

/// Sets such a variable for `command`.
fn set_path_list(command: &mut Command, name: &str, entries: &[PathBuf]) -> Result<()> {
    match entries {
        [] => command.env_remove(name),
        _ => command.env(name, env::join_paths(entries).with_context(|| format!("cannot set {name}"))?),
    };
    Ok(())
}

/// Chooses the `srd` of `command`, and puts it on a host of `fabric`. What the user preloads stays first.
pub fn load_into(command: &mut Command, srd: Srd, fabric: Option<(&Fabric, usize)>) -> Result<()> {
    let mut preload = preloaded();
    let mut wanted = Vec::new();
    match srd {
        Srd::Inherited => {}
        Srd::Plugin => wanted.push(PLUGIN),
        Srd::Builtin => {
            preload.retain(|entry| !is_copy_of(entry, PLUGIN));
            let mut directories = path_list("UCX_PLUGIN_PATH");
            directories.retain(|directory| !directory.join(PLUGIN).exists());
            set_path_list(command, "UCX_PLUGIN_PATH", &directories)?;
        }
    }
    if let Some((fabric, host)) = fabric {
        command.envs(fabric.env(host));
        wanted.push(efa_fabric::LIBRARY);
    }
    for name in wanted {
        if !preload.iter().any(|entry| is_copy_of(entry, name)) {
            preload.push(preload_entry(command, name)?);
        }
    }
    set_path_list(command, "LD_PRELOAD", &preload)
}

fn preloaded() -> Vec<PathBuf> {
    let list = env::var_os("LD_PRELOAD").unwrap_or_default();
    let entries = list.as_bytes().split(|byte| b": ".contains(byte)).filter(|entry| !entry.is_empty());
    entries.map(|entry| OsStr::from_bytes(entry).into()).collect()
}

fn is_copy_of(entry: &Path, name: &str) -> bool {
    entry.file_name().is_some_and(|file| file.as_bytes().starts_with(name.as_bytes()))
}

/// `LD_PRELOAD` cannot hold a space, so such a library goes by name, with its directory on the search path.
fn preload_entry(command: &mut Command, name: &str) -> Result<PathBuf> {
    let mut path = library(name)?;
    let contains = |byte| path.as_os_str().as_bytes().contains(&byte);
    ensure!(!contains(b':'), "{} cannot be preloaded; move it to a path without `:`", path.display());
    if !contains(b' ') {
        return Ok(path);
    }
    path.pop();
    set_path_list(command, "LD_LIBRARY_PATH", &[path_list("LD_LIBRARY_PATH"), vec![path]].concat())?;
    Ok(name.into())
}
