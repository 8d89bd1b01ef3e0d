//! Builds and posts the entries of packets and of copied puts.

use efa_io::sq;
use efa_io::wqe::{Data, Destination, Payload, Rdma, Remote, Wqe};
use srd_counters::Cargo;

use crate::proto::ids::EndpointId;
use crate::proto::nic::{Entry, Nic};
use crate::proto::pool::NO_BUFFER;
use crate::proto::request::{Request, Track};
use crate::proto::send::Sender;
use crate::proto::send::backlog::{Parked, Waiting};
use crate::proto::send::buffers::TxBuffer;
use crate::proto::send::operation::Reservation;
use crate::proto::shared::{Doorbell, Shared, Tally};
use crate::proto::slots::Slot;
use crate::proto::wire::{Header, INTRODUCTION_LEN, Kind};

impl<N: Nic> Sender<N> {
    #[inline(always)]
    pub(super) fn fits_inline(&self, length: usize) -> bool {
        length <= Entry::<N>::INLINE && length <= self.settings.inline_size
    }

    /// Gives an admitted packet its number and its slot. Returns what its entry is built from.
    #[inline(always)]
    pub(super) fn start_packet<'a>(
        &mut self,
        io: &'a mut Shared<N>,
        id: EndpointId,
        buffer: TxBuffer,
    ) -> (Slot, &'a mut Entry<N>, Destination, Header) {
        let endpoint = &mut self.endpoints[id];
        let connection = &mut self.connections[endpoint.connection()];
        let request = endpoint.start(id, Track::Even);
        let (header, track) = connection.window().number();
        let (slot, entry) = io.slots.take(Request { track, buffer, ..request });
        (slot, entry, connection.destination(), header)
    }

    /// Where the host packs the data of `reservation`.
    #[inline(always)]
    pub fn reserved_bytes(&mut self, reservation: Reservation) -> &mut [u8] {
        self.buffers.bytes(reservation.buffer, 0)
    }

    /// Posts a reserved packet: `length` bytes of its buffer, then `data`.
    #[inline(always)]
    pub(super) fn commit(
        &mut self,
        io: &mut Shared<N>,
        reservation: Reservation,
        header: Header,
        length: usize,
        data: Option<sq::Buffer>,
    ) {
        let Reservation { slot, buffer, connection, doorbell, .. } = reservation;
        let connection = &mut self.connections[connection];
        let bytes = length + data.map_or(0, |data| data.length as usize);
        let mut prefix = 0;
        if let Some(introduction) = connection.introduce(header) {
            prefix = INTRODUCTION_LEN;
            introduction.emit().copy_to(self.buffers.bytes(buffer, prefix));
        }
        let (to, length) = (connection.destination(), prefix + length);
        let fits = data.is_none() && self.fits_inline(length);
        let (request, entry) = io.slots.get(slot).expect("a reservation holds its slot");
        let inline = fits
            && entry.set_inline_send(to, header.0, &self.buffers.bytes(buffer, prefix)[..length]).is_ok();
        match data {
            None if inline => {}
            Some(data) if length == 0 => entry.set_send(to, header.0, data, None),
            _ => entry.set_send(to, header.0, self.buffers.range(buffer, prefix, length), data),
        }
        if inline || length == 0 {
            self.buffers.release(std::mem::replace(&mut request.buffer, NO_BUFFER));
        }
        io.post_kept(slot, Tally { cargo: Cargo::Message, inline, bytes }, doorbell);
    }

    #[inline(never)]
    pub(super) fn commit_cold(
        &mut self,
        io: &mut Shared<N>,
        reservation: Reservation,
        kind: Kind,
        id: u8,
        length: usize,
    ) {
        self.commit(io, reservation, reservation.header.with(kind, id), length, None);
    }

    #[inline(always)]
    pub(super) fn writes_inline(&self, length: usize) -> bool {
        Entry::<N>::INLINE_WRITE && length > 0 && self.fits_inline(length)
    }

    /// Posts a reserved put of `length` bytes of its buffer.
    #[inline(always)]
    pub(super) fn post_put(
        &mut self,
        io: &mut Shared<N>,
        reservation: Reservation,
        remote: Remote,
        length: usize,
    ) {
        let Reservation { slot, buffer, connection, doorbell, .. } = reservation;
        let (to, mut entry) = (self.connections[connection].destination(), Entry::<N>::default());
        let inline = self.writes_inline(length)
            && entry.set_inline_write(to, remote, &self.buffers.bytes(buffer, 0)[..length]).is_ok();
        if !inline {
            entry.set_rdma(to, Rdma::Write, remote, self.buffers.range(buffer, 0, length));
        }
        io.post(&entry, slot, Tally { cargo: Cargo::Put, inline, bytes: length }, doorbell);
    }

    /// Posts a numbered packet that has no payload.
    pub(super) fn post_empty(
        &mut self,
        io: &mut Shared<N>,
        request: Request,
        header: Header,
        doorbell: Doorbell,
    ) {
        let entry = self.empty_entry(&request, header);
        post_built(io, &Waiting { entry, request }, Cargo::Control, 0, doorbell);
    }

    /// Takes a packet out of its send buffer, if it has one.
    pub(super) fn copy_out(&mut self, mut packet: Waiting<Entry<N>>) -> Parked<Entry<N>> {
        let buffer = std::mem::replace(&mut packet.request.buffer, NO_BUFFER);
        let payload = match packet.entry.decode().2 {
            Data::Buffers(&[first, ..]) if buffer != NO_BUFFER => self.buffers.named(buffer, first).into(),
            _ => Box::default(),
        };
        self.buffers.release(buffer);
        Parked { packet, payload }
    }

    /// Puts it back into one, which is free.
    pub(super) fn copy_in(&mut self, Parked { mut packet, payload }: Parked<Entry<N>>) -> Waiting<Entry<N>> {
        if let (to, _, Data::Buffers([_, rest @ ..])) = packet.entry.decode()
            && !payload.is_empty()
        {
            let (buffer, second) = (self.buffers.take(), rest.first().copied());
            payload.copy_to(self.buffers.bytes(buffer, 0));
            packet.entry.set_send(
                to,
                packet.entry.immediate(),
                self.buffers.range(buffer, 0, payload.len()),
                second,
            );
            packet.request.buffer = buffer;
        }
        packet
    }

    /// A `Noop` in place of a packet that names the host's memory, so that no hole is left.
    pub(super) fn without_memory(&mut self, packet: Waiting<Entry<N>>) -> Parked<Entry<N>> {
        let request = Request { zero_copy: false, ..packet.request };
        let entry = self.empty_entry(&request, Header(packet.entry.immediate()).with(Kind::Noop, 0));
        Parked { packet: Waiting { entry, request }, payload: Box::default() }
    }

    fn empty_entry(&mut self, request: &Request, header: Header) -> Entry<N> {
        let connection = &mut self.connections[request.connection];
        let introduction = connection.introduce(header).map(|it| it.emit());
        let (mut entry, payload) =
            (Entry::<N>::default(), introduction.as_ref().map_or(&[][..], |bytes| bytes));
        entry
            .set_inline_send(connection.destination(), header.0, payload)
            .expect("an introduction fits any entry");
        entry
    }
}

/// Gives a built entry a slot, and posts it.
pub(super) fn post_built<N: Nic>(
    io: &mut Shared<N>,
    built: &Waiting<Entry<N>>,
    cargo: Cargo,
    bytes: usize,
    doorbell: Doorbell,
) {
    let (slot, kept) = io.slots.take(built.request);
    *kept = built.entry;
    built.lent_key().into_iter().for_each(|key| io.slots.lend(slot, key));
    let inline = matches!(built.entry.decode().2, Data::Inline(_));
    io.post(&built.entry, slot, Tally { cargo, inline, bytes }, doorbell);
}

#[inline(always)]
pub(super) fn cargo(direction: Rdma) -> Cargo {
    if direction == Rdma::Read { Cargo::Get } else { Cargo::Put }
}
