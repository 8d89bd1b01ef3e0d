//! Completion queues and their channels.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::{
        fd::{AsRawFd, IntoRawFd, RawFd},
        unix::fs::{FileTypeExt, OpenOptionsExt},
    },
};

use efa_fabric::{
    Channels,
    wire::{Cq, Rings, control},
};
use rustix::io::Errno;

use super::{
    abi,
    call::{Call, Message, claim, page_and_offset},
    query::MAX_CQ_DEPTH,
};
use crate::nic::{CompletionQueue, Trap};

const WITH_SGID: u8 = 1 << 1;

/// The start of `struct ibv_cq`, whose address is a completion queue's user handle.
#[repr(C)]
struct VerbsCq {
    _identity: [u64; 4],
    _mutex: libc::pthread_mutex_t,
    _condition: libc::pthread_cond_t,
    events_acknowledged: u32,
}

fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::INVAL)
}

/// Opened for both reading and writing, a pipe never reports that its other end is gone.
fn reopen_pipe(fd: RawFd, flags: i32) -> Result<File, Errno> {
    let file = File::options()
        .read(true)
        .write(true)
        .custom_flags(flags)
        .open(format!("/proc/self/fd/{fd}"))
        .map_err(errno)?;
    if file.metadata().map_err(errno)?.file_type().is_fifo() { Ok(file) } else { Err(Errno::BADF) }
}

fn draw(call: &Call<'_>) -> Channels {
    call.nic.tables().draw(|dice| call.profile().choices.channels.draw(dice))
}

pub fn create_channel(call: &mut Call<'_>, message: &mut Message<'_>) -> Result<(), Errno> {
    if draw(call) == Channels::Missing {
        return Err(Errno::OPNOTSUPP);
    }
    let (reader, _writer) = io::pipe().map_err(errno)?;
    message.reply(reopen_pipe(reader.as_raw_fd(), 0)?.into_raw_fd(), ())
}

/// Opens the device's end of a channel, if the NIC chooses to give it.
fn take_channel(call: &mut Call<'_>, fd: RawFd) -> Result<File, Errno> {
    if *call.leaked_channels >= Channels::SUPPLY {
        return Err(Errno::NOMEM);
    }
    match draw(call) {
        Channels::Refused => {
            let reasons = [Errno::INVAL, Errno::NOMEM, Errno::OPNOTSUPP];
            return Err(reasons[call.nic.tables().draw(|dice| dice.usize(..reasons.len()))]);
        }
        Channels::Leaked => *call.leaked_channels += 1,
        Channels::Work | Channels::Missing | Channels::Any => {}
    }
    reopen_pipe(fd, libc::O_NONBLOCK)
}

pub fn create(call: &mut Call<'_>, message: &mut Message<'_>) -> Result<(), Errno> {
    let (request, efa): (abi::CreateCq, abi::EfaCreateCq) = (message.core(), abi::parse(message.efa));
    let (nic, profile, sgid) = (call.context.nic, call.profile(), efa.flags & WITH_SGID != 0);
    if !(1..=MAX_CQ_DEPTH).contains(&request.entries)
        || request.vector >= profile.vectors.max(1)
        || ![16, 32].contains(&efa.entry_size)
        || efa.sub_cqs != profile.sub_cqs
        || sgid && (!profile.sgid || profile.choices.refuses_senders || efa.entry_size != 32)
    {
        return Err(Errno::INVAL);
    }
    let channel = (request.channel >= 0).then(|| take_channel(call, request.channel)).transpose()?;
    let (depth, has_doorbell) =
        (request.entries.next_power_of_two(), profile.cq_doorbell || channel.is_some());
    let ring_bytes = depth * u32::from(efa.sub_cqs) * efa.entry_size;

    let mut tables = call.nic.tables();
    let (file, rings) = call.nic.memory.allocate(ring_bytes as usize, tables.next_serial())?;
    let trap = (has_doorbell && tables.shared.config.trap_doorbells)
        .then(|| Trap::set(&rings, None, call.nic.alarm()))
        .transpose()?;
    let record = Cq {
        owner: tables.me,
        rings: file,
        depth,
        ring_count: efa.sub_cqs.into(),
        entry_size: efa.entry_size,
        demand: 0,
        channel: channel.as_ref().map_or(-1, File::as_raw_fd),
        vector: request.vector,
        user_handle: request.user_handle,
        events: 0,
        events_in_doubt: 0,
        has_doorbell: has_doorbell.into(),
        sgid: sgid.into(),
    };
    let slot = claim(&mut tables, |tables| tables.cqs(nic).insert(record))?;
    tables.counters(nic).completion_queues += 1;
    drop(tables);

    let (doorbell_key, doorbell_offset) =
        page_and_offset(trap.as_ref().map_or(file.offset + control::CQ_DOORBELL as u64, Trap::offset));
    call.nic.peers.adopt(file.serial, rings.clone());
    let handle =
        call.nic.completion_queues.insert(CompletionQueue { nic, slot, record, rings, channel, trap }) as u32;
    call.context.completion_queues.push(handle);
    let efa = abi::EfaCq {
        comp_mask: has_doorbell.into(),
        ring_key: file.offset + Rings::start() as u64,
        ring_size: ring_bytes.into(),
        index: slot as u32,
        doorbell_offset,
        doorbell_key,
    };
    message.reply([handle, depth], efa)
}

/// Takes a queue's unread events out of its channel, which other queues may share. Returns how many.
fn withdraw_events(mut channel: &File, user_handle: u64) -> u32 {
    let mut unread = Vec::new();
    // The pipe never ends, so this stops with `EAGAIN`.
    let _ = channel.read_to_end(&mut unread);
    let (own, others): (Vec<[u8; 8]>, _) =
        unread.as_chunks().0.iter().partition(|event| **event == user_handle.to_ne_bytes());
    let _ = channel.write_all(others.as_flattened());
    own.len() as u32
}

/// Returns the number of events that were read, which the library waits to see acknowledged.
pub fn destroy(call: &mut Call<'_>, handle: u32) -> Result<u32, Errno> {
    let index =
        call.context.completion_queues.iter().position(|&other| other == handle).ok_or(Errno::INVAL)?;
    if call.context.queue_pairs.values().any(|qp| qp.completion_queues.contains(&handle)) {
        return Err(Errno::BUSY);
    }
    call.context.completion_queues.swap_remove(index);
    let CompletionQueue { nic, slot, record, channel, trap, .. } =
        call.nic.completion_queues.remove(handle as usize);
    drop(trap);
    let mut tables = call.nic.tables();
    let last = tables.cqs(nic).get(slot).map_or(record, |cq| *cq);
    tables.cqs(nic).remove(slot);
    tables.counters(nic).completion_queues -= 1;
    let unread = channel.map_or(0, |channel| withdraw_events(&channel, record.user_handle));
    drop(tables);
    call.nic.peers.forget(record.rings.serial);
    call.nic.memory.clear(&record.rings);
    if last.events_in_doubt != 0 {
        // SAFETY: the library frees its `ibv_cq` only after this command.
        return Ok(unsafe { (*(record.user_handle as *const VerbsCq)).events_acknowledged });
    }
    Ok(last.events.wrapping_sub(unread))
}
