//! Finds and opens the UCX that this user's programs would use.

use std::{
    cell::OnceCell,
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use clap::Args;

use crate::{
    launch::{on_path, path_list},
    wheels,
};

#[derive(Args)]
pub struct UcxOption {
    /// The UCX to use: its prefix or its library directory [default: the first on LD_LIBRARY_PATH,
    /// that of the ucx_info on PATH, that in NIXL's or RAPIDS's wheel, or the system's]
    #[arg(long, value_name = "DIR", value_parser = named_ucx)]
    ucx: Option<PathBuf>,
    #[arg(skip)]
    found: OnceCell<Vec<PathBuf>>,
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

/// The libucp on `LD_LIBRARY_PATH`, and the one that belongs to the tools on `PATH`.
fn on_paths() -> impl Iterator<Item = PathBuf> {
    let on_library_path = path_list("LD_LIBRARY_PATH").iter().find_map(|directory| libucp_in(directory));
    let beside_tools = || libucp_under(on_path("ucx_info")?.canonicalize().ok()?.ancestors().nth(2)?);
    on_library_path.into_iter().chain(beside_tools())
}

/// Each libucp that goes ahead of the system's, in the order of preference.
fn search() -> Vec<PathBuf> {
    let in_wheels = wheels::ucx_directories().into_iter().filter_map(|directory| libucp_in(&directory));
    let mut found: Vec<PathBuf> = Vec::new();
    for libucp in on_paths().chain(in_wheels) {
        if !found.iter().any(|earlier| earlier.canonicalize().ok() == libucp.canonicalize().ok()) {
            found.push(libucp);
        }
    }
    found
}

/// The libucp that this was built with, if it is still there. A package has none.
fn built_with() -> Option<PathBuf> {
    env::split_paths(ucx_client::BUILD_LIBRARY_PATH).find_map(|directory| libucp_in(&directory))
}

/// The directory of that UCX's tools.
pub fn tools_built_with() -> Option<PathBuf> {
    built_with()?.ancestors().skip(2).map(|prefix| prefix.join("bin")).find(|tools| tools.is_dir())
}

impl UcxOption {
    /// The libucp to use, unless that is left to the system, and then those that were passed over.
    fn candidates(&self) -> &[PathBuf] {
        self.found.get_or_init(|| self.ucx.clone().map_or_else(search, |named| vec![named]))
    }

    /// The directories of the other copies of UCX that this user's programs may use.
    pub fn others(&self) -> Vec<PathBuf> {
        self.candidates().iter().skip(1).filter_map(|libucp| Some(libucp.parent()?.into())).collect()
    }

    /// Hands the choice on to an agent.
    pub fn pass_to(&self, command: &mut Command) {
        command.args(self.candidates().first().iter().flat_map(|path| [Path::new("--ucx"), path]));
    }

    /// Opens it in this process. A wheel's has to be handed on, since finding it starts Python, which
    /// `ucx-srd run` should not wait for.
    pub fn load(&self) -> Result<()> {
        if let Some(libucp) = self.ucx.clone().or_else(|| on_paths().next()) {
            ucx_client::load_from(libucp)?;
        } else if let Err(error) = ucx_client::load() {
            // A second UCX cannot join one that is loaded but too old.
            ucx_client::load_from(built_with().filter(|_| mapped("libucp").is_none()).ok_or(error)?)?;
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
