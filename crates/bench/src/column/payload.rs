//! The bytes that a row moves, and the checks that they arrived.

use std::{cell::Cell, ptr, slice};

use anyhow::{Result, ensure};
use ucx_client::Buffer;

use crate::case::{Case, LEAST_PIECE};

/// Size of the memory over which pieces are scattered.
const SCATTER_SPAN: usize = 64 << 20;

/// One message: a range of the source, and the range of the sink where it belongs.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Piece {
    pub from: *mut u8,
    pub to: *mut u8,
    pub len: usize,
}

/// The buffers of a row. They are never freed, so pieces stay valid.
pub struct Payload {
    pub source: Buffer,
    pub sink: Buffer,
    /// A timed burst. As in `ucx_perftest`, its messages share one buffer, unless they are scattered.
    pub timed: &'static [Piece],
    /// A burst whose messages all differ in content and place.
    pub distinct: &'static [Piece],
    pub inbox: &'static Inbox,
    get: bool,
    random: fastrand::Rng,
}

impl Payload {
    pub fn new(case: &Case) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let span = if case.scatter { SCATTER_SPAN } else { case.size * case.burst };
        let (source, sink) = (Buffer::new(span), Buffer::new(span));
        std::mem::forget((source.clone(), sink.clone()));
        let place = |index| {
            let (offset, len) = if case.scatter {
                let len = LEAST_PIECE << random.u32(0..=(case.size / LEAST_PIECE).ilog2());
                (random.usize(0..=(span - len) / LEAST_PIECE) * LEAST_PIECE, len)
            } else {
                (index * case.size, case.size)
            };
            Piece { from: source.as_ptr().wrapping_add(offset), to: sink.as_ptr().wrapping_add(offset), len }
        };
        let distinct: &[Piece] = Vec::from_iter((0..case.burst).map(place)).leak();
        let timed = if case.scatter { distinct } else { vec![distinct[0]; case.burst].leak() };
        Self { source, sink, timed, distinct, inbox: Box::leak(Box::default()), get: case.is_get(), random }
    }

    /// The buffer of the side that posts, and that of its peer.
    pub fn local_and_remote(&self) -> (&Buffer, &Buffer) {
        if self.get { (&self.sink, &self.source) } else { (&self.source, &self.sink) }
    }

    /// Gives the source new content, and the sink the opposite in every byte.
    pub fn renew(&mut self) {
        let mut bytes = vec![0; self.source.size()];
        self.random.fill(&mut bytes);
        self.source.write(0, &bytes);
        bytes.iter_mut().for_each(|byte| *byte = !*byte);
        self.sink.write(0, &bytes);
    }

    /// Compares every byte of the distinct burst.
    pub fn verify(&self) -> Result<()> {
        for (index, piece) in self.distinct.iter().enumerate() {
            // SAFETY: both ranges are mapped, and nothing is in flight.
            let same = unsafe {
                slice::from_raw_parts(piece.from, piece.len) == slice::from_raw_parts(piece.to, piece.len)
            };
            ensure!(same, "message {index} of {} bytes arrived with wrong data", piece.len);
        }
        Ok(())
    }
}

/// Takes the messages that are handed to a callback in the transport's buffer.
#[derive(Default)]
pub struct Inbox {
    awaited: Cell<&'static [Piece]>,
    /// Copies each message to the sink, for [`Payload::verify`].
    pub keep: Cell<bool>,
}

impl Inbox {
    #[inline]
    pub fn expect(&self, burst: &'static [Piece]) {
        self.awaited.set(burst);
    }

    #[inline]
    pub fn is_waiting(&self) -> bool {
        !self.awaited.get().is_empty()
    }

    /// The piece that a message of `len` bytes must be.
    #[inline]
    pub fn next(&self, len: usize) -> &'static Piece {
        let (piece, rest) = self.awaited.get().split_first().expect("no message is due");
        assert!(len == piece.len, "a message has the wrong length");
        self.awaited.set(rest);
        piece
    }

    /// Checks a message's length and first byte.
    ///
    /// # Safety
    /// `data` points to `len` bytes.
    #[inline]
    pub unsafe extern "C" fn deliver(&self, data: *const u8, len: usize) {
        let piece = self.next(len);
        // SAFETY: the message and both ranges of the piece have `len` bytes, and at least one.
        unsafe {
            assert!(*data == *piece.from, "a message has wrong data");
            if self.keep.get() {
                ptr::copy_nonoverlapping(data, piece.to, len);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_byte_fails_the_check() {
        let mut payload = Payload::new(&"uct-put-100-x3".parse().unwrap());
        payload.renew();
        assert!(payload.verify().is_err());
        let mut bytes = payload.source.to_vec();
        payload.sink.write(0, &bytes);
        payload.verify().unwrap();
        bytes[299] ^= 1;
        payload.sink.write(0, &bytes);
        assert!(payload.verify().is_err());
    }
}
