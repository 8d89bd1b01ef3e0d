//! What an interface is opened with.

use std::time::Duration;

use super::address::Address;

/// How a pool grows.
#[derive(Clone, Copy, Debug)]
pub struct Growth {
    /// Buffers added at a time.
    pub step: usize,
    /// Most buffers.
    pub limit: usize,
}

/// What an interface is opened with.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The interface's own address.
    pub address: Address,
    /// Most bytes in a packet sent, which is no more than the address takes.
    pub segment: u16,
    /// Most requests in the send queue.
    pub send_depth: u16,
    /// Most buffers in the receive queue.
    pub receive_depth: u16,
    /// Most payload bytes to put in an entry.
    pub inline_size: usize,
    /// Most send completions to take in one progress call.
    pub send_poll: u32,
    /// Most packets to take in one progress call.
    pub receive_poll: u32,
    /// How the pool of send buffers grows.
    pub send_buffers: Growth,
    /// Most receive buffers. At this limit reception stops until the host releases some.
    pub receive_limit: Option<usize>,
    /// Whether the device gives a packet back when its receiver is not ready.
    pub finite_retry: bool,
    /// Whether the operations of a burst may wait for company. It takes an alarm that works.
    pub join: bool,
    /// How long RDMA waits for a live peer to answer the handshake.
    pub connect_timeout: Duration,
}
