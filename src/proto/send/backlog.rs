//! A connection's requests that have started but hold no slot.

use std::collections::VecDeque;

use efa_io::wqe::{Data, Wqe};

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

impl<E: Wqe> Waiting<E> {
    /// The key of the host's memory, if it names any.
    pub fn lent_key(&self) -> Option<u32> {
        match self.entry.decode().2 {
            Data::Buffers([.., last]) if self.request.zero_copy => Some(last.key),
            _ => None,
        }
    }
}

/// A packet that waits for another try. It holds no send buffer, so it costs only what it carries.
pub struct Parked<E> {
    pub packet: Waiting<E>,
    /// What was in its buffer.
    pub payload: Box<[u8]>,
}

/// Why a packet is parked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setback {
    /// The receiver was not ready, so it waits for the timer.
    NotReady,
    /// It may go again at once.
    Passing,
}

pub struct Backlog<N: Nic> {
    /// Packets that the receiver was not ready for.
    parked: VecDeque<Parked<Entry<N>>>,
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

    pub fn parked(&self, index: usize) -> Option<Waiting<Entry<N>>> {
        self.parked.get(index).map(|parked| parked.packet)
    }

    /// Changes the request of a parked packet.
    pub fn amend(&mut self, index: usize, request: Request) {
        self.parked[index].packet.request = request;
    }

    /// Puts another packet in the place of a parked one.
    pub fn replace(&mut self, io: &Shared<N>, ledger: &mut Ledger, index: usize, stand_in: Parked<Entry<N>>) {
        ledger.add_waiting(&io.counters, stand_in.packet.lent_key());
        let replaced = std::mem::replace(&mut self.parked[index], stand_in);
        ledger.remove_waiting(&io.counters, replaced.packet.lent_key());
    }

    pub fn park(&mut self, io: &mut Shared<N>, ledger: &mut Ledger, packet: Parked<Entry<N>>, why: Setback) {
        ledger.add_waiting(&io.counters, packet.packet.lent_key());
        self.parked.push_back(packet);
        if why == Setback::NotReady {
            self.back_off(io);
        } else {
            self.allowance += 1;
        }
    }

    /// No parked packet goes until the timer or a completion.
    pub fn back_off(&mut self, io: &mut Shared<N>) {
        self.allowance = 0;
        self.retry.start(&mut io.agenda, || io.nic.now());
    }

    pub fn next_needs_buffer(&self) -> bool {
        self.parked.front().is_some_and(|parked| !parked.payload.is_empty())
    }

    pub fn unpark(&mut self, io: &mut Shared<N>, ledger: &mut Ledger) -> Option<Parked<Entry<N>>> {
        let packet = self.parked.pop_front()?;
        ledger.remove_waiting(&io.counters, packet.packet.lent_key());
        self.allowance = self.allowance.saturating_sub(1);
        if self.parked.is_empty() {
            (self.parked, self.allowance) = Default::default();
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
        ledger.add_waiting(&io.counters, transfer.lent_key());
    }

    pub fn pop_overflow(&mut self, io: &Shared<N>, ledger: &mut Ledger) -> Option<Waiting<Entry<N>>> {
        self.overflow.pop_front().inspect(|transfer| ledger.remove_waiting(&io.counters, transfer.lent_key()))
    }

    #[cfg(test)]
    pub fn requests(&self) -> impl Iterator<Item = Request> {
        self.parked.iter().map(|parked| &parked.packet).chain(&self.overflow).map(|waiting| waiting.request)
    }
}
