//! The floor: ring writes and polls with no protocol. It rings every send and pays every fence,
//! but has no header, order, credits or request state, and copies nothing that is not inline.

use std::{arch::asm, ptr};

use anyhow::Result;
use efa_io::{cq, rq, sq};
use ucx_client::Buffer;
use zerocopy::transmute;

use super::{
    harness,
    payload::{Inbox, Payload, Piece},
    verbs::{QKEY, Queues, RECEIVES, receive_size},
};
use crate::case::{Call, Case, Verb};

/// Defines a barrier by its instruction on x86-64 and on aarch64.
macro_rules! barrier {
    ($name:ident, $x86:literal, $arm:literal) => {
        #[inline(always)]
        fn $name() {
            // SAFETY: a barrier has no operands.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!($x86, options(nostack, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                asm!($arm, options(nostack, preserves_flags));
            }
        }
    };
}
barrier!(flush_entries, "sfence", "dsb st");
barrier!(publish_receives, "", "dmb oshst");
barrier!(acquire_completion, "", "dmb oshld");

struct Side {
    queues: Queues,
    consumed: u32,
}

impl Side {
    /// Hands each new completion to `handle`, and returns their number.
    #[inline(always)]
    fn poll(&mut self, mut handle: impl FnMut(&Queues, cq::Entry)) -> usize {
        let (ring, start) = (self.queues.rings.cq, self.consumed);
        let mut consumed = start;
        // SAFETY: the index is masked to the ring, and the doorbell is written only if it exists.
        unsafe {
            loop {
                let offset = (consumed & (ring.num_entries - 1)) * ring.entry_size;
                let entry = ring.buffer.add(offset as usize).cast::<cq::Entry>();
                let phase = (&raw const (*entry).flags).read_volatile() & cq::FLAG_PHASE;
                if (phase != 0) != (consumed & ring.num_entries == 0) {
                    break;
                }
                acquire_completion();
                assert!((*entry).status == cq::status::OK, "a request failed");
                handle(&self.queues, *entry);
                consumed = consumed.wrapping_add(1);
            }
            if consumed != start && !ring.doorbell.is_null() {
                ring.doorbell.write_volatile(consumed & 0xffff);
            }
        }
        self.consumed = consumed;
        consumed.wrapping_sub(start) as usize
    }
}

/// The receive buffers, and the count of those posted.
struct Pool {
    start: *mut u8,
    size: usize,
    lkey: u32,
    posted: u16,
}

impl Pool {
    #[inline(always)]
    fn buffer(&self, id: u16) -> *mut u8 {
        self.start.wrapping_add(usize::from(id) * self.size)
    }

    #[inline(always)]
    fn post(&mut self, queues: &Queues, req_id: u16) {
        let (address, length) = (self.buffer(req_id) as u64, self.size as u16);
        let descriptor =
            rq::Descriptor { address, req_id, length, lkey_ctrl: self.lkey | rq::FIRST | rq::LAST };
        let slot = u32::from(self.posted) & (queues.rings.rq.num_entries - 1);
        // SAFETY: the index is masked to the ring.
        unsafe { queues.rings.rq.buffer.cast::<rq::Descriptor>().add(slot as usize).write(descriptor) };
        self.posted = self.posted.wrapping_add(1);
    }

    #[inline(always)]
    fn ring(&self, queues: &Queues) {
        publish_receives();
        // SAFETY: the queue's doorbell.
        unsafe { queues.rings.rq.doorbell.write_volatile(self.posted.into()) };
    }
}

pub struct Link {
    verb: Verb,
    post: fn(&mut Self, &[Piece]),
    /// The first four words of every entry, less its phase.
    meta: [u64; 4],
    lkey: u32,
    rkey: u32,
    posted: u16,
    sender: Side,
    receiver: Side,
    pool: Pool,
    inbox: &'static Inbox,
}

impl Link {
    pub fn open(verb: Verb, case: &Case, payload: &Payload) -> Result<Self> {
        let (near, far) = (Queues::open("efa_0", case.wide)?, Queues::open("efa_1", case.wide)?);
        far.address(&near)?;
        let limit = match verb {
            Verb::Send | Verb::Put if case.wide => sq::WIDE_INLINE,
            Verb::Send => sq::NARROW_INLINE,
            _ => 0,
        };
        let inline = case.size <= limit && case.call != Some(Call::Zcopy);
        let operation = [sq::OP_SEND, sq::OP_WRITE, sq::OP_READ][verb as usize];
        let meta = sq::Meta {
            ctrl1: sq::CTRL1_META | operation | if inline { sq::CTRL1_INLINE } else { 0 },
            ctrl2: sq::CTRL2_FIXED,
            dest_qp: far.pair.number(),
            length: if inline { case.size as u16 } else { 1 },
            ah: near.address(&far)?,
            qkey: QKEY,
            ..Default::default()
        };
        let size = receive_size(verb, case);
        let buffers = Buffer::new(RECEIVES * size);
        let mut pool = Pool { start: buffers.as_ptr(), size, lkey: far.register(&buffers)?.0, posted: 0 };
        (0..RECEIVES as u16).for_each(|id| pool.post(&far, id));
        pool.ring(&far);
        let (local, remote) = payload.local_and_remote();
        Ok(Self {
            verb,
            post: match (case.wide, inline) {
                (false, false) => Self::post_all::<8, false>,
                (false, true) => Self::post_all::<8, true>,
                (true, false) => Self::post_all::<16, false>,
                (true, true) => Self::post_all::<16, true>,
            },
            meta: transmute!(meta),
            lkey: near.register(local)?.0,
            rkey: far.register(remote)?.1,
            posted: 0,
            sender: Side { queues: near, consumed: 0 },
            receiver: Side { queues: far, consumed: 0 },
            pool,
            inbox: payload.inbox,
        })
    }

    /// The `index`th word of an inline payload.
    #[inline(always)]
    fn payload_word(piece: &Piece, index: usize) -> u64 {
        let start = piece.from.wrapping_add(index * 8);
        // SAFETY: only bytes of the piece are read.
        unsafe {
            match piece.len.saturating_sub(index * 8) {
                0 => 0,
                8.. => start.cast::<u64>().read_unaligned(),
                part => (0..part).fold(0, |word, byte| word | u64::from(*start.add(byte)) << (8 * byte)),
            }
        }
    }

    fn post_all<const WORDS: usize, const INLINE: bool>(&mut self, burst: &[Piece]) {
        let (ring, &mut Self { verb, meta, lkey, rkey, mut posted, .. }) =
            (self.sender.queues.rings.sq, &mut *self);
        for piece in burst {
            let range = |key: u32, start: *mut u8| [piece.len as u64 | u64::from(key) << 32, start as u64];
            let (local, remote) =
                if verb == Verb::Get { (piece.to, piece.from) } else { (piece.from, piece.to) };
            let slot = (u32::from(posted) & (ring.num_entries - 1)) as usize;
            let phase = u64::from(u32::from(posted) & ring.num_entries != 0) << 24;
            let mut next = ring.buffer.cast::<u64>().wrapping_add(slot * WORDS);
            let mut store = |word| {
                // SAFETY: the slot is masked to the ring, and each branch below stores `WORDS` words.
                unsafe { ptr::write_volatile(next, word) };
                next = next.wrapping_add(1);
            };
            let mut finish = |head: &[u64]| {
                [meta[0] | phase, meta[1], meta[2], 0].iter().chain(head).for_each(|&word| store(word));
                let mut rest = WORDS - 4 - head.len();
                if !INLINE {
                    range(lkey, local).into_iter().for_each(&mut store);
                    rest -= 2;
                }
                (0..rest).for_each(|index| store(if INLINE { Self::payload_word(piece, index) } else { 0 }));
            };
            flush_entries();
            if verb == Verb::Send {
                finish(&[])
            } else {
                finish(&range(rkey, remote))
            }
            flush_entries();
            posted = posted.wrapping_add(1);
            // SAFETY: the queue's doorbell.
            unsafe { ring.doorbell.write_volatile(posted.into()) };
        }
        self.posted = posted;
    }
}

impl harness::Link for Link {
    #[inline]
    fn post(&mut self, burst: &'static [Piece]) {
        if self.verb == Verb::Send {
            self.inbox.expect(burst);
        }
        (self.post)(self, burst);
    }

    #[inline]
    fn poll_sender(&mut self) -> usize {
        self.sender.poll(|_, _| ())
    }

    #[inline]
    fn poll_receiver(&mut self) -> usize {
        let Self { receiver, pool, inbox, .. } = self;
        let count = receiver.poll(|queues, entry| {
            // SAFETY: the device has put `length` bytes in the buffer that the id names.
            unsafe { inbox.deliver(pool.buffer(entry.req_id), entry.length.into()) };
            pool.post(queues, entry.req_id);
        });
        if count > 0 {
            pool.ring(&receiver.queues);
        }
        count
    }

    #[inline]
    fn sending(&self) -> usize {
        0
    }

    #[inline]
    fn receiving(&self) -> bool {
        self.inbox.is_waiting()
    }
}
