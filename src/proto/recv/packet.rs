//! A packet that waits for its turn, and the messages that the host gets out of it.

use zerocopy::IntoBytes;

use super::buffers::{RxBuffer, RxPool};
use crate::proto::nic::{Queue, Registered};
use crate::proto::wire::Kind;

/// An active message for the host.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// The handler's id, below [`crate::proto::wire::MESSAGE_IDS`].
    pub id: u8,
    pub(super) lendable: bool,
    /// None if the bytes have been copied out of their buffer.
    pub(super) buffer: Option<RxBuffer>,
    pub(super) offset: u16,
    pub(super) length: u16,
}

impl Message {
    /// The buffer, which the message starts, if the host may keep it until it releases it.
    #[inline(always)]
    pub fn loan(&self) -> Option<RxBuffer> {
        self.buffer.filter(|_| self.lendable)
    }
}

/// A numbered packet, without its introduction.
#[derive(Debug)]
pub struct Packet {
    pub kind: Kind,
    pub(super) id: u8,
    pub(super) length: u16,
    pub(super) place: Place,
}

#[derive(Debug)]
pub(super) enum Place {
    Buffer(RxBuffer),
    /// Copied out, so that more can be received when buffers are short. Words keep it aligned.
    Heap(Box<[u64]>),
}

impl Place {
    /// `first`, and then `second`.
    fn copy_of(first: &[u8], second: &[u8]) -> Self {
        let mut words = vec![0u64; (first.len() + second.len()).div_ceil(8)].into_boxed_slice();
        let (start, rest) = words.as_mut_bytes().split_at_mut(first.len());
        start.copy_from_slice(first);
        rest[..second.len()].copy_from_slice(second);
        Self::Heap(words)
    }
}

impl Packet {
    pub(super) fn bytes<'a, B: Registered>(&'a self, buffers: &'a mut RxPool<B>) -> &'a [u8] {
        let whole = match &self.place {
            Place::Buffer(buffer) => buffers.bytes(*buffer),
            Place::Heap(words) => words.as_bytes(),
        };
        &whole[..self.length.into()]
    }

    /// Gives its buffer back, if it has one.
    pub(super) fn copy_out<B: Registered>(&mut self, buffers: &mut RxPool<B>, queue: &mut impl Queue) {
        if let Some(buffer) = self.buffer() {
            self.place = Place::copy_of(self.bytes(buffers), &[]);
            buffers.give_back(queue, buffer);
        }
    }

    /// Puts `head` before its bytes. Both fit in a buffer, which it keeps.
    pub(super) fn prepend<B: Registered>(&mut self, head: &[u8], buffers: &mut RxPool<B>) {
        if let Some(buffer) = self.buffer() {
            buffers.bytes(buffer).copy_within(..usize::from(self.length), head.len());
            buffers.bytes(buffer)[..head.len()].copy_from_slice(head);
        } else {
            self.place = Place::copy_of(head, self.bytes(buffers));
        }
        self.length += head.len() as u16;
    }

    #[inline(always)]
    pub(super) fn buffer(&self) -> Option<RxBuffer> {
        if let Place::Buffer(buffer) = self.place { Some(buffer) } else { None }
    }
}
