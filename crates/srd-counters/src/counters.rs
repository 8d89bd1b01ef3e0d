//! What is counted. Every total only grows, and is a sum of such counters, so that a reader who
//! comes between two stores never sees one fall.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use zerocopy::FromBytes;

/// A number that one thread at a time changes, so it needs no locked instruction.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Counter(AtomicU64);

impl Counter {
    /// The current value.
    #[inline(always)]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// Changes the value.
    #[inline(always)]
    pub fn add(&self, amount: i64) {
        self.0.store(self.get().wrapping_add_signed(amount), Relaxed);
    }
}

/// What an entry of the send queue carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cargo {
    /// Active messages.
    Message,
    /// RDMA writes.
    Put,
    /// RDMA reads.
    Get,
    /// Requests for atomic operations.
    Atomic,
    /// No new operation: a packet of the protocol's own, or one that is sent again.
    Control,
}

/// The entries with one kind of [`Cargo`].
#[derive(Clone, Copy, Debug, Default, FromBytes)]
#[repr(C)]
pub struct Traffic<T> {
    /// Entries with their payload in them.
    pub inline_entries: T,
    /// Entries that name registered memory.
    pub buffer_entries: T,
    /// Operations beyond the first in each entry. So a lone operation is counted by its entry alone.
    pub joined: T,
    /// Payload of the entries.
    pub bytes: T,
}

/// What an interface has done.
#[derive(Clone, Copy, Debug, Default, FromBytes)]
#[repr(C)]
pub struct Counters<T = Counter> {
    /// By [`Cargo`].
    traffic: [Traffic<T>; Cargo::Control as usize + 1],
    /// Entries that shared a later one's doorbell. It falls by one when the last of a batch is rung.
    pub unrung_wqes: T,
    /// Packets taken from the device.
    pub received: T,
    /// Packets that arrived before an earlier one.
    pub reordered: T,
    /// Packets discarded as malformed, replayed or from an unknown sender.
    pub dropped: T,
    /// Packets sent again because the receiver was not ready.
    pub retries: T,
    /// Endpoints that have failed.
    pub peer_errors: T,
    /// Connections from this interface, now.
    pub connections: T,
    /// Live connections to this interface, now.
    pub streams: T,
    /// Requests that wait in software now: the host's pending ones, and those kept for a slot or a retry.
    pub backlog: T,
}

/// A copy of [`Counters`], byte for byte.
pub type Snapshot = Counters<u64>;

impl<T> Counters<T> {
    /// The entries that carry `cargo`.
    #[inline(always)]
    pub fn traffic(&self, cargo: Cargo) -> &Traffic<T> {
        &self.traffic[cargo as usize]
    }
}

impl Counters {
    /// Counts an entry, and the first operation in it. With constant `cargo` and `inline` this is
    /// two additions to memory.
    #[inline(always)]
    pub fn count_entry(&self, cargo: Cargo, inline: bool, bytes: usize) {
        let traffic = self.traffic(cargo);
        if inline { &traffic.inline_entries } else { &traffic.buffer_entries }.add(1);
        traffic.bytes.add(bytes as i64);
    }

    /// Counts operations that share an entry with an earlier one.
    #[inline(always)]
    pub fn count_joined(&self, cargo: Cargo, operations: usize) {
        self.traffic(cargo).joined.add(operations as i64);
    }
}

impl Traffic<u64> {
    /// Entries posted.
    pub fn entries(&self) -> u64 {
        self.inline_entries.wrapping_add(self.buffer_entries)
    }

    /// Operations in them.
    pub fn operations(&self) -> u64 {
        self.entries().wrapping_add(self.joined)
    }
}

impl Snapshot {
    /// The bytes of a snapshot.
    pub const SIZE: usize = size_of::<Self>();

    /// The counters that `bytes` are a copy of.
    pub fn from_bytes(bytes: [u8; Self::SIZE]) -> Self {
        zerocopy::transmute!(bytes)
    }

    /// Entries posted, of every kind.
    pub fn entries(&self) -> u64 {
        self.sum(Traffic::entries)
    }

    /// Those with their payload in them.
    pub fn inline_entries(&self) -> u64 {
        self.sum(|traffic| traffic.inline_entries)
    }

    /// Their payload.
    pub fn bytes(&self) -> u64 {
        self.sum(|traffic| traffic.bytes)
    }

    /// Doorbells rung for them.
    pub fn doorbells(&self) -> u64 {
        self.entries().saturating_sub(self.unrung_wqes)
    }

    fn sum(&self, part: impl Fn(&Traffic<u64>) -> u64) -> u64 {
        self.traffic.iter().map(part).fold(0, u64::wrapping_add)
    }
}

const _: () = assert!(size_of::<Counters>() == Snapshot::SIZE);
