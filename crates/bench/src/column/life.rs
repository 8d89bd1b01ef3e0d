//! What interfaces and endpoints cost to create and to keep.

use std::fs;

use anyhow::{Context, Result};
use efa_fabric::Fabric;
use rustix::mm::{Advice, madvise};
use ucx_client::{
    Status,
    uct::{Device, Ep, Iface, IfaceParams, Worker},
};

use super::{
    harness::{Link, check, run_bursts, settle},
    heap::heap,
    meter::Meter,
    payload::{Inbox, Payload, Piece},
    subject::Subject,
    uct::{AM_ID, Sides, devices},
};
use crate::{case::Life, reply::Sample};

const ENDPOINTS: usize = 10_000;
const IDLE_CALLS: usize = 10_000;

/// The real driver maps every page of a ring at once. The software device's are ordinary shared
/// memory, whose first touch would cost more than a whole first message.
fn populate_rings() -> Result<()> {
    for line in fs::read_to_string("/proc/self/maps")?.lines().filter(|line| line.contains("memfd:efa-sim")) {
        let [start, end, access] = line.split([' ', '-']).take(3).collect::<Vec<_>>()[..] else { continue };
        let (start, end) = (usize::from_str_radix(start, 16)?, usize::from_str_radix(end, 16)?);
        let advice = if access == "r" { Advice::LinuxPopulateRead } else { Advice::LinuxPopulateWrite };
        // SAFETY: populating a mapping changes none of its bytes.
        unsafe { madvise(start as *mut _, end - start, advice) }.context("cannot populate a ring")?;
    }
    Ok(())
}

/// Fresh interfaces, on which each message creates its own endpoint.
struct Newcomers {
    eps: Vec<Ep>,
    address: ucx_client::uct::Address,
    sides: Sides,
    inbox: &'static Inbox,
}

impl Newcomers {
    fn open(devices: &[Device], inbox: &'static Inbox) -> Result<Self> {
        let sides = Sides::open_on(devices)?;
        sides.deliver_to(inbox)?;
        populate_rings()?;
        Ok(Self { eps: Vec::with_capacity(ENDPOINTS + 1), address: sides.receiver.address(), sides, inbox })
    }

    fn connect(&mut self) -> &Ep {
        self.eps.push(self.sides.sender.connect(&self.address).expect("the peer is reachable"));
        &self.eps[self.eps.len() - 1]
    }
}

impl Link for Newcomers {
    fn post(&mut self, burst: &'static [Piece]) {
        self.inbox.expect(burst);
        // SAFETY: the piece has 8 bytes, and is never freed.
        let header = unsafe { burst[0].from.cast::<u64>().read() };
        assert_eq!(self.connect().am_short(AM_ID, header, &[]), Status::OK);
    }

    fn poll_sender(&mut self) -> usize {
        self.sides.sender.worker().progress() as usize
    }

    fn poll_receiver(&mut self) -> usize {
        self.sides.receiver.worker().progress() as usize
    }

    /// The handshake is part of the first message, so the sender waits until it can flush.
    fn sending(&self) -> usize {
        self.eps.last().is_some_and(|ep| ep.flush(0, None) != Status::OK).into()
    }

    fn receiving(&self) -> bool {
        self.inbox.is_waiting()
    }
}

pub struct Probe {
    life: Life,
    /// A connected pair. It keeps the address handles alive, as any earlier peer on that host would.
    resident: Newcomers,
    devices: Vec<Device>,
    payload: Payload,
}

impl Probe {
    pub fn open(life: Life, payload: Payload) -> Result<Self> {
        let devices = devices()?;
        Ok(Self { life, resident: Newcomers::open(&devices, payload.inbox)?, devices, payload })
    }

    fn greet(&self, link: &mut Newcomers, meter: &mut Meter, count: usize) {
        run_bursts(link, meter, self.payload.timed, count, false);
        settle(link, meter);
    }
}

impl Subject for Probe {
    fn run(&mut self, meter: &mut Meter) -> Result<()> {
        let fresh = || Newcomers::open(&self.devices, self.payload.inbox);
        let bytes = |total: usize, messages| Sample { cost: total as f64, messages, ..Sample::default() };
        match self.life {
            Life::Open => {
                let (worker, mut opened) = (Worker::new()?, None);
                meter.window(|| {
                    opened = Some(Iface::open(&worker, &self.devices[0], &IfaceParams::default()))
                });
                meter.sample.messages += opened.transpose()?.iter().count();
            }
            Life::Connect => {
                let mut link = fresh()?;
                for _ in 0..100 {
                    meter.window(|| _ = link.connect());
                    meter.sample.messages += 1;
                    settle(&mut link, meter);
                }
            }
            Life::FirstMessage => self.greet(&mut fresh()?, meter, 1),
            Life::IdleProgress => {
                let worker = self.resident.sides.receiver.worker();
                meter.window(|| (0..IDLE_CALLS).for_each(|_| _ = worker.progress()));
                meter.sample.messages += IDLE_CALLS;
            }
            Life::HeapPerEndpoint => {
                let mut link = fresh()?;
                self.greet(&mut link, meter, 1);
                let before = heap();
                self.greet(&mut link, meter, ENDPOINTS);
                meter.sample = bytes(heap().saturating_sub(before), ENDPOINTS);
            }
            Life::PinnedPerInterface => {
                let fabric = Fabric::current()?;
                let before = fabric.counters();
                let mut link = fresh()?;
                self.greet(&mut link, meter, 1);
                meter.sample = bytes((fabric.counters() - before).pinned_bytes as usize, 2);
            }
        }
        Ok(())
    }

    fn check(&mut self, meter: &mut Meter) -> Result<()> {
        check(&mut self.resident, meter, &mut self.payload)
    }
}
