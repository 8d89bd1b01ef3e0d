//! Runs a part of this program in a child process, which has its own preloads and may crash alone.

use std::process::{Command, ExitCode};

use anyhow::Result;
use nix::{
    sys::{prctl, signal::Signal},
    unistd::alarm,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use srd_launch::{Running, link, this_program};

/// Tells the answer from UCX's log, which shares standard output.
const MARK: &str = "ucx-srd answer: ";
/// Ends an agent that hangs inside a call.
const LIFETIME_SECONDS: u32 = 600;

/// The command that starts this program with a hidden subcommand.
pub fn command(subcommand: &str) -> Result<Command> {
    let mut command = Command::new(this_program()?);
    command.arg(subcommand);
    Ok(command)
}

/// Why an agent, or a part of its work, has no result.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    /// It met this error.
    #[error("{0}")]
    Error(String),
    /// It gave no answer, and has this exit status.
    #[error("the process ended with {0}")]
    Crashed(String),
    /// It did nothing wrong itself.
    #[error("{}", link::Error::Stopped)]
    OtherSideStopped,
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        match error.downcast_ref() {
            Some(link::Error::Stopped) => Self::OtherSideStopped,
            _ => Self::Error(format!("{error:#}")),
        }
    }
}

/// A running agent.
pub struct Agent(Running);

/// What an agent answered or why it did not, and all else that it printed.
pub struct Finished<T> {
    pub answer: Result<T, Failure>,
    pub log: Vec<String>,
}

impl Agent {
    pub fn start(mut command: Command) -> Result<Self> {
        Running::captured(&mut command).map(Self)
    }

    pub fn finish<T: DeserializeOwned>(self) -> Result<Finished<T>> {
        let (status, output) = self.0.finish()?;
        let mut finished = Finished { answer: Err(Failure::Crashed(status.to_string())), log: Vec::new() };
        for line in output.lines().filter(|line| !line.is_empty()) {
            match line.strip_prefix(MARK) {
                Some(answer) => finished.answer = serde_json::from_str(answer)?,
                None => finished.log.push(line.to_owned()),
            }
        }
        if !status.success() {
            finished.answer = Err(Failure::Crashed(status.to_string()));
        }
        Ok(finished)
    }
}

/// The agent's side: does the work and prints the answer.
pub fn serve<T: Serialize>(work: impl FnOnce() -> Result<T>) -> Result<ExitCode> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    alarm::set(LIFETIME_SECONDS);
    let answer = work().map_err(Failure::from);
    say!("\n{MARK}{}", serde_json::to_string(&answer)?)?;
    Ok(ExitCode::SUCCESS)
}
