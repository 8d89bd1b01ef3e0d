//! Rules that make requests fail or wait.

use efa_io::{cq::status, sq};
use zerocopy::FromBytes;

use crate::address::{End, NicId};

const ANY: u32 = u32::MAX;
const ALWAYS: u64 = 1 << 32;

/// A kind of request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Operation {
    /// A send.
    Send = sq::OP_SEND,
    /// An RDMA read.
    Read = sq::OP_READ,
    /// An RDMA write.
    Write = sq::OP_WRITE,
}

/// Names a fault that has been added to a fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes)]
#[repr(transparent)]
pub struct FaultId(pub(crate) u64);

/// What a fault does to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It waits until the fault is removed.
    Hold(FaultId),
    /// It completes with this status, undelivered.
    Fail(u8),
    /// It takes effect, and completes with this status.
    FailDelivered(u8),
    /// It meets an empty receive queue.
    NotReady,
    /// It is lost, and times out.
    Lose,
    /// It arrives, but the answer is lost.
    LoseAnswer,
    /// It puts its own queue pair in the error state.
    Stop,
}

mod kind {
    pub const HOLD: u8 = 0;
    pub const FAIL: u8 = 1;
    pub const FAIL_DELIVERED: u8 = 2;
    pub const NOT_READY: u8 = 3;
    pub const PARTITION: u8 = 4;
    pub const REFUSE_HANDLES: u8 = 5;
    pub const STOP: u8 = 6;
}

#[derive(Clone, Copy, Debug, FromBytes)]
#[repr(C)]
struct Pattern {
    host: u32,
    nic: u32,
    qp: u32,
}

impl Pattern {
    const ALL: Self = Self { host: ANY, nic: ANY, qp: ANY };

    fn matches(&self, end: End) -> bool {
        [(self.host, end.nic.host), (self.nic, end.nic.index), (self.qp, end.qp.into())]
            .into_iter()
            .all(|(wanted, actual)| wanted == ANY || wanted as usize == actual)
    }
}

/// A rule for [`Fabric::add_fault`](crate::Fabric::add_fault). It applies to every request until
/// it is narrowed. Where several apply, the oldest wins.
#[derive(Clone, Copy, Debug, FromBytes)]
#[repr(C)]
#[must_use]
pub struct Fault {
    pub(crate) id: FaultId,
    pub(crate) hits: u64,
    skip: u64,
    times: u64,
    chance: u64,
    from: Pattern,
    to: Pattern,
    kind: u8,
    status: u8,
    operations: u8,
}

impl Fault {
    fn new(kind: u8, status: u8) -> Self {
        let (from, to) = (Pattern::ALL, Pattern::ALL);
        Self {
            id: FaultId(0),
            hits: 0,
            skip: 0,
            times: u64::MAX,
            chance: ALWAYS,
            from,
            to,
            kind,
            status,
            operations: !0,
        }
    }

    /// Requests wait in the network, their buffers untouched, until the fault is removed.
    pub fn hold() -> Self {
        Self::new(kind::HOLD, status::OK)
    }

    /// Requests complete at once with `status` (see `efa_io::cq::status`), undelivered.
    pub fn fail(status: u8) -> Self {
        Self::new(kind::FAIL, status)
    }

    /// Requests take effect at the peer, and then complete with `status`.
    pub fn fail_after_delivery(status: u8) -> Self {
        Self::new(kind::FAIL_DELIVERED, status)
    }

    /// Sends find no receive posted, and are retried as their queue pair is set to.
    pub fn not_ready() -> Self {
        Self::new(kind::NOT_READY, status::OK).only(Operation::Send)
    }

    /// Nothing passes in one direction. Requests that way are lost; those the other way arrive
    /// and lose their answer. Both fail after `Config::timeout`: with status 15 if the peer's NIC
    /// has never answered that queue pair, and otherwise with 13.
    pub fn partition() -> Self {
        Self::new(kind::PARTITION, status::OK)
    }

    /// A request puts its own queue pair in the error state, as [`Fabric::stop`](crate::Fabric::stop)
    /// does, and is flushed undelivered.
    pub fn stop() -> Self {
        Self::new(kind::STOP, status::OK)
    }

    /// Creating an address handle fails with `EINVAL`.
    pub fn refuse_handles() -> Self {
        Self::new(kind::REFUSE_HANDLES, status::OK)
    }

    /// Only from this host.
    pub fn from_host(self, host: usize) -> Self {
        Self { from: Pattern { host: host as u32, ..self.from }, ..self }
    }

    /// Only to this host.
    pub fn to_host(self, host: usize) -> Self {
        Self { to: Pattern { host: host as u32, ..self.to }, ..self }
    }

    /// Only from this NIC.
    pub fn from_nic(self, nic: NicId) -> Self {
        Self { from: Pattern { nic: nic.index as u32, ..self.from }, ..self }.from_host(nic.host)
    }

    /// Only to this NIC.
    pub fn to_nic(self, nic: NicId) -> Self {
        Self { to: Pattern { nic: nic.index as u32, ..self.to }, ..self }.to_host(nic.host)
    }

    /// Only from queue pairs with this number.
    pub fn from_qp(self, number: u16) -> Self {
        Self { from: Pattern { qp: number.into(), ..self.from }, ..self }
    }

    /// Only to queue pairs with this number.
    pub fn to_qp(self, number: u16) -> Self {
        Self { to: Pattern { qp: number.into(), ..self.to }, ..self }
    }

    /// Only this kind of request.
    pub fn only(self, operation: Operation) -> Self {
        Self { operations: 1 << operation as u8, ..self }
    }

    /// Only RDMA reads and writes.
    pub fn only_rdma(self) -> Self {
        Self { operations: 1 << sq::OP_READ | 1 << sq::OP_WRITE, ..self }
    }

    /// Lets the first `skip` matching requests pass.
    pub fn after(self, skip: u64) -> Self {
        Self { skip, ..self }
    }

    /// Strikes at most `times` requests.
    pub fn times(self, times: u64) -> Self {
        Self { times, ..self }
    }

    /// Strikes each request with this probability, drawn from `Config::seed`.
    pub fn probability(self, probability: f64) -> Self {
        Self { chance: (probability * ALWAYS as f64) as u64, ..self }
    }

    /// Tries the rule on a request.
    pub(crate) fn strike(
        &mut self,
        from: End,
        to: End,
        operation: Operation,
        dice: &mut fastrand::Rng,
    ) -> Option<Effect> {
        let forward = self.from.matches(from) && self.to.matches(to);
        let effect = match self.kind {
            kind::PARTITION if forward => Effect::Lose,
            kind::PARTITION if self.from.matches(to) && self.to.matches(from) => Effect::LoseAnswer,
            kind::HOLD if forward => Effect::Hold(self.id),
            kind::FAIL if forward => Effect::Fail(self.status),
            kind::FAIL_DELIVERED if forward => Effect::FailDelivered(self.status),
            kind::NOT_READY if forward => Effect::NotReady,
            kind::STOP if forward => Effect::Stop,
            _ => return None,
        };
        (self.operations & 1 << operation as u8 != 0 && self.fires(dice)).then_some(effect)
    }

    /// Tries the rule on the creation of an address handle.
    pub(crate) fn refuses(&mut self, from: NicId, to: NicId, dice: &mut fastrand::Rng) -> bool {
        let [from, to] = [from, to].map(|nic| End { nic, qp: 0 });
        self.kind == kind::REFUSE_HANDLES
            && self.from.matches(from)
            && self.to.matches(to)
            && self.fires(dice)
    }

    fn fires(&mut self, dice: &mut fastrand::Rng) -> bool {
        if self.skip > 0 {
            self.skip -= 1;
            return false;
        }
        let fires = self.hits < self.times && dice.u64(..ALWAYS) < self.chance;
        self.hits += u64::from(fires);
        fires
    }
}
