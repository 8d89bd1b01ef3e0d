//! One progress call. This is the only code that calls the host.

use efa_io::cq;

use super::completion::Completed;
use super::fault::{Failure, Status};
use super::nic::{Nic, Queue};
use super::pending::Dispatched;
use super::receive::{Arrival, Message, Packet};
use super::rma::Fetched;
use super::service::Event;
use super::stream::StreamRef;
use super::wire::Kind;
use super::{Core, Token};

/// The application of a [`Core`].
///
/// No callback runs inside [`Host::core`], so each may use the core freely. None may call
/// [`progress`].
pub trait Host {
    /// The device.
    type Nic: Nic;

    /// Lends the core for the length of `action`.
    fn core<T>(&self, action: impl FnOnce(&mut Core<Self::Nic>) -> T) -> T;

    /// Takes a message, whose bytes [`Core::message_bytes`] gives. Returns whether the host keeps
    /// the buffer that [`Message::loan`] offers.
    fn deliver(&self, message: Message) -> bool;

    /// Takes the data of a buffered read. [`Core::fetched_bytes`] gives it during the call.
    fn unpack(&self, fetched: Fetched);

    /// Ends an operation.
    fn complete(&self, completion: Token, status: Status);

    /// Runs a pending request.
    fn dispatch(&self, request: Token) -> Dispatched;

    /// Learns that an endpoint has failed.
    fn fail(&self, failure: Failure);
}

/// Polls the device and does all that is due. Returns 0 if nothing was.
#[inline(always)]
pub fn progress<H: Host>(host: &H) -> u32 {
    let (send_limit, receive_limit) = host.core(|core| (core.settings.send_poll, core.settings.receive_poll));
    let (mut sends, mut receives) = (0, 0);
    while let Some(completion) = host.core(|core| core.nic.queue().poll()) {
        if completion.is_send() {
            complete(host, completion);
            sends += 1;
            if sends == send_limit {
                break;
            }
        } else {
            receive(host, completion);
            receives += 1;
            if receives == receive_limit {
                break;
            }
        }
    }
    if receives > 0 {
        host.core(|core| core.rx.replenish(&mut core.nic));
    }
    sends + receives + if host.core(|core| core.attention) { serve(host) } else { 0 }
}

#[inline(always)]
fn complete<H: Host>(host: &H, completion: cq::Entry) {
    let token = match host.core(|core| core.handle_send_completion(completion)) {
        Completed::Operation(token) => token,
        Completed::Fetch(fetched, token) => {
            host.unpack(fetched);
            host.core(|core| core.tx.release(fetched.buffer));
            token
        }
    };
    if let Some(token) = token {
        host.complete(token, Ok(()));
    }
}

#[inline(always)]
fn receive<H: Host>(host: &H, completion: cq::Entry) {
    match host.core(|core| core.handle_receive(completion)) {
        Arrival::Message(message) => {
            if !host.deliver(message) {
                host.core(|core| core.rx.recycle(core.nic.queue(), completion.req_id));
            }
        }
        Arrival::Ready(stream) => drain(host, stream),
        Arrival::Nothing => {}
    }
}

/// Delivers the packets of a stream that are now in order.
#[inline(never)]
fn drain<H: Host>(host: &H, stream: StreamRef) {
    while let Some(packet) = host.core(|core| core.pop_ready(stream)) {
        let kept = match packet.kind {
            Kind::Message => host.deliver(host.core(|core| core.whole_message(&packet))),
            Kind::Bundle => {
                deliver_parts(host, &packet);
                false
            }
            _ => false,
        };
        if !kept {
            host.core(|core| core.discard(&packet));
        }
    }
}

fn deliver_parts<H: Host>(host: &H, packet: &Packet) {
    let mut offset = 0;
    while let Some(message) = host.core(|core| core.next_part(packet, &mut offset)) {
        host.deliver(message);
    }
}

/// Does the work that no completion carries. Returns how much.
#[inline(never)]
fn serve<H: Host>(host: &H) -> u32 {
    let mut count = host.core(Core::run_timers);
    // Callbacks can queue events without end, so those wait for the next call.
    for _ in 0..2 * host.core(|core| core.events.len()) {
        match host.core(Core::pop_event) {
            Some(Event::Complete(_, token, status)) => host.complete(token, status),
            Some(Event::Failed(failure)) => host.fail(failure),
            Some(Event::Resume(stream)) => drain(host, stream),
            Some(Event::Invalidate(_)) | None => break,
        }
        count += 1;
    }
    count += host.core(Core::run_chores);
    let (dispatched, unfinished) = dispatch(host);
    host.core(|core| {
        core.rx.replenish(&mut core.nic);
        core.settle(unfinished);
    });
    count + dispatched
}

/// Runs pending requests, which share doorbells. Returns how many turns got something done, and
/// whether more could run.
fn dispatch<H: Host>(host: &H) -> (u32, bool) {
    if host.core(|core| core.runnable.is_empty()) {
        return (0, false);
    }
    // A turn need not use a slot, so the turns are counted too.
    let (mut useful, mut futile) = (0, 0);
    let (max_useful, max_futile) =
        host.core(|core| (2 * u32::from(core.settings.send_depth), core.backlogged));
    let mut unfinished = true;
    while useful < max_useful && futile < max_futile.max(1) {
        let Some(mut request) = host.core(Core::begin_turn) else {
            unfinished = false;
            break;
        };
        while let answer = host.dispatch(request)
            && let Some(next) = host.core(|core| core.continue_turn(request, answer))
        {
            request = next;
        }
        if host.core(Core::end_turn) {
            useful += 1;
        } else {
            futile += 1;
        }
    }
    host.core(Core::ring);
    (useful, unfinished)
}
