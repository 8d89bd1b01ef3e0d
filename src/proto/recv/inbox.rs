//! Packets that were put in order while the host was away, and wait for its next progress call.

use std::collections::VecDeque;

use super::packet::Packet;

/// Most bytes of copies. Beyond it packets keep their buffers, so that the senders have to wait.
const BUDGET: usize = 8 << 20;
/// What a copy costs besides its bytes.
const OVERHEAD: usize = 64;

#[derive(Default)]
pub struct Inbox {
    packets: VecDeque<Packet>,
    copied: usize,
}

impl Inbox {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    pub fn takes_copies(&self) -> bool {
        self.copied < BUDGET
    }

    pub fn push(&mut self, packet: Packet) {
        self.copied += cost(&packet);
        self.packets.push_back(packet);
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Packet> {
        let packet = self.packets.pop_front()?;
        self.copied -= cost(&packet);
        if self.packets.is_empty() {
            self.packets.shrink_to(1024);
        }
        Some(packet)
    }

    /// Returns how many packets it has.
    #[cfg(test)]
    pub fn assert_consistent(&self) -> usize {
        assert_eq!(self.copied, self.packets.iter().map(cost).sum());
        self.packets.len()
    }
}

fn cost(packet: &Packet) -> usize {
    if packet.buffer().is_some() { 0 } else { OVERHEAD + usize::from(packet.length) }
}
