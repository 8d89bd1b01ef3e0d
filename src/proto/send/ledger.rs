//! Counts, over all connections, what a flush of the interface waits for.

use srd_counters::Counters;

use crate::proto::ids::ConnectionId;
use crate::proto::request::{Claim, Request, Track};

#[derive(Default)]
pub struct Ledger {
    /// Requests in backlogs.
    waiting: usize,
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

    /// For backlogs alone.
    pub(super) fn count_waiting(&mut self, counters: &Counters, change: isize) {
        self.waiting = self.waiting.wrapping_add_signed(change);
        counters.backlog.add(change as i64);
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
