//! The sending half. An operation goes from an endpoint, through the connection that all endpoints
//! to one peer share, into a slot.
//!
//! The modules here each own one kind of state. Those in [`steps`] hold none: they are the
//! sender's procedures, which move an operation between the owners.

mod alarm;
mod backlog;
mod buffers;
mod call;
mod challenge;
mod connection;
mod endpoint;
mod flush;
mod ledger;
mod line;
mod open;
mod operation;
mod pace;
mod scheduler;
mod share;
mod spans;
mod steps;
mod table;
mod unanswered;
mod window;

use std::collections::VecDeque;
use std::time::Duration;

use self::buffers::TxPool;
pub(super) use self::call::Call;
pub use self::call::Prior;
use self::ledger::Ledger;
pub(super) use self::operation::Completed;
pub use self::operation::{Dispatched, Fetch, Fetched, Flushed, Framed, Refusal, Reservation, Transfer};
use self::pace::Pace;
use self::scheduler::Scheduler;
use self::share::Shares;
use self::spans::Spans;
use self::table::{Connections, Endpoints};
use super::ids::ConnectionId;
use super::nic::Nic;
use super::settings::Settings;

pub(super) struct Sender<N: Nic> {
    shares: Shares,
    endpoints: Endpoints,
    connections: Connections<N>,
    buffers: TxPool<N::Buffer>,
    scheduler: Scheduler,
    ledger: Ledger,
    pace: Pace,
    /// The connections that have an open entry, oldest first.
    open_entries: VecDeque<ConnectionId>,
    spans: Spans,
    /// Where the data of each slot's read goes, if it is a fetch.
    fetches: Box<[Fetch]>,
    /// The earliest time to check on all peers again.
    next_check: Duration,
    settings: Settings,
}

impl<N: Nic> Sender<N> {
    /// Allocates the first buffers.
    pub fn new(nic: &mut N, settings: &Settings) -> Result<Self, N::Error> {
        Ok(Self {
            shares: Shares::new(settings.send_depth),
            endpoints: Endpoints::default(),
            connections: Connections::new(),
            buffers: TxPool::new(nic, settings.send_buffers, settings.send_depth)?,
            scheduler: Scheduler::new(),
            ledger: Ledger::default(),
            pace: Pace::new(settings.join),
            open_entries: VecDeque::new(),
            spans: Spans::default(),
            fetches: vec![Fetch::default(); settings.send_depth.into()].into(),
            next_check: Duration::ZERO,
            settings: settings.clone(),
        })
    }
}
