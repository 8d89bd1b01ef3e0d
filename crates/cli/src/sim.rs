//! The options that choose a software device, and the life of its fabric.

use std::{
    env,
    fs::File,
    io::{self, Write},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, ExitCode, Stdio},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use efa_fabric::{Config, Fabric, HostConfig, Profile};

use crate::{
    agent,
    launch::{self, Running, Srd},
    supervise::{Supervisor, end_like, not_started},
};

/// Set in the copy of this program that runs on the fabric which its options describe.
const RESTARTED: &str = "SRD_ON_FABRIC";

#[derive(Args)]
#[command(next_help_heading = "Software device")]
pub struct SimOptions {
    /// Use the software device instead of this machine's NICs
    #[arg(long)]
    pub sim: bool,
    /// The kind of NIC, or one for each host: v1, v1-read, v2, v3, v4, send-only, read-only or harsh
    #[arg(long, requires = "sim", value_delimiter = ',', default_value = "v3")]
    profile: Vec<Profile>,
    /// Hosts on the fabric [default: 2, or one for each profile]
    #[arg(long, requires = "sim", value_name = "N")]
    hosts: Option<u16>,
    /// NICs of each host
    #[arg(long, requires = "sim", value_name = "N", default_value_t = 1)]
    nics: usize,
    /// The host to run on; `efa-rsh hostN COMMAND`, or EFA_SIM_HOST=N, starts a process on another
    #[arg(long, requires = "sim", value_name = "N", default_value_t = 0)]
    pub host: usize,
    /// Deliver and complete requests in a random order, as the real fabric does
    #[arg(long, requires = "sim")]
    reorder: bool,
    /// Seeds the reordering, and turns it on
    #[arg(long, requires = "sim", value_name = "N")]
    seed: Option<u64>,
    /// Queue pairs that each NIC has for all its processes [default: 256]
    #[arg(long, requires = "sim", value_name = "N")]
    queue_pairs: Option<u64>,
    /// Limit each queue pair to this many WQEs a second of device time
    #[arg(long, requires = "sim", value_name = "N")]
    wqe_rate: Option<u64>,
    /// Catch every doorbell write, which is slow but counts them exactly and checks the batch limit
    #[arg(long, requires = "sim")]
    trap_doorbells: bool,
    /// Share one fabric among this user's commands that give the same name and options
    #[arg(long, requires = "sim", value_name = "NAME")]
    fabric: Option<String>,
    /// Print the fabric's counters at the end, to standard error or to a file
    #[arg(long, requires = "sim", value_name = "FILE", require_equals = true)]
    counters: Option<Option<PathBuf>>,
}

impl SimOptions {
    /// Whether a fabric is asked for that nobody else can join.
    pub fn is_private(&self) -> bool {
        self.sim && self.fabric.is_none()
    }

    /// Keeps the fabric for as long as a command runs, and ends as the command did.
    pub fn run_on_fabric(&self, prepare: impl FnOnce(&Fabric) -> Result<Command>) -> Result<ExitCode> {
        let (config, supervisor) = (self.config()?, Supervisor::new()?);
        let fabric = match &self.fabric {
            Some(name) => Fabric::share(name, &config)?,
            None => Fabric::create(&config)?,
        };
        let sweeper = start_sweeper(&fabric)?;
        let mut command = prepare(&fabric)?;
        let counters = self.counters.as_ref().map(|file| output(file.as_deref())).transpose()?;
        let status = match supervisor.run(&mut command) {
            Ok(status) => status,
            Err(error) => return Ok(not_started(&command, &error)),
        };
        if let Some(mut output) = counters {
            output.write_all(counters_text(&fabric)?.as_bytes()).context("cannot write the counters")?;
        }
        let violations = fabric.violations();
        drop((sweeper, fabric));
        for violation in &violations {
            complain!("device violation: {violation}");
        }
        ensure!(violations.is_empty() || !status.success(), "the command broke the rules of the device");
        Ok(end_like(status))
    }

    /// If a fabric is asked for and this process is not yet on it, runs it again there.
    pub fn restart_on_fabric(&self) -> Result<Option<ExitCode>> {
        if !self.sim || env::var_os(RESTARTED).is_some() {
            return Ok(None);
        }
        let restart = |fabric: &Fabric| {
            let mut command = Command::new(launch::this_program()?);
            command.args(env::args_os().skip(1)).env(RESTARTED, "1");
            launch::load_into(&mut command, Srd::Inherited, Some((fabric, self.host)))?;
            Ok(command)
        };
        self.run_on_fabric(restart).map(Some)
    }

    fn config(&self) -> Result<Config> {
        let profiles = self.profile.len();
        let hosts = self.hosts.map_or(profiles.max(2), usize::from);
        ensure!(
            profiles == 1 || profiles == hosts,
            "--profile names {profiles} profiles for {hosts} hosts; give one, or one for each host"
        );
        ensure!(
            self.host < hosts,
            "there is no host {} among {hosts}, which count from 0; raise --hosts",
            self.host
        );
        let host = |&profile| HostConfig { nics: self.nics, profile };
        let mut config = Config {
            hosts: self.profile.iter().cycle().take(hosts).map(host).collect(),
            reorder: self.reorder || self.seed.is_some(),
            seed: self.seed.unwrap_or_default(),
            wqe_rate: self.wqe_rate,
            trap_doorbells: self.trap_doorbells,
            ..Config::default()
        };
        config.limits.queue_pairs = self.queue_pairs.unwrap_or(config.limits.queue_pairs);
        Ok(config)
    }
}

#[derive(Args)]
pub struct SweepOptions {
    fabric: PathBuf,
}

/// Starts the process that removes the fabric if this one is killed. Its own group spares it the same signal.
fn start_sweeper(fabric: &Fabric) -> Result<Running> {
    let mut command = agent::command("sweep")?;
    command.arg(fabric.path()).current_dir("/").process_group(0);
    Running::start(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()))
}

pub fn sweep(options: &SweepOptions) -> Result<ExitCode> {
    efa_fabric::remove_when_unused(&options.fabric)?;
    Ok(ExitCode::SUCCESS)
}

fn output(file: Option<&Path>) -> Result<Box<dyn Write>> {
    let Some(file) = file else { return Ok(Box::new(io::stderr())) };
    Ok(Box::new(File::create(file).with_context(|| format!("cannot write counters to {}", file.display()))?))
}

/// A healthy run has requests that end with an error status too. Those get rows of their own.
fn counters_text(fabric: &Fabric) -> Result<String> {
    let mut counters = fabric.counters();
    counters.errors = counters.errors.saturating_sub(counters.refused + counters.undelivered);
    let row = |(name, value): (&String, &serde_json::Value)| {
        let meaning = match &**name {
            "errors" => "requests that failed for any reason but `refused` and `undelivered`",
            "refused" => "sends that a busy receiver turned away, and that the plugin sends again",
            "undelivered" => "requests to a peer that had gone, as is usual when a job ends",
            _ => "",
        };
        format!("{name:<21}{:<13} {meaning}", value.to_string()).trim_end().to_owned() + "\n"
    };
    Ok(serde_json::to_value(counters)?.as_object().into_iter().flatten().map(row).collect())
}
