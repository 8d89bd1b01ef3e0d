//! A send queue entry, and the rules of its format.

use efa_fabric::{Operation, Profile};
use efa_io::{
    LKEY_MASK,
    cq::status,
    sq::{self, Buffer, Meta},
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::QueueSetup;

/// `ctrl3`: the only processing hint that is defined.
const PACKET_RATE_HINT: u8 = 0x01;
/// `ctrl1`: the reserved bit.
const CTRL1_RESERVED: u8 = 0x40;
/// Most local buffers of a send.
const SEND_BUFFERS: usize = 2;

/// A broken rule, with the status that the request gets.
pub type Breach = (u8, String);

/// An entry of either width. A narrow one is followed by zeroes.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Entry {
    pub meta: Meta,
    body: [Buffer; 6],
}

fn require(holds: bool, status: u8, rule: impl FnOnce() -> String) -> Result<(), Breach> {
    if holds { Ok(()) } else { Err((status, rule())) }
}

impl Entry {
    pub fn code(&self) -> u8 {
        self.meta.ctrl1 & sq::CTRL1_OP_MASK
    }

    /// An unknown code fails `check`.
    pub fn operation(&self) -> Operation {
        match self.code() {
            sq::OP_READ => Operation::Read,
            sq::OP_WRITE => Operation::Write,
            _ => Operation::Send,
        }
    }

    pub fn is_inline(&self) -> bool {
        self.meta.ctrl1 & sq::CTRL1_INLINE != 0
    }

    pub fn is_hinted(&self) -> bool {
        self.meta.ctrl3 & PACKET_RATE_HINT != 0
    }

    pub fn immediate(&self) -> Option<u32> {
        (self.meta.ctrl1 & sq::CTRL1_IMMEDIATE != 0).then_some(self.meta.immediate)
    }

    /// The target of an RDMA.
    pub fn remote(&self) -> Buffer {
        self.body[0]
    }

    /// What follows the meta descriptor and any remote buffer.
    fn data(&self) -> &[Buffer] {
        &self.body[usize::from(self.operation() != Operation::Send)..]
    }

    /// The payload of a checked entry, if it is inline.
    pub fn inline(&self) -> &[u8] {
        if self.is_inline() { &self.data().as_bytes()[..self.meta.length.into()] } else { &[] }
    }

    /// The local buffers of a checked entry.
    pub fn local(&self) -> &[Buffer] {
        if self.is_inline() { &[] } else { &self.data()[..self.meta.length.into()] }
    }

    /// Payload bytes of a checked entry.
    pub fn length(&self) -> usize {
        self.inline().len() + self.local().iter().map(|buffer| buffer.length as usize).sum::<usize>()
    }

    /// Checks all that can be checked without the device's tables.
    pub fn check(&self, phase: u8, queue: &QueueSetup, profile: &Profile) -> Result<(), Breach> {
        self.check_meta(phase, queue)?;
        self.check_operation(queue, profile)?;
        self.check_data(queue, profile)
    }

    fn check_meta(&self, phase: u8, queue: &QueueSetup) -> Result<(), Breach> {
        let (meta, malformed) = (&self.meta, status::LOCAL_QP_ERROR);
        require(meta.ctrl1 & sq::CTRL1_META != 0, malformed, || {
            "the doorbell covers an unwritten entry".into()
        })?;
        require(meta.ctrl2 & sq::CTRL2_PHASE == phase, malformed, || format!("the phase is not {phase}"))?;
        require(meta.ctrl2 & sq::CTRL2_FIXED == sq::CTRL2_FIXED, malformed, || {
            "first, last and completion are not all set".into()
        })?;
        let clean = meta.ctrl1 & CTRL1_RESERVED == 0
            && meta.ctrl2 & !(sq::CTRL2_FIXED | sq::CTRL2_PHASE) == 0
            && meta.ctrl3 & !PACKET_RATE_HINT == 0
            && meta.reserved == 0
            && meta.reserved2 == [0; 6]
            && (queue.long_ids || meta.req_id_high == [0; 3])
            && (self.immediate().is_some() || meta.immediate == 0);
        require(clean, malformed, || "a reserved bit is set".into())
    }

    fn check_operation(&self, queue: &QueueSetup, profile: &Profile) -> Result<(), Breach> {
        let supported = match self.code() {
            sq::OP_SEND => true,
            _ if queue.datagram => false,
            sq::OP_READ => profile.read && !self.is_inline() && self.immediate().is_none(),
            sq::OP_WRITE => {
                profile.write && (!self.is_inline() || profile.wide && queue.entry_size == sq::WIDE_SIZE)
            }
            _ => false,
        };
        require(supported, status::LOCAL_UNSUPPORTED, || {
            format!(
                "{}operation {} is unsupported here",
                if self.is_inline() { "inline " } else { "" },
                self.code()
            )
        })
    }

    fn check_data(&self, queue: &QueueSetup, profile: &Profile) -> Result<(), Breach> {
        let (count, send) = (usize::from(self.meta.length), self.operation() == Operation::Send);
        let malformed = status::LOCAL_QP_ERROR;
        if self.is_inline() {
            let limit = if queue.entry_size == sq::WIDE_SIZE && profile.wide {
                sq::WIDE_INLINE
            } else {
                sq::NARROW_INLINE
            };
            require(count <= limit, status::LOCAL_TOO_LONG, || {
                format!("{count} inline bytes exceed the limit of {limit}")
            })?;
        } else {
            require(if send { count <= SEND_BUFFERS } else { count == 1 }, malformed, || {
                format!("it has {count} local buffers")
            })?;
        }
        let used = self.inline().len() + self.local().as_bytes().len();
        let clean = self.data().as_bytes()[used..].iter().fold(0, |bits, byte| bits | byte) == 0;
        require(clean, malformed, || "unused bytes are not zero".into())?;
        require(self.local().iter().all(|buffer| buffer.key <= LKEY_MASK), malformed, || {
            "a reserved bit of a key is set".into()
        })?;
        let (length, limit) =
            (self.length(), if send { profile.max_message } else { profile.max_rdma } as usize);
        require(length <= limit, status::LOCAL_TOO_LONG, || {
            format!("{length} bytes exceed the limit of {limit}")
        })?;
        require(send || self.remote().length as usize == length, status::LOCAL_TOO_LONG, || {
            format!("the remote length is {} and the local one {length}", self.remote().length)
        })
    }
}
