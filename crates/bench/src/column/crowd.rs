//! One interface among many distinct peers. Only its own time and memory are counted.

use std::{cell::Cell, rc::Rc};

use anyhow::{Result, ensure};
use efa_fabric::{Detention, Fabric, NicId};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use ucx_client::{
    Status,
    uct::{Ep, Iface, IfaceParams, Worker},
};

use super::{
    heap::heap,
    meter::Meter,
    subject::Subject,
    uct::{AM_ID, devices},
};
use crate::case::{Case, Column, Direction};

/// A sample has at least this many messages, and one for each peer.
const MESSAGES: usize = 4000;

/// Thousands of peers fit in one process only with short queues and few descriptors.
fn small_queues(column: Column) -> IfaceParams {
    let mut settings =
        vec![("SRD_TX_QUEUE_LEN", "16"), ("SRD_RX_QUEUE_LEN", "16"), ("SRD_TX_BUFS_GROW", "16")];
    settings.push(if column.is_plugin() { ("SRD_BACKGROUND", "n") } else { ("SRD_RX_BUFS_GROW", "32") });
    IfaceParams::with(&settings)
}

/// What each message holds: its peer's number, and how many went between them before it.
fn header(peer: usize, count: u32) -> u64 {
    (peer as u64) << 32 | u64::from(count)
}

/// The messages that have arrived.
struct Tally {
    by_peer: Vec<Cell<u32>>,
    total: Cell<usize>,
}

impl Tally {
    fn listen(self: &Rc<Self>, iface: &Iface) {
        let tally = self.clone();
        iface.on_am(AM_ID, move |message| {
            let found = u64::from_ne_bytes(message.data().try_into().expect("a message has 8 bytes"));
            let (peer, total) = ((found >> 32) as usize, &tally.total);
            let count = &tally.by_peer[peer];
            assert!(found == header(peer, count.get()), "a message is wrong or out of order");
            count.set(count.get() + 1);
            total.set(total.get() + 1);
        });
    }
}

struct Peer {
    iface: Iface,
    /// From the sender to the receiver, once they have met.
    ep: Option<Ep>,
    sent: u32,
}

pub struct Crowd {
    direction: Direction,
    burst: usize,
    device: Detention,
    hub: Iface,
    peers: Vec<Peer>,
    next: usize,
    tally: Rc<Tally>,
    bytes_per_peer: f64,
}

/// Runs the hub's share of the work.
trait Account {
    fn charge(&mut self, meter: &mut Meter, work: impl FnMut());
}

struct HostTime;

impl Account for HostTime {
    #[inline(always)]
    fn charge(&mut self, meter: &mut Meter, work: impl FnMut()) {
        meter.window(work);
    }
}

struct HeapGrowth(isize);

impl Account for HeapGrowth {
    fn charge(&mut self, _: &mut Meter, mut work: impl FnMut()) {
        let before = heap();
        work();
        self.0 += heap() as isize - before as isize;
    }
}

/// Carries out what has been rung. The device's usual step would also look at every completion queue,
/// which with thousands of them empties the caches.
fn step(device: Detention, meter: &mut Meter) -> usize {
    let mut rung = Vec::new();
    device.detain(&mut rung);
    for request in &rung {
        assert!(device.deliver(request.ticket), "a peer has no receive posted");
        device.complete(request.ticket);
    }
    meter.count_step(rung.len());
    rung.len()
}

fn send(peers: &mut [Peer], numbers: &[usize]) {
    for &number in numbers {
        let Peer { ep, sent, .. } = &mut peers[number];
        let ep = ep.as_ref().expect("the two have met");
        assert_eq!(ep.am_short(AM_ID, header(number, *sent), &[]), Status::OK);
        *sent += 1;
    }
}

impl Crowd {
    pub fn open(direction: Direction, case: &Case, column: Column, meter: &mut Meter) -> Result<Self> {
        let files = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files })?;
        let (devices, worker, params) = (devices()?, Worker::new()?, small_queues(column));
        let hub = Iface::open(&Worker::new()?, &devices[0], &IfaceParams::default())?;
        let tally = Rc::new(Tally { by_peer: vec![Cell::new(0); case.peers], total: Cell::new(0) });
        tally.listen(&hub);
        // A huge page for each of their pools would take many gigabytes.
        rustix::thread::disable_transparent_huge_pages(true)?;
        let mut peers = Vec::new();
        for device in devices[1..].iter().cycle().take(case.peers) {
            let iface = Iface::open(&worker, device, &params)?;
            tally.listen(&iface);
            peers.push(Peer { iface, ep: None, sent: 0 });
        }
        let mut crowd = Self {
            direction,
            burst: case.burst,
            device: Detention::current()?,
            hub,
            peers,
            next: 0,
            tally,
            bytes_per_peer: 0.0,
        };
        crowd.meet(meter)?;
        Ok(crowd)
    }

    /// Connects each peer, with one message, and notes what that adds to the hub's memory.
    fn meet(&mut self, meter: &mut Meter) -> Result<()> {
        let (fabric, mut growth, hub) = (Fabric::current()?, HeapGrowth(0), self.hub.clone());
        let pinned = || fabric.nic_counters(NicId::new(0, 0)).pinned_bytes as f64;
        let (before, count) = (pinned(), self.peers.len());
        for numbers in Vec::from_iter(0..count).chunks(self.burst) {
            for &number in numbers {
                let peer = &mut self.peers[number];
                if self.direction == Direction::Incast {
                    peer.ep = Some(peer.iface.connect(&hub.address())?);
                } else {
                    let address = peer.iface.address();
                    growth.charge(meter, || peer.ep = hub.connect(&address).ok());
                    ensure!(peer.ep.is_some(), "cannot connect to peer {number}");
                }
            }
            self.exchange(meter, &mut growth, numbers);
        }
        self.bytes_per_peer = (growth.0 as f64 + pinned() - before) / count as f64;
        Ok(())
    }

    /// One message between the hub and each of these peers, and whatever follows from it.
    fn exchange(&mut self, meter: &mut Meter, account: &mut impl Account, numbers: &[usize]) {
        let Self { hub, peers, tally, .. } = self;
        let due = tally.total.get() + numbers.len();
        match self.direction {
            Direction::FanOut => account.charge(meter, || send(peers, numbers)),
            Direction::Incast => send(peers, numbers),
        }
        while step(self.device, meter) > 0 || tally.total.get() < due {
            account.charge(meter, || while hub.progress() > 0 {});
            numbers.iter().for_each(|&number| while peers[number].iface.progress() > 0 {});
        }
    }
}

impl Subject for Crowd {
    fn run(&mut self, meter: &mut Meter) -> Result<()> {
        let count = self.peers.len();
        for _ in 0..MESSAGES.max(count).div_ceil(self.burst) {
            let numbers = Vec::from_iter((self.next..self.next + self.burst).map(|turn| turn % count));
            self.exchange(meter, &mut HostTime, &numbers);
            self.next += self.burst;
            meter.sample.messages += self.burst;
        }
        meter.sample.bytes_per_peer = self.bytes_per_peer;
        Ok(())
    }

    /// Every message is checked as it arrives.
    fn check(&mut self, meter: &mut Meter) -> Result<()> {
        self.run(meter)?;
        let mut counts = self.peers.iter().zip(&self.tally.by_peer);
        ensure!(counts.all(|(peer, arrived)| peer.sent == arrived.get()), "a message is missing");
        Ok(())
    }
}
