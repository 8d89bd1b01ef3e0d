//! The core as its host sees it. Each call goes straight to the half that it is for.

use std::collections::VecDeque;
use std::time::Duration;

use efa_io::sq;
use efa_io::wqe::{Payload, Rdma, Remote};
use srd_counters::Counters;

use super::address::Address;
use super::agenda::Agenda;
use super::atomic::Atomic;
use super::ids::{EndpointId, Token};
use super::keys::KeyView;
use super::nic::{Nic, Queue};
use super::recv::{Message, Receiver, RxBuffer};
use super::send::{Fetch, Fetched, Flushed, Framed, Refusal, Reservation, Sender, Transfer};
use super::settings::Settings;
use super::shared::Shared;
use super::slots::Slots;

/// The protocol state of one interface.
pub struct Core<N: Nic> {
    /// First, so that the queue pair goes before the address handles that its requests name.
    pub(super) shared: Shared<N>,
    pub(super) sender: Sender<N>,
    pub(super) receiver: Receiver<N>,
    /// Most send completions, and most packets, to take in one progress call.
    pub(super) poll_limits: (u32, u32),
}

/// Declares methods that pass their arguments on to one half.
macro_rules! forward {
    ($half:ident: $($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub fn $name(&mut self, $($argument: $type),*) $(-> $output)? {
            self.$half.$name(&mut self.shared, $($argument),*)
        }
    )*};
}

type Started<T = ()> = Result<T, Refusal>;

impl<N: Nic> Core<N> {
    /// Allocates the first buffers and fills the receive queue.
    pub fn new(mut nic: N, settings: Settings) -> Result<Self, N::Error> {
        // In this order the send buffers fit in what the receive buffers leave of a huge page.
        let (receiver, sender) = (Receiver::new(&mut nic, &settings)?, Sender::new(&mut nic, &settings)?);
        let slots = Slots::new(settings.send_depth);
        let shared = Shared {
            nic,
            slots,
            agenda: Agenda::default(),
            counters: Counters::default(),
            is_stopped: false,
        };
        Ok(Self { shared, sender, receiver, poll_limits: (settings.send_poll, settings.receive_poll) })
    }

    /// The device.
    #[inline(always)]
    pub fn nic(&mut self) -> &mut N {
        &mut self.shared.nic
    }

    /// The interface's counters.
    pub fn counters(&self) -> &Counters {
        &self.shared.counters
    }

    /// Lets another thread find out which of the host's keys are in use, while the core stays where it is.
    pub fn key_view(&self) -> KeyView {
        KeyView { slots: self.shared.slots.view(), waiting: self.sender.waiting_keys().clone() }
    }

    /// Whether a progress call has anything to look at.
    #[inline(always)]
    pub fn wants_progress(&mut self) -> bool {
        self.has_deferred_work() || self.shared.nic.queue().has_completion()
    }

    /// Whether anything but a completion can need a progress call.
    #[inline(always)]
    pub fn has_deferred_work(&self) -> bool {
        self.shared.agenda.needs_attention()
    }

    /// Whether a progress call has work now.
    pub fn is_ready(&mut self) -> bool {
        let Shared { agenda, nic, .. } = &mut self.shared;
        agenda.is_ready(|| nic.now()) || nic.queue().has_completion()
    }

    /// When progress is next needed even if nothing completes, on the NIC's clock.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.shared.agenda.next_deadline()
    }

    /// What the host gave when it created the endpoint.
    pub fn context(&self, id: EndpointId) -> usize {
        self.sender.context(id)
    }

    /// Whether operations come so fast that the next one may join an open entry.
    #[inline(always)]
    pub fn is_in_burst(&self) -> bool {
        self.sender.is_in_burst()
    }

    /// Adds a message to the endpoint's open entry, if nothing is in the way. The endpoint may be unknown.
    #[inline(always)]
    pub fn try_join_message(
        &mut self,
        id: EndpointId,
        handler: u8,
        payload: &(impl Payload + ?Sized),
    ) -> bool {
        self.sender.try_join_message(id, handler, payload)
    }

    /// The same for a put.
    #[inline(always)]
    pub fn try_join_put(&mut self, id: EndpointId, remote: Remote, data: &[u8]) -> bool {
        self.sender.try_join_put(id, remote, data)
    }

    /// Where the host packs the data of `reservation`.
    #[inline(always)]
    pub fn reserved_bytes(&mut self, reservation: Reservation) -> &mut [u8] {
        self.sender.reserved_bytes(reservation)
    }

    /// The data that the host is unpacking.
    pub fn fetched_bytes(&mut self, fetched: Fetched) -> &[u8] {
        self.sender.fetched_bytes(fetched)
    }

    /// The bytes of the message that is being delivered, aligned to at least 8.
    #[inline(always)]
    pub fn message_bytes(&mut self, message: &Message) -> &mut [u8] {
        self.receiver.message_bytes(message)
    }

    /// Whether a peer's atomic operation has come since the last call.
    pub fn take_had_atomic(&mut self) -> bool {
        self.receiver.take_had_atomic()
    }

    forward! { receiver:
        /// Takes back a buffer that the host has kept.
        fn release(buffer: RxBuffer);
        /// Probes every sender, to win back the address handles of those that are gone.
        fn probe_all();
    }

    forward! { sender:
        /// Creates an endpoint to `peer`, whose device `handle` stands for.
        fn create_endpoint(peer: &Address, handle: N::Handle, context: usize) -> EndpointId;
        /// Pings the endpoint's peer from now on, until the host sends a keepalive of its own.
        fn guard(id: EndpointId);
        /// Makes the endpoint fail in the next progress call.
        fn invalidate(id: EndpointId);

        /// Sends a message inline, if nothing at all is in the way. The endpoint may be unknown.
        fn try_send_inline(id: EndpointId, handler: u8, payload: &(impl Payload + ?Sized)) -> bool;
        /// Sends a message, copying it before the call returns.
        fn send(id: EndpointId, handler: u8, payload: &(impl Payload + ?Sized)) -> Started;
        /// Takes a packet number and a buffer for a message that the host packs.
        fn reserve_message(id: EndpointId) -> Started<Reservation>;
        /// The same for a message whose purpose is to find out whether the peer lives.
        fn reserve_keepalive(id: EndpointId) -> Started<Reservation>;
        /// Sends the `length` bytes that the host has packed.
        fn commit_message(reservation: Reservation, handler: u8, length: usize) -> Started;
        /// Sends a message whose middle only the device reads.
        fn send_zero_copy(id: EndpointId, handler: u8, message: Framed<'_>, done: Option<Token>) -> Started;
        /// Sends a copy of `header`, and then two or three pieces that only the device reads.
        fn send_split(id: EndpointId, handler: u8, header: &[u8], pieces: &[sq::Buffer], done: Option<Token>) -> Started;
        /// Sends a packet that only the peer's device notices, as an operation of the endpoint.
        fn send_noop(id: EndpointId, done: Option<Token>) -> Started;
        /// Finds out whether the peer is there; if not, the endpoint fails. With no completion to
        /// fire, this is never short of resources.
        fn check(id: EndpointId, done: Option<Token>) -> Started<Flushed>;

        /// Writes a few bytes inline, if nothing at all is in the way. The endpoint may be unknown.
        fn try_put_inline(id: EndpointId, remote: Remote, data: &[u8]) -> bool;
        /// Writes `data`, of at most a segment, copying it before the call returns.
        fn put(id: EndpointId, remote: Remote, data: &[u8]) -> Started;
        /// Whether a put to `remote` would be admitted, and most likely join earlier ones.
        fn continues_put(id: EndpointId, remote: Remote) -> bool;
        /// Takes a slot and a buffer for a write whose data the host packs.
        fn reserve_put(id: EndpointId) -> Started<Reservation>;
        /// Writes the `length` bytes that the host has packed.
        fn commit_put(reservation: Reservation, remote: Remote, length: usize) -> Started;
        /// Reads from one byte to a segment, for the host to unpack.
        fn fetch(id: EndpointId, remote: Remote, fetch: Fetch, done: Option<Token>) -> Started;
        /// Starts a transfer that is not empty.
        fn transfer(id: EndpointId, direction: Rdma, transfer: Transfer, done: Option<Token>) -> Started;
        /// Starts from 1 to [`super::MAX_SCATTER`] transfers, none empty, which share doorbells and
        /// one completion. Those that find no slot wait in the connection, and hold up no other peer.
        fn scatter(id: EndpointId, direction: Rdma, transfers: &[Transfer], done: Option<Token>) -> Started;

        /// Starts an atomic operation. The value from before goes to `result`, if there is one.
        fn atomic(id: EndpointId, atomic: &Atomic, result: Option<Token>, done: Option<Token>) -> Started;

        /// Says whether every operation, pending request and callback has run its course.
        fn flush_all() -> Flushed;
        /// Flushes an endpoint.
        fn flush(id: EndpointId, done: Option<Token>) -> Started<Flushed>;
        /// Cancels an endpoint's operations. It is done once the device has let go of their memory.
        fn cancel(id: EndpointId, done: Option<Token>) -> Flushed;
        /// Holds back the endpoint's later operations until its earlier ones, pending ones too, have
        /// completed.
        fn fence(id: EndpointId);
        /// Holds back all later operations until all that have started have completed, and until the
        /// pending ones of their own endpoint have.
        fn fence_all();

        /// Queues `request`, unless the operation that was refused would now start or fail.
        fn add_pending(id: EndpointId, request: Token) -> bool;
        /// Takes all pending requests off the endpoint, oldest first.
        fn take_pending(id: EndpointId) -> VecDeque<Token>;
    }
}
