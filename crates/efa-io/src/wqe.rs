//! Builds and decodes whole send queue entries, held as 8-byte words in ordinary memory.
//!
//! A built entry has request id and phase zero. Whoever posts it adds them.

use zerocopy::{FromBytes, IntoBytes, transmute};

use crate::LKEY_MASK;
use crate::sq::{self, Buffer, Meta};

/// A standard entry.
pub type Narrow = [u64; sq::NARROW_SIZE / 8];
/// A wide entry.
pub type Wide = [u64; sq::WIDE_SIZE / 8];

/// Words before an entry's buffers or inline data.
const META_WORDS: usize = 4;
/// Words in a [`Buffer`].
const BUFFER_WORDS: usize = 2;

/// A value in the place that a field of [`Meta`] has in its word.
macro_rules! field {
    ($name:ident, $value:expr) => {
        u64::from($value) << (core::mem::offset_of!(Meta, $name) % 8 * 8)
    };
}

/// The phase, in its place in an entry's first word.
pub const PHASE: u64 = (sq::CTRL2_PHASE as u64) << (core::mem::offset_of!(Meta, ctrl2) * 8);
/// The packet-rate hint, in its place in an entry's second word.
pub const PACKET_RATE_HINT: u64 =
    (sq::CTRL3_PACKET_RATE as u64) << (core::mem::offset_of!(Meta, ctrl3) % 8 * 8);
/// The longest write that is given that hint, which is about what one packet holds.
pub const SMALL_WRITE: u32 = 8192;

/// A peer's queue pair, as its bits of an entry's first three words.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Destination([u64; 3]);

impl Destination {
    /// The queue pair `qp` with `qkey`, on the device that has the address handle number `ah`.
    #[inline(always)]
    pub fn new(ah: u16, qp: u16, qkey: u32) -> Self {
        Self([field!(dest_qp, qp), field!(ah, ah), field!(qkey, qkey)])
    }

    /// The arguments of [`Self::new`].
    #[inline(always)]
    pub fn parts(self) -> (u16, u16, u32) {
        let meta: Meta = transmute!([self.0[0], self.0[1], self.0[2], 0]);
        (meta.ah, meta.dest_qp, meta.qkey)
    }
}

/// The start of a range in the peer's registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// Address in the peer's process.
    pub address: u64,
    /// Remote key.
    pub key: u32,
}

/// Bytes that the CPU can copy into an entry or a buffer.
pub trait Payload {
    /// Number of bytes.
    fn length(&self) -> usize;

    /// Copies the bytes to the start of `target`, which is long enough.
    fn copy_to(&self, target: &mut [u8]);

    /// Fills `words`, which are many enough, with the bytes and then zeros.
    #[inline(always)]
    fn copy_to_words(&self, words: &mut [u64]) {
        words.fill(0);
        self.copy_to(words.as_mut_bytes());
    }
}

impl Payload for [u8] {
    #[inline(always)]
    fn length(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn copy_to(&self, target: &mut [u8]) {
        let target = &mut target[..self.len()];
        match self.len() {
            8..=16 => copy_ends::<8>(self, target),
            17..=32 => copy_ends::<16>(self, target),
            33..=64 => copy_ends::<32>(self, target),
            _ => target.copy_from_slice(self),
        }
    }

    /// Sets whole words at fixed places, so that they can go to the ring straight from registers.
    #[inline(always)]
    fn copy_to_words(&self, words: &mut [u64]) {
        let (whole, tail) = self.as_chunks();
        let last = if tail.is_empty() { 0 } else { partial_word(tail) };
        for (index, word) in words.iter_mut().enumerate() {
            *word = match whole.get(index) {
                Some(bytes) => u64::from_le_bytes(*bytes),
                None if index == whole.len() => last,
                None => 0,
            };
        }
    }
}

/// Copies from `N` to twice `N` bytes, with no call.
#[inline(always)]
fn copy_ends<const N: usize>(source: &[u8], target: &mut [u8]) {
    let last = source.len() - N;
    target[..N].copy_from_slice(&source[..N]);
    target[last..][..N].copy_from_slice(&source[last..][..N]);
}

/// Fewer than eight bytes, padded with zeros.
#[inline(always)]
fn partial_word(bytes: &[u8]) -> u64 {
    match (bytes.first_chunk(), bytes.last_chunk()) {
        (Some(low), Some(high)) => {
            u64::from(u32::from_le_bytes(*low))
                | u64::from(u32::from_le_bytes(*high)) << (8 * (bytes.len() - 4))
        }
        _ => bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
    }
}

/// An 8-byte header and the bytes that follow it.
#[derive(Clone, Copy, Debug)]
pub struct Prefixed<'a>(pub u64, pub &'a [u8]);

impl Payload for Prefixed<'_> {
    #[inline(always)]
    fn length(&self) -> usize {
        8 + self.1.len()
    }

    #[inline(always)]
    fn copy_to(&self, target: &mut [u8]) {
        target[..8].copy_from_slice(&self.0.to_le_bytes());
        self.1.copy_to(&mut target[8..]);
    }

    #[inline(always)]
    fn copy_to_words(&self, words: &mut [u64]) {
        words[0] = self.0;
        self.1.copy_to_words(&mut words[1..]);
    }
}

/// The direction of an RDMA.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Rdma {
    /// From the peer's memory.
    Read = sq::OP_READ,
    /// To the peer's memory.
    Write = sq::OP_WRITE,
}

/// The entry has no room for the payload, or no inline form of the operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NotInline;

/// Where the data of a decoded entry is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data<'a> {
    /// In the entry.
    Inline(&'a [u8]),
    /// In registered memory.
    Buffers(&'a [Buffer]),
}

/// The operation of a decoded entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// A send with this immediate.
    Send(u32),
    /// A read or write of the peer's memory.
    Rdma(Rdma, Remote),
}

/// A send queue entry of either width. Each `set_` method overwrites all of it.
pub trait Wqe: Copy + Default + AsRef<[u64]> + AsMut<[u64]> + 'static {
    /// Most inline bytes.
    const INLINE: usize;
    /// Whether an RDMA write can be inline.
    const INLINE_WRITE: bool;

    /// A send that carries `payload` in the entry.
    #[inline(always)]
    fn set_inline_send(
        &mut self,
        to: Destination,
        immediate: u32,
        payload: &(impl Payload + ?Sized),
    ) -> Result<(), NotInline> {
        let length = payload.length();
        if length > Self::INLINE {
            return Err(NotInline);
        }
        let control = sq::OP_SEND | sq::CTRL1_IMMEDIATE | sq::CTRL1_INLINE;
        let (inline, unused) = start(self, to, control, length, immediate).split_at_mut(Self::INLINE / 8);
        payload.copy_to_words(inline);
        unused.fill(0);
        Ok(())
    }

    /// A send of one or two registered buffers.
    #[inline(always)]
    fn set_send(&mut self, to: Destination, immediate: u32, first: Buffer, second: Option<Buffer>) {
        let count = 1 + usize::from(second.is_some());
        let body = start(self, to, sq::OP_SEND | sq::CTRL1_IMMEDIATE, count, immediate);
        put_local(body, first);
        put_local(&mut body[BUFFER_WORDS..], second.unwrap_or_default());
        body[2 * BUFFER_WORDS..].fill(0);
    }

    /// An RDMA between `local` and as many bytes at `remote`.
    #[inline(always)]
    fn set_rdma(&mut self, to: Destination, direction: Rdma, remote: Remote, local: Buffer) {
        let body = start(self, to, direction as u8, 1, 0);
        put_remote(body, remote, local.length);
        put_local(&mut body[BUFFER_WORDS..], local);
        body[2 * BUFFER_WORDS..].fill(0);
    }

    /// An RDMA write that carries `payload` in the entry. A standard entry refuses every length,
    /// and a wide one refuses zero, which the device does not take inline.
    #[inline(always)]
    fn set_inline_write(&mut self, to: Destination, remote: Remote, payload: &[u8]) -> Result<(), NotInline> {
        if !Self::INLINE_WRITE || payload.is_empty() || payload.len() > Self::INLINE {
            return Err(NotInline);
        }
        let body = start(self, to, sq::OP_WRITE | sq::CTRL1_INLINE, payload.len(), 0);
        put_remote(body, remote, payload.len() as u32);
        payload.copy_to_words(&mut body[BUFFER_WORDS..]);
        Ok(())
    }

    /// The immediate of a send.
    fn immediate(&self) -> u32 {
        meta_of(self).immediate
    }

    /// Whether it is an RDMA write of at most [`SMALL_WRITE`] bytes.
    #[inline(always)]
    fn is_small_write(&self) -> bool {
        let remote_length = self.as_ref()[META_WORDS] as u32;
        meta_of(self).ctrl1 & sq::CTRL1_OP_MASK == sq::OP_WRITE && remote_length <= SMALL_WRITE
    }

    /// Takes apart an entry that the `set_` methods built.
    #[inline(always)]
    fn decode(&self) -> (Destination, Operation, Data<'_>) {
        let meta = meta_of(self);
        let mut body = &self.as_ref()[META_WORDS..];
        let operation = match meta.ctrl1 & sq::CTRL1_OP_MASK {
            sq::OP_SEND => Operation::Send(meta.immediate),
            code => {
                let Buffer { address, key, .. } = transmute!([body[0], body[1]]);
                body = &body[BUFFER_WORDS..];
                let direction = if code == sq::OP_READ { Rdma::Read } else { Rdma::Write };
                Operation::Rdma(direction, Remote { address, key })
            }
        };
        let length = usize::from(meta.length);
        let data = if meta.ctrl1 & sq::CTRL1_INLINE != 0 {
            Data::Inline(&body.as_bytes()[..length])
        } else {
            let buffers = <[Buffer]>::ref_from_bytes(body[..length * BUFFER_WORDS].as_bytes());
            Data::Buffers(buffers.unwrap_or_default())
        };
        (Destination::new(meta.ah, meta.dest_qp, meta.qkey), operation, data)
    }
}

impl Wqe for Narrow {
    const INLINE: usize = sq::NARROW_INLINE;
    const INLINE_WRITE: bool = false;
}

impl Wqe for Wide {
    const INLINE: usize = sq::WIDE_INLINE;
    const INLINE_WRITE: bool = true;
}

/// The first word of `entry` as it goes into the ring. `phase` is zero or [`PHASE`].
#[inline(always)]
pub fn first_word(entry: &impl Wqe, req_id: u16, phase: u64) -> u64 {
    entry.as_ref()[0] | field!(req_id, req_id) | phase
}

/// Writes the meta descriptor, and returns the rest of the entry.
#[inline(always)]
fn start(entry: &mut impl Wqe, to: Destination, control: u8, length: usize, immediate: u32) -> &mut [u64] {
    // Put together as whole words: a word loaded from narrower stores stalls the CPU.
    let words = [
        field!(ctrl1, sq::CTRL1_META | control)
            | field!(ctrl2, sq::CTRL2_FIXED)
            | to.0[0]
            | field!(length, length as u16),
        field!(immediate, immediate) | to.0[1],
        to.0[2],
        0,
    ];
    let (head, body) = entry.as_mut().split_at_mut(META_WORDS);
    head.copy_from_slice(&words);
    body
}

#[inline(always)]
fn meta_of(entry: &impl Wqe) -> Meta {
    let words = entry.as_ref();
    transmute!([words[0], words[1], words[2], words[3]])
}

#[inline(always)]
fn put_local(words: &mut [u64], buffer: Buffer) {
    put(words, Buffer { key: buffer.key & LKEY_MASK, ..buffer });
}

#[inline(always)]
fn put_remote(words: &mut [u64], remote: Remote, length: u32) {
    put(words, Buffer { length, key: remote.key, address: remote.address });
}

#[inline(always)]
fn put(words: &mut [u64], buffer: Buffer) {
    words[0] = u64::from(buffer.length) | u64::from(buffer.key) << 32;
    words[1] = buffer.address;
}

#[cfg(test)]
mod tests {
    use super::*;

    const TO: Destination = Destination([0x0304 << 32, 0x0102 << 32, 0x0506_0708]);
    const REMOTE: Remote = Remote { address: 0x1000, key: 0xaabb_ccdd };

    #[test]
    fn inline_send_has_the_device_layout() {
        let mut entry = [u64::MAX; 8];
        entry.set_inline_send(TO, 0x1122_3344, &Prefixed(7, b"abc")).unwrap();
        assert_eq!(entry, [0x000b_0304_1cb0_0000, 0x0102_1122_3344, 0x0506_0708, 0, 7, 0x63_6261, 0, 0]);
        assert_eq!(first_word(&entry, 0xbeef, PHASE), 0x000b_0304_1db0_beef);
    }

    #[test]
    fn inline_data_round_trips_at_every_length() {
        let bytes: [u8; 81] = core::array::from_fn(|i| i as u8 + 1);
        let mut entry = Wide::default();
        for length in 1..=80 {
            entry.set_inline_write(TO, REMOTE, &bytes[..length]).unwrap();
            assert_eq!(
                entry.decode(),
                (TO, Operation::Rdma(Rdma::Write, REMOTE), Data::Inline(&bytes[..length]))
            );
            assert!(entry.as_bytes()[48 + length..].iter().all(|&byte| byte == 0));
        }
        assert_eq!(entry.set_inline_write(TO, REMOTE, &bytes), Err(NotInline));
        assert_eq!(entry.set_inline_send(TO, 0, &bytes[..]), Err(NotInline));
    }

    #[test]
    fn standard_entry_refuses_inline_write_at_every_length() {
        for length in 0..=32 {
            assert_eq!(Narrow::default().set_inline_write(TO, REMOTE, &[0; 32][..length]), Err(NotInline));
        }
    }
}
