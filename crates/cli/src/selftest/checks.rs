//! Every operation at its boundary sizes. Both sides run the same code, each aiming at the other.

use std::{cell::RefCell, ops::Range, rc::Rc};

use anyhow::{Context, Result, bail, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::{Deserialize, Serialize};
use srd_launch::link::PATIENCE;
use ucx_client::{
    Buffer, Status, sys,
    uct::{Completion, Iov, Region, Rkey, Sgl},
};

use super::session::Session;
use crate::agent::Failure;

const REGION: usize = 2 << 20;
/// RDMA goes up to 1 GiB, which is more than a test should pin.
const LARGEST: usize = (1 << 20) + 1;
/// Bytes between two transfers, which neither may touch. Being odd, it varies the alignment.
const GAP: usize = 13;
/// Enough messages to wrap every ring.
const BURST: u64 = 20_000;
const AM_ID: u8 = 5;

/// How one check went.
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub name: String,
    /// What was covered; `None` if a side does not offer the operation.
    pub covered: Result<Option<String>, Failure>,
}

type Covered = Result<Option<String>>;
type Check = fn(&Checks<'_>) -> Covered;

const CHECKS: [(&str, Check); 17] = [
    ("am_short, first contact", |checks| checks.am_short()),
    ("am_short", |checks| checks.am_short()),
    ("am_short_iov", |checks| checks.am_short_iov()),
    ("am_bcopy", |checks| checks.am_bcopy()),
    ("am_zcopy", |checks| checks.am_zcopy()),
    ("put_short", |checks| checks.put_short()),
    ("put_bcopy", |checks| checks.put_bcopy()),
    ("put_zcopy", |checks| checks.put_zcopy()),
    ("put_sgl", |checks| checks.put_sgl()),
    ("get_bcopy", |checks| checks.get_bcopy()),
    ("get_zcopy", |checks| checks.get_zcopy()),
    ("get_sgl", |checks| checks.get_sgl()),
    ("put, fence, send", |checks| checks.fence()),
    ("order and pending", |checks| checks.pending_burst()),
    ("ep_check", |checks| checks.ep_check()),
    ("wakeup", |checks| checks.wakeup()),
    ("flush", |checks| checks.iface_flush()),
];

/// Runs the checks up to the first that fails.
pub fn run(session: &Rc<Session>) -> Result<Vec<Outcome>> {
    let checks = Checks::new(session)?;
    let mut outcomes = Vec::new();
    for (number, (name, check)) in CHECKS.into_iter().enumerate() {
        let covered = checks.reset(number).and_then(|()| check(&checks));
        let covered = covered.and_then(|covered| session.barrier().map(|()| covered));
        let failed = covered.is_err();
        outcomes.push(Outcome { name: name.into(), covered: covered.map_err(Failure::from) });
        if failed {
            break;
        }
    }
    Ok(outcomes)
}

/// Every size around the inline limits, those around a page and a packet, and the largest.
fn boundary_sizes(limits: Range<usize>) -> Vec<usize> {
    let largest = limits.end.min(LARGEST);
    let edges = [128, 256, 1024, 4096, 8192, 8928, 65536].into_iter().flat_map(|edge| edge - 1..=edge + 1);
    let below_largest = (largest < 65536).then(|| largest.saturating_sub(1));
    let mut sizes: Vec<usize> = (0..=97).chain(edges).chain(below_largest).chain([largest]).collect();
    sizes.retain(|size| (limits.start..=largest).contains(size));
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}

/// Lays transfers of these sizes out in a region.
fn lay_out(sizes: &[usize]) -> Vec<Range<usize>> {
    let place = |end: &mut usize, size: &usize| {
        *end += GAP + size;
        Some(*end - size..*end)
    };
    sizes.iter().scan(0, place).collect()
}

fn describe(ranges: &[Range<usize>]) -> Covered {
    let [least, most] = [ranges.first(), ranges.last()].map(|range| range.map_or(0, Range::len));
    Ok(Some(format!("{} sizes from {least} to {most} B", ranges.len())))
}

struct Checks<'s> {
    session: &'s Rc<Session>,
    attr: sys::uct_iface_attr,
    /// Holds `ours`, and is read by the other side.
    source: Region,
    /// Starts each check zeroed, and is written by the other side.
    target: Region,
    remote_source: (u64, Rkey),
    remote_target: (u64, Rkey),
    ours: RefCell<Vec<u8>>,
    theirs: RefCell<Vec<u8>>,
    inbox: Rc<RefCell<Vec<Vec<u8>>>>,
}

impl<'s> Checks<'s> {
    fn new(session: &'s Rc<Session>) -> Result<Self> {
        let md = session.iface().md();
        let share = || -> Result<_> {
            let region = md.register(&Buffer::new(REGION))?;
            let (address, key) = session.exchange(&(region.buffer().address(), region.pack()?))?;
            Ok((region, (address, md.unpack(&key)?)))
        };
        let ((source, remote_source), (target, remote_target)) = (share()?, share()?);
        let (attr, (ours, theirs, inbox)) = (session.iface().attr(), Default::default());
        Ok(Self { session, attr, source, target, remote_source, remote_target, ours, theirs, inbox })
    }

    /// Gives each check data of its own.
    fn reset(&self, check: usize) -> Result<()> {
        for (bytes, side) in [(&self.ours, self.session.side), (&self.theirs, 1 - self.session.side)] {
            let mut fresh = vec![0; REGION];
            fastrand::Rng::with_seed(2 * check as u64 + u64::from(side)).fill(&mut fresh);
            bytes.replace(fresh);
        }
        self.source.buffer().write(0, &self.ours.borrow());
        self.target.buffer().write(0, &vec![0; REGION]);
        let inbox = self.inbox.clone();
        self.session.iface().on_am(AM_ID, move |message| inbox.borrow_mut().push(message.data().to_vec()));
        self.session.barrier()
    }

    fn both_offer(&self, flag: u64) -> Result<bool> {
        let ours = self.attr.cap.flags & flag != 0;
        Ok(self.session.exchange(&ours)? && ours)
    }

    /// Places for the boundary sizes that both sides allow, if both offer the operation.
    fn plan(&self, flag: u64, least: usize, most: usize) -> Result<Option<Vec<Range<usize>>>> {
        let (their_least, their_most) = self.session.exchange(&(least, most))?;
        let sizes = boundary_sizes(least.max(their_least)..most.min(their_most));
        Ok(self.both_offer(flag)?.then(|| lay_out(&sizes)))
    }

    fn post_each(
        &self,
        ranges: &[Range<usize>],
        post: impl Fn(Range<usize>, &Completion) -> Status,
    ) -> Result<()> {
        let done = Completion::default();
        for range in ranges {
            self.session
                .post(|| post(range.clone(), &done))
                .with_context(|| format!("at {} bytes", range.len()))?;
        }
        self.session.complete(&done)?;
        self.session.flush()
    }

    fn take_messages(&self, count: usize) -> Result<Vec<Vec<u8>>> {
        self.session.wait("the other side's messages", || self.inbox.borrow().len() >= count)?;
        self.session.barrier()?;
        let messages = self.inbox.take();
        ensure!(messages.len() == count, "{} messages arrived, but {count} were sent", messages.len());
        Ok(messages)
    }

    fn send(
        &self,
        plan: Option<Vec<Range<usize>>>,
        post: impl Fn(Range<usize>, &[u8], &Completion) -> Status,
    ) -> Covered {
        let Some(ranges) = plan else { return Ok(None) };
        self.post_each(&ranges, |range, done| post(range.clone(), &self.ours.borrow()[range], done))?;
        for (range, message) in ranges.iter().zip(self.take_messages(ranges.len())?) {
            let (sent, got) = (range.len(), message.len());
            ensure!(sent == got, "a message of {got} bytes arrived in place of that of {sent}");
            ensure!(message == self.theirs.borrow()[range.clone()], "the message of {sent} bytes is corrupt");
        }
        describe(&ranges)
    }

    fn am_short(&self) -> Covered {
        self.send(self.plan(sys::UCT_IFACE_FLAG_AM_SHORT, 8, self.attr.cap.am.max_short)?, |_, bytes, _| {
            let (header, payload) = bytes.split_first_chunk().expect("sizes start at 8");
            self.session.ep.am_short(AM_ID, u64::from_ne_bytes(*header), payload)
        })
    }

    fn am_short_iov(&self) -> Covered {
        self.send(self.plan(sys::UCT_IFACE_FLAG_AM_SHORT, 0, self.attr.cap.am.max_short)?, |_, bytes, _| {
            let pieces = <[_; 2]>::from(bytes.split_at(bytes.len() / 3));
            self.session.ep.am_short_iov(AM_ID, &pieces.map(Iov::unregistered))
        })
    }

    fn am_bcopy(&self) -> Covered {
        let plan = self.plan(sys::UCT_IFACE_FLAG_AM_BCOPY, 0, self.attr.cap.am.max_bcopy)?;
        self.send(plan, |_, bytes, _| self.session.ep.am_bcopy(AM_ID, bytes, 0))
    }

    fn am_zcopy(&self) -> Covered {
        let am = self.attr.cap.am;
        self.send(
            self.plan(sys::UCT_IFACE_FLAG_AM_ZCOPY, am.min_zcopy, am.max_zcopy)?,
            |range, bytes, done| {
                let header = &bytes[..(bytes.len() / 2).min(am.max_hdr)];
                let payload = self.source.iov(range.start + header.len()..range.end);
                self.session.ep.am_zcopy(AM_ID, header, &[payload], Some(done))
            },
        )
    }

    /// Checks that `target` holds the other side's bytes in these ranges, and nothing elsewhere.
    fn expect_in_target(&self, ranges: &[Range<usize>]) -> Covered {
        let mut target = self.target.buffer().to_vec();
        for range in ranges {
            let intact = target[range.clone()] == self.theirs.borrow()[range.clone()];
            ensure!(intact, "the transfer of {} bytes gave wrong data", range.len());
            target[range.clone()].fill(0);
        }
        match target.iter().position(|&byte| byte != 0) {
            Some(offset) => bail!("byte {offset} changed, which no transfer covers"),
            None => describe(ranges),
        }
    }

    /// Runs one-sided transfers with `remote`, which end in one side's `target`.
    fn transfer(
        &self,
        plan: Option<Vec<Range<usize>>>,
        (address, key): &(u64, Rkey),
        post: impl Fn(Range<usize>, u64, &Rkey, &Completion) -> Status,
    ) -> Covered {
        let Some(ranges) = plan else { return Ok(None) };
        self.post_each(&ranges, |range, done| post(range.clone(), address + range.start as u64, key, done))?;
        self.session.barrier()?;
        self.expect_in_target(&ranges)
    }

    fn put_short(&self) -> Covered {
        let plan = self.plan(sys::UCT_IFACE_FLAG_PUT_SHORT, 0, self.attr.cap.put.max_short)?;
        self.transfer(plan, &self.remote_target, |range, remote, key, _| {
            self.session.ep.put_short(&self.ours.borrow()[range], remote, key)
        })
    }

    fn put_bcopy(&self) -> Covered {
        let plan = self.plan(sys::UCT_IFACE_FLAG_PUT_BCOPY, 0, self.attr.cap.put.max_bcopy)?;
        self.transfer(plan, &self.remote_target, |range, remote, key, _| {
            self.session.ep.put_bcopy(&self.ours.borrow()[range], remote, key)
        })
    }

    fn put_plan(&self) -> Result<Option<Vec<Range<usize>>>> {
        self.plan(sys::UCT_IFACE_FLAG_PUT_ZCOPY, self.attr.cap.put.min_zcopy, self.attr.cap.put.max_zcopy)
    }

    fn get_plan(&self) -> Result<Option<Vec<Range<usize>>>> {
        self.plan(sys::UCT_IFACE_FLAG_GET_ZCOPY, self.attr.cap.get.min_zcopy, self.attr.cap.get.max_zcopy)
    }

    fn put_zcopy(&self) -> Covered {
        self.transfer(self.put_plan()?, &self.remote_target, |range, remote, key, done| {
            self.session.ep.put_zcopy(&[self.source.iov(range)], remote, key, Some(done))
        })
    }

    fn get_bcopy(&self) -> Covered {
        let plan = self.plan(sys::UCT_IFACE_FLAG_GET_BCOPY, 0, self.attr.cap.get.max_bcopy)?;
        self.transfer(plan, &self.remote_source, |range, remote, key, done| {
            self.session.ep.get_bcopy(self.target.iov(range), remote, key, Some(done))
        })
    }

    fn get_zcopy(&self) -> Covered {
        self.transfer(self.get_plan()?, &self.remote_source, |range, remote, key, done| {
            self.session.ep.get_zcopy(&[self.target.iov(range)], remote, key, Some(done))
        })
    }

    /// Moves the planned ranges between `local` and `remote` in lists of the most elements allowed.
    fn scatter_gather(
        &self,
        (plan, most): (Option<Vec<Range<usize>>>, usize),
        (local, (address, key)): (&Region, &(u64, Rkey)),
        post: impl Fn(&Sgl, &Completion) -> Status,
    ) -> Covered {
        let most = self.session.exchange(&most)?.min(most);
        let Some(ranges) = plan.filter(|_| most > 0) else { return Ok(None) };
        let done = Completion::default();
        for elements in ranges.chunks(most) {
            let mut list = Sgl::default();
            for range in elements {
                list.push(local.iov(range.clone()), address + range.start as u64, key);
            }
            self.session.post(|| post(&list, &done))?;
        }
        self.session.complete(&done)?;
        self.session.flush()?;
        self.session.barrier()?;
        self.expect_in_target(&ranges)
    }

    fn put_sgl(&self) -> Covered {
        let plan = (self.put_plan()?, self.session.iface().max_sgl().0);
        let ends = (&self.source, &self.remote_target);
        self.scatter_gather(plan, ends, |list, done| self.session.ep.put_sgl(list, Some(done)))
    }

    fn get_sgl(&self) -> Covered {
        let plan = (self.get_plan()?, self.session.iface().max_sgl().1);
        let ends = (&self.target, &self.remote_source);
        self.scatter_gather(plan, ends, |list, done| self.session.ep.get_sgl(list, Some(done)))
    }

    /// A message sent after a fence finds the data of the put before it in place.
    fn fence(&self) -> Covered {
        let Some(ranges) = self.put_plan()? else { return Ok(None) };
        let (inbox, target, mut expected) =
            (self.inbox.clone(), self.target.buffer().clone(), ranges.clone());
        expected.reverse();
        let expected = RefCell::new(expected);
        self.session.iface().on_am(AM_ID, move |_| {
            inbox.borrow_mut().push(target.read(expected.borrow_mut().pop().unwrap_or_default()));
        });
        self.session.barrier()?;

        let (ep, (address, key)) = (&self.session.ep, &self.remote_target);
        for range in &ranges {
            let remote = address + range.start as u64;
            self.session.post(|| ep.put_zcopy(&[self.source.iov(range.clone())], remote, key, None))?;
            ep.fence().check("ep_fence")?;
            self.session.post(|| ep.am_short(AM_ID, 0, &[]))?;
        }
        self.session.flush()?;
        for (range, seen) in ranges.iter().zip(self.take_messages(ranges.len())?) {
            let in_place = seen == self.theirs.borrow()[range.clone()];
            ensure!(in_place, "a message overtook the fenced put of {} bytes", range.len());
        }
        describe(&ranges)
    }

    fn pending_burst(&self) -> Covered {
        self.session.burst(AM_ID, BURST, |number| number)?;
        for (number, message) in (0u64..).zip(self.take_messages(BURST as usize)?) {
            ensure!(message == number.to_ne_bytes(), "message {number} is out of order");
        }
        Ok(Some(format!("{BURST} messages")))
    }

    fn ep_check(&self) -> Covered {
        if !self.both_offer(sys::UCT_IFACE_FLAG_EP_CHECK)? {
            return Ok(None);
        }
        self.session.post(|| self.session.ep.check(None))?;
        self.session.flush()?;
        Ok(Some("a live peer".into()))
    }

    /// The sides take turns to sleep until the other's message comes.
    fn wakeup(&self) -> Covered {
        const ROUNDS: usize = 20;
        let (iface, needed) =
            (self.session.iface(), sys::UCT_IFACE_FLAG_EVENT_FD | sys::UCT_IFACE_FLAG_EVENT_RECV);
        let offered = self.attr.cap.event_flags & needed == needed;
        if !(self.session.exchange(&offered)? && offered) {
            return Ok(None);
        }
        let send = || self.session.post(|| self.session.ep.am_short(AM_ID, 0, &[]));
        for round in 0..ROUNDS {
            if self.session.side == 0 {
                send()?;
            }
            while self.inbox.borrow().len() <= round {
                if iface.worker().progress() == 0 && iface.arm(sys::UCT_EVENT_RECV) == Status::OK {
                    let mut readable = [PollFd::new(iface.event_fd()?, PollFlags::POLLIN)];
                    ensure!(poll(&mut readable, PollTimeout::try_from(PATIENCE)?)? == 1, "no event came");
                }
            }
            if self.session.side == 1 {
                send()?;
            }
        }
        self.take_messages(ROUNDS)?;
        Ok(Some(format!("{ROUNDS} round trips")))
    }

    fn iface_flush(&self) -> Covered {
        self.session.post(|| self.session.ep.am_short(AM_ID, 0, &[]))?;
        self.session.wait("the interface's flush", || self.session.iface().flush() == Status::OK)?;
        self.take_messages(1)?;
        Ok(Some("endpoint and interface".into()))
    }
}
