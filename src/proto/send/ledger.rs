//! Counts, over all connections, what a flush of the interface waits for.

use srd_counters::Counters;

use crate::proto::ids::ConnectionId;
use crate::proto::keys::WaitingKeys;
use crate::proto::request::{Claim, Request, Track};

#[derive(Default)]
pub struct Ledger {
    /// Requests in backlogs.
    waiting: usize,
    waiting_keys: WaitingKeys,
    /// Requests, there or in slots, that nobody waits for.
    unclaimed: usize,
    /// Atomic operations whose answer an endpoint waits for.
    unanswered: usize,
}

impl Ledger {
    /// What a flush waits for, given the sender's requests in slots.
    pub fn unflushed(&self, in_slots: usize) -> usize {
        in_slots + self.waiting - self.unclaimed + self.unanswered
    }

    pub fn has_waiting(&self) -> bool {
        self.waiting > 0
    }

    pub(in crate::proto) fn waiting_keys(&self) -> &WaitingKeys {
        &self.waiting_keys
    }

    /// For backlogs alone. `key` is that of the host's memory, if the request names any.
    pub(super) fn add_waiting(&mut self, counters: &Counters, key: Option<u32>) {
        self.waiting += 1;
        counters.backlog.add(1);
        key.into_iter().for_each(|key| self.waiting_keys.add(key));
    }

    pub(super) fn remove_waiting(&mut self, counters: &Counters, key: Option<u32>) {
        self.waiting -= 1;
        counters.backlog.add(-1);
        key.into_iter().for_each(|key| self.waiting_keys.remove(key));
    }

    #[inline(always)]
    pub fn count_unanswered(&mut self, change: isize) {
        self.unanswered = self.unanswered.wrapping_add_signed(change);
    }

    /// The request for a packet that no endpoint waits for.
    pub fn control_request(&mut self, connection: ConnectionId, track: Track) -> Request {
        self.unclaimed += 1;
        Request::bare(connection, track, Claim::Unclaimed)
    }

    /// Takes an orphan out of what a flush waits for.
    pub fn disclaim(&mut self, request: &mut Request) {
        debug_assert_eq!(request.claim, Claim::Orphan);
        request.claim = Claim::Unclaimed;
        self.unclaimed += 1;
    }

    pub fn note_end(&mut self, request: &Request) {
        self.unclaimed -= usize::from(request.claim == Claim::Unclaimed);
    }
}
