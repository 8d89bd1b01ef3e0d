//! One progress call. This is the only code that calls the host.

use efa_io::cq;
use zerocopy::transmute;

use super::agenda::{Event, Turns};
use super::fault::{Failure, Status};
use super::front::Core;
use super::ids::{StreamId, Token};
use super::nic::{Nic, Queue};
use super::recv::{Message, Packet, RxBuffer};
use super::send::{Completed, Dispatched, Fetched};
use super::wire::Kind;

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
    let limits = || host.core(|core| core.poll_limits);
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
        host.core(|core| {
            core.shared.counters.received.add(receives.into());
            core.receiver.replenish(&mut core.shared, receives as usize);
        });
    }
    sends + receives + if host.core(|core| core.shared.agenda.needs_attention()) { serve(host) } else { 0 }
}

#[inline(always)]
fn complete<H: Host>(host: &H, completion: cq::Entry) {
    let done = host.core(|core| {
        if completion.is_good_send() {
            core.sender.try_complete(&mut core.shared, completion.req_id)
        } else {
            None
        }
    });
    match done {
        Some(Some(token)) => host.complete(token, Ok(())),
        Some(None) => {}
        None => complete_in_full(host, completion.req_id, completion.status),
    }
}

#[inline(never)]
fn complete_in_full<H: Host>(host: &H, slot: u16, status: u8) {
    let Completed { fetched, token } = host.core(|core| core.route_completion(slot, status));
    if status != cq::status::OK {
        report_failures(host);
    }
    if let Some(fetched) = fetched {
        host.unpack(fetched);
        host.core(|core| core.sender.release_fetched(fetched));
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
    if let Some(stream) = host.core(|core| core.route_packet(completion)) {
        drain(host, stream);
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
    let mut count = host.core(|core| if core.shared.agenda.has_timers() { core.run_timers() } else { 0 });
    // Callbacks can queue events without end, so those wait for the next call.
    for _ in 0..2 * host.core(|core| core.shared.agenda.events().len()) {
        match host.core(|core| core.sender.pop_event(&mut core.shared)) {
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
    let (dispatched, turns) = dispatch(host);
    host.core(|core| {
        core.receiver.replenish(&mut core.shared, 0);
        core.shared.agenda.settle(turns, core.shared.slots.free() > 0);
    });
    count + dispatched
}

/// Runs pending requests, which share doorbells. Returns how many turns got something done.
fn dispatch<H: Host>(host: &H) -> (u32, Turns) {
    if !host.core(|core| core.sender.has_runnable()) {
        return (0, Turns::Finished);
    }
    // A turn need not use a slot, so the turns are counted too.
    let (mut useful, mut futile) = (0, 0);
    let (max_useful, max_futile) =
        host.core(|core| (2 * core.shared.slots.depth() as u32, core.sender.backlogged()));
    let mut turns = Turns::Unfinished;
    while useful < max_useful && futile < max_futile.max(1) {
        let Some(mut request) = host.core(|core| core.sender.begin_turn(&mut core.shared)) else {
            turns =
                if host.core(|core| core.sender.has_runnable()) { Turns::Blocked } else { Turns::Finished };
            break;
        };
        while let answer = host.dispatch(request)
            && let Some(next) = host.core(|core| core.sender.continue_turn(&mut core.shared, request, answer))
        {
            request = next;
        }
        if host.core(|core| core.sender.end_turn(&mut core.shared)) {
            useful += 1;
        } else {
            futile += 1;
        }
    }
    host.core(|core| core.shared.ring());
    (useful, turns)
}
