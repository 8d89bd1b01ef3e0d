//! The life of a request, from its entry to its completion.

use std::time::Duration;

use efa_fabric::{
    Counters, FaultId, NicId, Operation,
    wire::{Completion, Effect, End, Place, Route, access, qp_state},
};
use efa_io::{
    cq::{self, status},
    sq::Buffer,
};
use rustc_hash::FxHashSet;

use super::{
    QueueSetup,
    entry::{Breach, Entry},
    step::Step,
};

/// The RNR retry count that means forever.
const RETRY_FOREVER: u8 = 7;

#[derive(Clone, Copy)]
enum Stage {
    /// It reaches the peer after this many steps.
    Outbound(u8),
    Held(FaultId),
    /// It met an empty receive queue, and has retries left.
    BackingOff,
    /// An RDMA has moved this many bytes.
    Copying(usize),
    /// No answer comes before this deadline.
    Unanswered(Duration),
    /// Its peer is dead, which this status tells at this deadline.
    Doomed(u8, Duration),
    /// It completes with this status after this many steps.
    Inbound(u8, u8),
}

pub struct Request {
    pub entry: Entry,
    /// Its position in the ring.
    number: usize,
    pub peer: NicId,
    /// 0 if its entry was refused.
    handle_serial: u64,
    stage: Stage,
    retries: u8,
    /// A fault that lets the request take effect, and spoils the answer.
    spoiled: Option<Effect>,
    /// Its completion is held back.
    pub detained: bool,
}

impl Request {
    pub fn refused(entry: &Entry, status: u8) -> Self {
        let stage = Stage::Inbound(status, 0);
        Self {
            entry: *entry,
            number: 0,
            peer: NicId::default(),
            handle_serial: 0,
            stage,
            retries: 0,
            spoiled: None,
            detained: false,
        }
    }

    /// Whether only its completion is left.
    pub fn is_answered(&self) -> bool {
        matches!(self.stage, Stage::Inbound(_, 0))
    }

    pub fn uses_key(&self, key: u32) -> bool {
        self.handle_serial != 0 && self.entry.local().iter().any(|buffer| buffer.key == key)
    }

    pub fn flush(&mut self) {
        self.stage = Stage::Inbound(status::FLUSHED, 0);
    }
}

/// The sending side of a queue pair.
pub struct Sender {
    pub setup: QueueSetup,
    /// A copy of the state in the shared tables, where the NIC may change it.
    pub state: u8,
    pub rnr_retry: u8,
    pub dice: fastrand::Rng,
    /// NICs that have ever answered.
    answered: FxHashSet<NicId>,
    /// Peers found without a receive in this step.
    unready: FxHashSet<End>,
    /// The highest number of a request that has arrived.
    furthest: usize,
}

impl Sender {
    pub fn new(setup: QueueSetup, seed: u64) -> Self {
        let (state, dice) = (qp_state::RESET, fastrand::Rng::with_seed(seed));
        Self {
            setup,
            state,
            rnr_retry: RETRY_FOREVER,
            dice,
            answered: FxHashSet::default(),
            unready: FxHashSet::default(),
            furthest: 0,
        }
    }

    pub fn learn_state(&mut self, step: &mut Step<'_>) {
        self.state = step.tables.qp(self.setup.end).map_or(self.state, |qp| qp.state);
    }

    pub fn is_stopped(&self) -> bool {
        self.state >= qp_state::SQE
    }

    pub fn begin_step(&mut self) {
        self.unready.clear();
    }

    /// Most requests take a few steps, and one in 32 straggles.
    fn delay(&mut self, step: &Step<'_>) -> u8 {
        if !step.tables.shared.config.reorder {
            return 0;
        }
        let longest = if self.dice.u8(..32) == 0 { 48 } else { 3 };
        self.dice.u8(..=longest)
    }

    fn resolve(&self, step: &Step<'_>, entry: &Entry, buffer: &Buffer) -> Result<Place, &'static str> {
        let wanted =
            if entry.operation() == Operation::Read { access::LOCAL_WRITE } else { access::LOCAL_READ };
        step.tables.resolve(self.setup.end.nic, self.setup.domain, buffer, wanted)
    }

    /// The buffers that need a key. An RDMA's does even if it is empty.
    fn keyed(entry: &Entry) -> impl Iterator<Item = &Buffer> {
        entry.local().iter().filter(|buffer| buffer.length > 0 || entry.operation() != Operation::Send)
    }

    /// Checks the address handle and the keys of a well-formed entry.
    pub fn admit(&mut self, step: &mut Step<'_>, entry: &Entry, number: usize) -> Result<Request, Breach> {
        if self.is_stopped() {
            return Ok(Request::refused(entry, status::FLUSHED));
        }
        let ah = entry.meta.ah;
        let handle = step
            .tables
            .handles(self.setup.end.nic)
            .get(ah.into())
            .filter(|handle| handle.domain == self.setup.domain);
        let Some((Some(peer), handle_serial)) =
            handle.map(|handle| (NicId::from_gid(&handle.gid), handle.serial))
        else {
            return Err((status::LOCAL_BAD_AH, format!("its protection domain has no address handle {ah}")));
        };
        for buffer in Self::keyed(entry) {
            self.resolve(step, entry, buffer)
                .map_err(|reason| (status::LOCAL_BAD_KEY, format!("{buffer:x?}: {reason}")))?;
        }
        let stage = Stage::Outbound(self.delay(step));
        Ok(Request {
            entry: *entry,
            number,
            peer,
            handle_serial,
            stage,
            retries: 0,
            spoiled: None,
            detained: false,
        })
    }

    /// Takes a request as far as it can go. `None` once it has completed, and otherwise whether it
    /// will move again without outside help.
    pub fn advance(&mut self, step: &mut Step<'_>, request: &mut Request) -> Option<bool> {
        if self.is_aborted(step, request) {
            request.flush();
        }
        request.stage = match request.stage {
            Stage::Outbound(steps @ 1..) => Stage::Outbound(steps - 1),
            Stage::Held(fault) if step.tables.has_fault(fault) => return Some(false),
            Stage::Held(_) => Stage::Outbound(self.delay(step)),
            Stage::BackingOff if !step.retry && self.rnr_retry != RETRY_FOREVER => return Some(false),
            Stage::Outbound(0) | Stage::BackingOff => self.arrive(step, request),
            Stage::Copying(done) => self.execute(step, request, done),
            Stage::Unanswered(deadline) if step.now < deadline => return Some(false),
            Stage::Unanswered(_) if self.answered.contains(&request.peer) => {
                Stage::Inbound(status::UNRESPONSIVE, 0)
            }
            Stage::Unanswered(_) => Stage::Inbound(status::UNREACHABLE, 0),
            Stage::Doomed(_, deadline) if step.now < deadline => return Some(false),
            Stage::Doomed(status, _) => Stage::Inbound(status, 0),
            Stage::Inbound(status, steps) => Stage::Inbound(status, steps.saturating_sub(1)),
        };
        match request.stage {
            Stage::Outbound(0) if !step.tables.shared.config.reorder => self.advance(step, request),
            Stage::Inbound(_, 0) if request.detained => Some(false),
            Stage::Inbound(status, 0) => {
                self.complete(step, &request.entry, status);
                None
            }
            Stage::Outbound(_) | Stage::Copying(_) | Stage::Inbound(..) => Some(true),
            Stage::Held(_) | Stage::BackingOff | Stage::Unanswered(_) | Stage::Doomed(..) => Some(false),
        }
    }

    fn is_aborted(&self, step: &mut Step<'_>, request: &Request) -> bool {
        let handle = step.tables.handles(self.setup.end.nic).get(request.entry.meta.ah.into());
        let is_answered = matches!(request.stage, Stage::Inbound(..));
        self.is_stopped()
            || !is_answered && handle.is_none_or(|handle| handle.serial != request.handle_serial)
    }

    fn route(&self, request: &Request) -> Route {
        let (entry, QueueSetup { end, datagram, .. }) = (&request.entry, self.setup);
        let to = End { nic: request.peer, qp: entry.meta.dest_qp };
        Route { from: end, to, qkey: entry.meta.qkey, immediate: entry.immediate(), datagram }
    }

    /// Takes a request past the faults.
    fn arrive(&mut self, step: &mut Step<'_>, request: &mut Request) -> Stage {
        let Route { from, to, .. } = self.route(request);
        request.spoiled = step.tables.strike(from, to, request.entry.operation(), &mut self.dice);
        match request.spoiled {
            Some(Effect::Hold(fault)) => Stage::Held(fault),
            Some(Effect::Fail(status)) => Stage::Inbound(status, 0),
            Some(Effect::NotReady) => self.answer(step, request, status::REMOTE_NOT_READY),
            Some(Effect::Lose) => self.unanswered(step),
            Some(Effect::Stop) => {
                step.tables.stop(from, qp_state::ERROR);
                self.learn_state(step);
                Stage::Inbound(status::FLUSHED, 0)
            }
            // A read's data is its answer.
            Some(Effect::LoseAnswer) if request.entry.operation() == Operation::Read => self.unanswered(step),
            Some(Effect::FailDelivered(_) | Effect::LoseAnswer) | None => self.execute(step, request, 0),
        }
    }

    fn unanswered(&self, step: &Step<'_>) -> Stage {
        if self.setup.datagram {
            return Stage::Inbound(status::OK, 0);
        }
        Stage::Unanswered(step.now + step.tables.shared.config.timeout)
    }

    fn execute(&mut self, step: &mut Step<'_>, request: &mut Request, mut done: usize) -> Stage {
        let (route, entry) = (self.route(request), &request.entry);
        let outcome = match entry.operation() {
            Operation::Send => self.send(step, &route, entry),
            _ => match self.rdma(step, &route, entry, &mut done) {
                Ok(false) => return Stage::Copying(done),
                outcome => outcome.map(drop),
            },
        };
        if outcome.is_ok() {
            let counters = step.tables.counters(route.from.nic);
            *match entry.operation() {
                Operation::Send => &mut counters.send_bytes,
                Operation::Read => &mut counters.read_bytes,
                Operation::Write => &mut counters.write_bytes,
            } += entry.length() as u64;
            counters.reordered += u64::from(request.number < self.furthest);
            self.furthest = self.furthest.max(request.number);
        }
        self.answer(step, request, outcome.err().unwrap_or(status::OK))
    }

    /// What the sender makes of the peer's answer.
    fn answer(&mut self, step: &mut Step<'_>, request: &mut Request, mut answer: u8) -> Stage {
        match request.spoiled {
            Some(Effect::LoseAnswer) => return self.unanswered(step),
            Some(Effect::FailDelivered(status)) if answer == status::OK => answer = status,
            _ if self.setup.datagram && answer != status::LOCAL_BAD_KEY => answer = status::OK,
            _ if answer == status::REMOTE_BAD_QP => {
                let choices = &step.tables.shared.profile(self.setup.end.nic).choices;
                answer = step.tables.draw(|dice| choices.dead_peer.status(dice));
                if !choices.dead_peer_delay.is_zero() {
                    return Stage::Doomed(answer, step.now + choices.dead_peer_delay);
                }
            }
            _ => {}
        }
        self.answered.insert(request.peer);
        if answer == status::REMOTE_NOT_READY {
            step.tables.counters(self.setup.end.nic).not_ready += 1;
            if self.rnr_retry == RETRY_FOREVER || request.retries < self.rnr_retry {
                request.retries = request.retries.saturating_add(1);
                return Stage::BackingOff;
            }
        }
        Stage::Inbound(answer, self.delay(step))
    }

    /// Reads a send's payload into the staging buffer. Returns its length.
    pub fn gather(&self, step: &mut Step<'_>, entry: &Entry) -> Result<usize, u8> {
        let mut length = entry.inline().len();
        step.staging[..length].copy_from_slice(entry.inline());
        for buffer in Self::keyed(entry) {
            let place = self.resolve(step, entry, buffer).map_err(|_| status::LOCAL_BAD_KEY)?;
            step.peers.read(
                &mut step.tables,
                place,
                &mut step.staging[length..][..buffer.length as usize],
            )?;
            length += buffer.length as usize;
        }
        Ok(length)
    }

    fn send(&mut self, step: &mut Step<'_>, route: &Route, entry: &Entry) -> Result<(), u8> {
        if self.unready.contains(&route.to) {
            return Err(status::REMOTE_NOT_READY);
        }
        let length = self.gather(step, entry)?;
        let outcome = step.peers.send(&mut step.tables, route, &step.staging[..length]);
        if outcome == Err(status::REMOTE_NOT_READY) {
            self.unready.insert(route.to);
        }
        outcome
    }

    /// Moves the bytes from `done` on, as far as the step allows. Both keys are checked each time,
    /// so a deregistration stops a transfer half way. Returns whether it is finished.
    fn rdma(&self, step: &mut Step<'_>, route: &Route, entry: &Entry, done: &mut usize) -> Result<bool, u8> {
        if step.bytes_left == 0 {
            return Ok(false);
        }
        let (read, total) = (entry.operation() == Operation::Read, entry.length());
        let wanted = if read { access::REMOTE_READ } else { access::REMOTE_WRITE };
        let local = entry
            .local()
            .first()
            .map(|buffer| self.resolve(step, entry, buffer))
            .transpose()
            .map_err(|_| status::LOCAL_BAD_KEY)?;
        let remote = route.rdma_target(&mut step.tables, &entry.remote(), wanted)?;
        let length = (total - *done).min(step.bytes_left);
        match local {
            None => step.peers.write(&mut step.tables, remote, entry.inline()).map(|()| *done = total)?,
            Some(local) => {
                step.copy(local.after(*done), remote.after(*done), length, read).map(|()| *done += length)?
            }
        }
        step.bytes_left -= length;
        if *done == total && route.immediate.is_some() {
            step.peers.announce_write(&mut step.tables, route, total, self.setup.unsolicited)?;
        }
        Ok(*done == total)
    }

    fn complete(&self, step: &mut Step<'_>, entry: &Entry, status: u8) {
        let QueueSetup { end, send_cq, long_ids, .. } = self.setup;
        let [length, ah, src_qp] = if long_ids { entry.meta.req_id_high } else { [0; 3] };
        let flags = cq::QUEUE_SEND | (entry.operation() as u8) << cq::OP_SHIFT;
        let entry = cq::Entry {
            req_id: entry.meta.req_id,
            status,
            flags,
            qp: end.qp,
            length,
            ah,
            src_qp,
            immediate: 0,
        };
        if status != status::OK {
            count_error(step.tables.counters(end.nic), status);
        }
        step.peers.complete(&mut step.tables, end, send_cq, Completion { entry, tail: [0; 16] });
        step.activity.completed += 1;
    }
}

fn count_error(counters: &mut Counters, status: u8) {
    use status::*;
    counters.errors += 1;
    match status {
        REMOTE_NOT_READY => counters.refused += 1,
        FLUSHED | REMOTE_RESET | REMOTE_BAD_QP | UNRESPONSIVE | UNREACHABLE => counters.undelivered += 1,
        _ => {}
    }
}
