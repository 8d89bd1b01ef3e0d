//! Asks the NIC what no source settles, with bare queue pairs beneath the plugin.
//!
//! Both sides run the same code, and aim only at queue pairs that the other made for the purpose.

use std::{
    fmt, thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use efa_verbs::{Completion, Destination, Nic, Options, QueuePair, Region, sys};
use serde::{Deserialize, Serialize};
use srd_launch::link::{Link, PATIENCE};

/// How long a request may take. The other side waits meanwhile.
const LONGEST: Duration = Duration::from_secs(PATIENCE.as_secs() * 3 / 4);
/// Ample time for a packet to arrive.
const TRIP: Duration = Duration::from_millis(50);
const PAYLOAD: usize = 8;
const HANDLES: usize = 21;

/// A question in a few words, and what the NIC said.
#[derive(Serialize, Deserialize)]
pub struct Finding {
    pub question: String,
    pub answer: String,
}

pub fn ask(device: &str, link: &Link) -> Result<Vec<Finding>> {
    let pair = || Pair::connect(device, link);
    let (qkey, is_checked) = pair()?.wrong_qkey()?;
    let answers = [
        ("wrong qkey", qkey),
        ("departed peer", pair()?.departed_peer(link.exchange(&is_checked, || ())? && is_checked)?),
        ("deregistration in flight", pair()?.deregistration()?),
        ("address handle", handle_cost(device, link)?),
    ];
    Ok(answers.map(|(question, answer)| Finding { question: question.into(), answer }).into())
}

/// How a request ended, if it did.
struct Ending(Option<u8>, Duration);

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(0) => write!(f, "success after {:.1?}", self.1),
            Some(status) => write!(f, "status {status} after {:.1?}", self.1),
            None => write!(f, "no completion within {:.0?}", self.1),
        }
    }
}

/// A queue pair and a buffer on a device that is opened for them alone, as by another process.
struct End {
    queue_pair: QueuePair,
    qkey: u32,
    region: Region,
    buffer: sys::ibv_sge,
}

impl End {
    fn open(device: &str) -> Result<Self> {
        // Keys from 1 << 31 on need privileges.
        let (nic, qkey) = (Nic::open(device)?, fastrand::u32(2..1 << 31));
        let queue_pair = QueuePair::create(&nic, &Options { qkey, ..Options::default() })?;
        let addr = Box::leak(Box::new([0u8; PAYLOAD])).as_mut_ptr() as u64;
        // SAFETY: the buffer is never freed, and this program never touches it.
        let region = unsafe { nic.register(addr, PAYLOAD, sys::IBV_ACCESS_LOCAL_WRITE, None) }?;
        Ok(Self {
            queue_pair,
            qkey,
            region,
            buffer: sys::ibv_sge { addr, length: PAYLOAD as u32, lkey: region.lkey },
        })
    }

    fn receive(&self) -> Result<()> {
        Ok(self.queue_pair.receive(0, self.buffer)?)
    }

    fn wait(&self, longest: Duration) -> Result<Ending> {
        let start = Instant::now();
        loop {
            let (is_late, completion) = (start.elapsed() > longest, self.queue_pair.poll()?);
            if completion.is_some() || is_late {
                return Ok(Ending(completion.map(|Completion { status, .. }| status), start.elapsed()));
            }
            thread::yield_now();
        }
    }
}

/// This side's sender with its way to the other side's target, and this side's target.
struct Pair<'l> {
    link: &'l Link,
    sender: End,
    way: Destination,
    target: End,
}

impl<'l> Pair<'l> {
    /// Sends one packet each way, so that both NICs have heard from each other.
    fn connect(device: &str, link: &'l Link) -> Result<Self> {
        link.exchange(&(), || ())?;
        let (sender, target) = (End::open(device)?, End::open(device)?);
        target.receive()?;
        let ours = (target.queue_pair.nic().gid()?, target.queue_pair.number(), target.qkey);
        let (gid, qp, qkey) = link.exchange(&ours, || ())?;
        let way = Destination { handle: sender.queue_pair.nic().create_handle(gid)?, qp, qkey };
        let pair = Self { link, sender, way, target };
        pair.send(qkey)?;
        let ending = pair.sender.wait(LONGEST)?;
        ensure!(ending.0 == Some(0), "an ordinary packet got {ending}");
        pair.barrier()?;
        pair.target.wait(LONGEST)?.0.context("the other side's packet did not arrive")?;
        Ok(pair)
    }

    fn barrier(&self) -> Result<()> {
        Ok(self.link.exchange(&(), || ())?)
    }

    fn send(&self, qkey: u32) -> Result<()> {
        // SAFETY: the handle is the sender's own, and is never destroyed before it.
        Ok(unsafe { self.sender.queue_pair.send(0, self.sender.buffer, Destination { qkey, ..self.way }) }?)
    }

    /// Also gives whether the other side's NIC kept the packet out.
    fn wrong_qkey(self) -> Result<(String, bool)> {
        self.target.receive()?;
        self.barrier()?;
        self.send(self.way.qkey ^ 1)?;
        let ending = self.sender.wait(LONGEST)?;
        self.barrier()?;
        let arrived = self.link.exchange(&self.target.wait(TRIP)?.0.is_some(), || ())?;
        let verdict = match (arrived, ending.0) {
            (true, _) => "not checked: delivered",
            (false, Some(0)) => "dropped and acknowledged",
            (false, _) => "refused",
        };
        Ok((format!("{verdict}, with {ending}"), !arrived))
    }

    /// Another program may take the number of a queue pair that is gone. Unless its qkey would keep
    /// the packet out, the target is only reset.
    fn departed_peer(self, qkeys_are_checked: bool) -> Result<String> {
        let Self { link, sender, way, target } = self;
        let kept = (!qkeys_are_checked).then_some(target);
        kept.iter().try_for_each(|target| target.queue_pair.modify(None, sys::IBV_QPS_RESET, 0))?;
        link.exchange(&(), || ())?;
        // SAFETY: the handle is the sender's own, and is never destroyed before it.
        unsafe { sender.queue_pair.send(0, sender.buffer, way) }?;
        let ending = sender.wait(LONGEST)?;
        link.exchange(&(), || ())?;
        Ok(format!("{ending}{}", if kept.is_some() { ", from a queue pair that was only reset" } else { "" }))
    }

    /// A send stays in flight for as long as its target has no receive.
    fn deregistration(self) -> Result<String> {
        self.send(self.way.qkey)?;
        let early = self.sender.wait(TRIP)?;
        // SAFETY: the device is open, and this is the only deregistration.
        let deregistered = unsafe { self.sender.region.deregister() };
        self.barrier()?;
        self.target.receive()?;
        let answer = match (early.0, deregistered) {
            (Some(_), _) => format!("not asked, as a send without a receive got {early}"),
            (None, Err(refusal)) => format!("refused: {refusal}"),
            (None, Ok(())) => {
                let ending = self.sender.wait(LONGEST)?;
                let state = match self.sender.queue_pair.state()? {
                    sys::IBV_QPS_RTS => "goes on",
                    sys::IBV_QPS_SQE => "stops sending",
                    _ => "stops",
                };
                format!("the queue pair {state}; the request gets {ending}")
            }
        };
        self.barrier().map(|()| answer)
    }
}

fn handle_cost(device: &str, link: &Link) -> Result<String> {
    let nic = Nic::open(device)?;
    let gid = link.exchange(&nic.gid()?, || ())?;
    let mut times = [[Duration::ZERO; HANDLES]; 2];
    let [creations, destructions] = &mut times;
    for (creation, destruction) in creations.iter_mut().zip(destructions) {
        let start = Instant::now();
        let handle = nic.create_handle(gid)?;
        *creation = start.elapsed();
        // SAFETY: the device is open, and the handle has no copy.
        unsafe { handle.destroy() }?;
        *destruction = start.elapsed() - *creation;
    }
    let [create, destroy] = times.map(|mut times| *times.select_nth_unstable(HANDLES / 2).1);
    link.exchange(&(), || ())?;
    Ok(format!("{create:.1?} to create and {destroy:.1?} to destroy, the medians of {HANDLES}"))
}
