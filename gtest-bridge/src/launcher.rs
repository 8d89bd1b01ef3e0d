//! Starts gtest processes: on which device, and with which srd.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use efa_fabric::{Config, Fabric, Limits, Profile};
use srd_launch::{Srd, load_into};

use crate::transcript::listed_cases;

/// `test_uct_peer_failure_multiple` opens an interface for each entry of a send queue.
const QUEUE_PAIRS: u64 = 8192;

#[derive(Clone)]
pub struct Launcher {
    pub gtest: PathBuf,
    pub srd: Srd,
    /// Of the software device. `None` is the machine's own NICs.
    pub profile: Option<Profile>,
    pub seed: u16,
}

impl Launcher {
    /// Hands `use_it` a gtest command. On the software device, it has a fresh fabric to itself.
    pub fn with_command<T>(&self, use_it: impl FnOnce(Command) -> Result<T>) -> Result<T> {
        let mut command = Command::new(&self.gtest);
        command.args(["--gtest_color=no", "-s", &self.seed.to_string()]);
        // A crash must end the process, not wait for a debugger.
        command.env("UCX_HANDLE_ERRORS", "bt").env_remove("LD_PRELOAD").env_remove("UCX_PLUGIN_PATH");
        // Upstream's switch for EFA: few enough queue pairs for a NIC, and no sleeping workers.
        if self.srd == Srd::Builtin || self.profile.is_none() {
            command.env("CLOUD_TYPE", "aws");
        }
        let limits = Limits { queue_pairs: QUEUE_PAIRS, ..Limits::default() };
        let config = |profile| Config { limits, ..Config::new(1, 1, profile).reorder(self.seed.into()) };
        let fabric = self.profile.map(|profile| Fabric::create(&config(profile))).transpose()?;
        load_into(&mut command, self.srd, fabric.as_ref().map(|fabric| (fabric, 0)))?;
        use_it(command)
    }

    /// The cases that a gtest filter selects.
    pub fn list(&self, filter: &str) -> Result<Vec<String>> {
        self.list_with(filter, &[])
    }

    /// The plugin and the built-in give their cases the same names. They are the plugin's alone if
    /// they stay the same when UCX may not load the built-in.
    pub fn ensure_plugin_serves_srd(&self) -> Result<()> {
        ensure!(
            self.list("srd/*")? == self.list_with("srd/*", &[("UCX_MODULES", "^efa")])?,
            "the built-in srd would answer in {}; UCX_LOG_LEVEL=debug shows why the plugin has not replaced it",
            self.gtest.display()
        );
        Ok(())
    }

    fn list_with(&self, filter: &str, settings: &[(&str, &str)]) -> Result<Vec<String>> {
        self.with_command(|mut command| {
            command
                .args(["--gtest_list_tests", &format!("--gtest_filter={filter}")])
                .envs(settings.iter().copied());
            let output =
                command.output().with_context(|| format!("cannot start {}", self.gtest.display()))?;
            let [listing, errors] =
                [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
            ensure!(
                output.status.success(),
                "listing the cases failed ({}):\n{listing}{errors}",
                output.status
            );
            Ok(listed_cases(&listing))
        })
    }
}

/// The absolute path of something that `make gtest` builds.
pub fn existing(path: &Path) -> Result<PathBuf> {
    path.canonicalize()
        .with_context(|| format!("cannot find {}; `make gtest` builds the defaults", path.display()))
}
