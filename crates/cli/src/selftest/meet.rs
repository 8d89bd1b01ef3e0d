//! Brings the two sides together, with a new connection for each stage.

use std::{
    io::ErrorKind,
    net::{IpAddr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use srd_launch::link::PATIENCE;

pub const PORT: u16 = 13338;
/// How long the listening side may take to start.
const START_UP: Duration = Duration::from_secs(10);

pub enum Meeting {
    OneHost,
    Listen { listener: TcpListener, met: bool },
    Connect(Vec<SocketAddr>),
}

/// Reads `HOST`, `HOST:PORT`, or an IP address with or without a port.
fn resolve(text: &str) -> Result<Vec<SocketAddr>> {
    let found = match text.parse::<IpAddr>() {
        Ok(address) => (address, PORT).to_socket_addrs().map(Vec::from_iter),
        Err(_) if text.contains(':') => text.to_socket_addrs().map(Vec::from_iter),
        Err(_) => (text, PORT).to_socket_addrs().map(Vec::from_iter),
    };
    found.with_context(|| format!("`{text}` is no HOST or HOST:PORT"))
}

impl Meeting {
    pub fn listen(address: &str) -> Result<Self> {
        let listener =
            TcpListener::bind(&*resolve(address)?).with_context(|| format!("cannot listen on {address}"))?;
        say!("Waiting on {} for `ucx-srd selftest --connect`\n", listener.local_addr()?)?;
        Ok(Self::Listen { listener, met: false })
    }

    pub fn connect(address: &str) -> Result<Self> {
        resolve(address).map(Self::Connect)
    }

    /// The sides that run on this host, each with its end of the connection.
    pub fn next(&mut self) -> Result<Vec<(u8, OwnedFd)>> {
        let (side, stream) = match self {
            Self::OneHost => {
                let (first, second) = UnixStream::pair()?;
                return Ok(vec![(0, first.into()), (1, second.into())]);
            }
            Self::Listen { listener, met } => {
                let timeout = if *met { PollTimeout::try_from(PATIENCE)? } else { PollTimeout::NONE };
                let waiting = poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], timeout)?;
                ensure!(waiting == 1, "the other side did not come back for the next stage");
                *met = true;
                (0, listener.accept()?.0)
            }
            Self::Connect(addresses) => (1, connect(addresses)?),
        };
        stream.set_nodelay(true)?;
        Ok(vec![(side, stream.into())])
    }
}

fn connect(addresses: &[SocketAddr]) -> Result<TcpStream> {
    let start = Instant::now();
    for address in addresses.iter().cycle() {
        match TcpStream::connect_timeout(address, START_UP) {
            Ok(stream) => return Ok(stream),
            Err(error) if start.elapsed() >= START_UP => {
                let fix = match error.kind() {
                    ErrorKind::ConnectionRefused => "start `ucx-srd selftest --listen` there first",
                    _ => "the security group must let TCP reach that port",
                };
                anyhow::bail!("cannot connect to {address}: {error}; {fix}");
            }
            Err(_) => thread::sleep(Duration::from_millis(100)),
        }
    }
    anyhow::bail!("the other host has no address")
}
