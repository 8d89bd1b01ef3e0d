//! Starts the process of one column on a fabric of its own, and talks to it.

use std::{
    env,
    io::{BufRead, BufReader, Lines, Write},
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::{Child, ChildStdout, Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use efa_fabric::{Config, Fabric, Profile};
use srd_launch::{Srd, library, load_into, preload, this_program};

use crate::{
    callgrind,
    case::{Case, Column, Work},
    reply::{Reply, Sample},
};

/// The variable that names the plugin of the baseline column.
pub const BASELINE: &str = "SRD_BENCH_BASELINE";

fn mpirun(ranks: usize) -> Result<Command> {
    let prefix = env::var_os("SRD_BENCH_MPI").map(PathBuf::from);
    let prefix = prefix.context("set SRD_BENCH_MPI to the prefix of Open MPI 5, as `make bench` does")?;
    let mut command = Command::new(prefix.join("bin/mpirun"));
    command.args(["-n", &ranks.to_string(), "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]);
    for (name, value) in [
        ("pml", "ucx"),
        ("pml_ucx_tls", "any"),
        ("pml_ucx_devices", "any"),
        ("btl", "self"),
        ("osc", "^ucx"),
        ("coll", "basic,libnbc,self"),
        ("mpi_yield_when_idle", "0"),
    ] {
        command.args(["--mca", name, value]);
    }
    command.arg(this_program()?).env("LD_LIBRARY_PATH", prefix.join("lib"));
    Ok(command)
}

fn fabric(case: &Case, column: Column) -> Result<Fabric> {
    let gbps = if matches!(case.work, Work::Osu(_)) { case.assumptions.gbps } else { Profile::V3.gbps };
    // libfabric rings a completion queue's doorbell only after a poll that fills its batch, and the
    // device would take the stale count for an overflow.
    let cq_doorbell = column != Column::Libfabric;
    let mut config = Config::new(1, case.nics(), Profile { gbps, cq_doorbell, ..Profile::V3 }).manual();
    config.reorder = case.reorder;
    config.limits.queue_pairs = config.limits.queue_pairs.max(case.peers as u64);
    Ok(Fabric::create(&config)?)
}

fn command(case: &Case, column: Column, fabric: &Fabric, profile: Option<&Path>) -> Result<Command> {
    let mut command = match (case.work, profile) {
        (Work::Mpi(exchange), _) => mpirun(exchange.ranks())?,
        (_, Some(profile)) => callgrind::command(&this_program()?, profile),
        (_, None) => Command::new(this_program()?),
    };
    command.args(["serve", &case.name, column.name()]).args(profile.map(|_| "--counting"));
    command.env_remove("LD_PRELOAD").env_remove("UCX_PLUGIN_PATH");
    if matches!(case.work, Work::Mpi(_)) {
        preload(&mut command, &library("libloopback.so").context("`make bench` builds it")?)?;
    } else {
        command.env("LD_LIBRARY_PATH", ucx_client::BUILD_LIBRARY_PATH);
    }
    // The hosts of a row share a machine, and would otherwise use its memory. UCP's rows name srd to
    // their contexts instead, because the plugin offers UCP more when this variable rules that out.
    match case.work {
        Work::Osu(_) | Work::Ucp(_) => command.env_remove("UCX_TLS"),
        _ => command.env("UCX_TLS", "srd"),
    };
    command.env("FI_EFA_ENABLE_SHM_TRANSFER", "0").env("FI_PROVIDER", "efa");
    command.env("UCX_LOG_FILE", "stderr").env("UCX_WARN_UNUSED_ENV_VARS", "n");
    if column == Column::Baseline {
        let path = env::var_os(BASELINE).map(PathBuf::from).filter(|path| path.ends_with(srd_launch::PLUGIN));
        let path = path.with_context(|| format!("set {BASELINE} to another {}", srd_launch::PLUGIN))?;
        preload(&mut command, &path.canonicalize().with_context(|| format!("no {}", path.display()))?)?;
    }
    if column.is_plugin() {
        command.envs(case.wide.then_some(("UCX_SRD_INLINE_SIZE", "max")));
        command.envs(case.verbs.then_some(("UCX_SRD_DIRECT", "n")));
        command.envs(case.no_thread.then_some(("UCX_SRD_BACKGROUND", "n")));
    }
    load_into(&mut command, if column.is_plugin() { Srd::Plugin } else { Srd::Builtin }, Some((fabric, 0)))?;
    Ok(command)
}

/// A running column. It is not killed when dropped, since `mpirun` would leave its ranks behind.
pub struct Process {
    pub column: Column,
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
    fabric: Fabric,
}

impl Process {
    /// Starts a column, under callgrind if there is a `profile` to write.
    pub fn start(case: &Case, column: Column, profile: Option<&Path>) -> Result<Self> {
        let fabric = fabric(case, column)?;
        let mut command = command(case, column, &fabric, profile)?;
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot run {}", command.get_program().display()))?;
        let output = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        Ok(Self { column, child, output, fabric })
    }

    /// Waits until it is ready, and gives what it found itself to be running. `None` if the
    /// implementation lacks the operation.
    pub fn identity(&mut self) -> Result<Option<String>> {
        Ok(if let Reply::Ready(identity) = self.reply()? { Some(identity) } else { None })
    }

    /// The next reply. Other output, such as UCP's protocol tables, is passed on.
    fn reply(&mut self) -> Result<Reply> {
        for line in &mut self.output {
            let line = line?;
            match serde_json::from_str(&line) {
                Ok(reply) => return Ok(reply),
                Err(_) => eprintln!("{line}"),
            }
        }
        self.finish()?;
        bail!("the {} column ended without an answer", self.column.name())
    }

    pub fn sample(&mut self) -> Result<Sample> {
        self.child.stdin.as_ref().context("the column has finished")?.write_all(b"\n")?;
        match self.reply()? {
            Reply::Sample(sample) => Ok(sample),
            other => bail!("the {} column answered {other:?}", self.column.name()),
        }
    }

    /// Lets it begin its last check of the data.
    pub fn dismiss(&mut self) {
        self.child.stdin = None;
    }

    /// Waits for that check.
    pub fn finish(&mut self) -> Result<()> {
        let (status, name) = (self.child.wait()?, self.column.name());
        ensure!(status.signal() != Some(libc::SIGALRM), "the {name} column stalled");
        ensure!(status.success(), "the {name} column failed ({status})");
        let violations = self.fabric.violations();
        ensure!(violations.is_empty(), "the {name} column broke the device's rules: {violations:?}");
        Ok(())
    }
}

impl Drop for Process {
    /// Waiting closes the input, on which the process exits, before its fabric goes.
    fn drop(&mut self) {
        _ = self.child.wait();
    }
}
