//! The sending half. An operation goes from an endpoint, through the connection that all endpoints
//! to one peer share, into a slot.
//!
//! The modules here each own one kind of state. Those in [`steps`] hold none: they are the
//! sender's procedures, which move an operation between the owners.

mod backlog;
mod buffers;
mod bundle;
mod connection;
mod endpoint;
mod flush;
mod ledger;
mod line;
mod operation;
mod scheduler;
mod share;
mod steps;
mod table;
mod window;

use std::time::Duration;

use self::buffers::TxPool;
use self::bundle::Bundle;
use self::ledger::Ledger;
pub(super) use self::operation::Completed;
pub use self::operation::{Dispatched, Fetch, Fetched, Flushed, Refusal, Reservation, Transfer};
use self::scheduler::Scheduler;
use self::share::Shares;
use self::table::{Connections, Endpoints};
use super::nic::Nic;
use super::settings::Settings;

pub(super) struct Sender<N: Nic> {
    shares: Shares,
    endpoints: Endpoints,
    connections: Connections<N>,
    buffers: TxPool<N::Buffer>,
    scheduler: Scheduler,
    ledger: Ledger,
    /// The packet that the endpoint whose turn it is adds short messages to.
    bundle: Option<Bundle>,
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
            shares: Shares::new(settings),
            endpoints: Endpoints::default(),
            connections: Connections::new(),
            buffers: TxPool::new(nic, settings.send_buffers)?,
            scheduler: Scheduler::new(),
            ledger: Ledger::default(),
            bundle: None,
            fetches: vec![Fetch::default(); settings.send_depth.into()].into(),
            next_check: Duration::ZERO,
            settings: settings.clone(),
        })
    }
}
