//! What the sender and the receiver both work with, and how an entry gets to the device.

use std::time::Duration;

use efa_io::sq::NARROW_SIZE;
use srd_counters::{Cargo, Counters};

use super::agenda::{Agenda, Timer};
use super::nic::{Entry, Nic, Queue};
use super::slots::{Slot, Slots};

pub(super) struct Shared<N: Nic> {
    pub nic: N,
    pub slots: Slots<Entry<N>>,
    pub agenda: Agenda,
    pub counters: Counters,
    /// The device has stopped the queue pair for good, so nothing may be posted.
    pub is_stopped: bool,
}

/// When the device learns of an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Doorbell {
    Now,
    /// At the next [`Shared::ring`], which the caller sees to.
    Later,
}

/// What an entry counts as.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tally {
    pub cargo: Cargo,
    pub inline: bool,
    pub bytes: usize,
}

impl Tally {
    #[inline(always)]
    pub fn inline(cargo: Cargo, bytes: usize) -> Self {
        Self { cargo, inline: true, bytes }
    }

    #[inline(always)]
    pub fn buffered(cargo: Cargo, bytes: usize) -> Self {
        Self { cargo, inline: false, bytes }
    }
}

impl<N: Nic> Shared<N> {
    /// Posts and counts the entry for `slot`.
    #[inline(always)]
    pub fn post(&mut self, entry: &Entry<N>, slot: Slot, tally: Tally, doorbell: Doorbell) {
        post(self.nic.queue(), &self.counters, entry, slot, tally, doorbell);
    }

    /// The same for the entry that has just been built in the slot.
    #[inline(always)]
    pub fn post_kept(&mut self, slot: Slot, tally: Tally, doorbell: Doorbell) {
        let entry = self.slots.entry(slot);
        // A standard entry is still in registers, and a copy keeps it there across the fence.
        if size_of_val(entry) == NARROW_SIZE {
            self.post(&{ *entry }, slot, tally, doorbell);
        } else {
            post(self.nic.queue(), &self.counters, entry, slot, tally, doorbell);
        }
    }

    /// Rings for the entries that wait for a doorbell.
    pub fn ring(&mut self) {
        if self.nic.queue().ring() {
            self.counters.unrung_wqes.add(-1);
        }
    }

    pub fn start_timer(&mut self, delay: Duration, timer: Timer) {
        self.agenda.start_timer(self.nic.now() + delay, timer);
    }
}

#[inline(always)]
fn post<Q: Queue>(
    queue: &mut Q,
    counters: &Counters,
    entry: &Q::Entry,
    slot: Slot,
    tally: Tally,
    doorbell: Doorbell,
) {
    counters.count_entry(tally.cargo, tally.inline, tally.bytes);
    if doorbell == Doorbell::Now {
        queue.post(entry, slot);
    } else if !queue.post_batched(entry, slot) {
        counters.unrung_wqes.add(1);
    }
}
