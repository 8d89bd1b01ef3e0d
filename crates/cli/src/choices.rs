//! What the user has set in files, which a variable of ours would override.

use std::{
    collections::HashMap,
    env,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use clap::Args;

use crate::{
    agent::{self, Agent},
    launch,
    ucx::UcxOption,
};

/// Settings by the name of their variable.
#[derive(Default)]
pub struct Choices(HashMap<String, String>);

impl Choices {
    /// The value in the environment, or else in the files that have been read.
    pub fn get(&self, name: &str) -> Option<String> {
        let in_environment = env::var_os(name).map(|value| value.to_string_lossy().into_owned());
        in_environment.or_else(|| self.0.get(name).cloned())
    }

    /// Adds what the user's files for Open MPI set.
    pub fn read_open_mpi(&mut self) {
        let mut files = Vec::from_iter(under("HOME", ".openmpi/mca-params.conf"));
        for list in ["OMPI_MCA_mca_base_param_files", "OMPI_MCA_mca_param_files"] {
            files.extend(launch::path_list(list));
        }
        for text in files.iter().map(|file| text_of(file)) {
            let lines = text.trim_start_matches('\u{feff}').lines();
            let pairs = lines.filter_map(|line| line.split('#').next()?.split_once('='));
            self.0.extend(
                pairs.map(|(name, value)| (format!("OMPI_MCA_{}", name.trim()), value.trim().into())),
            );
        }
    }

    /// Adds what UCX reads for these variables. The UCX that is installed with `program` is asked first.
    pub fn read_ucx(&mut self, names: &[&str], program: Option<&OsStr>) {
        let names: Vec<&str> = names.iter().copied().filter(|name| env::var_os(name).is_none()).collect();
        if !names.is_empty() {
            self.0.extend(ask_ucx(&names, program).unwrap_or_else(|_| mentioned(&names)));
        }
    }
}

fn under(variable: &str, file: &str) -> Option<PathBuf> {
    env::var_os(variable).map(|directory| Path::new(&directory).join(file))
}

fn text_of(file: &Path) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned()
}

/// UCX's libraries install signal handlers and start threads, so they are loaded in another process.
fn ask_ucx(names: &[&str], program: Option<&OsStr>) -> Result<HashMap<String, String>> {
    let mut command = agent::command("choices")?;
    command.args(names).env_remove("LD_PRELOAD").env("UCX_LOG_FILE", "stderr").env("UCX_VFS_ENABLE", "n");
    if let Some(beside) = program.and_then(|program| Path::new(program).parent()).filter(|path| path.is_dir())
    {
        command.env("PATH", env::join_paths([vec![beside.into()], launch::path_list("PATH")].concat())?);
    }
    Agent::start(command)?.finish()?.answer.map_err(anyhow::Error::msg)
}

/// With no UCX to ask, a variable counts as set, to an unknown value, if a file of UCX so much as names it.
fn mentioned(names: &[&str]) -> HashMap<String, String> {
    let files = [
        Some("/etc/ucx/ucx.conf".into()),
        under("HOME", "ucx.conf"),
        under("UCX_CONFIG_DIR", "ucx.conf"),
        Some("ucx.conf".into()),
    ];
    let text: String = files.iter().flatten().map(|file| text_of(file)).collect();
    names.iter().filter(|name| text.contains(**name)).map(|&name| (name.into(), String::new())).collect()
}

#[derive(Args)]
pub struct Options {
    names: Vec<String>,
    #[command(flatten)]
    ucx: UcxOption,
}

/// The agent's side of `ask_ucx`.
pub fn answer(options: &Options) -> Result<HashMap<String, String>> {
    options.ucx.load()?;
    let mut chosen = HashMap::new();
    for name in &options.names {
        let value = ucx_client::settings::chosen(name.trim_start_matches("UCX_"))?;
        chosen.extend(value.map(|value| (name.clone(), value)));
    }
    Ok(chosen)
}
