//! Queue pairs.

use efa_fabric::wire::{CqSlot, End, Qp, Rings, Tables, control, qp_state};
use efa_io::{rq, sq};
use rustix::io::Errno;
use zerocopy::FromZeros;

use super::{
    abi,
    call::{Call, Message, page_and_offset},
    context::QueuePair,
    query::{MAX_RQ_DEPTH, MAX_SQ_BYTES},
};
use crate::nic::{Memory, QueueSetup, SendQueue, Trap};

const KIND_DATAGRAM: u8 = 4;
const KIND_DRIVER: u8 = 0xff;
const WITH_UNSOLICITED: u16 = 1 << 0;
const WITH_LONG_IDS: u16 = 1 << 1;
const LOW_LATENCY: u8 = 8;
/// As on a NIC, the send ring does not start at a page boundary.
const SQ_OFFSET: usize = 256;
/// Keys from here on need privileges.
const PRIVILEGED_QKEY: u32 = 1 << 31;

/// Bits of the attribute mask.
mod attribute {
    pub const STATE: u32 = 1 << 0;
    pub const CURRENT_STATE: u32 = 1 << 1;
    pub const PKEY_INDEX: u32 = 1 << 4;
    pub const PORT: u32 = 1 << 5;
    pub const QKEY: u32 = 1 << 6;
    pub const RNR_RETRY: u32 = 1 << 11;
    pub const SQ_PSN: u32 = 1 << 16;
}

/// Returns the size of a send entry, which no field states.
fn check(call: &Call<'_>, request: &abi::CreateQp, efa: &abi::EfaCreateQp) -> Result<usize, Errno> {
    let (profile, capacities) = (call.profile(), request.capacities);
    call.check_domain(request.domain)?;
    let flags =
        if profile.write { WITH_UNSOLICITED } else { 0 } | if profile.long_ids { WITH_LONG_IDS } else { 0 };
    if ![KIND_DATAGRAM, KIND_DRIVER].contains(&request.kind)
        || efa.kind != 0
        || request.has_srq != 0
        || efa.flags & !flags != 0
    {
        return Err(Errno::OPNOTSUPP);
    }
    let entry_size = efa.sq_bytes.checked_div(capacities.send_wr).ok_or(Errno::INVAL)? as usize;
    let valid =
        [request.send_cq, request.recv_cq].iter().all(|cq| call.context.completion_queues.contains(cq))
            && (entry_size == sq::NARROW_SIZE || entry_size == sq::WIDE_SIZE && profile.wide)
            && (efa.service_level == 0 || efa.service_level == LOW_LATENCY && profile.low_latency)
            && capacities.send_wr.is_power_of_two()
            && efa.sq_bytes <= MAX_SQ_BYTES
            && efa.rq_bytes as usize <= MAX_RQ_DEPTH as usize * size_of::<rq::Descriptor>();
    if valid { Ok(entry_size) } else { Err(Errno::INVAL) }
}

/// Tells each completion queue how many completions this queue pair can leave unread in it.
fn adjust_demand(call: &Call<'_>, tables: &mut Tables<'_>, qp: &QueuePair, adjust: fn(u32, u32) -> u32) {
    for (handle, depth) in
        qp.completion_queues.into_iter().zip([qp.capacities.send_wr, qp.capacities.recv_wr])
    {
        if let Some(cq) = tables.cqs(call.context.nic).get(call.nic.completion_queues[handle as usize].slot) {
            cq.demand = adjust(cq.demand, depth);
        }
    }
}

pub fn create(call: &mut Call<'_>, message: &mut Message<'_>) -> Result<(), Errno> {
    let (request, efa): (abi::CreateQp, abi::EfaCreateQp) = (message.core(), abi::parse(message.efa));
    let entry_size = check(call, &request, &efa)?;
    let abi::CreateQp { domain, capacities, .. } = request;
    let (nic, key) = (call.context.nic, call.nic.queues.vacant_key());
    let doorbell = Memory::doorbell_offset(key)?;
    let qp = QueuePair {
        completion_queues: [request.send_cq, request.recv_cq],
        capacities,
        state: qp_state::RESET,
    };
    // Where a completion queue is split, sends and receives complete on different rings.
    let [send_cq, recv_cq] = [0, 1].map(|side| {
        let cq = &call.nic.completion_queues[qp.completion_queues[side] as usize];
        CqSlot { slot: cq.slot as u32, ring: (key + side) as u32 % cq.record.ring_count }
    });
    let (datagram, unsolicited) = (request.kind == KIND_DATAGRAM, efa.flags & WITH_UNSOLICITED != 0);
    let rq_bytes = (efa.rq_bytes as usize).max(1).next_multiple_of(Rings::start());

    let mut tables = call.nic.tables();
    // Dead processes give up their numbers.
    tables.reap();
    let (file, rings) =
        call.nic.memory.allocate(rq_bytes + SQ_OFFSET + efa.sq_bytes as usize, tables.next_serial())?;
    let trapped = tables.shared.config.trap_doorbells;
    let trap = trapped
        .then(|| Trap::set(&rings, Some(call.nic.memory.doorbell(key)), call.nic.alarm()))
        .transpose()?;
    let record = Qp {
        owner: tables.me,
        rings: file,
        domain,
        recv_cq,
        rq_depth: efa.rq_bytes / size_of::<rq::Descriptor>() as u32,
        datagram: datagram.into(),
        unsolicited: unsolicited.into(),
        service_level: efa.service_level,
        ..Qp::new_zeroed()
    };
    let end = End { nic, qp: tables.add_qp(nic, record).ok_or(Errno::NOMEM)? };
    adjust_demand(call, &mut tables, &qp, u32::wrapping_add);
    let seed = call.dice.u64(..) ^ (tables.shared.position(nic) as u64) << 16 ^ u64::from(end.qp);
    drop(tables);

    let (sq_doorbell_key, sq_doorbell_offset) = page_and_offset(trap.as_ref().map_or(doorbell, Trap::offset));
    let setup = QueueSetup {
        end,
        domain,
        send_cq,
        file,
        ring_offset: Rings::start() + rq_bytes + SQ_OFFSET,
        depth: capacities.send_wr as usize,
        entry_size,
        datagram,
        unsolicited,
        long_ids: efa.flags & WITH_LONG_IDS != 0,
    };
    call.nic.peers.adopt(file.serial, rings.clone());
    call.nic.queues.insert(SendQueue::new(setup, rings, trap, seed));
    call.nic.rewind(key);
    call.context.queue_pairs.insert(key as u32, qp);
    call.nic.alarm().ring();
    let efa = abi::EfaQp {
        rq_doorbell_key: file.offset,
        rq_doorbell_offset: control::RQ_DOORBELL as u32,
        sq_doorbell_key,
        sq_doorbell_offset,
        rq_key: file.offset + Rings::start() as u64,
        rq_size: rq_bytes as u64,
        sq_key: file.offset + (setup.ring_offset - SQ_OFFSET) as u64,
        sq_offset: SQ_OFFSET as u32,
        send_ring: send_cq.ring as u16,
        recv_ring: recv_cq.ring as u16,
        ..FromZeros::new_zeroed()
    };
    message.reply(abi::CreatedQp { handle: key as u32, number: end.qp.into(), capacities }, efa)
}

fn setup(call: &Call<'_>, handle: u32) -> Result<QueueSetup, Errno> {
    call.context
        .queue_pairs
        .get(&handle)
        .map(|_| call.nic.queues[handle as usize].sender.setup)
        .ok_or(Errno::INVAL)
}

/// The attributes that a change of state needs, and those that it allows besides.
fn transition(from: u8, to: u8, datagram: bool) -> Option<(u32, u32)> {
    use attribute::*;
    use qp_state::*;
    Some(match (from, to) {
        (RESET, ERROR) => return None,
        (_, RESET | ERROR) => (0, 0),
        (RESET, INIT) => (PKEY_INDEX | PORT | QKEY, 0),
        (INIT, INIT) => (0, PKEY_INDEX | PORT | QKEY),
        (INIT, RTR) => (0, PKEY_INDEX | QKEY),
        (RTR, RTS) => (SQ_PSN, CURRENT_STATE | QKEY | if datagram { 0 } else { RNR_RETRY }),
        (RTS | SQE, RTS) => (0, CURRENT_STATE | QKEY),
        _ => return None,
    })
}

pub fn modify(call: &mut Call<'_>, message: &mut Message<'_>) -> Result<(), Errno> {
    let abi::ModifyQp { handle, mask, attributes, .. } = message.core();
    let (setup, has) = (setup(call, handle)?, |bit| mask & bit != 0);
    let remembered = call.context.queue_pairs[&handle].state;
    let from = if has(attribute::CURRENT_STATE) { attributes.current_state } else { remembered };
    let to = if has(attribute::STATE) { attributes.state } else { from };
    let (needed, allowed) = transition(from, to, setup.datagram).ok_or(Errno::INVAL)?;
    if mask & needed != needed
        || mask & !(needed | allowed | attribute::STATE) != 0
        || has(attribute::RNR_RETRY) && attributes.rnr_retry > 7
    {
        return Err(Errno::INVAL);
    }
    if has(attribute::PORT) && attributes.port != 1
        || has(attribute::PKEY_INDEX) && attributes.pkey_index != 0
        || has(attribute::RNR_RETRY) && !call.profile().rnr_retry
    {
        return Err(Errno::OPNOTSUPP);
    }
    if has(attribute::QKEY) && attributes.qkey >= PRIVILEGED_QKEY {
        return Err(Errno::PERM);
    }
    call.nic.settle();
    let mut tables = call.nic.tables();
    call.nic.peers.recover(&mut tables);
    let record = tables.qp(setup.end).ok_or(Errno::INVAL)?;
    let refused = match to {
        qp_state::RESET => record.state == qp_state::ERROR && call.profile().choices.refuses_reset,
        qp_state::ERROR => false,
        _ => record.state != from,
    };
    if refused {
        return Err(Errno::INVAL);
    }
    call.context.queue_pairs.entry(handle).and_modify(|qp| qp.state = to);
    let queue = &mut call.nic.queues[handle as usize];
    (record.state, queue.sender.state) = (to, to);
    if has(attribute::QKEY) {
        record.qkey = attributes.qkey;
    }
    if has(attribute::RNR_RETRY) {
        queue.sender.rnr_retry = attributes.rnr_retry;
    }
    if to == qp_state::RESET {
        record.rq_consumed = 0;
        queue.reset();
        call.nic.rewind(handle as usize);
        call.nic.memory.clear(&setup.file);
    } else if to == qp_state::ERROR {
        drop(tables);
        call.nic.flush(handle as usize);
    }
    Ok(())
}

pub fn query(call: &mut Call<'_>, message: &mut Message<'_>) -> Result<(), Errno> {
    let handle = message.core();
    let end = setup(call, handle)?.end;
    let Qp { qkey, state, .. } = *call.nic.tables().qp(end).ok_or(Errno::INVAL)?;
    let rnr_retry = call.nic.queues[handle as usize].sender.rnr_retry;
    let attributes = abi::QpAttributes {
        qkey,
        state,
        current_state: state,
        port: 1,
        rnr_retry,
        ..FromZeros::new_zeroed()
    };
    message.reply(
        abi::QueriedQp {
            paths: [0; 64],
            capacities: call.context.queue_pairs[&handle].capacities,
            attributes,
        },
        (),
    )
}

/// Requests that are still waiting end without a completion.
pub fn destroy(call: &mut Call<'_>, handle: u32) -> Result<(), Errno> {
    let QueueSetup { end, file, .. } = setup(call, handle)?;
    let qp = call.context.queue_pairs.remove(&handle).ok_or(Errno::INVAL)?;
    call.nic.settle();
    let mut tables = call.nic.tables();
    call.nic.peers.recover(&mut tables);
    tables.remove_qp(end);
    adjust_demand(call, &mut tables, &qp, u32::wrapping_sub);
    drop(tables);
    call.nic.queues.remove(handle as usize);
    call.nic.rewind(handle as usize);
    call.nic.peers.forget(file.serial);
    call.nic.memory.clear(&file);
    Ok(())
}
