//! A send queue: its ring, and the requests read from it that have not completed.

use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use efa_fabric::{
    CapturedEntry, Operation,
    wire::{Log, Rings, control, qp_state},
};
use efa_io::{cq::status, sq};
use zerocopy::{FromZeros, IntoBytes};

use super::{
    QueueSetup, Trap,
    entry::Entry,
    request::{Request, Sender},
    step::Step,
};

/// Picoseconds, in which the rate limit is exact enough.
fn picoseconds(time: Duration) -> u128 {
    time.as_nanos() * 1000
}

pub struct SendQueue {
    pub sender: Sender,
    /// Dropped before the rings, into which it points.
    trap: Option<Trap>,
    rings: Arc<Rings>,
    /// Entries read so far.
    position: usize,
    last_doorbell: u16,
    /// When the rate limit lets the next entry through.
    next_entry: u128,
    requests: Vec<Request>,
    /// Requests that are detained elsewhere, and have not completed.
    pub lent: usize,
}

impl SendQueue {
    pub fn new(setup: QueueSetup, rings: Arc<Rings>, trap: Option<Trap>, seed: u64) -> Self {
        Self {
            sender: Sender::new(setup, seed),
            trap,
            rings,
            position: 0,
            last_doorbell: 0,
            next_entry: 0,
            requests: Vec::new(),
            lent: 0,
        }
    }

    pub fn reset(&mut self) {
        (self.position, self.last_doorbell) = (0, 0);
        self.requests.clear();
    }

    /// Hands over the requests that have been read.
    pub fn lend(&mut self) -> impl Iterator<Item = Request> {
        self.lent += self.requests.len();
        self.requests.drain(..)
    }

    /// Whether it has requests, or receives to flush whenever they are posted.
    pub fn is_waiting(&self) -> bool {
        !self.requests.is_empty() || self.sender.state == qp_state::ERROR
    }

    pub fn uses_key(&self, key: u32) -> bool {
        self.requests.iter().any(|request| request.uses_key(key))
    }

    /// Flushes the requests that name a local key.
    pub fn flush_key(&mut self, key: u32) {
        self.requests.iter_mut().filter(|request| request.uses_key(key)).for_each(Request::flush);
    }

    /// Reads the entries that have been rung, as far as the rate limit allows in `time`.
    /// Returns whether some are left.
    pub fn fetch(&mut self, step: &mut Step<'_>, doorbell: u32, time: Range<Duration>) -> bool {
        self.sender.learn_state(step);
        if self.last_doorbell == self.position as u16 {
            self.next_entry = self.next_entry.max(picoseconds(time.start));
        }
        if doorbell != u32::from(self.last_doorbell) {
            self.hear(step, doorbell);
        }
        let config = &step.tables.shared.config;
        let rate = config.wqe_rate.filter(|_| !self.sender.is_stopped());
        let cost = rate.map(|rate| picoseconds(Duration::from_secs(1)) / u128::from(rate));
        let first = self.requests.len();
        while self.position as u16 != self.last_doorbell {
            if let Some(cost) = cost {
                if self.next_entry + cost > picoseconds(time.end) {
                    break;
                }
                self.next_entry += cost;
            }
            let request = self.read_entry(step);
            self.requests.push(request);
        }
        if config.reorder {
            self.sender.dice.shuffle(&mut self.requests[first..]);
        }
        step.activity.fetched += self.requests.len() - first;
        self.position as u16 != self.last_doorbell
    }

    /// Counts and checks a new value of the doorbell.
    fn hear(&mut self, step: &mut Step<'_>, doorbell: u32) {
        let QueueSetup { end, depth, entry_size, .. } = self.sender.setup;
        let shared = step.tables.shared;
        let mut rings = 1;
        if self.trap.is_some() {
            rings = self.rings.word(control::SQ_RINGS).swap(0, Relaxed);
            let batch = self.rings.word(control::SQ_LARGEST_STEP).swap(0, Relaxed) as usize;
            let profile = shared.profile(end.nic);
            let limit = profile.batch_limit(entry_size).min(depth - usize::from(profile.min_sq_depth > 0));
            if batch > limit {
                shared.violation(
                    end.nic,
                    end.qp,
                    format_args!("a batch of {batch} entries exceeds the limit of {limit}"),
                );
            }
        }
        step.tables.counters(end.nic).doorbells += u64::from(rings);
        if doorbell > u16::MAX.into() {
            shared.violation(
                end.nic,
                end.qp,
                format_args!("a reserved bit of the doorbell {doorbell:#x} is set"),
            );
        }
        self.last_doorbell = doorbell as u16;
        let unread = usize::from(self.last_doorbell.wrapping_sub(self.position as u16));
        let posted = unread + self.requests.len() + self.lent;
        if posted > depth {
            shared.violation(
                end.nic,
                end.qp,
                format_args!("{posted} requests are posted with {depth} credits"),
            );
            self.position += unread;
        }
    }

    fn read_entry(&mut self, step: &mut Step<'_>) -> Request {
        let setup = self.sender.setup;
        let (shared, end) = (step.tables.shared, setup.end);
        let mut entry = Entry::new_zeroed();
        let offset = setup.ring_offset + (self.position & (setup.depth - 1)) * setup.entry_size;
        self.rings.read(offset, &mut entry.as_mut_bytes()[..setup.entry_size]);
        let (number, phase) = (self.position, u8::from(self.position & setup.depth != 0));
        self.position += 1;

        let counters = step.tables.counters(end.nic);
        counters.wqes += 1;
        counters.inline_wqes += u64::from(entry.is_inline());
        counters.wide_wqes += u64::from(setup.entry_size == sq::WIDE_SIZE);
        counters.hinted_wqes += u64::from(entry.is_hinted());
        counters.datagrams += u64::from(setup.datagram);
        match entry.operation() {
            Operation::Send => counters.sends += 1,
            Operation::Read => counters.reads += 1,
            Operation::Write => counters.writes += 1,
        }
        let checked = match self.sender.state {
            qp_state::RTS | qp_state::SQE | qp_state::ERROR => {
                entry.check(phase, &setup, shared.profile(end.nic))
            }
            _ => Err((status::LOCAL_QP_ERROR, "the queue pair is not ready to send".into())),
        };
        let admitted = checked.and_then(|()| self.sender.admit(step, &entry, number));
        if step.tables.state.capture != 0 {
            let is_send = admitted.is_ok() && entry.operation() == Operation::Send;
            let length = if is_send { self.sender.gather(step, &entry).unwrap_or(0) } else { 0 };
            let (bytes, payload) =
                (entry.as_bytes()[..setup.entry_size].to_vec(), step.staging[..length].to_vec());
            shared.append_log(Log::Entries, &CapturedEntry { nic: end.nic, qp: end.qp, bytes, payload });
        }
        admitted.unwrap_or_else(|(status, rule)| {
            let bytes = &entry.as_bytes()[..setup.entry_size];
            let words: Vec<String> =
                bytes.chunks(8).map(|word| word.iter().map(|byte| format!("{byte:02x}")).collect()).collect();
            shared.violation(end.nic, end.qp, format_args!("entry {number}: {rule}: {}", words.join(" ")));
            Request::refused(&entry, status)
        })
    }

    /// Moves each request on. Returns whether some will move again without outside help.
    pub fn advance(&mut self, step: &mut Step<'_>) -> bool {
        self.sender.begin_step();
        if self.sender.state == qp_state::ERROR {
            step.peers.flush_receives(&mut step.tables, self.sender.setup.end);
        }
        let mut moving = false;
        self.requests.retain_mut(|request| {
            let outcome = self.sender.advance(step, request);
            moving |= outcome == Some(true);
            outcome.is_some()
        });
        moving
    }
}
