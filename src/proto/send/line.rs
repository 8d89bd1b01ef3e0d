//! A connection's endpoints that have pending requests, in the order of their turns.

use std::collections::BTreeMap;

use crate::proto::ids::EndpointId;

/// A place in a line. By it an endpoint leaves from the middle, without a search.
pub type Ticket = u64;

#[derive(Default)]
pub struct Line {
    waiters: BTreeMap<Ticket, EndpointId>,
    /// Those that wait for the peer, and so take no turn.
    sleepers: BTreeMap<Ticket, EndpointId>,
    last_ticket: Ticket,
    /// The connection is among the scheduler's runnable ones.
    scheduled: bool,
}

impl Line {
    pub fn first(&self) -> Option<EndpointId> {
        self.waiters.first_key_value().map(|(_, &id)| id)
    }

    pub fn has_waiters(&self) -> bool {
        !self.waiters.is_empty()
    }

    pub fn push(&mut self, id: EndpointId) -> Ticket {
        self.last_ticket += 1;
        self.waiters.insert(self.last_ticket, id);
        self.last_ticket
    }

    pub fn remove(&mut self, ticket: Ticket) {
        self.waiters.remove(&ticket).or_else(|| self.sleepers.remove(&ticket));
    }

    pub fn put_first_to_sleep(&mut self) {
        self.sleepers.extend(self.waiters.pop_first());
    }

    pub fn has_sleepers(&self) -> bool {
        !self.sleepers.is_empty()
    }

    pub fn wake_sleepers(&mut self) {
        if self.sleepers.len() > self.waiters.len() {
            std::mem::swap(&mut self.sleepers, &mut self.waiters);
        }
        self.waiters.extend(std::iter::from_fn(|| self.sleepers.pop_first()));
    }

    pub fn is_scheduled(&self) -> bool {
        self.scheduled
    }

    /// Returns whether it was scheduled before.
    pub fn set_scheduled(&mut self, scheduled: bool) -> bool {
        std::mem::replace(&mut self.scheduled, scheduled)
    }

    /// Whether only a completion on the connection gets some endpoint going again.
    pub fn awaits_completion(&self) -> bool {
        self.has_sleepers() || (!self.scheduled && self.has_waiters())
    }

    #[cfg(test)]
    pub fn holder(&self, ticket: Ticket) -> Option<EndpointId> {
        self.waiters.get(&ticket).or(self.sleepers.get(&ticket)).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sleeper_keeps_its_place_and_anyone_can_leave() {
        let mut line = Line::default();
        let tickets = [0, 1, 2].map(|index| line.push(EndpointId(index)));
        line.put_first_to_sleep();
        line.remove(tickets[1]);
        assert_eq!(line.first(), Some(EndpointId(2)));
        line.wake_sleepers();
        assert_eq!((line.first(), line.has_sleepers()), (Some(EndpointId(0)), false));
    }
}
