//! `ucx-srd env`.

use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use super::defaults::{Job, MOST_RAILS};
use crate::launch::{self, PLUGIN, Srd};

/// UCX cuts a longer line of `ucx.conf` in two.
const LONGEST_LINE: usize = 198;

#[derive(Args)]
pub struct Options {
    /// Where the settings will go
    #[arg(value_enum, ignore_case = true, default_value_t = Format::Shell)]
    format: Format,
    /// Make a job fail between hosts if the plugin is missing, instead of using another transport
    #[arg(long)]
    require: bool,
    /// The EFAs of each host [default: this machine's, or 4 if it has none]
    #[arg(long, value_name = "N")]
    nics: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    /// For `eval "$(ucx-srd env)"`, or a profile
    #[value(alias = "sh")]
    Shell,
    /// ENV instructions
    #[value(alias = "docker")]
    Dockerfile,
    /// To append to a ucx.conf; loads the plugin into UCX 1.22 and later
    #[value(name = "ucx.conf")]
    UcxConf,
}

pub fn main(options: &Options) -> Result<ExitCode> {
    let nics = options.nics.or(Some(super::count_nics()).filter(|&nics| nics > 0)).unwrap_or(MOST_RAILS);
    let job = Job { srd: Srd::Plugin, nics, requires_plugin: options.require, words: &[] };
    let mut model = Command::new("env");
    launch::load_into(&mut model, Srd::Plugin, None)?;

    let mut variables = Vec::new();
    if options.format == Format::UcxConf {
        let plugin = launch::library(PLUGIN)?;
        variables.extend(plugin.parent().map(|directory| ("UCX_PLUGIN_PATH", directory.into())));
    } else {
        // A plugin whose path holds a space is preloaded by name, from the search path.
        let preloads = launch::variable(&model, "LD_PRELOAD").unwrap_or_default();
        let by_name = std::env::split_paths(&preloads).any(|entry| entry.as_os_str() == PLUGIN);
        let search_path = launch::variable(&model, "LD_LIBRARY_PATH").filter(|_| by_name);
        variables.extend(search_path.map(|path| ("LD_LIBRARY_PATH", path)));
        variables.push(("LD_PRELOAD", preloads));
    }
    variables.extend(job.settings()?);

    // The file may end within a section that UCX skips on this CPU.
    let mut lines = Vec::from_iter((options.format == Format::UcxConf).then(|| "[ucx-srd]".to_owned()));
    for (name, value) in &variables {
        let text = value.to_str().filter(|text| !text.contains(char::is_control));
        let text = text
            .with_context(|| format!("{name} would be {value:?}; use a value that is one line of UTF-8"))?;
        lines.push(options.format.line(name, text)?);
    }
    say!("{}", lines.join("\n"))?;
    Ok(ExitCode::SUCCESS)
}

impl Format {
    fn line(self, name: &str, value: &str) -> Result<String> {
        Ok(match self {
            Self::Shell => format!("export {name}={}", shlex::try_quote(value)?),
            Self::Dockerfile => {
                let escaped = value.replace('\\', r"\\").replace('"', "\\\"").replace('$', r"\$");
                format!("ENV {name}=\"{escaped}\"")
            }
            Self::UcxConf if name.starts_with("UCX_") => {
                let line = format!("{name}={value}");
                ensure!(
                    line.len() <= LONGEST_LINE && !line.contains(" ;"),
                    "UCX cannot read `{line}` from a file; keep it within {LONGEST_LINE} bytes, and without ` ;`"
                );
                line
            }
            Self::UcxConf => format!("# For MPI, also set in the environment: {name}={value}"),
        })
    }
}
