//! Finds and opens the UCX that this user's programs would use.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use clap::Args;

use crate::launch::path_list;

#[derive(Args)]
pub struct UcxOption {
    /// The UCX to use: its prefix or its library directory [default: the first on LD_LIBRARY_PATH,
    /// that of the ucx_info on PATH, the system's, or the one that this was built with]
    #[arg(long, value_name = "DIR", value_parser = named_ucx)]
    ucx: Option<PathBuf>,
}

fn named_ucx(text: &str) -> Result<PathBuf> {
    let path = Path::new(text);
    if path.is_file() {
        return Ok(std::path::absolute(path)?);
    }
    libucp_under(path).context("neither it nor its lib or lib64 holds a libucp")
}

fn libucp_under(prefix: &Path) -> Option<PathBuf> {
    ["", "lib", "lib64"].into_iter().find_map(|directory| libucp_in(&prefix.join(directory)))
}

/// Python wheels put a hash in the name.
fn libucp_in(directory: &Path) -> Option<PathBuf> {
    let is_libucp = |name: &str| name == "libucp.so.0" || name.starts_with("libucp-") && name.contains(".so");
    let mut files = fs::read_dir(directory).ok()?.flatten();
    files.find(|file| file.file_name().to_str().is_some_and(is_libucp)).map(|file| file.path())
}

impl UcxOption {
    /// Hands the option on to an agent.
    pub fn pass_to(&self, command: &mut Command) {
        command.args(self.ucx.iter().flat_map(|path| [Path::new("--ucx"), path]));
    }

    /// Opens it in this process.
    pub fn load(&self) -> Result<()> {
        let on_library_path =
            || path_list("LD_LIBRARY_PATH").iter().find_map(|directory| libucp_in(directory));
        let beside_tools = || {
            let tools =
                path_list("PATH").into_iter().find(|directory| directory.join("ucx_info").is_file())?;
            libucp_under(tools.join("ucx_info").canonicalize().ok()?.ancestors().nth(2)?)
        };
        if let Some(libucp) = self.ucx.clone().or_else(on_library_path).or_else(beside_tools) {
            ucx_client::load_from(libucp)?;
        } else if let Err(error) = ucx_client::load() {
            let built_with =
                env::split_paths(ucx_client::BUILD_LIBRARY_PATH).find_map(|path| libucp_in(&path));
            // A second UCX cannot join one that is loaded but too old.
            ucx_client::load_from(built_with.filter(|_| mapped("libucp").is_none()).ok_or(error)?)?;
        }
        Ok(())
    }
}

/// The file of a library that this process has loaded, given a name such as `libefa`.
pub fn mapped(name: &str) -> Option<PathBuf> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let mut files = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let is_wanted =
        |file: &Path| Some(file.file_name()?.to_str()?.strip_prefix(name)?.starts_with(['.', '-']));
    files.find(|file| is_wanted(file) == Some(true)).map(Path::to_owned)
}
