//! The one loop that drives every column of a row of host time.

use anyhow::Result;

use super::{
    meter::Meter,
    payload::{Payload, Piece},
    subject::Subject,
};
use crate::case::Case;

/// A sender and a receiver on two NICs. A failed operation panics.
pub trait Link {
    /// Starts every message of a burst, with the receives that they need.
    fn post(&mut self, burst: &'static [Piece]);
    /// Polls once, and returns the number of events.
    fn poll_sender(&mut self) -> usize;
    fn poll_receiver(&mut self) -> usize;
    /// Operations whose end the sender will be told of, and has not been.
    fn sending(&self) -> usize;
    /// Whether the receiver awaits a message.
    fn receiving(&self) -> bool;
    /// Whether an operation has failed without a panic.
    fn has_failed(&self) -> bool {
        false
    }
}

#[inline(always)]
fn has_ended(link: &impl Link) -> bool {
    !link.receiving() && link.sending() == 0
}

/// Polls both sides until they are idle. Returns whether the burst has ended.
#[inline(always)]
fn drain(link: &mut impl Link) -> bool {
    while link.poll_receiver() + link.poll_sender() > 0 {}
    has_ended(link)
}

/// Polls the receiver until it has its messages, and the sender until it has the completions of
/// the `entries` just done, so that no column pays for a needless empty poll. Returns as [`drain`].
#[inline(always)]
fn collect(link: &mut impl Link, entries: usize) -> bool {
    let mut reaped = 0;
    loop {
        let received = if link.receiving() { link.poll_receiver() } else { 0 };
        let sent = if reaped < entries || link.sending() > 0 { link.poll_sender() } else { 0 };
        reaped += sent;
        let ended = has_ended(link);
        if ended && reaped >= entries || received + sent == 0 {
            return ended;
        }
    }
}

/// Posts a burst. A program would then begin to wait, and its first poll sends the end of the burst.
#[inline(always)]
fn start(link: &mut impl Link, burst: &'static [Piece]) {
    link.post(burst);
    if burst.len() > 1 {
        link.poll_sender();
    }
}

/// Sends `count` bursts, each when the one before it has ended. A window holds the polls after
/// one step of the device and the posts before the next.
pub fn run_bursts(
    link: &mut impl Link,
    meter: &mut Meter,
    burst: &'static [Piece],
    count: usize,
    drains: bool,
) {
    let mut ended = 0;
    meter.window(|| start(link, burst));
    while ended < count {
        let entries = meter.step();
        meter.window(|| {
            // If the device had nothing to do, a handshake may be waiting on either side.
            let done = if drains || entries == 0 { drain(link) } else { collect(link, entries) };
            if done {
                ended += 1;
                if ended < count {
                    start(link, burst);
                }
            }
        });
    }
    meter.sample.messages += count * burst.len();
}

/// Finishes, untimed, whatever is left: handshakes, acknowledgements and their completions.
pub fn settle(link: &mut impl Link, meter: &mut Meter) {
    drain(link);
    while meter.step() > 0 {
        drain(link);
    }
    assert!(!link.has_failed(), "an operation failed");
}

/// Sends one burst of fresh, distinct messages, and compares every byte.
pub fn check(link: &mut impl Link, meter: &mut Meter, payload: &mut Payload) -> Result<()> {
    payload.renew();
    payload.inbox.keep.set(true);
    run_bursts(link, meter, payload.distinct, 1, false);
    settle(link, meter);
    payload.inbox.keep.set(false);
    payload.verify()
}

/// A link with the row's traffic.
pub struct Traffic<L> {
    pub case: Case,
    pub payload: Payload,
    pub link: L,
}

impl<L: Link> Subject for Traffic<L> {
    fn run(&mut self, meter: &mut Meter) -> Result<()> {
        run_bursts(&mut self.link, meter, self.payload.timed, self.case.bursts(), self.case.drain);
        settle(&mut self.link, meter);
        Ok(())
    }

    fn check(&mut self, meter: &mut Meter) -> Result<()> {
        check(&mut self.link, meter, &mut self.payload)
    }
}
