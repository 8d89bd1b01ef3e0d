//! Writes completions and raises events.

use std::sync::atomic::{
    Ordering::{Acquire, Relaxed, Release, SeqCst},
    compiler_fence, fence,
};

use efa_io::cq::{self, DOORBELL_ARM, DOORBELL_CMD_SN_SHIFT};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::{Cq, CqSlot, End, Peers, Qp, Rings, Tables, control, peers, records::Intent};
use crate::NicId;

/// The widest completion entry.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Completion {
    pub entry: cq::Entry,
    pub tail: [u8; 16],
}

impl Cq {
    fn produced(&self, rings: &Rings) -> u16 {
        (0..self.ring_count as usize)
            .fold(0, |sum: u16, ring| sum.wrapping_add(produced(rings, ring as u32).load(Relaxed) as u16))
    }

    /// The arming write that no event has answered yet.
    fn arming(&self, rings: &Rings) -> Option<u32> {
        if self.channel < 0 {
            return None;
        }
        let words = [control::CQ_DOORBELL, control::LAST_ARM].map(|offset| rings.word(offset).load(Acquire));
        let word = words.into_iter().find(|word| word & DOORBELL_ARM != 0)?;
        (word >> DOORBELL_CMD_SN_SHIFT != rings.word(control::FIRED).load(Relaxed)).then_some(word)
    }

    /// The arming write, if it was made with completions unread. Needs no lock.
    pub fn overdue_arming(&self, rings: &Rings) -> Option<u32> {
        self.arming(rings).filter(|&word| word as u16 != self.produced(rings))
    }

    /// Without doorbell writes the device cannot see what was read, so a queue that never had one
    /// is trusted if it is as deep as its work queues.
    fn is_full(&self, rings: &Rings) -> bool {
        let doorbell = rings.word(control::CQ_DOORBELL).load(Acquire);
        let capacity = self.depth * self.ring_count;
        let unread = self.produced(rings).wrapping_sub(doorbell as u16);
        self.has_doorbell != 0 && u32::from(unread) == capacity && (doorbell != 0 || self.demand > capacity)
    }

    fn store(&self, rings: &Rings, ring: u32, position: u32, mut completion: Completion) {
        completion.entry.flags |= if position & self.depth == 0 { cq::FLAG_PHASE } else { 0 };
        let size = self.entry_size as usize;
        let offset = Rings::start() + (ring * self.depth + (position & (self.depth - 1))) as usize * size;
        let (first, rest) = completion.as_bytes()[..size].split_at(4);
        rings.write(offset + 4, rest);
        produced(rings, ring).store(position.wrapping_add(1), Relaxed);
        rings.word(offset).store(u32::from_ne_bytes([first[0], first[1], first[2], first[3]]), Release);
    }
}

fn produced(rings: &Rings, ring: u32) -> &std::sync::atomic::AtomicU32 {
    rings.word(control::PRODUCED + 4 * ring as usize)
}

/// Sends an event to the channel of a completion queue, in answer to `arming`.
fn raise(tables: &mut Tables<'_>, nic: NicId, slot: usize, rings: &Rings, arming: u32) {
    let Some(&mut cq) = tables.cqs(nic).get(slot) else { return };
    let Ok(channel) = peers::open(tables, cq.owner, &format!("fd/{}", cq.channel)) else { return };
    if rustix::io::write(channel, &cq.user_handle.to_ne_bytes()).is_ok() {
        rings.word(control::FIRED).store(arming >> DOORBELL_CMD_SN_SHIFT, Relaxed);
        tables.cqs(nic).put(slot, Cq { events: cq.events.wrapping_add(1), ..cq });
        tables.counters(nic).events += 1;
        // Whoever wakes is likely to answer, and the doorbell of that answer has to be seen soon.
        tables.shared.alarm(cq.owner).ring();
    }
}

impl Peers {
    /// Answers an arming write that came after the completions that it missed.
    pub fn raise_overdue(&mut self, tables: &mut Tables<'_>, nic: NicId, slot: usize, rings: &Rings) {
        self.recover(tables);
        if let Some(arming) = tables.cqs(nic).get(slot).and_then(|cq| cq.overdue_arming(rings)) {
            raise(tables, nic, slot, rings, arming);
        }
    }

    /// Writes a completion at `position`, or at the end of the ring. `before` runs once the
    /// position is known and nothing has changed yet.
    fn push(
        &mut self,
        tables: &mut Tables<'_>,
        end: End,
        target: CqSlot,
        position: Option<u32>,
        completion: Completion,
        before: impl FnOnce(&mut Tables<'_>, u32),
    ) {
        let slot = target.slot as usize;
        let Some(&mut cq) = tables.cqs(end.nic).get(slot) else { return };
        let Ok(rings) = self.rings(tables, peers::Row::Cq(end.nic, slot), cq.owner, &cq.rings) else {
            return;
        };
        if position.is_none() && cq.is_full(&rings) {
            let rule =
                format_args!("its completion queue of {} entries overflowed", cq.depth * cq.ring_count);
            return tables.shared.violation(end.nic, end.qp, rule);
        }
        let position = position.unwrap_or_else(|| produced(&rings, target.ring).load(Relaxed));
        before(tables, position);
        // The owner may read the entry and overwrite its arming before the second look.
        let armed_before = cq.arming(&rings);
        cq.store(&rings, target.ring, position, completion);
        if cq.channel >= 0 {
            fence(SeqCst);
            if let Some(arming) = armed_before.or_else(|| cq.arming(&rings)) {
                raise(tables, end.nic, slot, &rings, arming);
            }
        }
    }

    /// Completes a request of this process.
    pub fn complete(&mut self, tables: &mut Tables<'_>, end: End, target: CqSlot, completion: Completion) {
        self.recover(tables);
        self.push(tables, end, target, None, completion, |_, _| {});
    }

    /// Completes a receive of any process, whose ring is then consumed up to `qp.rq_consumed`.
    pub(super) fn complete_receive(
        &mut self,
        tables: &mut Tables<'_>,
        end: End,
        qp: &Qp,
        completion: Completion,
    ) {
        self.push(tables, end, qp.recv_cq, None, completion, |tables, position| {
            tables.state.intent = Intent {
                host: end.nic.host as u32,
                nic: end.nic.index as u32,
                qp_number: end.qp,
                rq_consumed: qp.rq_consumed,
                qp_serial: qp.rings.serial,
                position,
                entry: transmute!(completion),
            };
            compiler_fence(SeqCst);
            tables.state.intent_pending = 1;
            compiler_fence(SeqCst);
        });
        finish_intent(tables, end, qp.rq_consumed);
    }

    /// Finishes the receive that a killed process left half done.
    #[inline]
    pub fn recover(&mut self, tables: &mut Tables<'_>) {
        if tables.state.intent_pending != 0 {
            self.redo(tables);
        }
    }

    #[cold]
    fn redo(&mut self, tables: &mut Tables<'_>) {
        let intent = tables.state.intent;
        let end = End { nic: NicId::new(intent.host as usize, intent.nic as usize), qp: intent.qp_number };
        let Some(&mut qp) = tables.qp(end).filter(|qp| qp.rings.serial == intent.qp_serial) else {
            tables.state.intent_pending = 0;
            return;
        };
        if let Some(cq) = tables.cqs(end.nic).get(qp.recv_cq.slot as usize) {
            cq.events_in_doubt = 1;
        }
        self.push(tables, end, qp.recv_cq, Some(intent.position), transmute!(intent.entry), |_, _| {});
        finish_intent(tables, end, intent.rq_consumed);
    }
}

fn finish_intent(tables: &mut Tables<'_>, end: End, rq_consumed: u16) {
    if let Some(qp) = tables.qp(end) {
        qp.rq_consumed = rq_consumed;
    }
    compiler_fence(SeqCst);
    tables.state.intent_pending = 0;
}
