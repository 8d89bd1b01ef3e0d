//! Runs UCX's own test suite on the srd plugin, and counts what really ran.

mod batch;
mod exceptions;
mod launcher;
mod layouts;
mod report;
mod suite;
mod transcript;

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use clap::Parser;
use efa_fabric::Profile;
use srd_launch::Srd;
use uct_abi::layout::FACTS;

use exceptions::Exceptions;
use launcher::{Launcher, existing};
use report::Tally;
use suite::Suite;
use transcript::Outcome;

/// Runs UCX's own test suite on the srd plugin. `make gtest` builds what it needs.
#[derive(Parser)]
struct Options {
    /// The cases to run, as a gtest filter
    #[arg(default_value = "srd/*")]
    filter: String,
    /// A gtest program of UCX
    #[arg(long, value_name = "FILE", default_value = ".deps/gtest/gtest")]
    gtest: PathBuf,
    /// Use this machine's NICs instead of the software device
    #[arg(long)]
    nic: bool,
    /// The kind of software device
    #[arg(long, conflicts_with = "nic")]
    profile: Option<Profile>,
    /// Run the built-in srd instead of the plugin
    #[arg(long)]
    built_in: bool,
    /// Run the built-in srd first, and fail a case that passes there but skips on the plugin
    #[arg(long, conflicts_with = "built_in")]
    compare: bool,
    /// Leave out the slowest cases
    #[arg(long)]
    quick: bool,
    /// Seeds the cases and the software device's reordering
    #[arg(long, default_value_t = 1)]
    seed: u16,
    /// Processes at a time [default: one for each core, or one in all with --nic]
    #[arg(long, short)]
    jobs: Option<NonZero<usize>>,
    /// The time after which a case counts as hung
    #[arg(long, value_name = "SECONDS", default_value = "900")]
    timeout: NonZero<u32>,
    /// Where to write JUnit XML. With --compare, the built-in's goes beside it
    #[arg(long, value_name = "FILE", default_value = "target/gtest.xml")]
    junit: PathBuf,
    /// Run no case, but check the plugin's private layouts against a UCX tree configured with --enable-stats
    #[arg(long, value_name = "TREE", exclusive = true)]
    check_layouts: Option<PathBuf>,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let succeeded = match &options.check_layouts {
        Some(tree) => check_layouts(tree).map(|()| true),
        None => run(&options).map(|tally| tally.is_success()),
    };
    match succeeded {
        Ok(true) => return ExitCode::SUCCESS,
        Ok(false) => {}
        Err(error) => eprintln!("gtest-bridge: {error:#}"),
    }
    ExitCode::FAILURE
}

fn check_layouts(tree: &Path) -> Result<()> {
    layouts::check(tree, FACTS)?;
    println!("All {} sizes, offsets and constants match UCX's private headers.", FACTS.len());
    Ok(())
}

fn run(options: &Options) -> Result<Tally> {
    let default_jobs = if options.nic { NonZero::<usize>::MIN } else { thread::available_parallelism()? };
    // Ctrl-C ends the gtest processes, and this one once it has removed their fabrics.
    let interrupted = Arc::default();
    signal_hook::flag::register(signal_hook::consts::SIGINT, Arc::clone(&interrupted))?;
    let suite = Suite {
        interrupted: &interrupted,
        filter: &options.filter,
        exceptions: &Exceptions::checked_in()?,
        quick: options.quick,
        jobs: options.jobs.unwrap_or(default_jobs).get(),
        timeout: Duration::from_secs(options.timeout.get().into()),
    };
    let launcher = Launcher {
        gtest: existing(&options.gtest)?,
        srd: if options.built_in { Srd::Builtin } else { Srd::Plugin },
        profile: (!options.nic).then(|| options.profile.unwrap_or_default()),
        seed: options.seed,
    };
    // Finds a bad path before the run, and leaves no report of an earlier one.
    write_junit(&options.junit, launcher.srd, &[])?;

    let built_in = Launcher { srd: Srd::Builtin, ..launcher.clone() };
    let baseline = options.compare.then(|| suite.run(&built_in)).transpose()?;
    let mut outcomes = suite.run(&launcher)?;
    if let Some(baseline) = baseline {
        write_junit(&options.junit.with_extension("built-in.xml"), Srd::Builtin, &baseline)?;
        println!("\nThe built-in srd:\n{}\n", report::summary(&baseline)?);
        println!("{}\n\nThe plugin:", suite::compare(&mut outcomes, &baseline));
    }
    write_junit(&options.junit, launcher.srd, &outcomes)?;
    println!("{}", report::summary(&outcomes)?);
    Ok(Tally::of(&outcomes))
}

fn write_junit(path: &Path, srd: Srd, outcomes: &[Outcome]) -> Result<()> {
    let xml = report::junit(&format!("UCX's gtest on {}", srd.title()), outcomes)?;
    fs::write(path, xml).with_context(|| format!("cannot write {}; choose another --junit", path.display()))
}
