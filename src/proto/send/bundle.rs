//! A packet that short messages are added to.

use efa_io::wqe::Payload;

use super::operation::Reservation;
use crate::proto::wire;

/// The longest message that shares a packet with others.
pub const MAX_BUNDLED: usize = 1024 + 64;

#[derive(Clone, Copy, Debug)]
pub struct Bundle {
    reservation: Reservation,
    length: usize,
    messages: usize,
    capacity: usize,
}

impl Bundle {
    pub fn new(reservation: Reservation, capacity: usize) -> Self {
        Self { reservation, length: 0, messages: 0, capacity }
    }

    #[inline(always)]
    pub fn reservation(&self) -> Reservation {
        self.reservation
    }

    pub fn length(&self) -> usize {
        self.length
    }

    pub fn messages(&self) -> usize {
        self.messages
    }

    #[inline(always)]
    pub fn has_room_for(&self, length: usize) -> bool {
        length <= MAX_BUNDLED && self.length + wire::part_len(length) <= self.capacity
    }

    /// `bytes` are those of the reservation.
    #[inline(always)]
    pub fn append(&mut self, bytes: &mut [u8], id: u8, payload: &(impl Payload + ?Sized)) {
        let start = self.length;
        self.length += wire::part_len(payload.length());
        self.messages += 1;
        payload.copy_to(wire::emit_part(&mut bytes[start..self.length], id, payload.length()));
    }
}
