//! Runs a part of this program in a child process, which has its own preloads and may crash alone.

use std::process::{Command, ExitCode};

use anyhow::Result;
use nix::{
    sys::{prctl, signal::Signal},
    unistd::alarm,
};
use serde::{Serialize, de::DeserializeOwned};
use srd_launch::{Running, this_program};

/// Tells the answer from UCX's log, which shares standard output.
const MARK: &str = "ucx-srd answer: ";
/// How the error begins for an agent that gave no answer.
pub const CRASHED: &str = "the process ended with";
/// Ends an agent that hangs inside a call.
const LIFETIME_SECONDS: u32 = 600;

/// The command that starts this program with a hidden subcommand.
pub fn command(subcommand: &str) -> Result<Command> {
    let mut command = Command::new(this_program()?);
    command.arg(subcommand);
    Ok(command)
}

/// A running agent.
pub struct Agent(Running);

/// What an agent answered or why it did not, and all else that it printed.
pub struct Finished<T> {
    pub answer: Result<T, String>,
    pub log: Vec<String>,
}

impl Agent {
    pub fn start(mut command: Command) -> Result<Self> {
        Running::captured(&mut command).map(Self)
    }

    pub fn finish<T: DeserializeOwned>(self) -> Result<Finished<T>> {
        let (status, output) = self.0.finish()?;
        let mut finished = Finished { answer: Err(format!("{CRASHED} {status}")), log: Vec::new() };
        for line in output.lines().filter(|line| !line.is_empty()) {
            match line.strip_prefix(MARK) {
                Some(answer) => finished.answer = serde_json::from_str(answer)?,
                None => finished.log.push(line.to_owned()),
            }
        }
        if !status.success() {
            finished.answer = Err(format!("{CRASHED} {status}"));
        }
        Ok(finished)
    }
}

/// The agent's side: does the work and prints the answer.
pub fn serve<T: Serialize>(work: impl FnOnce() -> Result<T>) -> Result<ExitCode> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    alarm::set(LIFETIME_SECONDS);
    let answer = work().map_err(|error| format!("{error:#}"));
    say!("\n{MARK}{}", serde_json::to_string(&answer)?)?;
    Ok(ExitCode::SUCCESS)
}
