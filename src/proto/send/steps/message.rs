//! Active messages.

use efa_io::sq;
use efa_io::wqe::{Payload, Wqe};
use srd_counters::Cargo;

use super::packet::post_built;
use crate::proto::ids::{EndpointId, Token};
use crate::proto::nic::{Entry, Nic};
use crate::proto::pool::NO_BUFFER;
use crate::proto::request::Request;
use crate::proto::send::Sender;
use crate::proto::send::backlog::{Parked, Setback, Waiting};
use crate::proto::send::connection::{Connection, Phase};
use crate::proto::send::open::{Contents, OpenEntry, is_bundled};
use crate::proto::send::operation::{Flushed, Framed, Need, Refusal, Reservation};
use crate::proto::shared::{Doorbell, Shared, Tally};
use crate::proto::wire::{self, Header, Kind};

impl<N: Nic> Sender<N> {
    #[inline(always)]
    pub fn try_send_inline(
        &mut self,
        io: &mut Shared<N>,
        endpoint: EndpointId,
        id: u8,
        payload: &(impl Payload + ?Sized),
    ) -> bool {
        let admitted = self.pace.has_lead()
            && self.fits_inline(payload.length())
            && self.admits_at_once(io, endpoint, Need::NOOP);
        if admitted {
            self.pace.spend_lead();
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
        if self.pace.has_lead()
            && !self.fits_inline(length)
            && self.admits_at_once(io, endpoint, Need::PACKET)
            && self.check_length(endpoint, length).is_ok()
        {
            self.pace.spend_lead();
            // Copying first leaves nothing of the request to save across the call.
            let buffer = self.buffers.take();
            payload.copy_to(self.buffers.bytes(buffer, 0));
            let data = self.buffers.range(buffer, 0, length);
            let (slot, entry, to, header) = self.start_packet(io, endpoint, buffer);
            entry.set_send(to, header.with(Kind::Message, id).0, data, None);
            io.post_kept(slot, Tally::buffered(Cargo::Message, length), Doorbell::Now);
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
        let (accepted, limit) = (connection.phase() == Phase::Accepted, connection.max_message());
        if is_bundled(length, limit) && self.message_expects_company(io, endpoint, 0) {
            if self.try_join_message(endpoint, id, payload) {
                return Ok(());
            }
            self.seal_full(io, endpoint);
            let mut open =
                OpenEntry::new(self.reserve_packet(io, endpoint, Need::PACKET)?, limit, Contents::Messages);
            open.add_message(self.reserved_bytes(open.reservation()), id, payload);
            self.open(io, open);
        } else if accepted && self.fits_inline(length) {
            self.admit(io, endpoint, Need::NOOP)?;
            self.send_inline(io, endpoint, id, payload, self.endpoints[endpoint].doorbell());
        } else {
            let reservation = self.reserve_packet(io, endpoint, Need::PACKET)?;
            payload.copy_to(self.reserved_bytes(reservation));
            self.commit(io, reservation, reservation.header.with(Kind::Message, id), length, None);
        }
        Ok(())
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
    fn reserve_packet(
        &mut self,
        io: &mut Shared<N>,
        id: EndpointId,
        need: Need,
    ) -> Result<Reservation, Refusal> {
        self.admit(io, id, need)?;
        let (buffer, endpoint) = (self.buffers.take(), &self.endpoints[id]);
        let (connection, doorbell) = (endpoint.connection(), endpoint.doorbell());
        let (slot, _, _, header) = self.start_packet(io, id, buffer);
        Ok(Reservation { slot, buffer, connection, endpoint: id, header, doorbell })
    }

    #[inline(always)]
    pub fn reserve_message(&mut self, io: &mut Shared<N>, id: EndpointId) -> Result<Reservation, Refusal> {
        self.reserve_packet(io, id, Need::PACKET.joining())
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
        if length > limit.into() {
            self.commit_cold(io, reservation, Kind::Noop, 0, 0);
            return Err(Refusal::TooLong(limit));
        }
        if self.pace.has_lead() && self.open_entries.is_empty() && reservation.doorbell == Doorbell::Now {
            self.pace.spend_lead();
        } else if self.join_packed_message(io, reservation, id, length, limit) {
            return Ok(());
        }
        self.commit(io, reservation, reservation.header.with(Kind::Message, id), length, None);
        Ok(())
    }

    /// Moves a packed message into the open entry, or opens one with it. Returns whether it did.
    #[inline(never)]
    fn join_packed_message(
        &mut self,
        io: &mut Shared<N>,
        reservation: Reservation,
        id: u8,
        length: usize,
        limit: u16,
    ) -> bool {
        let Reservation { endpoint, connection, buffer, header, .. } = reservation;
        let is_last = self.connections[connection].window().is_last(header);
        let is_joining = self.pace.has_credit() && self.connections[connection].open_entry().is_some();
        if !(is_last
            && is_bundled(length, limit)
            && (is_joining || self.message_expects_company(io, endpoint, 1)))
        {
            self.seal(io, connection);
            return false;
        }
        if self.try_join_reserved(reservation, |open, buffers| {
            buffers.get(open.reservation().buffer).is_some() && {
                let (message, bundle) = buffers.pair(buffer, length, open.reservation().buffer);
                open.add_message(bundle, id, message)
            }
        }) {
            self.connections[connection].window().unnumber(header);
            self.unreserve(io, reservation.slot);
            return true;
        }
        self.seal_full(io, endpoint);
        if is_joining && !self.message_expects_company(io, endpoint, 1) {
            return false;
        }
        let mut open = OpenEntry::new(reservation, limit, Contents::Messages);
        open.adopt_message(self.reserved_bytes(reservation), id, length);
        self.open(io, open);
        true
    }

    #[inline(always)]
    pub fn send_zero_copy(
        &mut self,
        io: &mut Shared<N>,
        endpoint: EndpointId,
        id: u8,
        message: Framed<'_>,
        completion: Option<Token>,
    ) -> Result<(), Refusal> {
        let Framed { header, data, footer } = message;
        let (kind, front) = if footer.is_empty() {
            (Kind::Message, 0)
        } else {
            (Kind::Footed, wire::footer_len(footer.len()))
        };
        self.check_length(endpoint, front + header.len() + data.length as usize)?;
        let reservation = self.reserve_packet(io, endpoint, Need::PACKET)?;
        let buffer = self.reserved_bytes(reservation);
        header.copy_to(if footer.is_empty() { buffer } else { wire::emit_footer(buffer, footer) });
        self.commit_zero_copy(
            io,
            reservation,
            reservation.header.with(kind, id),
            front + header.len(),
            data,
            completion,
        );
        Ok(())
    }

    #[inline(always)]
    fn commit_zero_copy(
        &mut self,
        io: &mut Shared<N>,
        reservation: Reservation,
        header: Header,
        length: usize,
        data: sq::Buffer,
        completion: Option<Token>,
    ) {
        let (request, _) = io.slots.get(reservation.slot).expect("a reservation holds its slot");
        (request.completion, request.zero_copy) = (completion, true);
        io.slots.lend(reservation.slot, data.key);
        self.commit(io, reservation, header, length, Some(data));
    }

    pub fn send_split(
        &mut self,
        io: &mut Shared<N>,
        id: EndpointId,
        handler: u8,
        header: &[u8],
        pieces: &[sq::Buffer],
        completion: Option<Token>,
    ) -> Result<(), Refusal> {
        let length = |pieces: &[sq::Buffer]| pieces.iter().map(|piece| piece.length as usize).sum::<usize>();
        let connection = self.check_length(id, header.len() + length(pieces))?.id();
        self.admit(io, id, Need::SPLIT)?;
        // Admission looks at the window only for the first of the two.
        if self.connections[connection].window().is_at_end_of_half() {
            self.post_control(io, connection, Kind::Noop, Doorbell::Now);
        }
        let head = self.reserve_packet(io, id, Need::SPLIT)?;
        header.copy_to(self.reserved_bytes(head));
        self.commit_zero_copy(io, head, head.header.with(Kind::Head, 0), header.len(), pieces[0], None);

        let has_slot = self.has_slot_for(io, connection);
        let (connection, mut entry) = (&mut self.connections[connection], Entry::<N>::default());
        let (number, track) = connection.window().number();
        entry.set_send(
            connection.destination(),
            number.with(Kind::Tail, handler).0,
            pieces[1],
            pieces.get(2).copied(),
        );
        let packet =
            Waiting { entry, request: Request { zero_copy: true, ..self.endpoints[id].start(id, track) } };
        if has_slot {
            post_built(io, &packet, Cargo::Control, length(&pieces[1..]), head.doorbell);
        } else {
            let parked = Parked { packet, payload: Box::default() };
            connection.change_backlog(|backlog| backlog.park(io, &mut self.ledger, parked, Setback::Passing));
            connection.queue_chore(&mut io.agenda);
        }
        self.endpoints[id].complete_after_outstanding(&mut io.agenda, id, completion, Ok(()));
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
        let connection = self.endpoints[id].connection();
        self.note_use(io, connection);
        let endpoint = &self.endpoints[id];
        endpoint.status().map_err(Refusal::Failed)?;
        self.connections[connection].challenge(io);
        if completion.is_some() {
            return self.send_noop(io, id, completion).map(|()| Flushed::InProgress);
        }
        if !endpoint.has_operations() && self.send_noop(io, id, None).is_err() {
            self.ping(io, connection);
        }
        Ok(Flushed::Done)
    }

    /// Whoever keeps peers alive with messages stops at the first endpoint that refuses one, and so
    /// would miss the death of the others. A refusal therefore pings them all.
    #[inline(always)]
    pub fn reserve_keepalive(&mut self, io: &mut Shared<N>, id: EndpointId) -> Result<Reservation, Refusal> {
        let connection = &mut self.connections[self.endpoints[id].connection()];
        connection.unguard(id);
        connection.challenge(io);
        self.reserve_message(io, id).inspect_err(|_| self.check_all(io))
    }
}
