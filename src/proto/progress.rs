//! One progress call, and the end of an endpoint. This is the only code that calls the host.

use std::time::Duration;

use efa_io::cq;
use zerocopy::transmute;

use super::agenda::Turns;
use super::fault::{Failure, Status};
use super::front::Core;
use super::ids::{EndpointId, StreamId, Token};
use super::nic::{Nic, Queue};
use super::recv::{Message, Packet, RxBuffer};
use super::send::{Call, Completed, Dispatched, Fetched, Prior};
use super::wire::Kind;

/// How long an endpoint that is being destroyed waits for packets that the device retries for ever.
const PATIENCE: Duration = Duration::from_secs(1);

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

    /// Takes each message of a bundle, which [`super::wire::parts`] finds in those bytes. Returns
    /// whether that got to their end.
    fn deliver_bundle(&self, bundle: Message) -> bool;

    /// Takes what an atomic operation has fetched.
    fn store(&self, prior: Prior);

    /// Lets the device and other threads run for a moment.
    fn pause(&self);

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
    host.core(|core| core.sender.note_progress());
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
    sends
        + receives
        + if host.core(|core| core.shared.agenda.needs_attention()) {
            attend(host, sends, receives)
        } else {
            0
        }
}

#[inline(always)]
fn complete<H: Host>(host: &H, completion: cq::Entry) {
    let done = host.core(|core| {
        if completion.is_good_send() {
            core.sender.try_complete::<false>(&mut core.shared, completion.req_id)
        } else {
            None
        }
    });
    match done {
        Some(Some(token)) => host.complete(token, Ok(())),
        Some(None) => {}
        None => complete_flushed(host, completion.req_id, completion.status),
    }
}

#[inline(never)]
fn complete_flushed<H: Host>(host: &H, slot: u16, status: u8) {
    let try_it = || host.core(|core| core.sender.try_complete::<true>(&mut core.shared, slot));
    match (status == cq::status::OK).then(try_it).flatten() {
        Some(Some(token)) => host.complete(token, Ok(())),
        Some(None) => {}
        None => complete_in_full(host, slot, status),
    }
}

#[inline(never)]
fn complete_in_full<H: Host>(host: &H, slot: u16, status: u8) {
    let Completed { fetched, token } = host.core(|core| core.route_completion(slot, status));
    if status != cq::status::OK {
        report_failures(host);
    }
    if let Some(fetched) = fetched {
        run(host, Call::Unpack(fetched));
    }
    if let Some(token) = token {
        host.complete(token, Ok(()));
    }
}

#[inline(always)]
fn run<H: Host>(host: &H, call: Call) {
    match call {
        Call::Complete(token, status) => host.complete(token, status),
        Call::Store(prior) => host.store(prior),
        Call::Unpack(fetched) => {
            host.unpack(fetched);
            host.core(|core| core.sender.release_fetched(fetched));
        }
        Call::Invalidate => {}
    }
}

/// Returns how many.
#[inline(always)]
fn report_failures<H: Host>(host: &H) -> u32 {
    let failures = std::iter::from_fn(|| host.core(|core| core.sender.pop_failure(&mut core.shared)));
    failures.map(|failure| host.fail(failure)).count() as u32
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
        deliver(host, packet);
    }
}

fn deliver<H: Host>(host: &H, mut packet: Packet) {
    let (kept, is_sound) = match host.core(|core| core.receiver.unwrap(&mut packet)) {
        Some(bundle) if packet.kind == Kind::Bundle => (false, host.deliver_bundle(bundle)),
        Some(message) => (host.deliver(message), true),
        None => (false, false),
    };
    host.core(|core| {
        core.shared.counters.dropped.add((!is_sound).into());
        if !kept {
            core.receiver.discard(&mut core.shared, &packet);
        }
    });
}

/// Does the work that no completion carries, after this many of each kind. Returns how much.
#[inline(never)]
fn attend<H: Host>(host: &H, sends: u32, receives: u32) -> u32 {
    // What the last burst has left goes first, since the peer may be waiting for it.
    let mut count = host.core(|core| core.sender.seal_for_wait(&mut core.shared));
    if host.core(|core| core.shared.agenda.wants_clock(sends + receives > 0)) {
        count += host.core(Core::run_timers);
    }
    if count > 0 || host.core(|core| core.shared.agenda.has_work()) {
        count + serve(host, receives)
    } else {
        0
    }
}

#[inline(never)]
fn serve<H: Host>(host: &H, receives: u32) -> u32 {
    let mut count = 0;
    if host.core(|core| core.shared.agenda.has_callbacks()) {
        count += run_calls(host);
    }
    if host.core(|core| core.receiver.has_inbox()) {
        // The packets of this call have joined it, so it shrinks however fast they come.
        let limit = host.core(|core| core.poll_limits.1).saturating_add(receives);
        let packets = std::iter::from_fn(|| host.core(|core| core.receiver.pop_inbox()));
        count += packets.take(limit as usize).map(|packet| deliver(host, packet)).count() as u32;
    }
    if host.core(|core| core.shared.agenda.has_chores()) {
        count += host.core(Core::run_chores);
    }
    let (dispatched, turns) = dispatch(host);
    host.core(|core| {
        let io = &mut core.shared;
        core.sender.seal_all(io);
        core.receiver.replenish(io, 0);
        io.agenda
            .settle(if core.receiver.has_inbox() { Turns::Unfinished } else { turns }, io.slots.free() > 0);
    });
    count + dispatched
}

/// Callbacks can queue calls without end, so some of those wait for the next progress call.
fn run_calls<H: Host>(host: &H) -> u32 {
    let mut count = report_failures(host);
    for _ in 0..2 * host.core(|core| core.shared.agenda.callers().len()) {
        if host.core(|core| core.shared.agenda.callers().is_empty()) {
            break;
        }
        if let Some(call) = host.core(|core| core.sender.pop_call(&mut core.shared)) {
            run(host, call);
        }
        count += 1 + report_failures(host);
    }
    count
}

/// Destroys an endpoint and forgets its pending requests. Messages that it has copied are still
/// delivered. Its other operations are cancelled, which takes until the device has let go of the
/// host's memory, since their completions cannot come later than this.
pub fn destroy_endpoint<H: Host>(host: &H, id: EndpointId) {
    host.core(|core| {
        core.sender.give_up(&mut core.shared, id);
        core.shared.ring();
    });
    let mut deadline = None;
    while host.core(|core| core.sender.has_operations(id)) {
        host.pause();
        host.core(|core| {
            core.step();
            let now = core.shared.nic.now();
            if now >= *deadline.get_or_insert(now + PATIENCE) {
                core.sender.give_up_packets(&mut core.shared, id);
            }
        });
    }
    host.core(|core| core.sender.remove_endpoint(&mut core.shared, id)).for_each(|call| run(host, call));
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
