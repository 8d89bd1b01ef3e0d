//! A connection's endpoints that have pending requests, in the order of their turns.

use std::collections::VecDeque;

use crate::proto::ids::EndpointId;

#[derive(Default)]
pub struct Line {
    waiters: VecDeque<EndpointId>,
    /// Those that wait for the peer, and so take no turn.
    sleepers: VecDeque<EndpointId>,
    /// The connection is among the scheduler's runnable ones.
    scheduled: bool,
}

impl Line {
    pub fn first(&self) -> Option<EndpointId> {
        self.waiters.front().copied()
    }

    pub fn push(&mut self, id: EndpointId) {
        self.waiters.push_back(id);
    }

    pub fn pop(&mut self) {
        self.waiters.pop_front();
    }

    pub fn remove(&mut self, id: EndpointId) {
        for list in [&mut self.waiters, &mut self.sleepers] {
            if let Some(position) = list.iter().position(|&other| other == id) {
                list.remove(position);
            }
        }
    }

    pub fn put_first_to_sleep(&mut self) {
        self.sleepers.extend(self.waiters.pop_front());
    }

    pub fn has_sleepers(&self) -> bool {
        !self.sleepers.is_empty()
    }

    pub fn wake_sleepers(&mut self) {
        self.waiters.append(&mut self.sleepers);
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
        self.has_sleepers() || (!self.scheduled && !self.waiters.is_empty())
    }

    #[cfg(test)]
    pub fn contains(&self, id: EndpointId) -> bool {
        self.waiters.contains(&id) || self.sleepers.contains(&id)
    }
}
