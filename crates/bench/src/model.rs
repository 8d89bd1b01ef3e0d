//! The model of a NIC: when each request arrives and completes. It moves no data.
//!
//! A queue pair starts entries at a fixed rate. A payload that is not inline is fetched first. It then
//! takes its turn on the sender's link, travels for one trip, and takes its turn on the receiver's
//! link. A send or write completes one trip after it arrives. A read travels to the target, and its
//! payload comes back the same way. Every queue pair has a link of its own, as if it were a host.

use std::{cmp::Reverse, collections::BinaryHeap};

/// Picoseconds.
pub type Time = u64;
pub const NANOSECOND: Time = 1000;
/// The time that the NIC takes to fetch a payload from host memory.
const FETCH: Time = 500 * NANOSECOND;

/// The figures that the model takes as given.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Assumptions {
    /// The time from one host to another.
    pub trip_us: f64,
    /// The rate at which a queue pair starts entries.
    pub entries_per_us: f64,
    pub gbps: u32,
}

impl Default for Assumptions {
    fn default() -> Self {
        Self { trip_us: 10.0, entries_per_us: 2.0, gbps: 100 }
    }
}

impl Assumptions {
    pub fn trip(&self) -> Time {
        (self.trip_us * 1e6) as Time
    }

    pub fn entry(&self) -> Time {
        (1e6 / self.entries_per_us) as Time
    }

    fn on_link(&self, bytes: usize) -> Time {
        bytes as Time * 8 * NANOSECOND / Time::from(self.gbps)
    }
}

/// A request, between hosts that are numbered from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Request {
    pub ticket: usize,
    pub from: usize,
    pub to: usize,
    pub is_read: bool,
    pub is_inline: bool,
    pub length: usize,
}

impl Request {
    /// The hosts that the payload leaves and reaches.
    fn path(&self) -> (usize, usize) {
        if self.is_read { (self.to, self.from) } else { (self.from, self.to) }
    }
}

/// What the hosts can see of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    /// The payload has landed. The caller then says whether it was [taken](Network::answer).
    Arrival,
    Completion,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Leaving,
    Landing,
    Seen(Event),
}

/// The times from which each part of a NIC is free.
#[derive(Clone, Copy, Default)]
struct Nic {
    queue: Time,
    /// When the last payload was ready. An inline one does not pass one that is being fetched.
    fetcher: Time,
    outbound: Time,
    inbound: Time,
}

pub struct Network {
    assumptions: Assumptions,
    nics: Vec<Nic>,
    /// By time, and then in the order in which they were added.
    agenda: BinaryHeap<Reverse<(Time, u64, Stage, Request)>>,
    added: u64,
}

impl Network {
    pub fn new(assumptions: Assumptions, hosts: usize) -> Self {
        Self { assumptions, nics: vec![Nic::default(); hosts], agenda: BinaryHeap::new(), added: 0 }
    }

    fn add(&mut self, time: Time, stage: Stage, request: Request) {
        self.added += 1;
        self.agenda.push(Reverse((time, self.added, stage, request)));
    }

    pub fn is_empty(&self) -> bool {
        self.agenda.is_empty()
    }

    /// Takes a request whose doorbell rang at `rung`.
    pub fn post(&mut self, rung: Time, request: Request) {
        let nic = &mut self.nics[request.from];
        let start = rung.max(nic.queue);
        nic.queue = start + self.assumptions.entry();
        let ready = if request.is_read {
            start + self.assumptions.trip() + FETCH
        } else {
            nic.fetcher = nic.fetcher.max(start + if request.is_inline { 0 } else { FETCH });
            nic.fetcher
        };
        self.add(ready, Stage::Leaving, request);
    }

    /// Goes on with a request that arrived at `time`. One that was not taken is sent again when the
    /// refusal has come back.
    pub fn answer(&mut self, time: Time, request: Request, taken: bool) {
        let back = if request.is_read { time } else { time + self.assumptions.trip() };
        self.add(back, if taken { Stage::Seen(Event::Completion) } else { Stage::Leaving }, request);
    }

    /// The next event, if it comes by `limit`.
    pub fn next(&mut self, limit: Time) -> Option<(Time, Event, Request)> {
        while self.agenda.peek().is_some_and(|Reverse((time, ..))| *time <= limit) {
            let Reverse((time, _, stage, request)) = self.agenda.pop()?;
            let ((source, sink), duration) = (request.path(), self.assumptions.on_link(request.length));
            let occupy = |free: &mut Time| {
                *free = time.max(*free) + duration;
                *free
            };
            match stage {
                Stage::Leaving => {
                    let first_byte = occupy(&mut self.nics[source].outbound) - duration;
                    self.add(first_byte + self.assumptions.trip(), Stage::Landing, request);
                }
                Stage::Landing => {
                    let last_byte = occupy(&mut self.nics[sink].inbound);
                    self.add(last_byte, Stage::Seen(Event::Arrival), request);
                }
                Stage::Seen(event) => return Some((time, event, request)),
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SEND: Request = Request { ticket: 0, from: 0, to: 1, is_read: false, is_inline: true, length: 0 };
    /// 10 µs on a link of 100 Gb/s.
    const LARGE: Request = Request { is_inline: false, length: 125_000, ..SEND };

    /// The nanoseconds of the last arrival and of the last completion.
    fn ends(assumptions: Assumptions, requests: &[Request], mut refusals: usize) -> [Time; 2] {
        let (mut network, mut last) = (Network::new(assumptions, 3), [0; 2]);
        requests.iter().for_each(|&request| network.post(0, request));
        while let Some((time, event, request)) = network.next(Time::MAX) {
            last[event as usize] = time / NANOSECOND;
            if event == Event::Arrival {
                network.answer(time, request, refusals == 0);
                refusals = refusals.saturating_sub(1);
            }
        }
        last
    }

    #[test]
    fn each_assumption_costs_what_it_says() {
        let usual = Assumptions::default();
        assert_eq!(ends(usual, &[SEND], 0), [10_000, 20_000]);
        assert_eq!(ends(usual, &[SEND], 1), [30_000, 40_000]);
        assert_eq!(ends(usual, &[SEND; 64], 0), [41_500, 51_500]);
        assert_eq!(ends(usual, &[LARGE], 0), [20_500, 30_500]);
        assert_eq!(ends(usual, &[Request { is_read: true, ..LARGE }], 0), [30_500, 30_500]);
        let fast = Assumptions { trip_us: 5.0, entries_per_us: 5.0, gbps: 400 };
        assert_eq!(ends(fast, &[SEND; 11], 0), [7_000, 12_000]);
        assert_eq!(ends(fast, &[LARGE; 2], 0), [10_500, 15_500]);
    }

    #[test]
    fn payloads_share_a_link_at_either_end_but_not_in_opposite_directions() {
        let usual = Assumptions::default();
        assert_eq!(ends(usual, &[LARGE, Request { to: 2, ..LARGE }], 0)[0], 30_500);
        assert_eq!(ends(usual, &[LARGE, Request { from: 2, ..LARGE }], 0)[0], 30_500);
        assert_eq!(ends(usual, &[LARGE, Request { from: 1, to: 0, ..LARGE }], 0)[0], 20_500);
    }
}
