//! The side channel between two processes: one JSON value a line, over a socket that never blocks.

use std::{
    cell::RefCell,
    io::{self, ErrorKind, Read, Write},
    net::Shutdown,
    os::{fd::AsFd, unix::net::UnixStream},
    thread,
    time::{Duration, Instant},
};

use serde::{Serialize, de::DeserializeOwned};

/// How long one side waits for the other.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// Bytes that may wait to be read. A socket's buffer holds as many.
const LONGEST_BACKLOG: usize = 1 << 17;

/// Why a value did not cross.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The other side hung up or died, and this one did nothing wrong.
    #[error("the other side stopped")]
    Stopped,
    /// Nothing came within [`PATIENCE`].
    #[error("the other side said nothing for {PATIENCE:?}")]
    Silent,
    /// What came was not the value expected.
    #[error("the other side is not this version of this program")]
    Foreign,
}

/// One end of the channel.
pub struct Link {
    /// A TCP socket takes the same calls.
    socket: UnixStream,
    received: RefCell<Vec<u8>>,
}

impl Link {
    pub(crate) fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { socket, received: RefCell::default() })
    }

    /// The link of a process whose standard input is a socket.
    pub fn from_standard_input() -> io::Result<Self> {
        Self::new(io::stdin().as_fd().try_clone_to_owned()?.into())
    }

    /// Sends a value.
    ///
    /// # Panics
    /// If JSON cannot hold the value.
    pub fn send(&self, value: &impl Serialize) -> Result<(), Error> {
        let line = serde_json::to_string(value).expect("the value has a JSON form") + "\n";
        (&self.socket).write_all(line.as_bytes()).map_err(|_| Error::Stopped)
    }

    /// Whether a value has arrived. Fails once the other side is gone and its values have been taken.
    pub fn has_value(&self) -> Result<bool, Error> {
        let (mut received, mut bytes) = (self.received.borrow_mut(), [0; 4096]);
        while !received.contains(&b'\n') {
            match (&self.socket).read(&mut bytes) {
                Ok(1..) if received.len() > LONGEST_BACKLOG => return Err(Error::Foreign),
                Ok(length @ 1..) => received.extend(&bytes[..length]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                _ => return Err(Error::Stopped),
            }
        }
        Ok(true)
    }

    /// The next value, if it has arrived.
    pub fn take<T: DeserializeOwned>(&self) -> Result<Option<T>, Error> {
        self.has_value()?;
        let mut received = self.received.borrow_mut();
        let Some(end) = received.iter().position(|&byte| byte == b'\n') else { return Ok(None) };
        serde_json::from_slice(received.drain(..=end).as_slice()).map(Some).map_err(|_| Error::Foreign)
    }

    /// Sends a value and gives the other side's, calling `idle` until that comes.
    pub fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        value: &T,
        mut idle: impl FnMut(),
    ) -> Result<T, Error> {
        self.send(value)?;
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            idle();
            if let Some(theirs) = self.take()? {
                return Ok(theirs);
            }
            thread::yield_now();
        }
        Err(Error::Silent)
    }

    /// Tells the other side that nothing more will come.
    pub fn hang_up(&self) {
        let _ = self.socket.shutdown(Shutdown::Write);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> (Link, Link) {
        let (first, second) = UnixStream::pair().unwrap();
        (Link::new(first).unwrap(), Link::new(second).unwrap())
    }

    #[test]
    fn values_sent_before_a_hang_up_still_arrive_in_order() {
        let (first, second) = pair();
        assert_eq!(second.take::<u8>(), Ok(None));
        first.send(&"two\nlines").and_then(|()| first.send(&vec![7u8; 9000])).unwrap();
        first.hang_up();
        assert_eq!(second.take(), Ok(Some("two\nlines".to_owned())));
        assert_eq!(second.take(), Ok(Some(vec![7u8; 9000])));
        assert_eq!(second.take::<u8>(), Err(Error::Stopped));
    }

    #[test]
    fn another_value_or_an_endless_line_is_refused() {
        let (first, second) = pair();
        first.send(&"text").unwrap();
        assert_eq!(second.take::<u8>(), Err(Error::Foreign));
        let feed = |_| (&first.socket).write_all(&[b'1'; 4096]).map(|()| second.has_value()).unwrap().err();
        assert_eq!((0..64).find_map(feed), Some(Error::Foreign));
    }
}
