//! What a test says over the link between a process and the one that started it.

use super::{Address, Argument, until};

/// Any failure fails the test, and the process's workers keep going while it waits.
pub struct Link(pub(super) srd_launch::Link);

impl Link {
    pub fn parent() -> Self {
        Self(srd_launch::Link::from_standard_input().unwrap())
    }

    pub fn send<T: Argument>(&self, value: T) {
        self.0.send(&value).unwrap();
    }

    /// Whether a value has arrived, or the other side has hung up.
    pub fn is_ready(&self) -> bool {
        self.0.has_value() != Ok(false)
    }

    pub fn recv<T: Argument>(&self) -> T {
        until("the other process speaks", || self.is_ready());
        self.0.take().expect("the other process is alive").unwrap()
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
}
