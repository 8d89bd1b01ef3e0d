//! One progress call. This is the only code that calls the host.

use efa_io::cq;
use zerocopy::transmute;

use super::agenda::Event;
use super::completion::Completed;
use super::fault::{Failure, Status};
use super::ids::StreamId;
use super::nic::{Nic, Queue};
use super::pending::Dispatched;
use super::recv::{Arrival, Message, Packet, RxBuffer};
use super::rma::Fetched;
use super::wire::{Kind, News};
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
    let limits = || host.core(|core| (core.settings.send_poll, core.settings.receive_poll));
    let (mut sends_left, mut receives_left) = limits();
    while let Some(completion) = host.core(|core| core.shared.nic.queue().poll()) {
        if completion.is_send() {
            complete(host, completion);
            sends_left -= 1;
            if sends_left == 0 {
                break;
            }
        } else {
            receive(host, completion);
            receives_left -= 1;
            if receives_left == 0 {
                break;
            }
        }
    }
    let (sends, receives) = (limits().0 - sends_left, limits().1 - receives_left);
    if receives > 0 {
        host.core(|core| core.receiver.replenish(&mut core.shared, receives as usize));
    }
    sends + receives + if host.core(|core| core.shared.agenda.needs_attention()) { serve(host) } else { 0 }
}

#[inline(always)]
fn complete<H: Host>(host: &H, completion: cq::Entry) {
    let done =
        host.core(|core| if completion.is_good_send() { core.try_complete(completion.req_id) } else { None });
    match done {
        Some(Some(token)) => host.complete(token, Ok(())),
        Some(None) => {}
        None => complete_in_full(host, completion.req_id, completion.status),
    }
}

#[inline(never)]
fn complete_in_full<H: Host>(host: &H, slot: u16, status: u8) {
    let Completed { fetched, token } = host.core(|core| core.handle_send_completion(slot, status));
    if status != cq::status::OK {
        report_failures(host);
    }
    if let Some(fetched) = fetched {
        host.unpack(fetched);
        host.core(|core| core.tx.release(fetched.buffer));
    }
    if let Some(token) = token {
        host.complete(token, Ok(()));
    }
}

#[cold]
fn report_failures<H: Host>(host: &H) {
    while let Some(failure) = host.core(Core::pop_failure) {
        host.fail(failure);
    }
}

#[inline(always)]
fn receive<H: Host>(host: &H, completion: cq::Entry) {
    match host.core(|core| core.receiver.try_receive(&completion)) {
        Some(message) => deliver_in_place(host, message, completion.req_id),
        None => {
            // As two words, it stays in registers.
            let [first, second] = transmute!(completion);
            receive_in_full(host, first, second);
        }
    }
}

#[inline(never)]
fn receive_in_full<H: Host>(host: &H, first: u64, second: u64) {
    let completion: cq::Entry = transmute!([first, second]);
    if let Some(message) = host.core(|core| core.receiver.try_receive_from_another(&completion)) {
        return deliver_in_place(host, message, completion.req_id);
    }
    match host.core(|core| core.receiver.receive(&mut core.shared, completion)) {
        Arrival::Nothing => {}
        Arrival::Ready(stream) => drain(host, stream),
        Arrival::News(News::Accepted { peer, conn_sn, generation }) => {
            host.core(|core| core.handle_accept(peer, conn_sn, generation))
        }
    }
}

#[inline(always)]
fn deliver_in_place<H: Host>(host: &H, message: Message, buffer: RxBuffer) {
    let kept = host.deliver(message);
    host.core(|core| core.receiver.finish_in_place(&mut core.shared, buffer, kept));
}

/// Delivers the packets of a stream that are now in order.
fn drain<H: Host>(host: &H, stream: StreamId) {
    while let Some(packet) = host.core(|core| core.receiver.pop_ready(&mut core.shared, stream)) {
        let kept = match packet.kind {
            Kind::Message => host.deliver(host.core(|core| core.receiver.whole_message(&packet))),
            Kind::Bundle => {
                deliver_parts(host, &packet);
                false
            }
            _ => false,
        };
        if !kept {
            host.core(|core| core.receiver.discard(&mut core.shared, &packet));
        }
    }
}

fn deliver_parts<H: Host>(host: &H, packet: &Packet) {
    let mut offset = 0;
    while let Some(message) = host.core(|core| core.receiver.next_part(&core.shared, packet, &mut offset)) {
        host.deliver(message);
    }
}

/// Does the work that no completion carries. Returns how much.
#[inline(never)]
fn serve<H: Host>(host: &H) -> u32 {
    let mut count = host.core(|core| if !core.shared.agenda.has_timers() { 0 } else { core.run_timers() });
    // Callbacks can queue events without end, so those wait for the next call.
    for _ in 0..2 * host.core(|core| core.shared.agenda.events().len()) {
        match host.core(Core::pop_event) {
            Some(Event::Complete(_, token, status)) => host.complete(token, status),
            Some(Event::Failed(failure)) => {
                host.fail(failure);
                report_failures(host);
            }
            Some(Event::Resume(stream)) => drain(host, stream),
            Some(Event::Invalidate(_)) | None => break,
        }
        count += 1;
    }
    if host.core(|core| core.shared.agenda.has_chores()) {
        count += host.core(Core::run_chores);
    }
    let (dispatched, unfinished) = dispatch(host);
    host.core(|core| {
        core.receiver.replenish(&mut core.shared, 0);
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
    host.core(|core| core.shared.ring());
    (useful, unfinished)
}
