//! Makes a child process load the plugin and the software device.

use std::{
    env,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use efa_fabric::Fabric;

/// File name of the plugin.
pub const PLUGIN: &str = "libuct_srd.so";

/// Which transport answers to the name `srd`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Srd {
    /// This project's.
    Plugin,
    /// UCX's own.
    Builtin,
    /// Whichever the command's environment gives.
    Inherited,
}

impl Srd {
    /// How a report names it.
    pub fn title(self) -> &'static str {
        match self {
            Self::Plugin => "the plugin",
            Self::Builtin => "the built-in srd",
            Self::Inherited => "the environment's srd",
        }
    }
}

/// The path of the running program.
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
            "neither {} nor {} exists; run `make`, or install again (with pip, not by --target)",
            beside.display(),
            installed.display()
        )
    })
}

/// The value that `command` would see: the one set for it, or else this process's.
pub fn variable(command: &Command, name: &str) -> Option<OsString> {
    match command.get_envs().find(|(set, _)| *set == name) {
        Some((_, value)) => value.map(OsString::from),
        None => env::var_os(name),
    }
}

/// The entries of a variable of this process that holds a list of paths.
pub fn path_list(name: &str) -> Vec<PathBuf> {
    split(env::var_os(name), b":")
}

/// The file that a shell would run for `name`.
pub fn on_path(name: &str) -> Option<PathBuf> {
    path_list("PATH").into_iter().map(|directory| directory.join(name)).find(|file| file.is_file())
}

fn split(list: Option<OsString>, separators: &[u8]) -> Vec<PathBuf> {
    let list = list.unwrap_or_default();
    let entries = list.as_bytes().split(|byte| separators.contains(byte)).filter(|entry| !entry.is_empty());
    entries.map(|entry| OsStr::from_bytes(entry).into()).collect()
}

/// Changes a list of paths in the environment of `command`, and leaves one that needs no change alone.
fn edit_list(command: &mut Command, name: &str, edit: impl FnOnce(&mut Vec<PathBuf>)) -> Result<()> {
    let before = split(variable(command, name), if name == "LD_PRELOAD" { b": " } else { b":" });
    let mut entries = before.clone();
    edit(&mut entries);
    match &*entries {
        _ if entries == before => command,
        [] => command.env_remove(name),
        _ => command.env(name, env::join_paths(entries).with_context(|| format!("cannot set {name}"))?),
    };
    Ok(())
}

/// Chooses the `srd` of `command`, and puts it on a host of `fabric`. What it preloads already stays first.
pub fn load_into(command: &mut Command, srd: Srd, fabric: Option<(&Fabric, usize)>) -> Result<()> {
    match srd {
        Srd::Inherited => {}
        Srd::Plugin => preload_once(command, PLUGIN)?,
        Srd::Builtin => {
            edit_list(command, "LD_PRELOAD", |files| files.retain(|file| !is_copy_of(file, PLUGIN)))?;
            edit_list(command, "UCX_PLUGIN_PATH", |paths| paths.retain(|path| !path.join(PLUGIN).exists()))?;
        }
    }
    let Some((fabric, host)) = fabric else { return Ok(()) };
    preload_once(command.envs(fabric.env(host)), efa_fabric::LIBRARY)
}

fn preload_once(command: &mut Command, name: &str) -> Result<()> {
    if split(variable(command, "LD_PRELOAD"), b": ").iter().any(|file| is_copy_of(file, name)) {
        return Ok(());
    }
    preload(command, &library(name)?)
}

fn is_copy_of(entry: &Path, name: &str) -> bool {
    entry.file_name().is_some_and(|file| file.as_bytes().starts_with(name.as_bytes()))
}

/// Adds a library to those that `command` preloads.
pub fn preload(command: &mut Command, library: &Path) -> Result<()> {
    let contains = |byte| library.as_os_str().as_bytes().contains(&byte);
    ensure!(!contains(b':'), "{} cannot be preloaded; move it to a path without `:`", library.display());
    let mut entry = library;
    // `LD_PRELOAD` cannot hold a space, so such a library goes by name, with its directory on the search path.
    if let (true, Some(directory), Some(name)) = (contains(b' '), library.parent(), library.file_name()) {
        edit_list(command, "LD_LIBRARY_PATH", |paths| {
            if !paths.iter().any(|path| path == directory) {
                paths.push(directory.into());
            }
        })?;
        entry = Path::new(name);
    }
    edit_list(command, "LD_PRELOAD", |files| files.push(entry.into()))
}
