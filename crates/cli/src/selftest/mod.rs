//! `ucx-srd selftest`.

mod checks;
mod meet;
mod questions;
pub mod session;
pub mod stage;
mod timing;

use std::{env, process::ExitCode};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use efa_fabric::Fabric;

use crate::{
    agent::{self, Agent, Failure, Finished},
    doctor, launch,
    sim::SimOptions,
    ucx::UcxOption,
};
use meet::Meeting;
use stage::{Answer, Stage};

#[derive(Args)]
pub struct Options {
    /// Wait for the other host, on ADDRESS or ADDRESS:PORT [default: 0.0.0.0:13338]
    #[arg(long, value_name = "ADDRESS", num_args = 0..=1, default_missing_value = "0.0.0.0")]
    listen: Option<String>,
    /// Test with the host that listens on HOST or HOST:PORT
    #[arg(long, value_name = "HOST", conflicts_with = "listen")]
    connect: Option<String>,
    /// The NIC to test [default: the first]
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// Leave out the comparison of latency and rate
    #[arg(long)]
    no_timing: bool,
    #[command(flatten)]
    ucx: UcxOption,
    #[command(flatten)]
    sim: SimOptions,
}

pub fn main(options: &Options) -> Result<ExitCode> {
    let two_hosts = options.listen.is_some() || options.connect.is_some();
    ensure!(
        !(two_hosts && options.sim.is_private()),
        "two software devices meet only on one machine and one fabric; give both sides the same --fabric NAME"
    );
    if let Some(code) = options.sim.restart_on_fabric()? {
        return Ok(code);
    }
    let report = doctor::examine(&options.ucx)?;
    say!("{report}")?;
    if !report.has_usable_nic() {
        return Ok(ExitCode::FAILURE);
    }
    let mut meeting = match (&options.listen, &options.connect) {
        (Some(address), _) => Meeting::listen(address)?,
        (_, Some(address)) => Meeting::connect(address)?,
        _ => Meeting::OneHost,
    };

    let mut tally = Tally::default();
    let caveat = if report.software_device { ", on the software device: not EFA figures" } else { "" };
    for &stage in Stage::value_variants() {
        if stage == Stage::Questions {
            if tally.failed > 0 {
                break;
            }
            say!("\nOpen questions{caveat}")?;
        }
        if stage == Stage::TimePlugin && (options.no_timing || tally.failed > 0) {
            break;
        }
        if stage == Stage::TimePlugin {
            say!("\nTraffic through UCP{caveat}. A setting stands for the plugin with it, under UCX_SRD_.")?;
        }
        if !tally.show(stage, run_stage(options, stage, &mut meeting)?)? {
            break;
        }
    }
    if !tally.timings.is_empty() {
        say!("{}", timing::table(&tally.timings))?;
    }
    say!("\n{} passed, {} failed, {} skipped", tally.passed, tally.failed, tally.skipped)?;
    Ok(if tally.failed == 0 && tally.passed > 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Runs the sides that are on this host. Gives the answer that says most, and every side's log.
fn run_stage(options: &Options, stage: Stage, meeting: &mut Meeting) -> Result<Finished<Answer>> {
    let mut agents = Vec::new();
    for (side, socket) in meeting.next()? {
        let mut command = agent::command("stage")?;
        command.args(stage.to_possible_value().iter().map(|name| name.get_name())).arg(side.to_string());
        command.args(options.device.iter().map(|name| format!("--device={name}"))).stdin(socket);
        options.ucx.pass_to(&mut command);
        stage.configure(side, &mut command);
        launch::load_into(&mut command, stage.srd(), None)?;
        if env::var_os("UCX_LOG_LEVEL").is_none() {
            // The cause of a lost peer is logged at this level.
            command.env("UCX_LOG_LEVEL", "diag");
        }
        if let (Meeting::OneHost, 1, Ok(fabric)) = (&meeting, side, Fabric::current()) {
            command.envs(fabric.env((options.sim.host + 1) % fabric.config().hosts.len()));
        }
        agents.push(Agent::start(command)?);
    }

    let mut sides = agents.into_iter().map(Agent::finish).collect::<Result<Vec<Finished<Answer>>>>()?;
    let mut log: Vec<String> = sides.iter().flat_map(|side| side.log.clone()).collect();
    log.dedup();
    sides.sort_by_key(|side| match failure(&side.answer) {
        Some(Failure::Error(_) | Failure::Crashed(_)) => 0,
        Some(Failure::OtherSideStopped) => 1,
        None => 2,
    });
    Ok(Finished { answer: sides.swap_remove(0).answer, log })
}

fn failure(answer: &Result<Answer, Failure>) -> Option<&Failure> {
    match answer {
        Ok(Answer::Checked(_, outcomes)) => outcomes.last()?.covered.as_ref().err(),
        other => other.as_ref().err(),
    }
}

#[derive(Default)]
struct Tally {
    passed: usize,
    failed: usize,
    skipped: usize,
    timings: Vec<(&'static str, timing::Timing)>,
}

impl Tally {
    /// Prints and counts a stage. Gives false if it could not even begin, as later ones would not either.
    fn show(&mut self, stage: Stage, Finished { answer, log }: Finished<Answer>) -> Result<bool> {
        let title = format!("{}{}:", if stage.is_timing() { "  " } else { "" }, stage.title());
        match &answer {
            Ok(Answer::Checked(paths, outcomes)) => {
                let mut sides: Vec<_> = paths
                    .iter()
                    .map(|path| format!("{}, {} B inline", path.name, path.inline_size))
                    .collect();
                sides.dedup();
                say!("{title} {}", sides.join(" to "))?;
                for checks::Outcome { name, covered } in outcomes {
                    let (count, verdict, detail) = match covered {
                        Ok(Some(covered)) => (&mut self.passed, "ok", covered.clone()),
                        Ok(None) => (
                            &mut self.skipped,
                            "skipped",
                            "not offered by the device, rdma-core or UCX".into(),
                        ),
                        Err(error) => (&mut self.failed, "FAILED", error.to_string()),
                    };
                    *count += 1;
                    say!("  {verdict:<8} {name:<24} {detail}")?;
                }
            }
            Ok(Answer::Asked(findings)) => {
                for questions::Finding { question, answer } in findings {
                    say!("  {question:<25} {answer}")?;
                }
            }
            Ok(Answer::Timed(timing)) => self.timings.push((stage.title(), timing.clone())),
            Ok(Answer::Unavailable(reason)) => {
                self.skipped += 1;
                say!("{title} skipped, as {reason}")?;
            }
            Err(error) if stage == Stage::TimeBuiltin => {
                self.skipped += 1;
                say!("{title} skipped, as it does not work here: {error}")?;
            }
            Err(error) => {
                self.failed += 1;
                say!("{title} FAILED: {error}")?;
            }
        }
        let went_well = failure(&answer).is_none();
        for line in log.iter().filter(|line| !went_well || !line.contains(" UCX  DIAG ")) {
            say!("    | {line}")?;
        }
        Ok(!matches!(answer, Err(Failure::Error(_))))
    }
}
