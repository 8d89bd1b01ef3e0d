//! `ucx-srd doctor`.

mod hardware;
pub mod probe;
mod problems;

use std::{
    collections::BTreeMap,
    env,
    fmt::{self, Display, Formatter},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::Result;
use clap::Args;
use efa_fabric::{Fabric, HOST_VARIABLE, topology};
use nix::sys::{
    resource::{RLIM_INFINITY, Resource, getrlimit},
    utsname::uname,
};
use serde::Serialize;

use crate::{
    agent::{self, Agent, Finished},
    launch::{self, Srd},
    sim::SimOptions,
    ucx::UcxOption,
};
use hardware::Nic;
use probe::{Findings, Library, Selected};
use problems::{Problem, Severity};

#[derive(Args)]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    ucx: UcxOption,
    #[command(flatten)]
    sim: SimOptions,
}

#[derive(Serialize)]
pub struct Report {
    works: bool,
    version: &'static str,
    system: String,
    pub software_device: bool,
    plugin: PathBuf,
    ucx: Option<Library>,
    /// The directories of copies of UCX that were found and not examined.
    other_ucx: Vec<PathBuf>,
    rdma_core: Option<Library>,
    srd_under_run: Selected,
    srd_in_this_environment: Selected,
    /// The transport that UCP chooses for messages, under `ucx-srd run` and with the user's settings.
    between_hosts: Option<String>,
    /// In bytes; none if unlimited.
    locked_memory_limit: Option<u64>,
    settings: BTreeMap<String, String>,
    nics: Vec<Nic>,
    problems: Vec<Problem>,
    /// What UCX logged, if srd would not work.
    log: Vec<String>,
}

pub fn main(options: &Options) -> Result<ExitCode> {
    if let Some(code) = options.sim.restart_on_fabric()? {
        return Ok(code);
    }
    let report = examine(&options.ucx)?;
    if options.json {
        say!("{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        say!("{report}\nsrd {}.", if report.works { "works" } else { "would not work" })?;
    }
    Ok(if report.works { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn probe(ucx: &UcxOption, srd: Srd) -> Result<Finished<Findings>> {
    let mut command = agent::command("probe")?;
    ucx.pass_to(&mut command);
    launch::load_into(&mut command, srd, None)?;
    if srd == Srd::Plugin {
        command.arg("--open").env("UCX_LOG_LEVEL", env::var_os("UCX_LOG_LEVEL").unwrap_or("diag".into()));
    }
    Agent::start(command)?.finish()
}

/// The EFAs of this machine, or of this host of a software fabric.
pub fn nics() -> Vec<Nic> {
    let fabric = Fabric::current().ok();
    let host = env::var(HOST_VARIABLE).ok().and_then(|host| host.parse().ok()).unwrap_or(0);
    let sysfs = fabric.as_ref().map(|fabric| topology::sysfs_root(fabric.path(), host));
    hardware::find(&sysfs.or(env::var_os("SYSFS_PATH").map(PathBuf::from)).unwrap_or("/sys".into()))
}

pub fn examine(ucx: &UcxOption) -> Result<Report> {
    let mut nics = nics();
    let Finished { answer, log } = probe(ucx, Srd::Plugin)?;
    let nothing = Findings::default();
    let findings = answer.as_ref().unwrap_or(&nothing);
    for nic in &mut nics {
        nic.interface = nic.name.as_ref().and_then(|name| findings.interfaces.get(name)?.clone().ok());
    }
    let (system, (locked, _)) = (uname()?, getrlimit(Resource::RLIMIT_MEMLOCK)?);
    let variables =
        env::vars_os().map(|(name, value)| (name.display().to_string(), value.display().to_string()));
    let mut report = Report {
        works: false,
        version: env!("CARGO_PKG_VERSION"),
        system: format!("Linux {} {}", system.release().display(), system.machine().display()),
        software_device: Fabric::current().is_ok(),
        plugin: findings.plugin.clone().map_or_else(|| launch::library(launch::PLUGIN), Ok)?,
        ucx: findings.ucx.clone(),
        other_ucx: ucx.others(),
        rdma_core: findings.rdma_core.clone(),
        srd_under_run: findings.selected,
        srd_in_this_environment: probe(ucx, Srd::Inherited)?.answer.unwrap_or_default().selected,
        between_hosts: findings.between_hosts.clone().and_then(Result::ok),
        locked_memory_limit: (locked != RLIM_INFINITY).then_some(locked),
        settings: variables.filter(|(name, _)| name.starts_with("UCX_")).collect(),
        nics,
        problems: Vec::new(),
        log,
    };
    report.problems = problems::find(&report, answer.as_ref());
    report.works = report.problems.iter().all(|problem| problem.severity != Severity::Error);
    if report.works {
        report.log.clear();
    }
    Ok(report)
}

impl Report {
    pub fn has_usable_nic(&self) -> bool {
        self.nics.iter().any(|nic| nic.interface.is_some())
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut row = |label: &str, text: &dyn Display| writeln!(f, "{label:<15}{text}");
        let library = |found: &Option<Library>| match found {
            Some(Library { version, path }) => format!("{version} ({})", path.display()),
            None => "not loaded".into(),
        };
        row("ucx-srd", &format!("{} on {}", self.version, self.system))?;
        row("plugin", &self.plugin.display())?;
        row("UCX", &library(&self.ucx))?;
        for directory in &self.other_ucx {
            row("", &format!("also found, for --ucx: {}", directory.display()))?;
        }
        row("rdma-core", &library(&self.rdma_core))?;
        let (under_run, plain) = (self.srd_under_run, self.srd_in_this_environment);
        row("srd", &format!("is {under_run} under `ucx-srd run`, and {plain} as things stand"))?;
        if let Some(transport) = &self.between_hosts {
            row("between hosts", &format!("UCP sends over {transport} under `ucx-srd run`"))?;
        }
        let limit =
            self.locked_memory_limit.map_or("unlimited".into(), |bytes| format!("{} KiB", bytes >> 10));
        row("locked memory", &limit)?;
        for (name, value) in &self.settings {
            row("setting", &format!("{name}={value}"))?;
        }
        for nic in &self.nics {
            let kind = if self.software_device { "software EFA" } else { "EFA" };
            let Nic { generation, pci_id, pci_address, .. } = nic;
            let mut text = format!("{kind} v{generation} ({pci_id}) at {pci_address}");
            text.extend(nic.link.iter().map(|link| format!(", {link}")));
            text.extend(nic.interface.iter().map(|open| format!(": {}", open.capabilities.join(", "))));
            row(nic.name.as_deref().unwrap_or("(no driver)"), &text)?;
            if let Some(open) = &nic.interface {
                let (path, most, payload) = (&open.data_path, open.max_inline_size, open.max_packet_payload);
                let inline = format!("{} B inline of at most {most}", path.inline_size);
                row("", &format!("{} data path, {inline}, {payload} B per packet", path.name))?;
            }
            nic.describe_counters().iter().try_for_each(|counters| row("", counters))?;
        }
        for Problem { severity, cause, fix } in &self.problems {
            let severity = if *severity == Severity::Error { "error" } else { "warning" };
            writeln!(f, "\n{severity}: {cause}\n  fix: {fix}")?;
        }
        self.log.iter().try_for_each(|line| writeln!(f, "    | {line}"))
    }
}

impl Display for Selected {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Plugin => "this plugin",
            Self::Builtin => "the built-in",
            Self::Both => "this plugin beside the built-in",
            Self::None => "absent",
        })
    }
}
