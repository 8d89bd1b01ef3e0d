//! A child process that does not outlive its handle.

use std::{
    fs::File,
    io::{Read, Seek},
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::{Child, Command, ExitStatus},
};

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::Link;

/// A child, killed when dropped.
pub struct Running {
    child: Child,
    output: Option<File>,
}

impl Running {
    /// Starts `command` with the input and output that it has been given.
    pub fn start(command: &mut Command) -> Result<Self> {
        let child = command.spawn();
        let child = child.with_context(|| format!("cannot start {}", command.get_program().display()))?;
        Ok(Self { child, output: None })
    }

    /// Starts `command`, and keeps its standard output and error for [`finish`](Self::finish).
    pub fn captured(command: &mut Command) -> Result<Self> {
        let output = File::from(
            memfd_create("output", MemfdFlags::CLOEXEC).context("cannot create a file in memory")?,
        );
        let mut running = Self::start(command.stdout(output.try_clone()?).stderr(output.try_clone()?))?;
        running.output = Some(output);
        Ok(running)
    }

    /// Starts `command` with a link, whose other end is [`Link::from_standard_input`] there.
    pub fn linked(mut command: Command) -> Result<(Self, Link)> {
        let (ours, theirs) = UnixStream::pair()?;
        Ok((Self::start(command.stdin(OwnedFd::from(theirs)))?, Link::new(ours)?))
    }

    /// The process's id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Whether the process has ended.
    pub fn has_ended(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    /// Waits for the process to end. Gives its status, and its output if that was captured.
    pub fn finish(mut self) -> Result<(ExitStatus, String)> {
        let (status, mut bytes) = (self.child.wait()?, Vec::new());
        if let Some(output) = &mut self.output {
            output.rewind()?;
            output.read_to_end(&mut bytes)?;
        }
        Ok((status, String::from_utf8_lossy(&bytes).into_owned()))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
