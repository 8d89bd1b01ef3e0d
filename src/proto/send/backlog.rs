//! A connection's requests that have started but hold no slot.

use std::collections::VecDeque;

use super::ledger::Ledger;
use crate::proto::agenda::{Backoff, Timer};
use crate::proto::ids::ConnectionId;
use crate::proto::nic::{Entry, Nic};
use crate::proto::request::Request;
use crate::proto::shared::Shared;

/// A request and its entry.
#[derive(Clone, Copy)]
pub struct Waiting<E> {
    pub entry: E,
    pub request: Request,
}

/// Why a packet is parked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setback {
    /// The receiver was not ready, so it waits for the timer.
    NotReady,
    /// It had to be rebuilt, and may go again at once.
    Rebuilt,
}

pub struct Backlog<N: Nic> {
    /// Packets that the receiver was not ready for.
    parked: VecDeque<Waiting<Entry<N>>>,
    /// How many of those may be sent again now.
    allowance: usize,
    retry: Backoff<50, 20_000>,
    /// The transfers of a scatter-gather list that found no slot.
    overflow: VecDeque<Waiting<Entry<N>>>,
}

impl<N: Nic> Backlog<N> {
    pub fn new(id: ConnectionId) -> Self {
        Self {
            parked: VecDeque::new(),
            allowance: 0,
            retry: Backoff::new(Timer::Retry(id)),
            overflow: VecDeque::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.parked.len() + self.overflow.len()
    }

    pub fn has_parked(&self) -> bool {
        !self.parked.is_empty()
    }

    pub fn may_retry(&self) -> bool {
        self.has_parked() && self.allowance > 0
    }

    /// To change in place.
    pub fn parked(&mut self, index: usize) -> Option<&mut Waiting<Entry<N>>> {
        self.parked.get_mut(index)
    }

    pub fn park(&mut self, io: &mut Shared<N>, ledger: &mut Ledger, packet: Waiting<Entry<N>>, why: Setback) {
        self.parked.push_back(packet);
        ledger.count_waiting(&io.counters, 1);
        if why == Setback::NotReady {
            self.allowance = 0;
            self.retry.start(&mut io.agenda, || io.nic.now());
        } else {
            self.allowance += 1;
        }
    }

    pub fn unpark(&mut self, io: &mut Shared<N>, ledger: &mut Ledger) -> Option<Waiting<Entry<N>>> {
        let packet = self.parked.pop_front()?;
        ledger.count_waiting(&io.counters, -1);
        self.allowance = self.allowance.saturating_sub(1);
        if self.parked.is_empty() {
            self.allowance = 0;
            self.retry.stop(&mut io.agenda);
        }
        Some(packet)
    }

    /// The timer lets one parked packet go.
    pub fn note_timer(&mut self) {
        self.retry.expire();
        self.allowance = self.allowance.max(1);
    }

    /// Each packet that ends lets two more go.
    pub fn note_packet_ended(&mut self) {
        if self.has_parked() {
            self.allowance += 2;
            self.retry.reset();
        }
    }

    /// The first transfer that waits. They are all of one list.
    pub fn overflow(&self) -> Option<&Request> {
        self.overflow.front().map(|transfer| &transfer.request)
    }

    pub fn push_overflow(&mut self, io: &Shared<N>, ledger: &mut Ledger, transfer: Waiting<Entry<N>>) {
        self.overflow.push_back(transfer);
        ledger.count_waiting(&io.counters, 1);
    }

    pub fn pop_overflow(&mut self, io: &Shared<N>, ledger: &mut Ledger) -> Option<Waiting<Entry<N>>> {
        self.overflow.pop_front().inspect(|_| ledger.count_waiting(&io.counters, -1))
    }

    #[cfg(test)]
    pub fn requests(&self) -> impl Iterator<Item = Request> {
        self.parked.iter().chain(&self.overflow).map(|waiting| waiting.request)
    }
}
