//! `ucx-srd stat`.

mod metrics;
mod process;
mod render;
mod sample;

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal},
    process::ExitCode,
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Args;

use process::Unreadable;
use sample::Sample;

/// Moves the cursor home and clears the terminal.
const CLEAR: &str = "\x1b[H\x1b[2J";

#[derive(Args)]
pub struct Options {
    /// The processes to show [default: each that uses the plugin and whose memory you may read]
    #[arg(value_name = "PID")]
    pids: Vec<u32>,
    /// Go on, until interrupted or until the named processes have ended
    #[arg(long, short)]
    watch: bool,
    /// The time over which rates are measured
    #[arg(long, short, value_name = "SECONDS", default_value = "1", value_parser = interval)]
    interval: Duration,
    /// Print JSON; with --watch, a line for each interval
    #[arg(long)]
    json: bool,
    /// Print the totals at once, in Prometheus's text format
    #[arg(long, conflicts_with_all = ["json", "watch", "interval"])]
    prometheus: bool,
}

fn interval(text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().filter(|seconds| (0.01..=86400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).context("give a number of seconds from 0.01 to 86400")
}

pub fn main(options: &Options) -> Result<ExitCode> {
    let first = Sample::take(&options.pids)?;
    if options.watch {
        return watch(options, first);
    }
    let last = if options.prometheus {
        say!("{}", render::prometheus(&first))?;
        first
    } else {
        if !first.interfaces.is_empty() {
            thread::sleep(options.interval);
        }
        let last = Sample::take(&options.pids)?;
        match options.json {
            true => say!("{:#}", render::json(&last, &first))?,
            false => say!("{}", render::table(&last, &first))?,
        }
        last
    };
    explain(&last, &mut BTreeMap::new());
    Ok(if options.pids.is_empty() || last.unreadable.is_empty() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn watch(options: &Options, mut earlier: Sample) -> Result<ExitCode> {
    // A named process that has yet to open an interface is waited for.
    let is_worth_watching = |sample: &Sample| {
        options.pids.is_empty()
            || !sample.interfaces.is_empty()
            || sample.unreadable.values().any(|why| matches!(why, Unreadable::NoInterface))
    };
    let mut explained = BTreeMap::new();
    if !is_worth_watching(&earlier) {
        explain(&earlier, &mut explained);
        return Ok(ExitCode::FAILURE);
    }
    loop {
        thread::sleep(options.interval);
        let sample = Sample::take(&options.pids)?;
        if !is_worth_watching(&sample) {
            explain(&sample, &mut explained);
            let have_ended = sample.unreadable.values().all(|why| matches!(why, Unreadable::Gone));
            return Ok(if have_ended { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        if options.json {
            say!("{}", render::json(&sample, &earlier))?;
        } else if io::stdout().is_terminal() {
            say!("{CLEAR}{}", render::table(&sample, &earlier))?;
            explained.clear();
        } else {
            say!("{}\n", render::table(&sample, &earlier))?;
        }
        explain(&sample, &mut explained);
        earlier = sample;
    }
}

/// Says why processes are left out, but for the reasons that the last call gave.
fn explain(sample: &Sample, explained: &mut BTreeMap<u32, String>) {
    let reasons: BTreeMap<_, _> =
        sample.unreadable.iter().map(|(&pid, why)| (pid, why.to_string())).collect();
    for (pid, why) in reasons.iter().filter(|&(pid, why)| explained.get(pid) != Some(why)) {
        complain!("process {pid}: {why}");
    }
    *explained = reasons;
}
