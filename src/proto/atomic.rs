//! Atomic operations and their answers, as values and on the wire.

use efa_io::wqe::Remote;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes, transmute};

/// Most atomic operations that a connection has unanswered.
pub const MAX_UNANSWERED: usize = 512;

/// What an atomic operation does with its operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Operator {
    Add,
    And,
    Or,
    Xor,
    Swap,
    CompareSwap,
}

/// The size of the word, whose bytes are the discriminant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Width {
    Bits32 = 4,
    Bits64 = 8,
}

/// An operation on a word of the peer's registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic {
    /// The word.
    pub remote: Remote,
    /// Its size.
    pub width: Width,
    /// What to do.
    pub operator: Operator,
    /// What to do it with.
    pub operand: u64,
    /// What the word must hold for [`Operator::CompareSwap`] to change it.
    pub compare: u64,
}

/// Why a target has not carried an operation out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
#[allow(missing_docs, reason = "each has its message")]
pub enum Denial {
    #[error("its remote key is wrong or stale; keep the remote buffer registered, and use its current key")]
    Key = 1,
    #[error("its word is outside the remote region; stay inside the registered range")]
    Range,
    #[error("its address is not a multiple of its size; align the word")]
    Alignment,
    #[error("the remote region is read-only; register writable memory")]
    ReadOnly,
    #[error("its word is in GPU memory, which EFA has no atomics for; keep the word in host memory")]
    DeviceMemory,
    #[error("the peer does not understand it; use one plugin release everywhere")]
    Malformed,
}

#[derive(TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PackedAtomic {
    address: U64,
    operand: U64,
    compare: U64,
    key: U32,
    operator: Operator,
    width: Width,
    fetches: bool,
    reserved: u8,
}

impl Atomic {
    /// The payload of its packet. It `fetches` if the sender wants the value from before.
    #[inline(always)]
    pub fn emit(&self, fetches: bool) -> [u8; size_of::<PackedAtomic>()] {
        transmute!(PackedAtomic {
            address: self.remote.address.into(),
            operand: self.operand.into(),
            compare: self.compare.into(),
            key: self.remote.key.into(),
            operator: self.operator,
            width: self.width,
            fetches,
            reserved: 0,
        })
    }

    /// The operation, and whether it fetches.
    pub fn parse(payload: &[u8]) -> Option<(Self, bool)> {
        let PackedAtomic { address, operand, compare, key, operator, width, fetches, .. } =
            PackedAtomic::try_read_from_bytes(payload).ok()?;
        let remote = Remote { address: address.get(), key: key.get() };
        Some((Self { remote, width, operator, operand: operand.get(), compare: compare.get() }, fetches))
    }
}

/// Says that a run of a connection's atomic operations has been dealt with. All but the last have
/// succeeded, and have fetched nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer {
    /// How many operations the connection had before the run.
    pub first: u32,
    /// How many are in it.
    pub count: u16,
    /// What came of the last: the value from before it, or why it did nothing.
    pub outcome: Result<u64, Denial>,
}

/// The connection that an answer is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Addressee {
    /// Its number.
    pub conn_sn: u32,
    /// The qkey of its interface.
    pub qkey: u32,
    /// The qkey of its peer, who answers.
    pub peer_qkey: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PackedAnswer {
    value: U64,
    first: U32,
    count: U16,
    denial: u8,
    reserved: u8,
    conn_sn: U32,
    qkey: U32,
    peer_qkey: U32,
}

impl Answer {
    /// The payload of its packet.
    #[inline(always)]
    pub fn emit(&self, to: Addressee) -> [u8; size_of::<PackedAnswer>()] {
        transmute!(PackedAnswer {
            value: self.outcome.unwrap_or(0).into(),
            first: self.first.into(),
            count: self.count.into(),
            denial: self.outcome.err().map_or(0, |denial| denial as u8),
            reserved: 0,
            conn_sn: to.conn_sn.into(),
            qkey: to.qkey.into(),
            peer_qkey: to.peer_qkey.into(),
        })
    }

    /// The answer, and whom it is for.
    pub fn parse(payload: &[u8]) -> Option<(Self, Addressee)> {
        let packed = PackedAnswer::read_from_bytes(payload).ok()?;
        let outcome = match packed.denial {
            0 => Ok(packed.value.get()),
            code => Err(Denial::try_read_from_bytes(&[code]).unwrap_or(Denial::Malformed)),
        };
        let to = Addressee {
            conn_sn: packed.conn_sn.get(),
            qkey: packed.qkey.get(),
            peer_qkey: packed.peer_qkey.get(),
        };
        let count = Some(packed.count.get()).filter(|&count| (1..=MAX_UNANSWERED).contains(&count.into()))?;
        Some((Self { first: packed.first.get(), count, outcome }, to))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_operation_has_fixed_bytes_and_no_other_operators() {
        let remote = Remote { address: 1, key: 4 };
        let atomic =
            Atomic { remote, width: Width::Bits32, operator: Operator::CompareSwap, operand: 2, compare: 3 };
        let mut bytes = atomic.emit(true);
        assert_eq!([bytes[0], bytes[8], bytes[16]], [1, 2, 3]);
        assert_eq!(bytes[24..], [4, 0, 0, 0, 5, 4, 1, 0]);
        assert_eq!(Atomic::parse(&bytes), Some((atomic, true)));
        bytes[28] = 6;
        assert_eq!(Atomic::parse(&bytes), None);
    }

    #[test]
    fn an_answer_has_fixed_bytes_and_is_never_empty() {
        let to = Addressee { conn_sn: 4, qkey: 5, peer_qkey: 6 };
        let answer = Answer { first: 1, count: 2, outcome: Err(Denial::Alignment) };
        assert_eq!(answer.emit(to)[8..], [1, 0, 0, 0, 2, 0, 3, 0, 4, 0, 0, 0, 5, 0, 0, 0, 6, 0, 0, 0]);
        assert_eq!(Answer::parse(&answer.emit(to)), Some((answer, to)));
        assert_eq!(Answer::parse(&Answer { count: 0, ..answer }.emit(to)), None);
    }
}
