//! The protocol: ordered, exactly-once messages and RDMA over a reliable, unordered device.
//!
//! A [`Core`] is one interface. It does no I/O of its own: the device is a [`Nic`], and the
//! application is a [`Host`], which [`progress`] calls with no borrow of the core held, so that
//! any callback may call back in.
//!
//! Outgoing traffic goes from an endpoint, through the connection that all endpoints to one peer
//! share, into a request slot. Incoming traffic goes through a stream, the receiving end of a
//! peer's connection.
#![forbid(unsafe_code)]

pub mod address;
mod admission;
mod agenda;
mod buffers;
mod completion;
mod connection;
mod endpoint;
mod fault;
mod flush;
mod handshake;
mod ids;
mod nic;
mod pending;
mod pool;
mod progress;
mod recv;
mod request;
mod retry;
mod rma;
mod send;
mod service;
mod settings;
mod shared;
#[cfg(test)]
mod simulation;
mod slots;
pub mod wire;

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;
use slab::Slab;
use srd_counters::Counters;

pub use self::admission::Refusal;
pub use self::fault::{Cause, Error, Failure, Status};
pub use self::flush::Flushed;
pub use self::ids::{EndpointId, Token};
pub use self::nic::{AddressHandle, Nic, Pool, Queue, Registered};
pub use self::pending::Dispatched;
pub use self::progress::{Host, progress};
pub use self::recv::{Message, RxBuffer};
pub use self::request::Reservation;
pub use self::rma::{Fetch, Fetched, Transfer};
pub use self::settings::{Growth, Settings};

use self::address::Identity;
use self::agenda::Agenda;
use self::buffers::TxPool;
use self::connection::{Connection, ConnectionId};
use self::endpoint::Endpoint;
use self::nic::Entry;
use self::pending::Turn;
use self::recv::Receiver;
use self::shared::Shared;
use self::slots::Slots;

/// Most transfers in one scatter-gather operation.
pub const MAX_SCATTER: usize = 64;

/// The protocol state of one interface.
pub struct Core<N: Nic> {
    /// First, so that the queue pair goes before the address handles that its requests name.
    shared: Shared<N>,
    /// Free slots at or below which a sender goes through full admission.
    reserve: usize,
    /// Nothing may start until all earlier operations have completed.
    fenced: bool,
    fetches: Box<[Fetch]>,
    endpoints: Slab<Endpoint>,
    connections: Slab<Connection<N>>,
    /// The open connection to each peer.
    peers: FxHashMap<Identity, ConnectionId>,
    next_conn_sn: u32,
    /// The earliest time to check on all peers again.
    next_check: Duration,
    receiver: Receiver<N>,
    tx: TxPool<N::Buffer>,
    /// Connections with pending requests that wait only for their turn and a free slot.
    runnable: VecDeque<ConnectionId>,
    /// The endpoint whose pending requests are being dispatched.
    turn: Option<Turn>,
    /// Working endpoints with pending requests.
    backlogged: usize,
    /// Requests that wait in a connection, for another try or for a slot.
    parked: usize,
    /// Requests, in the device or parked, that no flush waits for.
    background: usize,
    settings: Settings,
}

impl<N: Nic> Core<N> {
    /// Allocates the first buffers and fills the receive queue.
    pub fn new(mut nic: N, settings: Settings) -> Result<Self, N::Error> {
        Ok(Self {
            reserve: admission::reserve(&settings),
            fenced: false,
            fetches: vec![Fetch::default(); settings.send_depth.into()].into(),
            endpoints: Slab::new(),
            connections: Slab::new(),
            peers: FxHashMap::default(),
            next_conn_sn: 0,
            next_check: Duration::ZERO,
            tx: TxPool::new(&mut nic, settings.send_buffers)?,
            receiver: Receiver::new(&mut nic, &settings)?,
            runnable: VecDeque::new(),
            turn: None,
            backlogged: 0,
            parked: 0,
            background: 0,
            shared: Shared {
                nic,
                slots: Slots::new(settings.send_depth),
                agenda: Agenda::default(),
                counters: Counters::default(),
            },
            settings,
        })
    }

    /// The device.
    #[inline(always)]
    pub fn nic(&mut self) -> &mut N {
        &mut self.shared.nic
    }

    /// The interface's counters.
    pub fn counters(&self) -> &Counters {
        &self.shared.counters
    }

    /// The bytes of the message that is being delivered, aligned to at least 8.
    #[inline(always)]
    pub fn message_bytes(&mut self, message: &Message) -> &mut [u8] {
        self.receiver.message_bytes(message)
    }

    /// Takes back a buffer that the host has kept.
    pub fn release(&mut self, buffer: RxBuffer) {
        self.receiver.release(&mut self.shared, buffer);
    }

    /// Probes every sender, to win back the address handles of those that are gone.
    pub fn probe_all(&mut self) {
        self.receiver.probe_all(&mut self.shared);
    }

    /// Most bytes in an RDMA through a send buffer.
    #[inline(always)]
    pub fn max_copied_rdma(&self) -> usize {
        usize::from(self.settings.segment)
    }
}
