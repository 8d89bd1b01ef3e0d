//! Plays a pattern's hosts on the model of a NIC, each on a clock of its own.
//!
//! The host whose clock is earliest takes the next turn, and sees only what has reached it by then.
//! Its clock advances by the measured time of that turn, or to the next event if it found nothing.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use efa_fabric::{Detained, Detention, Fabric, Operation, Station};
use srd_patterns::{Part, Pattern, Port, Role, UcpPort};
use ucx_client::{Buffer, ucp};

use super::{clock::HostClock, meter::Meter, subject::Subject};
use crate::{
    case::Case,
    model::{Event, NANOSECOND, Network, Request, Time},
    reply::Sample,
};

/// A host that keeps finding nothing polls after pauses that double from the first to the second,
/// so that its timers run. An event ends the pause at once.
const PAUSES: (Time, Time) = (250 * NANOSECOND, 1_000_000 * NANOSECOND);
/// A poll that reports nothing has still taken at least this many completions, if there were any.
const SILENT_COMPLETIONS: usize = 8;
/// A sample has about this many operations or bytes, and at least one lap.
const SAMPLE: (usize, usize) = (2048, 8 << 20);
const MOST_LAPS: usize = 32;

/// The leader, and then the peers.
fn roles(pattern: Pattern) -> impl Iterator<Item = Role> {
    [Role::Leader].into_iter().chain((0..pattern.peers).map(Role::Peer))
}

/// The NIC of a role.
fn nic(role: Role, case: &Case) -> usize {
    match role {
        Role::Leader => 0,
        Role::Peer(number) => 1 + number % (case.nics() - 1),
    }
}

struct Host<P> {
    port: P,
    part: Part,
    /// The end of its last turn, and the start of its next.
    free: Time,
    due: Time,
    /// The same time, as the host reads it.
    clock: HostClock,
    /// Its last pause, or 0 if it is busy.
    pause: Time,
    /// Completions that it may not have taken yet.
    unread: usize,
}

impl<P> Host<P> {
    fn notify(&mut self, time: Time) {
        self.due = self.due.min(time).max(self.free);
        (self.pause, self.unread) = (0, self.unread + 1);
    }

    fn rest(&mut self, worked: bool) {
        self.pause = if worked || self.unread > 0 { 0 } else { (2 * self.pause).clamp(PAUSES.0, PAUSES.1) };
        self.unread = if worked { self.unread } else { self.unread.saturating_sub(SILENT_COMPLETIONS) };
        self.due = self.free + self.pause;
    }
}

pub struct World<P> {
    pattern: Pattern,
    hosts: Vec<Host<P>>,
    numbers: HashMap<Station, usize>,
    network: Network,
    device: Detention,
    rung: Vec<Detained>,
    checks: u64,
}

impl World<UcpPort> {
    pub fn on_ucp(case: &Case) -> Result<Self> {
        let context = |nic| {
            let device = format!("efa_{nic}:1");
            ucp::Context::new(srd_patterns::FEATURES, &[("TLS", "srd"), ("NET_DEVICES", &device)])
        };
        let contexts = (0..case.nics()).map(context).collect::<Result<Vec<_>, _>>()?;
        let open = |nic: usize, memory: &Buffer| UcpPort::new(ucp::Worker::new(&contexts[nic])?, memory);
        Self::new(case, open, |port, other| port.connect(other.card()))
    }
}

impl<P: Port> World<P> {
    /// Opens a port for each host, with one queue pair, and connects the leader with each peer.
    pub fn new(
        case: &Case,
        mut open: impl FnMut(usize, &Buffer) -> Result<P>,
        connect: impl Fn(&mut P, &P) -> Result<()>,
    ) -> Result<Self> {
        let (pattern, mut hosts) = (case.pattern().context("the row has no pattern")?, Vec::new());
        for role in roles(pattern) {
            let memory = Buffer::new(pattern.memory(role));
            let (port, part) = (open(nic(role, case), &memory)?, Part::new(pattern, role, &memory));
            hosts.push(Host { port, part, free: 0, due: 0, clock: HostClock::new(), pause: 0, unread: 0 });
        }
        let (leader, peers) = hosts.split_at_mut(1);
        for peer in peers {
            connect(&mut leader[0].port, &peer.port)?;
            connect(&mut peer.port, &leader[0].port)?;
        }
        hosts.iter_mut().for_each(|host| host.clock = HostClock::new());
        let queue_pairs = Fabric::current()?.queue_pairs();
        ensure!(queue_pairs.len() == hosts.len(), "{} hosts have {queue_pairs:?}", hosts.len());
        Ok(Self {
            pattern,
            numbers: queue_pairs.iter().map(|qp| Station(qp.nic, qp.number)).zip(0..).collect(),
            network: Network::new(case.assumptions, hosts.len()),
            hosts,
            device: Detention::current()?,
            rung: Vec::new(),
            checks: 0,
        })
    }

    pub fn leader(&self) -> &P {
        &self.hosts[0].port
    }

    fn apply(&mut self, time: Time, event: Event, request: Request) {
        match event {
            Event::Arrival => {
                let taken = self.device.deliver(request.ticket);
                self.network.answer(time, request, taken);
                self.hosts[request.to].notify(time);
            }
            Event::Completion => {
                self.device.complete(request.ticket);
                self.hosts[request.from].notify(time);
            }
        }
    }

    /// Hands the model what a turn has rung, spread evenly over that turn. Returns how many.
    fn post(&mut self, start: Time, duration: Time) -> usize {
        self.device.detain(&mut self.rung);
        let count = self.rung.len();
        for (Detained { ticket, from, to, operation, inline, length }, place) in self.rung.drain(..).zip(1..)
        {
            let (from, to, is_read) = (self.numbers[&from], self.numbers[&to], operation == Operation::Read);
            let request = Request { ticket, from, to, is_read, is_inline: inline, length };
            self.network.post(start + duration * place / count as Time, request);
        }
        count
    }

    /// Applies the next event, or lets the next host take its turn.
    fn advance(&mut self, meter: &mut Meter) {
        let earliest = self.hosts.iter().zip(0..).map(|(host, number)| (host.due, number)).min();
        let (start, number): (Time, usize) = earliest.expect("there is a leader");
        if let Some((time, event, request)) = self.network.next(start) {
            return self.apply(time, event, request);
        }
        let (Host { port, part, clock, free, .. }, mut worked) = (&mut self.hosts[number], false);
        clock.pass(start / NANOSECOND - *free / NANOSECOND);
        let spent = meter.window_on(clock, || worked = part.turn(port)).max(1.0);
        *free = start + spent as Time * NANOSECOND;
        let entries = self.post(start, spent as Time * NANOSECOND);
        worked |= entries > 0;
        meter.sample += Sample { entries, busy: if worked { spent } else { 0.0 }, ..Sample::default() };
        self.hosts[number].rest(worked);
    }

    fn advance_until(&mut self, meter: &mut Meter, done: impl Fn(&Self) -> bool) {
        while !done(self) {
            self.advance(meter);
        }
    }

    /// Goes on until every host has finished and nothing is in flight.
    fn settle(&mut self, meter: &mut Meter) -> Result<()> {
        self.advance_until(meter, |world| {
            world.network.is_empty()
                && world.hosts.iter().all(|host| host.part.laps_left() == 0 && host.pause > 0)
        });
        self.hosts.iter().try_for_each(|host| host.port.health())
    }

    /// Lets every host start at the same time.
    fn begin(&mut self, begin: impl Fn(&mut Part)) {
        let now = self.hosts.iter().map(|host| host.free).max().unwrap_or(0);
        for host in &mut self.hosts {
            begin(&mut host.part);
            (host.due, host.pause) = (now, 0);
        }
    }
}

impl<P: Port> Subject for World<P> {
    /// The first lap is not timed: the hosts have not yet fallen into step.
    fn run(&mut self, meter: &mut Meter) -> Result<()> {
        let per_lap = self.pattern.messages();
        let laps = (SAMPLE.0.min(SAMPLE.1 / self.pattern.size) / per_lap).clamp(1, MOST_LAPS);
        self.begin(|part| part.begin(1 + laps));
        self.advance_until(meter, |world| world.hosts[0].part.laps_left() == laps);
        let start = self.hosts[0].free;
        meter.take();
        self.advance_until(meter, |world| world.hosts[0].part.laps_left() == 0);
        let cost = (self.hosts[0].free - start) as f64 / NANOSECOND as f64;
        let sample = Sample { messages: laps * per_lap, cost, ..meter.take() };
        self.settle(meter)?;
        meter.sample = sample;
        Ok(())
    }

    fn check(&mut self, meter: &mut Meter) -> Result<()> {
        self.checks += 1;
        let seed = self.checks;
        self.begin(|part| part.begin_check(seed));
        self.settle(meter)?;
        self.hosts.iter().try_for_each(|host| host.part.verify())
    }
}
