//! The queues of the columns that have no protocol. Nothing is ever destroyed.

use std::mem::{ManuallyDrop, forget};

use anyhow::Result;
use efa_io::sq;
use efa_verbs::{Nic, Options, QueuePair, Rings, sys};
use ucx_client::Buffer;

use crate::case::{BARE_SENDS, Case, Verb};

pub const MAX_SEND: usize = efa_fabric::Profile::V3.max_message as usize;
pub const RECEIVES: usize = 1024;
pub const QKEY: u32 = 0x1234;

/// The size of a receive buffer: just enough cache lines.
pub fn receive_size(verb: Verb, case: &Case) -> usize {
    if verb == Verb::Send { case.size.next_multiple_of(64) } else { 64 }
}

/// A queue pair of the floor, and its rings.
pub struct Queues {
    pub pair: ManuallyDrop<QueuePair>,
    pub rings: Rings,
}

impl Queues {
    /// With 128-byte entries if `wide`.
    pub fn open(nic: &str, wide: bool) -> Result<Self> {
        let options = Options {
            inline_size: if wide { sq::WIDE_INLINE } else { sq::NARROW_INLINE } as u32,
            sq_depth: BARE_SENDS as u32,
            rq_depth: RECEIVES as u32,
            cq_depth: (BARE_SENDS + RECEIVES) as u32,
            qkey: QKEY,
            ..Options::default()
        };
        let pair = ManuallyDrop::new(QueuePair::create(&Nic::open(nic)?, &options)?);
        Ok(Self { rings: pair.rings()?, pair })
    }

    /// Creates an address handle for the peer's device, and returns its number.
    pub fn address(&self, peer: &Self) -> Result<u16> {
        Ok(self.pair.nic().create_handle(peer.pair.nic().gid()?)?.number)
    }

    /// Registers a buffer for good, and returns its local and its remote key.
    pub fn register(&self, buffer: &Buffer) -> Result<(u32, u32)> {
        let access = sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_WRITE;
        forget(buffer.clone());
        // SAFETY: the buffer is never unmapped, and is only ever copied in and out.
        let region = unsafe { self.pair.nic().register(buffer.address(), buffer.size(), access, None) }?;
        Ok((region.lkey & efa_io::LKEY_MASK, region.rkey))
    }
}
