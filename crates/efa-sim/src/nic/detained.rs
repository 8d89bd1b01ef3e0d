//! Holds requests until the program lets them go on. See `efa_fabric::Detention`.

use std::{sync::atomic::Ordering::Acquire, time::Duration};

use efa_fabric::{Detained, Station};

use super::{Activity, Nic, Watch, step::Step};

/// A step that may do any amount of work. It borrows only some of the fields.
macro_rules! unlimited_step {
    ($nic:ident) => {
        Step {
            tables: $nic.tables(),
            peers: &mut $nic.peers,
            staging: &mut $nic.staging,
            now: $nic.started.elapsed(),
            retry: true,
            bytes_left: usize::MAX,
            activity: Activity::default(),
        }
    };
}

impl Nic {
    /// Reads what has been rung, and describes each request.
    pub fn detain(&mut self, mut report: impl FnMut(Detained)) {
        for key in 0..self.watches.len() {
            let doorbell = self.memory.doorbell(key).load(Acquire);
            if doorbell == self.watches[key].doorbell && !self.watches[key].moving {
                continue;
            }
            self.watches[key] = Watch { doorbell, ..Watch::default() };
            let mut step = unlimited_step!(self);
            let Some(queue) = self.queues.get_mut(key) else { continue };
            queue.fetch(&mut step, doorbell, Duration::ZERO..Duration::MAX);
            let end = queue.sender.setup.end;
            for mut request in queue.lend() {
                request.detained = true;
                let entry = &request.entry;
                report(Detained {
                    ticket: self.detained.vacant_key(),
                    from: Station(end.nic, end.qp),
                    to: Station(request.peer, entry.meta.dest_qp),
                    operation: entry.operation(),
                    inline: entry.is_inline(),
                    length: entry.length(),
                });
                self.detained.insert((key, request));
            }
        }
    }

    /// Returns whether only the request's completion is left.
    pub fn deliver(&mut self, ticket: usize) -> bool {
        let mut step = unlimited_step!(self);
        let Some((key, request)) = self.detained.get_mut(ticket) else { return true };
        let Some(queue) = self.queues.get_mut(*key) else { return true };
        queue.sender.begin_step();
        while queue.sender.advance(&mut step, request) == Some(true) {}
        request.is_answered()
    }

    pub fn complete(&mut self, ticket: usize) {
        let mut step = unlimited_step!(self);
        let Some((key, mut request)) = self.detained.try_remove(ticket) else { return };
        let Some(queue) = self.queues.get_mut(key) else { return };
        request.detained = false;
        queue.sender.advance(&mut step, &mut request);
        queue.lent = queue.lent.saturating_sub(1);
    }
}
