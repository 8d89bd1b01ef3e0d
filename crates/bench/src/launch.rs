//! Starts the process of one column on a fabric of its own, and talks to it.

use std::{
    env,
    ffi::OsString,
    io::{BufRead, BufReader, Lines, Write},
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::{Child, ChildStdout, Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use efa_fabric::{Config, Fabric, Profile};
use srd_launch::{Srd, library, load_into, preload};

use crate::{
    case::{Case, Column, Work},
    column::{COUNTED_FUNCTION, Reply, Sample},
};

/// WQEs per second of simulated time in a `limited` row.
const LIMITED_RATE: u64 = 2_000_000;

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
    command.arg(env::current_exe()?).env("LD_LIBRARY_PATH", prefix.join("lib"));
    Ok(command)
}

fn callgrind(profile: &Path) -> Result<Command> {
    let mut output = OsString::from("--callgrind-out-file=");
    output.push(profile);
    let mut command = Command::new("valgrind");
    command.args(["--quiet", "--tool=callgrind", "--dump-instr=yes"]).arg(output);
    command.arg(format!("--toggle-collect={COUNTED_FUNCTION}")).arg(env::current_exe()?);
    // Callgrind counts `rep movsb` once per byte, so keep the copies of glibc and UCX on vector loops.
    let never = 1 << 30;
    let tunables =
        format!("glibc.cpu.x86_rep_movsb_threshold={never}:glibc.cpu.x86_rep_stosb_threshold={never}");
    command.env("GLIBC_TUNABLES", tunables).env("UCX_BUILTIN_MEMCPY_MIN", "inf");
    // UCX's default memory hooks fail under valgrind. UCP would lose its registration cache, and with
    // it the protocols that the timed run uses.
    command.env("UCX_MEM_MMAP_HOOK_MODE", "reloc");
    Ok(command)
}

/// A running column.
pub struct Process {
    pub column: Column,
    /// What it found itself to be running.
    pub identity: String,
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
    fabric: Fabric,
}

impl Process {
    /// Starts a column, under callgrind if there is a `profile` to write. Returns `None` if the
    /// implementation lacks the operation.
    pub fn start(case: &Case, column: Column, profile: Option<&Path>) -> Result<Option<Self>> {
        let (nics, mut command) = match (case.work, profile) {
            (Work::Mpi(exchange), _) => (exchange.ranks(), mpirun(exchange.ranks())?),
            (_, Some(profile)) => (2, callgrind(profile)?),
            (_, None) => (2, Command::new(env::current_exe()?)),
        };
        command.env_remove("LD_PRELOAD").env_remove("UCX_PLUGIN_PATH");
        if matches!(case.work, Work::Mpi(_)) {
            preload(&mut command, &library("libloopback.so").context("`make bench` builds it")?)?;
        } else {
            command.env("LD_LIBRARY_PATH", ucx_client::BUILD_LIBRARY_PATH);
        }
        command.args(["serve", &case.name, column.name()]).args(profile.map(|_| "--counting"));
        command.env("UCX_TLS", "srd").env("UCX_LOG_FILE", "stderr").env("UCX_WARN_UNUSED_ENV_VARS", "n");
        if column == Column::Plugin {
            command.envs(case.wide.then_some(("UCX_SRD_INLINE_SIZE", "max")));
            command.envs(case.verbs.then_some(("UCX_SRD_DIRECT", "n")));
        }
        let wqe_rate = case.limited.then_some(LIMITED_RATE);
        let config = Config { reorder: case.reorder, wqe_rate, ..Config::new(1, nics, Profile::V3).manual() };
        let fabric = Fabric::create(&config)?;
        let srd = if column == Column::Plugin { Srd::Plugin } else { Srd::Builtin };
        load_into(&mut command, srd, Some((&fabric, 0)))?;
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot run {}", command.get_program().display()))?;
        let output = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        let mut process = Self { column, identity: String::new(), child, output, fabric };
        let Reply::Ready(identity) = process.reply()? else { return Ok(None) };
        process.identity = identity;
        Ok(Some(process))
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

    /// Waits for the last check of the data.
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
