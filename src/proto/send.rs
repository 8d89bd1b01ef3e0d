//! Active messages.

use efa_io::sq;
use efa_io::wqe::{Destination, Payload, Wqe};

use super::admission::{Need, Refusal};
use super::buffers::{NO_BUFFER, TxBuffer};
use super::endpoint::{EndpointId, Flags as EndpointFlags};
use super::flush::Flushed;
use super::nic::Nic;
use super::request::{Flags, Lane, Posted, Request, Reservation, Slot};
use super::wire::{self, Header, INTRODUCTION_LEN, Kind};
use super::{Core, Entry, Token};

/// The longest message that shares a packet with others.
const MAX_BUNDLED: usize = 1024 + 64;

/// A packet that short messages are added to while their endpoint has its turn.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bundle {
    reservation: Reservation,
    length: usize,
    capacity: usize,
}

impl<N: Nic> Core<N> {
    /// Sends a message inline, if nothing at all is in the way. The endpoint may be unknown.
    #[inline(always)]
    pub fn try_send_inline(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        payload: &(impl Payload + ?Sized),
    ) -> bool {
        let fits = self.fits_inline(payload.length());
        if fits && self.admits_at_once(endpoint, Need::NOOP) {
            self.send_inline(endpoint, id, payload, false);
            return true;
        }
        false
    }

    /// Sends a message, copying it before the call returns.
    #[inline(always)]
    pub fn send(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        payload: &(impl Payload + ?Sized),
    ) -> Result<(), Refusal> {
        let length = payload.length();
        if !self.fits_inline(length)
            && self.admits_at_once(endpoint, Need::PACKET)
            && length <= self.limit(endpoint)
        {
            // Copying first leaves nothing of the request to save across the call.
            let buffer = self.tx.take();
            payload.copy_to(self.tx.bytes(buffer, 0));
            let data = self.tx.range(buffer, 0, length);
            let (slot, entry, to, header) = self.start_message(endpoint, Flags::empty(), buffer);
            entry.set_send(to, header.with(Kind::Message, id).0, data, None);
            self.post_kept(slot, false, false);
            Ok(())
        } else if self.try_append(endpoint, id, payload) {
            Ok(())
        } else {
            self.send_in_full(endpoint, id, payload)
        }
    }

    #[inline(never)]
    fn send_in_full(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        payload: &(impl Payload + ?Sized),
    ) -> Result<(), Refusal> {
        let length = payload.length();
        let accepted = self.check_length(endpoint, length)?;
        let flags = self.endpoints[endpoint.index()].flags;
        let has_company = flags.contains(EndpointFlags::DISPATCHING | EndpointFlags::PENDING);
        let bundled =
            has_company && length <= MAX_BUNDLED && 2 * wire::part_len(length) <= self.limit(endpoint);
        if !bundled && accepted && self.fits_inline(length) {
            self.admit(endpoint, Need::NOOP)?;
            self.send_inline(endpoint, id, payload, flags.contains(EndpointFlags::DISPATCHING));
            return Ok(());
        }
        let reservation = self.reserve_message(endpoint)?;
        if bundled {
            let mut bundle = Bundle { reservation, length: 0, capacity: self.limit(endpoint) };
            bundle.append(self.tx.bytes(reservation.buffer, 0), id, payload);
            self.turn.as_mut().expect("the endpoint is dispatching").bundle = Some(bundle);
        } else {
            payload.copy_to(self.reserved_bytes(reservation));
            self.commit(reservation, reservation.header.with(Kind::Message, id), length, None);
        }
        Ok(())
    }

    /// Takes a packet number and a buffer for a message that the host packs.
    #[inline(always)]
    pub fn reserve_message(&mut self, id: EndpointId) -> Result<Reservation, Refusal> {
        self.admit(id, Need::PACKET)?;
        let (buffer, endpoint) = (self.tx.take(), &self.endpoints[id.index()]);
        let (connection, batched) = (endpoint.connection, endpoint.batches());
        let (slot, _, _, header) = self.start_message(id, Flags::empty(), buffer);
        Ok(Reservation { slot, buffer, connection, header, batched })
    }

    /// Gives an admitted message its number and its slot. Returns what its entry is built from.
    #[inline(always)]
    fn start_message(
        &mut self,
        id: EndpointId,
        flags: Flags,
        buffer: TxBuffer,
    ) -> (Slot, &mut Entry<N>, Destination, Header) {
        let endpoint = &mut self.endpoints[id.index()];
        let connection = &mut self.connections[endpoint.connection as usize];
        let request = endpoint.start(id, Lane::Even, flags);
        let (header, lane) = connection.number();
        let (slot, entry) = self.shared.slots.take(Request { lane, buffer, ..request });
        (slot, entry, connection.destination, header)
    }

    /// Sends the `length` bytes that the host has packed.
    #[inline(always)]
    pub fn commit_message(&mut self, reservation: Reservation, id: u8, length: usize) -> Result<(), Refusal> {
        let limit = self.connections[reservation.connection as usize].max_message;
        if length > usize::from(limit) {
            self.commit_cold(reservation, Kind::Noop, 0);
            return Err(Refusal::TooLong(limit));
        }
        self.commit(reservation, reservation.header.with(Kind::Message, id), length, None);
        Ok(())
    }

    /// Sends a copy of `prefix` followed by `data`, which only the device reads.
    #[inline(always)]
    pub fn send_zero_copy(
        &mut self,
        endpoint: EndpointId,
        id: u8,
        prefix: &[u8],
        data: sq::Buffer,
        completion: Option<Token>,
    ) -> Result<(), Refusal> {
        self.check_length(endpoint, prefix.len() + data.length as usize)?;
        let reservation = self.reserve_message(endpoint)?;
        prefix.copy_to(self.reserved_bytes(reservation));
        let request = self.shared.slots.get(reservation.slot).unwrap().0;
        (request.completion, request.flags) = (completion, Flags::ZERO_COPY);
        self.commit(reservation, reservation.header.with(Kind::Message, id), prefix.len(), Some(data));
        Ok(())
    }

    /// Sends a packet that only the peer's device notices, as an operation of the endpoint.
    pub fn send_noop(&mut self, id: EndpointId, completion: Option<Token>) -> Result<(), Refusal> {
        self.admit(id, Need::NOOP)?;
        let endpoint = &mut self.endpoints[id.index()];
        let (header, lane) = self.connections[endpoint.connection as usize].number();
        let (request, batched) = (endpoint.start(id, lane, Flags::empty()), endpoint.batches());
        self.post_empty(Request { completion, ..request }, header.with(Kind::Noop, 0), batched);
        Ok(())
    }

    /// Finds out whether the peer is there; if not, the endpoint fails. With no completion to fire,
    /// this is never short of resources.
    pub fn check(&mut self, id: EndpointId, completion: Option<Token>) -> Result<Flushed, Refusal> {
        let endpoint = &self.endpoints[id.index()];
        endpoint.status().map_err(Refusal::Failed)?;
        if completion.is_some() {
            return self.send_noop(id, completion).map(|()| Flushed::InProgress);
        }
        let connection = endpoint.connection;
        if endpoint.outstanding == 0 && self.send_noop(id, None).is_err() {
            self.ping(connection);
        }
        Ok(Flushed::Done)
    }

    #[inline(always)]
    pub(super) fn fits_inline(&self, length: usize) -> bool {
        length <= Entry::<N>::INLINE && length <= self.settings.inline_size
    }

    /// Most bytes in a message on the endpoint.
    #[inline(always)]
    fn limit(&self, id: EndpointId) -> usize {
        self.connections[self.endpoints[id.index()].connection as usize].max_message.into()
    }

    /// Refuses a message that is too long. Returns whether the peer has accepted the connection.
    #[inline(always)]
    fn check_length(&self, id: EndpointId, length: usize) -> Result<bool, Refusal> {
        let connection = &self.connections[self.endpoints[id.index()].connection as usize];
        if length > connection.max_message.into() {
            return Err(Refusal::TooLong(connection.max_message));
        }
        Ok(connection.next.generation() != 0)
    }

    /// Posts an admitted message that fits its entry, on an accepted connection.
    #[inline(always)]
    fn send_inline(&mut self, id: EndpointId, message: u8, payload: &(impl Payload + ?Sized), batched: bool) {
        let (slot, entry, destination, header) = self.start_message(id, Flags::INLINE, NO_BUFFER);
        let built = entry.set_inline_send(destination, header.with(Kind::Message, message).0, payload);
        built.expect("the inline size is within the entry's");
        self.post_kept(slot, true, batched);
    }

    /// Posts a reserved packet: `length` bytes of its buffer, then `data`.
    #[inline(always)]
    fn commit(&mut self, reservation: Reservation, header: Header, length: usize, data: Option<sq::Buffer>) {
        let Reservation { slot, buffer, connection, batched, .. } = reservation;
        let connection = &mut self.connections[connection as usize];
        let mut prefix = 0;
        if let Some(introduction) = connection.introduce(header, &self.settings.address.identity) {
            prefix = INTRODUCTION_LEN;
            introduction.emit().copy_to(self.tx.bytes(buffer, prefix));
        }
        let (to, length) = (connection.destination, prefix + length);
        let fits = data.is_none() && self.fits_inline(length);
        let (request, entry) = self.shared.slots.get(slot).unwrap();
        let inline =
            fits && entry.set_inline_send(to, header.0, &self.tx.bytes(buffer, prefix)[..length]).is_ok();
        match data {
            None if inline => request.flags.insert(Flags::INLINE),
            Some(data) if length == 0 => entry.set_send(to, header.0, data, None),
            _ => entry.set_send(to, header.0, self.tx.range(buffer, prefix, length), data),
        }
        if inline || length == 0 {
            self.tx.release(std::mem::replace(&mut request.buffer, NO_BUFFER));
        }
        self.post_kept(slot, inline, batched);
    }

    #[inline(never)]
    fn commit_cold(&mut self, reservation: Reservation, kind: Kind, length: usize) {
        self.commit(reservation, reservation.header.with(kind, 0), length, None);
    }

    /// Posts a numbered packet that has no payload.
    pub(super) fn post_empty(&mut self, request: Request, header: Header, batched: bool) {
        let mut packet = Posted { entry: Entry::<N>::default(), request };
        self.make_empty(&mut packet, header);
        self.post_packet(&packet, batched);
    }

    /// Turns a packet that names the host's memory into a `Noop`, which leaves no hole.
    pub(super) fn let_go_of_memory(&mut self, packet: &mut Posted<Entry<N>>) {
        if packet.request.flags.contains(Flags::ZERO_COPY) {
            packet.request.flags.remove(Flags::ZERO_COPY);
            self.tx.release(std::mem::replace(&mut packet.request.buffer, NO_BUFFER));
            self.make_empty(packet, Header(packet.entry.immediate()).with(Kind::Noop, 0));
        }
    }

    fn make_empty(&mut self, packet: &mut Posted<Entry<N>>, header: Header) {
        let connection = &mut self.connections[packet.request.connection as usize];
        let introduction = connection.introduce(header, &self.settings.address.identity).map(|it| it.emit());
        let payload = introduction.as_ref().map_or(&[][..], |bytes| bytes);
        packet
            .entry
            .set_inline_send(connection.destination, header.0, payload)
            .expect("an introduction fits any entry");
        packet.request.flags.insert(Flags::INLINE);
    }

    /// Adds a message to the endpoint's open bundle, if it has one with room.
    #[inline(always)]
    fn try_append(&mut self, endpoint: EndpointId, id: u8, payload: &(impl Payload + ?Sized)) -> bool {
        let Some(turn) = &mut self.turn else { return false };
        let Some(bundle) = &mut turn.bundle else { return false };
        let length = payload.length();
        if turn.endpoint != endpoint
            || length > MAX_BUNDLED
            || bundle.length + wire::part_len(length) > bundle.capacity
        {
            return false;
        }
        let flags = &mut self.endpoints[endpoint.index()].flags;
        if flags.would_overtake() {
            return false;
        }
        flags.spend();
        bundle.append(self.tx.bytes(bundle.reservation.buffer, 0), id, payload);
        true
    }

    /// Posts the open bundle, if there is one.
    #[inline(always)]
    pub(super) fn seal_bundle(&mut self) {
        if let Some(bundle) = self.turn.as_mut().and_then(|turn| turn.bundle.take()) {
            self.commit_cold(bundle.reservation, Kind::Bundle, bundle.length);
        }
    }

    /// Posts the open bundle if it is the endpoint's.
    pub(super) fn leave_bundle(&mut self, id: EndpointId) {
        if self.turn.as_ref().is_some_and(|turn| turn.endpoint == id) {
            self.seal_bundle();
        }
    }
}

impl Bundle {
    #[inline(always)]
    fn append(&mut self, bytes: &mut [u8], id: u8, payload: &(impl Payload + ?Sized)) {
        let start = self.length;
        self.length += wire::part_len(payload.length());
        payload.copy_to(wire::emit_part(&mut bytes[start..self.length], id, payload.length()));
    }
}
