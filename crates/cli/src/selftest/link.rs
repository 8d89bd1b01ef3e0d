//! The control connection between the two sides, a socket that stands for standard input.

use std::{
    io::{self, ErrorKind, Read, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use serde::{Serialize, de::DeserializeOwned};

/// How long one side waits for the other, or for the device.
pub const PATIENCE: Duration = Duration::from_secs(60);
const LONGEST_MESSAGE: usize = 1 << 16;
/// The error of a side that did nothing wrong itself.
pub const OTHER_SIDE_STOPPED: &str = "the other side stopped";

pub struct Link {
    /// A TCP socket takes the same calls.
    socket: UnixStream,
    received: Vec<u8>,
}

impl Link {
    pub fn from_standard_input() -> Result<Self> {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        socket.set_nonblocking(true)?;
        Ok(Self { socket, received: Vec::new() })
    }

    /// Sends a value and gives the other side's, calling `idle` until that comes.
    pub fn exchange<T: Serialize + DeserializeOwned>(
        &mut self,
        value: &T,
        mut idle: impl FnMut(),
    ) -> Result<T> {
        let line = serde_json::to_string(value)? + "\n";
        self.socket.write_all(line.as_bytes()).ok().context(OTHER_SIDE_STOPPED)?;
        let start = Instant::now();
        loop {
            if let Some(end) = self.received.iter().position(|&byte| byte == b'\n') {
                let line: Vec<u8> = self.received.drain(..=end).collect();
                return serde_json::from_slice(&line).ok().context(NOT_A_SELFTEST);
            }
            ensure!(start.elapsed() < PATIENCE, "the other side said nothing for {PATIENCE:?}");
            idle();
            thread::yield_now();
            self.receive()?;
        }
    }

    /// Takes what has arrived. Fails once the other side is gone.
    pub fn receive(&mut self) -> Result<()> {
        let mut bytes = [0; 4096];
        match self.socket.read(&mut bytes) {
            Ok(length @ 1..) => self.received.extend(&bytes[..length]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => bail!(OTHER_SIDE_STOPPED),
        }
        ensure!(self.received.len() <= LONGEST_MESSAGE, NOT_A_SELFTEST);
        Ok(())
    }
}

const NOT_A_SELFTEST: &str = "the other side is not this version of `ucx-srd selftest`";
