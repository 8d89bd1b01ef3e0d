//! `ucx-srd`: runs commands with the srd plugin, and checks that it works.
#![deny(clippy::print_stdout, clippy::print_stderr, reason = "these panic; use `say!` and `complain!`")]

#[macro_use]
mod output;

mod agent;
mod choices;
mod doctor;
mod run;
mod selftest;
mod sim;
mod stat;
mod supervise;
mod ucx;
mod wheels;

use std::{
    os::unix::process::ExitStatusExt,
    process::{ExitCode, ExitStatus},
};

use clap::Parser;
use nix::libc::SIGPIPE;
use srd_launch as launch;

use crate::output::Unwritable;

/// Runs, diagnoses and checks the srd transport for UCX on AWS EFA.
#[derive(Parser)]
#[command(version)]
enum Cli {
    /// Start a command with the plugin loaded
    Run(run::Options),
    /// Print what `run` sets, for a shell, a Dockerfile or a ucx.conf
    Env(run::env::Options),
    /// Show what is installed and whether srd would work, with a fix for each problem
    Doctor(doctor::Options),
    /// Check every operation on every data path, then compare with UCX's built-in srd
    Selftest(selftest::Options),
    /// Show the traffic of running processes that use the plugin
    Stat(stat::Options),
    #[command(hide = true)]
    Probe(doctor::probe::Options),
    #[command(hide = true)]
    Stage(selftest::stage::Options),
    #[command(hide = true)]
    Sweep(sim::SweepOptions),
    #[command(hide = true)]
    Choices(choices::Options),
}

fn main() -> ExitCode {
    let (outcome, failure) = match Cli::try_parse() {
        _ if run::rsh::is_this_program() => (run::rsh::main(), run::rsh::OWN_FAILURE),
        Ok(Cli::Run(options)) => (run::main(&options), run::OWN_FAILURE),
        Ok(Cli::Env(options)) => (run::env::main(&options), 1),
        Ok(Cli::Doctor(options)) => (doctor::main(&options), 1),
        Ok(Cli::Selftest(options)) => (selftest::main(&options), 1),
        Ok(Cli::Stat(options)) => (stat::main(&options), 1),
        Ok(Cli::Probe(options)) => (agent::serve(|| doctor::probe::run(&options)), 1),
        Ok(Cli::Stage(options)) => (agent::serve(|| selftest::stage::run(&options)), 1),
        Ok(Cli::Sweep(options)) => (sim::sweep(&options), 1),
        Ok(Cli::Choices(options)) => (agent::serve(|| choices::answer(&options)), 1),
        Err(usage) => (show_usage(&usage), 1),
    };
    outcome.unwrap_or_else(|error| {
        if error.downcast_ref().is_some_and(Unwritable::is_closed_pipe) {
            return supervise::end_like(ExitStatus::from_raw(SIGPIPE));
        }
        complain!("{error:#}");
        ExitCode::from(failure)
    })
}

/// Prints the help, the version or a mistake in the arguments.
fn show_usage(usage: &clap::Error) -> anyhow::Result<ExitCode> {
    usage.print().or_else(|error| if usage.use_stderr() { Ok(()) } else { Err(Unwritable::from(error)) })?;
    Ok(ExitCode::from(usage.exit_code() as u8))
}
