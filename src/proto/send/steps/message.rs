//! Active messages.

use efa_io::sq;
use efa_io::wqe::{Payload, Wqe};
use srd_counters::Cargo;

use crate::proto::ids::{EndpointId, Token};
use crate::proto::nic::Nic;
use crate::proto::pool::NO_BUFFER;
use crate::proto::request::Request;
use crate::proto::send::Sender;
use crate::proto::send::bundle::{Bundle, MAX_BUNDLED};
use crate::proto::send::connection::{Connection, Phase};
use crate::proto::send::operation::{Flushed, Need, Refusal, Reservation};
use crate::proto::shared::{Doorbell, Shared, Tally};
use crate::proto::wire::{self, Kind};

impl<N: Nic> Sender<N> {
    #[inline(always)]
    pub fn try_send_inline(
        &mut self,
        io: &mut Shared<N>,
        endpoint: EndpointId,
        id: u8,
        payload: &(impl Payload + ?Sized),
    ) -> bool {
        let admitted = self.fits_inline(payload.length()) && self.admits_at_once(io, endpoint, Need::NOOP);
        if admitted {
            self.send_inline(io, endpoint, id, payload, Doorbell::Now);
        }
        admitted
    }

    #[inline(always)]
    pub fn send(
        &mut self,
        io: &mut Shared<N>,
        endpoint: EndpointId,
        id: u8,
        payload: &(impl Payload + ?Sized),
    ) -> Result<(), Refusal> {
        let length = payload.length();
        if !self.fits_inline(length)
            && self.admits_at_once(io, endpoint, Need::PACKET)
            && self.check_length(endpoint, length).is_ok()
        {
            // Copying first leaves nothing of the request to save across the call.
            let buffer = self.buffers.take();
            payload.copy_to(self.buffers.bytes(buffer, 0));
            let data = self.buffers.range(buffer, 0, length);
            let (slot, entry, to, header) = self.start_packet(io, endpoint, buffer);
            entry.set_send(to, header.with(Kind::Message, id).0, data, None);
            io.post_kept(slot, Tally::buffered(Cargo::Message, length), Doorbell::Now);
            Ok(())
        } else if self.try_append(endpoint, id, payload) {
            Ok(())
        } else {
            self.send_in_full(io, endpoint, id, payload)
        }
    }

    #[inline(never)]
    fn send_in_full(
        &mut self,
        io: &mut Shared<N>,
        endpoint: EndpointId,
        id: u8,
        payload: &(impl Payload + ?Sized),
    ) -> Result<(), Refusal> {
        let length = payload.length();
        let connection = self.check_length(endpoint, length)?;
        let (accepted, limit) =
            (connection.phase() == Phase::Accepted, usize::from(connection.max_message()));
        let state = &self.endpoints[endpoint];
        let (has_company, doorbell) = (state.has_turn() && state.has_pending(), state.doorbell());
        let bundled = has_company && length <= MAX_BUNDLED && 2 * wire::part_len(length) <= limit;
        if !bundled && accepted && self.fits_inline(length) {
            self.admit(io, endpoint, Need::NOOP)?;
            self.send_inline(io, endpoint, id, payload, doorbell);
            return Ok(());
        }
        let reservation = self.reserve_message(io, endpoint)?;
        if bundled {
            let bundle = self.bundle.insert(Bundle::new(reservation, limit));
            bundle.append(self.buffers.bytes(reservation.buffer, 0), id, payload);
        } else {
            payload.copy_to(self.reserved_bytes(reservation));
            self.commit(io, reservation, reservation.header.with(Kind::Message, id), length, None);
        }
        Ok(())
    }

    /// Adds a message to the endpoint's open bundle, if it has one with room.
    #[inline(always)]
    fn try_append(&mut self, id: EndpointId, handler: u8, payload: &(impl Payload + ?Sized)) -> bool {
        let Some(bundle) = &mut self.bundle else { return false };
        if self.scheduler.turn() != id || !bundle.has_room_for(payload.length()) {
            return false;
        }
        let endpoint = &mut self.endpoints[id];
        if endpoint.would_overtake() {
            return false;
        }
        endpoint.spend();
        bundle.append(self.buffers.bytes(bundle.reservation().buffer, 0), handler, payload);
        true
    }

    /// Posts an admitted message that fits its entry, on an accepted connection.
    #[inline(always)]
    fn send_inline(
        &mut self,
        io: &mut Shared<N>,
        endpoint: EndpointId,
        id: u8,
        payload: &(impl Payload + ?Sized),
        doorbell: Doorbell,
    ) {
        let (slot, entry, destination, header) = self.start_packet(io, endpoint, NO_BUFFER);
        let built = entry.set_inline_send(destination, header.with(Kind::Message, id).0, payload);
        built.expect("the inline size is within the entry's");
        io.post_kept(slot, Tally::inline(Cargo::Message, payload.length()), doorbell);
    }

    /// Refuses a message that is too long for the endpoint's connection.
    #[inline(always)]
    fn check_length(&self, id: EndpointId, length: usize) -> Result<&Connection<N>, Refusal> {
        let connection = &self.connections[self.endpoints[id].connection()];
        let limit = connection.max_message();
        if length <= limit.into() { Ok(connection) } else { Err(Refusal::TooLong(limit)) }
    }

    #[inline(always)]
    pub fn reserve_message(&mut self, io: &mut Shared<N>, id: EndpointId) -> Result<Reservation, Refusal> {
        self.admit(io, id, Need::PACKET)?;
        let (buffer, endpoint) = (self.buffers.take(), &self.endpoints[id]);
        let (connection, doorbell) = (endpoint.connection(), endpoint.doorbell());
        let (slot, _, _, header) = self.start_packet(io, id, buffer);
        Ok(Reservation { slot, buffer, connection, header, doorbell })
    }

    #[inline(always)]
    pub fn commit_message(
        &mut self,
        io: &mut Shared<N>,
        reservation: Reservation,
        id: u8,
        length: usize,
    ) -> Result<(), Refusal> {
        let limit = self.connections[reservation.connection].max_message();
        if length > usize::from(limit) {
            self.commit_cold(io, reservation, Kind::Noop, 0);
            return Err(Refusal::TooLong(limit));
        }
        self.commit(io, reservation, reservation.header.with(Kind::Message, id), length, None);
        Ok(())
    }

    #[inline(always)]
    pub fn send_zero_copy(
        &mut self,
        io: &mut Shared<N>,
        endpoint: EndpointId,
        id: u8,
        prefix: &[u8],
        data: sq::Buffer,
        completion: Option<Token>,
    ) -> Result<(), Refusal> {
        self.check_length(endpoint, prefix.len() + data.length as usize)?;
        let reservation = self.reserve_message(io, endpoint)?;
        prefix.copy_to(self.reserved_bytes(reservation));
        let (request, _) = io.slots.get(reservation.slot).expect("a reservation holds its slot");
        (request.completion, request.zero_copy) = (completion, true);
        self.commit(io, reservation, reservation.header.with(Kind::Message, id), prefix.len(), Some(data));
        Ok(())
    }

    pub fn send_noop(
        &mut self,
        io: &mut Shared<N>,
        id: EndpointId,
        completion: Option<Token>,
    ) -> Result<(), Refusal> {
        self.admit(io, id, Need::NOOP)?;
        let endpoint = &mut self.endpoints[id];
        let (header, track) = self.connections[endpoint.connection()].window().number();
        let (request, doorbell) = (endpoint.start(id, track), endpoint.doorbell());
        self.post_empty(io, Request { completion, ..request }, header.with(Kind::Noop, 0), doorbell);
        Ok(())
    }

    pub fn check(
        &mut self,
        io: &mut Shared<N>,
        id: EndpointId,
        completion: Option<Token>,
    ) -> Result<Flushed, Refusal> {
        let endpoint = &self.endpoints[id];
        endpoint.status().map_err(Refusal::Failed)?;
        if completion.is_some() {
            return self.send_noop(io, id, completion).map(|()| Flushed::InProgress);
        }
        let connection = endpoint.connection();
        if !endpoint.has_operations() && self.send_noop(io, id, None).is_err() {
            self.ping(io, connection);
        }
        Ok(Flushed::Done)
    }

    /// Whoever keeps peers alive with messages stops at the first endpoint that refuses one, and so
    /// would miss the death of the others. A refusal therefore pings them all.
    #[inline(always)]
    pub fn reserve_keepalive(&mut self, io: &mut Shared<N>, id: EndpointId) -> Result<Reservation, Refusal> {
        self.reserve_message(io, id).inspect_err(|_| self.check_all(io))
    }
}
