//! What the receiving NIC does with a packet. An `Err` is the status that the sender gets.

use std::sync::atomic::Ordering::Acquire;

use efa_io::{
    LKEY_MASK,
    cq::{self, status},
    rq::{self, Descriptor},
    sq::{self, Buffer},
};
use zerocopy::IntoBytes;

use super::{Completion, End, Peers, Place, Qp, Rings, Tables, access, control, peers::Row, qp_state};
use crate::WrongQkey;

/// Bytes at the start of a datagram's receive buffer that are kept for a routing header.
pub const DATAGRAM_PREFIX: usize = 40;
/// Most buffers in one receive.
const RECEIVE_BUFFERS: usize = 3;
/// Completion flag of a write with immediate that consumed no receive.
const FLAG_UNSOLICITED: u8 = 0x80;

/// The addressing of one request.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub from: End,
    pub to: End,
    pub qkey: u32,
    pub immediate: Option<u32>,
    /// Sent by a UD queue pair.
    pub datagram: bool,
}

/// A receive taken from the ring.
#[derive(Default)]
struct Receive {
    buffers: [Descriptor; RECEIVE_BUFFERS],
    count: usize,
}

impl Route {
    /// The queue pair that accepts this request.
    fn destination(&self, tables: &mut Tables<'_>, is_send: bool) -> Result<Qp, u8> {
        let listens = |qp: &Qp| {
            matches!(qp.state, qp_state::RTR | qp_state::RTS | qp_state::SQE)
                && (qp.datagram != 0) == self.datagram
        };
        let qp = tables.qp(self.to).copied().filter(listens).ok_or(status::REMOTE_BAD_QP)?;
        if qp.qkey == self.qkey {
            return Ok(qp);
        }
        let choice = tables.shared.profile(self.to.nic).choices.wrong_qkey;
        match tables.draw(|dice| choice.draw(dice)) {
            WrongQkey::Unchecked if !self.datagram => Ok(qp),
            WrongQkey::Dropped if is_send && tables.check_alive(qp.owner) => {
                tables.counters(self.to.nic).dropped += 1;
                Err(status::OK)
            }
            _ => Err(status::REMOTE_BAD_QP),
        }
    }

    /// Where an RDMA with the right `wanted` goes.
    pub fn rdma_target(&self, tables: &mut Tables<'_>, buffer: &Buffer, wanted: u32) -> Result<Place, u8> {
        let qp = self.destination(tables, false)?;
        let [own, other] = [self.from, self.to].map(|end| tables.shared.profile(end.nic));
        let supported = if wanted == access::REMOTE_READ { other.read } else { other.write };
        // RDMA does not pass between the first generation and the later ones.
        let outcome = if !supported || (own.pci_id == 0xefa0) != (other.pci_id == 0xefa0) {
            Err(status::REMOTE_FEATURE_MISMATCH)
        } else if tables.handle_for(self.to.nic, qp.domain, self.from.nic).is_none() {
            Err(status::REMOTE_UNKNOWN_PEER)
        } else {
            tables.resolve(self.to.nic, qp.domain, buffer, wanted).map_err(|_| status::REMOTE_BAD_KEY)
        };
        outcome.map_err(|refusal| if_alive(tables, &qp, refusal))
    }

    fn completion(
        &self,
        tables: &mut Tables<'_>,
        qp: &Qp,
        operation: u8,
        req_id: u16,
        length: usize,
    ) -> Completion {
        let forgets = tables.one_in(tables.shared.profile(self.to.nic).choices.unknown_sender_one_in);
        let handle = tables.handle_for(self.to.nic, qp.domain, self.from.nic).filter(|_| !forgets);
        let entry = cq::Entry {
            req_id,
            status: status::OK,
            flags: cq::QUEUE_RECEIVE
                | operation << cq::OP_SHIFT
                | self.immediate.map_or(0, |_| cq::FLAG_IMMEDIATE),
            qp: self.to.qp,
            length: length as u16,
            ah: handle.map_or(cq::UNKNOWN_AH, |number| number as u16),
            src_qp: self.from.qp,
            immediate: self.immediate.unwrap_or(0),
        };
        let mut completion = Completion { entry, tail: [0; 16] };
        if operation == sq::OP_WRITE {
            completion.tail[..2].copy_from_slice(&((length >> 16) as u16).to_le_bytes());
        } else if handle.is_none()
            && tables.cqs(self.to.nic).get(qp.recv_cq.slot as usize).is_some_and(|cq| cq.sgid != 0)
        {
            completion.tail = self.from.nic.gid();
        }
        completion
    }
}

/// A dead process's objects linger until somebody notices, and must not give their own refusals.
fn if_alive(tables: &mut Tables<'_>, qp: &Qp, refusal: u8) -> u8 {
    if tables.check_alive(qp.owner) { refusal } else { status::REMOTE_BAD_QP }
}

impl Peers {
    /// Reads the next receive, and advances `qp`, which is a copy, past it.
    fn take_receive(&mut self, tables: &mut Tables<'_>, end: End, qp: &mut Qp) -> Result<Receive, u8> {
        let rings = self.rings(tables, Row::Qp(end.nic, tables.qp_slot(end.qp)), qp.owner, &qp.rings)?;
        let posted = (rings.word(control::RQ_DOORBELL).load(Acquire) as u16).wrapping_sub(qp.rq_consumed);
        if posted == 0 {
            return Err(if_alive(tables, qp, status::REMOTE_NOT_READY));
        }
        let broken = |rule: &dyn std::fmt::Display| {
            tables.shared.violation(end.nic, end.qp, rule);
            Err(status::REMOTE_BAD_QP)
        };
        if u32::from(posted) > qp.rq_depth {
            return broken(&format_args!("{posted} receives are posted on a ring of {}", qp.rq_depth));
        }
        let mut receive = Receive::default();
        for (index, descriptor) in receive.buffers.iter_mut().enumerate().take(posted.into()) {
            let slot = usize::from(qp.rq_consumed) & (qp.rq_depth as usize - 1);
            rings.read(Rings::start() + slot * size_of::<Descriptor>(), descriptor.as_mut_bytes());
            qp.rq_consumed = qp.rq_consumed.wrapping_add(1);
            if descriptor.lkey_ctrl & !(LKEY_MASK | rq::LAST) != if index == 0 { rq::FIRST } else { 0 } {
                return broken(&format_args!(
                    "a receive has a wrong first flag or a reserved bit: {descriptor:x?}"
                ));
            }
            if descriptor.lkey_ctrl & rq::LAST != 0 {
                receive.count = index + 1;
                return Ok(receive);
            }
        }
        broken(&"a receive has no last buffer")
    }

    /// Copies a payload into a receive. Returns the status of the receive.
    fn scatter(
        &mut self,
        tables: &mut Tables<'_>,
        route: &Route,
        qp: &Qp,
        receive: &Receive,
        mut payload: &[u8],
    ) -> Result<u8, u8> {
        let buffers = &receive.buffers[..receive.count];
        let mut skip = if route.datagram { DATAGRAM_PREFIX } else { 0 };
        if skip + payload.len() > buffers.iter().map(|buffer| usize::from(buffer.length)).sum() {
            return Ok(status::LOCAL_TOO_LONG);
        }
        for descriptor in buffers {
            let buffer = Buffer {
                length: descriptor.length.into(),
                key: descriptor.lkey_ctrl & LKEY_MASK,
                address: descriptor.address,
            };
            let place = match tables.resolve(route.to.nic, qp.domain, &buffer, access::LOCAL_WRITE) {
                Ok(place) => place,
                Err(reason) => {
                    tables.shared.violation(
                        route.to.nic,
                        route.to.qp,
                        format_args!("receive {buffer:x?}: {reason}"),
                    );
                    return Ok(status::LOCAL_BAD_KEY);
                }
            };
            let skipped = skip.min(descriptor.length.into());
            skip -= skipped;
            let part;
            (part, payload) = payload.split_at(payload.len().min(usize::from(descriptor.length) - skipped));
            self.write(tables, place.after(skipped), part)?;
        }
        Ok(status::OK)
    }

    /// Delivers a send.
    pub fn send(&mut self, tables: &mut Tables<'_>, route: &Route, payload: &[u8]) -> Result<(), u8> {
        self.recover(tables);
        let mut qp = route.destination(tables, true)?;
        let receive = self.take_receive(tables, route.to, &mut qp)?;
        let outcome = self.scatter(tables, route, &qp, &receive, payload)?;
        let length = payload.len() + if route.datagram { DATAGRAM_PREFIX } else { 0 };
        let mut completion = route.completion(tables, &qp, sq::OP_SEND, receive.buffers[0].req_id, length);
        completion.entry.status = outcome;
        self.complete_receive(tables, route.to, &qp, completion);
        match outcome {
            status::OK => {
                tables.counters(route.to.nic).received += 1;
                Ok(())
            }
            status::LOCAL_TOO_LONG => Err(status::REMOTE_TOO_SHORT),
            _ => Err(status::REMOTE_RESET),
        }
    }

    /// Flushes the receives of a queue pair in the error state.
    pub fn flush_receives(&mut self, tables: &mut Tables<'_>, end: End) {
        self.recover(tables);
        while let Some(&mut mut qp) = tables.qp(end)
            && let Ok(receive) = self.take_receive(tables, end, &mut qp)
        {
            let (req_id, flags) = (receive.buffers[0].req_id, cq::QUEUE_RECEIVE);
            let entry =
                cq::Entry { req_id, status: status::FLUSHED, flags, qp: end.qp, ..Default::default() };
            self.complete_receive(tables, end, &qp, Completion { entry, tail: [0; 16] });
        }
    }

    /// Tells the target of a write with immediate that `length` bytes have landed.
    pub fn announce_write(
        &mut self,
        tables: &mut Tables<'_>,
        route: &Route,
        length: usize,
        unsolicited: bool,
    ) -> Result<(), u8> {
        self.recover(tables);
        let mut qp = route.destination(tables, false)?;
        if unsolicited != (qp.unsolicited != 0) {
            return Err(status::REMOTE_FEATURE_MISMATCH);
        }
        let receive =
            if unsolicited { Receive::default() } else { self.take_receive(tables, route.to, &mut qp)? };
        let mut completion = route.completion(tables, &qp, sq::OP_WRITE, receive.buffers[0].req_id, length);
        completion.entry.flags |= if unsolicited { FLAG_UNSOLICITED } else { 0 };
        self.complete_receive(tables, route.to, &qp, completion);
        Ok(())
    }
}
