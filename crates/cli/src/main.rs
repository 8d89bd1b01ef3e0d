//! `ucx-srd`: runs commands with the srd plugin, and checks that it works.

mod agent;
mod doctor;
mod run;
mod selftest;
mod sim;
mod supervise;
mod ucx;

use std::process::ExitCode;

use clap::Parser;
use srd_launch as launch;

/// Runs, diagnoses and checks the srd transport for UCX on AWS EFA.
#[derive(Parser)]
#[command(version)]
enum Cli {
    /// Start a command with the plugin loaded
    Run(run::Options),
    /// Show what is installed and whether srd would work, with a fix for each problem
    Doctor(doctor::Options),
    /// Check every operation on every data path, then compare with UCX's built-in srd
    Selftest(selftest::Options),
    #[command(hide = true)]
    Probe(doctor::probe::Options),
    #[command(hide = true)]
    Stage(selftest::stage::Options),
}

fn main() -> ExitCode {
    let (outcome, failure) = match Cli::parse() {
        Cli::Run(options) => (run::main(&options), run::OWN_FAILURE),
        Cli::Doctor(options) => (doctor::main(&options), 1),
        Cli::Selftest(options) => (selftest::main(&options), 1),
        Cli::Probe(options) => (agent::serve(|| doctor::probe::run(&options)), 1),
        Cli::Stage(options) => (agent::serve(|| selftest::stage::run(&options)), 1),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("ucx-srd: {error:#}");
        ExitCode::from(failure)
    })
}
