//! Posts open entries.

use std::time::Duration;

use efa_io::sq;
use efa_io::wqe::Wqe;
use srd_counters::Cargo;

use super::packet::cargo;
use crate::proto::ids::ConnectionId;
use crate::proto::nic::{Entry, Nic};
use crate::proto::send::Sender;
use crate::proto::send::open::Contents;
use crate::proto::shared::{Shared, Tally};
use crate::proto::wire::{self, Kind};

impl<N: Nic> Sender<N> {
    /// Posts the connection's open entry. Returns whether it had one.
    #[inline(always)]
    pub(super) fn seal(&mut self, io: &mut Shared<N>, id: ConnectionId) -> bool {
        let is_open = !self.open_entries.is_empty() && self.connections[id].open_entry().is_some();
        if is_open {
            self.open_entries.retain(|&other| other != id);
            self.post_open_entry(io, id);
        }
        is_open
    }

    pub(super) fn seal_oldest(&mut self, io: &mut Shared<N>) {
        if let Some(id) = self.open_entries.pop_front() {
            self.post_open_entry(io, id);
        }
    }

    /// Posts all open entries. Returns how many.
    #[inline(always)]
    pub fn seal_all(&mut self, io: &mut Shared<N>) -> u32 {
        let count = self.open_entries.len();
        (0..count).for_each(|_| self.seal_oldest(io));
        self.pace.end_burst();
        count as u32
    }

    /// The same at the start of a progress call.
    #[inline(always)]
    pub fn seal_for_wait(&mut self, io: &mut Shared<N>) -> u32 {
        let (was_in_burst, count) = (self.pace.is_in_burst(), self.seal_all(io));
        if was_in_burst {
            self.pace.note_wait(io);
        }
        count
    }

    /// The same when bursts are over for now, so that the alarm can stop.
    pub fn cool_down(&mut self, io: &mut Shared<N>) -> u32 {
        self.pace.cool_down(io);
        self.seal_all(io)
    }

    pub fn review_alarm(&mut self, io: &mut Shared<N>, now: Duration) {
        self.seal_all(io);
        self.pace.review_alarm(io, now);
    }

    #[inline(never)]
    fn post_open_entry(&mut self, io: &mut Shared<N>, id: ConnectionId) {
        let open = self.connections[id].take_open_entry().expect("the connection is listed as open");
        let (reservation, (length, operations, contents)) = (open.reservation(), open.finish());
        let cargo = match contents {
            Contents::Messages if operations > 1 => {
                self.commit_cold(io, reservation, Kind::Bundle, 0, length);
                Cargo::Message
            }
            // No company came. As a plain message it may be inline, and its receiver may keep it.
            Contents::Messages => {
                let buffer = self.buffers.bytes(reservation.buffer, 0);
                let (handler, message) = wire::parse_part(buffer, 0).expect("a part was added");
                buffer.copy_within(message.clone(), 0);
                self.commit_cold(io, reservation, Kind::Message, handler, message.len());
                Cargo::Message
            }
            Contents::Bytes(remote) => {
                self.post_put(io, reservation, remote, length);
                Cargo::Put
            }
            Contents::Span(direction, first, completions) => {
                let (connection, mut entry) = (&mut self.connections[id], Entry::<N>::default());
                let local = sq::Buffer { length: length as u32, ..first.local };
                entry.set_rdma(connection.destination(), direction, first.remote, local);
                self.spans.insert(reservation.slot, completions);
                io.post(
                    &entry,
                    reservation.slot,
                    Tally::buffered(cargo(direction), length),
                    reservation.doorbell,
                );
                cargo(direction)
            }
        };
        io.counters.count_joined(cargo, operations - 1);
    }
}
