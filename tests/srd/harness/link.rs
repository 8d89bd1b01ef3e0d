//! The side channel between a process and the one that started it.

use super::{Address, Argument, until};
use std::cell::RefCell;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

/// Carries one JSON value per line. The process's workers keep going while it waits.
pub struct Link {
    reader: RefCell<BufReader<UnixStream>>,
    line: RefCell<String>,
}

impl Link {
    pub(super) fn new(stream: UnixStream) -> Self {
        stream.set_nonblocking(true).unwrap();
        Self { reader: RefCell::new(BufReader::new(stream)), line: RefCell::default() }
    }

    pub fn parent() -> Self {
        Self::new(io::stdin().as_fd().try_clone_to_owned().unwrap().into())
    }

    pub fn send<T: Argument>(&self, value: T) {
        let line = serde_json::to_string(&value).unwrap() + "\n";
        self.reader.borrow().get_ref().write_all(line.as_bytes()).unwrap();
    }

    /// Whether a whole line has arrived, or the other side has hung up.
    pub fn is_ready(&self) -> bool {
        let mut line = self.line.borrow_mut();
        line.ends_with('\n')
            || !matches!(self.reader.borrow_mut().read_line(&mut line), Err(e) if e.kind() == ErrorKind::WouldBlock)
    }

    pub fn recv<T: Argument>(&self) -> T {
        until("the other process speaks", || self.is_ready());
        serde_json::from_str(&self.line.take()).expect("the other process is alive")
    }

    /// Sends a value, and returns the one that the other side sends.
    pub fn swap<T: Argument>(&self, value: T) -> T {
        self.send(value);
        self.recv()
    }

    /// Waits until the other side has come to the same point.
    pub fn meet(&self) {
        self.swap(());
    }

    pub fn send_address(&self, address: Address) {
        self.send((address.device, address.iface));
    }

    pub fn recv_address(&self) -> Address {
        let (device, iface) = self.recv();
        Address { device, iface }
    }

    pub fn swap_addresses(&self, address: Address) -> Address {
        self.send_address(address);
        self.recv_address()
    }

    /// Serves until the other side hangs up, or kills this process.
    pub fn linger(&self) {
        until("the other process hangs up", || self.is_ready());
    }

    pub(super) fn hang_up(&self) {
        let _ = self.reader.borrow().get_ref().shutdown(std::net::Shutdown::Write);
    }
}
